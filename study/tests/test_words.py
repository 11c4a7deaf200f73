"""Words files, and the logs that serve as such."""

import csv

import pytest

from study.data import tables
from study.data.words import Reading, read_words
from study.tests.labfiles import (
    brain,
    load,
    notes,
    onsets_of,
    rhythm,
    samples,
    text,
    write_fif,
    write_table,
    write_words,
)
from test_silentread import write

ONSET_S = rhythm(24)
TRUTH = samples(ONSET_S).tolist()


def recorded(path, seed=0):
    return write_fif(path, brain(ONSET_S, seed=seed), annotations=notes(ONSET_S, "word"))


@pytest.mark.parametrize(
    "content",
    [
        'word\tonset\texclude\n"Well,\t1.5\t0\nnull\t2\t1\ncafé"\t2.75\t0\n',
        'Run 1\n\n Word \tOnset (s)\tEXCLUDED\r\n"""Well,"\t1.5\t\r\n'
        '\t\t\r\nnull\t2\tTRUE\r\n"cafe\u0301"""\t2.75\tno',
        '\ufeffonset;word;exclude\n1,5;"""Well,";0\n2;null;1\n2;null;1\n2,2;n/a;0\n2,75;"café""";0\n',
        'word,onset_s,exclude,\n"""Well,",1.5,0,\nnull,2,1,\n"café""",2.75,0,\n',
    ],
)
def test_words_files_as_people_save_them(tmp_path, content):
    words = read_words(write(tmp_path / "a.tsv", [content]))
    assert words.word == ['"Well,', "null", 'café"']
    assert words.onset.tolist() == [1.5, 2, 2.75]
    assert words.exclude.tolist() == [False, True, False]


@pytest.mark.parametrize(
    "content, cause",
    [
        ("word\nwolf_1_17\nthe\nend", "look like labels"),
        ("word\n12\n14\nend", "look like labels"),
        ("Run 1\nitem\ttime\na\t1", "it has item, time.*--word-column"),
        ("word\tonset\na\t2\nb\t1", "reading order"),
        ("word\tonset\na\t999.5\nb\t1,000.5", "thousands"),
        ("word\texclude\na\tperhaps", "use 1 or 0"),
        ("word,onset\nwell,,1", "more cells"),
        ('word,onset\n"it,1\nis,2\nlate",3', "runs over rows"),
        ("word\tonset\na\tsoon", "give numbers"),
        ("word\tword\na\tb", "two columns are named word"),
        ("word\tonset\nn/a\t1", "no words"),
        ("onset\ttrial_type\tstim\n1.5\tword\tcat\n2\tword\tdog", "no column is named word"),
        ("", "it is empty"),
    ],
)
def test_ambiguous_words_files_are_refused(tmp_path, content, cause):
    with pytest.raises(ValueError, match=f"a.tsv: .*{cause}"):
        read_words(write(tmp_path / "a.tsv", [content]))


@pytest.mark.parametrize(
    "prose", ["In a word, no.\nIt was late, and dark.", "word\nby\nword", "1,000 men, one word; go"]
)
def test_prose_is_not_taken_for_a_table(tmp_path, prose):
    assert read_words(write(tmp_path / "a.txt", [prose])).word == prose.split()


def test_a_file_that_is_not_utf_8_is_refused_with_the_remedy(tmp_path):
    (tmp_path / "a.txt").write_text("Subject\tWord\n1\tcafé\n", "utf-16")
    with pytest.raises(ValueError, match="save it as UTF-8"):
        read_words(tmp_path / "a.txt")


def test_a_file_over_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_BYTES", 10)
    with pytest.raises(ValueError, match="larger than the limit"):
        read_words(write(tmp_path / "a.txt", text(9)))


# PsychoPy

SHOWN = ['"Well,', "None", "null", *text(21)]


def write_psychopy(path, separator=",", participant="p07"):
    """Instructions, two sentences with a question after each, and a last row for the thanks."""
    rows = [{"instr": 'Read silently,\nthen press "space".', "instr.started": 0.02}]
    for i, word in enumerate(SHOWN):
        started = 31.25 + ONSET_S[i]
        rows.append({"word": word, "words.thisN": i % 12, "txt.started": started, "Words.ran": 1})
        if i % 12 == 11:
            rows.append({"key.keys": "['y', 'n']", "key.rt": [0.41, 0.9], "key.duration": "None"})
    rows.append({"thanks.started": 99.5, "words.ran": "None"})
    session = {"participant": participant, "date": "2024-05-06_10h11.12", "frameRate": 59.9, "": ""}
    names = list(dict.fromkeys(name for row in [*rows, session] for name in row))
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, names, delimiter=separator)
        writer.writeheader()
        writer.writerows(row | session for row in rows)
    return path


@pytest.mark.parametrize("name, separator", [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")])
@pytest.mark.parametrize("time_column", [None, "txt.started"])
def test_a_psychopy_log_is_a_words_file(tmp_path, name, separator, time_column):
    recorded(tmp_path / "a_raw.fif")
    write_psychopy(tmp_path / name, separator)
    (run,) = load(tmp_path, time_column=time_column)
    assert run.words == SHOWN
    assert run.onsets.tolist() == TRUTH


def test_a_time_column_that_is_not_there_is_refused_with_those_that_are(tmp_path):
    with pytest.raises(ValueError, match="txt.started.*--time-column"):
        read_words(write_psychopy(tmp_path / "a.csv"), Reading(time_column="text.started"))


def test_a_refusal_suggests_the_clock_that_the_words_have(tmp_path):
    write_fif(tmp_path / "a_raw.fif", brain(ONSET_S), annotations=notes(ONSET_S[1:], "word"))
    write_psychopy(tmp_path / "a.csv")
    with pytest.raises(ValueError, match="--time-column txt.started, or"):
        load(tmp_path)


def test_a_logs_participant_is_its_group(tmp_path):
    for seed, person in enumerate(["ann", "ann", "bo"]):
        recorded(tmp_path / f"{seed}_raw.fif", seed)
        write_psychopy(tmp_path / f"{seed}.csv", participant=person)
    assert [run.group for run in load(tmp_path)] == ["ann", "ann", "bo"]


def test_a_list_of_conditions_beside_the_recordings_is_passed_over(tmp_path):
    recorded(tmp_path / "a_raw.fif")
    write_psychopy(tmp_path / "a.csv")
    write_table(tmp_path / "conditions.csv", {"word": SHOWN[1:], "cloze": range(23)}, ",")
    assert onsets_of(tmp_path) == TRUTH


# E-Prime


def write_eprime(path, subject=1, **columns):
    """An E-DataAid export: a title, a practice row with no word, and times in milliseconds."""
    onset_ms = samples(ONSET_S + 48.5, 1000)
    table = {
        "ExperimentName": ["rsvp"] * 25,
        "Subject": [subject] * 25,
        "Clock.Information": ['<?xml version="1.0"?>\\n<Clock a="1,2;3"/>'] * 25,
        "Group": [1] * 25,
        "Duration": ["NULL", *[300] * 24],
        "ISI": ["NULL", *["jittered"] * 24],
        "Procedure[Trial]": ["Practice", *["Read"] * 24],
        "Stim.OnsetTime": ["NULL", *onset_ms],
        "Word": ["NULL", *text(24)],
    }
    return write_table(path, table | columns, above="C:\\data\\rsvp-1-1.edat3\n")


@pytest.mark.parametrize("time_column", [None, "Stim.OnsetTime"])
def test_an_eprime_table_is_a_words_file(tmp_path, time_column):
    recorded(tmp_path / "a_raw.fif")
    write_eprime(tmp_path / "a.txt")
    (run,) = load(tmp_path, time_column=time_column)
    assert run.words == text(24)
    assert run.onsets.tolist() == TRUTH


def test_an_eprime_table_is_never_read_as_prose(tmp_path):
    with pytest.raises(ValueError, match="no column is named item.*Stim.OnsetTime, Word"):
        read_words(write_eprime(tmp_path / "a.txt"), Reading("item"))


def test_eprimes_raw_log_is_refused_by_name(tmp_path):
    path = write(tmp_path / "a.txt", ["*** Header Start ***", "Subject: 1", "*** Header End ***"])
    with pytest.raises(ValueError, match="E-DataAid"):
        read_words(path)


@pytest.mark.parametrize(
    "options, cause",
    [({"lock": "offset"}, "duration is typically 300.*duration_ms"), ({"isi_s": 0.1}, "jittered")],
)
def test_a_column_is_refused_only_by_a_setting_that_uses_it(tmp_path, options, cause):
    recorded(tmp_path / "a_raw.fif")
    write_eprime(tmp_path / "a.txt")
    with pytest.raises(ValueError, match=cause):
        load(tmp_path, **options)


def test_an_onset_column_is_not_read_when_another_gives_the_time(tmp_path):
    recorded(tmp_path / "a_raw.fif")
    write_words(tmp_path / "a.tsv", 24, onset=["str"] * 24, trial_type=["w"] * 24, t=ONSET_S + 5)
    assert onsets_of(tmp_path, time_column="t") == TRUTH


@pytest.mark.parametrize("name", ["onset_ms", "Onset (ms)", "shown_at_ms", "shown_at"])
def test_times_may_be_in_milliseconds(tmp_path, name):
    recorded(tmp_path / "a_raw.fif")
    write_words(tmp_path / "a.tsv", 24, **{name: samples(ONSET_S, 1000)})
    assert onsets_of(tmp_path) == TRUTH


# Groups


@pytest.mark.parametrize(
    "subjects, groups, expected",
    [
        ([1, 2, 3], [1, 1, 1], ["1", "2", "3"]),
        ([1, 2, 3], ["old", "young", "old"], ["1", "2", "3"]),
        ([1, 1, 1], [1, 1, 1], [None, None, None]),
        ([""] * 3, [1, 1, 1], [None, None, None]),
        ([""] * 3, ["Ann", "ann", "Bo"], ["Ann", "Ann", "Bo"]),
        ([1, 1, 1], ["am", "pm", "eve"], ["am", "pm", "eve"]),
    ],
)
def test_a_group_column_never_merges_people(tmp_path, subjects, groups, expected):
    for i, (subject, group) in enumerate(zip(subjects, groups, strict=True)):
        recorded(tmp_path / f"{i}_raw.fif", seed=i)
        write_eprime(tmp_path / f"{i}.txt", subject, Group=[group] * 25)
    assert [run.group for run in load(tmp_path)] == expected


def test_a_group_that_changes_from_word_to_word_is_a_condition(tmp_path):
    path = write_words(tmp_path / "a.tsv", 24, group=["noun", "verb"] * 12)
    assert read_words(path).group is None


def test_a_group_that_is_needed_must_fill_every_row(tmp_path):
    recorded(tmp_path / "a_raw.fif")
    write_words(tmp_path / "a.tsv", 24, group=["ann"] * 23 + [""])
    with pytest.raises(ValueError, match="group is empty for word 24"):
        load(tmp_path)


@pytest.mark.parametrize(
    "cells, expected",
    [
        (["1,5", "NA", "−2", "1E-3"], ["1.5", "", "-2.0", "0.001"]),
        (["Noun", "noun", "", "2"], ["noun", "noun", "", "2"]),
    ],
)
def test_a_beyond_column_is_numbers_or_labels(tmp_path, cells, expected):
    path = write(tmp_path / "a.tsv", ["word\tmine", *(f"ship\t{cell}" for cell in cells)])
    assert read_words(path, Reading(beyond=("mine",))).beyond == [expected]


def test_a_spreadsheets_error_does_not_turn_numbers_into_labels(tmp_path):
    path = write(tmp_path / "a.tsv", ["word\tmine", "a\t1.5", "b\t#NUM!", "c\t2", "d\t3"])
    with pytest.raises(ValueError, match="mine has numbers, and also '#num!'"):
        read_words(path, Reading(beyond=("mine",)))
