"""Words meet the right samples, or the run is refused. Words on wrong samples would still train."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import dsi24
from dsi24 import TOLERANCE_S
from silentread import Array
from study.data import events
from study.data.events import Markers
from study.data.signals import Signal
from study.data.words import Words, counts_milliseconds
from study.text import is_refusal

MANY_UNPLACED = 0.1  # a share of the words, beyond which the cause is named
FEW = 3  # words or markers: fewer than this can be chance
STREAK = 5  # onsets in a row on markers, to take it that those are the words' markers
PHRASE = 10  # intervals in a row, to know the words' rhythm among markers
SAMPLED = 50  # phrases that are looked for, spread over the run
LONG_WORD = 10  # characters; §2.2 shows such a word for longer


def _distance_s(time_s: Array, others_s: Array) -> Array:
    """From each time to the nearest of the sorted `others_s`."""
    padded = np.concatenate([[-np.inf], others_s, [np.inf]])
    after = np.searchsorted(padded, np.nan_to_num(time_s)).clip(1, len(padded) - 1)
    return np.minimum(time_s - padded[after - 1], padded[after] - time_s)


def moments_s(markers: Markers, rate: float) -> Array:
    """The markers' times. One event can be marked twice, as by a pulse and an annotation."""
    return markers.time_s[np.diff(markers.time_s, prepend=-np.inf) > 1.5 / rate]


def _commonest(markers: Markers) -> Markers:
    ((code, _),) = Counter(markers.code.tolist()).most_common(1)
    return markers[markers.code == code]


def chosen_markers(signal: Signal, event: Sequence[str]) -> Markers:
    """Those that --event picks. Without it all, except on a line that may be inverted."""
    if events.is_none(event):
        return Markers()
    if event:
        chosen = signal.markers[events.have_code(signal.markers.code, event)]
        if not len(chosen):
            raise ValueError(
                f"no marker has the code {' or '.join(event)}, which --event asks for; "
                f"{signal.markers.listed()}"
            )
        return chosen
    return signal.markers_on(line for line in signal.lines if not line.rests_high)


# With only the words


def _strays(gap: Array, words: int) -> Array:
    """Pulses that crowd their neighbours, or stand far from both."""
    crowded = np.r_[False, gap < 0.6]
    crowded[1:-1] |= gap[:-1] + gap[1:] < 1.7 * np.quantile(gap, 0.1)  # two in the time of one
    alone = np.minimum(np.r_[np.inf, gap], np.r_[gap, np.inf]) > 2.5
    alone[-1] &= words % 100 != 1  # §2.2: then the last word follows a break
    return np.flatnonzero(crowded | alone)


def _out_of_step(gap: Array, words: Sequence[str]) -> Array:
    """With a pulse for each word, the gaps that the text does not explain.

    A pulse that marks the start or the end makes up for a missed one, and then only these tell.
    """
    closes = np.array([re.search(r"[^\w\s]$", word) is not None for word in words[:-1]])
    is_long = np.array([len(word) >= LONG_WORD for word in words[:-1]])
    before_break = np.arange(1, len(words)) % 100 == 0  # §2.2
    plain = ~(closes | is_long | before_break)
    if plain.sum() < FEW:
        return np.zeros(0, int)
    short, long = np.quantile(gap[plain], [0.1, 0.75])
    longest = long + (long - short)  # that jitter could give
    pause = plain & (gap > max(1.7 * short, longest))

    doubled = np.flatnonzero(pause & (gap < 3))  # longer gaps are breaks
    if 0 < len(doubled) <= FEW:  # more would need more spare pulses than can hide
        return doubled
    beside_a_stop = np.flatnonzero(pause & (np.roll(closes, 1) | np.roll(closes, -1)))
    if len(beside_a_stop) >= max(2, 0.8 * pause.sum()):
        return beside_a_stop
    ends = np.array([0, len(gap) - 1])
    return ends[plain[ends] & (gap[ends] > longest + 0.25)]


def by_count(pulse_s: Array, words: Sequence[str]) -> Array:
    """Pulse i is word i: so the counts must agree, and the rhythm must show nothing amiss."""
    counts = f"{len(words)} words and {len(pulse_s)} trigger pulses"
    if len(pulse_s) < FEW:
        if len(pulse_s) != len(words):
            raise ValueError(f"there are {counts}")
        return pulse_s

    def near(pulses: Array) -> str:
        if not len(pulses):
            return "at an end or a break"
        word = words[min(pulses[0], len(words) - 1)]
        return f"near word {pulses[0] + 1} ({word!r}), at {pulse_s[pulses[0]]:.1f} s"

    gap = np.diff(pulse_s) / np.median(np.diff(pulse_s))  # in typical intervals
    if len(pulse_s) < len(words):
        doubled = np.flatnonzero((gap > 1.7) & (gap < 3))
        raise ValueError(f"{counts}: a pulse is probably missing {near(doubled + 1)}")
    strays = _strays(gap, len(words))
    if len(pulse_s) > len(words):
        raise ValueError(f"{counts}: a pulse is probably spurious {near(strays)}")
    if len(strays):
        raise ValueError(
            f"{counts}, but the one {near(strays)} looks spurious, and would hide a missed one"
        )
    odd_gaps = _out_of_step(gap, words)
    if len(odd_gaps):
        raise ValueError(
            f"{counts}, but the gap {near(odd_gaps + 1)} is out of step, as if a spare pulse "
            "hid a missed one"
        )
    return pulse_s


def _by_count(markers: Markers, words: Words, rate: float, chosen: bool) -> Array:
    """Unless they were chosen, markers of several codes must leave no doubt which are words."""
    counts = Counter(markers.code.tolist())
    every_s = moments_s(markers, rate)
    n = len(words.word)
    if not chosen and len(counts) > 1:
        commonest = _commonest(markers)
        during = (every_s >= commonest.time_s[0]) & (every_s <= commonest.time_s[-1])
        if len(commonest) == n == during.sum() and len(every_s) - n < n / 2:  # others only around
            return by_count(commonest.time_s, words.word)
        mostly_one = 0.8 * n <= len(commonest) < n  # then the rest may only make up the number
        rare = {code for code, count in counts.items() if count < FEW}
        ends = {markers.code[0], markers.code[-1]}
        only_ends_rare = bool(rare) and rare <= ends  # as the start and the end of a run are marked
        if len(every_s) != n or mostly_one or only_ends_rare:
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


def _match(markers: Markers, shown_s: Array, rate: float, chosen: bool) -> Array:
    """Each word's marker in one unbroken stretch, or NaN."""
    try:
        time_s, confirmed = dsi24.match(moments_s(markers, rate), shown_s)
    except dsi24.Ambiguous:  # a steady rhythm, moved by a word, can meet a few other events
        others = len(markers) - len(_commonest(markers))
        markers = _commonest(markers)
        if chosen or not 0 < others < min(len(markers), len(shown_s)) / 3:
            raise
        time_s, confirmed = dsi24.match(moments_s(markers, rate), shown_s)
    if chosen or len(set(markers.code.tolist())) == 1:
        return np.where(confirmed, time_s, np.nan)

    # A key press can fall on a word by chance, so match again without such codes.
    markers = markers[_word_codes(markers, time_s)]
    time_s, confirmed = dsi24.match(moments_s(markers, rate), shown_s)
    # A marker for the start or the end can continue a regular rhythm, and pass for a word.
    hits = Counter(markers.code[_distance_s(markers.time_s, time_s) <= TOLERANCE_S].tolist())
    common = markers[np.array([hits[code] >= FEW for code in markers.code.tolist()])]
    if len(markers) / 2 < len(common) < len(markers):
        with suppress(dsi24.NoMatch):  # but Ambiguous is raised
            dsi24.match(moments_s(common, rate), shown_s)
    return np.where(confirmed, time_s, np.nan)


def _match_between_breaks(markers: Markers, shown_s: Array, signal: Signal, chosen: bool) -> Array:
    """The recording's clock stops at a break, so each stretch is matched alone."""
    onset_s = np.full(len(shown_s), np.nan)
    refusals = []
    for start_s, end_s in itertools.pairwise([-np.inf, *signal.breaks_s, np.inf]):
        inside = markers[(markers.time_s >= start_s) & (markers.time_s < end_s)]
        try:
            found_s = _match(inside, shown_s, signal.rate, chosen)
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
        onset_s[logged] = _match_between_breaks(markers, shown_s[logged], signal, chosen)
    else:
        onset_s[logged] = _match(markers, shown_s[logged], signal.rate, chosen)
    placed = np.flatnonzero(~np.isnan(onset_s[logged]))
    # A marker before each sentence fits too, to the sentences' first words.
    if not len(placed) or (not chosen and len(placed) < (placed[-1] - placed[0]) / 2):
        raise ValueError(f"only {len(placed)} of {logged.sum()} words have one marker of their own")
    return onset_s


# With onsets from the first sample


def _streaks(flags: Array) -> list[range]:
    """Each unbroken stretch of true flags."""
    edges = np.flatnonzero(np.diff(np.r_[False, flags, False]))
    return [range(start, stop) for start, stop in edges.reshape(-1, 2)]


def _without_other_events(markers: Markers, onset_s: Array, streaks: list[range]) -> Markers:
    """Less the codes that mostly fall between words, in `streaks` of words that have markers."""
    during = np.zeros(len(markers), bool)
    for words in streaks:
        span_s = onset_s[words[0]] - TOLERANCE_S, onset_s[words[-1]] + TOLERANCE_S
        during[slice(*np.searchsorted(markers.time_s, span_s))] = True
    on_word = _distance_s(markers.time_s, onset_s) <= TOLERANCE_S
    hits = Counter(markers.code[during & on_word].tolist())
    misses = Counter(markers.code[during & ~on_word].tolist())
    return markers[np.array([misses[code] <= 2 * hits[code] for code in markers.code.tolist()])]


def _parting(marker_s: Array, onset_s: Array, confirmed: Array) -> str | None:
    """Where onsets leave the words' markers for a while, and those go on without them."""
    unused_s = marker_s[_distance_s(marker_s, onset_s) > TOLERANCE_S]
    bounds_s = np.r_[-np.inf, onset_s, np.inf]
    for words in _streaks(~confirmed):
        between = (unused_s > bounds_s[words.start]) & (unused_s < bounds_s[words.stop + 1])
        if len(words) >= FEW and len(words) / 2 < between.sum() < 2.5 * len(words):
            return f"they leave its markers at word {words.start + 1}"
    return None


def _slip(marker_s: Array, onset_s: Array) -> str | None:
    """Where onsets are whole words off. In a steady rhythm, that shows only at the pauses."""
    is_used = _distance_s(marker_s, onset_s) <= TOLERANCE_S

    def fits_better(word: int, marker: int) -> bool:
        """Whether the next words all have markers, a spare one too, if `word` has `marker`."""
        move_s = marker_s[marker] - onset_s[word]
        moved_s = onset_s[word : word + 2 * PHRASE] + move_s
        nearby = slice(marker, marker + 6 * PHRASE)
        if (_distance_s(moved_s, marker_s[nearby]) > TOLERANCE_S).any():
            return False
        taken = _distance_s(marker_s[nearby], moved_s) <= TOLERANCE_S
        return abs(move_s) > 2 * TOLERANCE_S and 0.2 < is_used[nearby][taken].mean() < 1

    slipped = []
    suspects = np.flatnonzero(_distance_s(onset_s[:-PHRASE], marker_s) > TOLERANCE_S)
    for word in suspects[:: 1 + len(suspects) // SAMPLED].tolist():
        after = int(np.searchsorted(marker_s, onset_s[word]))
        near = range(max(0, after - 2 * PHRASE), min(len(marker_s), after + 2 * PHRASE))
        if any(fits_better(word, marker) for marker in near):
            slipped.append(word)
    return f"they slip by whole words from word {slipped[0] + 1}" if len(slipped) > 1 else None


def _shift(marker_s: Array, onset_s: Array, confirmed: Array) -> str | None:
    """Whether most onsets would fit markers if they were all moved, and more than do now."""
    if len(marker_s) < len(onset_s) / 2:
        return None
    try:
        time_s, fits = dsi24.match(marker_s, onset_s)
    except dsi24.NoMatch:
        return None
    except dsi24.Ambiguous:
        return None if confirmed.mean() > 0.5 else "they fit its markers only if moved"
    moved_s = (time_s - onset_s)[fits]
    if fits.sum() <= confirmed.sum() or np.count_nonzero(np.abs(moved_s) > TOLERANCE_S) < FEW:
        return None
    return f"they fit its markers only if moved, by {moved_s[0]:+.3f} s at the first word"


def _has_rhythm(marker_s: Array, onset_s: Array) -> bool:
    """Whether the words' intervals recur among the markers, whatever the clocks do over a run."""
    if min(len(marker_s), len(onset_s)) <= PHRASE:
        return False
    heard = sliding_window_view(np.diff(marker_s), PHRASE)
    phrases = sliding_window_view(np.diff(onset_s), PHRASE)[:: 1 + len(onset_s) // SAMPLED]
    found = [(np.abs(heard - x) <= TOLERANCE_S + 0.01 * x).all(axis=1).any() for x in phrases]
    return bool(np.mean(found) > 0.25)


def _elsewhere(marker_s: Array, onset_s: Array) -> bool:
    """Whether markers that miss the onsets are the words' all the same, unlike key presses."""
    if len(marker_s) < len(onset_s) / 2:
        return False
    as_many = abs(len(marker_s) - len(onset_s)) <= 0.1 * len(onset_s)
    words_answered = len(set(np.searchsorted(onset_s, marker_s)))
    one_after_each = words_answered >= 0.9 * len(marker_s)
    return (as_many and not one_after_each) or _has_rhythm(marker_s, onset_s)


def _contradiction(markers: Markers, onset_s: Array, rate: float, chosen: bool) -> str | None:
    """How the markers contradict an onset column, if they do. They may mark only other events."""
    onset_s = onset_s[~np.isnan(onset_s)]
    confirmed = _distance_s(onset_s, markers.time_s) <= TOLERANCE_S
    if confirmed.all() or min(len(onset_s), len(markers)) < STREAK:
        return None
    every_s = moments_s(markers, rate)
    streaks = [words for words in _streaks(confirmed) if len(words) >= STREAK]
    if streaks or confirmed.mean() > 0.5:  # the words have markers, and only those can speak
        own_s = moments_s(_without_other_events(markers, onset_s, streaks), rate)
        return (
            _parting(own_s, onset_s, confirmed)
            or _slip(every_s, onset_s)
            or _slip(_commonest(markers).time_s, onset_s)  # fixations on the beat can hide it
            or _shift(own_s, onset_s, confirmed)
        )

    shift = _shift(every_s, onset_s, confirmed)
    if shift or confirmed.sum() > len(every_s) / 2:  # those may mark some words only
        return shift
    if chosen:
        return f"only {confirmed.sum()} of them fall on those that --event picks"
    counts = Counter(markers.code.tolist())
    frequent = [code for code, count in counts.items() if count >= len(onset_s) / 2]
    candidates = [markers.time_s[markers.code == code] for code in frequent] or [every_s]
    if any(_elsewhere(marker_s, onset_s) for marker_s in candidates):
        return "the words seem to have markers, at other times"
    return None


def _checked_onsets(markers: Markers, onset_s: Array, signal: Signal, chosen: bool) -> Array:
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
    contradiction = _contradiction(markers, onset_s, signal.rate, chosen)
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
            parts.append(f"the {line.name} line rests high, so name the words' edge with --event")
        elif len(line.glitch_s):
            parts.append(f"{len(line.glitch_s)} spikes on the {line.name} line count as glitches")
    if words.clock_in_ms:
        parts.append("the log's clock was read as milliseconds")
    if len(set(signal.markers.code.tolist())) > 1:
        parts.append("name the words' codes with --event")
    if words.shown_at is not None:
        parts.append("an onset column needs no markers")
    else:
        column = " or ".join(words.clock_columns[:4]) or "NAME"
        parts.append(f"--time-column {column}, or an onset or shown_at column, goes by time")
    return "; ".join(parts)


def onsets_s(signal: Signal, words: Words, event: Sequence[str] = ()) -> Array:
    """Each word's onset, in seconds from the first sample. NaN where it has none."""
    if words.are_markers and words.onset is not None:
        return words.onset
    chosen = bool(event) and not words.event_applied
    markers = chosen_markers(signal, event if chosen else ())
    if signal.epoch_samples:
        if event and signal.table and len(words.word) == len(signal.annotations):
            picked = np.isin(signal.annotations.time_s, markers.time_s)
            return np.where(picked, signal.annotations.time_s, np.nan)
        return _by_epoch(markers.time_s, words)
    if words.onset is not None:
        return _checked_onsets(markers, words.onset, signal, chosen)
    try:
        if words.shown_at is not None:
            return _by_time(markers, words.shown_at, signal, chosen)
        return _by_count(markers, words, signal.rate, chosen)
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
