"""Each of the paper's questions, with the fewest fits that answer it, and then the report."""

from __future__ import annotations

import shutil
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from silentread import Config
from study import store, text
from study.data import simulate
from study.decoders import devices, sweeps
from study.decoders.jobs import PRESETS, Job, cache_folder, make_job
from study.decoders.results import CELLS, CONTEXTUAL, NO_VISUAL, PLAIN, Cell, title
from study.decoders.sweeps import Task
from study.decoders.workers import Workers
from study.report import page

RUNS = 50
FEWEST_RUNS = 10
SIMULATOR = store.code_digest("study/data/simulate.py")


class Impostor(NamedTuple):
    name: str
    signal: str  # of the simulator
    cell: Cell


IMPOSTORS = (
    Impostor("only length", "length", PLAIN),
    Impostor("no signal", "none", PLAIN),
    Impostor("only the passage", "passage", CONTEXTUAL),
)


def in_cell(config: Config, cell: Cell) -> Config:
    return replace(config, layer=cell.layer, transformer=cell.transformer)


def variations(config: Config) -> list[Config]:
    """§3.4 to §3.6: the plain cell, with one setting changed at a time."""
    plain = in_cell(config, PLAIN)
    configs = [replace(plain, train_fraction=0.1), replace(plain, train_fraction=0.5)]
    if set(NO_VISUAL) <= set(config.channels):
        configs.append(replace(plain, channels=NO_VISUAL))
    configs += [replace(plain, window_s=0.7), replace(plain, window_s=0.9)]
    return [*configs, replace(plain, shift_s=0.1)]


def participant(signal: str, prose: Path | None, cache: Path, pool: Workers) -> Path:
    """A simulated data folder, made once for each text and signal."""
    texts = simulate.passages(prose)[:RUNS]
    if len(texts) < FEWEST_RUNS:
        raise ValueError(
            f"{prose} gives {len(texts)} runs of about 600 words; {FEWEST_RUNS} are needed"
        )
    path = cache / "simulated" / f"{signal}-{store.digest(texts, SIMULATOR)}"
    with store.lock(path):
        is_whole = len(list(path.glob("*.tsv"))) == len(texts) and all(
            zipfile.is_zipfile(table.with_suffix(".npz")) for table in path.glob("*.tsv")
        )
        if not is_whole:
            shutil.rmtree(path, ignore_errors=True)
            simulate.simulate(path, len(texts), signal, prose, each=pool.each)
    return path


def impostor_jobs(job: Job, prose: Path | None, pool: Workers) -> dict[str, Job]:
    found = {}
    for impostor in IMPOSTORS:
        data = replace(job.data, place=participant(impostor.signal, prose, job.data.cache, pool))
        config = in_cell(job.config, impostor.cell)
        found[f"{impostor.name}: {impostor.cell}"] = replace(
            job, data=data, config=config, experiment="impostor", study=job.data.key
        )
    return found


def longest_first(tasks: list[Task]) -> list[Task]:
    """So that workers finish together. One contextual fit leads, to embed for the others."""

    def cost(task: Task) -> float:
        config = task.job.config
        return config.window_s * config.train_fraction * (1.3 if config.transformer else 1)

    ordered = sorted(tasks, key=cost, reverse=True)
    contextual = [task for task in ordered if task.job.config.layer > 0]
    plain = [task for task in ordered if task.job.config.layer == 0]
    return [
        *contextual[:1],
        *plain[:3],
        *sorted([*contextual[1:], *plain[3:]], key=cost, reverse=True),
    ]


def reproduce(
    out: Path,
    data: Path | None,
    prose: Path | None,
    preset: str | None,
    jobs: int | None = None,
    **options: Any,
) -> int:
    """On `data`, or else on simulated participants who read `prose`. Returns the failed fits."""
    if data and prose:
        raise ValueError("--text is for the simulated participant, and --data replaces it")
    preset = preset or ("paper" if data else "quick")
    source = text.printable(data or "a simulated participant")
    print(f"The {preset} preset, on {source}.", flush=True)

    sizes = {name: options[name] for name in ("width", "batch_runs", "rate_hz") if name in options}
    largest = replace(PRESETS[preset], window_s=0.9, **sizes)
    machine = devices.choose(options.get("device"), options.get("precision", "auto"))
    with Workers(jobs, [largest] * len(CELLS), machine) as pool:
        place = data or participant("word", prose, cache_folder(options.get("cache")), pool)
        job = make_job(place, preset, **options)
        sweeps.filter_recordings(job, pool)
        job.sides()  # bad data, or a model that cannot be had, get one line and not thirteen

        cells = [in_cell(job.config, cell) for cell in CELLS]
        configs = [*cells, *variations(job.config)]
        every = {title(config, job.config): replace(job, config=config) for config in configs}
        if not data:
            every |= impostor_jobs(job, prose, pool)
        todo = list(sweeps.unfinished(every, out).values())
        if todo:
            print(f"{len(todo)} fits to do: {sweeps.estimate(todo, pool)}.", flush=True)
        tasks = [
            Task(name, one, sweeps.folder(out, one), one.data is job.data and one.config in cells)
            for name, one in every.items()
        ]
        results, failed = sweeps.run_all(longest_first(tasks), pool)
    if results:
        results.sort(key=lambda result: list(every).index(result.title))
        print(f"\n{page.for_terminal(results)}\n")
        print(f"Wrote {text.printable(page.write(out))}")
    return failed
