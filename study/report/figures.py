"""Figures 3 to 9 and S1, as panels of bars and lines. Needs the `plot` extra."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from study import cache, compare
from study.compare import Fits
from study.tables import PAPER, label

Panel = tuple[str, Callable[[Any], None] | None]  # its title, and how to draw it if it was run
Groups = Mapping[str, Fits]
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")  # Okabe and Ito
MARKERS = "os^Dv*"
GAIN = "gain (pp)"
REGIMES = ("within_run", "overall", "context_tracking")
PROBES = ("position_only", "preceding_eeg", "current_trial")
BINS = tuple(PAPER["Table 3"]["metrics"])
AXES = {
    "window_s": "window length (s)",
    "shift_s": "largest shift in training (s)",
    "lr": "learning rate",
    "batch_runs": "runs in a batch",
    "baseline": "baseline subtraction",
    "mask_negatives": "same-run negatives masked",
    "learn_temperature": "temperature learned",
    "lock": "window lock",
    "cell": "targets and sequence model",
}


def bars(ax: Any, groups: Groups, metrics: Sequence[str], xlabel: str) -> None:
    """A bar for each group and metric: mean ± SD with the fits as dots, or one fit's interval."""
    width = 0.8 / len(metrics)
    for m, metric in enumerate(metrics):
        for g, fits in enumerate(groups.values()):
            x, y = g + (m + 0.5) * width - 0.4, compare.values(fits, metric)
            error = (
                np.std(y, ddof=1) if len(y) > 1 else fits[0].get(f"{metric}_high", math.nan) - y[0]
            )
            name = label(metric) if g == 0 and len(metrics) > 1 else None
            ax.bar(x, np.mean(y), width, yerr=error, capsize=2, color=COLOURS[m], label=name)
            if len(y) > 1:
                ax.plot(x + width * np.linspace(-0.3, 0.3, len(y)), y, "k.", ms=2, alpha=0.3)
    ax.set_xticks(range(len(groups)), [f"{name}\nn = {len(fits)}" for name, fits in groups.items()])
    ax.axhline(0, color="black", lw=0.8)
    single = {"epoch": "selected epoch"}.get(metrics[0], f"{label(metrics[0])} {GAIN}")
    ax.set(xlabel=AXES.get(xlabel, xlabel), ylabel=GAIN if len(metrics) > 1 else single)


def lines(ax: Any, series: Mapping[str, tuple[Any, Any]], xlabel: str, ylabel: str = GAIN) -> None:
    """A line for each (x, the fits' values at each x): the mean, in a band of ± SD."""
    for s, (name, (x, y)) in enumerate(series.items()):
        mean, sd = np.mean(y, axis=1), np.std(y, axis=1, ddof=int(len(y[0]) > 1))
        style = {"marker": MARKERS[s % 6], "ms": 4, "markevery": 1 + len(x) // 15}
        ax.plot(x, mean, color=COLOURS[s % 6], label=name, **style)
        ax.fill_between(x, mean - sd, mean + sd, color=COLOURS[s % 6], alpha=0.15, lw=0)
    if ylabel.endswith(GAIN):
        ax.axhline(0, color="black", lw=0.8)
    ax.set(xlabel=xlabel, ylabel=ylabel)


def bar_panel(title: str, fits: Fits, factor: str, metrics: Sequence[str] = REGIMES[:1]) -> Panel:
    groups = compare.by_level(fits, factor)
    return title, partial(bars, groups=groups, metrics=metrics, xlabel=factor) if groups else None


def scaling_panel(title: str, study: Fits, cells: Sequence[str], metrics: Sequence[str]) -> Panel:
    arms = {cell: arm for cell in cells if (arm := compare.scaling(study, cell))}

    def draw(ax: Any) -> None:
        series = {}
        for cell, arm in arms.items():
            x = np.array([float(fraction) for fraction in arm])
            for metric in metrics:
                name = label(metric)
                if len(metrics) == 1:
                    slope, at_all, _ = compare.log_linear(arm, metric)
                    ax.plot(x, at_all + slope * np.log10(x), "k:", lw=1)
                    name = f"{cell}: {slope:+.1f} pp per decade"
                series[name] = x, [compare.values(fits, metric) for fits in arm.values()]
        lines(ax, series, "share of the training runs (log scale)")
        ax.set_xscale("log")
        ax.set_xticks([0.1, 0.2, 0.5, 1], ["0.1", "0.2", "0.5", "1"])
        ax.minorticks_off()

    return title, draw if arms else None


def history_panel(title: str, fits: Fits, key: str, ylabel: str) -> Panel:
    cells = compare.by_level(compare.where(fits, "mask_negatives: no"), "cell")
    series = {}
    for cell, group in cells.items():
        y = np.array([[entry[key] for entry in r["history"]] for r in group], float).T
        series[cell] = np.arange(len(y)), y
    return title, partial(lines, series=series, xlabel="epoch", ylabel=ylabel) if cells else None


def panels(study: Fits) -> dict[str, list[Panel]]:
    """Each figure's panels, by its number and title."""
    one, three = compare.source(study, 1), compare.source(study, 3)
    swept = any(r["experiment"] in ("sweep1", "sweep3") for r in study)
    both = {"Sweep 1": one, "Sweep 3": three} if swept else {"All cells": one}
    plain, contextual = arms = compare.CELLS[0], compare.CELLS[3]
    corrected = [metric.replace("within_run", "position_corrected") for metric in BINS]
    tuned = {
        "lr": three,
        "batch_runs": three,
        "baseline": one,
        "mask_negatives": one,
        "learn_temperature": one,
    }
    return {
        "3. The gain, decomposed": [
            bar_panel(name, f, "cell", REGIMES) for name, f in both.items()
        ],
        "4. Position probes": [
            *(bar_panel(name, fits, "cell", PROBES) for name, fits in both.items()),
            bar_panel("Position-corrected, by frequency", one or three, "cell", corrected),
            scaling_panel(f"Scaling, {contextual}", study, [contextual], PROBES),
        ],
        "5. Word frequency": [bar_panel(name, fits, "cell", BINS) for name, fits in both.items()],
        "6. Scaling with the training data": [
            scaling_panel("Within-run gain", study, arms, REGIMES[:1]),
            *(scaling_panel(f"Regimes, {cell}", study, [cell], REGIMES) for cell in arms),
            *(scaling_panel(f"Frequency bins, {cell}", study, [cell], BINS) for cell in arms),
        ],
        "7. Channel ablation": [
            bar_panel("Regimes", three, "channels", REGIMES),
            bar_panel("Frequency bins", three, "channels", BINS),
            *(
                bar_panel(c, compare.where(three, f"cell: {c}"), "channels")
                for c in (plain, contextual)
            ),
        ],
        "8. Window lock, length and jitter": [
            bar_panel("Lock", one, "lock"),
            bar_panel("Length", three, "window_s"),
            *(
                bar_panel(f"Jitter, {name}" if swept else "Jitter", f, "shift_s")
                for name, f in both.items()
            ),
        ],
        "9. Optimisation factors": [
            bar_panel(f"{AXES[factor].capitalize()}: {what}", fits, factor, [metric])
            for what, metric in (("gain", "within_run"), ("epoch", "epoch"))
            for factor, fits in tuned.items()
        ],
        "S1. Training dynamics": [
            history_panel(f"{name}: {what}", fits, key, ylabel)
            for name, fits in both.items()
            for what, key, ylabel in (
                ("gain", "within_run", f"within-run {GAIN}"),
                ("loss", "val_loss", "validation loss (nats)"),
            )
        ],
    }


def draw(study: Fits, folder: Path, prefix: str) -> Iterator[str]:
    """Write a study's figures, and give the Markdown for each."""
    mark = " (simulated)" * study[0]["simulated"]
    for name, wanted in panels(study).items():
        heading = f"Figure {name}{mark}"
        if not (run := [(title, paint) for title, paint in wanted if paint]):
            yield f"### {heading}\n\nNot run."
            continue
        columns = 5 if len(run) == 10 else 2 if len(run) == 4 else min(len(run), 3)
        rows, path = (
            math.ceil(len(run) / columns),
            f"figures/{prefix}figure-{name.split('.')[0]}.png",
        )
        with matplotlib.rc_context(
            {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
        ):
            figure = Figure((max(6.4, 4.8 * columns), 0.4 + 3.7 * rows), layout="constrained")
            figure.suptitle(f"{heading}, {study[0]['preset']} preset")
            for i, (title, paint) in enumerate(run):
                paint(ax := figure.add_subplot(rows, columns, i + 1))
                ax.set_title(title, loc="left", fontsize=10, pad=20)
                if count := len(ax.get_legend_handles_labels()[1]):
                    ax.legend(
                        ncols=count,
                        loc="lower left",
                        bbox_to_anchor=(0, 1),
                        borderpad=0,
                        borderaxespad=0.3,
                        columnspacing=0.8,
                        handlelength=1,
                        frameon=False,
                        fontsize=8,
                    )
            with cache.whole(folder / path) as partial_path:
                figure.savefig(partial_path, dpi=110)
        missing = "; ".join(title for title, paint in wanted if not paint)
        yield f"### {heading}\n\n![{heading}]({path})" + f"\n\nNot run: {missing}." * bool(missing)
