"""Words files: plain text, or a table with a row for each word."""

from __future__ import annotations

import csv
import io
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from silentread import Array
from study.text import naming

MAX_BYTES = 100_000_000
BLANK = ("", "n/a", "na", "nan", "none")
YES, NO = ("1", "1.0", "1,0", "true", "yes", "y", "x"), ("0", "0.0", "0,0", "false", "no", "n")


@dataclass(frozen=True, eq=False)
class Words:
    """A row for each word. Times are in seconds: NaN in an empty cell, None with no column."""

    word: list[str]
    exclude: Array
    group: list[str] | None = None
    onset: Array | None = None
    duration: Array | None = None
    isi: Array | None = None
    shown_at: Array | None = None


def read_text(path: Path) -> str:
    """A file's text, in one Unicode form and without invisible characters."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_BYTES // 10**6} MB")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8; save it as UTF-8") from None
    return re.sub("[\u00ad\u200b\u2060\ufeff\x1a]", "", unicodedata.normalize("NFC", text))


def split_words(text: str) -> list[str]:
    """Choice: words are split on white space and em dashes, which may be typed as --."""
    return re.sub("—|--+", " ", text).split()


def column_name(text: str) -> str:
    """`Shown At (s)` and `shown_at_s` are shown_at, and `Excluded` is exclude."""
    name = re.sub(r"[\W_]+", "_", text.casefold()).strip("_")
    name = re.sub(r"_(s|secs?|seconds)$", "", name)
    return {"excluded": "exclude", "words": "word", "groups": "group"}.get(name, name)


def read_rows(text: str, column: str) -> list[dict[str, str]]:
    """The rows below the first line that names `column`, split by tabs, semicolons or commas."""
    lines = text.split("\n")
    headers = (
        (i, mark)
        for i, line in enumerate(lines[:100])
        for mark in "\t;,"
        if column in map(column_name, line.split(mark)) and (mark == "\t" or "\t" not in line)
    )
    if not (header := next(headers, None)):
        raise ValueError(f"no column is named {column}; name the words' column with --word-column")
    lines, mark = lines[header[0] :], header[1]
    # Dialogue puts bare quotes in a tab-separated file. Then none of its quotes are CSV's.
    cells = (cell for line in lines if '"' in line for cell in line.split(mark))
    bare = mark == "\t" and not all(re.fullmatch(r'[^"]*|"([^"]|"")*"', cell) for cell in cells)
    quoting: Any = csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL
    reader = csv.reader(io.StringIO("\n".join(lines)), delimiter=mark, quoting=quoting, strict=True)
    first, *rows = ([cell.strip() for cell in row] for row in reader if "".join(row).strip())
    names = [column_name(cell) for cell in first]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"two columns are named {twice[0]}")
    for row in rows:
        if joined := [cell for cell in row if "\n" in cell]:
            raise ValueError(f"the quote in {joined[0][:20]!r} runs over rows; separate with tabs")
        if any(row[len(names) :]):
            raise ValueError(f"the row {row[: len(names) + 1]} has more cells than the header")
    if len(names) > 1:  # tables pasted together repeat their header
        rows = [row for row in rows if row != first]
    return [dict(zip(names, row + [""] * len(names), strict=False)) for row in rows]


def seconds(rows: Sequence[Mapping[str, str]], name: str) -> Array | None:
    """A column of times, with points or with commas as the decimal mark."""
    cells = [row.get(name, "").replace("−", "-") for row in rows]
    if any("," in cell for cell in cells) and any("." in cell for cell in cells):
        raise ValueError(f"{name} has both points and commas; save it with no thousands separator")
    try:
        values = np.array(
            [math.nan if c.lower() in BLANK else float(c.replace(",", ".")) for c in cells]
        )
    except ValueError as error:
        raise ValueError(f"{name} must be in seconds: {error}") from None
    known = values[~np.isnan(values)]
    if not len(known):
        return None
    if np.abs(known).max() > 1e11:
        raise ValueError(f"{name} reaches {np.abs(known).max():g}; give seconds")
    if name in ("duration", "isi") and not 0 <= np.median(known) < 15:
        raise ValueError(f"{name} is typically {np.median(known):g}; give seconds")
    if name in ("onset", "shown_at") and (back := np.flatnonzero(np.diff(known) <= 0)).size:
        raise ValueError(
            f"{name} goes from {known[back[0]]:g} to {known[back[0] + 1]:g}; "
            "give one row for each word, in reading order"
        )
    return values


def from_rows(rows: Sequence[Mapping[str, str]], column: str, where: Sequence[str]) -> Words:
    """Check and convert a table. `where` has COLUMN=VALUE tests: a row passes one per column."""
    wanted: dict[str, set[str]] = {}
    for name, _, value in (test.partition("=") for test in where):
        wanted.setdefault(column_name(name), set()).add(value.strip().casefold())
    for name, values in wanted.items():
        if rows and name not in rows[0]:
            raise ValueError(f"no column is named {name}, which --where asks for")
        rows = [row for row in rows if row[name].casefold() in values]
    if rows and column not in rows[0]:
        raise ValueError(f"no column is named {column}; name the words' column with --word-column")
    if any(row.get("onset") for row in rows):  # BIDS lists other events, and some rows twice
        once = {
            (r["onset"], i if r["onset"].lower() in BLANK else r[column]): r
            for i, r in enumerate(rows)
            if r[column].lower() not in ("", "n/a")
        }
        rows = list(once.values())
    words = ["" if row[column].lower() == "n/a" else row[column] for row in rows]
    if not words:
        raise ValueError("it holds no words that pass --where" if where else "it holds no words")
    numbered = [word for word in words if word[-1:].isdigit()]
    labels = [word for word in numbered if re.search(r"_\d+_\d+$", word)]
    if labels or len(numbered) > len(words) / 2:
        raise ValueError(
            f"words such as {(labels or numbered)[0]!r} look like labels, and the decoder would "
            "train on their digits; give the words as shown (docs/data.md has a recipe for DERCo)"
        )
    flags = [row.get("exclude", "").casefold() for row in rows]
    if unknown := [flag for flag in flags if flag not in YES + NO + BLANK]:
        raise ValueError(f"exclude is {unknown[0]!r}; use 1 or 0")
    groups = [unicodedata.normalize("NFKC", r.get("group", "")).casefold().strip(".") for r in rows]
    if any(groups) and not all(groups):
        raise ValueError(f"group is empty for word {groups.index('') + 1}; fill in every row")
    times = {name: seconds(rows, name) for name in ("onset", "duration", "isi", "shown_at")}
    return Words(words, np.isin(flags, YES), groups if any(groups) else None, **times)


def read_words(path: Path, column: str = "word", where: Sequence[str] = ()) -> Words:
    """NAME.txt or NAME.tsv."""
    text, column = read_text(path), column_name(column)
    with naming(path, csv.Error):
        if path.suffix.lower() == ".txt":
            return from_rows([{column: word} for word in split_words(text)], column, ())
        return from_rows(read_rows(text, column), column, where)
