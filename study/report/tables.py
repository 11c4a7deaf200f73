"""The paper's tables from a study's fits, with its published values (paper.json) in brackets."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np

from study import compare, text
from study.audit import verdict
from study.compare import Fits
from study.fits import read_scores
from study.sweeps import CUT, FULL

PAPER = json.loads((Path(__file__).parent / "paper.json").read_text("utf-8"))
DIGITS = {"dispersion": 3, "headroom": 3, "words": 0}  # by a metric's last word
ENDINGS = {"top10": "top-10, %", "chance": "chance, %", "words": "V", "headroom": "norm-acc"}
CONTROLS = ("within_run", "selection_free", "selection_free_length_matched", "context_tracking")
VERDICTS = {
    "word": "beyond length",
    "length": "only length",
    "passage": "only the passage",
    "nothing": "nothing shown",
}


def label(metric: str) -> str:
    """A metric in the paper's words."""
    last = metric.rpartition("_")[2]
    if last in (*ENDINGS, "rare", "mid", "frequent"):
        return ENDINGS.get(last, f"{last} words")
    return (
        metric.replace("selection_free_", "selection-free, ")
        .replace("_", "-")
        .replace("eeg", "EEG")
    )


def spread(fits: Fits, metric: str) -> str:
    """Mean ± SD over fits."""
    x, digits = compare.values(fits, metric), DIGITS.get(metric.rpartition("_")[2], 1)
    sd = f" ± {text.number(np.std(x, ddof=1), digits)}" if len(x) > 1 else ""
    return text.number(np.mean(x), digits) + sd


def beside(ours: list[str], paper: list[str] | None) -> list[str]:
    return [f"{a} ({b})" for a, b in zip(ours, paper, strict=True)] if paper else ours


def section(title: str, study: Fits, header: list[str], rows: list[list[str]], *notes: str) -> str:
    mark = " (simulated)" * study[0]["simulated"]
    body = [text.table(header, rows), *notes] if rows else ["Not run."]
    return "\n\n".join([f"### {title}{mark}", *filter(None, body)])


def not_run(names: list[str]) -> str:
    return f"Not run, or with no matching fit to compare: {'; '.join(names)}." * bool(names)


def paper_section(
    name: str, study: Fits, header: list[str], rows: list[list[str]], *notes: str
) -> str:
    source = f"In brackets: the paper's Sweep {PAPER[name]['sweep']}."
    return section(
        f"{name}. {PAPER[name]['title']}", study, header, rows, " ".join([source, *notes]).strip()
    )


def grouped(name: str, study: Fits) -> str:
    """A table with a row for each level of each factor that the paper's table has."""
    paper, metrics = PAPER[name]["rows"], PAPER[name]["metrics"]
    fits, rows, found = compare.source(study, PAPER[name]["sweep"]), [], set()
    factors = list(dict.fromkeys(row.split(": ")[0] for row in paper))
    for factor in factors:
        for level, group in compare.by_level(fits, factor).items():
            found.add(row := f"{factor}: {level}")
            ours = beside([spread(group, metric) for metric in metrics], paper.get(row))
            rows.append(
                [
                    level if factor == "cell" else f"{factor}: {text.escaped(level)}",
                    str(len(group)),
                    *ours,
                ]
            )
    mixed = len(compare.by_level(fits, "cell")) > 1 and not compare.matched_sets(fits, "cell")
    warning = "These cells differ in other settings too." * (mixed and "cell" in factors)
    missing = not_run([row.removeprefix("cell: ") for row in paper if row not in found])
    return paper_section(name, study, ["", "fits", *map(label, metrics)], rows, missing, warning)


def scaling(study: Fits) -> str:
    """Table 4."""
    rows, missing = [], {}
    for row, paper in PAPER["Table 4"]["rows"].items():
        cell, metric = row.split(": ")
        if not (arm := compare.scaling(study, cell)):
            missing[cell] = True
            continue
        slope, _, r2 = compare.log_linear(arm, metric)
        first, *_, last = arm
        ends = " → ".join(
            text.number(np.mean(compare.values(arm[k], metric))) for k in (first, last)
        )
        fit = f"{slope:+z.1f} ({'flat' if np.isnan(r2) else f'{r2:.2f}'})"
        rows.append(
            [cell, label(metric), fit, paper[0], f"{first} → {last}", *beside([ends], paper[1:])]
        )
    header = ["", "gain", "pp per decade (R²)", "the paper's", "training share", "ends"]
    return paper_section("Table 4", study, header, rows, not_run(list(missing)))


def fractions(study: Fits) -> str:
    """Sweep 2 by factor. The paper gives these values only as Figure 6."""
    metrics = PAPER["Table 1"]["metrics"]
    rows = [
        [cell, fraction, str(len(fits)), *(spread(fits, metric) for metric in metrics)]
        for cell in compare.CELLS
        for fraction, fits in compare.scaling(study, cell).items()
    ]
    header = ["", "training share", "fits", *map(label, metrics)]
    return section("Sweep 2. The gain by training share", study, header, rows)


def ablation(study: Fits) -> str:
    """Table 5."""
    rows, missing, levels = [], [], (FULL, CUT)
    for row, paper in PAPER["Table 5"]["rows"].items():
        metric, *tests = row.split(", ")
        name = ", ".join([label(metric), *tests])
        sets = compare.matched_sets(compare.where(compare.source(study, 3), *tests), "channels")
        full, cut = ([one[k] for one in sets if set(levels) <= set(one)] for k in levels)
        if not full:
            missing.append(name)
            continue
        before, after = (np.mean(compare.values(fits, metric)) for fits in (full, cut))
        sure = np.mean(compare.values(full, f"{metric}_low")) > 0  # or a ratio is only noise
        change = f"{after / before - 1:+z.0%}" if sure else "n/a"
        rows.append(
            [
                name,
                str(len(full)),
                *beside([spread(full, metric), spread(cut, metric), change], paper),
            ]
        )
    return paper_section("Table 5", study, ["", "pairs", *levels, "change"], rows, not_run(missing))


def mean_interval(fits: Fits, metric: str) -> str:
    """The mean over fits, and of their interval's ends, which errs on the wide side."""
    if metric not in fits[0]:
        return ""
    keys = [key for key in (metric, f"{metric}_low", f"{metric}_high") if key in fits[0]]
    return text.interval({key: np.mean(compare.values(fits, key)) for key in keys}, metric)


def linear(fits: Fits) -> Fits:
    """The fits' linear baselines. No epoch is chosen for one, so it is selection-free as it is."""
    renamed = {"within_run": "selection_free", "length_matched": "selection_free_length_matched"}
    return [
        scores
        | {
            new + end: scores[old + end]
            for old, new in renamed.items()
            for end in ("", "_low", "_high")
        }
        for scores in (read_scores(r["linear"]) for r in fits)
    ]


def controls(study: Fits) -> str:
    """The four cells and the linear baseline, under the controls that the paper lacks."""
    cells = compare.by_level(compare.source(study, 1) or compare.source(study, 3), "cell")
    first = {cell.split(",")[0]: fits for cell, fits in reversed(cells.items())}
    named = {**cells, **{f"{layer}, linear": linear(first[layer]) for layer in reversed(first)}}
    metrics = (*CONTROLS, "within_run_top10", "frequency_only")
    rows = [[name, *(mean_interval(fits, m) for m in metrics)] for name, fits in named.items()]
    header = ["", *map(label, metrics[:-1]), "top-10 with no EEG, %"]
    return section(
        "Controls beyond the paper", study, header, rows, "In square brackets: 95% intervals."
    )


def impostors(study: Fits) -> str:
    """Participants whose truth is known, and which control catches which."""
    others = sorted((r for r in study if r["experiment"] == "impostor"), key=lambda r: r["title"])
    word = compare.by_level(compare.source(study, 1), "cell").get(compare.CELLS[0], [])
    named = {"word signal: L0, no TF": word[0]} if word and others else {}
    named |= {r["title"]: r for r in others}
    metrics = (
        *CONTROLS[1:3],
        "position_only",
        "selection_free_position_corrected",
        "context_tracking",
    )
    rows = []
    for name, r in named.items():
        rows.append([name, *(mean_interval([r], m) for m in metrics), VERDICTS[r["verdict"]]])
        if r["config"]["layer"]:
            baseline = linear([r])
            cells = [mean_interval(baseline, m) for m in metrics]
            rows.append([name.replace("TF", "linear"), *cells, VERDICTS[verdict(baseline[0])]])
    note = (
        "The length-matched null catches length, the position probe catches position, and the "
        "run-mate swap (context-tracking) catches the passage."
    )
    return section("Impostors", study, ["participant", *map(label, metrics), "verdict"], rows, note)
