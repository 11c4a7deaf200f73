"""A verdict, its ladder and the paper's gains, as tables and plain sentences."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Mapping

from study import text
from study.evidence.audit import Audit, Comparison
from study.evidence.ladder import RUNGS, rungs_shown
from study.evidence.verdict import OWN

Scores = Mapping[str, float]
MEANINGS = {
    "word": "The predictions tell words apart by more than their timing, their neighbours and "
    "their length.",
    "length": "The predictions know something of the word itself, but nothing is shown beyond its "
    "length.",
    "context": "The predictions match their words, but nothing is shown beyond what time and the "
    "neighbouring words explain.",
    "passage": "The predictions tell which run a trial is from, but not which of its words.",
    "nothing": "Nothing is shown, about words or about passages.",
}
RUNG_NAMES = dict(
    zip(
        RUNGS,
        ("within a run", "beyond time", "beyond neighbours", "beyond length", "beyond frequency"),
        strict=True,
    )
)
RULES_OUT = dict(
    zip(
        RUNGS,
        (
            "knowing only the passage or the person",
            "slow drift, and blocks of like words",
            "the place in the sentence, and nearby words",
            "the word's length",
            "most of its frequency, capital and punctuation",
        ),
        strict=True,
    )
)
DPRIME = (
    "d′ is how many standard deviations the true word's match stands above other words'. A rung is "
    "shown if those above it are, and its 95% interval lies above 5% of the one before."
)
GAINS = {  # a key of the scores, and its line in the table
    "within_run": "within-run gain, pp",
    "length_matched": "  length-matched",
    "within_run_rare": "  rare words",
    "within_run_mid": "  mid-frequency words",
    "within_run_frequent": "  frequent words",
    "position_only": "  from position only",
    "preceding_eeg": "  from preceding EEG",
    "preceding_eeg_exact": "    exact probe",
    "current_trial": "  from the current trial",
    "current_trial_exact": "    exact probe",
    "position_corrected": "  position-corrected",
    "selection_free": "selection-free within-run gain, pp",
    "selection_free_length_matched": "  length-matched",
    "overall": "overall gain, pp",
    "context_tracking": "  context-tracking",
    "context_independent": "  context-independent",
    "within_run_top10": "within-run top-10 accuracy, %",
    "within_run_chance": "  by chance",
    "frequency_only": "  naming the ten commonest words, no EEG",
}
PROBES = ("position_", "preceding_eeg", "current_trial")  # how their keys start


def paragraphs(*parts: str) -> str:
    """Prose is wrapped for a terminal, and tables stay as they are."""
    wrapped = [part if part.startswith("|") else textwrap.fill(part, 96) for part in parts if part]
    return "\n\n".join(wrapped)


def verdict_line(verdict: str, simulated: bool, whose: str = "Verdict") -> str:
    return f"{whose}{' on simulated EEG' if simulated else ''}: {verdict}. {MEANINGS[verdict]}"


def rung(scores: Scores, key: str) -> str:
    """One rung's d′ with its interval, starred if it is shown."""
    star = " *" if key in RUNGS[: rungs_shown(scores)] else ""
    return text.interval(scores, key, digits=3) + star


def ladder_table(columns: Mapping[str, Scores]) -> str:
    rows = [
        [RUNG_NAMES[key], *(rung(scores, key) for scores in columns.values()), RULES_OUT[key]]
        for key in RUNGS
    ]
    return text.table(["d′ (* shown)", *columns, "which rules out"], rows)


def own_eeg(scores: Scores) -> dict[str, float]:
    """For a sequence model, the ladder of what a trial's own EEG adds. Otherwise it is empty."""
    return {key.removeprefix(OWN): x for key, x in scores.items() if key.startswith(OWN)}


def gains_table(columns: Mapping[str, Scores], with_probes: bool) -> str:
    rows = []
    for key, label in GAINS.items():
        cells = [text.interval(scores, key) if key in scores else "" for scores in columns.values()]
        if any(cells) and (with_probes or not key.startswith(PROBES)):
            rows.append([label, *cells])
    return text.table(["the paper's gains", *columns], rows)


def gain_notes(scores: Scores) -> str:
    sentences = ["Gains are in percentage points (pp), and depend on the temperature."]
    if math.isnan(scores["within_run_low"]):
        sentences.append("A single scored run gives them no interval.")
    if scores.get("position_only_low", 0) > 0:
        sentences.append("Position alone earns a gain too.")
    if scores["frequency_only"] > scores["within_run_top10"]:
        sentences.append("A guess with no EEG has a higher top-10 accuracy, so do not quote that.")
    return " ".join(sentences)


def describe_audit(found: Audit) -> str:
    ladders = {"value [95% interval]": found.scores}
    if own_eeg(found.scores):
        ladders["from the trial's own EEG"] = own_eeg(found.scores)
    return paragraphs(
        verdict_line(found.verdict, found.simulated),
        ladder_table(ladders),
        DPRIME,
        gains_table({"value [95% interval]": found.scores}, with_probes=False),
        gain_notes(found.scores),
        *found.notes,
    )


def describe_comparison(found: Comparison, name_a: str, name_b: str) -> str:
    sentences = ["On simulated EEG:"] if found.simulated else []
    for key, where in ((RUNGS[0], "By d′"), (RUNGS[3], "Beyond length")):
        better = found.better(key)
        claim = "neither is shown to be better" if better == "neither" else f"{better} is better"
        sentences.append(f"{where}, {claim}: A − B is {text.interval(found.difference, key, 3)}.")
    ladders = found.a, found.b, found.difference
    rows = [[RUNG_NAMES[key], *(text.interval(x, key, 3) for x in ladders)] for key in RUNGS]
    table = text.table(["d′ [95% interval]", "A", "B", "A − B, paired"], rows)
    names = f"A is {text.printable(name_a)}\nB is {text.printable(name_b)}"
    return f"{paragraphs(' '.join(sentences), table)}\n\n{names}"
