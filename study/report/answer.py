"""An analysis as its answer: for the terminal, and as a page with tables and figures."""

from __future__ import annotations

import csv
import io
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from study import store, text
from study.decoders.analyses import Analysis
from study.decoders.results import Scores
from study.evidence import describe
from study.evidence.ladder import RUNGS
from study.evidence.verdict import verdict
from study.report import questions
from study.report.markup import NO_MATPLOTLIB, Safe, joined, marked

Row = Mapping[str, object]
ENDS = ("", "_low", "_high")
SIDES = (
    'Below, "with length" is the rung beyond neighbours and "without length" the rung beyond '
    "length. Their difference is what the word's length contributes."
)


class Section(NamedTuple):
    name: str  # of its CSV file and its figure
    question: str
    parts: list[str]  # paragraphs and tables; some may be empty


def _sections(analysis: Analysis, safe: Safe) -> list[Section]:
    decodable = [
        describe.verdict_line(analysis.verdict, analysis.simulated),
        describe.ladder_table({"value [95% interval]": analysis.scores}),
        joined(describe.DPRIME, questions.missing_rungs(analysis), SIDES),
        questions.gain(analysis),
    ]
    people = [questions.in_whom(analysis, safe), questions.people_table(analysis, safe)]
    method = [questions.about(analysis, safe), questions.looked_at(analysis)]
    return [
        Section("ladder", "Are words decodable?", decodable),
        Section("people", "In whom?", people),
        Section("time_course", "When?", [questions.when(analysis)]),
        Section("scalp", "Where?", [questions.where(analysis, safe)]),
        Section("learning_curve", "Would more data help?", [questions.more_data(analysis)]),
        Section("", "What was done?", method),
    ]


def for_terminal(analysis: Analysis) -> str:
    first, *others = _sections(analysis, text.printable)
    parts = list(first.parts)
    for section in others:
        opening, *rest = section.parts
        parts += [f"{section.question} {opening}", *rest]
    return describe.paragraphs(*parts)


# Files


def _columns(scores: Scores) -> Row:
    """A ladder under the keys that analysis.json gives it."""
    ladder = {key + end: scores[key + end] for key in RUNGS for end in ENDS}
    return {"verdict": verdict(scores), **ladder}


def _tables(analysis: Analysis) -> dict[str, list[Row]]:
    """Each CSV file's rows, by its section's name."""
    ladder: list[Row] = []
    for key in RUNGS:
        values = {f"value{end}": analysis.scores[key + end] for end in ENDS}
        ladder.append({"rung": key, **values, "shown": questions.is_shown(analysis.scores, key)})
    people = analysis.people or {"all": analysis.scores}
    return {
        "ladder": ladder,
        "people": [{"person": text.cell(name), **_columns(x)} for name, x in people.items()],
        "time_course": [
            {"start_s": start_s, "end_s": end_s, **_columns(scores)}
            for start_s, end_s, scores in analysis.time_course
        ],
        "scalp": [
            {"channel": text.cell(name), **_columns(x)} for name, x in analysis.scalp.items()
        ],
        "learning_curve": [{"hours": hours, **_columns(x)} for hours, x in analysis.learning_curve],
    }


def _write_csv(path: Path, rows: Sequence[Row], simulated: bool) -> None:
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, [*rows[0], "simulated"])
    writer.writeheader()
    for row in store.plain(rows):  # NaN becomes an empty cell
        writer.writerow({**row, "simulated": simulated})
    store.write_text(path, buffer.getvalue())


def _figures(analysis: Analysis, folder: Path) -> dict[str, str]:
    if not find_spec("matplotlib"):
        return {"ladder": NO_MATPLOTLIB}
    from study.report import answer_figures

    return answer_figures.draw(analysis, folder)


def write(analysis: Analysis, folder: Path) -> None:
    """Write report.md, a CSV table for each question, and figures/ if matplotlib is there."""
    links = []
    for name, rows in _tables(analysis).items():
        _write_csv(folder / f"{name}.csv", rows, analysis.simulated)
        links.append(f"[{text.escaped(name)}.csv]({name}.csv)")
    figures = _figures(analysis, folder)

    parts = [f"# {marked('Word decoding in this study', analysis.simulated)}"]
    for section in _sections(analysis, text.escaped):
        parts += [f"## {section.question}", *section.parts, figures.get(section.name, "")]
    parts.append(f"The numbers are in {', '.join(links)}.")
    store.write_text(folder / "report.md", "\n\n".join(part for part in parts if part) + "\n")
