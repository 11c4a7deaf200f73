"""Any decoder's predictions, scored against the controls.

Each fold is scored in its own space. Only then are the trials' terms pooled.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import eval as metrics
from eval import Array
from study.data.shown import Shown, join
from study.evidence import ladder
from study.evidence.ladder import COLUMNS, NEW_WORDS, OWN, Terms
from study.evidence.predictions import Predictions

ENDS = ("", "_low", "_high")
Folds = Sequence[Predictions]
Scores = dict[str, Any]  # by the keys of docs/metrics.md: floats, NaN for no value, and `verdict`


def prefixed(prefix: str, scores: Mapping[str, float]) -> Scores:
    return {prefix + key: value for key, value in scores.items()}


def judged(scores: Mapping[str, float]) -> Scores:
    return {**scores, "verdict": ladder.verdict(scores)}


def judged_together(family: Sequence[Scores]) -> list[Scores]:
    verdicts = ladder.family_verdicts(family)
    return [scores | {"verdict": own} for scores, own in zip(family, verdicts, strict=True)]


def _centred(x: Array) -> Array:
    return (x - x.mean(axis=0, dtype=float)).astype(np.float32)


def gains(folds: Folds, seed: int = 0) -> Scores:
    """The paper's gains. With no scale, both sides are centred, as regression decoders need."""
    by_fold = []
    for p in folds:
        if p.scale is None:
            p = replace(p, pred=_centred(p.pred), target=_centred(p.target))
        scale = metrics.CLIP_SCALE if p.scale is None else p.scale
        rng = np.random.default_rng(seed)
        trials = metrics.prepare(p.target, p.trials.words, p.trials.run, scale, rng)
        by_fold.append(metrics.score_by_trial(p.pred, trials, rng))
    with_intervals, others = (
        {key: np.concatenate([own[key] for own in parts]) for key in parts[0]}
        for parts in zip(*by_fold, strict=True)
    )
    scored = join([p.trials for p in folds])
    labels = scored.words, scored.run, scored.group
    return metrics.summary((with_intervals, others), *labels, inflation=min(len(folds), 2))


def among(folds: Folds, kept: Sequence[Array]) -> Folds:
    """`kept` has for each fold the (N,) trials to use."""
    return [p.among(own) for p, own in zip(folds, kept, strict=True) if own.any()]


def _ladder_input(p: Predictions) -> tuple[Array, Array, Shown, int]:
    """At the last epoch: the model and, for a sequence model, what a trial's own EEG adds to it."""
    pred = p.at_last_epoch().pred
    decoders = [pred] if p.masked_pred is None else [pred, pred - p.masked_pred]
    return np.stack(decoders, axis=1), p.shown_target, p.shown, p.later_words


def ladder_terms(folds: Folds) -> Terms:
    return ladder.pool([ladder.terms(*_ladder_input(p), folds=len(folds)) for p in folds])


def _on_new_words(folds: Folds) -> Scores:
    """The last rung of the new words' own ladder, from the folds that have enough of them."""
    by_fold = [
        ladder.new_word_terms(*_ladder_input(p.among(p.is_new.astype(bool))))
        for p in folds
        if p.is_new is not None and p.is_new.any()
    ]
    by_fold = [terms for terms in by_fold if not np.isnan(terms.inflation).any()]
    last = ladder.summaries(ladder.pool(by_fold))[-1] if by_fold else {}  # of a trial's own EEG
    share = np.mean(np.concatenate([[math.nan] if p.is_new is None else p.is_new for p in folds]))
    scores = {NEW_WORDS + end: last.get(COLUMNS + end, math.nan) for end in ENDS}
    return scores | {"new_words_share": float(share)}


def ladder_scores(folds: Folds, terms: Terms) -> Scores:
    """All that the ladder says of the folds' decoder, which is the first of `terms`."""
    terms = terms._replace(values=terms.values[: 1 if folds[0].masked_pred is None else 2])
    whole, *own = ladder.summaries(terms)
    scores = whole | {COLUMNS + end: whole.get(COLUMNS + end, math.nan) for end in ENDS}
    scores |= _on_new_words(folds) | {"block_correlation": float(terms.likeness.mean())}
    scores |= prefixed("people_", ladder.summaries(terms, of_people=True)[0])
    return scores | prefixed(OWN, own[0] if own else {})


def score(folds: Folds, seed: int = 0) -> Scores:
    """The gains, the ladder and the verdict."""
    scores = gains(folds, seed) | ladder_scores(folds, ladder_terms(folds))
    if folds[0].last_scale is not None:
        last = gains([p.at_last_epoch() for p in folds], seed)
        scores |= {f"selection_free{end}": last[f"within_run{end}"] for end in ENDS}
    return judged(scores)


def by_frequency(folds: Folds, seed: int) -> Scores:
    """The ladder among the rare words alone, and among the mid-frequency words.

    Each is a ladder of its own: a share of all words' terms would hold what sets the bins apart.
    """
    word = metrics.codes([metrics.core(word) for p in folds for word in p.trials.words.tolist()])
    word = np.random.default_rng(seed).permutation(word.max() + 1)[word]
    frequency_bin = metrics.frequency_bins(word, np.ones(len(word), bool))
    borders = np.cumsum([len(p.pred) for p in folds])[:-1]
    scores: Scores = {}
    for number, name in enumerate(metrics.BINS[:2]):
        in_bin = among(folds, np.split(frequency_bin == number, borders))
        scores |= prefixed(f"{name}_", ladder.summaries(ladder_terms(in_bin))[0])
    return scores


def audit(folds: Folds) -> Scores:
    """What `audit --json` prints: the scores, and what they cannot tell."""
    p = folds[0]
    notes = [p.note] if p.note else []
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
    if p.format == 1:
        notes.append(
            "This fit stored only the epoch that was chosen on these trials, which can inflate "
            "the ladder, and not what a trial's own EEG adds to a transformer."
        )
    return score(folds) | {"centred": p.scale is None, "simulated": p.simulated, "notes": notes}
