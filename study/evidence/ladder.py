"""The ladder: d′, and how much of it survives as each look-alike of word decoding is taken away.

d′ is how many standard deviations the true word's match stands above the other words'. With p and
t the predictions and targets after a rung's nuisances are regressed out of both,

    d′ = mean(pᵢ·tᵢ) / √trace(Cp Ct),    where Cp = pᵀp / N and Ct = tᵀt / N.

The divisor is the root mean square of pᵢ·tⱼ over all pairs, so no temperature enters. This file
needs numpy, scipy and eval.py. Shapes: L words shown, N trials among them, D features,
K regressors, M decoders that are judged on the same trials.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import stdtrit

from eval import Array, check_labels, codes, core, ends_sentence, rows_by_label, variance_of_mean

RUNGS = (  # each regresses out what it names, and all that the rungs above it do
    "dprime",  # each run's mean
    "dprime_beyond_time",  # the mean of every 20 consecutive trials
    "dprime_beyond_neighbours",  # the place in the sentence, and the words before and after
    "dprime_beyond_length",  # the word's own length
    "dprime_beyond_frequency",  # its own log count, capital and punctuation
)
BLOCK_TRIALS = 20
EARLIER_WORDS = 2
FLOOR = 0.05  # a network is not additive in what it knows, so a trace of a rung can survive it
FEWEST_PEOPLE = 8  # to be the clusters of an interval; with fewer, stretches of trials are
STRETCH_TRIALS = 100
CHUNK = 1024  # rows at a time, which bounds memory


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


def _place(starts: Array) -> Array:
    """For each row, how many rows ago `starts` was last true."""
    index = np.arange(len(starts))
    return index - np.maximum.accumulate(index * starts)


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


def _pairs(first: Any, second: Any) -> Array:
    """A number for each pair of labels."""
    return codes(codes(first) * len(second) + codes(second))


def _stretches(run: Array, length: int) -> Array:
    """A label for every `length` consecutive trials of a run."""
    place = np.zeros(len(run), int)
    for rows in rows_by_label(run):
        place[rows] = np.arange(len(rows))
    return codes(run * len(run) + place // length)


class Nuisances(NamedTuple):
    """All that the rungs regress out of one set of trials."""

    run: Array  # (N,)
    block: Array  # (N,)
    regressors: Array  # (N, K), less each block's mean
    inverses: list[Array]  # for the last three rungs: of XᵀX, for the first columns that it uses
    text: Array  # (N,) a number for the word with both its neighbours, the same in every fold
    inflation: Array  # for each rung, the factor on its variance; NaN if nothing is left to test


def _regressors(
    words: Array, target: Array, rows: Array, beside: dict[int, Array], place: Array, distinct: int
) -> tuple[Array, list[int]]:
    """(N, K), and how many columns the neighbours, length and frequency rungs each use.

    `beside[k]` is the row of the word k places from each trial, or -1. Fewer `distinct` trials
    afford fewer columns.
    """
    forms, form = np.unique(words, return_inverse=True)
    cores = [core(word) for word in forms.tolist()]
    identity = codes(cores)[form]
    shown_length = np.char.str_len(forms)[form]
    core_length = np.char.str_len(np.array(cores))[form]
    capital = np.array([any(c.isupper() for c in word) for word in forms.tolist()])[form]
    log_count = np.log(np.bincount(identity))[identity]
    frequency = np.column_stack([log_count, capital, shown_length > core_length])

    as_neighbour = [  # each (L, columns)
        np.ones((len(words), 1), bool),
        _flexible(shown_length, min(8, distinct // 400)),
        frequency,
        _leading_components(target, min(64, distinct // 100)),
        _one_hot(identity, min(64, distinct // 50)),
    ]
    own_length = [_flexible(x[rows], min(20, distinct // 20)) for x in (shown_length, core_length)]
    # A network mixes the lengths that it sees, so the word's own enters times each neighbour's.
    common_length = _flexible(shown_length[rows], min(8, distinct // 400))[:, 1:]
    for k in (-1, 1):
        beside_length = np.log1p(shown_length[beside[k]] * (beside[k] >= 0), dtype=np.float32)
        own_length.append(common_length * beside_length[:, None])
    in_sentence = _flexible(place[rows], min(20, distinct // 50))

    neighbours = in_sentence.shape[1] + len(beside) * sum(x.shape[1] for x in as_neighbour)
    with_length = neighbours + sum(x.shape[1] for x in own_length)
    x = np.zeros((len(rows), with_length + frequency.shape[1]), np.float32)
    for chunk in _chunks(len(rows)):
        columns = [in_sentence[chunk]]
        for other in beside.values():
            columns += [part[other[chunk]] * (other[chunk, None] >= 0) for part in as_neighbour]
        columns += [*(part[chunk] for part in own_length), frequency[rows[chunk]]]
        x[chunk] = np.concatenate(columns, axis=1, dtype=np.float32)
    return x, [neighbours, with_length, x.shape[1]]


def nuisances(
    target: Array,
    words: Sequence[str],
    run: Array,
    is_trial: Array,
    later_words: int = 1,
    item: Array | None = None,
) -> Nuisances:
    """From (L,) arrays. The rows of each run are consecutive, and in reading order."""
    shown = np.asarray(words, str)
    rows = np.flatnonzero(is_trial)
    beside = {}
    for k in (*range(-EARLIER_WORDS, 0), *range(1, later_words + 1)):
        other = (rows + k).clip(0, len(shown) - 1)
        beside[k] = np.where((other == rows + k) & (run[other] == run[rows]), other, -1)

    # Row -1 is no word. A triple's number overflows, as a hash may.
    checksum = np.array(
        [*(zlib.crc32(word.encode(errors="replace")) for word in shown.tolist()), 0], np.uint64
    )
    text = (checksum[beside[-1]] * np.uint64(2**43 + 1) + checksum[rows]) * np.uint64(2**21 + 1)
    text += checksum[beside[1]]
    distinct = len(np.unique(text))

    starts = np.r_[True, run[1:] != run[:-1]]
    starts[1:] |= np.array([ends_sentence(word) for word in shown[:-1].tolist()], bool)
    if item is not None:
        starts[1:] |= item[1:] != item[:-1]
    x, widths = _regressors(shown, target, rows, beside, _place(starts), distinct)

    run = codes(run[rows])
    block = _stretches(run, BLOCK_TRIALS)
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
    return Nuisances(run, block, x, inverses, text, np.array(inflation))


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
        rungs = np.empty((len(RUNGS), *flat[rows].shape))
        np.subtract(flat[rows], run_means[of.run[rows]], out=rungs[0])
        beyond_time = np.subtract(flat[rows], block_means[of.block[rows]], out=rungs[1])
        for rung, w in zip(rungs[2:], weights, strict=True):
            np.subtract(beyond_time, regressors[:, : len(w)] @ w, out=rung)
        yield rungs.reshape(len(RUNGS), -1, *x.shape[1:]).swapaxes(1, 2)


def trial_terms(pred: Array, target: Array, of: Nuisances) -> Array:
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


# Intervals, and what is shown


class Terms(NamedTuple):
    """Each trial's share of d′, and what its interval needs. Folds are joined end to end."""

    values: Array  # (rungs, N)
    inflation: Array  # (rungs, N)
    person: Array  # (N,)
    run: Array  # (N,)
    text: Array  # (N,)

    def of(self, rows: Array) -> Terms:
        return Terms(*(x[..., rows] for x in self))


def pool(folds: Sequence[Terms]) -> Terms:
    """Folds are not independent, since each trains on the others: that doubles the variance."""
    joined = Terms(*(np.concatenate(parts, axis=-1) for parts in zip(*folds, strict=True)))
    return joined._replace(inflation=joined.inflation * min(len(folds), 2))


def summary(found: Terms) -> dict[str, float]:
    """Each rung's d′ with its 95% interval, clustered both by person and by text."""
    cluster = codes(found.person)
    if cluster.max() + 1 < FEWEST_PEOPLE:
        cluster = _stretches(_pairs(cluster, found.run), STRETCH_TRIALS)
    text = codes(found.text)
    fewest = min(cluster.max(), text.max()) + 1
    variances = variance_of_mean(found.values, cluster, text) * found.inflation.mean(axis=1)
    out: dict[str, float] = {}
    for key, values, variance in zip(RUNGS, found.values, variances, strict=True):
        half = float(stdtrit(fewest - 1, 0.975) * np.sqrt(variance)) if fewest > 1 else math.nan
        dprime = math.nan if math.isnan(half) else float(values.mean())
        out |= {key: dprime, f"{key}_low": dprime - half, f"{key}_high": dprime + half}
    return out


def rungs_shown(scores: Mapping[str, float]) -> int:
    """How many rungs, from the top, have an interval above zero and above 5% of the one before."""
    previous = 0.0
    for count, key in enumerate(RUNGS):
        if not scores[f"{key}_low"] > FLOOR * previous:
            return count
        previous = scores[key]
    return len(RUNGS)


def ladder_terms(
    pred: Any,
    target: Any,
    words: Any,
    run: Any,
    group: Any = None,
    is_trial: Any = None,
    later_words: int = 1,
    item: Any = None,
) -> list[Terms]:
    """What `ladder` summarises, for each of M decoders. pred is (N, D) or (N, M, D)."""
    pred = np.asarray(pred)
    target = np.asarray(target)
    check_labels(len(target), words=words, run=run, group=group, is_trial=is_trial, item=item)
    is_trial = np.ones(len(target), bool) if is_trial is None else np.asarray(is_trial, bool)
    pred = pred[:, None] if pred.ndim == 2 else pred
    if target.ndim != 2 or pred.ndim != 3 or pred.shape[::2] != (is_trial.sum(), target.shape[1]):
        raise ValueError(f"pred must have a row for each trial, as wide as target {target.shape}")
    if not np.isfinite(pred).all() or not np.isfinite(target).all():
        raise ValueError("pred or target has NaN or infinite values")

    person = np.zeros(len(target), int) if group is None else np.asarray(group)
    own_run = _pairs(person, run)  # two people's "run 1" are two runs
    is_sorted = np.count_nonzero(np.diff(own_run)) == own_run.max()
    order: Any = slice(None) if is_sorted else np.argsort(own_run, kind="stable")
    trials: Any = slice(None) if is_sorted else np.argsort(own_run[is_trial], kind="stable")
    item = None if item is None else np.asarray(item)[order]
    words = np.asarray(words, str)[order]
    of = nuisances(target[order], words, own_run[order], is_trial[order], later_words, item)

    target = target if is_trial.all() else target[is_trial]
    values = trial_terms(pred[trials], target[trials], of)
    given_order: Any = trials if is_sorted else np.argsort(trials)
    inflation = np.broadcast_to(of.inflation[:, None], values.shape[1:])
    labels = person[is_trial], np.asarray(run)[is_trial], of.text[given_order]
    return [Terms(x[:, given_order], inflation, *labels) for x in values]


def ladder(
    pred: Any,
    target: Any,
    words: Any,
    run: Any,
    group: Any = None,
    is_trial: Any = None,
    later_words: int = 1,
    item: Any = None,
) -> dict[str, float]:
    """Each of RUNGS, with `_low` and `_high`. A rung that the data cannot give is NaN.

    target (L, D), words, run and group have a row for each word shown, in reading order. pred has
    one for each trial: give `is_trial` (L,) if some words are none, since those are still
    neighbours. `later_words` is how many a window reaches. A new `item` starts a new sentence.
    """
    (found,) = ladder_terms(pred, target, words, run, group, is_trial, later_words, item)
    return summary(found)
