"""Made-up fits that have the paper's own values must give the paper's cells.

What a label means is written out here again, apart from paper.json.
"""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import least_squares
from scipy.stats import linregress

from silentread import CHANNELS, Config
from study import reproduce
from study.decoders import sweep
from study.decoders.results import CELLS, NO_VISUAL
from study.report import page, paper
from study.report.paper import PAPER
from study.tests.test_report import FROZEN, made_up, report_of, rows_of

LEVELS = {
    "L0|layer 0": {"layer": 0},
    "L20|layer 20": {"layer": 20},
    "TF|transformer": {"transformer": True},
    "no TF|no transformer": {"transformer": False},
    **{f"{lock} lock": {"lock": lock} for lock in ("onset", "offset", "centre")},
    **{f"{s} s window": {"window_s": s} for s in (0.5, 0.7, 0.9)},
    **{f"jitter ±{ms} ms": {"shift_s": ms / 1000} for ms in (50, 100)},
    **{f"ISI {ms} ms": {"isi_s": ms / 1000} for ms in (0, 100)},
    **{f"batch of {runs}": {"batch_runs": runs} for runs in (4, 8)},
    **{f"learning rate {lr}": {"lr": float(lr)} for lr in ("1e-4", "1e-5")},
    "no jitter": {"shift_s": 0},
    "both ISIs": {"isi_s": None},
    "baseline subtracted": {"baseline": True},
    "no baseline": {"baseline": False},
    "negatives masked": {"mask_negatives": True},
    "negatives unmasked": {"mask_negatives": False},
    "learned temperature": {"learn_temperature": True},
    "fixed temperature": {"learn_temperature": False},
    "all 19 channels": {"channels": CHANNELS},
    "no O1/O2/T5/T6": {"channels": NO_VISUAL},
}
OF_SWEEP_3 = [f"Table {n}" for n in "5 S6 S7 S10 S11 S12 S15 S16 S17".split()]
IN_MIXED_POOLS = [f"Table S{n}" for n in (4, 6, 8, 10)]
ROUNDED = {"change": 2, "10/V": 0.02, "excluded": 1, "inclusion rate": 0.1}  # from rounded cells
GRIDS = {number: sweep.grid(number, Config(), {}) for number in sweep.GRIDS}


def numbers(cell):
    return [float(x) for x in re.findall(r"[+-]?[\d.]+", cell.replace(",", ""))]


def levels_in(*labels):
    parts = {part for label in labels for part in re.split(", |: ", label)}
    named = [levels for names, levels in LEVELS.items() if parts & set(names.split("|"))]
    return {name: level for levels in named for name, level in levels.items()}


def metric_of(table, *labels):
    gain = "overall" if table in IN_MIXED_POOLS else "within_run"
    if table in ("Table S14", "Table S17"):
        gain = "position_corrected"
    ends = {"norm-acc": "headroom", "chance": "chance", "top-10": "top10", "V": "words"}
    ends |= {name: name for name in ("rare", "mid", "frequent")}
    for part in re.split(", |: ", ", ".join(labels))[::-1]:
        part = part.removesuffix(" words")
        key = part.lower().replace("-", "_")
        if part in ends:
            return f"{gain}_{ends[part]}"
        if key in (*FROZEN.scores, "val_loss", "presented", "included"):
            return key
    return gain


def sample(cell, count):
    """Values with the cell's mean, and its SD or its range."""
    mean, *spread = numbers(cell)
    if len(spread) == 2:
        return [*spread, *[(count * mean - sum(spread)) / (count - 2)] * (count - 2)]
    z = np.arange(count) - (count - 1) / 2
    return mean + sum(spread) * z / z.std(ddof=1)


def fit_with(config, number, values):
    """Any other score is 77."""
    counts = {name: values.get(name, 1) for name in ("presented", "included")}
    return replace(
        FROZEN,
        config=config,
        experiment=f"sweep{number}",
        scores={key: values.get(key.removesuffix("_low"), 77) for key in FROZEN.scores},
        history=[{"val_loss": 77}, {"val_loss": values.get("val_loss", 77)}, {"val_loss": 77}],
        epoch=1,
        train_trials=round(1000 * config.train_fraction),
        **counts,
    )


def our_cells(name, row, number, planted, monkeypatch):
    monkeypatch.setitem(PAPER["tables"][name], "rows", [row])
    fits = [fit_with(config, number, planted[config]) for config in GRIDS[number]]
    _, _, ours, _ = rows_of(paper.table(name, fits))
    return ours[2:]


def having(number, levels):
    return [x for x in GRIDS[number] if all(getattr(x, key) == levels[key] for key in levels)]


@pytest.mark.parametrize("name", [name for name in PAPER["tables"] if name != "Table 4"])
def test_the_papers_values_give_the_papers_cells(name, monkeypatch):
    columns = [column["label"] for column in PAPER["tables"][name]["columns"]]
    for place, row in enumerate(PAPER["tables"][name]["rows"]):
        of_sweep_3 = name in OF_SWEEP_3 or row["label"].startswith("Sweep 3")
        of_sweep_3 |= name == "Table 6" and place in (3, 4, 5, 8, 9)
        number = 3 if of_sweep_3 else 1
        planted = defaultdict(dict)
        for column, cell in zip(columns, row["values"], strict=True):
            if column not in ("n", "fits", *ROUNDED):
                all_words = {"isi_s": None} if name == "Table S19" else {}
                configs = having(number, levels_in(row["label"], column) | all_words)
                for config, value in zip(configs, sample(cell, len(configs)), strict=True):
                    planted[config][metric_of(name, row["label"], column)] = value

        ours = our_cells(name, row, number, planted, monkeypatch)
        for column, here, cell in zip(columns, ours, row["values"], strict=True):
            expected = pytest.approx(numbers(cell), abs=1.001 * ROUNDED.get(column, 0))
            assert numbers(here) == expected, (row["label"], column)


def scaling_curve(slope, r2, first, last):
    """Ten values with those ends, whose line has that slope and R²."""
    decades = np.log10(sweep.TENTHS)

    def misses(inner):
        line = linregress(decades, [first, *inner, last])
        return [line.slope - slope, line.rvalue**2 - r2 if r2 else 0]

    start = np.interp(decades[1:-1], [-1, 0], [first, last]) + np.resize([0.1, -0.1], 8)
    return [first, *least_squares(misses, start).x, last]


@pytest.mark.parametrize("row", PAPER["tables"]["Table 4"]["rows"], ids=lambda row: row["label"])
def test_the_papers_values_give_its_scaling(row, monkeypatch):
    slope, r2, first, last = row["values"]
    curve = np.zeros(10)
    if r2 != "flat":
        curve = scaling_curve(float(slope), float(r2 or 0), float(first), float(last))
    planted = defaultdict(dict)
    for config, value in zip(having(2, levels_in(row["label"])), curve, strict=True):
        planted[config][metric_of("Table 4", row["label"])] = value
    ours = our_cells("Table 4", row, 2, planted, monkeypatch)
    assert ours == [slope, {"": ours[1], "flat": "n/a"}.get(r2, r2), first, last]


# The opening table

PLAIN = Config()
CONTEXTUAL = Config(layer=20, transformer=True)
PUBLISHED = {  # Table 4
    PLAIN: dict(within_run=10.1, within_run_mid=3.6, within_run_rare=4.4),
    CONTEXTUAL: dict(
        within_run=15.0, position_corrected=11.3, context_tracking=7.3, within_run_rare=13.3
    ),
    replace(PLAIN, train_fraction=0.1): dict(within_run=5.0),
    replace(CONTEXTUAL, train_fraction=0.1): dict(within_run=6.2),
}


def replica(experiment="reproduce", base=PLAIN):
    configs = [*(replace(base, **cell._asdict()) for cell in CELLS), *reproduce.variations(base)]
    return [made_up(config, experiment, **PUBLISHED.get(config, {})) for config in configs]


def opening_rows(page):
    table = next(part for part in page.split("\n\n") if not part.startswith("#"))
    return [(row[2], re.sub(r" \[.*?\]", "", row[3])) for row in rows_of(table)[2:]]


def test_a_perfect_replica_opens_with_the_papers_values(tmp_path, no_matplotlib):
    rows = opening_rows(page.for_terminal(replica()))
    single = [(theirs, ours) for theirs, ours in rows if "mean" not in theirs]
    assert rows == opening_rows(report_of(replica(), tmp_path))
    assert (len(rows), len(single)) == (12, 9)
    assert all(theirs == ours for theirs, ours in single)


def test_the_ablation_is_of_the_same_cell_with_and_without_the_channels():
    fits = {fit.config: fit.scores for fit in replica()}
    without = fits[replace(CONTEXTUAL, channels=NO_VISUAL)]["context_tracking"]
    assert opening_rows(page.for_terminal(replica()))[-1][1] == f"7.3 → {without:.1f}"


def test_the_opening_table_names_each_setting_that_is_not_the_papers():
    assert "Ours differ" not in paper.findings(replica())[1]
    assert "settings baseline." in paper.findings(replica(base=Config(baseline=True)))[1]


def test_a_single_fit_stands_beside_a_sweeps_mean_only_by_that_name():
    rows = rows_of(paper.table("Table 6", replica()))
    jitter = next(i for i, row in enumerate(rows) if row[0] == "jitter ±100 ms")
    assert rows[jitter + 1][1:] == ["the paper's mean of Sweep 1", "5.1 ± 1.9"]


def test_a_report_on_ones_own_fits_has_none_of_the_papers_tables(tmp_path, no_matplotlib):
    report = report_of(replica("fit"), tmp_path)
    assert "within-run gain, pp" in report
    assert not re.search(r"Table \d|Figure \d|make sweeps", report)
