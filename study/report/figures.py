"""Figures 3 to 9 and S1, as panels of bars and lines. Needs the `plot` extra."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from silentread import Array
from study import store
from study.decoders.results import CONTEXTUAL, PLAIN, Cell, in_words
from study.report import compare
from study.report.compare import Fits, Groups, select
from study.report.tables import heading, label

COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")  # Okabe and Ito
MARKERS = "os^Dv*"
GAIN = "gain (pp)"
AXIS_LABELS = {
    "window_s": "window length (s)",
    "shift_s": "largest shift in training (s)",
    "lr": "learning rate",
    "batch_runs": "runs in a batch",
    "baseline": "baseline subtraction",
    "mask_negatives": "same-run negatives masked",
    "learn_temperature": "temperature learned",
    "lock": "window lock",
    "cell": "targets and sequence model",
    "channels": "channels",
}

# The metrics that share a panel
WITHIN_RUN = ("within_run",)
REGIMES = ("within_run", "overall", "context_tracking")
PROBES = ("position_only", "preceding_eeg", "current_trial")
BINS = ("within_run_rare", "within_run_mid", "within_run_frequent")
CORRECTED_BINS = (
    "position_corrected_rare",
    "position_corrected_mid",
    "position_corrected_frequent",
)


class Panel(NamedTuple):
    title: str
    paint: Callable[[Axes], None] | None  # None if its fits were not run


class Curve(NamedTuple):
    name: str
    x: Array  # (points,)
    y: Array  # (points, fits)


# Bars and lines


def _error_bar(fits: Fits, metric: str) -> float:
    """The SD over fits, or half of a single fit's 95% interval."""
    values = compare.values(fits, metric)
    if len(values) > 1:
        return float(np.std(values, ddof=1))
    high = fits[0].scores.get(f"{metric}_high", math.nan)
    return high - values[0]


def _paint_bars(ax: Axes, groups: Groups, factor: str, metrics: Sequence[str]) -> None:
    """A bar for each level and metric: the mean, with the fits as dots if there are several."""
    width = 0.8 / len(metrics)
    for m, metric in enumerate(metrics):
        for place, fits in enumerate(groups.values()):
            x = place + (m + 0.5) * width - 0.4
            y = compare.values(fits, metric)
            error = _error_bar(fits, metric)
            legend = label(metric) if place == 0 and len(metrics) > 1 else None
            ax.bar(x, np.mean(y), width, yerr=error, capsize=2, color=COLOURS[m], label=legend)
            if len(fits) > 1:
                spread = width * np.linspace(-0.3, 0.3, len(fits))
                ax.plot(x + spread, y, "k.", ms=2, alpha=0.3)

    ticks = [f"{in_words(level)}\nn = {len(fits)}" for level, fits in groups.items()]
    ax.set_xticks(range(len(groups)), ticks)
    ax.axhline(0, color="black", lw=0.8)
    ax.set_xlabel(AXIS_LABELS[factor])
    if len(metrics) > 1:
        ax.set_ylabel(GAIN)
    elif metrics[0] == "epoch":
        ax.set_ylabel("selected epoch")
    else:
        ax.set_ylabel(f"{label(metrics[0])} {GAIN}")


def _paint_curves(ax: Axes, curves: Sequence[Curve], xlabel: str, ylabel: str) -> None:
    """A line for each curve: the mean over its fits, in a band of ± SD."""
    for i, curve in enumerate(curves):
        points, fits = curve.y.shape
        mean = curve.y.mean(axis=1)
        sd = curve.y.std(axis=1, ddof=1) if fits > 1 else 0.0
        colour = COLOURS[i % len(COLOURS)]
        marker = MARKERS[i % len(MARKERS)]
        every = 1 + points // 15  # at most 15 markers
        ax.plot(curve.x, mean, color=colour, label=curve.name, marker=marker, ms=4, markevery=every)
        ax.fill_between(curve.x, mean - sd, mean + sd, color=colour, alpha=0.15, lw=0)
    if ylabel.endswith(GAIN):
        ax.axhline(0, color="black", lw=0.8)
    ax.set(xlabel=xlabel, ylabel=ylabel)


def _paint_scaling(ax: Axes, arms: Mapping[Cell, Groups], metrics: Sequence[str]) -> None:
    """Gains by training fraction. A lone metric also gets each arm's log-linear fit, dotted."""
    curves = []
    for cell, arm in arms.items():
        fractions = np.array(list(arm))
        for metric in metrics:
            name = label(metric)
            if len(metrics) == 1:
                line = compare.log_linear(arm, metric)
                fitted = line.at_all_data + line.slope * np.log10(fractions)
                ax.plot(fractions, fitted, "k:", lw=1)
                name = f"{cell}: {line.slope:+.1f} pp per decade"
            gains = np.array([compare.values(fits, metric) for fits in arm.values()])
            curves.append(Curve(name, fractions, gains))
    _paint_curves(ax, curves, "share of the training runs (log scale)", GAIN)
    ax.set_xscale("log")
    ax.set_xticks([0.1, 0.2, 0.5, 1], ["0.1", "0.2", "0.5", "1"])
    ax.minorticks_off()


# Three kinds of panel


def _bar_panel(title: str, fits: Fits, factor: str, metrics: Sequence[str] = WITHIN_RUN) -> Panel:
    groups = compare.by_level(fits, factor)
    if not groups:
        return Panel(title, None)
    return Panel(title, partial(_paint_bars, groups=groups, factor=factor, metrics=metrics))


def _scaling_panel(title: str, study: Fits, cells: Sequence[Cell], metrics: Sequence[str]) -> Panel:
    arms = {}
    for cell in cells:
        arm = compare.by_fraction(study, cell)
        if arm:
            arms[cell] = arm
    if not arms:
        return Panel(title, None)
    return Panel(title, partial(_paint_scaling, arms=arms, metrics=metrics))


def _history_panel(
    title: str, fits: Fits, key: Literal["within_run", "val_loss"], ylabel: str
) -> Panel:
    unmasked = select(fits, mask_negatives=False)  # masking puts the loss on another scale
    curves = []
    for cell, group in compare.by_level(unmasked, "cell").items():
        histories = [[entry[key] for entry in fit.history] for fit in group]
        by_epoch = np.array(histories, float).T  # (epochs, fits)
        curves.append(Curve(str(cell), np.arange(len(by_epoch)), by_epoch))
    if not curves:
        return Panel(title, None)
    return Panel(title, partial(_paint_curves, curves=curves, xlabel="epoch", ylabel=ylabel))


# The paper's figures


def _grids(study: Fits) -> dict[str, Fits]:
    """Sweeps 1 and 3 by title. Where neither was run, the same fits stand for both."""
    sweep1 = compare.sweep_fits(study, 1)
    if any(fit.experiment in ("sweep1", "sweep3") for fit in study):
        return {"Sweep 1": sweep1, "Sweep 3": compare.sweep_fits(study, 3)}
    return {"All cells": sweep1}


def _cell_panels(study: Fits, metrics: Sequence[str]) -> list[Panel]:
    return [_bar_panel(title, fits, "cell", metrics) for title, fits in _grids(study).items()]


def _position_panels(study: Fits) -> list[Panel]:
    fits = compare.sweep_fits(study, 1) or compare.sweep_fits(study, 3)
    return [
        *_cell_panels(study, PROBES),
        _bar_panel("Position-corrected, by frequency", fits, "cell", CORRECTED_BINS),
        _scaling_panel(f"Scaling, {CONTEXTUAL}", study, [CONTEXTUAL], PROBES),
    ]


def _scaling_panels(study: Fits) -> list[Panel]:
    return [
        _scaling_panel("Within-run gain", study, [PLAIN, CONTEXTUAL], WITHIN_RUN),
        _scaling_panel(f"Regimes, {PLAIN}", study, [PLAIN], REGIMES),
        _scaling_panel(f"Regimes, {CONTEXTUAL}", study, [CONTEXTUAL], REGIMES),
        _scaling_panel(f"Frequency bins, {PLAIN}", study, [PLAIN], BINS),
        _scaling_panel(f"Frequency bins, {CONTEXTUAL}", study, [CONTEXTUAL], BINS),
    ]


def _ablation_panels(study: Fits) -> list[Panel]:
    sweep3 = compare.sweep_fits(study, 3)
    return [
        _bar_panel("Regimes", sweep3, "channels", REGIMES),
        _bar_panel("Frequency bins", sweep3, "channels", BINS),
        _bar_panel(str(PLAIN), select(sweep3, cell=PLAIN), "channels"),
        _bar_panel(str(CONTEXTUAL), select(sweep3, cell=CONTEXTUAL), "channels"),
    ]


def _window_panels(study: Fits) -> list[Panel]:
    found = [
        _bar_panel("Lock", compare.sweep_fits(study, 1), "lock"),
        _bar_panel("Length", compare.sweep_fits(study, 3), "window_s"),
    ]
    grids = _grids(study)
    for name, fits in grids.items():
        title = f"Jitter, {name}" if len(grids) > 1 else "Jitter"
        found.append(_bar_panel(title, fits, "shift_s"))
    return found


def _optimisation_panels(study: Fits) -> list[Panel]:
    sweeps = {"lr": 3, "batch_runs": 3, "baseline": 1, "mask_negatives": 1, "learn_temperature": 1}
    gains = []
    epochs = []
    for factor, sweep in sweeps.items():
        fits = compare.sweep_fits(study, sweep)
        name = AXIS_LABELS[factor].capitalize()
        gains.append(_bar_panel(f"{name}: gain", fits, factor))
        epochs.append(_bar_panel(f"{name}: epoch", fits, factor, ["epoch"]))
    return gains + epochs


def _training_panels(study: Fits) -> list[Panel]:
    found = []
    for name, fits in _grids(study).items():
        found.append(_history_panel(f"{name}: gain", fits, "within_run", f"within-run {GAIN}"))
        found.append(_history_panel(f"{name}: loss", fits, "val_loss", "validation loss (nats)"))
    return found


def panels(study: Fits) -> dict[tuple[str, str], list[Panel]]:
    """Each figure's panels, by its number and title."""
    return {
        ("3", "The gain, decomposed"): _cell_panels(study, REGIMES),
        ("4", "Position probes"): _position_panels(study),
        ("5", "Word frequency"): _cell_panels(study, BINS),
        ("6", "Scaling with the training data"): _scaling_panels(study),
        ("7", "Channel ablation"): _ablation_panels(study),
        ("8", "Window lock, length and jitter"): _window_panels(study),
        ("9", "Optimisation factors"): _optimisation_panels(study),
        ("S1", "Training dynamics"): _training_panels(study),
    }


# Files


def _add_legend(ax: Axes) -> None:
    """In one row between the title and the plot, where it hides no data."""
    _, names = ax.get_legend_handles_labels()
    if names:
        ax.legend(
            ncols=len(names),
            loc="lower left",
            bbox_to_anchor=(0, 1),
            borderpad=0,
            borderaxespad=0.3,
            columnspacing=0.8,
            handlelength=1,
            frameon=False,
            fontsize=8,
        )


@matplotlib.rc_context(
    {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
)
def _save(path: Path, title: str, drawn: Sequence[Panel]) -> None:
    if len(drawn) in (4, 10):  # two full rows
        columns = len(drawn) // 2
    else:
        columns = min(len(drawn), 3)
    rows = math.ceil(len(drawn) / columns)
    width_inches = max(6.4, 4.8 * columns)
    height_inches = 0.4 + 3.7 * rows
    figure = Figure((width_inches, height_inches), layout="constrained")
    figure.suptitle(title)
    for place, panel in enumerate(drawn, start=1):
        assert panel.paint
        ax = figure.add_subplot(rows, columns, place)
        panel.paint(ax)
        ax.set_title(panel.title, loc="left", fontsize=10, pad=20)
        _add_legend(ax)
    with store.whole(path) as partial_path:
        figure.savefig(partial_path, dpi=110)


def draw(study: Fits, folder: Path, prefix: str) -> list[str]:
    """Write a study's figures, with `prefix` before their file names. Returns their Markdown."""
    parts = []
    for (number, name), wanted in panels(study).items():
        title = heading(f"Figure {number}. {name}", study)
        parts.append(f"### {title}")
        drawn = [panel for panel in wanted if panel.paint]
        missing = [panel.title for panel in wanted if not panel.paint]
        if not drawn:
            parts.append("Not run.")
            continue
        file = f"figures/{prefix}figure-{number}.png"
        _save(folder / file, f"{title}, {study[0].preset} preset", drawn)
        parts.append(f"![{title}]({file})")
        if missing:
            parts.append(f"Not run: {'; '.join(missing)}.")
    return parts
