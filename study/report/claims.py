"""The paper's claims, each tested in a study's fits against a 95% interval."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

import eval as metrics
from study import compare, text
from study.compare import Fits
from study.fits import Result
from study.sweeps import CUT, FULL

Weights = Mapping[str, float]  # of a contrast, by level
SMALL_PP = 1.0  # "no difference" is seen when the whole interval is nearer to zero than this


class Claim(NamedTuple):
    sentence: str
    sweep: int
    metric: str = "selection_free"
    where: tuple[str, ...] = ()
    factor: str | None = None  # with `weights`, a contrast between its levels
    weights: Callable[[Sequence[str]], Weights] | None = None
    low: float = 0  # the interval must lie between these two
    high: float = math.inf
    built_in: bool = True  # the simulator is made so that it holds


def minus(a: str, b: str) -> Callable[[Sequence[str]], Weights]:
    return lambda levels: {a: 1, b: -1}


def last_doubling(levels: Sequence[str]) -> Weights:
    *smaller, most = sorted(levels, key=float)
    return {most: 1, min(smaller, key=lambda x: abs(float(x) - float(most) / 2)): -1}


def no_jitter(levels: Sequence[str]) -> Weights:
    return {"0": 1, max(levels, key=float): -1}


PLAIN, CONTEXTUAL = ("cell: L0, no TF",), ("cell: L20, TF",)
CLAIMS = (
    Claim("§3.1 Words are decodable within a passage", 1, where=PLAIN),
    Claim(
        "Beyond the paper: word length does not explain that",
        1,
        "selection_free_length_matched",
        PLAIN,
    ),
    Claim(
        "§3.1 Contextual targets and the transformer add context tracking",
        1,
        "context_tracking",
        (),
        "cell",
        minus("L20, TF", "L0, no TF"),
    ),
    Claim(
        "§3.2 Position alone earns the contextual model a gain",
        1,
        "position_only",
        CONTEXTUAL,
        built_in=False,
    ),
    Claim(
        "§3.2 A gain remains once position is subtracted",
        1,
        "selection_free_position_corrected",
        CONTEXTUAL,
    ),
    Claim("§3.3 Rare words are decodable", 1, "within_run_rare", PLAIN),
    Claim("§3.3 Mid-frequency words are decodable", 1, "within_run_mid", PLAIN),
    Claim(
        "§3.4 The gain grows with each decade of data",
        2,
        where=PLAIN,
        factor="train_fraction",
        weights=compare.slope_weights,
    ),
    Claim(
        "§3.4 The last doubling of the data still helps",
        2,
        where=PLAIN,
        factor="train_fraction",
        weights=last_doubling,
    ),
    Claim(
        "§3.5 Removing O1, O2, T5 and T6 costs gain",
        3,
        factor="channels",
        weights=minus(FULL, CUT),
    ),
    Claim(
        "§3.5 A gain remains without them",
        3,
        "selection_free_position_corrected",
        (f"channels: {CUT}",),
    ),
    Claim(
        "§3.5 Context tracking does not need them (within 1 pp)",
        3,
        "context_tracking",
        ("layer: 20",),
        "channels",
        minus(FULL, CUT),
        -SMALL_PP,
        SMALL_PP,
    ),
    Claim(
        "§3.6 Onset and offset locks do alike (within 1 pp)",
        1,
        factor="lock",
        weights=minus("onset", "offset"),
        low=-SMALL_PP,
        high=SMALL_PP,
    ),
    Claim("§3.6 A 0.7 s window beats 0.5 s", 3, factor="window_s", weights=minus("0.7", "0.5")),
    Claim(
        "§3.6 A 0.9 s window adds no more (under 1 pp)",
        3,
        factor="window_s",
        weights=minus("0.9", "0.7"),
        low=-math.inf,
        high=SMALL_PP,
    ),
    Claim("§3.6 Jitter in training costs gain", 1, factor="shift_s", weights=no_jitter),
    Claim(
        "§3.7 Baseline subtraction costs gain",
        1,
        factor="baseline",
        weights=minus("no", "yes"),
        built_in=False,
    ),
    Claim(
        "§3.7 Masking within-run negatives costs gain",
        1,
        factor="mask_negatives",
        weights=minus("no", "yes"),
        built_in=False,
    ),
)


def contrast(terms: Sequence[tuple[float, Result]], metric: str) -> tuple[float, float]:
    """A weighted sum of fits' values, and half its interval.

    Selection-free gains are paired run by run. Other margins are added, which errs wide.
    """
    value = sum(weight * r[metric] for weight, r in terms)
    first = terms[0][1]
    if metric == "selection_free" and all(
        r["validation_runs"] == first["validation_runs"] for _, r in terms
    ):
        by_run = np.sum([w * np.array(r["selection_free_by_run"], float) for w, r in terms], axis=0)
        runs = first["history"][0]["runs"]
        return value, metrics.margin(by_run, np.array(runs["unit"]), np.array(runs["trials"]))
    return value, sum(abs(weight) * (r[f"{metric}_high"] - r[metric]) for weight, r in terms)


def measure(claim: Claim, fits: Fits) -> list[tuple[float, float]]:
    """The claim's figure and margin, from each fit or matched set that can test it."""
    fits = compare.where(fits, *claim.where)
    if not (claim.factor and claim.weights):
        return [contrast([(1, r)], claim.metric) for r in fits]
    out = []
    for one in compare.matched_sets(fits, claim.factor):
        weights = claim.weights(list(one))
        if set(weights) <= set(one):
            out.append(contrast([(w, one[level]) for level, w in weights.items()], claim.metric))
    return out


def line(claim: Claim, study: Fits) -> str:
    """One claim: seen, not seen or not tested, with its figure."""
    fits = compare.source(study, claim.sweep)
    if claim.sweep != 2 and not measure(claim, fits):  # Sweeps 1 and 3 share some factors
        fits = compare.source(study, 4 - claim.sweep)
    if not claim.factor:  # the fits of the tables, and not every variation on them
        matched = [r for group in compare.by_level(fits, "cell").values() for r in group]
        fits = matched if compare.where(matched, *claim.where) else fits
    if not (found := measure(claim, fits)):
        return f"- {claim.sentence}: **not tested**."
    value, half = np.mean(found, axis=0)
    if math.isnan(half):
        status = "**not tested**, for want of an interval"
    elif claim.low < value - half and value + half < claim.high:
        built_in = study[0]["simulated"] and claim.built_in
        status = "**seen** (a check of the pipeline)" if built_in else "**seen**"
    elif study[0]["preset"] == "quick":
        status = "**not tested at the paper's size**"
    else:
        status = "**not seen**"
    figure = text.interval(metrics.with_interval("gain", value, half), "gain")
    return f"- {claim.sentence}: {status}; {figure} pp."
