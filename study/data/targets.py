"""§2.5 for a whole study: each run's hidden states, computed once and memory-mapped."""

from collections import Counter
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
from study.data.folder import CODE
from study.text import Refusal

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


def _refuse_shared(runs: Sequence[Run], starts: Array, llm: str) -> None:
    """`starts` has the first few numbers of each word's target."""
    target = np.unique(starts, axis=0, return_inverse=True)[1].ravel().tolist()
    cores = [core(word) for run in runs for word in run.words]
    words_with = Counter(own for own, _ in set(zip(target, cores, strict=True)))
    share = np.mean([words_with[own] > 1 for own in target])
    if share > 0.5:
        raise Refusal(
            f"{share:.0%} of the words share their target with another word, since {llm} cuts "
            "them into the same tokens; name a model that knows their language with --llm"
        )


@dataclass(frozen=True)
class Embedder:
    """Where and how hidden states are computed, and where they are kept."""

    folder: Path
    device: torch.device
    dtype: torch.dtype
    exact: bool  # float32 was asked for; otherwise states of either precision will do

    def with_targets(self, runs: Sequence[Run], config: Config) -> list[Run]:
        layer = config.layer
        how = store.digest(model_digest(config.llm), layer, self.exact and layer > 0, CODE)
        paths = [self.folder / f"{store.digest(run.words, how)}.safetensors" for run in runs]
        texts = {path: run.words for path, run in zip(paths, runs, strict=True)}

        def embed_missing() -> None:
            missing = [path for path in texts if store.if_whole(_read, path) is None]
            batches = [missing[i : i + BATCH_RUNS] for i in range(0, len(missing), BATCH_RUNS)]
            blocks = layer * len(batches)
            with tqdm(desc=f"embedding layer {layer}", total=blocks, delay=2, leave=False) as bar:
                for batch in batches:
                    states = llama_embed.embed(
                        [texts[path] for path in batch],
                        config.llm,
                        [layer],
                        device=self.device,
                        dtype=self.dtype,
                        on_block=bar.update,
                    )[layer]
                    for path in batch:
                        store.save(path, {"targets": states.pop(0)})

        states = store.cached(self.folder / how, lambda _: [*map(_read, paths)], embed_missing)
        if layer == 0:
            _refuse_shared(runs, np.concatenate([own[:, :8] for own in states]), config.llm)
        return [replace(run, targets=own) for run, own in zip(runs, states, strict=True)]

    def linear_targets(self, runs: Sequence[Run], config: Config) -> tuple[list[Array], Array]:
        """A table in blocks of rows, and (L,) the row of each word of the runs.

        At layer 0 a row is the mean of a core word's token embeddings, or else a word's state.
        """
        if config.layer > 0:
            blocks = [run.targets for run in self.with_targets(runs, config)]
            return blocks, np.arange(sum(map(len, blocks)))
        cores = [core(word) for run in runs for word in run.words]
        distinct, row = np.unique(cores, return_inverse=True)
        words = distinct.tolist()
        path = self.folder / f"{store.digest(model_digest(config.llm), words, CODE)}.safetensors"

        def embed() -> None:
            store.save(path, {"targets": llama_embed.mean_embeddings(words, config.llm)})

        table = store.cached(path, _read, embed)
        _refuse_shared(runs, table[:, :8][row], config.llm)
        return [table], row
