"""Any decoder's predictions, scored against the controls."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import eval as metrics
from study import store
from study.data.formats import open_npz
from study.evidence.verdict import verdict
from study.text import naming

ASSUMPTIONS = (
    "This assumes, and cannot see, that the text of these trials was held out from training, "
    "that the checkpoint and the settings were not chosen on these trials, and that the decoder "
    "had no positional input. A window that reaches the next word can still leak that word's "
    "length, and so can slow drift leak position where the targets are contextual."
)
CENTRED = (
    "The file has no scale, so predictions and targets were centred first, as regression "
    "decoders need, and scored at 1/0.07."
)
OWN_FIT = (
    "A fit's own checkpoint was chosen on these trials, and its transformer, if any, has "
    "position: the verdict in its result.json allows for both."
)


@dataclass(frozen=True, eq=False)
class Predictions:
    """What predictions.npz holds: a row for each of N trials, in reading order."""

    pred: Any  # (N, features), numpy or torch
    target: Any  # (N, features)
    words: Any  # (N,) as shown
    run: Any  # (N,)
    group: Any = None  # (N,) people or sessions
    scale: float | None = None  # the factor on cosines
    previous: Any = None  # (N,) the word shown before each trial
    simulated: bool = False
    own_fit: bool = False  # `silentread fit` made them

    def save(self, path: Path) -> None:
        arrays = {name: x for name, x in vars(self).items() if x is not None and name != "own_fit"}
        with store.whole(path) as partial:
            np.savez(partial, format=store.FORMAT, **arrays)

    @classmethod
    def load(cls, path: Path) -> Predictions:
        with naming(path, ValueError, TypeError):
            file = open_npz(path, ("pred", "target", "words", "run"))
            if "format" in file:
                store.check_format(path, file["format"].item())
            if "scale" in file and file["scale"].size != 1:
                raise ValueError(f"scale must be one number, not {file['scale'].shape}")
            return cls(
                pred=metrics.matrix(file["pred"], "pred"),
                target=metrics.matrix(file["target"], "target"),
                words=file["words"],
                run=file["run"],
                group=file.get("group"),
                scale=float(file["scale"].item()) if "scale" in file else None,
                previous=file.get("previous"),
                simulated=bool(file.get("simulated", False)),
                own_fit="format" in file,
            )


@dataclass(frozen=True)
class Audit:
    scores: dict[str, float]
    verdict: str
    centred: bool
    simulated: bool
    notes: list[str]

    def as_json(self) -> Any:
        """What `audit --json` prints: the scores at top level, beside the other fields."""
        record = dict(vars(self))
        return store.plain(record.pop("scores") | record)


def audit(p: Predictions) -> Audit:
    pred = metrics.matrix(p.pred, "pred")
    target = metrics.matrix(p.target, "target")
    notes = [ASSUMPTIONS]
    if p.scale is None:
        pred = pred.double() - pred.double().mean(dim=0)
        target = target.double() - target.double().mean(dim=0)
        notes.insert(0, CENTRED)
    if p.own_fit:
        notes.append(OWN_FIT)
    scale = metrics.CLIP_SCALE if p.scale is None else p.scale
    scores = metrics.score(pred, target, p.words, p.run, scale, group=p.group, previous=p.previous)
    return Audit(scores, verdict(scores), p.scale is None, p.simulated, notes)
