"""The answer of `analyse`, on made-up analyses whose truth is known. Nothing here trains."""

import math
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from silentread import CHANNELS, Config
from study.decoders.results import Analysis
from study.evidence.audit import judged
from study.evidence.ladder import RUNGS
from study.report import answer, figures
from study.tests.test_report import around, csv_rows

TABLES = ["ladder", "people", "time_course", "scalp", "learning_curve"]
HOSTILE = "=$\\bad{$ <b>[x](y)|\x1b[2J"


def ladder(length=0.0, identity=0.0, half=0.05):
    """The first three rungs hold both signals, and the last only the word's identity."""
    scores = {}
    for key, value in zip(RUNGS, [length + identity] * 3 + [identity], strict=True):
        scores |= around(key, value, half)
    return judged(scores)


def at(start_s, scores):
    return {"start_s": start_s, "end_s": start_s + 0.1, **scores}


def curve(*dprimes):
    return [{"hours": 2.0**i, **ladder(identity=x)} for i, x in enumerate(dprimes)]


def made_up(**changes):
    """Length lies at 0.1 to 0.2 s and O1, identity at 0.3 to 0.4 s and Pz, and Bo has neither."""
    in_time = [ladder(), ladder(), ladder(length=0.4), ladder(identity=0.1), ladder(identity=0.3)]
    analysis = Analysis(
        scores=ladder(0.4, 0.3) | around("within_run", 7.0, 1.0),
        people={"Al": ladder(0.4, 0.3), "Bo": ladder(), "Cy": ladder(0.4, 0.3)},
        time_course=[at(i / 10, x) for i, x in enumerate(in_time, -1)],
        scalp=dict.fromkeys(CHANNELS, ladder()) | {"O1": ladder(0.4), "Pz": ladder(identity=0.3)},
        learning_curve=curve(0.1, 0.15, 0.2, 0.3),
        simulated=True,
        config=Config(),
        held_out="text",
        folds=5,
        presented=1000,
        included=900,
        hours=10.0,
        validation_read_training_text=False,
        key="",
    )
    return replace(analysis, **changes)


def said(**changes):
    """What the terminal gets, on one line."""
    return " ".join(answer.for_terminal(made_up(**changes)).split())


def svg_texts(path):
    return [node.text for node in ElementTree.parse(path).iter() if node.tag.endswith("}text")]


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    return answer.write(made_up(), tmp_path_factory.mktemp("answer")).parent


def test_only_simulated_eeg_is_called_so():
    assert "simulated" in said()[:40]
    assert "simulated" not in said(simulated=False)


@pytest.mark.parametrize(
    "finding", ["peaks at 0.30 to 0.40 s", "most at 0.10 to 0.20 s", "peaks at Pz", "most at O1"]
)
def test_each_signal_is_named_where_it_was_planted(finding):
    assert finding in said()


@pytest.mark.parametrize(
    "overall, unsaid", [(ladder(), "peaks|stands out|rises"), (ladder(length=0.4), "peaks")]
)
def test_no_peak_is_named_for_a_rung_that_is_not_shown_overall(overall, unsaid):
    assert not re.search(unsaid, said(scores=overall))


def test_a_high_point_whose_own_rung_is_not_shown_is_no_peak():
    noisy = at(0.4, ladder(identity=0.9, half=1.0))
    assert "peaks at 0.30 to 0.40 s" in said(time_course=[*made_up().time_course, noisy])


def test_a_difference_inside_the_interval_is_not_called_length():
    assert "most at no single time" in said(time_course=[at(0.0, ladder(0.01, 0.3))])


def test_only_decoding_before_the_onset_gets_a_warning():
    assert "before the word appears" in said(time_course=[at(-0.1, ladder(identity=0.3))])
    assert "before the word appears" not in said()


@pytest.mark.parametrize(
    "dprimes, rises",
    [
        ((0.1, 0.15, 0.2, 0.3), True),
        ((0.1, 0.2, 0.3, 0.3), False),
        ((0.29, 0.31, 0.27, 0.3), False),
    ],
)
def test_a_level_or_noisy_curve_is_not_said_to_rise(dprimes, rises):
    assert ("still rises" in said(learning_curve=curve(*dprimes))) == rises


def test_the_tables_are_written_without_matplotlib(tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "find_spec", lambda name: None)
    answer.write(made_up(), tmp_path)
    row = csv_rows(tmp_path / "time_course.csv")[2]
    assert (row["start_s"], row["dprime_beyond_neighbours"], row["verdict"]) == (
        "0.1",
        "0.4",
        "length",
    )


@pytest.mark.parametrize("name", TABLES)
def test_every_table_and_figure_says_that_it_is_simulated(drawn, name):
    assert csv_rows(drawn / f"{name}.csv")[0]["simulated"] == "True"
    assert any("(simulated)" in x for x in svg_texts(drawn / "figures" / f"{name}.svg"))


def test_every_link_leads_to_a_file(drawn):
    links = re.findall(r"\]\((.*?)\)", (drawn / "report.md").read_text("utf-8"))
    assert len(links) == 3 * len(TABLES)
    assert all((drawn / link).exists() for link in links)


def test_the_map_has_the_front_up_and_the_left_on_the_left(drawn):
    nodes = ElementTree.parse(drawn / "figures/scalp.svg").iter()
    place = {
        node.text: (float(node.get("x")), float(node.get("y")))
        for node in nodes
        if node.text in CHANNELS
    }
    assert place["T3"][0] < place["Cz"][0] < place["T4"][0]
    assert place["Fz"][1] < place["Cz"][1] < place["Pz"][1]


@pytest.mark.parametrize("names", [["Cz"], [f"{bank}{i}" for bank in "ABCD" for i in range(1, 9)]])
def test_too_few_or_numbered_channels_get_bars_and_no_map(tmp_path, names):
    answer.write(made_up(scalp=dict.fromkeys(names, ladder(0.1, 0.1))), tmp_path)
    assert "channel" in svg_texts(tmp_path / "figures/scalp.svg")


def test_users_names_stay_text(tmp_path):
    named = {HOSTILE: ladder(0.4, 0.3)}
    analysis = made_up(people=named, scalp=named, config=Config(channels=(HOSTILE,)))
    assert "<b>[x](y)|" not in answer.write(analysis, tmp_path).read_text("utf-8")
    assert "\x1b" not in answer.for_terminal(analysis)
    assert csv_rows(tmp_path / "people.csv")[0]["person"].startswith("'=")
    assert HOSTILE.replace("\x1b", " ") in svg_texts(tmp_path / "figures" / "people.svg")


@pytest.mark.filterwarnings("error")
def test_rungs_with_no_value_are_said_to_be_untested(tmp_path):
    unknown = ladder(math.nan, math.nan)
    analysis = made_up(
        scores=unknown,
        people={"Al": unknown},
        time_course=[at(0.0, unknown)],
        scalp=dict.fromkeys(CHANNELS, unknown),
        learning_curve=curve(*[math.nan] * 4),
    )
    assert "was not tested" in answer.write(analysis, tmp_path).read_text("utf-8")
    assert csv_rows(tmp_path / "ladder.csv")[0]["value"] == ""
