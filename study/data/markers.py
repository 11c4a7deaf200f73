"""Words meet the right samples, or the run is refused. Words on wrong samples would still train."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

import dsi24
from dsi24 import TOLERANCE_S
from silentread import Array
from study.data import events
from study.data.events import Markers
from study.data.signals import Signal
from study.data.words import Words, counts_milliseconds
from study.text import is_refusal

MANY_UNPLACED = 0.1  # a share of the words, beyond which the cause is named
FEWEST_SHIFTED = 5  # onsets that must fit markers elsewhere, to contradict an onset column


def _distance_s(time_s: Array, others_s: Array) -> Array:
    """From each time to the nearest of the sorted `others_s`."""
    padded = np.concatenate([[-np.inf], others_s, [np.inf]])
    after = np.searchsorted(padded, np.nan_to_num(time_s)).clip(1, len(padded) - 1)
    return np.minimum(time_s - padded[after - 1], padded[after] - time_s)


def moments_s(markers: Markers, rate: float) -> Array:
    """The markers' times. One event can be marked twice, as by a pulse and an annotation."""
    return markers.time_s[np.diff(markers.time_s, prepend=-np.inf) > 1.5 / rate]


def chosen_markers(signal: Signal, event: Sequence[str]) -> Markers:
    """Those that --event picks. Without it all, except on a line that may be inverted."""
    if [code.casefold() for code in event] == ["none"]:
        return Markers()
    if event:
        chosen = signal.markers[events.have_code(signal.markers.code, event)]
        if not len(chosen):
            raise ValueError(
                f"no marker has the code {' or '.join(event)}, which --event asks for; "
                f"{signal.markers.listed()}"
            )
        return chosen
    upright = [line.markers for line in signal.lines if not line.rests_high]
    return sum(upright, signal.annotations)


# With only the words


def _strays(pulse_s: Array, words: int) -> Array:
    """Pulses that crowd their neighbours, or stand far from both."""
    gap_s = np.diff(pulse_s)
    gap = gap_s / np.median(gap_s)  # in typical intervals
    crowded = np.r_[False, gap < 0.6]
    crowded[1:-1] |= gap[:-1] + gap[1:] < 1.7 * np.quantile(gap, 0.1)  # two in the time of one
    alone = np.minimum(np.r_[np.inf, gap], np.r_[gap, np.inf]) > 2.5
    alone[-1] &= words % 100 != 1  # §2.2: then the last word follows a break
    return np.flatnonzero(crowded | alone)


def by_count(pulse_s: Array, words: Sequence[str]) -> Array:
    """Pulse i is word i: so the counts must agree, and no pulse may look stray."""
    if len(pulse_s) < 3:
        if len(pulse_s) != len(words):
            raise ValueError(f"{len(words)} words and {len(pulse_s)} trigger pulses")
        return pulse_s

    def near(pulse: int) -> tuple[int, str, float]:
        return pulse + 1, words[min(pulse, len(words) - 1)], pulse_s[pulse]

    strays = _strays(pulse_s, len(words))
    gap = np.diff(pulse_s) / np.median(np.diff(pulse_s))
    doubled = np.flatnonzero((gap > 1.7) & (gap < 3))  # longer gaps are breaks
    missing = len(pulse_s) < len(words)
    suspects = doubled + 1 if missing else strays
    if len(pulse_s) == len(words) and not len(strays):
        return pulse_s
    raise ValueError(
        f"{len(words)} words and {len(pulse_s)} trigger pulses: a pulse is probably "
        + ("missing " if missing else "spurious ")
        + (
            "near word {} ({!r}), at {:.1f} s".format(*near(suspects[0]))
            if len(suspects)
            else "at an end or a break"
        )
        + (", and would hide a missed one" if len(pulse_s) == len(words) else "")
    )


def _by_count(markers: Markers, words: Words, rate: float, chosen: bool) -> Array:
    """Unless they were chosen, markers of several codes must leave no doubt which are words."""
    counts = Counter(markers.code.tolist())
    every_s = moments_s(markers, rate)
    n = len(words.word)
    if not chosen and len(counts) > 1:
        (code, count), *_ = counts.most_common(1)
        if count == n and len(every_s) - n < n / 2:  # the others are too few to be the words
            return by_count(markers[markers.code == code].time_s, words.word)
        mostly_one = count >= 0.8 * n and count < n  # then the rest may only make up the number
        if len(every_s) != n or mostly_one:
            raise ValueError(f"{n} words and {len(every_s)} markers with {len(counts)} codes")
    return by_count(every_s, words.word)


# With the stimulus program's clock


def _word_codes(markers: Markers, placed_s: Array) -> Array:
    """Which markers have a code that mostly falls on words, from the first word to the last."""
    on_word = _distance_s(markers.time_s, placed_s) <= TOLERANCE_S
    during = on_word | ((markers.time_s > placed_s[0]) & (markers.time_s < placed_s[-1]))
    hits = Counter(markers.code[on_word].tolist())
    chances = Counter(markers.code[during].tolist())
    return np.array([2 * hits[code] >= max(1, chances[code]) for code in markers.code.tolist()])


def _match(markers: Markers, shown_s: Array, rate: float) -> Array:
    """Each word's marker in one unbroken stretch, or NaN."""
    time_s, confirmed = dsi24.match(moments_s(markers, rate), shown_s)
    if len(set(markers.code.tolist())) == 1:
        return np.where(confirmed, time_s, np.nan)

    # A key press can fall on a word by chance, so match again without such codes.
    markers = markers[_word_codes(markers, time_s)]
    time_s, confirmed = dsi24.match(moments_s(markers, rate), shown_s)
    # A marker for the start or the end can continue a regular rhythm, and pass for a word.
    counts = Counter(markers.code.tolist())
    ends = [i for i in (0, len(markers) - 1) if counts[markers.code[i]] == 1]
    if ends and max(counts.values()) > 2:
        with suppress(dsi24.NoMatch):  # but Ambiguous is raised
            dsi24.match(moments_s(markers[np.delete(np.arange(len(markers)), ends)], rate), shown_s)
    return np.where(confirmed, time_s, np.nan)


def _match_between_breaks(markers: Markers, shown_s: Array, signal: Signal) -> Array:
    """The recording's clock stops at a break, so each stretch is matched alone."""
    onset_s = np.full(len(shown_s), np.nan)
    refusals = []
    for start_s, end_s in itertools.pairwise([-np.inf, *signal.breaks_s, np.inf]):
        inside = markers[(markers.time_s >= start_s) & (markers.time_s < end_s)]
        try:
            found_s = _match(inside, shown_s, signal.rate)
        except (dsi24.NoMatch, dsi24.Ambiguous) as error:
            refusals.append((len(inside), str(error)))
            continue
        placed = np.flatnonzero(~np.isnan(found_s))
        if len(placed) and not np.isnan(onset_s[placed[0] :]).all():
            raise ValueError(f"the same words fit before and after its pause at {start_s:.1f} s")
        onset_s[placed] = found_s[placed]
    if np.isnan(onset_s).all() and refusals:
        raise ValueError(f"it was paused or cut at {signal.breaks_s[0]:.1f} s: {max(refusals)[1]}")
    return onset_s


def _by_time(markers: Markers, shown_s: Array, signal: Signal, chosen: bool) -> Array:
    onset_s = np.full(len(shown_s), np.nan)
    logged = ~np.isnan(shown_s)
    if signal.breaks_s:
        onset_s[logged] = _match_between_breaks(markers, shown_s[logged], signal)
    else:
        onset_s[logged] = _match(markers, shown_s[logged], signal.rate)
    placed = np.flatnonzero(~np.isnan(onset_s[logged]))
    # A marker before each sentence fits too, to the sentences' first words.
    if not len(placed) or (not chosen and len(placed) < (placed[-1] - placed[0]) / 2):
        raise ValueError(f"only {len(placed)} of {logged.sum()} words have one marker of their own")
    return onset_s


# With onsets from the first sample


def _contradiction(markers: Markers, onset_s: Array, rate: float) -> str | None:
    """How the markers contradict an onset column, if they do. They may mark only other events."""
    onset_s = onset_s[~np.isnan(onset_s)]
    confirmed = _distance_s(onset_s, markers.time_s) <= TOLERANCE_S
    on_word = _distance_s(markers.time_s, onset_s) <= TOLERANCE_S
    if confirmed.mean() > 0.5:  # then only the codes that are the words' can speak against it
        markers = markers[np.isin(markers.code, markers.code[on_word])]
        markers = markers[_word_codes(markers, onset_s[confirmed])]
        on_word = _distance_s(markers.time_s, onset_s) <= TOLERANCE_S
        onset_s = onset_s[~confirmed]
        markers = markers[~on_word]
    if min(len(onset_s), len(markers)) < FEWEST_SHIFTED:
        return None
    try:
        time_s, fits = dsi24.match(moments_s(markers, rate), onset_s)
        return f"they fit its markers only if moved by {np.median((time_s - onset_s)[fits]):+.3f} s"
    except dsi24.Ambiguous:
        return "they fit its markers only if moved"
    except dsi24.NoMatch:
        pass
    for code, count in Counter(markers.code.tolist()).items():
        follows = np.searchsorted(onset_s, markers.time_s[markers.code == code])
        one_after_each = len(set(follows)) == count and np.ptp(follows) < len(onset_s)
        if abs(count - len(onset_s)) <= 0.1 * len(onset_s) and not one_after_each:
            return f'"{code}" has as many markers as there are such words, at other times'
    return None


def _checked_onsets(markers: Markers, onset_s: Array, signal: Signal) -> Array:
    if counts_milliseconds(onset_s) and np.nanmax(onset_s) > signal.length_s:
        raise ValueError(
            f"onset reaches {np.nanmax(onset_s):g} in {signal.length_s:.0f} s, so it looks like "
            "milliseconds or samples; give seconds, or --time-column onset for a log's own clock"
        )
    if ((onset_s < 0) | (onset_s > signal.length_s)).mean() > 0.5:
        raise ValueError(
            f"most onsets lie outside its {signal.length_s:.0f} s (they reach "
            f"{np.nanmax(onset_s):g}); give seconds from the first sample, or --time-column onset "
            "to match them to its markers"
        )
    contradiction = _contradiction(markers, onset_s, signal.rate)
    if contradiction:
        raise ValueError(
            f"the onset column contradicts the recording's trigger pulses: {contradiction} "
            f"({markers.listed()}); give --time-column onset to use the markers' times, or "
            "--event none if the column is right"
        )
    return onset_s


# With cut epochs


def _by_epoch(zero_s: Array, words: Words) -> Array:
    """One epoch for each word, for each row of the table, or for each word not excluded."""
    if len(zero_s) == len(words.word):
        return zero_s
    if words.is_word is not None and len(zero_s) == len(words.is_word):
        return zero_s[words.is_word]
    if len(zero_s) != (~words.exclude).sum():
        raise ValueError(
            f"{len(zero_s)} epochs, but {len(words.word)} words of which {(~words.exclude).sum()} "
            "are not excluded; set exclude to 1 for each word whose epoch was dropped, or pick "
            "the words' epochs with --event"
        )
    onset_s = np.full(len(words.word), np.nan)
    onset_s[~words.exclude] = zero_s
    return onset_s


def _remedy(signal: Signal, words: Words, event: Sequence[str]) -> str:
    """What to try when words and markers cannot be paired."""
    parts = [signal.markers.listed()]
    for line in signal.lines:
        if line.floating:
            parts.append(f"the {line.name} line holds only noise")
        elif line.rests_high and not event:
            parts.append(f"the {line.name} line rests high, so name its pulses with --event")
        elif len(line.glitch_s):
            parts.append(f"{len(line.glitch_s)} spikes on the {line.name} line count as glitches")
    if words.clock_in_ms:
        parts.append("the log's clock was read as milliseconds")
    if len(set(signal.markers.code.tolist())) > 1:
        parts.append("name the words' codes with --event")
    if words.shown_at is not None:
        parts.append("an onset column needs no markers")
    else:
        column = words.clock_columns[0] if words.clock_columns else "NAME"
        parts.append(f"--time-column {column}, or an onset or shown_at column, goes by time")
    return "; ".join(parts)


def onsets_s(signal: Signal, words: Words, event: Sequence[str] = ()) -> Array:
    """Each word's onset, in seconds from the first sample. NaN where it has none."""
    if words.are_markers and words.onset is not None:
        return words.onset
    markers = chosen_markers(signal, () if words.event_applied else event)
    if signal.epoch_samples:
        if event and signal.table and len(words.word) == len(signal.annotations):
            picked = np.isin(signal.annotations.time_s, markers.time_s)
            return np.where(picked, signal.annotations.time_s, np.nan)
        return _by_epoch(markers.time_s, words)
    if words.onset is not None:
        return _checked_onsets(markers, words.onset, signal)
    try:
        if words.shown_at is not None:
            return _by_time(markers, words.shown_at, signal, chosen=bool(event))
        return _by_count(markers, words, signal.rate, chosen=bool(event))
    except ValueError as error:
        if not is_refusal(error):
            raise
        raise ValueError(f"{error}; {_remedy(signal, words, event)}") from None


def why_unplaced(signal: Signal, words: Words, onset_s: Array) -> str | None:
    """Where many words have found no marker, the likeliest cause and its remedy."""
    unplaced = np.isnan(onset_s) & ~words.exclude
    if unplaced.mean() <= MANY_UNPLACED or signal.epoch_samples:
        return None
    start = f"{unplaced.sum()} of {len(unplaced)} words have no pulse"
    if words.shown_at is None or np.isnan(words.shown_at[unplaced]).mean() > 0.5:
        return f"{start}, because their time is empty; fill it in, or drop such rows with --where"
    placed = ~np.isnan(onset_s)
    lead_s = np.interp(words.shown_at, words.shown_at[placed], (onset_s - words.shown_at)[placed])
    expected_s = (words.shown_at + lead_s)[unplaced & ~np.isnan(words.shown_at)]
    if ((expected_s < 0) | (expected_s > signal.length_s)).mean() > 0.5:
        return (
            f"{start}, because the recording began late or ended early; set exclude to 1 for them"
        )
    at_words = signal.markers[_distance_s(signal.markers.time_s, expected_s) <= TOLERANCE_S]
    if len(at_words) > len(expected_s) / 2:
        return f"{start} of their own, but {at_words.counts()} fall on them; pick with --event"
    glitch_s = np.sort(np.concatenate([[], *(line.glitch_s for line in signal.lines)]))
    if (_distance_s(expected_s, glitch_s) <= TOLERANCE_S).mean() > 0.5:
        return f"{start}, because theirs are short enough to be glitches; give an onset column"
    if signal.breaks_s:
        return f"{start}, because it was paused or cut; give an onset column to keep them"
    return (
        f"{start}: the amplifier missed them, as it does pulses shorter than a sample, or the log "
        f"is over {1000 * TOLERANCE_S:g} ms off; give an onset column to keep them"
    )
