"""Figures 3 to 9 and S1, as panels of bars and lines. Needs the `plot` extra."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from study.decoders.results import CONTEXTUAL, PLAIN, Cell, Scores, in_words
from study.report import compare, markup
from study.report.compare import Fits, Groups, select
from study.report.drawing import COLOURS, add_legend, mean_and_error, new_figure
from study.report.tables import FACTOR_NAMES, label

MARKERS = "os^Dv*"
GAIN = "gain (pp)"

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
    paint: Callable[[Axes], None]
    groups: list[Fits]  # those behind each bar or point; none if they were not run


class Curve(NamedTuple):
    name: str
    points: Mapping[float, Sequence[Scores]]  # at each x, the scores of each fit
    metric: str


# Bars and lines


def _scores(fits: Fits) -> list[Scores]:
    return [{**fit.scores, "epoch": fit.epoch} for fit in fits]


def _paint_bars(ax: Axes, groups: Groups, factor: str, metrics: Sequence[str]) -> None:
    """A bar for each level and metric: the mean, with the fits as dots if there are several."""
    width = 0.8 / len(metrics)
    for m, metric in enumerate(metrics):
        for place, fits in enumerate(groups.values()):
            x = place + (m + 0.5) * width - 0.4
            mean, error = mean_and_error(_scores(fits), metric)
            legend = label(metric) if place == 0 and len(metrics) > 1 else None
            ax.bar(x, np.nan_to_num(mean), width, color=COLOURS[m], label=legend)
            ax.errorbar(x, mean, error, color="black", capsize=2)
            if len(fits) > 1:
                spread = width * np.linspace(-0.3, 0.3, len(fits))
                ax.plot(x + spread, compare.values(fits, metric), "k.", ms=2, alpha=0.3)

    ticks = []
    for level, fits in groups.items():
        ticks.append(in_words(level) if len(fits) == 1 else f"{in_words(level)}\nn = {len(fits)}")
    ax.set_xticks(range(len(groups)), ticks)
    ax.axhline(0, color="black", lw=0.8)
    ax.set_xlabel(FACTOR_NAMES.get(factor, factor))
    if len(metrics) > 1:
        ax.set_ylabel(GAIN)
    elif metrics[0] == "epoch":
        ax.set_ylabel("selected epoch")
    else:
        ax.set_ylabel(f"{label(metrics[0])} {GAIN}")


def _paint_curves(ax: Axes, curves: Sequence[Curve], xlabel: str, ylabel: str) -> None:
    for i, (name, points, metric) in enumerate(curves):
        mean, error = np.array([mean_and_error(fits, metric) for fits in points.values()]).T
        every = 1 + len(points) // 15  # at most 15 markers
        ax.errorbar(
            list(points),
            mean,
            error,
            color=COLOURS[i % len(COLOURS)],
            label=name,
            marker=MARKERS[i % len(MARKERS)],
            ms=4,
            markevery=every,
            errorevery=every,
            elinewidth=1,
            capsize=2,
        )
    if ylabel.endswith(GAIN):
        ax.axhline(0, color="black", lw=0.8)
    ax.set(xlabel=xlabel, ylabel=ylabel)


def _paint_scaling(ax: Axes, arms: Mapping[Cell, Groups], metrics: Sequence[str]) -> None:
    """Gains by training fraction. A lone metric also gets each arm's log-linear fit, dotted."""
    curves = []
    for cell, arm in arms.items():
        fractions = np.array(list(arm))
        points = {fraction: _scores(fits) for fraction, fits in arm.items()}
        for metric in metrics:
            name = label(metric)
            if len(metrics) == 1:
                line = compare.log_linear(arm, metric)
                fitted = line.at_all_data + line.slope * np.log10(fractions)
                ax.plot(fractions, fitted, "k:", lw=1)
                name = f"{cell}: {line.slope:+.1f} per decade"
            curves.append(Curve(name, points, metric))
    _paint_curves(ax, curves, "share of the training runs (log scale)", GAIN)
    ax.set_xscale("log")
    ax.set_xticks([0.1, 0.2, 0.5, 1], ["0.1", "0.2", "0.5", "1"])
    ax.minorticks_off()


# Three kinds of panel


def _bar_panel(title: str, fits: Fits, factor: str, metrics: Sequence[str] = WITHIN_RUN) -> Panel:
    by_level = compare.by_level(fits, factor)
    groups = {level: own for level, own in by_level.items() if compare.is_probed(own, metrics[0])}
    paint = partial(_paint_bars, groups=groups, factor=factor, metrics=metrics)
    return Panel(title, paint, list(groups.values()))


def _scaling_panel(title: str, study: Fits, cells: Sequence[Cell], metrics: Sequence[str]) -> Panel:
    by_cell = {cell: compare.by_fraction(study, cell) for cell in cells}
    arms = {cell: arm for cell, arm in by_cell.items() if arm}
    paint = partial(_paint_scaling, arms=arms, metrics=metrics)
    return Panel(title, paint, [fits for arm in arms.values() for fits in arm.values()])


def _history_panel(
    title: str, fits: Fits, key: Literal["within_run", "val_loss"], ylabel: str
) -> Panel:
    unmasked = select(fits, mask_negatives=False)  # masking puts the loss on another scale
    cells = compare.by_level(unmasked, "cell")
    curves = []
    for cell, group in cells.items():
        points: dict[float, list[Scores]] = {}
        for fit in group:
            for entry in fit.history:
                points.setdefault(entry["epoch"], []).append({key: entry[key]})
        curves.append(Curve(str(cell), points, key))
    paint = partial(_paint_curves, curves=curves, xlabel="epoch", ylabel=ylabel)
    return Panel(title, paint, list(cells.values()))


# The paper's figures


def _sweeps(study: Fits) -> dict[str, Fits]:
    """Those of Sweeps 1 and 3 that were run, by title."""
    run = [sweep for sweep in (1, 3) if compare.has_sweep(study, sweep)]
    return {f"Sweep {sweep}": compare.sweep_fits(study, sweep) for sweep in run}


def _cell_panels(study: Fits, metrics: Sequence[str]) -> list[Panel]:
    grids = _sweeps(study) or {"By cell": compare.sweep_fits(study, 1)}
    return [_bar_panel(title, fits, "cell", metrics) for title, fits in grids.items()]


def _position_panels(study: Fits) -> list[Panel]:
    fits = compare.main_fits(study)
    return [
        *_cell_panels(study, PROBES),
        _bar_panel("Position-corrected, by frequency", fits, "cell", CORRECTED_BINS),
        _scaling_panel(f"Scaling, {CONTEXTUAL}", study, [CONTEXTUAL], PROBES),
    ]


def _scaling_panels(study: Fits) -> list[Panel]:
    return [
        _scaling_panel(
            "Within-run gain, with its trend dotted", study, [PLAIN, CONTEXTUAL], WITHIN_RUN
        ),
        _scaling_panel(f"The three gains, {PLAIN}", study, [PLAIN], REGIMES),
        _scaling_panel(f"The three gains, {CONTEXTUAL}", study, [CONTEXTUAL], REGIMES),
        _scaling_panel(f"By frequency, {PLAIN}", study, [PLAIN], BINS),
        _scaling_panel(f"By frequency, {CONTEXTUAL}", study, [CONTEXTUAL], BINS),
    ]


def _ablation_panels(study: Fits) -> list[Panel]:
    fits = compare.sweep_fits(study, 3)
    found = [
        _bar_panel("The three gains", fits, "channels", REGIMES),
        _bar_panel("By frequency", fits, "channels", BINS),
    ]
    if compare.has_sweep(study, 3):
        for cell in (PLAIN, CONTEXTUAL):
            found.append(_bar_panel(str(cell), select(fits, cell=cell), "channels"))
    return found


def _window_panels(study: Fits) -> list[Panel]:
    found = [
        _bar_panel("Lock", compare.sweep_fits(study, 1), "lock"),
        _bar_panel("Window length", compare.sweep_fits(study, 3), "window_s"),
    ]
    grids = {f"Jitter, {name}": fits for name, fits in _sweeps(study).items()}
    for title, fits in (grids or {"Jitter": compare.sweep_fits(study, 1)}).items():
        found.append(_bar_panel(title, fits, "shift_s"))
    return found


def _optimisation_panels(study: Fits) -> list[Panel]:
    sweeps = {"lr": 3, "batch_runs": 3, "baseline": 1, "mask_negatives": 1, "learn_temperature": 1}
    gains = []
    epochs = []
    for factor, sweep in sweeps.items():
        fits = compare.sweep_fits(study, sweep)
        name = FACTOR_NAMES[factor].capitalize()
        gains.append(_bar_panel(f"{name}: gain", fits, factor))
        epochs.append(_bar_panel(f"{name}: epoch", fits, factor, ["epoch"]))
    return gains + epochs


def _training_panels(study: Fits) -> list[Panel]:
    found = []
    for name, fits in _sweeps(study).items():
        found.append(_history_panel(f"{name}: gain", fits, "within_run", f"within-run {GAIN}"))
        found.append(_history_panel(f"{name}: loss", fits, "val_loss", "validation loss (nats)"))
    return found


def panels(study: Fits) -> dict[tuple[str, str], list[Panel]]:
    """By each figure's number and title, those of its panels whose fits were run."""
    wanted = {
        ("3", "The three gains"): _cell_panels(study, REGIMES),
        ("4", "Position probes, in cells with a transformer"): _position_panels(study),
        ("5", "The within-run gain by word frequency"): _cell_panels(study, BINS),
        ("6", "Scaling with the training data"): _scaling_panels(study),
        ("7", "Channel ablation"): _ablation_panels(study),
        ("8", "The analysis window"): _window_panels(study),
        ("9", "Optimisation factors"): _optimisation_panels(study),
        ("S1", "Training dynamics"): _training_panels(study),
    }
    return {name: [panel for panel in own if panel.groups] for name, own in wanted.items()}


# Files


def _save(path: Path, title: str, drawn: Sequence[Panel]) -> None:
    if len(drawn) in (4, 10):  # two full rows
        columns = len(drawn) // 2
    else:
        columns = min(len(drawn), 3)
    rows = math.ceil(len(drawn) / columns)
    inches = max(7.0, 4.6 * columns), 0.4 + 3.2 * rows
    with new_figure(title, inches, [path]) as figure:
        for place, panel in enumerate(drawn, start=1):
            ax = figure.add_subplot(rows, columns, place)
            panel.paint(ax)
            ax.set_title(panel.title, loc="left", fontsize=10, pad=20)
            add_legend(ax)


def draw(study: Fits, folder: Path, prefix: str) -> dict[str, str]:
    """Write a study's figures, with `prefix` before their file names.

    Returns each one's Markdown by its name, which is empty if the figure was not run.
    """
    shown = {}
    for (number, name), drawn in panels(study).items():
        shown[f"Figure {number}"] = ""
        if drawn:
            title = markup.marked(f"Figure {number}. {name}", study[0].simulated)
            file = f"figures/{prefix}figure-{number}.png"
            _save(folder / file, title, drawn)
            caption = markup.error_bars([len(fits) for panel in drawn for fits in panel.groups])
            shown[f"Figure {number}"] = markup.image(title, file, caption)
    return shown
