"""Retrieval gains and position probes (§2.8, §2.9, S1, S6.1), then their intervals.

Call `score` and `probes`. Every gain is the mean of one number for each trial, hit minus chance,
in percentage points (pp). A trial that no pool holds, and a value that the data cannot give, is
NaN. "Choice" marks where the paper is silent.

Shapes: N trials, D features, P trials in a pool, V distinct words in a pool.
"""

import math
import unicodedata
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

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


class Refusal(ValueError):
    """The input is at fault, and not this code. The message names the cause."""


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
    """Labels of any kind as 0, 1, 2, ..."""
    labels = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    return np.unique(labels, return_inverse=True)[1]


def run_codes(run: Any, group: Any = None) -> Array:
    """A number for each run. Two people's "run 1" are two runs."""
    return codes(run) if group is None else codes(codes(group) * len(run) + codes(run))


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
        raise Refusal(f"{name} must be (trials, features), not {tuple(x.shape)}")
    bad_rows = int((~x.isfinite()).any(dim=1).sum())
    if bad_rows:
        raise Refusal(f"{name} has NaN or infinite values in {bad_rows} of {len(x)} rows")
    return x


def check_labels(trials: int, **labels: Any) -> None:
    """Each list of labels that is given must have one label for each trial."""
    for name, values in labels.items():
        if values is not None and tuple(np.shape(values)) != (trials,):
            raise Refusal(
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
    scale: float  # the factor on cosines
    word: Array  # (N,) a number for each core word
    run: Array  # (N,) a number for each run
    by_run: list[Array]  # for each run, the rows that are scored
    frequency_bin: Array  # (N,) an index into BINS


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
    target: Any, words: Any, run: Any, scale: Any, rng: np.random.Generator, group: Any = None
) -> Trials:
    """§2.8: check the input, and number its words, runs and frequency bins."""
    target = _unit_rows(matrix(target, "target"))
    check_labels(len(target), words=words, run=run, group=group)
    if not all(isinstance(word, str) for word in words):
        raise Refusal("words must be text, as shown to the reader")
    scales = torch.as_tensor(scale, dtype=torch.float64).flatten().tolist()
    if len(scales) != 1 or not 0 < scales[0] < math.inf:
        raise Refusal(f"scale must be a positive number, not {scale}")

    cores = np.array([core(word) for word in words])
    scored = cores != ""  # Choice: a word with no letter or digit is neither trial nor candidate
    alphabetical = codes(cores)
    # The words are numbered at random, because their numbers break ties in rank and in count.
    word = rng.permutation(alphabetical.max() + 1)[alphabetical]
    run = run_codes(run, group)
    by_run = [rows[scored[rows]] for rows in rows_by_label(run)]
    return Trials(target, scales[0], word, run, by_run, frequency_bins(word, scored))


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
        raise Refusal(f"pred is {tuple(pred.shape)} but target {tuple(trials.target.shape)}")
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
    vectors = pred.vectors[torch.from_numpy(distinct)]
    best = top_words(vectors, trials.target[pool], word, trials.scale)
    best = best[torch.from_numpy(copy_of)]  # (P, 10), a row for each trial again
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
        raise Refusal(
            f"no pool has more than {TOP} distinct words, so every guess is in the top {TOP} "
            f"({len(np.unique(trials.word))} distinct words in all, and at most "
            f"{max(map(len, trials.by_run))} trials in a run)"
        )
    return pools


def mixed_pools(trials: Trials, rng: np.random.Generator) -> list[Array]:
    """§2.8: one draw of pools that mix runs. Choice: shuffle, and cut pools of exactly 512."""
    shuffled = rng.permutation(np.concatenate(trials.by_run))
    count = max(1, len(shuffled) // POOL)
    pools = [shuffled[i * POOL : (i + 1) * POOL] for i in range(count)]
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
    spillover: Array  # pp; part of no gain, and only for intervals: see `_mixed_gain`

    @property
    def gain(self) -> Array:
        return self.top10 - self.chance


def retrieve(trials: Trials, pools: Iterable[tuple[Array, _Predictions]]) -> Retrieval:
    """§2.8: each trial's hit rate and chance, over the pools that hold it."""
    top10, chance, words, spillover, times_pooled = np.zeros((5, len(trials.run)))
    for pool, pred in pools:
        hit = hits(pred, trials, pool).float()
        counts = torch.stack([hit.diagonal(), hit.sum(dim=0), hit.sum(dim=1)])
        own, in_column, in_row = counts.cpu().double().numpy()
        top10[pool] += 100 * own
        chance[pool] += 100 * in_column / len(pool)
        spillover[pool] += 100 * (in_row - in_row.mean()) / len(pool)
        words[pool] += _distinct_words(trials, pool)
        times_pooled[pool] += 1
    times_pooled[times_pooled == 0] = math.nan
    return Retrieval(*(total / times_pooled for total in (top10, chance, words, spillover)))


def within_run(pred: Any, trials: Trials) -> Retrieval:
    """§2.8: the primary metric. Knowing the passage is no help among one passage's words."""
    pred = _predictions(pred, trials)
    return retrieve(trials, [(pool, pred) for pool in within_run_pools(trials)])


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
    overall = retrieve(trials, [(pool, pred) for pool, _ in draws])
    context = retrieve(trials, draws)

    for rows in trials.by_run:  # tracking needs a run-mate, and a second passage to tell apart
        if len(rows) < 2 or len(trials.by_run) < 2:
            context.top10[rows] = math.nan
    return overall, context


# For each score, each trial's (N,) value. Those in the first dict get an interval.
ByTrial = tuple[dict[str, Array], dict[str, Array]]


def _by_frequency(gains: dict[str, Array], trials: Trials) -> dict[str, Array]:
    """§2.8: each gain again, among the words of each frequency bin."""
    return {
        f"{name}_{label}": np.where(trials.frequency_bin == b, gain, math.nan)
        for name, gain in gains.items()
        for b, label in enumerate(BINS)
    }


def score_by_trial(pred: Any, trials: Trials, rng: np.random.Generator) -> ByTrial:
    """Table S1 and the accuracies of S4, before the mean over trials is taken."""
    within = within_run(pred, trials)
    overall, context = overall_and_context(pred, trials, rng)

    gains = {"within_run": within.gain}
    gains |= _by_frequency(gains, trials)
    mixed = {
        "overall": overall.gain,
        "context_tracking": context.gain,
        "context_independent": overall.gain - context.gain,
    }
    spillovers = overall.spillover, context.spillover, overall.spillover - context.spillover
    for name, spillover in zip(mixed, spillovers, strict=True):
        gains[name] = _mixed_gain(mixed[name], spillover)

    others = _by_frequency(mixed, trials)
    for name, regime in (("within_run", within), ("overall", overall)):
        others[f"{name}_top10"] = regime.top10
        others[f"{name}_chance"] = regime.chance
        others[f"{name}_words"] = regime.words
    others["frequency_only"] = frequency_only(trials)
    return gains, others


def summary(
    by_trial: ByTrial, words: Any, run: Any, group: Any = None, inflation: float = 1
) -> dict[str, float]:
    """The means over trials. An interval's samples are the groups, or with one group the runs."""
    gains, others = by_trial
    run = run_codes(run, group)
    cluster = run if group is None or codes(group).max() == 0 else codes(group)
    text = codes(phrases(words, run))
    text = np.where(np.bincount(text)[text] > 1, text, -1 - cluster)  # only one that recurs counts
    out = {name: mean(values) for name, values in others.items()}
    for name, gain in gains.items():
        (estimate,) = interval(gain[None], cluster, text, inflation)
        out |= estimate.named(name)
        if f"{name}_chance" in out:  # S1
            headroom = 100 - out[f"{name}_chance"]
            out[f"{name}_headroom"] = out[name] / headroom if headroom else math.nan
    return out


def score(
    pred: Any,
    target: Any,
    words: Any,
    run: Any,
    scale: Any = CLIP_SCALE,
    seed: int = 0,
    group: Any = None,
) -> dict[str, float]:
    """Table S1, with 95% intervals.

    pred and target are (N, D), numpy or torch, in reading order. words (as shown), run and group
    are (N,).
    """
    rng = np.random.default_rng(seed)
    trials = prepare(target, words, run, scale, rng, group)
    return summary(score_by_trial(pred, trials, rng), words, run, group)


def score_by_run(
    pred: Any,
    target: Any,
    words: Any,
    run: Any,
    scale: float = CLIP_SCALE,
    seed: int = 0,
    group: Any = None,
) -> dict[str, object]:
    """§2.6: the part of `score` that picks the epoch: the within-run gain, in all and by run."""
    trials = prepare(target, words, run, scale, np.random.default_rng(seed), group)
    gain = within_run(pred, trials).gain
    by_run = [gain[rows][~np.isnan(gain[rows])] for rows in trials.by_run]
    runs = {
        "trials": [len(own) for own in by_run],
        "within_run": [mean(own) if len(own) else 0.0 for own in by_run],
    }
    return {"within_run": mean(gain), "runs": runs}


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
    reading_order = torch.from_numpy(np.concatenate(rows)).argsort()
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

    everything = np.ones(len(trials.run), bool)
    all_masked = matrix(predict(everything), "pred").clone()
    own_masked = grouped_leave_one_out(predict, np.asarray(position))
    position_only = within_run(all_masked, trials).gain  # level (i)
    with_preceding = within_run(own_masked, trials).gain  # level (ii)
    full = within_run(predict(~everything), trials).gain  # level (iii)

    gains = {
        "position_only": position_only,
        "position_corrected": full - position_only,
        "preceding_eeg": with_preceding - position_only,
        "current_trial": full - with_preceding,
    }
    if leave_one_out is not None:
        exact = within_run(leave_one_out, trials).gain
        gains["preceding_eeg_exact"] = exact - position_only
        gains["current_trial_exact"] = full - exact
    gains |= _by_frequency(gains, trials)
    return summary((gains, {}), words, run, group) | {"dispersion": dispersion(all_masked)}


# Beyond the paper: intervals, and a guess that needs no EEG


def mean(x: Array) -> float:
    """The mean over the trials that were scored."""
    x = x[~np.isnan(x)]
    return float(x.mean()) if len(x) else math.nan


def phrases(words: Any, run: Array) -> Array:
    """(N,) a checksum of each word with both its neighbours, whoever read it and wherever."""
    text = np.zeros(len(run), np.int64)
    for rows in rows_by_label(run):
        shown = ["", *(words[i] for i in rows), ""]
        triples = [" ".join(shown[i : i + 3]) for i in range(len(rows))]
        text[rows] = [zlib.crc32(triple.encode(errors="replace")) for triple in triples]
    return text


class Estimate(NamedTuple):
    value: float
    error: float  # its standard error
    freedom: int  # degrees

    def named(self, name: str) -> dict[str, float]:
        """The value, and the ends of its 95% t-interval."""
        value = self.value
        half = float(stdtrit(self.freedom, 0.975) * self.error)
        return {name: value, f"{name}_low": value - half, f"{name}_high": value + half}


def interval(
    x: Array, cluster: Array, text: Array, inflation: Any = 1, person: Array | None = None
) -> list[Estimate]:
    """The mean of each row of x (rows, N), where trials of one cluster or text may be alike.

    The variance is clustered both ways, is never below that of either way alone, and is multiplied
    by `inflation`. With each trial's `person` it is taken about each person's own mean, so that
    the interval is about these people and no others.
    """
    scored = ~np.isnan(x[0])
    cluster = codes(cluster[scored])
    text = codes(text[scored])
    both = codes(cluster * len(text) + text)
    person = np.zeros_like(cluster) if person is None else codes(person[scored])
    people = person.max(initial=0) + 1
    freedom = min(cluster.max(initial=0) + 1 - people, text.max(initial=0))

    def variance(deviation: Array, label: Array, means: int = 1) -> float:
        totals = np.bincount(label, weights=deviation)
        return len(totals) / (len(totals) - means) * (totals**2).sum() / len(deviation) ** 2

    estimates = []
    for row, factor in zip(x, np.broadcast_to(inflation, len(x)), strict=True):
        error = math.nan
        if freedom > 0:
            own_mean = np.bincount(person, weights=row[scored]) / np.bincount(person)
            deviation = row[scored] - own_mean[person]
            by_cluster = variance(deviation, cluster, people)
            by_text = variance(deviation, text)
            both_ways = by_cluster + by_text - variance(deviation, both)
            error = math.sqrt(factor * max(both_ways, by_cluster, by_text))
        estimates.append(Estimate(mean(row), error, freedom))
    return estimates


def _mixed_gain(gain: Array, spillover: Array) -> Array:
    """(N,) with the mean of `gain`, for an interval: in mixed pools, runs are not independent.

    A trial's chance is the mean of its column of `hits`, so it depends on other runs' predictions.
    `spillover` is the other side of that: the mean of a trial's row, less the pool's mean, which
    is how much its prediction raised everyone's chance. That is charged to the trial. It sums to
    zero in a pool but not in a frequency bin, so the bins of a mixed gain have no interval.
    """
    charged = gain - spillover
    return charged + (mean(gain) - mean(charged))


def frequency_only(trials: Trials) -> Array:
    """(N,) the within-run top-10 accuracy, in %, of always naming a pool's ten commonest words."""
    accuracy = np.full(len(trials.run), math.nan)
    for pool in within_run_pools(trials):
        named = np.sort(np.bincount(trials.word[pool]))[-TOP:].sum()
        accuracy[pool] = 100 * named / len(pool)
    return accuracy
