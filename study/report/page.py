"""report.md, from whatever fits a folder holds, and its short form for the terminal."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

from study import store, text
from study.decoders.results import RESULT, Result, cell_of, gather, in_words
from study.decoders.sweep import VARIED
from study.report import describe, figures, paper
from study.report.describe import averaged
from study.report.paper import PAPER, Fits
from study.text import Refusal

THE_PAPER = (
    "Marquardt et al. (2026) recorded 49 hours of EEG from one person who read 240,000 words, one "
    "at a time. Their network put the right word among its top ten guesses more often than chance, "
    "even among the words of one passage. This within-run gain held for rare words too, and kept "
    "growing with more data. They call visual word form their most important caveat, and none of "
    "their controls for it decisive. The ladder below adds to those controls, and cannot settle "
    "it either."
)
GLOSSARY = """\
- **Run**: one passage, read without a break. A **trial** is one word's EEG. A **fit** is one \
trained network, and an **epoch** one pass over its training data.
- **Gain**: top-10 accuracy less chance, which is what the same guesses earn when shuffled. \
**Within-run** picks among one run's words, and **overall** among several runs'. \
**Context-tracking** is the part of the overall gain that knowing the passage earns, and \
**context-independent** the rest. **Selection-free** is at an epoch that the score did not choose.
- **Rare, mid, frequent**: thirds of the distinct words. A window's **lock** ties it to the word's \
onset or offset, and **jitter** shifts it at random.
- **L0** predicts a language model's embedding of the word alone, and **L20** of the word in its \
context. **TF** adds a transformer over earlier trials.
- **Position probes** split a transformer's gain among the word's place in the run, earlier EEG \
and the trial's own. **Position-corrected** is the gain less the first. Without a transformer the \
first two are zero by construction. A **dispersion** above zero says that the probe works.
- **Verdict**: `word` (more than length), `length` (only the word's length), `context` (only time \
and neighbours), `passage` (no rung, but a context-tracking gain) or `nothing`.
- **[a, b]** is a 95% interval, without the variation between training seeds. Over several fits, \
**±** is their SD."""


def studies(results: Fits) -> list[list[Result]]:
    """Fits that share their data, code and every setting that no sweep varies, the newest first."""
    found: dict[tuple, list[Result]] = {}
    for fit in sorted(results, key=lambda fit: fit.finished, reverse=True):
        fixed = [value for name, value in asdict(fit.config).items() if name not in VARIED]
        found.setdefault((fit.study, fit.code, fit.preset, *fit.folds, *fixed), []).append(fit)
    return list(found.values())


def _rows(study: Fits, safe: Callable[[object], str]) -> dict[str, Fits]:
    """By name: each cell of `reproduce` or of a sweep, each other fit, and then each impostor."""
    rows: dict[str, Fits] = {}
    for experiment in ("reproduce", "sweep2", "sweep3", "sweep1"):  # the last one speaks for a cell
        fits = [fit for fit in study if fit.experiment == experiment]
        most = max((fit.config.train_fraction for fit in fits), default=1.0)
        cells = paper.by_level(paper.select(fits, train_fraction=most), "cell")
        rows |= {str(cell): own for cell, own in cells.items()}
    own_fits = [fit for fit in study if fit.experiment in ("fit", "pooled")]
    differing = [name for name in VARIED[2:] if len({paper.level(x, name) for x in own_fits}) > 1]
    for fit in reversed(own_fits):
        settings = [f"{name} {in_words(paper.level(fit, name))}" for name in differing]
        rows[safe(", ".join([str(cell_of(fit.config)), *settings]))] = [fit]
    impostors = [fit for fit in study if fit.experiment == "impostor"]
    for fit in sorted(impostors, key=lambda fit: -fit.scores["within_run"]):
        rows[safe(f"impostor, {fit.title}")] = [fit]
    return rows


def _summary(study: Fits, safe: Callable[[object], str]) -> list[str]:
    """What was run, and the ladders."""
    first = study[0]
    sentences = [
        f"{text.count(len(study), 'fit')} of {text.count(first.config.epochs, 'epoch')} under the "
        f"{first.preset} preset, on up to {max(fit.presented for fit in study):,} words, with "
        f"targets from {safe(first.config.llm)}. {safe(describe.held_out(first))}"
    ]
    if first.folds:
        sentences.append(f"A fit pools {len(first.folds)} folds.")
    if first.simulated:
        sentences.append(
            "The EEG is simulated, with known signals planted in it: the numbers test the "
            "pipeline, and say nothing about brains."
        )
    if first.preset == "quick":
        sentences.append("The quick preset is far smaller than the paper's model and training.")
    rows = _rows(study, safe)
    if any(fit.experiment == "impostor" for fit in study):
        sentences.append("An impostor is a simulated participant whose EEG holds no word identity.")
    networks = {name: averaged([fit.scores for fit in fits]) for name, fits in rows.items()}
    name = next(iter(networks))
    return [
        " ".join(sentences),
        describe.verdict_paragraph(networks[name], first.simulated, f"Verdict of {name}"),
        describe.ladder_table(networks),
        describe.LADDER,
    ]


def for_terminal(fits: Fits) -> str:
    """The newest study's findings beside the paper's, and its summary."""
    study = studies(fits)[0]
    return describe.paragraphs(*paper.findings(study), *_summary(study, text.printable))


def _chapter(study: Fits, folder: Path, prefix: str) -> list[str]:
    """One study's paragraphs, tables and figures. Some are empty."""
    rows = _rows(study, text.escaped)
    networks = {name: averaged([fit.scores for fit in fits]) for name, fits in rows.items()}
    linear = {name: averaged([fit.linear for fit in fits]) for name, fits in rows.items()}
    drawn = dict(zip(_rows(study, text.printable), networks.values(), strict=True))
    simulated = study[0].simulated
    overview = figures.draw(
        folder / "figures" / f"{prefix}summary",
        describe.marked("The paper's metric, the ladder and the verdict", simulated),
        "Blue rungs are shown. Error bars are 95% intervals, or ± SD over several fits.",
        partial(figures.ladders, rows=drawn, gain="position_corrected"),
    )
    findings = paper.findings(study)
    parts = [
        *findings,
        THE_PAPER if findings else "",
        f"## {describe.marked('Words, or look-alikes?', simulated)}",
        *_summary(study, text.escaped),
        overview,
        f"### {describe.marked('The linear decoder, on the same trials', simulated)}",
        describe.ladder_table(linear),
        f"### {describe.marked('Gains, with controls', simulated)}",
        describe.gains_table(networks),
        describe.GAINS_NOTE,
    ]
    published = {name: paper.table(name, study) for name in PAPER["tables"]}
    published |= {name: paper.figure(name, study, folder, prefix) for name in PAPER["figures"]}
    missing = [name for name, markdown in published.items() if not markdown]
    if len(missing) == len(published):  # someone's own fits
        return parts
    return [
        *parts,
        "## The paper's tables and figures",
        "Numbered as in the paper. Gains are in pp, at each fit's best epoch, and means are over "
        "fits that match in every other setting. The paper's values are on its own participant. "
        "Its means over a sweep include settings that lower the gain, such as jitter, so a single "
        "fit should be compared with the opening table.",
        *published.values(),
        f"Not run, for want of `make sweeps`: {', '.join(missing)}." if missing else "",
    ]


def write(folder: Path) -> Path:
    """Write report.md, its figures and results.csv. Returns the path of report.md."""
    results = gather(folder) if any(folder.rglob(RESULT)) else []
    if not results:
        raise Refusal(f"{folder} holds no {RESULT}; run fit, sweep or reproduce first")
    newest, *earlier = studies(results)
    parts = ["# Silent reading from EEG", *_chapter(newest, folder, "")]
    for number, study in enumerate(earlier, start=1):
        parts.append(f"# Earlier fits, on other data or settings ({number})")
        parts += _chapter(study, folder, f"earlier-{number}-")
    parts += ["## Glossary", GLOSSARY]
    store.write_text(folder / "report.md", "\n\n".join(part for part in parts if part) + "\n")
    return folder / "report.md"
