"""Recordings in every format, to runs."""

from dataclasses import replace
from pathlib import Path

import h5py
import mne
import numpy as np
import pandas as pd
import pytest

import dsi24
import silentread
import study
from silentread import Config
from study.data import formats
from study.data.folder import Data
from study.data.words import Reading, read_words
from study.tests import labfiles
from study.tests.helpers import examples, run_cli, write_h5
from study.text import is_refusal
from test_silentread import SHARED, export, noise, real, write


@pytest.mark.parametrize("lock, start_s", [("onset", 5.0), ("centre", 5.1), ("offset", 5.2)])
@pytest.mark.parametrize(
    "rate, new_rate", [(600, 600), (600, 200), (300, 600), (500, 600), (1000, 200)]
)
def test_an_impulse_lands_on_the_right_sample(tmp_path, lock, start_s, rate, new_rate):
    eeg = noise(10 * rate) / 10
    eeg[3, round(5.3 * rate)] = 200
    np.savez(tmp_path / "a.npz", eeg=eeg, rate=rate, channels=dsi24.CHANNELS)
    write(tmp_path / "a.tsv", ["word\tonset\tduration", "one\t4.98\t0.7", "two\t7\t0.5"])
    config = Config(rate_hz=new_rate, lock=lock, zero_phase=True, latency_s=0.02, reject_uv=1000)
    x = silentread.windows(Data(tmp_path, tmp_path / ".c").study(config).runs[0], config)
    assert x.shape == (2, 19, new_rate // 2)
    assert divmod(int(x[0].argmax()), x.shape[2]) == (3, round((5.3 - start_s) * new_rate))


ONSET_S = labfiles.rhythm(30)
EEG = labfiles.brain(ONSET_S).round()  # so that every format can hold it
LINE = labfiles.pulses(EEG.shape[1], ONSET_S)
MARKS = [(at, "word") for at in ONSET_S]
NEWER = {"T3": "T7", "T4": "T8", "T5": "P7", "T6": "P8"}
MODERN = [NEWER.get(name, name.upper()) for name in dsi24.CHANNELS]
DSI_EDF = {
    f"EEG {name}-Pz": x - EEG[dsi24.CHANNELS.index("Pz")]
    for name, x in (labfiles.by_name(EEG) | {"A1": 7, "A2": -7}).items()
    if name != "Pz"
}
WRITERS = {
    "a.npz": lambda p: np.savez(p, eeg=EEG, rate=200, channels=MODERN, trigger=LINE),
    "a_raw.csv": lambda p: write(p, export(EEG, 200, LINE)),
    "a_raw.fif": lambda p: labfiles.write_fif(p, EEG, MODERN, {"STI": LINE}, first_samp=77),
    "a_eeg.edf": lambda p: labfiles.write_edf(p, DSI_EDF | {"Trigger": LINE}),
    "a-eeg.edf": lambda p: labfiles.write_edf(p, labfiles.by_name(EEG) | {"TRG": LINE}),
    "a.edf": lambda p: labfiles.write_edf(p, labfiles.by_name(EEG), MARKS),
    "a.bdf": lambda p: labfiles.write_edf(p, labfiles.by_name(EEG) | {"Status": LINE}),
    "a.vhdr": lambda p: labfiles.write_brainvision(p, EEG, [(t, "Stimulus,S  1") for t in ONSET_S]),
    "a.set": lambda p: labfiles.write_eeglab(p, EEG, MARKS),
    "a_eeg.set": lambda p: labfiles.write_eeglab_hdf5(p, EEG, MARKS),
    "a.h5": lambda p: write_h5(
        p, EEG, 50 + np.arange(len(LINE)) / 200, labfiles.text(30), 50 + ONSET_S
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_signal_and_onsets(tmp_path, name):
    WRITERS[name](tmp_path / name)
    if name == "a.h5":
        with h5py.File(tmp_path / name, "r+") as file:
            file["metadata"].attrs["eeg_sampling_rate"] = 200
    else:
        write(tmp_path / "a.txt", labfiles.text(30))
    (run,) = labfiles.load(tmp_path)
    assert run.words == labfiles.text(30)
    assert run.onsets.tolist() == labfiles.samples(ONSET_S).tolist()
    np.testing.assert_allclose(run.eeg, dsi24.clean(EEG, 200), atol=1e-3)


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "a_raw.csv"])
def test_a_file_that_is_cut_short_is_refused_by_name(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    path.write_bytes(path.read_bytes()[:200])
    write(tmp_path / "a.txt", labfiles.text(30))
    with pytest.raises(ValueError, match=name) as caught:
        labfiles.load(tmp_path)
    assert is_refusal(caught.value)


def test_one_recording_under_two_names_is_refused(tmp_path):
    for name in ("a.vhdr", "a.set"):
        (tmp_path / name[2:]).mkdir()
        WRITERS[name](tmp_path / name[2:] / name)
        write(tmp_path / name[2:] / "a.txt", labfiles.text(30))
    with pytest.raises(ValueError, match="set/a.set and vhdr/a.vhdr are identical"):
        labfiles.load(tmp_path)


EPOCHS = np.random.default_rng(0).normal(0, 10, (6, 19, 160))
KINDS = ["word", "word", "probe", "word", "word", "word"]


@pytest.mark.parametrize(
    "words, event, kept",
    [(6, (), [0, 1, 2, 3, 4, 5]), (5, "word", [0, 1, 3, 4, 5])],
    ids=["all", "by code"],
)
def test_eeglab_epochs_are_cut_from_their_time_zero(tmp_path, words, event, kept):
    labfiles.write_eeglab_epochs(tmp_path / "a.set", EPOCHS, KINDS, tmin=-0.2)
    write(tmp_path / "a.txt", labfiles.text(words))
    (run,) = labfiles.load(tmp_path, event=event)
    windows_uv = 100 * silentread.windows(run, Config())
    np.testing.assert_allclose(windows_uv, EPOCHS[kept, :, 40:140], atol=1e-4)


def test_epochs_that_the_words_do_not_number_are_refused(tmp_path):
    labfiles.write_eeglab_epochs(tmp_path / "a.set", EPOCHS, KINDS, tmin=-0.2)
    write(tmp_path / "a.txt", labfiles.text(7))
    with pytest.raises(ValueError, match="6 epochs, but 7 words.*exclude"):
        labfiles.load(tmp_path)


@pytest.mark.parametrize("options", [{"where": "kind=word"}, {"event": "word"}], ids=str)
def test_mne_epochs_take_their_words_from_the_metadata(tmp_path, options):
    marks = np.c_[1000 * np.arange(6), np.zeros(6, int), [1, 1, 2, 1, 1, 1]]
    metadata = pd.DataFrame({"word": labfiles.text(6), "kind": KINDS})
    info = mne.create_info(MODERN, 200, "eeg")
    epochs = mne.EpochsArray(EPOCHS / 1e6, info, marks, -0.2, {"word": 1, "probe": 2})
    epochs.metadata = metadata
    epochs.save(tmp_path / "a-epo.fif")
    (run,) = labfiles.load(tmp_path, **options)
    windows_uv = 100 * silentread.windows(run, Config())
    np.testing.assert_allclose(windows_uv, np.delete(EPOCHS, 2, 0)[..., 40:140], atol=1e-4)


@pytest.fixture(scope="module")
def unlabelled(tmp_path_factory, simulated, tiny):
    """A layer-0 fit, a recording with two codes and no words file, and a list of candidates."""
    folder = tmp_path_factory.mktemp("decode")
    study.fit(simulated, folder / "fit", **tiny | {"layer": 0, "epochs": 1})
    fixations = labfiles.pulses(len(LINE), ONSET_S[::10] - 0.3, 2)
    recording = labfiles.write_fif(folder / "a_raw.fif", EEG, lines={"STI": LINE + fixations})
    return folder / "fit", recording, write(folder / "list.txt", labfiles.text(40))


def test_decoding_without_a_words_file_takes_the_markers_that_are_named(unlabelled, tiny):
    decoded = study.predict(*unlabelled, event="1", cache=tiny["cache"])
    assert [len(best) for best in decoded.best] == [10] * 30


def test_decoding_without_a_words_file_does_not_guess_among_codes(unlabelled, tiny):
    with pytest.raises(ValueError, match='--event.*"1" × 30, "2" × 3'):
        study.predict(*unlabelled, cache=tiny["cache"])


def test_hdf5_with_bursts_a_gap_and_the_one_back_task(tmp_path):
    sample, onsets = np.delete(np.arange(24000), range(12000, 12300)), np.arange(900, 23000, 330)
    late_s = np.random.default_rng(0).exponential(0.003, 2000)[sample // 12]
    stamps_s = 900 + (sample // 12 * 12 + 11) / 600 * 1.0001 + late_s  # as each burst arrives
    write_h5(
        tmp_path / "a.h5",
        noise(len(sample)),
        stamps_s,
        ["é"] * len(onsets),
        900 + onsets / 600 * 1.0001,
        3,
        5,
    )
    (run,) = Data(tmp_path, tmp_path / ".cache").study(Config()).runs
    assert run.excluded[[3, 5, 33, 34]].all()
    assert run.excluded.sum() < 10
    assert run.isi_s == 0.1
    assert np.abs(sample[run.onsets] - onsets)[run.included].max() <= 1  # the stamps err by 7


def test_cut_epochs_keep_their_rate_and_never_borrow_from_a_neighbour(tmp_path):
    eeg = np.random.default_rng(0).normal(0, 10, (4, 1, 114))
    np.savez(tmp_path / "a.npz", eeg=eeg, rate=128, channels=["roi"], tmin=-12 / 128)
    write(
        tmp_path / "a.tsv",
        ["word\texclude\tduration", "a\t0\t.5", "b\t1\t.5", "c\t0\t1.4", "d\t0\t.5", "e\t0\t.5"],
    )
    data, config = Data(tmp_path, tmp_path / ".cache"), Config(channels=("ROI",))
    np.testing.assert_allclose(
        silentread.windows(data.study(config).runs[0], config), eeg[..., 12:76] / 100, atol=1e-6
    )
    assert data.study(replace(config, lock="offset")).runs[0].included.tolist() == [
        True,
        False,
        False,
        True,
        True,
    ]
    with pytest.raises(ValueError, match="a.npz: every trial is rejected.*leave the recorded"):
        data.study(replace(config, window_s=0.9))


def test_the_derco_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tale, eeg = (
        ["the", "big", "bad_ish", "wolf", "ran"],
        np.random.default_rng(0).normal(0, 1e-5, (5, 19, 121)),
    )
    for person, kept in {"P1": [0, 1, 4], "P2": [0, 2, 4]}.items():
        labels = pd.DataFrame({"word": [f"{tale[k]}_1_{k}" for k in kept]})
        Path(f"DERCo/{person}/article_1").mkdir(parents=True)
        epochs = mne.EpochsArray(
            eeg[kept], mne.create_info(list(dsi24.CHANNELS), 100, "eeg"), tmin=-0.2, metadata=labels
        )
        epochs.save(f"DERCo/{person}/article_1/preprocessed_epoch.fif")
    with pytest.raises(ValueError, match="look like labels"):
        Data(Path("DERCo"), tmp_path / "cache").study(Config())
    exec(examples("data.md")[0], {})
    first, second = Data(Path("derco-runs"), tmp_path / "cache").study(Config()).runs
    assert first.words == second.words == ["the", "big", "bad_ish", "…", "ran"]
    assert second.group == "P2"
    np.testing.assert_allclose(
        silentread.windows(second, Config()), 1e4 * eeg[[0, 2, 4], :, 20:70], atol=1e-6
    )


def test_mains_is_found_and_caches_follow_content(tmp_path):
    write(tmp_path / "a.tsv", ["word\tonset", "a\t5", "b\t6"])
    for hz, size, expected in [(60, 0, 50), (50, 30, 50), (60, 30, 60)]:
        eeg = noise(6000) + size * np.sin(2 * np.pi * hz * np.arange(6000) / 600)
        np.savez(tmp_path / "a.npz", eeg=eeg, rate=600, channels=dsi24.CHANNELS)
        data = Data(tmp_path, tmp_path / ".cache")
        assert data.mains_hz == expected
        np.testing.assert_allclose(
            data.study(Config()).runs[0].eeg, dsi24.clean(eeg, 600), atol=1e-3
        )


def test_bad_data_are_named_before_any_training(tmp_path, capsys, quick):
    good = noise(6000)
    faults = {
        "volts": (good / 1e6, "looks like volts"),
        "nan": (np.where(np.arange(19)[:, None] == 9, np.nan, good), "Cz has NaN"),
        "loud": (good[::-1] * 100, "windows pass 100 µV"),
        "turned": (good.T, "19 channels, samples"),
        "alone": (good, "cannot split"),
    }
    for name, (eeg, cause) in faults.items():
        write(tmp_path / name / "a.tsv", ["word\tonset", "a\t5", "b\t6"])
        np.savez(tmp_path / name / "a.npz", eeg=eeg, rate=600, channels=dsi24.CHANNELS)
        status, _, err = run_cli(capsys, "fit", tmp_path / name, "--out", tmp_path / ".out", *quick)
        assert status == 1
        assert cause in err
        assert err.count("\n") == 1
        assert name in err or "a.npz" in err
    status, out, _ = run_cli(capsys, "check", tmp_path)
    assert status == 1
    assert all(cause in out for _, cause in faults.values())


@real
def test_check_names_a_real_stuck_ear_clip(capsys):
    status, out, _ = run_cli(capsys, "check", SHARED / "dsi24/dsi24_v44_raw.csv")
    assert status == 1
    assert "A1 is flat" in out


@real
def test_a_real_edf_file_is_read_in_microvolts_with_its_flat_last_second(capsys):
    path = SHARED / "other-formats/eegmat_rest.edf"
    rest = formats.read_signal(path)
    assert rest.rate == 500
    assert 5 < np.std([rest.sensors[name] for name in dsi24.CHANNELS]) < 20
    assert "is flat for 1 of 182 s" in run_cli(capsys, "check", path)[1]


@real
def test_a_real_events_file_gives_each_word_once():
    reading = Reading("item_name", where=("trial_type=WORD",))
    events = read_words(SHARED / "other-formats/peers_events.tsv", reading)
    assert len(events.word) == 256
    assert events.word[0] == "SCULPTURE"
    assert events.onset[0] == 741.322
