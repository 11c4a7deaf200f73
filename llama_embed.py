"""§2.5: words to the hidden states of a Llama-architecture model, straight from safetensors.

Shapes: L tokens, D model width, H query heads, K key-value heads, d head size.
"Choice" marks where the paper is silent.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer
from torch import Tensor

PARTS = (  # the weights of a block
    *("input_layernorm", "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    *("self_attn.o_proj", "post_attention_layernorm"),
    *("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
)


def fetch(model: str, name: str) -> Path:
    """One file of a model, from its folder or from the Hugging Face hub."""
    if Path(model).is_dir():
        if not (path := Path(model, name)).is_file():
            raise ValueError(f"{model} has no {name}; use a model in Hugging Face's format")
        return path
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model, name))
    except errors.GatedRepoError:
        raise ValueError(
            f"{model} is gated: accept its licence at https://huggingface.co/{model} and run "
            "`hf auth login`, or use an open model such as HuggingFaceTB/SmolLM2-135M"
        ) from None
    except (OSError, errors.HfHubHTTPError, errors.EntryNotFoundError, errors.HFValidationError):
        raise ValueError(
            f"{model} is no folder, and the hub did not give its {name}: check the name, the "
            "network and (for a gated model) `hf auth login`, or use HuggingFaceTB/SmolLM2-135M"
        ) from None


class Weights:
    """Tensors by name. A shard is fetched when it is first needed, and mapped, not read whole."""

    def __init__(self, model: str) -> None:
        self.model, self.shard = model, dict[str, str]()
        try:
            self.paths = {"": fetch(model, "model.safetensors")}
        except ValueError:
            index = fetch(model, "model.safetensors.index.json")
            self.paths, self.shard = {}, json.loads(index.read_bytes())["weight_map"]

    def __getitem__(self, name: str) -> Tensor:
        key = f"model.{name}.weight"
        if (shard := self.shard.get(key, "")) not in self.paths:
            self.paths[shard] = fetch(self.model, shard)
        try:
            with safe_open(self.paths[shard], "pt") as file:
                return file.get_tensor(key)
        except SafetensorError as error:
            raise ValueError(f"cannot read {key} from {self.paths[shard]}: {error}") from None


def read_config(model: str) -> dict[str, Any]:
    """config.json with its defaults. Refuses whatever would give wrong numbers and no error."""
    given = json.loads(fetch(model, "config.json").read_bytes())
    config = {key: value for key, value in given.items() if value is not None}
    config |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    config.setdefault("rope_type", config.get("type", "default"))
    supported: dict[str, tuple] = {
        "model_type": ("llama",),
        "hidden_act": (None, "silu"),
        "attention_bias": (None, False),
        "mlp_bias": (None, False),
        "rope_type": ("default", "llama3"),
        "partial_rotary_factor": (None, 1),
        "quantization_config": (None,),
    }
    for key, allowed in supported.items():
        if config.get(key) not in allowed:
            raise ValueError(
                f"{model} has {key} = {config.get(key)!r}, which is not supported; use an "
                "unquantised Llama-architecture model such as HuggingFaceTB/SmolLM2-135M"
            )
    defaults = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 2048}
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    return {**defaults, "bos_token_id": 1, "head_dim": head_dim, **config}


def core_end(word: str) -> int:
    """§2.5: the index of the core word's last character (the word's last, if it has no core)."""
    core = re.match(r".*[^\W_]", word, re.DOTALL)
    return (core.end() if core else len(word)) - 1


def tokenize(tokenizer: Tokenizer, words: Sequence[str], bos: int) -> tuple[Tensor, Tensor]:
    """§2.5: a run's token ids, and where each core word's last token is among them.

    Choice: one BOS, then the words as shown, joined by spaces. Without a BOS the first word
    would take position 0, whose hidden states are a hundred times the usual size.
    """
    encoding = tokenizer.encode(" ".join(words), add_special_tokens=False)
    starts = np.cumsum([0] + [len(word) + 1 for word in words])[:-1]
    ends = starts + [core_end(word) for word in words]
    # The last token to start at or before that character; counting them steps over the BOS.
    last = np.searchsorted([start for start, _ in encoding.offsets], ends, side="right")
    return torch.tensor([bos, *encoding.ids]), torch.from_numpy(last)


def rope_angles(config: dict[str, Any], length: int) -> Tensor:
    """(L, d / 2) rotation angles, with Llama 3's slowing of the low frequencies."""
    d = config["head_dim"]
    frequency = 1 / config["rope_theta"] ** (torch.arange(0, d, 2) / d)
    if config["rope_type"] == "llama3":
        low, high = config["low_freq_factor"], config["high_freq_factor"]
        turns = config["original_max_position_embeddings"] * frequency / (2 * math.pi)
        smooth = ((turns - low) / (high - low)).clamp(0, 1)
        frequency = frequency * (smooth + (1 - smooth) / config["factor"])
    return torch.outer(torch.arange(length).float(), frequency)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE as Hugging Face weights expect it: component j pairs with j + d / 2."""
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)


def attention(q: Tensor, k: Tensor, v: Tensor, strip: int = 192) -> Tensor:
    """Causal attention of q (L, H, d) on k and v (L, K, d); H / K query heads share each pair.

    Queries go in strips that skip their future: on a CPU, twice as fast as torch's own kernel.
    """
    length, _, d = q.shape
    q = q.unflatten(1, (k.shape[1], -1)).permute(1, 2, 0, 3)  # (K, H / K, L, d)
    k, v = k.permute(1, 2, 0).contiguous(), v.transpose(0, 1).contiguous()
    future, out = q.new_full((strip, strip), -math.inf).triu(1), []
    for start in range(0, length, strip):
        end = min(start + strip, length)
        scores = (q[:, :, start:end] * d**-0.5).flatten(1, 2) @ k[:, :, :end]
        scores.view(-1, end - start, end)[:, :, start:] += future[: end - start, : end - start]
        out.append((scores.softmax(-1) @ v[:, :end]).view(-1, end - start, d))
    return torch.cat(out, dim=1).transpose(0, 1).flatten(1)  # (L, H d)


def block(x: Tensor, weights: list[Tensor], cos: Tensor, sin: Tensor, eps: float) -> None:
    """One Llama block, in place on the float32 stream x (L, D), in the dtype of the weights."""
    attention_norm, wq, wk, wv, wo, mlp_norm, gate, up, down = weights

    def rms_norm(weight: Tensor) -> Tensor:
        scale = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        return (x * scale).mul_(weight).to(weight.dtype)

    h, cos, sin = rms_norm(attention_norm), cos[: len(x), None], sin[: len(x), None]
    q, k, v = (F.linear(h, w).unflatten(1, (-1, 2 * cos.shape[-1])) for w in (wq, wk, wv))
    x += F.linear(attention(rotate(q, cos, sin), rotate(k, cos, sin), v), wo)
    h = rms_norm(mlp_norm)
    x += F.linear(F.silu(F.linear(h, gate), inplace=True).mul_(F.linear(h, up)), down)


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
    blocks = config["num_hidden_layers"]
    for layer in layers:
        if not 0 <= layer <= blocks:
            raise ValueError(f"{model} has no layer {layer}; choose one from 0 to {blocks}")
    if any(isinstance(words, str) or not len(words) for words in runs):
        raise ValueError("each run must be a list of one or more words")
    if not runs or not layers:
        return {layer: [] for layer in layers}
    tokenizer = Tokenizer.from_file(str(fetch(model, "tokenizer.json")))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True  # a word that spells a special token is still text
    tokens, last = zip(*(tokenize(tokenizer, r, config["bos_token_id"]) for r in runs), strict=True)
    longest, limit = max(map(len, tokens)), config["max_position_embeddings"]
    if max(layers) and longest > limit:
        raise ValueError(f"a run has {longest} tokens and {model} takes {limit}; split the run")

    weights = Weights(model)
    table = weights["embed_tokens"]
    padded = [F.pad(ids, (0, -len(ids) % 32)) for ids in tokens]  # faster, and unseen: it is last
    streams = [table[ids].to(device, torch.float32) for ids in padded]
    del table
    angles, out = rope_angles(config, longest + 32).to(device), {}
    cos, sin = angles.cos(), angles.sin()
    for layer in range(max(layers) + 1):
        if layer:
            parts = [weights[f"layers.{layer - 1}.{part}"].to(device, dtype) for part in PARTS]
            for x in streams:
                block(x, parts, cos, sin, config["rms_norm_eps"])
            del parts
            on_block()
        if layer in layers:
            out[layer] = [x[rows].cpu() for x, rows in zip(streams, last, strict=True)]
    return out
