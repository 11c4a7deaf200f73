"""Does a saved decoder carry over? All of this EEG is simulated."""

import csv
import json
import re
import shlex
import shutil

import numpy as np
import pytest

import eval as metrics
import study
from study.data import simulate
from study.tests.helpers import FORMAT_1, FORMAT_2, PASSAGES, commands, run_cli
from test_silentread import write


@pytest.fixture(scope="module")
def fit(simulated, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fit")
    study.fit(simulated, folder, transformer=True, **tiny)
    return folder


@pytest.fixture(scope="module")
def new_text(tmp_path_factory):
    """A data folder for each signal, on passages that `simulated` lacks."""
    folder = tmp_path_factory.mktemp("new")
    text = write(folder / "text.txt", ["\n\n".join(map(" ".join, PASSAGES[20:30]))])
    for signal in ("word", "none"):
        simulate.simulate(folder / signal, 8, signal, text, seed=1)
    return folder


@pytest.fixture
def decode(capsys, tiny):
    return lambda *arguments: run_cli(capsys, "decode", *arguments, "--cache", tiny["cache"])


def audited(capsys, path):
    return json.loads(run_cli(capsys, "audit", path, "--json")[1])


def copy_run(source, goal):
    goal.parent.mkdir(exist_ok=True)
    for suffix in (".npz", ".tsv"):
        shutil.copy(source.with_suffix(suffix), goal.with_suffix(suffix))


@pytest.mark.parametrize("signal, verdict", [("word", "word"), ("none", "nothing")])
def test_a_decoder_carries_over_to_new_text_only_with_the_response(
    fit, new_text, decode, tmp_path, capsys, signal, verdict
):
    decode(fit / "linear", new_text / signal, "--out", tmp_path / "p")
    found = audited(capsys, tmp_path / "p")
    assert found["verdict"] == verdict
    assert 0 < found["new_words_share"] < 0.5


def test_the_last_line_scores_the_rows_beside_shuffled_guesses(fit, new_text, decode):
    _, printed, err = decode(fit / "linear", new_text / "word")
    rows = [row for row in csv.reader(printed.splitlines(), delimiter="\t") if row[3] == "decoded"]
    shuffled = []
    for name in {row[0] for row in rows}:
        own = [row for row in rows if row[0] == name]
        cores = np.array([metrics.core(row[2]) for row in own])
        shuffled += [np.isin(cores, row[4:]).mean() for row in own]
    top10, chance = map(float, re.findall(r"([\d.]+)%", err.splitlines()[-1]))
    hits = [metrics.core(row[2]) in row[4:] for row in rows]
    assert top10 == pytest.approx(100 * np.mean(hits), abs=0.05)
    assert chance == pytest.approx(100 * np.mean(shuffled), abs=0.05)


def test_a_fits_saved_linear_decoder_is_the_one_that_it_scored(fit, simulated, decode, tmp_path):
    decode(fit / "linear", simulated, "--out", tmp_path / "p.npz")
    again, scored = np.load(tmp_path / "p.npz"), np.load(fit / "linear/predictions.npz")
    assert again["words"].tolist() == scored["words"].tolist()
    np.testing.assert_allclose(again["pred"], scored["pred"], atol=1e-4)


def test_recordings_that_the_network_met_are_left_out_under_any_name(
    fit, simulated, new_text, decode, tmp_path, tiny
):
    validated = json.loads((fit / "result.json").read_text())["validation_runs"]
    trained = next(x for x in sorted(simulated.glob("*.npz")) if x.name not in validated)
    copy_run(trained, tmp_path / "data/a")
    copy_run(simulated / validated[0], tmp_path / "data/b")
    copy_run(new_text / "word/run-0001", tmp_path / "data/run-0001")
    _, _, err = decode(fit, tmp_path / "data", "--out", tmp_path / "p.npz")
    (new,) = study.load(tmp_path / "data/run-0001.npz", **tiny)
    assert "epoch: a.npz and b.npz." in err
    assert f" {new.included.sum()} simulated trials" in err
    assert np.load(tmp_path / "p.npz")["words"].tolist() == [*np.array(new.words)[new.included]]


def test_a_decoder_of_noise_earns_nothing_from_its_training_data(new_text, tiny, decode, tmp_path):
    options = {name: tiny[name] for name in ("llm", "rate_hz", "cache")}
    study.analyse(new_text / "none", tmp_path / "answer", **options)
    assert "accuracy" not in decode(tmp_path / "answer", new_text / "none")[2]
    status, _, err = decode(tmp_path / "answer", new_text / "none", "--out", tmp_path / "p.npz")
    assert status == 1
    assert "nothing to save" in err
    assert not (tmp_path / "p.npz").exists()


def test_trained_text_is_said_and_refused_for_the_transformer(fit, decode, tmp_path, capsys):
    simulate.simulate(tmp_path / "again", 4, seed=7)
    decode(fit / "linear", tmp_path / "again", "--out", tmp_path / "p.npz")
    assert "text was trained on" in audited(capsys, tmp_path / "p.npz")["notes"][0]
    assert "could memorise it" in decode(fit, tmp_path / "again")[2]


def test_a_networks_carried_over_predictions_are_one_seed(fit, new_text, decode, tmp_path, capsys):
    decode(fit, new_text / "word/run-0002.npz", "--out", tmp_path / "p.npz")
    assert "own_dprime" in audited(capsys, tmp_path / "p.npz")
    assert "No winner" in run_cli(capsys, "audit", tmp_path / "p.npz", tmp_path / "p.npz")[1]


def test_out_overwrites_nothing(fit, new_text, decode, tmp_path):
    path = write(tmp_path / "p.npz", ["precious"])
    assert decode(fit, new_text / "word", "--out", path)[0] == 1
    assert path.read_text() == "precious\n"


def test_a_saved_decoder_holds_no_word_and_no_name(fit):
    saved = (fit / "model.safetensors").read_bytes()
    assert b"run-0001" not in saved
    assert max(PASSAGES[0], key=len).encode() not in saved


@pytest.mark.parametrize("release", [FORMAT_1, FORMAT_2])
def test_the_audit_says_that_an_earlier_releases_decoder_cannot_know(
    release, decode, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "copy"))
    shutil.copytree(FORMAT_1 / "llama", "llama", dirs_exist_ok=True)
    decode("fit", "run-0.npz", "--out", "p.npz")
    assert "did not store what it was trained on" in audited(capsys, "p.npz")["notes"][0]


def test_the_recipe_from_reading_to_listening(
    simulated, new_text, llama, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    shutil.copytree(llama, "HuggingFaceTB/SmolLM2-135M")  # stands in for the hub
    (tmp_path / "reading").symlink_to(simulated)
    (tmp_path / "listening").symlink_to(new_text / "word")
    for line in commands("docs/data.md", "listening").splitlines():
        status, printed, _ = run_cli(capsys, *shlex.split(line.partition(">")[0])[1:])
        assert status == 0
    assert printed.startswith("Verdict on simulated EEG: word.")
