"""The paper's claims, each seen, not seen or not run in a study's fits."""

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
from study.evidence.ladder import RUNGS, rungs_shown
from study.report import compare
from study.report.compare import Fits, Level, select
from study.report.tables import mean_and_sd

Weights = Mapping[Level, float]  # a contrast is the sum of each level's weight times its gain
SMALL_PP = 1.0  # "no difference" is seen when the whole interval is nearer to zero than this
SEEDS_DIFFER_PP = 1.4  # in the within-run gain, as measured under the quick preset
OTHER_SWEEP = {1: 3, 3: 1}  # these two share some factors, so either can stand in


class Contrast(NamedTuple):
    """A comparison between the levels of one factor."""

    factor: str
    weigh: Callable[[Sequence[Level]], Weights]  # given the levels that were run


def difference(factor: str, level: Level, minus: Level) -> Contrast:
    return Contrast(factor, lambda levels: {level: 1, minus: -1})


def last_doubling(fractions: Sequence[float]) -> Weights:
    """The most data, less about half of it. With no such fraction, the claim is not run."""
    *smaller, most = sorted(fractions)
    about_half = [fraction for fraction in smaller if 0.35 < fraction / most < 0.65]
    half = min(about_half, key=lambda fraction: abs(fraction - most / 2), default=most / 2)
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
    words: str | None = None  # "all", "rare" or "mid": those that must be decoded beyond length


CLAIMS = (
    Claim("§3.1 Words are decodable within a passage", sweep=1, where={"cell": PLAIN}, words="all"),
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
    ),
    Claim(
        "§3.2 A gain remains once position is subtracted",
        sweep=1,
        metric="selection_free_position_corrected",
        where={"cell": CONTEXTUAL},
    ),
    Claim(
        "§3.3 Rare words are decodable",
        sweep=1,
        metric="within_run_rare",
        where={"cell": PLAIN},
        words="rare",
    ),
    Claim(
        "§3.3 Mid-frequency words are decodable",
        sweep=1,
        metric="within_run_mid",
        where={"cell": PLAIN},
        words="mid",
    ),
    Claim(
        "§3.4 The gain grows with each tenfold rise in data",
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
        "§3.6 A 0.9 s window does not beat 0.7 s by 1 pp",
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
    ),
    Claim(
        "§3.7 Masking within-run negatives costs gain",
        sweep=1,
        contrast=difference("mask_negatives", False, minus=True),
    ),
)


class Estimate(NamedTuple):
    value: float  # pp
    margin: float  # half the width of its 95% interval; NaN if it has none


def _text_sd(fit: Result) -> float:
    """What people who read the same text add to the standard error of a fit's gain."""
    return math.sqrt(np.mean([entry["runs"].get("text_variance", 0) for entry in fit.history[1:]]))


def contrast(terms: Sequence[tuple[float, Result]], metric: str) -> Estimate:
    """The sum of each weight times its fit's score.

    Selection-free gains on one fold's runs are paired, run by run. What cannot be paired is added
    as if the fits' errors never cancelled, which errs wide.
    """
    value = sum(weight * fit.scores[metric] for weight, fit in terms)

    _, first = terms[0]
    same_runs = all(fit.validation_runs == first.validation_runs for _, fit in terms)
    if metric == "selection_free" and len(terms) > 1 and same_runs and not first.folds:
        by_run = np.zeros(len(first.selection_free_by_run))
        text_sd = 0.0
        for weight, fit in terms:
            by_run += weight * np.array(fit.selection_free_by_run, float)
            text_sd += abs(weight) * _text_sd(fit)
        runs = first.history[0]["runs"]
        unit = np.array(runs["unit"])
        return Estimate(value, metrics.margin(by_run, unit, np.array(runs["trials"]), text_sd**2))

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


def seeds_differ(study: Fits, metric: str) -> float:
    """The root mean square difference between two seeds, from the study's own if it has several."""
    own = [fit for fit in study if fit.experiment != "impostor"]
    sets = [list(matched.values()) for matched in compare.matched_sets(own, "seed")]
    variances = [np.var(compare.values(fits, metric), ddof=1) for fits in sets]
    return math.sqrt(2 * np.mean(variances)) if variances else SEEDS_DIFFER_PP


def _is_beyond_length(fit: Result, words: str) -> bool:
    """Whether the fit's verdict is `word`, and would be for these words alone."""
    if fit.verdict != "word":
        return False
    if words == "all":
        return True
    if not fit.has_ladder:  # the older rule
        return fit.scores[f"length_matched_{words}_low"] > 0
    own = {key + end: fit.scores[f"{words}_{key}{end}"] for key in RUNGS for end in ("", "_low")}
    return "dprime_beyond_length" in RUNGS[: rungs_shown(own)]


def _most(outcomes: Sequence[bool]) -> bool:
    return sum(outcomes) > len(outcomes) / 2


class Finding(NamedTuple):
    status: str  # "seen", "not seen" or "not run"
    figure: str = ""  # one estimate with its 95% interval, or the mean ± SD of several
    remark: str = ""


def judge(claim: Claim, study: Fits) -> Finding:
    """Several estimates have no joint interval here, so most must hold by their own."""
    fits = _evidence(claim, study)
    estimates = _estimates(claim, fits)
    if not estimates:
        return Finding("not run")

    def holds(value: float, margin: float) -> bool:
        return claim.above < value - margin and value + margin < claim.below

    values = [estimate.value for estimate in estimates]
    held = [holds(*estimate) for estimate in estimates]
    if len(estimates) == 1:
        figure = text.interval(metrics.with_interval("gain", *estimates[0]), "gain")
    else:
        figure = f"{mean_and_sd(values)}; holds in {sum(held)} of {len(held)}"

    if all(math.isnan(estimate.margin) for estimate in estimates):
        return Finding("not seen", figure, "it has no interval")
    if not _most(held):
        return Finding("not seen", figure)
    if claim.contrast:
        seeds = seeds_differ(study, claim.metric)
        if not holds(float(np.mean(values)), seeds / math.sqrt(len(values))):
            return Finding("not seen", figure, f"seeds differ by {seeds:.1f} pp")
    if claim.words:
        beyond = [_is_beyond_length(fit, claim.words) for fit in select(fits, **claim.where)]
        if not _most(beyond):
            return Finding("not seen", figure, "not shown beyond length")
        return Finding("seen", figure, "beyond length too")
    return Finding("seen", figure)


def table(study: Fits) -> str:
    rows = []
    for claim in CLAIMS:
        status, figure, remark = judge(claim, study)
        status = f"**{status}**: {remark}" if remark else f"**{status}**"
        rows.append([claim.sentence, status, figure])
    return text.table(["claim", "here", "gain or difference, pp"], rows)
