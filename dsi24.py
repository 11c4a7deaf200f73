"""From a DSI-24 headset to a clean signal: §2.3, §2.4 and S0.

In order: the filters, triggers, channels, DSI-Streamer's CSV export, the serial port, and matching
a log by time. The paper's preprocessing is `clean`; the rest gets a recording that far.

Shapes: C channels, S samples, L words, P pulses. "Choice" marks where the paper is silent.
"""

import csv
import itertools
import math
import os
import re
import signal
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from ctypes import CDLL, CFUNCTYPE, c_char_p, c_double, c_int, c_uint, c_void_p
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.signal import butter, resample_poly, sosfilt, sosfiltfilt, unit_impulse

Array = NDArray[Any]


class Refusal(ValueError):
    """The input is at fault, and not this code. The message names the cause."""


# §2.4 Filters

FILTER_ORDER = 4  # of both Butterworth filters
LOW_HZ = 1  # the band-pass
HIGH_HZ = 80
NOTCH_HZ = 1  # the band-stop reaches this far to each side of the mains


def _detrend(x: Array) -> Array:
    """§2.4: (S,) less its least-squares line."""
    t = np.linspace(-1, 1, len(x))
    slope = (x * t).sum() / (t * t).sum()
    return x - (x.mean() + slope * t)


def _filters(rate_hz: float, mains_hz: float, low_hz: float) -> list[Array]:
    """§2.4: the band-stop, then the band-pass. Choice: an edge past half the rate is left out."""

    def butterworth(kind: str, edges_hz: float | tuple[float, float]) -> Array:
        return butter(FILTER_ORDER, edges_hz, kind, fs=rate_hz, output="sos")

    nyquist_hz = rate_hz / 2
    filters = []
    if mains_hz + NOTCH_HZ < nyquist_hz:
        filters.append(butterworth("bandstop", (mains_hz - NOTCH_HZ, mains_hz + NOTCH_HZ)))
    if HIGH_HZ < nyquist_hz:
        filters.append(butterworth("bandpass", (low_hz, HIGH_HZ)))
    else:
        filters.append(butterworth("highpass", low_hz))
    return filters


def _filter_both_ways(sos: Array, x: Array, rate_hz: float) -> Array:
    """Zero phase. As in MNE, the pad lasts until the impulse response is under 0.1% of its peak."""
    response = np.abs(sosfilt(sos, unit_impulse(round(10 * rate_hz))))
    ringing = int(np.flatnonzero(response > 0.001 * response.max())[-1])  # samples
    return sosfiltfilt(sos, x, padlen=min(ringing, len(x) - 1))


def clean(
    eeg: Array, rate: float, mains_hz: float = 50, zero_phase: bool = False, low_hz: float = LOW_HZ
) -> Array:
    """§2.4: linear detrend, band-stop at mains ± 1 Hz, band-pass 1 to 80 Hz, on (C, S).

    `rate` is in Hz. Choice: the filters are causal, because zero phase carries the next word's
    response back into a window. At 1 Hz they move a slow peak, unlike at a `low_hz` of 0.1.
    """
    if not 2 * low_hz < rate < math.inf:
        raise Refusal(f"cannot filter at {rate} Hz: the rate must be above {2 * low_hz} Hz")
    if not mains_hz > NOTCH_HZ:
        raise Refusal(f"cannot stop mains at {mains_hz} Hz: it must be above {NOTCH_HZ} Hz")
    out = np.array(eeg, np.float64, order="C")
    if out.ndim == 0 or out.shape[-1] == 0:
        raise Refusal("the signal holds no samples")

    filters = _filters(rate, mains_hz, low_hz)
    for channel in out.reshape(-1, out.shape[-1]):  # one at a time stays in the processor's cache
        x = _detrend(channel)
        if zero_phase:
            for sos in filters:
                x = _filter_both_ways(sos, x, rate)
        else:
            x = sosfilt(np.concatenate(filters), x)  # one after the other, in a single pass
        channel[:] = x
    return out


def resample(eeg: Array, rate: float, new_rate: float) -> Array:
    """§2.3: the signal at another rate in Hz, with no delay: time t is sample t × new_rate."""
    largest_step = 100_000
    if not (rate > 0 and 1 / largest_step <= new_rate / rate <= largest_step):
        raise Refusal(f"cannot resample from {rate} Hz to {new_rate} Hz")
    ratio = Fraction(new_rate / rate).limit_denominator(largest_step)
    if ratio == 1:
        return eeg
    return resample_poly(eeg, ratio.numerator, ratio.denominator, axis=-1)


# §2.4 Triggers: when each word appeared

GLITCH_RATIO = 4  # a glitch is at least this many times shorter than the line's usual pulse


class Events(NamedTuple):
    """What a trigger line signals."""

    onset: Array  # (P,) the sample at which the line takes a new level other than 0
    code: Array  # (P,) that level
    glitch: Array  # the first sample of each spike that was too short to count


def _stretches(line: Array) -> tuple[Array, Array, Array]:
    """The start, the width and the level of each stretch in which the line stays the same."""
    start = np.flatnonzero(np.concatenate([[True], line[1:] != line[:-1]]))
    return start, np.diff(start, append=len(line)), line[start]


def _fill_holes(line: Array, longest_glitch: int) -> Array:
    """A hole is a drop to 0 inside a pulse that is short beside both it and the usual gap."""
    _, width, level = _stretches(line)
    if level.all():
        return line
    usual_gap = np.quantile(width[level == 0], 0.75)
    pulse = width[:-2] + width[1:-1] + width[2:]
    inside = (level[1:-1] == 0) & (level[:-2] == level[2:])
    short = width[1:-1] <= np.minimum(longest_glitch, np.minimum(pulse, usual_gap) / GLITCH_RATIO)
    hole = 1 + np.flatnonzero(inside & short)
    level[hole] = level[hole + 1]
    return level.repeat(width)


def _spikes(width: Array, level: Array, longest_glitch: int) -> Array:
    """Which stretches are glitches.

    Low quantiles stand for the usual width. So where short pulses are common, among those of
    their own code and on the whole line, they are signals, however long the others are.
    """
    spike = np.zeros(len(width), bool)
    for code in np.unique(level[(level != 0) & (width <= longest_glitch)]):
        usual = max(
            np.quantile(width[level == code], 0.4, method="lower"),
            np.quantile(width[level != 0], 0.2, method="lower"),
        )
        spike |= (level == code) & (width <= min(longest_glitch, usual / GLITCH_RATIO))
    spike[-1] = False  # the end of the recording cut this one short
    return spike


def events(trigger: Array, longest_glitch: int = 2) -> Events:
    """§2.4: the onsets on a trigger line (S,). A glitch has at most `longest_glitch` samples."""
    trigger = np.asarray(trigger)
    if trigger.ndim != 1 or not len(trigger):
        raise Refusal(f"a trigger line must be (samples,), not {trigger.shape}")
    start, width, level = _stretches(_fill_holes(trigger, longest_glitch))
    spikes = np.flatnonzero(_spikes(width, level, longest_glitch))
    glitch = start[spikes]
    for i in spikes[::-1]:  # each becomes part of what follows, as when a port's bits settle
        level[i] = level[i + 1]

    start, width, level = _stretches(level.repeat(width))
    is_onset = level != 0
    if is_onset[0]:  # the line is high as the recording starts: that counts only as a whole pulse
        others = width[1:][level[1:] != 0]
        is_onset[0] = len(others) > 0 and level[1] == 0 and abs(width[0] - np.median(others)) <= 1
    return Events(start[is_onset], level[is_onset], glitch)


def pulses(trigger: Array) -> Array:
    """§2.4: (P,), the first sample of each pulse on a trigger line (S,), whatever its code."""
    return events(trigger).onset


# S0 Channels

CHANNELS = tuple("Fp1 Fp2 F3 F4 F7 F8 Fz C3 C4 Cz T3 T4 T5 T6 P3 P4 Pz O1 O2".split())
EARS = ("A1", "A2")
_AGAINST_PZ = tuple(name for name in CHANNELS if name != "Pz")  # Pz is the hardware's reference
_SPELLING = {name.upper(): name for name in CHANNELS}
_OLDER_NAME = {"T7": "T3", "T8": "T4", "P7": "T5", "P8": "T6"}


def site(label: str) -> str:
    """S0: a channel's name without decoration. "EEG FP1-Pz" and "Fp1." are Fp1, and T7 is T3."""
    prefix = r"^EEG[\s_-]+(?=\S)"
    reference = r"(?<=[\dZ])\s*-\s*(PZ|CZ|REF|LE|AVG?|[AM][12].*)$"
    name = label.strip().upper()
    name = re.sub(prefix, "", name).strip(". ")
    name = re.sub(reference, "", name)
    name = _OLDER_NAME.get(name, name)
    return _SPELLING.get(name, name)


def linked_ears(sensors: dict[str, Array]) -> dict[str, Array]:
    """S0. Choice: subtract the mean of the ear clips, where both were recorded.

    The hardware measures every electrode against Pz, so Pz itself is zero and may be left out.
    """
    has_ears = all(ear in sensors for ear in EARS)
    on_scalp = "A3" in sensors  # BioSemi numbers its scalp electrodes A1, A2, A3, ...
    if not has_ears or on_scalp:
        return sensors
    ears = (sensors["A1"] + sensors["A2"]) / 2
    if all(name in sensors for name in _AGAINST_PZ):
        sensors = {"Pz": np.zeros_like(ears), **sensors}
    return {name: x - ears for name, x in sensors.items() if name not in EARS}


# §2.3 DSI-Streamer's CSV export

MAX_LOST_S = 3600
_COUNTER_WRAP = 256  # of the ADC_Sequence column
_TIME_JITTER_S = 0.02  # how far a step of the Time column may be from the counter's
_RATE_ERROR = 0.01  # and how far its total may be, as a share
_USED_COLUMNS = (*CHANNELS, *EARS, "TIME", "TRIGGER", "ADC_SEQUENCE")


@dataclass(frozen=True, eq=False)
class Recording:
    """§2.3: one export, with a sample for every tick of the headset's clock."""

    eeg: Array  # (C, S) µV, against linked ears, or as exported if that has no ear clips
    rate: float  # Hz
    channels: tuple[str, ...]
    trigger: Array  # (S,) level of the trigger line
    lost: Array  # (S,) bool: never received, and filled in
    sensors: dict[str, Array]  # each electrode as recorded, ear clips too
    filtered: bool  # by DSI-Streamer, says the header; the signal then lags its raw twin


def _column_names(heading: str, separator: str) -> list[str]:
    """Every column's `site` name. The first is the time."""
    labels = heading.rstrip(f"{separator}\n ").split(separator)
    names = ["TIME"] + [site(label.strip(' "')) for label in labels[1:]]
    missing = [name for name in _AGAINST_PZ if name not in names]
    if missing:
        raise Refusal(f"it lacks the channels {', '.join(missing)} of a DSI-24")
    for name in names:
        if name in _USED_COLUMNS and names.count(name) > 1:
            raise Refusal(f"two columns are named {name}")
    return names


def _sample_rows(body: str, separator: str) -> list[str]:
    """The rows that are not blank, less a last one in which the writer was stopped."""
    blank = f'{separator}" \t\0'
    rows = [row for row in body.split("\n") if row.lstrip(blank)]
    if len(rows) > 2:
        whole_row = min(rows[0].count(separator), rows[-2].count(separator))
        if rows[-1].count(separator) < whole_row:
            rows.pop()
    if len(rows) < 2:
        raise Refusal("it holds no samples")
    return rows


def _cells(rows: list[str], separator: str) -> Iterator[list[str]]:
    try:
        yield from csv.reader(rows, delimiter=separator)
    except csv.Error as error:
        raise Refusal(f"its rows cannot be split into cells: {error}") from None


def _join_decimal_commas(rows: list[str], names: list[str]) -> list[str]:
    """Mend rows whose comma is both separator and decimal mark: 0,0033,-0,9 is 0.0033,-0.9.

    The halves are joined as text, because the number -0 has no sign.
    """
    for row in rows[:600]:  # a second or two, in which some time must have a leading zero
        four_decimals = re.match(r"[^,]*,[^,]{4}(,|$)", row)  # as Time is always written
        if not four_decimals:
            raise Refusal(
                "its numbers are split at decimal commas and a spreadsheet has saved it since, "
                "which drops zeros and signs"
            )
    # The columns before Trigger have decimals, apart from Pz's 0. The rest stay in one piece.
    before_trigger = names[: names.index("TRIGGER")] if "TRIGGER" in names else names
    numbers = ["{}" if name == "Pz" else "{}.{}" for name in before_trigger]
    template = ",".join([*numbers, "{}"])
    cuts = template.count("{}") - 1
    for row in rows:
        if row.count(",") < cuts:
            raise Refusal(f"the row that starts {row[:20]!r} is cut short")
    return [template.format(*row.split(",", cuts)) for row in rows]


def _with_decimal_points(rows: list[str], names: list[str], separator: str) -> list[str]:
    """The rows with decimal points, where the computer's language gave them decimal commas."""
    cells = next(_cells(rows[1:2], separator))
    far_too_many = len(cells) > len(names) + 15  # each channel's number has become two cells
    has_points = "." in "".join(cells[: len(names)])
    if separator == "," and far_too_many and not has_points:
        return _join_decimal_commas(rows, names)
    if "," in cells[0]:  # between other separators, or in quotes
        mended = ([cell.replace(",", ".") for cell in row] for row in _cells(rows, separator))
        return [separator.join(row) for row in mended]
    return rows


def _read_columns(rows: list[str], names: list[str], separator: str) -> dict[str, Array]:
    """The columns that matter, by name."""
    used = [name for name in names if name in _USED_COLUMNS]
    columns = [names.index(name) for name in used]
    fields = len(next(_cells(rows[1:2], separator)))
    if fields <= max(columns):
        raise Refusal(f"its rows have {fields} fields under {len(names)} column names")

    rows = _with_decimal_points(rows, names, separator)
    quote = '"' if '"' in rows[0] else None
    try:
        table = np.loadtxt(
            rows, delimiter=separator, usecols=columns, comments=None, quotechar=quote, ndmin=2
        )
    except ValueError as error:
        raise Refusal(str(error)) from None
    if len(table) < 2:  # a quote that is never closed swallows the rest
        raise Refusal("it holds no samples")
    finite = np.isfinite(table).all(axis=1)
    if not finite.all():
        raise Refusal(f"row {finite.argmin() + 1} has NaN or infinite values")
    return dict(zip(used, table.T, strict=True))


def _read_table(text: str) -> tuple[str, dict[str, Array]]:
    """The header's text, and the columns under it."""
    time_first = r'^[ "]*time(?: ?\(s\))?[ "]*(?P<separator>[,;\t])[ "]*[a-z].*\n'
    heading = re.search(time_first, text, re.IGNORECASE | re.MULTILINE)
    if not heading:
        raise Refusal("no row of column names starts with Time, as in a DSI-Streamer export")
    separator = heading["separator"]
    names = _column_names(heading[0], separator)
    rows = _sample_rows(text[heading.end() :], separator)
    return text[: heading.start()], _read_columns(rows, names, separator)


def _rate_hz(header: str, time_s: Array) -> float:
    """The header's rate. Without one, 300 or 600: a step of Time is too coarse to tell more."""
    stated = re.search(r"sample.frequency\D*?([1-9]\d*)", header, re.IGNORECASE)
    if stated:
        return float(stated[1])
    step_s = np.median(np.diff(time_s))
    return 300.0 if step_s > 1 / 400 else 600.0


def _sample_numbers(time_s: Array, counter: Array | None, rate_hz: float) -> Array:
    """Each row's sample. The counter wraps, so Time tells how often it did in a gap."""
    steps_by_time = np.diff(time_s) * rate_hz
    if counter is None:
        steps = steps_by_time.round()
    else:
        steps_by_counter = np.diff(counter) % _COUNTER_WRAP
        wraps = ((steps_by_time - steps_by_counter) / _COUNTER_WRAP).round()
        steps = steps_by_counter + _COUNTER_WRAP * wraps

    agree = np.abs(steps - steps_by_time) <= _TIME_JITTER_S * rate_hz
    plausible = (steps >= 1) & agree
    if not plausible.all():
        raise Refusal(
            f"Time and the sample count disagree at row {plausible.argmin() + 2}: rows were "
            "repeated, sorted, joined or altered"
        )
    samples = steps.sum()
    total_error = abs(samples - steps_by_time.sum())
    if np.median(steps) != 1 or total_error > _RATE_ERROR * (samples + rate_hz):
        raise Refusal(f"its Time column does not advance at {rate_hz:g} Hz")
    lost_s = (samples - len(steps)) / rate_hz
    if lost_s > MAX_LOST_S:
        raise Refusal(f"its Time column skips more than {MAX_LOST_S} s")
    return np.concatenate([[0], steps.cumsum()]).astype(int)


def _read_export(text: str) -> Recording:
    header, columns = _read_table(text)
    unit = re.search(r"units\W*?([a-zµμ]?V)\b", header, re.IGNORECASE)
    if unit and unit[1].lower() not in ("uv", "µv", "μv"):
        raise Refusal(f"its unit is {unit[1]}, not uV")
    rate_hz = _rate_hz(header, columns["TIME"])
    received = _sample_numbers(columns["TIME"], columns.get("ADC_SEQUENCE"), rate_hz)

    sensors = {name: x for name, x in columns.items() if name in CHANNELS + EARS}
    has_ears = all(ear in sensors for ear in EARS)
    against_pz = not np.any(sensors.get("Pz", 0))
    if against_pz and not has_ears:
        raise Refusal("it is referenced to Pz and lacks the ear clips A1 and A2")

    samples = np.arange(received[-1] + 1)
    next_row = np.searchsorted(received, samples)  # a sample's own row, or the one after its gap
    lost = received[next_row] != samples
    if lost.any():
        sensors = {name: np.interp(samples, received, x) for name, x in sensors.items()}
    trigger = np.zeros(len(samples), int)
    if "TRIGGER" in columns:  # a pulse that rose in a gap starts in that gap
        trigger = columns["TRIGGER"][next_row].astype(int)

    referenced = linked_ears(sensors)
    eeg = np.stack([referenced[name] for name in CHANNELS])
    filtered = re.search(r"filter.*\b[HL]P\W*[1-9.0]*[1-9]", header, re.IGNORECASE) is not None
    return Recording(eeg, rate_hz, CHANNELS, trigger, lost, sensors, filtered)


def read_csv(path: str | Path) -> Recording:
    """§2.3: a DSI-Streamer export. Lost samples are filled in, so that later onsets stay put."""
    text = Path(path).read_text("utf-8-sig", errors="replace")
    try:
        return _read_export(text)
    except Refusal as error:
        raise Refusal(f"{path}: {error}; use a DSI-24's export as it was written") from None


# §2.3 The serial port, through the vendor's libDSI


class _Libdsi:
    """One headset, behind the C functions of the vendor's library."""

    STREAMED = (*_AGAINST_PZ, *EARS, "TRG")
    CALLBACK = CFUNCTYPE(None, c_void_p, c_double, c_void_p)
    SIGNATURES = {  # the result, then the arguments
        "ClearError": (c_char_p,),
        "Headset_New": (c_void_p, c_char_p),
        "Headset_Connect": (None, c_void_p, c_char_p),
        "Headset_GetFeatureAvailability": (c_int, c_void_p, c_char_p),
        "Headset_ConfigureADC": (None, c_void_p, c_uint, c_uint),
        "Headset_GetSamplingRate": (c_double, c_void_p),
        "Headset_ChooseChannels": (None, c_void_p, c_char_p, c_char_p, c_int),
        "Headset_GetChannelByIndex": (c_void_p, c_void_p, c_uint),
        "Channel_GetSignal": (c_double, c_void_p),
        "Headset_SetSampleCallback": (None, c_void_p, CALLBACK, c_void_p),
        "Headset_StartDataAcquisition": (None, c_void_p),
        "Headset_StopDataAcquisition": (None, c_void_p),
        "Headset_Idle": (None, c_void_p, c_double),
        "Headset_Delete": (None, c_void_p),
    }

    RATE_CONTROL = ("Headset_GetFeatureAvailability", "Headset_ConfigureADC")  # not in libDSI 1.13

    def __init__(self, library: str | Path) -> None:
        try:
            loaded = CDLL(str(Path(library).resolve()))
            self.sets_rate = all(hasattr(loaded, f"DSI_{name}") for name in self.RATE_CONTROL)
            names = [n for n in self.SIGNATURES if self.sets_rate or n not in self.RATE_CONTROL]
            self.api = {name: getattr(loaded, f"DSI_{name}") for name in names}
        except (OSError, AttributeError) as error:
            raise Refusal(
                f"{library} is not the vendor's libDSI for this system: {error}"
            ) from None
        for name in self.api:
            result, *arguments = self.SIGNATURES[name]
            self.api[name].restype = result
            self.api[name].argtypes = arguments
        self.channels: list[int] = []
        self.rows: list[list[float]] = []
        self.callback = self.CALLBACK(self.on_sample)  # kept here, or Python would free it
        self.headset = self.api["Headset_New"](None)
        self.check()

    def check(self) -> None:
        error = self.api["ClearError"]()
        if error:
            raise Refusal(f"the headset reports: {error.decode(errors='replace').strip()}")

    def call(self, name: str, *arguments: Any) -> Any:
        result = self.api[f"Headset_{name}"](self.headset, *arguments)
        self.check()
        return result

    def connect(self, port: str, rate_hz: int | None) -> float:
        """Returns the rate in Hz."""
        self.call("Connect", os.fsencode(port))
        if self.sets_rate and self.call("GetFeatureAvailability", b"SampleRate"):
            rate_hz = rate_hz or 600
            self.call("ConfigureADC", rate_hz, 0)
        actual_hz = self.call("GetSamplingRate")
        if rate_hz and actual_hz != rate_hz:
            raise Refusal(
                f"the headset runs at {actual_hz:g} Hz, not {rate_hz}: other rates are locked, or "
                "this libDSI is too old to set them, so ask the vendor"
            )
        return actual_hz

    def start(self) -> None:
        self.call("ChooseChannels", ",".join(self.STREAMED).encode(), b"Pz", 0)
        self.channels = [self.call("GetChannelByIndex", i) for i in range(len(self.STREAMED))]
        self.call("SetSampleCallback", self.callback, None)
        self.call("StartDataAcquisition")

    def on_sample(self, headset: int, packet_time_s: float, data: int) -> None:
        values = [self.api["Channel_GetSignal"](channel) for channel in self.channels]
        self.rows.append([packet_time_s, *values])

    def listen(self, seconds: float) -> Array:
        """The rows that arrive meanwhile. An error waits for `check`, so that none is lost."""
        self.rows = []
        self.api["Headset_Idle"](self.headset, seconds)
        return np.array(self.rows)

    def close(self) -> None:
        self.api["Headset_SetSampleCallback"](self.headset, self.CALLBACK(), None)
        self.api["Headset_StopDataAcquisition"](self.headset)
        self.api["Headset_Idle"](self.headset, 1)
        self.api["Headset_Delete"](self.headset)
        self.api["ClearError"]()


@contextmanager
def _libdsi_ctrl_c() -> Iterator[threading.Event]:
    """Ctrl-C as a flag. In the callback, ctypes would swallow the interrupt and its sample."""
    pressed = threading.Event()
    previous = None
    if threading.current_thread() is threading.main_thread():
        previous = signal.signal(signal.SIGINT, lambda *_: pressed.set())
    try:
        yield pressed
    finally:
        if previous is not None:
            signal.signal(signal.SIGINT, previous)


def stream(
    port: str, library: str | Path, rate: int | None = None, timeout_s: float = 5
) -> Generator[tuple[float, Array]]:
    """§2.3: (rate in Hz, rows) as samples arrive, until Ctrl-C.

    A row is the packet time in s; the 18 CHANNELS other than Pz, then A1 and A2, all in µV against
    Pz; and the trigger. Without `rate`, 600 Hz if the headset has it unlocked, else 300.
    """
    with _libdsi_ctrl_c() as ctrl_c, closing(_Libdsi(library)) as headset:
        rate_hz = headset.connect(port, rate)
        headset.start()
        last_heard_s = time.monotonic()
        while not ctrl_c.is_set():
            rows = headset.listen(seconds=0.05)
            if len(rows):
                yield rate_hz, rows
                last_heard_s = time.monotonic()
            headset.check()
            if time.monotonic() - last_heard_s > timeout_s:
                raise Refusal(f"the link is lost: no sample for {timeout_s:g} s")


def record(
    path: str | Path, port: str, library: str | Path, rate: int | None = None, **options: float
) -> Generator[tuple[float, Array]]:
    """§2.3: `stream`, with each block on disk for `read_csv` before it is passed on.

    It is a generator, so nothing is recorded until you iterate over it.
    """
    if Path(path).exists():
        raise Refusal(f"{path} exists, and a recording is never overwritten")
    sensors = _Libdsi.STREAMED[:-1]
    row_format = "%.5f," + "%.2f," * len(sensors) + "%d,"  # the time, the sensors, the trigger
    with closing(stream(port, library, rate, **options)) as blocks:
        first = next(blocks, None)
        if first is None:  # no file until there is a sample
            return
        rate_hz, _ = first
        with open(path, "x", encoding="utf-8") as file:
            file.write(f"# Sample_Frequency_(Hz) =,{rate_hz:g}\n")
            file.write("# Sensor_Data_Units =,uV\n")
            file.write("# Reference location:,Pz\n")
            file.write(f"Time,{','.join(sensors)},Trigger,Comments\n")
            for _, rows in itertools.chain([first], blocks):
                np.savetxt(file, rows, row_format)
                file.flush()
                yield rate_hz, rows


# Beyond the paper: pairing pulses with a stimulus log, when some are missing or spurious

TOLERANCE_S = 0.025  # between a word and its pulse
MAX_DRIFT = 0.001  # between the stimulus program's clock and the headset's
_FEWEST_PAIRS = 3  # of a word and its pulse, to fit a line to
_ANCHORS = 12  # words from which the drift is measured
_NEIGHBOURS = 8  # words to each side that an anchor is first judged on
_VOTERS = 400  # words or pulses that vote on the offset between the clocks
_CANDIDATES = 40  # offsets that are tried in full
_FEWEST_MATCHED = 10  # words that the best alignment must match, in a run that has so many
_SHARE_MATCHED = 0.8  # and its share of the words or of the pulses, whichever are fewer
_NEARLY_AS_GOOD = 0.8  # a rival that matches this share of what the best does is a doubt
_OTHER_PULSES = 1 / 3  # and so is one that matches this share with pulses that the best leaves
_ROUNDING_S = 0.003  # the typical error that whole samples can give an alignment


class _Pulses:
    """A recording's pulses, to be looked up by time."""

    def __init__(self, time_s: Array, tolerance_s: float) -> None:
        self.time_s = time_s  # (P,)
        self.tolerance_s = tolerance_s
        self.midpoints_s = (time_s[1:] + time_s[:-1]) / 2

    def at(self, expected_s: Array) -> Array:
        """The nearest pulse to each time, or -1 where none is within the tolerance."""
        nearest = np.searchsorted(self.midpoints_s, expected_s)
        error_s = np.abs(self.time_s[nearest] - expected_s)
        return np.where(error_s <= self.tolerance_s, nearest, -1)


class _Alignment(NamedTuple):
    """A straight line from the stimulus program's clock to the recording's."""

    slope: float
    expected_s: Array  # (L,) where it puts each word
    pulse: Array  # (L,) the pulse that is there, or -1

    @property
    def matches(self) -> int:
        return int((self.pulse >= 0).sum())


def _around(index: int, reach: int, length: int) -> Array:
    """The indices below `length` that are within `reach` of `index`."""
    return np.arange(max(0, index - reach), min(length, index + reach + 1))


def _spread(length: int, count: int) -> Array:
    """At most `count` indices, spread evenly below `length`."""
    return np.unique(np.linspace(0, length - 1, count).round().astype(int))


def _refit(heard: _Pulses, shown_s: Array, line: _Alignment, words: Array) -> _Alignment:
    """The least-squares line through those of `words` that have a pulse."""
    words = words[line.pulse[words] >= 0]
    if len(words) < _FEWEST_PAIRS:
        return line
    x_s = shown_s[words]
    y_s = heard.time_s[line.pulse[words]]
    slope = np.cov(x_s, y_s)[0, 1] / (x_s.var(ddof=1) or 1)
    slope = float(np.clip(slope, 1 - MAX_DRIFT, 1 + MAX_DRIFT))
    expected_s = y_s.mean() + slope * (shown_s - x_s.mean())
    return _Alignment(slope, expected_s, heard.at(expected_s))


def _from_anchor(heard: _Pulses, shown_s: Array, word: int) -> _Alignment:
    """Give a word the pulse that best suits its neighbours, and grow a line from there.

    Each refit takes twice as many words, so that drift never adds up past the tolerance.
    """
    since_s = shown_s - shown_s[word]
    neighbours = _around(word, _NEIGHBOURS, len(shown_s))
    found = heard.at(heard.time_s[:, None] + since_s[neighbours]) >= 0  # (P, neighbours)
    suit_best = np.flatnonzero(found.sum(axis=1) == found.sum(axis=1).max())
    pulse = suit_best[word * len(suit_best) // len(shown_s)]  # in a tie, the one at a like place
    expected_s = heard.time_s[pulse] + since_s
    line = _Alignment(1.0, expected_s, heard.at(expected_s))
    reach = _NEIGHBOURS
    while reach < 4 * len(shown_s):  # so the last two fits take in every word
        line = _refit(heard, shown_s, line, _around(word, reach, len(shown_s)))
        reach *= 2
    return line


def _by_vote(heard: _Pulses, shown_s: Array, slope: float, voting_s: Array) -> list[_Alignment]:
    """Lines of one slope, at the offsets that most pairs of a word and a voting pulse have."""
    word_s = slope * shown_s
    if len(word_s) < len(voting_s):
        offset_s = voting_s[:, None] - word_s[_spread(len(word_s), _VOTERS)]
    else:
        offset_s = voting_s[_spread(len(voting_s), _VOTERS), None] - word_s
    offset_s = np.sort(offset_s, axis=None)
    end = np.searchsorted(offset_s, offset_s + 2 * heard.tolerance_s)
    votes = end - np.arange(len(offset_s))  # in the window that starts at each offset

    lines: list[_Alignment] = []
    while len(lines) < _CANDIDATES and votes.max() >= _FEWEST_PAIRS:
        first = votes.argmax()
        expected_s = word_s + np.median(offset_s[first : end[first]])
        line = _Alignment(slope, expected_s, heard.at(expected_s))
        lines.append(_refit(heard, shown_s, line, np.arange(len(shown_s))))
        overlapping = np.searchsorted(offset_s, offset_s[first] - 2 * heard.tolerance_s)
        votes[overlapping : end[first]] = 0
    return lines


def _alignments(heard: _Pulses, shown_s: Array) -> list[_Alignment]:
    """The plausible alignments, the best first. Anchors give the drift, and votes the offsets."""

    def ranked(lines: list[_Alignment]) -> list[_Alignment]:
        return sorted(lines, key=lambda line: -line.matches)

    anchors = _spread(len(shown_s), _ANCHORS)
    lines = ranked([_from_anchor(heard, shown_s, word) for word in anchors])
    lines = ranked(lines + _by_vote(heard, shown_s, lines[0].slope, heard.time_s))
    left_over_s = np.delete(heard.time_s, lines[0].pulse[lines[0].pulse >= 0])
    if len(left_over_s):  # they vote again, lest shifts of a regular rhythm crowd them out
        lines = ranked(lines + _by_vote(heard, shown_s, lines[0].slope, left_over_s))
    return lines


def _typical_error_s(heard: _Pulses, line: _Alignment) -> float:
    matched = line.pulse >= 0
    return float(np.abs(heard.time_s[line.pulse] - line.expected_s)[matched].mean())


def _casts_doubt(heard: _Pulses, rival: _Alignment, best: _Alignment) -> bool:
    """Whether a second alignment could be the true one.

    A regular rhythm always fits nearly as well when shifted by a word. That alone is no doubt if
    the shift explains fewer pulses, no more closely, and none that the best leaves over.
    """
    matched = rival.pulse >= 0
    if (rival.pulse == best.pulse)[matched].sum() >= rival.matches / 2:
        return False  # it is the same alignment
    other_pulses = len(np.setdiff1d(rival.pulse[matched], best.pulse))
    nearly_as_good = rival.matches >= _NEARLY_AS_GOOD * best.matches
    if other_pulses == 0:
        is_closer = 2 * _typical_error_s(heard, rival) + _ROUNDING_S < _typical_error_s(heard, best)
        return rival.matches == best.matches or (nearly_as_good and is_closer)
    return nearly_as_good or other_pulses >= max(_FEWEST_PAIRS, _OTHER_PULSES * best.matches)


def match(pulse_s: Array, shown_s: Array, tolerance_s: float = TOLERANCE_S) -> tuple[Array, Array]:
    """Each word's time in the recording (L,), and whether a pulse confirms it (L,).

    `shown_s` is on the stimulus program's clock, which has its own zero and may drift by 0.1%.
    The line between the clocks that matches most words wins, if no other casts doubt on it.
    """
    pulse_s = np.asarray(pulse_s, float)
    shown_s = np.asarray(shown_s, float)
    if pulse_s.ndim != 1 or shown_s.ndim != 1:
        raise Refusal("the times of the pulses and of the words must each be a flat list")
    n_words = len(shown_s)
    n_pulses = len(pulse_s)
    if min(n_words, n_pulses) < _FEWEST_PAIRS:
        raise Refusal(f"cannot match {n_words} words to {n_pulses} pulses by time: too few")

    heard = _Pulses(pulse_s, tolerance_s)
    best, *rivals = _alignments(heard, shown_s)
    if best.matches < max(min(n_words, _FEWEST_MATCHED), _SHARE_MATCHED * min(n_words, n_pulses)):
        raise Refusal(
            f"cannot match {n_words} words to {n_pulses} pulses by time: at best {best.matches} "
            "fit; are both from the same run?"
        )
    for rival in rivals:
        if _casts_doubt(heard, rival, best):
            raise Refusal(
                f"cannot match {n_words} words to {n_pulses} pulses by time: two alignments fit, "
                f"{abs(np.median(rival.expected_s - best.expected_s)):.2f} s apart, with "
                f"{best.matches} and {rival.matches} words; either other events have pulses too, "
                "or the timing is so regular that the words can be shifted"
            )

    # A pulse confirms a word only if neither has a second partner within the tolerance.
    first = np.searchsorted(pulse_s, best.expected_s - tolerance_s, side="left")
    end = np.searchsorted(pulse_s, best.expected_s + tolerance_s, side="right")
    words_on_pulse = np.bincount(best.pulse[best.pulse >= 0], minlength=n_pulses)
    confirmed = (best.pulse >= 0) & (end - first == 1) & (words_on_pulse[best.pulse] == 1)
    return np.where(confirmed, pulse_s[best.pulse], best.expected_s), confirmed
