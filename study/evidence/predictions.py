"""One model's predictions, and predictions.npz. N trials, among L words shown; D features.

A cross-validation is a list of `Predictions`, one for each fold. In a file they lie end to end.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

import eval as metrics
from eval import Array
from study import store
from study.data.formats import open_npz
from study.data.shown import Shown
from study.text import Refusal, naming

PREDICTIONS = "predictions.npz"
MOST_LATER_WORDS = 20
MATRICES = ("pred", "target", "last_pred", "masked_pred")  # (N, D)
SCALES = ("scale", "last_scale")  # one number, or (N,) with folds
LABELS = ("words", "run", "group", "fold", "previous", "onset", "is_new")  # (N,)
SINGLE = ("later_words", "simulated", "format", "note")
COLUMNS = {f"shown_{column.name}": column.name for column in fields(Shown)}  # (L,), in our files
COLUMNS["is_trial"] = COLUMNS.pop("shown_is_trial")
ARRAYS = (*MATRICES, *SCALES, *LABELS, *SINGLE, *COLUMNS, "shown_target", "shown_fold", "beyond")


@dataclass(frozen=True, eq=False)
class Predictions:
    shown: Shown  # its trials are those that were predicted
    pred: Array  # (N, D)
    target: Array  # (N, D)
    shown_target: Array  # (L, D) for the ladder: of every word, at the last epoch
    scale: float | None = None  # the factor on cosines
    later_words: int = 1  # how many of them a window reaches
    simulated: bool = False
    format: int | None = store.FORMAT  # None in another program's file
    is_new: Array | None = None  # (N,) no training trial had the trial's core word
    note: str = ""  # what `decode` knows, and an audit must say

    # A network's `pred` is from its best epoch. These are from the last, which nobody chose.
    last_pred: Array | None = None  # (N, D)
    last_scale: float | None = None
    masked_pred: Array | None = None  # (N, D) with each trial's own EEG withheld

    @property
    def trials(self) -> Shown:
        return self.shown[self.shown.is_trial]

    @property
    def from_network(self) -> bool:
        """Whether our network made them, so that another seed would have made others."""
        return self.last_pred is not None or self.format == 1

    def among(self, kept: Array) -> Predictions:
        """Of these (N,) trials alone. The others stay in the table, as neighbours."""
        is_trial = self.shown.is_trial.copy()
        is_trial[self.shown.is_trial] = kept
        by_trial = {name: getattr(self, name) for name in (*MATRICES, "is_new")}
        by_trial = {name: x[kept] for name, x in by_trial.items() if x is not None}
        return replace(self, shown=replace(self.shown, is_trial=is_trial), **by_trial)

    def at_last_epoch(self) -> Predictions:
        if self.last_pred is None:
            return self
        target = self.shown_target[self.shown.is_trial]
        return replace(self, pred=self.last_pred, target=target, scale=self.last_scale)


def save(path: Path, folds: Sequence[Predictions]) -> None:
    by_fold = []
    for number, p in enumerate(folds, 1):
        arrays = {name: getattr(p, name) for name in (*MATRICES, "shown_target", "is_new")}
        arrays |= {name: getattr(p.shown, column) for name, column in COLUMNS.items()}
        arrays |= {name: getattr(p.trials, name) for name in ("words", "run", "group")}
        if len(folds) > 1:
            arrays["fold"] = np.full(len(p.pred), number)
            arrays["shown_fold"] = np.full(len(p.shown_target), number)
            for name in SCALES:
                arrays[name] = getattr(p, name) and np.full(len(p.pred), getattr(p, name))
        by_fold.append({name: x for name, x in arrays.items() if x is not None})
    joined = {name: getattr(folds[0], name) for name in (*SCALES, *SINGLE)}
    joined |= {name: np.concatenate([own[name] for own in by_fold]) for name in by_fold[0]}
    with store.whole(path) as partial, partial.open("wb") as file:
        np.savez(file, **{name: x for name, x in joined.items() if x is not None})


def load(path: Path) -> list[Predictions]:
    with naming(path):
        file = open_npz(path, ("pred", "target", "words", "run"))
        if "format" in file:
            store.check_format(path, file["format"].tolist())
        return from_arrays({name: x for name, x in file.items() if name in ARRAYS})


def load_seeds(place: Path) -> list[list[Predictions]]:
    """A file, or a fit's folder: the folds of each of its seeds."""
    if not place.is_dir():
        return [load(place)]
    paths = sorted(place.glob(f"seed-*/{PREDICTIONS}")) or [place / PREDICTIONS]
    return [load(path) for path in paths]


def _array(x: Any, name: str) -> Array:
    if name not in ARRAYS:
        raise Refusal(f"there is no array {name}; docs/metrics.md lists them")
    if hasattr(x, "detach"):  # a torch tensor
        x = x.detach().cpu()
        x = x.float() if x.is_floating_point() and x.element_size() < 4 else x
    try:
        x = np.asarray(x)
    except ValueError:
        raise Refusal(f"the rows of {name} differ in length") from None
    if x.dtype == object and all(isinstance(cell, str) for cell in x.flat):
        x = x.astype(str)
    if name in ("words", "previous", "shown_words") and x.dtype.kind != "U":
        raise Refusal(f"{name} must be text, as shown to the reader")
    if (
        name in (*MATRICES, *SCALES, "shown_target", "onset", "is_new")
        and x.dtype.kind not in "fiub"
    ):
        raise Refusal(f"{name} must be numbers, not {x.dtype}")
    if name in (*MATRICES, "shown_target"):
        metrics.matrix(x, name)  # refuses another shape, and NaN
    return x


def _check(arrays: Mapping[str, Array]) -> None:
    n = len(arrays["target"])
    for name in MATRICES:
        if name in arrays and arrays[name].shape != arrays["target"].shape:
            raise Refusal(f"{name} is {arrays[name].shape} but target {arrays['target'].shape}")
    metrics.check_labels(n, **{name: arrays.get(name) for name in LABELS})
    if "beyond" in arrays and (arrays["beyond"].ndim > 2 or arrays["beyond"].shape[:1] != (n,)):
        raise Refusal(f"beyond is {arrays['beyond'].shape}, not ({n} trials, columns)")
    scale = arrays.get("scale", np.ones(1))
    if scale.size != 1 and ("fold" not in arrays or scale.shape != (n,)):
        raise Refusal(f"scale must be one number, not {scale.shape}")
    if 0 < scale.min() < 1 and "format" not in arrays:
        raise Refusal(
            f"scale is {scale.min():g}, which looks like a temperature; give its inverse, "
            f"{1 / scale.min():.4g}, the factor on cosines"
        )
    if arrays.get("later_words", np.ones(())).tolist() not in range(1, MOST_LATER_WORDS + 1):
        raise Refusal(f"later_words must be a whole number from 1 to {MOST_LATER_WORDS}")


def _stored_tables(arrays: Mapping[str, Array]) -> Iterator[tuple[Shown, Array]]:
    """Each fold's table and targets, as our own files hold them."""
    needed = {"shown_words", "shown_run", "is_trial"} | (
        {"shown_fold"} if "fold" in arrays else set()
    )
    if needed - set(arrays):
        raise Refusal(f"shown_target needs {', '.join(sorted(needed - set(arrays)))} too")
    columns = {column: arrays[name] for name, column in COLUMNS.items() if name in arrays}
    target = arrays["shown_target"]
    fold = arrays.get("shown_fold", np.zeros(len(target)))
    if {len(x) for x in (fold, *columns.values())} != {len(target)}:
        raise Refusal("the arrays for each word shown differ in length")
    if not np.array_equal(columns["words"][columns["is_trial"].astype(bool)], arrays["words"]):
        raise Refusal("the shown_words that is_trial marks are not the words of the trials")
    for rows in metrics.rows_by_label(metrics.codes(fold)):
        yield Shown.of(**{name: x[rows] for name, x in columns.items()}), target[rows]


def _tables_of_trials(arrays: Mapping[str, Array], fold: Array) -> Iterator[tuple[Shown, Array]]:
    """The same from a row for each trial. Every fold has the other folds' trials as neighbours.

    Where `previous` is not the row above, a word was dropped. It is put back as a neighbour, with
    the target that the same word has as a trial, or else the mean target.
    """
    words = arrays["words"]
    run = metrics.run_codes(arrays["run"], arrays.get("group"))
    above = np.full_like(words, "")
    for rows in metrics.rows_by_label(run):
        above[rows[1:]] = words[rows[:-1]]
    previous = arrays.get("previous", above)
    dropped = (previous != above) & (previous != "")

    source = np.repeat(np.arange(len(words)), 1 + dropped)  # a dropped word has its trial's labels
    is_trial = np.diff(source, append=len(words)) > 0
    shown_words = np.where(is_trial, words[source], previous[source])
    row_with = {metrics.core(word): row for row, word in enumerate(words.tolist())}
    like = [row_with.get(metrics.core(word), -1) for word in shown_words[~is_trial].tolist()]
    target_row = source.copy()
    target_row[~is_trial] = like
    target = np.vstack([arrays["target"], arrays["target"].mean(axis=0)])  # row -1 is the mean

    columns = {"group": metrics.codes(arrays.get("group", 0 * run))[source]}
    if "onset" in arrays:
        columns["onset"] = np.where(is_trial, arrays["onset"][source], np.nan)
    if "beyond" in arrays:
        columns["beyond"] = arrays["beyond"].reshape(len(words), -1)[source]
    shown = Shown.of(shown_words, run[source], **columns)
    if (shown.interval_s < 0).any():
        raise Refusal("onset falls within a run; give the rows in reading order")
    for number in range(fold.max() + 1):
        own, rows = shown.marked(is_trial & (fold[source] == number))
        yield own, target[target_row[rows]]


def from_arrays(given: Mapping[str, Any]) -> list[Predictions]:
    """The folds that the arrays of a predictions.npz hold, whoever made them."""
    arrays = {name: _array(x, name) for name, x in given.items() if x is not None}
    _check(arrays)
    n = len(arrays["target"])
    fold = metrics.codes(arrays.get("fold", np.zeros(n)))
    tables = _stored_tables(arrays) if "shown_target" in arrays else _tables_of_trials(arrays, fold)
    folds = []
    for rows, (shown, shown_target) in zip(metrics.rows_by_label(fold), tables, strict=True):
        own: Any = {name: arrays[name][rows] for name in (*MATRICES, "is_new") if name in arrays}
        own |= {"format": None} | {name: arrays[name].item() for name in SINGLE if name in arrays}
        for name in SCALES:
            if name in arrays:
                own[name] = float(np.broadcast_to(arrays[name].ravel(), n)[rows[0]])
        folds.append(Predictions(shown=shown, shown_target=shown_target, **own))
    return folds
