"""An analysis's five questions, each answered in sentences that claim no more than is shown.

A time or a channel is named only if the rung is shown both overall and at that point.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from study import text
from study.decoders.analyses import Analysis
from study.decoders.results import Scores
from study.evidence import describe
from study.evidence.ladder import RUNGS, rungs_shown
from study.evidence.verdict import VERDICTS, verdict
from study.report.markup import Safe, joined, listed
from study.report.summary import SEEN_TEXT, SPLITS

WITH_LENGTH = "dprime_beyond_neighbours"
WITHOUT_LENGTH = "dprime_beyond_length"
SIDES = {WITH_LENGTH: "with length", WITHOUT_LENGTH: "without length"}
HELD_OUT = {
    "text": "whole runs, whose text was not trained on",
    "group": "whole people or groups",
    "sentence": "its own sentences, from everyone alike",
    "item": "its own items, from everyone alike",
}
TIME_ZERO = {
    "onset": "the word's onset",
    "offset": "the start of the window, which ends at the word's offset",
    "centre": "the start of the window, which is centred on the word",
}
NO_PEOPLE = (
    "The recordings do not tell people apart, so all count as one. To name them, put a BIDS label "
    "such as sub-01 in each recording's name, or add a `group` column to its words file."
)
CHANNELS_NAMED = 3
EARLY_SHARE = 0.2  # of the peak; a point before the onset that reaches it gets a warning
RISE = 0.05  # the share by which the last doubling must raise d′, for the curve to be rising


def is_shown(scores: Scores, key: str) -> bool:
    return key in RUNGS[: rungs_shown(scores)]


def from_length(scores: Scores) -> float:
    return scores[WITH_LENGTH] - scores[WITHOUT_LENGTH]


def about(analysis: Analysis, safe: Safe) -> str:
    """What was analysed, and how."""
    config = analysis.config
    eeg = "simulated EEG" if analysis.simulated else "EEG"
    channels = ", ".join(map(safe, config.channels))
    return joined(
        f"A linear decoder predicted each word's embedding ({safe(config.llm)}, layer "
        f"{config.layer}) from {config.window_s:g} s of {eeg}. It scored {analysis.included:,} of "
        f"{analysis.presented:,} words once each, from {analysis.hours:.2f} hours of recording.",
        SPLITS.get(analysis.held_out, ""),
        f"Each of {analysis.folds} folds held out {HELD_OUT[analysis.held_out]}.",
        SEEN_TEXT if analysis.validation_read_training_text else "",
        f"It used {text.count(len(config.channels), 'channel')}: {channels}.",
    )


def looked_at(analysis: Analysis) -> str:
    counts = [
        text.count(len(analysis.time_course), "time point"),
        text.count(len(analysis.scalp), "channel"),
    ]
    if len(analysis.people) > 1:
        counts.append(f"{len(analysis.people)} people")
    return (
        f"{listed(counts)} were looked at, each with its own 95% interval and no correction for "
        "their number. So one may be shown by chance, and the d′ at a peak runs high."
    )


# Are words decodable?


def gain(analysis: Analysis) -> str:
    if "within_run" not in analysis.scores:
        return "The runs have too few distinct words for the paper's within-run gain."
    return (
        f"The paper's within-run gain is {text.interval(analysis.scores, 'within_run')} percentage "
        "points of top-10 accuracy over chance. Length or context alone can earn such a gain, so "
        "the verdict rests on the ladder."
    )


def missing_rungs(analysis: Analysis) -> str:
    if not any(math.isnan(analysis.scores[key]) for key in RUNGS):
        return ""
    return "A rung marked n/a was not tested: it needs more trials, or more varied text."


# In whom?


def in_whom(analysis: Analysis, safe: Safe) -> str:
    if not analysis.people:
        return NO_PEOPLE
    sentences = []
    for level in reversed(VERDICTS):
        names = [safe(name) for name, own in analysis.people.items() if verdict(own) == level]
        if len(names) > max(1, len(analysis.people) / 2):
            sentences.append(f'"{level}" for {len(names)} of {len(analysis.people)} people')
        elif names:
            sentences.append(f'"{level}" for {listed(names)}')
    return (
        f"The verdict is {'; '.join(sentences)}. People share one decoder, and each is judged on "
        "their own trials, where a weak signal can be missed."
    )


def people_table(analysis: Analysis, safe: Safe) -> str:
    if not analysis.people:
        return ""
    rows = []
    for name, scores in analysis.people.items():
        rungs = [describe.rung(scores, key) for key in SIDES]
        rows.append([safe(name), verdict(scores), *rungs])
    return text.table(["person", "verdict", *(f"d′ {side}" for side in SIDES.values())], rows)


# When, and where?


def _beyond_length(analysis: Analysis, points: Sequence[Scores]) -> list[int]:
    """The points that show more than length, the strongest first."""
    if not is_shown(analysis.scores, WITHOUT_LENGTH):
        return []
    shown = [i for i, point in enumerate(points) if is_shown(point, WITHOUT_LENGTH)]
    return sorted(shown, key=lambda i: -points[i][WITHOUT_LENGTH])


def _with_length(points: Sequence[Scores]) -> list[int]:
    """The points where taking length away drops d′ out of its interval, the largest drop first."""
    dropped = [
        i
        for i, point in enumerate(points)
        if is_shown(point, WITH_LENGTH) and point[WITHOUT_LENGTH] < point[f"{WITH_LENGTH}_low"]
    ]
    return sorted(dropped, key=lambda i: -from_length(points[i]))


def _span(analysis: Analysis, point: int) -> str:
    start_s, end_s, _ = analysis.time_course[point]
    return f"{start_s:z.2f} to {end_s:z.2f} s"


def _too_early(analysis: Analysis) -> str:
    """A warning, if the word itself is decoded before it appears."""
    shown = [point for point in analysis.time_course if is_shown(point.scores, WITH_LENGTH)]
    early = [point.scores[WITH_LENGTH] for point in shown if point.end_s <= 0]
    if analysis.config.lock != "onset" or not early:
        return ""
    if max(early) < EARLY_SHARE * max(point.scores[WITH_LENGTH] for point in shown):
        return ""
    return (
        "Something is shown before the word appears. That can be chance, late markers, a "
        "zero-phase filter, or a word that the reader could already see or expect."
    )


def when(analysis: Analysis) -> str:
    zero = f"Times count from {TIME_ZERO[analysis.config.lock]}."
    if not is_shown(analysis.scores, WITH_LENGTH):
        return f"No time is named, since nothing of the word itself is shown overall. {zero}"
    points = [point.scores for point in analysis.time_course]
    beyond = _beyond_length(analysis, points)
    length = _with_length(points)
    sentences = []
    if beyond:
        peak = text.interval(points[beyond[0]], WITHOUT_LENGTH, digits=3)
        sentences.append(
            f"Without length, d′ peaks at {_span(analysis, beyond[0])}, where it is "
            f"{peak}. It is shown at {len(beyond)} of {text.count(len(points), 'time point')}."
        )
    elif is_shown(analysis.scores, WITHOUT_LENGTH):
        sentences.append("More than length is shown in the whole window, but at no single time.")
    if length:
        sentences.append(f"Length stands out most at {_span(analysis, length[0])}.")
    else:
        sentences.append("Length stands out at no single time.")
    return joined(*sentences, _too_early(analysis), zero)


def where(analysis: Analysis, safe: Safe) -> str:
    if not is_shown(analysis.scores, WITH_LENGTH):
        return "No channel is named, since nothing of the word itself is shown overall."
    names = [safe(name) for name in analysis.scalp]
    points = list(analysis.scalp.values())
    beyond = [names[i] for i in _beyond_length(analysis, points)]
    length = [names[i] for i in _with_length(points)]
    sentences = []
    if beyond:
        sentences.append(
            f"Without length, d′ is highest at {listed(beyond[:CHANNELS_NAMED])}. It is shown at "
            f"{len(beyond)} of {text.count(len(names), 'channel')}."
        )
    elif is_shown(analysis.scores, WITHOUT_LENGTH):
        sentences.append("More than length is shown in all channels together, but in none alone.")
    if length:
        sentences.append(f"Length stands out most at {listed(length[:CHANNELS_NAMED])}.")
    else:
        sentences.append("Length stands out at no single channel.")
    return joined(*sentences, "Each channel is decoded alone, which does not locate a source.")


# Would more data help?


def more_data(analysis: Analysis) -> str:
    shown = [key for key in SIDES if is_shown(analysis.scores, key)]
    if not shown:
        return (
            "The learning curve cannot tell: nothing of the word itself is shown with all the "
            "data, so a weak signal and no signal look alike."
        )
    key = shown[-1]
    least, *_, half, most = analysis.learning_curve
    values = listed([text.number(point.scores[key], 3) for point in analysis.learning_curve])
    hours = listed([f"{point.hours:.2f}" for point in analysis.learning_curve])
    has_risen = most.scores[f"{key}_low"] > least.scores[key]
    still_rises = most.scores[key] > (1 + RISE) * half.scores[key]
    if has_risen and still_rises:
        finding = "Probably: the learning curve still rises."
    else:
        finding = "The learning curve shows no clear rise at its end."
    return f"{finding} Trained on {hours} hours, d′ {SIDES[key]} is {values}."
