"""`check` names each problem with a remedy, and the remedy works."""

import numpy as np
import pytest

from study.tests.helpers import run_cli
from study.tests.labfiles import (
    NAMES,
    brain,
    by_name,
    notes,
    pulses,
    rhythm,
    text,
    write_brainvision,
    write_edf,
    write_fif,
    write_table,
    write_words,
)
from test_silentread import export, write

ONSET_S = rhythm(30)
EEG = brain(ONSET_S)
LINE = pulses(EEG.shape[1], ONSET_S, 5)


def with_channel(name, x, eeg=EEG):
    changed = eeg.copy()
    changed[NAMES.index(name)] = x
    return changed


def recorded(folder, eeg=EEG, line=LINE, names=NAMES, **columns):
    write_table(folder / "a.tsv", columns or {"word": text(30)})
    return write_fif(folder / "a_raw.fif", eeg, names, {"STI 014": line})


def check(capsys, place, *flags):
    status, out, err = run_cli(capsys, "check", place, "--preset", "quick", *flags)
    return status, out + err


FIXATIONS = pulses(EEG.shape[1], ONSET_S - 0.3, 9)
PROBLEMS = {  # how the files are made, then the flags that mend them
    "a second code": (dict(line=LINE + FIXATIONS), "--event 5"),
    "no word column": (dict(item=text(30)), "--word-column item"),
    "a missed pulse": (
        {"line": LINE * (np.arange(len(LINE)) > 620), "word": text(30), "w.started": ONSET_S},
        "--time-column w.started",
    ),
    "late onsets": (dict(word=text(30), onset=ONSET_S + 0.2), "--event none"),
    "a log's own onsets": (dict(word=text(30), onset=ONSET_S + 900), "--time-column onset"),
    "onsets in ms": (dict(word=text(30), onset=1000 * ONSET_S), "--time-column onset"),
    "a log's onset_ms": (dict(word=text(30), onset_ms=1e3 * ONSET_S + 1e6), "--time-column onset"),
    "a practice block": (
        dict(word=text(33), shown_at=[1, 2, 3, *ONSET_S - 2], block=[0] * 3 + [1] * 30),
        "--where block=1",
    ),
    "another montage": (dict(names=[f"E{i}" for i in range(19)]), "--channels all"),
    "a flat channel": (dict(eeg=with_channel("Cz", 0)), "--channels O1,O2"),
    "a channel of NaN": (dict(eeg=with_channel("Cz", np.nan)), "--channels O1,O2"),
    "a noisy channel": (dict(eeg=with_channel("Cz", 50 * EEG[0])), "--reject-uv 900"),
    "a stuck ear clip": (
        dict(eeg=np.vstack([EEG, 0 * EEG[0], EEG[1, ::-1]]), names=[*NAMES, "A1", "A2"]),
        "--reference average",
    ),
}


@pytest.mark.parametrize("problem", PROBLEMS)
def test_a_problem_names_the_flag_that_mends_it(tmp_path, capsys, problem):
    files, flags = PROBLEMS[problem]
    path = recorded(tmp_path, **files)
    status, out = check(capsys, path)
    assert status == 1
    assert flags.split()[0] in out
    assert "No problems found" in check(capsys, path, *flags.split())[1]


def test_words_in_annotations_are_suggested(tmp_path, capsys):
    write_fif(tmp_path / "a_raw.fif", EEG, annotations=notes(ONSET_S, text(30)))
    assert "--word-prefix" in check(capsys, tmp_path)[1]


@pytest.mark.parametrize("x", [0, np.nan, 50 * EEG[0]], ids=["flat", "NaN", "noisy"])
def test_marking_a_channel_bad_mends_it(tmp_path, capsys, x):
    path = recorded(tmp_path, with_channel("Cz", x))
    assert "bad" in check(capsys, path)[1]
    write_table(tmp_path / "a_channels.tsv", {"name": ["Cz"], "status": ["bad"]})
    assert check(capsys, path)[0] == 0


@pytest.mark.parametrize("value", [0, np.nan])
def test_marking_a_stretch_bad_mends_it(tmp_path, capsys, value):
    eeg = EEG.copy()
    eeg[:, 2000:2600] = value
    path = recorded(tmp_path, eeg)
    assert "stretch bad" in check(capsys, path)[1]
    write_table(tmp_path / "a_events.tsv", {"onset": [10], "duration": [3], "trial_type": ["BAD_"]})
    assert check(capsys, path)[0] == 0


def test_the_codes_are_listed_with_their_counts(tmp_path, capsys):
    path = recorded(tmp_path, line=LINE + pulses(len(LINE), ONSET_S[::10] + 0.3, 64))
    assert 'Markers: "5" × 30, "64" × 3' in check(capsys, path)[1]


def test_the_channels_and_their_reference_are_named(tmp_path, capsys):
    names = ["Cz", "O1", "A1", "A2", "HEOG"]
    path = recorded(tmp_path, brain(ONSET_S, names), names=names)
    _, out = check(capsys, path, "--channels", "all")
    assert "Channels used: Cz O1, against A1 and A2" in out
    assert "Channels left out: HEOG" in out


def test_a_dsi24_at_its_rail_is_named(tmp_path, capsys):
    eeg = brain(ONSET_S, rate=300)
    eeg[0, 900:990] = 9830.1 + eeg[NAMES.index("Pz"), 900:990]
    assert "Fp1 is railed" in check(capsys, write(tmp_path / "a.csv", export(eeg, 300)))[1]


def test_another_amplifiers_offset_is_no_rail(tmp_path, capsys):
    path = write_edf(tmp_path / "a.bdf", by_name(EEG + 9830))
    assert check(capsys, path)[0] == 0


def test_a_copy_of_a_recording_is_named(tmp_path, capsys):
    recorded(tmp_path)
    write_brainvision(tmp_path / "b.vhdr", EEG)
    write_words(tmp_path / "b.tsv", 30, onset=ONSET_S)
    assert "a_raw.fif and b.vhdr are identical recordings; remove" in check(capsys, tmp_path)[1]


def test_two_mains_frequencies_are_a_problem_until_one_is_chosen(tmp_path, capsys):
    for hz in (50, 60):
        hum = 20 * np.sin(2 * np.pi * hz * np.arange(len(LINE)) / 200)
        write_fif(tmp_path / f"{hz}_raw.fif", brain(ONSET_S, seed=hz) + hum)
        write_words(tmp_path / f"{hz}.tsv", 30, onset=ONSET_S)
    assert "--mains-hz" in check(capsys, tmp_path)[1]
    assert "--mains-hz" not in check(capsys, tmp_path, "--mains-hz", "50")[1]
