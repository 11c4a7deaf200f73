"""Each heavy step against its peer, as a ratio within one run.

Every side runs in a process of its own, in the fastest precision that the processor has: ours with
the command line's settings, and the peer as a user would run it.
"""

import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import dsi24
import eval as metrics
import llama_embed
import silentread
from silentread import Array, Config
from study import cli, text
from study.bench import scale
from study.data import simulate
from study.decoders import crossval, fast, jobs, linear, sweep
from study.decoders.machine import choose

Work = Callable[[], object]
SMALL_LLM = jobs.PRESETS["quick"].llm


def training(ours: bool, preset: str, count: int, transformer: bool) -> Work:
    """The peer is `silentread.py` as it stands, without the fast layers."""
    config = replace(jobs.PRESETS[preset], transformer=transformer)
    runs = [sweep.noise_run(config, 4096)] * count
    machine = choose()
    model = silentread.Decoder(config).to(machine.device)
    if ours:
        fast.attach(model)
    optimizer = silentread.adamw(model, config)

    def step() -> float:
        (batch,) = silentread.batches_on(machine.device, [runs], config)
        loss = silentread.batch_loss(model, batch, config, machine.dtype)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def convolutions(preset: str, count: int, transformer: bool) -> Work:
    """The encoder's convolutions alone, forward and backward, in their fastest layout."""
    config = jobs.PRESETS[preset]
    machine = choose()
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
    machine = choose()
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

    Our side is a whole analysis: it also gives the scalp map, the learning curve and the gains, and
    each of its scores is a ladder with intervals.
    """
    scratch = tempfile.TemporaryDirectory()
    prose = [word for word in np.concatenate(simulate.passages(None)) if '"' not in word]
    texts = np.random.default_rng(0).choice(prose, (count, 600)).tolist()
    scale.write_noise(Path(scratch.name, "data"), texts, channels, 200, seed=0, people=False)
    job = jobs.make_job(Path(scratch.name, "data"), channels="all", cache=scratch.name)
    if ours:
        return lambda: crossval.cross_validate(job, Path(scratch.name))
    from mne.decoding import SlidingEstimator, cross_val_multiscore
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import PredefinedSplit

    class ToTargets(Ridge):
        """SlidingEstimator takes one label for each trial, so it gets the targets' row numbers."""

        def fit(self, x: np.ndarray, rows: np.ndarray) -> Ridge:
            return super().fit(x, y[rows])

        def score(self, x: np.ndarray, rows: np.ndarray) -> float:
            return super().score(x, y[rows])

    study, split, config = job.load()
    (table,), row = job.embedder.linear_targets(study.runs, config)
    y = table[row[study.shown.is_trial]]
    fold = split.fold[study.shown.is_trial]

    def work() -> object:
        assert scratch  # which must last as long as the work
        x = linear.features(study.runs, replace(config, window_s=0.7)).numpy()  # as many times
        sliding = SlidingEstimator(ToTargets(), verbose="error")
        rows = np.arange(len(y))
        return cross_val_multiscore(sliding, x, rows, cv=PredefinedSplit(fold), verbose="error")

    return work


def permutation_score(pred: Tensor, target: Tensor, word: Array, run: Array) -> float:
    """The work of §2.8 as the paper describes it: three regimes, five draws, ten permutations."""
    rng = np.random.default_rng(0)
    runs = metrics.rows_by_label(run)
    hits = []
    for _ in range(5):
        mates = np.concatenate([np.roll(rows, 1) for rows in runs])
        mixed = rng.permutation(len(run))[: len(run) // 512 * 512].reshape(-1, 512)
        within = [rows[i : i + 512] for rows in runs for i in range(0, len(rows), 512)]
        for rows, pool in [*((x, x) for x in (*within, *mixed)), *((mates[x], x) for x in mixed)]:
            own = torch.from_numpy(metrics.codes(word[pool]))
            candidates = F.normalize(target[torch.from_numpy(pool)]).T / 0.07
            for order in (rows, *(rng.permutation(rows) for _ in range(10))):
                mass = (F.normalize(pred[order]) @ candidates).softmax(1) @ F.one_hot(own).float()
                hits.append(((mass > mass.gather(1, own[:, None])).sum(1) < 10).float().mean())
    return float(torch.stack(hits).mean())


def mne_clean(eeg: Array, rate: float) -> Array:
    from mne.filter import detrend, filter_data, notch_filter

    def how() -> Any:
        iir = {"order": 4, "ftype": "butter", "output": "sos"}
        return {"method": "iir", "phase": "forward", "iir_params": iir, "verbose": "error"}

    return filter_data(
        notch_filter(detrend(eeg), rate, 50, notch_widths=1, **how()), rate, 1, 80, **how()
    )


def scoring(ours: bool, count: int) -> Work:
    prose = [word for run in simulate.passages(None) for word in run if metrics.core(word)]
    words = np.resize(prose, count)
    run = np.arange(count) // 560
    cores = np.array([metrics.core(word) for word in words])
    target = torch.randn(count, 256)[metrics.codes(cores)]
    pred = target + 10 * torch.randn(count, 256)
    if ours:
        return lambda: metrics.score(pred, target, words, run)
    return lambda: permutation_score(pred, target, cores, run)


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
        start = time.perf_counter()
        work()
        times_s.append(time.perf_counter() - start)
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
