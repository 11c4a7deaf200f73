"""report.md, from whatever fits a folder holds."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path

from study import cache, claims, compare, sweeps, tables, text
from study.compare import Fits

LEGEND = (
    "Gains are top-10 accuracy less chance, in percentage points (pp). Tables and bars give the "
    "mean ± SD over fits at their best epoch, as the paper does, using only fits that match in "
    "every other setting. A bar of one fit has its 95% interval. The paper's values are means "
    "over its whole grids, from its own participant."
)


def about(study: Fits) -> str:
    """What the numbers are from."""
    first = study[0]
    data = (
        "**Simulated EEG.** These numbers test the pipeline and say nothing about brains: what "
        "the simulator builds in is a check, not a replication."
        if first["simulated"]
        else "Recorded EEG."
    )
    seen = " Held-out groups read the training text." * first["validation_read_training_text"]
    return (
        f"{data} {len(study)} fit{'s' * (len(study) > 1)} under the {first['preset']} preset, of "
        f"{first['config']['epochs']} epochs, on up to {max(r['presented'] for r in study):,} "
        f"words, with targets from {text.escaped(first['config']['llm'])}.{seen}"
    )


def claim_list(study: Fits) -> str:
    return "\n".join(claims.line(claim, study) for claim in claims.CLAIMS)


def chapter(study: Fits, folder: Path, prefix: str) -> list[str]:
    own = {"Table 4": tables.scaling, "Table 5": tables.ablation}
    paper = [own[n](study) if n in own else tables.grouped(n, study) for n in tables.PAPER]
    figures = ['Figures need matplotlib: run `pip install ".[plot]"` in a clone, and report again.']
    if find_spec("matplotlib"):
        from study.figures import draw

        figures = list(draw(study, folder, prefix))
    return [
        about(study),
        "## The paper's claims",
        claim_list(study),
        "Each figure is a gain or a difference of gains, with its 95% interval. Frequency bins, "
        "context tracking and position are read at the best epoch, and the rest selection-free. "
        "Intervals cover the choice of validation runs, not of the training seed.",
        "## Tables",
        LEGEND,
        *paper,
        tables.fractions(study),
        tables.controls(study),
        tables.impostors(study),
        "## Figures",
        *figures,
    ]


def write(folder: Path) -> Path:
    """Fits on other data, or with other code or fixed settings, get a chapter of their own."""
    if not (results := list(sweeps.find_results(folder).values())):
        raise ValueError(f"{folder} holds no result.json; run fit, sweep or reproduce first")
    parts = []
    for i, study in enumerate(compare.studies(results)):
        title = (
            "Silent reading from EEG"
            if i == 0
            else f"Earlier fits, on other data or settings ({i})"
        )
        parts += [f"# {title}", *chapter(study, folder, f"earlier-{i}-" * bool(i))]
    cache.write_text(path := folder / "report.md", "\n\n".join(parts) + "\n")
    sweeps.gather(folder)
    return path
