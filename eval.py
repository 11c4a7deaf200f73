"""Retrieval gains, their nulls and the position probes: §2.8, §2.9, S1 and S6.1.

Every gain is a mean of one quantity per trial, hit minus chance, in percentage points.
Shapes: N trials, D features, P trials in a pool, V distinct words in a pool, R runs, E epochs.
"Choice" marks where the paper is silent. A value that the data cannot give is NaN.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy.special import stdtrit
from torch import Tensor

Array = NDArray[Any]
POOL, TOP, DRAWS = 512, 10, 5  # §2.8
BINS = ("rare", "mid", "frequent")
PROBE_GROUPS = 16  # S6.1


def core(word: str) -> str:
    """S1: the word without punctuation at its ends, case-folded, with one kind of apostrophe."""
    span = re.search(r"[^\W_](.*[^\W_])?", word, re.DOTALL)
    return span[0].casefold().replace("’", "'").replace("‘", "'") if span else ""


def codes(labels: Any) -> Array:
    """Labels of any kind, or rows of them, as 0, 1, 2, ..."""
    labels = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    axis = 0 if labels.ndim > 1 else None
    return np.unique(labels, axis=axis, return_inverse=True)[1].reshape(-1)


def matrix(x: Any, name: str) -> Tensor:
    """A checked (N, D) float32 tensor on the CPU."""
    if not isinstance(x, Tensor):
        x = torch.from_numpy(np.array(x, np.float32))
    x = x.detach().float().cpu()
    if x.ndim != 2 or not x.numel():
        raise ValueError(f"{name} must be (trials, features), not {tuple(x.shape)}")
    if bad := int((~x.isfinite()).any(1).sum()):
        raise ValueError(f"{name} has NaN or infinite values in {bad} of {len(x)} rows")
    return x


def unit_rows(x: Tensor) -> Tensor:
    """Rows of length 1, however small their units are. A zero row stays zero."""
    return F.normalize(x / x.abs().max().clamp(min=1e-37), dim=1)


def top_words(pred: Tensor, target: Tensor, word: Array, scale: float) -> Array:
    """§2.8: each prediction's ten best words, best first, by softmax mass summed over a word.

    `word` numbers the candidates' words from 0. Choice: a tie goes to the higher number.
    """
    probability = (scale * target @ pred.T).softmax(dim=0)  # (candidates, predictions)
    count = int(word.max()) + 1
    mass = torch.zeros(count, len(pred)).index_add_(0, torch.from_numpy(word), probability)
    order = mass.T.contiguous().view(torch.int32).long()  # floats from 0 up sort as their bits do
    return (order * count + torch.arange(count)).topk(min(TOP, count)).indices.numpy()


def mean(x: Array) -> float:
    """The mean over the trials that were scored."""
    x = x[~np.isnan(x)]
    return float(x.mean()) if len(x) else math.nan


def margin(x: Array, unit: Array, weight: Array | None = None) -> float:
    """Half the width of a 95% t-interval of the mean, with runs or groups as the samples."""
    weight = np.ones(len(x)) if weight is None else weight
    scored = ~np.isnan(x) & (weight > 0)
    x, unit, weight = x[scored], unit[scored], weight[scored]
    if (n := len(np.unique(unit))) < 2:
        return math.nan
    totals = np.bincount(unit, weight * (x - np.average(x, weights=weight)))
    return float(stdtrit(n - 1, 0.975) * math.sqrt(n / (n - 1) * (totals @ totals)) / weight.sum())


def with_interval(name: str, value: float, half: float) -> dict[str, float]:
    return {name: value, f"{name}_low": value - half, f"{name}_high": value + half}


class Trials:
    """What stays the same for every prediction: candidates, words, pools and frequency bins."""

    def __init__(
        self,
        target: Any,
        words: Any,
        run: Any,
        scale: float,
        seed: int,
        group: Any = None,
        previous: Any = None,
    ) -> None:
        self.target, self.scale = unit_rows(matrix(target, "target")), float(scale)
        self.n = n = len(self.target)
        for name, labels in dict(words=words, run=run, group=group, previous=previous).items():
            if labels is not None and (shape := tuple(np.shape(labels))) != (n,):
                raise ValueError(f"{name} has shape {shape}, but target has {n} rows")
        if not all(isinstance(word, str) for word in words):
            raise ValueError("words must be text, as shown to the reader")
        if not 0 < self.scale < math.inf:
            raise ValueError(f"scale must be a positive number, not {scale}")
        self.rng = np.random.default_rng(seed)

        group = np.zeros(n, int) if group is None else codes(group)
        self.run = codes(np.c_[group, codes(run)])  # two people's "run 1" are two runs
        self.unit = group if group.any() else self.run  # the samples of an interval
        runs = np.split(np.argsort(self.run, kind="stable"), np.bincount(self.run).cumsum()[:-1])

        cores = [core(word) for word in words]
        shown, stripped = np.array([len(w) for w in words]), np.array([len(w) for w in cores])
        before = np.zeros(n, int)
        for rows in runs:
            before[rows[1:]] = shown[rows[:-1]]
        if previous is not None:  # the row above is not the previous word after a rejected trial
            before = np.array([len(word) for word in previous])
        self.lengths = codes(np.c_[shown, stripped, before])
        self.runs = [rows[stripped[rows] > 0] for rows in runs]  # Choice: no empty cores

        word = codes(cores)
        self.word = self.rng.permutation(word.max() + 1)[word]  # Choice: ties fall by seed
        count = np.bincount(self.word, stripped > 0)
        by_count = np.argsort(count, kind="stable")[np.count_nonzero(count == 0) :]
        third = np.zeros(len(count), int)  # Choice: thirds of the distinct words
        third[by_count] = 3 * np.arange(len(by_count)) // max(1, len(by_count))
        self.bin = third[self.word]

    def rankable(self, pool: Array) -> bool:
        """Choice: a pool of ten words or fewer is skipped, since every guess would hit."""
        return len(np.unique(self.word[pool])) > TOP

    def within_run_pools(self) -> list[Array]:
        """§2.8: consecutive trials of one run. Choice: the remainder is a pool too."""
        chunks = (rows[i : i + POOL] for rows in self.runs for i in range(0, len(rows), POOL))
        if not (pools := list(filter(self.rankable, chunks))):
            raise ValueError(
                f"no pool has more than {TOP} distinct words, so every guess is in the top {TOP} "
                f"({len(np.unique(self.word))} distinct words in all, and at most "
                f"{max(map(len, self.runs))} trials in a run)"
            )
        return pools

    def overall_pools(self) -> list[Array]:
        """§2.8: one draw of mixed pools. Choice: shuffle, and cut pools of exactly 512."""
        rows = self.rng.permutation(np.concatenate(self.runs))
        chunks = (rows[i * POOL :][:POOL] for i in range(max(1, len(rows) // POOL)))
        return list(filter(self.rankable, chunks))

    def run_mates(self) -> Array:
        """§2.8: for each trial, another trial of its run (itself only if the run has no other)."""
        mate = np.arange(self.n)
        for rows in self.runs:
            if (n := len(rows)) > 1:
                mate[rows] = rows[(np.arange(n) + self.rng.integers(1, n, n)) % n]
        return mate

    def distinct(self, pred: Any) -> tuple[Tensor, Array]:
        """Unit predictions, and for each row the first row that equals it.

        Choice: equal predictions are ranked once. A matrix product gives equal rows different
        last bits, and a constant prediction must gain exactly nothing.
        """
        pred = matrix(pred, "pred")
        if pred.shape != self.target.shape:
            raise ValueError(f"pred is {tuple(pred.shape)} but target {tuple(self.target.shape)}")
        seen: dict[bytes, int] = {}
        first = [seen.setdefault(row.tobytes(), i) for i, row in enumerate(pred.numpy())]
        return unit_rows(pred), np.array(first)

    def hits(self, pred: Tensor, rows: Array, pool: Array) -> Array:
        """§2.8: (P, P), whether prediction rows[i] has the word of trial pool[j] in its top ten.

        The diagonal holds the hits. The mean of column j is trial j's chance: exactly what the
        paper's ten permutations of the predictions estimate.
        """
        word = codes(self.word[pool])
        rows, back = np.unique(rows, return_inverse=True)
        best = top_words(pred[rows], self.target[pool], word, self.scale)
        top = np.zeros((word.max() + 1, len(rows)), bool)  # (V, predictions)
        top[best, np.arange(len(rows))[:, None]] = True
        return top[:, back][word].T

    def within_run(self, pred: Any) -> dict[str, Array]:
        """§2.8: the terms of each trial in its within-run pool."""
        pred, first = self.distinct(pred)
        names = ("top10", "chance", "matched_chance", "frequency_only", "words")
        terms = np.full((len(names), self.n), np.nan)
        for pool in self.within_run_pools():
            hit, word = self.hits(pred, first[pool], pool), codes(self.word[pool])
            alike = self.lengths[pool][:, None] == self.lengths[pool]  # the length-matched null
            common = np.isin(word, np.bincount(word).argsort(kind="stable")[-TOP:])
            rates = hit.diagonal(), hit.mean(0), (hit & alike).sum(0) / alike.sum(0), common
            terms[:4, pool], terms[4, pool] = 100 * np.array(rates), word.max() + 1
        out = dict(zip(names, terms, strict=True))
        out["within_run"] = out["top10"] - out["chance"]
        out["length_matched"] = out["top10"] - out["matched_chance"]
        return out

    def mixed(self, pred: Any) -> tuple[dict[str, Array], dict[str, Array]]:
        """§2.8: each trial's terms in mixed pools, as predicted and after the run-mate swap.

        A trial also sets the chance of other runs' trials in its pool. `term` takes that out, so
        that runs are independent samples: hit − row mean − column mean + pool mean.
        """
        pred, first = self.distinct(pred)
        names = ("top10", "chance", "gain", "term", "words")
        sums, draws = np.zeros((2, len(names), self.n)), np.zeros(self.n)
        for _ in range(DRAWS):
            swapped = first[self.run_mates()]
            for pool in self.overall_pools():
                draws[pool] += 1
                for total, rows in zip(sums, (first, swapped), strict=True):
                    hit = self.hits(pred, rows[pool], pool)
                    own, chance, row = hit.diagonal(), hit.mean(0), hit.mean(1)
                    rates = own, chance, own - chance, own - chance - row + row.mean()
                    total[:4, pool] += 100 * np.array(rates)
                    total[4, pool] += len(np.unique(self.word[pool]))
        sums /= np.where(draws, draws, np.nan)
        sums[1][:, np.bincount(self.run)[self.run] < 2] = np.nan  # no run-mate
        if not self.run.any():  # one passage cannot be told from others
            sums[1] = np.nan
        return dict(zip(names, sums[0], strict=True)), dict(zip(names, sums[1], strict=True))

    def summary(self, name: str, gain: Array, term: Array | None = None) -> dict[str, float]:
        """§2.8: a gain with its interval, and the same in each frequency bin."""
        out = with_interval(name, mean(gain), margin(gain if term is None else term, self.unit))
        for b, label in enumerate(BINS):
            part = np.where(self.bin == b, gain, np.nan)
            out[f"{name}_{label}"] = mean(part)
            if term is None:  # a bin of mixed pools has no independent samples
                out |= with_interval(f"{name}_{label}", mean(part), margin(part, self.unit))
        return out


def score(
    pred: Any,
    target: Any,
    words: Any,
    run: Any,
    scale: float = 1 / 0.07,
    seed: int = 0,
    group: Any = None,
    previous: Any = None,
) -> dict[str, float]:
    """Table S1, with the length-matched gain, the no-EEG guess and 95% intervals.

    pred and target are (N, D), numpy or torch, in reading order. words (as shown), run and group
    are (N,). Where rows were dropped, give `previous`: the word shown before each trial.
    """
    trials = Trials(target, words, run, scale, seed, group, previous)
    within, (overall, context) = trials.within_run(pred), trials.mixed(pred)
    out = trials.summary("within_run", within["within_run"])
    out |= trials.summary("overall", overall["gain"], overall["term"])
    out |= trials.summary("context_tracking", context["gain"], context["term"])
    rest = overall["gain"] - context["gain"], overall["term"] - context["term"]
    out |= trials.summary("context_independent", *rest)
    out |= trials.summary("length_matched", within["length_matched"])
    out["frequency_only"] = mean(within["frequency_only"])
    for name, terms in (("within_run", within), ("overall", overall)):  # S4
        out |= {f"{name}_{key}": mean(terms[key]) for key in ("top10", "chance", "words")}
        out[f"{name}_headroom"] = out[name] / ((100 - out[f"{name}_chance"]) or math.nan)
    return out


def probes(
    predict: Callable[[Array], Any],
    target: Any,
    words: Any,
    run: Any,
    scale: float = 1 / 0.07,
    seed: int = 0,
    group: Any = None,
    position: Any = None,
    leave_one_out: Any = None,
) -> dict[str, float]:
    """§2.9 and S6.1: the within-run gain split into position, preceding EEG and current trial.

    `predict(masked)` is any sequence model: it gives (N, D) predictions with the EEG of the
    `masked` (N,) trials withheld. `position` is each trial's index in its run, if rows were
    dropped. Exact `leave_one_out` predictions add two `_exact` terms beside the paper's.
    """
    trials = Trials(target, words, run, scale, seed, group)
    if position is None:
        position = np.zeros(trials.n, int)
        for rows in trials.runs:
            position[rows] = np.arange(len(rows))

    def gain(pred: Any) -> Array:
        return trials.within_run(pred)["within_run"]

    blind, grouped = matrix(predict(np.ones(trials.n, bool)), "pred").clone(), trials.target.clone()
    position_only, full = gain(blind), gain(predict(np.zeros(trials.n, bool)))
    for k in range(PROBE_GROUPS):
        masked = np.asarray(position) % PROBE_GROUPS == k
        grouped[masked] = matrix(predict(masked), "pred")[masked]

    out = trials.summary("position_only", position_only)
    out |= trials.summary("position_corrected", full - position_only)
    for suffix, pred in (("", grouped), ("_exact", leave_one_out)):
        if pred is not None:
            without_own = gain(pred)
            out |= trials.summary(f"preceding_eeg{suffix}", without_own - position_only)
            out |= trials.summary(f"current_trial{suffix}", full - without_own)
    blind = unit_rows(blind.double())
    out["dispersion"] = float((1 - blind @ F.normalize(blind.mean(0), dim=0)).mean().clamp(min=0))
    return out


# Beyond the paper: gains that the choice of an epoch has not inflated


def score_by_run(
    pred: Any,
    target: Any,
    words: Any,
    run: Any,
    scale: float = 1 / 0.07,
    seed: int = 0,
    group: Any = None,
    previous: Any = None,
) -> dict[str, Any]:
    """The part of `score` that each epoch needs: the within-run gain, in all and for each run."""
    trials = Trials(target, words, run, scale, seed, group, previous)
    terms = trials.within_run(pred)
    count = np.bincount(trials.run, ~np.isnan(terms["within_run"])).astype(int)
    runs = {"trials": count, "unit": trials.unit[np.unique(trials.run, return_index=True)[1]]}
    for name in ("within_run", "length_matched"):
        runs[name] = np.bincount(trials.run, np.nan_to_num(terms[name])) / count.clip(min=1)
    as_lists = {name: values.tolist() for name, values in runs.items()}
    return {"within_run": mean(terms["within_run"]), "runs": as_lists}


def cross_select(history: Sequence[Mapping[str, Any]]) -> dict[str, Array]:
    """Each run's gains (R,), at the epoch that the other half of the runs or groups chose.

    `history` has a result of `score_by_run` for each trained epoch. Where an entry also has one
    for the position-only predictions, as "all_masked", `_position_corrected` subtracts it.
    """
    weight, unit = (np.array(history[0]["runs"][key]) for key in ("trials", "unit"))
    second = np.isin(unit, np.unique(unit[weight > 0])[1::2])
    within_run = np.array([entry["runs"]["within_run"] for entry in history])  # (E, R)
    picks = [(within_run @ (weight * half)).argmax() for half in (second, ~second)]
    chosen = [history[picks[int(half)]] for half in second]
    out = {}
    for name, key in (("", "within_run"), ("_length_matched", "length_matched")):
        gain = np.array([entry["runs"][key][r] for r, entry in enumerate(chosen)])
        gain = gain if second.any() else gain * np.nan  # one run has no other half
        blind = [
            e["all_masked"]["runs"][key][r] if "all_masked" in e else 0
            for r, e in enumerate(chosen)
        ]
        out[f"selection_free{name}"] = gain
        out[f"selection_free{name}_position_corrected"] = gain - blind
    return out


def selection_free(history: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """The means of `cross_select`, with intervals."""
    weight, unit = (np.array(history[0]["runs"][key]) for key in ("trials", "unit"))
    out: dict[str, float] = {}
    for name, gain in cross_select(history).items():
        value = float(np.average(gain, weights=weight))
        out |= with_interval(name, value, margin(gain, unit, weight))
    return out
