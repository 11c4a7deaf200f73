"""Numbers, tables and refusals as text, for the terminal and for Markdown alike."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any


@contextmanager
def naming(place: object, *also: type[Exception]) -> Iterator[None]:
    """Put a file's name in front of any refusal. Errors of the kinds `also` are refusals too."""
    refusals: tuple[type[Exception], ...] = (ValueError, *also)
    try:
        yield
    except refusals as error:
        raise ValueError(f"{place}: {error}") from None


def printable(text: object) -> str:
    """Users' text on one line, with nothing that a terminal would obey."""
    return "".join(c if c.isprintable() else " " for c in str(text))


def escaped(text: object) -> str:
    """Users' text, with nothing that Markdown would obey."""
    return re.sub(r"([\\`*_\[\]<>|&~$#!])", r"\\\1", printable(text))


def cell(text: object) -> str:
    """Users' text, with nothing that a spreadsheet would obey."""
    return re.sub(r"^(?=\s*[=+@-])", "'", printable(text))


def number(value: Any, digits: int = 1) -> str:
    return "n/a" if value is None or math.isnan(value) else f"{value:z.{digits}f}"


def interval(scores: Mapping[str, Any], key: str) -> str:
    """A value, with its 95% interval if it has one."""
    low, high = number(scores.get(f"{key}_low")), number(scores.get(f"{key}_high"))
    return number(scores[key]) + ("" if low == "n/a" else f" [{low}, {high}]")


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table whose columns also line up as plain text."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
