"""Words meet the right samples, or the run is refused. One missed pulse would still train."""

from __future__ import annotations

import numpy as np

import dsi24
from silentread import Array
from study.data.signals import Signal
from study.data.words import Words


def by_count(pulse_s: Array, words: list[str]) -> Array:
    """With only words, pulse i is word i: so the counts must agree, and no pulse may look stray."""
    counts = f"{len(words)} words and {len(pulse_s)} trigger pulses"
    remedy = "give the words an onset or a shown_at column"
    if len(pulse_s) < 3:
        if len(pulse_s) == len(words):
            return pulse_s
        raise ValueError(f"{counts}; {remedy}")

    def place(pulse: int) -> str:
        word = words[min(pulse, len(words) - 1)]
        return f"near word {pulse + 1} ({word!r}), at {pulse_s[pulse]:.1f} s"

    gaps = np.diff(pulse_s) / np.median(np.diff(pulse_s))  # in typical intervals
    alone = np.minimum(np.r_[np.inf, gaps], np.r_[gaps, np.inf]) > 2.5
    alone[-1] &= len(words) % 100 != 1  # §2.2: then the last word follows a break
    stray = np.flatnonzero(np.r_[False, gaps < 0.6] | alone)
    if len(pulse_s) < len(words):
        doubled = np.where(gaps < 3, gaps, 0)  # longer gaps are breaks
        where = place(int(doubled.argmax()) + 1) if doubled.max() > 1.7 else "at an end or a break"
        raise ValueError(f"{counts}: a pulse is probably missing {where}; {remedy}")
    if len(pulse_s) > len(words):
        where = place(stray[0]) if len(stray) else "at an end"
        raise ValueError(f"{counts}: a pulse is probably spurious {where}; {remedy}")
    if len(stray):
        raise ValueError(
            f"{counts}, but the one {place(stray[0])} looks spurious, and would hide a missed "
            f"one; {remedy}"
        )
    return pulse_s


def onsets_s(signal: Signal, words: Words) -> Array:
    """Each word's onset, in seconds from the first sample. NaN where it has none."""
    out = np.full(len(words.word), np.nan)
    if signal.epoch_samples:
        if len(signal.marks_s) == len(out):
            return signal.marks_s
        if len(signal.marks_s) != (~words.exclude).sum():
            raise ValueError(
                f"{len(signal.marks_s)} epochs, but {len(out)} words of which "
                f"{(~words.exclude).sum()} are not excluded; one of those counts must match"
            )
        out[~words.exclude] = signal.marks_s
    elif words.onset is not None:
        length_s = len(signal.lost) / signal.rate
        if ((words.onset < 0) | (words.onset > length_s)).mean() > 0.5:
            raise ValueError(
                f"most onsets lie outside its {length_s:.0f} s (they reach "
                f"{np.nanmax(words.onset):g}); give seconds from the first sample"
            )
        out = words.onset
    elif signal.idles_high:
        raise ValueError(
            "its trigger line rests high; invert it, or give the words an onset column"
        )
    elif words.shown_at is not None:
        logged = ~np.isnan(words.shown_at)
        time_s, confirmed = dsi24.match(signal.marks_s, words.shown_at[logged])
        out[logged] = np.where(confirmed, time_s, np.nan)
    else:
        out = by_count(signal.marks_s, words.word)
    return out
