"""Each of the paper's questions, with the fewest fits that answer it, and then the report."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from study import cache, report, simulate, sweeps, tables, text
from study.fits import Job

RUNS, FEWEST_RUNS = 50, 10
CELLS: list[dict[str, Any]] = [
    {"layer": k, "transformer": tf} for k in (0, 20) for tf in (False, True)
]
VARIATIONS: list[dict[str, Any]] = [  # each changes one setting of the first cell
    {"train_fraction": 0.1},
    {"train_fraction": 0.5},
    {"channels": sweeps.NO_VISUAL},
    {"window_s": 0.7},
    {"window_s": 0.9},
    {"shift_s": 0.1},
]
IMPOSTORS = {
    "length": ("only length", CELLS[0]),
    "none": ("no signal", CELLS[0]),
    "passage": ("only the passage", CELLS[3]),
}


def participant(signal: str, prose: Path | None, folder: Path) -> Path:
    """A simulated data folder, made once for each text and signal."""
    texts = simulate.passages(prose)[:RUNS]
    if len(texts) < FEWEST_RUNS:
        raise ValueError(
            f"{prose} gives {len(texts)} runs of about 600 words; {FEWEST_RUNS} are needed"
        )
    path = (
        folder
        / "simulated"
        / f"{signal}-{cache.digest(texts, cache.code_digest('study/simulate'))}"
    )
    with cache.lock(path):
        if not path.exists():
            simulate.simulate(path, len(texts), signal, prose)
    return path


def show(*sections: str) -> None:
    for section in sections:
        print("\n" + section.removeprefix("### ").replace("**", "").replace("\\_", "_"), flush=True)
    print()


def reproduce(job: Job, out: Path, prose: Path | None, with_impostors: bool) -> int:
    """Returns how many fits failed."""

    def jobs(changes: list[dict[str, Any]]) -> dict[str, Job]:
        configs = [replace(job.config, **change) for change in changes]
        return {sweeps.title(c, job.config): replace(job, config=c) for c in configs}

    usable = [v for v in VARIATIONS if set(v.get("channels", ())) <= set(job.config.channels)]
    cells, variations = jobs(CELLS), jobs([CELLS[0] | change for change in usable])
    if todo := sweeps.unfinished(cells | variations, out):
        print(f"{len(todo)} fits to do: {sweeps.estimate(list(todo.values()))}.", flush=True)
        next(iter(todo.values())).runs()  # bad data get one line, not one for each fit

    results, failed = sweeps.run_all(cells, out, keep=True)
    if results:
        show(*(tables.grouped(f"Table {n}", results) for n in (1, 2, 3)), tables.controls(results))
    more, also_failed = sweeps.run_all(variations, out, keep=False)
    results, failed = results + more, failed + also_failed
    for signal, (name, cell) in IMPOSTORS.items() if with_impostors else ():
        data = replace(job.data, place=participant(signal, prose, job.data.cache))
        config = replace(job.config, **cell)
        impostor = replace(job, data=data, config=config, experiment="impostor", study=job.data.key)
        more, also_failed = sweeps.run_all(
            {f"{name}: {sweeps.title(config, config)}": impostor}, out, keep=False
        )
        results, failed = results + more, failed + also_failed
    if results:
        show(
            *[tables.impostors(results)] * with_impostors,
            report.about(results),
            report.claim_list(results),
        )
        print(f"Wrote {text.printable(report.write(out))}")
    return failed
