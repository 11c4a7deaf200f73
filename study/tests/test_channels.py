"""Which channels enter, against what, and what replaces a bad one. MNE is the reference."""

import mne
import numpy as np
import pytest

import dsi24
from study.data import channels
from study.tests.labfiles import (
    NAMES,
    RATE,
    brain,
    load,
    pulses,
    raw_array,
    rhythm,
    samples,
    write_brainvision,
    write_fif,
    write_table,
    write_words,
)

ONSET_S = rhythm(12)
EARS = [*NAMES, "A1", "A2"]


def montage(name):
    return mne.channels.make_standard_montage(name).ch_names


BIOSEMI_SPARES = [*(f"EXG{i}" for i in range(1, 9)), *"GSR1 Erg1 Resp Plet Temp Status".split()]
EMOTIV = "AF3 F7 F3 FC5 T7 P7 O1 O2 P8 T8 FC6 F4 F8 AF4".split()
MONTAGES = {  # the scalp, then everything else
    "BioSemi 64": (montage("biosemi64"), BIOSEMI_SPARES),
    "BioSemi 128": (montage("biosemi128"), [*BIOSEMI_SPARES, "LO1", "IO2"]),
    "BioSemi 256": (montage("biosemi256"), BIOSEMI_SPARES),
    "EGI": (
        [f"E{i}" for i in range(1, 125)],
        ["E125", "E126", "E127", "E128", "VREF", "Vertex Reference", "DIN1", "ECG"],
    ),
    "Easycap, numbered": ([*map(str, range(1, 61)), "Cz"], ["IO", "x_dir", "AUX1", "Photo"]),
    "Neuroscan": ([*NAMES, "CB1", "FCZ", "M1"], ["HEO", "VEO", "EKG", "EMG", "Trigger"]),
    "ANT": ("1Z 2Z 3Z 1L 2L 1R 2R 1LB 1RB".split(), ["VEOGL", "HEOGR", "BIP1", "sample_counter"]),
    "DSI-24": (
        [f"EEG {name}-Pz" for name in NAMES],
        ["EEG CM-Pz", "EEG X1:ECG-Pz", "X2:REOG", "X3", "EEG A1-Pz", "EEG A2-Pz", "TRG"],
    ),
    "clinical": (
        [f"EEG {name.upper()}-REF" for name in NAMES],
        ["EEG ROC-REF", "EEG EKG1-REF", "PHOTIC-REF", "IBI", "BURSTS", "E1", "DC01", "SpO2"],
    ),
    "Emotiv": (
        EMOTIV,
        ["COUNTER", "INTERPOLATED", "GYROX", *(f"CQ_{x}" for x in EMOTIV), "CQ_CMS"],
    ),
    "Muse": (["TP9", "AF7", "AF8", "TP10"], ["Right AUX", "Marker0"]),
    "geodesic": ("MiPf LLPf RLPf MiCe LMCe RMCe MiOc".split(), ["lle", "lhz", "rhz", "HE", "A2"]),
}


@pytest.mark.parametrize("maker", MONTAGES)
def test_names_alone_tell_the_scalp(maker):
    scalp, others = ([dsi24.site(label) for label in labels] for labels in MONTAGES[maker])
    assert channels.scalp([*scalp, *others]) == scalp


def recorded(folder, names=NAMES, eeg=None, **options):
    """A FIF file with its words, and the same as MNE has it."""
    eeg = brain(ONSET_S, names) if eeg is None else eeg
    write_words(folder / "a.tsv", 12, onset=ONSET_S)
    return mne.io.read_raw(write_fif(folder / "a_raw.fif", eeg, names, **options), preload=True)


def assert_same_signal(run, raw):
    """The run has the channels of `raw`, as `dsi24.clean` filters them."""
    rows = [[*map(dsi24.site, raw.ch_names)].index(name) for name in run.channels]
    np.testing.assert_allclose(run.eeg, dsi24.clean(1e6 * raw.get_data(rows), RATE), atol=1e-3)


def test_a_type_in_the_file_keeps_a_channel_out_whatever_its_name(tmp_path):
    names = [*NAMES, "FT9", "FT10", "AF7", "Iz"]
    recorded(tmp_path, names, types=["eeg"] * 19 + ["eog", "ecg", "misc", "stim"])
    (run,) = load(tmp_path, channels="all")
    assert run.channels == NAMES


def test_a_channel_that_is_not_scalp_enters_when_it_is_named(tmp_path):
    recorded(tmp_path, [*NAMES, "VEOG"], types=["eeg"] * 19 + ["eog"])
    (run,) = load(tmp_path, channels="Cz,VEOG")
    assert "VEOG" in run.channels


def test_a_recording_with_no_scalp_channel_is_refused(tmp_path):
    recorded(tmp_path, ["EXG1", "EXG2"])
    with pytest.raises(ValueError, match="EXG1.*--channels"):
        load(tmp_path, channels="all")


@pytest.mark.parametrize("unit", ["µV", "n/a"])
def test_a_channel_that_a_table_types_as_a_trigger_gives_markers(tmp_path, unit):
    eeg = brain(ONSET_S)
    line = pulses(eeg.shape[1], ONSET_S, 20) * (1e6 if unit == "n/a" else 1)
    names = [*NAMES, "port"]
    write_brainvision(tmp_path / "a.vhdr", np.vstack([eeg, line]), (), names, ["µV"] * 19 + [unit])
    write_table(tmp_path / "a_channels.tsv", {"name": names, "type": ["EEG"] * 19 + ["TRIG"]})
    write_words(tmp_path / "a.tsv", 12)
    (run,) = load(tmp_path, channels="all", event="20")
    assert run.onsets.tolist() == samples(ONSET_S).tolist()


# The reference


@pytest.mark.parametrize(
    "reference, bads, expected",
    [
        ("auto", [], ["A1", "A2"]),
        ("auto", ["A2"], ["A1"]),
        ("t7, t8", [], ["T3", "T4"]),
        ("T3,T4", ["T4"], ["T3"]),
        ("average", [], NAMES),
        ("average", ["T4"], [name for name in NAMES if name != "T4"]),
    ],
)
def test_the_reference_is_the_mean_of_its_good_channels(tmp_path, reference, bads, expected):
    raw = recorded(tmp_path, EARS, bads=bads).set_eeg_reference(expected)
    (run,) = load(tmp_path, reference=reference, channels="Cz,O1")
    good = [row for row, name in enumerate(run.channels) if name not in bads]
    wanted = 1e6 * raw.get_data([run.channels[row] for row in good])
    np.testing.assert_allclose(run.eeg[good], dsi24.clean(wanted, RATE), atol=1e-3)


@pytest.mark.parametrize(
    "reference, bads, cause",
    [
        ("auto", ["A1", "A2"], "A1 and A2, is marked bad.*--reference"),
        ("Cz", ["Cz"], "Cz, is marked bad.*--reference"),
        ("M1,M2", [], "no channel M1.*--reference"),
    ],
)
def test_a_reference_that_is_bad_or_absent_is_refused(tmp_path, reference, bads, cause):
    recorded(tmp_path, EARS, bads=bads)
    with pytest.raises(ValueError, match=cause):
        load(tmp_path, reference=reference)


def test_scalp_electrodes_named_like_ears_are_no_reference(tmp_path):
    raw = recorded(tmp_path, ["A1", "A2", "A3"])
    assert_same_signal(*load(tmp_path, channels="all"), raw)


# Bad channels


@pytest.mark.parametrize("spoilt_uv", [0, 900, np.nan])
def test_a_bad_channel_is_interpolated_as_by_mne(tmp_path, spoilt_uv):
    eeg = brain(ONSET_S)
    raw = raw_array(eeg, bads=["C3", "T6"]).set_montage("colin27_1005")
    eeg[[NAMES.index("C3"), NAMES.index("T6")]] *= spoilt_uv
    recorded(tmp_path, eeg=eeg, bads=["C3", "T6"])
    assert_same_signal(*load(tmp_path), raw.interpolate_bads())


@pytest.mark.parametrize("bads", [["F3"], ["Fp1", "VEOG"]])
def test_epochs_with_bad_channels_keep_each_signal_under_its_name(tmp_path, bads):
    eeg = np.random.default_rng(0).normal(0, 10, (12, 22, 120))
    kinds = ["eeg"] * 19 + ["eog", "stim", "stim"]
    info = mne.create_info([*NAMES, "VEOG", "STI 001", "STI 002"], RATE, kinds)
    info["bads"] = bads
    mne.EpochsArray(eeg / 1e6, info).save(tmp_path / "a-epo.fif")
    write_words(tmp_path / "a.tsv", 12)
    (run,) = load(tmp_path)
    o2 = run.eeg[run.channels.index("O2")]
    np.testing.assert_allclose(o2[:120], eeg[0, NAMES.index("O2")], atol=1e-4)


def test_a_files_own_positions_serve_a_numbered_montage(tmp_path):
    names = montage("GSN-HydroCel-32")
    raw = recorded(tmp_path, names, bads=["E7"]).set_montage("GSN-HydroCel-32")
    raw.save(tmp_path / "a_raw.fif", overwrite=True)
    (run,) = load(tmp_path, channels="all")
    raw.interpolate_bads(exclude=["E29", "E30", "E31", "E32"])  # those are at the eyes
    expected = dsi24.clean(1e6 * raw.get_data(["E7"])[0], RATE)
    np.testing.assert_allclose(run.eeg[run.channels.index("E7")], expected, atol=1e-3)


def test_a_bad_channel_with_no_position_is_refused_until_a_table_gives_one(tmp_path):
    places = mne.channels.make_standard_montage("GSN-HydroCel-32").get_positions()["ch_pos"]
    recorded(tmp_path, list(places), bads=["E7"])
    with pytest.raises(ValueError, match="E7 is marked bad.*electrodes.tsv"):
        load(tmp_path, channels="all")
    x_mm, y_mm, z_mm = 1000 * np.array(list(places.values())).T
    write_table(tmp_path / "a_electrodes.tsv", {"name": places, "x": x_mm, "y": y_mm, "z": z_mm})
    (run,) = load(tmp_path, channels="all")
    assert run.included.all()


@pytest.mark.parametrize("names", ["Fz Cz Pz Oz Fpz", "Fp1 Fp2 AF7 AF8 F9 F10", "C3 C4 Cz"])
def test_a_sparse_montage_is_repaired_or_refused_but_never_breaks(tmp_path, names):
    recorded(tmp_path, names.split(), bads=names.split()[:1])
    try:
        (run,) = load(tmp_path, channels="all")
    except ValueError as error:
        assert "leave it out with --channels" in str(error)
    else:
        assert run.included.all()


def test_a_table_marks_channels_bad_in_any_format(tmp_path):
    eeg = brain(ONSET_S)
    raw = raw_array(eeg, bads=["T3"]).set_montage("colin27_1005")
    np.savez(tmp_path / "a_raw.npz", eeg=eeg, rate=RATE, channels=NAMES)
    write_words(tmp_path / "a.tsv", 12, onset=ONSET_S)
    write_table(tmp_path / "a_channels.tsv", {"name": ["T7"], "status": ["bad"]})
    assert_same_signal(*load(tmp_path), raw.interpolate_bads())


@pytest.mark.parametrize(
    "name, status, cause",
    [("Cx", "bad", "names none of the channels"), ("Cz", "noisy", "good or bad")],
)
def test_a_mark_that_would_have_no_effect_is_refused(tmp_path, name, status, cause):
    recorded(tmp_path)
    write_table(tmp_path / "a_channels.tsv", {"name": [name], "status": [status]})
    with pytest.raises(ValueError, match=f"a_channels.tsv: .*{cause}"):
        load(tmp_path)
