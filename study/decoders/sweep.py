"""The grids of S3, and running many fits: skip what is done, and go on past a failure."""

import itertools
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

import eval as metrics
import silentread
from silentread import CHANNELS, SAME_ISI_S, Config, Run
from study import text
from study.data.pairs import words_of
from study.decoders import fast, machine
from study.decoders.fit import finished, fit_once
from study.decoders.jobs import Job, make_job, setting
from study.decoders.results import MODEL, NO_VISUAL, gather
from study.decoders.workers import Workers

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
# The settings in which the fits of one study may differ. The first two are its cell.
VARIED: tuple[str, ...] = (
    "layer",
    "transformer",
    "lock",
    "isi_s",
    "baseline",
    "shift_s",
    "mask_negatives",
)
VARIED += ("learn_temperature", "train_fraction", "window_s", "channels", "batch_runs", "lr")
VARIED += ("seed", "fold")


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


def make_jobs(sweep: int, place: Path, out: Path, **options: Any) -> list[Job]:
    """A sweep's jobs. Each option that is a setting is a list of its levels."""
    given = {f.name: options.pop(f.name) for f in fields(Config) if f.name in options}
    fixed = {name: levels[0] for name, levels in given.items() if len(levels) == 1}
    job = make_job(place, **options, **fixed)
    job = replace(job, data=replace(job.data, latency_given="latency_s" in given))
    levels = {
        name: [setting(name, x, job.data, job.config.reference) for x in given[name]]
        for name in given
    }
    configs = grid(sweep, job.config, levels)
    return [job.varied(config, experiment=f"sweep{sweep}").filed_in(out) for config in configs]


def _attempt(job: Job) -> tuple[bool, str]:
    """Whether a fit succeeds, and its line. One may fail while the others go on."""
    try:
        result, is_new = fit_once(job)
    except Exception as error:
        return False, f"failed  {job.title}: {text.one_line(error) or traceback.format_exc()}"
    scores = result.scores
    origin = ", simulated" if result.simulated else ""
    outcome = f"{scores['verdict']}, within-run {scores['within_run']:.1f} pp{origin}"
    return True, f"{'fitted' if is_new else 'reused'}  {job.title}: {outcome}"


def run_all(jobs: Sequence[Job], pool: Workers) -> int:
    """Returns how many fits failed."""
    done = {job.folder: job for job in jobs if finished(job)}
    todo = [job for job in jobs if job.folder not in done]
    failed = 0
    for worked, line in itertools.chain(
        map(_attempt, done.values()), pool.each_fit(_attempt, todo)
    ):
        tqdm.write(line, sys.stdout if worked else sys.stderr)
        sys.stdout.flush()
        failed += not worked
    return failed


def noise_run(config: Config, target_dim: int = 576) -> Run:
    """In the shape of the paper's runs: 600 words, of which 550 are trials."""
    rng = np.random.default_rng(0)
    gap = round(0.55 * config.rate_hz)
    onsets = gap * np.arange(15, 615)
    return Run(
        eeg=10 * rng.standard_normal((len(config.channels), 630 * gap), np.float32),
        onsets=onsets,
        words=[f"word{i % 250}" for i in range(600)],
        targets=rng.standard_normal((600, target_dim), np.float32),
        offsets=onsets + gap,
        excluded=np.arange(600) % 12 == 5,
        channels=config.channels,
    )


def _epoch_s(job: Job) -> float:
    """What an epoch takes for each word and second of its window, from a short fit on noise."""
    config = replace(job.config, epochs=2)
    run = noise_run(config)
    ends_s = []
    silentread.fit(
        [run] * 4,
        [run],
        config,
        metrics.score_by_run,
        device=job.machine.device,
        dtype=job.machine.dtype,
        speed_up=fast.attach,
        on_epoch=lambda _: ends_s.append(time.perf_counter()),
    )
    return (ends_s[1] - ends_s[0]) / (5 * len(run.words) * config.window_s)


def estimate(jobs: Sequence[Job], pool: Workers) -> str:
    """How long the unfinished jobs will take. It reads the words, and filters nothing."""
    todo = [job for job in jobs if not finished(job)]
    counts = f"{len(jobs)} fits, {len(todo)} to do"
    if not todo:
        return f"{counts}."
    side_by_side = min(pool.count, len(todo)) if pool.trains else 1
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // side_by_side))
    try:
        samples = {job.config.transformer: job for job in todo}
        epoch_s = {transformer: _epoch_s(job) for transformer, job in samples.items()}
    finally:
        torch.set_num_threads(threads)

    data = jobs[0].data
    tables = [words_of(pair, data.reading) for pair in data.pairs]
    isi_s = np.concatenate([[np.nan] * len(x.word) if x.isi is None else x.isi for x in tables])
    total_s = 0.0
    for config in (job.config for job in todo):
        words = len(isi_s) if config.isi_s is None else sum(abs(isi_s - config.isi_s) < SAME_ISI_S)
        amount = config.epochs * words * config.window_s * config.train_fraction
        total_s += amount * epoch_s[config.transformer] / side_by_side
    duration = timedelta(seconds=round(total_s))
    return f"{counts}: about {duration} of training on {jobs[0].machine}, plus preparation."


def prepare(jobs: Sequence[Job], pool: Workers) -> None:
    """Filter and embed all that the jobs need, and refuse bad data before any training."""
    needs: dict[tuple, Job] = {}
    for job in sorted(jobs, key=lambda job: job.config.window_s):
        signal = job.data.filtered_path(job.data.sources[0], job.config)
        needs.setdefault((signal, job.config.llm, job.config.layer), job)
    for job in needs.values():
        pool.filter(job)
        study, _, config = job.load()
        job.embedder.with_targets(study.runs, config)  # here, where it has every core
        job.embedder.linear_targets(study.runs, config)


def command(
    number: int,
    data: Path,
    out: Path,
    dry_run: bool = False,
    prepare_only: bool = False,
    keep_models: bool = False,
    jobs: int | None = None,
    **options: Any,
) -> int:
    """Run this worker's share of a sweep. Returns how many fits failed."""
    every = [
        replace(job, keep_model=keep_models) for job in make_jobs(number, data, out, **options)
    ]
    print(f"Sweep {number} under the {every[0].preset} preset.", flush=True)
    worker, workers = machine.share()
    with Workers(jobs, [job.config for job in every], every[0].machine, workers > 1) as pool:
        if dry_run:
            for job in every:
                print(f"{'done ' if finished(job) else 'to do'}  {job.title}")
            print(estimate(every, pool))
            return 0
        if prepare_only:
            prepare(every, pool)
            print(f"Signals and targets for {len(every)} fits are in the cache.")
            return 0
        with machine.leaving_together():
            prepare([job for job in every if not finished(job)], pool)
            failed = run_all(every[worker::workers], pool)
            gather(out)

    done = [job for job in every if finished(job)]
    without = sum(not (job.folder / MODEL).exists() for job in done)
    if keep_models and without:
        print(
            f"No model was kept for {text.count(without, 'finished fit')}; delete one to refit it."
        )
    print(
        f"Worker {worker + 1} of {workers} is done; {len(every) - len(done)} of {len(every)} fits "
        f"are unfinished. See {text.printable(out / 'results.csv')}"
    )
    return failed
