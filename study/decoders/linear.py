"""The linear decoder: regularised CCA from a window to its word's target, in closed form.

It needs only the covariances of its training trials. Those add up, so folds, shares of the data,
time slices and single channels all come from one pass over the trials.

Shapes: N trials, C channels, F = C × bins features, W the target's width, R = 16 components.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import silentread
from silentread import Array, Config, Run

BIN_S = 0.02  # windows are averaged down to 50 Hz
RANK = 16
# Added to a covariance's diagonal, as a share of its mean variance. The pair is chosen on a part
# of the training trials.
EEG_SHRINKAGES = (0.03, 0.003, 0.3)
TARGET_SHRINKAGES = (1.0, 0.3, 0.1)


# Features


def binned(run: Run, config: Config) -> Tensor:
    """(N, C, bins): a run's windows, averaged over every 20 ms."""
    x = silentread.windows(run, config)
    return F.adaptive_avg_pool1d(x, min(x.shape[2], round(config.window_s / BIN_S)))


def standardise(features: Sequence[Tensor], runs: Sequence[Run], scaled_on: slice) -> None:
    """Centre each person's features, and scale each of their channels, in place and blind to words.

    The scale is that of the bins `scaled_on`. Runs with no group count as one person.
    """
    for person in {run.group for run in runs}:
        own = [x for x, run in zip(features, runs, strict=True) if run.group == person]
        count = max(1, sum(len(x) for x in own))
        mean = torch.stack([x.sum(dim=0) for x in own]).sum(dim=0) / count
        squares = [(x - mean)[:, :, scaled_on].square().mean(dim=2).sum(dim=0) for x in own]
        sd = (torch.stack(squares).sum(dim=0) / count).sqrt()
        sd = sd.clamp(min=1e-3 * float(sd.max()) + 1e-30)  # a flat channel stays flat
        for x in own:
            x.sub_(mean).div_(sd[:, None])


# Covariances


@dataclass(frozen=True, eq=False)
class Moments:
    """Sums over trials of features x and targets y, in float64."""

    n: int
    x: Tensor  # (F,)
    y: Tensor  # (W,)
    xx: Tensor  # (F, F)
    xy: Tensor  # (F, W)
    yy: Tensor  # (W, W)

    @classmethod
    def of(cls, x: Tensor, y: Tensor) -> Moments:
        """The products are float32, which is safe about the means; those are then put back."""
        n = len(x)
        mean_x = x.sum(dim=0) / max(1, n)
        mean_y = y.sum(dim=0) / max(1, n)

        def products(a: Tensor, mean_a: Tensor, b: Tensor, mean_b: Tensor) -> Tensor:
            centred = ((a - mean_a).T @ (b - mean_b)).double()
            return centred.addr_(mean_a.double(), mean_b.double(), alpha=n)

        return cls(
            n,
            n * mean_x.double(),
            n * mean_y.double(),
            products(x, mean_x, x, mean_x),
            products(x, mean_x, y, mean_y),
            products(y, mean_y, y, mean_y),
        )

    @property
    def sums(self) -> tuple[Tensor, ...]:
        return self.x, self.y, self.xx, self.xy, self.yy

    def columns(self, kept: Tensor) -> Moments:
        """As if x had had only these features."""
        return Moments(
            self.n, self.x[kept], self.y, self.xx[kept[:, None], kept], self.xy[kept], self.yy
        )

    def covariances(self) -> tuple[Tensor, Tensor, Tensor]:
        """Cxx, Cxy and Cyy."""
        n = max(1, self.n)
        return (
            self.xx.addr(self.x, self.x, alpha=-1 / n) / n,
            self.xy.addr(self.x, self.y, alpha=-1 / n) / n,
            self.yy.addr(self.y, self.y, alpha=-1 / n) / n,
        )


def total(parts: Iterable[Moments]) -> Moments:
    """The moments of all the parts' trials together."""
    parts = iter(parts)
    first = next(parts)
    n = first.n
    sums = [x.clone() for x in first.sums]
    for part in parts:
        n += part.n
        for so_far, more in zip(sums, part.sums, strict=True):
            so_far += more
    return Moments(n, *sums)


def moments(pairs: Iterable[tuple[Tensor, Tensor]], device: torch.device) -> Moments:
    """Over pairs of (N, F) features and (N, W) targets, a few thousand trials at a time."""

    def batches() -> Iterable[Moments]:
        waiting: list[tuple[Tensor, Tensor]] = []
        for pair in itertools.chain(pairs, [None]):
            if pair is None or sum(len(x) for x, _ in waiting) >= 4096:
                x, y = (torch.cat(side).to(device) for side in zip(*waiting, strict=True))
                yield Moments.of(x, y)
                waiting = []
            if pair is not None:
                waiting.append(pair)

    return total(batches())


# The decoder


class Linear(NamedTuple):
    """Both sides' maps to the R components, in float32 on the CPU."""

    eeg_mean: Tensor  # (F,)
    eeg_weights: Tensor  # (F, R)
    target_mean: Tensor  # (W,)
    target_weights: Tensor  # (W, R)
    trust: Tensor  # (R,) the share of each component's correlation that stands above the noise

    def predict(self, x: Tensor) -> Tensor:
        return (x - self.eeg_mean) @ self.eeg_weights

    def embed_target(self, y: Tensor) -> Tensor:
        return (y - self.target_mean) @ self.target_weights


class Shrinkage(NamedTuple):
    eeg: float
    target: float


class Solver:
    """CCA on one set of trials. In the covariances' eigenbases, any shrinkage is a rescaling."""

    def __init__(self, trials: Moments) -> None:
        self.trials = trials
        cxx, cxy, cyy = trials.covariances()
        self.eeg_variances, self.eeg_axes = torch.linalg.eigh(cxx)
        self.target_variances, self.target_axes = torch.linalg.eigh(cyy)
        self.cross = self.eeg_axes.T @ cxy @ self.target_axes

    def solve(self, shrinkage: Shrinkage) -> Linear:
        def whitening(variances: Tensor, share: float) -> Tensor:
            shrunk = variances.clamp(min=0) + share * variances.mean().abs() + 1e-30
            return shrunk.rsqrt()[:, None]

        wx = whitening(self.eeg_variances, shrinkage.eeg)
        wy = whitening(self.target_variances, shrinkage.target)
        u, correlation, v = _leading_singular(wx * self.cross * wy.T, RANK + 1)

        # Noise alone gives every component some correlation. The first one left out shows how much.
        noise = correlation[RANK] if len(correlation) > RANK else 0
        weight = (correlation - noise)[:RANK]
        parts = (
            self.trials.x / self.trials.n,
            self.eeg_axes @ (wx * u[:, :RANK]) * weight,
            self.trials.y / self.trials.n,
            self.target_axes @ (wy * v[:, :RANK]),
            weight / correlation[:RANK].clamp(min=1e-30),
        )
        return Linear(*(part.float().cpu() for part in parts))


def _leading_singular(m: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """u, s and v of m's largest singular values, through the smaller of m mᵀ and mᵀ m."""
    if m.shape[0] > m.shape[1]:
        v, s, u = _leading_singular(m.T, count)
        return u, s, v
    squares, u = torch.linalg.eigh(m @ m.T)
    s = squares.flip(0)[:count].clamp(min=0).sqrt()
    u = u.flip(1)[:, :count]
    return u, s, m.T @ u / s.clamp(min=1e-6 * float(s[0]) + 1e-30)


def choose_shrinkage(fitted_on: Moments, judged_on: Moments) -> Shrinkage:
    """The pair under which a decoder from one part of the training trials does best on another."""
    if min(fitted_on.n, judged_on.n) < 2:
        return Shrinkage(EEG_SHRINKAGES[0], TARGET_SHRINKAGES[0])
    solver = Solver(fitted_on)
    cxx, cxy, cyy = judged_on.covariances()

    def dprime(shrinkage: Shrinkage) -> float:
        decoder = solver.solve(shrinkage)
        a = decoder.eeg_weights.to(cxx)
        b = decoder.target_weights.to(cxx)
        spread = torch.trace((a.T @ cxx @ a) @ (b.T @ cyy @ b)).sqrt()
        return float(torch.nan_to_num(torch.trace(a.T @ cxy @ b) / spread))

    grid = itertools.product(EEG_SHRINKAGES, TARGET_SHRINKAGES)
    return max((Shrinkage(*pair) for pair in grid), key=dprime)


def from_part(
    decoder: Linear, trials: Moments, parts: Sequence[Tensor], shrinkage: float
) -> list[Tensor]:
    """For each set of features, ridge weights (features, R) to the decoder's own components."""
    cxx, cxy, _ = trials.covariances()
    cxt = cxy @ decoder.target_weights.to(cxy)
    weights = []
    for kept in parts:
        own = cxx[kept[:, None], kept]
        ridge = (shrinkage * own.diagonal().mean() + 1e-12) * torch.eye(len(own)).to(own)
        weights.append(torch.linalg.solve(own + ridge, cxt[kept]).float().cpu() * decoder.trust)
    return weights


def shown_targets(decoder: Linear, runs: Sequence[Run]) -> Array:
    """(L, R): the target of every word of the runs, trial or not."""
    states = (torch.as_tensor(run.targets[:]).float() for run in runs)
    return torch.cat([decoder.embed_target(y) for y in states]).numpy()


def fit_and_predict(
    train: Sequence[Run], val: Sequence[Run], config: Config, device: torch.device
) -> tuple[Array, Array]:
    """The validation trials' predictions (N, R), and `shown_targets` of their runs."""
    runs = [*train, *val]
    features = [binned(run, config) for run in runs]
    standardise(features, runs, slice(None))
    counts = [len(x) for x in features[: len(train)]]
    in_last_quarter = np.arange(sum(counts)) >= 0.75 * sum(counts)
    judged = torch.from_numpy(in_last_quarter).split(counts)

    def part(wanted: bool) -> Moments:
        pairs = (
            (x.flatten(1)[rows == wanted], silentread.targets(run)[rows == wanted])
            for x, run, rows in zip(features, train, judged, strict=False)
        )
        return moments(pairs, device)

    first = part(False)
    last = part(True)
    decoder = Solver(total([first, last])).solve(choose_shrinkage(first, last))
    pred = torch.cat([decoder.predict(x.flatten(1)) for x in features[len(train) :]])
    return pred.numpy(), shown_targets(decoder, val)
