"""Each heavy step against its peer, as a ratio within one run.

Every side runs in a process of its own, in the fastest precision that the processor has: ours with
the command line's settings, and the peer as a user would run it.
"""

from __future__ import annotations

import multiprocessing
import os
import resource
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F

import dsi24
import eval as metrics
import llama_embed
import silentread
from silentread import Config
from study import cli, text
from study.data import simulate, splits
from study.decoders import crossval, devices, fast, jobs, timing
from test_silentread import mne_clean, permutation_score

Work = Callable[[], object]
SMALL_LLM = jobs.PRESETS["quick"].llm


def training(ours: bool, preset: str, count: int, transformer: bool) -> Work:
    """The peer is `silentread.py` as it stands, without the fast layers."""
    config = replace(jobs.PRESETS[preset], transformer=transformer)
    runs = timing.random_runs(config, count)
    speed_up = fast.attach if ours else lambda model: None
    return timing.training_step(config, runs, devices.choose(), speed_up)


def convolutions(preset: str, count: int, transformer: bool) -> Work:
    """The encoder's convolutions alone, forward and backward, in their fastest layout."""
    config = jobs.PRESETS[preset]
    machine = devices.choose()
    encoder = silentread.Encoder(config).to(machine.device, machine.dtype)
    windows = torch.randn(550 * count, 19, 1, round(config.window_s * config.rate_hz))
    windows = windows.to(machine.device, machine.dtype, memory_format=torch.channels_last)
    paths: list[Any] = [encoder.global_path, encoder.local_path]

    def work() -> None:
        for path in paths:
            x = windows
            for conv, *_ in path:
                x = F.conv2d(
                    x, conv.weight[:, :, None], None, (1, *conv.stride), (0, *conv.padding)
                )
            x.backward(x.detach())
        float(x.detach()[0, 0, 0, 0])

    return work


def embedding(ours: bool, count: int) -> Work:
    runs = simulate.passages(None)[:count]
    machine = devices.choose()
    folder = llama_embed.fetch(SMALL_LLM, "config.json").parent  # so that neither side asks the hub
    llama_embed.embed(runs[:1], SMALL_LLM, [0])
    if ours:
        return lambda: llama_embed.embed(
            runs, folder, [20], device=machine.device, dtype=machine.dtype
        )
    from transformers import AutoModel, AutoTokenizer, logging

    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(SMALL_LLM)
    model = AutoModel.from_pretrained(SMALL_LLM, dtype=machine.dtype).to(machine.device)

    @torch.no_grad()
    def work() -> None:
        for words in runs:
            ids = tokenizer(" ".join(words), return_tensors="pt").input_ids.to(machine.device)
            model(ids, output_hidden_states=True, use_cache=False).hidden_states[20].cpu()

    return work


def time_course(ours: bool, count: int, channels: int) -> Work:
    """From filtered runs to out-of-fold scores at each time, on the same folds and targets.

    Our side is an analysis without its learning curve and gains. So it also chooses its shrinkage
    and gives the scalp map, and each of its scores is a ladder with intervals.
    """
    config = replace(jobs.PRESETS["quick"], channels=tuple(f"E{k}" for k in range(channels)))
    (noise,) = timing.random_runs(config, 1, 576)
    runs = []
    prose = np.concatenate(simulate.passages(None))
    for r, shown in enumerate(np.random.default_rng(0).choice(prose, (count, 600)).tolist()):
        run = replace(noise, eeg=np.roll(noise.eeg, 7 * r), words=shown, name=str(r))
        runs.append(silentread.reject(run, config))
    folds = splits.assign(runs, config, every_fold=True)
    if ours:
        patch.multiple(crossval, SHARES=(1,), _gains=lambda predictions: {}).start()
        return lambda: crossval.cross_validate(runs, folds, config)
    from mne.decoding import SlidingEstimator, cross_val_multiscore
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import PredefinedSplit

    class ToTargets(Ridge):
        """SlidingEstimator takes one label for each trial, so it gets the targets' row numbers."""

        def fit(self, x: np.ndarray, rows: np.ndarray) -> Ridge:
            return super().fit(x, y[rows])

        def score(self, x: np.ndarray, rows: np.ndarray) -> float:
            return super().score(x, y[rows])

    y = torch.cat([silentread.targets(run) for run in runs]).numpy()
    fold = np.concatenate([f[run.included] for f, run in zip(folds.of_word, runs, strict=True)])

    def work() -> object:
        x = torch.cat(crossval.make_features(runs, config).by_run).numpy()
        sliding = SlidingEstimator(ToTargets(), verbose="error")
        rows = np.arange(len(y))
        return cross_val_multiscore(sliding, x, rows, cv=PredefinedSplit(fold), verbose="error")

    return work


def scoring(ours: bool, count: int) -> Work:
    prose = [word for run in simulate.passages(None) for word in run if metrics.core(word)]
    words = np.resize(prose, count)
    run = np.arange(count) // 560
    cores = np.array([metrics.core(word) for word in words])
    target = torch.randn(count, 256)[metrics.codes(cores)]
    pred = target + 10 * torch.randn(count, 256)
    if ours:
        return lambda: metrics.score(pred, target, words, run)
    return lambda: permutation_score(pred, target, cores, run, 1 / 0.07)


def probing(ours: bool, count: int) -> Work:
    model = silentread.Decoder(Config(transformer=True)).eval()
    features = torch.randn(550, 256)
    included = torch.arange(600)[None] % 12 != 5
    if ours:
        fast.attach(model)

    def predict(masked: np.ndarray) -> torch.Tensor:
        return model.predict_masked(features, included, torch.from_numpy(masked))

    @torch.no_grad()
    def work() -> None:
        for _ in range(count):
            if ours:
                model.leave_one_out(features, included)
            else:
                metrics.grouped_leave_one_out(predict, included[0].numpy().nonzero()[0])

    return work


def filtering(ours: bool, seconds: int) -> Work:
    eeg = simulate.noise(600 * seconds, np.random.default_rng(0)).astype(float)
    return lambda: (dsi24.clean if ours else mne_clean)(eeg, 600)


def reading(ours: bool, seconds: int) -> Work:
    import pandas

    names = "P3 C3 F3 Fz F4 C4 P4 Cz CM A1 Fp1 Fp2 T3 T5 O1 O2 X3 X2 F7 F8 X1 A2 T6 T4".split()
    sample = np.arange(600 * seconds)
    folder = tempfile.TemporaryDirectory()
    volts = np.random.default_rng(0).normal(0, 500, (len(sample), len(names))).round(1)
    table = pandas.DataFrame(volts, (sample / 600).round(4), names)
    table = table.assign(
        Trigger=0,
        Time_Offset=3 * sample,
        ADC_Status=0,
        ADC_Sequence=sample % 256,
        Event=0,
        Comments="",
    )
    table.to_csv(Path(folder.name, "run.csv"), index_label="Time")

    def peer() -> object:
        table = pandas.read_csv(Path(folder.name, "run.csv")).assign(Pz=0.0)
        ears = (table["A1"] + table["A2"]).to_numpy() / 2
        return mne_clean(table[list(dsi24.CHANNELS)].to_numpy().T - ears, 600)

    return (
        (lambda: dsi24.clean(dsi24.read_csv(Path(folder.name, "run.csv")).eeg, 600))
        if ours
        else peer
    )


class Case(NamedTuple):
    name: str
    size: str
    make: Callable[..., Work]  # (ours, *arguments)
    arguments: tuple


CASES = [
    Case("training", "quick, 2 runs", training, ("quick", 2, False)),
    Case("training", "paper, 1 run", training, ("paper", 1, False)),
    Case("training", "paper, 4 runs", training, ("paper", 4, False)),
    Case("training", "paper, 4 runs, transformer", training, ("paper", 4, True)),
    *(Case("embedding", f"{n} runs", embedding, (n,)) for n in (3, 20)),
    Case("time-course", "8 runs, 19 channels", time_course, (8, 19)),
    Case("time-course", "40 runs, 32 channels", time_course, (40, 32)),
    Case("time-course", "160 runs, 19 channels", time_course, (160, 19)),
    *(Case("score", f"{n:,} trials", scoring, (n,)) for n in (5000, 45_000)),
    *(Case("probe", f"{n} runs", probing, (n,)) for n in (2, 10)),
    *(Case("filter", f"{n} s", filtering, (n,)) for n in (60, 400)),
    *(Case("read+filter", f"{n} s", reading, (n,)) for n in (60, 400)),
]


def measure(make: Callable[..., Work], arguments: tuple) -> tuple[float, float]:
    """The best seconds and the peak GB, in the calling process."""
    work = make(*arguments)
    times_s: list[float] = []
    while len(times_s) < 10 and sum(times_s) < 8 or len(times_s) < 4 and sum(times_s) < 30:
        times_s.append(timing.best_seconds(work, 1))
    return min(times_s), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def alone(make: Callable[..., Work], arguments: tuple, tuned: bool) -> tuple[float, float]:
    settings = dict([cli.NO_SPINNING], GLIBC_TUNABLES=cli.ALLOCATOR) if tuned else {}
    if make is time_course:  # `analyse` leaves the allocator as it is
        settings.pop("GLIBC_TUNABLES", None)
    context = multiprocessing.get_context("spawn")
    with patch.dict(os.environ, settings), ProcessPoolExecutor(1, context) as pool:
        return pool.submit(measure, make, arguments).result()


def compare(names: list[str]) -> str:
    rows = []
    for name, size, make, arguments in CASES:
        if name not in names:
            continue
        ours_s, ours_gb = alone(make, (True, *arguments), tuned=True)
        peer_s, peer_gb = alone(make, (False, *arguments), tuned=False)
        limit = ""
        if name == "training":
            limit = f"{ours_s / alone(convolutions, arguments, tuned=True)[0]:.2f}×"
        ratio = f"{peer_s / ours_s:.1f}×"
        memory = f"{ours_gb:.1f} / {peer_gb:.1f}"
        rows.append([name, size, f"{ours_s:.3f}", f"{peer_s:.3f}", ratio, limit, memory])
        print(" ".join(rows[-1]), file=sys.stderr)
    header = ["work", "input", "ours, s", "peer, s", "ratio", "of its convolutions", "GB"]
    return text.table(header, rows)
