"""report.md, from whatever fits a folder holds, and its short form for the terminal."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path

from study import store, text
from study.decoders import sweeps
from study.decoders.results import find_results
from study.evidence import describe
from study.report import claims, compare, opening, tables, verdicts
from study.report.compare import Fits
from study.report.markup import NO_MATPLOTLIB, joined, listed

CLAIMS_LEGEND = (
    "A claim is seen if its whole 95% interval agrees with it; with several fits, if most of "
    "theirs do. A difference must also exceed what seeds differ by: this study's own, or else "
    f"{claims.SEEDS_DIFFER_PP} pp, as measured under the quick preset. A claim that words are "
    "decodable must also hold beyond their length, which its figure does not show. Within-run "
    "figures for all words are selection-free here, so they differ a little from the tables'."
)
ONLY_A_CHECK = "On simulated EEG, a claim that is seen checks the pipeline, and replicates nothing."
TABLES_LEGEND = (
    "Numbered as in the paper. Gains are in pp, at each fit's best epoch, and means are over fits "
    "that match in every other setting. The paper's values are on its own participant. They are "
    "means over a whole sweep of settings, and so differ from table to table."
)
TERMINAL_LEGEND = (
    "L0 and L20 are the language model's layers that give the targets, and TF is a transformer. "
    "Gains are in pp. The report has the intervals, each claim, and a glossary."
)


def for_terminal(fits: Fits) -> str:
    """The newest study's summary, its verdicts and ladders, and Table 1."""
    study = compare.studies(fits)[0]
    parts = [f"{lead}: {words}" for lead, words in opening.summary(study, text.printable).items()]
    for section in (verdicts.ladders(study, brief=True), tables.grouped("Table 1", study)):
        parts += section.removeprefix("### ").split("\n\n")
    return describe.paragraphs(*parts, TERMINAL_LEGEND)


def _figures(study: Fits, folder: Path, prefix: str) -> tuple[str, dict[str, str]]:
    """The Markdown of the opening figure, and of the paper's figures by name."""
    if not find_spec("matplotlib"):
        return NO_MATPLOTLIB, {}
    from study.report import figures, overview

    return overview.draw(study, folder, prefix), figures.draw(study, folder, prefix)


def _not_run(study: Fits, parts: dict[str, str]) -> str:
    """One line, for the tables and figures that are empty and the sweeps that are missing."""
    missing = [name for name, markdown in parts.items() if not markdown]
    numbers = [str(sweep) for sweep in sweeps.GRIDS if not compare.has_sweep(study, sweep)]
    if numbers:
        missing.append(f"the supplement's tables, which need `silentread sweep` {listed(numbers)}")
    return f"Not run: {'; '.join(missing)}." if missing else ""


def _chapter(study: Fits, folder: Path, figure_prefix: str, glossary: list[str]) -> list[str]:
    """One study's paragraphs, tables and figures. Some are empty."""
    summary = opening.summary(study, text.escaped)
    overview, paper_figures = _figures(study, folder, figure_prefix)
    paper_tables = tables.paper_tables(study)
    return [
        *(f"**{lead}.** {words}" for lead, words in summary.items()),
        overview,
        *glossary,
        "## Words, or look-alikes?",
        verdicts.ladders(study),
        verdicts.controls(study),
        "## The paper's claims",
        joined(CLAIMS_LEGEND, ONLY_A_CHECK if study[0].simulated else ""),
        claims.table(study),
        "## The paper's tables and figures",
        TABLES_LEGEND,
        *paper_tables.values(),
        *paper_figures.values(),
        _not_run(study, paper_tables | paper_figures),
    ]


def write(folder: Path) -> Path:
    """Write report.md, its figures and results.csv. Returns the path of report.md.

    Fits on other data, or with other code or fixed settings, get a chapter of their own.
    """
    results = list(find_results(folder).values())
    if not results:
        raise ValueError(f"{folder} holds no result.json; run fit, sweep or reproduce first")
    newest, *earlier = compare.studies(results)
    parts = ["# Silent reading from EEG", f"**The paper.** {opening.THE_PAPER}"]
    parts += _chapter(newest, folder, "", glossary=["## Glossary", opening.GLOSSARY])
    for number, study in enumerate(earlier, start=1):
        parts.append(f"# Earlier fits, on other data or settings ({number})")
        parts += _chapter(study, folder, f"earlier-{number}-", glossary=[])

    path = folder / "report.md"
    store.write_text(path, "\n\n".join(part for part in parts if part) + "\n")
    sweeps.gather(folder)
    return path
