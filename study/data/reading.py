"""The options that say how to read a folder's files. Each is a flag of the commands."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Reading:
    word_column: str = "word"
    where: tuple[str, ...] = ()  # COLUMN=VALUE: a row must have one of each column's values
    time_column: str | None = None  # on the stimulus program's clock
    event: tuple[str, ...] = ()  # the codes of the words' markers, or "none"
    item_column: str | None = None  # what must stay on one side of the split
    word_prefix: str | None = None  # the words are the annotations that start with it
