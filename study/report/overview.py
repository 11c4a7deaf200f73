"""The opening figure: the paper's gain, the ladder and the verdict. Needs the `plot` extra."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure

from study import text
from study.evidence.describe import RUNG_NAMES
from study.evidence.ladder import RUNGS
from study.report import markup, verdicts
from study.report.compare import Fits
from study.report.drawing import BLUE, GREY, ORANGE, mean_and_error, new_figure
from study.report.verdicts import Entry

JUDGED = RUNGS[:4]  # no verdict rests on the last rung


def _name(entry: Entry) -> str:
    if not entry.participant:
        return entry.decoder
    if entry.participant == verdicts.WORD_PARTICIPANT:
        return f"EEG with\n{entry.participant}"
    return f"impostor:\n{text.printable(entry.participant)}"


def _paint_column(ax: Axes, rows: Sequence[Entry], key: str) -> None:
    """A bar for each row, with its value at its end."""
    for y, entry in enumerate(rows):
        mean, error = mean_and_error(entry.scores, key)
        if key in RUNGS:
            colour = BLUE if entry.shows(key) else GREY
        else:
            colour = ORANGE
        ax.barh(y, np.nan_to_num(mean), 0.6, color=colour)
        ax.errorbar(mean, y, xerr=error, color="black", lw=1)
        end = max(0.0, float(np.nansum([mean, error])))
        value = text.number(mean, 2 if key in RUNGS else 1)
        ax.annotate(value, (end, y), (4, 0), textcoords="offset points", va="center")
    ax.axvline(0, color="black", lw=0.8)
    ax.set(xticks=[], yticks=[], ylim=(len(rows) - 0.5, -0.5))
    ax.spines[:].set_visible(False)


def _paint_part(part: SubFigure, rows: Sequence[Entry], columns: dict[str, str]) -> Axes:
    """Columns of bars on one scale, by key and title. Returns the first."""
    axes = part.subplots(1, len(columns), squeeze=False)[0]
    for ax, (key, title) in zip(axes, columns.items(), strict=True):
        _paint_column(ax, rows, key)
        ax.set_title(title, loc="left", fontsize=10)
    left = min(ax.dataLim.x0 for ax in axes)
    right = max(0.01, *(ax.dataLim.x1 for ax in axes))
    for ax in axes:
        ax.set_xlim(left - 0.02 * (right - left), right + 0.35 * (right - left))  # room for values
    return axes[0]


def _paint_verdicts(part: SubFigure, rows: Sequence[Entry]) -> None:
    ax = part.add_subplot()
    for y, entry in enumerate(rows):
        colour = BLUE if entry.verdict.startswith("word") else "black"
        words = entry.verdict.replace(" ", "\n", 1)
        ax.text(0.5, y, words, ha="center", va="center", size=12, weight="bold", color=colour)
    ax.set_title(" ", fontsize=10)  # as high as its neighbours
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.axis("off")


def _title(rows: Sequence[Entry], impostors: Sequence[Entry]) -> str:
    """The finding, if the fits bear it out."""
    credited = any(entry.scores[0]["within_run_low"] > 0 for entry in impostors)
    called_word = [entry for entry in rows if "word" in entry.verdicts]
    told_apart = called_word == rows[:1] and rows[0] not in impostors
    if credited and told_apart and rows[0].has_ladder:
        return "The paper's gain credits impostors too. The ladder tells them apart"
    return "The paper's gain, and the verdict"


def draw(study: Fits, folder: Path, prefix: str) -> str:
    """Write summary.png, with `prefix` before its name. Returns its Markdown."""
    cells = verdicts.networks(study)
    impostors = verdicts.impostors(study)
    rows = [*cells[:1], *impostors] if impostors else verdicts.with_linear(cells)
    rows = [entry for entry in rows if entry.verdicts]
    has_ladder = all(entry.has_ladder for entry in rows)

    title = markup.marked(_title(rows, impostors), study[0].simulated)
    file = f"figures/{prefix}summary.png"
    with new_figure(title, (11, 1.5 + 0.62 * len(rows)), [folder / file]) as figure:
        grid = figure.add_gridspec(2, 3, width_ratios=(3.2, 6.4, 1.4), height_ratios=(1, 24))
        gain, ladder, verdict = (figure.add_subfigure(grid[1, i]) for i in range(3))  # below a gap
        gain.suptitle("The paper's measure", x=0.65, color="#A66F00", weight="bold")
        first = _paint_part(gain, rows, {"within_run": "within-run gain, pp"})
        first.set_yticks(range(len(rows)), [_name(entry) for entry in rows], size=11)
        first.tick_params(length=0)
        if has_ladder:
            heading = "Our ladder: the d′ left as each look-alike is taken away"
            _paint_part(ladder, rows, {key: RUNG_NAMES[key] for key in JUDGED})
        else:
            heading = "The older rule"
            _paint_part(ladder, rows, {verdicts.OLDER_GAIN: "length-matched gain, pp"})
        ladder.suptitle(heading, color=BLUE, weight="bold")
        verdict.suptitle("Verdict", weight="bold")
        _paint_verdicts(verdict, rows)

    others = [entry for entry in rows if entry.decoder != rows[0].decoder]
    exceptions = "".join(
        f', but {entry.decoder} for "{text.printable(entry.participant)}"' for entry in others
    )
    caption = markup.joined(
        f"The network is {rows[0].decoder}{exceptions}." if impostors else "",
        "Blue rungs pass, and the verdict rests on them." if has_ladder else "",
        markup.error_bars([len(entry.fits) for entry in rows]),
    )
    return markup.image(title, file, caption)
