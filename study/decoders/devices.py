"""The device, the precision, this worker's share of a sweep, and how long work will take."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

import silentread
from silentread import Config, Run

UNITS = (60, "minutes"), (3600, "hours"), (86_400, "days")


@dataclass(frozen=True)
class Machine:
    device: torch.device
    dtype: torch.dtype
    precision: str = "auto"  # as asked for

    def __str__(self) -> str:
        name = f"{torch.get_num_threads()} CPU threads"
        if self.device.type == "cuda":
            name = torch.cuda.get_device_name(self.device)
        return f"{name} in {str(self.dtype).removeprefix('torch.')}"


def choose(device: str | None = None, precision: str = "auto") -> Machine:
    """CUDA when present (one GPU to a worker), and bfloat16 where the hardware has it."""
    if device in (None, "cuda") and torch.cuda.is_available():
        local = int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", 0)))
        device = f"cuda:{local % torch.cuda.device_count()}"
    device = device or "cpu"
    kind, _, index = device.partition(":")
    if device == "cpu":
        fast = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    elif kind == "cuda" and (index or "0") in map(str, range(torch.cuda.device_count())):
        torch.cuda.set_device(int(index or 0))
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        raise ValueError(
            f"there is no device {device}: torch sees the cpu and {torch.cuda.device_count()} GPUs"
        )
    dtypes = {"float32": torch.float32, "bfloat16": torch.bfloat16}
    dtypes["auto"] = torch.bfloat16 if fast else torch.float32
    return Machine(torch.device(device), dtypes[precision], precision)


def share() -> tuple[int, int]:
    """(this worker, all workers), from the variables of torchrun, srun and Slurm job arrays."""

    def number(name: str, default: int) -> int:
        return int(os.environ.get(name, default))

    rank, workers = number("RANK", 0), number("WORLD_SIZE", 1)
    if "WORLD_SIZE" not in os.environ and "SLURM_STEP_NUM_TASKS" in os.environ:
        rank, workers = number("SLURM_PROCID", 0), number("SLURM_STEP_NUM_TASKS", 1)
    first, last, task = (number(f"SLURM_ARRAY_TASK_{name}", 0) for name in ("MIN", "MAX", "ID"))
    step, tasks = number("SLURM_ARRAY_TASK_STEP", 1), number("SLURM_ARRAY_TASK_COUNT", 1)
    if (last - first) // step + 1 != tasks:
        raise ValueError("the Slurm array has gaps; use an unbroken range such as --array=0-7")
    return (task - first) // step * workers + rank, tasks * workers


def random_runs(config: Config, count: int, target_dim: int = 4096) -> list[Run]:
    """Noise in the shape of the paper's runs: 600 words, of which 550 are included."""
    rng, gap = np.random.default_rng(0), round(0.55 * config.rate_hz)
    eeg = 10 * rng.standard_normal((len(config.channels), 630 * gap), np.float32)
    states = rng.standard_normal((600, target_dim), np.float32)
    onsets, excluded = gap * np.arange(15, 615), np.arange(600) % 12 == 5
    run = Run(eeg, onsets, ["word"] * 600, states, onsets + gap, excluded, channels=config.channels)
    return [replace(run, rate_hz=config.rate_hz)] * count


def training_step(config: Config, runs: Sequence[Run], machine: Machine) -> Callable[[], float]:
    """One optimiser step of a new model, as `fit` takes it."""
    model = silentread.Decoder(config, runs[0].targets.shape[1]).to(machine.device)
    optimizer, rng = silentread.adamw(model, config), np.random.default_rng(0)

    def step() -> float:
        loss = silentread.batch_loss(model, runs, config, machine.dtype, rng)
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


def estimate(fits: Sequence[tuple[Config, int]], machine: Machine) -> str:
    """How long training takes, from timed steps. A fit is its settings and its number of words."""
    per_word_s: dict[bool, float] = {}  # of a one-second window
    total_s = 0.0
    for config, words in fits:
        if config.transformer not in per_word_s:
            runs = random_runs(config, min(config.batch_runs, 4), 576)
            step_s = best_seconds(training_step(config, runs, machine))
            per_word_s[config.transformer] = step_s / (600 * len(runs) * config.window_s)
        passes = config.epochs * (0.8 * config.train_fraction + 0.2 / 2)  # training and validation
        total_s += per_word_s[config.transformer] * config.window_s * words * passes
    unit_s, unit = max((s, name) for s, name in UNITS if s == 60 or total_s > 2 * s)
    return f"about {total_s / unit_s:.1f} {unit} of training on {machine}, plus preparation"
