"""`silentread analyse`: the linear decoder on every fold, and by person, time, channel and hours.

Shapes: L words, N trials, C channels, R components.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

import eval as metrics
import silentread
from silentread import Array, Config, Run
from study import store
from study.data import splits
from study.data.shown import Study
from study.decoders import linear, models
from study.decoders.jobs import Job, later_words, make_job
from study.decoders.results import ANALYSIS, MODEL, PREDICTIONS, Analysis
from study.decoders.workers import Workers
from study.evidence import audit, ladder, predictions
from study.evidence.audit import Scores, judged
from study.evidence.ladder import Terms
from study.evidence.predictions import Predictions
from study.text import Refusal, naming

BEFORE_BINS = 10  # the time course starts this many bins before the window: 0.2 s
SLICE_BINS = 2  # in one of its points: 40 ms
SHARES = (1 / 8, 1 / 4, 1 / 2, 1)  # of each run, from its start, for the learning curve
SETTINGS = (  # the fields of Config that act on an analysis
    *("rate_hz", "mains_hz", "zero_phase", "latency_s", "reference"),
    *("channels", "lock", "window_s", "baseline", "reject_uv"),
    *("llm", "layer", "hold_out"),
)


def _before_window(runs: Sequence[Run], config: Config) -> list[Tensor]:
    """For each run, (its trials, C, bins): as many bins before the window as most trials have.

    No trial was rejected on this stretch, so one with an artefact there counts as zero.
    """
    bin_samples = round(config.window_s * config.rate_hz) / linear.bins_in(config)
    starts = [silentread.window_starts(run, config)[run.included] for run in runs]
    recorded = []  # samples since the last one that was lost
    for run, own in zip(runs, starts, strict=True):
        lost = np.r_[-1, np.flatnonzero(np.asarray(run.lost))]
        recorded.append(own - 1 - lost[np.searchsorted(lost, own) - 1])
    bins = min(BEFORE_BINS, int(np.median(np.concatenate(recorded)) / bin_samples))
    length = round(bins * bin_samples)

    before = []
    for run, own, whole in zip(runs, starts, recorded, strict=True):
        samples = (own[:, None] + np.arange(-length, 0)).clip(0)
        x = np.stack([run.eeg[row][samples] for row in silentread.channel_rows(run, config)], 1)
        x[(whole < length) | (np.abs(x) > config.reject_uv).any(axis=(1, 2))] = 0
        scaled = torch.from_numpy(x).float() / silentread.UNIT_UV
        before.append(F.adaptive_avg_pool1d(scaled, bins) if bins else scaled)
    return before


class Parts:
    """Each stretch of time alone and each channel alone, as ridge regressions to the components."""

    def __init__(self, x: Tensor, before: int) -> None:
        _, channels, bins = x.shape
        edges = sorted({0, *range(before % SLICE_BINS, bins, SLICE_BINS), bins})  # none spans 0
        self.spans = list(itertools.pairwise(edges))
        self.x = x.flatten(1)
        column = torch.arange(channels * bins).view(channels, bins)
        self.columns = [column[:, first:end].flatten() for first, end in self.spans]
        self.columns += list(column[:, before:])
        self.covariances = []  # blind to words, so all trials serve
        for own in self.columns:
            part = self.x.index_select(1, own)
            self.covariances.append((part.T @ part).double() / len(x))

    def predict(self, target: Tensor, in_train: Array, shrinkage: float) -> list[Tensor]:
        """For each part, its predictions of the other trials, from the (N, R) training targets."""
        centred = target - target[in_train].mean(dim=0)
        cross = self.x.T @ (centred * torch.from_numpy(in_train)[:, None]) / in_train.sum()
        held = self.x[~in_train]
        preds = []
        for own, covariance in zip(self.columns, self.covariances, strict=True):
            weights = torch.cholesky_solve(
                cross[own].double(), linear.shrunk(covariance, shrinkage)
            )
            preds.append(held.index_select(1, own) @ weights.float())
        return preds


def _hours(study: Study, config: Config) -> float:
    """From each run's first trial to the end of its last. Cut epochs count with their length."""
    runs = study.runs_with(study.shown.is_trial)
    samples = sum(np.ptp(run.onsets[run.included]) for run in runs)
    return float(samples / config.rate_hz + len(runs) * config.window_s) / 3600


def _people(study: Study, terms: Terms) -> dict[str, Scores]:
    """Each person's ladder pools their own trials' terms."""
    if any(run.group is None for run in study.runs):
        return {}
    names = np.unique([run.group for run in study.runs]).tolist()  # as the table numbers them
    own = terms._replace(values=terms.values[:1])
    return {
        names[person]: judged(ladder.summaries(own.of(own.person == person))[0])
        for person in np.unique(own.person)
    }


def cross_validate(job: Job, folder: Path) -> Analysis:
    """Leaves the out-of-fold predictions in `folder`, and the decoder from all trials."""
    study, split, config = job.load()
    with naming(job.data.place):
        splits.sides(study, split, config)  # refuses what `fit` would
    is_trial = study.shown.is_trial
    runs = study.runs_with(is_trial)
    x = linear.features(runs, config, _before_window(runs, config))
    before = x.shape[2] - linear.bins_in(config)
    targets, row = job.embedder.linear_targets(study.runs, config)
    trials = linear.Trials(x[:, :, before:], targets, row[is_trial], job.machine.device)
    parts = Parts(x, before)

    fold = split.fold[is_trial]
    numbers = np.unique(fold).tolist()
    counts = [run.included.sum() for run in runs]
    share = np.searchsorted(SHARES, np.concatenate([(np.arange(n) + 0.5) / n for n in counts]))
    moments = {  # for each fold, of its trials up to each share
        k: [*itertools.accumulate(trials.moments((fold == k) & (share == s)) for s in range(4))]
        for k in tqdm(numbers, "covariances", delay=2, leave=False)
    }

    later = later_words(study, config)
    folds = []
    fold_terms: list[list[Terms]] = []  # of each fold's decoder and its parts, then of each share
    for k in tqdm(numbers, "folds", delay=2, leave=False):
        shown, rows = study.shown.marked(is_trial & (split.fold == k))
        others = [moments[other] for other in numbers if other != k]
        decoder, shrinkage = trials.train([own[-1] for own in others])
        smaller = [
            trials.solve(linear.total(own[s] for own in others), shrinkage) for s in range(3)
        ]
        fold_terms.append([])
        for one in (decoder, *smaller):
            table = one.embed_target(trials.y)
            target = table[row[rows]].numpy()
            preds = [one.predict(trials.x[fold == k])]
            if one is decoder:
                from_parts = parts.predict(table[trials.row], fold != k, shrinkage[0])
                preds += [pred * decoder.trust for pred in from_parts]
                whole = shown, preds[0].numpy(), target[shown.is_trial], target
                folds.append(Predictions(*whole, metrics.CLIP_SCALE, later, job.data.simulated))
            fold_terms[-1].append(ladder.terms(torch.stack(preds, 1).numpy(), target, shown, later))

    predictions.save(folder / PREDICTIONS, folds)
    decoder, _ = trials.train([own[-1] for own in moments.values()])
    models.save_model(folder / MODEL, trials.unreduced(decoder), config, job.data.simulated)

    terms, *smaller_terms = (ladder.pool(own) for own in zip(*fold_terms, strict=True))
    overall, *by_part = map(judged, ladder.summaries(terms))
    gains: Scores = {}
    with suppress(metrics.Refusal):  # no pool has the eleven distinct words that a top ten needs
        gains = audit.gains(folds)
    times_s = (
        ((np.array(parts.spans) - before) * config.window_s / linear.bins_in(config))
        .round(4)
        .tolist()
    )
    hours = _hours(study, config)
    curve = [*(judged(ladder.summaries(own)[0]) for own in smaller_terms), overall]
    trained_hours = [hours * np.mean(share <= s) * (1 - 1 / len(numbers)) for s in range(4)]
    return Analysis(
        scores=judged(gains | overall),
        people=_people(study, terms),
        time_course=[
            {"start_s": start_s, "end_s": end_s, **scores}
            for (start_s, end_s), scores in zip(times_s, by_part, strict=False)
        ],
        scalp=dict(zip(config.channels, by_part[len(times_s) :], strict=True)),
        learning_curve=[
            {"hours": own, **scores} for own, scores in zip(trained_hours, curve, strict=True)
        ],
        config=config,
        simulated=job.data.simulated,
        held_out=split.held_out,
        folds=len(numbers),
        presented=len(is_trial),
        included=len(fold),
        hours=hours,
        validation_read_training_text=split.shares_text,
        key=job.key,
    )


def analyse(data: str | Path, out: Path, jobs: int | None = None, **options: Any) -> Analysis:
    """The analysis in `out`, made unless it is there already. Nothing else is ever overwritten."""
    for name in options:
        if hasattr(Config, name) and name not in SETTINGS:
            raise Refusal(f"{name} is a setting of `fit`, and does not act on an analysis")
    job = make_job(data, "quick", **options)
    out = out.resolve()
    with store.lock(job.data.cache / "analyses" / store.digest(str(out))):
        earlier = store.if_whole(Analysis.read, out / ANALYSIS) if out.is_dir() else None
        if earlier and earlier.key == job.key:
            return earlier
        if store.is_occupied(out):
            raise Refusal(
                f"{out} holds other files, or an analysis with other data, settings or code, and "
                "nothing is ever overwritten; choose another --out, or delete it"
            )
        with Workers(jobs, [job.config], job.machine) as pool:
            pool.filter(job)
        with store.whole_folder(out) as folder:
            analysis = cross_validate(job, folder)
            analysis.write(folder / ANALYSIS)
    return analysis
