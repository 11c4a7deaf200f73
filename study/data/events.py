"""A recording's markers, with their codes: from trigger lines and from annotations."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

import dsi24
from silentread import Array
from study import text

LONGEST_GLITCH_S = 0.01
MOST_ONSETS_HZ = 20  # a trigger line that signals more often than this is floating
FEWEST_SPELLED = 5  # distinct one-word annotations, to take it that annotations spell out text
LISTED_CODES = 12


@dataclass(frozen=True, eq=False)
class Markers:
    """In the order of their times."""

    time_s: Array = field(default_factory=lambda: np.zeros(0))
    code: Array = field(default_factory=lambda: np.zeros(0, object))  # as text
    duration_s: Array = field(default_factory=lambda: np.zeros(0))

    @classmethod
    def of(cls, time_s: object, code: object, duration_s: object = 0.0) -> Markers:
        times = np.asarray(time_s, float)
        order = np.argsort(times, kind="stable")
        durations = np.broadcast_to(np.asarray(duration_s, float), times.shape)
        return cls(times[order], np.asarray(code, object)[order], durations[order])

    def __len__(self) -> int:
        return len(self.time_s)

    def __getitem__(self, rows: Array) -> Markers:
        return Markers(self.time_s[rows], self.code[rows], self.duration_s[rows])

    def __add__(self, other: Markers) -> Markers:
        return Markers.of(
            np.concatenate([self.time_s, other.time_s]),
            np.concatenate([self.code, other.code]),
            np.concatenate([self.duration_s, other.duration_s]),
        )

    def counts(self) -> str:
        """The commonest codes, each with how often it occurs."""
        counts = Counter(self.code.tolist())
        parts = [f'"{code}" × {count}' for code, count in counts.most_common(LISTED_CODES)]
        if len(counts) > LISTED_CODES:
            parts.append(f"and {text.count(len(counts) - LISTED_CODES, 'other code')}")
        return ", ".join(parts)

    def listed(self) -> str:
        return f"the markers are {self.counts()}" if len(self) else "it has no markers"


def _comparable(code: str) -> str:
    """`S  1`, `s1` and `S 1` are one code, and so are 20 and 20.0."""
    return re.sub(r"\s|\.0+$", "", code).casefold()


def have_code(codes: Array, chosen: Sequence[str]) -> Array:
    """Which `codes` --event picks. Failing the whole code, a part between slashes will do."""
    distinct = {code: _comparable(code) for code in set(codes.tolist())}
    picked = set()
    for wanted in map(_comparable, chosen):
        exact = {code for code, whole in distinct.items() if whole == wanted}
        picked |= exact or {
            code for code, whole in distinct.items() if f"/{wanted}/" in f"/{whole}/"
        }
    return np.array([code in picked for code in codes.tolist()], bool)


# Trigger lines


class Line(NamedTuple):
    """What one trigger line says."""

    name: str
    markers: Markers
    glitch_s: Array
    floating: bool = False  # it holds only noise, and gives no markers
    rests_high: bool = False  # so a change to 0 is an onset, if the user confirms it


def _levels(x: Array) -> Array | None:
    """A line's whole-number levels. An analogue one is high or low, and None if it is neither."""
    if not np.isfinite(x).all():
        return None
    digital = np.mean(x[1:] != x[:-1]) < 0.2
    if digital or np.abs(x - np.round(x)).max() < 0.25:
        return np.round(x).astype(np.int64)
    share = (x - x.min()) / np.ptp(x)
    in_between = np.mean((share > 0.25) & (share < 0.75))
    return (share > 0.5).astype(np.int64) if in_between < 0.05 else None


def read_line(name: str, x: Array, rate: float) -> Line:
    level = _levels(np.asarray(x, float))
    if level is None or np.count_nonzero(np.diff(level)) > 2 * MOST_ONSETS_HZ * len(x) / rate + 10:
        return Line(name, Markers(), np.zeros(0), floating=True)

    rest = int(np.median(level))
    always_set = np.bitwise_and.reduce(level)
    if rest != always_set:  # held codes may all be odd, so only bits above the port's eight go
        always_set &= ~0xFF
    level = level & ~always_set
    rest &= ~int(always_set)

    rests_high = rest != 0 and level[0] == level[-1] == rest and np.mean(level == rest) > 0.5
    flip = rest if rests_high else 0
    found = dsi24.events(level ^ flip, max(2, round(LONGEST_GLITCH_S * rate)))
    codes = [str(code) for code in (found.code ^ flip).tolist()]
    markers = Markers.of(found.onset / rate, codes)
    return Line(name, markers, found.glitch / rate, rests_high=bool(rests_high))


# Annotations


class Annotations(NamedTuple):
    markers: Markers
    bad: Markers  # stretches that are lost
    breaks: Markers  # where the recording was paused, cut or joined


def is_plainly_a_mark(description: str) -> bool:
    """As BAD_blink and EDGE boundary are, which no word could be."""
    return re.match(r"(?i)(bad|edge)(_| boundary)", description) is not None


def _spelled_words(notes: Markers) -> Array:
    """Where annotations spell out a text, those that are its words, "badly" and "edge" too."""
    texts = notes.code.tolist()
    one_word = np.array([re.fullmatch(r"[^\s_/\d]+", note) is not None for note in texts], bool)
    if len(set(notes.code[one_word].tolist())) < FEWEST_SPELLED:
        return np.zeros(len(notes), bool)
    capitals = np.array([note.isupper() for note in texts])
    usual_case = ~capitals | (capitals[one_word].mean() > 0.5)
    usual_length = notes.duration_s <= 2 * np.median(notes.duration_s[one_word]) + 0.01
    return one_word & usual_case & usual_length


def sort_annotations(notes: Markers, eeglab: bool = False) -> Annotations:
    """By MNE's rule, one that starts with "bad" marks a stretch, and with "edge" a break."""

    def starting(pattern: str) -> Array:
        return np.array([bool(re.match(pattern, note, re.I)) for note in notes.code.tolist()], bool)

    is_word = _spelled_words(notes)
    bad = starting("bad|comment/bad_") & ~is_word
    breaks = starting("edge|boundary|bad boundary|new segment") & ~is_word
    if eeglab:
        breaks |= notes.code == "boundary"
    return Annotations(notes[~bad & ~breaks], notes[bad], notes[breaks])
