"""The ladder: d′, and how much of it survives as each look-alike of word decoding is taken away.

d′ is how many standard deviations the true word's match stands above the other words'. With p and
t the predictions and targets after a rung's nuisances are regressed out of both,

    d′ = mean(pᵢ·tᵢ) / √trace(Cp Ct),    where Cp = pᵀp / N and Ct = tᵀt / N.

The divisor is the root mean square of pᵢ·tⱼ over all pairs, so no temperature enters. This file
needs numpy, scipy and eval.py. Shapes: L words shown, N trials among them, D features,
K regressors, M decoders that are judged on the same trials.

To add a rung, put it in RUNGS, and its columns in what `_regressors` returns.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

import eval as metrics
from eval import Array, Refusal, codes, core, rows_by_label

RUNGS = {  # each takes away what it names, and all that the rungs above it do
    "dprime": "knowing only the passage or the person",
    "dprime_beyond_time": "slow drift",
    "dprime_beyond_neighbours": "the place in the sentence, and nearby words",
    "dprime_beyond_length": "the word's length",
}
BLOCK_TRIALS = 20  # the time rung takes away the mean of this many
EARLIER_WORDS = 2
FLOOR = 0.05  # a network is not additive in what it knows, so a trace of a rung can survive it
FEWEST_PEOPLE = 8  # to be the clusters of an interval; with fewer, stretches of trials are
STRETCH_TRIALS = 100
CHUNK = 1024  # rows at a time, which bounds memory
OWN = "own_"  # before the keys of the ladder of what a trial's own EEG adds to a sequence model

Shown = Any  # the (L,) columns of study.data.shown.Shown; `ladder` makes them from plain arrays


# The nuisances


def _one_hot(values: Array, most: int) -> Array:
    """(rows, up to `most`): a column for each of the commonest values."""
    distinct, counts = np.unique(values, return_counts=True)
    return values[:, None] == distinct[np.argsort(-counts, kind="stable")[:most]]


def _flexible(size: Array, most: int) -> Array:
    """Columns from which any usual function of a count can be made."""
    return np.column_stack([size, np.log1p(size), _one_hot(size, most)]).astype(np.float32)


def _leading_components(target: Array, count: int) -> Array:
    sample = target[:: math.ceil(len(target) / 20_000)].astype(float)
    mean = sample.mean(axis=0)
    _, axes = np.linalg.eigh((sample - mean).T @ (sample - mean))
    axes = axes[:, ::-1][:, :count]
    return np.concatenate([(target[rows] - mean) @ axes for rows in _chunks(len(target))])


def _place(label: Array) -> Array:
    """For each row, how many rows above it have its label."""
    order = np.argsort(label, kind="stable")
    place = np.empty(len(label), int)
    place[order] = np.arange(len(label)) - np.searchsorted(label[order], label[order])
    return place


def _parts(run: Array, ends: Array) -> Array:
    """A label for each part of a run, where a part `ends` at the words that are marked."""
    part = np.zeros(len(run), int)
    for rows in rows_by_label(run):
        part[rows[1:]] = ends[rows[:-1]].cumsum()
    return run * len(run) + part


def _beside(run: Array, step: int) -> Array:
    """For each row, that of the word `step` places on in its run, or -1."""
    order = np.argsort(run, kind="stable")
    other = np.empty(len(run), int)
    other[order] = np.roll(order, -step)
    place = _place(run) + step
    return np.where((place >= 0) & (place < np.bincount(run)[run]), other, -1)


def _chunks(length: int) -> list[slice]:
    return [slice(start, start + CHUNK) for start in range(0, length, CHUNK)]


def _means(x: Array, label: Array) -> Array:
    """(labels, columns): the mean of the rows that have each label."""
    totals = np.zeros((label.max() + 1, x.shape[1]))
    for rows in _chunks(len(x)):
        present, own = np.unique(label[rows], return_inverse=True)
        members = csr_array((np.ones(len(own)), (own, np.arange(len(own)))))
        totals[present] += members @ x[rows].astype(float)
    return totals / np.bincount(label)[:, None]


def _regressors(shown: Shown, target: Array, later_words: int, budget: int) -> list[list[Array]]:
    """For each rung below time, its own (N, some) columns. A smaller `budget` affords fewer."""
    rows = np.flatnonzero(shown.is_trial)
    forms, form = np.unique(shown.words, return_inverse=True)
    cores = np.array([core(word) for word in forms.tolist()])
    identity = codes(cores)[form]
    shown_length = np.char.str_len(forms)[form]
    core_length = np.char.str_len(cores)[form]
    capital = np.array([any(c.isupper() for c in word) for word in forms.tolist()])[form]
    log_count = np.log(np.bincount(identity))[identity]

    as_neighbour = np.column_stack(
        [
            np.ones(len(form)),
            _flexible(shown_length, min(8, budget // 400)),
            log_count,
            capital,
            shown_length > core_length,
            _leading_components(target, min(64, budget // 100)),
            _one_hot(identity, min(64, budget // 50)),
        ]
    ).astype(np.float32)
    steps = [*range(-EARLIER_WORDS, 0), *range(1, later_words + 1)]
    beside = {step: _beside(shown.run, step)[rows] for step in steps}
    neighbours = [as_neighbour[other] * (other[:, None] >= 0) for other in beside.values()]
    in_sentence = _place(_parts(shown.run, shown.ends_sentence))[rows]
    neighbours.append(_flexible(in_sentence, min(20, budget // 50)))

    length = [_flexible(x[rows], min(20, budget // 20)) for x in (shown_length, core_length)]
    # A network mixes the lengths that it sees, so the word's own enters times each neighbour's.
    common_length = _flexible(shown_length[rows], min(8, budget // 400))[:, 1:]
    for other in (beside[-1], beside[1]):
        length.append(common_length * np.log1p(shown_length[other] * (other >= 0))[:, None])
    return [neighbours, length]


class Nuisances(NamedTuple):
    """All that the rungs regress out of one set of trials."""

    run: Array  # (N,)
    block: Array  # (N,)
    regressors: Array  # (N, K), less each block's mean
    inverses: list[Array]  # for each rung below time: of XᵀX, for the first columns that it uses
    inflation: Array  # for each rung, the factor on its variance; NaN if nothing is left to test


def nuisances(shown: Shown, target: Array, later_words: int, text: Array) -> Nuisances:
    distinct = len(np.unique(text))
    by_rung = _regressors(shown, target, later_words, distinct)
    widths = np.cumsum([sum(part.shape[1] for part in columns) for columns in by_rung])
    x = np.concatenate(sum(by_rung, []), axis=1, dtype=np.float32)

    run = codes(shown.run[shown.is_trial])
    block = codes(run * len(run) + _place(run) // BLOCK_TRIALS)
    block_means = _means(x, block)
    gram = np.zeros((x.shape[1], x.shape[1]))
    for chunk in _chunks(len(x)):
        x[chunk] -= block_means[block[chunk]]
        gram += _gram(x[chunk].astype(float))

    # Each regressor uses up a distinct trial. The means use up their share of all trials.
    used = [distinct * (run.max() + 1) / len(x), distinct * (block.max() + 1) / len(x)]
    size = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    inverses = []
    for k in widths:
        sizes = np.outer(size[:k], size[:k])
        variances, axes = np.linalg.eigh(gram[:k, :k] / sizes)
        kept = variances > 1e-9  # many regressors are sums of others, so this is a pseudo-inverse
        inverses.append((axes[:, kept] / variances[kept]) @ axes[:, kept].T / sizes)
        used.append(used[1] + kept.sum())
    inflation = [distinct / (distinct - n) if distinct > n + 1e-6 else math.nan for n in used]
    return Nuisances(run, block, x, inverses, np.array(inflation))


# d′


def _gram(x: Array) -> Array:
    return x.swapaxes(-1, -2) @ x


def _residuals(x: Array, of: Nuisances) -> Iterator[Array]:
    """(N, M, D) less each rung's nuisances: (rungs, M, rows, D), for a chunk of rows at a time."""
    flat = x.reshape(len(x), -1)
    run_means = _means(flat, of.run)
    block_means = _means(flat, of.block)
    chunks = _chunks(len(x))
    covariance = sum(of.regressors[r].T @ (flat[r] - block_means[of.block[r]]) for r in chunks)
    weights = [inverse @ np.asarray(covariance)[: len(inverse)] for inverse in of.inverses]
    for rows in chunks:
        regressors = of.regressors[rows].astype(float)
        rungs = np.empty((len(of.inflation), *flat[rows].shape))
        np.subtract(flat[rows], run_means[of.run[rows]], out=rungs[0])
        beyond_time = np.subtract(flat[rows], block_means[of.block[rows]], out=rungs[1])
        for rung, w in zip(rungs[2:], weights, strict=True):
            np.subtract(beyond_time, regressors[:, : len(w)] @ w, out=rung)
        yield rungs.reshape(len(rungs), -1, *x.shape[1:]).swapaxes(1, 2)


def _shares(pred: Array, target: Array, of: Nuisances) -> Array:
    """(M, rungs, N): each trial's pᵢ·tᵢ / √trace(Cp Ct), for (N, M, D) predictions of (N, D)."""
    n = len(target)
    matches = []
    cp = ct = np.zeros(())
    for p, t in zip(_residuals(pred, of), _residuals(target[:, None], of), strict=True):
        matches.append(np.einsum("...d,...d", p, t))
        cp = cp + _gram(p) / n
        ct = ct + _gram(t) / n
    spread = np.sqrt(np.einsum("...ij,...ij", cp, ct).clip(min=0))  # (rungs, M)

    # Where the nuisances explain everything, only rounding is left, and d′ is zero.
    for x, covariance in ((pred, cp), (target[:, None], ct)):
        variance = np.einsum("...ii", covariance)
        rounding = 1e-10 * variance[0] + 1e-26 * np.square(x[:CHUNK], dtype=float).sum(2).mean(0)
        spread = np.where(variance > rounding, spread, 0)
    spread[spread == 0] = math.inf
    return (np.concatenate(matches, axis=2) / spread[..., None]).swapaxes(0, 1)


class Terms(NamedTuple):
    """Each trial's share of d′, and what its interval needs. Folds are joined end to end."""

    values: Array  # (M, rungs, N)
    inflation: Array  # (rungs, N)
    person: Array  # (N,)
    run: Array  # (N,)
    text: Array  # (N,) a number for the word with both its neighbours, the same in every fold

    def of(self, rows: Array) -> Terms:
        return Terms(*(x[..., rows] for x in self))


def terms(pred: Array, target: Array, shown: Shown, later_words: int = 1) -> Terms:
    """For (N, M, D) predictions of one fold, and the (L, D) targets of all its words."""
    is_trial = shown.is_trial
    text = metrics.phrases(shown.words, shown.run)[is_trial]
    of = nuisances(shown, target, later_words, text)
    values = _shares(pred, target[is_trial], of)
    inflation = np.broadcast_to(of.inflation[:, None], values.shape[1:])
    return Terms(values, inflation, shown.group[is_trial], shown.run[is_trial], text)


def pool(folds: Sequence[Terms]) -> Terms:
    """Folds are not independent, since each trains on the others: that doubles the variance."""
    joined = Terms(*(np.concatenate(parts, axis=-1) for parts in zip(*folds, strict=True)))
    return joined._replace(inflation=joined.inflation * min(len(folds), 2))


# Intervals, and what is shown


def summaries(found: Terms) -> list[dict[str, float]]:
    """For each decoder, each rung's d′ with its 95% interval. One that has none has no value."""
    cluster = codes(found.person)
    if cluster.max() + 1 < FEWEST_PEOPLE:
        cluster = found.run * len(cluster) + _place(found.run) // STRETCH_TRIALS
    decoders, rungs, n = found.values.shape
    inflation = np.tile(found.inflation.mean(axis=1), decoders)
    estimates = metrics.interval(found.values.reshape(-1, n), cluster, found.text, inflation)
    ladders: list[dict[str, float]] = [{} for _ in range(decoders)]
    for i, estimate in enumerate(estimates):
        if math.isnan(estimate.error):
            estimate = estimate._replace(value=math.nan)
        ladders[i // rungs] |= estimate.named(list(RUNGS)[i % rungs])
    return ladders


def shown_rungs(scores: Mapping[str, float], prefix: str = "") -> list[str]:
    """Those, from the top, whose interval lies above zero and above 5% of the one before."""
    shown = []
    previous = 0.0
    for key in RUNGS:
        if not scores.get(f"{prefix}{key}_low", math.nan) > FLOOR * previous:
            break
        shown.append(key)
        previous = scores[prefix + key]
    return shown


def verdict(scores: Mapping[str, float]) -> str:
    """From the ladder and, where that shows nothing, from the paper's gains in mixed pools."""
    shown = shown_rungs(scores)
    own = shown_rungs(scores, OWN) if f"{OWN}dprime" in scores else shown
    for key, name in (("dprime_beyond_length", "word"), ("dprime_beyond_neighbours", "length")):
        if key in shown and key in own:  # earlier words' EEG can predict a word by its context
            return name
    if shown:
        return "context"
    tracks_passage = all(scores.get(f"{key}_low", 0) > 0 for key in ("overall", "context_tracking"))
    return "passage" if tracks_passage else "nothing"


def ladder(
    pred: Any,
    target: Any,
    words: Any,
    run: Any,
    group: Any = None,
    is_trial: Any = None,
    later_words: int = 1,
) -> dict[str, float]:
    """Each of RUNGS, with `_low` and `_high`. A rung that the data cannot give is NaN.

    target (L, D), words, run and group have a row for each word shown, in reading order. pred has
    one for each trial: give `is_trial` (L,) if some words are none, since those are still
    neighbours. `later_words` is how many a window reaches.
    """
    pred = np.asarray(pred)
    target = np.asarray(target)
    metrics.check_labels(len(target), words=words, run=run, group=group, is_trial=is_trial)
    is_trial = np.ones(len(target), bool) if is_trial is None else np.asarray(is_trial, bool)
    if target.ndim != 2 or pred.shape != target[is_trial].shape:
        raise Refusal(f"pred must have a row for each trial, as wide as target {target.shape}")
    if not np.isfinite(pred).all() or not np.isfinite(target).all():
        raise Refusal("pred or target has NaN or infinite values")
    shown = SimpleNamespace(
        words=np.asarray(words, str),
        run=metrics.run_codes(run, group),
        group=np.zeros(len(target), int) if group is None else codes(group),
        is_trial=is_trial,
        ends_sentence=np.array([metrics.ends_sentence(word) for word in words]),
    )
    return summaries(terms(pred[:, None], target, shown, later_words))[0]
