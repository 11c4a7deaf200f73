"""BIDS data sets. mne-bids writes them, and is the reference for reading them."""

import mne_bids
import numpy as np
import pytest

import dsi24
from study.data import pairs
from study.data.words import Reading
from study.tests.labfiles import (
    NAMES,
    RATE,
    brain,
    load,
    notes,
    on_blips,
    raw_array,
    rhythm,
    samples,
    text,
    write_table,
    write_words,
)
from test_silentread import write

ONSET_S = rhythm(30)
LABELS = [*NAMES, "Oz", "FT9", "FT10"]
TYPES = ["eeg"] * 20 + ["eog", "ecg"]
WORDS = notes(ONSET_S, [f"word/{word}" for word in text(30)], 0.3)


def add_recording(root, subject="01", task="read", annotations=None, **entities):
    eeg = brain(ONSET_S, LABELS, seed=[*f"{subject}{task}{entities}".encode()])
    raw = raw_array(eeg, LABELS, None, annotations, TYPES, bads=["C3"])
    path = mne_bids.BIDSPath(subject, task=task, datatype="eeg", root=root, **entities)
    return mne_bids.write_raw_bids(raw, path, format="BrainVision", allow_preload=True)


def events_of(path):
    return path.copy().update(suffix="events", extension=".tsv").fpath


@pytest.fixture
def marked(tmp_path):
    """A recording whose bad stretch is only in events.tsv, and the same as mne-bids reads it."""
    path = add_recording(tmp_path, annotations=WORDS)
    with events_of(path).open("a", encoding="utf-8") as file:
        file.write("9.05\t2.5\tBAD_cough\t99\t1810\n")
    return mne_bids.read_raw_bids(path).load_data()


def test_the_inputs_are_the_channels_that_mne_bids_types_as_eeg(tmp_path, marked):
    (run,) = load(tmp_path, channels="all", word_prefix="word/")
    assert run.channels == [dsi24.site(name) for name in marked.pick("eeg").ch_names]


def test_the_signal_is_as_mne_repairs_and_references_it(tmp_path, marked):
    (run,) = load(tmp_path, channels="all", reference="T3,T4", word_prefix="word/")
    marked.pick("eeg").set_montage("colin27_1005").interpolate_bads()
    expected = 1e6 * marked.set_eeg_reference(["T3", "T4"]).get_data()
    np.testing.assert_allclose(run.eeg, dsi24.clean(expected, RATE), atol=1e-3)


def test_the_lost_samples_are_those_that_mne_bids_marks_bad(tmp_path, marked):
    (run,) = load(tmp_path, word_prefix="word/")
    expected = np.isnan(marked.get_data("Cz", reject_by_annotation="NaN")[0])
    assert expected.any()
    np.testing.assert_array_equal(run.lost, expected)


def test_a_bad_stretch_counts_when_the_words_are_in_another_file(tmp_path, marked):
    write(tmp_path / "sub-01/eeg/sub-01_task-read_eeg.txt", text(30))
    (run,) = load(tmp_path, event=["Stimulus"])
    assert run.lost.sum() == 2.5 * RATE


def test_a_column_of_trial_types_can_hold_the_words(tmp_path):
    words = ["bad", "edge", *text(28)]
    stretch = notes([ONSET_S[4]], "BAD_blink", 0.1)
    add_recording(tmp_path, annotations=notes(ONSET_S, words, 0.3) + stretch)
    (run,) = load(tmp_path, word_column="trial_type")
    assert run.words == words
    assert np.flatnonzero(~run.included).tolist() == [4]


@pytest.mark.parametrize("event", ["word", "7", "S  7"])
def test_an_event_names_the_words_in_the_table_or_in_the_file(tmp_path, event):
    cues = list("abcdef")  # mne-bids numbers the codes in order, so that "word" is 7
    path = add_recording(tmp_path, annotations=notes(ONSET_S, "word") + notes(range(6), cues))
    columns = {"onset": ONSET_S, "trial_type": ["word"] * 30, "value": [7] * 30}
    write_words(events_of(path), 30, **columns)
    (run,) = load(tmp_path, event=event)
    assert run.onsets.tolist() == samples(ONSET_S).tolist()


@pytest.mark.parametrize(
    "place", ["task-read_events.tsv", "sub-01/sub-01_task-read_events.tsv"], ids=["root", "person"]
)
@pytest.mark.parametrize("entities", [{}, {"session": "a", "run": "1"}], ids=["plain", "run"])
def test_events_are_inherited(tmp_path, place, entities):
    add_recording(tmp_path, **entities)
    write_words(tmp_path / place, 30, onset=ONSET_S)
    (run,) = load(tmp_path)
    assert run.included.all()
    assert on_blips(run)


def test_a_recordings_own_events_come_before_inherited_ones(tmp_path):
    write_words(events_of(add_recording(tmp_path)), 20, onset=ONSET_S[:20])
    add_recording(tmp_path, subject="02")
    write_words(tmp_path / "task-read_events.tsv", 30, onset=ONSET_S)
    assert [len(run.words) for run in load(tmp_path)] == [20, 30]


def test_another_runs_events_are_not_inherited(tmp_path):
    write_words(events_of(add_recording(tmp_path, run="1")), 30, onset=ONSET_S)
    add_recording(tmp_path, run="2")
    with pytest.raises(ValueError, match="run-2_eeg.vhdr has no words"):
        load(tmp_path)


@pytest.mark.parametrize("rest_marks", [None, notes([1], "eyes closed")], ids=["none", "some"])
@pytest.mark.parametrize("options", [{}, {"word_prefix": "word/"}], ids=["column", "prefix"])
def test_a_task_without_words_is_left_out(tmp_path, rest_marks, options):
    path = add_recording(tmp_path, annotations=WORDS)
    if not options:
        write_words(events_of(path), 30, onset=ONSET_S)
    add_recording(tmp_path, task="rest", annotations=rest_marks)
    assert [run.name for run in load(tmp_path, **options)] == [
        "sub-01/eeg/sub-01_task-read_eeg.vhdr"
    ]


@pytest.mark.parametrize("folder", ["stimuli", "code", "derivatives/clean", "sourcedata"])
def test_a_data_sets_other_folders_are_passed_over(tmp_path, folder):
    add_recording(tmp_path, annotations=WORDS)
    write_table(tmp_path / folder / "list.csv", {"word": text(5)}, ",")
    write(tmp_path / folder / "list.txt", text(5))
    np.savez(tmp_path / folder / "vectors.npz", x=np.zeros(3))
    assert len(pairs.find_pairs(tmp_path, Reading())) == 1


def test_the_sessions_of_one_person_are_one_group(tmp_path):
    for subject, session in [("01", "a"), ("01", "b"), ("02", "a")]:
        add_recording(tmp_path, subject, annotations=WORDS, session=session)
    groups = [run.group for run in load(tmp_path, word_prefix="word/")]
    assert groups == ["sub-01", "sub-01", "sub-02"]


def test_one_recording_of_a_data_set_inherits_too(tmp_path):
    path = add_recording(tmp_path)
    write_words(tmp_path / "task-read_events.tsv", 30, onset=ONSET_S)
    assert on_blips(*load(path.fpath))
