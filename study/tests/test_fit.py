"""One fit, through the command line and the Python interface."""

import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from torch import nn

import dsi24
import eval as metrics
import silentread
import study
from study import cli
from study.data.words import read_words
from study.decoders import models
from study.tests.helpers import (
    run_cli,
)
from test_silentread import TINY, export, planted, write


def test_csv_files_go_through_check_fit_decode_and_audit(simulated, tmp_path, capsys, quick):
    for r in range(1, 7):
        file, table = (
            np.load(simulated / f"run-000{r}.npz"),
            read_words(simulated / f"run-000{r}.tsv"),
        )
        lines = export(file["eeg"][:, :30000].astype(float), 600, file["trigger"][:30000])
        write(tmp_path / f"data/{r}_raw.csv", lines)
        write(tmp_path / f"data/{r}.txt", [" ".join(table.word[: (table.onset < 50).sum()])])
    new = [shutil.move(tmp_path / "data" / name, tmp_path) for name in ("6_raw.csv", "6.txt")]
    before, out = sorted((tmp_path / "data").iterdir()), tmp_path / "fit"
    status, printed, _ = run_cli(capsys, "check", tmp_path / "data")
    assert status == 0
    assert "trains on 4 runs" in printed
    assert "50 Hz" in printed
    assert run_cli(capsys, "fit", tmp_path / "data", "--out", out, *quick)[1].startswith("Fitted")
    assert run_cli(capsys, "fit", tmp_path / "data", "--out", out, *quick)[1].startswith("Reused")
    assert (
        "never overwritten"
        in run_cli(capsys, "fit", tmp_path / "data", "--out", out, *quick, "--seed=1")[2]
    )
    assert sorted((tmp_path / "data").iterdir()) == before
    foreign = write(tmp_path / "other/model.safetensors", ["precious"])
    assert run_cli(capsys, "fit", tmp_path / "data", "--out", foreign.parent, *quick)[0] == 1
    assert foreign.read_text() == "precious\n"
    result = json.loads((out / "result.json").read_text())
    audited = json.loads(run_cli(capsys, "audit", out / "predictions.npz", "--json")[1])
    assert "A NAME" not in (out / "result.json").read_text()
    assert not result["simulated"]
    assert audited["within_run"] == result["within_run"]

    def decoded(recording, *flags):
        rows = list(
            csv.reader(
                run_cli(capsys, "decode", out, recording, *quick[-2:], *flags)[1].splitlines(),
                delimiter="\t",
            )
        )
        return [row for row in rows if row[2] == "decoded"]

    rows = decoded(tmp_path / "data" / result["validation_runs"][0])
    hits = 100 * np.mean([metrics.core(row[1]) in row[3:] for row in rows])
    assert hits == pytest.approx(result["within_run_top10"], abs=5)  # rejected words compete too
    assert {len(row) for row in decoded(new[0])} == {13}
    Path(new[1]).unlink()
    rows = decoded(new[0], "--words", write(tmp_path / "list.txt", ["Yes, no", "water yes"]))
    assert len(rows) > 50
    assert all(sorted(row[3:]) == ["no", "water", "yes"] for row in rows)


@pytest.fixture(scope="module")
def fitted(simulated, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    return folder, study.fit(simulated, folder, transformer=True, **tiny)


def test_fit_returns_what_result_json_holds(fitted):
    folder, result = fitted
    assert result == json.loads((folder / "result.json").read_text())


def test_the_command_reuses_a_fit_from_the_python_interface(fitted, simulated, quick, capsys):
    _, printed, _ = run_cli(capsys, "fit", simulated, "--out", fitted[0], "--transformer", *quick)
    assert printed.startswith("Reused")


def test_audit_returns_what_the_command_prints(fitted, capsys):
    path = fitted[0] / "predictions.npz"
    assert study.audit(**np.load(path)) == json.loads(run_cli(capsys, "audit", path, "--json")[1])


def test_audit_gives_a_fits_own_ladder_and_verdict(fitted):
    folder, result = fitted
    audited = study.audit(**np.load(folder / "predictions.npz"))
    keys = [key for key in audited if "dprime" in key]
    assert "own_dprime_beyond_length" in keys
    assert [audited[key] for key in (*keys, "verdict")] == [result[k] for k in (*keys, "verdict")]


def test_the_ladder_and_the_selection_free_gain_are_read_at_the_last_epoch(
    fitted, simulated, tiny, tmp_path, monkeypatch
):
    other = 3 - fitted[1]["epoch"]
    monkeypatch.setattr(silentread, "best_epoch", lambda history: min(other, len(history) - 1))
    result = study.fit(simulated, tmp_path, transformer=True, **tiny)
    assert result["within_run"] != fitted[1]["within_run"]
    assert result["dprime"] == fitted[1]["dprime"]
    assert result["selection_free"] == result["history"][-1]["within_run"]


def test_predict_ranks_words_for_the_trials_that_load_keeps(fitted, simulated, tiny):
    recording = simulated / "run-0003.npz"
    (run,) = study.load(recording, **tiny)
    decoded = study.predict(fitted[0], recording, cache=tiny["cache"])
    assert decoded.shown == run.words
    assert [len(best) for best in decoded.best] == list(10 * run.included)


@pytest.mark.parametrize(
    "options, cause",
    [({"epoch": 3}, "no option epoch"), ({"preset": "big"}, "choose paper"), ({"lr": 5}, "lr is")],
)
def test_a_wrong_option_is_refused_by_name(simulated, tmp_path, options, cause):
    with pytest.raises(ValueError, match=cause):
        study.load(simulated, cache=tmp_path, **options)


@pytest.mark.parametrize("edit", [("ELU", nn.ReLU), ("BatchNorm1d", nn.InstanceNorm1d)])
def test_a_fit_does_not_load_into_an_edited_model(fitted, simulated, monkeypatch, capsys, edit):
    monkeypatch.setattr(nn, *edit)
    status, _, err = run_cli(capsys, "decode", fitted[0], simulated / "run-0003.npz")
    assert status == 1
    assert re.fullmatch(r".*another model than the one now in silentread.py.*\n", err)


def test_a_checkpoint_survives_its_file(tmp_path):
    states = []
    sides = silentread.split(planted(), TINY)
    first = silentread.fit(*sides, TINY, metrics.score_by_run, on_epoch=states.append)
    models.save_checkpoint(tmp_path / "c", "key", states[0])
    _, resume = models.load_checkpoint(tmp_path / "c")
    assert (
        silentread.fit(*sides, TINY, metrics.score_by_run, resume=resume).history == first.history
    )


def test_a_programming_error_keeps_its_traceback(simulated, tmp_path, quick, monkeypatch):
    monkeypatch.setattr(dsi24, "resample", lambda eeg, *rates: eeg + np.zeros(3))
    with pytest.raises(ValueError, match="broadcast"):
        cli.main(["fit", str(simulated), "--out", str(tmp_path), *quick[:-1], str(tmp_path)])


def test_main_does_not_run_its_calling_script_twice(tmp_path):
    script = write(
        tmp_path / "script.py",
        ["import study.cli", "print('once', flush=True)", "study.cli.main()"],
    )
    done = subprocess.run([sys.executable, script, "fit", tmp_path / "none"], capture_output=True)
    assert done.stdout.split() == [b"once"]
