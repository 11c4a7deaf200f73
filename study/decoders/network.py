"""One job in one folder: reuse its result, resume it, or fit it, and never overwrite another."""

from __future__ import annotations

import time
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from tqdm import tqdm

import eval as metrics
import silentread
from silentread import Checkpoint, Config
from study import store
from study.decoders import models, training, workers
from study.decoders.jobs import Job
from study.decoders.results import Result, read_result, write_result
from study.decoders.training import Sides, Trained

RESULT = "result.json"
MODEL = "model.safetensors"
PREDICTIONS = "predictions.npz"
LINEAR_PREDICTIONS = "linear/predictions.npz"
CHECKPOINT = "checkpoint.safetensors"


def _train(job: Job, sides: Sides, config: Config, folder: Path, title: str) -> Trained:
    """With a progress bar, and a checkpoint after each epoch. It goes on from the last one."""
    checkpoint = folder / CHECKPOINT
    _, resume = _checkpoint(folder) or (None, None)
    steps = silentread.steps_per_epoch(len(sides.train), config)
    done = steps * (len(resume.history) - 1) if resume else 0
    key = job.key
    with tqdm(desc=title, total=steps * config.epochs, initial=done, leave=False) as bar:

        def on_epoch(state: Checkpoint) -> None:
            models.save_checkpoint(checkpoint, key, state)
            workers.tick()
            gain = state.history[-1]["within_run"]
            bar.set_postfix_str(f"within-run {gain:.1f} pp", refresh=False)

        return training.train_network(sides, config, job.machine, resume, on_epoch, bar.update)


def _fit(job: Job, folder: Path, keep_model: bool, title: str) -> Result:
    start = time.perf_counter()
    key = job.key
    sides = job.sides()
    rate_hz = sides.val[0].rate_hz or job.config.rate_hz  # cut epochs keep their own
    config = replace(job.config, rate_hz=rate_hz)
    trained = _train(job, sides, config, folder, title)
    scored = training.score_fit(trained, sides, config, job.machine)
    fit = trained.fit
    simulated = job.data.simulated
    if keep_model:
        models.save_model(folder / MODEL, fit.model, config, job.preset, simulated)
        replace(scored.predictions, simulated=simulated).save(folder / PREDICTIONS)
        replace(scored.linear_predictions, simulated=simulated).save(folder / LINEAR_PREDICTIONS)

    train, val = sides.train, sides.val
    by_group = val if scored.predictions.group is None else sorted(val, key=lambda r: str(r.group))
    return Result(
        scores=scored.scores,
        verdict=scored.verdict,
        linear=scored.linear,
        linear_verdict=scored.linear_verdict,
        held_out=sides.held_out,
        kept_model=keep_model,
        format=store.FORMAT,
        simulated=simulated,
        preset=job.preset,
        experiment=job.experiment,
        title=title,
        config=config,
        epoch=fit.epoch,
        presented=sum({run.name: len(run.words) for run in train + val}.values()),
        included=sum(int(run.included.sum()) for run in train + val),
        train_trials=sum(int(run.included.sum()) for run in train),
        validation_read_training_text=sides.held_out == "group"
        and silentread.shares_text(train, val),
        key=key,
        study=job.study or job.data.key,
        code=training.CODE,
        versions={name: version(name) for name in ("silentread", "torch", "numpy", "scipy")},
        precision=job.machine.dtype_name,
        device=str(job.machine),
        seconds=time.perf_counter() - start,
        finished=time.time(),
        validation_runs=[run.name for run in by_group],
        selection_free_by_run=metrics.cross_select(fit.history[1:])["selection_free"].tolist(),
        history=fit.history,
    )


def is_finished(folder: Path) -> bool:
    """Whether a result is there and whole, with the files that were saved beside it."""
    try:
        result = read_result(folder / RESULT)
    except (FileNotFoundError, store.Damaged):
        return False
    kept = (
        (PREDICTIONS, LINEAR_PREDICTIONS)
        if result.folds
        else (MODEL, PREDICTIONS, LINEAR_PREDICTIONS)
    )
    return not result.kept_model or all((folder / name).exists() for name in kept)


def _checkpoint(folder: Path) -> tuple[str, Checkpoint] | None:
    """A damaged one is as none, and the fit starts again."""
    try:
        return models.load_checkpoint(folder / CHECKPOINT)
    except (FileNotFoundError, store.Damaged):
        return None


def _holds_another_fit(folder: Path, key: str) -> bool:
    if folder.name.endswith(key):  # a sweep's folder, which only this job can have written
        return False
    if (folder / RESULT).exists():
        try:
            return read_result(folder / RESULT).key != key
        except store.Damaged as error:
            raise ValueError(f"{error}; delete its folder, or choose another --out") from None
    unfinished = _checkpoint(folder)
    if unfinished:
        return unfinished[0] != key
    return any(
        (folder / name).exists() for name in (MODEL, PREDICTIONS, LINEAR_PREDICTIONS, "fold-1")
    )


def refuse_to_overwrite(folder: Path) -> None:
    raise ValueError(
        f"{folder} holds a fit with other data, settings or code, and fits are never overwritten; "
        "choose another --out, or delete it"
    )


def run(
    job: Job, folder: Path, keep_model: bool = True, title: str | None = None
) -> tuple[Result, bool]:
    """The job's result, and whether it is new. A finished fit is never fitted again."""
    path = folder / RESULT
    with store.lock(path):
        if _holds_another_fit(folder, job.key):
            refuse_to_overwrite(folder)
        is_new = not is_finished(folder)
        if is_new:
            write_result(path, _fit(job, folder, keep_model, title or job.title))
        (folder / CHECKPOINT).unlink(missing_ok=True)
    return read_result(path), is_new
