"""§2.5: words to the hidden states of a Llama-architecture model, straight from safetensors.

In order: the model's settings, its block, a word's token, the model's files, and `embed`, which
is the one to call. "Choice" marks where the paper is silent.

Shapes: L tokens, D model width, M feed-forward width, H query heads, K key-value heads, d head
size, V tokens in the vocabulary.
"""

import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer
from torch import Tensor


class Refusal(ValueError):
    """The input is at fault, and not this code. The message names the cause."""


# The model's settings and weights


@dataclass(frozen=True)
class RopeScaling:
    """How Llama 3 slows RoPE's low frequencies, for a longer context than it first learned."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class ModelConfig:
    """What the forward pass needs of config.json, under the names that it has there."""

    num_hidden_layers: int  # blocks
    hidden_size: int  # D
    num_attention_heads: int  # H
    head_dim: int  # d
    rms_norm_eps: float
    rope_theta: float
    rope_scaling: RopeScaling | None
    max_position_embeddings: int  # the largest L
    bos_token_id: int
    tie_word_embeddings: bool


class BlockWeights(NamedTuple):
    """One block's weights, under the names of Meta's model.py where those are telling."""

    attention_norm: Tensor  # (D,)
    wq: Tensor  # (H d, D)
    wk: Tensor  # (K d, D)
    wv: Tensor  # (K d, D)
    wo: Tensor  # (D, H d)
    ffn_norm: Tensor  # (D,)
    gate: Tensor  # (M, D)
    up: Tensor  # (M, D)
    down: Tensor  # (D, M)


PARTS = (  # the same nine, as Hugging Face's files name them
    "input_layernorm",
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "self_attn.o_proj",
    "post_attention_layernorm",
    "mlp.gate_proj",
    "mlp.up_proj",
    "mlp.down_proj",
)


# §2.5 The forward pass


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """(L, D) in float32, to (L, D) in the dtype of the weights."""
    mean_square = x.square().mean(dim=-1, keepdim=True)
    normed = x * torch.rsqrt(mean_square + eps)
    return (normed * weight).to(weight.dtype)


def _slow_low_frequencies(frequency: Tensor, scaling: RopeScaling) -> Tensor:
    """A component that turns often in the original context stays, and a slow one is slowed."""
    turns = scaling.original_max_position_embeddings * frequency / (2 * math.pi)
    ramp = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    kept = ramp.clamp(0, 1)
    return frequency * (kept + (1 - kept) / scaling.factor)


def rope_angles(config: ModelConfig, length: int) -> Tensor:
    """(L, d / 2), the angle by which RoPE turns each pair of components at each position."""
    d = config.head_dim
    frequency = 1 / config.rope_theta ** (torch.arange(0, d, 2) / d)  # radians per token
    if config.rope_scaling:
        frequency = _slow_low_frequencies(frequency, config.rope_scaling)
    position = torch.arange(length).float()
    return torch.outer(position, frequency)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    """RoPE on (..., L, d). In Hugging Face's weights, component j pairs with j + d / 2."""
    cos = angles.cos()
    sin = angles.sin()
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)


def _heads(x: Tensor, head_dim: int) -> Tensor:
    """(L, heads × d) to (1, heads, L, d). Torch's flash attention wants that batch of one."""
    return x.view(1, len(x), -1, head_dim).transpose(1, 2)


def _attention(x: Tensor, w: BlockWeights, angles: Tensor, head_dim: int) -> Tensor:
    """Causal attention on (L, D), in which H / K query heads share each key and value."""
    q = _heads(F.linear(x, w.wq), head_dim)  # (1, H, L, d)
    k = _heads(F.linear(x, w.wk), head_dim)  # (1, K, L, d)
    v = _heads(F.linear(x, w.wv), head_dim)  # (1, K, L, d)
    q = _rotate(q, angles)
    k = _rotate(k, angles)
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)  # (1, H, L, d)
    out = out.transpose(1, 2).reshape(len(x), -1)  # (L, H d)
    return F.linear(out, w.wo)


def _feed_forward(x: Tensor, w: BlockWeights) -> Tensor:
    """SwiGLU on (L, D)."""
    return F.linear(F.silu(F.linear(x, w.gate)) * F.linear(x, w.up), w.down)


def block(x: Tensor, w: BlockWeights, angles: Tensor, config: ModelConfig) -> Tensor:
    """§2.5: one Llama block. The stream x (L, D) stays float32, whatever the weights' dtype."""
    eps = config.rms_norm_eps
    h = x + _attention(_rms_norm(x, w.attention_norm, eps), w, angles, config.head_dim)
    return h + _feed_forward(_rms_norm(h, w.ffn_norm, eps), w)


# §2.5 The token that stands for a word


def core_end(word: str) -> int:
    """§2.5: the index of the core word's last character (the word's last, if it has no core)."""
    letters = [i for i, character in enumerate(word) if character.isalnum()]
    if not letters:
        return len(word) - 1
    end = letters[-1]
    while end + 1 < len(word) and unicodedata.category(word[end + 1]).startswith("M"):
        end += 1  # a combining mark, such as a Hindi vowel sign, belongs to its letter
    return end


def tokenize(tokenizer: Tokenizer, words: Sequence[str], bos: int) -> tuple[Tensor, Tensor]:
    """§2.5: a run's token ids (L,), and where each core word's last token is among them.

    Choice: one BOS, then the words as shown, joined by spaces. Without a BOS the first word
    would take position 0, whose hidden states are a hundred times the usual size. After an
    opening quote a word can be cut into other tokens, and so have another layer-0 target.
    """
    encoding = tokenizer.encode(" ".join(words), add_special_tokens=False)
    ids = torch.tensor([bos, *encoding.ids])

    # In characters of the joined text:
    token_starts = [start for start, _ in encoding.offsets]
    word_starts = np.cumsum([0] + [len(word) + 1 for word in words])[:-1]
    core_ends = word_starts + [core_end(word) for word in words]

    last_token = np.searchsorted(token_starts, core_ends, side="right") - 1
    return ids, torch.from_numpy(last_token + 1)  # + 1 for the BOS


# The model's files

_SUPPORTED: dict[str, tuple] = {  # other values would give wrong numbers and no error
    "model_type": ("llama",),
    "hidden_act": (None, "silu"),
    "attention_bias": (None, False),
    "mlp_bias": (None, False),
    "rope_type": ("default", "llama3"),
    "partial_rotary_factor": (None, 1),
    "quantization_config": (None,),
}


class _Missing(Refusal):
    """A model has no such file."""


def fetch(model: str, name: str) -> Path:
    """One file of a model, from its folder or from the Hugging Face hub."""
    if Path(model).is_dir():
        path = Path(model, name)
        if not path.is_file():
            raise _Missing(f"{model} has no {name}; use a model in Hugging Face's format")
        return path
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model, name))
    except errors.GatedRepoError:
        raise Refusal(
            f"{model} is gated: accept its licence at https://huggingface.co/{model} and run "
            "`hf auth login`, or use an open model such as HuggingFaceTB/SmolLM2-135M"
        ) from None
    except (
        FileNotFoundError,
        errors.EntryNotFoundError,
        errors.RepositoryNotFoundError,
        errors.HFValidationError,
    ):
        raise _Missing(
            f"{model} is no folder, and the hub did not give its {name}: check the name, the "
            "network and (for a gated model) `hf auth login`, or use HuggingFaceTB/SmolLM2-135M"
        ) from None
    except Exception as error:  # the hub's clients have errors of their own
        if re.search("No space left|quota exceeded|Permission denied|Read-only", str(error)):
            raise Refusal(
                f"cannot save {name} of {model} ({error}); free some space, or set HF_HOME to "
                "another folder"
            ) from None
        raise Refusal(
            f"the download of {name} from {model} broke off ({error}); run the command again"
        ) from None


def _read_json(path: Path) -> dict:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise Refusal(f"{path} is damaged: {error}") from None
    if not isinstance(content, dict):
        raise Refusal(f"{path} is damaged: it holds no JSON object")
    return content


def _read_settings(model: str) -> dict:
    """config.json as one flat table. RoPE's settings have had several places and names in it."""
    given = _read_json(fetch(model, "config.json"))
    settings = {key: value for key, value in given.items() if value is not None}
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise Refusal(f"{model} has the RoPE settings {rope!r}, which are no JSON object")
    settings |= rope
    settings.setdefault("rope_type", settings.get("type", "default"))
    return settings


def read_config(model: str) -> ModelConfig:
    """A model's config.json, with Llama's defaults. Refuses what `block` does not compute."""
    settings = _read_settings(model)
    for key, allowed in _SUPPORTED.items():
        if settings.get(key) not in allowed:
            raise Refusal(
                f"{model} has {key} = {settings.get(key)!r}, which is not supported; use an "
                "unquantised Llama-architecture model such as HuggingFaceTB/SmolLM2-135M"
            )

    def number(key: str, kind: type[float], default: float | None = None, least: int = 1) -> Any:
        value = settings.get(key, default)
        if value is None:
            raise Refusal(f"the config.json of {model} lacks {key}")
        if not isinstance(value, (int, kind)) or not value >= least:
            raise Refusal(f"the config.json of {model} is damaged: {key} is {value!r}")
        return value

    rope_scaling = None
    if settings["rope_type"] == "llama3":
        rope_scaling = RopeScaling(
            factor=number("factor", float),
            low_freq_factor=number("low_freq_factor", float, least=0),
            high_freq_factor=number("high_freq_factor", float, least=0),
            original_max_position_embeddings=number("original_max_position_embeddings", int),
        )
    width = number("hidden_size", int)
    heads = number("num_attention_heads", int)
    return ModelConfig(
        num_hidden_layers=number("num_hidden_layers", int, least=0),
        hidden_size=width,
        num_attention_heads=heads,
        head_dim=number("head_dim", int, default=width // heads),
        rms_norm_eps=number("rms_norm_eps", float, default=1e-6, least=0),
        rope_theta=number("rope_theta", float, default=10_000.0),
        rope_scaling=rope_scaling,
        max_position_embeddings=number("max_position_embeddings", int, default=2048),
        bos_token_id=number("bos_token_id", int, default=1, least=0),
        tie_word_embeddings=settings.get("tie_word_embeddings") is True,
    )


def _read_tokenizer(model: str) -> Tokenizer:
    path = fetch(model, "tokenizer.json")
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library has no narrower kind
        raise Refusal(f"{path} is damaged: {error}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True  # a word that spells a special token is still text
    return tokenizer


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise Refusal(f"cannot read the weights in {path}: {error}") from None


class _Checkpoint:
    """A model's weights. A shard is fetched when it is first needed, and mapped, not read whole."""

    def __init__(self, model: str, config: ModelConfig) -> None:
        self.model = model
        self.config = config
        self.fetched: dict[str, Path] = {}
        self.shard_of: dict[str, str]  # each weight's file
        try:
            path = self.fetched["model.safetensors"] = fetch(model, "model.safetensors")
        except _Missing:
            index = fetch(model, "model.safetensors.index.json")
            self.shard_of = _read_json(index).get("weight_map", {})
            if not isinstance(self.shard_of, dict) or not self.shard_of:
                raise Refusal(f"{index} is damaged: it has no weight_map") from None
        else:
            with _opened(path) as file:
                self.shard_of = dict.fromkeys(file.keys(), "model.safetensors")

    def tensor(self, name: str) -> Tensor:
        keys = [f"model.{name}.weight", f"{name}.weight"]  # the second if saved without its head
        if name == "embed_tokens" and self.config.tie_word_embeddings:
            keys.append("lm_head.weight")  # the same matrix, which a file may hold only once
        for key in keys:
            shard = self.shard_of.get(key)
            if isinstance(shard, str):
                if shard not in self.fetched:
                    self.fetched[shard] = fetch(self.model, shard)
                with _opened(self.fetched[shard]) as file:
                    return file.get_tensor(key)
        raise Refusal(f"{self.model} names no file for {keys[0]}")

    def input_embeddings(self, runs: list[Tensor], device: str | torch.device) -> list[Tensor]:
        """Layer 0: each run's token ids (L,) to its float32 stream (L, D)."""
        table = self.tensor("embed_tokens")  # (V, D)
        if any(ids.max() >= len(table) for ids in runs):
            raise Refusal(f"{self.model} has token ids past its {len(table)} embeddings")
        return [table[ids].to(device, torch.float32) for ids in runs]

    def block(self, index: int, device: str | torch.device, dtype: torch.dtype) -> BlockWeights:
        parts = [self.tensor(f"layers.{index}.{part}").to(device, dtype) for part in PARTS]
        weights = BlockWeights(*parts)
        query_size = self.config.num_attention_heads * self.config.head_dim
        if weights.wq.shape != (query_size, self.config.hidden_size):
            raise Refusal(f"the weights of {self.model} lack the sizes in its config.json")
        return weights


# §2.5 Targets

_LENGTH_STEP = 32  # matrix products are faster on a multiple of this many tokens


def _padded(ids: Tensor) -> Tensor:
    """The padding comes last, so that no word of a causal model sees it."""
    return F.pad(ids, (0, -len(ids) % _LENGTH_STEP))


@torch.no_grad()
def embed(
    runs: Sequence[Sequence[str]],
    model: str | Path,
    layers: Sequence[int] = (0, 20),
    *,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    on_block: Callable[[], object] = lambda: None,
) -> dict[int, list[Tensor]]:
    """§2.5: {layer: [a float32 (words, D) tensor for each run]}, from words as shown.

    Choice: layer k is the stream after k blocks, never normed. All runs pass through one block
    before the next is read, so memory holds one block and the runs' tokens.
    """
    model = str(model)
    config = read_config(model)
    blocks = config.num_hidden_layers
    for layer in layers:
        if not 0 <= layer <= blocks:
            raise Refusal(f"{model} has no layer {layer}; choose one from 0 to {blocks}")
    for words in runs:
        is_list = not isinstance(words, str) and len(words) > 0
        if not is_list or not all(isinstance(word, str) for word in words):
            raise Refusal("each run must be a list of one or more words")
    if not runs or not layers:
        return {layer: [] for layer in layers}

    tokenizer = _read_tokenizer(model)
    tokenized = [tokenize(tokenizer, words, config.bos_token_id) for words in runs]
    ids, last_tokens = zip(*tokenized, strict=True)
    longest = max(map(len, ids))
    limit = config.max_position_embeddings
    if max(layers) > 0 and longest > limit:
        raise Refusal(f"a run has {longest} tokens and {model} takes {limit}; split the run")

    checkpoint = _Checkpoint(model, config)
    streams = checkpoint.input_embeddings([_padded(run) for run in ids], device)  # each (L, D)
    angles = rope_angles(config, max(map(len, streams))).to(device)
    states = {}
    for layer in range(max(layers) + 1):
        if layer > 0:
            weights = checkpoint.block(layer - 1, device, dtype)
            for x in streams:
                x[:] = block(x, weights, angles[: len(x)], config)
            del weights  # before the next block's are read
            on_block()
        if layer in layers:
            states[layer] = [x[rows].cpu() for x, rows in zip(streams, last_tokens, strict=True)]
    return states


def mean_embeddings(words: Sequence[str], model: str | Path) -> Tensor:
    """Beyond §2.5: (words, D), the mean layer-0 state of each word's tokens, as after a space.

    Unlike the last token alone, this tells apart words that end alike.
    """
    model = str(model)
    config = read_config(model)
    tokenizer = _read_tokenizer(model)
    spaced = [f"the {word}" for word in words]  # tokenizers differ in how they start a text
    lead = len(tokenizer.encode("the", add_special_tokens=False).ids)
    encodings = tokenizer.encode_batch(spaced, add_special_tokens=False)
    ids = [torch.tensor(encoding.ids[lead:] or encoding.ids) for encoding in encodings]
    states = _Checkpoint(model, config).input_embeddings(ids, "cpu")
    return torch.stack([x.mean(dim=0) for x in states])
