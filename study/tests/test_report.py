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
from study.decoders.results import CELLS, OVER_LINEAR, read_result, write_result
from study.evidence.ladder import RUNGS
from study.evidence.verdict import verdict
from study.report import claims, compare, page, tables, verdicts
from study.report.paper import PAPER

OLD = read_result(Path(__file__).parent / "format1" / "fit" / "result.json")
RUNGS_SHOWN = {"nothing": 0, "context": 1, "length": 3, "word": 5}


def claim(words):
    (found,) = [claim for claim in claims.CLAIMS if words in claim.sentence]
    return found


def ladder(truth, prefix=""):
    """Each rung that is shown is 0.5 ± 0.1, and the others are 0 ± 0.1."""
    scores = {}
    for i, key in enumerate(RUNGS):
        scores |= metrics.with_interval(prefix + key, 0.5 if i < RUNGS_SHOWN[truth] else 0.0, 0.1)
    return scores


def made_up(config, experiment="fit", truth="word", extra_pp=0.0):
    """Every gain is 6 ± 0.5 pp, with 2 more for the transformer, 1 for masking and 4 a decade.

    It is halved where channels are missing.
    """
    gain = 6 + 2 * config.transformer + config.mask_negatives + extra_pp
    gain += 4 * math.log10(config.train_fraction)
    if len(config.channels) < 19:
        gain /= 2
    scores = dict(OLD.scores)
    for key in OLD.scores:
        if f"{key}_low" in OLD.scores:
            scores |= metrics.with_interval(key, gain, 0.5)
    for prefix in ("", "rare_", "mid_"):
        scores |= ladder(truth, prefix)
    return replace(
        OLD,
        scores=scores | ladder("nothing", OVER_LINEAR),
        verdict=verdict(ladder(truth)),
        linear=OLD.linear | ladder(truth),
        linear_verdict=verdict(ladder(truth)),
        config=config,
        experiment=experiment,
        preset="paper",
        train_trials=round(1000 * config.train_fraction),
        selection_free_by_run=[gain, gain],
    )


def with_scores(fit, scores):
    return replace(fit, scores=fit.scores | scores)


def impostor(name, truth):
    return replace(made_up(Config(), "impostor", truth), title=f"{name}: L0, no TF")


def with_gains_by_run(gains, **more):
    """A fit whose validation runs are independent and of one size."""
    runs = {"unit": list(range(len(gains))), "trials": [100] * len(gains), **more}
    return replace(
        made_up(Config()),
        scores=metrics.with_interval("selection_free", np.mean(gains), 3.0),
        validation_runs=[f"run-{i}" for i in range(len(gains))],
        selection_free_by_run=list(gains),
        history=[{"runs": runs}, {"runs": runs}],
    )


def squeezed(table):
    return re.sub(" +", " ", table)


def report_of(fits, folder):
    """report.md, without the spaces that line up its tables."""
    for i, fit in enumerate(fits):
        write_result(folder / str(i) / "result.json", fit)
    return squeezed(page.write(folder).read_text("utf-8"))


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
    assert "| L20, TF | 144 fits here | 8.5 ± 0.5 |" in full_report


def test_the_papers_values_have_rows_of_their_own(full_report):
    assert "| | the paper | 7.8 ± 3.3 | 19.8 ± 6.1 |" in full_report


def test_table_4_gives_the_known_slope_and_ends(full_report):
    ours_and_the_papers = "0.1 → 1 | 2.0 → 6.0 | +4.0 (1.00) | 5.0 → 10.1 | +4.8 (0.99)"
    assert f"| L0, no TF | within-run | {ours_and_the_papers} |" in full_report


def test_table_5_gives_the_known_cost_of_the_ablation(full_report):
    assert "| within-run | 96 pairs here | 7.0 ± 1.0 | 3.5 ± 0.5 | -50% |" in full_report


def test_the_sweeps_leave_nothing_not_run(full_report):
    assert not re.search(r"Not run|\*\*not run", full_report)


def test_a_false_claim_is_not_seen(all_sweeps):
    assert claims.judge(claim("Masking"), all_sweeps).status == "not seen"


def test_many_fits_give_a_claim_a_mean_and_sd_and_no_interval(all_sweeps):
    found = claims.judge(claim("within a passage"), all_sweeps)
    assert found.figure == "6.5 ± 0.5; holds in 144 of 144"


def test_many_fits_give_the_controls_no_interval(all_sweeps):
    assert "[" not in verdicts.controls(all_sweeps) + verdicts.ladders(all_sweeps)


def test_every_table_and_figure_of_simulated_eeg_is_marked(full_report):
    headings = re.findall("^### .*", full_report, re.MULTILINE)
    assert len(headings) >= len(PAPER)
    assert all(heading.endswith("(simulated)") for heading in headings)


def test_the_sweeps_give_every_figure(full_report, full_folder):
    pytest.importorskip("matplotlib")
    linked = re.findall(r"\((figures/.*\.png)\)", full_report)
    assert linked[0] == "figures/summary.png"
    assert linked[1:] == [f"figures/figure-{n}.png" for n in [3, 4, 5, 6, 7, 8, 9, "S1"]]
    assert all((full_folder / file).exists() for file in linked)


def test_every_caption_says_what_the_error_bars_are(full_report):
    pytest.importorskip("matplotlib")
    captions = re.findall(r"\.png\)\n\n(.*)", full_report)
    assert all(re.search("Error bars are (± SD|95%)", caption) for caption in captions)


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


def test_what_was_not_run_is_the_last_line(tmp_path, no_matplotlib):
    last_line = report_of([made_up(Config())], tmp_path).splitlines()[-1]
    assert last_line.startswith("Not run: Table 2; Table 4; Table 5")


def test_a_supplementary_table_comes_only_with_its_sweep(all_sweeps):
    found = tables.paper_tables(compare.sweep_fits(all_sweeps, 1))
    assert [name for name in found if "S" in name] == ["Table S4", "Table S5", "Table S8"]


def test_probes_that_are_zero_by_construction_are_left_out():
    table = tables.grouped("Table 2", [made_up(Config()), made_up(Config(transformer=True))])
    assert "L0, no TF" not in table
    assert "does not rule position out" in table


def test_fractions_with_the_same_training_runs_are_one_point():
    fits = [made_up(Config(train_fraction=share)) for share in (0.1, 0.2, 1.0)]
    fits[0] = replace(fits[0], train_trials=fits[1].train_trials)
    assert list(compare.by_fraction(fits, CELLS[0])) == [0.2, 1.0]


def test_one_training_set_tests_no_scaling():
    fits = [replace(made_up(Config(train_fraction=x)), train_trials=9) for x in (0.9, 1.0)]
    assert claims.judge(claim("each tenfold"), fits).status == "not run"


def test_a_tenth_of_the_data_does_not_stand_in_for_half():
    fits = [made_up(Config(train_fraction=share)) for share in (0.1, 1.0)]
    assert claims.judge(claim("last doubling"), fits).status == "not run"


def test_a_pooled_result_reports_as_one_fit(tmp_path):
    config = Config(layer=20, transformer=True)
    no_interval = metrics.with_interval("position_only", 2.0, math.nan)
    pooled = replace(with_scores(made_up(config, "pooled"), no_interval), folds=[1, 2])
    write_result(tmp_path / "0" / "fold-1" / "result.json", made_up(config))
    report = report_of([pooled], tmp_path)
    assert "| L20, TF | here | 8.0 |" in report
    assert "**not seen**: it has no interval | 2.0 |" in report
    assert "Earlier fits" not in report


def test_a_study_of_sweep_2_alone_has_a_verdict(tmp_path, all_sweeps):
    assert "| L0, no TF | word |" in report_of(compare.sweep_fits(all_sweeps, 2), tmp_path)


def test_impostors_alone_still_report(tmp_path):
    assert "| no signal | L0, no TF | nothing |" in report_of(
        [impostor("no signal", "nothing")], tmp_path
    )


def test_cells_that_differ_in_another_setting_get_a_warning():
    fits = [made_up(Config()), made_up(Config(transformer=True, window_s=0.7))]
    assert "These cells differ in other settings too." in tables.grouped("Table 1", fits)


@pytest.mark.parametrize(
    "change",
    [
        {"study": "other data"},
        {"code": "edited"},
        {"preset": "quick"},
        {"config": Config(dim=8)},
        {"folds": [1, 2]},
    ],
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
    assert "| L0, no TF | here | 6.0 |" in report
    assert "Figures need matplotlib" in report


def test_users_text_stays_text_in_markdown(tmp_path, no_matplotlib):
    report = report_of([made_up(Config(llm="=<b>[x](y)\x1b"))], tmp_path)
    assert r"=\<b\>\[x\](y) " in report


def test_users_text_stays_text_in_a_spreadsheet(tmp_path, no_matplotlib):
    report_of([made_up(Config(llm="=1+1"))], tmp_path)
    assert csv_rows(tmp_path)[0]["llm"] == "'=1+1"


# Verdicts


def test_each_participant_has_the_networks_verdict_and_the_linear_decoders():
    length = replace(impostor("only length", "length"), linear_verdict="context")
    table = squeezed(verdicts.ladders([made_up(Config()), length]))
    assert re.findall(r"^\| (.*?) \| (L0.*?) \| (.*?) \|", table, re.MULTILINE) == [
        ("word information", "L0, no TF", "word"),
        ("word information", "L0, linear", "word"),
        ("only length", "L0, no TF", "length"),
        ("only length", "L0, linear", "context"),
    ]


def test_a_result_with_no_ladder_has_its_verdict_marked(tmp_path):
    assert f"| {OLD.verdict} (older rule) |" in report_of([OLD], tmp_path)


def test_a_result_with_no_ladder_keeps_its_gains():
    assert f"| {OLD.scores['within_run']:.1f} " in tables.grouped("Table 1", [OLD])


def test_the_summary_says_when_the_network_trails():
    behind = metrics.with_interval(f"{OVER_LINEAR}dprime", -0.3, 0.1)
    assert "trails" in page.for_terminal([with_scores(made_up(Config()), behind)])


def test_a_network_that_keeps_up_is_not_said_to_trail():
    assert "trails" not in page.for_terminal([made_up(Config())])


def test_the_summary_says_that_the_quick_preset_is_not_the_papers_size():
    printed = page.for_terminal([replace(made_up(Config()), preset="quick")])
    assert "far smaller than the paper's" in " ".join(printed.split())


def test_the_terminal_gets_the_verdicts_and_table_1_without_markdown():
    printed = page.for_terminal([made_up(Config(llm="a_b\x1b"))])
    assert "Verdicts and ladders (simulated)" in printed
    assert "Table 1." in printed
    assert not re.search(r"\*\*|#|\\|\x1b", printed)


@pytest.mark.parametrize(("truth", "told_apart"), [("length", True), ("word", False)])
def test_the_opening_figure_claims_only_what_the_fits_show(tmp_path, truth, told_apart):
    pytest.importorskip("matplotlib")
    report = report_of([made_up(Config()), impostor("only length", truth)], tmp_path)
    assert ("The ladder tells them apart" in report) == told_apart


def test_rungs_with_no_value_are_drawn_and_reported(tmp_path):
    unknown = dict.fromkeys(ladder("word"), math.nan)
    fit = replace(with_scores(made_up(Config()), unknown), verdict="nothing")
    assert "| L0, no TF | nothing | n/a |" in report_of([fit], tmp_path)


# Claims and their intervals


def test_rare_words_are_seen_where_they_are_decoded_beyond_length():
    assert claims.judge(claim("Rare"), [made_up(Config())]).status == "seen"


def test_rare_words_are_not_seen_where_their_gain_is_length():
    fit = with_scores(made_up(Config()), ladder("length", "rare_"))
    found = claims.judge(claim("Rare"), [fit])
    assert found == ("not seen", "6.0 [5.5, 6.5]", "not shown beyond length")


def test_words_are_not_seen_where_the_verdict_is_length():
    fit = made_up(Config(), truth="length")
    assert claims.judge(claim("within a passage"), [fit]).status == "not seen"


def test_a_tested_null_is_not_seen_under_the_quick_preset_too():
    fit = replace(made_up(Config(), extra_pp=-6), preset="quick")
    assert claims.judge(claim("within a passage"), [fit]).status == "not seen"


@pytest.mark.parametrize(("extra_pp", "status"), [(1.0, "not seen"), (2.0, "seen")])
def test_a_contrast_of_single_fits_must_exceed_what_seeds_differ_by(extra_pp, status):
    fits = [made_up(Config()), made_up(Config(window_s=0.7), extra_pp=extra_pp)]
    assert claims.judge(claim("0.7 s window beats"), fits).status == status


def test_single_fits_cannot_show_a_likeness_finer_than_seeds_differ():
    fits = [made_up(Config()), made_up(Config(lock="offset"))]
    assert claims.judge(claim("locks do alike"), fits).remark == "seeds differ by 1.4 pp"


def test_a_study_with_several_seeds_uses_its_own_spread():
    fits = [made_up(Config()), made_up(Config(seed=1), extra_pp=0.25)]
    assert claims.seeds_differ(fits, "within_run") == pytest.approx(0.25)


def test_shared_text_widens_a_paired_interval():
    fit = with_gains_by_run([1.0, 2.0, 3.0], text_variance=0.25)
    margin = claims.contrast([(1, fit), (-1, fit)], "selection_free").margin
    assert margin == pytest.approx(stats.t.ppf(0.975, 2) * (0.5 + 0.5))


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
