"""The answer of `analyse`, on made-up analyses whose truth is known. Nothing here trains."""

import csv
import math
import re
import sys
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

import eval as metrics
from silentread import CHANNELS, Config
from study import store
from study.decoders.analyses import Analysis
from study.decoders.crossval import CurvePoint, TimeSlice
from study.evidence.ladder import RUNGS
from study.evidence.verdict import verdict
from study.report import answer, montage

TABLES = ["ladder", "people", "time_course", "scalp", "learning_curve"]
HOSTILE = "=$\\bad{$ <b>[x](y)|\x1b[2J"
CAP_64 = (
    "Fp1 AF7 AF3 F1 F3 F5 F7 FT7 FC5 FC3 FC1 C1 C3 C5 T3 TP7 CP5 CP3 CP1 P1 P3 P5 T5 P9 PO7 PO3 O1 "
    "IZ OZ POZ Pz CPZ FPZ Fp2 AF8 AF4 AFZ Fz F2 F4 F6 F8 FT8 FC6 FC4 FC2 FCZ Cz C2 C4 C6 T4 TP8 "
    "CP6 CP4 CP2 P2 P4 P6 T6 P10 PO8 PO4 O2"
).split()


def ladder(length=0.0, identity=0.0, margin=0.05):
    """The first three rungs hold both signals, and the last two only the word's identity."""
    scores = {}
    for key, value in zip(RUNGS, [length + identity] * 3 + [identity] * 2, strict=True):
        scores |= metrics.with_interval(key, value, margin)
    return scores


def curve(*dprimes):
    return [CurvePoint(2.0**i, ladder(identity=x)) for i, x in enumerate(dprimes)]


def made_up(**changes):
    """Length lies at 0.1 to 0.2 s and O1, identity at 0.3 to 0.4 s and Pz, and Bo has neither."""
    in_time = [ladder(), ladder(), ladder(length=0.4), ladder(identity=0.1), ladder(identity=0.3)]
    analysis = Analysis(
        scores=ladder(0.4, 0.3) | metrics.with_interval("within_run", 7.0, 1.0),
        verdict="",
        people={"Al": ladder(0.4, 0.3), "Bo": ladder(), "Cy": ladder(0.4, 0.3)},
        time_course=[TimeSlice(i / 10, (i + 1) / 10, x) for i, x in enumerate(in_time, -1)],
        scalp=dict.fromkeys(CHANNELS, ladder()) | {"O1": ladder(0.4), "Pz": ladder(identity=0.3)},
        learning_curve=curve(0.1, 0.15, 0.2, 0.3),
        format=store.FORMAT,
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
    analysis = replace(analysis, **changes)
    return replace(analysis, verdict=verdict(analysis.scores))


def with_channels(names):
    scalp = {name: ladder(0.1, i / len(names)) for i, name in enumerate(names)}
    return made_up(scalp=scalp, config=Config(channels=tuple(names)))


def said(analysis):
    """What the terminal gets, on one line."""
    return " ".join(answer.for_terminal(analysis).split())


def written(analysis, folder):
    answer.write(analysis, folder)
    return (folder / "report.md").read_text("utf-8")


def csv_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def svg_texts(path):
    return [node.text for node in ElementTree.parse(path).iter() if node.tag.endswith("}text")]


@pytest.fixture
def no_matplotlib(monkeypatch):
    monkeypatch.setattr(answer, "find_spec", lambda name: None)


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    """The folder of an answer with figures, made where MNE cannot be imported."""
    pytest.importorskip("matplotlib")
    folder = tmp_path_factory.mktemp("answer")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "mne", None)
        answer.write(made_up(), folder)
    return folder


# The sentences


def test_the_verdict_comes_first_and_says_that_the_eeg_is_simulated():
    assert said(made_up()).startswith("Verdict on simulated EEG: word.")


def test_recorded_eeg_is_not_called_simulated():
    assert "simulated" not in said(made_up(simulated=False))


def test_the_papers_gain_is_given():
    assert "within-run gain is 7.0 [6.0, 8.0]" in said(made_up())


def test_a_missing_gain_is_explained():
    assert "too few distinct words" in said(made_up(scores=ladder(0.4, 0.3)))


def test_the_person_with_no_signal_is_named():
    assert '"word" for 2 of 3 people; "nothing" for Bo.' in said(made_up())


def test_with_no_people_it_says_how_to_name_them():
    assert "add a `group` column" in said(made_up(people={}))


@pytest.mark.parametrize(
    "sentence",
    [
        "Without length, d′ peaks at 0.30 to 0.40 s",
        "Length stands out most at 0.10 to 0.20 s.",
        "Without length, d′ is highest at Pz.",
        "Length stands out most at O1.",
    ],
)
def test_each_signal_is_named_where_it_was_planted(sentence):
    assert sentence in said(made_up())


def test_no_peak_is_named_if_nothing_is_shown_overall():
    assert not re.search("peaks|highest|stands out most|rises", said(made_up(scores=ladder())))


def test_a_verdict_of_length_names_no_peak_beyond_length():
    assert not re.search("peaks|highest", said(made_up(scores=ladder(length=0.4))))


def test_a_high_point_whose_own_rung_is_not_shown_is_no_peak():
    noisy = TimeSlice(0.4, 0.5, ladder(identity=0.9, margin=1.0))
    analysis = made_up(time_course=[*made_up().time_course, noisy])
    assert "peaks at 0.30 to 0.40 s" in said(analysis)


def test_a_difference_inside_the_interval_is_not_called_length():
    analysis = made_up(time_course=[TimeSlice(0.0, 0.1, ladder(0.01, 0.3))])
    assert "Length stands out at no single time." in said(analysis)


def test_decoding_before_the_onset_gets_a_warning():
    analysis = made_up(time_course=[TimeSlice(-0.1, 0.0, ladder(identity=0.3))])
    assert "before the word appears" in said(analysis)


def test_another_lock_changes_what_times_count_from():
    analysis = made_up(config=Config(lock="offset"))
    assert "Times count from the start of the window" in said(analysis)


def test_a_rising_curve_still_rises():
    assert "still rises" in said(made_up())


@pytest.mark.parametrize("dprimes", [(0.1, 0.2, 0.3, 0.3), (0.29, 0.31, 0.27, 0.3)])
def test_a_level_or_noisy_curve_is_not_said_to_rise(dprimes):
    assert "no clear rise" in said(made_up(learning_curve=curve(*dprimes)))


def test_it_counts_what_was_looked_at():
    assert "5 time points, 19 channels and 3 people were looked at" in said(made_up())


@pytest.mark.parametrize("unit", ["sentence", "item"])
def test_a_split_inside_runs_is_said(unit):
    assert f"split is by {unit}" in said(made_up(held_out=unit))


def test_groups_that_read_the_training_text_are_said():
    analysis = made_up(held_out="group", validation_read_training_text=True)
    assert "read the training text" in said(analysis)


# The files


def test_the_tables_are_written_without_matplotlib(tmp_path, no_matplotlib):
    assert "Figures need matplotlib" in written(made_up(), tmp_path)
    assert {path.stem for path in tmp_path.glob("*.csv")} == set(TABLES)


def test_a_table_holds_the_numbers_and_the_verdict(drawn):
    row = csv_rows(drawn / "time_course.csv")[2]
    assert float(row["start_s"]) == 0.1
    assert float(row["dprime_beyond_neighbours"]) == 0.4
    assert row["verdict"] == "length"


@pytest.mark.parametrize("name", TABLES)
def test_every_table_and_figure_says_that_it_is_simulated(drawn, name):
    assert csv_rows(drawn / f"{name}.csv")[0]["simulated"] == "True"
    assert any("(simulated)" in x for x in svg_texts(drawn / "figures" / f"{name}.svg"))


def test_every_link_leads_to_a_file(drawn):
    links = re.findall(r"\]\((.*?)\)", (drawn / "report.md").read_text("utf-8"))
    assert len(links) == 3 * len(TABLES)
    assert all((drawn / link).exists() for link in links)


def test_every_caption_says_what_the_error_bars_are(drawn):
    captions = re.findall(r"\.png\)\n\n(.*)", (drawn / "report.md").read_text("utf-8"))
    assert ["95% interval" in caption for caption in captions] == [True] * len(TABLES)


def test_users_names_stay_text(tmp_path):
    pytest.importorskip("matplotlib")
    named = {HOSTILE: ladder(0.4, 0.3)}
    analysis = made_up(people=named, scalp=named, config=Config(channels=(HOSTILE,)))
    assert "<b>[x](y)|" not in written(analysis, tmp_path)
    assert "\x1b" not in answer.for_terminal(analysis)
    assert csv_rows(tmp_path / "people.csv")[0]["person"].startswith("'=")
    assert csv_rows(tmp_path / "scalp.csv")[0]["channel"].startswith("'=")
    assert HOSTILE.replace("\x1b", " ") in svg_texts(tmp_path / "figures" / "people.svg")


@pytest.mark.filterwarnings("error")
def test_rungs_with_no_value_are_said_to_be_untested(tmp_path):
    unknown = ladder(math.nan, math.nan)
    analysis = made_up(
        scores=unknown,
        people={"Al": unknown},
        time_course=[TimeSlice(0.0, 0.1, unknown)],
        scalp=dict.fromkeys(CHANNELS, unknown),
        learning_curve=curve(*[math.nan] * 4),
    )
    assert "n/a was not tested" in written(analysis, tmp_path)
    assert csv_rows(tmp_path / "ladder.csv")[0]["value"] == ""


def test_64_channels_are_on_the_map_and_30_people_have_their_bars(tmp_path):
    pytest.importorskip("matplotlib")
    people = {f"sub-{i:02}": ladder(0.1, i / 30) for i in range(30)}
    assert "nose up" in written(replace(with_channels(CAP_64), people=people), tmp_path)
    assert set(CAP_64) <= set(svg_texts(tmp_path / "figures" / "scalp.svg"))
    assert set(people) <= set(svg_texts(tmp_path / "figures" / "people.svg"))


def test_one_channel_gets_bars(tmp_path):
    pytest.importorskip("matplotlib")
    assert "Too few channels have 10-5 names" in written(with_channels(["Cz"]), tmp_path)


def test_a_channel_that_is_left_off_the_map_is_named(tmp_path):
    pytest.importorskip("matplotlib")
    assert "10-5 name: E1." in written(with_channels([*CHANNELS, "E1"]), tmp_path)


# The map


@pytest.mark.parametrize("banks", ["E", "C", "ABCD"])
def test_numbered_channels_make_no_map(banks):
    assert not montage.places([f"{bank}{i}" for bank in banks for i in range(1, 17)])


def test_the_old_temporal_names_lie_where_the_new_ones_do():
    old = [montage.place(name) for name in ("T3", "T4", "T5", "T6")]
    assert old == [montage.place(name) for name in ("T7", "T8", "P7", "P8")]


def test_every_10_5_site_lies_near_where_mne_puts_it():
    mne = pytest.importorskip("mne")
    sites = mne.channels.make_standard_montage("spherical_1005").get_positions()["ch_pos"]
    distances = []
    for name, (right, front, up) in sites.items():
        if name not in ("LPA", "RPA", "NAS"):
            across = math.hypot(right, front)
            radius = math.atan2(across, up) / montage.STEP
            expected = radius * np.array([right, front]) / max(across, 1e-9)
            distances.append(math.dist(montage.place(name), expected))
    assert max(distances) < 0.5  # half the way to the next 10-10 site
