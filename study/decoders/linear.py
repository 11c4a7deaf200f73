"""The linear baseline: regularised CCA from the window to the target, in closed form.

Its three constants are fixed, so nothing about it is chosen on the validation runs.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

import silentread
from silentread import Config, Run

BIN_S = 0.02  # windows are averaged down to 50 Hz
RANK = 8
SHRINKAGE = 0.01  # added to each covariance's diagonal, as a share of its mean variance


def pairs(run: Run, config: Config, device: torch.device) -> Tensor:
    """(N, features + target width): each included trial's binned window, then its target."""
    x = silentread.windows(run, config).to(device)
    x = F.adaptive_avg_pool1d(x, min(x.shape[2], round(config.window_s / BIN_S))).flatten(1)
    return torch.cat([x, silentread.targets(run).to(device)], dim=1)


def whitener(covariance: Tensor) -> Tensor:
    """W with Wᵀ (covariance + shrinkage) W = I."""
    eye = torch.eye(len(covariance)).to(covariance)
    root = torch.linalg.cholesky(covariance + (SHRINKAGE * covariance.diag().mean() + 1e-30) * eye)
    return torch.linalg.solve_triangular(root, eye, upper=False).T


def cca(
    train: Sequence[Run], val: Sequence[Run], config: Config, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Predictions and targets for `score`: the validation trials' canonical variates."""
    first = pairs(train[0], config, device)
    origin, features = first.mean(0), first.shape[1] - train[0].targets.shape[1]
    count, total = 0, torch.zeros_like(origin, dtype=torch.float64)
    products = torch.outer(total, total)
    for run in train:  # a run at a time, about a rough mean so that float32 products are safe
        z = pairs(run, config, device) - origin
        count += len(z)
        total += z.sum(0)
        products += z.T @ z
    mean = total / count
    covariance = products.div_(count).addr_(mean, mean, alpha=-1)
    x, y = slice(features), slice(features, None)
    wx, wy = whitener(covariance[x, x]), whitener(covariance[y, y])
    u, correlation, vt = torch.linalg.svd(wx.T @ covariance[x, y] @ wy, full_matrices=False)
    a, b = wx @ u[:, :RANK] * correlation[:RANK], wy @ vt[:RANK].T
    centred = (pairs(run, config, device) - origin - mean for run in val)
    pred, target = zip(*((z[:, x] @ a, z[:, y] @ b) for z in centred), strict=True)
    return torch.cat(pred).float().cpu(), torch.cat(target).float().cpu()
