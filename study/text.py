"""Numbers, tables and refusals as text, for the terminal and for Markdown alike."""

import errno
import importlib
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

LESS_MEMORY = {
    "--jobs": "fewer --jobs",
    "--batch-runs": "fewer --batch-runs",
    "--preset": "--preset quick",
    "--window-s": "a shorter --window-s",
    "--channels": "fewer --channels",
}
OUR_MODULES = ("dsi24", "llama_embed", "silentread", "eval", "study")


class Refusal(ValueError):
    """The input is at fault, and not the code. One line tells the cause."""


def is_refusal(error: BaseException) -> bool:
    """Each method file has a Refusal of its own. Any other ValueError needs its traceback."""
    return type(error).__module__.partition(".")[0] in OUR_MODULES


def one_line(error: BaseException, flags: Collection[str] = LESS_MEMORY) -> str | None:
    """What to tell the user about an error, or None if it is a fault of the code.

    `flags` are those that the command has.
    """
    if is_refusal(error):
        return printable(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        where = f" at {printable(error.filename)}" if error.filename else ""
        return f"the disk is full{where}; free some space, or move --cache or --out"
    if isinstance(error, OSError) and error.errno != errno.ENOMEM:
        return printable(error)
    torch_says_so = isinstance(error, RuntimeError) and re.search(
        r"out of memory|not enough memory|allocate memory|bad_alloc|ALLOC_FAILED", str(error)
    )
    if isinstance(error, MemoryError | OSError) or torch_says_so:
        which = "the GPU's memory" if re.search("CUDA|CUBLAS|CUDNN", str(error)) else "memory"
        mends = [mend for flag, mend in LESS_MEMORY.items() if flag in flags]
        return f"{which} ran out; try {', or '.join([*mends, 'a larger machine'])}"
    return None


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Put a file's name in front of any refusal."""
    try:
        yield
    except ValueError as error:
        if not is_refusal(error):
            raise
        cause = str(error).removeprefix(f"{place}: ")
        raise Refusal(f"{place}: {cause}") from error


def extra(module: str) -> Any:
    """A module of the `formats` extra, or a refusal that says how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Refusal(f'it needs {module}: run pip install ".[formats]" in a clone') from None


def printable(text: object) -> str:
    """Users' text on one line, with nothing that a terminal would obey."""
    return "".join(c if c.isprintable() else " " for c in str(text))


def escaped(text: object) -> str:
    """Users' text, with nothing that Markdown would obey."""
    return re.sub(r"([\\`*_\[\]<>|&~$#!])", r"\\\1", printable(text))


def cell(text: object) -> str:
    """Users' text, with nothing that a spreadsheet would obey."""
    return re.sub(r"^(?=\s*[=+@-])", "'", printable(text))


def number(value: float | None, digits: int = 1) -> str:
    return "n/a" if value is None or math.isnan(value) else f"{value:z.{digits}f}"


def interval(scores: Mapping[str, float], key: str, digits: int = 1) -> str:
    """A value, with its 95% interval if it has one, or its SD if it is a mean over fits."""
    value, low, high, sd = (
        number(scores.get(key + end), digits) for end in ("", "_low", "_high", "_sd")
    )
    if sd != "n/a":
        return f"{value} ± {sd}"
    return value if low == "n/a" else f"{value} [{low}, {high}]"


def listed(names: Sequence[str]) -> str:
    """As in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def count(how_many: int, noun: str) -> str:
    """A number with its noun, as in 1 fit and 1,200 fits."""
    return f"1 {noun}" if how_many == 1 else f"{how_many:,} {noun}s"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table whose columns also line up as plain text."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(
        f"| {' | '.join(map(str.ljust, line, widths, strict=True))} |" for line in lines
    )
