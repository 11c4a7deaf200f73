"""A trained model and an unfinished fit's checkpoint, as files."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import silentread
from silentread import Checkpoint, Config, Decoder, Run
from study import store
from study.data.folder import Seen
from study.decoders.linear import Linear
from study.decoders.results import stored_config
from study.text import Refusal

SAME_OUTPUT = 1e-3  # of unit vectors: well above rounding, well below any edit that matters


def signature(weights: dict[str, Tensor], config: Config) -> tuple[Decoder, list[float]]:
    """Today's model with these weights, and its outputs on a fixed run of four words.

    A swapped activation leaves the weights' shapes as they were, but changes these outputs.
    """
    target_dim = weights["target_projection.weight"].shape[1]
    with torch.random.fork_rng([]):
        model = Decoder(config, target_dim)
    model.load_state_dict(weights)

    def waves(rows: int, columns: int) -> np.ndarray:
        return np.sin(np.outer(np.arange(1, rows + 1), np.arange(columns)) ** 1.1 / 9)

    gap = round((config.window_s + 1) * config.rate_hz)
    onsets = gap * np.arange(1, 5)
    run = Run(
        eeg=20 * waves(len(config.channels), 6 * gap),
        onsets=onsets,
        words=["word"] * 4,
        targets=waves(4, target_dim),
        offsets=onsets + gap // 2,
        excluded=np.arange(4) == 1,
        channels=config.channels,
    )
    out = silentread.Evaluation(model, [run], config)
    return model, torch.cat([out.pred, out.target]).flatten().tolist()


def save_model(
    path: Path, model: Decoder | Linear, config: Config, simulated: bool, seen: Seen
) -> None:
    notes = {"config": asdict(config), "simulated": simulated, "seen": seen}
    if isinstance(model, Linear):
        store.save(path, model._asdict(), decoder="linear", **notes)
    else:
        weights = {name: x.cpu() for name, x in model.state_dict().items()}
        store.save(path, weights, outputs=signature(weights, config)[1], **notes)


def load_model(path: Path) -> tuple[Decoder | Linear, Config, bool, Seen | None]:
    """The decoder, its settings, whether it learned from simulated EEG, and what it has met."""
    weights, notes = store.load(path)
    seen = Seen(*notes["seen"]) if "seen" in notes else None  # formats 1 and 2 do not know
    config = stored_config(notes["config"])
    for name in set(notes["config"]) - set(asdict(config)):
        raise Refusal(f"{path} was fitted with the setting {name}, which Config no longer has")
    if notes.get("decoder") == "linear":
        return Linear(**weights), config, notes["simulated"], seen
    if notes["format"] == 1:  # its convolutions were 2-D, with a height of 1
        weights = {name: x.squeeze(2) if x.ndim == 4 else x for name, x in weights.items()}
    try:
        model, outputs = signature(weights, config)
        same = np.allclose(outputs, notes.get("outputs", outputs), rtol=0, atol=SAME_OUTPUT)
    except RuntimeError as error:
        if "loading state_dict" not in str(error):
            raise
        same = False
    if not same:
        raise Refusal(
            f"{path} was fitted with another model than the one now in silentread.py; undo the "
            "edit, or fit again"
        )
    return model, config, notes["simulated"], seen


def save_checkpoint(path: Path, key: str, state: Checkpoint) -> None:
    parts = {"last": state.last, "best": state.best}
    parts |= {str(parameter): moments for parameter, moments in state.moments.items()}
    flat = {f"{part}/{name}": x for part, tensors in parts.items() for name, x in tensors.items()}
    store.save(path, flat, key=key, history=state.history)


def load_checkpoint(path: Path) -> tuple[str, Checkpoint]:
    """The key of the job that left it, and its state."""
    flat, notes = store.load(path)
    parts: dict[str, dict[str, Tensor]] = {}
    for full_name, x in flat.items():
        part, name = full_name.split("/")
        parts.setdefault(part, {})[name] = x.clone()
    last = parts.pop("last")
    best = parts.pop("best")
    moments = {int(parameter): tensors for parameter, tensors in parts.items()}
    return notes["key"], Checkpoint(last, best, moments, notes["history"])
