"""The paper's published tables, read from paper.json."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

from study.decoders.results import Cell
from study.report.compare import Level


class Row(NamedTuple):
    levels: dict[str, Level]  # of the fits that it averages, by factor
    values: list[str]  # as the paper prints them
    metric: str  # only in Tables 4 and 5; the others have a metric in each column


class Table(NamedTuple):
    title: str
    sweep: int
    metrics: list[str]  # of its columns; none in Tables 4 and 5
    rows: list[Row]


def _read_row(stored: Any) -> Row:
    levels = stored["settings"]
    if set(levels) == set(Cell._fields):
        levels = {"cell": Cell(**levels)}
    if "channels" in levels:
        levels["channels"] = tuple(levels["channels"])
    return Row(levels, stored["values"], stored.get("metric", ""))


def _read_tables(path: Path) -> dict[str, Table]:
    tables = {}
    for name, stored in json.loads(path.read_text("utf-8")).items():
        rows = [_read_row(row) for row in stored["rows"]]
        tables[name] = Table(stored["title"], stored["sweep"], stored.get("metrics", []), rows)
    return tables


PAPER = _read_tables(Path(__file__).with_name("paper.json"))  # by name, such as "Table 1"
