"""The paper's claims, each tested in a study's fits against a 95% interval."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

import eval as metrics
from silentread import CHANNELS
from study import text
from study.decoders.results import CONTEXTUAL, NO_VISUAL, PLAIN, Result
from study.report import compare
from study.report.compare import Fits, Level, select

Weights = Mapping[Level, float]  # a contrast is the sum of each level's weight times its gain
SMALL_PP = 1.0  # "no difference" is seen when the whole interval is nearer to zero than this
OTHER_SWEEP = {1: 3, 3: 1}  # these two share some factors, so either can stand in


class Contrast(NamedTuple):
    """A comparison between the levels of one factor."""

    factor: str
    weigh: Callable[[Sequence[Level]], Weights]  # given the levels that were run


def difference(factor: str, level: Level, minus: Level) -> Contrast:
    return Contrast(factor, lambda levels: {level: 1, minus: -1})


def last_doubling(fractions: Sequence[float]) -> Weights:
    """The most data, less the fraction that is nearest to half of it."""
    *smaller, most = sorted(fractions)
    half = min(smaller, key=lambda fraction: abs(fraction - most / 2))
    return {most: 1, half: -1}


def no_jitter(shifts_s: Sequence[float]) -> Weights:
    """No shift, less the largest."""
    return {0.0: 1, max(shifts_s): -1}


@dataclass(frozen=True)
class Claim:
    """That a gain, or a contrast of gains, has its whole interval between `above` and `below`."""

    sentence: str
    sweep: int
    metric: str = "selection_free"
    where: Mapping[str, Level] = field(default_factory=dict)  # the fits that it is about
    contrast: Contrast | None = None
    above: float = 0.0  # pp
    below: float = math.inf
    built_in: bool = True  # the simulator is made so that it holds


CLAIMS = (
    Claim("§3.1 Words are decodable within a passage", sweep=1, where={"cell": PLAIN}),
    Claim(
        "Beyond the paper: word length does not explain that",
        sweep=1,
        metric="selection_free_length_matched",
        where={"cell": PLAIN},
    ),
    Claim(
        "§3.1 Contextual targets and the transformer add context tracking",
        sweep=1,
        metric="context_tracking",
        contrast=difference("cell", CONTEXTUAL, minus=PLAIN),
    ),
    Claim(
        "§3.2 Position alone earns the contextual model a gain",
        sweep=1,
        metric="position_only",
        where={"cell": CONTEXTUAL},
        built_in=False,
    ),
    Claim(
        "§3.2 A gain remains once position is subtracted",
        sweep=1,
        metric="selection_free_position_corrected",
        where={"cell": CONTEXTUAL},
    ),
    Claim(
        "§3.3 Rare words are decodable", sweep=1, metric="within_run_rare", where={"cell": PLAIN}
    ),
    Claim(
        "§3.3 Mid-frequency words are decodable",
        sweep=1,
        metric="within_run_mid",
        where={"cell": PLAIN},
    ),
    Claim(
        "§3.4 The gain grows with each decade of data",
        sweep=2,
        where={"cell": PLAIN},
        contrast=Contrast("train_fraction", compare.slope_weights),
    ),
    Claim(
        "§3.4 The last doubling of the data still helps",
        sweep=2,
        where={"cell": PLAIN},
        contrast=Contrast("train_fraction", last_doubling),
    ),
    Claim(
        "§3.5 Removing O1, O2, T5 and T6 costs gain",
        sweep=3,
        contrast=difference("channels", CHANNELS, minus=NO_VISUAL),
    ),
    Claim(
        "§3.5 A gain remains without them",
        sweep=3,
        metric="selection_free_position_corrected",
        where={"channels": NO_VISUAL},
    ),
    Claim(
        "§3.5 Context tracking does not need them (within 1 pp)",
        sweep=3,
        metric="context_tracking",
        where={"layer": 20},
        contrast=difference("channels", CHANNELS, minus=NO_VISUAL),
        above=-SMALL_PP,
        below=SMALL_PP,
    ),
    Claim(
        "§3.6 Onset and offset locks do alike (within 1 pp)",
        sweep=1,
        contrast=difference("lock", "onset", minus="offset"),
        above=-SMALL_PP,
        below=SMALL_PP,
    ),
    Claim(
        "§3.6 A 0.7 s window beats 0.5 s",
        sweep=3,
        contrast=difference("window_s", 0.7, minus=0.5),
    ),
    Claim(
        "§3.6 A 0.9 s window adds no more (under 1 pp)",
        sweep=3,
        contrast=difference("window_s", 0.9, minus=0.7),
        above=-math.inf,
        below=SMALL_PP,
    ),
    Claim("§3.6 Jitter in training costs gain", sweep=1, contrast=Contrast("shift_s", no_jitter)),
    Claim(
        "§3.7 Baseline subtraction costs gain",
        sweep=1,
        contrast=difference("baseline", False, minus=True),
        built_in=False,
    ),
    Claim(
        "§3.7 Masking within-run negatives costs gain",
        sweep=1,
        contrast=difference("mask_negatives", False, minus=True),
        built_in=False,
    ),
)


class Estimate(NamedTuple):
    value: float  # pp
    margin: float  # half the width of its 95% interval; NaN if it has none


def contrast(terms: Sequence[tuple[float, Result]], metric: str) -> Estimate:
    """The sum of each weight times its fit's score.

    Selection-free gains on the same runs are paired, run by run. Otherwise the fits' margins are
    added, which errs wide.
    """
    value = sum(weight * fit.scores[metric] for weight, fit in terms)

    _, first = terms[0]
    same_runs = all(fit.validation_runs == first.validation_runs for _, fit in terms)
    if metric == "selection_free" and same_runs:
        by_run = np.zeros(len(first.selection_free_by_run))
        for weight, fit in terms:
            by_run += weight * np.array(fit.selection_free_by_run, float)
        runs = first.history[0]["runs"]
        margin = metrics.margin(by_run, np.array(runs["unit"]), np.array(runs["trials"]))
        return Estimate(value, margin)

    margin = 0.0
    for weight, fit in terms:
        own_margin = fit.scores[f"{metric}_high"] - fit.scores[metric]
        margin += abs(weight) * own_margin
    return Estimate(value, margin)


def _estimates(claim: Claim, fits: Fits) -> list[Estimate]:
    """The claim's figure from each fit, or each matched set, that can test it."""
    fits = select(fits, **claim.where)
    if claim.contrast is None:
        return [contrast([(1, fit)], claim.metric) for fit in fits]
    estimates = []
    for matched in compare.matched_sets(fits, claim.contrast.factor):
        weights = claim.contrast.weigh(list(matched))
        if all(level in matched for level in weights):
            terms = [(weight, matched[level]) for level, weight in weights.items()]
            estimates.append(contrast(terms, claim.metric))
    return estimates


def _evidence(claim: Claim, study: Fits) -> Fits:
    """The fits in which to test a claim."""
    fits = compare.sweep_fits(study, claim.sweep)
    if claim.sweep in OTHER_SWEEP and not _estimates(claim, fits):
        fits = compare.sweep_fits(study, OTHER_SWEEP[claim.sweep])
    if claim.contrast is None:  # prefer the fits of the tables to every variation on them
        cells = compare.by_level(fits, "cell")
        in_tables = [fit for group in cells.values() for fit in group]
        if select(in_tables, **claim.where):
            return in_tables
    return fits


def line(claim: Claim, study: Fits) -> str:
    """One claim: seen, not seen or not tested, with its figure."""
    estimates = _estimates(claim, _evidence(claim, study))
    if not estimates:
        return f"- {claim.sentence}: **not tested**."
    value, margin = np.mean(estimates, axis=0)
    seen = claim.above < value - margin and value + margin < claim.below

    if math.isnan(margin):
        status = "**not tested**, for want of an interval"
    elif seen and claim.built_in and study[0].simulated:
        status = "**seen** (a check of the pipeline)"
    elif seen:
        status = "**seen**"
    elif study[0].preset == "quick":
        status = "**not tested at the paper's size**"
    else:
        status = "**not seen**"
    figure = text.interval(metrics.with_interval("gain", value, margin), "gain")
    return f"- {claim.sentence}: {status}; {figure} pp."
