"""Each of the paper's questions, with the fewest fits that answer it, and then the report."""

import shutil
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from silentread import Config
from study import store, text
from study.data import folder, simulate
from study.decoders import fit, machine, sweep
from study.decoders.jobs import PRESETS, Job, cache_folder, make_job
from study.decoders.results import CELLS, CONTEXTUAL, NO_VISUAL, PLAIN
from study.decoders.workers import Workers
from study.report import page
from study.text import Refusal

RUNS = 50
FEWEST_RUNS = 10
IMPOSTORS = (  # the name, the simulator's signal, and the network
    ("only length", "length", PLAIN),
    ("no signal", "none", PLAIN),
    ("only the passage", "passage", CONTEXTUAL),
)


def variations(config: Config) -> list[Config]:
    """§3.4 to §3.6: one setting changed at a time, in the plain cell and in the contextual one."""
    plain, contextual = (replace(config, **cell._asdict()) for cell in (PLAIN, CONTEXTUAL))
    configs = []
    for own in (plain, contextual):
        configs += [replace(own, train_fraction=0.1), replace(own, train_fraction=0.5)]
        if set(NO_VISUAL) < set(config.channels):
            configs.append(replace(own, channels=NO_VISUAL))
    configs += [replace(plain, window_s=0.7), replace(plain, window_s=0.9)]
    return [*configs, replace(plain, shift_s=0.1)]


def participant(signal: str, prose: Path | None, cache: Path, pool: Workers) -> Path:
    """A simulated data folder, made once for each text and signal."""
    texts = simulate.passages(prose)[:RUNS]
    if len(texts) < FEWEST_RUNS:
        raise Refusal(
            f"{prose} gives {len(texts)} runs of about 600 words; {FEWEST_RUNS} are needed"
        )
    path = cache / "simulated" / f"{signal}-{store.digest(texts, folder.CODE)}"
    with store.lock(path):
        whole = [
            table for table in path.glob("*.tsv") if zipfile.is_zipfile(table.with_suffix(".npz"))
        ]
        if len(whole) != len(texts):
            shutil.rmtree(path, ignore_errors=True)
            simulate.simulate(path, len(texts), signal, prose, each=pool.each)
    return path


def longest_first(jobs: list[Job]) -> list[Job]:
    """So that workers finish together. One contextual fit leads, to embed for the others."""

    def cost(job: Job) -> float:
        config = job.config
        return config.window_s * config.train_fraction * (1.3 if config.transformer else 1)

    ordered = sorted(jobs, key=cost, reverse=True)
    leading = [job for job in ordered if job.config.layer > 0][:1]
    leading += [job for job in ordered if job.config.layer == 0][:3]
    return leading + [job for job in ordered if job not in leading]


def reproduce(
    out: Path,
    data: Path | None = None,
    prose: Path | None = None,
    preset: str | None = None,
    jobs: int | None = None,
    **options: Any,
) -> int:
    """On `data`, or else on simulated participants who read `prose`. Returns the failed fits."""
    if data and prose:
        raise Refusal("--text is for the simulated participant, and --data replaces it")
    preset = preset or ("paper" if data else "quick")
    source = text.printable(data or "a simulated participant")
    print(f"The {preset} preset, on {source}.", flush=True)

    sizes = {name: options[name] for name in ("width", "batch_runs", "rate_hz") if name in options}
    largest = replace(PRESETS[preset], window_s=0.9, **sizes)
    cache = cache_folder(options.get("cache"))
    with Workers(jobs, [largest] * len(CELLS), machine.choose(options.get("device"))) as pool:
        base = make_job(data or participant("word", prose, cache, pool), preset, **options)
        base = replace(base, experiment="reproduce")
        sweep.prepare([base], pool)  # bad data, or a model that cannot be had, get a single line

        todo = [base.varied(replace(base.config, **cell._asdict())) for cell in CELLS]
        todo += [base.varied(config, keep_model=False) for config in variations(base.config)]
        for name, signal, cell in () if data else IMPOSTORS:
            impostor = replace(
                base,
                data=replace(base.data, place=participant(signal, prose, cache, pool)),
                config=replace(base.config, **cell._asdict()),
                title=f"{name}: {cell}",
                keep_model=False,
                experiment="impostor",
                beside=base.data.key,
            )
            todo.append(impostor)
        todo = [job.filed_in(out) for job in todo]
        print(sweep.estimate(todo, pool), flush=True)
        failed = sweep.run_all(longest_first(todo), pool)
    results = [result for result in map(fit.finished, todo) if result]
    if results:
        print(f"\n{page.for_terminal(results)}\n")
        print(f"Wrote {text.printable(page.write(out))}")
    return failed
