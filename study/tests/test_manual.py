"""The manual's examples and names, and the layout."""

import ast
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from study import cli
from study.decoders.results import Result
from study.tests.helpers import (
    FORMAT_1,
    FORMAT_2,
    PASSAGES,
    ROOT,
    SMOL,
    examples,
)
from test_silentread import export, noise, write

MANUALS = [ROOT / "docs/porting.md", FORMAT_2 / "porting.md"]  # and the last release's


def run_alone(code, folder, files):
    """What the code prints when only these of our files can be imported."""
    for name in files:
        shutil.copy(ROOT / f"{name}.py", folder)
    others = {"dsi24", "llama_embed", "silentread", "eval", "study", "transformers"} - set(files)
    code = f"import sys; sys.modules.update(dict.fromkeys({others}))\n{code}"
    return subprocess.check_output([sys.executable, "-c", code], cwd=folder, text=True).strip()


@pytest.mark.parametrize("manual", [*MANUALS, FORMAT_1 / "porting.md"])
@pytest.mark.parametrize(
    "name, expected",
    [
        ("dsi24", "19 channels, 7 words"),
        ("llama_embed", "torch.Size([4, 32])"),
        ("silentread", "torch.Size([200, 16]) learned: True"),
        ("eval", "above chance: True\nfrom position: 0.0"),
    ],
)
def test_each_method_file_runs_its_example_alone(tmp_path, llama, manual, name, expected):
    write(tmp_path / "run.csv", export(noise(700), 600, np.arange(700) // 50 % 2))
    shutil.copytree(llama, tmp_path / SMOL)  # a folder of that name stands in for the hub
    ours = r"^import (dsi24|llama_embed|silentread|eval|study)$"
    code = next(x for x in examples(manual) if re.findall(ours, x, re.M) == [name])
    assert run_alone(code, tmp_path, [name]) == expected


@pytest.mark.parametrize("manual", MANUALS)
def test_the_method_files_alone_go_from_csv_files_to_gains_and_probes(manual, tmp_path, llama):
    for r, words in enumerate(PASSAGES[:10]):  # simulated: the EEG holds each word's length
        eeg = noise(150 * 102, r)
        eeg[:9, 150:-150] += np.repeat([8 * np.log(len(word) / 4) for word in words[:100]], 150)
        trigger = np.pad(np.arange(150 * 100) % 150 < 10, 150)
        write(tmp_path / f"data/{r}.csv", export(eeg, 300, trigger))
        write(tmp_path / f"data/{r}.txt", words[:100])
    shutil.copytree(llama, tmp_path / SMOL)
    files = ["dsi24", "llama_embed", "silentread", "eval"]
    printed = run_alone(examples(manual)[0], tmp_path, files)
    gains = {name: float(value) for name, value in re.findall(r"(\w+): (\S+) pp", printed)}
    assert list(gains) == [
        "within_run",
        "overall",
        "context_tracking",
        "position_only",
        "current_trial",
    ]
    assert gains["current_trial"] > abs(gains["position_only"])


@pytest.mark.parametrize("manual", MANUALS)
def test_the_ladder_runs_its_example_with_eval_alone(manual, tmp_path):
    shutil.copy(ROOT / "study/evidence/ladder.py", tmp_path)
    code = next(x for x in examples(manual) if "import ladder" in x)
    assert run_alone(code, tmp_path, ["eval"]) == "dprime True\ndprime_beyond_length False"


def test_every_link_in_the_manual_leads_to_a_file_and_a_heading():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\(([\w./]+)#?([\w-]*)\)", page.read_text("utf-8")):
            content = (page.parent / name).read_bytes().decode(errors="replace")
            headings = re.findall(r"^#+ (.*)", content.lower().replace("`", ""), re.M)
            assert anchor in ["", *(heading.replace(" ", "-") for heading in headings)], page


@pytest.mark.parametrize("manual", MANUALS)
def test_the_example_of_the_python_interface(
    manual, tmp_path, simulated, llama, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    shutil.copytree(llama, SMOL)
    shutil.copytree(simulated, "my-data")
    exec(next(x for x in examples(manual) if "import study" in x), {})
    runs, verdict, best, same = capsys.readouterr().out.splitlines()
    assert runs == "10 runs"
    assert verdict == Result.read(Path("my-fit/result.json")).scores["verdict"]
    assert len(best.split()) == 10
    assert same == "True"


def test_help_imports_nothing_heavy():
    code = "import sys, study.cli; study.cli.parser_for('').format_help(); print(*sys.modules)"
    assert "numpy" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_every_command_has_its_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([name, "--help"])
    assert f"silentread {name}" in capsys.readouterr().out


def test_every_name_in_the_map_exists():
    manual = (ROOT / "docs/paper.md").read_text("utf-8")
    found = re.findall(r"`((?:dsi24|llama_embed|silentread|eval|study)\.(?!py`)[\w.]+)`", manual)
    assert len(found) > 30
    for name in found:
        assert pkgutil.resolve_name(name) is not None


def imported(path):
    found = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {f"{node.module}.{alias.name}" for alias in node.names}
    return found


WINGS = ["data", "evidence", "decoders", "report"]


@pytest.mark.parametrize("wing", WINGS)
def test_a_wing_imports_only_the_wings_above_it(wing):
    names = set().union(*map(imported, (ROOT / "study" / wing).glob("*.py")))
    used = {name.split(".")[1] for name in names if name.startswith("study.")}
    assert used <= {"store", "text", *WINGS[: WINGS.index(wing) + 1]}


def test_the_method_files_tests_import_nothing_from_study():
    assert not [name for name in imported(ROOT / "test_silentread.py") if name.startswith("study")]


def test_the_benchmarks_import_no_tests():
    names = set().union(*map(imported, (ROOT / "study/bench").glob("*.py")))
    assert not [name for name in names if name.startswith(("test_", "study.tests"))]
