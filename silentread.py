"""The decoder of "Decoding silent reading from non-invasive EEG": §2.4 to §2.7, S2 and S3.

In order: the settings, windows, the model, its loss, the split, and training. The model is stock
torch.nn layers, and an edit to it always takes effect. "Choice" marks where the paper is silent.

Shapes: N trials, C channels, T samples in a window, S samples in a run, B runs in a batch,
L words in a run, D features, W the width of the language model.
"""

import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields, replace
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple, TypedDict, cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

Array = NDArray[Any]
CHANNELS = tuple("Fp1 Fp2 F3 F4 F7 F8 Fz C3 C4 Cz T3 T4 T5 T6 P3 P4 Pz O1 O2".split())  # S0
UNIT_UV = 100  # §2.4: the model sees the signal in units of 100 µV
BASELINE_S = 0.1  # Choice: the baseline is the 100 ms before the onset
TIME_BINS = 6  # S2: of the local pathway
MAX_WORDS = 1400  # S2: the transformer's longest sequence
FOLDS = 5  # §2.7: a fifth of the runs validate
SAME_ISI_S = 0.02  # logged intervals are measured, so they match only this closely


class Refusal(ValueError):
    """The input is at fault, and not this code. The message names the cause."""


# S3 Settings


def _setting(default: Any, help: str, *, among: tuple = (), within: tuple = ()) -> Any:
    """A Config field, with its line of help and its choices or inclusive range."""
    return field(default=default, metadata={"help": help, "among": among, "within": within})


@dataclass(frozen=True)
class Config:
    """S3: every setting of a fit. The defaults are Sweep 2's layer-0, no-transformer arm."""

    # The signal. Whoever makes a Run applies these: this file neither filters nor embeds.
    rate_hz: float = _setting(600.0, "§2.3 rate that the model sees", within=(0.2, 20_000))
    mains_hz: float = _setting(50.0, "§2.4 centre of the band-stop filter", within=(10, 400))
    high_pass_hz: float = _setting(1.0, "§2.4 low edge of the band-pass", within=(0.01, 30))
    zero_phase: bool = _setting(False, "§2.4 filter in both directions, not causally")
    latency_s: float = _setting(0.0, "delay from a trigger to its word on screen", within=(-1, 1))
    reference: str = _setting("auto", "channels split by commas, or average; auto: A1,A2 if there")

    # Windows
    channels: tuple[str, ...] = _setting(CHANNELS, "§2.10 channel set, split by commas, or all")
    lock: str = _setting("onset", "§2.4 window lock", among=("onset", "centre", "offset"))
    window_s: float = _setting(0.5, "§2.4 window length", within=(0.05, 5))
    shift_s: float = _setting(0.0, "§2.4 largest random shift in training", within=(0, 1))
    baseline: bool = _setting(False, "§2.4 subtract the pre-stimulus mean before scaling")
    reject_uv: float = _setting(100.0, "§2.4 amplitude that excludes a trial", within=(1, 1e9))

    # Targets, which whoever makes a Run also supplies
    llm: str = _setting("meta-llama/Llama-3.1-8B", "§2.5 language model: hub name or folder")
    layer: int = _setting(0, "§2.5 layer that gives the targets", within=(0, 1000))

    # The model
    width: int = _setting(48, "S2 channels of the first convolution", within=(1, 512))
    head: int = _setting(512, "S2 units of the fully-connected layers", within=(1, 16_384))
    dim: int = _setting(256, "S2 size of the features and the shared space", within=(1, 4096))
    dropout: float = _setting(0.2, "S2 dropout in the encoder", within=(0, 0.95))
    transformer: bool = _setting(False, "§2.6 add the causal transformer")
    transformer_layers: int = _setting(4, "S2 transformer blocks", within=(1, 64))
    transformer_heads: int = _setting(8, "S2 attention heads", within=(1, 64))
    transformer_dropout: float = _setting(0.4, "S2 dropout in the transformer", within=(0, 0.95))

    # Training
    mask_negatives: bool = _setting(False, "§2.6 leave same-run negatives out of the loss")
    learn_temperature: bool = _setting(True, "§2.6 train the CLIP temperature")
    batch_runs: int = _setting(4, "§2.6 complete runs in a batch", within=(1, 64))
    lr: float = _setting(1e-4, "S3 peak learning rate", within=(0, 1))
    weight_decay: float = _setting(0.1, "§2.6 AdamW weight decay", within=(0, 10))
    warmup: float = _setting(0.05, "§2.6 share of the steps that warm up", within=(0, 0.99))
    epochs: int = _setting(100, "§2.6 passes over the training runs", within=(1, 10_000))

    # The split
    hold_out: str = _setting("text", "§2.7 what is unseen in validation", among=("text", "group"))
    fold: int = _setting(1, "§2.7 which fifth validates; `fit` also takes all", within=(1, FOLDS))
    isi_s: float | None = _setting(None, "§2.10 keep only runs with this inter-stimulus interval")
    train_fraction: float = _setting(1.0, "§2.7 share of training runs kept", within=(0.001, 1))

    seed: int = _setting(0, "seed of the weights, batches, dropout and pools", within=(0, 2**32))

    def __post_init__(self) -> None:
        names = self.channels.split(",") if isinstance(self.channels, str) else self.channels
        object.__setattr__(self, "channels", tuple(names))
        for setting in fields(self):
            name = setting.name
            value = getattr(self, name)
            among = setting.metadata.get("among")
            within = setting.metadata.get("within")
            if among and value not in among:
                raise Refusal(f"{name} is {value!r}; choose {' or '.join(among)}")
            if within and not within[0] <= value <= within[1]:
                raise Refusal(f"{name} is {value}; choose from {within[0]} to {within[1]}")
        if not self.channels or len(set(self.channels)) < len(self.channels):
            raise Refusal("channels must name at least one channel, and each only once")
        if round(self.window_s * self.rate_hz) < 1:
            raise Refusal("window_s holds no sample at this rate_hz")
        if self.transformer and self.dim % self.transformer_heads:
            raise Refusal("dim must be a multiple of transformer_heads")
        if self.mask_negatives and self.batch_runs == 1:
            raise Refusal("mask_negatives leaves a batch of one run with no negatives")


# §2.2 Runs


@dataclass(frozen=True, eq=False)
class Run:
    """§2.2: one passage and the EEG of reading it. The arrays may be memory-mapped.

    A word that is not excluded is a trial. An excluded word keeps its place in the sequence.
    """

    eeg: Array  # (C, S) µV, filtered
    onsets: Array  # (L,) sample at which each word appears
    words: Sequence[str]  # (L,) as shown
    targets: Any = None  # (L, W) hidden states, numpy or torch
    offsets: Array | None = None  # (L,) sample at which each word disappears
    excluded: Array | None = None  # (L,) bool: one-back targets, false alarms, artefacts
    lost: Array | None = None  # (S,) bool: samples that were not recorded
    rate_hz: float | None = None  # None stands for the Config's
    channels: Sequence[str] = CHANNELS
    isi_s: float | None = None
    group: str | None = None  # a person or a session
    name: str = "a run"
    reasons: Sequence[str] | None = None  # (L,) from `reject`: why each word is excluded, or ""
    rejected_with: Config | None = None  # from `reject`: the settings that it used

    def __post_init__(self) -> None:
        for key in ("onsets", "targets", "offsets", "excluded"):
            values = getattr(self, key)
            if values is not None and len(values) != len(self.words):
                raise Refusal(f"{self.name}: {len(self.words)} words but {len(values)} {key}")
        if self.eeg.ndim != 2 or len(self.eeg) != len(self.channels):
            raise Refusal(f"{self.name}: eeg must be ({len(self.channels)} channels, samples)")

    @property
    def included(self) -> Array:
        """(L,) bool: the words that are trials."""
        if self.excluded is None:
            return np.ones(len(self.words), bool)
        return ~np.asarray(self.excluded, bool)


# §2.4 Windows


def _rate_hz(run: Run, config: Config) -> float:
    return config.rate_hz if run.rate_hz is None else run.rate_hz


def _samples(seconds: float, run: Run, config: Config) -> int:
    return round(seconds * _rate_hz(run, config))


def channel_rows(run: Run, config: Config) -> list[int]:
    """§2.10: where the chosen channels lie in the run's signal."""
    missing = [name for name in config.channels if name not in run.channels]
    if missing:
        raise Refusal(f"{run.name} has no channel {', '.join(missing)}")
    return [list(run.channels).index(name) for name in config.channels]


def window_starts(run: Run, config: Config) -> Array:
    """§2.4: (L,) the first sample of each word's window.

    Choice: a window starts at the onset, ends at the offset, or is centred between the two.
    """
    onsets = np.asarray(run.onsets, np.int64)
    if config.lock == "onset":
        return onsets
    if run.offsets is None:
        raise Refusal(f"{run.name}: the {config.lock} lock needs each word's duration")
    offsets = np.asarray(run.offsets, np.int64)
    length = _samples(config.window_s, run, config)
    if config.lock == "offset":
        return offsets - length
    return (onsets + offsets - length) // 2


def reject(run: Run, config: Config) -> Run:
    """§2.4: the run with its artefacts excluded, and with each word's reason in `reasons`.

    A trial is rejected if its window, widened by the largest shift, passes the amplitude limit.
    Choice: so is one that needs a sample that was not recorded, and a word with no letter or
    digit. All windows are then whole, so S2's masks over time are not needed.
    """
    rows = channel_rows(run, config)
    starts = window_starts(run, config)
    length = _samples(config.window_s, run, config)
    shift = _samples(config.shift_s, run, config)
    baseline = _samples(BASELINE_S, run, config)
    included = run.included

    def reason(i: int) -> str:
        if not included[i]:
            earlier = "" if run.reasons is None else run.reasons[i]
            return earlier or "excluded"
        if not any(character.isalnum() for character in run.words[i]):
            return "no letter or digit"
        widened = slice(starts[i] - shift, starts[i] + length + shift)
        needed = widened
        if config.baseline:
            onset = run.onsets[i]
            needed = slice(min(widened.start, onset - baseline), max(widened.stop, onset))
        if needed.start < 0 or needed.stop > run.eeg.shape[1]:
            return "outside the recording"
        if run.lost is not None and run.lost[needed].any():
            return "lost samples"
        peak_uv = np.abs(run.eeg[rows, widened]).max()
        return "" if peak_uv <= config.reject_uv else "amplitude"

    reasons = [reason(i) for i in range(len(run.words))]
    excluded = np.array([reason != "" for reason in reasons], bool)
    return replace(run, excluded=excluded, reasons=reasons, rejected_with=config)


def _cut(run: Run, rows: list[int], starts: Array, length: int) -> Tensor:
    """(N, C, length) µV: the channels in `rows`, from each of the N `starts` on."""
    every_window = np.lib.stride_tricks.sliding_window_view(run.eeg, length, axis=1)
    chosen = every_window[rows, starts[:, None]]  # indices (C,) and (N, 1) broadcast to (N, C)
    return torch.from_numpy(chosen).float()


def windows(run: Run, config: Config, rng: np.random.Generator | None = None) -> Tensor:
    """§2.4: (N, C, T), the trials of a run from `reject`. With `rng` they are shifted at random."""
    rows = channel_rows(run, config)
    starts = window_starts(run, config)[run.included]
    if rng is not None:
        shift = _samples(config.shift_s, run, config)
        starts = starts + rng.integers(-shift, shift + 1, len(starts))
    x = _cut(run, rows, starts, _samples(config.window_s, run, config))
    if config.baseline:
        onsets = np.asarray(run.onsets, np.int64)[run.included]
        baseline = _samples(BASELINE_S, run, config)
        x -= _cut(run, rows, onsets - baseline, baseline).mean(dim=2, keepdim=True)
    x /= UNIT_UV
    return x


def targets(run: Run) -> Tensor:
    """§2.5: (N, W), the hidden states of a run's trials."""
    if run.targets is None:
        raise Refusal(f"{run.name} has no targets")
    return torch.as_tensor(run.targets[run.included]).float()


# §2.6 and S2: the model


class Block(nn.Sequential):
    """S2: one convolutional block. Choice: the padding is half the kernel."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, dropout: float) -> None:
        super().__init__(
            nn.Conv1d(inputs, outputs, kernel, stride, padding=kernel // 2),
            nn.BatchNorm1d(outputs),
            nn.ELU(),
            nn.Dropout(dropout),
        )


class Encoder(nn.Module):
    """S2: a trial's window to its features, through a global and a local pathway and a head."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        channels = len(config.channels)
        w = config.width  # the paper's 48, so the blocks have 48, 96, 192 and 384 channels
        p = config.dropout
        self.global_path = nn.Sequential(
            Block(channels, w, kernel=11, stride=1, dropout=p),
            Block(w, 2 * w, kernel=9, stride=2, dropout=p),
            Block(2 * w, 4 * w, kernel=7, stride=2, dropout=p),
            Block(4 * w, 8 * w, kernel=5, stride=2, dropout=p),
        )
        self.query = nn.Linear(8 * w, 1)  # of the attention pooling
        self.local_path = nn.Sequential(
            Block(channels, w, kernel=11, stride=1, dropout=p),
            Block(w, 2 * w, kernel=9, stride=1, dropout=p),
            Block(2 * w, 4 * w, kernel=7, stride=1, dropout=p),
        )
        self.bins = nn.AdaptiveAvgPool1d(TIME_BINS)  # F.adaptive_avg_pool1d, as a layer
        self.head = nn.Sequential(
            nn.Linear(8 * w + 4 * w * TIME_BINS, config.head),
            nn.BatchNorm1d(config.head),
            nn.ELU(),
            nn.Dropout(p),
            nn.Linear(config.head, config.head),
            nn.BatchNorm1d(config.head),
            nn.ELU(),
            nn.Dropout(p),
            nn.Linear(config.head, config.dim),
        )

    def forward(self, x: Tensor) -> Tensor:
        """(N, C, T) windows to (N, D) features."""
        coarse = self.global_path(x).transpose(1, 2)  # (N, T / 8, 8 w)
        attention = self.query(coarse).softmax(dim=1)  # (N, T / 8, 1)
        pooled = (attention * coarse).sum(dim=1)  # (N, 8 w)

        fine = self.local_path(x)  # (N, 4 w, T)
        binned = self.bins(fine)  # (N, 4 w, 6)

        return self.head(torch.cat([pooled, binned.flatten(1)], dim=1))


class Decoder(nn.Module):
    """§2.6: the encoder, the optional causal transformer, and the projections of both sides."""

    def __init__(self, config: Config, target_dim: int = 4096) -> None:
        super().__init__()
        d = config.dim
        self.encoder = Encoder(config)
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, d))  # [MASK]
        self.eeg_projection = nn.Linear(d, d, bias=False)
        self.target_projection = nn.Linear(target_dim, d, bias=False)
        self.log_scale = nn.Parameter(
            torch.tensor(math.log(1 / 0.07)), requires_grad=config.learn_temperature
        )
        self.layers = nn.ModuleList()  # empty without the transformer
        if config.transformer:
            self.position = nn.Parameter(torch.randn(MAX_WORDS, d))  # Choice: as nn.Embedding
            for _ in range(config.transformer_layers):
                layer = nn.TransformerEncoderLayer(
                    d_model=d,
                    nhead=config.transformer_heads,
                    dim_feedforward=4 * d,
                    dropout=config.transformer_dropout,
                    activation="gelu",
                    batch_first=True,
                    norm_first=True,
                )
                self.layers.append(layer)
            self.norm = nn.LayerNorm(d)

    def forward(self, x: Tensor, included: Tensor) -> Tensor:
        """(N, C, T) windows to (N, D) predictions. `included` (B, L) marks the N trials."""
        return self.predict(self.encoder(x), included)

    def predict(self, features: Tensor, included: Tensor) -> Tensor:
        """S2: the encoder's (N, D) features to (N, D) predictions."""
        if not self.layers:
            return self.embed_eeg(features)
        x = self._sequence(features, included)  # (B, L, D)
        future = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
        for layer in self.layers:
            x = layer(x, src_mask=future, is_causal=True)
        return self.embed_eeg(self.norm(x[included]))

    def _sequence(self, features: Tensor, included: Tensor) -> Tensor:
        """S2: (B, L, D) runs, with [MASK] for each excluded word, plus the position embeddings."""
        runs, length = included.shape
        if length > MAX_WORDS:
            raise Refusal(f"a run of {length} words is past the transformer's {MAX_WORDS}")
        x = self.mask_token.repeat(runs, length, 1)
        x[included] = features.float()
        return x + self.position[:length]

    def embed_eeg(self, x: Tensor) -> Tensor:
        """S2: (N, D) features to unit vectors in the shared space."""
        return F.normalize(self.eeg_projection(x).float(), dim=-1)

    def embed_target(self, target: Tensor) -> Tensor:
        """S2: (N, W) hidden states to unit vectors in the shared space."""
        return F.normalize(self.target_projection(target), dim=-1)

    @property
    def scale(self) -> Tensor:
        """S2: the learned temperature, as the factor on cosines."""
        return self.log_scale.exp().clamp(max=100)

    # The rest serves the position probes, and plays no part in training. An excluded word is
    # always [MASK] and is never scored. A masked trial is [MASK] for one probe, and is scored.

    def predict_masked(self, features: Tensor, included: Tensor, masked: Tensor) -> Tensor:
        """§2.9: `predict`, with [MASK] in place of the features of the `masked` (N,) trials."""
        masked = masked[:, None]
        if self.layers:
            return self.predict(torch.where(masked, self.mask_token, features), included)
        # [MASK] is projected once, so that its copies agree to the last bit and gain exactly 0.
        constant = self.predict(self.mask_token, included)
        return torch.where(masked, constant, self.predict(features, included))

    def leave_one_out(self, features: Tensor, included: Tensor) -> Tensor:
        """Beyond S6.1: each trial's prediction with its own EEG masked, and no other's.

        That would take a pass for each word. Here one pass reads an intact copy of the run and
        an all-masked copy, one after the other. Word i of either copy sees itself and the intact
        words j < i, so the masked copy's word i has every earlier word's EEG and not its own.
        """
        if not self.layers:
            return self.predict_masked(features, included, included.new_ones(len(features)))
        length = included.shape[1]
        intact = self._sequence(features, included)
        masked = self._sequence(self.mask_token.expand_as(features), included)
        x = torch.cat([intact, masked], dim=1)  # (B, 2 L, D)

        earlier = included.new_ones(length, length).tril(-1)
        sees = torch.eye(2 * length, dtype=torch.bool, device=x.device)
        sees[:length, :length] |= earlier  # the intact copy sees its own past
        sees[length:, :length] |= earlier  # and the masked copy sees that past too
        for layer in self.layers:
            x = layer(x, src_mask=~sees)
        return self.embed_eeg(self.norm(x[:, length:][included]))


def clip_loss(
    pred: Tensor, target: Tensor, scale: Tensor | float, run: Tensor | None = None
) -> Tensor:
    """§2.6: the symmetric cross-entropy of (N, D) unit vectors, where row i belongs to row i.

    With each trial's `run` (N,), the other trials of its run are not among its negatives.
    """
    logits = (scale * pred) @ target.T  # (N, N)
    if run is not None:
        run_mates = (run[:, None] == run).fill_diagonal_(False)
        logits = logits.masked_fill(run_mates, -math.inf)
    true_pairs = logits.diagonal()
    eeg_to_word = logits.logsumexp(dim=1) - true_pairs  # (N,) cross-entropies
    word_to_eeg = logits.logsumexp(dim=0) - true_pairs
    return (eeg_to_word.mean() + word_to_eeg.mean()) / 2


# §2.7 The split


@lru_cache(maxsize=2**16)
def _letters(word: str) -> str:
    """A word's letters, their combining marks and its digits, case-folded."""
    word = unicodedata.normalize("NFC", word).casefold()
    return "".join(c for c in word if unicodedata.category(c)[0] in "LMN")


def _phrases(words: Sequence[str], length: int) -> set[tuple[str, ...]]:
    """Every `length` consecutive words. A shorter text is one phrase."""
    return {tuple(words[i : i + length]) for i in range(max(1, len(words) - length + 1))}


def _is_copy(a: Sequence[str], b: Sequence[str]) -> bool:
    """Whether half the words of the shorter text stand in the other too, in the same order."""
    in_order = sum(block.size for block in SequenceMatcher(None, a, b, False).get_matching_blocks())
    return in_order >= min(len(a), len(b)) / 2


def linked_texts(texts: Sequence[Sequence[str]]) -> list[int]:
    """§2.7: a label for each text, shared by all the texts that a chain of links joins.

    Choice: one 10-gram in common is a link, whatever its punctuation and case. So is being a copy:
    two copies that have each lost their rejected rows may have no whole 10-gram left in common.
    """
    texts = [[word for word in map(_letters, text) if word] for text in texts]
    cluster = np.arange(len(texts))
    # For each phrase, the first text that has it
    ten_grams: dict[tuple[str, ...], int] = {}
    three_grams: dict[tuple[str, ...], int] = {}
    for i, words in enumerate(texts):
        linked = {ten_grams.setdefault(phrase, i) for phrase in _phrases(words, 10)}
        shared = Counter(three_grams.setdefault(phrase, i) for phrase in _phrases(words, 3))
        for other, count in shared.most_common(4):  # a copy is sought among these
            enough = count >= max(3, min(len(words), len(texts[other])) / 25)
            if other not in linked and other != i and enough and _is_copy(words, texts[other]):
                linked.add(other)
        if linked != {i}:  # their clusters merge into this one
            cluster[np.isin(cluster, cluster[list(linked)])] = i
    return cluster.tolist()


def shares_text(train: Sequence[Sequence[str]], val: Sequence[Sequence[str]]) -> bool:
    """§2.7: whether any text is on both sides."""
    cluster = linked_texts([*train, *val])
    return not set(cluster[: len(train)]).isdisjoint(cluster[len(train) :])


def assign_folds(labels: Sequence[Hashable]) -> list[list[int]]:
    """§2.7: the indices in each of five folds. Equal labels stay together.

    Choice: from the commonest label down, each goes to the emptiest fold, whatever the seed. The
    folds are returned by how near they come to a fifth, so fold 1 is the best one.
    """
    members: dict[Hashable, list[int]] = {}
    for i, label in enumerate(labels):
        members.setdefault(label, []).append(i)
    distinct = list(members)
    shuffled = [distinct[i] for i in np.random.default_rng(0).permutation(len(distinct))]
    folds: list[list[int]] = [[] for _ in range(FOLDS)]
    for label in sorted(shuffled, key=lambda label: -len(members[label])):
        smallest = min(folds, key=len)
        smallest.extend(members[label])
    return sorted(folds, key=lambda fold: (not fold, abs(FOLDS * len(fold) - len(labels))))


def split_labels(runs: Sequence[Run], config: Config) -> Sequence[Hashable]:
    """§2.7: runs with one label stay on one side: they share text, or else a group."""
    if config.hold_out == "text":
        return linked_texts([run.words for run in runs])
    for run in runs:
        if run.group is None:
            raise Refusal(f"{run.name}: holding out groups needs a group column")
    return [run.group for run in runs]


def _isi_subset(runs: list[Run], config: Config) -> list[Run]:
    """§2.10: the runs with the chosen inter-stimulus interval."""
    if config.isi_s is None:
        return runs
    subset = []
    for run in runs:
        if run.isi_s is None:
            raise Refusal(f"{run.name}: an ISI subset needs an isi column")
        if abs(run.isi_s - config.isi_s) < SAME_ISI_S:
            subset.append(run)
    if not subset:
        raise Refusal(f"cannot split: a side of fold {config.fold} has no ISI of {config.isi_s} s")
    return subset


def subsets(train: list[Run], val: list[Run], config: Config) -> tuple[list[Run], list[Run]]:
    """§2.10: both sides' runs with the chosen ISI, and then a fraction of the training runs."""
    train = _isi_subset(train, config)
    val = _isi_subset(val, config)
    # One order serves every fraction, so that a larger one holds all the runs of a smaller one.
    order = np.random.default_rng(config.seed).permutation(len(train))
    count = max(1, round(config.train_fraction * len(train)))
    return [train[i] for i in sorted(order[:count])], val


def refuse_to_memorise(config: Config) -> None:
    """§2.7: for validation text that was trained on. Only a word's own target is safe there."""
    if config.layer > 0 or config.transformer:
        raise Refusal(
            "the text to be scored was trained on, and contextual targets or the transformer could "
            "memorise it; use layer 0 with no transformer, or hold out text"
        )


def split(runs: Sequence[Run], config: Config) -> tuple[list[Run], list[Run]]:
    """§2.7: training and validation runs. The `subsets` are taken after the split.

    This is for your own script. The commands take the same steps in study/data/splits.py.
    """
    labels = split_labels(runs, config)
    held = set(assign_folds(labels)[config.fold - 1])
    if not 0 < len(held) <= len(runs) / 2:
        raise Refusal(
            f"cannot split: {len(runs)} runs make {len(set(labels))} sets that share no "
            f"{config.hold_out}, and fold {config.fold} would hold {len(held)} runs; add runs, or "
            "change the fold or what is held out"
        )
    train = [run for i, run in enumerate(runs) if i not in held]
    val = [run for i, run in enumerate(runs) if i in held]
    if shares_text([run.words for run in train], [run.words for run in val]):
        refuse_to_memorise(config)
    return subsets(train, val, config)


# §2.6 Training


def _autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def included_trials(runs: Sequence[Run]) -> Tensor:
    """(B, L) bool. Short runs are padded at the end, which a causal model never sees."""
    rows = [torch.from_numpy(run.included) for run in runs]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


class Batch(NamedTuple):
    """S2: complete runs. Their excluded words have no window, and never reach the encoder."""

    x: Tensor  # (N, C, T)
    states: Tensor  # (N, W)
    included: Tensor  # (B, L)


def cut_batch(
    runs: Sequence[Run],
    config: Config,
    rng: np.random.Generator | None = None,
    pinned: bool = False,
) -> Batch:
    """Pinned memory is reused from batch to batch, and goes to a GPU while that works on."""

    def joined(parts: list[Tensor]) -> Tensor:
        shape = sum(map(len, parts)), *parts[0].shape[1:]
        return torch.cat(parts, out=torch.empty(shape, pin_memory=pinned))

    x = joined([windows(run, config, rng) for run in runs])
    states = joined([targets(run) for run in runs])
    included = included_trials(runs)
    return Batch(x, states, included.pin_memory() if pinned else included)


def batches_on(
    device: torch.device,
    groups: Iterable[Sequence[Run]],
    config: Config,
    rng: np.random.Generator | None = None,
) -> Iterator[Batch]:
    """A batch for each group of runs. While a GPU works on one, a thread cuts the next."""
    batches = (cut_batch(runs, config, rng, pinned=device.type == "cuda") for runs in groups)
    if device.type == "cpu":
        yield from batches
        return
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, batches, None)
        while batch := coming.result():
            coming = thread.submit(next, batches, None)
            yield Batch(*(x.to(device, non_blocking=True) for x in batch))


def batch_loss(model: Decoder, batch: Batch, config: Config, dtype: torch.dtype) -> Tensor:
    """S2: the forward pass runs in `dtype`, and the loss in float32."""
    with _autocast(batch.x.device, dtype):
        pred = model(batch.x.to(dtype), batch.included)
    target = model.embed_target(batch.states)
    run = batch.included.nonzero()[:, 0] if config.mask_negatives else None
    return clip_loss(pred, target, model.scale, run)


def adamw(model: Decoder, config: Config) -> torch.optim.AdamW:
    """§2.6. Choice: as in CLIP, biases, norms and the temperature do not decay."""
    matrices = [p for p in model.parameters() if p.ndim > 1]
    others = [p for p in model.parameters() if p.ndim <= 1]
    groups = [
        {"params": matrices, "weight_decay": config.weight_decay},
        {"params": others, "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, config.lr, fused=True)


def learning_rate(step: int, steps: int, config: Config) -> float:
    """§2.6: a linear warm-up, then a cosine to zero."""
    warmup_steps = round(config.warmup * steps)
    if step < warmup_steps:
        return config.lr * (step + 1) / warmup_steps
    progress = (step - warmup_steps) / (steps - warmup_steps)
    return config.lr * (1 + math.cos(math.pi * progress)) / 2


def steps_per_epoch(runs: int, config: Config) -> int:
    """Choice: the last batch may be short, but is dropped if masking leaves it no negatives."""
    full, left_over = divmod(runs, config.batch_runs)
    fewest_runs = 2 if config.mask_negatives else 1
    return full + 1 if left_over >= fewest_runs else full


class Evaluation:
    """A model's outputs on runs: a row for each trial, in reading order.

    The encoder runs once, so that the probes of §2.9 repeat only the sequence model.
    """

    pred: Tensor  # (N, D) unit vectors, on the model's device
    target: Tensor  # (N, D) unit vectors
    words: list[str]  # (N,) as shown
    run: Array  # (N,) index of each trial's run
    position: Array  # (N,) index of each trial among its run's words
    scale: float

    @torch.no_grad()
    def __init__(
        self,
        model: Decoder,
        runs: Sequence[Run],
        config: Config,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        runs = [run if run.rejected_with == config else reject(run, config) for run in runs]
        self.model = model.eval()
        self.config = config
        self.device = model.log_scale.device
        self.features: list[Tensor] = []  # for each run, (its trials, D)
        self.included: list[Tensor] = []  # for each run, (1, L)
        embedded = []
        for batch in batches_on(self.device, [[run] for run in runs], config):
            with _autocast(self.device, dtype):
                self.features.append(model.encoder(batch.x.to(dtype)).float())
            self.included.append(batch.included)
            embedded.append(model.embed_target(batch.states))

        self.run, self.position = included_trials(runs).numpy().nonzero()
        self.words = [word for run in runs for word in compress(run.words, run.included)]
        self.scale = float(model.scale)
        self.target = torch.cat(embedded)
        self.pred = torch.cat(list(map(model.predict, self.features, self.included, strict=True)))

    @torch.no_grad()
    def predict(self, masked: Array) -> Tensor:
        """§2.9: the predictions when the EEG of the `masked` (N,) trials is withheld."""
        trials_per_run = [len(features) for features in self.features]
        masks = torch.as_tensor(masked, device=self.device).split(trials_per_run)
        by_run = map(self.model.predict_masked, self.features, self.included, masks, strict=True)
        return torch.cat(list(by_run))

    @torch.no_grad()
    def leave_one_out(self) -> Tensor:
        """Beyond S6.1: each prediction with only its own EEG withheld."""
        by_run = map(self.model.leave_one_out, self.features, self.included, strict=True)
        return torch.cat(list(by_run))

    def loss(self) -> float:
        """S1: the validation loss, in batches as in training. It is logged, never selected on."""
        run = torch.as_tensor(self.run, device=self.device)
        batches = max(1, steps_per_epoch(len(self.features), self.config))
        # A last run that training would drop joins the batch before it.
        batch = (run // self.config.batch_runs).clamp(max=batches - 1)
        losses = []
        for b in range(batches):
            rows = batch == b
            own_run = run[rows] if self.config.mask_negatives else None
            losses.append(clip_loss(self.pred[rows], self.target[rows], self.scale, own_run))
        return float(torch.stack(losses).mean())


Score = Callable[..., Mapping[str, Any]]  # (pred, target, words, run, scale) to named scores


class Epoch(TypedDict, total=False):
    """An entry of a fit's history. It also holds whatever else the fit's `score` returns."""

    epoch: int  # 0 is the pass before training
    train_loss: float | None
    val_loss: float
    temperature: float  # as S7 gives it: the factor on cosines, which starts at 1 / 0.07
    within_run: float  # from `score`
    runs: Any  # from `score`, if that is `eval.score_by_run`


def validate(out: Evaluation, score: Score, epoch: int, train_loss: float | None) -> Epoch:
    """S1: an epoch's entry in the history."""
    entry = {
        "epoch": epoch,
        "train_loss": train_loss,
        "val_loss": out.loss(),
        "temperature": out.scale,
        **score(out.pred, out.target, out.words, out.run, out.scale),
    }
    return cast(Epoch, entry)


def best_epoch(history: Sequence[Epoch]) -> int:
    """§2.6: the trained epoch with the highest within-run gain."""
    return max(range(1, len(history)), key=lambda epoch: history[epoch]["within_run"], default=0)


def _seed_epoch(config: Config, epoch: int) -> np.random.Generator:
    """Each epoch has its own seed, so that a resumed fit ends as an unbroken one does."""
    rng = np.random.default_rng([config.seed, epoch])
    torch.manual_seed(int(rng.integers(2**62)))
    return rng


def _train_epoch(
    model: Decoder,
    optimizer: torch.optim.Optimizer,
    train: Sequence[Run],
    config: Config,
    dtype: torch.dtype,
    epoch: int,
    on_step: Callable[[], object],
) -> float:
    """§2.6: one pass over the training runs, in a random order. Returns the mean loss."""
    rng = _seed_epoch(config, epoch)
    order: list[int] = rng.permutation(len(train)).tolist()
    steps = steps_per_epoch(len(train), config)
    chosen = [order[step * config.batch_runs :][: config.batch_runs] for step in range(steps)]
    groups = [[train[i] for i in runs] for runs in chosen]
    model.train()
    losses = []
    for step, batch in enumerate(batches_on(model.log_scale.device, groups, config, rng)):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate((epoch - 1) * steps + step, config.epochs * steps, config)
        loss = batch_loss(model, batch, config, dtype)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
        on_step()
    mean_loss = float(torch.stack(losses).mean())
    if not math.isfinite(mean_loss):
        raise Refusal(f"the loss is {mean_loss} in epoch {epoch}; try a lower lr")
    return mean_loss


class Checkpoint(NamedTuple):
    """All that a fit needs to go on. `on_epoch` gets one, and `resume` takes one."""

    last: dict[str, Tensor]  # the weights now
    best: dict[str, Tensor]  # the weights at the best epoch so far
    moments: dict[int, dict[str, Tensor]]  # AdamW's state, by parameter
    history: list[Epoch]


class Fit(NamedTuple):
    model: Decoder  # at the selected epoch
    epoch: int
    history: list[Epoch]


def _copied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: x.to("cpu", copy=True) for name, x in tensors.items()}


def _check_runs(train: Sequence[Run], val: Sequence[Run], config: Config) -> None:
    if not train or not val:
        raise Refusal("a fit needs both training and validation runs")
    for run in [*train, *val]:
        if run.included.sum() < 2:
            raise Refusal(f"{run.name}: fewer than two trials are left after rejection")
        if _rate_hz(run, config) != _rate_hz(train[0], config):
            raise Refusal(f"{run.name} is at {_rate_hz(run, config)} Hz, unlike {train[0].name}")
    if steps_per_epoch(len(train), config) == 0:
        raise Refusal("mask_negatives leaves a single training run with no negatives")


def fit(
    train: Sequence[Run],
    val: Sequence[Run],
    config: Config,
    score: Score,
    *,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    speed_up: Callable[[Decoder], object] = lambda model: None,
    resume: Checkpoint | None = None,
    on_epoch: Callable[[Checkpoint], object] | None = None,
    on_step: Callable[[], object] = lambda: None,
) -> Fit:
    """§2.6: train, validate after every epoch, and keep the epoch with the best within-run gain.

    `score(pred, target, words, run, scale)` returns a dict that has "within_run", as `eval.score`
    does; bind any other arguments with functools.partial. `dtype` is float32 or bfloat16; the
    weights and the loss stay float32. `speed_up` gets the new model, and may attach faster code
    for the same formulas. Such code may draw other dropout masks, as another seed would.
    """
    train = [reject(run, config) for run in train]
    val = [reject(run, config) for run in val]
    _check_runs(train, val, config)
    device = torch.device(device)

    # The caller's random state is put back afterwards.
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        _seed_epoch(config, 0)
        model = Decoder(config, target_dim=targets(train[0]).shape[1]).to(device)
        speed_up(model)
        optimizer = adamw(model, config)
        if resume:
            model.load_state_dict(resume.last)
            moments = {i: _copied(state) for i, state in resume.moments.items()}
            optimizer.load_state_dict({**optimizer.state_dict(), "state": moments})
            best = resume.best
            history = list(resume.history)
        else:
            best = _copied(model.state_dict())
            history = [validate(Evaluation(model, val, config, dtype), score, 0, None)]

        for epoch in range(len(history), config.epochs + 1):
            loss = _train_epoch(model, optimizer, train, config, dtype, epoch, on_step)
            history.append(validate(Evaluation(model, val, config, dtype), score, epoch, loss))
            if best_epoch(history) == epoch:
                best = _copied(model.state_dict())
            if on_epoch:
                moments = {i: _copied(m) for i, m in optimizer.state_dict()["state"].items()}
                on_epoch(Checkpoint(_copied(model.state_dict()), best, moments, list(history)))

    model.load_state_dict(best)
    return Fit(model.eval(), best_epoch(history), history)
