"""A saved fit on a new recording: the ten best words for each trial."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import eval as metrics
import llama_embed
import silentread
from silentread import Config, Decoder
from study import cache, formats, recordings, text
from study.machine import Machine
from study.recordings import Data
from study.targets import with_targets
from study.text import naming
from study.words import Words, read_text, split_words

MAX_CANDIDATES = 100_000


def load_fit(folder: Path) -> tuple[Decoder, Config, bool]:
    """The model, its settings, and whether it learned from simulated EEG."""
    if not (path := folder / "model.safetensors").exists():
        raise ValueError(f"{folder} holds no model.safetensors; name the folder of one fit")
    weights, notes = cache.load(path)
    config = Config(**notes["config"])
    model = Decoder(config, weights["target_projection.weight"].shape[1])
    model.load_state_dict(weights)
    return model.eval(), config, notes["simulated"]


def candidates(path: Path, config: Config) -> tuple[list[str], torch.Tensor]:
    """A list's distinct words, with the layer-0 target that each has in mid-sentence."""
    if config.layer:
        raise ValueError(
            f"--words needs a layer-0 fit: layer {config.layer} depends on the text before a word"
        )
    shown = split_words(read_text(path).replace(",", " ").replace(";", " "))
    words = list(
        {metrics.core(word): word for word in reversed(shown) if metrics.core(word)}.values()
    )
    if not 1 < len(words) <= MAX_CANDIDATES:
        raise ValueError(f"{path} has {len(words)} distinct words; give 2 to {MAX_CANDIDATES:,}")
    return words, llama_embed.embed([["the", *words]], config.llm, [0])[0][0][1:]


def decode(
    folder: Path, data: Data, word_list: Path | None, machine: Machine
) -> Iterator[list[str]]:
    """A header, then a row for each word. The recording gets the fit's own preprocessing."""
    if data.place.is_dir():
        raise ValueError(f"{data.place} is a folder; name one recording")
    model, config, simulated = load_fit(folder)
    model, (pair,) = model.to(machine.device), data.pairs
    listed = candidates(word_list, config) if word_list else None
    signal = formats.read_signal(pair.recording)
    if known := bool(pair.words or signal.rows or not listed):
        words = data.words(pair, signal)
    elif count := len(signal.marks_s):
        onset_s = None if signal.idles_high else signal.marks_s
        words = Words(["unknown"] * count, np.zeros(count, bool), onset=onset_s)
    else:
        raise ValueError(f"{pair.recording} has neither a words file nor trigger pulses")
    if signal.epoch_samples and signal.rate != config.rate_hz:
        raise ValueError(
            f"{pair.recording} has epochs at {signal.rate:g} Hz, not the fit's {config.rate_hz:g}"
        )
    with naming(pair.recording):
        arrays, notes = recordings.prepare(signal, words, config)
    runs = recordings.cut_runs(pair.name, arrays, notes, config)
    runs = with_targets(runs, config.llm, config.layer, data.cache, machine)

    mark = " (simulated)" * bool(simulated or signal.simulated)
    yield [f"trial{mark}", "shown", "status", *(f"best {k + 1}" for k in range(metrics.TOP))]
    trial = 0
    for run in runs:
        names, states = listed or (run.words, torch.as_tensor(run.targets))
        cores = np.array([metrics.core(word) for word in names])
        best: list[np.ndarray] = []
        if run.included.any():
            out = silentread.Evaluation(model, [run], config, machine.dtype)
            with torch.no_grad():
                target = model.embed_target(states[cores != ""].to(machine.device)).cpu()
            vocabulary, word = np.unique(cores[cores != ""], return_inverse=True)
            best = list(vocabulary[metrics.top_words(out.pred, target, word, out.scale)])
        for shown, included in zip(run.words, run.included, strict=True):
            trial += 1
            guess = ["decoded", *best.pop(0)] if included else ["excluded"]
            yield [str(trial), *map(text.cell, [shown if known else "", *guess])]
