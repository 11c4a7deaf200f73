"""One job in one folder: reuse its result, resume it, or fit it, and never overwrite another."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from tqdm import tqdm

import silentread
from silentread import Checkpoint, Config, Fit, Run
from study import store
from study.decoders import models, training
from study.decoders.jobs import Job
from study.decoders.results import Cell, Result, read_result, write_result

RESULT = "result.json"
MODEL = "model.safetensors"
PREDICTIONS = "predictions.npz"
CHECKPOINT = "checkpoint.safetensors"


def _train(
    job: Job, train: Sequence[Run], val: Sequence[Run], config: Config, folder: Path, title: str
) -> Fit:
    """With a progress bar, and a checkpoint after each epoch. It goes on from the last one."""
    checkpoint = folder / CHECKPOINT
    resume = models.load_checkpoint(checkpoint)[1] if checkpoint.exists() else None
    steps = silentread.steps_per_epoch(len(train), config)
    done = steps * (len(resume.history) - 1) if resume else 0
    key = job.key
    with tqdm(desc=title, total=steps * config.epochs, initial=done, leave=False) as bar:

        def on_epoch(state: Checkpoint) -> None:
            models.save_checkpoint(checkpoint, key, state)
            gain = state.history[-1]["within_run"]
            bar.set_postfix_str(f"within-run {gain:.1f} pp", refresh=False)

        return training.train_network(train, val, config, job.machine, resume, on_epoch, bar.update)


def _fit(job: Job, folder: Path, keep_model: bool, title: str) -> Result:
    start = time.perf_counter()
    key = job.key
    train, val = job.runs()
    rate_hz = val[0].rate_hz or job.config.rate_hz  # cut epochs keep their own
    config = replace(job.config, rate_hz=rate_hz)
    fit = _train(job, train, val, config, folder, title)
    scored = training.score_fit(fit, train, val, config, job.machine)
    if keep_model:
        models.save_model(folder / MODEL, fit.model, config, job.preset, job.data.simulated)
        replace(scored.predictions, simulated=job.data.simulated).save(folder / PREDICTIONS)
    return Result(
        scores=scored.scores,
        verdict=scored.verdict,
        linear=scored.linear,
        format=store.FORMAT,
        simulated=job.data.simulated,
        preset=job.preset,
        experiment=job.experiment,
        title=title,
        config=config,
        epoch=fit.epoch,
        presented=sum(len(run.words) for run in train + val),
        included=sum(int(run.included.sum()) for run in train + val),
        train_trials=sum(int(run.included.sum()) for run in train),
        validation_read_training_text=silentread.shares_text(train, val),
        key=key,
        study=job.study or job.data.key,
        code=training.CODE,
        versions={name: version(name) for name in ("silentread", "torch", "numpy", "scipy")},
        precision=job.machine.dtype_name,
        device=str(job.machine),
        seconds=time.perf_counter() - start,
        finished=time.time(),
        validation_runs=scored.validation_runs,
        selection_free_by_run=scored.selection_free_by_run,
        history=fit.history,
    )


def _holds_another_fit(folder: Path, key: str) -> bool:
    if (folder / RESULT).exists():
        return read_result(folder / RESULT).key != key
    if (folder / CHECKPOINT).exists():
        return models.load_checkpoint(folder / CHECKPOINT)[0] != key
    return (folder / MODEL).exists() or (folder / PREDICTIONS).exists()  # another program's


def run(
    job: Job, folder: Path, keep_model: bool = True, title: str | None = None
) -> tuple[Result, bool]:
    """The job's result, and whether it is new. A result that is stored is never fitted again."""
    path = folder / RESULT
    with store.lock(path):
        if _holds_another_fit(folder, job.key):
            raise ValueError(
                f"{folder} holds a fit with other data, settings or code, and fits are never "
                "overwritten; choose another --out, or delete it"
            )
        is_new = not path.exists()
        if is_new:
            write_result(path, _fit(job, folder, keep_model, title or str(Cell.of(job.config))))
        (folder / CHECKPOINT).unlink(missing_ok=True)
    return read_result(path), is_new
