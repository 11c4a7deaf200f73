"""Numbers, tables and refusals as text, for the terminal and for Markdown alike."""

from __future__ import annotations

import dis
import errno
import importlib
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

OUR_MODULES = ("dsi24", "llama_embed", "silentread", "eval", "study")


def is_refusal(error: BaseException) -> bool:
    """Whether an error is a ValueError from one of our own `raise` statements.

    That is how bad input is refused, and one line tells all. A ValueError from anywhere else, such
    as numpy's for a wrong shape, is a fault in the code, and whoever mends it needs the traceback.
    """
    origin = error.__traceback__
    if not isinstance(error, ValueError) or origin is None:
        return False
    while origin.tb_next:
        origin = origin.tb_next
    package = origin.tb_frame.f_globals.get("__name__", "").partition(".")[0]
    instruction = dis.opname[origin.tb_frame.f_code.co_code[origin.tb_lasti]]
    return package in OUR_MODULES and instruction == "RAISE_VARARGS"


def one_line(error: BaseException) -> str | None:
    """What to tell the user about an error, or None if it is a fault of the code."""
    if is_refusal(error):
        return printable(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        where = f" at {printable(error.filename)}" if error.filename else ""
        return f"the disk is full{where}; free some space, or move --cache or --out"
    if isinstance(error, OSError) and error.errno != errno.ENOMEM:
        return printable(error)
    torch_says_so = isinstance(error, RuntimeError) and re.search(
        r"out of memory|allocate memory|bad_alloc|ALLOC_FAILED", str(error)
    )
    if isinstance(error, MemoryError | OSError) or torch_says_so:
        which = "the GPU's memory" if re.search("CUDA|CUBLAS|CUDNN", str(error)) else "memory"
        return f"{which} ran out; lower --batch-runs or --jobs, or use --preset quick"
    return None


@contextmanager
def naming(place: object, *also: type[Exception]) -> Iterator[None]:
    """Put a file's name in front of any refusal. Errors of the kinds `also` are refusals too."""
    try:
        yield
    except Exception as error:
        if not is_refusal(error) and not isinstance(error, also):
            raise
        cause = str(error).removeprefix(f"{place}: ")
        raise ValueError(f"{place}: {cause}") from error


def extra(module: str) -> Any:
    """A module of the `formats` extra, or a refusal that says how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ValueError(f'it needs {module}: run pip install ".[formats]" in a clone') from None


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
    """A value, with its 95% interval if it has one."""
    value = number(scores[key], digits)
    low = number(scores.get(f"{key}_low"), digits)
    high = number(scores.get(f"{key}_high"), digits)
    return value if low == "n/a" else f"{value} [{low}, {high}]"


def count(how_many: int, noun: str) -> str:
    """A number with its noun, as in 1 fit and 1,200 fits."""
    return f"1 {noun}" if how_many == 1 else f"{how_many:,} {noun}s"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table whose columns also line up as plain text."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
