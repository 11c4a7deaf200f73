"""--fold all: a fit for each fold, and one result in which every trial is scored once."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import eval as metrics
from silentread import FOLDS, Epoch
from study import store
from study.decoders import network, sweeps, training
from study.decoders.jobs import Job, make_job
from study.decoders.results import Result, Scores, read_result, write_result
from study.decoders.workers import Workers
from study.evidence import predictions
from study.evidence.predictions import Predictions


def _history(folds: Sequence[Result], cluster: dict[str, int]) -> list[Epoch]:
    """Each epoch's means over the folds, and all their runs side by side."""
    trials = [sum(fit.history[0]["runs"]["trials"]) for fit in folds]
    history = []
    for entries in zip(*(fit.history for fit in folds), strict=True):
        runs = {
            key: [value for entry in entries for value in entry["runs"][key]]
            for key in ("trials", "within_run", "length_matched")
        }
        runs["unit"] = [cluster[name] for fit in folds for name in fit.validation_runs]
        train_losses = [entry["train_loss"] or 0 for entry in entries]
        entry = Epoch(
            epoch=entries[0]["epoch"],
            train_loss=float(np.mean(train_losses)) if entries[0]["epoch"] else None,
            val_loss=float(np.mean([entry["val_loss"] for entry in entries])),
            temperature=float(np.mean([entry["temperature"] for entry in entries])),
            within_run=float(np.average([e["within_run"] for e in entries], weights=trials)),
            runs=runs,
        )
        history.append(entry)
    return history


def _other_scores(folds: Sequence[Result], history: list[Epoch], known: Scores) -> Scores:
    """The scores that stored predictions cannot give again.

    The selection-free gains are pooled run by run. The probes get their mean, and no interval.
    """
    trials = [sum(fit.history[0]["runs"]["trials"]) for fit in folds]
    scores = {}
    for key in folds[0].scores.keys() - known.keys():
        mean = float(np.average([fit.scores[key] for fit in folds], weights=trials))
        scores[key] = math.nan if key.endswith(("_low", "_high")) else mean

    unit = np.array(history[0]["runs"]["unit"])
    weight = np.array(history[0]["runs"]["trials"])
    from_text = np.mean([e["runs"]["text_variance"] for fit in folds for e in fit.history[1:]])
    by_fold = [metrics.cross_select(fit.history[1:]) for fit in folds]
    for key in by_fold[0]:
        by_run = np.concatenate([gains[key] for gains in by_fold])
        half = metrics.margin(by_run, unit, weight, float(from_text) / len(folds), len(folds))
        scores |= metrics.with_interval(key, scores[key], half)
    return dict(sorted(scores.items()))


def _pool(job: Job, folders: Sequence[Path], out: Path) -> Result:
    folds = [read_result(folder / network.RESULT) for folder in folders]
    joined = {}
    for name in (network.PREDICTIONS, network.LINEAR_PREDICTIONS):
        joined[name] = predictions.join([Predictions.load(folder / name) for folder in folders])
        joined[name].save(out / name)
    scored = training.score_both(
        joined[network.PREDICTIONS], joined[network.LINEAR_PREDICTIONS], job.config.seed
    )

    runs = job.data.runs(job.config)
    groups = {run.group for run in runs}
    by_group = None not in groups and len(groups) > 1
    numbers = metrics.codes([run.group if by_group else run.name for run in runs]).tolist()
    history = _history(folds, {run.name: n for run, n in zip(runs, numbers, strict=True)})
    return replace(
        folds[0],
        scores=scored.scores | _other_scores(folds, history, scored.scores),
        linear=scored.linear,
        verdict=scored.verdict,
        linear_verdict=scored.linear_verdict,
        title=f"{folds[0].title.rpartition(', fold')[0]}, {len(folds)} folds pooled",
        folds=[fit.config.fold for fit in folds],
        epoch=round(float(np.median([fit.epoch for fit in folds]))),
        train_trials=round(float(np.mean([fit.train_trials for fit in folds]))),
        validation_read_training_text=any(fit.validation_read_training_text for fit in folds),
        key=job.key,
        seconds=sum(fit.seconds for fit in folds),
        finished=time.time(),
        validation_runs=[name for fit in folds for name in fit.validation_runs],
        selection_free_by_run=[gain for fit in folds for gain in fit.selection_free_by_run],
        history=history,
    )


def _fit_fold(task: tuple[Job, Path]) -> None:
    job, folder = task
    network.run(job, folder, title=f"{job.title}, fold {job.config.fold}")


def _run_folds(job: Job, out: Path, pool: Workers) -> tuple[Result, bool]:
    """The pooled result, and whether it is new. Each fold's own fit is in out/fold-N."""
    job = replace(job, every_fold=True, experiment="pooled")
    path = out / network.RESULT
    with store.lock(path):
        stored = read_result(path).key if path.exists() else job.key
        foreign = (out / network.PREDICTIONS).exists() and not (out / "fold-1").exists()
        if stored != job.key or foreign or (out / network.CHECKPOINT).exists():
            network.refuse_to_overwrite(out)
        numbers = read_result(path).folds if path.exists() else []
        numbers = numbers or job.folds(job.data.runs(job.config)).numbers
        folders = [out / f"fold-{fold}" for fold in numbers]
        is_new = not all(map(network.is_finished, [out, *folders]))
        if is_new:
            jobs = [
                replace(job, config=replace(job.config, fold=k), experiment="fit") for k in numbers
            ]
            tasks = list(zip(jobs, folders, strict=True))
            if pool.trains:
                epochs = len(tasks) * job.config.epochs
                list(pool.each(_fit_fold, tasks, "epochs of all folds", ticks=epochs))
            else:
                list(map(_fit_fold, tasks))
            write_result(path, _pool(job, folders, out))
    return read_result(path), is_new


def fit(
    data: str | Path, out: Path, jobs: int | None = None, **options: Any
) -> tuple[Result, bool]:
    """`silentread fit`: one fold, or all of them."""
    every_fold = options.get("fold") == "all"
    if every_fold:
        del options["fold"]
    job = make_job(data, **options)
    with Workers(jobs, [job.config] * FOLDS, job.machine) as pool:
        sweeps.filter_recordings(job, pool)
        if every_fold:
            return _run_folds(job, out, pool)
    return network.run(job, out)
