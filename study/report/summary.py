"""One fit's result, for the terminal."""

from __future__ import annotations

from pathlib import Path

from study import text
from study.decoders.results import Result
from study.evidence.describe import describe

SEEN_TEXT = "The held-out groups read the training text: this tests new people, not new text."


def describe_fit(result: Result, is_new: bool, folder: Path) -> str:
    notes = []
    if result.validation_read_training_text:
        notes.append(SEEN_TEXT)
    units = len(set(result.history[0]["runs"]["unit"]))
    if 1 < units < 5:
        notes.append(
            f"The intervals rest on only {units} validation runs or groups, so they are wide."
        )
    trials = "simulated trials" if result.simulated else "trials"
    heading = (
        f"{'Fitted' if is_new else 'Reused'} {result.title} under the {result.preset} preset, on "
        f"{result.included:,} of {result.presented:,} {trials}; epoch {result.epoch} is kept in "
        f"{text.printable(folder)}\nChannels: {text.printable(' '.join(result.config.channels))}"
    )
    body = describe(result.scores, result.verdict, result.simulated, notes, result.linear)
    return f"{heading}\n\n{body}"
