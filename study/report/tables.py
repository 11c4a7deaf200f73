"""The paper's tables from a study's fits. Its own values have rows or columns to themselves."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from silentread import CHANNELS
from study import text
from study.decoders.results import CELLS, NO_VISUAL, in_words
from study.report import compare
from study.report.compare import Fits, Level, select
from study.report.markup import joined, marked
from study.report.paper import PAPER

# Both are by a metric's last word.
DIGITS = {"dispersion": 3, "headroom": 3, "words": 0}
LABELS = {
    "top10": "top-10, %",
    "chance": "chance, %",
    "words": "distinct words",
    "headroom": "norm-acc",
    "rare": "rare words",
    "mid": "mid words",
    "frequent": "frequent words",
}
FACTOR_NAMES = {
    "window_s": "window length (s)",
    "shift_s": "jitter in training (s)",
    "isi_s": "interval between words (s)",
    "lr": "learning rate",
    "batch_runs": "runs in a batch",
    "baseline": "baseline subtraction",
    "mask_negatives": "same-run negatives masked",
    "learn_temperature": "temperature learned",
    "lock": "window lock",
}
NO_PROBES = (
    "Cells with no transformer are left out. Their probes are zero by construction, which does "
    "not rule position out; only the ladder tests that."
)


# Entries and sections


def _last_word(metric: str) -> str:
    return metric.split("_")[-1]


def label(metric: str) -> str:
    """A metric in the paper's words."""
    if _last_word(metric) in LABELS:
        return LABELS[_last_word(metric)]
    return metric.replace("_", "-").replace("eeg", "EEG")


def _row_name(factor: str, level: Level) -> str:
    if factor == "cell":
        return str(level)
    return f"{FACTOR_NAMES.get(factor, factor)}: {text.escaped(in_words(level))}"


def mean_and_sd(values: Sequence[float], digits: int = 1) -> str:
    mean = text.number(float(np.mean(values)), digits)
    if len(values) == 1 or mean == "n/a":
        return mean
    sd = text.number(float(np.std(values, ddof=1)), digits)
    return f"{mean} ± {sd}"


def _here(how_many: int, noun: str) -> str:
    return "here" if how_many == 1 else f"{text.count(how_many, noun)} here"


def _entry(fits: Fits, metric: str) -> str:
    return mean_and_sd(compare.values(fits, metric), DIGITS.get(_last_word(metric), 1))


def section(
    title: str, study: Fits, header: list[str], rows: list[list[str]], note: str = ""
) -> str:
    """A heading, a table and its note. With no rows it is empty."""
    if not rows:
        return ""
    heading = marked(title, study[0].simulated)
    return f"### {heading}\n\n{text.table(header, rows)}\n\n{note}".rstrip()


def _title(name: str) -> str:
    return f"{name}. {PAPER[name].title}"


# The paper's tables


def grouped(name: str, study: Fits) -> str:
    """Any table but 4 and 5: our row and the paper's, for each level of each of its factors."""
    table = PAPER[name]
    fits = compare.sweep_fits(study, table.sweep)
    published: dict[str, dict[Level, list[str]]] = {}  # by factor, then by level
    for row in table.rows:
        for factor, level in row.levels.items():
            published.setdefault(factor, {})[level] = row.values

    rows = []
    left_out = ""
    for factor, published_levels in published.items():
        for level, group in compare.by_level(fits, factor).items():
            if not all(compare.is_probed(group, metric) for metric in table.metrics):
                left_out = NO_PROBES
                continue
            entries = [_entry(group, metric) for metric in table.metrics]
            rows.append([_row_name(factor, level), _here(len(group), "fit"), *entries])
            if level in published_levels:
                rows.append(["", "the paper", *published_levels[level]])

    warning = ""
    several_cells = "cell" in published and len(compare.by_level(fits, "cell")) > 1
    if several_cells and not compare.matched_sets(fits, "cell"):
        warning = "These cells differ in other settings too."
    header = ["", "from", *map(label, table.metrics)]
    return section(_title(name), study, header, rows, joined(left_out, warning))


def scaling(study: Fits) -> str:
    """Table 4: each gain's slope over the training data, and its value at the two ends."""
    rows = []
    for row in PAPER["Table 4"].rows:
        cell = row.levels["cell"]
        arm = compare.by_fraction(study, cell)
        if not arm:
            continue
        least, *_, most = arm
        if not compare.is_probed(arm[most], row.metric):
            continue
        published_slope, published_ends = row.values

        line = compare.log_linear(arm, row.metric)
        slope = f"{line.slope:+z.1f}"
        if len(arm) > 2:  # a line fits any two points
            slope += " (flat)" if math.isnan(line.r2) else f" ({line.r2:.2f})"

        shares = f"{in_words(least)} → {in_words(most)}"
        with_least = text.number(compare.mean(arm[least], row.metric))
        with_most = text.number(compare.mean(arm[most], row.metric))
        ends = f"{with_least} → {with_most}"
        rows.append(
            [str(cell), label(row.metric), shares, ends, slope, published_ends, published_slope]
        )
    header = ["", "gain", "training share", "here", "per decade (R²)"]
    header += ["the paper, 0.1 → 1", "per decade (R²)"]
    return section(_title("Table 4"), study, header, rows)


def ablation(study: Fits) -> str:
    """Table 5: pairs of fits with and without the channels over the visual cortex."""
    fits = compare.sweep_fits(study, 3)
    rows = []
    for row in PAPER["Table 5"].rows:
        sets = compare.matched_sets(select(fits, **row.levels), "channels")
        pairs = [matched for matched in sets if CHANNELS in matched and NO_VISUAL in matched]
        full = [pair[CHANNELS] for pair in pairs]
        ablated = [pair[NO_VISUAL] for pair in pairs]
        if not pairs or not compare.is_probed(full, row.metric):
            continue
        if row.levels and not compare.has_sweep(study, 3):  # it would repeat the first row
            continue

        change = "n/a"
        if np.median(compare.values(full, f"{row.metric}_low")) > 0:  # or the ratio is only noise
            ratio = compare.mean(ablated, row.metric) / compare.mean(full, row.metric)
            change = f"{ratio - 1:+z.0%}"
        level_names = [_row_name(factor, level) for factor, level in row.levels.items()]
        name = ", ".join([label(row.metric), *level_names])
        entries = [_entry(full, row.metric), _entry(ablated, row.metric), change]
        rows.append([name, _here(len(pairs), "pair"), *entries])
        rows.append(["", "the paper", *row.values])
    header = ["", "from", in_words(CHANNELS), in_words(NO_VISUAL), "change"]
    return section(_title("Table 5"), study, header, rows)


def fractions(study: Fits) -> str:
    """Sweep 2 by training fraction. The paper gives these values only as Figure 6."""
    metrics = PAPER["Table 1"].metrics
    rows = []
    for cell in CELLS:
        for fraction, fits in compare.by_fraction(study, cell).items():
            entries = [_entry(fits, metric) for metric in metrics]
            rows.append([str(cell), in_words(fraction), str(len(fits)), *entries])
    header = ["", "training share", "fits", *map(label, metrics)]
    return section("Sweep 2. The gain by training share", study, header, rows)


def paper_tables(study: Fits) -> dict[str, str]:
    """By name, and empty if not run. A supplementary table comes only with its own sweep."""
    found = {}
    for name, table in PAPER.items():
        if name == "Table 4":
            found[name] = scaling(study)
        elif name == "Table 5":
            found[name] = ablation(study)
        elif not name.startswith("Table S") or compare.has_sweep(study, table.sweep):
            found[name] = grouped(name, study)
    locks = compare.by_level(compare.sweep_fits(study, 1), "lock")
    if not locks and not any(compare.has_sweep(study, sweep) for sweep in (1, 3)):
        del found["Table 6a"]  # it would only repeat the jitter of Table 6b
    if compare.has_sweep(study, 2):
        found["Sweep 2 by training share"] = fractions(study)
    return found
