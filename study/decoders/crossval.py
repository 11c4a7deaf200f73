"""The linear decoder on every fold: overall, by person, in time, by channel and by hours of data.

One pass over the trials gives the covariances of each fold and each share of its runs. Every
decoder here is made from sums of those. Shapes: N trials, C channels, R components.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

import eval as metrics
import silentread
from silentread import Array, Config, Run
from study.data import splits
from study.decoders import labels, linear
from study.decoders.linear import BIN_S, Linear, Moments
from study.decoders.results import Scores
from study.evidence import audit, ladder, predictions
from study.evidence.ladder import Terms
from study.evidence.predictions import Predictions

BEFORE_BINS = 10  # the time course starts this many bins before the window: 0.2 s
SLICE_BINS = 2  # in one of its points: 40 ms
SHARES = (1 / 8, 1 / 4, 1 / 2, 1)  # of each run, from its start, for the learning curve


class TimeSlice(NamedTuple):
    start_s: float  # from the start of the window, which by default is the word's onset
    end_s: float
    scores: Scores


class CurvePoint(NamedTuple):
    hours: float  # of recording that each fold's decoder was trained on
    scores: Scores


@dataclass(frozen=True)
class Findings:
    """Every `Scores` here is a ladder. The overall one also has the paper's gains."""

    scores: Scores
    people: dict[str, Scores]
    time_course: list[TimeSlice]
    scalp: dict[str, Scores]
    learning_curve: list[CurvePoint]
    hours: float  # of recording, in all
    predictions: Predictions  # out of fold
    decoder: Linear  # from all the trials


# Features


def _bins_before(runs: Sequence[Run], config: Config, bin_samples: float) -> int:
    """How many bins before the window most trials have recorded. Cut epochs may have few."""
    recorded = []
    for run in runs:
        starts = silentread.window_starts(run, config)[run.included]
        lost = np.r_[-1, np.flatnonzero(run.lost) if run.lost is not None else []]
        recorded.append(starts - 1 - lost[np.searchsorted(lost, starts) - 1])
    return min(BEFORE_BINS, int(np.median(np.concatenate(recorded)) / bin_samples))


def _before_window(run: Run, config: Config, bins: int, bin_samples: float) -> Tensor:
    """(N, C, bins). No trial was rejected on this stretch, so its artefacts count as zero."""
    starts = silentread.window_starts(run, config)[run.included]
    samples = starts[:, None] + np.arange(-round(bins * bin_samples), 0)  # (N, T)
    missing = samples < 0 if run.lost is None else (samples < 0) | run.lost[samples.clip(0)]
    x = np.stack([run.eeg[row][samples.clip(0)] for row in silentread.channel_rows(run, config)], 1)
    x[missing.any(axis=1) | (np.abs(x) > config.reject_uv).any(axis=(1, 2))] = 0
    scaled = torch.from_numpy(x).float() / silentread.UNIT_UV
    return F.adaptive_avg_pool1d(scaled, bins) if bins else scaled


class Features(NamedTuple):
    by_run: list[Tensor]  # each (N, C, bins before the window + bins in it), standardised
    before: int
    bin_s: float

    @property
    def columns(self) -> Tensor:
        """(C, bins): where each channel's bins lie among the flattened features."""
        channels, bins = self.by_run[0].shape[1:]
        return torch.arange(channels * bins).view(channels, bins)

    @property
    def window(self) -> Tensor:
        return self.columns[:, self.before :].flatten()

    @property
    def slices(self) -> list[tuple[int, int]]:
        """The first and the end bin of each point of the time course. None spans the onset."""
        bins = self.columns.shape[1]
        edges = sorted({0, *range(self.before % SLICE_BINS, bins, SLICE_BINS), bins})
        return list(itertools.pairwise(edges))


def make_features(runs: Sequence[Run], config: Config) -> Features:
    samples = round(config.window_s * config.rate_hz)
    bin_samples = samples / min(samples, round(config.window_s / BIN_S))
    before = _bins_before(runs, config, bin_samples)
    by_run = [
        torch.cat([_before_window(run, config, before, bin_samples), linear.binned(run, config)], 2)
        for run in runs
    ]
    linear.standardise(by_run, runs, scaled_on=slice(before, None))
    return Features(by_run, before, bin_samples / config.rate_hz)


def recorded_hours(runs: Sequence[Run], config: Config) -> float:
    """From each run's first trial to the end of its last. Cut epochs count with their length."""
    samples = sum(np.ptp(run.onsets[run.included]) for run in runs)
    return float(samples / config.rate_hz + len(runs) * config.window_s) / 3600


# Folds


def _moments(
    features: Features, runs: Sequence[Run], folds: Sequence[Array]
) -> dict[tuple[int, int], Moments]:
    """By fold, and by the first of SHARES that holds the trial. `folds` are those of the trials."""
    members: dict[tuple[int, int], list[tuple[int, Array]]] = {}
    for r, fold in enumerate(folds):
        share = np.searchsorted(SHARES, (np.arange(len(fold)) + 0.5) / len(fold))
        for key in sorted(set(zip(fold.tolist(), share.tolist(), strict=True))):
            members.setdefault(key, []).append((r, (fold == key[0]) & (share == key[1])))

    def pair(r: int, rows: Array) -> tuple[Tensor, Tensor]:
        words = np.flatnonzero(runs[r].included)[rows]
        return features.by_run[r][rows].flatten(1), torch.as_tensor(runs[r].targets[words]).float()

    return {
        key: linear.moments(itertools.starmap(pair, own), torch.device("cpu"))
        for key, own in tqdm(members.items(), "covariances", delay=2, leave=False)
    }


class _Fold(NamedTuple):
    predictions: Predictions
    shrinkage: linear.Shrinkage
    terms: list[Terms]  # of the decoder, each time slice, each channel, and each smaller share
    trained_on: list[int]  # trials, at each of SHARES


def _run_fold(
    fold: int,
    moments: dict[tuple[int, int], Moments],
    x: Tensor,
    features: Features,
    val: Sequence[Run],
    runs: Sequence[Run],
    config: Config,
) -> _Fold:
    """Train on the other folds' moments, and predict this one's (N, features) x."""
    window = features.window
    others = sorted({other for other, _ in moments} - {fold})

    def trials(folds: Sequence[int], up_to_share: int = len(SHARES)) -> Moments:
        parts = [m for (f, share), m in moments.items() if f in folds and share <= up_to_share]
        return linear.total(parts) if parts else Moments.of(x[:0], torch.zeros(0, width))

    width = len(next(iter(moments.values())).y)
    fitted_on = trials(others[:-1])
    judged_on = trials(others[-1:])
    train = linear.total([fitted_on, judged_on])
    shrinkage = linear.choose_shrinkage(fitted_on.columns(window), judged_on.columns(window))

    def predictions_of(trained_on: Moments) -> tuple[Linear, Predictions]:
        decoder = linear.Solver(trained_on.columns(window)).solve(shrinkage)
        pred = decoder.predict(x[:, window]).numpy()
        return decoder, labels.labelled(pred, linear.shown_targets(decoder, val), val, runs, config)

    decoder, whole = predictions_of(train)
    parts = [features.columns[:, first:end].flatten() for first, end in features.slices]
    parts += list(features.columns[:, features.before :])
    mean = (train.x / train.n).float()
    weights = linear.from_part(decoder, train, parts, shrinkage.eeg)
    from_parts = [(x[:, own] - mean[own]) @ w for own, w in zip(parts, weights, strict=True)]
    terms = audit.fold_terms(whole, np.stack([whole.pred, *from_parts], axis=1))

    trained_on = []
    for share in range(len(SHARES) - 1):
        fewer = trials(others, share)
        _, from_fewer = predictions_of(fewer)
        terms += audit.fold_terms(from_fewer, from_fewer.pred[:, None])
        trained_on.append(fewer.n)
    return _Fold(whole, shrinkage, terms, [*trained_on, train.n])


def _people(terms: Terms, runs: Sequence[Run]) -> dict[str, Scores]:
    """Each person's ladder pools their own trials' terms."""
    if any(run.group is None for run in runs):
        return {}
    names = sorted({str(run.group) for run in runs})  # as `labels.labelled` numbers them
    return {name: ladder.summary(terms.of(terms.person == i)) for i, name in enumerate(names)}


def cross_validate(runs: Sequence[Run], folds: splits.Folds, config: Config) -> Findings:
    """`runs` have targets, and each has a trial."""
    features = make_features(runs, config)
    fold_of_trial = [fold[run.included] for fold, run in zip(folds.of_word, runs, strict=True)]
    moments = _moments(features, runs, fold_of_trial)
    numbers = sorted({fold for fold, _ in moments})
    if len(numbers) < 2:
        raise ValueError("only one fold has trials left after rejection; see `silentread check`")

    done = []
    for fold in tqdm(numbers, "folds", delay=2, leave=False):
        val = [splits.only(run, own == fold) for run, own in zip(runs, folds.of_word, strict=True)]
        val = [run for run in val if run.included.any()]
        x = torch.cat(
            [x[own == fold] for x, own in zip(features.by_run, fold_of_trial, strict=True)]
        )
        done.append(_run_fold(fold, moments, x.flatten(1), features, val, runs, config))

    def pooled(decoder: int) -> Terms:
        return ladder.pool([fold.terms[decoder] for fold in done])

    ladders = (ladder.summary(pooled(decoder)) for decoder in range(len(done[0].terms)))
    overall = next(ladders)
    time_course = []
    for bins in features.slices:
        start_s, end_s = (round((edge - features.before) * features.bin_s, 4) for edge in bins)
        time_course.append(TimeSlice(start_s, end_s, next(ladders)))
    scalp = {channel: next(ladders) for channel in config.channels}

    everything = linear.total(moments.values())
    hours = recorded_hours(runs, config)
    trained_hours = hours * np.mean([fold.trained_on for fold in done], axis=0) / everything.n
    curve = zip(trained_hours.tolist(), [*ladders, overall], strict=True)
    joined = predictions.join([fold.predictions for fold in done])
    chosen = [fold.shrinkage for fold in done]
    return Findings(
        scores=_gains(joined) | overall,
        people=_people(pooled(0), runs),
        time_course=time_course,
        scalp=scalp,
        learning_curve=[CurvePoint(*point) for point in curve],
        hours=hours,
        predictions=joined,
        decoder=linear.Solver(everything.columns(features.window)).solve(
            max(chosen, key=chosen.count)
        ),
    )


def _gains(joined: Predictions) -> Scores:
    """The paper's gains, unless no pool has the eleven distinct words that a top ten needs."""
    pools = metrics.rows_by_label(metrics.codes(joined.fold * (joined.run.max() + 1) + joined.run))
    distinct = (set(map(metrics.core, joined.words[rows[: metrics.POOL]])) for rows in pools)
    return audit.gains(joined) if any(len(words) > metrics.TOP for words in distinct) else {}
