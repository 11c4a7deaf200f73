"""What predictions.npz holds. N trials, among L words that were shown; D features."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

import eval as metrics
from study import store
from study.data.formats import open_npz
from study.text import naming

FOR_EACH_TRIAL = (
    "pred",
    "target",
    "words",
    "run",
    "group",
    "previous",
    "fold",
    "last_pred",
    "masked_pred",
)
FOR_EACH_WORD = (
    "shown_target",
    "shown_words",
    "shown_run",
    "shown_group",
    "shown_item",
    "shown_fold",
    "is_trial",
)
MATRICES = ("pred", "target", "last_pred", "masked_pred", "shown_target")
MOST_LATER_WORDS = 20


@dataclass(frozen=True, eq=False)
class Predictions:
    """The rows are in reading order, one fold after another. Only the first four are needed."""

    pred: Any  # (N, D)
    target: Any  # (N, D)
    words: Any  # (N,) as shown
    run: Any  # (N,)
    group: Any = None  # (N,) people or sessions
    scale: Any = None  # the factor on cosines: one number, or (N,) with folds
    previous: Any = None  # (N,) the word shown before each trial
    fold: Any = None  # (N,) which model of a cross-validation made the prediction

    # For the ladder
    last_pred: Any = None  # (N, D) in place of `pred`, from an epoch that was not chosen
    masked_pred: Any = None  # (N, D) the same, with each trial's own EEG withheld
    shown_target: Any = None  # (L, D) in the space of `last_pred`
    shown_words: Any = None  # (L,) as are the next five
    shown_run: Any = None
    shown_group: Any = None
    shown_item: Any = None
    shown_fold: Any = None
    is_trial: Any = None
    later_words: Any = 1  # how many of them a window reaches

    simulated: Any = False
    format: Any = None  # set in the files that we write

    def checked(self) -> Predictions:
        """The same, as numpy arrays whose shapes agree."""
        given = {f.name: getattr(self, f.name) for f in fields(self)}
        arrays = {name: _array(x, name) for name, x in given.items() if x is not None}
        n = len(arrays["target"])
        for name in ("pred", "last_pred", "masked_pred"):
            if name in arrays and arrays[name].shape != arrays["target"].shape:
                raise ValueError(
                    f"{name} is {arrays[name].shape} but target {arrays['target'].shape}"
                )
        labels = [name for name in FOR_EACH_TRIAL if name in arrays and name not in MATRICES]
        metrics.check_labels(n, **{name: arrays[name] for name in labels})
        for name in ("words", "previous", "shown_words"):
            if name in arrays and arrays[name].dtype.kind != "U":
                raise ValueError(f"{name} must be text, as shown to the reader")
        _check_scale(arrays, n)
        _check_shown(arrays)
        later = arrays["later_words"]
        if later.size != 1 or later.item() not in range(1, MOST_LATER_WORDS + 1):
            raise ValueError(f"later_words must be a whole number from 1 to {MOST_LATER_WORDS}")
        arrays["later_words"] = int(later.item())
        arrays["simulated"] = bool(np.any(arrays["simulated"]))
        return Predictions(**arrays)

    def only(self, trials: Any) -> Predictions:
        """With fewer trials, given as (N,) bool. The others stay among the words shown."""
        is_trial = self.is_trial.copy()
        is_trial[self.is_trial] = trials
        present = [name for name in FOR_EACH_TRIAL if getattr(self, name) is not None]
        changes = {name: getattr(self, name)[trials] for name in present}
        return replace(self, is_trial=is_trial, **changes)

    def folds(self) -> list[Predictions]:
        if self.fold is None:
            return [self]
        parts = []
        for fold in np.unique(self.fold):
            changes: dict[str, Any] = {}
            for names, label in ((FOR_EACH_TRIAL, self.fold), (FOR_EACH_WORD, self.shown_fold)):
                present = [name for name in names if getattr(self, name) is not None]
                changes |= {name: getattr(self, name)[label == fold] for name in present}
            parts.append(replace(self, **changes))
        return parts

    def save(self, path: Path) -> None:
        given = vars(replace(self, format=store.FORMAT))
        with store.whole(path) as partial:
            np.savez(partial, **{name: x for name, x in given.items() if x is not None})

    @classmethod
    def load(cls, path: Path) -> Predictions:
        with naming(path):
            file = open_npz(path, ("pred", "target", "words", "run"))
            if "format" in file:
                store.check_format(path, file["format"].tolist())
            return cls(**{f.name: file[f.name] for f in fields(cls) if f.name in file}).checked()


def _array(x: Any, name: str) -> Any:
    if hasattr(x, "detach"):  # a torch tensor
        x = x.detach().cpu()
        x = x.float() if x.is_floating_point() and x.element_size() < 4 else x
    try:
        x = np.asarray(x)
    except ValueError:
        raise ValueError(f"the rows of {name} differ in length") from None
    if x.dtype == object and all(isinstance(cell, str) for cell in x.flat):
        x = x.astype(str)
    if name in MATRICES or name == "scale":
        if x.dtype.kind not in "fiub":
            raise ValueError(f"{name} must be numbers, not {x.dtype}")
    if name in MATRICES:
        if x.ndim != 2 or not x.size:
            raise ValueError(f"{name} must be (trials, features), not {x.shape}")
        bad_rows = (~np.isfinite(x)).any(axis=1).sum()
        if bad_rows:
            raise ValueError(f"{name} has NaN or infinite values in {bad_rows} of {len(x)} rows")
    return x


def _check_scale(arrays: Any, trials: int) -> None:
    scale = arrays.get("scale", np.ones(1))
    if scale.size != 1 and ("fold" not in arrays or scale.shape != (trials,)):
        raise ValueError(f"scale must be one number, not {scale.shape}")
    if not np.all((scale > 0) & np.isfinite(scale)):
        raise ValueError(f"scale must be a positive number, not {scale.min()}")
    if scale.min() < 1 and "format" not in arrays:
        raise ValueError(
            f"scale is {scale.min():g}, which looks like a temperature; give its inverse, "
            f"{1 / scale.min():.4g}, the factor on cosines"
        )


def _check_shown(arrays: Any) -> None:
    """The arrays for each word shown come together, and hold the trials."""
    given = [name for name in FOR_EACH_WORD if name in arrays]
    if not given:
        return
    needed = ["shown_target", "shown_words", "shown_run", "is_trial"]
    needed += [f"shown_{name}" for name in ("group", "fold") if name in arrays]
    for name in needed:
        if name not in arrays:
            raise ValueError(f"{given[0]} needs {name} too")
    labels = {name: arrays[name] for name in given if name != "shown_target"}
    metrics.check_labels(len(arrays["shown_target"]), **labels)
    is_trial = arrays["is_trial"] = arrays["is_trial"].astype(bool)
    if not np.array_equal(arrays["shown_words"][is_trial], arrays["words"]):
        raise ValueError("the shown_words that is_trial marks are not the words of the trials")


def join(folds: Sequence[Predictions]) -> Predictions:
    """The folds of a cross-validation, one after another."""
    numbered = [
        replace(
            part,
            fold=np.full(len(part.words), number),
            shown_fold=np.full(len(part.shown_words), number),
            scale=np.full(len(part.words), part.scale),
        )
        for number, part in enumerate(folds, 1)
    ]
    joined = {
        name: np.concatenate([getattr(part, name) for part in numbered])
        for name in (*FOR_EACH_TRIAL, *FOR_EACH_WORD, "scale")
        if getattr(numbered[0], name) is not None
    }
    return replace(numbered[0], later_words=max(part.later_words for part in folds), **joined)
