"""A recording's markers, with their codes: from trigger lines and from annotations."""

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
LONGEST_DIP_S = 0.04  # a mostly high line that drops for less than this may be inverted
PORT_BITS = 0xFF  # of a parallel port
MOST_ONSETS_HZ = 20  # a trigger line that signals more often than this is floating
FEWEST_SPELLED = 5  # distinct one-word annotations, to take it that annotations spell out text
LISTED_CODES = 12
TOGETHER = " / "  # joins the codes of events that share an epoch's time zero
BAD = "bad|comment/bad(_| boundary)"  # how an annotation starts if it marks a stretch as lost
BREAK = "edge|boundary|(comment/)?(bad|edge) boundary|new segment"  # and if it marks a pause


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

    def moments_s(self, rate: float) -> Array:
        """Their times. One event can be marked twice, as by a pulse and an annotation."""
        return self.time_s[np.diff(self.time_s, prepend=-np.inf) > 1.5 / rate]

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


def _codes_named(name: str, codes: set[str]) -> set[str]:
    """The code itself, or failing that ever looser readings of it."""
    wanted = _comparable(name)
    loose = {code: _comparable(code) for code in codes}
    return (
        codes & {name}
        or {code for code in codes if loose[code] == wanted}
        or {code for code in codes if f"/{wanted}/" in f"/{loose[code]}/"}
        or {code for code in codes if loose[code] == f"stimulus/s{wanted}"}  # BrainVision's value
    )


def have_code(codes: Array, chosen: Sequence[str]) -> Array:
    """Which `codes` --event picks."""
    distinct = set(codes.tolist())
    picked = {code for name in chosen for code in _codes_named(name, distinct)}
    return np.array([code in picked for code in codes.tolist()], bool)


def is_keyword(chosen: Sequence[str], *keywords: str) -> bool:
    """Whether --event is one word that is no code: none, or all."""
    return len(chosen) == 1 and chosen[0].casefold() in keywords


# Trigger lines


class Line(NamedTuple):
    """What one trigger line says."""

    name: str
    markers: Markers
    glitches: int = 0
    floating: bool = False  # it holds only noise, and gives no markers
    rests_high: bool = False  # so either edge may be the onset, and the user must say which


def _high_or_low(x: Array) -> Array | None:
    """An analogue line, such as a photodiode's, as 1 and 0. None if it is often in between."""
    share = (x - x.min()) / (np.ptp(x) or 1)
    high = np.count_nonzero(share >= 0.75)
    low = np.count_nonzero(share <= 0.25)
    in_between = len(x) - high - low
    return (share > 0.5).astype(np.int64) if in_between <= min(high, low) / 2 else None


def _levels(x: Array, rate: float) -> Array | None:
    """A line's whole-number levels, or None if it holds only noise."""
    if not np.isfinite(x).all():
        return None
    readings: list[Array | None] = []
    whole = np.round(x).astype(np.int64)
    is_stepped = np.mean(x[1:] != x[:-1]) < 0.2
    is_whole = np.abs(x - whole).max() < 0.25
    if (is_stepped or is_whole) and (whole.any() or not x.any()):
        readings += [whole, whole & PORT_BITS]  # the inputs above the port's may float
    readings.append(_high_or_low(x))
    most_changes = 2 * MOST_ONSETS_HZ * len(x) / rate + 10
    for level in readings:
        if level is not None and np.count_nonzero(np.diff(level)) <= most_changes:
            return level
    return None


def _rests_high(level: Array, rest: int, rate: float) -> bool:
    """Whether the line stays at `rest` between pulses, and not only while a word is shown."""
    at_rest = level == rest
    if rest == 0 or at_rest.mean() <= 0.5:
        return False
    changes = np.flatnonzero(np.diff(at_rest))
    if at_rest[0] or at_rest[-1]:
        return True
    dips_s = (changes[2::2] - changes[1:-1:2]) / rate
    return len(dips_s) > 0 and bool(np.median(dips_s) <= LONGEST_DIP_S)


def read_line(name: str, x: Array, rate: float) -> Line:
    level = _levels(np.asarray(x, float), rate)
    if level is None:
        return Line(name, Markers(), floating=True)

    always_set = np.bitwise_and.reduce(level)
    if np.median(level) != always_set:  # held codes may all be odd, so the port's own bits stay
        always_set &= ~PORT_BITS
    level = level & ~always_set
    rest = int(np.median(level))

    longest_glitch = max(2, round(LONGEST_GLITCH_S * rate))
    onset, code, glitch = dsi24.events(level, longest_glitch)
    rests_high = _rests_high(level, rest, rate)
    if rests_high:
        away = dsi24.events(level ^ rest, longest_glitch)
        onset = np.concatenate([away.onset, onset[code == rest]])
        code = np.concatenate([away.code ^ rest, code[code == rest]])
        glitch = away.glitch
    markers = Markers.of(onset / rate, [str(value) for value in code.tolist()])
    return Line(name, markers, len(glitch), rests_high=rests_high)


# Annotations


class Annotations(NamedTuple):
    markers: Markers
    bad: Markers  # stretches that are lost
    breaks: Markers  # where the recording was paused, cut or joined


def is_plainly_a_mark(description: str) -> bool:
    """As BAD_blink and EDGE boundary are, which no word could be."""
    return re.match(r"(?i)(bad|edge)(_| boundary)", description) is not None


def may_be_a_mark(description: str) -> bool:
    return re.match(f"{BAD}|{BREAK}", description, re.I) is not None


def _spelled_words(notes: Markers) -> Array:
    """Where annotations spell out a text, those that are its words, "badly" and "edge" too."""
    texts = notes.code.tolist()
    one_word = np.array([re.fullmatch(r"[^\s_/\d]+", note) is not None for note in texts], bool)
    if len(set(notes.code[one_word].tolist())) < FEWEST_SPELLED:
        return np.zeros(len(notes), bool)
    capitals = np.array([note.isupper() for note in texts])
    usual_case = ~capitals | (capitals[one_word].mean() > 0.5)
    duration_s = np.nan_to_num(notes.duration_s)
    usual_length = duration_s <= 2 * np.median(duration_s[one_word]) + 0.01
    return one_word & usual_case & usual_length


def sort_annotations(notes: Markers, eeglab: bool = False) -> Annotations:
    """By MNE's rule, one that starts with "bad" marks a stretch, and with "edge" a break."""

    def starting(pattern: str) -> Array:
        return np.array([bool(re.match(pattern, note, re.I)) for note in notes.code.tolist()], bool)

    is_word = _spelled_words(notes)
    bad = starting(BAD) & ~is_word
    breaks = starting(BREAK) & ~is_word
    if eeglab:
        breaks |= notes.code == "boundary"
    return Annotations(notes[~bad & ~breaks], notes[bad], notes[breaks])
