"""Words meet the right samples, or the run is refused. Words on wrong samples would still train.

`word_markers` is the rule for which markers are words. Each word then finds its own: by count, by
the log's clock, or by the `onset` that it has already.
"""

import itertools
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

import dsi24
from dsi24 import TOLERANCE_S
from silentread import Array
from study.data.markers import Markers, have_code, is_keyword
from study.data.signals import Signal
from study.data.words import UNKNOWN, Words, counts_milliseconds
from study.text import Refusal

MOST = 0.8  # of the words
FEW = 3  # words or markers: fewer than this can be chance
LONG_WORD = 10  # characters; §2.2 shows such a word for longer
LATE_FRAME_S = 0.04  # how far an onset may lie from its marker


def _distance_s(time_s: Array, others_s: Array) -> Array:
    """From each time to the nearest of the sorted `others_s`."""
    padded = np.concatenate([[-np.inf], others_s, [np.inf]])
    after = np.searchsorted(padded, np.nan_to_num(time_s)).clip(1, len(padded) - 1)
    return np.minimum(time_s - padded[after - 1], padded[after] - time_s)


def _fall_on(time_s: Array, others_s: Array, tolerance_s: float = TOLERANCE_S) -> Array:
    return _distance_s(time_s, np.sort(others_s[~np.isnan(others_s)])) <= tolerance_s


# Which markers are words


def chosen_markers(signal: Signal, event: Sequence[str]) -> Markers:
    """Those that --event picks. Without it all, except on a line that may be inverted."""
    if is_keyword(event, "none"):
        return Markers()
    if not event or is_keyword(event, "all"):
        return signal.markers_on(line for line in signal.lines if not line.rests_high)
    chosen = signal.markers[have_code(signal.markers.code, event)]
    if not len(chosen):
        raise Refusal(
            f"no marker has the code {' or '.join(event)}, which --event asks for; "
            f"{signal.markers.listed()}"
        )
    return chosen


def _check_codes(found: Markers, own: Markers, word_s: Array, is_given: bool) -> None:
    """Where one code does not serve every word, the words could be a beat off on other codes."""
    counts = Counter(own.code.tolist())
    if len(counts) > 1 and not _fall_on(own.time_s, word_s, LATE_FRAME_S).all():
        raise Refusal("the words fall on several codes, which mark other events too")
    if is_given:
        beat_s = np.nanmedian(np.diff(word_s))
        others_s = found.time_s[~_fall_on(found.time_s, own.time_s)]
        if _fall_on(others_s, np.r_[word_s - beat_s, word_s + beat_s]).any():
            raise Refusal("other markers keep the words' beat, so the onsets could be a word off")
    else:
        rare = {code for code, count in counts.items() if count < FEW}
        if rare and rare <= {own.code[0], own.code[-1]}:
            raise Refusal("the first or last word falls on a code that may mark the start or end")


def word_markers(found: Markers, words: Words, signal: Signal) -> Markers:
    """The rule without --event, as docs/data.md gives it."""
    n = len(words.word)
    counts = Counter(found.code.tolist())
    codes = {code for code, count in counts.most_common(1) if count >= MOST * n}
    own = found[np.isin(found.code, list(codes))]

    expected_s = words.onset
    if words.shown_at is not None:
        expected_s, _ = _by_time(own or found, words.shown_at, signal)
    if expected_s is not None:
        lacking_s = expected_s[~_fall_on(expected_s, own.time_s, LATE_FRAME_S)]
        if len(lacking_s):  # the codes that those words fall on count too, if nothing is amiss
            codes.update(found.code[_fall_on(found.time_s, lacking_s)])
            own = found[np.isin(found.code, list(codes))]
            _check_codes(found, own, expected_s, is_given=words.onset is not None)

    others = ~_fall_on(found.time_s, own.time_s, 1.5 / signal.rate)
    if len(own) < MOST * n or others.sum() >= n / 2:
        raise Refusal(f"{n} words and {len(found)} markers leave a doubt which markers are words")
    return own


def unknown_words(signal: Signal, event: Sequence[str]) -> Words:
    """A trial for each marker."""
    chosen = chosen_markers(signal, event)
    onset_s = chosen.moments_s(signal.rate)
    if not len(onset_s) or (not event and len(set(chosen.code.tolist())) > 1):
        raise Refusal(
            "it has no words file, so name the words' markers with --event; "
            f"{signal.markers.listed()}"
        )
    return Words([UNKNOWN] * len(onset_s), np.zeros(len(onset_s), bool), onset_s, are_markers=True)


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
            raise Refusal(f"there are {counts}")
        return pulse_s

    def near(pulses: Array) -> str:
        if not len(pulses):
            return "at an end or a break"
        word = words[min(pulses[0], len(words) - 1)]
        return f"near word {pulses[0] + 1} ({word!r}), at {pulse_s[pulses[0]]:.1f} s"

    gap = np.diff(pulse_s) / np.median(np.diff(pulse_s))  # in typical intervals
    if len(pulse_s) < len(words):
        doubled = np.flatnonzero((gap > 1.7) & (gap < 3))
        raise Refusal(f"{counts}: a pulse is probably missing {near(doubled + 1)}")
    strays = _strays(gap, len(words))
    if len(pulse_s) > len(words):
        raise Refusal(f"{counts}: a pulse is probably spurious {near(strays)}")
    if len(strays):
        raise Refusal(
            f"{counts}, but the one {near(strays)} looks spurious, and would hide a missed one"
        )
    odd_gaps = _out_of_step(gap, words)
    if len(odd_gaps):
        raise Refusal(
            f"{counts}, but the gap {near(odd_gaps + 1)} is out of step, as if a spare pulse "
            "hid a missed one"
        )
    return pulse_s


# With the stimulus program's clock


def _by_time(found: Markers, shown_s: Array, signal: Signal) -> tuple[Array, Array]:
    """Where each word should lie, or NaN, and whether it has a marker there.

    The recording's clock stops at a break, so each stretch is matched alone.
    """
    expected_s = np.full(len(shown_s), np.nan)
    confirmed = np.zeros(len(shown_s), bool)
    logged = np.flatnonzero(~np.isnan(shown_s))
    marker_s = found.moments_s(signal.rate)
    refusals = [(0, "no word has a marker of its own")]
    for start_s, end_s in itertools.pairwise([-np.inf, *signal.breaks_s, np.inf]):
        inside_s = marker_s[(marker_s >= start_s) & (marker_s < end_s)]
        try:
            time_s, fits = dsi24.match(inside_s, shown_s[logged])
        except dsi24.Refusal as error:
            refusals.append((len(inside_s), str(error)))
            continue
        if fits.any() and confirmed[logged[fits.argmax()] :].any():
            raise Refusal(f"the same words fit before and after its pause at {start_s:.1f} s")
        here = (time_s >= start_s) & (time_s < end_s) & ~confirmed[logged]
        expected_s[logged[here]] = time_s[here]
        confirmed[logged[fits]] = True
    if not confirmed.any():
        raise Refusal(max(refusals)[1])
    return expected_s, confirmed


# With onsets from the first sample


def _check_unit(onset_s: Array, signal: Signal) -> None:
    if ((onset_s < 0) | (onset_s > signal.length_s)).mean() > 0.5:
        unit = ", and look like milliseconds or samples" if counts_milliseconds(onset_s) else ""
        raise Refusal(
            f"most onsets lie outside its {signal.length_s:.0f} s (they reach "
            f"{np.nanmax(onset_s):g}{unit}); give seconds from the first sample, or --time-column "
            "onset to match them to its markers"
        )


def _check_onsets(own: Markers, onset_s: Array) -> None:
    """A marker may be missed, or be spare. Both at once are what a shift looks like."""
    onset_s = onset_s[~np.isnan(onset_s)]
    lacking = np.flatnonzero(~_fall_on(onset_s, own.time_s, LATE_FRAME_S))
    reach_s = 1.5 * np.median(np.diff(onset_s)) if len(onset_s) > 1 else 0
    nearby = (own.time_s > onset_s[0] - reach_s) & (own.time_s < onset_s[-1] + reach_s)
    spare = nearby & ~_fall_on(own.time_s, onset_s, LATE_FRAME_S)
    if len(lacking) and (spare.any() or (len(own) and not nearby.any())):
        raise Refusal(
            f"the onset column contradicts the recording's markers: {len(lacking)} words have no "
            f"marker, from word {lacking[0] + 1} on, and other markers have no word"
        )


# With cut epochs


def _by_epoch(zero_s: Array, words: Words) -> Array:
    """One epoch for each word, for each row of the table, or for each word not excluded."""
    if len(zero_s) == len(words.word):
        return zero_s
    if words.is_word is not None and len(zero_s) == len(words.is_word):
        return zero_s[words.is_word]
    if len(zero_s) != (~words.exclude).sum():
        raise Refusal(
            f"{len(zero_s)} epochs, but {len(words.word)} words of which {(~words.exclude).sum()} "
            "are not excluded; set exclude to 1 for each word whose epoch was dropped, or pick "
            "the words' epochs with --event"
        )
    onset_s = np.full(len(words.word), np.nan)
    onset_s[~words.exclude] = zero_s
    return onset_s


def _remedy(signal: Signal, words: Words) -> str:
    """What to try when words and markers cannot be paired."""
    parts = [signal.markers.listed(), *signal.line_faults]
    if len(signal.markers):
        parts.append("name the words' codes with --event, or give --event all")
    if words.onset is not None:
        parts.append("--time-column onset takes the markers' times, and --event none the column's")
    elif words.shown_at is not None:
        parts.append("an onset column needs no markers")
    else:
        column = " or ".join(words.clock_columns[:4]) or "NAME"
        parts.append(f"--time-column {column}, or an onset or shown_at column, goes by time")
    return "; ".join(parts)


def _placed(found: Markers, words: Words, signal: Signal, is_chosen: bool) -> Array:
    if words.onset is not None:
        if words.other_onset is not None:  # the table itself says that those are no words
            listed = _fall_on(found.time_s, words.other_onset)
            found = found[~listed | _fall_on(found.time_s, words.onset)]
        if is_chosen or len(found) >= max(FEW, len(words.word) / 2):  # or they are other events'
            _check_onsets(found if is_chosen else word_markers(found, words, signal), words.onset)
        return words.onset
    own = found if is_chosen else word_markers(found, words, signal)
    if words.shown_at is None:
        return by_count(own.moments_s(signal.rate), words.word)
    expected_s, confirmed = _by_time(own, words.shown_at, signal)
    return np.where(confirmed, expected_s, np.nan)


def onsets_s(signal: Signal, words: Words, event: Sequence[str] = ()) -> Array:
    """Each word's onset, in seconds from the first sample. NaN where it has none."""
    if words.are_markers and words.onset is not None:
        return words.onset
    if words.event_applied:  # to the table's rows, which list the markers
        event = ["all"]
    found = chosen_markers(signal, event)
    if signal.epoch_samples:
        zero_s = signal.annotations.time_s
        if signal.table and len(words.word) == len(zero_s):
            return np.where(np.isin(zero_s, found.time_s), zero_s, np.nan)
        return _by_epoch(found.time_s, words)
    if words.onset is not None:
        _check_unit(words.onset, signal)
    try:
        return _placed(found, words, signal, is_chosen=bool(event))
    except Refusal as error:
        raise Refusal(f"{error}; {_remedy(signal, words)}") from None


def why_unplaced(signal: Signal, words: Words, onset_s: Array) -> str | None:
    """A warning, where over a tenth of the words have found no marker."""
    unplaced = np.isnan(onset_s) & ~words.exclude
    if unplaced.mean() <= 0.1 or signal.epoch_samples:
        return None
    return (
        f"{unplaced.sum()} of {len(unplaced)} words have no marker, from word "
        f"{unplaced.argmax() + 1} on: their time is empty, the recording lacks that stretch, or "
        f"their pulses were missed; {_remedy(signal, words)}"
    )
