"""report.md, from whatever fits a folder holds."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path

from study import store, text
from study.decoders import sweeps
from study.decoders.results import find_results
from study.report import claims, compare, tables
from study.report.compare import Fits
from study.report.paper import PAPER

SIMULATED = (
    "**Simulated EEG.** These numbers test the pipeline and say nothing about brains: what the "
    "simulator builds in is a check, not a replication."
)
CLAIMS_LEGEND = (
    "Each figure is a gain or a difference of gains, with its 95% interval. Frequency bins, "
    "context tracking and position are read at the best epoch, and the rest selection-free. "
    "Intervals cover the choice of validation runs, not of the training seed."
)
TABLES_LEGEND = (
    "Gains are top-10 accuracy less chance, in percentage points (pp). Tables and bars give the "
    "mean ± SD over fits at their best epoch, as the paper does, using only fits that match in "
    "every other setting. A bar of one fit has its 95% interval. The paper's values are means "
    "over its whole grids, from its own participant."
)
NO_MATPLOTLIB = 'Figures need matplotlib: run `pip install ".[plot]"` in a clone, and report again.'


def about(study: Fits) -> str:
    """What the numbers are from."""
    first = study[0]
    fits = "1 fit" if len(study) == 1 else f"{len(study)} fits"
    most_words = max(fit.presented for fit in study)
    sentences = [
        SIMULATED if first.simulated else "Recorded EEG.",
        f"{fits} under the {first.preset} preset, of {first.config.epochs} epochs, on up to "
        f"{most_words:,} words, with targets from {text.escaped(first.config.llm)}.",
    ]
    if first.validation_read_training_text:
        sentences.append("Held-out groups read the training text.")
    return " ".join(sentences)


def claim_list(study: Fits) -> str:
    return "\n".join(claims.line(claim, study) for claim in claims.CLAIMS)


def _figures(study: Fits, folder: Path, prefix: str) -> list[str]:
    if not find_spec("matplotlib"):
        return [NO_MATPLOTLIB]
    from study.report import figures

    return figures.draw(study, folder, prefix)


def _chapter(title: str, study: Fits, folder: Path, figure_prefix: str) -> list[str]:
    """One study's headings, paragraphs, tables and figures."""
    paper_tables = [tables.paper_table(name, study) for name in PAPER]
    return [
        f"# {title}",
        about(study),
        "## The paper's claims",
        claim_list(study),
        CLAIMS_LEGEND,
        "## Tables",
        TABLES_LEGEND,
        *paper_tables,
        tables.fractions(study),
        tables.controls(study),
        tables.impostors(study),
        "## Figures",
        *_figures(study, folder, figure_prefix),
    ]


def write(folder: Path) -> Path:
    """Write report.md, its figures and results.csv. Returns the path of report.md.

    Fits on other data, or with other code or fixed settings, get a chapter of their own.
    """
    results = list(find_results(folder).values())
    if not results:
        raise ValueError(f"{folder} holds no result.json; run fit, sweep or reproduce first")
    newest, *earlier = compare.studies(results)
    parts = _chapter("Silent reading from EEG", newest, folder, figure_prefix="")
    for number, study in enumerate(earlier, start=1):
        title = f"Earlier fits, on other data or settings ({number})"
        parts += _chapter(title, study, folder, figure_prefix=f"earlier-{number}-")

    path = folder / "report.md"
    store.write_text(path, "\n\n".join(parts) + "\n")
    sweeps.gather(folder)
    return path
