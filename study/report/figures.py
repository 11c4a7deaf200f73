"""The three kinds of picture: ladders, charts and scalp maps. They need the `plot` extra."""

import math
import warnings
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import dsi24
from study import store, text
from study.decoders.results import in_words
from study.evidence.audit import Scores
from study.evidence.ladder import RUNGS
from study.report import describe

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Series = Mapping[str, tuple[str, Mapping[Any, Scores]]]  # by name: a key, and the scores at each x
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")  # Okabe and Ito
STYLE: Any = {
    "text.parse_math": False,  # users' text stays text
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.fonttype": "none",  # labels stay editable
    "svg.hashsalt": "silentread",  # the same figure gives the same file
}


def draw(
    path: Path, title: str, caption: str, paint: Callable[[Figure], object], svg: bool = False
) -> str:
    """Save what `paint` draws as a PNG in the folder figures/, and return its Markdown."""
    if not find_spec("matplotlib"):
        return f'*{title}.* Figures need matplotlib: run `pip install ".[plot]"` in a clone.'
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in a script the font lacks
        figure = Figure((7, 3.4), layout="constrained")
        figure.suptitle(title, fontweight="bold")
        paint(figure)
        for suffix in (".png", ".svg") if svg else (".png",):
            with store.whole(path.with_suffix(suffix)) as partial:
                figure.savefig(partial, dpi=130, metadata={"Date": None})
    return f"![{title}](figures/{path.name}.png)\n\n*{title}.* {caption}"


def ladders(figure: Figure, rows: Mapping[str, Scores], gain: str = "") -> None:
    """A row of bars for each decoder or person: a gain, the rungs and the verdict."""
    titles = {key: f"d′ {describe.rung_name(key)}" for key in RUNGS}
    if gain:
        titles = {gain: f"within-run gain, pp\n({describe.GAINS[gain].strip()})", **titles}
    figure.set_size_inches(11, 1.2 + len(rows) * (0.5 if len(rows) < 9 else 0.25))
    axes = figure.subplots(1, len(titles))
    for ax, (key, title) in zip(axes, titles.items(), strict=True):
        values = [scores.get(key, math.nan) for scores in rows.values()]
        margins = [describe.margin(scores, key) for scores in rows.values()]
        colours = [COLOURS[0] if key in describe.shown(x) else "#BBBBBB" for x in rows.values()]
        bars = ax.barh(
            range(len(rows)),
            np.nan_to_num(values),
            0.6,
            xerr=np.nan_to_num(margins),
            color=COLOURS[1] if key == gain else colours,
        )
        ax.bar_label(bars, [text.number(x, 1 if key == gain else 2) for x in values], padding=3)
        ax.axvline(0, color="black", lw=0.8)
        ax.set(xticks=[], yticks=[], ylim=(len(rows) - 0.5, -0.5), frame_on=False)
        ax.set_title(title, loc="left", fontsize=9)
        ax.margins(x=0.3)
        if key in RUNGS and ax is not axes[-1]:
            ax.sharex(axes[-1])
    axes[0].set_yticks(range(len(rows)), [text.printable(name)[-40:] for name in rows])
    verdicts = axes[-1].secondary_yaxis("right")
    verdicts.set_yticks(range(len(rows)), [*map(describe.label, rows.values())], weight="bold")


def chart(ax: Axes, series: Series, lines: bool, xlabel: str, ylabel: str) -> None:
    """Lines in their bands over numbers, or else grouped bars over any levels."""
    levels = list(dict.fromkeys(x for _, points in series.values() for x in points))
    for i, (name, (key, points)) in enumerate(series.items()):
        values = np.array([scores[key] for scores in points.values()])
        margins = np.array([describe.margin(scores, key) for scores in points.values()])
        if lines:
            ax.plot(list(points), values, ".-", color=COLOURS[i], label=name)
            band = values - margins, values + margins
            ax.update_datalim([(x, 0) for x in points])  # even where no rung was tested
            ax.fill_between(list(points), *band, color=COLOURS[i], alpha=0.15, lw=0)
        else:
            width = 0.8 / len(series)
            places = [levels.index(x) + (i + 0.5) * width - 0.4 for x in points]
            ax.bar(places, values, width, yerr=margins, color=COLOURS[i], label=name)
    if not lines:
        ax.margins(y=0.3)  # room for the legend
        step = 1 + len(levels) // 16
        ax.set_xticks(range(0, len(levels), step), map(in_words, levels[::step]))
    if not ylabel.endswith("loss"):
        ax.axhline(0, color="black", lw=0.8)
    ax.set(xlabel=xlabel, ylabel=ylabel)
    if len(series) > 1:
        ax.legend(fontsize=8, frameon=False)


def log_axis(ax: Axes) -> None:
    ax.set_xscale("log")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "25" else "")


def scalp_maps(figure: Figure, series: Series, info: Any) -> None:
    """A head for each series, on one colour scale. `info` is MNE's, for the channels to draw."""
    from mne.viz import plot_topomap

    figure.set_size_inches(8, 4)
    _, any_points = next(iter(series.values()))
    spelling = {dsi24.site(name): name for name in any_points}
    names = [spelling[name] for name in info.ch_names]
    placed = {side: (key, [points[x] for x in names]) for side, (key, points) in series.items()}
    # The scale reaches well past the intervals, so that noise stays pale.
    ends = [
        (x[key], 3 * describe.margin(x, key)) for key, points in placed.values() for x in points
    ]
    top = np.nanmax([*np.ravel(ends), 0.01])
    axes = figure.subplots(1, len(placed))
    for ax, (name, (key, points)) in zip(axes, placed.items(), strict=True):
        values = np.nan_to_num([scores[key] for scores in points])
        is_shown = np.array([key in describe.shown(scores) for scores in points])
        style: Any = {"cmap": "Blues", "vlim": (0, top), "contours": 0, "image_interp": "nearest"}
        style["names"] = [*map(text.printable, names)] if len(names) < 70 else None
        image, _ = plot_topomap(values, info, mask=is_shown, axes=ax, show=False, **style)
        ax.set_title(name)
    figure.colorbar(image, ax=axes, label="d′", shrink=0.7)
