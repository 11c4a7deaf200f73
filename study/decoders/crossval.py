"""`silentread analyse`: the linear decoder on every fold, and by person, time, channel and hours.

Shapes: L words, N trials, C channels, R components.
"""

import itertools
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

import eval as metrics
import silentread
from silentread import Array, Config, Run
from study import store
from study.data import channels, splits
from study.data.folder import Study
from study.decoders import linear, models
from study.decoders.jobs import Job, later_words, make_job
from study.decoders.results import ANALYSIS, MODEL, Analysis
from study.decoders.workers import Workers
from study.evidence import audit, ladder, predictions
from study.evidence.audit import Scores, judged, judged_together
from study.evidence.ladder import Terms
from study.evidence.predictions import PREDICTIONS, Predictions
from study.text import Refusal, naming

BEFORE_BINS = 10  # the time course starts this many bins before the window: 0.2 s
SLICE_BINS = 2  # in one of its points: 40 ms
SHARES = (1 / 8, 1 / 4, 1 / 2, 1)  # of each run, from its start, for the learning curve
HIGH_PASS_HZ = 0.1  # the paper's causal 1 Hz filter makes a slow response's undershoot its peak
SETTINGS = (  # the fields of Config that act on an analysis
    *("rate_hz", "mains_hz", "high_pass_hz", "zero_phase", "latency_s", "reference"),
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


class Found(NamedTuple):
    folds: list[Predictions]
    decoder: linear.Linear  # from all the trials
    terms: Terms  # of the decoder, then of each stretch of time, then of each channel
    smaller: list[Terms]  # of the decoders from each of the smaller SHARES
    shares: list[float]  # of all trials, that the decoders at each of SHARES were trained on
    spans_s: list[list[float]]  # the start and the end of each stretch of time


def _decode(job: Job, study: Study, split: splits.Split, config: Config) -> Found:
    """Each fold, by decoders that were trained on the others."""
    is_trial = study.shown.is_trial
    runs = study.runs_with(is_trial)
    x = linear.features(runs, config, _before_window(runs, config))
    before = x.shape[2] - linear.bins_in(config)
    targets, row = job.embedder.linear_targets(study.runs, config)
    trials = linear.Trials(x[:, :, before:], targets, row[is_trial], job.machine.device)
    parts = Parts(x, before)
    every_word = linear.with_embedding(study.shown, targets, row)

    fold = split.fold[is_trial]
    counts = [run.included.sum() for run in runs]
    share = np.searchsorted(SHARES, np.concatenate([(np.arange(n) + 0.5) / n for n in counts]))
    moments = {}  # for each fold, of its trials up to each share
    for k in tqdm(np.unique(fold), "covariances", delay=2, leave=False):
        each = [trials.moments((fold == k) & (share == s)) for s in range(len(SHARES))]
        moments[k] = list(itertools.accumulate(each))

    later = later_words(study, config)
    folds = []
    by_share: list[list[Terms]] = [[] for _ in SHARES]
    for k in tqdm(moments, "folds", delay=2, leave=False):
        in_val = is_trial & (split.fold == k)
        shown, rows = every_word.marked(in_val)
        *fewer, every = zip(*(own for other, own in moments.items() if other != k), strict=True)
        decoder, shrinkage = trials.train(every)
        decoders = [*(trials.solve(linear.total(own), shrinkage) for own in fewer), decoder]
        for one, terms in zip(decoders, by_share, strict=True):
            table = one.embed_target(trials.y)
            target = table[row[rows]].numpy()
            preds = [one.predict(trials.x[fold == k])]
            if one is decoder:
                preds += parts.predict(table[trials.row] * decoder.trust, fold != k, shrinkage[0])
            stacked = torch.stack(preds, dim=1).numpy()
            terms.append(ladder.terms(stacked, target, shown, later, len(moments)))
        predicted = Predictions(
            shown=shown,
            pred=preds[0].numpy(),
            target=target[shown.is_trial],
            shown_target=target,
            scale=metrics.CLIP_SCALE,
            later_words=later,
            simulated=job.data.simulated,
            is_new=study.is_new(study.seen(is_trial & ~in_val, is_trial), in_val),
        )
        folds.append(predicted)

    decoder, _ = trials.train([own[-1] for own in moments.values()])
    *smaller, whole = map(ladder.pool, by_share)
    shares = [np.mean(share <= s) * (1 - 1 / len(moments)) for s in range(len(SHARES))]
    spans_s = (np.array(parts.spans) - before) * config.window_s / linear.bins_in(config)
    return Found(
        folds, trials.unreduced(decoder), whole, smaller, shares, spans_s.round(4).tolist()
    )


def _people(study: Study, terms: Terms) -> dict[str, Scores]:
    """Each person's ladder pools their own trials' terms. They come in the order 1, 2, 10."""
    if any(run.group is None for run in study.runs):
        return {}
    names = np.unique([run.group for run in study.runs]).tolist()  # as the table numbers them
    people = sorted(
        np.unique(terms.person),
        key=lambda person: re.sub(r"\d+", lambda x: x[0].zfill(20), names[person].casefold()),
    )
    own = terms._replace(values=terms.values[:1])
    ladders = [ladder.summaries(own.of(own.person == person))[0] for person in people]
    return dict(zip([names[person] for person in people], judged_together(ladders), strict=True))


def cross_validate(job: Job, folder: Path) -> Analysis:
    """Leaves the out-of-fold predictions in `folder`, and the decoder from all trials."""
    study, split, config = job.load()
    with naming(job.data.place):
        first_fold = int(split.fold[study.shown.is_trial].min())
        splits.sides(study, split, replace(config, fold=first_fold))  # refuses what `fit` would
    found = _decode(job, study, split, config)
    predictions.save(folder / PREDICTIONS, found.folds)
    seen = study.seen(study.shown.is_trial, study.shown.is_trial)
    models.save_model(folder / MODEL, found.decoder, config, job.data.simulated, seen)

    scores = audit.ladder_scores(found.folds, found.terms)
    with suppress(metrics.Refusal):  # no pool has the eleven distinct words that a top ten needs
        scores |= audit.gains(found.folds)
    overall, *by_part = ladder.summaries(found.terms)
    in_time = judged_together(by_part[: len(found.spans_s)])
    by_channel = judged_together(by_part[len(found.spans_s) :])
    curve = [*(ladder.summaries(terms)[0] for terms in found.smaller), overall]

    recordings = [part.recording for part in study.parts]
    has_time = not recordings[0].has_one_value
    hours = study.shown.hours(config.window_s) if has_time else math.nan
    included = int(study.shown.is_trial.sum())
    repaired = {x.name: [c for c in x.repaired if c in config.channels] for x in recordings}
    reference = study.spelled(recordings[0].reference)
    return Analysis(
        scores=judged(scores),
        people=_people(study, found.terms),
        time_course=[
            {"start_s": start_s, "end_s": end_s, **own}
            for (start_s, end_s), own in zip(found.spans_s, in_time, strict=True)
            if has_time
        ],
        scalp=dict(zip(study.spelled(config.channels), by_channel, strict=True)),
        learning_curve=[
            {"hours": hours * share, "trials": round(included * share), **judged(own)}
            for share, own in zip(found.shares, curve, strict=True)
        ],
        config=config,
        simulated=job.data.simulated,
        held_out=split.held_out,
        folds=len(found.folds),
        presented=len(study.shown.words),
        included=included,
        hours=hours,
        validation_read_training_text=split.shares_text,
        key=job.key,
        options=job.options,
        channels=study.spelled(config.channels),
        left_out=study.left_out,
        cut_epochs=any(x.epoch_samples for x in recordings),
        reference=channels.reference_in_words(config.reference, reference),
        repaired={name: study.spelled(own) for name, own in repaired.items() if own},
    )


def analyse(data: str | Path, out: Path, jobs: int | None = None, **options: Any) -> Analysis:
    """The analysis in `out`, made unless it is there already. Nothing else is ever overwritten."""
    for name in options:
        if hasattr(Config, name) and name not in SETTINGS:
            raise Refusal(f"{name} is a setting of `fit`, and does not act on an analysis")
    job = make_job(data, "quick", **{"high_pass_hz": HIGH_PASS_HZ, **options})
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
