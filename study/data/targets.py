"""§2.5 for a whole study: each run's hidden states, computed once and memory-mapped."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

import llama_embed
from silentread import Run
from study import cache
from study.machine import Machine

BATCH_RUNS = 32  # embedded together: this bounds memory, however many runs there are


def model_digest(llm: str) -> str:
    """A hub model goes by name, so that a prepared study needs no network."""
    if not Path(llm).is_dir():
        return llm
    settings = [cache.file_digest(path) for path in sorted(Path(llm).glob("*.json"))]
    shards = [path.stat() for path in sorted(Path(llm).glob("*.safetensors"))]
    return cache.digest(settings, [(shard.st_size, shard.st_mtime_ns) for shard in shards])


def with_targets(
    runs: Sequence[Run], llm: str, layer: int, folder: Path, machine: Machine
) -> list[Run]:
    exact = layer > 0 and machine.precision == "float32"  # otherwise either precision will do
    how = model_digest(llm), layer, exact, cache.code_digest("llama_embed")
    paths = [folder / "targets" / f"{cache.digest(run.words, how)}.safetensors" for run in runs]
    if not all(path.exists() for path in paths):
        with cache.lock(folder / "targets" / cache.digest(how)):
            todo = [
                (p, r.words)
                for p, r in dict(zip(paths, runs, strict=True)).items()
                if not p.exists()
            ]
            batches = [todo[i : i + BATCH_RUNS] for i in range(0, len(todo), BATCH_RUNS)]
            with tqdm(
                desc=f"embedding layer {layer}", total=layer * len(batches), delay=2, leave=False
            ) as bar:
                for batch in batches:
                    texts = [words for _, words in batch]
                    states = llama_embed.embed(
                        texts,
                        llm,
                        [layer],
                        device=machine.device,
                        dtype=machine.dtype,
                        on_block=bar.update,
                    )[layer]
                    for path, _ in batch:
                        cache.save(path, {"targets": states.pop(0)})
    mapped = (cache.load(path)[0]["targets"].numpy() for path in paths)
    return [replace(run, targets=x) for run, x in zip(runs, mapped, strict=True)]
