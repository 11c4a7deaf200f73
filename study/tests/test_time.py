"""What a file says of its own time: parts, pauses, segments, bad stretches and a filter's lag."""

import mne
import numpy as np
import pytest

from study.data import formats
from study.tests.labfiles import (
    NAMES,
    RATE,
    brain,
    by_name,
    load,
    notes,
    on_blips,
    onsets_of,
    pulses,
    raw_array,
    rhythm,
    samples,
    write_brainvision,
    write_edf,
    write_eeglab,
    write_fif,
    write_words,
)
from test_silentread import export, write

ONSET_S = rhythm(40)
EEG = brain(ONSET_S)
LENGTH = EEG.shape[1]
TRUTH = samples(ONSET_S).tolist()


# Split FIF files


@pytest.fixture(params=["neuromag", "bids"])
def split(request, tmp_path):
    """A folder with one recording in several files, and its last file."""
    raw = raw_array(EEG, lines={"STI 014": pulses(LENGTH, ONSET_S)})
    parts = raw.save(tmp_path / "sub-01_eeg.fif", split_size="1.2MB", split_naming=request.param)
    assert len(parts) > 2
    write_words(tmp_path / "sub-01_events.tsv", 40)
    return tmp_path, parts[-1]


def test_a_split_file_is_one_recording_and_is_read_whole(split):
    folder, _ = split
    assert onsets_of(folder) == TRUTH


def test_a_split_file_without_its_last_part_is_refused(split):
    folder, last = split
    last.unlink()
    with pytest.raises(ValueError, match=last.name):
        load(folder)


def test_recordings_that_are_only_named_like_parts_stay_apart(tmp_path):
    for seed, name in enumerate(["raw", "raw-2"]):
        write_fif(tmp_path / "raw.fif", brain(ONSET_S, seed=seed)).rename(tmp_path / f"x{name}.fif")
        write_words(tmp_path / f"x{name}.tsv", 40, onset=ONSET_S)
    assert len(load(tmp_path)) == 2


# Pauses

PAUSE_S = ONSET_S[19] + 0.25  # inside the window of word 19
WALL_CLOCK_S = 500 + ONSET_S + 61.7 * (ONSET_S > PAUSE_S)


def paused_biosemi(folder):
    new_epoch = pulses(LENGTH, [0, PAUSE_S], 1 << 16, width=30)
    status = 0x90FF00 + new_epoch + pulses(LENGTH, ONSET_S, 4) - (1 << 24)  # Mk2, CMS in range
    write_edf(folder / "a.bdf", by_name(EEG) | {"Status": status})


def paused_brainvision(folder):
    marks = [(at, "Stimulus,S  4") for at in ONSET_S]
    write_brainvision(folder / "a.vhdr", EEG, [*marks, (PAUSE_S, "New Segment,")])


def cut_eeglab(folder):
    write_eeglab(folder / "a.set", EEG, [*((at, "word") for at in ONSET_S), (PAUSE_S, "boundary")])


def joined_fif(folder):
    raw = raw_array(EEG, annotations=notes(ONSET_S, "word"))
    first = raw.copy().crop(tmax=PAUSE_S, include_tmax=False)
    mne.concatenate_raws([first, raw.crop(tmin=PAUSE_S)]).save(folder / "a_raw.fif")


@pytest.mark.parametrize("paused", [paused_biosemi, paused_brainvision, cut_eeglab, joined_fif])
@pytest.mark.parametrize(
    "columns", [{}, {"onset": ONSET_S}, {"shown_at": WALL_CLOCK_S}], ids=["words", "onset", "log"]
)
def test_a_pause_costs_only_the_window_that_spans_it(tmp_path, paused, columns):
    paused(tmp_path)
    write_words(tmp_path / "a.tsv", 40, **columns)
    assert onsets_of(tmp_path) == np.delete(TRUTH, 19).tolist()


def test_onsets_that_run_on_through_a_pause_are_refused(tmp_path):
    paused_brainvision(tmp_path)
    write_words(tmp_path / "a.tsv", 40, onset=ONSET_S + 1.7 * (ONSET_S > PAUSE_S))
    with pytest.raises(ValueError, match="contradicts.*word 21"):
        load(tmp_path)


def test_a_bdf_files_codes_are_those_that_mne_finds(tmp_path):
    paused_biosemi(tmp_path)
    raw = mne.io.read_raw_bdf(tmp_path / "a.bdf")
    expected = mne.find_events(raw, mask=0xFF, shortest_event=1)
    found = formats.read_signal(tmp_path / "a.bdf").markers
    assert samples(found.time_s).tolist() == expected[:, 0].tolist()
    assert found.code.astype(int).tolist() == expected[:, 2].tolist()


@pytest.mark.parametrize("suffix", [".edf", ".bdf"])
def test_a_discontinuous_file_with_no_gap_is_read(tmp_path, suffix):
    marks = [(at, "word") for at in ONSET_S]
    write_edf(tmp_path / f"a{suffix}", by_name(EEG), marks, range(LENGTH // RATE))
    write_words(tmp_path / "a.tsv", 40)
    assert onsets_of(tmp_path) == TRUTH


@pytest.mark.parametrize("suffix", [".edf", ".bdf"])
@pytest.mark.parametrize("gap_s", [0.02, 40])
def test_a_discontinuous_file_with_a_gap_is_refused_by_name(tmp_path, suffix, gap_s):
    starts_s = [second + gap_s * (second > 9) for second in range(LENGTH // RATE)]
    write_edf(tmp_path / f"a{suffix}", by_name(EEG), [], starts_s)
    write_words(tmp_path / "a.tsv", 40, onset=ONSET_S)
    with pytest.raises(ValueError, match=r"EDF\+D file, with a pause after 9 s"):
        load(tmp_path)


def with_setting(folder, setting):
    header = write_brainvision(folder / "a.vhdr", EEG)
    lines = header.read_text("utf-8").replace("DataFormat=", f"{setting}\nDataFormat=")
    header.write_text(lines, "utf-8")
    write_words(folder / "a.tsv", 40, onset=ONSET_S)


@pytest.mark.parametrize(
    "setting", ["SegmentationType=MARKERBASED", "SegmentationType = FIXTIME", "Averaged=YES"]
)
def test_a_segmented_brainvision_export_is_refused_by_name(tmp_path, setting):
    with_setting(tmp_path, setting)
    with pytest.raises(ValueError, match="segmented BrainVision"):
        load(tmp_path)


def test_a_brainvision_export_that_says_it_is_not_segmented_is_read(tmp_path):
    with_setting(tmp_path, "SegmentationType=NOTSEGMENTED\nAveraged=NO")
    assert onsets_of(tmp_path) == TRUTH


# Bad stretches


def test_a_bad_stretch_rejects_the_trials_that_mne_drops(tmp_path):
    bad = notes([5.1, 12.3, 20], ["BAD_blink", "bad muscle", "Bad"], [0.2, 2.5, 0.9])
    path = write_fif(tmp_path / "a_raw.fif", EEG, annotations=bad, first_samp=999)
    write_words(tmp_path / "a.tsv", 40, onset=ONSET_S)
    marks = np.c_[999 + samples(ONSET_S), np.zeros(40, int), np.ones(40, int)]
    epochs = mne.Epochs(mne.io.read_raw(path), marks, tmin=0, tmax=0.495, baseline=None)
    kept = epochs.drop_bad().selection
    assert len(kept) < 37
    assert onsets_of(tmp_path) == samples(ONSET_S[kept]).tolist()


@pytest.mark.parametrize("label", ["Bad Interval,UserDefined", "Comment,BAD_blink"])
def test_brainvisions_bad_intervals_are_lost(tmp_path, label):
    marks = [(at, "Stimulus,S  1") for at in ONSET_S]
    bad = ONSET_S[7], label, ONSET_S[8] - ONSET_S[7] + 0.1
    write_brainvision(tmp_path / "a.vhdr", EEG, [*marks, bad])
    write_words(tmp_path / "a.tsv", 40)
    assert onsets_of(tmp_path) == np.delete(TRUTH, [7, 8]).tolist()


# DSI-Streamer's filter

LAG_S = 0.133


def dsi_export(path, setting, lag_s=0.0):
    eeg = brain(ONSET_S + lag_s, NAMES, 300)
    write(path, [f"# {setting}", *export(eeg, 300, pulses(eeg.shape[1], ONSET_S, rate=300))])
    write_words(path.with_name("a.tsv"), 40, onset=ONSET_S)


FILTERED = [
    ("a.csv", "Filter =,HP:1.0Hz;LP:50.0Hz;"),
    ("a.csv", "EEG Filter Settings =,HP:0.5Hz;"),
    ("a_filtered.csv", "Filter_Delay_(ms) =,176.6"),
]


@pytest.mark.parametrize("name, setting", FILTERED)
def test_onsets_on_a_filtered_export_need_a_latency(tmp_path, name, setting):
    dsi_export(tmp_path / name, setting, LAG_S)
    with pytest.raises(ValueError, match="filtered DSI-Streamer.*--latency-s 0.133"):
        load(tmp_path)
    assert on_blips(*load(tmp_path, latency_s=LAG_S))


def test_a_latency_of_zero_counts_as_given(tmp_path):
    dsi_export(tmp_path / "a_filtered.csv", "Filter =,HP:1.0Hz;LP:50.0Hz;")
    assert onsets_of(tmp_path, latency_s=0) == TRUTH


def test_the_raw_twin_is_read_and_needs_no_latency(tmp_path):
    dsi_export(tmp_path / "a_filtered.csv", "Filter =,HP:1.0Hz;LP:50.0Hz;", LAG_S)
    dsi_export(tmp_path / "a_raw.csv", "Filter =,Non-Filtered")
    assert on_blips(*load(tmp_path))


def test_another_amplifiers_filtered_file_needs_no_latency(tmp_path):
    write_edf(tmp_path / "a_filtered.edf", by_name(EEG))
    write_words(tmp_path / "a.tsv", 40, onset=ONSET_S)
    assert onsets_of(tmp_path) == TRUTH
