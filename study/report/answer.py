"""An analysis as five questions, for the terminal and as a page. It claims only what is shown."""

import math
import shlex
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import dsi24
from study import store, text
from study.data import channels
from study.decoders.jobs import as_list
from study.decoders.results import Analysis
from study.evidence.audit import ENDS, Scores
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
        describe.ladder_table(describe.both_intervals(scores, "")),
        f'{describe.LADDER} Below, "with length" is the rung beyond neighbours, and "without '
        'length" the rung beyond length.',
        gain,
    ]


def _in_whom(analysis: Analysis, safe: Safe) -> list[str]:
    people = {safe(name): describe.cautious(x) for name, x in analysis.people.items()}
    if not people:
        return [
            "The recordings do not tell people apart, so all count as one. To name them, put a "
            "label such as sub-01 in each recording's name, or add a `group` column to its words."
        ]
    with_word = sum(scores["verdict"] == "word" for scores in people.values())
    return [
        f"Words are shown in {with_word} of {len(people)}. People share one decoder, and "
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
    if not course:
        return "One amplitude for each word cannot tell."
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


def _unit(analysis: Analysis) -> str:
    return "trials" if math.isnan(analysis.hours) else "hours"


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
    unit = _unit(analysis)
    amounts = text.listed([f"{point[unit]:,.{2 if unit == 'hours' else 0}f}" for point in curve])
    return f"{finding} Trained on {amounts} {unit}, d′ {sides[-1]} is {values}."


def _methods(analysis: Analysis, safe: Safe) -> str:
    """A paragraph that can go into a paper."""
    config = analysis.config
    if analysis.format < 3:
        return (
            "An earlier release made this analysis; analysis.json has its settings. It did not "
            "correct people, time points or channels for their number, and from eight people up "
            f"its intervals were about people in general. {describe.held_out(analysis)}"
        )
    filters = "Epochs were used as they came, with no further filter."
    if not analysis.cut_epochs:
        filters = (
            f"Signals were detrended, filtered {'both ways' if config.zero_phase else 'causally'} "
            f"(fourth-order Butterworth; band-pass {config.high_pass_hz:g} to {dsi24.HIGH_HZ} Hz "
            f"and band-stop {config.mains_hz:g} ± {dsi24.NOTCH_HZ} Hz, as far as their rate "
            f"allowed) and resampled to {config.rate_hz:g} Hz."
        )
    repairs = [f"{', '.join(names)} in {name}" for name, names in analysis.repaired.items()]
    repaired = "No channel was interpolated."
    if repairs:
        repaired = f"Bad channels were interpolated by spherical splines: {'; '.join(repairs)}."
    command = ["analyse"]
    for name, given in analysis.options.items():
        flag = f"--{name.replace('_', '-')}"
        for value in as_list(None if given is False else given):
            command += [flag] if value is True else [flag, str(value)]
    baseline = "less the 100 ms before its onset" if config.baseline else "with no baseline"
    amount = f"{analysis.hours:.2f} hours"
    trial = f"{config.window_s:g} s, locked to a word's {config.lock}, {baseline}"
    features = "the window's means over 20 ms"
    if not analysis.time_course:
        amount = features = "the given amplitudes"
        trial = "one word"
    sentences = [
        f"We analysed {amount} of {'simulated ' * analysis.simulated}EEG at "
        f"{text.count(len(analysis.channels), 'channel')} ({', '.join(analysis.channels)}), "
        f"against {analysis.reference}.",
        filters,
        repaired,
        f"A trial was {trial}. Trials that passed {config.reject_uv:g} µV, touched lost samples or "
        f"were marked for exclusion were rejected, which left {analysis.included:,} of "
        f"{analysis.presented:,} words.",
        "A linear decoder (regularised canonical correlation, with up to 16 components) predicted "
        f"each word's embedding ({config.llm}, layer {config.layer}) from {features}, "
        "standardised within each person. Any channels past 64, or dimensions past 576, "
        "were reduced to that many principal components. The shrinkage was chosen inside the "
        f"training folds, and each trial was scored once, in {analysis.folds} folds.",
        describe.held_out(analysis),
        "The 95% intervals for these recordings are clustered by text and by stretches of up to "
        "100 trials, and those for people in general by text and by person, with the variance "
        "doubled for cross-validation. People, time points and channels were each corrected for "
        "their number by Holm's method (one-sided, 0.025).",
        f"The software was silentread {analysis.versions['silentread']}: {shlex.join(command)}",
    ]
    return safe(" ".join(sentences))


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
    keys = [key for key in scores if "dprime" in key and f"{key}_low" in scores]
    starred = [
        *shown(scores),
        *(f"people_{key}" for key in shown(describe.part(scores, "people_"))),
    ]
    ladder = [
        {"rung": key, **{f"value{end}": scores[key + end] for end in ENDS}, "shown": key in starred}
        for key in keys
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

    if name == "ladder":
        figures.ladders(figure, describe.both_intervals(analysis.scores, ""))
    elif name == "people":
        figures.ladders(figure, {who: describe.cautious(x) for who, x in analysis.people.items()})
    elif name == "time_course":
        course = {(x["start_s"] + x["end_s"]) / 2: x for x in analysis.time_course}
        figures.chart(figure.add_subplot(), sides(course), True, "time (s)", "d′")
    elif name == "learning_curve":
        unit = _unit(analysis)
        curve = {x[unit]: x for x in analysis.learning_curve if x[unit]}
        figures.chart(figure.add_subplot(), sides(curve), True, f"{unit} trained on", "d′")
        figures.log_axis(figure.axes[0])
    elif info := find_spec("mne") and channels.placed([*map(dsi24.site, analysis.scalp)], {}):
        figures.scalp_maps(figure, sides(analysis.scalp), info)
    else:
        figures.chart(figure.add_subplot(), sides(analysis.scalp), False, "channel", "d′")


def write(analysis: Analysis, folder: Path) -> Path:
    """Write report.md, and a CSV table and a figure for each question."""
    tables = _tables(analysis)
    parts = [f"# {describe.marked('Word decoding in this study', analysis.simulated)}"]
    for name, paragraphs in _answers(analysis, text.escaped).items():
        parts += [f"## {QUESTIONS[name]}", *paragraphs]
        if not tables.get(name):
            continue
        rows = [row | {"simulated": analysis.simulated} for row in tables[name]]
        store.write_csv(folder / f"{name}.csv", rows)
        if name != "people" or analysis.people:
            title = describe.marked(QUESTIONS[name], analysis.simulated)
            caption = (
                "Error bars and bands are 95% intervals, uncorrected. Blue rungs, and a map's "
                f"white dots, are shown. [SVG](figures/{name}.svg), [table]({name}.csv)"
            )
            paint = partial(_paint, analysis=analysis, name=name)
            parts.append(figures.draw(folder / "figures" / name, title, caption, paint, svg=True))
    store.write_text(folder / "report.md", "\n\n".join(parts) + "\n")
    return folder / "report.md"
