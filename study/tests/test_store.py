"""Stored files, earlier formats, and the names of code."""

import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from study import store
from study.decoders.results import Analysis, Result
from study.report import page
from study.tests.helpers import FORMAT_1, FORMAT_2, ROOT, run_cli
from test_silentread import write


def test_a_stored_file_appears_whole_or_not_at_all(tmp_path):
    path = write(tmp_path / "result.json", ['{"format": 99}'])
    with pytest.raises(KeyboardInterrupt), store.whole(path) as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(ValueError, match="has format 99"):
        Result.read(path)


STORED = {  # the release's folder, a result, its model, and how its outputs' names start
    "format 1": (FORMAT_1, "fit", "fit", ""),
    "format 2": (FORMAT_2, "fit", "fit", "fit-"),
    "format 2, pooled": (FORMAT_2, "pooled", "pooled/fold-1", "pooled-"),
    "format 2, analysis": (FORMAT_2, "analysis", "analysis", "analysis-"),
}


@pytest.fixture(params=STORED)
def stored(request, tmp_path, monkeypatch):
    source, *names = STORED[request.param]
    monkeypatch.chdir(shutil.copytree(source, tmp_path / "copy"))
    shutil.copytree(FORMAT_1 / "llama", "llama", dirs_exist_ok=True)
    return names


def test_a_stored_decoder_decodes_as_it_did(stored, capsys):
    _, model, prefix = stored
    printed = run_cli(capsys, "decode", model, "run-0.npz", "--cache=c", "--precision=float32")[1]
    assert printed == Path(f"{prefix}decode.tsv").read_text("utf-8")


def test_stored_predictions_audit_as_they_did(stored, capsys):
    folder, _, prefix = stored
    before = json.loads(Path(f"{prefix}audit.json").read_text())
    now = json.loads(run_cli(capsys, "audit", f"{folder}/predictions.npz", "--json")[1])
    keys = ["verdict", "within_run", "within_run_top10", "dprime", "dprime_beyond_time"]
    before = {key: before[key] for key in keys if key in before}
    assert {key: now[key] for key in before} == pytest.approx(before)


def test_a_stored_result_reports_its_own_numbers_under_their_own_names(stored, capsys):
    folder = Path(stored[0])
    (path,) = folder.glob("*.json")
    before = json.loads(path.read_text())
    assert run_cli(capsys, "report", folder)[0] == 0
    report = (folder / "report.md").read_text("utf-8")
    assert f"{before['within_run']:.1f} [" in report
    assert ("older rule" in report) == ("dprime" not in before)
    if "dprime" in before:
        assert re.search(r"beyond frequency \|\n.*\n.* (\S+) ±\S+ +\|\n", report)[1] == (
            f"{before['dprime_beyond_frequency']:.3f}"
        )


def test_a_stored_result_keeps_every_score(stored):
    (path,) = Path(stored[0]).glob("*.json")
    before = json.loads(path.read_text())
    now = (Analysis if path.stem == "analysis" else Result).read(path).as_json()
    numbers = {key: x for key, x in before.items() if isinstance(x, float | None)}
    assert {key: now[key] for key in numbers} == numbers


def test_a_setting_or_a_field_that_is_gone_neither_refuses_nor_becomes_a_score(tmp_path):
    stored = json.loads((FORMAT_2 / "fit/result.json").read_text())
    stored["config"]["my_own_setting"] = 3
    stored["a_count_that_is_gone"] = 7
    write(tmp_path / "result.json", [json.dumps(stored)])
    page.write(tmp_path)
    (row,) = csv.DictReader((tmp_path / "results.csv").read_text("utf-8").splitlines())
    assert not {"a_count_that_is_gone", "selection_free_by_run"} & set(row)


@pytest.fixture
def project(tmp_path, simulated, tiny):
    """A copy of the source, and a program that prints a job's key under it."""
    shutil.copytree(ROOT / "study", tmp_path / "study", ignore=shutil.ignore_patterns("tests"))
    for name in store.METHOD_FILES:
        shutil.copy(ROOT / name, tmp_path)

    def key(before_fit="", before_key=""):
        job = f"make_job({str(simulated)!r}, cache={str(tiny['cache'])!r}, mains_hz=50)"
        lines = ["import study", before_fit, "from study.decoders.jobs import make_job", before_key]
        code = "\n".join([*lines, f"print({job}.key)"])
        return subprocess.check_output([sys.executable, "-B", "-c", code], cwd=tmp_path, text=True)

    return key


def edit(path, old, new):
    assert old in path.read_text("utf-8")
    path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")


def test_a_key_is_blind_to_comments_and_to_the_wording_of_refusals(project, tmp_path):
    before = project()
    edit(tmp_path / "study/data/words.py", "use 1 or 0", "write 1 or 0")
    edit(tmp_path / "silentread.py", "§2.4", "Section 2.4")
    assert project() == before


@pytest.mark.parametrize(
    "name", ["data/splits", "evidence/ladder", "decoders/fit", "decoders/jobs"]
)
def test_a_key_sees_an_edit_to_any_wing_that_decides_a_result(project, tmp_path, name):
    before = project()
    edit(tmp_path / f"study/{name}.py", "import numpy as np\n", "import numpy as np\nX = ''\n")
    assert project() != before


def test_the_name_of_code_is_the_same_on_every_python():
    """The digest is as Python 3.11, 3.12 and 3.13 gave it, whose syntax trees differ here."""
    source = (
        b"""class A:\n def f(x, *y): return f"{x!r:>{y[0]}}{x:.1f} {x['k']}", (a for a, b in y)"""
    )
    assert store._logic_digest(source) == "e12c12429ba34b51c639"


def test_an_edit_to_a_running_program_never_files_its_results_under_the_new_code(project):
    swap = "from pathlib import Path; p = Path('silentread.py'); "
    swap += "p.write_text(p.read_text().replace('nn.{}(', 'nn.{}('))"
    before = project()
    assert project(before_key=swap.format("ELU", "ReLU")) == before
    assert project(before_fit="import silentread; " + swap.format("ReLU", "ELU")) != before
