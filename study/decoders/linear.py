"""The linear decoder: regularised CCA from a window to its word's target, in closed form.

It needs only the moments of its training trials. Those add up, so every fold and every share of
the data comes from one pass over the trials.

Shapes: L words, N trials, C channels, F features, V distinct targets, W their width, R components.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import silentread
from silentread import Array, Config, Run
from study.data.shown import Shown

BIN_S = 0.02  # windows are averaged down to 50 Hz
RANK = 16
MOST_CHANNELS = 64  # more are reduced to this many leading components, as are
WIDEST_TARGET = 576  # targets that are wider
EMBEDDING = 32  # components that the table of what was shown keeps of each word
# Added to the diagonals of the EEG's and the targets' covariance, as shares of their mean variance
SHRINKAGES = list(itertools.product((0.03, 0.003, 0.3), (1.0, 0.3, 0.1)))


# Features


def bins_in(config: Config) -> int:
    """A window's: one for every 20 ms, or else for every sample."""
    return round(config.window_s * min(config.rate_hz, 1 / BIN_S))


def features(runs: Sequence[Run], config: Config, before: Sequence[Tensor] = ()) -> Tensor:
    """(N, C, bins): the runs' windows, averaged over every 20 ms, after any bins `before` them.

    Each person is centred and each of their channels scaled, blind to words. Runs with no group
    count as one person.
    """
    counts = [int(run.included.sum()) for run in runs]
    bins = bins_in(config)
    first = before[0].shape[2] if before else 0
    x = torch.empty(sum(counts), len(config.channels), first + bins)
    by_run = x.split(counts)
    for r, run in enumerate(runs):
        by_run[r][:, :, first:] = F.adaptive_avg_pool1d(silentread.windows(run, config), bins)
        if before:
            by_run[r][:, :, :first] = before[r]

    for person in {run.group for run in runs}:
        own = [part for part, run in zip(by_run, runs, strict=True) if run.group == person]
        count = sum(map(len, own))
        mean = sum(part.sum(dim=0) for part in own) / count
        squares = [part.sub_(mean)[:, :, first:].square().mean(dim=2).sum(dim=0) for part in own]
        sd = (torch.stack(squares).sum(dim=0) / count).sqrt()
        sd = sd.clamp(min=1e-3 * float(sd.max()) + 1e-30)  # a flat channel stays flat
        for part in own:
            part /= sd[:, None]
    return x


def _leading_axes(sample: Tensor, most: int) -> Tensor:
    """(columns, up to `most`): the leading principal axes of centred rows, if there are more."""
    if sample.shape[1] <= most:
        return torch.eye(sample.shape[1])
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return torch.svd_lowrank(sample, min(most, len(sample)))[2]


def _reduced(blocks: Sequence[Array], most: int) -> tuple[Tensor, Tensor, Tensor]:
    """A table's centre and leading axes, and its rows along those."""
    step = 1 + sum(map(len, blocks)) // 2048
    sample = torch.cat([torch.as_tensor(block[::step]) for block in blocks])
    centre = sample.mean(dim=0)
    axes = _leading_axes(sample - centre, most)
    return centre, axes, torch.cat([(torch.as_tensor(block) - centre) @ axes for block in blocks])


def with_embedding(shown: Shown, targets: Sequence[Array], row: Array) -> Shown:
    """For the ladder: the EEG can know more of a neighbour than a decoder's own space holds."""
    _, _, table = _reduced(targets, EMBEDDING)
    return replace(shown, embedding=table.numpy()[row])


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


def _leading_singular(m: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """u, s and v of m's largest singular values, through the smaller of m mᵀ and mᵀ m."""
    if m.shape[0] > m.shape[1]:
        v, s, u = _leading_singular(m.T, count)
        return u, s, v
    squares, u = torch.linalg.eigh(m @ m.T)
    s = squares.flip(0)[:count].clamp(min=0).sqrt()
    u = u.flip(1)[:, :count]
    return u, s, m.T @ u / s.clamp(min=1e-6 * float(s[0]) + 1e-30)


def shrunk(covariance: Tensor, share: float) -> Tensor:
    """Its Cholesky factor, after that share of the mean variance is added to the diagonal."""
    ridge = share * covariance.diagonal().mean().abs() + 1e-12
    return torch.linalg.cholesky(covariance + ridge * torch.eye(len(covariance)).to(covariance))


def total(moments: Iterable[Tensor]) -> Tensor:
    return reduce(torch.add, moments)


class Trials:
    """A study's trials and targets, reduced to their leading components, and decoders of them."""

    def __init__(
        self, x: Tensor, targets: Sequence[Array], row: Array, device: torch.device
    ) -> None:
        """x is (N, C, bins). `targets` are the blocks of a (V, W) table, `row` (N,) its rows."""
        by_sample = x[:: 1 + len(x) // 2048].mT.flatten(0, 1)
        self.channel_axes = _leading_axes(by_sample, MOST_CHANNELS)
        self.x = (self.channel_axes.T @ x).flatten(1)  # (N, F)

        self.centre, self.target_axes, self.y = _reduced(targets, WIDEST_TARGET)  # y is (V, W)
        self.row = row
        self.device = device

    def moments(self, trials: Array) -> Tensor:
        """ZᵀZ in float64, where Z has the features, the target and a 1 for each of these trials."""
        size = self.x.shape[1] + self.y.shape[1] + 1
        moments = torch.zeros(size, size, dtype=torch.float64, device=self.device)
        for rows in torch.from_numpy(np.flatnonzero(trials)).split(4096):
            z = torch.cat(
                [self.x[rows], self.y[self.row[rows.numpy()]], torch.ones(len(rows), 1)], 1
            )
            z = z.to(self.device)
            moments += z.T @ z  # float32 is safe, since both sides are nearly centred
        return moments

    def _covariances(self, moments: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The means of both sides, Cxx, Cxy and Cyy."""
        f = self.x.shape[1]
        n = moments[-1, -1].clamp(min=1)
        mean = moments[-1, :-1] / n
        covariance = (moments[:-1, :-1] / n).addr_(mean, mean, alpha=-1)
        covariance.diagonal().add_(1e-4 * mean**2)  # or rounding could make a variance negative
        return mean, covariance[:f, :f], covariance[:f, f:], covariance[f:, f:]

    def solve(self, moments: Tensor, shrinkage: tuple[float, float]) -> Linear:
        """CCA: the singular vectors of Cxy, once both sides are whitened."""
        mean, cxx, cxy, cyy = self._covariances(moments)
        lx = shrunk(cxx, shrinkage[0])
        ly = shrunk(cyy, shrinkage[1])
        solve = torch.linalg.solve_triangular
        whitened = solve(ly.T, solve(lx, cxy, upper=False), upper=True, left=False)
        u, correlation, v = _leading_singular(whitened, RANK + 1)

        # Noise alone gives every component some correlation. The first one left out shows how much.
        noise = correlation[RANK] if len(correlation) > RANK else 0
        weight = (correlation - noise)[:RANK]
        parts = (
            mean[: len(cxx)],
            solve(lx.T, u[:, :RANK], upper=True) * weight,
            mean[len(cxx) :],
            solve(ly.T, v[:, :RANK], upper=True),
            weight / correlation[:RANK].clamp(min=1e-30),
        )
        return Linear(*(part.float().cpu() for part in parts))

    def train(self, by_fold: Sequence[Tensor]) -> tuple[Linear, tuple[float, float]]:
        """From the training folds' moments, with the shrinkage that does best on the last fold."""
        whole = total(by_fold)
        earlier = whole - by_fold[-1]
        _, cxx, cxy, cyy = self._covariances(by_fold[-1])

        def dprime(shrinkage: tuple[float, float]) -> float:
            decoder = self.solve(earlier, shrinkage)
            a = decoder.eeg_weights.to(cxx)
            b = decoder.target_weights.to(cxx)
            spread = torch.trace((a.T @ cxx @ a) @ (b.T @ cyy @ b)).sqrt()
            return float(torch.nan_to_num(torch.trace(a.T @ cxy @ b) / spread))

        shrinkage = max(SHRINKAGES, key=dprime)  # with a single fold all tie, and the first wins
        return self.solve(whole, shrinkage), shrinkage

    def unreduced(self, decoder: Linear) -> Linear:
        """The same decoder, for the features of every channel and for whole targets."""

        def by_channel(x: Tensor) -> Tensor:
            return self.channel_axes @ x.reshape(self.channel_axes.shape[1], -1)

        return Linear(
            by_channel(decoder.eeg_mean).flatten(),
            by_channel(decoder.eeg_weights).reshape(-1, len(decoder.trust)),
            self.centre + self.target_axes @ decoder.target_mean,
            self.target_axes @ decoder.target_weights,
            decoder.trust,
        )
