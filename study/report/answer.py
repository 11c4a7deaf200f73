"""An analysis as five questions, for the terminal and as a page. It claims only what is shown."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from study import store, text
from study.data import channels
from study.decoders.results import Analysis
from study.evidence.audit import Scores
from study.evidence.ladder import RUNGS
from study.report import describe, figures
from study.report.describe import shown

Safe = Callable[[object], str]  # text.printable for a terminal, or text.escaped for Markdown
WITH_LENGTH = "dprime_beyond_neighbours"
WITHOUT_LENGTH = "dprime_beyond_length"
SIDES = {"with length": WITH_LENGTH, "without length": WITHOUT_LENGTH}
QUESTIONS = {  # by the name of each one's CSV file and figure
    "ladder": "Are words decodable?",
    "people": "In whom?",
    "time_course": "When?",
    "scalp": "Where?",
    "learning_curve": "Would more data help?",
    "methods": "What was done?",
}
EARLY_SHARE = 0.2  # of the peak; a point before the onset that reaches it gets a warning
RISE = 0.05  # the share by which the last doubling must raise d′, for the curve to be rising


def _decodable(analysis: Analysis) -> list[str]:
    scores = analysis.scores
    gain = "The runs have too few distinct words for the paper's within-run gain."
    if "within_run" in scores:
        gain = (
            f"The paper's within-run gain is {text.interval(scores, 'within_run')} percentage "
            "points of top-10 accuracy over chance. Length or context alone can earn such a gain, "
            "so the verdict rests on the ladder."
        )
    return [
        describe.verdict_paragraph(scores, analysis.simulated),
        describe.ladder_table({"all trials": scores}),
        f'{describe.LADDER} Below, "with length" is the rung beyond neighbours, and "without '
        'length" the rung beyond length.',
        gain,
    ]


def _in_whom(analysis: Analysis, safe: Safe) -> list[str]:
    people = {safe(name): scores for name, scores in analysis.people.items()}
    if not people:
        return [
            "The recordings do not tell people apart, so all count as one. To name them, put a "
            "label such as sub-01 in each recording's name, or add a `group` column to its words."
        ]
    with_word = sum(scores["verdict"] == "word" for scores in people.values())
    return [
        f'The verdict is "word" for {with_word} of {len(people)}. People share one decoder, and '
        "each is judged on their own trials, where a weak signal can be missed.",
        describe.ladder_table(people),
    ]


def _peaks(analysis: Analysis, points: Mapping[str, Scores], noun: str, most: int) -> str:
    """A time or a channel is named only if its rung is shown both overall and there."""
    overall = shown(analysis.scores)
    if WITH_LENGTH not in overall:
        return f"No {noun} is named, since nothing of the word itself is shown overall."
    beyond = {name: x[WITHOUT_LENGTH] for name, x in points.items() if WITHOUT_LENGTH in shown(x)}
    length = {  # where taking length away drops d′ out of its interval
        name: x[WITH_LENGTH] - x[WITHOUT_LENGTH]
        for name, x in points.items()
        if WITH_LENGTH in shown(x) and x[WITHOUT_LENGTH] < x[f"{WITH_LENGTH}_low"]
    }

    def highest(values: Mapping[str, float]) -> str:
        names = sorted(values, key=values.__getitem__, reverse=True)
        return text.listed(names[:most]) or f"no single {noun}"

    sentence = f"Length stands out most at {highest(length)}."
    if WITHOUT_LENGTH not in overall:
        return sentence
    return (
        f"Without length, d′ peaks at {highest(beyond)}, and is shown at {len(beyond)} of "
        f"{text.count(len(points), noun)}. {sentence}"
    )


def _when(analysis: Analysis) -> str:
    course = analysis.time_course
    points = {f"{x['start_s']:z.2f} to {x['end_s']:z.2f} s": x for x in course}
    peaks = _peaks(analysis, points, "time point", 1)
    if analysis.config.lock != "onset":
        return f"{peaks} Times count from the start of the window."
    found = [x for x in course if WITH_LENGTH in shown(x)]
    early = max((x[WITH_LENGTH] for x in found if x["end_s"] <= 0), default=0)
    if early and early >= EARLY_SHARE * max(x[WITH_LENGTH] for x in found):
        peaks += (
            " Something is shown before the word appears. That can be chance, late markers, a "
            "zero-phase filter, or a word that the reader could already see or expect."
        )
    return f"{peaks} Times count from the word's onset."


def _more_data(analysis: Analysis) -> str:
    sides = [side for side, key in SIDES.items() if key in shown(analysis.scores)]
    if not sides:
        return (
            "The learning curve cannot tell: nothing of the word itself is shown with all the "
            "data, so a weak signal and no signal look alike."
        )
    key = SIDES[sides[-1]]
    curve = analysis.learning_curve
    least, *_, half, most = curve
    finding = "The learning curve shows no clear rise at its end."
    if most[f"{key}_low"] > least[key] and most[key] > (1 + RISE) * half[key]:
        finding = "Probably: the learning curve still rises."
    values = text.listed([text.number(point[key], 3) for point in curve])
    hours = text.listed([f"{point['hours']:.2f}" for point in curve])
    return f"{finding} Trained on {hours} hours, d′ {sides[-1]} is {values}."


def _methods(analysis: Analysis, safe: Safe) -> str:
    config = analysis.config
    eeg = "simulated EEG" if analysis.simulated else "EEG"
    return (
        f"A linear decoder predicted each word's embedding ({safe(config.llm)}, layer "
        f"{config.layer}) from {config.window_s:g} s of {eeg} at {safe(', '.join(config.channels))}"
        f". It scored {analysis.included:,} of {analysis.presented:,} words once each, from "
        f"{analysis.hours:.2f} hours of recording, in {analysis.folds} folds. "
        f"{describe.held_out(analysis)} Each time point, channel and person has its own 95% "
        "interval, with no correction for their number."
    )


def _answers(analysis: Analysis, safe: Safe) -> dict[str, list[str]]:
    scalp = {safe(name): scores for name, scores in analysis.scalp.items()}
    where = _peaks(analysis, scalp, "channel", 3)
    return {
        "ladder": _decodable(analysis),
        "people": _in_whom(analysis, safe),
        "time_course": [_when(analysis)],
        "scalp": [f"{where} Each channel is decoded alone, which does not locate a source."],
        "learning_curve": [_more_data(analysis)],
        "methods": [_methods(analysis, safe)],
    }


def for_terminal(analysis: Analysis) -> str:
    parts = []
    for name, (first, *rest) in _answers(analysis, text.printable).items():
        parts += [first if name == "ladder" else f"{QUESTIONS[name]} {first}", *rest]
    return describe.paragraphs(*parts)


# Files


def _tables(analysis: Analysis) -> dict[str, list[Scores]]:
    scores = analysis.scores
    ends = ("", "_low", "_high")
    ladder = [
        {
            "rung": key,
            **{f"value{end}": scores[key + end] for end in ends},
            "shown": key in shown(scores),
        }
        for key in RUNGS
    ]
    return {
        "ladder": ladder,
        "people": [
            {"person": name, **x} for name, x in (analysis.people or {"all": scores}).items()
        ],
        "time_course": analysis.time_course,
        "scalp": [{"channel": name, **x} for name, x in analysis.scalp.items()],
        "learning_curve": analysis.learning_curve,
    }


def _paint(figure: Any, analysis: Analysis, name: str) -> None:
    def sides(points: Mapping[Any, Scores]) -> figures.Series:
        return {side: (key, points) for side, key in SIDES.items()}

    if name in ("ladder", "people"):
        figures.ladders(figure, analysis.people if name == "people" else {"": analysis.scores})
    elif name == "time_course":
        course = {(x["start_s"] + x["end_s"]) / 2: x for x in analysis.time_course}
        figures.chart(figure.add_subplot(), sides(course), True, "time (s)", "d′")
    elif name == "learning_curve":
        curve = {x["hours"]: x for x in analysis.learning_curve}
        figures.chart(figure.add_subplot(), sides(curve), True, "hours trained on", "d′")
    elif info := find_spec("mne") and channels.placed(list(analysis.scalp), {}):
        figures.scalp_maps(figure, sides(analysis.scalp), info)
    else:
        figures.chart(figure.add_subplot(), sides(analysis.scalp), False, "channel", "d′")


def write(analysis: Analysis, folder: Path) -> Path:
    """Write report.md, and a CSV table and a figure for each question."""
    tables = _tables(analysis)
    parts = [f"# {describe.marked('Word decoding in this study', analysis.simulated)}"]
    for name, paragraphs in _answers(analysis, text.escaped).items():
        parts += [f"## {QUESTIONS[name]}", *paragraphs]
        if name not in tables:
            continue
        rows = [row | {"simulated": analysis.simulated} for row in tables[name]]
        store.write_csv(folder / f"{name}.csv", rows)
        if name != "people" or analysis.people:
            title = describe.marked(QUESTIONS[name], analysis.simulated)
            caption = (
                "Error bars and bands are 95% intervals. Blue rungs, and a map's white dots, are "
                f"shown. [SVG](figures/{name}.svg), [table]({name}.csv)"
            )
            paint = partial(_paint, analysis=analysis, name=name)
            parts.append(figures.draw(folder / "figures" / name, title, caption, paint, svg=True))
    store.write_text(folder / "report.md", "\n\n".join(parts) + "\n")
    return folder / "report.md"
