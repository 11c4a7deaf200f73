"""Any decoder's predictions, scored against the controls, and two decoders against each other.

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
from study.text import Refusal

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


def _ladder_input(p: Predictions, kept: Array) -> tuple[Array, Array, Shown, int]:
    """For the (N,) trials that are `kept`, at the last epoch.

    The decoders are the model and, for a sequence model, what a trial's own EEG adds to it.
    """
    pred = p.at_last_epoch().pred
    decoders = [pred] if p.masked_pred is None else [pred, pred - p.masked_pred]
    is_trial = p.shown.is_trial.copy()
    is_trial[p.shown.is_trial] = kept
    shown = replace(p.shown, is_trial=is_trial)
    return np.stack(decoders, axis=1)[kept], p.shown_target, shown, p.later_words


def ladder_terms(folds: Folds, among: Sequence[Array] | None = None) -> Terms:
    """`among` has for each fold the (N,) trials to use."""
    among = among or [np.ones(len(p.pred), bool) for p in folds]
    inputs = [_ladder_input(p, kept) for p, kept in zip(folds, among, strict=True) if kept.any()]
    return ladder.pool([ladder.terms(*own, folds=len(inputs)) for own in inputs])


def _on_new_words(folds: Folds) -> Scores:
    """The last rung of the new words' own ladder, from the folds that have enough of them."""
    by_fold = [
        ladder.new_word_terms(*_ladder_input(p, p.is_new.astype(bool)))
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
        among = np.split(frequency_bin == number, borders)
        scores |= prefixed(f"{name}_", ladder.summaries(ladder_terms(folds, among))[0])
    return scores


def audit(folds: Folds) -> Scores:
    """What `audit --json` prints: the scores, and what they cannot tell."""
    p = folds[0]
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
    if p.format == 1:
        notes.append(
            "This fit stored only the epoch that was chosen on these trials, which can inflate "
            "the ladder, and not what a trial's own EEG adds to a transformer."
        )
    return score(folds) | {"centred": p.scale is None, "simulated": p.simulated, "notes": notes}


def _same_partition(a: Array, b: Array) -> bool:
    return metrics.run_codes(a, b).max() == metrics.codes(a).max() == metrics.codes(b).max()


def compare(a: Folds, b: Folds) -> Scores:
    """Each decoder's ladder, and that of a less b, paired trial by trial."""
    trials_a, trials_b = (join([p.trials for p in folds]) for folds in (a, b))
    same_words = np.array_equal(trials_a.words, trials_b.words)
    if not same_words or not _same_partition(trials_a.run, trials_b.run):
        raise Refusal(
            f"the files hold different trials, {len(trials_a.words)} and {len(trials_b.words)}; "
            "their words, runs and folds must agree"
        )
    terms_a = ladder_terms(a)
    terms_b = ladder_terms(b)
    values = np.stack([terms_a.values[0], terms_b.values[0], terms_a.values[0] - terms_b.values[0]])
    inflation = np.maximum(terms_a.inflation, terms_b.inflation)
    ladders = ladder.summaries(terms_a._replace(values=values, inflation=inflation))
    found: Scores = dict(zip(("a", "b", "difference"), ladders, strict=True))

    def better(rung: str) -> str:
        if found["difference"][f"{rung}_low"] > 0:
            return "A"
        return "B" if found["difference"][f"{rung}_high"] < 0 else "neither"

    found["better"] = better("dprime")
    found["better_beyond_length"] = better("dprime_beyond_length")
    found["simulated"] = a[0].simulated or b[0].simulated
    return found
