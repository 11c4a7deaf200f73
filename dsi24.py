"""From a DSI-24 headset to a clean signal: §2.3, §2.4 and S0.

The CSV export, the serial port, triggers and filters. Shapes: C channels, S samples.
"Choice" marks where the paper is silent.
"""

from __future__ import annotations

import csv
import itertools
import re
import signal
import threading
import time
from collections.abc import Generator
from contextlib import closing
from ctypes import CDLL, CFUNCTYPE, c_char_p, c_double, c_int, c_uint, c_void_p
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.signal import butter, resample_poly, sosfilt, sosfiltfilt

Array = NDArray[Any]
CHANNELS = tuple("Fp1 Fp2 F3 F4 F7 F8 Fz C3 C4 Cz T3 T4 T5 T6 P3 P4 Pz O1 O2".split())  # S0
EARS = ("A1", "A2")
NAMES = {name.upper(): name for name in CHANNELS} | dict(T7="T3", T8="T4", P7="T5", P8="T6")
MAX_LOST_S = 3600


@dataclass(frozen=True, eq=False)
class Recording:
    eeg: Array  # (C, S) µV, against linked ears
    rate: float  # Hz
    channels: tuple[str, ...]
    trigger: Array  # (S,) level of the trigger line
    lost: Array  # (S,) bool: never received, and filled in
    sensors: dict[str, Array]  # each electrode as recorded, ear clips too


# S0 Channels


def site(label: str) -> str:
    """A channel's name without decoration: "EEG FP1-Pz" and "Fp1." are Fp1, and T7 is T3."""
    name = re.sub(r"^EEG[\s_-]+(?=\S)", "", label.strip().upper()).strip(". ")
    name = re.sub(r"(?<=[\dZ])\s*-\s*(PZ|CZ|REF|LE|AVG?|[AM][12].*)$", "", name)
    return NAMES.get(name, name)


def linked_ears(sensors: dict[str, Array]) -> dict[str, Array]:
    """Choice: subtract the mean of the ear clips, where both were recorded.

    The hardware measures every electrode against Pz, so Pz itself is zero and may be left out.
    """
    if not all(ear in sensors for ear in EARS) or "A3" in sensors:  # BioSemi's A1 is on the scalp
        return sensors
    ears = (sensors["A1"] + sensors["A2"]) / 2
    if all(name in sensors for name in CHANNELS if name != "Pz"):
        sensors = {"Pz": np.zeros_like(ears), **sensors}
    return {name: x - ears for name, x in sensors.items() if name not in EARS}


# §2.3 DSI-Streamer's CSV export


def join_decimal_commas(rows: list[str], names: list[str]) -> list[str]:
    """Mend rows whose comma is both separator and decimal mark: as text, or -0,9 loses its sign."""
    if any(len(row.split(",")[1]) != 4 for row in rows[:600]):
        raise ValueError(
            "its numbers are split at decimal commas and a spreadsheet has saved it since, which "
            "drops zeros and signs; use the original export"
        )
    first_single = names.index("TRIGGER") if "TRIGGER" in names else len(names)
    pairs = ["{}" if name == "Pz" else "{}.{}" for name in names[:first_single]]
    template = ",".join([*pairs, "{}"])
    cuts = template.count("{}") - 1
    if short := [row for row in rows if row.count(",") < cuts]:
        raise ValueError(f"the row that starts {short[0][:20]!r} is cut short")
    return [template.format(*row.split(",", cuts)) for row in rows]


def read_table(text: str) -> tuple[str, dict[str, Array]]:
    """The header's text, and the columns that matter by their `site` name."""
    heading = re.search(r'^[ "]*time(?: ?\(s\))?[ "]*([,;\t])[ "]*[a-z].*\n', text, re.I | re.M)
    if not heading:
        raise ValueError("no row of column names starts with Time, as in a DSI-Streamer export")
    mark = heading[1]
    names = ["TIME"] + [
        site(n.strip(' "')) for n in heading[0].rstrip(f"{mark}\n ").split(mark)[1:]
    ]
    if missing := [name for name in CHANNELS if name not in names and name != "Pz"]:
        raise ValueError(f"it lacks the channels {', '.join(missing)} of a DSI-24")
    used = [n for n in names if n in (*CHANNELS, *EARS, "TIME", "TRIGGER", "ADC_SEQUENCE")]
    if twice := [name for name in used if used.count(name) > 1]:
        raise ValueError(f"two columns are named {twice[0]}")

    body = text[heading.end() :]
    rows = [row for row in body.split("\n") if row.lstrip(f'{mark}" \t\0')]
    if len(rows) > 2 and rows[-1].count(mark) < min(rows[0].count(mark), rows[-2].count(mark)):
        rows.pop()  # the writer was stopped in the middle of a row
    if len(rows) < 2:
        raise ValueError("it holds no samples")
    first = next(csv.reader(rows[1:2], delimiter=mark))
    columns = [names.index(name) for name in used]
    if len(first) <= max(columns):
        raise ValueError(f"its rows have {len(first)} fields under {len(names)} column names")
    if mark == "," and len(first) > len(names) + 15 and "." not in "".join(first[: len(names)]):
        rows = join_decimal_commas(rows, names)
    elif "," in first[0]:  # decimal commas, between other separators or in quotes
        cells = csv.reader(rows, delimiter=mark)
        rows = [mark.join(cell.replace(",", ".") for cell in row) for row in cells]
    quote = '"' if '"' in rows[0] else None
    table = np.loadtxt(rows, delimiter=mark, usecols=columns, comments=None, quotechar=quote)
    if not np.isfinite(table).all():
        raise ValueError(f"row {np.isfinite(table).all(1).argmin() + 1} has NaN or infinite values")
    return text[: heading.start()], dict(zip(used, table.T, strict=True))


def sample_numbers(time_s: Array, sequence: Array | None, rate: float) -> Array:
    """Each row's sample. The counter wraps at 256, so Time tells how often it did in a gap."""
    by_time = np.diff(time_s) * rate
    steps = by_time.round()
    if sequence is not None:
        steps = np.diff(sequence) % 256
        steps += 256 * ((by_time - steps) / 256).round()
    wrong = (steps < 1) | (np.abs(steps - by_time) > 0.02 * rate)
    if wrong.any():
        raise ValueError(
            f"Time and the sample count disagree at row {wrong.argmax() + 2}: rows were "
            "repeated, sorted, joined or altered; use the original export"
        )
    if np.median(steps) != 1 or abs(steps.sum() - by_time.sum()) > 0.01 * (steps.sum() + rate):
        raise ValueError(f"its Time column does not advance at {rate:g} Hz")
    if steps.sum() - len(steps) > MAX_LOST_S * rate:
        raise ValueError(f"its Time column skips more than {MAX_LOST_S} s")
    return np.r_[0, steps.cumsum()].astype(int)


def read_csv(path: str | Path) -> Recording:
    """§2.3: a DSI-Streamer export. Lost samples are filled in, so that later onsets stay put."""
    try:
        header, table = read_table(Path(path).read_text("utf-8-sig", errors="replace"))
        unit = re.search(r"units\W*?([a-zµμ]?V)\b", header, re.I)
        if unit and unit[1].lower() not in ("uv", "µv", "μv"):
            raise ValueError(f"its unit is {unit[1]}, not uV")
        time_s, trigger = table.pop("TIME"), table.pop("TRIGGER", None)
        if stated := re.search(r"sample.frequency\D*?([1-9]\d*)", header, re.I):
            rate = float(stated[1])
        else:  # the headset has two rates, and one step of Time is too coarse to tell more
            rate = 300.0 if np.median(np.diff(time_s)) > 1 / 400 else 600.0
        rows = sample_numbers(time_s, table.pop("ADC_SEQUENCE", None), rate)
        if not all(ear in table for ear in EARS) and not np.any(table.get("Pz", 0)):
            raise ValueError("it is referenced to Pz and lacks the ear clips A1 and A2")
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None
    samples = np.arange(rows[-1] + 1)
    after = np.searchsorted(rows, samples)  # a pulse that rose in a gap starts in that gap
    lost = rows[after] != samples
    if lost.any():
        table = {name: np.interp(samples, rows, x) for name, x in table.items()}
    referenced = linked_ears(table)
    eeg = np.stack([referenced[name] for name in CHANNELS])
    trigger = np.zeros(len(samples)) if trigger is None else trigger[after]
    return Recording(eeg, rate, CHANNELS, trigger.astype(int), lost, table)


# §2.3 The serial port, through the vendor's libDSI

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
STREAMED = (*(name for name in CHANNELS if name != "Pz"), *EARS, "TRG")  # all against Pz


def stream(
    port: str, library: str | Path, rate: int | None = None, timeout_s: float = 5
) -> Generator[tuple[float, Array], None, None]:
    """§2.3: (rate, rows) as samples arrive. A row is the packet time in s, then STREAMED.

    Without `rate`, 600 Hz if the headset has it unlocked, else 300. Ends on Ctrl-C.
    """
    try:
        libdsi = CDLL(str(Path(library).resolve()))
        api = {name: getattr(libdsi, f"DSI_{name}") for name in SIGNATURES}
    except (OSError, AttributeError) as error:
        raise ValueError(f"{library} is not the vendor's libDSI for this system: {error}") from None
    for name, (result, *arguments) in SIGNATURES.items():
        api[name].restype, api[name].argtypes = result, arguments

    def check() -> None:
        if error := api["ClearError"]():
            raise ValueError(f"the headset reports: {error.decode(errors='replace').strip()}")

    def call(name: str, *arguments: Any) -> Any:
        result = api[f"Headset_{name}"](*arguments)
        check()
        return result

    def on_sample(headset: int, packet_time_s: float, data: int) -> None:
        rows.append([packet_time_s, *map(api["Channel_GetSignal"], channels)])

    rows: list[list[float]] = []
    callback, stop = CALLBACK(on_sample), threading.Event()
    headset, handler = call("New", None), None
    if threading.current_thread() is threading.main_thread():
        # ctypes would swallow a KeyboardInterrupt inside the callback, and the sample with it.
        handler = signal.signal(signal.SIGINT, lambda *_: stop.set())
    try:
        call("Connect", headset, port.encode())
        unlocked = call("GetFeatureAvailability", headset, b"SampleRate")
        rate = rate or (600 if unlocked else 300)
        if unlocked:
            call("ConfigureADC", headset, rate, 0)
        if (actual := call("GetSamplingRate", headset)) != rate:
            locked = "" if unlocked else ": other rates are locked, so ask the vendor"
            raise ValueError(f"the headset runs at {actual:g} Hz, not {rate}{locked}")
        call("ChooseChannels", headset, ",".join(STREAMED).encode(), b"Pz", 0)
        channels = [call("GetChannelByIndex", headset, i) for i in range(len(STREAMED))]
        call("SetSampleCallback", headset, callback, None)
        call("StartDataAcquisition", headset)
        heard = time.monotonic()
        while not stop.is_set():
            api["Headset_Idle"](headset, 0.05)
            if rows:  # hand over what came before any error
                yield actual, np.array(rows)
                rows.clear()
                heard = time.monotonic()
            check()
            if time.monotonic() - heard > timeout_s:
                raise ValueError(f"the link is lost: no sample for {timeout_s:g} s")
    finally:
        api["Headset_SetSampleCallback"](headset, CALLBACK(), None)
        api["Headset_StopDataAcquisition"](headset)
        api["Headset_Idle"](headset, 1)
        api["Headset_Delete"](headset)
        api["ClearError"]()
        if handler is not None:
            signal.signal(signal.SIGINT, handler)


def record(
    path: str | Path, port: str, library: str | Path, rate: int | None = None, **options: float
) -> Generator[tuple[float, Array], None, None]:
    """§2.3: `stream`, with each block on disk for `read_csv` before it is passed on."""
    if Path(path).exists():
        raise ValueError(f"{path} exists, and a recording is never overwritten")
    with closing(stream(port, library, rate, **options)) as blocks:
        for first in itertools.islice(blocks, 1):  # no file until there is a sample
            with open(path, "x", encoding="utf-8") as file:
                file.write(f"# Sample_Frequency_(Hz) =,{first[0]:g}\n# Sensor_Data_Units =,uV\n")
                file.write("# Reference location:,Pz\n")
                file.write(f"Time,{','.join(STREAMED[:-1])},Trigger,Comments\n")
                for block in itertools.chain([first], blocks):
                    np.savetxt(file, block[1], "%.5f," + "%.2f," * (len(STREAMED) - 1) + "%d,")
                    file.flush()
                    yield block


# §2.4 Triggers


def pulses(trigger: Array, shortest: int = 3) -> Array:
    """The first sample of each pulse. Lines glitch: fill one-sample holes, drop short spikes."""
    high = np.r_[False, np.asarray(trigger) != 0, False]
    high[1:-1] |= high[:-2] & high[2:]
    rise, fall = np.flatnonzero(np.diff(high)).reshape(-1, 2).T
    return rise[fall - rise >= shortest]


def match(pulse_s: Array, shown_s: Array, tolerance_s: float = 0.025) -> tuple[Array, Array]:
    """Each word's time in the recording, and whether a pulse confirms it.

    `shown_s` is on the stimulus program's clock, which has its own zero and may drift by 0.1%.
    Pairs of a word and a pulse are tried as anchors of a line between the clocks. The line that
    matches most words wins, provided that no different matching does as well.
    """
    pulse_s, shown_s = np.asarray(pulse_s, float), np.asarray(shown_s, float)
    words, count = len(shown_s), len(pulse_s)
    refusal = f"cannot match {words} words to {count} pulses by time"
    if min(words, count) < 3:
        raise ValueError(f"{refusal}: too few")
    borders = (pulse_s[1:] + pulse_s[:-1]) / 2

    def nearest(expected_s: Array) -> Array:
        pulse = np.searchsorted(borders, expected_s)
        return np.where(np.abs(pulse_s[pulse] - expected_s) <= tolerance_s, pulse, -1)

    def grow(word: int, pulse: int) -> tuple[Array, Array]:
        since = shown_s - shown_s[word]
        expected_s, reach = pulse_s[pulse] + since, 8
        while reach < 4 * words:  # refit on twice as many words, so that drift never adds up
            near = np.arange(max(0, word - reach), min(words, word + reach + 1))
            found = nearest(expected_s[near])
            x, y = since[near[found >= 0]], pulse_s[found[found >= 0]]
            if len(x) < 3:
                break
            slope = np.cov(x, y)[0, 1] / (x.var(ddof=1) or 1)
            expected_s = y.mean() + np.clip(slope, 0.999, 1.001) * (since - x.mean())
            reach *= 2
        return nearest(expected_s), expected_s

    anchors = []
    for word in np.unique(np.linspace(0, words - 1, 9).astype(int)):
        since = shown_s[max(0, word - 8) : word + 9] - shown_s[word]
        low, high = word + min(0, count - words) - 20, word + max(0, count - words) + 21
        options = np.arange(max(0, low), min(count, high))
        share = (nearest(pulse_s[options, None] + since) >= 0).mean(1)
        anchors += [(word, pulse) for pulse in options[share >= 0.6 * share.max()]]
    if len(anchors) > 10_000:
        raise ValueError(f"{refusal}: too many alignments fit")
    lines = [grow(word, pulse) for word, pulse in anchors]
    found, expected_s = max(lines, key=lambda line: (line[0] >= 0).sum())
    ok = found >= 0
    if ok.sum() < max(min(words, count, 10), 0.8 * min(words, count)):
        raise ValueError(f"{refusal}: at best {ok.sum()} fit; are both from the same run?")
    for other, _ in lines:
        if (other >= 0).sum() == ok.sum() and (other == found)[ok].mean() < 0.5:
            raise ValueError(f"{refusal}: the timing is so regular that two alignments fit")
    ok &= np.bincount(found[ok], minlength=count)[found] == 1  # one pulse is not two words
    return np.where(ok, pulse_s[found], expected_s), ok


# §2.4 Filters


def ringing(sos: Array, rate: float) -> int:
    """Samples until the impulse response falls under 0.1% of its peak: the pad that MNE uses."""
    response = np.abs(sosfilt(sos, np.eye(1, round(10 * rate))[0]))
    return int(np.flatnonzero(response > 0.001 * response.max())[-1])


def clean(eeg: Array, rate: float, mains_hz: float = 50, zero_phase: bool = False) -> Array:
    """§2.4: linear detrend, band-stop at mains ± 1 Hz, band-pass 1 to 80 Hz, on (C, S).

    Both filters are 4th-order Butterworth; an edge past half the rate is left out. Choice: they
    are causal, because zero phase carries the next word's response back into a window.
    """
    band = ((1, 80), "bandpass") if rate / 2 > 80 else (1, "highpass")
    stop = [((mains_hz - 1, mains_hz + 1), "bandstop")] if rate / 2 > mains_hz + 1 else []
    filters = [butter(4, hz, kind, fs=rate, output="sos") for hz, kind in (*stop, band)]
    out = np.array(eeg, np.float64, order="C")
    t = np.linspace(-1, 1, out.shape[-1])
    for x in out.reshape(-1, len(t)):  # a channel at a time stays in the processor's cache
        x -= x.mean() + t * ((x * t).sum() / (t * t).sum())
        if zero_phase:
            for sos in filters:
                x[:] = sosfiltfilt(sos, x, padlen=min(ringing(sos, rate), len(t) - 1))
        else:
            x[:] = sosfilt(np.concatenate(filters), x)
    return out


def resample(eeg: Array, rate: float, new_rate: float) -> Array:
    """The signal at another rate, with no delay: time t is sample t × new_rate."""
    ratio = Fraction(new_rate / rate).limit_denominator(100_000)
    return eeg if ratio == 1 else resample_poly(eeg, ratio.numerator, ratio.denominator, axis=-1)
