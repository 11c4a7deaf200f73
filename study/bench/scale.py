"""Time and memory at the paper's size, and with large montages."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import dsi24
import eval as metrics
import llama_embed
import study
from study import store, text
from study.data import simulate
from study.decoders.jobs import PRESETS

SMALL_LLM = PRESETS["quick"].llm


class Cost(NamedTuple):
    seconds: float
    gb: float  # at the peak
    own_gb: float  # without mapped files, which the system can drop


def _command(*arguments: object) -> Cost:
    """What a command costs, without its workers."""
    command = [str(Path(sys.executable).with_name("silentread")), *map(str, arguments)]
    peak_kb = {"VmHWM": 0, "RssAnon": 0}
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            for name, kb in re.findall(r"(VmHWM|RssAnon):\s+(\d+)", status):
                peak_kb[name] = max(peak_kb[name], int(kb))
            time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Cost(time.perf_counter() - start, *(kb * 1024 / 1e9 for kb in peak_kb.values()))


# analyse


def write_noise(
    folder: Path, texts: Sequence[Sequence[str]], channels: int, rate: int, seed: int, people: bool
) -> None:
    """A recording for each text, at 0.55 s a word, whose EEG is noise."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(seed)
    names = dsi24.CHANNELS[:channels] if channels <= 19 else [f"E{k}" for k in range(channels)]
    for r, words in enumerate(texts):
        eeg = 10 * rng.standard_normal(
            (channels, round((0.55 * len(words) + 4) * rate)), np.float32
        )
        np.savez(
            folder / f"{r:03}", eeg=eeg.astype("f2"), rate=rate, channels=names, simulated="none"
        )
        person = f"p{r}" if people else ""
        rows = [f"{word}\t{2 + 0.55 * i:.2f}\t{person}\n" for i, word in enumerate(words)]
        (folder / f"{r:03}.tsv").write_text("word\tonset\tgroup\n" + "".join(rows), "utf-8")


def _prose() -> list[str]:
    return [word.strip('"') or "…" for passage in simulate.passages(None) for word in passage]


def _sentences(count: int, rng: np.random.Generator) -> list[list[str]]:
    words = _prose()
    ends = [i + 1 for i, word in enumerate(words) if metrics.ends_sentence(word)]
    first = rng.integers(len(ends) - count - 1)
    return [words[ends[k] : ends[k + 1]] for k in range(first, first + count)]


def _in_own_orders(sentences: list[list[str]], people: int, rng: Any) -> list[list[str]]:
    orders = (rng.permutation(len(sentences)) for _ in range(people))
    return [[word for k in order for word in sentences[k]] for order in orders]


def analyses() -> str:
    """The second call of each, when the files are filtered already."""
    rng = np.random.default_rng(0)
    words = _prose()
    studies = [
        (f"{n} runs, 19 channels", rng.choice(words, (n, 600)).tolist(), 19) for n in (100, 400)
    ]
    for people in (8, 30):
        texts = _in_own_orders(_sentences(200, rng), people, rng)
        studies.append((f"{people} people, 64 channels", texts, 64))
    rows = []
    for name, texts, channels in studies:
        with tempfile.TemporaryDirectory() as scratch:
            data = Path(scratch, "data")
            write_noise(data, texts, channels, 200, seed=0, people=channels > 19)
            study.load(data, channels="all", cache=Path(scratch, "cache"))
            flags = "--channels=all", f"--cache={scratch}/cache", f"--out={scratch}/out"
            seconds, gb, _ = _command("analyse", data, *flags)
        rows.append([name, f"{sum(map(len, texts)):,}", f"{seconds:.0f}", f"{gb:.1f}"])
    return text.table(["analyse", "words", "s", "GB"], rows)


def montages() -> str:
    """The same 600 words, from an empty cache."""
    texts = np.reshape(_prose()[:600], (6, 100)).tolist()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        write_8b(Path(scratch), 0)
        for channels, width in ((64, 576), (256, 576), (64, 4096)):
            data = Path(scratch, f"{channels}-{width}")
            write_noise(data, texts, channels, 200, 0, people=False)
            flags = "--channels=all", f"--cache={data}-cache", f"--out={data}-out"
            cost = _command(
                "analyse", data, *flags, f"--llm={scratch if width > 576 else SMALL_LLM}"
            )
            rows.append([str(channels), str(width), f"{cost.seconds:.1f}", f"{cost.gb:.1f}"])
    return text.table(["channels", "target width", "s", "GB"], rows)


# Llama-3.1-8B's shape


def write_8b(folder: Path, blocks: int) -> None:
    """The first blocks at Llama-3.1-8B's shape: 0.4 GB of random weights in each one's shard."""
    d, kv, mlp = 4096, 1024, 14336
    shapes = [(d,), (d, d), (kv, d), (kv, d), (d, d), (d,), (mlp, d), (mlp, d), (d, mlp)]
    block = [(0.02 * torch.randn(shape)).bfloat16() for shape in shapes]
    shards = [{"model.embed_tokens.weight": torch.randn(128256, d, dtype=torch.bfloat16)}]
    for k in range(blocks):
        names = [f"model.layers.{k}.{part}.weight" for part in llama_embed.PARTS]
        shards.append(dict(zip(names, block, strict=True)))
    for i, shard in enumerate(shards):
        store.save(folder / f"{i}.safetensors", shard)
    index = {name: f"{i}.safetensors" for i, shard in enumerate(shards) for name in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    config = dict(model_type="llama", hidden_size=d, num_attention_heads=32, num_hidden_layers=32)
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(llama_embed.fetch(SMALL_LLM, "tokenizer.json"), folder)


def memory_8b() -> str:
    """Embedding layer 20, on a few runs and on more than one batch."""
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        write_8b(Path(scratch), 20)
        for runs in (4, 36):
            data = Path(scratch, f"data-{runs}")
            simulate.simulate(data, runs)
            flags = "--preset=paper", "--layer=20", f"--llm={scratch}", f"--cache={data}/.cache"
            seconds, gb, _ = _command("sweep", 2, data, "--prepare", *flags)
            rows.append([str(runs), f"{seconds:.0f}", f"{gb:.1f}"])
    return text.table(["runs at the 8B shape", "s", "GB"], rows)


def paper_fit() -> str:
    """One epoch of the paper's model and transformer, with all its scores, on filtered noise."""
    rng = np.random.default_rng(0)
    words = _prose()
    rows = []
    for runs in (40, 393):
        with tempfile.TemporaryDirectory() as scratch:
            write_8b(Path(scratch), 0)
            data = Path(scratch, "data")
            texts = [rng.choice(words, rng.integers(520, 640)).tolist() for _ in range(runs)]
            write_noise(data, texts, 19, 200, seed=0, people=False)
            study.load(data, "paper", cache=Path(scratch, "cache"))
            flags = "--preset=paper", "--transformer", "--epochs=1", f"--llm={scratch}"
            cost = _command("fit", data, *flags, f"--cache={scratch}/cache", f"--out={scratch}/out")
        rows.append([str(runs), f"{cost.seconds:.0f}", f"{cost.own_gb:.1f}"])
    return text.table(["runs in a paper-size fit", "s", "GB, without mapped files"], rows)
