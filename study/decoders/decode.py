"""A saved fit on a new recording: the ten best words for each trial."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import eval as metrics
import llama_embed
import silentread
from silentread import Config, Decoder, Run
from study.data import markers, pairs, prepare
from study.data.folder import Data
from study.data.signals import Signal
from study.data.tables import read_text
from study.data.words import Words, split_words
from study.decoders import devices, fast, jobs, models, network
from study.text import naming

MAX_CANDIDATES = 100_000


class Decoded(NamedTuple):
    """A row for each word of a recording."""

    shown: list[str]  # "" where the recording has no words file
    best: list[list[str]]  # up to ten core words, the best first; none if the word is excluded
    simulated: bool  # the fit's EEG or the recording's


class Candidates(NamedTuple):
    words: Sequence[str]
    states: Tensor  # their targets


def listed_candidates(path: Path, config: Config) -> Candidates:
    """A list's distinct words, with the layer-0 target that each has in mid-sentence."""
    if config.layer:
        raise ValueError(
            f"--words needs a layer-0 fit: layer {config.layer} depends on the text before a word"
        )
    first_form: dict[str, str] = {}
    for word in split_words(read_text(path).replace(",", " ").replace(";", " ")):
        first_form.setdefault(metrics.core(word), word)
    first_form.pop("", None)
    words = list(first_form.values())
    if not 1 < len(words) <= MAX_CANDIDATES:
        raise ValueError(f"{path} has {len(words)} distinct words; give 2 to {MAX_CANDIDATES:,}")
    (states,) = llama_embed.embed([["the", *words]], config.llm, [0])[0]
    return Candidates(words, states[1:])


def unknown_words(signal: Signal, data: Data) -> Words:
    """A trial for each marker."""
    chosen = markers.chosen_markers(signal, data.reading.event)
    onset_s = markers.moments_s(chosen, signal.rate)
    if not len(onset_s) or (not data.reading.event and len(set(chosen.code.tolist())) > 1):
        raise ValueError(
            f"it has no words file, so name the words' markers with --event; "
            f"{signal.markers.listed()}"
        )
    count = len(onset_s)
    return Words(["unknown"] * count, np.zeros(count, bool), onset_s, are_markers=True)


def read_runs(data: Data, config: Config, need_words: bool) -> tuple[list[Run], bool, bool]:
    """One recording's runs, whether its words are known, and whether it is simulated."""
    (pair,) = data.pairs
    signal = pairs.read_signal(pair)
    if signal.epoch_samples and signal.rate != config.rate_hz:
        raise ValueError(
            f"{pair.recording} has epochs at {signal.rate:g} Hz, not the fit's {config.rate_hz:g}"
        )
    known = bool(pair.words or signal.table or data.reading.word_prefix is not None or need_words)
    with naming(pair.recording):
        words = pairs.words_of(pair, data.reading, signal) if known else unknown_words(signal, data)
        recording = prepare.prepare(pair.name, signal, words, data.reading, config)
    data.check_recording(recording)
    return prepare.cut_runs(recording, config), known, bool(signal.simulated)


@torch.no_grad()
def best_words(
    model: Decoder, run: Run, config: Config, dtype: torch.dtype, candidates: Candidates
) -> list[list[str]]:
    """§2.8's ranking, for each word of a run."""
    best: list[list[str]] = [[] for _ in run.words]
    if not run.included.any():
        return best
    out = silentread.Evaluation(model, [run], config, dtype)
    cores = np.array([metrics.core(word) for word in candidates.words])
    target = model.embed_target(candidates.states[cores != ""].to(out.device)).cpu()
    vocabulary, word = np.unique(cores[cores != ""], return_inverse=True)
    ranked = metrics.top_words(out.pred, target, word, out.scale)
    for position, numbers in zip(out.position, ranked, strict=True):
        best[position] = vocabulary[numbers].tolist()
    return best


def decode(
    folder: Path,
    recording: Path,
    word_list: Path | None,
    device: str | None = None,
    precision: str = "auto",
    latency_s: float | None = None,
    **options: Any,
) -> Decoded:
    """The recording gets the fit's own preprocessing."""
    if recording.is_dir():
        raise ValueError(f"{recording} is a folder; name one recording")
    if not (folder / network.MODEL).exists():
        raise ValueError(f"{folder} holds no {network.MODEL}; name the folder of one fit")
    machine = devices.choose(device, precision)
    model, config, simulated_fit = models.load_model(folder / network.MODEL)
    if latency_s is not None:
        config = replace(config, latency_s=latency_s)
    data = jobs.make_data(recording, latency_s is not None or config.latency_s != 0, **options)
    fast.attach(model.to(machine.device))
    listed = listed_candidates(word_list, config) if word_list else None
    runs, known, simulated = read_runs(data, config, need_words=listed is None)

    decoded = Decoded(shown=[], best=[], simulated=simulated_fit or simulated)
    for run in jobs.embedder(data, machine).with_targets(runs, config.llm, config.layer):
        candidates = listed or Candidates(run.words, torch.as_tensor(run.targets))
        decoded.shown.extend(word if known else "" for word in run.words)
        decoded.best.extend(best_words(model, run, config, machine.dtype, candidates))
    return decoded
