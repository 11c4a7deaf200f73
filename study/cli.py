"""The `silentread` command. Heavy imports wait for a subcommand, so that --help is instant."""

import argparse
import csv
import os
import platform
import re
import signal
import sys
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import study
from study import store, text
from study.text import printable

Parser = argparse.ArgumentParser

# Page faults on fresh tensors cost more than the arithmetic, so glibc is told to keep and reuse
# freed memory. Its caches of small blocks go too: they stop freed tensors from merging.
ALLOCATOR = ":".join(
    f"glibc.malloc.{setting}"
    for setting in ("mmap_max=0", f"trim_threshold={2**40}", "tcache_count=0", "mxfast=0")
)
# numpy's idle threads spin for a while, on the cores that torch's then need. This ends that.
NO_SPINNING = "OPENBLAS_THREAD_TIMEOUT", "4"


# Flags. One that is not given is left out of the options.


def add_reading_flags(parser: Parser) -> None:
    add = parser.add_argument_group("reading the files").add_argument
    add("--word-column", metavar="NAME", help="the column that holds the words (default: word)")
    add("--where", action="append", metavar="COLUMN=VALUE", help="keep only such rows")
    add("--time-column", metavar="NAME", help="the log's column on the stimulus program's clock")
    add(
        "--event",
        action="append",
        metavar="CODE",
        help="which markers are words: a trigger value or an annotation's text, as check lists "
        "them; repeat it for several, or give all, or none to trust an onset column alone",
    )
    add("--item-column", metavar="NAME", help="what must stay on one side of the split")
    add("--beyond", action="append", metavar="COLUMN", help="a column to take away too; repeatable")
    add("--word-prefix", metavar="TEXT", help="take the words from annotations that start so")
    add("--cache", type=Path, help="where caches go (default: your cache folder)")


def add_device_flags(parser: Parser) -> None:
    add = parser.add_argument_group("hardware").add_argument
    add("--device", help="cpu, cuda or cuda:N (default: cuda if present)")
    add(
        "--precision",
        choices=("auto", "float32", "bfloat16"),
        help="of the forward pass (default: bfloat16 where the hardware has it)",
    )


def add_jobs_flag(parser: Parser) -> None:
    help = "processes side by side (default: what the cores and the memory allow)"
    parser.add_argument("--jobs", type=int, metavar="N", default=None, help=help)


def add_training_flags(
    parser: Parser, without: Collection[str] = (), levels: Collection[str] = ()
) -> None:
    help = "where results go (default: results)"
    parser.add_argument("--out", type=Path, default=Path("results"), help=help)
    add_jobs_flag(parser)
    add_reading_flags(parser)
    add_device_flags(parser)
    add_setting_flags(parser, lambda name: name not in without, levels=levels)


def add_text_flag(parser: Parser) -> None:
    help = "what the simulated participant reads (default: ten stories)"
    parser.add_argument("--text", dest="prose", metavar="FILE", type=Path, default=None, help=help)


def seconds_or_both(value: str) -> float | None:
    return None if value == "both" else float(value)


def fold_or_all(value: str) -> int | str:
    return value if value == "all" else int(value)


def add_setting_flags(
    parser: Parser,
    is_wanted: Callable[[str], bool],
    presets: Sequence[object] = (),
    levels: Collection[str] = (),
) -> None:
    """A flag for each wanted field of Config. Those named in `levels` collect a list."""
    from silentread import Config
    from study.decoders.jobs import PRESETS
    from study.decoders.results import in_words

    add = parser.add_argument_group("settings").add_argument
    if not presets:
        presets = list(PRESETS.values())
        add(
            "--preset",
            choices=PRESETS,
            help="the paper's model with Llama-3.1-8B (the default on your data), or a narrow one "
            "with SmolLM2-135M (the default on the simulator)",
        )
    parsers: dict[str, Any] = {"channels": str, "isi_s": seconds_or_both, "fold": fold_or_all}
    for setting in fields(Config):
        name = setting.name
        if not is_wanted(name):
            continue
        flag = name.replace("_", "-")
        action = "append" if name in levels else "store"
        defaults = dict.fromkeys(in_words(getattr(preset, name)) for preset in presets)
        default = (
            "50, or 60 if the data hum there" if name == "mains_hz" else "; quick: ".join(defaults)
        )
        help = f"{setting.metadata.get('help', '')} (default: {default})"
        if isinstance(setting.default, bool):
            add(f"--{flag}", dest=name, action=f"{action}_const", const=True, help=help)
            add(f"--no-{flag}", dest=name, action=f"{action}_const", const=False, help="or not")
        else:
            among = setting.metadata.get("among") or None
            parse = parsers.get(name, type(setting.default))
            metavar = None if among else "X"
            add(f"--{flag}", action=action, type=parse, choices=among, metavar=metavar, help=help)


# The commands. Each has a function that adds its flags, and one that takes them as arguments.


def reproduce_flags(parser: Parser) -> None:
    parser.add_argument("--data", type=Path, help="a data folder, in place of the simulated one")
    add_text_flag(parser)
    add_training_flags(parser, without=("layer", "transformer"))  # it fits all four cells


def reproduce(**options: Any) -> int:
    from study.reproduce import reproduce

    return reproduce(**options)


def simulate_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("data", type=Path, help="the data folder to create")
    add("--runs", type=int, default=50, help="runs of about 600 words (default: 50)")
    add(
        "--signal",
        choices=("word", "length", "passage", "none"),
        default="word",
        help="what the simulated EEG carries (default: word, which includes the others)",
    )
    add_text_flag(parser)
    add("--seed", type=int, default=0, help="seed of the timing and the noise (default: 0)")


def simulate(data: Path, runs: int, signal: str, prose: Path | None, seed: int) -> None:
    from study.data.simulate import simulate

    simulate(data, runs, signal, prose, seed)
    print(f"Wrote {runs} simulated runs (signal: {signal}) to {printable(data)}")


def check_flags(parser: Parser) -> None:
    parser.add_argument("data", type=Path, help="a data folder, or one recording")
    add_reading_flags(parser)
    add_setting_flags(parser, lambda name: True)  # so that a fit's own flags can be checked


def check(data: Path, **options: Any) -> int:
    from study.data.check import check
    from study.decoders.jobs import make_job

    detect_mains = "mains_hz" not in options  # for each recording, since some may be unreadable
    job = make_job(data, device="cpu", **{"mains_hz": 50, **options})
    return check(job.data, job.config, detect_mains)


def analyse_flags(parser: Parser) -> None:
    from study.decoders.crossval import HIGH_PASS_HZ, SETTINGS
    from study.decoders.jobs import PRESETS

    parser.add_argument("data", type=Path, help="a data folder")
    parser.add_argument("--out", type=Path, required=True, help="a new folder for the answer")
    add_jobs_flag(parser)
    add_reading_flags(parser)
    add_device_flags(parser)
    defaults = replace(PRESETS["quick"], high_pass_hz=HIGH_PASS_HZ)
    add_setting_flags(parser, SETTINGS.__contains__, [defaults])


def analyse(data: Path, out: Path, **options: Any) -> None:
    from study.decoders import crossval
    from study.report import answer

    analysis = crossval.analyse(data, out, **options)
    page = answer.write(analysis, out)
    print(answer.for_terminal(analysis))
    print(f"\nThe report, its tables and its figures are in {printable(page)}")


def fit_flags(parser: Parser) -> None:
    parser.add_argument("data", type=Path, help="a data folder")
    add_training_flags(parser, levels=["seed"])


def fit(data: Path, out: Path, **options: Any) -> None:
    from study.decoders.fit import command
    from study.report import describe

    print("\n\n".join(describe.fit(*own) for own in command(data, out, **options)))


def decode_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("fit_folder", metavar="folder", type=Path, help="a folder that holds a saved model")
    add("recording", metavar="data", type=Path, help="a data folder, or one recording")
    add("--out", type=Path, metavar="FILE", help="save the predictions there, for audit")
    add("--words", type=Path, help="a text file of candidate words (layer-0 fits only)")
    add("--latency-s", type=float, metavar="X", help="from trigger to word (default: the fit's)")
    add_reading_flags(parser)
    add_device_flags(parser)


def decode(**options: Any) -> None:
    decoded = study.predict(**options)
    writer = csv.writer(sys.stdout, delimiter="\t", lineterminator="\n")
    trial = "trial (simulated)" if decoded.simulated else "trial"
    first = 0 if options["recording"].is_dir() else 1  # one recording needs no column of names
    ranks = [f"best {rank}" for rank in range(1, 11)]
    writer.writerow(["recording", trial, "shown", "status", *ranks][first:])
    numbers: Counter[str] = Counter()
    for name, shown, best in zip(decoded.recording, decoded.shown, decoded.best, strict=True):
        numbers[name] += 1
        row = [name, numbers[name], shown, "decoded" if best else "excluded", *best]
        writer.writerow(map(text.cell, row[first:]))
    sys.stdout.flush()
    if decoded.note:
        print(printable(decoded.note), file=sys.stderr)
    if decoded.trials:
        trials = text.count(decoded.trials, "simulated trial" if decoded.simulated else "trial")
        score = f"{decoded.top10:.1f}% in {trials}; chance is {decoded.chance:.1f}%"
        print(f"Top-10 accuracy: {score}.", file=sys.stderr)


def audit_flags(parser: Parser) -> None:
    add = parser.add_argument
    help = "an npz file with pred, target, words and run, or a fit's folder"
    add("first", metavar="predictions", type=Path, help=help)
    add("other", type=Path, nargs="?", default=None, help="a second one, to compare with it")
    add("--json", dest="as_json", action="store_true", help="print every score as JSON")


def audit(first: Path, other: Path | None, as_json: bool = False) -> None:
    from study.evidence import audit, compare, predictions
    from study.report import describe

    seeds = predictions.load_seeds(first)
    if other:
        found = compare.compare(seeds, predictions.load_seeds(other))
        page = f"{describe.comparison(found)}\n\nA is {printable(first)}\nB is {printable(other)}"
    elif len(seeds) > 1:
        raise text.Refusal(f"{first} holds several seeds; name one's folder, or a second method's")
    else:
        with text.naming(first):
            found = audit.audit(seeds[0])
        page = describe.audit(found)
    print(store.to_json(found).strip() if as_json else page)


def sweep_flags(parser: Parser) -> None:
    from silentread import Config

    add = parser.add_argument
    add("number", type=int, choices=(1, 2, 3), help="which sweep of S3")
    add("data", type=Path, help="a data folder")
    add("--dry-run", action="store_true", help="list the fits and estimate the time")
    add(
        "--prepare",
        dest="prepare_only",
        action="store_true",
        help="only filter and embed, for all the fits",
    )
    add("--keep-models", action="store_true", help="keep each new fit's model and predictions")
    add_training_flags(parser, levels=vars(Config()))


def sweep(**options: Any) -> int:
    from study.decoders.sweep import command

    return command(**options)


def report_flags(parser: Parser) -> None:
    parser.add_argument("folder", type=Path, help="a folder of fits, or an analysis")


def report(folder: Path) -> None:
    from study.decoders.results import ANALYSIS, Analysis
    from study.report import answer, page

    if (folder / ANALYSIS).exists():
        path = answer.write(Analysis.read(folder / ANALYSIS), folder)
    else:
        path = page.write(folder)
    print(f"Wrote {printable(path)}")


def record_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("file", type=Path, help="the CSV file to create")
    add("--port", required=True, help="the headset's serial port, such as COM4 or /dev/ttyUSB0")
    add("--library", type=Path, required=True, help="the vendor's libDSI file")
    add("--rate", type=int, choices=(300, 600), help="Hz (default: 600 if unlocked, else 300)")


def record(file: Path, port: str, library: Path, rate: int | None = None) -> None:
    from tqdm import tqdm

    import dsi24

    with tqdm(desc="recording (Ctrl-C ends it)", unit=" samples") as bar:
        for rate_hz, rows in dsi24.record(file, port, library, rate):
            bar.set_postfix_str(f"{rate_hz:g} Hz", refresh=False)
            bar.update(len(rows))


class Command(NamedTuple):
    run: Callable[..., int | None]  # returns how many things went wrong, if it counts them
    add_flags: Callable[[Parser], None]
    help: str


COMMANDS = {
    "reproduce": Command(reproduce, reproduce_flags, "run the paper's analyses, and report"),
    "analyse": Command(
        analyse, analyse_flags, "are words decodable in your study: in whom, when and where?"
    ),
    "simulate": Command(simulate, simulate_flags, "write a data folder of simulated runs"),
    "check": Command(check, check_flags, "list the problems of a data folder or one recording"),
    "fit": Command(fit, fit_flags, "train and score a decoder, once for each --seed"),
    "decode": Command(
        decode, decode_flags, "a saved decoder's ten best words for each trial, and their score"
    ),
    "audit": Command(audit, audit_flags, "score any decoder against the controls, or compare two"),
    "sweep": Command(
        sweep, sweep_flags, "run a grid of S3; a setting's flag, repeated at will, gives its levels"
    ),
    "report": Command(report, report_flags, "write a folder's report.md"),
    "record": Command(record, record_flags, "record a DSI-24 to CSV until Ctrl-C"),
}


def parser_for(chosen: str) -> Parser:
    """Only the chosen command gets its flags, because some of those need torch."""
    parser = Parser(
        "silentread", description="Decode silent reading from EEG, and test what was decoded."
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.help,
            description=command.help,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        if name == chosen:
            command.add_flags(subparser)
    return parser


def flags_of(chosen: str) -> list[str]:
    parser = Parser()
    COMMANDS[chosen].add_flags(parser)
    return re.findall(r"--[\w-]+", parser.format_usage())


def _refuse_repeats(argv: Sequence[str], options: Mapping[str, object]) -> None:
    """argparse would keep the last. A flag that may be repeated has collected a list."""
    names = [re.sub("^--(no-)?|=.*", "", word) for word in argv if word.startswith("--")]
    for name, times in Counter(names).items():
        if times > 1 and not isinstance(options.get(name.replace("-", "_")), list):
            raise text.Refusal(f"--{name} is given more than once, and can act only once")


def _run(argv: Sequence[str], owns_process: bool) -> int:
    interrupted = []

    def on_ctrl_c(*_: object) -> None:
        interrupted.append(True)  # a library that is being imported may raise something else
        raise KeyboardInterrupt

    chosen = argv[0] if argv else ""
    try:
        if owns_process and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, on_ctrl_c)
        options = vars(parser_for(chosen).parse_args(argv))
        _refuse_repeats(argv, options)
        if owns_process and options.get("jobs", 1) is None:
            options["jobs"] = 0  # as many as fit
        failures = COMMANDS[options.pop("command")].run(**options)
        return 1 if failures else 0
    except BrokenPipeError:  # as in `silentread decode ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (Exception, KeyboardInterrupt) as error:
        if interrupted or isinstance(error, KeyboardInterrupt):
            print("silentread: stopped; any finished work is kept", file=sys.stderr)
            return 130
        line = text.one_line(error, flags_of(chosen))
        if line is None:
            raise
        print(f"silentread: {line}", file=sys.stderr)
        return 1


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command in this process, and return its exit status."""
    return _run(sys.argv[1:] if argv is None else argv, owns_process=False)


def console() -> int:
    """The `silentread` program. Unlike `main`, it may restart itself, and start workers unasked."""
    for stream in (sys.stdout, sys.stderr):  # a pipe on Windows would have a code page
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    os.environ.setdefault("TQDM_MININTERVAL", "0.5" if sys.stderr.isatty() else "30")
    os.environ.setdefault(*NO_SPINNING)
    trains = sys.argv[1:2] in (["reproduce"], ["fit"], ["sweep"])
    if trains and platform.libc_ver()[0] == "glibc" and "SILENTREAD_RESTARTED" not in os.environ:
        # glibc reads its settings only as a process starts. A user's own settings win.
        tunables = ":".join(filter(None, [ALLOCATOR, os.environ.get("GLIBC_TUNABLES")]))
        environment = {**os.environ, "GLIBC_TUNABLES": tunables, "SILENTREAD_RESTARTED": "1"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
    return _run(sys.argv[1:], owns_process=True)
