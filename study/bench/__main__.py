"""`make bench`: each heavy step against its peer, as a ratio within one run.

Every case runs in a process of its own: ours with the command line's allocator settings, and
the peer as a user would run it. Name cases to run only those: `python -m study.bench score`.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

import dsi24
import eval as metrics
import llama_embed
import silentread
from silentread import Config
from study import cli, store, text
from study.data import simulate
from study.decoders import devices, fast, jobs, timing
from test_silentread import mne_clean, permutation_score

Work = Callable[[], object]
SMALL_LLM = jobs.PRESETS["quick"].llm


def training(ours: bool, count: int, transformer: bool) -> Work:
    config, chosen = Config(transformer=transformer), devices.choose()
    runs = timing.random_runs(config, count)
    if ours:  # this side also cuts its windows in each step
        return timing.training_step(config, runs, chosen)
    model = silentread.Decoder(config).to(chosen.device)
    optimizer = torch.optim.AdamW(model.parameters(), config.lr, weight_decay=0.1)
    x = torch.cat([silentread.windows(run, config) for run in runs])
    included = silentread.included_trials(runs)
    states = torch.cat([silentread.targets(run) for run in runs])

    def step() -> float:
        pred = model(x.to(chosen.device), included.to(chosen.device))
        target = model.embed_target(states.to(chosen.device))
        loss = silentread.clip_loss(pred, target, model.scale)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def embedding(ours: bool, count: int) -> Work:
    runs, device = simulate.passages(None)[:count], devices.choose().device
    folder = llama_embed.fetch(SMALL_LLM, "config.json").parent  # so that neither side asks the hub
    llama_embed.embed(runs[:1], SMALL_LLM, [0])
    if ours:
        return lambda: llama_embed.embed(runs, folder, [20], device=device, dtype=torch.bfloat16)
    from transformers import AutoModel, AutoTokenizer, logging

    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(SMALL_LLM)
    model = AutoModel.from_pretrained(SMALL_LLM, dtype=torch.bfloat16).to(device)

    @torch.no_grad()
    def work() -> None:
        for words in runs:
            ids = tokenizer(" ".join(words), return_tensors="pt").input_ids.to(device)
            model(ids, output_hidden_states=True, use_cache=False).hidden_states[20].cpu()

    return work


def scoring(ours: bool, count: int) -> Work:
    prose = [word for run in simulate.passages(None) for word in run if metrics.core(word)]
    words, run = np.resize(prose, count), np.arange(count) // 560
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
    sample, folder = np.arange(600 * seconds), tempfile.TemporaryDirectory()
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


CASES: list[tuple[str, str, Callable[..., Work], tuple]] = [
    *(
        ("training", f"{text.count(n, 'run')}{', transformer' if tf else ''}", training, (n, tf))
        for tf in (False, True)
        for n in (1, 4)
    ),
    *(("embedding", f"{n} runs", embedding, (n,)) for n in (5, 50)),
    *(("score", f"{n:,} trials", scoring, (n,)) for n in (5000, 45_000)),
    *(("probe", f"{n} runs", probing, (n,)) for n in (2, 20)),
    *(("filter", f"{n} s", filtering, (n,)) for n in (60, 400)),
    *(("read+filter", f"{n} s", reading, (n,)) for n in (60, 400)),
]


def measure(case: int, ours: bool) -> tuple[float, float]:
    """Seconds and peak GB, in the calling process."""
    *_, make, arguments = CASES[case]
    work = make(ours, *arguments)
    first_s = timing.best_seconds(work, 1)
    repeats = 1 if first_s > 25 else 2 if first_s > 10 else 4 if first_s > 1 else 9
    best_s = min(first_s, timing.best_seconds(work, repeats))
    return best_s, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def alone(case: int, ours: bool, tuned: bool) -> tuple[float, float]:
    os.environ["GLIBC_TUNABLES"] = cli.ALLOCATOR if tuned else ""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, case, ours).result()


def write_8b(folder: Path) -> None:
    """Blocks 0 to 19 at Llama-3.1-8B's shape: 10 GB of random weights, a shard for each."""
    d, kv, mlp = 4096, 1024, 14336
    shapes = [(d,), (d, d), (kv, d), (kv, d), (d, d), (d,), (mlp, d), (mlp, d), (d, mlp)]
    block = [(0.02 * torch.randn(shape)).bfloat16() for shape in shapes]
    shards = [{"model.embed_tokens.weight": torch.randn(128256, d, dtype=torch.bfloat16)}]
    for k in range(20):
        names = [f"model.layers.{k}.{part}.weight" for part in llama_embed.PARTS]
        shards.append(dict(zip(names, block, strict=True)))
    for i, shard in enumerate(shards):
        store.save(folder / f"{i}.safetensors", shard)
    index = {name: f"{i}.safetensors" for i, shard in enumerate(shards) for name in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    config = dict(model_type="llama", hidden_size=d, num_attention_heads=32, num_hidden_layers=32)
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(llama_embed.fetch(SMALL_LLM, "tokenizer.json"), folder)


def memory_8b() -> None:
    """The command line's peak memory for layer 20, on a few runs and on more than one batch."""
    peak = "import study.cli; study.cli.main(); print(open('/proc/self/status').read())"
    with tempfile.TemporaryDirectory() as name:
        write_8b(folder := Path(name))
        for runs in (4, 36):
            simulate.simulate(data := folder / f"data-{runs}", runs)
            command: list[Any] = [sys.executable, "-c", peak, "sweep", "2", data, "--prepare"]
            command += ["--preset=paper", "--layer=20", "--llm", folder, "--cache", data / ".cache"]
            start = time.perf_counter()
            kb = int(subprocess.check_output(command, text=True).split("VmHWM:")[1].split()[0])
            cost = f"{kb * 1024 / 1e9:.1f} GB, {time.perf_counter() - start:.0f} s"
            print(f"Layer 20 at the 8B shape, {runs} runs: {cost}")


def main(names: list[str]) -> None:
    processor = torch.cpu.get_capabilities()["cpu_name"]
    print(f"{processor}; {devices.choose()}; torch {torch.__version__}")
    rows = []
    for case, (name, size, *_) in enumerate(CASES):
        if names and name not in names:
            continue
        (ours_s, ours_gb), (peer_s, peer_gb) = alone(case, True, True), alone(case, False, False)
        same = f"{alone(case, False, True)[0] / ours_s:.1f}×" if name == "training" else ""
        rows.append(
            [
                name,
                size,
                f"{ours_s:.3f}",
                f"{peer_s:.3f}",
                f"{peer_s / ours_s:.1f}×",
                same,
                f"{ours_gb:.1f} / {peer_gb:.1f}",
            ]
        )
        print(" ".join(rows[-1]), file=sys.stderr)
    if rows:
        print(
            text.table(
                [
                    "work",
                    "input",
                    "ours, s",
                    "peer, s",
                    "ratio",
                    "same allocator",
                    "GB, ours / peer",
                ],
                rows,
            )
        )
    if "8b" in names:
        memory_8b()


if __name__ == "__main__":
    main(sys.argv[1:])
