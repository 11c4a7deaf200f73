"""Recordings in every format, to runs."""

from dataclasses import replace
from pathlib import Path

import mne
import numpy as np
import pandas as pd
import pytest
import scipy.io

import dsi24
import silentread
from silentread import Config
from study.data import signals
from study.data.folder import Data
from study.data.words import read_words
from study.tests.helpers import examples, run_cli, write_edf, write_h5
from test_silentread import SHARED, TINY, export, noise, planted, real, write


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
    x = silentread.windows(Data(tmp_path, tmp_path / ".c").runs(config)[0], config)
    assert x.shape == (2, 19, new_rate // 2)
    assert divmod(int(x[0].argmax()), x.shape[2]) == (3, round((5.3 - start_s) * new_rate))


def test_one_run_gives_the_same_windows_in_every_format(simulated, tmp_path):
    file, table = np.load(simulated / "run-0010.npz"), read_words(simulated / "run-0010.tsv")
    eeg, trigger = file["eeg"][:, :18000].astype(float), file["trigger"][:18000]
    onset_s = table.onset[table.onset < 30]
    words = table.word[: len(onset_s)]
    np.savez(tmp_path / "npz.npz", eeg=eeg, rate=600, channels=dsi24.CHANNELS, trigger=trigger)
    write(tmp_path / "csv_raw.csv", export(eeg, 600, trigger))
    write(tmp_path / "csv_filtered.csv", export(0 * eeg, 600, trigger))
    write_h5(tmp_path / "h5.h5", eeg, 50 + np.arange(18000) / 600, words, 50 + onset_s)
    labels = [f"EEG {name}-Pz" for name in (*np.delete(dsi24.CHANNELS, 16), "A1", "A2")]
    (tmp_path / "sub-01").mkdir()
    write_edf(
        tmp_path / "sub-01/sub-01_eeg.edf",
        np.r_[np.delete(eeg, 16, 0), np.zeros((2, 18000))] - eeg[16],
        600,
        labels,
    )
    rows = [f"{at}\tn/a\t{word}" for at, word in zip(onset_s, words, strict=True)]
    write(tmp_path / "sub-01/sub-01_events.tsv", ["onset\tduration\tword", "-1\tn/a\tn/a", *rows])
    modern = [
        {"T3": "T7", "T4": "T8", "T5": "P7", "T6": "P8"}.get(n, n.upper()) for n in dsi24.CHANNELS
    ]
    info = mne.create_info([*modern, "STI"], 600, ["eeg"] * 19 + ["stim"])
    mne.io.RawArray(np.r_[eeg / 1e6, trigger[None]], info, first_samp=77).save(
        tmp_path / "fif_raw.fif"
    )
    eeg.T.astype("<f4").tofile(tmp_path / "samples.eeg")
    write(
        tmp_path / "bv.vhdr",
        [
            "Brain Vision Data Exchange Header File Version 1.0",
            "[Common Infos]",
            "Codepage=UTF-8",
            "DataFile=samples.eeg",
            "MarkerFile=bv.vmrk",
            "DataFormat=BINARY",
            "DataOrientation=MULTIPLEXED",
            "NumberOfChannels=19",
            f"SamplingInterval={1e6 / 600}",
            "[Binary Infos]",
            "BinaryFormat=IEEE_FLOAT_32",
            "[Channel Infos]",
            *(f"Ch{i + 1}={name},,1,µV" for i, name in enumerate(modern)),
        ],
    )
    marks = [f"Mk{i + 1}=Stimulus,S  1,{round(600 * at) + 1},1,0" for i, at in enumerate(onset_s)]
    write(
        tmp_path / "bv.vmrk",
        ["Brain Vision Data Exchange Marker File, Version 1.0", "[Marker Infos]", *marks],
    )
    events = np.rec.fromarrays(
        [["word"] * len(words), (600 * onset_s).round() + 1], names="type,latency"
    )
    eeglab = dict(
        data=eeg,
        srate=600.0,
        nbchan=19,
        pnts=18000,
        trials=1,
        xmin=0.0,
        xmax=17999 / 600,
        event=events,
        chanlocs=np.rec.fromarrays([modern], names="labels"),
    )
    scipy.io.savemat(tmp_path / "lab.set", {"EEG": eeglab}, appendmat=False)
    for name in ("npz", "csv", "fif", "bv", "lab"):
        write(tmp_path / f"{name}.txt", words)

    runs = {run.name: run for run in Data(tmp_path, tmp_path / ".cache").runs(Config())}
    precision_uv = {"csv_raw.csv": 0.15, "sub-01/sub-01_eeg.edf": 0.05}
    assert len(runs) == 7
    assert runs["sub-01/sub-01_eeg.edf"].group == "sub-01"
    for name, run in runs.items():
        assert run.words == words
        x, expected = (100 * silentread.windows(r, Config()) for r in (run, runs["npz.npz"]))
        np.testing.assert_allclose(x, expected, atol=precision_uv.get(name, 1e-3), err_msg=name)


def test_hdf5_with_bursts_a_gap_and_the_one_back_task(tmp_path):
    sample, onsets = np.delete(np.arange(24000), range(12000, 12300)), np.arange(900, 23000, 330)
    stamps_s = (
        900
        + sample / 600 * 1.0001
        + np.random.default_rng(0).uniform(-0.015, 0.015, 2000)[sample // 12]
    )
    write_h5(
        tmp_path / "a.h5",
        noise(len(sample)),
        stamps_s,
        ["é"] * len(onsets),
        900 + onsets / 600 * 1.0001,
        3,
        5,
    )
    (run,) = Data(tmp_path, tmp_path / ".cache").runs(Config())
    assert run.excluded[[3, 5, 33, 34]].all()
    assert run.excluded.sum() < 10
    assert run.isi_s == 0.1
    assert np.abs(sample[run.onsets] - onsets)[run.included].max() <= 4  # the stamps err by 9


def test_cut_epochs_keep_their_rate_and_never_borrow_from_a_neighbour(tmp_path):
    eeg = np.random.default_rng(0).normal(0, 10, (4, 1, 114))
    np.savez(tmp_path / "a.npz", eeg=eeg, rate=128, channels=["roi"], tmin=-12 / 128)
    write(
        tmp_path / "a.tsv",
        ["word\texclude\tduration", "a\t0\t.5", "b\t1\t.5", "c\t0\t1.4", "d\t0\t.5", "e\t0\t.5"],
    )
    data, config = Data(tmp_path, tmp_path / ".cache"), Config(channels=("ROI",))
    np.testing.assert_allclose(
        silentread.windows(data.runs(config)[0], config), eeg[..., 12:76] / 100, atol=1e-6
    )
    assert data.runs(replace(config, lock="offset"))[0].included.tolist() == [
        True,
        False,
        False,
        True,
        True,
    ]
    with pytest.raises(ValueError, match="a.npz: every trial is rejected.*leave the recorded"):
        data.runs(replace(config, window_s=0.9))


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
        Data(Path("DERCo"), tmp_path / "cache").runs(Config())
    exec(examples("data.md")[0], {})
    first, second = Data(Path("derco-runs"), tmp_path / "cache").runs(Config())
    assert first.words == second.words == ["the", "big", "bad_ish", "…", "ran"]
    assert second.group == "p2"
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
        np.testing.assert_allclose(data.runs(Config())[0].eeg, dsi24.clean(eeg, 600), atol=1e-3)


def test_bad_data_are_named_before_any_training(tmp_path, capsys, quick):
    good = noise(6000)
    faults = {
        "volts": (good / 1e6, "looks like volts"),
        "nan": (np.where(np.arange(19)[:, None] == 9, np.nan, good), "Cz has NaN"),
        "loud": (good * 100, "every trial is rejected"),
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
        assert (name if name == "alone" else "a.npz") in err
    status, out, _ = run_cli(capsys, "check", tmp_path)
    assert status == 1
    assert all(cause in out for _, cause in faults.values())


def names(runs):
    return {run.name for run in runs}


def test_a_run_lost_to_rejection_does_not_move_the_split(tmp_path):
    data, runs = Data(tmp_path, tmp_path), planted(20)
    train, val = data.split(runs, TINY)
    noisy = [replace(run, excluded=np.full(60, run is train[0])) for run in runs]
    assert [*map(names, data.split(noisy, TINY))] == [names(train[1:]), names(val)]


@real
def test_check_names_a_real_stuck_ear_clip(capsys):
    status, out, _ = run_cli(capsys, "check", SHARED / "dsi24/dsi24_v44_raw.csv")
    assert status == 1
    assert "A1 is flat" in out


@real
def test_a_real_edf_file_is_read_in_microvolts_with_its_flat_last_second(capsys):
    path = SHARED / "other-formats/eegmat_rest.edf"
    rest = signals.read_signal(path)
    assert rest.rate == 500
    assert 5 < np.std([rest.eeg[name] for name in dsi24.CHANNELS]) < 20
    assert "is flat for 1 of 182 s" in run_cli(capsys, "check", path)[1]


@real
def test_a_real_events_file_gives_each_word_once():
    events = read_words(SHARED / "other-formats/peers_events.tsv", "item_name", ["trial_type=WORD"])
    assert (len(events.word), events.word[0], events.onset[0]) == (256, "SCULPTURE", 741.322)
