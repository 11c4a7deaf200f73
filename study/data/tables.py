"""Tables as people and their programs save them. Only a column that is asked for can be refused."""

import csv
import io
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from silentread import Array
from study.text import Refusal

MAX_BYTES = 20_000_000
SEPARATORS = "\t;,"
TITLE_LINES = 100  # that may stand above the header
BLANK = (
    "",
    "n/a",
    "na",
    "nan",
    "none",
    "null",
    "[]",
    "?",
    ".",
)  # in lower case, in a column of numbers


def read_text(path: Path) -> str:
    """A file's text, in one Unicode form and without invisible characters."""
    if path.stat().st_size > MAX_BYTES:
        raise Refusal(
            f"{path} is larger than the limit of {MAX_BYTES // 10**6} MB; "
            "save only the columns in use"
        )
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise Refusal(f"{path} is not UTF-8; save it as UTF-8") from None
    return re.sub("[\0\u00ad\u200b\u2060\ufeff\x1a]", "", unicodedata.normalize("NFC", text))


def column_name(text: str) -> str:
    """`Shown At (s)` and `shown_at_s` are shown_at, and `Excluded` is exclude."""
    name = re.sub(r"[\s!-/:-@\[-`{-~“”‘’]+", "_", text.casefold()).strip("_")  # ASCII punctuation
    name = re.sub(r"_(s|secs?|seconds)$", "", name)
    name = re.sub(r"_(msecs?|milliseconds)$", "_ms", name)
    return {"excluded": "exclude", "words": "word", "groups": "group"}.get(name, name)


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]  # a row may be shorter than the header

    @property
    def listed(self) -> str:
        return ", ".join(filter(None, self.header))

    def has(self, name: str) -> bool:
        return column_name(name) in map(column_name, self.header)

    def keep(self, wanted: Iterable[object]) -> Table:
        """The rows for which `wanted` is true."""
        return Table(
            self.header, [row for row, keep in zip(self.rows, wanted, strict=True) if keep]
        )

    def column(self, name: str) -> list[str]:
        """A column's cells, which are all empty if there is no such column."""
        places = [i for i, own in enumerate(self.header) if column_name(own) == column_name(name)]
        places = [i for i in places if self.header[i] == name] or places
        found = [[row[i] if i < len(row) else "" for row in self.rows] for i in places]
        cells, *others = found or [[""] * len(self.rows)]
        if any(other != cells for other in others):
            raise Refusal(f"two columns are named {name}; rename one")
        for cell in cells:
            if "\n" in cell:
                raise Refusal(f"the quote in {cell[:20]!r} runs over rows; separate with tabs")
        return cells

    def numbers(self, name: str) -> Array:
        """A column with points or with commas as the decimal mark. An empty cell is NaN."""
        cells = ["" if x.lower() in BLANK else x.replace("−", "-") for x in self.column(name)]
        if any("," in cell for cell in cells) and any("." in cell for cell in cells):
            raise Refusal(f"{name} has both points and commas; save it with no thousands separator")
        values = np.full(len(cells), math.nan)
        for i, cell in enumerate(cells):
            if cell:
                try:
                    values[i] = float(cell.replace(",", "."))
                except ValueError:
                    raise Refusal(f"{name} has {cell!r}; give numbers, in seconds") from None
        if np.any(np.abs(values) > 1e15):
            raise Refusal(f"{name} reaches {np.nanmax(np.abs(values)):g}; give seconds")
        return values

    def time_column(self, name: str) -> str:
        """NAME, or NAME_ms where the table has only that."""
        return f"{name}_ms" if not self.has(name) and self.has(f"{name}_ms") else name

    def seconds(self, name: str) -> Array | None:
        """A column of times, or None if it is absent or empty. NAME_ms is in milliseconds."""
        name = self.time_column(name)
        values = self.numbers(name)
        if np.isnan(values).all():
            return None
        return values / 1000 if column_name(name).endswith("_ms") else values


def _is_number(cell: str) -> bool:
    return re.fullmatch(r'[\s"]*-?\d[\d.,]*[\s"]*', cell) is not None


def find_header(text: str, column: str) -> tuple[int, str] | None:
    """The first line that names `column`, and its separator.

    Below the first line, one with a number is a row: `word` is a common trial_type.
    """
    for number, line in enumerate(text.split("\n", TITLE_LINES)[:TITLE_LINES]):
        fitting = [
            separator
            for separator in ("\t" if "\t" in line else SEPARATORS)
            if column_name(column) in map(column_name, line.split(separator))
        ]
        separator = max(fitting, key=line.count, default=None)
        if separator and (number == 0 or not any(map(_is_number, line.split(separator)))):
            return number, separator
    return None


def is_table(text: str) -> bool:
    """Whether a .txt file is a table and not prose: like rows, with numbers in a column."""
    lines = [line for line in text.split("\n", 1000)[:1000] if line.strip()]
    for separator in SEPARATORS:
        rows = [line.split(separator) for line in lines]
        width = Counter(map(len, rows)).most_common(1)[0][0] if rows else 0
        usual = [row for row in rows if len(row) == width]
        if width > 1 and len(usual) > max(2, len(rows) / 2):
            for cells in zip(*usual, strict=True):
                if sum(map(_is_number, cells)) > len(cells) / 2:
                    return True
    return False


def likely_header(text: str) -> list[str]:
    """The names in the first of the widest lines, to suggest when a column is not found."""
    lines = text.split("\n", TITLE_LINES)[:TITLE_LINES]
    names = ([cell.strip(' "') for cell in re.split(f"[{SEPARATORS}]", line)] for line in lines)
    rows = [[name for name in row if name and not _is_number(name)] for row in names]
    return max(rows, key=len)


def _has_bare_quotes(text: str, is_one_column: bool) -> bool:
    """Dialogue puts bare quotes in a tab-separated file. Then none of its quotes are CSV's."""
    inside = r'[^"\t\n]' if is_one_column else r'[^"\t]'
    quoted_cell = rf'(?<![^\t\n])"(?:{inside}|"")*+"(?![^\t\n])'
    return '"' in re.sub(quoted_cell, "", text)


def parse_table(text: str, column: str) -> Table | None:
    """The rows below the first line that names `column`, split by tabs, semicolons or commas."""
    found = find_header(text, column)
    if found is None:
        return None
    first_line, separator = found
    text = text.split("\n", first_line)[-1]
    is_one_column = separator not in text.partition("\n")[0]
    is_bare = separator == "\t" and _has_bare_quotes(text, is_one_column)
    quoting: Any = csv.QUOTE_NONE if is_bare else csv.QUOTE_MINIMAL
    reader = csv.reader(io.StringIO(text), delimiter=separator, quoting=quoting, strict=True)
    try:
        header, *rows = ([cell.strip() for cell in row] for row in reader if "".join(row).strip())
    except csv.Error as error:
        raise Refusal(
            f"line {first_line + reader.line_num} cannot be split ({error}); separate with tabs"
        ) from None
    for row in rows:
        if any(row[len(header) :]):
            raise Refusal(
                f"the row {row[: len(header) + 1]} has more cells than the header; put quotes "
                "around a cell that holds the separator"
            )
    if len(header) > 1:  # tables pasted together repeat their header
        rows = [row for row in rows if row != header]
    return Table(header, rows)
