"""Scores as tables and plain sentences, for the terminal and for Markdown alike."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from study import text
from study.decoders.results import Record, Result
from study.evidence.audit import Scores
from study.evidence.ladder import COLUMNS, FLOOR, IN_BLOCKS, NEW_WORDS, OWN, RUNGS, shown_rungs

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
HELD_OUT = {
    "text": "whole runs, whose text was not trained on",
    "group": "whole people or groups",
    "sentence": "sentences, the same for everyone, since whole runs share text, are too few, or "
    "are all that a person has",
    "stretch": "stretches of up to 50 consecutive words from everyone, since the text has too few "
    "sentences or pauses",
    "item": "items, the same for everyone",
}
GAINS = {  # a key of the scores, and its line in the table
    "within_run": "within-run gain, pp",
    "selection_free": "  selection-free",
    "length_matched": "  length-matched",  # this and the next are in formats 1 and 2 only
    "selection_free_length_matched": "  selection-free, length-matched",
    "within_run_rare": "  rare words",
    "within_run_mid": "  mid-frequency words",
    "within_run_frequent": "  frequent words",
    "position_only": "  from position only",
    "preceding_eeg": "  from preceding EEG",
    "current_trial": "  from the current trial",
    "position_corrected": "  position-corrected",
    "overall": "overall gain, pp",
    "context_tracking": "  context-tracking",
    "context_independent": "  context-independent",
    "within_run_top10": "within-run top-10 accuracy, %",
    "within_run_chance": "  by chance",
    "frequency_only": "  naming the ten commonest words, no EEG",
}
LADDER = (
    "d′ is how many standard deviations the true word's match stands above other words', and ± is "
    "half its 95% interval. From left to right, the rungs take away: "
    f"{'; '.join(RUNGS.values())}. A star marks a rung that is shown: those before it are, and its "
    "interval lies above 5% of the one before."
)
GAINS_NOTE = (
    "Gains are in percentage points (pp), with 95% intervals over runs or people. They depend on "
    "the temperature, and length or context alone can earn one, so the verdict rests on the ladder."
)


def paragraphs(*parts: str) -> str:
    """Prose is wrapped for a terminal, and tables stay as they are."""
    wrapped = [part if part.startswith("|") else textwrap.fill(part, 96) for part in parts if part]
    return "\n\n".join(wrapped)


def marked(title: str, simulated: bool) -> str:
    """A table's or a figure's title. It says if the EEG is simulated, in case it is seen alone."""
    return f"{title} (simulated)" if simulated else title


def averaged(fits: Sequence[Scores]) -> Scores:
    """The scores that several fits all have: their mean, their `_sd`, and the commonest verdict."""
    if len(fits) == 1:
        return fits[0]
    found: Scores = {}
    for key in set(fits[0]).intersection(*fits):
        values = [scores[key] for scores in fits]
        if key == "verdict":
            found[key] = max(values, key=values.count)
            found["label"] = f"{found[key]} in {values.count(found[key])} of {len(values)}"
        else:
            found |= {key: np.mean(values), f"{key}_sd": np.std(values, ddof=1)}
    return found


def margin(scores: Scores, key: str) -> float:
    """The SD of a mean over fits, or else half the 95% interval."""
    value = scores.get(key, math.nan)
    return scores.get(f"{key}_sd", scores.get(f"{key}_high", math.nan) - value)


def part(scores: Scores, prefix: str) -> Scores:
    """The scores whose keys start so, as a ladder of their own."""
    return {key.removeprefix(prefix): x for key, x in scores.items() if key.startswith(prefix)}


# The ladder: one table, and one paragraph


def rung_name(key: str) -> str:
    return key.removeprefix("dprime").replace("_", " ").strip() or "within a run"


def shown(scores: Scores) -> list[str]:
    """The rungs that get a star. A verdict may have asked more of them than their own interval."""
    length = list(RUNGS).index("dprime_beyond_length")
    neighbours = list(RUNGS).index("dprime_beyond_neighbours")
    most = {"word": len(RUNGS), "length": length, "context": neighbours}
    allowed = most.get(scores.get("verdict", "word"), 0)
    rungs = shown_rungs(scores)[:allowed]
    if len(rungs) == len(RUNGS):
        floor = FLOOR * scores[rungs[-1]]
        rungs += [key for key in (COLUMNS, NEW_WORDS) if scores.get(f"{key}_low", 0) > floor]
    return rungs


def label(scores: Scores) -> str:
    """The verdict as a table or a figure gives it."""
    return str(scores.get("label", scores.get("verdict", "")))


def cautious(scores: Scores) -> Scores:
    """For one person, or people in general, a lower verdict is more often low power than news."""
    return scores | {"label": "word" if list(RUNGS)[-1] in shown(scores) else "no word shown"}


def both_intervals(scores: Scores, name: str) -> dict[str, Scores]:
    """A ladder's rows: about these recordings, and about people in general if there are several."""
    if "people_dprime" not in scores:  # an earlier release's was about either
        return {name or "all trials": scores}
    rows = {f"{name} in these recordings".strip(): scores}
    if not math.isnan(scores["people_dprime"]):
        people = part(scores, "people_") | {"verdict": scores["verdict"]}
        rows[f"{name} in people in general".strip()] = cautious(people)
    return rows


def ladder_table(rows: Mapping[str, Scores]) -> str:
    """A row for each decoder or person. An earlier release's scores may have another rung."""
    keys = list(RUNGS)
    for key in (COLUMNS, NEW_WORDS, "dprime_beyond_frequency"):
        if not all(math.isnan(scores.get(key, math.nan)) for scores in rows.values()):
            keys.append(key)
    lines = []
    for name, scores in rows.items():
        verdict = label(scores)
        line = [name, verdict if "dprime" in scores or not verdict else f"{verdict} (older rule)"]
        for key in keys:
            value = f"{text.number(scores.get(key), 3)} ±{text.number(margin(scores, key), 3)}"
            line.append(value.removesuffix(" ±n/a") + ("*" if key in shown(scores) else ""))
        lines.append(line)
    return text.table(["d′", "verdict", *map(rung_name, keys)], lines)


def _untested(scores: Scores) -> str:
    if scores.get("block_correlation", 0) > IN_BLOCKS:
        return (
            "The rungs below time were not tested: in what the decoder has found, consecutive "
            "words are alike, as in blocks, and that cannot be told from a state of the block."
        )
    if math.isnan(scores["dprime_beyond_neighbours"]):
        return (
            "A rung marked n/a was not tested: there are too few distinct trials, or the order is "
            "so fixed that the neighbours give each word away."
        )
    if math.isnan(scores["dprime_beyond_length"]):
        return (
            "The last rung was not tested: every word has a length of its own, or there are too "
            "few distinct trials."
        )
    return ""


def _kind_of_knowledge(scores: Scores) -> list[str]:
    """What the two further rows say of a `word`."""
    sentences = []
    if not math.isnan(scores.get(COLUMNS, math.nan)):
        outcome = "holds" if COLUMNS in shown(scores) else "is not shown"
        sentences.append(f"That {outcome} beyond the columns that you named.")
    if scores.get("new_words_share") == 0:
        sentences.append(
            "Every scored word was trained on, so this shows trained words being told apart, and "
            "no more: any fixed response to each, as to its image, would do."
        )
    elif NEW_WORDS in shown(scores):
        sentences.append(
            "It carries over to new words, beyond their letters. Frequency and part of speech "
            "carry over too."
        )
    elif not math.isnan(scores.get(NEW_WORDS, math.nan)):
        sentences.append(
            "It is not shown on new words, beyond their letters, so it could be any fixed response "
            "to each trained word, as to its image."
        )
    elif scores.get("new_words_share", 0) > 0:
        sentences.append(
            "The new words are too few, or too alike, to test whether it carries over to them."
        )
    return sentences


def verdict_paragraph(scores: Scores, simulated: bool, whose: str = "Verdict") -> str:
    verdict = scores["verdict"]
    sentences = [f"{whose}{' on simulated EEG' if simulated else ''}: {verdict}."]
    if "dprime" not in scores:
        return (
            f"{sentences[0]} That is by the older rule, the length-matched gain, which drift or "
            "neighbouring words can pass. Fit again for a ladder."
        )
    sentences.append(MEANINGS[verdict])
    sentences += _kind_of_knowledge(scores) if verdict == "word" else [_untested(scores)]
    people = part(scores, "people_")
    if verdict == "word" and people:
        outcome = "shown" if len(shown_rungs(people)) == len(RUNGS) else "not shown"
        if math.isnan(people["dprime"]):
            outcome = "not tested, which takes two people or more"
        sentences.append(
            f"The verdict is about these recordings; in people in general it is {outcome}."
        )
    if len(shown(scores)) < len(shown_rungs(scores)):
        sentences.append("A transformer's verdict also needs each rung from the trial's own EEG.")
    if scores.get("over_linear_dprime_high", 0) < 0:
        lead = text.interval(scores, "over_linear_dprime", 3)
        sentences.append(f"This network trails the linear decoder: their d′ differs by {lead}.")
    return " ".join(filter(None, sentences))


def held_out(record: Record) -> str:
    sentence = f"Validation held out {HELD_OUT[record.held_out]}."
    if record.validation_read_training_text:
        sentence += " They read the training text: this tests new people, not new text."
    if record.left_out:
        sentence += f" Every trial was rejected in {text.listed(record.left_out)}."
    return sentence


def gains_table(columns: Mapping[str, Scores]) -> str:
    rows = [
        [
            label,
            *(text.interval(scores, key) if key in scores else "" for scores in columns.values()),
        ]
        for key, label in GAINS.items()
    ]
    return text.table(["the paper's gains", *columns], [row for row in rows if any(row[1:])])


# For the terminal


def _decoders(scores: Scores, simulated: bool, others: Mapping[str, Scores], *notes: str) -> str:
    own_eeg = {"  from its own EEG": part(scores, OWN)} if f"{OWN}dprime" in scores else {}
    name = "network" if others else "decoder"
    return paragraphs(
        verdict_paragraph(scores, simulated),
        ladder_table({**both_intervals(scores, name), **own_eeg, **others}),
        LADDER,
        gains_table({name: scores, **others}),
        GAINS_NOTE,
        *notes,
    )


def fit(result: Result, is_new: bool, folder: Path) -> str:
    trials = "simulated trials" if result.simulated else "trials"
    kept = "a model for each fold is" if result.folds else f"epoch {result.epoch} is"
    body = _decoders(
        result.scores,
        result.simulated,
        {"linear": result.linear},
        "The network's gains are read at its best epoch, and its ladder and selection-free gain at "
        "the last. Without a transformer, the gains from position and preceding EEG are zero by "
        f"construction. {text.printable(held_out(result))}",
        f"Channels: {text.printable(' '.join(result.channels))}",
    )
    return (
        f"{'Fitted' if is_new else 'Reused'} {result.title} under the {result.preset} preset, on "
        f"{result.included:,} of {result.presented:,} {trials}; {kept} kept in "
        f"{text.printable(folder)}\n\n{body}"
    )


def audit(found: Scores) -> str:
    return _decoders(found, found["simulated"], {}, *map(text.printable, found["notes"]))


def comparison(found: Scores) -> str:
    sentences = ["On simulated EEG:"] if found["simulated"] else []
    for key, where in (("better", "By d′"), ("better_beyond_length", "Beyond length")):
        claim = "neither is shown to be" if found[key] == "neither" else f"{found[key]} is"
        sentences.append(f"{where}, {claim} better.")
    difference = found["difference"] | {"verdict": ""}  # so that it gets no stars
    ladders = {"A": found["a"], "B": found["b"], "A − B, paired": difference}
    seeds = "A has {} and B {}".format(*(text.count(n, "seed") for n in found["seeds"]))
    basis = f"This rests on the {found['trials']:,} trials that both kept."
    if max(found["seeds"]) > 1:
        basis += f" {seeds}, and ± covers the seeds as well as the trials."
    notes = map(text.printable, found["notes"])
    return paragraphs(" ".join([*sentences, *notes]), ladder_table(ladders), basis, LADDER)
