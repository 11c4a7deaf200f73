"""Stored files, earlier formats, and the names of code."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from study import store
from study.decoders.results import read_result
from study.report import page
from study.tests.helpers import FORMAT_1, ROOT, run_cli
from test_silentread import write


def test_a_stored_file_appears_whole_or_not_at_all(tmp_path):
    path = write(tmp_path / "result.json", ['{"format": 99}'])
    with pytest.raises(KeyboardInterrupt), store.whole(path) as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(ValueError, match="has format 99"):
        read_result(path)


@pytest.fixture
def format_1(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))


def test_a_format_1_fit_decodes_as_it_did(format_1, capsys):
    flags = "--cache=cache", "--precision=float32"
    assert (
        run_cli(capsys, "decode", "fit", "run-0.npz", *flags)[1] == Path("decode.tsv").read_text()
    )


def test_a_format_1_fit_audits_as_it_did(format_1, capsys):
    before = json.loads(Path("audit.json").read_text())
    now = json.loads(run_cli(capsys, "audit", "fit/predictions.npz", "--json")[1])
    del before["notes"]
    assert {key: now[key] for key in before} == pytest.approx(before)


def test_a_format_1_fit_reports_its_table_1_and_marks_its_verdict_as_older(format_1):
    before = Path("report.md").read_text("utf-8").partition("### Table 1")[2]
    ours = re.findall(r"\| (\S+) \(", re.search(r"\| L0, TF .*", before)[0])
    now = page.write(Path("fit")).read_text("utf-8")
    row = re.search(r"\| L0, TF .*", now.partition("### Table 1")[2])[0]
    assert len(ours) == 4
    assert all(value in row for value in ours)
    assert "older rule" in now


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


def test_a_key_is_blind_to_wording_and_sees_the_verdict(project, tmp_path):
    before = project()
    edit(tmp_path / "study/data/words.py", "use 1 or 0", "write 1 or 0")
    edit(tmp_path / "silentread.py", "§2.4", "Section 2.4")
    edit(tmp_path / "dsi24.py", "timeout_s: float = 5", "timeout_s: float = 6")
    assert project() == before
    edit(tmp_path / "study/evidence/verdict.py", "> 0", "> 0.5")
    assert project() != before


def test_an_edit_to_a_running_program_never_files_its_results_under_the_new_code(project):
    swap = "from pathlib import Path; p = Path('silentread.py'); "
    swap += "p.write_text(p.read_text().replace('nn.{}(', 'nn.{}('))"
    before = project()
    assert project(before_key=swap.format("ELU", "ReLU")) == before
    assert project(before_fit="import silentread; " + swap.format("ReLU", "ELU")) != before
