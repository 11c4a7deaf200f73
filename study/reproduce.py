"""Each of the paper's questions, with the fewest fits that answer it, and then the report."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from silentread import Config
from study import store, text
from study.data import simulate
from study.decoders import jobs, sweeps
from study.decoders.jobs import Job
from study.decoders.results import CELLS, CONTEXTUAL, NO_VISUAL, PLAIN, Cell, title
from study.report import page, tables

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


def participant(signal: str, prose: Path | None, cache: Path) -> Path:
    """A simulated data folder, made once for each text and signal."""
    texts = simulate.passages(prose)[:RUNS]
    if len(texts) < FEWEST_RUNS:
        raise ValueError(
            f"{prose} gives {len(texts)} runs of about 600 words; {FEWEST_RUNS} are needed"
        )
    path = cache / "simulated" / f"{signal}-{store.digest(texts, SIMULATOR)}"
    with store.lock(path):
        if not path.exists():
            simulate.simulate(path, len(texts), signal, prose)
    return path


def impostor_jobs(job: Job, prose: Path | None) -> dict[str, Job]:
    found = {}
    for impostor in IMPOSTORS:
        data = replace(job.data, place=participant(impostor.signal, prose, job.data.cache))
        config = in_cell(job.config, impostor.cell)
        found[f"{impostor.name}: {impostor.cell}"] = replace(
            job, data=data, config=config, experiment="impostor", study=job.data.key
        )
    return found


def show(*sections: str) -> None:
    """Parts of the report, without their Markdown."""
    for section in sections:
        print("\n" + section.removeprefix("### ").replace("**", "").replace("\\_", "_"), flush=True)
    print()


def reproduce(
    out: Path, data: Path | None, prose: Path | None, preset: str | None, **options: Any
) -> int:
    """On `data`, or else on simulated participants who read `prose`. Returns the failed fits."""
    if data and prose:
        raise ValueError("--text is for the simulated participant, and --data replaces it")
    preset = preset or ("paper" if data else "quick")
    source = text.printable(data or "a simulated participant")
    print(f"The {preset} preset, on {source}.", flush=True)
    place = data or participant("word", prose, jobs.cache_folder(options.get("cache")))
    job = jobs.make_job(place, preset, **options)

    def by_title(configs: list[Config]) -> dict[str, Job]:
        return {title(config, job.config): replace(job, config=config) for config in configs}

    cells = by_title([in_cell(job.config, cell) for cell in CELLS])
    others = by_title(variations(job.config))
    todo = list(sweeps.unfinished(cells | others, out).values())
    if todo:
        print(f"{len(todo)} fits to do: {sweeps.estimate(todo)}.", flush=True)
        todo[0].sides()  # bad data get one line, not one for each fit

    results, failed = sweeps.run_all(cells, out, keep_models=True)
    if results:
        show(*(tables.grouped(f"Table {n}", results) for n in (1, 2, 3)), tables.controls(results))
    if not data:
        others |= impostor_jobs(job, prose)
    more, also_failed = sweeps.run_all(others, out, keep_models=False)
    results += more
    if results:
        if not data:
            show(tables.impostors(results))
        show(page.about(results), page.claim_list(results))
        print(f"Wrote {text.printable(page.write(out))}")
    return failed + also_failed
