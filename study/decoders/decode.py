"""A saved decoder on other recordings: the ten best words for each trial, and their score."""

import math
from collections import Counter
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import eval as metrics
import llama_embed
import silentread
from silentread import Array, Config, Decoder
from study import text
from study.data.folder import SAME_SIGNAL, Seen, Study
from study.data.shown import Shown
from study.data.tables import read_text
from study.data.words import UNKNOWN, split_words
from study.decoders import fast, linear, machine, models
from study.decoders.fit import network_predictions
from study.decoders.jobs import Job, later_words, make_data
from study.decoders.linear import Linear
from study.decoders.results import MODEL
from study.evidence import predictions
from study.evidence.predictions import Predictions
from study.text import Refusal

MAX_CANDIDATES = 100_000
CANNOT_KNOW = (
    "This decoder is from an earlier release, which did not store what it was trained on. If that "
    "was any of these recordings or their text, the scores mean nothing."
)


class Decoded(NamedTuple):
    """The lists have a row for each word shown."""

    shown: list[str]  # "" where the recording has no words file
    best: list[list[str]]  # up to ten core words, the best first; none if the word is excluded
    simulated: bool  # the fit's EEG or the recording's
    recording: list[str]
    trials: int  # that were scored: their word is known, and the decoder never met their recording
    top10: float  # the share of those, in %, whose word is among the best; NaN if there are none
    chance: float  # the same, were the guesses shuffled within each run
    note: str  # what was left out of the score, or else limits it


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


def _unseen(study: Study, seen: Seen | None, config: Config) -> tuple[Array, str]:
    """(L,) the trials that may be scored, and what must be said of them."""
    scored = study.shown.is_trial & (study.shown.words != UNKNOWN)
    if seen is None:
        return scored, CANNOT_KNOW
    fingerprints = np.array([part.fingerprint for part in study.parts])
    is_met = (np.inner(fingerprints, seen.fingerprints) > SAME_SIGNAL).any(axis=1)
    scored &= ~is_met[study.part_of]
    sentences = []
    if is_met.any():
        names = text.listed([part.recording.name for part in compress(study.parts, is_met)])
        sentences.append(
            f"Left out of the score, having trained the decoder or chosen its epoch: {names}."
        )
    if silentread.shares_text(seen.texts, study.seen(scored, scored).texts):
        silentread.refuse_to_memorise(config)
        sentences.append("The text was trained on: this tests new recordings, not new text.")
    return scored, " ".join(sentences)


def _predictions(model: Decoder | Linear, study: Study, job: Job, **about: Any) -> Predictions:
    """For the linear decoder, each person is centred and scaled by their own trials."""
    blocks, row = job.embedder.linear_targets(study.runs, job.config)
    shown, rows = linear.with_embedding(study.shown, blocks, row).marked(study.shown.is_trial)
    runs = study.runs_with(study.shown.is_trial)
    about["later_words"] = later_words(study, job.config)
    if isinstance(model, Decoder):
        fast.attach(model.to(job.machine.device))
        runs = job.embedder.with_targets(runs, job.config)
        return network_predictions(model, runs, shown, job, **about)
    table = torch.cat([model.embed_target(torch.as_tensor(block)) for block in blocks])
    target = table.numpy()[row[rows]]
    pred = model.predict(linear.features(runs, job.config).flatten(1)).numpy()
    return Predictions(shown, pred, target[shown.is_trial], target, metrics.CLIP_SCALE, **about)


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


def _accuracy(trials: Shown, best: list[list[str]]) -> tuple[float, float]:
    """In %, how often a trial's word is among its best, and among those of any trial of its run."""
    cores = [metrics.core(word) for word in trials.words]
    counts = Counter(zip(trials.run, cores, strict=True))
    in_run = np.bincount(trials.run)
    hits = chance = 0
    for run, word, own in zip(trials.run, cores, best, strict=True):
        hits += word in own
        chance += sum(counts[run, guess] for guess in own) / in_run[run]
    return 100 * hits / (len(best) or math.nan), 100 * chance / (len(best) or math.nan)


def decode(
    folder: Path,
    place: Path,
    word_list: Path | None,
    out: str | Path | None = None,
    device: str | None = None,
    precision: str = "auto",
    latency_s: float | None = None,
    **options: Any,
) -> Decoded:
    """The recordings get the fit's own preprocessing. `out` gets the predictions that count."""
    if out and Path(out).exists():
        raise Refusal(f"{out} exists, and nothing is ever overwritten; choose another --out")
    if not (folder / MODEL).exists():
        raise Refusal(f"{folder} holds no {MODEL}; name the folder of one fit")
    model, config, simulated, seen = models.load_model(folder / MODEL)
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

    scored, note = _unseen(study, seen, config)
    if out and not scored.any():
        raise Refusal(
            "--out has nothing to save: it needs recordings with their words, which neither "
            "trained this decoder nor chose its epoch"
        )

    simulated |= data.simulated
    is_trial = study.shown.is_trial
    is_new = seen and study.is_new(seen, is_trial)
    p = _predictions(model, study, job, simulated=simulated, is_new=is_new, note=note)
    if out:
        predictions.save(Path(out), [p.among(scored[is_trial])])

    listed_targets = _listed_targets(model, listed, job) if listed else None
    ranked = []
    for run in np.unique(p.shown.run):
        own = p.shown.run == run
        words = listed or p.shown.words[own]
        target = p.shown_target[own] if listed_targets is None else listed_targets
        ranked += best_words(p.pred[own[p.shown.is_trial]], words, target, p.scale or 1)
    top10, chance = _accuracy(study.shown[scored], [*compress(ranked, scored[is_trial])])
    best = iter(ranked)
    return Decoded(
        shown=["" if word == UNKNOWN else word for word in study.shown.words.tolist()],
        best=[next(best) if own else [] for own in is_trial],
        simulated=simulated,
        recording=[study.parts[i].recording.name for i in study.part_of],
        trials=int(scored.sum()),
        top10=top10,
        chance=chance,
        note=note,
    )
