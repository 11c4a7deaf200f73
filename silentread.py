"""The decoder of "Decoding silent reading from non-invasive EEG": §2.4 to §2.7, S2 and S3.

Shapes: N trials, C channels, T samples in a window, S samples in a run, B runs in a batch,
L words in a run, D features, H attention heads. "Choice" marks where the paper is silent.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

Array = NDArray[Any]
CHANNELS = tuple("Fp1 Fp2 F3 F4 F7 F8 Fz C3 C4 Cz T3 T4 T5 T6 P3 P4 Pz O1 O2".split())
MAX_WORDS = 1400  # S2: the transformer's longest sequence
SAME_ISI_S = 0.02  # logged intervals are measured, so they match only this closely
FOLDS = 5  # §2.7: a fifth of the runs validate


def setting(default: Any, help: str, *, among: tuple = (), within: tuple = ()) -> Any:
    """A Config field, with its line of help and its choices or inclusive range."""
    return field(default=default, metadata={"help": help, "among": among, "within": within})


@dataclass(frozen=True)
class Config:
    """S3: every setting of a fit. The defaults are Sweep 2's layer-0, no-transformer arm."""

    rate_hz: float = setting(600.0, "§2.3 rate that the model sees", within=(16, 20_000))
    mains_hz: float = setting(50.0, "§2.4 centre of the band-stop filter", within=(10, 400))
    zero_phase: bool = setting(False, "§2.4 filter in both directions, not causally")
    latency_s: float = setting(0.0, "delay from a trigger to its word on screen", within=(-1, 1))
    channels: tuple[str, ...] = setting(CHANNELS, "§2.10 channel set, split by commas")
    lock: str = setting("onset", "§2.4 window lock", among=("onset", "centre", "offset"))
    window_s: float = setting(0.5, "§2.4 window length", within=(0.05, 5))
    shift_s: float = setting(0.0, "§2.4 largest random shift in training", within=(0, 1))
    baseline: bool = setting(False, "§2.4 subtract the pre-stimulus mean before scaling")
    reject_uv: float = setting(100.0, "§2.4 amplitude that excludes a trial", within=(1, 1e9))
    llm: str = setting("meta-llama/Llama-3.1-8B", "§2.5 language model: hub name or folder")
    layer: int = setting(0, "§2.5 layer that gives the targets", within=(0, 1000))
    width: int = setting(48, "S2 channels of the first convolution", within=(1, 512))
    head: int = setting(512, "S2 units of the fully-connected layers", within=(1, 16_384))
    dim: int = setting(256, "S2 size of the features and the shared space", within=(1, 4096))
    dropout: float = setting(0.2, "S2 dropout in the encoder", within=(0, 0.95))
    transformer: bool = setting(False, "§2.6 add the causal transformer")
    transformer_layers: int = setting(4, "S2 transformer blocks", within=(1, 64))
    transformer_heads: int = setting(8, "S2 attention heads", within=(1, 64))
    transformer_dropout: float = setting(0.4, "S2 dropout in the transformer", within=(0, 0.95))
    mask_negatives: bool = setting(False, "§2.6 leave same-run negatives out of the loss")
    learn_temperature: bool = setting(True, "§2.6 train the CLIP temperature")
    batch_runs: int = setting(4, "§2.6 complete runs in a batch", within=(1, 64))
    lr: float = setting(1e-4, "S3 peak learning rate", within=(0, 1))
    weight_decay: float = setting(0.1, "§2.6 AdamW weight decay", within=(0, 10))
    warmup: float = setting(0.05, "§2.6 share of the steps that warm up", within=(0, 0.99))
    epochs: int = setting(100, "§2.6 passes over the training runs", within=(1, 10_000))
    hold_out: str = setting("text", "§2.7 what is unseen in validation", among=("text", "group"))
    fold: int = setting(1, "§2.7 which fifth validates", within=(1, FOLDS))
    isi_s: float | None = setting(None, "§2.10 keep only runs with this inter-stimulus interval")
    train_fraction: float = setting(1.0, "§2.7 share of training runs kept", within=(0.001, 1))
    seed: int = setting(0, "seed of the weights, batches, dropout and pools", within=(0, 2**32))

    def __post_init__(self) -> None:
        object.__setattr__(self, "channels", tuple(self.channels))
        for f in fields(self):
            value, among, within = getattr(self, f.name), f.metadata["among"], f.metadata["within"]
            if among and value not in among:
                raise ValueError(f"{f.name} is {value!r}; choose {' or '.join(among)}")
            if within and not within[0] <= value <= within[1]:
                raise ValueError(f"{f.name} is {value}; choose from {within[0]} to {within[1]}")
        if not self.channels or len(set(self.channels)) < len(self.channels):
            raise ValueError("channels must name at least one channel, and each only once")
        if self.transformer and self.dim % self.transformer_heads:
            raise ValueError("dim must be a multiple of transformer_heads")
        if self.mask_negatives and self.batch_runs == 1:
            raise ValueError("mask_negatives leaves a batch of one run with no negatives")


@dataclass(frozen=True, eq=False)
class Run:
    """§2.2: one passage and the EEG of reading it. The arrays may be memory-mapped."""

    eeg: Array  # (C, S) µV, filtered
    onsets: Array  # (L,) sample at which each word appears
    words: Sequence[str]  # (L,) as shown
    targets: Any = None  # (L, width of the language model), numpy or torch
    offsets: Array | None = None  # (L,) sample at which each word disappears
    excluded: Array | None = None  # (L,) bool: one-back targets, false alarms, artefacts
    lost: Array | None = None  # (S,) bool: samples that were not recorded
    rate_hz: float = 600.0
    channels: Sequence[str] = CHANNELS
    isi_s: float | None = None
    group: str | None = None  # a person or a session
    name: str = "a run"

    def __post_init__(self) -> None:
        for key in ("onsets", "targets", "offsets", "excluded"):
            if (value := getattr(self, key)) is not None and len(value) != len(self.words):
                raise ValueError(f"{self.name}: {len(self.words)} words but {len(value)} {key}")
        if self.eeg.ndim != 2 or len(self.eeg) != len(self.channels):
            raise ValueError(f"{self.name}: eeg must be ({len(self.channels)} channels, samples)")

    @property
    def included(self) -> Array:
        if self.excluded is None:
            return np.ones(len(self.words), bool)
        return ~np.asarray(self.excluded, bool)


# §2.4 Windows


def channel_rows(run: Run, config: Config) -> list[int]:
    """§2.10: where the chosen channels lie in the run's signal."""
    if missing := [name for name in config.channels if name not in run.channels]:
        raise ValueError(f"{run.name} has no channel {', '.join(missing)}")
    return [list(run.channels).index(name) for name in config.channels]


def in_samples(run: Run, config: Config) -> tuple[int, int, int]:
    """§2.4: window length, shift margin and baseline length. Choice: a 100 ms baseline."""
    rate = run.rate_hz
    return round(config.window_s * rate), round(config.shift_s * rate), round(0.1 * rate)


def window_starts(run: Run, config: Config) -> Array:
    """§2.4. Choice: a window starts at the onset, ends at the offset, or is centred between."""
    onsets, length = np.asarray(run.onsets, np.int64), in_samples(run, config)[0]
    if config.lock == "onset":
        return onsets
    if run.offsets is None:
        raise ValueError(f"{run.name}: the {config.lock} lock needs each word's duration")
    offsets = np.asarray(run.offsets, np.int64)
    return offsets - length if config.lock == "offset" else (onsets + offsets - length) // 2


def reject(run: Run, config: Config) -> Run:
    """§2.4: exclude trials that pass the amplitude limit in the window or its shift margin.

    Choice: so are trials that leave the recording or touch a lost sample, and words with no
    letter or digit. Windows then have one length, and S2's masks over time are all true.
    """
    length, shift, baseline = in_samples(run, config)
    rows, starts = channel_rows(run, config), window_starts(run, config)
    keep = run.included
    for i in np.flatnonzero(keep).tolist():
        first, last = starts[i] - shift, starts[i] + length + shift
        low, high = first, last  # all the samples that the trial needs
        if config.baseline:
            low, high = min(low, run.onsets[i] - baseline), max(high, run.onsets[i])
        keep[i] = (
            low >= 0
            and high <= run.eeg.shape[1]
            and (run.lost is None or not run.lost[low:high].any())
            and re.search(r"[^\W_]", run.words[i]) is not None
            and np.abs(run.eeg[rows, first:last]).max() <= config.reject_uv
        )
    return replace(run, excluded=~keep)


def windows(run: Run, config: Config, rng: np.random.Generator | None = None) -> Tensor:
    """§2.4: the included trials of a run from `reject`, in units of 100 µV. `rng` shifts them."""
    length, shift, baseline = in_samples(run, config)
    rows, keep = channel_rows(run, config), run.included

    def cut(starts: Array, samples: int) -> Tensor:
        view = np.lib.stride_tricks.sliding_window_view(run.eeg, samples, axis=1)
        return torch.from_numpy(view[rows, starts[:, None]]).float()

    starts = window_starts(run, config)[keep]
    if rng is not None:
        starts = starts + rng.integers(-shift, shift + 1, len(starts))
    x = cut(starts, length)  # (N, C, T)
    if config.baseline:
        x -= cut(np.asarray(run.onsets, np.int64)[keep] - baseline, baseline).mean(2, keepdim=True)
    return x.div_(100)


def targets(run: Run) -> Tensor:
    """§2.5: the hidden states of the included trials."""
    if run.targets is None:
        raise ValueError(f"{run.name} has no targets")
    return torch.as_tensor(run.targets[run.included]).float()


# Speed on a CPU. `dropout`, `NormEluDropout` and `causal_attention` give what the stock layers
# give; skip to §2.6 to read the model.


def keep_mask(shape: Sequence[int], p: float) -> Tensor:
    """0 with probability p, else 1, from 16 random bits each. Follows torch's seed."""
    n = math.prod(shape)
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(n // 4 + 1)
    keep = bits.view(np.uint16)[:n] >= round(p * 2**16)
    return torch.from_numpy(keep.view(np.uint8)).view(*shape)


def dropout(x: Tensor, p: float) -> Tensor:
    if p and x.is_cpu:
        return x * keep_mask(x.shape, p).to(x.dtype) / (1 - p)
    return F.dropout(x, p)


class NormEluDropout(torch.autograd.Function):
    """BatchNorm, ELU and dropout in training, in place, keeping two tensors and a mask."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Any, p: float) -> Tensor:
        rows = x.permute(0, 2, 3, 1).flatten(1, 2)  # (N, T, C), as it lies in memory
        count = rows.shape[0] * rows.shape[1]
        mean = rows.sum(1).float().sum(0) / count
        var = (rows - mean.to(x.dtype)).square_().sum(1).float().sum(0) / count
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(var * count / (count - 1), norm.momentum)
        norm.num_batches_tracked += 1
        keep = keep_mask(rows.shape, p).unsqueeze(1).permute(0, 3, 1, 2)
        ctx.eps, ctx.gain = norm.eps, 1 / (1 - p)
        y = F.batch_norm(x, mean, var, weight, bias, eps=norm.eps)
        torch.ops.aten.elu_(y, 1, ctx.gain).mul_(keep)
        ctx.save_for_backward(x, y, keep, weight, mean, (var + norm.eps).rsqrt())
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, y, keep, weight, mean, inverse_sd = ctx.saved_tensors
        grad = keep.to(grad.dtype).mul_(grad)
        torch.ops.aten.elu_backward(grad, 1, ctx.gain, 1, True, y, grad_input=grad)
        grads = torch.ops.aten.native_batch_norm_backward(
            grad, x, weight, None, None, mean, inverse_sd, True, ctx.eps, [True] * 3
        )
        return *grads, None, None


def causal_attention(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
    """torch has no fused CPU kernel with dropout; there, skip the future in strips of queries."""
    if not (p and q.is_cpu):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=True)
    strips, end = [], 0
    for strip in (q * q.shape[-1] ** -0.5).split(128, dim=2):  # (B, H, 128, D / H)
        start, end = end, end + strip.shape[2]
        future = q.new_full((end - start, end), -math.inf).triu(start + 1)
        weights = (strip @ k[:, :, :end].mT + future).softmax(-1)
        strips.append(dropout(weights, p) @ v[:, :, :end])
    return torch.cat(strips, dim=2)


# §2.6 and S2: the model


class Block(nn.Sequential):
    """S2: convolution, BatchNorm, ELU, dropout. Choice: padding is kernel // 2.

    A 1-D convolution, written as 2-D with a height of 1 for the faster channels-last layout.
    """

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, p: float) -> None:
        super().__init__(
            nn.Conv2d(inputs, outputs, (1, kernel), (1, stride), (0, kernel // 2)),
            nn.BatchNorm2d(outputs),
            nn.ELU(inplace=True),
            nn.Dropout(p),
        )

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and x.is_cpu):
            return super().forward(x)
        conv, norm, _, drop = self
        x = conv(x).contiguous(memory_format=torch.channels_last)
        with torch.autocast("cpu", enabled=False):
            return NormEluDropout.apply(x, norm.weight, norm.bias, norm, drop.p)


class Encoder(nn.Module):
    """S2: a global and a local pathway, then a fully-connected head."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        c, w, head, p = len(config.channels), config.width, config.head, config.dropout
        self.global_path = nn.Sequential(
            Block(c, w, 11, 1, p),
            Block(w, 2 * w, 9, 2, p),
            Block(2 * w, 4 * w, 7, 2, p),
            Block(4 * w, 8 * w, 5, 2, p),
        )
        self.query = nn.Linear(8 * w, 1)
        self.local_path = nn.Sequential(
            Block(c, w, 11, 1, p),
            Block(w, 2 * w, 9, 1, p),
            Block(2 * w, 4 * w, 7, 1, p),
        )
        self.head = nn.Sequential(
            *(nn.Linear(8 * w + 6 * 4 * w, head), nn.BatchNorm1d(head), nn.ELU(), nn.Dropout(p)),
            *(nn.Linear(head, head), nn.BatchNorm1d(head), nn.ELU(), nn.Dropout(p)),
            nn.Linear(head, config.dim),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x.unsqueeze(2).contiguous(memory_format=torch.channels_last)  # (N, C, 1, T)
        coarse = self.global_path(x).squeeze(2).mT  # (N, T / 8, 8 w)
        weights = self.query(coarse).softmax(dim=1)  # (N, T / 8, 1)
        fine = self.local_path(x).squeeze(2).mT  # (N, T, 4 w)
        bins = F.adaptive_avg_pool1d(torch.eye(fine.shape[1], device=x.device), 6).T  # (6, T)
        binned = bins.expand(len(x), -1, -1) @ fine  # (N, 6, 4 w): average pooling, as a product
        return self.head(torch.cat([(weights * coarse).sum(1), binned.mT.flatten(1)], dim=1))


class Layer(nn.TransformerEncoderLayer):
    """S2: the stock pre-norm block, spelled out so that it can use the faster attention."""

    def __init__(self, config: Config) -> None:
        d, heads, p = config.dim, config.transformer_heads, config.transformer_dropout
        super().__init__(d, heads, 4 * d, p, "gelu", batch_first=True, norm_first=True)

    def forward(self, x: Tensor, sees: Tensor | None = None) -> Tensor:  # type: ignore[override]
        attention, p = self.self_attn, self.dropout.p * self.training
        qkv = F.linear(self.norm1(x), attention.in_proj_weight, attention.in_proj_bias)
        q, k, v = qkv.unflatten(2, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
        if sees is None:
            mixed = causal_attention(q, k, v, p)  # (B, H, L, D / H)
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, sees, p)
        x = x + dropout(attention.out_proj(mixed.transpose(1, 2).flatten(2)), p)
        return x + dropout(self.linear2(dropout(F.gelu(self.linear1(self.norm2(x))), p)), p)


class Decoder(nn.Module):
    """§2.6: the encoder, the optional causal transformer, and both projections."""

    def __init__(self, config: Config, target_dim: int = 4096) -> None:
        super().__init__()
        d = config.dim
        self.encoder = Encoder(config)
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, d))
        self.eeg_projection = nn.Linear(d, d, bias=False)
        self.target_projection = nn.Linear(target_dim, d, bias=False)
        self.log_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)), config.learn_temperature)
        self.layers = nn.ModuleList()
        if config.transformer:
            self.position = nn.Parameter(torch.randn(MAX_WORDS, d))  # Choice: as nn.Embedding
            self.layers.extend(Layer(config) for _ in range(config.transformer_layers))
            self.norm = nn.LayerNorm(d)

    @property
    def scale(self) -> Tensor:
        """S2: the temperature, as a factor on cosines."""
        return self.log_scale.exp().clamp(max=100)

    def embed_target(self, target: Tensor) -> Tensor:
        return F.normalize(self.target_projection(target), dim=-1)

    def embed_eeg(self, x: Tensor) -> Tensor:
        return F.normalize(self.eeg_projection(x).float(), dim=-1)

    def sequence(self, features: Tensor, included: Tensor) -> Tensor:
        """S2: (N, D) features laid out as (B, L, D) runs, with [MASK] for excluded trials."""
        if (length := included.shape[1]) > MAX_WORDS:
            raise ValueError(f"a run of {length} words is past the transformer's {MAX_WORDS}")
        x = self.mask_token.repeat(*included.shape, 1)
        x[included] = features.float()
        return x + self.position[:length]

    def read(self, features: Tensor, included: Tensor, masked: Tensor | None = None) -> Tensor:
        """Features to (N, D) predictions. §2.9: trials that are `masked` become [MASK] too."""
        if masked is None:
            masked = included.new_zeros(len(features))
        if not self.layers:  # [MASK] is projected once, so that its copies agree to the last bit
            return self.embed_eeg(self.mask_token).where(masked[:, None], self.embed_eeg(features))
        x = self.sequence(self.mask_token.where(masked[:, None], features), included)
        for layer in self.layers:
            x = layer(x)
        return self.embed_eeg(self.norm(x[included]))

    def leave_one_out(self, features: Tensor, included: Tensor) -> Tensor:
        """Beyond S6.1: each prediction with only its own EEG masked, exactly, in one pass.

        The pass is over [intact; masked] copies: masked i sees intact j < i, and itself.
        """
        if not self.layers:
            return self.read(features, included, included.new_ones(len(features)))
        intact = self.sequence(features, included)
        masked = self.sequence(self.mask_token.expand_as(features), included)
        past = included.new_ones(included.shape[1], included.shape[1]).tril(-1)
        sees = torch.cat([past.repeat(2, 1), torch.zeros_like(past).repeat(2, 1)], dim=1)
        sees.fill_diagonal_(True)  # (2 L, 2 L)
        x = torch.cat([intact, masked], dim=1)
        for layer in self.layers:
            x = layer(x, sees)
        return self.embed_eeg(self.norm(x.chunk(2, dim=1)[1][included]))

    def forward(self, x: Tensor, included: Tensor) -> Tensor:
        """(N, C, T) windows to (N, D) predictions. `included` (B, L) marks the N trials."""
        return self.read(self.encoder(x), included)


def clip_loss(
    pred: Tensor, target: Tensor, scale: Tensor | float, run: Tensor | None = None
) -> Tensor:
    """§2.6: symmetric cross-entropy of (N, D) unit vectors. `run` masks same-run negatives."""
    logits = (scale * pred.float()) @ target.float().T  # (N, N)
    if run is not None:
        logits = logits.masked_fill((run[:, None] == run).fill_diagonal_(False), -math.inf)
    return -(logits.log_softmax(0).diagonal() + logits.log_softmax(1).diagonal()).mean() / 2


# §2.7 The split


def ten_grams(run: Run) -> set[tuple[str, ...]]:
    """§2.7. Choice: only letters and digits count, so that punctuation cannot hide a repeat."""
    words = [word for shown in run.words if (word := re.sub(r"[\W_]", "", shown.casefold()))]
    return {tuple(words[i : i + 10]) for i in range(max(1, len(words) - 9))}


def text_clusters(runs: Sequence[Run]) -> list[int]:
    """§2.7: a label for each run, shared by all runs that 10-grams link."""
    cluster, first_seen = np.arange(len(runs)), dict[tuple[str, ...], int]()
    for i, run in enumerate(runs):
        linked = list({first_seen.setdefault(gram, i) for gram in ten_grams(run)})
        cluster[np.isin(cluster, cluster[linked])] = i
    return cluster.tolist()


def shares_text(train: Sequence[Run], val: Sequence[Run]) -> bool:
    """§2.7: whether any 10-gram is on both sides."""
    seen = set().union(*map(ten_grams, val))
    return any(not seen.isdisjoint(ten_grams(run)) for run in train)


def deal(unit: Sequence[Any]) -> list[list[int]]:
    """§2.7. Choice: whole clusters or groups go into five folds of like size, whatever the seed."""
    size = Counter(unit)
    shuffled = np.random.default_rng(0).permutation(list(size)).tolist()
    folds: list[list[int]] = [[] for _ in range(FOLDS)]
    for label in sorted(shuffled, key=size.__getitem__, reverse=True):
        min(folds, key=len).extend(i for i, own in enumerate(unit) if own == label)
    return sorted(folds, key=lambda fold: (not fold, abs(FOLDS * len(fold) - len(unit))))


def split(runs: Sequence[Run], config: Config) -> tuple[list[Run], list[Run]]:
    """§2.7: training and validation runs. The ISI subset and the fraction come after the split."""
    by_group = config.hold_out == "group"
    for run in runs:
        if by_group and run.group is None:
            raise ValueError(f"{run.name}: holding out groups needs a group column")
        if config.isi_s is not None and run.isi_s is None:
            raise ValueError(f"{run.name}: an ISI subset needs an isi column")
    unit: list[Any] = [run.group for run in runs] if by_group else text_clusters(runs)
    held = set(deal(unit)[config.fold - 1])
    if not 0 < len(held) <= len(runs) / 2:
        raise ValueError(
            f"cannot split: {len(runs)} runs make {len(set(unit))} "
            f"{'groups' if by_group else 'sets with no text in common'}, and fold {config.fold} "
            f"would hold {len(held)} runs; add runs, or change the fold or what is held out"
        )
    isi, kept = config.isi_s, list(range(len(runs)))
    if isi is not None:
        kept = [i for i in kept if abs((runs[i].isi_s or 0) - isi) < SAME_ISI_S]
    train, val = [runs[i] for i in kept if i not in held], [runs[i] for i in kept if i in held]
    if not train or not val:
        raise ValueError(f"cannot split: a side of fold {config.fold} has no ISI of {isi} s")
    if by_group and (config.layer or config.transformer) and shares_text(train, val):
        raise ValueError(
            "the held-out groups read the training text, which contextual targets or the "
            "transformer could memorise; use layer 0 with no transformer, or hold out text"
        )
    order = np.random.default_rng(config.seed).permutation(len(train))  # fractions are nested
    count = max(1, round(config.train_fraction * len(train)))
    return [train[i] for i in sorted(order[:count])], val


# §2.6 Training


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def included_trials(runs: Sequence[Run]) -> Tensor:
    """(B, L) bool. Short runs are padded at the end, which a causal model never sees."""
    return nn.utils.rnn.pad_sequence([torch.from_numpy(r.included) for r in runs], batch_first=True)


def batch_loss(
    model: Decoder, runs: Sequence[Run], config: Config, dtype: torch.dtype, rng: Any
) -> Tensor:
    """S2: the loss of a batch of complete runs. Excluded trials never reach the encoder."""
    device = model.log_scale.device
    included = included_trials(runs).to(device)
    x = torch.cat([windows(run, config, rng).to(device) for run in runs])
    with autocast(device, dtype):
        pred = model(x.to(dtype), included)
    target = model.embed_target(torch.cat([targets(run).to(device) for run in runs]))
    run = included.nonzero()[:, 0] if config.mask_negatives else None
    return clip_loss(pred, target, model.scale, run)


class Evaluation:
    """A model on runs from `reject`, a row for each included trial, in reading order.

    The encoder runs once, so that the probes of §2.9 repeat only the sequence model.
    """

    @torch.no_grad()
    def __init__(
        self, model: Decoder, runs: Sequence[Run], config: Config, dtype: Any = torch.float32
    ) -> None:
        self.model, self.runs, self.config = model.eval(), runs, config
        self.device = device = model.log_scale.device
        with autocast(device, dtype):
            features = [model.encoder(windows(run, config).to(device, dtype)) for run in runs]
        self.features = [x.float() for x in features]
        self.included = [included_trials([run]).to(device) for run in runs]
        self.target = torch.cat([model.embed_target(targets(r).to(device)) for r in runs]).cpu()
        self.run, self.position = included_trials(runs).nonzero().T.numpy()
        self.words = [runs[r].words[i] for r, i in zip(self.run, self.position, strict=True)]
        self.scale = float(model.scale)
        self.pred = self.predict(np.zeros(len(self.run), bool))

    @torch.no_grad()
    def predict(self, masked: Array) -> Tensor:
        """§2.9: the predictions when the EEG of the `masked` (N,) trials is withheld."""
        masks = torch.as_tensor(masked, device=self.device).split([len(x) for x in self.features])
        return torch.cat(list(map(self.model.read, self.features, self.included, masks))).cpu()

    @torch.no_grad()
    def leave_one_out(self) -> Tensor:
        return torch.cat(list(map(self.model.leave_one_out, self.features, self.included))).cpu()

    def loss(self) -> float:
        """S1: the validation loss, in batches as in training. Logged, never selected on."""
        run, losses = torch.from_numpy(self.run), []
        batch = run // self.config.batch_runs
        if self.config.mask_negatives:  # a last run alone would have no negatives
            batch = batch.clamp(max=max(0, len(self.runs) - 2) // self.config.batch_runs)
        for rows in (batch == b for b in batch.unique()):
            same = run[rows] if self.config.mask_negatives else None
            losses.append(float(clip_loss(self.pred[rows], self.target[rows], self.scale, same)))
        return float(np.mean(losses))


def adamw(model: Decoder, config: Config) -> torch.optim.AdamW:
    """§2.6. Choice: as in CLIP, biases, norms and the temperature do not decay."""
    groups: list[dict[str, Any]] = [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, config.lr, weight_decay=config.weight_decay, fused=True)


def steps_per_epoch(runs: int, config: Config) -> int:
    """Choice: the last batch may be short, but is dropped if masking leaves it no negatives."""
    return math.ceil((runs - config.mask_negatives) / config.batch_runs)


def learning_rate(step: int, steps: int, config: Config) -> float:
    """§2.6: a linear warm-up, then a cosine to zero."""
    warm = round(config.warmup * steps)
    if step < warm:
        return config.lr * (step + 1) / warm
    return config.lr * (1 + math.cos(math.pi * (step - warm) / (steps - warm))) / 2


def best_epoch(history: Sequence[Mapping[str, Any]]) -> int:
    """§2.6: the trained epoch with the highest within-run gain."""
    return max(range(1, len(history)), key=lambda epoch: history[epoch]["within_run"], default=0)


def copied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: x.to("cpu", copy=True) for name, x in tensors.items()}


class Checkpoint(NamedTuple):
    """All that a fit needs to go on. `on_epoch` gets one, and `resume` takes one."""

    last: dict[str, Tensor]
    best: dict[str, Tensor]
    moments: dict[int, dict[str, Tensor]]  # AdamW's state
    history: list[dict[str, Any]]


class Fit(NamedTuple):
    model: Decoder  # at the selected epoch
    epoch: int
    history: list[dict[str, Any]]  # entry 0 is the pass before training


def fit(
    train: Sequence[Run],
    val: Sequence[Run],
    config: Config,
    score: Callable[..., Mapping[str, Any]],
    *,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    resume: Checkpoint | None = None,
    on_epoch: Callable[[Checkpoint], object] | None = None,
    on_step: Callable[[], object] = lambda: None,
) -> Fit:
    """§2.6: train, validate after every epoch, and keep the epoch with the best within-run gain.

    `score(pred, target, words, run, scale)` returns a dict that has "within_run", and all of it
    goes into the history. `dtype` is float32 or bfloat16; weights and the loss stay float32.
    """
    if not train or not val:
        raise ValueError("a fit needs both training and validation runs")
    train, val = [reject(run, config) for run in train], [reject(run, config) for run in val]
    for run in train + val:
        if run.included.sum() < 2:
            raise ValueError(f"{run.name}: fewer than two trials are left after rejection")
        if run.rate_hz != train[0].rate_hz:
            raise ValueError(f"{run.name} is at {run.rate_hz} Hz, unlike {train[0].name}")
    if not (batches := steps_per_epoch(len(train), config)):
        raise ValueError("mask_negatives leaves a single training run with no negatives")
    device = torch.device(device)

    def validate() -> dict[str, Any]:
        out = Evaluation(model, val, config, dtype)
        labels = out.target, out.words, out.run, out.scale
        entry = {"val_loss": out.loss(), "temperature": out.scale, **score(out.pred, *labels)}
        if config.transformer:  # §2.9, so that position can be subtracted at any epoch
            entry["all_masked"] = score(out.predict(np.ones(len(out.run), bool)), *labels)
        return entry

    def seed(epoch: int) -> np.random.Generator:
        rng = np.random.default_rng([config.seed, epoch])
        torch.manual_seed(int(rng.integers(2**62)))
        return rng

    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        seed(0)
        model = Decoder(config, targets(train[0]).shape[1]).to(device)
        optimizer = adamw(model, config)
        if resume:
            model.load_state_dict(resume.last)
            moments = {i: copied(m) for i, m in resume.moments.items()}
            optimizer.load_state_dict({**optimizer.state_dict(), "state": moments})
            best, history = resume.best, list(resume.history)
        else:
            best, history = (
                copied(model.state_dict()),
                [{"epoch": 0, "train_loss": None, **validate()}],
            )

        for epoch in range(len(history), config.epochs + 1):
            rng, losses = seed(epoch), []
            order = rng.permutation(len(train))
            model.train()
            for b in range(batches):
                lr = learning_rate((epoch - 1) * batches + b, config.epochs * batches, config)
                for group in optimizer.param_groups:
                    group["lr"] = lr
                batch = [train[i] for i in order[b * config.batch_runs :][: config.batch_runs]]
                loss = batch_loss(model, batch, config, dtype, rng)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
                on_step()
            if not math.isfinite(train_loss := float(torch.stack(losses).mean())):
                raise ValueError(f"the loss is {train_loss} in epoch {epoch}; try a lower lr")
            history.append({"epoch": epoch, "train_loss": train_loss, **validate()})
            if best_epoch(history) == epoch:
                best = copied(model.state_dict())
            if on_epoch:
                moments = {i: copied(m) for i, m in optimizer.state_dict()["state"].items()}
                on_epoch(Checkpoint(copied(model.state_dict()), best, moments, list(history)))

    model.load_state_dict(best)
    return Fit(model.eval(), best_epoch(history), history)
