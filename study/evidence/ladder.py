"""The ladder: d′, and how much of it survives as each look-alike of word decoding is taken away.

d′ is how many standard deviations the true word's match stands above the other words'. With p and
t the predictions and targets after a rung's nuisances are regressed out of both,

    d′ = mean(pᵢ·tᵢ) / √trace(Cp Ct),    where Cp = pᵀp / N and Ct = tᵀt / N.

The divisor is the root mean square of pᵢ·tⱼ over all pairs, so no temperature enters. This file
needs numpy, scipy and eval.py. Shapes: L words shown, N trials among them, D features,
K regressors, M decoders that are judged on the same trials.

To add a rung, name it in RUNGS, write a function for its columns as `_length` is, and list that in
`_regressors`, in the same order. `verdict` says which rungs a verdict rests on. The tables follow
RUNGS, but the prose in study/report names rungs by their keys, so search there for "dprime_".
"""

import math
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import stdtr

import eval as metrics
from eval import Array, Refusal, codes, core, rows_by_label

RUNGS = {  # each takes away what it names, and all that the rungs above it do
    "dprime": "knowing only the passage or the person",
    "dprime_beyond_time": "slow drift",
    "dprime_beyond_neighbours": "the place in the sentence, pauses and nearby words",
    "dprime_beyond_length": "the word's length in letters and in time, its capital and punctuation",
}
# Two more say what kind of knowledge a `word` is. Each stands on the last of RUNGS.
COLUMNS = "dprime_beyond_columns"
NEW_WORDS = "dprime_new_words"

BLOCK_TRIALS = 20  # the time rung takes away the mean of this many
EARLIER_WORDS = 2
FLOOR = 0.05  # a network is not additive in what it knows, so a trace of a rung can survive it
IN_BLOCKS = 0.1  # consecutive targets that correlate more than this come in blocks of like words
STRETCH_TRIALS = 100  # in a cluster of an interval, or fewer so that each person has ten
MOST_LABELS = 256  # of a column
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


def _curve(x: Array, budget: int) -> Array:
    """Columns that make any piecewise-linear function of numbers, and one for where there is none.

    The knots follow both the common values and the distinct ones, so a few levels get one each.
    """
    known = ~np.isnan(x)
    if not known.any():
        return np.zeros((len(x), 0))
    shares = np.linspace(0, 1, min(9, 3 + budget // 100))
    levels = [np.quantile(own, shares, method="nearest") for own in (x[known], np.unique(x[known]))]
    knots = np.unique(levels)
    hats = [np.nan_to_num(np.interp(x, knots, own)) for own in np.eye(len(knots))[1:]]
    return np.column_stack([*hats, ~known])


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
    """A label for each part of a run. `ends` marks the last word of each."""
    part = np.zeros(len(run), int)
    for rows in rows_by_label(run):
        part[rows[1:]] = ends[rows[:-1]].cumsum()
    return codes(run * len(run) + part)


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


class _Words:
    """What can be seen of each of the (L,) words."""

    def __init__(self, words: Array) -> None:
        forms, form = np.unique(words, return_inverse=True)
        cores = np.array([core(word) for word in forms.tolist()])
        self.core = cores[form]
        self.identity = codes(cores)[form]
        self.shown_length = np.char.str_len(forms)[form]
        self.core_length = np.char.str_len(cores)[form]
        self.capital = (np.char.lower(forms) != forms)[form]
        self.all_capitals = np.char.isupper(forms)[form]
        self.marks = codes([re.sub(r"\w(.*\w)?", "", word) for word in forms.tolist()])[form]
        self.closes = np.array([not word[-1:].isalnum() for word in forms.tolist()])[form]


def _neighbours(shown: Shown, words: _Words, target: Array, later: int, budget: int) -> list[Array]:
    rows = np.flatnonzero(shown.is_trial)
    as_neighbour = [
        np.ones(len(target)),
        _flexible(words.shown_length, min(8, budget // 400)),
        np.log(np.bincount(words.identity))[words.identity],
        words.capital,
        words.shown_length > words.core_length,
        np.log1p(np.nan_to_num(shown.interval_s).clip(0).round(2)),
        _leading_components(target, min(64, budget // 100)),
        _one_hot(words.identity, min(64, budget // 50)),
    ]
    each = np.column_stack(as_neighbour).astype(np.float32)
    embedding = _leading_components(shown.embedding, min(16, budget // 30))
    columns = []
    for step in (*range(-EARLIER_WORDS, 0), *range(1, later + 1)):
        other = _beside(shown.run, step)[rows]
        columns.append(each[other] * (other[:, None] >= 0))
        if abs(step) == 1:
            columns.append(embedding[other] * (other[:, None] >= 0))

    sentence = _parts(shown.run, shown.ends_sentence)
    in_sentence = _place(sentence)
    to_its_end = _place(sentence[::-1])[::-1]
    since_punctuation = _place(_parts(shown.run, words.closes | shown.ends_sentence))
    since_pause = _place(_parts(shown.run, shown.before_pause))
    for place in (in_sentence, to_its_end, since_punctuation, since_pause):
        first_places = place[rows, None] == np.arange(min(8, 1 + budget // 100))
        columns += [first_places, np.log1p(place[rows, None])]
    previous = _beside(shown.run, -1)[rows]
    since_previous_s = np.where(previous >= 0, shown.interval_s[previous], np.nan)
    return [*columns, _curve(since_previous_s.round(2), budget)]


def _length(shown: Shown, words: _Words, budget: int) -> list[Array]:
    rows = np.flatnonzero(shown.is_trial)
    columns = [
        _flexible(words.shown_length[rows], min(20, budget // 20)),
        _flexible(words.core_length[rows], min(20, budget // 20)),
        _curve(shown.interval_s[rows].round(2), budget),
        _curve(shown.duration_s[rows].round(2), budget),
        np.column_stack([words.capital[rows], words.all_capitals[rows]]),
        _one_hot(words.marks[rows], min(12, 2 + budget // 200)),
    ]
    # A network mixes the lengths that it sees, so the word's own enters times each neighbour's.
    common_length = _flexible(words.shown_length[rows], min(8, budget // 400))[:, 1:]
    for step in (-1, 1):
        other = _beside(shown.run, step)[rows]
        columns.append(common_length * np.log1p(words.shown_length[other] * (other >= 0))[:, None])
    return columns


def _users_column(cells: Array, budget: int) -> Array:
    """Numbers enter flexibly, and labels one-hot. An empty cell is a label."""
    cells = cells.astype(str)
    try:
        numbers = np.where(cells == "", "nan", cells).astype(float)
    except ValueError:
        return _one_hot(cells, MOST_LABELS)
    return _curve(np.where(np.isfinite(numbers), numbers, np.nan), budget)


def _letters(cores: Array) -> Array:
    """The count and the share of each character."""
    alphabet = sorted(set("".join(cores.tolist())))
    counts = np.column_stack([np.char.count(cores, character) for character in alphabet])
    return np.hstack([counts, counts / np.char.str_len(cores).clip(1)[:, None]])


def _regressors(
    shown: Shown, target: Array, later_words: int, budget: int, letters: bool
) -> list[list[Array]]:
    """For each rung below time, its own (N, some) columns. A smaller `budget` affords fewer."""
    words = _Words(shown.words)
    by_rung = [
        _neighbours(shown, words, target, later_words, budget),
        _length(shown, words, budget),
    ]
    more = [_users_column(cells, budget) for cells in shown.beyond[shown.is_trial].T]
    if letters:
        more.append(_letters(words.core[shown.is_trial]))
    return [*by_rung, more] if more else by_rung


class Nuisances(NamedTuple):
    """All that the rungs regress out of one set of trials."""

    run: Array  # (N,)
    block: Array  # (N,)
    regressors: Array  # (N, K), less each block's mean
    inverses: list[Array]  # for each rung below time: of XᵀX, for the first columns that it uses
    inflation: Array  # for each rung, the factor on its variance; NaN if nothing is left to test


def nuisances(shown: Shown, by_rung: list[list[Array]], distinct: int) -> Nuisances:
    """`distinct` is how many of the trials are not repeats of another."""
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


class Terms(NamedTuple):
    """Each trial's share of d′, and what its interval needs. Folds are joined end to end."""

    values: Array  # (M, rungs, N) pᵢ·tᵢ / √trace(Cp Ct)
    inflation: Array  # (rungs, N) the factor on the variance; NaN where a rung cannot be tested
    likeness: Array  # (N,) each trial's share of the correlation between consecutive targets
    person: Array  # (N,)
    text: Array  # (N,) a number for what it shares with other trials, the same in every fold

    def of(self, rows: Array) -> Terms:
        return Terms(*(x[..., rows] for x in self))


def _is_rounding(x: Array, covariance: Array) -> Array:
    """(rungs, M): where the nuisances explain everything of (N, M, D)."""
    variance = np.einsum("...ii", covariance)
    size = np.square(x[:CHUNK], dtype=float).sum(axis=2).mean(axis=0)
    return variance <= 1e-10 * variance[0] + 1e-26 * size


def _likeness(pred: Array, target: Array, of: Nuisances) -> Array:
    """After the time rung, tᵢ XᵀX tᵢ₊₁ over the mean of tᵢ XᵀX tᵢ, where X = pᵀt.

    So the targets count in the directions that the decoder has found.
    """
    t = (target - _means(target, of.block)[of.block]).astype(np.float32)
    x = np.sum([(pred[rows] - pred[0]).T.astype(float) @ t[rows] for rows in _chunks(len(t))], 0)
    weighted = t @ (x / (np.abs(x).max() or 1)).T.astype(np.float32)
    following = _beside(of.run, 1)
    products = np.einsum("nd,nd->n", weighted, weighted[following]) * (following >= 0)
    return products / (np.square(weighted).sum(axis=1).mean() or 1)


def _terms(pred: Array, target: Array, shown: Shown, of: Nuisances, text: Array) -> Terms:
    target = target[shown.is_trial]
    n = len(target)
    matches = []
    cp = ct = np.zeros(())
    for p, t in zip(_residuals(pred, of), _residuals(target[:, None], of), strict=True):
        matches.append(np.einsum("...d,...d", p, t))
        cp = cp + _gram(p) / n
        ct = ct + _gram(t) / n
    spread = np.sqrt(np.einsum("...ij,...ij", cp, ct).clip(min=0))  # (rungs, M)

    # Predictions with nothing left have a d′ of zero. Targets with nothing left cannot be tested.
    no_target = _is_rounding(target[:, None], ct)
    spread[_is_rounding(pred, cp) | no_target | (spread == 0)] = math.inf
    values = (np.concatenate(matches, axis=2) / spread[..., None]).swapaxes(0, 1)
    inflation = np.where(no_target, math.nan, of.inflation[:, None]).repeat(n, axis=1)
    likeness = _likeness(pred[:, 0], target, of)
    first_of_run = np.unique(of.run, return_index=True)[1][of.run]
    run_by_run = np.argsort(first_of_run, kind="stable")
    return Terms(values, inflation, likeness, shown.group[shown.is_trial], text).of(run_by_run)


def terms(pred: Array, target: Array, shown: Shown, later_words: int = 1, folds: int = 1) -> Terms:
    """For (N, M, D) predictions of one of so many `folds`, and the (L, D) targets of its words.

    A decoder learns from all folds, so all folds' distinct trials set the budget of regressors,
    as far as this fold's text can bear it. The same sentences in another order are no more text.
    """
    text = metrics.phrases(shown.words, shown.run)[shown.is_trial]
    distinct = len(np.unique(text))
    in_sentences = metrics.phrases(shown.words, _parts(shown.run, shown.ends_sentence))
    bearable = len(np.unique(in_sentences[shown.is_trial])) ** 2 // 200
    budget = int(np.clip(bearable, distinct, distinct * folds))
    by_rung = _regressors(shown, target, later_words, budget, letters=False)
    return _terms(pred, target, shown, nuisances(shown, by_rung, distinct), text)


def new_word_terms(pred: Array, target: Array, shown: Shown, later_words: int) -> Terms:
    """`terms` for trials of new words. The last rung takes letters away, and a word counts once."""
    cores = [core(word).encode(errors="replace") for word in shown.words[shown.is_trial].tolist()]
    word = np.array([*map(zlib.crc32, cores)])
    distinct = len(np.unique(word))
    by_rung = _regressors(shown, target, later_words, distinct // 2, letters=True)
    return _terms(pred, target, shown, nuisances(shown, by_rung, distinct), word)


def pool(folds: Sequence[Terms]) -> Terms:
    """Folds are not independent, since each trains on the others: that doubles the variance.

    In blocks of like words, their category cannot be told from a state of the block.
    """
    joined = Terms(*(np.concatenate(parts, axis=-1) for parts in zip(*folds, strict=True)))
    inflation = joined.inflation * min(len(folds), 2)
    if joined.likeness.mean() > IN_BLOCKS:
        inflation[2:] = math.nan
    return joined._replace(inflation=inflation)


# Intervals, and what is shown


def _p_value(estimate: metrics.Estimate, floor: float) -> float:
    """One-sided, that the value lies above the floor."""
    if estimate.error == 0:
        return float(estimate.value <= floor)
    return float(stdtr(estimate.freedom, (floor - estimate.value) / estimate.error))


def summaries(found: Terms, of_people: bool = False) -> list[dict[str, float]]:
    """For each decoder, each rung's d′, 95% interval and `_p`. With no interval it has no value.

    The intervals are about these recordings, or else about people in general. A rung's `_p` is the
    largest along its chain.
    """
    person = codes(found.person)
    length = np.clip(np.bincount(person) // 10, 1, STRETCH_TRIALS)
    stretch = person * len(person) + _place(person) // length[person]
    decoders, rungs, n = found.values.shape
    estimates = metrics.interval(
        found.values.reshape(decoders * rungs, n),
        cluster=person if of_people else stretch,
        text=found.text,
        inflation=np.tile(found.inflation.mean(axis=1), decoders),
        person=None if of_people else person,
    )
    ladders = []
    for first in range(0, len(estimates), rungs):
        scores: dict[str, float] = {}
        floor = p = 0.0
        for key, estimate in zip([*RUNGS, COLUMNS], estimates[first:][:rungs], strict=False):
            if math.isnan(estimate.error):
                estimate = estimate._replace(value=math.nan)
            p = float(np.maximum(p, _p_value(estimate, floor)))
            scores |= estimate.named(key) | {f"{key}_p": p}
            floor = FLOOR * max(0, estimate.value)
        ladders.append(scores)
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


def family_verdicts(family: Sequence[Mapping[str, float]]) -> list[str]:
    """For people, time points or channels: each rung must pass Holm's method, at 0.025."""
    passing: list[dict[str, float]] = [dict(scores) for scores in family]
    for key in RUNGS:
        p = np.nan_to_num([scores[f"{key}_p"] for scores in family], nan=1)
        order = np.argsort(p)
        fails = np.logical_or.accumulate(p[order] >= 0.025 / np.arange(len(p), 0, -1))
        for member in order[fails]:
            del passing[member][f"{key}_low"]
    return [verdict(scores) for scores in passing]


def ladder(
    pred: Any,
    target: Any,
    words: Any,
    run: Any,
    group: Any = None,
    is_trial: Any = None,
    later_words: int = 1,
) -> dict[str, float]:
    """Each of RUNGS, with `_low`, `_high` and `_p`. A rung that the data cannot give is NaN.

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
        before_pause=np.zeros(len(target), bool),
        interval_s=np.full(len(target), np.nan),
        duration_s=np.full(len(target), np.nan),
        beyond=np.zeros((len(target), 0)),
        embedding=np.zeros((len(target), 0)),
    )
    return summaries(pool([terms(pred[:, None], target, shown, later_words)]))[0]
