"""How long fits will take, from timed steps on noise."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

import numpy as np
import torch

import eval as metrics
import silentread
from silentread import Config, Run
from study.decoders import fast
from study.decoders.devices import Machine


def random_runs(config: Config, count: int, target_dim: int = 4096) -> list[Run]:
    """Noise in the shape of the paper's runs: 600 words, of which 550 are trials."""
    rng = np.random.default_rng(0)
    gap = round(0.55 * config.rate_hz)
    onsets = gap * np.arange(15, 615)
    run = Run(
        eeg=10 * rng.standard_normal((len(config.channels), 630 * gap), np.float32),
        onsets=onsets,
        words=[f"word{i % 250}" for i in range(600)],
        targets=rng.standard_normal((600, target_dim), np.float32),
        offsets=onsets + gap,
        excluded=np.arange(600) % 12 == 5,
        channels=config.channels,
    )
    return [run] * count


def training_step(
    config: Config, runs: Sequence[Run], machine: Machine, speed_up: Callable = fast.attach
) -> Callable[[], float]:
    """One optimiser step of a new model, as `fit` takes it."""
    model = silentread.Decoder(config, runs[0].targets.shape[1]).to(machine.device)
    speed_up(model)
    optimizer = silentread.adamw(model, config)
    rng = np.random.default_rng(0)

    def step() -> float:
        (batch,) = silentread.batches_on(machine.device, [runs], config, rng)
        loss = silentread.batch_loss(model, batch, config, machine.dtype)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def best_seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """The fastest of several runs, so that a first, cold one does not count."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def duration(seconds: float) -> str:
    for unit_s, unit in ((86_400, "days"), (3600, "hours")):
        if seconds > 2 * unit_s:
            return f"{seconds / unit_s:.1f} {unit}"
    return f"{seconds / 60:.1f} minutes"


def validation_pass(config: Config, runs: Sequence[Run], machine: Machine) -> Callable[[], object]:
    """What `fit` does after each epoch."""
    model = silentread.Decoder(config, runs[0].targets.shape[1]).to(machine.device)
    fast.attach(model)

    def validate() -> object:
        out = silentread.Evaluation(model, runs, config, machine.dtype)
        return silentread.validate(out, metrics.score_by_run, 0, None)

    return validate


def estimate(fits: Sequence[tuple[Config, int]], machine: Machine, side_by_side: int = 1) -> str:
    """How long fits take, from timed passes. A fit is its settings and its number of words."""
    per_word_s: dict[bool, tuple[float, float]] = {}  # for a window of one second
    total_s = 0.0
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // side_by_side))
    try:
        for config, words in fits:
            if config.transformer not in per_word_s:
                runs = random_runs(config, min(config.batch_runs, 4), 576)
                amount = 600 * len(runs) * config.window_s
                per_word_s[config.transformer] = (
                    best_seconds(training_step(config, runs, machine), 2) / amount,
                    best_seconds(validation_pass(config, runs, machine), 2) / amount,
                )
            train_s, validate_s = per_word_s[config.transformer]
            epoch_s = (0.8 * config.train_fraction * train_s + 0.2 * validate_s) * words
            total_s += config.epochs * epoch_s * config.window_s
    finally:
        torch.set_num_threads(threads)
    total_s /= min(side_by_side, len(fits))
    return f"about {duration(total_s)} of training and validation on {machine}, plus preparation"
