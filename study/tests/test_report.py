"""The report, on made-up results whose gains follow a known rule. Nothing here trains."""

import csv
import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import eval as metrics
from silentread import Config
from study.decoders import sweeps
from study.decoders.results import (
    CELLS,
    CONTEXTUAL,
    PLAIN,
    read_result,
    write_result,
)
from study.report import claims, compare, page, tables
from study.report.paper import PAPER

TEMPLATE = read_result(Path(__file__).parent / "format1" / "fit" / "result.json")
DECODABLE = claims.CLAIMS[0]
MASKING_COSTS = claims.CLAIMS[-1]


def made_up(config, experiment="fit", margin=0.5):
    """Every gain is 6 pp, with 2 more for the transformer, 1 for masking and 4 for each decade.

    It is halved where channels are missing.
    """
    gain = 6 + 2 * config.transformer + config.mask_negatives
    gain += 4 * math.log10(config.train_fraction)
    if len(config.channels) < 19:
        gain /= 2
    scores = dict(TEMPLATE.scores)
    for key in TEMPLATE.scores:
        if f"{key}_low" in TEMPLATE.scores:
            scores |= metrics.with_interval(key, gain, margin)
    return replace(
        TEMPLATE,
        scores=scores,
        config=config,
        experiment=experiment,
        preset="paper",
        selection_free_by_run=[gain, gain],
    )


def with_gains_by_run(gains):
    """A fit whose validation runs are independent and of one size."""
    runs = {"unit": list(range(len(gains))), "trials": [100] * len(gains)}
    return replace(
        TEMPLATE,
        scores=metrics.with_interval("selection_free", np.mean(gains), 3.0),
        validation_runs=[f"run-{i}" for i in range(len(gains))],
        selection_free_by_run=list(gains),
        history=[{"runs": runs}],
    )


def report_of(fits, folder):
    """report.md, without the spaces that line up its tables."""
    for i, fit in enumerate(fits):
        write_result(folder / str(i) / "result.json", fit)
    return re.sub(" +", " ", page.write(folder).read_text("utf-8"))


def csv_rows(folder):
    with (folder / "results.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def no_matplotlib(monkeypatch):
    monkeypatch.setattr(page, "find_spec", lambda name: None)


@pytest.fixture(scope="module")
def all_sweeps():
    fits = []
    for sweep in sweeps.GRIDS:
        fits += [made_up(config, f"sweep{sweep}") for config in sweeps.grid(sweep, Config(), {})]
    return fits


@pytest.fixture(scope="module")
def full_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sweeps")


@pytest.fixture(scope="module")
def full_report(all_sweeps, full_folder):
    return report_of(all_sweeps, full_folder)


# All three sweeps


def test_table_1_gives_the_known_mean_and_sd(full_report):
    assert "| L20, TF | 144 | 8.5 ± 0.5 (7.8 ± 3.3) |" in full_report


def test_table_4_gives_the_known_slope_and_ends(full_report):
    ours_and_the_papers = "+4.0 (1.00) | +4.8 (0.99) | 0.1 → 1 | 2.0 → 6.0 (5.0 → 10.1)"
    assert f"| L0, no TF | within-run | {ours_and_the_papers} |" in full_report


def test_table_5_gives_the_known_cost_of_the_ablation(full_report):
    ours_and_the_papers = "7.0 ± 1.0 (9.2 ± 2.7) | 3.5 ± 0.5 (6.3 ± 2.3) | -50% (-32%)"
    assert f"| within-run | 96 | {ours_and_the_papers} |" in full_report


def test_the_sweeps_give_every_row_that_the_paper_has(full_report):
    assert "no matching fit" not in full_report


def test_the_sweeps_test_every_claim(full_report):
    assert "**not tested" not in full_report


def test_a_claim_that_the_simulator_builds_in_is_called_a_check(full_report):
    assert "decade of data: **seen** (a check of the pipeline); 4.0 [4.0, 4.0] pp" in full_report


def test_a_false_claim_is_not_seen(full_report):
    assert "negatives costs gain: **not seen**; -1.0" in full_report


def test_every_table_and_figure_of_simulated_eeg_is_marked(full_report):
    headings = re.findall("^### .*", full_report, re.MULTILINE)
    assert len(headings) >= len(PAPER)
    assert all(heading.endswith("(simulated)") for heading in headings)


def test_the_sweeps_give_every_figure(full_report, full_folder):
    pytest.importorskip("matplotlib")
    linked = re.findall(r"\((figures/.*\.png)\)", full_report)
    assert linked == [f"figures/figure-{number}.png" for number in [3, 4, 5, 6, 7, 8, 9, "S1"]]
    assert all((full_folder / file).exists() for file in linked)


def test_results_csv_has_a_row_for_each_fit(full_report, full_folder):
    assert len(csv_rows(full_folder)) == 788


# Fewer fits


def test_select_keeps_the_fits_with_all_the_given_settings(all_sweeps):
    chosen = compare.select(all_sweeps, layer=0, transformer=False)
    assert len(chosen) == 576 / 4 + 20 / 2 + 192 / 4


def test_a_partial_grid_biases_no_mean(all_sweeps):
    sweep1 = compare.sweep_fits(all_sweeps, 1)
    partial = [fit for fit in sweep1 if not (fit.config.transformer and fit.config.mask_negatives)]
    cells = compare.by_level(partial, "cell")
    assert [compare.mean(cells[cell], "within_run") for cell in CELLS] == [6, 8, 6, 8]


def test_a_table_whose_sweep_is_missing_says_so(all_sweeps):
    assert "Not run." in tables.scaling(compare.sweep_fits(all_sweeps, 1))


def test_cells_that_differ_in_another_setting_get_a_warning():
    fits = [made_up(Config()), made_up(Config(transformer=True, window_s=0.7))]
    assert "These cells differ in other settings too." in tables.grouped("Table 1", fits)


@pytest.mark.parametrize(
    "change",
    [{"study": "other data"}, {"code": "edited"}, {"preset": "quick"}, {"config": Config(dim=8)}],
)
def test_other_data_code_or_fixed_settings_make_another_study(change):
    fit = made_up(Config())
    assert len(compare.studies([fit, replace(fit, **change)])) == 2


def test_an_older_study_gets_a_later_chapter(tmp_path, no_matplotlib):
    older = replace(made_up(Config(llm="older")), finished=1.0)
    newer = replace(made_up(Config(llm="newer")), finished=2.0)
    first, second = report_of([older, newer], tmp_path).split("# Earlier fits")
    assert "targets from newer" in first
    assert "targets from older" in second


def test_a_folder_with_no_results_is_refused(tmp_path):
    with pytest.raises(ValueError, match="holds no result.json"):
        page.write(tmp_path)


def test_the_tables_are_written_without_matplotlib(tmp_path, no_matplotlib):
    report = report_of([made_up(Config())], tmp_path)
    assert "| L0, no TF | 1 | 6.0 (7.5 ± 2.0) |" in report
    assert "Figures need matplotlib" in report


def test_users_text_stays_text_in_markdown(tmp_path, no_matplotlib):
    report = report_of([made_up(Config(llm="=<b>[x](y)\x1b"))], tmp_path)
    assert r"=\<b\>\[x\](y) " in report


def test_users_text_stays_text_in_a_spreadsheet(tmp_path, no_matplotlib):
    report_of([made_up(Config(llm="=1+1"))], tmp_path)
    assert csv_rows(tmp_path)[0]["llm"] == "'=1+1"


def test_a_contextual_impostor_also_shows_its_linear_baseline():
    fit = made_up(Config(layer=20, transformer=True), "impostor")
    impostor = replace(fit, title=f"only the passage: {CONTEXTUAL}")
    table = tables.impostors([made_up(Config()), impostor])
    assert re.findall(r"^\| (.*?: .*?) +\|", table, re.MULTILINE) == [
        f"word signal: {PLAIN}",
        "only the passage: L20, TF",
        "only the passage: L20, linear",
    ]


# Claims and their intervals


def test_a_quick_fit_cannot_refute_the_paper(all_sweeps):
    quick = [replace(fit, preset="quick") for fit in all_sweeps]
    assert "not tested at the paper's size" in claims.line(MASKING_COSTS, quick)


def test_a_gain_whose_interval_includes_zero_is_not_seen():
    fit = replace(with_gains_by_run([9.0, -1.0, 4.0]), config=Config(), preset="paper")
    assert "**not seen**; 4.0 [-8.4, 16.4] pp" in claims.line(DECODABLE, [fit])


def test_a_single_validation_run_tests_no_claim():
    fit = replace(with_gains_by_run([9.0]), config=Config())
    assert "for want of an interval" in claims.line(DECODABLE, [fit])


def test_a_difference_on_the_same_runs_has_the_paired_t_interval():
    rng = np.random.default_rng(0)
    worse = rng.normal(5, 3, size=10)
    better = worse + rng.normal(1, 0.5, size=10)
    terms = [(1, with_gains_by_run(better)), (-1, with_gains_by_run(worse))]
    value, margin = claims.contrast(terms, "selection_free")
    expected = stats.ttest_rel(better, worse).confidence_interval(0.95)
    assert value - margin == pytest.approx(expected.low)
    assert value + margin == pytest.approx(expected.high)


def test_a_difference_on_other_runs_adds_the_two_margins():
    one = with_gains_by_run([1.0, 2.0])
    other = replace(one, validation_runs=["run-8", "run-9"])
    assert claims.contrast([(1, one), (-1, other)], "selection_free").margin == 6.0
