"""One fit's result, for the terminal."""

from __future__ import annotations

from pathlib import Path

from study import text
from study.decoders.results import OVER_LINEAR, Result
from study.evidence import describe
from study.evidence.ladder import RUNGS
from study.evidence.verdict import VERDICTS

SEEN_TEXT = "The held-out groups read the training text: this tests new people, not new text."
SPLITS = {
    "sentence": "Whole runs could not be held out, because they share text or are too few, so the "
    "split is by sentence.",
    "item": "The split is by item.",
}
NO_PROBES = (
    "With no transformer the paper's position probes are zero by construction, and are left out. "
    "Only the ladder tests for time and position."
)


def _against_linear(result: Result) -> str:
    assert result.linear_verdict is not None
    sentences = [f"The linear decoder's verdict: {result.linear_verdict}."]
    if result.linear_verdict != result.verdict:
        sentences.append(describe.MEANINGS[result.linear_verdict])
    behind = [key for key in RUNGS[:4] if result.scores[f"{OVER_LINEAR}{key}_high"] < 0]
    if behind or VERDICTS.index(result.linear_verdict) > VERDICTS.index(result.verdict):
        key = behind[-1] if behind else RUNGS[0]
        lead = text.interval(result.scores, OVER_LINEAR + key, digits=3)
        sentences.append(
            f"The network trails the linear decoder: its d′ {describe.RUNG_NAMES[key]} differs by "
            f"{lead}. `silentread analyse` runs that decoder alone, on all folds."
        )
    return " ".join(sentences)


def _notes(result: Result) -> str:
    notes = [SPLITS.get(result.held_out, "")]
    if result.validation_read_training_text:
        notes.append(SEEN_TEXT)
    units = len(set(result.history[0]["runs"]["unit"]))
    if 1 < units < 5:
        notes.append(f"The gains' intervals rest on only {units} runs or groups, so they are wide.")
    if not result.config.transformer:
        notes.append(NO_PROBES)
    return " ".join(note for note in notes if note)


def describe_fit(result: Result, is_new: bool, folder: Path) -> str:
    both = {"network": result.scores, "linear": result.linear}
    ladders = dict(both)
    if describe.own_eeg(result.scores):
        ladders["network, from own EEG"] = describe.own_eeg(result.scores)
    trials = "simulated trials" if result.simulated else "trials"
    kept = "a model for each fold is" if result.folds else f"epoch {result.epoch} is"
    body = describe.paragraphs(
        describe.verdict_line(result.verdict, result.simulated, "The network's verdict"),
        _against_linear(result),
        describe.ladder_table(ladders),
        f"{describe.DPRIME} The ladder is read at the last epoch, and the gains at the best.",
        describe.gains_table(both, with_probes=result.config.transformer),
        f"{describe.gain_notes(result.scores)} {_notes(result)}",
        f"Channels: {text.printable(' '.join(result.config.channels))}",
    )
    return (
        f"{'Fitted' if is_new else 'Reused'} {result.title} under the {result.preset} preset, on "
        f"{result.included:,} of {result.presented:,} {trials}; {kept} kept in "
        f"{text.printable(folder)}\n\n{body}"
    )
