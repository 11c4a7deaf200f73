"""Retrieval gains and position probes (§2.8, §2.9, S1, S6.1), then our additions to them.

Call `score` and `probes`. Every gain is the mean of one number for each trial, hit minus chance,
in percentage points (pp). A trial that no pool holds, and a value that the data cannot give, is
NaN. "Choice" marks where the paper is silent.

Shapes: N trials, D features, P trials in a pool, V distinct words in a pool, R runs, E epochs.
"""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy.special import stdtrit
from torch import Tensor

Array = NDArray[Any]
POOL = 512  # §2.8: trials in a pool
TOP = 10  # §2.8: a hit has the true word among this many
DRAWS = 5  # §2.8: of the mixed pools
BINS = ("rare", "mid", "frequent")  # §2.8
PROBE_GROUPS = 16  # S6.1
CLIP_SCALE = 1 / 0.07  # S2: the factor on cosines before any training


# The input: words, runs, predictions and targets


@lru_cache(maxsize=2**16)
def core(word: str) -> str:
    """S1: the word without punctuation at its ends, case-folded, with one kind of apostrophe."""
    word = unicodedata.normalize("NFC", word)
    letters = [i for i, character in enumerate(word) if character.isalnum()]
    if not letters:
        return ""
    end = letters[-1] + 1
    while end < len(word) and unicodedata.category(word[end]).startswith("M"):
        end += 1  # a combining mark, such as a Hindi vowel sign, belongs to its letter
    return word[letters[0] : end].casefold().replace("’", "'").replace("‘", "'")


def ends_sentence(word: str) -> bool:
    return word.rstrip("\"'”’»)]").endswith((".", "!", "?", "।", "。"))


def codes(labels: Any) -> Array:
    """Labels of any kind, or rows of them, as 0, 1, 2, ..."""
    labels = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    axis = 0 if labels.ndim > 1 else None
    _, numbers = np.unique(labels, axis=axis, return_inverse=True)
    return numbers.reshape(-1)


def rows_by_label(label: Array) -> list[Array]:
    """The rows that have label 0, those that have label 1, and so on, each in their order."""
    ends = np.bincount(label).cumsum()
    return np.split(np.argsort(label, kind="stable"), ends[:-1])


def matrix(x: Any, name: str) -> Tensor:
    """An array or a tensor as a checked (N, D) float32 tensor, on the device where it is."""
    if not isinstance(x, Tensor):
        x = torch.from_numpy(np.array(x, np.float32))
    x = x.detach().float()
    if x.ndim != 2 or not x.numel():
        raise ValueError(f"{name} must be (trials, features), not {tuple(x.shape)}")
    bad_rows = int((~x.isfinite()).any(dim=1).sum())
    if bad_rows:
        raise ValueError(f"{name} has NaN or infinite values in {bad_rows} of {len(x)} rows")
    return x


def check_labels(trials: int, **labels: Any) -> None:
    """Each list of labels that is given must have one label for each trial."""
    for name, values in labels.items():
        if values is not None and tuple(np.shape(values)) != (trials,):
            raise ValueError(
                f"{name} has shape {tuple(np.shape(values))}, but target has {trials} rows"
            )


def _unit_rows(x: Tensor) -> Tensor:
    """Rows of length 1, however small their units are. A zero row stays zero."""
    largest = x.abs().max().clamp(min=1e-37)
    return F.normalize(x / largest, dim=1)


@dataclass(frozen=True, eq=False)
class Trials:
    """The validation trials: all that scoring needs apart from the predictions."""

    target: Tensor  # (N, D) unit vectors
    scale: Array  # (N,) the factor on cosines, which differs only between folds
    word: Array  # (N,) a number for each core word
    run: Array  # (N,) a number for each run
    by_run: list[Array]  # for each run, the rows that are scored
    frequency_bin: Array  # (N,) an index into BINS
    # Beyond the paper:
    fold: Array  # (N,) which model of a cross-validation predicted the trial
    lengths: Array  # (N,) a number for the shown length, core length and previous word's length
    text: Array | None  # (N,) for intervals, where people read the same text
    cluster: Array  # (N,) the samples of an interval: groups, or runs if there is only one group


def frequency_bins(word: Array, scored: Array) -> Array:
    """§2.8: each trial's bin.

    Choice: the bins are thirds of the distinct words, by their count. Words of equal count, such
    as the many that occur once, can lie on both sides of a border.
    """
    count = np.bincount(word, weights=scored)
    rarest_first = np.argsort(count, kind="stable")
    rarest_first = rarest_first[count[rarest_first] > 0]
    bin_of_word = np.zeros(len(count), int)
    bin_of_word[rarest_first] = 3 * np.arange(len(rarest_first)) // max(1, len(rarest_first))
    return bin_of_word[word]


def prepare(
    target: Any,
    words: Any,
    run: Any,
    scale: Any,
    rng: np.random.Generator,
    group: Any = None,
    previous: Any = None,
    fold: Any = None,
) -> Trials:
    """§2.8: check the input, and number its words, runs and frequency bins."""
    target = _unit_rows(matrix(target, "target"))
    n = len(target)
    check_labels(n, words=words, run=run, group=group, previous=previous, fold=fold)
    if not all(isinstance(word, str) for word in words):
        raise ValueError("words must be text, as shown to the reader")
    scales = np.asarray(scale.detach().cpu() if isinstance(scale, Tensor) else scale, float).ravel()
    if len(scales) not in (1, n) or not np.all((scales > 0) & (scales < math.inf)):
        raise ValueError(f"scale must be a positive number, not {scale}")

    cores = np.array([core(word) for word in words])
    scored = cores != ""  # Choice: a word with no letter or digit is neither trial nor candidate
    alphabetical = codes(cores)
    # The words are numbered at random, because their numbers break ties in rank and in count.
    word = rng.permutation(alphabetical.max() + 1)[alphabetical]

    group = np.zeros(n, int) if group is None else codes(group)
    fold = np.zeros(n, int) if fold is None else codes(fold)
    run = codes(group * n + codes(run))  # two people's "run 1" are two runs
    cluster = group if group.max() > 0 else run
    run = codes(fold * n + run)  # and no pool mixes folds
    before = words_before(words, run) if previous is None else np.asarray(previous, str)
    return Trials(
        target=target,
        scale=np.broadcast_to(scales, n),
        word=word,
        run=run,
        by_run=[rows[scored[rows]] for rows in rows_by_label(run)],
        frequency_bin=frequency_bins(word, scored),
        fold=fold,
        lengths=_lengths(words, cores, before),
        text=_shared_text(words, before, cluster),
        cluster=cluster,
    )


class _Predictions(NamedTuple):
    """Trial i's prediction is vectors[source[i]], and equal predictions have one source.

    Choice: equal predictions are ranked once. A matrix product gives equal rows different last
    bits, and a constant prediction must gain exactly nothing.
    """

    vectors: Tensor  # (N, D) unit vectors
    source: Array  # (N,) the first trial that has the same prediction


def _predictions(pred: Any, trials: Trials) -> _Predictions:
    pred = matrix(pred, "pred")
    if pred.shape != trials.target.shape:
        raise ValueError(f"pred is {tuple(pred.shape)} but target {tuple(trials.target.shape)}")
    first_row_with: dict[bytes, int] = {}
    source = [first_row_with.setdefault(x.tobytes(), i) for i, x in enumerate(pred.cpu().numpy())]
    return _Predictions(_unit_rows(pred.to(trials.target.device)), np.array(source))


# §2.8 Retrieval in one pool


def top_words(pred: Tensor, target: Tensor, word: Array, scale: float) -> Tensor:
    """§2.8: (predictions, 10), each prediction's best words, the best first.

    The softmax over the candidates in `target` is summed over the candidates that share a word.
    `word` numbers the candidates' words from 0.
    """
    probability = (scale * target @ pred.T).softmax(dim=0)  # (candidates, predictions)
    mass = pred.new_zeros(int(word.max()) + 1, len(pred))  # (V, predictions)
    mass.index_add_(0, torch.as_tensor(word, device=pred.device), probability)

    # Words that end in the same token tie at layer 0. Choice: the higher number wins, on every
    # machine. This nudge is far below float32's last digit, so it changes no other order.
    nudge = 1 + 1e-13 * torch.arange(len(mass), dtype=torch.float64, device=pred.device)
    mass = (mass.T.double() + 1e-300) * nudge
    return mass.topk(min(TOP, len(nudge))).indices


def hits(pred: _Predictions, trials: Trials, pool: Array) -> Tensor:
    """§2.8: (P, P), 1 where the prediction of trial i has the word of trial j in its top ten.

    The diagonal holds the real hits. The mean of column j is trial j's chance, its hit rate when
    the predictions are permuted in the pool: exactly what the paper's ten permutations estimate.
    """
    word = codes(trials.word[pool])
    distinct, copy_of = np.unique(pred.source[pool], return_inverse=True)
    best = top_words(pred.vectors[distinct], trials.target[pool], word, trials.scale[pool[0]])
    best = best[copy_of]  # (P, 10), a row for each trial again
    in_top = best.new_zeros(word.max() + 1, len(pool), dtype=torch.uint8)  # (V, P)
    in_top.scatter_(0, best.T, 1)
    return in_top[word].T


def _distinct_words(trials: Trials, pool: Array) -> int:
    return len(np.unique(trials.word[pool]))


# §2.8 The three regimes


def within_run_pools(trials: Trials) -> list[Array]:
    """§2.8: up to 512 consecutive trials of one run.

    Choice: a run's remainder is a pool too, unless it has so few words that every guess would hit.
    Neither these pools nor their chance is random, so one draw stands for the paper's five.
    """
    pools = [rows[i : i + POOL] for rows in trials.by_run for i in range(0, len(rows), POOL)]
    pools = [pool for pool in pools if _distinct_words(trials, pool) > TOP]
    if not pools:
        raise ValueError(
            f"no pool has more than {TOP} distinct words, so every guess is in the top {TOP} "
            f"({len(np.unique(trials.word))} distinct words in all, and at most "
            f"{max(map(len, trials.by_run))} trials in a run)"
        )
    return pools


def mixed_pools(trials: Trials, rng: np.random.Generator) -> list[Array]:
    """§2.8: one draw of pools that mix runs. Choice: shuffle, and cut pools of exactly 512."""
    scored = np.concatenate(trials.by_run)
    pools = []
    for fold in range(trials.fold.max() + 1):  # the paper has one; each has a space of its own
        shuffled = rng.permutation(scored[trials.fold[scored] == fold])
        count = max(1, len(shuffled) // POOL)
        pools += [shuffled[i * POOL : (i + 1) * POOL] for i in range(count)]
    return [pool for pool in pools if _distinct_words(trials, pool) > TOP]


def run_mates(trials: Trials, rng: np.random.Generator) -> Array:
    """§2.8: (N,), for each trial another trial of its run, or itself if there is no other."""
    mate = np.arange(len(trials.run))
    for rows in trials.by_run:
        if len(rows) > 1:
            steps_ahead = rng.integers(1, len(rows), size=len(rows))
            mate[rows] = rows[(np.arange(len(rows)) + steps_ahead) % len(rows)]
    return mate


class Retrieval(NamedTuple):
    """Each trial's (N,) results in one regime, averaged over the pools that held it."""

    top10: Array  # %
    chance: Array  # %
    words: Array  # V
    spillover: Array  # pp; part of no gain, and only for the intervals of `_mixed_summary`

    @property
    def gain(self) -> Array:
        return self.top10 - self.chance


PoolHits = tuple[Array, Tensor]  # a pool's rows, and its `hits`


def retrieve(trials: Trials, pools: Iterable[PoolHits]) -> Retrieval:
    """§2.8: each trial's hit rate and chance, over the pools that hold it."""
    top10, chance, words, spillover, times_pooled = np.zeros((5, len(trials.run)))
    for pool, hit in pools:
        hit = hit.float()
        counts = torch.stack([hit.diagonal(), hit.sum(dim=0), hit.sum(dim=1)])
        own, in_column, in_row = counts.cpu().double().numpy()
        top10[pool] += 100 * own
        chance[pool] += 100 * in_column / len(pool)
        spillover[pool] += 100 * (in_row - in_row.mean()) / len(pool)
        words[pool] += _distinct_words(trials, pool)
        times_pooled[pool] += 1
    times_pooled[times_pooled == 0] = math.nan
    return Retrieval(*(total / times_pooled for total in (top10, chance, words, spillover)))


def within_run_hits(pred: Any, trials: Trials) -> list[PoolHits]:
    """§2.8: for the primary metric. Knowing the passage is no help among one passage's words."""
    pred = _predictions(pred, trials)
    return [(pool, hits(pred, trials, pool)) for pool in within_run_pools(trials)]


def overall_and_context(
    pred: Any, trials: Trials, rng: np.random.Generator
) -> tuple[Retrieval, Retrieval]:
    """§2.8: the overall gain, and the context-tracking gain, in the same mixed pools.

    For context tracking each trial gets a run-mate's prediction, which knows only the passage.
    """
    pred = _predictions(pred, trials)
    draws = []
    for _ in range(DRAWS):
        swapped = _Predictions(pred.vectors, pred.source[run_mates(trials, rng)])
        draws += [(pool, swapped) for pool in mixed_pools(trials, rng)]
    overall = retrieve(trials, ((pool, hits(pred, trials, pool)) for pool, _ in draws))
    context = retrieve(trials, ((pool, hits(mates, trials, pool)) for pool, mates in draws))

    runs_in_fold = np.bincount([trials.fold[rows[0]] for rows in rows_by_label(trials.run)])
    for rows in trials.by_run:  # tracking needs a run-mate, and a second passage to tell apart
        if len(rows) < 2 or runs_in_fold[trials.fold[rows[0]]] < 2:
            context.top10[rows] = math.nan
    return overall, context


def score(
    pred: Any,
    target: Any,
    words: Any,
    run: Any,
    scale: Any = CLIP_SCALE,
    seed: int = 0,
    group: Any = None,
    previous: Any = None,
    fold: Any = None,
) -> dict[str, float]:
    """Table S1, then our length-matched gain and no-EEG guess. Gains have 95% intervals.

    pred and target are (N, D), numpy or torch, in reading order. words (as shown), run and group
    are (N,). Where rows were dropped, give `previous`: the word shown before each trial. To pool
    a cross-validation, give each trial's `fold`; `scale` may then be (N,) too.
    """
    rng = np.random.default_rng(seed)
    trials = prepare(target, words, run, scale, rng, group, previous, fold)
    pools = within_run_hits(pred, trials)
    within = retrieve(trials, pools)
    overall, context = overall_and_context(pred, trials, rng)

    out = _summary("within_run", within.gain, trials)
    out |= _mixed_summary("overall", overall.gain, overall.spillover, trials)
    out |= _mixed_summary("context_tracking", context.gain, context.spillover, trials)
    out |= _mixed_summary(
        "context_independent",
        overall.gain - context.gain,
        overall.spillover - context.spillover,
        trials,
    )

    matched = length_matched(trials, pools)
    out |= _summary("length_matched", matched, trials)
    out["frequency_only"] = frequency_only(trials)

    for name, regime in (("within_run", within), ("overall", overall)):  # S4
        out[f"{name}_top10"] = mean(regime.top10)
        out[f"{name}_chance"] = mean(regime.chance)
        out[f"{name}_words"] = mean(regime.words)
        headroom = 100 - mean(regime.chance)
        out[f"{name}_headroom"] = mean(regime.gain) / headroom if headroom else math.nan
    return out


# §2.9 Position probes

Predict = Callable[[Array], Any]  # (N,) bool, whose EEG to withhold, to (N, D) predictions


def grouped_leave_one_out(predict: Predict, position: Array) -> Tensor:
    """S6.1: each trial's prediction, from the one of 16 passes that masks its own EEG."""
    rows = []
    predictions = []
    for k in range(PROBE_GROUPS):
        masked = position % PROBE_GROUPS == k
        rows.append(np.flatnonzero(masked))
        predictions.append(matrix(predict(masked), "pred")[masked])
    reading_order = np.argsort(np.concatenate(rows))
    return torch.cat(predictions)[reading_order]


def dispersion(pred: Any) -> float:
    """S6.1: the predictions' mean cosine distance from their centroid. 0 means a collapse."""
    pred = _unit_rows(matrix(pred, "pred").double())
    centroid = F.normalize(pred.mean(dim=0), dim=0)
    return max(0.0, float((1 - pred @ centroid).mean()))


def probes(
    predict: Predict,
    target: Any,
    words: Any,
    run: Any,
    scale: float = CLIP_SCALE,
    seed: int = 0,
    group: Any = None,
    position: Any = None,
    leave_one_out: Any = None,
) -> dict[str, float]:
    """§2.9: the within-run gain, split into position, preceding EEG and the current trial.

    `predict(masked)` is any sequence model. `position` is each trial's index in its run, if rows
    were dropped. Exact `leave_one_out` predictions add two `_exact` terms beside the paper's.
    """
    trials = prepare(target, words, run, scale, np.random.default_rng(seed), group)
    if position is None:
        position = np.zeros(len(trials.run), int)
        for rows in trials.by_run:
            position[rows] = np.arange(len(rows))

    def gain(pred: Any) -> Array:
        return retrieve(trials, within_run_hits(pred, trials)).gain

    everything = np.ones(len(trials.run), bool)
    all_masked = matrix(predict(everything), "pred").clone()
    own_masked = grouped_leave_one_out(predict, np.asarray(position))
    position_only = gain(all_masked)  # level (i)
    with_preceding = gain(own_masked)  # level (ii)
    full = gain(predict(~everything))  # level (iii)

    out = _summary("position_only", position_only, trials)
    out |= _summary("position_corrected", full - position_only, trials)
    out |= _summary("preceding_eeg", with_preceding - position_only, trials)
    out |= _summary("current_trial", full - with_preceding, trials)
    if leave_one_out is not None:
        exact = gain(leave_one_out)
        out |= _summary("preceding_eeg_exact", exact - position_only, trials)
        out |= _summary("current_trial_exact", full - exact, trials)
    out["dispersion"] = dispersion(all_masked)
    return out


# Beyond the paper: intervals


def mean(x: Array) -> float:
    """The mean over the trials that were scored."""
    x = x[~np.isnan(x)]
    return float(x.mean()) if len(x) else math.nan


def variance_of_mean(x: Array, cluster: Array, text: Array | None = None) -> Array:
    """Of the mean of each row of x (rows, N), where the trials of a cluster may be alike.

    With `text`, so may trials that show the same words in different clusters. Both are numbers.
    """
    deviation = x - x.mean(axis=1, keepdims=True)

    def by(label: Array) -> Array:
        label = codes(label)
        n = label.max() + 1
        totals = np.array([np.bincount(label, weights=row) for row in deviation])
        return (
            n / (n - 1) * (totals**2).sum(axis=1) / x.shape[1] ** 2 if n > 1 else np.nan * x[:, 0]
        )

    if text is None:
        return by(cluster)
    by_cluster = by(cluster)
    by_text = by(text)
    counted_twice = by(cluster * (text.max() + 1) + text)
    return np.max([by_cluster + by_text - counted_twice, by_cluster, by_text], axis=0)


def margin(x: Array, unit: Array, weight: Array, more_variance: float = 0, folds: int = 1) -> float:
    """Half the width of a 95% t-interval of x's weighted mean, with `unit`s as the samples.

    Folds are not independent, since each trains on the others. Pooling them doubles the variance.
    """
    scored = ~np.isnan(x) & (weight > 0)
    n = len(np.unique(unit[scored]))
    if n < 2:
        return math.nan
    weight = weight[scored] / weight[scored].mean()
    deviation = weight * (x[scored] - np.average(x[scored], weights=weight))
    variance = variance_of_mean(deviation[None], unit[scored])[0] + more_variance
    return float(stdtrit(n - 1, 0.975) * math.sqrt(variance * min(folds, 2)))


def _shared_text(words: Any, before: Array, cluster: Array) -> Array | None:
    """(N,) a number for each pair of a word and the one before, if clusters read the same text.

    They do if a twentieth of all five-word phrases recur in another cluster; in prose few do.
    """
    numbers: dict[str, int] = {}
    word = [numbers.setdefault(shown, len(numbers)) for shown in words]
    first_reader: dict[tuple, int] = {}
    phrases = zip(*(word[k:] for k in range(5)), strict=False)
    readers = zip(phrases, cluster.tolist(), strict=False)
    recurring = sum(first_reader.setdefault(phrase, own) != own for phrase, own in readers)
    if recurring < len(word) / 20:
        return None
    return codes(before) * len(numbers) + np.array(word)


def _text_variance(gain: Array, trials: Trials) -> float:
    """What the variance of the mean gain grows by, where people read the same text."""
    scored = ~np.isnan(gain)
    if trials.text is None or len(np.unique(trials.cluster[scored])) < 2:
        return 0.0
    x = gain[None, scored]
    cluster = trials.cluster[scored]
    more = variance_of_mean(x, cluster, trials.text[scored]) - variance_of_mean(x, cluster)
    return float(np.nan_to_num(more[0]))


def _margin(gain: Array, trials: Trials) -> float:
    weight = np.ones(len(gain))
    folds = trials.fold.max() + 1
    return margin(gain, trials.cluster, weight, _text_variance(gain, trials), folds)


def with_interval(name: str, value: float, half: float) -> dict[str, float]:
    return {name: value, f"{name}_low": value - half, f"{name}_high": value + half}


def _summary(name: str, gain: Array, trials: Trials) -> dict[str, float]:
    """The mean of a within-run gain (N,), in all and in each frequency bin, with intervals."""
    out = with_interval(name, mean(gain), _margin(gain, trials))
    for b, label in enumerate(BINS):
        in_bin = np.where(trials.frequency_bin == b, gain, math.nan)
        out |= with_interval(f"{name}_{label}", mean(in_bin), _margin(in_bin, trials))
    return out


def _mixed_summary(name: str, gain: Array, spillover: Array, trials: Trials) -> dict[str, float]:
    """`_summary` for mixed pools, in which runs are not independent samples.

    A trial's chance is the mean of its column of `hits`, so it depends on other runs' predictions.
    `spillover` is the other side of that: the mean of a trial's row, less the pool's mean, which
    is how much its prediction raised everyone's chance. The interval charges that to the run that
    made the prediction. It sums to zero in a pool but not in a bin, so bins have no interval.
    """
    out = with_interval(name, mean(gain), _margin(gain - spillover, trials))
    for b, label in enumerate(BINS):
        out[f"{name}_{label}"] = mean(gain[trials.frequency_bin == b])
    return out


# Beyond the paper: what length and frequency alone would earn


def words_before(words: Any, run: Array) -> Array:
    """(N,) the word in the row above, which stands in for the one shown before."""
    shown = np.asarray(words, str)
    before = np.full_like(shown, "")
    for rows in rows_by_label(run):
        before[rows[1:]] = shown[rows[:-1]]
    return before


def _lengths(*texts: Array) -> Array:
    """(N,) a number for each combination of the lengths of several (N,) texts."""
    lengths = [np.char.str_len(np.asarray(text, str)) for text in texts]
    return np.ravel_multi_index(lengths, [length.max() + 1 for length in lengths])


def length_matched(trials: Trials, pools: list[PoolHits]) -> Array:
    """(N,) the within-run gain over a null that permutes only among trials of like lengths."""
    gain = np.full(len(trials.run), math.nan)
    for pool, hit in pools:
        kind = torch.as_tensor(codes(trials.lengths[pool]), device=hit.device)
        hits_by_kind = torch.zeros(int(kind.max()) + 1, len(pool), device=hit.device)
        hits_by_kind.index_add_(0, kind, hit.float().contiguous())  # (kinds of length, P)
        hits_among_alike = hits_by_kind.gather(0, kind[None])[0].double()
        chance = hits_among_alike / kind.bincount()[kind]
        gain[pool] = 100 * (hit.diagonal() - chance).cpu().numpy()
    return gain


def frequency_only(trials: Trials) -> float:
    """The within-run top-10 accuracy, in %, of always naming a pool's ten commonest words."""
    pools = within_run_pools(trials)
    named = sum(np.sort(np.bincount(trials.word[pool]))[-TOP:].sum() for pool in pools)
    return float(100 * named / sum(map(len, pools)))


# Beyond the paper: gains that the choice of an epoch has not inflated


class ByRun(TypedDict):
    """(R,) lists, with the runs in the order of their groups and then of their labels."""

    trials: list[int]  # that were scored
    unit: list[int]  # each run's `Trials.cluster`
    within_run: list[float]
    length_matched: list[float]
    text_variance: float  # of the mean within-run gain, from people who read the same text


class EpochScores(TypedDict):
    within_run: float
    runs: ByRun


def score_by_run(
    pred: Any,
    target: Any,
    words: Any,
    run: Any,
    scale: float = CLIP_SCALE,
    seed: int = 0,
    group: Any = None,
    previous: Any = None,
) -> EpochScores:
    """The part of `score` that each epoch needs: the within-run gain, in all and for each run."""
    trials = prepare(target, words, run, scale, np.random.default_rng(seed), group, previous)
    pools = within_run_hits(pred, trials)
    gain = retrieve(trials, pools).gain
    matched = length_matched(trials, pools)
    runs = ByRun(
        trials=[],
        unit=[],
        within_run=[],
        length_matched=[],
        text_variance=_text_variance(gain, trials),
    )
    for rows in rows_by_label(trials.run):
        scored = rows[~np.isnan(gain[rows])]
        runs["trials"].append(len(scored))
        runs["unit"].append(int(trials.cluster[rows[0]]))
        runs["within_run"].append(mean(gain[scored]) if len(scored) else 0.0)
        runs["length_matched"].append(mean(matched[scored]) if len(scored) else 0.0)
    return EpochScores(within_run=mean(gain), runs=runs)


def cross_select(history: Sequence[Mapping[str, Any]]) -> dict[str, Array]:
    """Each run's gains (R,), read at the epoch that the other half of the runs or groups chose.

    `history` has a result of `score_by_run` for each trained epoch, as in `fit(...).history[1:]`.
    Where entries also have one for the position-only predictions, as "all_masked", the keys that
    end in _position_corrected have it subtracted.
    """
    n_trials = np.array(history[0]["runs"]["trials"])
    unit = np.array(history[0]["runs"]["unit"])
    second_half = np.isin(unit, np.unique(unit[n_trials > 0])[1::2])  # every other run or group
    first_half = ~second_half

    def table(entries: Sequence[Mapping[str, Any]], key: str) -> Array:  # (E, R)
        return np.array([entry["runs"][key] for entry in entries])

    def cross_selected(gains: Array) -> Array:  # (E, R) to (R,)
        out = np.full(len(unit), math.nan)
        if second_half.any():  # one run alone has no other half
            for choose_on, read_on in ((first_half, second_half), (second_half, first_half)):
                total_by_epoch = table(history, "within_run") @ (n_trials * choose_on)  # (E,)
                out[read_on] = gains[total_by_epoch.argmax(), read_on]
        return out

    out = {}
    for name, key in (
        ("selection_free", "within_run"),
        ("selection_free_length_matched", "length_matched"),
    ):
        gains = table(history, key)
        position_only = np.zeros_like(gains)
        if "all_masked" in history[0]:
            position_only = table([entry["all_masked"] for entry in history], key)
        out[name] = cross_selected(gains)
        out[f"{name}_position_corrected"] = cross_selected(gains - position_only)
    return out


def selection_free(history: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """The means of `cross_select` over trials, with intervals."""
    n_trials = np.array(history[0]["runs"]["trials"])
    unit = np.array(history[0]["runs"]["unit"])
    text_variance = np.mean([entry["runs"].get("text_variance", 0) for entry in history])
    out: dict[str, float] = {}
    for name, gain in cross_select(history).items():
        half = margin(gain, unit, n_trials, float(text_variance))
        out |= with_interval(name, float(np.average(gain, weights=n_trials)), half)
    return out
