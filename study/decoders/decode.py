"""A saved fit on a new recording: the ten best words for each trial."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import eval as metrics
import llama_embed
import silentread
from silentread import Config, Decoder, Run
from study.data import markers, pairs, prepare
from study.data.folder import Data
from study.data.signals import Signal
from study.data.tables import read_text
from study.data.targets import Embedder
from study.data.words import Words, split_words
from study.decoders import devices, fast, jobs, linear, models, network
from study.decoders.linear import Linear
from study.text import naming

MAX_CANDIDATES = 100_000


class Decoded(NamedTuple):
    """A row for each word of a recording."""

    shown: list[str]  # "" where the recording has no words file
    best: list[list[str]]  # up to ten core words, the best first; none if the word is excluded
    simulated: bool  # the fit's EEG or the recording's


def listed_words(path: Path, config: Config) -> list[str]:
    """A list's distinct words, each as it first stands there."""
    if config.layer:
        raise ValueError(
            f"--words needs a layer-0 fit: layer {config.layer} depends on the text before a word"
        )
    first_form: dict[str, str] = {}
    for word in split_words(read_text(path).replace(",", " ").replace(";", " ")):
        first_form.setdefault(metrics.core(word), word)
    first_form.pop("", None)
    if not 1 < len(first_form) <= MAX_CANDIDATES:
        raise ValueError(
            f"{path} has {len(first_form)} distinct words; give 2 to {MAX_CANDIDATES:,}"
        )
    return list(first_form.values())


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


class Outputs(NamedTuple):
    """What a decoder makes of a recording, in its shared space."""

    pred: list[Tensor]  # for each run, a unit vector for each trial
    target: list[Tensor]  # for each run, a unit vector for each candidate
    scale: float


@torch.no_grad()
def network_outputs(
    model: Decoder, runs: list[Run], listed: list[str], config: Config, embedder: Embedder
) -> Outputs:
    fast.attach(model.to(embedder.device))
    runs = embedder.with_targets(runs, config.llm, config.layer)
    states = [torch.as_tensor(run.targets) for run in runs]
    if listed:  # each word's target is the one that it has in mid-sentence
        states = [llama_embed.embed([["the", *listed]], config.llm, [0])[0][0][1:]]
    target = [model.embed_target(x.to(embedder.device)).cpu() for x in states]
    pred = [
        silentread.Evaluation(model, [run], config, embedder.dtype).pred.cpu()
        if run.included.any()
        else torch.zeros(0, config.dim)
        for run in runs
    ]
    return Outputs(pred, target * len(runs) if listed else target, float(model.scale))


def linear_outputs(
    model: Linear, runs: list[Run], listed: list[str], config: Config, embedder: Embedder
) -> Outputs:
    """The recording is centred and scaled by itself, as each person was in training."""
    features = [linear.binned(run, config) for run in runs]
    linear.standardise(features, runs, slice(None))
    if listed:
        states = [llama_embed.mean_embeddings(list(map(metrics.core, listed)), config.llm)]
    else:
        runs = embedder.with_linear_targets(runs, runs, config)
        states = [torch.as_tensor(run.targets[:]) for run in runs]
    target = [F.normalize(model.embed_target(y), dim=1) for y in states]
    pred = [F.normalize(model.predict(x.flatten(1)), dim=1) for x in features]
    return Outputs(pred, target * len(runs) if listed else target, metrics.CLIP_SCALE)


def best_words(
    run: Run, pred: Tensor, candidates: Sequence[str], target: Tensor, scale: float
) -> list[list[str]]:
    """§2.8's ranking, for each word of a run."""
    best: list[list[str]] = [[] for _ in run.words]
    if run.included.any():
        cores = np.array([metrics.core(word) for word in candidates])
        vocabulary, word = np.unique(cores[cores != ""], return_inverse=True)
        ranked = metrics.top_words(pred, target[cores != ""], word, scale)
        for position, numbers in zip(np.flatnonzero(run.included), ranked.tolist(), strict=True):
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
    listed = listed_words(word_list, config) if word_list else []
    runs, known, simulated = read_runs(data, config, need_words=not listed)

    embedder = jobs.embedder(data, machine)
    if isinstance(model, Linear):
        out = linear_outputs(model, runs, listed, config, embedder)
    else:
        out = network_outputs(model, runs, listed, config, embedder)
    decoded = Decoded(shown=[], best=[], simulated=simulated_fit or simulated)
    for run, pred, target in zip(runs, out.pred, out.target, strict=True):
        decoded.shown.extend(word if known else "" for word in run.words)
        decoded.best.extend(best_words(run, pred, listed or run.words, target, out.scale))
    return decoded
