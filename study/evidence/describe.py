"""Scores and their verdict, as a table and plain sentences."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Mapping, Sequence

from study import text

VERDICTS = {
    "word": "There is a within-run gain that word length does not explain.",
    "length": "There is a within-run gain, but only length is shown: against a null that matches "
    "the lengths of the word and of the word before, its interval includes zero.",
    "passage": "Only the passage is shown: predictions tell which run a trial is from, but not "
    "which of its words.",
    "nothing": "Nothing is shown: no gain in words or passages has an interval above zero.",
}
ROWS = {  # a key of the scores, and its line in the table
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


def describe(
    scores: Mapping[str, float],
    verdict: str,
    simulated: bool,
    notes: Sequence[str],
    linear: Mapping[str, float] | None = None,
) -> str:
    """The table of scores, the verdict, and any notes."""
    rows = [[label, text.interval(scores, key)] for key, label in ROWS.items() if key in scores]
    if linear:
        rows.append(["linear baseline's within-run gain, pp", text.interval(linear, "within_run")])
        rows.append(["  length-matched", text.interval(linear, "length_matched")])
    sentences = [VERDICTS[verdict]]
    if math.isnan(scores["within_run_low"]):
        sentences.append("A single scored run gives no interval; two or more are needed.")
    if scores.get("position_only_low", 0) > 0:
        sentences.append("Position alone earns a gain too, which this verdict leaves out.")
    if scores["frequency_only"] > scores["within_run_top10"]:
        sentences.append("A guess with no EEG has a higher top-10 accuracy, so quote the gain.")
    paragraphs = [textwrap.fill(p, 96) for p in (" ".join(sentences), *notes)]
    value = "simulated" if simulated else "value"
    return "\n\n".join([text.table(["", f"{value} [95% interval]"], rows), *paragraphs])
