"""Any decoder's predictions, scored against the controls, and two decoders against each other."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

import eval as metrics
from eval import Array
from study import store
from study.evidence import ladder
from study.evidence.ladder import RUNGS, Terms
from study.evidence.predictions import Predictions
from study.evidence.verdict import OWN, verdict


def _with_words_between(p: Predictions) -> Predictions:
    """Fill in the arrays for each word shown, from what a plain file tells.

    Where `previous` is not the row above, a word was dropped. It is put back as a neighbour, with
    the target that the same word has as a trial, or else the mean target.
    """
    n = len(p.words)
    dropped = np.zeros(n, bool)
    if p.previous is not None:
        group = np.zeros(n, int) if p.group is None else metrics.codes(p.group)
        above = metrics.words_before(p.words, metrics.codes(group * n + metrics.codes(p.run)))
        dropped = (p.previous != above) & (p.previous != "")
    source = np.repeat(np.arange(n), 1 + dropped)  # a dropped word takes its trial's labels
    is_trial = np.diff(source, append=n) > 0
    words, target = p.words, p.target
    if dropped.any():
        words = np.where(is_trial, p.words[source], p.previous[source])
        row_with = {metrics.core(word): row for row, word in enumerate(p.words.tolist())}
        target = p.target[source].astype(np.result_type(p.target, np.float32), copy=False)
        mean = p.target.mean(axis=0)
        for place in np.flatnonzero(~is_trial):
            row = row_with.get(metrics.core(words[place]))
            target[place] = mean if row is None else p.target[row]
    return replace(
        p,
        shown_target=target,
        shown_words=words,
        shown_run=p.run[source],
        shown_group=None if p.group is None else p.group[source],
        is_trial=is_trial,
    )


def fold_terms(p: Predictions, preds: Array) -> list[Terms]:
    """The ladder's terms in one fold, for each of M decoders' (N, M, D) predictions."""
    p = p if p.is_trial is not None else _with_words_between(p)
    return ladder.ladder_terms(
        preds,
        p.shown_target,
        p.shown_words,
        p.shown_run,
        p.shown_group,
        p.is_trial,
        p.later_words,
        p.shown_item,
    )


def pooled_terms(p: Predictions) -> list[Terms]:
    """The decoder's terms and, for a sequence model, those of what a trial's own EEG adds.

    Each fold gets its own ladder, since each has its own space. Only then are the terms pooled.
    """
    by_fold = []
    for part in p.folds():
        pred = part.pred if part.last_pred is None else part.last_pred
        preds = pred[:, None]
        if part.masked_pred is not None:
            preds = np.stack([pred, pred - part.masked_pred], axis=1)
        by_fold.append(fold_terms(part, preds))
    return [ladder.pool(folds) for folds in zip(*by_fold, strict=True)]


def ladder_scores(terms: list[Terms]) -> dict[str, float]:
    scores = ladder.summary(terms[0])
    for own in terms[1:]:
        scores |= {OWN + key: value for key, value in ladder.summary(own).items()}
    return scores


def by_frequency(p: Predictions, seed: int) -> dict[str, float]:
    """The ladder among the rare words alone, and among the mid-frequency words, for our own fits.

    Each is a ladder of its own: a share of all words' terms would hold what sets the bins apart.
    """
    word = metrics.codes([metrics.core(shown) for shown in p.words.tolist()])
    word = np.random.default_rng(seed).permutation(word.max() + 1)[word]
    frequency_bin = metrics.frequency_bins(word, np.ones(len(word), bool))
    scores: dict[str, float] = {}
    for number, name in enumerate(metrics.BINS[:2]):
        found = dict.fromkeys((key + end for key in RUNGS for end in ("", "_low", "_high")), np.nan)
        if (frequency_bin == number).any():
            found = ladder.summary(pooled_terms(p.only(frequency_bin == number))[0])
        scores |= {f"{name}_{key}": value for key, value in found.items()}
    return scores


def difference(a: Terms, b: Terms) -> dict[str, float]:
    """The ladder of a less that of b, paired trial by trial."""
    inflation = np.maximum(a.inflation, b.inflation)
    return ladder.summary(a._replace(values=a.values - b.values, inflation=inflation))


def gains(p: Predictions, seed: int = 0) -> dict[str, float]:
    """The paper's gains. With no scale, both sides are centred, as regression decoders need."""
    pred, target, scale = p.pred, p.target, p.scale
    if scale is None:
        scale = metrics.CLIP_SCALE
        fold = np.zeros(len(pred), int) if p.fold is None else metrics.codes(p.fold)
        pred, target = (_centred(x, fold) for x in (pred, target))
    return metrics.score(pred, target, p.words, p.run, scale, seed, p.group, p.previous, p.fold)


def _centred(x: Array, fold: Array) -> Array:
    out = np.empty(x.shape, np.float32)
    for rows in metrics.rows_by_label(fold):
        parts = np.array_split(rows, 1 + len(rows) // 10_000)
        mean = sum(x[part].sum(axis=0, dtype=float) for part in parts) / len(rows)
        for part in parts:
            out[part] = x[part] - mean
    return out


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


def _notes(p: Predictions) -> list[str]:
    notes = []
    if p.scale is None:
        notes.append(
            "The file has no scale, so for the gains predictions and targets were centred, as "
            "regression decoders need, and scored at 1/0.07."
        )
    if p.format is None:
        notes.append(
            "This assumes, and cannot see, that the text of these trials was held out from "
            "training, that the checkpoint and the settings were not chosen on these trials, that "
            "the decoder had no positional input, and that a window reaches no more later words "
            f"than later_words, which is {p.later_words}."
        )
    elif p.is_trial is None:
        notes.append(
            "This fit stored only the epoch that was chosen on these trials, which can inflate "
            "the ladder, and not what a trial's own EEG adds to a transformer."
        )
    return notes


def audit(p: Predictions) -> Audit:
    scores = gains(p) | ladder_scores(pooled_terms(p))
    return Audit(scores, verdict(scores), p.scale is None, p.simulated, _notes(p))


class Comparison(NamedTuple):
    """Two decoders on the same trials."""

    a: dict[str, float]  # ladders
    b: dict[str, float]
    difference: dict[str, float]  # a less b
    simulated: bool

    def better(self, rung: str = RUNGS[0]) -> str:
        if self.difference[f"{rung}_low"] > 0:
            return "A"
        return "B" if self.difference[f"{rung}_high"] < 0 else "neither"

    def as_json(self) -> Any:
        better = {"better": self.better(), "better_beyond_length": self.better(RUNGS[3])}
        return store.plain(self._asdict() | better)


def _same_partition(a: Array | None, b: Array | None) -> bool:
    if a is None or b is None:
        return a is b
    pairs = metrics.codes(np.column_stack([metrics.codes(a), metrics.codes(b)]))
    return pairs.max() == metrics.codes(a).max() == metrics.codes(b).max()


def compare(a: Predictions, b: Predictions) -> Comparison:
    if len(a.words) != len(b.words):
        raise ValueError(
            f"the files hold different trials, {len(a.words)} and {len(b.words)}; decoders can be "
            "compared only on the same trials"
        )
    differing = np.flatnonzero(a.words != b.words)
    if len(differing):
        row = differing[0]
        raise ValueError(
            f"the files hold different trials: row {row + 1} is {str(a.words[row])!r} in one and "
            f"{str(b.words[row])!r} in the other"
        )
    if a.group is None or b.group is None:  # then the one's labels serve both
        labelled = b if a.group is None else a
        a, b = (replace(p, group=labelled.group) for p in (a, b))
    for name in ("run", "group", "fold"):
        if not _same_partition(getattr(a, name), getattr(b, name)):
            raise ValueError(f"the files hold different trials: their {name} labels disagree")
    b = replace(b, fold=a.fold) if b.shown_fold is None else b
    terms_a = pooled_terms(a)[0]
    terms_b = pooled_terms(b)[0]
    return Comparison(
        a=ladder.summary(terms_a),
        b=ladder.summary(terms_b),
        difference=difference(terms_a, terms_b),
        simulated=a.simulated or b.simulated,
    )
