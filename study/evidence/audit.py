"""Score any decoder's predictions, and say in plain sentences what the numbers support."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import eval as metrics
from study import cache, text
from study.formats import open_npz
from study.text import naming

VERDICTS = {
    "word": "There is a within-run gain that word length does not explain.",
    "length": "There is a within-run gain, but only length is shown: against a null that matches "
    "the lengths of the word and of the word before, its interval includes zero.",
    "passage": "Only the passage is shown: predictions tell which run a trial is from, but not "
    "which of its words.",
    "nothing": "Nothing is shown: no gain in words or passages has an interval above zero.",
}
ASSUMPTIONS = (
    "This assumes, and cannot see, that the text of these trials was held out from training, "
    "that the checkpoint and the settings were not chosen on these trials, and that the decoder "
    "had no positional input. A window that reaches the next word can still leak that word's "
    "length, and so can slow drift leak position where the targets are contextual."
)
CENTRED = (
    "The file has no scale, so predictions and targets were centred first, as regression "
    "decoders need, and scored at 1/0.07."
)
OWN_FIT = (
    "A fit's own checkpoint was chosen on these trials, and its transformer, if any, has "
    "position: the verdict in its result.json allows for both."
)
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


def verdict(
    scores: Mapping[str, Any],
    gain: tuple[str, ...] = ("within_run",),
    matched: str = "length_matched",
) -> str:
    """The strongest claim whose intervals all lie above zero: a key of VERDICTS."""

    def shown(*keys: str) -> bool:
        return all(scores[f"{key}_low"] > 0 for key in keys)

    if shown(*gain):
        return "word" if shown(matched) else "length"
    return "passage" if shown("overall", "context_tracking") else "nothing"


def fit_verdict(scores: Mapping[str, Any]) -> str:
    """A fit is judged selection-free, less what position earns, and needs the trial's own EEG."""
    gain = "selection_free_position_corrected", "current_trial_exact"
    return verdict(scores, gain, "selection_free_length_matched_position_corrected")


def describe(scores: Mapping[str, Any], *notes: str) -> str:
    """The table of scores, the verdict, and any notes."""
    rows = [[label, text.interval(scores, key)] for key, label in ROWS.items() if key in scores]
    if "linear" in scores:
        rows.append(
            ["linear baseline's within-run gain, pp", text.interval(scores["linear"], "within_run")]
        )
        rows.append(["  length-matched", text.interval(scores["linear"], "length_matched")])
    sentences = [VERDICTS[scores["verdict"]]]
    if math.isnan(scores["within_run_low"]):
        sentences.append("A single scored run gives no interval; two or more are needed.")
    if scores.get("position_only_low", 0) > 0:
        sentences.append("Position alone earns a gain too, which this verdict leaves out.")
    if scores["frequency_only"] > scores["within_run_top10"]:
        sentences.append("A guess with no EEG has a higher top-10 accuracy, so quote the gain.")
    paragraphs = [textwrap.fill(p, 96) for p in (" ".join(sentences), *notes) if p]
    value = "simulated" if scores["simulated"] else "value"
    return "\n\n".join([text.table(["", f"{value} [95% interval]"], rows), *paragraphs])


def audit(path: Path) -> dict[str, Any]:
    """Scores, verdict and notes for a file with pred, target, words and run."""
    with naming(path, TypeError):
        file = open_npz(path, ("pred", "target", "words", "run"))
        if "format" in file:
            cache.check_format(path, file["format"].item())
        pred, target = (metrics.matrix(file[name], name) for name in ("pred", "target"))
        notes = [ASSUMPTIONS]
        if centred := "scale" not in file:
            pred, target = (x.double() - x.double().mean(0) for x in (pred, target))
            notes.insert(0, CENTRED)
        elif file["scale"].size != 1:
            raise ValueError(f"scale must be one number, not {file['scale'].shape}")
        if "format" in file:
            notes.append(OWN_FIT)
        given: dict[str, Any] = {name: file[name] for name in ("group", "previous") if name in file}
        scale = 1 / 0.07 if centred else file["scale"].item()
        scores = metrics.score(pred, target, file["words"], file["run"], scale, **given)
    about = {"centred": centred, "simulated": bool(file.get("simulated", False)), "notes": notes}
    return {**scores, "verdict": verdict(scores), **about}
