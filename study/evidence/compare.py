"""Is A better than B? Each side is one method's seeds, and each seed a list of folds."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from scipy.special import stdtrit

import eval as metrics
from eval import Array
from study.evidence import audit, ladder
from study.evidence.audit import Folds, Scores
from study.evidence.predictions import Predictions
from study.text import Refusal

ONE_SEED = (
    "No winner is named, since a side has one seed of the network, and seeds differ by more than "
    "these intervals. Fit each with --seed 0 --seed 1 --seed 2, and give audit the two folders."
)
FOREIGN = (
    "Another program's file is compared as these predictions, not as a method: training it again "
    "could change the outcome."
)


def _trials(folds: Folds) -> list[tuple[str, int]]:
    """Each one's word, and a number for its run within its fold."""
    numbers: dict[tuple[int, int], int] = {}
    trials = []
    for fold, p in enumerate(folds):
        for word, run in zip(p.trials.words, p.trials.run, strict=True):
            trials.append((word, numbers.setdefault((fold, run), len(numbers))))
    return trials


def _have_same_trials(fits: Sequence[Folds]) -> bool:
    first, *others = map(_trials, fits)
    return all(own == first for own in others)


def _trial_names(p: Predictions) -> Array:
    """(N,) a number for a trial's run, that run's text, and its place there."""
    names = np.zeros(len(p.shown.run), np.int64)
    for rows in metrics.rows_by_label(metrics.codes(p.shown.run)):
        names[rows] = hash((p.shown.run[rows[0]], *p.shown.words[rows])) // 2 + np.arange(len(rows))
    return names[p.shown.is_trial]


def _on_common_trials(fits: Sequence[Folds]) -> Sequence[Folds]:
    """A setting can change what is rejected. Only our own files tell which trials those were."""
    if _have_same_trials(fits):
        return fits
    names = [[*map(_trial_names, folds)] for folds in fits]
    common = reduce(np.intersect1d, map(np.concatenate, names))
    fits = [
        audit.among(folds, [np.isin(x, common) for x in own])
        for folds, own in zip(fits, names, strict=True)
    ]
    if not all(folds and folds[0].format for folds in fits) or not _have_same_trials(fits):
        raise Refusal("the files hold different trials; their words, runs and folds must agree")
    return fits


def _seed_margin(*sides: Array) -> Array:
    """(rungs,) half of Welch's 95% interval, from each side's (seeds, rungs, N) terms."""
    variance = per_freedom = np.zeros(sides[0].shape[1])
    for terms in sides:
        seeds = len(terms)
        if seeds > 1:
            own = terms.mean(axis=2).var(axis=0, ddof=1) / seeds
            variance = variance + own
            per_freedom = per_freedom + own**2 / (seeds - 1)
    freedom = (variance**2 / per_freedom.clip(1e-300)).clip(1)
    return stdtrit(freedom, 0.975) * np.sqrt(variance)


def compare(a: Sequence[Folds], b: Sequence[Folds]) -> Scores:
    """The ladders of a, of b, and of a less b, paired trial by trial.

    Each is the mean over seeds. Its margins for the trials and for the seeds add as squares.
    """
    fits = _on_common_trials([*a, *b])
    terms = [audit.ladder_terms(folds) for folds in fits]
    rungs = len(ladder.RUNGS)
    terms_a, terms_b = np.split(np.array([own.values[0, :rungs] for own in terms]), [len(a)])
    means = terms_a.mean(axis=0), terms_b.mean(axis=0)
    paired = terms[0]._replace(
        values=np.stack([*means, means[0] - means[1]]),
        inflation=np.max([own.inflation[:rungs] for own in terms], axis=0),
    )

    found: Scores = {}
    sides = {"a": [terms_a], "b": [terms_b], "difference": [terms_a, terms_b]}
    for name, scores in zip(sides, ladder.summaries(paired), strict=True):
        own = found[name] = {}
        for key, of_seeds in zip(ladder.RUNGS, _seed_margin(*sides[name]), strict=True):
            value = scores[key]
            margin = float(np.hypot(scores[f"{key}_high"] - value, of_seeds))
            own |= {key: value, f"{key}_low": value - margin, f"{key}_high": value + margin}

    firsts = [folds[0] for folds in fits]
    notes = sorted({p.note for p in firsts if p.note})
    if any(p.format is None for p in firsts):
        notes.append(FOREIGN)
    has_one_seed = any(len(side) == 1 and side[0][0].from_network for side in (a, b))
    if has_one_seed:
        notes.append(ONE_SEED)

    def better(rung: str) -> str:
        if found["difference"][f"{rung}_low"] > 0 and not has_one_seed:
            return "A"
        return "B" if found["difference"][f"{rung}_high"] < 0 and not has_one_seed else "neither"

    return found | {
        "better": better("dprime"),
        "better_beyond_length": better("dprime_beyond_length"),
        "seeds": [len(a), len(b)],
        "trials": terms_a.shape[2],
        "simulated": any(p.simulated for p in firsts),
        "notes": notes,
    }
