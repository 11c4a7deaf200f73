"""The paper's tables and figures from a study's fits. paper.json says what each one holds.

A cell of a table takes its `sweep`, `metric` and `shows` from its row, or else from its column, or
else from its table, and its fits must meet the `where` of all three. `shows` is a format string
over the names in `_statistics`. So a new column is one more entry in `columns`, and one more of
each row's `values`.

A factor is the name of a setting, or "cell" for the layer and the transformer together.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from silentread import CHANNELS, Config
from study import text
from study.decoders.results import Cell, Result, cell_of
from study.decoders.sweep import VARIED
from study.evidence.audit import Scores
from study.report import describe, figures

Fits = Sequence[Result]
PAPER = json.loads(Path(__file__).with_name("paper.json").read_text("utf-8"))


# Which fits may be averaged or compared


def level(fit: Result, factor: str) -> Any:
    return cell_of(fit.config) if factor == "cell" else getattr(fit.config, factor)


def select(fits: Fits, **levels: Any) -> list[Result]:
    """The fits at the given levels, as in `layer=0, transformer=False`."""
    for factor, wanted in levels.items():
        wanted = tuple(wanted) if isinstance(wanted, list) else wanted
        fits = [fit for fit in fits if level(fit, factor) == wanted]
    return list(fits)


def has_sweep(study: Fits, sweep: int) -> bool:
    return any(fit.experiment == f"sweep{sweep}" for fit in study)


def sweep_fits(study: Fits, sweep: int) -> list[Result]:
    """A sweep's own fits, or else those of `reproduce`. Only Sweep 2 varies the data."""
    names = [f"sweep{sweep}"] if has_sweep(study, sweep) else ["reproduce"]
    fits = [fit for fit in study if fit.experiment in names]
    most = max((fit.config.train_fraction for fit in fits), default=1.0)
    return fits if sweep == 2 else select(fits, train_fraction=most)


def by_level(fits: Fits, factor: str) -> dict[Any, list[Result]]:
    """From the fullest sets of fits that differ in `factor` alone: a partial grid biases no mean.

    One level is no comparison, and gives nothing unless it is a cell.
    """
    own = Cell._fields if factor == "cell" else (factor,)
    sets: dict[tuple, dict[Any, Result]] = {}
    for fit in fits:
        others = tuple(getattr(fit.config, name) for name in VARIED if name not in own)
        sets.setdefault(others, {})[level(fit, factor)] = fit
    counts = Counter(frozenset(matched) for matched in sets.values())
    fullest = max(counts, key=lambda levels: (len(levels), counts[levels]), default=frozenset())
    if len(fullest) < 2 and factor != "cell":
        return {}
    complete = [matched for matched in sets.values() if set(matched) == fullest]
    levels = sorted(fullest, key=lambda level: (level is None, level))
    return {level: [matched[level] for matched in complete] for level in levels}


def numbers(fit: Result) -> Scores:
    """A fit's scores, and the other numbers that the paper tabulates."""
    assert fit.history, "pooled folds have none, and enter no table"
    return fit.scores | {
        "epoch": fit.epoch,
        "val_loss": fit.history[fit.epoch or 0]["val_loss"],
        "presented": fit.presented,
        "included": fit.included,
        "excluded": fit.presented - fit.included,
        "inclusion": 100 * fit.included / fit.presented,
        "overall_uniform": 1000 / fit.scores["overall_words"],
        "within_run_uniform": 1000 / fit.scores["within_run_words"],
    }


# The abstract's findings


def findings(study: Fits) -> list[str]:
    """A table and its caption, or nothing. The fits are Sweep 2's, or its like from `reproduce`."""
    scaling = by_level(sweep_fits(study, 2), "train_fraction")
    if not scaling:
        return []
    base = scaling[max(scaling)][0]
    settings = {name: level(base, name) for name in VARIED[2:]}
    fits = [fit for fit in study if fit.experiment in ("reproduce", "sweep2", "sweep3")]
    rows = []
    for row in PAPER["findings"]:
        cell = Cell(*row["cell"])
        found = [select(fits, cell=cell, **settings | step) for step in row.get("steps", [{}])]
        if all(found):
            here = " → ".join(text.interval(own[0].scores, row["metric"]) for own in found)
            rows.append([row["label"], str(cell), row["paper"], here])

    header = ["finding, in pp", "fit", "the paper", describe.marked("here", base.simulated)]
    caption = (
        "The paper's values are its single fits with the same target, sequence model and window "
        "(Table 4), at the best epoch as ours are. All of its training data is about 192,100 words "
        f"before rejection, and ours {base.train_trials:,} after. For removing O1, O2, T5 and T6 "
        "it has only means over Sweep 3's settings (Table 5). Ours have 95% intervals."
    )
    published = Config(layer=base.config.layer, transformer=base.config.transformer)
    differing = [name for name, x in vars(published).items() if level(base, name) != x]
    if differing:
        caption += f" Ours differ from the paper's in the settings {text.listed(differing)}."
    if base.simulated:
        caption += " We chose the simulated signals' strength, so only the pattern compares."
    return [text.table(header, rows), caption]


# Tables


def _statistics(fits: Fits, metric: str) -> dict[str, float]:
    """Over the fits. `slope` and `r2` are §3.4's, and `change` is §3.5's."""
    values = np.array([numbers(fit)[metric] for fit in fits])
    found = dict.fromkeys(("sd", "slope", "r2", "change"), math.nan)
    found |= {"n": len(fits), "mean": values.mean(), "min": values.min(), "max": values.max()}
    if len(fits) > 1:
        found["sd"] = values.std(ddof=1)
    points = len({fit.train_trials for fit in fits})
    decades = np.log10([fit.config.train_fraction for fit in fits])
    if points > 1 and np.ptp(decades):
        found["slope"] = np.polyfit(decades, values, 1)[0]
        if points > 2 and values.var() > 1e-18:  # a line fits any two points, and a flat trace
            found["r2"] = np.corrcoef(decades, values)[0, 1] ** 2
    ablated = np.array([len(fit.config.channels) for fit in fits]) < len(CHANNELS)
    full = [fit.scores.get(f"{metric}_low", 0) for fit in np.array(fits)[~ablated]]
    if ablated.any() and full and np.median(full) > 0:  # or the ratio is only noise
        found["change"] = values[ablated].mean() / values[~ablated].mean() - 1
    return found


def _cell(study: Fits, *specs: Any) -> tuple[str, int]:
    """Our value and how many fits gave it, from the entries of a table, a column and a row."""
    spec = {key: value for own in specs for key, value in own.items()}
    where = {key: value for own in specs for key, value in own.get("where", {}).items()}
    fits = sweep_fits(study, spec["sweep"])
    if "compare" in spec:
        others = {key: value for key, value in where.items() if key != spec["compare"]}
        fits = sum(by_level(select(fits, **others), spec["compare"]).values(), [])
    fits = select(fits, **where)
    if not fits:
        return "", 0
    value = spec["shows"].format(**_statistics(fits, spec["metric"]))
    value = re.sub(r" ± nan| \(nan\)", "", value)
    return re.sub(r"\+?nan%?", "n/a", value), len(fits)


def table(name: str, study: Fits) -> str:
    """Our row and the paper's, for each of its rows that was run. With none it is empty."""
    published = PAPER["tables"][name]
    rows = []
    for row in published["rows"]:
        sweep = row.get("sweep", published["sweep"])
        values, counts = zip(
            *(_cell(study, published, column, row) for column in published["columns"]), strict=True
        )
        if all(counts) and (has_sweep(study, sweep) or not (published | row).get("needs_sweep")):
            here = "here" if max(counts) == 1 else f"{max(counts)} fits here"
            rows.append([row["label"], here, *values])
            is_mean = sweep != 2 and not has_sweep(study, sweep)
            source = f"the paper's mean of Sweep {sweep}" if is_mean else "the paper"
            rows.append(["", source, *row["values"]])
    if not rows:
        return ""
    heading = describe.marked(f"{name}. {published['title']}", study[0].simulated)
    header = ["", "from", *(column["label"] for column in published["columns"])]
    return f"### {heading}\n\n{text.table(header, rows)}"


# Figures


def _series(study: Fits, panel: Any) -> figures.Series:
    """Those of a panel's bars or lines that were run."""
    if panel.get("needs_sweep") and not has_sweep(study, panel["sweep"]):
        return {}
    series = {}
    for one in panel["series"]:
        fits = select(
            sweep_fits(study, panel["sweep"]), **one.get("where", {}), **panel.get("where", {})
        )
        points: dict[Any, list[Any]] = {}
        if panel["x"] == "epoch":
            entries: Any = [entry for fit in fits for entry in fit.history or ()]
            for entry in entries:
                points.setdefault(entry["epoch"], []).append({one["metric"]: entry[one["metric"]]})
        else:
            points = {x: [*map(numbers, own)] for x, own in by_level(fits, panel["x"]).items()}
        if points:
            means = {x: describe.averaged(own) for x, own in points.items()}
            series[one["label"]] = one["metric"], means
    return series


def _paint(figure: Any, panels: list[tuple[Any, figures.Series]]) -> None:
    columns = len(panels) // 2 if len(panels) in (4, 10) else min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    figure.set_size_inches(max(7, 4.4 * columns), 0.4 + 3.2 * rows)
    for place, (panel, series) in enumerate(panels, 1):
        ax = figure.add_subplot(rows, columns, place)
        lines = panel["x"] in ("epoch", "train_fraction")
        figures.chart(ax, series, lines, panel["xlabel"], panel["ylabel"])
        ax.set_title(panel["title"], loc="left", fontsize=10)
        if panel["x"] == "train_fraction":
            figures.log_axis(ax)


def figure(name: str, study: Fits, folder: Path, prefix: str) -> str:
    """Its Markdown, which is empty if none of its panels was run."""
    published = PAPER["figures"][name]
    panels = [(panel, _series(study, panel)) for panel in published["panels"]]
    panels = [(panel, series) for panel, series in panels if series]
    if not panels:
        return ""
    return figures.draw(
        folder / "figures" / f"{prefix}figure-{name.removeprefix('Figure ')}",
        describe.marked(f"{name}. {published['title']}", study[0].simulated),
        "Bars and bands are ± SD over fits, or a single fit's 95% interval.",
        partial(_paint, panels=panels),
    )
