"""What a fit leaves in result.json, and the words for its settings."""

from __future__ import annotations

import math
import sys
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from silentread import CHANNELS, Config, Epoch
from study import store, text

Scores = dict[str, float]  # by the keys of docs/metrics.md; NaN where the data give no value
OVER_LINEAR = "over_linear_"  # before the keys of the network's ladder less the linear decoder's
NO_VISUAL = tuple(name for name in CHANNELS if name not in ("O1", "O2", "T5", "T6"))  # §2.10


class Cell(NamedTuple):
    """§3: one of the paper's four pairs of a target layer and a sequence model."""

    layer: int
    transformer: bool

    @classmethod
    def of(cls, config: Config) -> Cell:
        return cls(config.layer, config.transformer)

    def __str__(self) -> str:
        return f"L{self.layer}, {'TF' if self.transformer else 'no TF'}"


PLAIN = Cell(layer=0, transformer=False)
CONTEXTUAL = Cell(layer=20, transformer=True)
CELLS = (PLAIN, Cell(layer=0, transformer=True), Cell(layer=20, transformer=False), CONTEXTUAL)


def in_words(value: object) -> str:
    """A setting's value, or a cell, as titles and tables give it."""
    if value == CHANNELS:
        return "all 19"
    if value == NO_VISUAL:
        return "no O1/O2/T5/T6"
    if value is None:  # no ISI subset
        return "both"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, tuple) and not isinstance(value, Cell):
        return text.printable(" ".join(value))
    return text.printable(value)


def title(config: Config, base: Config) -> str:
    """A fit's cell, and whatever else sets it apart from `base`."""
    parts = [str(Cell.of(config))]
    for name, value in asdict(config).items():
        if name not in Cell._fields and value != getattr(base, name):
            parts.append(f"{name} {in_words(value)}")
    return ", ".join(parts)


def stored_config(path: Path, settings: Any) -> Config:
    """The Config in a stored file. A setting that is newer than the file has its default."""
    unknown = set(settings) - {f.name for f in fields(Config)}
    if unknown:
        raise ValueError(f"{path} has the setting {min(unknown)}, which Config no longer has")
    return Config(**settings)


@dataclass(frozen=True)
class Result:
    """One fit. In result.json its `scores` stand at top level, beside the other fields."""

    scores: Scores  # the gains at the selected epoch, and the ladder at the last
    verdict: str
    linear: Scores  # of the linear decoder, on the same trials
    format: int
    simulated: bool
    preset: str
    experiment: str  # "fit", "sweep1", "sweep2", "sweep3" or "impostor"
    title: str
    config: Config
    epoch: int  # the selected one
    presented: int  # words, on both sides of the split
    included: int  # those that are trials
    train_trials: int
    validation_read_training_text: bool
    key: str  # names the data, the settings and the code together
    study: str  # names the data; for an impostor, the data that it stands beside
    code: str  # names the code
    versions: dict[str, str]
    precision: str
    device: str
    seconds: float
    finished: float  # seconds since 1970
    validation_runs: list[str]  # in the order of the lists by run, here and in the history
    selection_free_by_run: list[float]
    history: list[Epoch]
    linear_verdict: str | None = None  # None with no ladder; inside `linear` in JSON
    held_out: str = "text"  # or "group", "sentence", "item"
    kept_model: bool = False  # its model and predictions were saved beside it
    folds: list[int] = field(default_factory=list)  # those that were pooled, if any

    @property
    def has_ladder(self) -> bool:
        """A result in format 1 has none, and its verdict rests on the length-matched gain."""
        return "dprime" in self.scores

    def as_json(self) -> Any:
        """What result.json holds."""
        record = asdict(self)
        record["linear"]["verdict"] = record.pop("linear_verdict")
        return store.plain(record.pop("scores") | record)


def read_scores(scores: Any) -> Scores:
    return {key: math.nan if value is None else value for key, value in scores.items()}


def read_stored(path: Path) -> Any:
    """The JSON object in a result.json or an analysis.json."""
    stored = store.read_json(path)
    store.check_format(path, stored.get("format") if isinstance(stored, dict) else None)
    return stored


def read_result(path: Path) -> Result:
    stored = read_stored(path)
    known = {f.name: stored.pop(f.name) for f in fields(Result) if f.name in stored}
    try:
        known["config"] = stored_config(path, known["config"])
        known.setdefault("held_out", known["config"].hold_out)
        known["linear_verdict"] = known["linear"].pop("verdict", None)
        known["linear"] = read_scores(known["linear"])
        result = Result(scores=read_scores(stored), **known)
        float(result.scores["within_run"] + result.history[0]["within_run"])
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise store.Damaged(f"{path} is damaged: a field is missing or wrong ({error})") from None
    return result


def write_result(path: Path, result: Result) -> None:
    store.write_text(path, store.to_json(result.as_json()))


def find_results(out: Path) -> dict[Path, Result]:
    """Every result below `out`, by its folder. A pooled result stands for those of its folds."""
    found = {}
    for path in sorted(out.rglob("result.json")):
        try:
            found[path.parent] = read_result(path)
        except store.Damaged as error:
            print(f"{text.printable(error)}; it is left out", file=sys.stderr)
    pooled = {folder / f"fold-{fold}" for folder, fit in found.items() for fold in fit.folds}
    return {folder: fit for folder, fit in found.items() if folder not in pooled}
