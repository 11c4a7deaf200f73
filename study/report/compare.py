"""Which fits may be averaged or compared: those on the same data that match in all else.

A study is the fits that share their data, their code and every setting that no sweep varies.
A result that pools folds is one fit, and is never set beside those of single folds.
A factor is the name of a setting, or "cell" for the layer and the transformer together.
A level is a factor's value.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from study.decoders.results import CELLS, Cell, Result, in_words
from study.decoders.sweeps import FACTORS
from study.evidence.describe import PROBES

Fits = Sequence[Result]
Level = Any  # a setting's value as Config holds it, or a Cell
Groups = dict[Level, list[Result]]
VARIED = (*FACTORS, "seed", "fold")  # the settings that may differ within a study


# Choosing fits


def studies(results: Fits) -> list[list[Result]]:
    """The results by study, the newest first."""
    found: dict[tuple, list[Result]] = {}
    for fit in sorted(results, key=lambda fit: fit.finished, reverse=True):
        fixed = [value for name, value in asdict(fit.config).items() if name not in VARIED]
        shared = (fit.study, fit.code, fit.preset, *fit.folds, *fixed)
        found.setdefault(shared, []).append(fit)
    return list(found.values())


def level_of(fit: Result, factor: str) -> Level:
    if factor == "cell":
        return Cell.of(fit.config)
    return getattr(fit.config, factor)


def select(fits: Fits, **levels: Level) -> list[Result]:
    """The fits at the given levels, as in `layer=0, transformer=False` or `cell=PLAIN`."""
    for factor, level in levels.items():
        fits = [fit for fit in fits if level_of(fit, factor) == level]
    return list(fits)


def _with_most_data(fits: Fits) -> list[Result]:
    most = max((fit.config.train_fraction for fit in fits), default=1.0)
    return select(fits, train_fraction=most)


def sweep_fits(study: Fits, sweep: int) -> list[Result]:
    """The fits that stand for a sweep: its own, or else those from `fit` and `reproduce`."""
    fits = [fit for fit in study if fit.experiment == f"sweep{sweep}"]
    if not fits:
        fits = [fit for fit in study if fit.experiment in ("fit", "pooled")]
    if sweep == 2:  # the only one that varies the amount of training data
        return fits
    return _with_most_data(fits)


def main_fits(study: Fits) -> list[Result]:
    """The fits that speak for the study's own participants."""
    return sweep_fits(study, 1) or sweep_fits(study, 3) or _with_most_data(sweep_fits(study, 2))


def has_sweep(study: Fits, sweep: int) -> bool:
    return any(fit.experiment == f"sweep{sweep}" for fit in study)


# Comparing the levels of a factor


def _distinct_training(by_fraction: dict[Level, Result]) -> dict[Level, Result]:
    """Fractions that round to the same training runs are one point, at the largest of them."""
    kept = {by_fraction[fraction].train_trials: fraction for fraction in sorted(by_fraction)}
    return {fraction: by_fraction[fraction] for fraction in kept.values()}


def matched_sets(fits: Fits, factor: str) -> list[dict[Level, Result]]:
    """Sets of two or more fits, by level, that differ in nothing but `factor`."""
    own_settings = Cell._fields if factor == "cell" else (factor,)
    other_settings = [name for name in VARIED if name not in own_settings]
    sets: dict[tuple, dict[Level, Result]] = {}
    for fit in fits:
        shared = tuple(getattr(fit.config, name) for name in other_settings)
        matched = sets.setdefault(shared, {})
        matched[level_of(fit, factor)] = fit
    found = list(sets.values())
    if factor == "train_fraction":
        found = [_distinct_training(matched) for matched in found]
    return [matched for matched in found if len(matched) > 1]


def _order(level: Level) -> tuple[float, str]:
    """Numbers rise, the paper's cells keep its order, and the rest follow alphabetically."""
    if isinstance(level, int | float):
        return level, ""
    if level in CELLS:
        return CELLS.index(level), ""
    return math.inf, in_words(level)


def by_level(fits: Fits, factor: str) -> Groups:
    """Fits by level, from the fullest matched sets, so that a partial grid biases no mean.

    Cells are given even where none match, so that a single fit has its row.
    """
    sets = matched_sets(fits, factor)
    if sets:
        counts = Counter(frozenset(matched) for matched in sets)
        fullest = max(counts, key=lambda levels: (len(levels), counts[levels]))
        complete = [matched for matched in sets if set(matched) == fullest]
        levels = sorted(fullest, key=_order)
        return {level: [matched[level] for matched in complete] for level in levels}
    if factor == "cell":
        cells = {Cell.of(fit.config) for fit in fits}
        return {cell: select(fits, cell=cell) for cell in sorted(cells, key=_order)}
    return {}


def values(fits: Fits, metric: str) -> list[float]:
    """Each fit's score, or for "epoch" its selected epoch."""
    if metric == "epoch":
        return [fit.epoch for fit in fits]
    return [fit.scores[metric] for fit in fits]


def mean(fits: Fits, metric: str) -> float:
    return float(np.mean(values(fits, metric)))


def is_probed(fits: Fits, metric: str) -> bool:
    """False for a position probe in fits with no transformer, where it is zero by construction."""
    return not metric.startswith(PROBES) or any(fit.config.transformer for fit in fits)


# §3.4 Scaling with the training data


def by_fraction(study: Fits, cell: Cell) -> Groups:
    """One arm of Sweep 2: a cell's fits by training fraction."""
    arm = select(sweep_fits(study, 2), cell=cell)
    return by_level(arm, "train_fraction")


def slope_weights(fractions: Sequence[float]) -> dict[float, float]:
    """The least-squares slope on log10(fraction) is the sum of these weights times the gains."""
    decades = np.log10(fractions)
    weights = (decades - decades.mean()) / (len(decades) * decades.var())
    return dict(zip(fractions, weights, strict=True))


class LogLinear(NamedTuple):
    """Table 4: gain = at_all_data + slope × log10(fraction)."""

    slope: float  # pp per decade
    at_all_data: float  # pp
    r2: float  # NaN if the gain is flat


def log_linear(arm: Groups, metric: str) -> LogLinear:
    fractions = list(arm)
    decades = np.log10(fractions)
    gains = np.array([mean(fits, metric) for fits in arm.values()])
    weights = list(slope_weights(fractions).values())
    slope = float(gains @ weights)
    at_all_data = gains.mean() - slope * decades.mean()
    flat = gains.var() <= 1e-18  # nothing but rounding
    r2 = math.nan if flat else slope**2 * decades.var() / gains.var()
    return LogLinear(slope, at_all_data, r2)
