"""What all figures share: their style, and how they are saved. Needs the `plot` extra."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from study import store

COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")  # Okabe and Ito
BLUE, ORANGE = COLOURS[:2]
GREY = "#BBBBBB"
STYLE: Any = {
    "text.parse_math": False,  # users' text stays text
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.fonttype": "none",  # labels stay editable
    "svg.hashsalt": "silentread",  # the same figure gives the same file
}


@contextmanager
def new_figure(title: str, inches: tuple[float, float], paths: Sequence[Path]) -> Iterator[Figure]:
    """A figure to draw on. It is then saved to each path, in the format that its suffix names."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in a script the font lacks
        figure = Figure(inches, layout="constrained")
        figure.suptitle(title, fontweight="bold")
        yield figure
        for path in paths:
            with store.whole(path) as partial:
                figure.savefig(partial, dpi=130, metadata={"Date": None})


def add_legend(ax: Axes) -> None:
    """In one row above the plot, where it hides no data."""
    _, names = ax.get_legend_handles_labels()
    if names:
        ax.legend(
            ncols=len(names),
            loc="lower left",
            bbox_to_anchor=(0, 1),
            borderpad=0,
            borderaxespad=0.3,
            columnspacing=0.8,
            handlelength=1.2,
            frameon=False,
            fontsize=9,
        )


def mean_and_error(fits: Sequence[Mapping[str, float]], key: str) -> tuple[float, float]:
    """The mean and SD of several fits' scores, or one's score and half its 95% interval."""
    values = [scores[key] for scores in fits]
    if len(values) > 1:
        return float(np.mean(values)), float(np.std(values, ddof=1))
    return values[0], fits[0].get(f"{key}_high", math.nan) - values[0]
