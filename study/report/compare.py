"""Which fits may be averaged or compared: those on the same data that match in all else."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from study import cache
from study.fits import Result
from study.sweeps import FACTORS, level

Fits = Sequence[Result]
VARIED = (*FACTORS, "seed", "fold")
CELLS = ("L0, no TF", "L0, TF", "L20, no TF", "L20, TF")


def studies(results: Fits) -> list[list[Result]]:
    """Fits with the same data, code and fixed settings, the newest study first."""
    found: dict[str, list[Result]] = {}
    for r in sorted(results, key=lambda r: -r["finished"]):
        fixed = {name: value for name, value in r["config"].items() if name not in VARIED}
        found.setdefault(cache.digest(r["study"], r["code"], r["preset"], fixed), []).append(r)
    return list(found.values())


def source(study: Fits, sweep: int) -> list[Result]:
    """The fits that stand for a sweep: its own, or else those from `fit` and `reproduce`."""
    fits = [r for r in study if r["experiment"] == f"sweep{sweep}"]
    fits = fits or [r for r in study if r["experiment"] == "fit"]
    most = max((r["config"]["train_fraction"] for r in fits), default=1)
    return [r for r in fits if sweep == 2 or r["config"]["train_fraction"] == most]


def where(fits: Fits, *tests: str) -> list[Result]:
    """The fits that pass tests such as "layer: 20"."""
    wanted = [test.split(": ", 1) for test in tests]
    return [r for r in fits if all(level(r["config"], name) == value for name, value in wanted)]


def matched_sets(fits: Fits, factor: str) -> list[dict[str, Result]]:
    """Sets of fits, by level, that differ in nothing but `factor`."""
    own = ("layer", "transformer") if factor == "cell" else (factor,)
    sets: dict[str, dict[str, Result]] = {}
    for r in fits:
        rest = repr([r["config"][name] for name in VARIED if name not in own])
        sets.setdefault(rest, {})[level(r["config"], factor)] = r
    return [one for one in sets.values() if len(one) > 1]


def order(name: str) -> tuple[float, str]:
    try:
        return float(name), ""
    except ValueError:
        return CELLS.index(name) if name in CELLS else math.inf, name


def by_level(fits: Fits, factor: str) -> dict[str, list[Result]]:
    """Fits by level, from the fullest matched sets, so that a partial grid biases no mean.

    Cells are given even where none match, so that a single fit has its row.
    """
    if sets := matched_sets(fits, factor):
        counts = Counter(tuple(sorted(one, key=order)) for one in sets)
        levels = max(counts, key=lambda names: (len(names), counts[names]))
        return {name: [one[name] for one in sets if set(one) == set(levels)] for name in levels}
    cells = {level(r["config"], factor) for r in fits} if factor == "cell" else set()
    return {name: where(fits, f"cell: {name}") for name in sorted(cells, key=order)}


def values(fits: Fits, metric: str) -> list[float]:
    return [r[metric] for r in fits]


def scaling(study: Fits, cell: str) -> dict[str, list[Result]]:
    """§3.4: one cell's fits by training fraction."""
    return by_level(where(source(study, 2), f"cell: {cell}"), "train_fraction")


def slope_weights(fractions: Sequence[str]) -> dict[str, float]:
    """The least-squares slope on log10(fraction) is the sum of these weights times the gains."""
    x = np.log10([float(fraction) for fraction in fractions])
    return dict(zip(fractions, (x - x.mean()) / (len(x) * x.var()), strict=True))


def log_linear(arm: dict[str, list[Result]], metric: str) -> tuple[float, float, float]:
    """Table 4: slope in pp per decade, the fit's value at all the data, and R² (NaN if flat)."""
    x = np.log10([float(fraction) for fraction in arm])
    y = np.array([np.mean(values(fits, metric)) for fits in arm.values()])
    slope = float(y @ list(slope_weights(list(arm)).values()))
    r2 = slope**2 * x.var() / y.var() if y.var() > 1e-18 else math.nan
    return slope, y.mean() - slope * x.mean(), r2
