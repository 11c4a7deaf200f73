"""An analysis as its answer: for the terminal, and as a page with tables and figures."""

from __future__ import annotations

from pathlib import Path

from study import store
from study.decoders.analyses import Analysis
from study.evidence import describe


def for_terminal(analysis: Analysis) -> str:
    return describe.paragraphs(
        describe.verdict_line(analysis.verdict, analysis.simulated),
        describe.ladder_table({"value [95% interval]": analysis.scores}),
    )


def write(analysis: Analysis, folder: Path) -> None:
    store.write_text(folder / "report.md", for_terminal(analysis) + "\n")
