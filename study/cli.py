"""The `silentread` command. Heavy imports wait for a subcommand, so that --help is instant."""

from __future__ import annotations

import argparse
import csv
import os
import platform
import sys
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from study.text import printable

if TYPE_CHECKING:
    from study.fits import Job
    from study.recordings import Data

Args = argparse.Namespace
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "silentread"
# Page faults on fresh tensors cost more than the arithmetic, so glibc is told to keep and reuse
# freed memory. Its caches of small blocks go too: they stop freed tensors from merging.
ALLOCATOR = ":".join(
    f"glibc.malloc.{setting}"
    for setting in ("mmap_max=0", f"trim_threshold={2**40}", "tcache_count=0", "mxfast=0")
)
ARGUMENTS: dict[str, dict[str, Any]] = {
    "data": dict(type=Path, help="a data folder"),
    "folder": dict(type=Path, help="a folder that fit, sweep or reproduce wrote"),
    "recording": dict(type=Path, help="a recording, with its words file beside it if it has one"),
    "predictions": dict(type=Path, help="an npz file with pred, target, words and run"),
    "file": dict(type=Path, help="the CSV file to create"),
    "number": dict(type=int, choices=(1, 2, 3), help="which sweep of S3"),
    "--data": dict(type=Path, help="a data folder, in place of the simulated participant"),
    "--out": dict(type=Path, default=Path("results"), help="where results go (default: results)"),
    "--preset": dict(
        choices=("paper", "quick"),
        help="the paper's model with Llama-3.1-8B (the default on your data), or a narrow one "
        "with SmolLM2-135M (the default on the simulator)",
    ),
    "--text": dict(type=Path, help="what the simulated participant reads (default: ten stories)"),
    "--runs": dict(type=int, default=50, help="runs of about 600 words (default: 50)"),
    "--signal": dict(
        choices=("word", "length", "passage", "none"),
        default="word",
        help="what the simulated EEG carries (default: word, which includes the others)",
    ),
    "--seed": dict(type=int, default=0, help="seed of the timing and the noise (default: 0)"),
    "--cache": dict(type=Path, default=CACHE, help="where caches go (default: your cache folder)"),
    "--word-column": dict(default="word", help="the column that holds the words (default: word)"),
    "--where": dict(
        action="append", default=[], metavar="COLUMN=VALUE", help="keep only such rows"
    ),
    "--device": dict(help="cpu, cuda or cuda:N (default: cuda if present)"),
    "--precision": dict(
        choices=("auto", "float32", "bfloat16"),
        default="auto",
        help="of the forward pass (default: bfloat16 where the hardware has it)",
    ),
    "--dry-run": dict(action="store_true", help="list the fits and estimate the time"),
    "--prepare": dict(action="store_true", help="only filter and embed, for all the fits"),
    "--keep-models": dict(action="store_true", help="also keep each model and its predictions"),
    "--words": dict(type=Path, help="a text file of candidate words (layer-0 fits only)"),
    "--json": dict(action="store_true", help="print every score as JSON"),
    "--port": dict(required=True, help="the headset's serial port, such as COM4 or /dev/ttyUSB0"),
    "--library": dict(type=Path, required=True, help="the vendor's libDSI file"),
    "--rate": dict(type=int, choices=(300, 600), help="Hz (default: 600 if unlocked, else 300)"),
}
READ, COMPUTE = "--cache --word-column --where", "--device --precision"
COMMANDS = {  # its line of help, and its arguments; CONFIG stands for a flag per Config field
    "reproduce": (
        "run the paper's analyses and write the report",
        f"--data --preset --text --out {READ} {COMPUTE} CONFIG",
    ),
    "simulate": ("write a data folder of simulated runs", "data --runs --signal --text --seed"),
    "check": (
        "list the problems of a data folder or one recording",
        f"data --preset {READ} CONFIG",
    ),
    "fit": ("train and score one decoder", f"data --out --preset {READ} {COMPUTE} CONFIG"),
    "decode": (
        "give a saved fit's ten best words for each trial",
        f"folder recording --words {READ} {COMPUTE}",
    ),
    "audit": ("score any decoder's predictions against the controls", "predictions --json"),
    "sweep": (
        "run a grid of S3; a setting's flag, repeated at will, replaces its levels",
        f"number data --out --preset --dry-run --prepare --keep-models {READ} {COMPUTE} CONFIG",
    ),
    "report": ("turn the fits in a folder into report.md", "folder"),
    "record": ("record a DSI-24 to CSV until Ctrl-C", "file --port --library --rate"),
}


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    """A flag for each Config field. Each collects a list, which a sweep reads as levels."""
    from dsi24 import site
    from silentread import Config
    from study.fits import PRESETS
    from study.sweeps import level

    def channels(text: str) -> tuple[str, ...]:
        return tuple(site(name) for name in text.split(",") if name.strip())

    def seconds_or_both(text: str) -> float | None:
        return None if text == "both" else float(text)

    group = parser.add_argument_group("settings")
    for field in fields(Config):
        flag, kind = field.name.replace("_", "-"), type(field.default)
        paper, quick = (level(vars(PRESETS[name]), field.name) for name in ("paper", "quick"))
        default = paper if paper == quick else f"{paper}; quick: {quick}"
        default = {"mains_hz": "50, or 60 if the data hum there"}.get(field.name, default)
        help = f"{field.metadata['help']} (default: {default})"
        if kind is bool:
            for name, value, line in ((flag, True, help), (f"no-{flag}", False, "the opposite")):
                group.add_argument(
                    f"--{name}", dest=field.name, action="append_const", const=value, help=line
                )
        else:
            parse: Any = {"channels": channels, "isi_s": seconds_or_both}.get(field.name, kind)
            among = field.metadata["among"] or None
            group.add_argument(
                f"--{flag}",
                action="append",
                type=parse,
                choices=among,
                metavar=None if among else "X",
                help=help,
            )


def parser_for(chosen: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "silentread", description="Decode silent reading from EEG, and test what was decoded."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (help, arguments) in COMMANDS.items():
        command = commands.add_parser(name, help=help, description=help, allow_abbrev=False)
        for argument in arguments.split() if name == chosen else ():
            if argument == "CONFIG":
                add_config_flags(command)
            else:
                command.add_argument(argument, **ARGUMENTS[argument])
    return parser


def settings(args: Args, data: Data) -> dict[str, list[Any]]:
    """The Config flags that were given, each with its values."""
    from silentread import Config
    from study.formats import read_signal

    def resolved(name: str, value: Any) -> Any:
        if name == "channels" and value == ("ALL",):
            return tuple(read_signal(data.pairs[0].recording).eeg)
        if name == "llm" and Path(value).is_dir():  # so that a saved fit finds it from anywhere
            return str(Path(value).resolve())
        return value

    given = {f.name: values for f in fields(Config) if (values := getattr(args, f.name, None))}
    return {name: [resolved(name, value) for value in values] for name, values in given.items()}


def base_job(args: Args, place: Path, survey: bool = True) -> Job:
    """The preset, the last value of each flag, and the mains frequency that the data show."""
    from study import fits, machine, recordings

    chosen = machine.choose(getattr(args, "device", None), getattr(args, "precision", "auto"))
    data = recordings.Data(place, args.cache, args.word_column, tuple(args.where))
    preset = getattr(args, "preset", None) or ("quick" if data.simulated else "paper")
    given = {name: values[-1] for name, values in settings(args, data).items()}
    config = replace(fits.PRESETS[preset], **given)
    if survey and "mains_hz" not in given:
        config = replace(config, mains_hz=data.mains_hz)
    return fits.Job(data, config, preset, chosen)


def reproduce(args: Args) -> int:
    from study import reproduce

    if args.data and args.text:
        raise ValueError("--text is for the simulated participant, and --data replaces it")
    args.preset = args.preset or ("paper" if args.data else "quick")
    print(
        f"The {args.preset} preset, on {printable(args.data or 'a simulated participant')}.",
        flush=True,
    )
    place = args.data or reproduce.participant("word", args.text, args.cache)
    return reproduce.reproduce(base_job(args, place), args.out, args.text, not args.data)


def simulate(args: Args) -> None:
    from study import simulate

    simulate.simulate(args.data, args.runs, args.signal, args.text, args.seed)
    print(f"Wrote {args.runs} simulated runs (signal: {args.signal}) to {printable(args.data)}")


def check(args: Args) -> int:
    from study import check

    job = base_job(args, args.data, survey=False)
    return check.check(job.data, job.config, detect_mains=not args.mains_hz)


def fit(args: Args) -> None:
    from study import audit, fits, sweeps

    job = base_job(args, args.data)
    result, new = fits.run(job, args.out, title=sweeps.title(job.config, job.config))
    print(
        f"{'Fitted' if new else 'Reused'} {result['title']} under the {job.preset} preset, on "
        f"{result['included']:,} of {result['presented']:,}{' simulated' * result['simulated']} "
        f"trials; epoch {result['epoch']} is kept in {printable(args.out)}\n"
    )
    seen = "The held-out groups read the training text: this tests new people, not new text."
    units = len(set(result["history"][0]["runs"]["unit"]))
    few = f"The intervals rest on only {units} validation runs or groups, so they are wide."
    notes = seen * result["validation_read_training_text"], few * (1 < units < 5)
    print(audit.describe(result, *notes))


def decode(args: Args) -> None:
    from study import decode

    job = base_job(args, args.recording, survey=False)
    rows = decode.decode(args.folder, job.data, args.words, job.machine)
    csv.writer(sys.stdout, delimiter="\t", lineterminator="\n").writerows(rows)


def audit(args: Args) -> None:
    from study import audit, fits

    scores = audit.audit(args.predictions)
    print(fits.to_json(scores).strip() if args.json else audit.describe(scores, *scores["notes"]))


def sweep(args: Args) -> int:
    from study import fits, sweeps

    job = base_job(args, args.data)
    given = settings(args, job.data)
    usual = {name: getattr(fits.PRESETS[job.preset], name) for name in given}
    base = replace(job.config, **{name: usual[name] for name in given if len(given[name]) > 1})
    jobs = {
        sweeps.title(config, base): replace(job, config=config, experiment=f"sweep{args.number}")
        for config in sweeps.grid(args.number, base, given)
    }
    print(f"Sweep {args.number} under the {job.preset} preset.", flush=True)
    return sweeps.sweep(jobs, args.out, args.keep_models, args.dry_run, args.prepare)


def report(args: Args) -> None:
    from study import report

    print(f"Wrote {printable(report.write(args.folder))}")


def record(args: Args) -> None:
    from tqdm import tqdm

    import dsi24

    with tqdm(desc="recording (Ctrl-C ends it)", unit=" samples") as bar:
        for rate, rows in dsi24.record(args.file, args.port, args.library, args.rate):
            bar.set_postfix_str(f"{rate:g} Hz", refresh=False)
            bar.update(len(rows))


def restart_with_allocator() -> None:
    """glibc reads its settings only as a process starts. A user's own settings win."""
    if platform.libc_ver()[0] == "glibc" and "SILENTREAD_RESTARTED" not in os.environ:
        tunables = ":".join(filter(None, [ALLOCATOR, os.environ.get("GLIBC_TUNABLES")]))
        environment = {**os.environ, "GLIBC_TUNABLES": tunables, "SILENTREAD_RESTARTED": "1"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def main(argv: Sequence[str] | None = None) -> int:
    os.environ.setdefault("TQDM_MININTERVAL", "0.5" if sys.stderr.isatty() else "30")
    if argv is None:
        argv = sys.argv[1:]
        if argv[:1] in (["reproduce"], ["fit"], ["sweep"]):
            restart_with_allocator()
    args = parser_for(argv[0] if argv else "").parse_args(argv)
    try:
        return int(bool(globals()[args.command](args)))
    except BrokenPipeError:  # as in `silentread decode ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (ValueError, OSError) as error:
        print(f"silentread: {printable(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("silentread: stopped; finished work is kept", file=sys.stderr)
        return 130
