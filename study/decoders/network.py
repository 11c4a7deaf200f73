"""One fit, from a data folder to its stored result."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import eval as metrics
import silentread
from silentread import Checkpoint, Config, Run
from study import audit, cache, linear
from study.machine import Machine
from study.recordings import Data
from study.targets import model_digest, with_targets

Result = dict[str, Any]
CODE = ("silentread", "eval", "llama_embed", "study/linear")
PRESETS = {
    "paper": Config(),
    "quick": Config(
        llm="HuggingFaceTB/SmolLM2-135M",
        rate_hz=200.0,
        width=8,
        head=128,
        dim=64,
        transformer_layers=2,
        transformer_heads=4,
        batch_runs=2,
        lr=3e-3,
        epochs=12,
    ),
}


@dataclass(frozen=True)
class Job:
    data: Data
    config: Config
    preset: str
    machine: Machine
    experiment: str = "fit"  # or "sweep1", "sweep2", "sweep3", "impostor"
    study: str | None = None  # for an impostor, the key of the data that it stands beside

    @property
    def key(self) -> str:
        """Changes with the data, the settings and the method's code."""
        settings = asdict(replace(self.config, llm=model_digest(self.config.llm)))
        how = self.preset, self.machine.precision, self.experiment, self.study
        return cache.digest(self.data.key, settings, how, cache.code_digest(*CODE))

    def runs(self) -> tuple[list[Run], list[Run]]:
        """Training and validation runs, with targets. Bad data are refused before embedding."""
        config = self.config
        train, val = self.data.split(self.data.runs(config), config)
        both = with_targets(train + val, config.llm, config.layer, self.data.cache, self.machine)
        return both[: len(train)], both[len(train) :]


def to_json(value: Any) -> str:
    """Strict JSON, in which a value that the data cannot give is null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=1) + "\n"


def read_scores(stored: Result) -> Result:
    return {key: math.nan if value is None else value for key, value in stored.items()}


def read_result(path: Path) -> Result:
    try:
        result = json.loads(path.read_text("utf-8"))
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    cache.check_format(path, result.get("format") if isinstance(result, dict) else None)
    return read_scores(result)


def save_checkpoint(path: Path, key: str, state: Checkpoint) -> None:
    parts = {"last": state.last, "best": state.best} | {str(i): m for i, m in state.moments.items()}
    flat = {f"{part}/{name}": x for part, tensors in parts.items() for name, x in tensors.items()}
    cache.save(path, flat, key=key, history=state.history)


def load_checkpoint(path: Path) -> tuple[str, Checkpoint]:
    flat, notes = cache.load(path)
    parts: dict[str, Any] = {}
    for name, x in flat.items():
        parts.setdefault(name.split("/")[0], {})[name.split("/")[1]] = x.clone()
    last, best = parts.pop("last"), parts.pop("best")
    return notes["key"], Checkpoint(
        last, best, {int(i): m for i, m in parts.items()}, notes["history"]
    )


def trial_labels(val: Sequence[Run]) -> dict[str, Any]:
    """What `score` needs beside the words: each trial's previous word and, if known, its group."""
    rows = [(run, i) for run in val for i in np.flatnonzero(run.included).tolist()]
    labels: dict[str, Any] = {"previous": [run.words[i - 1] if i else "" for run, i in rows]}
    if all(run.group is not None for run in val):
        labels["group"] = metrics.codes([run.group for run, _ in rows])
    return labels


def train_and_score(
    job: Job, folder: Path, resume: Checkpoint | None, keep: bool, title: str
) -> Result:
    start, key, machine = time.perf_counter(), job.key, job.machine
    train, val = job.runs()
    config, labels = replace(job.config, rate_hz=val[0].rate_hz), trial_labels(val)
    steps = silentread.steps_per_epoch(len(train), config)
    done = steps * (len(resume.history) - 1) if resume else 0
    with tqdm(desc=title, total=steps * config.epochs, initial=done, leave=False) as bar:

        def on_epoch(state: Checkpoint) -> None:
            save_checkpoint(folder / "checkpoint.safetensors", key, state)
            bar.set_postfix_str(
                f"within-run {state.history[-1]['within_run']:.1f} pp", refresh=False
            )

        by_run = partial(metrics.score_by_run, seed=config.seed, **labels)
        model, epoch, history = silentread.fit(
            train,
            val,
            config,
            by_run,
            device=machine.device,
            dtype=machine.dtype,
            resume=resume,
            on_epoch=on_epoch,
            on_step=bar.update,
        )

    out = silentread.Evaluation(model, val, config, machine.dtype)
    trials = out.target, out.words, out.run, out.scale, config.seed
    result: Result = metrics.score(out.pred, *trials, **labels)
    result |= metrics.probes(
        out.predict, *trials, labels.get("group"), out.position, out.leave_one_out()
    )
    result |= metrics.selection_free(history[1:])
    baseline = linear.cca(train, val, config, machine.device)
    simulated = job.data.simulated
    result |= {
        "verdict": audit.fit_verdict(result),
        "linear": metrics.score(*baseline, out.words, out.run, seed=config.seed, **labels),
        "format": cache.FORMAT,
        "simulated": simulated,
        "preset": job.preset,
        "experiment": job.experiment,
        "title": title,
        "config": asdict(config),
        "epoch": epoch,
        "presented": sum(len(run.words) for run in train + val),
        "included": sum(int(run.included.sum()) for run in train + val),
        "train_trials": sum(int(run.included.sum()) for run in train),
        "validation_read_training_text": silentread.shares_text(train, val),
        "key": key,
        "study": job.study or job.data.key,
        "code": cache.code_digest(*CODE),
        "versions": {name: version(name) for name in ("silentread", "torch", "numpy", "scipy")},
        "precision": str(machine.dtype).removeprefix("torch."),
        "device": str(machine),
        "seconds": time.perf_counter() - start,
        "finished": time.time(),
        # `score` orders runs by group first, and the lists below and in the history follow it.
        "validation_runs": [
            run.name for run in sorted(val, key=lambda run: "group" in labels and run.group or "")
        ],
        "selection_free_by_run": metrics.cross_select(history[1:])["selection_free"].tolist(),
        "history": history,
    }
    if keep:
        notes = {"config": result["config"], "preset": job.preset, "simulated": simulated}
        cache.save(
            folder / "model.safetensors",
            {k: x.cpu() for k, x in model.state_dict().items()},
            **notes,
        )
        arrays = {
            "pred": out.pred,
            "target": out.target,
            "words": out.words,
            "run": out.run,
            **labels,
        }
        with cache.whole(folder / "predictions.npz") as path:
            np.savez(path, scale=out.scale, simulated=simulated, format=cache.FORMAT, **arrays)
    return result


def run(job: Job, folder: Path, keep: bool = True, title: str = "fit") -> tuple[Result, bool]:
    """The job's result, and whether it is new. A killed fit goes on from its last epoch."""
    path, checkpoint = folder / "result.json", folder / "checkpoint.safetensors"
    key = job.key
    with cache.lock(path):
        stored, resume = key, None
        if path.exists():
            stored = read_result(path)["key"]
        elif checkpoint.exists():
            stored, resume = load_checkpoint(checkpoint)
        elif any((folder / name).exists() for name in ("model.safetensors", "predictions.npz")):
            stored = "another program's"
        if stored != key:
            raise ValueError(
                f"{folder} holds a fit with other data, settings or code, and fits are never "
                "overwritten; choose another --out, or delete it"
            )
        if new := not path.exists() or (keep and not (folder / "model.safetensors").exists()):
            cache.write_text(path, to_json(train_and_score(job, folder, resume, keep, title)))
        checkpoint.unlink(missing_ok=True)
    return read_result(path), new
