"""The paper's tables from a study's fits, with its published values in brackets. Then ours."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from silentread import CHANNELS
from study import text
from study.decoders.results import CELLS, NO_VISUAL, PLAIN, Result, Scores, in_words
from study.evidence.verdict import verdict
from study.report import compare
from study.report.compare import Fits, Level, select
from study.report.paper import PAPER

# Both are by a metric's last word.
DIGITS = {"dispersion": 3, "headroom": 3, "words": 0}
LABELS = {
    "top10": "top-10, %",
    "chance": "chance, %",
    "words": "V",
    "headroom": "norm-acc",
    "rare": "rare words",
    "mid": "mid words",
    "frequent": "frequent words",
}
VERDICTS = {
    "context": "only context",
    "word": "beyond length",
    "length": "only length",
    "passage": "only the passage",
    "nothing": "nothing shown",
}


# Entries and sections


def _last_word(metric: str) -> str:
    return metric.split("_")[-1]


def label(metric: str) -> str:
    """A metric in the paper's words."""
    if _last_word(metric) in LABELS:
        return LABELS[_last_word(metric)]
    words = metric.replace("selection_free_", "selection-free, ")
    return words.replace("_", "-").replace("eeg", "EEG")


def _row_name(factor: str, level: Level) -> str:
    if factor == "cell":
        return str(level)
    return f"{factor}: {text.escaped(in_words(level))}"


def _mean_and_sd(fits: Fits, metric: str) -> str:
    values = compare.values(fits, metric)
    digits = DIGITS.get(_last_word(metric), 1)
    mean = text.number(float(np.mean(values)), digits)
    if len(values) == 1:
        return mean
    sd = text.number(float(np.std(values, ddof=1)), digits)
    return f"{mean} ± {sd}"


def _beside(ours: list[str], published: list[str]) -> list[str]:
    return [f"{own} ({theirs})" for own, theirs in zip(ours, published, strict=True)]


def heading(title: str, study: Fits) -> str:
    """A table's or a figure's title. It is marked, in case it is quoted alone."""
    return f"{title} (simulated)" if study[0].simulated else title


def _section(
    title: str, study: Fits, header: list[str], rows: list[list[str]], note: str = ""
) -> str:
    parts = [f"### {heading(title, study)}"]
    if not rows:
        parts.append("Not run.")
    else:
        parts.append(text.table(header, rows))
        if note:
            parts.append(note)
    return "\n\n".join(parts)


def _paper_section(
    name: str,
    study: Fits,
    header: list[str],
    rows: list[list[str]],
    missing: list[str],
    warning: str = "",
) -> str:
    """One of the paper's tables. `missing` names its rows that the study cannot give."""
    table = PAPER[name]
    not_run = ""
    if missing:
        not_run = f"Not run, or with no matching fit to compare: {'; '.join(missing)}."
    note = f"In brackets: the paper's Sweep {table.sweep}. {not_run} {warning}".strip()
    return _section(f"{name}. {table.title}", study, header, rows, note)


# The paper's tables


def grouped(name: str, study: Fits) -> str:
    """Any table but 4 and 5: a row for each level of each factor that the paper's table has."""
    table = PAPER[name]
    fits = compare.sweep_fits(study, table.sweep)
    published: dict[str, dict[Level, list[str]]] = {}  # by factor, then by level
    for row in table.rows:
        for factor, level in row.levels.items():
            published.setdefault(factor, {})[level] = row.values

    rows = []
    missing = []
    for factor, published_levels in published.items():
        groups = compare.by_level(fits, factor)
        for level, group in groups.items():
            entries = [_mean_and_sd(group, metric) for metric in table.metrics]
            if level in published_levels:
                entries = _beside(entries, published_levels[level])
            rows.append([_row_name(factor, level), str(len(group)), *entries])
        missing += [_row_name(factor, level) for level in published_levels if level not in groups]

    warning = ""
    several_cells = "cell" in published and len(compare.by_level(fits, "cell")) > 1
    if several_cells and not compare.matched_sets(fits, "cell"):
        warning = "These cells differ in other settings too."
    header = ["", "fits", *map(label, table.metrics)]
    return _paper_section(name, study, header, rows, missing, warning)


def scaling(study: Fits) -> str:
    """Table 4: each gain's slope over the training data, and its value at the two ends."""
    rows = []
    missing = []
    for row in PAPER["Table 4"].rows:
        cell = row.levels["cell"]
        arm = compare.by_fraction(study, cell)
        if not arm:
            if str(cell) not in missing:
                missing.append(str(cell))
            continue
        published_slope, published_ends = row.values

        line = compare.log_linear(arm, row.metric)
        r2 = "flat" if math.isnan(line.r2) else f"{line.r2:.2f}"
        slope = f"{line.slope:+z.1f} ({r2})"

        least, *_, most = arm
        shares = f"{in_words(least)} → {in_words(most)}"
        with_least = text.number(compare.mean(arm[least], row.metric))
        with_most = text.number(compare.mean(arm[most], row.metric))
        ends = f"{with_least} → {with_most} ({published_ends})"
        rows.append([str(cell), label(row.metric), slope, published_slope, shares, ends])
    header = ["", "gain", "pp per decade (R²)", "the paper's", "training share", "ends"]
    return _paper_section("Table 4", study, header, rows, missing)


def ablation(study: Fits) -> str:
    """Table 5: pairs of fits with and without the channels over the visual cortex."""
    fits = compare.sweep_fits(study, 3)
    rows = []
    missing = []
    for row in PAPER["Table 5"].rows:
        level_names = [_row_name(factor, level) for factor, level in row.levels.items()]
        name = ", ".join([label(row.metric), *level_names])
        sets = compare.matched_sets(select(fits, **row.levels), "channels")
        pairs = [matched for matched in sets if CHANNELS in matched and NO_VISUAL in matched]
        if not pairs:
            missing.append(name)
            continue
        full = [pair[CHANNELS] for pair in pairs]
        ablated = [pair[NO_VISUAL] for pair in pairs]

        change = "n/a"
        if compare.mean(full, f"{row.metric}_low") > 0:  # or else the ratio is only noise
            ratio = compare.mean(ablated, row.metric) / compare.mean(full, row.metric)
            change = f"{ratio - 1:+z.0%}"
        entries = [_mean_and_sd(full, row.metric), _mean_and_sd(ablated, row.metric), change]
        rows.append([name, str(len(pairs)), *_beside(entries, row.values)])
    header = ["", "pairs", in_words(CHANNELS), in_words(NO_VISUAL), "change"]
    return _paper_section("Table 5", study, header, rows, missing)


def paper_table(name: str, study: Fits) -> str:
    if name == "Table 4":
        return scaling(study)
    if name == "Table 5":
        return ablation(study)
    return grouped(name, study)


# Our tables


def fractions(study: Fits) -> str:
    """Sweep 2 by training fraction. The paper gives these values only as Figure 6."""
    metrics = PAPER["Table 1"].metrics
    rows = []
    for cell in CELLS:
        for fraction, fits in compare.by_fraction(study, cell).items():
            entries = [_mean_and_sd(fits, metric) for metric in metrics]
            rows.append([str(cell), in_words(fraction), str(len(fits)), *entries])
    header = ["", "training share", "fits", *map(label, metrics)]
    return _section("Sweep 2. The gain by training share", study, header, rows)


def _mean_interval(scores: Sequence[Scores], metric: str) -> str:
    """The mean over fits, and of their intervals' ends, which errs on the wide side."""
    if metric not in scores[0]:  # a linear decoder has no position probes
        return ""
    means = {}
    for key in (metric, f"{metric}_low", f"{metric}_high"):
        if key in scores[0]:
            means[key] = float(np.mean([one_fit[key] for one_fit in scores]))
    return text.interval(means, metric)


def _linear_scores(fit: Result) -> Scores:
    """A fit's linear baseline. No epoch is chosen for it, so it is selection-free as it is."""
    scores = dict(fit.linear)
    for end in ("", "_low", "_high"):
        scores[f"selection_free{end}"] = scores[f"within_run{end}"]
        scores[f"selection_free_length_matched{end}"] = scores[f"length_matched{end}"]
    return scores


def controls(study: Fits) -> str:
    """The four cells and the linear baseline, under the controls that the paper lacks."""
    fits = compare.sweep_fits(study, 1) or compare.sweep_fits(study, 3)
    networks = {}
    baselines: dict[str, list[Scores]] = {}
    for cell, group in compare.by_level(fits, "cell").items():
        networks[str(cell)] = [fit.scores for fit in group]
        # A layer's two cells have the same linear baseline, so the first one gives it.
        baselines.setdefault(f"L{cell.layer}, linear", [_linear_scores(fit) for fit in group])

    metrics = [
        "within_run",
        "selection_free",
        "selection_free_length_matched",
        "context_tracking",
        "within_run_top10",
    ]
    rows = []
    for name, scores in (networks | baselines).items():
        entries = [_mean_interval(scores, metric) for metric in metrics]
        rows.append([name, *entries, _mean_interval(scores, "frequency_only")])
    header = ["", *map(label, metrics), "top-10 with no EEG, %"]
    note = "In square brackets: 95% intervals."
    return _section("Controls beyond the paper", study, header, rows, note)


def _participants(study: Fits) -> dict[str, Result]:
    """The impostors by title, after the participant with a word signal that they stand beside."""
    others = [fit for fit in study if fit.experiment == "impostor"]
    cells = compare.by_level(compare.sweep_fits(study, 1), "cell")
    participants = {}
    if others and PLAIN in cells:
        participants[f"word signal: {PLAIN}"] = cells[PLAIN][0]
    for fit in sorted(others, key=lambda fit: fit.title):
        participants[fit.title] = fit
    return participants


def impostors(study: Fits) -> str:
    """Participants whose truth is known, and which control catches which."""
    metrics = [
        "selection_free",
        "selection_free_length_matched",
        "position_only",
        "selection_free_position_corrected",
        "context_tracking",
    ]
    rows = []
    for name, fit in _participants(study).items():
        entries = [_mean_interval([fit.scores], metric) for metric in metrics]
        rows.append([name, *entries, VERDICTS[fit.verdict]])
        if fit.config.layer > 0:  # contextual targets, with which a passage can be tracked
            linear = _linear_scores(fit)
            entries = [_mean_interval([linear], metric) for metric in metrics]
            rows.append([name.replace("TF", "linear"), *entries, VERDICTS[verdict(linear)]])
    header = ["participant", *map(label, metrics), "verdict"]
    note = (
        "The length-matched null catches length, the position probe catches position, and the "
        "run-mate swap (context-tracking) catches the passage."
    )
    return _section("Impostors", study, header, rows, note)
