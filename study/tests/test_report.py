"""The report, on made-up fits in which every metric has a value of its own. Nothing here trains."""

import csv
import math
import re
import zlib
from dataclasses import replace

import numpy as np
import pytest

from eval import Estimate
from silentread import Config
from study.decoders import sweep
from study.decoders.results import CELLS, Result
from study.evidence.audit import judged
from study.evidence.ladder import RUNGS
from study.report import page, paper
from study.report.paper import PAPER
from study.tests.helpers import FORMAT_2

FROZEN = Result.read(FORMAT_2 / "fit/result.json")
RUNGS_SHOWN = {"nothing": 0, "context": 1, "length": 3, "word": 4}


def around(key, value, half=0.1):
    return Estimate(value, half / 2, 60).named(key)


def ladder(truth):
    scores = {}
    for i, key in enumerate(RUNGS):
        scores |= around(key, 0.5 if i < RUNGS_SHOWN[truth] else 0.0)
    return scores


def own_value(metric):
    return 10 + zlib.crc32(metric.encode()) % 500 / 10


def made_up(config, experiment="reproduce", truth="word", **scores):
    """A gain is its own value, with 2 more for the transformer, 1 for masking and 4 a decade.

    It is halved where channels are missing.
    """
    more = 2 * config.transformer + config.mask_negatives + 4 * math.log10(config.train_fraction)
    share = 1 if len(config.channels) == 19 else 0.5
    gains = {}
    for key in FROZEN.scores:
        if not re.search("dprime|_low|_high|verdict|length_matched", key):
            gains |= around(key, scores.get(key, share * (own_value(key) + more)))
    return replace(
        FROZEN,
        scores=judged(gains | ladder(truth)),
        linear=judged(ladder(truth)),
        config=config,
        experiment=experiment,
        preset="paper",
        format=3,
        train_trials=round(1000 * config.train_fraction),
    )


def rows_of(markdown):
    lines = [line for line in markdown.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def row(markdown, label):
    """Its cells, by the column's heading."""
    header, *rows = rows_of(markdown)
    return dict(zip(header, next(own for own in rows if own[0] == label), strict=True))


def report_of(fits, folder):
    for i, fit in enumerate(fits):
        fit.write(folder / str(i) / "result.json")
    return re.sub(" +", " ", page.write(folder).read_text("utf-8"))


def csv_rows(path):
    return list(csv.DictReader(path.read_text("utf-8").splitlines()))


@pytest.fixture(scope="module")
def all_sweeps():
    return [
        made_up(config, f"sweep{number}")
        for number in sweep.GRIDS
        for config in sweep.grid(number, Config(), {})
    ]


@pytest.fixture(scope="module")
def full(all_sweeps, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweeps")
    return folder, report_of(all_sweeps, folder)


# All three sweeps


@pytest.mark.parametrize("name", PAPER["tables"])
def test_the_sweeps_give_every_row_of_every_table(all_sweeps, name):
    _, _, *rows = rows_of(paper.table(name, all_sweeps))
    assert [own[0] for own in rows[::2]] == [own["label"] for own in PAPER["tables"][name]["rows"]]


def test_the_sweeps_give_every_figure_marked_as_simulated(full):
    folder, report = full
    images = re.findall(r"!\[(.*)\]\((figures/.*\.png)\)", report)
    assert len(images) == 1 + len(PAPER["figures"])
    assert all((folder / file).exists() and "(simulated)" in title for title, file in images)


def test_every_table_of_simulated_eeg_is_marked(full):
    assert all(line.endswith("(simulated)") for line in re.findall("^### .*", full[1], re.M))


def test_results_csv_has_a_row_for_each_fit(full):
    assert len(csv_rows(full[0] / "results.csv")) == 788


# Fewer fits


def test_a_partial_grid_biases_no_mean(all_sweeps):
    sweep1 = paper.sweep_fits(all_sweeps, 1)
    partial = [fit for fit in sweep1 if not (fit.config.transformer and fit.config.mask_negatives)]
    cells = paper.by_level(partial, "cell")
    means = [np.mean([fit.scores["overall"] for fit in cells[cell]]) for cell in CELLS]
    assert means == pytest.approx(own_value("overall") + np.array([0, 2, 0, 2]))


def test_a_supplementary_table_comes_only_with_its_sweep(all_sweeps):
    fits = [*paper.sweep_fits(all_sweeps, 1), made_up(Config()), made_up(Config(window_s=0.7))]
    assert paper.table("Table S8", fits)
    assert not paper.table("Table S10", fits)


def test_fractions_with_the_same_training_runs_give_no_slope():
    fits = [replace(made_up(Config(train_fraction=x)), train_trials=9) for x in (0.1, 1.0)]
    assert row(paper.table("Table 4", fits), "L0, no TF: overall")["pp per decade"] == "n/a"


def test_a_study_of_sweep_2_alone_has_a_verdict(tmp_path, all_sweeps, no_matplotlib):
    assert "| L0, no TF | word |" in report_of(paper.sweep_fits(all_sweeps, 2), tmp_path)


def test_each_participant_has_the_networks_verdict_and_the_linear_decoders(tmp_path):
    impostor = made_up(Config(), "impostor", "length")
    impostor = replace(impostor, title="only length", linear=judged(ladder("context")))
    report = report_of([made_up(Config()), impostor], tmp_path)
    assert re.findall(r"^\| (.*?) \| (word|length|context) \|", report, re.M) == [
        ("L0, no TF", "word"),
        ("impostor, only length", "length"),
        ("L0, no TF", "word"),
        ("impostor, only length", "context"),
    ]


def test_own_fits_are_named_by_the_settings_in_which_they_differ(tmp_path, no_matplotlib):
    fits = [made_up(Config(), "fit"), made_up(Config(window_s=0.7), "fit", "length")]
    assert "| L0, no TF, window\\_s 0.7 | length |" in report_of(fits, tmp_path)


@pytest.mark.parametrize(
    "change",
    [{"study": "b"}, {"code": "b"}, {"preset": "quick"}, {"config": Config(dim=8)}, {"folds": [1]}],
)
def test_other_data_code_or_fixed_settings_make_another_study(change):
    fit = made_up(Config())
    assert len(page.studies([fit, replace(fit, **change)])) == 2


def test_an_older_study_gets_a_later_chapter(tmp_path, no_matplotlib):
    older = replace(made_up(Config(llm="older")), finished=1.0)
    newer = replace(made_up(Config(llm="newer")), finished=2.0)
    first, second = report_of([older, newer], tmp_path).split("# Earlier fits")
    assert "newer" in first
    assert "older" in second


def test_a_folder_with_no_results_is_refused(tmp_path):
    with pytest.raises(ValueError, match="holds no result.json"):
        page.write(tmp_path)


def test_users_text_stays_text(tmp_path, no_matplotlib):
    fit = made_up(Config(llm="=<b>[x](y)\x1b"))
    assert r"=\<b\>\[x\](y) " in report_of([fit], tmp_path)
    assert csv_rows(tmp_path / "results.csv")[0]["llm"].startswith("'=")
    assert "\x1b" not in page.for_terminal([fit])


def test_rungs_with_no_value_are_drawn_and_reported(tmp_path):
    fit = made_up(Config())
    unknown = judged(fit.scores | dict.fromkeys(ladder("word"), math.nan))
    assert " | n/a | n/a |" in report_of([replace(fit, scores=unknown)], tmp_path)
