"""The grids of S3, and running many fits: skip what is done, and go on past a failure."""

from __future__ import annotations

import csv
import io
import itertools
import sys
import traceback
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from silentread import CHANNELS, SAME_ISI_S, Config
from study import store, text
from study.data.folder import Filtering
from study.data.pairs import words_of
from study.decoders import devices, network, results, timing
from study.decoders.jobs import Job, make_job, setting
from study.decoders.results import NO_VISUAL, Result, find_results
from study.decoders.workers import Workers

WORTH_WORKERS_BYTES = 200e6  # of recordings to filter
Jobs = Mapping[str, Job]  # by title
BOTH = (False, True)
TENTHS = tuple(k / 10 for k in range(1, 11))
GRIDS: dict[int, list[dict[str, tuple]]] = {  # each arm is fully crossed
    1: [  # Table S2
        {
            "layer": (0, 20),
            "lock": ("onset", "offset", "centre"),
            "isi_s": (0.0, 0.1, None),
            "transformer": BOTH,
            "baseline": BOTH,
            "shift_s": (0.0, 0.1),
            "mask_negatives": BOTH,
            "learn_temperature": BOTH,
        }
    ],
    2: [
        {"layer": (0,), "transformer": (False,), "train_fraction": TENTHS},
        {"layer": (20,), "transformer": (True,), "train_fraction": TENTHS},
    ],
    3: [  # Table S3
        {
            "layer": (0, 20),
            "window_s": (0.5, 0.7, 0.9),
            "shift_s": (0.0, 0.05),
            "channels": (CHANNELS, NO_VISUAL),
            "transformer": BOTH,
            "batch_runs": (4, 8),
            "lr": (1e-4, 1e-5),
        }
    ],
}
FACTORS = tuple(dict.fromkeys(name for arms in GRIDS.values() for arm in arms for name in arm))


def grid(sweep: int, base: Config, given: Mapping[str, Sequence[Any]]) -> list[Config]:
    """A sweep's fits. `given` replaces a factor's levels, or crosses another setting."""
    arms = GRIDS[sweep]
    for name, levels in given.items():
        own_levels = [tuple(x for x in arm.get(name, ()) if x in levels) for arm in arms]
        if set().union(*own_levels) == set(levels):  # a level that only one arm has picks that arm
            arms = [arm | {name: own} for arm, own in zip(arms, own_levels, strict=True) if own]
        else:
            arms = [arm | {name: tuple(levels)} for arm in arms]
    configs = [
        replace(base, **dict(zip(arm, row, strict=True)))
        for arm in arms
        for row in itertools.product(*arm.values())
    ]
    return list(dict.fromkeys(configs))


def make_jobs(sweep: int, place: Path, **options: Any) -> Jobs:
    """A sweep's jobs. Each option that is a setting is a list of its levels."""
    given = {f.name: options.pop(f.name) for f in fields(Config) if f.name in options}
    fixed = {name: levels[0] for name, levels in given.items() if len(levels) == 1}
    job = make_job(place, **options, **fixed)
    job = replace(job, data=replace(job.data, latency_given="latency_s" in given))
    levels = {
        name: [setting(name, x, job.data, job.config.reference) for x in given[name]]
        for name in given
    }
    return {
        results.title(config, job.config): replace(job, config=config, experiment=f"sweep{sweep}")
        for config in grid(sweep, job.config, levels)
    }


def folder(out: Path, job: Job) -> Path:
    """Named by the job's key, so that changed data or settings never find an old result."""
    cell = f"L{job.config.layer}-TF" if job.config.transformer else f"L{job.config.layer}"
    return out / job.experiment / f"{cell}-{job.key}"


def unfinished(jobs: Jobs, out: Path) -> dict[str, Job]:
    return {title: job for title, job in jobs.items() if not network.is_finished(folder(out, job))}


class Task(NamedTuple):
    title: str
    job: Job
    folder: Path
    keep_model: bool


def _attempt(task: Task) -> tuple[Result | None, str]:
    """A fit's result and its line. One may fail, as for want of memory, while the others go on."""
    try:
        result, is_new = network.run(task.job, task.folder, task.keep_model, task.title)
    except Exception as error:
        cause = text.one_line(error) or traceback.format_exc().rstrip()
        return None, f"failed  {task.title}: {cause}"
    status = "fitted" if is_new else "reused"
    origin = ", simulated" if result.simulated else ""
    gain = result.scores["within_run"]
    return result, f"{status}  {task.title}: {result.verdict}, within-run {gain:.1f} pp{origin}"


def run_all(tasks: Sequence[Task], pool: Workers) -> tuple[list[Result], int]:
    """The tasks' results, in no fixed order, and how many failed."""
    todo = [task for task in tasks if not network.is_finished(task.folder)]
    titles = {task.title for task in todo}
    outcomes: Iterable[tuple[Result | None, str]] = map(_attempt, todo)
    if pool.trains:
        epochs = sum(task.job.config.epochs for task in todo)
        outcomes = pool.each(_attempt, todo, "epochs of all fits", ticks=epochs)
    reused = map(_attempt, [task for task in tasks if task.title not in titles])
    done = []
    for result, line in itertools.chain(reused, outcomes):
        tqdm.write(line, sys.stdout if result else sys.stderr)
        sys.stdout.flush()
        if result:
            done.append(result)
    return done, len(tasks) - len(done)


def estimate(jobs: Sequence[Job], pool: Workers) -> str:
    """How long the jobs will take. It reads the words, and filters and embeds nothing."""
    data = jobs[0].data
    tables = [words_of(pair, data.reading) for pair in data.pairs]

    def words(isi_s: float | None) -> int:
        if isi_s is None:
            return sum(len(table.word) for table in tables)
        timed = [table.isi for table in tables if table.isi is not None]
        return sum(int(np.sum(np.abs(isi - isi_s) < SAME_ISI_S)) for isi in timed)

    fits = [(job.config, words(job.config.isi_s)) for job in jobs]
    return timing.estimate(fits, jobs[0].machine, pool.count if pool.trains else 1)


def gather(out: Path) -> Path:
    """Every result below `out`, a row each, in results.csv."""
    path = out / "results.csv"
    with store.lock(path):
        rows = []
        for place, result in find_results(out).items():
            row = {"folder": place.relative_to(out).as_posix(), **asdict(result.config)}
            row["channels"] = " ".join(result.config.channels)
            row |= result.scores
            row |= {key: x for key, x in vars(result).items() if isinstance(x, str | int | float)}
            row |= {f"linear_{key}": x for key, x in result.linear.items()}
            rows.append({key: text.cell(x) if isinstance(x, str) else x for key, x in row.items()})
        buffer = io.StringIO()
        writer = csv.DictWriter(buffer, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows(rows)
        store.write_text(path, buffer.getvalue())
    return path


def filter_recordings(job: Job, pool: Workers) -> None:
    """Side by side, where that is worth starting the workers. Otherwise `Data.runs` does it."""
    todo = [one for one in job.data.filterings(job.config) if not one.path.exists()]
    size = sum(stamp[0] for one in todo for stamp in one.source.stamps.values())
    if len(todo) > 1 and size > WORTH_WORKERS_BYTES:
        list(pool.each(Filtering.fill, todo, "filtering"))


def prepare(jobs: Sequence[Job], pool: Workers) -> None:
    """Filter and embed all that the jobs need, and refuse bad data before any training."""
    needs: dict[tuple, Job] = {}
    for job in sorted(jobs, key=lambda job: job.config.window_s):
        c = job.config
        others = frozenset(c.channels) - set(CHANNELS)
        signal = c.rate_hz, c.mains_hz, c.zero_phase, c.reference, others
        # With the loosest settings, so that every run gets its targets.
        loose = replace(
            c, isi_s=None, train_fraction=1.0, lock="onset", shift_s=0.0, baseline=False
        )
        needs.setdefault((*signal, c.llm, c.layer), replace(job, config=loose))
    for job in needs.values():
        filter_recordings(job, pool)
    for job in needs.values():
        job.sides()  # here, since one layer is most of the work, and this process has every core


def list_jobs(jobs: Jobs, out: Path, pool: Workers) -> None:
    todo = unfinished(jobs, out)
    for title in jobs:
        print(f"{'to do' if title in todo else 'done '}  {title}")
    cost = f": {estimate(list(todo.values()), pool)}" if todo else ""
    print(f"{len(jobs)} fits, {len(todo)} to do{cost}.")


def sweep(jobs: Jobs, out: Path, keep_models: bool, pool: Workers) -> int:
    """Run this worker's share of a sweep. Returns how many fits failed."""
    prepare(list(unfinished(jobs, out).values()), pool)
    worker, workers = devices.share()
    own = dict(list(jobs.items())[worker::workers])
    tasks = [Task(title, job, folder(out, job), keep_models) for title, job in own.items()]
    _, failed = run_all(tasks, pool)
    if keep_models:
        done = [job for job in own.values() if (folder(out, job) / network.RESULT).exists()]
        without = sum(not (folder(out, job) / network.MODEL).exists() for job in done)
        if without:
            print(
                f"No model was kept for {text.count(without, 'finished fit')}. To fit one again, "
                "delete its folder or choose another --out."
            )
    left = f"{len(unfinished(jobs, out))} of {len(jobs)} fits are unfinished"
    print(
        f"Worker {worker + 1} of {workers} is done; {left}. See {text.printable(gather(out))}",
        flush=True,
    )
    return failed
