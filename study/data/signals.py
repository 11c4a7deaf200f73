"""Recordings in every format, as one kind of `Signal`."""

from __future__ import annotations

import importlib
import json
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

import dsi24
from silentread import Array
from study import store
from study.data.words import column_name

MAX_BYTES = 8 * 10**9  # of one recording, on disk or unpacked
SPLIT_FILES = (".vhdr", ".set", ".fif")  # their samples can lie in other files


@dataclass(frozen=True, eq=False)
class Signal:
    """One file, unfiltered. Cut epochs lie end to end, each followed by one lost sample."""

    eeg: dict[str, Array]  # µV by channel, against linked ears if they were recorded
    sensors: dict[str, Array]  # as recorded
    rate: float
    lost: Array  # (samples,) bool
    marks_s: Array = field(default_factory=lambda: np.zeros(0))  # pulses, or epochs' time zero
    epoch_samples: int = 0  # from one epoch to the next; 0 if continuous
    rows: list[dict[str, str]] = field(default_factory=list)  # a word table inside the file
    simulated: str | None = None
    idles_high: bool = False  # then a rise of the trigger line may be the end of a pulse


def extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ValueError(f'it needs {module}: run pip install ".[formats]" in a clone') from None


def from_arrays(
    eeg: Array, rate: float, labels: Iterable[str], tmin: float | None = None
) -> Signal:
    """From (channels, samples), or from (trials, channels, samples) and `tmin`."""
    names = [dsi24.site(str(label)) for label in labels]
    if eeg.ndim not in (2, 3) or eeg.shape[-2] != len(names) or eeg.shape[-1] < 2 or not eeg.size:
        raise ValueError(f"eeg is {eeg.shape}, not ([trials,] {len(names)} channels, samples)")
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two channels are both {twice[0]}")
    if not 16 <= rate <= 50_000:
        raise ValueError(f"its rate is {rate:g}; give Hz, from 16 to 50,000")
    eeg, period, marks = eeg.astype(np.float32, copy=False), 0, np.zeros(0)
    if eeg.ndim == 3:
        if tmin is None or not -eeg.shape[2] / rate < tmin < 1:
            raise ValueError(f"tmin is {tmin}; cut epochs need their start, in seconds from onset")
        period = eeg.shape[2] + 1
        marks = (np.arange(len(eeg)) * period - round(tmin * rate)) / rate
        eeg = np.pad(eeg, ((0, 0), (0, 0), (0, 1))).transpose(1, 0, 2).reshape(len(names), -1)
    lost = np.zeros(eeg.shape[1], bool)
    if period:
        lost[period - 1 :: period] = True
    sensors = dict(zip(names, eeg, strict=True))
    return Signal(dsi24.linked_ears(sensors), sensors, rate, lost, marks, period)


def with_trigger(signal: Signal, trigger: Array, glitches: bool = False) -> Signal:
    """Outside the DSI-24, a line whose pulses are all one or two samples long is not glitching."""
    if trigger.shape != signal.lost.shape:
        raise ValueError(f"trigger is {trigger.shape}, not {signal.lost.shape}")
    level = np.round(trigger).astype(int)
    level &= ~np.bitwise_and.reduce(level)  # bits that are always set mark nothing
    onsets = dsi24.pulses(level)
    if not len(onsets) and not glitches:
        onsets = dsi24.pulses(level, shortest=1)
    idles_high = bool(level[0] and level[-1] and np.median(level))
    return replace(signal, marks_s=onsets / signal.rate, idles_high=idles_high)


def read_csv(path: Path) -> Signal:
    r = dsi24.read_csv(path)
    eeg = dict(zip(r.channels, r.eeg, strict=True))
    return with_trigger(Signal(eeg, r.sensors, r.rate, r.lost), r.trigger, glitches=True)


def open_npz(path: Path, required: Sequence[str]) -> dict[str, Array]:
    """The arrays of an npz file, by lower-case name. Never unpickles."""
    if not zipfile.is_zipfile(path):
        raise ValueError("it is not an npz file" if path.exists() else "there is no such file")
    with np.load(path) as file:
        if sum(member.file_size for member in file.zip.infolist()) > MAX_BYTES:
            raise ValueError(f"it unpacks to more than the limit of {MAX_BYTES // 10**9} GB")
        try:
            arrays = {name.lower(): file[name] for name in file}
        except (ValueError, zipfile.BadZipFile) as error:
            raise ValueError(f"{error}; save plain arrays, with text as dtype str") from None
    if missing := [name for name in required if name not in arrays]:
        raise ValueError(f"it lacks {', '.join(missing)} (it has {', '.join(arrays)})")
    return {
        name: np.char.decode(x, "utf-8") if x.dtype.kind == "S" else x for name, x in arrays.items()
    }


def read_npz(path: Path) -> Signal:
    file = open_npz(path, ("eeg", "rate", "channels"))
    tmin = file["tmin"].item() if "tmin" in file else None
    signal = from_arrays(file["eeg"], float(file["rate"].item()), file["channels"].ravel(), tmin)
    if "trigger" in file and not signal.epoch_samples:
        signal = with_trigger(signal, file["trigger"])
    return replace(signal, simulated=str(file["simulated"]) if "simulated" in file else None)


def read_mne(path: Path) -> Signal:
    mne = extra("mne")
    with mne.use_log_level("error"):
        if path.suffix.lower() == ".fif" and mne.what(path) == "epochs":
            data = mne.read_epochs(path)
        else:
            try:
                data = mne.io.read_raw(path, preload=True)
            except TypeError:  # how MNE says that an EEGLAB file holds epochs
                data = mne.read_epochs_eeglab(path)
    kinds, rate = np.array(data.get_channel_types()), float(data.info["sfreq"])
    picks, stim = np.flatnonzero(kinds == "eeg"), np.flatnonzero(kinds == "stim")
    labels = [data.ch_names[i] for i in picks]
    signal = from_arrays(data.get_data(picks) * 1e6, rate, labels, getattr(data, "tmin", None))
    if signal.epoch_samples:
        table = data.metadata if data.metadata is not None else []
        table = table if isinstance(table, list) else table.to_dict("records")
        rows = [
            {column_name(str(k)): "" if v is None or v != v else str(v) for k, v in row.items()}
            for row in table
        ]
        return replace(signal, rows=rows)
    marks = []
    for note in data.annotations:
        start_s, kind = note["onset"] - data.first_time, note["description"].lower()
        if kind.startswith(("bad", "edge", "boundary", "new segment")):
            span_s = note["duration"] if kind.startswith("bad") else 0
            signal.lost[max(0, int(start_s * rate)) : int((start_s + span_s) * rate) + 1] = True
        else:
            marks.append(start_s)
    lines = (with_trigger(signal, data.get_data([i])[0] % 2**16) for i in stim)
    return next((s for s in lines if len(s.marks_s)), replace(signal, marks_s=np.unique(marks)))


def sample_clock(stamps_s: Array, rate: float) -> tuple[Array, Array]:
    """When each sample was taken, from stamps that come in bursts, and where that is unsure."""
    nominal_s = np.arange(len(stamps_s)) / rate
    seconds = np.array_split(np.arange(len(stamps_s)), max(1, int(nominal_s[-1])))
    lag_s = np.array([np.median(stamps_s[rows] - nominal_s[rows]) for rows in seconds])
    unsure = np.r_[False, np.diff(stamps_s) > 0.1]
    for i in np.flatnonzero(np.abs(np.diff(lag_s)) > 0.015):  # a lasting step: samples are missing
        unsure[seconds[i][0] : seconds[i + 1][-1] + 1] = True
    clock_s = nominal_s + np.interp(nominal_s, [nominal_s[rows].mean() for rows in seconds], lag_s)
    return np.maximum.accumulate(clock_s), unsure


def read_h5(path: Path) -> Signal:
    """The paper's authors' recorder. One-back targets and false alarms are excluded (§2.2)."""
    with extra("h5py").File(path, "r") as file:
        notes, table = dict(file["metadata"].attrs), file["stimulus_data"][:]
        eeg, stamps_s = file["eeg_data"][:], file["eeg_timestamps"][:]
    labels = {int(row): name for row, name in json.loads(notes["eeg_channel_mapping"]).items()}
    signal = from_arrays(eeg[list(labels)], float(notes["eeg_sampling_rate"]), [*labels.values()])
    if stamps_s.shape != signal.lost.shape:
        raise ValueError(f"it has {len(signal.lost)} samples but {len(stamps_s)} time stamps")
    clock_s, unsure = sample_clock(stamps_s, signal.rate)
    rows, one_back = [], "is_target_event" in table.dtype.names
    for row in table[table["word"] != b""]:  # an aborted run ends in blank records
        start_s = float(row["stimulus_start_time"])
        onset_s = np.interp(start_s, clock_s, np.arange(len(clock_s)), np.nan, np.nan) / signal.rate
        pressed = one_back and (row["is_target_event"] or not np.isnan(row["response_time_s"]))
        cells = {
            "word": row["word"].decode(),
            "onset": onset_s,
            "duration": float(row["stimulus_end_time"]) - start_s,
            "exclude": int(pressed),
            "isi": notes.get("isi_duration", ""),
            "group": notes.get("subject_id", ""),
        }
        rows.append({name: str(cell) for name, cell in cells.items()})
    return replace(signal, lost=unsure, rows=rows)


# Where one run is saved in two formats, the earlier one here is read.
READERS = {".csv": read_csv, ".npz": read_npz, ".h5": read_h5} | dict.fromkeys(
    (".fif", ".bdf", ".edf", ".vhdr", ".set"), read_mne
)


def read_signal(path: Path) -> Signal:
    if path.suffix.lower() not in READERS:
        raise ValueError(f"{path} is not a recording: those end in {', '.join(READERS)}")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_BYTES // 10**9} GB")
    try:
        return READERS[path.suffix.lower()](path)
    except Exception as error:  # other people's readers raise all kinds on a damaged file
        cause = str(error).removeprefix(f"{path}: ")
        known = isinstance(error, ValueError)
        raise ValueError(f"{path}: {cause if known else f'cannot be read: {cause}'}") from error


def signal_digest(path: Path) -> str:
    """A short name for a recording's content."""
    if path.suffix.lower() not in SPLIT_FILES:
        return store.file_digest(path)
    s = read_signal(path)
    arrays = map(store.array_digest, (s.lost, s.marks_s, *s.sensors.values()))
    return store.digest(s.rate, s.rows, list(s.sensors), list(arrays))
