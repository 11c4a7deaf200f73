"""Files that other programs export: each gives the right trials, or a mend that can be followed."""

import h5py
import numpy as np
import pytest
import scipy.io

import study
from study.data import channels
from study.tests import labfiles as lab
from study.tests.helpers import PASSAGES, run_cli, write_h5
from study.tests.labfiles import NAMES, RATE, brain, load, on_blips, rhythm, text

ONSETS_S = rhythm(30)


def write_run(path, gain=1, seed=0, words=None):
    words = words or text(30, 30 * seed)
    eeg = gain * brain(ONSETS_S, seed=seed)
    lab.write_table(path.with_suffix(".tsv"), {"word": words, "onset": ONSETS_S})
    np.savez(path, eeg=eeg, rate=RATE, channels=NAMES)


def write_epochs(path, events):
    """`events` has each epoch's (type, ms from time zero)."""
    eeg = np.random.default_rng(0).normal(0, 3, (len(events), 19, 240))
    lab.write_eeglab_epochs(path, eeg, ["x"] * len(events), -0.2)
    dataset = scipy.io.loadmat(path, simplify_cells=True, appendmat=False)["EEG"]
    dataset["chanlocs"] = np.rec.fromarrays([NAMES], names="labels")
    flat = [(kind, 240 * i + 41 + ms / 5) for i, own in enumerate(events) for kind, ms in own]
    dataset["event"] = np.rec.fromrecords(flat, names="type,latency")
    dataset["epoch"] = np.zeros(len(events), [("eventtype", "O"), ("eventlatency", "O")])
    for i, own in enumerate(events):
        dataset["epoch"][i] = tuple(np.array(column, "O") for column in zip(*own, strict=True))
    scipy.io.savemat(path, {"EEG": dataset}, appendmat=False)


def test_an_epochs_code_is_its_event_at_time_zero(tmp_path):
    words = text(32)
    events = [
        [(f"w:{a}", -150), ("S1", 0), (f"w:{b}", 0), (f"w:{c}", 600)][i % 3 :]
        for i, (a, b, c) in enumerate(zip(words, words[1:], words[2:], strict=False))
    ]
    write_epochs(tmp_path / "a.set", events)
    assert load(tmp_path, word_prefix="w:")[0].words == words[1:31]


def test_a_later_event_in_an_epoch_does_not_pick_it(tmp_path):
    write_epochs(tmp_path / "a.set", [[("cue", 0), ("word", 700)], [("word", 0), ("key", 9)]] * 20)
    lab.write_words(tmp_path / "a.tsv", 20)
    assert lab.onsets_of(tmp_path, event=["word"]) == list(range(281, 9640, 482))


def test_a_linked_folder_is_entered(tmp_path):
    write_run(tmp_path / "data/sub-1/a")
    write_run(tmp_path / "elsewhere/b", seed=1)
    (tmp_path / "data/sub-2").symlink_to(tmp_path / "elsewhere")
    assert [run.group for run in load(tmp_path / "data")] == ["sub-1", "sub-2"]


@pytest.mark.parametrize("name", ["b.edf", "a.txt", "sub-2"])
def test_a_link_to_nothing_is_refused_by_name(tmp_path, name):
    write_run(tmp_path / "a")
    (tmp_path / "scan.nii.gz").symlink_to("absent")  # which nothing here needs
    assert len(load(tmp_path)) == 1
    (tmp_path / name).symlink_to("absent")
    with pytest.raises(ValueError, match=f"{name} is a link to nothing"):
        load(tmp_path)


def test_a_recording_with_no_trials_is_left_out_and_named_unless_most_are(tmp_path, capsys):
    for seed, gain in enumerate([1, 100, 1]):
        write_run(tmp_path / f"run-{seed}", gain, seed)
    assert [run.name for run in load(tmp_path)] == ["run-0.npz", "run-2.npz"]
    assert "run-1.npz: it is left out" in capsys.readouterr().err
    write_run(tmp_path / "run-2", 100, 2)
    with pytest.raises(ValueError, match="every trial is rejected.*--reject-uv"):
        load(tmp_path)


def test_an_answer_goes_on_without_a_noisy_recording_and_names_it(tmp_path, llama):
    for seed in range(5):
        write_run(tmp_path / f"data/run-{seed}", 1, seed, PASSAGES[seed][:30])
    options = {"llm": llama, "cache": tmp_path / "cache"}
    for noisy in range(5):  # one of them is all of the first fold
        write_run(tmp_path / f"data/run-{noisy}", 100, noisy, PASSAGES[noisy][:30])
        out = tmp_path / str(noisy)
        found = study.analyse(tmp_path / "data", out, channels="O1", **options)
        assert found["folds"] == 4
        assert f"rejected in run-{noisy}.npz" in (out / "report.md").read_text("utf-8")
        write_run(tmp_path / f"data/run-{noisy}", 1, noisy, PASSAGES[noisy][:30])


def edf_with(folder, old, new):
    path = lab.write_edf(folder / "a.edf", lab.by_name(brain(ONSETS_S)), [(1, "Tur")])
    path.write_bytes(path.read_bytes().replace(old, new))
    lab.write_words(folder / "a.tsv", 30, onset=ONSETS_S)
    return folder


@pytest.mark.parametrize("unit", [b"uv ", b"UV ", b"\xb5V "])
def test_an_edfs_unit_may_be_in_any_case(tmp_path, unit):
    (run,) = load(edf_with(tmp_path, b"uV ", unit))
    assert run.included.all()
    assert on_blips(run)


@pytest.mark.parametrize(
    "old, new, mend", [(b"uV ", b"   ", "the unit uV"), (b"Tur", b"T\xfcr", "as UTF-8")]
)
def test_an_edf_that_cannot_be_used_names_its_mend(tmp_path, old, new, mend):
    with pytest.raises(ValueError, match=f"export it again (with )?{mend}$"):
        load(edf_with(tmp_path, old, new))


def test_a_renamed_brainvision_file_names_what_its_header_asks_for(tmp_path):
    lab.write_brainvision(tmp_path / "pilot.vhdr", brain(ONSETS_S))
    for path in list(tmp_path.iterdir()):
        path.rename(path.with_stem("a"))
    lab.write_words(tmp_path / "a.tsv", 30, onset=ONSETS_S)
    with pytest.raises(ValueError, match="needs pilot.eeg.*DataFile"):
        load(tmp_path)


def test_a_refusal_lists_every_column(tmp_path):
    write_run(tmp_path / "a")
    columns = {f"Procedure{i}.Cycle": [1] * 30 for i in range(200)}
    lab.write_table(tmp_path / "a.tsv", columns | {"Target": text(30)})
    with pytest.raises(ValueError, match="Target.*--word-column"):
        load(tmp_path)


def test_the_window_that_a_refusal_names_fits(tmp_path):
    eeg = np.random.default_rng(0).normal(0, 5, (30, 1, 64))
    np.savez(tmp_path / "a", eeg=eeg, rate=128, channels=["Cz"], tmin=-0.1)
    lab.write_words(tmp_path / "a.tsv", 30)
    with pytest.raises(ValueError, match="--window-s to") as refusal:
        load(tmp_path, channels="all")
    window_s = float(str(refusal.value).split()[-1])
    assert window_s == pytest.approx(0.4, abs=0.01)
    assert load(tmp_path, channels="all", window_s=window_s)[0].included.all()


def test_one_amplitude_for_each_word_is_analysed_with_no_time(tmp_path, llama, tiny, capsys):
    rng = np.random.default_rng(0)
    for number, words in enumerate(PASSAGES[:5]):
        x = rng.normal(size=(len(words), 2)) + np.log([[len(word), 1] for word in words])
        lab.write_table(tmp_path / f"data/{number}.tsv", {"word": words})
        np.savez(tmp_path / f"data/{number}", eeg=x[..., None], rate=1, channels=["N1", "N400"])
    flags = "--channels=all", f"--llm={llama}", f"--cache={tmp_path}/cache"
    printed = run_cli(capsys, "analyse", tmp_path / "data", f"--out={tmp_path}/out", *flags)[1]
    assert printed.startswith("Verdict: length")
    assert "hours" not in printed
    assert " s," not in printed
    assert not (tmp_path / "out/time_course.csv").exists()
    fitted = study.fit(tmp_path / "data", tmp_path / "fit", channels="all", **tiny)
    assert fitted["linear"]["dprime_low"] > 0


@pytest.mark.parametrize("sentence", ["The dog sat down.", "狗坐下了。"])
def test_sentences_are_no_words(tmp_path, sentence):
    write_run(tmp_path / "a", words=[sentence] * 30)
    with pytest.raises(ValueError, match="are sentences"):
        load(tmp_path)


def test_words_that_mostly_share_a_target_are_refused(tmp_path, tiny):
    """Each character is three bytes to the model, and the last is one of 64."""
    rng = np.random.default_rng(0)
    for seed in range(10):
        write_run(tmp_path / f"data/{seed}", 1, seed, [*map(chr, rng.integers(0x6000, 0x9000, 30))])
    with pytest.raises(ValueError, match="share their target.*--llm"):
        study.fit(tmp_path / "data", tmp_path / "fit", **tiny)


def test_the_recorders_file_from_another_board_is_refused_by_name(tmp_path):
    eeg = brain(ONSETS_S, rate=600)
    write_h5(tmp_path / "a.h5", eeg, np.arange(eeg.shape[1]) / 600, text(30), ONSETS_S)
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file["metadata"].attrs["device_type"] = "cyton"
    with pytest.raises(ValueError, match="cyton"):
        load(tmp_path)


@pytest.mark.parametrize(
    "names, eyes",
    [
        ([f"E{i}" for i in range(1, 130)], ["E125", "E126", "E127", "E128"]),
        ([f"E{i}" for i in range(1, 65)] + ["Cz"], ["E61", "E62", "E63", "E64"]),
        ([f"E{i}" for i in range(1, 125)], []),
        ([f"{bank}{i}" for bank in "ABCDEFGH" for i in range(1, 33)], []),  # BioSemi's
    ],
)
def test_a_geodesic_nets_eye_electrodes_are_no_scalp(names, eyes):
    assert [name for name in names if name not in channels.scalp(names)] == eyes
