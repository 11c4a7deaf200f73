"""A saved decoder on a new recording: the ten best words for each trial."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import eval as metrics
import llama_embed
from silentread import Array, Config, Decoder
from study.data.folder import Study
from study.data.tables import read_text
from study.data.words import UNKNOWN, split_words
from study.decoders import fast, linear, machine, models
from study.decoders.fit import network_predictions
from study.decoders.jobs import Job, make_data
from study.decoders.linear import Linear
from study.decoders.results import MODEL
from study.evidence.predictions import Predictions
from study.text import Refusal

MAX_CANDIDATES = 100_000


class Decoded(NamedTuple):
    """A row for each word of a recording."""

    shown: list[str]  # "" where the recording has no words file
    best: list[list[str]]  # up to ten core words, the best first; none if the word is excluded
    simulated: bool  # the fit's EEG or the recording's


def listed_words(path: Path, config: Config) -> list[str]:
    """A list's distinct words, each as it first stands there."""
    if config.layer:
        raise Refusal(
            f"--words needs a layer-0 fit: layer {config.layer} depends on the text before a word"
        )
    first_form: dict[str, str] = {}
    for word in split_words(read_text(path).replace(",", " ").replace(";", " ")):
        first_form.setdefault(metrics.core(word), word)
    first_form.pop("", None)
    if not 1 < len(first_form) <= MAX_CANDIDATES:
        raise Refusal(f"{path} has {len(first_form)} distinct words; give 2 to {MAX_CANDIDATES:,}")
    return list(first_form.values())


def _predictions(model: Decoder | Linear, study: Study, job: Job) -> Predictions:
    """For the linear decoder, each person is centred and scaled by their own trials."""
    shown, rows = study.shown.marked(study.shown.is_trial)
    runs = study.runs_with(study.shown.is_trial)
    if isinstance(model, Decoder):
        fast.attach(model.to(job.machine.device))
        runs = job.embedder.with_targets(runs, job.config)
        return network_predictions(model, runs, shown, job.config, job.machine.dtype)
    blocks, row = job.embedder.linear_targets(study.runs, job.config)
    table = torch.cat([model.embed_target(torch.as_tensor(block)) for block in blocks])
    target = table.numpy()[row[rows]]
    pred = model.predict(linear.features(runs, job.config).flatten(1)).numpy()
    return Predictions(shown, pred, target[shown.is_trial], target, metrics.CLIP_SCALE)


@torch.no_grad()
def _listed_targets(model: Decoder | Linear, words: list[str], job: Job) -> Array:
    """Each word's target is the one that it has in mid-sentence."""
    if isinstance(model, Linear):
        states = llama_embed.mean_embeddings([*map(metrics.core, words)], job.config.llm)
    else:
        (states,) = llama_embed.embed([["the", *words]], job.config.llm, [0])[0]
        states = states[1:].to(job.machine.device)
    return model.embed_target(states).cpu().numpy()


def best_words(pred: Array, candidates: Any, target: Array, scale: float) -> list[list[str]]:
    """§2.8's ranking."""
    cores = np.array([metrics.core(word) for word in candidates])
    vocabulary, word = np.unique(cores[cores != ""], return_inverse=True)
    unit = (torch.nn.functional.normalize(torch.tensor(x)) for x in (pred, target[cores != ""]))
    return vocabulary[metrics.top_words(next(unit), next(unit), word, scale).numpy()].tolist()


def decode(
    folder: Path,
    place: Path,
    word_list: Path | None,
    device: str | None = None,
    precision: str = "auto",
    latency_s: float | None = None,
    **options: Any,
) -> Decoded:
    """The recording gets the fit's own preprocessing."""
    if place.is_dir():
        raise Refusal(f"{place} is a folder; name one recording")
    if not (folder / MODEL).exists():
        raise Refusal(f"{folder} holds no {MODEL}; name the folder of one fit")
    model, config, simulated = models.load_model(folder / MODEL)
    if latency_s is not None:
        config = replace(config, latency_s=latency_s)
    listed = listed_words(word_list, config) if word_list else []
    latency_given = latency_s is not None or config.latency_s != 0
    data = make_data(place, latency_given, markers_suffice=bool(listed), **options)
    job = Job(data, config, "", machine.choose(device, precision))
    study = data.study(config)
    if study.runs[0].rate_hz != config.rate_hz:
        raise Refusal(
            f"{place} has epochs at {study.runs[0].rate_hz:g} Hz, not the fit's {config.rate_hz:g}"
        )

    p = _predictions(model, study, job)
    listed_targets = _listed_targets(model, listed, job) if listed else None
    ranked = []
    for run in np.unique(p.shown.run):
        own = p.shown.run == run
        words = listed or p.shown.words[own]
        target = p.shown_target[own] if listed_targets is None else listed_targets
        ranked += best_words(p.pred[own[p.shown.is_trial]], words, target, p.scale or 1)
    best = iter(ranked)
    return Decoded(
        shown=["" if word == UNKNOWN else word for word in study.shown.words.tolist()],
        best=[next(best) if is_trial else [] for is_trial in study.shown.is_trial],
        simulated=simulated or data.simulated,
    )
