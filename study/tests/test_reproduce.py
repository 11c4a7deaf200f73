"""`silentread reproduce`."""

import os
import re
from pathlib import Path

import pytest

from study import cli, reproduce
from study.decoders.results import CELLS, find_results
from study.report import page


@pytest.fixture(scope="session")
def reproduced(tmp_path_factory, quick):
    out = tmp_path_factory.mktemp("reproduced")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reproduce, "RUNS", 10)
        patch.setattr(page, "find_spec", lambda name: None)
        assert cli.main(["reproduce", "--out", str(out), *quick]) == 0
    return out


def test_reproduce_writes_its_tables_without_matplotlib(reproduced):
    report = (reproduced / "report.md").read_text("utf-8")
    assert len(find_results(reproduced)) == 13
    assert "Figures need matplotlib" in report
    headings = re.findall("^### .*", report, re.M)
    assert all(heading.endswith("(simulated)") for heading in headings)
    assert "Not run.\n" not in report.split("Table 6b")[0]
    assert all(
        part in report
        for part in (
            "(7.5 ± 2.0)",
            "L0, linear",
            "only length: L0",
            "locks do alike (within 1 pp): **not tested**",
        )
    )


@pytest.mark.skipif(
    "SILENTREAD_RESULTS" not in os.environ, reason="needs `make reproduce`'s folder"
)
def test_the_default_reproduction_finds_each_signal_and_no_other():
    results = find_results(Path(os.environ["SILENTREAD_RESULTS"]))
    found = {r.title: r.scores | {"linear": r.linear} for r in results.values()}
    assert all(found[str(cell)]["within_run"] >= 3 for cell in CELLS)
    word, length, nothing = (found[f"{k}L0, no TF"] for k in ("", "only length: ", "no signal: "))
    assert word["selection_free_length_matched"] > 1
    assert word["selection_free_length_matched_low"] > 0
    assert 4 < length["selection_free"] < 8
    assert length["selection_free_length_matched"] < 1
    assert abs(nothing["within_run"]) < 1
    passage = found["only the passage: L20, TF"]
    assert passage["position_only"] > 1 > abs(passage["current_trial"])
    assert passage["linear"]["context_tracking"] > 1 > abs(passage["linear"]["within_run"])


@pytest.mark.parametrize("flag", ["--layer=20", "--transformer"])
def test_reproduce_refuses_the_settings_that_it_varies_itself(flag):
    with pytest.raises(SystemExit):
        cli.main(["reproduce", flag])
