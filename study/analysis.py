"""`silentread analyse`: from a study's files to its answer, with the linear decoder alone."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import silentread
from study import store
from study.data import splits
from study.decoders import crossval, models, network, sweeps
from study.decoders.analyses import ANALYSIS, Analysis, read_analysis, write_analysis
from study.decoders.jobs import Job, embedder, make_job
from study.decoders.workers import Workers
from study.evidence.verdict import verdict
from study.report import answer
from study.text import naming

CODE = store.code_digest("study/analysis.py", "study/decoders/crossval.py")
# The fields of Config that act on an analysis
SETTINGS = (
    *("rate_hz", "mains_hz", "zero_phase", "latency_s", "reference"),
    *("channels", "lock", "window_s", "baseline", "reject_uv"),
    *("llm", "layer", "hold_out"),
)


def _analyse(job: Job, folder: Path, key: str) -> Analysis:
    """Cross-validate, and leave the predictions and a decoder in `folder`."""
    runs = job.data.runs(job.config)
    folds = job.folds(runs)
    with naming(job.data.place):
        train, val = splits.sides(runs, folds, job.config)  # refuses what `fit` would
    config = replace(job.config, rate_hz=runs[0].rate_hz or job.config.rate_hz)
    presented = sum(len(run.words) for run in runs)
    folds = folds._replace(
        of_word=[fold for fold, run in zip(folds.of_word, runs, strict=True) if run.included.any()]
    )
    runs = [run for run in runs if run.included.any()]

    runs = embedder(job.data, job.machine).with_linear_targets(runs, runs, config)
    found = crossval.cross_validate(runs, folds, config)

    simulated = job.data.simulated
    replace(found.predictions, simulated=simulated).save(folder / network.PREDICTIONS)
    models.save_linear(folder / network.MODEL, found.decoder, config, simulated)
    return Analysis(
        scores=found.scores,
        verdict=verdict(found.scores),
        people=found.people,
        time_course=found.time_course,
        scalp=found.scalp,
        learning_curve=found.learning_curve,
        format=store.FORMAT,
        simulated=simulated,
        config=config,
        held_out=folds.held_out,
        folds=len(folds.numbers),
        presented=presented,
        included=len(found.predictions.words),
        hours=found.hours,
        validation_read_training_text=folds.held_out == "group"
        and silentread.shares_text(train, val),
        key=key,
    )


def analyse(data: str | Path, out: Path, jobs: int | None = None, **options: Any) -> Analysis:
    """The analysis in `out`, made unless it is there already. Nothing else is ever overwritten."""
    for name in options:
        if hasattr(silentread.Config, name) and name not in SETTINGS:
            raise ValueError(f"{name} is a setting of `fit`, and does not act on an analysis")
    job = replace(make_job(data, "quick", **options), every_fold=True)
    key = store.digest(job.key, CODE)
    out = out.resolve()
    with store.lock(job.data.cache / "analyses" / store.digest(str(out))):
        if (out / ANALYSIS).exists() and read_analysis(out / ANALYSIS).key == key:
            answer.write(read_analysis(out / ANALYSIS), out)
        elif out.exists() and (out.is_file() or any(out.glob("[!.]*"))):
            raise ValueError(
                f"{out} holds other files, or an analysis with other data, settings or code, and "
                "nothing is ever overwritten; choose another --out, or delete it"
            )
        else:
            with Workers(jobs, [job.config], job.machine) as pool:
                sweeps.filter_recordings(job, pool)
            with store.whole_folder(out) as folder:
                write_analysis(folder / ANALYSIS, _analyse(job, folder, key))
                answer.write(read_analysis(folder / ANALYSIS), folder)
    return read_analysis(out / ANALYSIS)
