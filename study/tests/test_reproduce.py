"""`silentread reproduce`."""

import os
from pathlib import Path

import pytest

from study import cli, reproduce
from study.decoders.results import CELLS, find_results
from study.report import figures


@pytest.fixture(scope="session")
def reproduced(tmp_path_factory, quick):
    out = tmp_path_factory.mktemp("reproduced")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reproduce, "RUNS", 10)
        patch.setattr(figures, "find_spec", lambda name: None)
        assert cli.main(["reproduce", "--out", str(out), *quick]) == 0
    return out


def test_reproduce_writes_its_tables_without_matplotlib(reproduced):
    report = (reproduced / "report.md").read_text("utf-8")
    assert len(find_results(reproduced)) == 16
    assert "matplotlib" in report
    assert "### Table 1" in report


@pytest.mark.skipif(
    "SILENTREAD_RESULTS" not in os.environ, reason="needs `make reproduce`'s folder"
)
def test_the_default_reproduction_finds_each_signal_and_no_other():
    fits = {r.title: r for r in find_results(Path(os.environ["SILENTREAD_RESULTS"])).values()}
    length = fits["only length: L0, no TF"]
    passage = fits["only the passage: L20, TF"]
    assert [fits[str(cell)].scores["verdict"] for cell in CELLS] == ["word"] * 4
    assert length.scores["within_run"] > 4
    assert (length.scores["verdict"], length.linear["verdict"]) == ("length", "length")
    assert fits["no signal: L0, no TF"].scores["verdict"] == "nothing"
    assert passage.scores["position_only"] > 1 > abs(passage.scores["current_trial"])
    assert passage.scores["verdict"] in ("context", "passage")


@pytest.mark.parametrize("flag", ["--layer=20", "--transformer"])
def test_reproduce_refuses_the_settings_that_it_varies_itself(flag):
    with pytest.raises(SystemExit):
        cli.main(["reproduce", flag])
