"""What a fit leaves in result.json and an analysis in analysis.json, and words for the settings."""

import json
import math
import sys
from dataclasses import asdict, dataclass, field, fields
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, Self

from silentread import CHANNELS, Config, Epoch
from study import store, text
from study.evidence.audit import Scores

RESULT = "result.json"
ANALYSIS = "analysis.json"
MODEL = "model.safetensors"
NO_VISUAL = tuple(name for name in CHANNELS if name not in ("O1", "O2", "T5", "T6"))  # §2.10


class Cell(NamedTuple):
    """§3: one of the paper's four pairs of a target layer and a sequence model."""

    layer: int
    transformer: bool

    def __str__(self) -> str:
        return f"L{self.layer}, {'TF' if self.transformer else 'no TF'}"


PLAIN = Cell(layer=0, transformer=False)
CONTEXTUAL = Cell(layer=20, transformer=True)
CELLS = (PLAIN, Cell(layer=0, transformer=True), Cell(layer=20, transformer=False), CONTEXTUAL)


def cell_of(config: Config) -> Cell:
    return Cell(config.layer, config.transformer)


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
    return text.printable(" ".join(value) if type(value) is tuple else value)


def title(config: Config, base: Config) -> str:
    """A fit's cell, and whatever else sets it apart from `base`."""
    parts = [str(cell_of(config))]
    for name, value in asdict(config).items():
        if name not in Cell._fields and value != getattr(base, name):
            parts.append(f"{name} {in_words(value)}")
    return ", ".join(parts)


def stored_config(settings: Any) -> Config:
    """A setting that is newer than the file has its default, and one that is gone is left out."""
    return Config(**{f.name: settings[f.name] for f in fields(Config) if f.name in settings})


def _versions() -> dict[str, str]:
    return {name: version(name) for name in ("silentread", "torch", "numpy", "scipy")}


def _null_as_nan(stored: Scores) -> Scores:
    return {key: math.nan if x is None and key != "isi_s" else x for key, x in stored.items()}


@dataclass(frozen=True, kw_only=True)
class Record:
    """What both files hold. In JSON the `scores` stand at top level, beside the other fields."""

    scores: Scores
    config: Config
    simulated: bool
    held_out: str  # "text", "group", "item", "sentence" or "stretch"
    presented: int  # words, on both sides of the split
    included: int  # those that are trials
    validation_read_training_text: bool
    key: str  # names the data, the settings and the code together
    options: dict[str, object] = field(default_factory=dict)  # as the user gave them
    channels: list[str] = field(default_factory=list)  # as the files spell them
    left_out: list[str] = field(default_factory=list)  # recordings with no trials
    format: int = store.FORMAT
    versions: dict[str, str] = field(default_factory=_versions)

    def as_json(self) -> Any:
        record = {name: value for name, value in asdict(self).items() if value is not None}
        return store.plain(record.pop("scores") | record)

    def write(self, path: Path) -> None:
        store.write_text(path, store.to_json(self.as_json()))

    @classmethod
    def read(cls, path: Path) -> Self:
        """A score is a float. So a count or a list that no field takes any more is left out."""
        try:
            stored = json.loads(path.read_bytes(), object_hook=_null_as_nan)
            store.check_format(path, stored.get("format"))
            known = {f.name: stored.pop(f.name) for f in fields(cls) if f.name in stored}
            known["config"] = stored_config(known["config"])
            known.setdefault("held_out", known["config"].hold_out)
            known.setdefault("versions", {})
            scores = {key: x for key, x in stored.items() if isinstance(x, float)}
            return cls(scores=scores | {"verdict": stored["verdict"]}, **known)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            if text.is_refusal(error):
                raise
            raise store.Damaged(f"{path} is damaged: {error}") from None


@dataclass(frozen=True, kw_only=True)
class Result(Record):
    """One fit: its gains at the selected epoch, and its ladder at the last. Or folds, pooled."""

    linear: Scores  # of the linear decoder, on the same trials
    title: str
    preset: str
    experiment: str  # "fit", "reproduce", "impostor", "sweep1", "sweep2" or "sweep3"
    study: str  # names the data; for an impostor, the data that it stands beside
    code: str  # names the code
    precision: str
    device: str
    seconds: float
    finished: float  # seconds since 1970
    kept_model: bool = False  # its models and predictions were saved beside it
    folds: list[int] = field(default_factory=list)  # those that were pooled, if any

    # Pooled folds have none of these: each fold has its own result.
    epoch: int | None = None  # the selected one
    train_trials: int | None = None
    validation_runs: list[str] | None = None  # in the order of the history's lists by run
    history: list[Epoch] | None = None


@dataclass(frozen=True, kw_only=True)
class Analysis(Record):
    """The linear decoder on every fold. Each of these `Scores` is a ladder, with its verdict."""

    people: dict[str, Scores]  # empty if the recordings name nobody
    time_course: list[Scores]  # with `start_s` and `end_s`, from the start of the window
    scalp: dict[str, Scores]
    learning_curve: list[Scores]  # with the `hours` and `trials` that a fold was trained on
    folds: int
    hours: float  # of recording; NaN where each word has one amplitude
    cut_epochs: bool = False  # which were not filtered here
    reference: str = ""
    repaired: dict[str, list[str]] = field(default_factory=dict)  # channels, by recording


def find_results(out: Path) -> dict[Path, Result]:
    """Every result below `out`, by its folder. A pooled result stands for those of its folds."""
    found = {}
    for path in sorted(out.rglob(RESULT)):
        try:
            found[path.parent] = Result.read(path)
        except store.Damaged as error:
            print(f"{text.printable(error)}; it is left out", file=sys.stderr)
    pooled = {folder / f"fold-{fold}" for folder, fit in found.items() for fold in fit.folds}
    return {folder: fit for folder, fit in found.items() if folder not in pooled}


def gather(out: Path) -> list[Result]:
    """Write every result below `out` to results.csv, a row each."""
    with store.lock(out / "results.csv"):
        found = find_results(out)
        rows = []
        for folder, result in found.items():
            row = {"folder": folder.relative_to(out).as_posix(), **asdict(result.config)}
            row["channels"] = " ".join(result.config.channels)
            row |= result.scores
            row |= {key: x for key, x in vars(result).items() if isinstance(x, str | int | float)}
            rows.append(row | {f"linear_{key}": x for key, x in result.linear.items()})
        store.write_csv(out / "results.csv", rows)
    return list(found.values())
