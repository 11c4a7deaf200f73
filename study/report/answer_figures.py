"""An analysis's figures, each as PNG and as SVG. Needs the `plot` extra, and not MNE."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from scipy.spatial import KDTree

from silentread import Array
from study import text
from study.decoders.analyses import Analysis
from study.decoders.results import Scores
from study.evidence.describe import RUNG_NAMES
from study.evidence.ladder import RUNGS
from study.report import markup, montage
from study.report.drawing import BLUE, GREY, ORANGE, add_legend, new_figure
from study.report.montage import HEAD, Place
from study.report.questions import SIDES, WITH_LENGTH, WITHOUT_LENGTH, from_length, is_shown

COLOUR = {WITH_LENGTH: ORANGE, WITHOUT_LENGTH: BLUE}
MARKER = {WITH_LENGTH: "s", WITHOUT_LENGTH: "o"}
WIDTH_INCHES = 7.0
MAP_INCHES = (12.0, 4.3)
LONGEST_NAME = 28  # characters
ERROR_BARS = "Error bars are 95% intervals."


class Plot(NamedTuple):
    title: str
    paint: Callable[[Figure], None]
    inches: tuple[float, float]
    caption: str


def _values(points: Sequence[Scores], key: str) -> Array:
    return np.array([point[key] for point in points], float)


def _margins(points: Sequence[Scores], key: str) -> Array:
    return _values(points, f"{key}_high") - _values(points, key)


def _short(name: str) -> str:
    """Users' text, cut in the middle if it is long, since names often differ only at their end."""
    name = text.printable(name)
    half = LONGEST_NAME // 2
    return name if len(name) <= LONGEST_NAME else f"{name[:half]}…{name[-half:]}"


def _name_rows(ax: Axes, names: Sequence[str]) -> None:
    """For horizontal bars of d′, with the first name at the top."""
    ax.set_yticks(range(len(names)), names)
    ax.set(xlabel="d′", ylim=(len(names) - 0.5, -0.5))
    ax.axvline(0, color="black", lw=0.8)


def _paint_ladder(figure: Figure, scores: Scores) -> None:
    ax = figure.add_subplot()
    for row, key in enumerate(RUNGS):
        colour = BLUE if is_shown(scores, key) else GREY
        if math.isnan(scores[key]):
            ax.text(0, row, " n/a", va="center")
        else:
            ax.barh(row, scores[key], xerr=_margins([scores], key), color=colour, capsize=2)
    _name_rows(ax, list(RUNG_NAMES.values()))


def _paint_bars(figure: Figure, named: Mapping[str, Scores]) -> None:
    """For each person or channel, a bar with length and a bar without."""
    ax = figure.add_subplot()
    points = list(named.values())
    for shift, (key, side) in zip((-0.2, 0.2), SIDES.items(), strict=True):
        rows = np.arange(len(points)) + shift
        values = np.nan_to_num(_values(points, key))  # no bar
        error = _margins(points, key)
        ax.barh(rows, values, 0.4, color=COLOUR[key], label=side)
        ax.errorbar(values, rows, xerr=error, fmt="none", color="black", lw=0.8)
    _name_rows(ax, [_short(name) for name in named])
    add_legend(ax)


def _curves(figure: Figure, x: Sequence[float], points: Sequence[Scores], xlabel: str) -> Axes:
    """A line with length and a line without, each in its interval, and filled where shown."""
    ax = figure.add_subplot()
    for key, side in SIDES.items():
        colour = COLOUR[key]
        values = _values(points, key)
        low = _values(points, f"{key}_low")
        high = _values(points, f"{key}_high")
        faces = [colour if is_shown(point, key) else "white" for point in points]
        ax.fill_between(x, low, high, color=colour, alpha=0.15, lw=0)
        ax.plot(x, values, color=colour, label=side)
        ax.scatter(x, values, 22, faces, marker=MARKER[key], edgecolors=colour, zorder=3)
    ax.axhline(0, color="black", lw=0.8)
    ax.set(xlabel=xlabel, ylabel="d′")
    add_legend(ax)
    return ax


def _paint_time(figure: Figure, analysis: Analysis) -> None:
    middles_s = [(point.start_s + point.end_s) / 2 for point in analysis.time_course]
    points = [point.scores for point in analysis.time_course]
    zero = "the word's onset" if analysis.config.lock == "onset" else "the window's start"
    ax = _curves(figure, middles_s, points, f"time from {zero} (s)")
    ax.axvline(0, color="black", lw=0.8, ls=":")


def _paint_learning(figure: Figure, analysis: Analysis) -> None:
    hours = [point.hours for point in analysis.learning_curve]
    points = [point.scores for point in analysis.learning_curve]
    ax = _curves(figure, hours, points, "hours of recording trained on")
    ax.set_xlim(left=0)


# The scalp


class Disc(NamedTuple):
    name: str
    place: Place
    value: float
    ringed: bool


def _paint_head(ax: Axes, title: str, discs: Sequence[Disc], colours: ScalarMappable) -> None:
    """A disc for each channel. Nothing is interpolated between them."""
    places = np.array([disc.place for disc in discs])
    distances, _ = KDTree(places).query(places, k=2)  # to itself, and to its nearest neighbour
    radius = float(np.clip(0.47 * np.quantile(distances[:, 1], 0.1), 0.2, 0.55))
    ax.add_patch(Circle((0, 0), HEAD, fill=False, color=GREY))
    ax.plot([-0.6, 0, 0.6], [HEAD, HEAD + 0.6, HEAD], color=GREY, lw=1)
    for name, place, value, ringed in discs:
        red, green, blue, alpha = colours.to_rgba(np.array([value]))[0]
        face = (red, green, blue, alpha)
        edge = "black" if ringed else GREY
        ax.add_patch(Circle(place, radius, fc=face, ec=edge, lw=1.4 if ringed else 0.5, zorder=3))
        ink = "white" if alpha and green < 0.55 else "black"
        ax.text(*place, name, ha="center", va="center", size=15 * radius, color=ink, zorder=4)
    ax.set(xlim=(-5.9, 5.9), ylim=(-5.7, 5.7), aspect="equal", title=title)
    ax.axis("off")


def _paint_map(figure: Figure, scalp: Mapping[str, Scores], places: Mapping[str, Place]) -> None:
    points = [scalp[name] for name in places]
    panels = {}
    for key, side in SIDES.items():
        panels[side] = [(point[key], is_shown(point, key)) for point in points]
    panels["their difference: length"] = [(from_length(point), False) for point in points]

    # The scale reaches well past the narrowest interval, so that noise stays pale.
    values = [value for panel in panels.values() for value, _ in panel]
    margins = _margins(points, WITH_LENGTH)
    narrowest = min(margins[~np.isnan(margins)], default=0.0)
    top = np.nanmax([*values, 4 * narrowest, 0.01])
    colours = ScalarMappable(Normalize(0, top), "Blues")

    axes = figure.subplots(1, len(panels))
    for ax, (title, panel) in zip(axes, panels.items(), strict=True):
        discs = [Disc(*site, *shade) for site, shade in zip(places.items(), panel, strict=True)]
        _paint_head(ax, title, discs, colours)
    figure.colorbar(colours, ax=axes, label="d′", shrink=0.7, extend="min")


# Files


def _bar_plot(title: str, named: Mapping[str, Scores], caption: str) -> Plot:
    height_inches = 1.5 + len(named) * (0.3 if len(named) <= 12 else 0.19)
    paint = partial(_paint_bars, named=named)
    return Plot(title, paint, (WIDTH_INCHES, height_inches), f"{caption} {ERROR_BARS}")


def _scalp_plot(scalp: Mapping[str, Scores]) -> Plot:
    title = "Decoding from each channel alone"
    places = montage.places(scalp)
    if not places:
        return _bar_plot(title, scalp, "Too few channels have 10-5 names to make a map.")
    caption = (
        "The head is seen from above, nose up, on one colour scale. There are no error bars: a "
        "black ring marks a rung that is shown by its 95% interval, uncorrected."
    )
    unplaced = [text.escaped(name) for name in scalp if name not in places]
    if unplaced:
        caption += f" Not on the map, for want of a 10-5 name: {markup.listed(unplaced)}."
    return Plot(title, partial(_paint_map, scalp=scalp, places=places), MAP_INCHES, caption)


def _plots(analysis: Analysis) -> dict[str, Plot]:
    bands = "Bands are 95% intervals, and filled markers are shown, uncorrected."
    plots = {
        "ladder": Plot(
            f'The ladder, with the verdict "{analysis.verdict}"',
            partial(_paint_ladder, scores=analysis.scores),
            (WIDTH_INCHES, 2.4),
            f"Each rung takes one more look-alike away. Blue rungs are shown. {ERROR_BARS}",
        ),
        "time_course": Plot(
            "Decoding from each stretch of time alone",
            partial(_paint_time, analysis=analysis),
            (WIDTH_INCHES, 3.3),
            f"Each point stands at the middle of its stretch. {bands}",
        ),
        "scalp": _scalp_plot(analysis.scalp),
        "learning_curve": Plot(
            "The learning curve",
            partial(_paint_learning, analysis=analysis),
            (WIDTH_INCHES, 3.3),
            f"Each point trains on more of every run, and scores the same trials. {bands}",
        ),
    }
    if analysis.people:
        caption = "Each person is judged on their own trials."
        plots["people"] = _bar_plot("Decoding in each person", analysis.people, caption)
    return plots


def draw(analysis: Analysis, folder: Path) -> dict[str, str]:
    """Write the figures. Returns each one's Markdown, by the name of its file."""
    shown = {}
    for name, plot in _plots(analysis).items():
        title = markup.marked(plot.title, analysis.simulated)
        png = f"figures/{name}.png"
        svg = f"figures/{name}.svg"
        with new_figure(title, plot.inches, [folder / png, folder / svg]) as figure:
            plot.paint(figure)
        shown[name] = markup.image(title, png, f"{plot.caption} [SVG]({svg})")
    return shown
