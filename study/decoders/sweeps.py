"""The grids of S3, and running many fits: skip what is done, and go on past a failure."""

from __future__ import annotations

import csv
import io
import itertools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from silentread import CHANNELS, SAME_ISI_S, Config
from study import cache, fits, machine, text
from study.fits import Job, Result

NO_VISUAL = tuple(name for name in CHANNELS if name not in ("O1", "O2", "T5", "T6"))
FULL, CUT = "all 19", "no O1/O2/T5/T6"  # the two channel sets, in words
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
    for name, levels in given.items():  # a level that only one arm has picks that arm
        picked = [{**arm, name: tuple(x for x in arm.get(name, ()) if x in levels)} for arm in arms]
        if {x for arm in picked for x in arm[name]} == set(levels):
            arms = [arm for arm in picked if arm[name]]
        else:
            arms = [{**arm, name: tuple(levels)} for arm in arms]
    rows = (zip(arm, row, strict=True) for arm in arms for row in itertools.product(*arm.values()))
    return list(dict.fromkeys(replace(base, **dict(row)) for row in rows))


def level(config: Mapping[str, Any], factor: str) -> str:
    """A setting's value in words. A "cell" is the layer and the transformer together."""
    if factor == "cell":
        return f"L{config['layer']}, {'TF' if config['transformer'] else 'no TF'}"
    value = config[factor]
    if factor == "channels":
        named = {CHANNELS: FULL, NO_VISUAL: CUT}
        return named.get(tuple(value), text.printable(" ".join(value)))
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:g}"
    return "both" if value is None else text.printable(value)


def title(config: Config, base: Config) -> str:
    """A fit's cell, and whatever else sets it apart from `base`."""
    own, usual = asdict(config), asdict(base)
    changed = [k for k in own if own[k] != usual[k] and k not in ("layer", "transformer")]
    return ", ".join([level(own, "cell"), *(f"{k} {level(own, k)}" for k in changed)])


def folder(out: Path, job: Job) -> Path:
    """Named by the job's key, so that changed data or settings never find an old result."""
    cell = f"L{job.config.layer}{'-TF' * job.config.transformer}"
    return out / job.experiment / f"{cell}-{job.key}"


def unfinished(jobs: Mapping[str, Job], out: Path) -> dict[str, Job]:
    return {k: job for k, job in jobs.items() if not (folder(out, job) / "result.json").exists()}


def run_all(jobs: Mapping[str, Job], out: Path, keep: bool) -> tuple[list[Result], int]:
    """The results of jobs by title, and how many failed."""
    results, failed = [], 0
    for name, job in jobs.items():
        try:
            result, new = fits.run(job, folder(out, job), keep, name)
        except Exception as error:  # out of memory, say: the other fits may be fine
            print(
                f"failed  {name}: {text.printable(error) or type(error).__name__}", file=sys.stderr
            )
            failed += 1
            continue
        results.append(result)
        gain = f"within-run {result['within_run']:.1f} pp" + ", simulated" * result["simulated"]
        print(f"{'fitted' if new else 'reused'}  {name}: {gain}", flush=True)
    return results, failed


def estimate(jobs: Sequence[Job]) -> str:
    """How long the jobs will take. It reads the words, and filters and embeds nothing."""
    tables = [jobs[0].data.words(pair) for pair in jobs[0].data.pairs]

    def words(isi_s: float | None) -> int:
        if isi_s is None:
            return sum(len(table.word) for table in tables)
        return sum(
            int(np.sum(np.abs(t.isi - isi_s) < SAME_ISI_S)) for t in tables if t.isi is not None
        )

    return machine.estimate([(j.config, words(j.config.isi_s)) for j in jobs], jobs[0].machine)


def find_results(out: Path) -> dict[Path, Result]:
    return {path.parent: fits.read_result(path) for path in sorted(out.rglob("result.json"))}


def gather(out: Path) -> Path:
    """Every result below `out`, a row each, in results.csv."""
    with cache.lock(path := out / "results.csv"):
        rows = []
        for place, result in find_results(out).items():
            row = {"folder": place.relative_to(out).as_posix(), **result["config"], **result}
            row |= {f"linear_{key}": value for key, value in result["linear"].items()}
            row["channels"] = " ".join(row["channels"])
            flat = {k: x for k, x in row.items() if not isinstance(x, list | dict)}
            rows.append({k: text.cell(x) if isinstance(x, str) else x for k, x in flat.items()})
        buffer = io.StringIO()
        writer = csv.DictWriter(buffer, list({key: None for row in rows for key in row}))
        writer.writeheader()
        writer.writerows(rows)
        cache.write_text(path, buffer.getvalue())
    return path


def prepare(jobs: Sequence[Job]) -> None:
    """Filter and embed all that the jobs need, and refuse bad data before any training."""
    needs: dict[tuple, Job] = {}
    for job in sorted(jobs, key=lambda job: job.config.window_s):
        c = job.config
        others = frozenset(c.channels) - set(CHANNELS)
        needs.setdefault((c.rate_hz, c.mains_hz, c.zero_phase, others, c.llm, c.layer), job)
    for job in needs.values():  # with the loosest settings, so that every run gets its targets
        loose = replace(job.config, isi_s=None, train_fraction=1.0, lock="onset", shift_s=0.0)
        replace(job, config=replace(loose, baseline=False)).runs()


def sweep(jobs: Mapping[str, Job], out: Path, keep: bool, dry_run: bool, prepare_only: bool) -> int:
    """Run this worker's share of a sweep. Returns how many fits failed."""
    todo = unfinished(jobs, out)
    if dry_run:
        print("\n".join(f"{'to do' if name in todo else 'done '}  {name}" for name in jobs))
        cost = f": {estimate(list(todo.values()))}" if todo else ""
        print(f"{len(jobs)} fits, {len(todo)} to do{cost}.")
        return 0
    prepare(list((jobs if prepare_only else todo).values()))
    if prepare_only:
        print(f"Signals and targets for {len(jobs)} fits are in the cache.")
        return 0
    worker, workers = machine.share()
    _, failed = run_all(dict(list(jobs.items())[worker::workers]), out, keep)
    left = f"{len(unfinished(jobs, out))} of {len(jobs)} fits are unfinished"
    print(f"Worker {worker + 1} of {workers} is done; {left}. See {text.printable(gather(out))}")
    return failed
