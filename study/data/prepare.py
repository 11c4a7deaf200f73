"""§2.4 for one recording: filter it once, then cut runs from that for any window and channels."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.signal import welch

import dsi24
import silentread
from silentread import Array, Config, Run
from study import store
from study.data import channels, onsets
from study.data.shown import NO_ITEM, Shown
from study.data.signals import Signal
from study.data.words import Reading, Words
from study.text import Refusal

RUN_WORDS = 600  # §2.2
CLEAR_HUM = 3  # times the power beside the mains frequency


# Which mains frequency to filter out


def hum(signal: Signal) -> dict[int, float]:
    """Power at 50 and 60 Hz over the power beside them, in the median channel."""
    if signal.epoch_samples or signal.rate < 140 or signal.length_s < 2 or not signal.scalp:
        return {50: 1.0, 60: 1.0}
    minute = np.nan_to_num(
        [signal.sensors[name][: round(60 * signal.rate)] for name in signal.scalp]
    )
    hz, power = welch(minute, signal.rate, nperseg=round(signal.rate))
    ratios = {}
    for mains in (50, 60):
        away_hz = np.abs(hz - mains)
        beside = np.median(power[:, (away_hz > 2.5) & (away_hz < 6.5)], axis=1) + 1e-30
        ratios[mains] = float(np.median(power[:, away_hz.argmin()] / beside))
    return ratios


def mains_hz(hums: list[dict[int, float]]) -> float:
    """The paper's 50 Hz, unless the data clearly hum at 60. Headers are unreliable."""
    at_50 = float(np.median([ratios[50] for ratios in hums]))
    at_60 = float(np.median([ratios[60] for ratios in hums]))
    return 60.0 if at_60 > CLEAR_HUM * max(at_50, 1) else 50.0


# Filtering


@dataclass(frozen=True, eq=False)
class Prepared:
    """A filtered recording and its words. C channels, S samples, L words."""

    name: str
    rate_hz: float
    channels: list[str]
    eeg: Array  # (C, S) µV
    lost: Array  # (S,) bool
    spelling: dict[str, str]  # each channel's label in the file
    reference: list[str]  # the channels whose mean was subtracted
    repaired: list[str]  # the bad ones, which were interpolated
    broken: dict[str, str]  # why a channel cannot be used; it is zero here
    spread_uv: Array  # (C,) standard deviation
    epoch_samples: int  # from one cut epoch to the next; 0 if continuous
    epoch_zero_s: float  # the first epoch's
    simulated: str | None
    needs_latency: bool  # its onsets come from a table, and its signal lags
    warning: str | None
    person: str | None  # from the words file
    unusable: dict[str, str]  # why a column of the words file cannot be used
    words: list[str]  # (L,)
    groups: list[str] | None  # (L,)
    items: list[str] | None  # (L,)
    beyond: list[list[str]]  # (columns, L)
    dropped: Array  # (L,) as in `Words`
    exclude: Array  # (L,) bool, from the words file
    onset_s: Array  # (L,) NaN where it is unknown, as in the next three
    clock_s: Array  # the same on any clock, for the intervals between words
    duration_s: Array
    isi_s: Array

    @property
    def reader(self) -> str | None:
        """The person: a BIDS label in the recording's name, or else the log's subject."""
        label = re.search(r"(?:^|[/_])(sub-[a-zA-Z0-9]+)", self.name)
        return label[1] if label else self.person

    @property
    def has_one_value(self) -> bool:
        """Whether each word has one amplitude, in place of an epoch."""
        return self.epoch_samples == 2

    def save(self, path: Path) -> None:
        arrays = {key: x for key, x in vars(self).items() if isinstance(x, np.ndarray)}
        notes = {key: x for key, x in vars(self).items() if key not in (*arrays, "name")}
        store.save(path, arrays, **notes)

    @classmethod
    def load(cls, path: Path, name: str) -> Prepared:
        tensors, notes = store.load(path)
        del notes["format"]
        notes |= {key: x.numpy() for key, x in tensors.items()}
        try:
            return cls(name=name, **notes)
        except TypeError:
            raise store.Damaged(f"{path} is damaged: it holds no prepared recording") from None


def _resample_lost(lost: Array, rate: float, new_rate: float, new_length: int) -> Array:
    """A sample at the new rate is lost if any old sample that it covers was."""
    borders = (np.arange(new_length + 1) - 0.5) * rate / new_rate + 0.5  # in old samples
    first = np.floor(borders[:-1]).astype(int).clip(0, len(lost))
    end = np.ceil(borders[1:]).astype(int).clip(0, len(lost))
    lost_before = np.r_[0, lost.cumsum()]
    return lost_before[end] > lost_before[first]


def _referenced(
    signal: Signal, names: list[str], against: list[str]
) -> tuple[Array, dict[str, str]]:
    """(C, S): the named channels, repaired and against the reference, and why some are broken."""
    sensors = signal.sensors
    has_nan = {name for name, x in sensors.items() if not np.isfinite(x).all()}
    for name in against:
        if name in has_nan:
            raise Refusal(
                f"channel {name} has NaN or infinite values; mark it bad, or choose another "
                "--reference"
            )
    repairs = {}
    if signal.bad & set(names):
        repairs = channels.interpolation(signal.scalp, signal.bad | has_nan, signal.positions)

    eeg = np.zeros((len(names), len(signal.lost)))
    broken = {}
    for row, name in enumerate(names):
        if name in signal.bad and name in repairs:
            for other, weight in repairs[name].items():
                eeg[row] += np.float64(weight) * sensors[other]
        elif name in signal.bad:
            broken[name] = "is marked bad, and too few positions are known: add an electrodes.tsv"
        elif name in has_nan:
            broken[name] = "has NaN or infinite values; mark it bad"
        else:
            eeg[row] = sensors[name]
    if against:
        eeg -= sum(sensors[name].astype(float) for name in against) / len(against)
    return eeg, broken


def prepare(name: str, signal: Signal, words: Words, reading: Reading, config: Config) -> Prepared:
    """§2.4: place the words, filter and resample. Cut epochs count as filtered already."""
    if words.is_word is None:
        for column in filter(None, [reading.item_column, *reading.beyond]):
            raise Refusal(f"its words come from no table, so it has no {column} column")
    onset_s = onsets.onsets_s(signal, words, reading.event)
    names = [name for name in signal.sensors if name in config.channels]
    names += [name for name in signal.scalp if name in dsi24.CHANNELS and name not in names]
    names.sort(key=[*dsi24.CHANNELS, *signal.sensors].index)
    against = channels.reference_channels(
        config.reference, signal.sensors, signal.scalp, signal.bad
    )
    eeg, broken = _referenced(signal, names, against)

    rate_hz = signal.rate
    lost = signal.lost
    if names and not signal.epoch_samples:
        rate_hz = config.rate_hz
        eeg = dsi24.clean(eeg, signal.rate, config.mains_hz, config.zero_phase, config.high_pass_hz)
        eeg = dsi24.resample(eeg, signal.rate, rate_hz)
        lost = _resample_lost(lost, signal.rate, rate_hz, eeg.shape[1])

    def or_unknown(seconds: Array | None) -> Array:
        return np.full(len(onset_s), np.nan) if seconds is None else seconds

    clock_s = words.shown_at  # a log has the time of a word whose marker was missed too
    if clock_s is None:
        clock_s = words.onset if signal.epoch_samples else onset_s
    if signal.epoch_samples and words.are_markers:  # the times of epochs that lie end to end
        clock_s = None
    return Prepared(
        name=name,
        rate_hz=rate_hz,
        channels=names,
        eeg=eeg.astype(np.float32),
        lost=lost,
        spelling=signal.spelling,
        reference=against,
        repaired=sorted(signal.bad.intersection(names)),
        broken=broken,
        spread_uv=eeg[:, ::7].std(axis=1),
        epoch_samples=signal.epoch_samples,
        epoch_zero_s=float(signal.annotations.time_s[0]) if signal.epoch_samples else 0.0,
        simulated=signal.simulated,
        needs_latency=signal.lags and words.onset is not None and not words.are_markers,
        warning=onsets.why_unplaced(signal, words, onset_s),
        person=words.person,
        unusable=words.unusable,
        words=words.word,
        groups=words.group,
        items=words.item,
        beyond=words.beyond or [],
        dropped=np.nan_to_num(or_unknown(words.dropped)).astype(int),
        exclude=words.exclude,
        onset_s=onset_s,
        clock_s=or_unknown(clock_s).copy(),
        duration_s=or_unknown(words.duration),
        isi_s=or_unknown(words.isi),
    )


# Cutting runs


def _whole_run(recording: Prepared, config: Config) -> Run:
    """The recording as one run, less the words whose window cannot be placed."""
    placed = ~np.isnan(recording.onset_s)
    timed = recording.duration_s > 0
    onset_s = np.nan_to_num(recording.onset_s) + config.latency_s
    offset_s = onset_s + np.nan_to_num(recording.duration_s)
    run = Run(
        eeg=recording.eeg,
        onsets=np.round(onset_s * recording.rate_hz).astype(int),
        words=recording.words,
        offsets=np.round(offset_s * recording.rate_hz).astype(int) if timed.any() else None,
        lost=recording.lost,
        rate_hz=recording.rate_hz,
        channels=recording.channels,
        name=recording.name,
    )

    reasons = np.full(len(run.words), "", object)  # a later one replaces an earlier one
    if recording.epoch_samples:  # never cut a window from a neighbour's epoch
        epoch = silentread.window_starts(run, config) // recording.epoch_samples
        since_first = (recording.onset_s - recording.epoch_zero_s) * recording.rate_hz
        reasons[epoch != np.round(since_first / recording.epoch_samples)] = "outside the recording"
    reasons[recording.lost[run.onsets.clip(0, len(recording.lost) - 1)]] = "lost samples"
    if config.lock != "onset":
        reasons[~timed] = "no duration"
    reasons[~placed] = "no onset"
    reasons[recording.exclude] = "excluded"
    return replace(run, excluded=reasons != "", reasons=reasons.tolist())


def _check_columns(recording: Prepared, config: Config) -> None:
    """A column of the words file is refused only where these settings use it."""
    needed = {
        "duration": config.lock != "onset",
        "isi": config.isi_s is not None,
        "group": recording.reader is None,
    }
    for column, problem in recording.unusable.items():
        if needed[column]:
            raise Refusal(f"{recording.name}: in its words file, {problem}")


def _check_channels(recording: Prepared, config: Config) -> None:
    missing = [name for name in config.channels if name not in recording.channels]
    if missing:
        raise Refusal(
            f"{recording.name} has no channel {', '.join(missing)}; name those to use with "
            "--channels, or give --channels all"
        )
    for name in config.channels:
        if name in recording.broken:
            raise Refusal(
                f"{recording.name}: channel {name} {recording.broken[name]}, or leave it out with "
                "--channels"
            )
    rows = [recording.channels.index(name) for name in config.channels]
    spread_uv = np.median(recording.spread_uv[rows])
    if spread_uv < 1e-9:
        raise Refusal(
            f"{recording.name}: the signal is flat; choose other --channels or another --reference"
        )
    if spread_uv < 0.1:
        raise Refusal(
            f"{recording.name}: the signal varies by {spread_uv:.1g} and looks like volts or "
            "millivolts; give µV"
        )
    if spread_uv > 1e5:
        raise Refusal(
            f"{recording.name}: the signal varies by {spread_uv:.1g} µV, so its unit is missing or "
            "wrong; export it again with the unit uV"
        )


def why_rejected(recording: Prepared, runs: list[Run], config: Config) -> str:
    """The commonest reason why the words of a recording are no trials, and its remedy."""
    reasons = Counter(reason for run in runs for reason in run.reasons or () if reason)
    reason = max(reasons, key=reasons.__getitem__, default="")
    if reason == "amplitude":
        rows = silentread.channel_rows(runs[0], config)
        worst = rows[recording.spread_uv[rows].argmax()]
        return (
            f"its windows pass {config.reject_uv:g} µV ({recording.channels[worst]} varies by "
            f"{recording.spread_uv[worst]:.3g} µV); mark noisy channels bad, leave them out with "
            "--channels, or raise --reject-uv"
        )
    if reason in ("outside the recording", "lost samples"):
        end_s = (recording.epoch_samples - 1) / recording.rate_hz - recording.epoch_zero_s
        longest_s = int(1000 * (end_s - config.latency_s - config.shift_s) + 1e-6) / 1000
        return (
            f"its {config.window_s:g} s windows and their margins leave the recorded samples or "
            "touch bad stretches; shorten --window-s"
            + (f" to {longest_s:g}" if 0 < longest_s < config.window_s else "")
        )
    remedies = {
        "excluded": "its words are excluded; see its exclude column",
        "no duration": "its words have no duration; give that column, or --lock onset",
        "no onset": "its words have no onset; see --event",
        "no letter or digit": "its words have no letter or digit; see --word-column",
    }
    return remedies.get(reason, "its runs have one word each; move it out of the folder")


def cut_runs(recording: Prepared, config: Config) -> list[Run]:
    """§2.2: runs of one group and about 600 words, with their artefacts rejected."""
    _check_columns(recording, config)
    _check_channels(recording, config)
    if recording.has_one_value:  # it is one sample, as long as any window
        onset_s = recording.onset_s * config.window_s
        recording = replace(recording, rate_hz=1 / config.window_s, onset_s=onset_s)
    whole = silentread.reject(_whole_run(recording, config), config)
    assert whole.reasons is not None

    groups = recording.groups or [""] * len(whole.words)
    parts: list[Array] = []
    for _, same_group in itertools.groupby(range(len(groups)), key=lambda i: groups[i].casefold()):
        rows = np.array(list(same_group))
        parts += np.array_split(rows, max(1, round(len(rows) / RUN_WORDS)))

    runs = []
    for number, rows in enumerate(parts, 1):
        isi_s = recording.isi_s[rows]
        run = replace(
            whole,
            onsets=whole.onsets[rows],
            offsets=None if whole.offsets is None else whole.offsets[rows],
            words=[whole.words[i] for i in rows.tolist()],
            excluded=~whole.included[rows],
            reasons=[whole.reasons[i] for i in rows.tolist()],
            isi_s=None if np.isnan(isi_s).all() else float(np.nanmedian(isi_s)),
            group=groups[rows[0]] or None,
            name=f"{whole.name} #{number}" if len(parts) > 1 else whole.name,
        )
        runs.append(run)
    return runs


def table(recording: Prepared, runs: list[Run]) -> Shown:
    """The recording's rows. Its sentences and pauses go on from one run to the next."""
    count = len(recording.words)
    return Shown.of(
        words=np.array(recording.words),
        run=np.zeros(count, int),
        item=np.array(recording.items) if recording.items else np.full(count, NO_ITEM),
        onset=recording.clock_s,
        is_trial=np.concatenate([run.included for run in runs]),
        duration_s=recording.duration_s,
        beyond=np.array(recording.beyond, str).reshape(-1, count).T,
        dropped=recording.dropped,
    )
