"""What `analyse` leaves in analysis.json."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from silentread import Config
from study import store
from study.decoders.crossval import CurvePoint, TimeSlice
from study.decoders.results import Scores, read_scores, read_stored, stored_config
from study.evidence.verdict import verdict

ANALYSIS = "analysis.json"


@dataclass(frozen=True)
class Analysis:
    """In JSON the `scores` stand at top level, and every ladder has its verdict beside it."""

    scores: Scores  # the ladder, and the paper's gains where the runs have words enough
    verdict: str
    people: dict[str, Scores]  # empty if the recordings name nobody
    time_course: list[TimeSlice]
    scalp: dict[str, Scores]
    learning_curve: list[CurvePoint]
    format: int
    simulated: bool
    config: Config
    held_out: str  # "text", "group", "sentence" or "item"
    folds: int
    presented: int  # words
    included: int  # trials, each scored once
    hours: float  # of recording
    validation_read_training_text: bool
    key: str

    def as_json(self) -> Any:
        """What analysis.json holds."""

        def judged(scores: Scores) -> Any:
            return {**scores, "verdict": verdict(scores)}

        record = {f.name: getattr(self, f.name) for f in fields(self)}
        record["config"] = asdict(self.config)
        record["people"] = {name: judged(scores) for name, scores in self.people.items()}
        record["scalp"] = {name: judged(scores) for name, scores in self.scalp.items()}
        record["time_course"] = [
            {"start_s": start_s, "end_s": end_s, **judged(scores)}
            for start_s, end_s, scores in self.time_course
        ]
        record["learning_curve"] = [
            {"hours": hours, **judged(scores)} for hours, scores in self.learning_curve
        ]
        return store.plain(record.pop("scores") | record)


def write_analysis(path: Path, analysis: Analysis) -> None:
    store.write_text(path, store.to_json(analysis.as_json()))


def read_analysis(path: Path) -> Analysis:
    def ladder(row: Any) -> Scores:
        return read_scores({key: x for key, x in row.items() if key.startswith("dprime")})

    stored = read_stored(path)
    known = {f.name: stored.pop(f.name) for f in fields(Analysis) if f.name in stored}
    if len(known) < len(fields(Analysis)) - 1:
        raise ValueError(f"{path} is damaged: it lacks some of its fields")
    known["config"] = stored_config(path, known["config"])
    known["people"] = {name: ladder(row) for name, row in known["people"].items()}
    known["scalp"] = {name: ladder(row) for name, row in known["scalp"].items()}
    known["time_course"] = [
        TimeSlice(row["start_s"], row["end_s"], ladder(row)) for row in known["time_course"]
    ]
    known["learning_curve"] = [
        CurvePoint(row["hours"], ladder(row)) for row in known["learning_curve"]
    ]
    return Analysis(scores=read_scores(stored), **known)
