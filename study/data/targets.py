"""§2.5 for a whole study: each run's hidden states, computed once and memory-mapped."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

import llama_embed
from eval import core
from silentread import Array, Config, Run
from study import store

CODE = store.code_digest("llama_embed.py", "study/data/targets.py")
BATCH_RUNS = 32  # embedded together: this bounds memory, however many runs there are


def model_digest(llm: str) -> str:
    """A hub model goes by name, so that a prepared study needs no network."""
    if not Path(llm).is_dir():
        return llm
    settings = [store.file_digest(path) for path in sorted(Path(llm).glob("*.json"))]
    shards = [path.stat() for path in sorted(Path(llm).glob("*.safetensors"))]
    return store.digest(settings, [(shard.st_size, shard.st_mtime_ns) for shard in shards])


def _read(path: Path) -> Array:
    tensors, _ = store.load(path)
    if "targets" not in tensors:
        raise store.Damaged(f"{path} is damaged: it holds no targets")
    return tensors["targets"].numpy()


def _is_whole(path: Path) -> bool:
    try:
        _read(path)
    except (FileNotFoundError, store.Damaged):
        return False
    return True


@dataclass(frozen=True, eq=False)
class TableRows:
    """table[rows], made only as far as it is indexed."""

    table: Array
    rows: Array

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Array | slice) -> Array:
        return self.table[self.rows[index]]


@dataclass(frozen=True)
class Embedder:
    """Where and how hidden states are computed, and where they are kept."""

    cache: Path
    device: torch.device
    dtype: torch.dtype
    exact: bool  # float32 was asked for; otherwise states of either precision will do

    def with_targets(self, runs: Sequence[Run], llm: str, layer: int) -> list[Run]:
        how = store.digest(model_digest(llm), layer, self.exact and layer > 0, CODE)
        folder = self.cache / "targets"
        paths = [folder / f"{store.digest(run.words, how)}.safetensors" for run in runs]
        if not all(map(_is_whole, paths)):
            with store.lock(folder / how):
                texts = {path: run.words for path, run in zip(paths, runs, strict=True)}
                missing = {path: words for path, words in texts.items() if not _is_whole(path)}
                self._embed(missing, llm, layer)
        return [replace(run, targets=_read(path)) for run, path in zip(runs, paths, strict=True)]

    def with_linear_targets(
        self, runs: Sequence[Run], every_run: Sequence[Run], config: Config
    ) -> list[Run]:
        """The linear decoder's: at layer 0, the mean of each core word's token embeddings.

        One table serves `every_run` of a study, however it is split.
        """
        if config.layer > 0:
            return self.with_targets(runs, config.llm, config.layer)
        cores = sorted({core(word) for run in every_run for word in run.words})
        name = store.digest(model_digest(config.llm), cores, CODE)
        path = self.cache / "targets" / f"{name}.safetensors"

        def make() -> None:
            store.save(path, {"targets": llama_embed.mean_embeddings(cores, config.llm)})

        table = store.cached(path, _read, make)
        row = {word: i for i, word in enumerate(cores)}
        return [
            replace(run, targets=TableRows(table, np.array([row[core(w)] for w in run.words])))
            for run in runs
        ]

    def _embed(self, texts: dict[Path, Sequence[str]], llm: str, layer: int) -> None:
        paths = list(texts)
        batches = [paths[i : i + BATCH_RUNS] for i in range(0, len(paths), BATCH_RUNS)]
        blocks = layer * len(batches)
        with tqdm(desc=f"embedding layer {layer}", total=blocks, delay=2, leave=False) as bar:
            for batch in batches:
                states = llama_embed.embed(
                    [texts[path] for path in batch],
                    llm,
                    [layer],
                    device=self.device,
                    dtype=self.dtype,
                    on_block=bar.update,
                )[layer]
                for path in batch:
                    store.save(path, {"targets": states.pop(0)})
