"""A recording's words: from plain text, a table with a row for each word, or its annotations."""

import itertools
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from silentread import Array
from study.data import markers
from study.data.markers import Markers
from study.data.tables import (
    BLANK,
    Table,
    column_name,
    find_header,
    is_table,
    likely_header,
    parse_table,
    read_text,
)
from study.text import Refusal, naming

UNKNOWN = "(unknown)"  # stands for each word of a recording that has only markers
NO_WORD = ("", "n/a", "N/A", "NULL", "NA", "NaN", "nan")  # "null" and "None" are words
YES = ("1", "1.0", "1,0", "true", "yes", "y", "x")
NO = ("0", "0.0", "0,0", "false", "no", "n")
PERSON_COLUMNS = ("subject", "participant", "subject_id", "participant_id")
LONGEST_WORD_S = 40  # a clock that usually steps further than this counts milliseconds
FEWEST_IN_GROUP = 20  # words in a row; a `group` that changes faster is a condition of the words


@dataclass(frozen=True)
class Reading:
    """How to read a folder's files. Each is a flag of the commands."""

    word_column: str = "word"
    where: tuple[str, ...] = ()  # COLUMN=VALUE: a row must have one of each column's values
    time_column: str | None = None  # on the stimulus program's clock
    event: tuple[str, ...] = ()  # the codes of the words' markers, or "all" or "none"
    item_column: str | None = None  # what must stay on one side of the split
    word_prefix: str | None = None  # the words are the annotations that start with it
    beyond: tuple[str, ...] = ()  # columns for the ladder to take away too
    markers_suffice: bool = False  # for `decode --words`: a recording needs no words of its own


@dataclass(frozen=True, eq=False)
class Words:
    """A row for each word. Times are in seconds: NaN in an empty cell, None with no column."""

    word: list[str]
    exclude: Array
    onset: Array | None = None  # from the first sample
    shown_at: Array | None = None  # on the stimulus program's clock
    duration: Array | None = None
    isi: Array | None = None
    group: list[str] | None = None
    item: list[str] | None = None
    beyond: list[list[str]] | None = None  # the cells of each such column
    dropped: Array | None = None  # how many words --where drops between each one and the next
    person: str | None = None
    unusable: dict[str, str] = field(default_factory=dict)  # column: why, should it be needed
    is_word: Array | None = None  # for each row of the table, since a blank one may have an epoch
    are_markers: bool = False  # the words come from annotations
    event_applied: bool = False  # --event has picked the table's rows
    other_onset: Array | None = None  # of the table's rows that are no words
    clock_columns: Sequence[str] = ()  # columns that look like a --time-column


def split_words(text: str) -> list[str]:
    """Choice: words are split on white space and em dashes, which may be typed as --."""
    return re.sub("—|--+", " ", text).split()


def _check_words(words: Sequence[str], where: Sequence[str] = ()) -> None:
    if not words and where:
        raise Refusal("it holds no words that pass --where; ask for other values")
    if not words:
        raise Refusal("it holds no words; name the column that has them with --word-column")
    sentences = [word for word in words if len(word.split()) > 2 or word.endswith("。")]
    if len(sentences) > len(words) / 2:
        raise Refusal(
            f"words such as {sentences[0][:40]!r} are sentences; give a row and an onset for each "
            "word, or name their column with --word-column"
        )
    numbered = [word for word in words if word[-1:].isdigit()]
    labels = [word for word in numbered if re.search(r"_\d+_\d+$", word)]
    if labels or len(numbered) > len(words) / 2:
        raise Refusal(
            f"words such as {(labels or numbered)[0]!r} look like labels, and the decoder would "
            "train on their digits; give the words as shown (docs/data.md has a recipe for DERCo)"
        )


# Which rows are words


def _passes_where(table: Table, tests: Sequence[str]) -> Array:
    """A row must have one of the values that are asked of each column."""
    wanted: dict[str, set[str]] = {}
    for test in tests:
        name, _, value = test.partition("=")
        wanted.setdefault(column_name(name), set()).add(value.strip().casefold())
    passes = np.ones(len(table.rows), bool)
    for name, values in wanted.items():
        if not table.has(name):
            raise Refusal(f"no column is named {name}, which --where asks for")
        passes &= np.array([cell.casefold() in values for cell in table.column(name)], bool)
    return passes


def _has_event(table: Table, reading: Reading) -> Array:
    """A BIDS table lists the markers itself, so --event can pick its rows."""
    picked = np.zeros(len(table.rows), bool)
    lists_markers = table.has("onset") and not reading.time_column
    if reading.event and lists_markers and not markers.is_keyword(reading.event, "none", "all"):
        for name in ("trial_type", "value"):
            picked |= markers.have_code(np.array(table.column(name), object), reading.event)
    return picked


def _is_word(table: Table, reading: Reading) -> Array:
    """Logs have rows for instructions and other events, and BIDS tables list some rows twice."""
    words = table.column(reading.word_column)
    times = table.column(table.time_column(reading.time_column or "onset"))
    seen = set()
    is_word = np.zeros(len(words), bool)
    for i, (word, time, exclude) in enumerate(
        zip(words, times, table.column("exclude"), strict=True)
    ):
        if word in NO_WORD:  # unless it keeps the place of a word that is not known
            is_word[i] = exclude.casefold() in YES and not time
        elif time.lower() in BLANK:
            is_word[i] = True
        else:
            is_word[i] = (word, time) not in seen and not markers.is_plainly_a_mark(word)
            seen.add((word, time))
    return is_word


# Their columns


def _rising(table: Table, name: str) -> Array | None:
    values = table.seconds(name)
    if values is not None:
        known = values[~np.isnan(values)]
        back = np.flatnonzero(np.diff(known) <= 0)
        if len(back):
            raise Refusal(
                f"{name} goes from {known[back[0]]:g} to {known[back[0] + 1]:g}; give one row "
                "for each word, in reading order, or pick the words' rows with --where"
            )
    return values


def counts_milliseconds(times: Array) -> bool:
    steps = np.diff(times[~np.isnan(times)])
    return len(steps) > 0 and float(np.median(steps)) > LONGEST_WORD_S


def _interval(table: Table, name: str) -> Array | None:
    values = table.seconds(name)
    if values is not None and not 0 <= np.nanmedian(values) < 15:
        raise Refusal(
            f"{name} is typically {np.nanmedian(values):g}; give seconds, or name the column "
            f"{name}_ms if it is in milliseconds"
        )
    return values


def _clock_columns(table: Table) -> list[str]:
    """Those that PsychoPy or E-Prime would name so, and that have a time for most words."""
    clocks = []
    for name in table.header:
        if re.search(r"(?i)started$|onset.?time", name):
            with suppress(Refusal):
                times = _rising(table, name)
                if times is not None and np.isnan(times).mean() < 0.5:
                    clocks.append(name)
    return clocks


def _groups(table: Table, name: str) -> list[str] | None:
    groups = table.column(name)
    empty = [cell.lower() in ("", "n/a", "null") for cell in groups]
    if all(empty):
        return None
    if any(empty):
        raise Refusal(f"group is empty for word {empty.index(True) + 1}; fill in every row")
    stretches = len(list(itertools.groupby(groups, str.casefold)))
    comes_back = stretches > len({cell.casefold() for cell in groups})
    return None if comes_back and len(groups) < FEWEST_IN_GROUP * stretches else groups


def _items(table: Table, column: str | None) -> list[str] | None:
    """Labels of what must stay on one side of the split. 7, 07 and 7.0 are one item."""
    if column is None:
        return None
    if not table.has(column):
        raise Refusal(f"no column is named {column}, which --item-column asks for")
    cells = [cell.casefold() for cell in table.column(column)]
    for number, cell in enumerate(cells, 1):
        if cell in ("", "n/a", "null"):
            raise Refusal(f"{column} is empty for word {number}; fill in every row")
    return [re.sub(r"^0*(\d+)([.,]0+)?$", r"\1", cell) for cell in cells]


def _beyond(table: Table, name: str) -> list[str]:
    """Numbers in one spelling, or else labels in one case. A blank cell is empty."""
    if not table.has(name):
        raise Refusal(f"no column is named {name}, which --beyond asks for; it has {table.listed}")
    cells = ["" if cell.lower() in BLANK else cell.casefold() for cell in table.column(name)]
    labels = [cell for cell in cells if not re.fullmatch(r"([-−+]?[\d.,]+(e[-+]?\d+)?)?", cell)]
    if not labels:
        return [cell and str(x) for cell, x in zip(cells, table.numbers(name), strict=True)]
    if len(labels) < sum(map(bool, cells)) / 2:  # as labels, the numbers would take little away
        raise Refusal(f"{name} has numbers, and also {labels[0]!r}; make such cells empty")
    return cells


def _person(table: Table) -> str | None:
    """The one name in a log's Subject or participant column."""
    for place, name in enumerate(table.header):
        if column_name(name) in PERSON_COLUMNS:
            names = {row[place] for row in table.rows if place < len(row)} - set(NO_WORD)
            if len(names) == 1:
                return names.pop()
    return None


def _excluded(table: Table) -> Array:
    flags = [cell.casefold() for cell in table.column("exclude")]
    for flag in flags:
        if flag not in YES + NO + BLANK:
            raise Refusal(f"exclude is {flag!r}; use 1 or 0")
    return np.isin(flags, YES)


def from_table(table: Table, reading: Reading) -> Words:
    for flag, name in (("word", reading.word_column), ("time", reading.time_column)):
        if name and not table.has(table.time_column(name)):
            raise Refusal(
                f"no column is named {name}; name one of {table.listed} with --{flag}-column"
            )
    is_word = _passes_where(table, reading.where)
    picked = is_word & _has_event(table, reading)
    is_word = picked.copy() if picked.any() else is_word
    is_word[is_word] = _is_word(table.keep(is_word), reading)
    words_above = _is_word(table, reading).cumsum()[is_word]
    others = table.keep(~is_word)
    table = table.keep(is_word)
    words = ["" if cell in NO_WORD else cell for cell in table.column(reading.word_column)]
    _check_words(words, reading.where)

    onset = None if reading.time_column else _rising(table, "onset")
    shown_at = None if onset is not None else _rising(table, reading.time_column or "shown_at")
    if reading.time_column and shown_at is None:
        raise Refusal(f"{reading.time_column} is empty; name another with --time-column")
    if shown_at is not None and counts_milliseconds(shown_at):
        shown_at = shown_at / 1000  # no guess: these times must then match the markers'

    other_onset = None
    with suppress(Refusal):  # a row that is no word cannot spoil the table
        other_onset = others.seconds("onset")
    unusable: dict[str, str] = {}

    def if_usable[T](read: Callable[[Table, str], T], name: str) -> T | None:
        try:
            return read(table, name)
        except Refusal as error:
            unusable[name] = str(error)
            return None

    return Words(
        word=words,
        exclude=_excluded(table),
        onset=onset,
        shown_at=shown_at,
        duration=if_usable(_interval, "duration"),
        isi=if_usable(_interval, "isi"),
        group=if_usable(_groups, "group"),
        item=_items(table, reading.item_column),
        beyond=[_beyond(table, name) for name in reading.beyond],
        dropped=(np.diff(words_above, append=0) - 1).clip(0),
        person=_person(table),
        unusable=unusable,
        is_word=is_word,
        event_applied=bool(picked.any()),
        other_onset=other_onset,
        clock_columns=_clock_columns(table),
    )


def from_markers(sources: Sequence[Markers], prefix: str) -> Words:
    """From the first of the `sources` in which any annotation starts with `prefix`."""
    before = f"(?:Stimulus/|Comment/|.*{markers.TOGETHER})?"  # the first two are BrainVision's
    pattern = rf"{before}{re.escape(prefix)}\s*(\S.*?)\s*(?:{markers.TOGETHER}.*)?"
    for source in sources:
        matches = [re.fullmatch(pattern, code, re.I | re.S) for code in source.code.tolist()]
        words = [match[1] for match in matches if match]
        if words:
            _check_words(words)
            own = source[np.array([match is not None for match in matches])]
            exclude = np.zeros(len(own), bool)
            return Words(words, exclude, own.time_s, duration=own.duration_s, are_markers=True)
    raise Refusal(
        f"no annotation starts with {prefix!r}, as --word-prefix says; {sources[0].listed()}"
    )


def read_words(path: Path, reading: Reading = Reading()) -> Words:  # noqa: B008  It is frozen.
    """A .tsv or .csv table, or a .txt file with either a table or only the words."""
    text = read_text(path)
    with naming(path):
        if not text.strip():
            raise Refusal("it is empty; put the words in it")
        if text.lstrip().startswith("*** Header Start"):
            raise Refusal("it is E-Prime's raw log; export it from E-DataAid as a table")
        if path.suffix.lower() == ".txt" and not is_table(text) and not _has_header(text, reading):
            words = split_words(text)
            _check_words(words)
            return Words(words, np.zeros(len(words), bool))
        table = parse_table(text, reading.word_column)
        if table is None:
            raise Refusal(
                f"no column is named {reading.word_column} (it has "
                f"{', '.join(likely_header(text))}); name the words' column with "
                "--word-column, or take the words from annotations with --word-prefix"
            )
        return from_table(table, reading)


def _has_header(text: str, reading: Reading) -> bool:
    """Whether a line names the words' column among others, between tabs."""
    found = find_header(text, reading.word_column)
    return found is not None and "\t" in text.split("\n", found[0] + 1)[found[0]].strip()
