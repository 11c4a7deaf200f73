"""The paper transcribed with stock layers and plain loops: what tests and benchmarks compare to.

It shares no code with the method files. Its parameters come in the same order as `Decoder`'s.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Model(nn.Module):
    """S2, in float32 with Conv1d and TransformerEncoder."""

    def __init__(self, config: Any, target_dim: int) -> None:
        super().__init__()
        c, w, d, head = len(config.channels), config.width, config.dim, config.head

        def tail(size: int) -> list[nn.Module]:
            return [nn.BatchNorm1d(size), nn.ELU(), nn.Dropout(config.dropout)]

        def path(strides: list[int]) -> nn.Sequential:
            sizes, layers = (c, w, 2 * w, 4 * w, 8 * w), nn.Sequential()
            for i, (kernel, stride) in enumerate(zip((11, 9, 7, 5), strides, strict=False)):
                layers.append(nn.Conv1d(sizes[i], sizes[i + 1], kernel, stride, kernel // 2))
                layers.extend(nn.Sequential(*tail(sizes[i + 1])))
            return layers

        self.mask = nn.Parameter(torch.zeros(1, d))
        self.log_scale = nn.Parameter(torch.tensor(1 / 0.07).log())
        if config.transformer:
            self.position = nn.Parameter(torch.randn(1400, d))
        self.global_path, self.query, self.local_path = (
            path([1, 2, 2, 2]),
            nn.Linear(8 * w, 1),
            path([1, 1, 1]),
        )
        self.head = nn.Sequential(
            nn.Linear(32 * w, head),
            *tail(head),
            nn.Linear(head, head),
            *tail(head),
            nn.Linear(head, d),
        )
        self.project_eeg = nn.Linear(d, d, bias=False)
        self.project_target = nn.Linear(target_dim, d, bias=False)
        self.transformer = None
        if config.transformer:
            layer = nn.TransformerEncoderLayer(
                d,
                config.transformer_heads,
                4 * d,
                config.transformer_dropout,
                "gelu",
                batch_first=True,
                norm_first=True,
            )
            self.transformer = nn.TransformerEncoder(
                layer, config.transformer_layers, nn.LayerNorm(d), enable_nested_tensor=False
            )

    def copy_from(self, decoder: nn.Module) -> Model:
        for own, given in zip(
            self.state_dict().values(), decoder.state_dict().values(), strict=True
        ):
            own.copy_(given.reshape(own.shape))
        return self

    def encode(self, x: Tensor) -> Tensor:
        coarse = self.global_path(x).transpose(1, 2)
        pooled = (self.query(coarse).softmax(dim=1) * coarse).sum(dim=1)
        binned = F.adaptive_avg_pool1d(self.local_path(x), 6).flatten(1)
        return self.head(torch.cat([pooled, binned], dim=1))

    def read(self, features: Tensor, included: Tensor, hidden: Tensor | None = None) -> Tensor:
        """Predictions, with the positions `hidden` (L,) masked as well."""
        x = self.mask.repeat(*included.shape, 1)
        x[included] = features
        if hidden is not None:
            x = torch.where(hidden[:, None], self.mask, x)
        if self.transformer is not None:
            causal = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
            x = self.transformer(x + self.position[: x.shape[1]], causal, is_causal=True)
        return F.normalize(self.project_eeg(x[included]), dim=1)

    def loss(self, x: Tensor, included: Tensor, states: Tensor) -> Tensor:
        pred, target = self.read(self.encode(x), included), self.project_target(states)
        logits = self.log_scale.exp().clamp(max=100) * pred @ F.normalize(target, dim=1).T
        labels = torch.arange(len(logits), device=x.device)
        return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2

    def leave_out(self, features: Tensor, included: Tensor, groups: int) -> Tensor:
        """S6.1: a pass for each group of positions. With a group for each position it is exact."""
        out, position = torch.zeros_like(features), included.nonzero()[:, 1]
        for k in range(groups):
            hidden = torch.arange(included.shape[1], device=included.device) % groups == k
            out[hidden[position]] = self.read(features, included, hidden)[hidden[position]]
        return out


def pool_gain(pred: Tensor, target: Tensor, word: Any, scale: float, orders: Any) -> Any:
    """§2.8: each trial's hit, less its mean hit with the predictions in each of `orders`."""
    word = torch.from_numpy(np.unique(word, return_inverse=True)[1])

    def hit(pred: Tensor) -> Tensor:
        probability = (scale * F.normalize(pred, dim=1) @ F.normalize(target, dim=1).T).softmax(1)
        mass = probability @ F.one_hot(word).float()
        rank = (mass > mass.gather(1, word[:, None])).sum(1)
        return 100 * (rank < 10).double()

    return (hit(pred) - torch.stack([hit(pred[order]) for order in orders]).mean(0)).numpy()


def score(pred: Tensor, target: Tensor, word: Any, run: Any, scale: float) -> dict[str, float]:
    """Table S1 on core words: five draws, and ten permutations of each pool."""
    rng, runs = np.random.default_rng(0), [np.flatnonzero(run == r) for r in np.unique(run)]
    gains: dict[str, list] = {"within_run": [], "overall": [], "context_tracking": []}

    def add(name: str, rows: Any, pool: Any) -> None:
        if len(set(word[pool])) > 10:
            orders = [rng.permutation(len(pool)) for _ in range(10)]
            gains[name].append(pool_gain(pred[rows], target[pool], word[pool], scale, orders))

    for _ in range(5):
        mate, shuffled = np.arange(len(run)), rng.permutation(len(run))
        for rows in runs:
            mate[rows] = np.roll(rows, rng.integers(1, len(rows)))
            for i in range(0, len(rows), 512):
                add("within_run", rows[i : i + 512], rows[i : i + 512])
        for pool in shuffled[: len(run) // 512 * 512].reshape(-1, 512):
            add("overall", pool, pool)
            add("context_tracking", mate[pool], pool)
    return {name: float(np.concatenate(pools).mean()) for name, pools in gains.items()}


def mne_clean(eeg: Any, rate: float, mains_hz: float = 50, zero_phase: bool = False) -> Any:
    """§2.4 through MNE."""
    import mne

    iir = {"order": 4, "ftype": "butter", "output": "sos"}
    how = {"method": "iir", "phase": "zero" if zero_phase else "forward", "verbose": "error"}
    eeg = mne.filter.detrend(eeg, 1)
    eeg = mne.filter.notch_filter(eeg, rate, mains_hz, notch_widths=1, iir_params=dict(iir), **how)
    return mne.filter.filter_data(eeg, rate, 1, 80, iir_params=dict(iir), **how)
