"""A reader for each format of recording."""

import json
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

import dsi24
from silentread import Array
from study.data import channels, markers
from study.data.markers import Markers
from study.data.signals import Signal, from_arrays
from study.data.tables import Table
from study.text import Refusal, extra, is_refusal, naming

MAX_BYTES = 8 * 10**9  # of one recording, on disk or unpacked
BIOSEMI_NEW_EPOCH = 1 << 16  # the Status bit that is set as saving starts, or goes on after a pause


@contextmanager
def _damaged() -> Iterator[None]:
    """Around other people's readers, which raise all kinds of error on a damaged file."""
    try:
        yield
    except Exception as error:
        if is_refusal(error) or isinstance(error, MemoryError):
            raise
        if isinstance(error.__cause__ or error, UnicodeDecodeError):
            raise Refusal("it holds text that is not UTF-8; export it again as UTF-8") from error
        if isinstance(error, FileNotFoundError) and error.filename:
            raise Refusal(
                f"it needs {Path(error.filename).name}, which is not there; if that was renamed, "
                "change the name inside this file too, as in a .vhdr's DataFile and MarkerFile"
            ) from error
        cause = re.split(r"[.!?]\s|\n", str(error))[0]  # the rest is advice for programmers
        raise Refusal(f"it cannot be read ({cause}); export it again") from error


def read_csv(path: Path) -> Signal:
    export = dsi24.read_csv(path)
    sensors = {"Pz": np.zeros(len(export.lost))} | export.sensors
    signal = Signal(
        export.rate, sensors, list(sensors), export.lost, is_dsi24=True, lags=export.filtered
    )
    return signal.with_line("Trigger", export.trigger)


def is_export(path: Path) -> bool:
    """Whether a .csv file starts as a DSI-Streamer export does, and not as a log."""
    with path.open("rb") as file:
        start = file.read(16_384).decode("utf-8", errors="replace")
    for line in start.splitlines():
        sites = {dsi24.site(cell.strip('"')) for cell in re.split("[,;\t]", line)}
        if len(sites & set(dsi24.CHANNELS)) >= 4 or re.match(r"\W*sample.frequency", line, re.I):
            return True
    return False


# npz


def open_npz(path: Path, required: Sequence[str]) -> dict[str, Array]:
    """The arrays of an npz file, by lower-case name. Never unpickles."""
    if not zipfile.is_zipfile(path):
        raise Refusal("it is not an npz file" if path.exists() else "there is no such file")
    with _damaged(), np.load(path) as file:
        if sum(member.file_size for member in file.zip.infolist()) > MAX_BYTES:
            raise Refusal(f"it unpacks to more than the limit of {MAX_BYTES // 10**9} GB")
        try:
            arrays = {name.lower(): np.asarray(file[name]) for name in file}
        except ValueError:
            raise Refusal("it holds objects; save plain arrays, with text as dtype str") from None
        for name, x in arrays.items():
            if x.dtype.kind == "S":
                arrays[name] = np.char.decode(x, "utf-8")
    missing = [name for name in required if name not in arrays]
    if missing:
        raise Refusal(f"it lacks {', '.join(missing)} (it has {', '.join(arrays)})")
    return arrays


def read_npz(path: Path) -> Signal:
    file = open_npz(path, ("eeg", "rate", "channels"))
    with _damaged():
        rate = float(file["rate"].item())
        tmin = float(file["tmin"].item()) if "tmin" in file else None
        eeg = file["eeg"].astype(np.float32, copy=False)
        trigger = file["trigger"].astype(float) if "trigger" in file else None
    signal = from_arrays(eeg, rate, file["channels"].ravel(), tmin)
    if trigger is not None and not signal.epoch_samples:
        signal = signal.with_line("trigger", trigger)
    return replace(signal, simulated=str(file["simulated"]) if "simulated" in file else None)


# Through MNE


def _edf_header(file: BinaryIO) -> tuple[bytes, list[bytes], list[bytes], list[bytes]]:
    """Its fixed part, and each channel's label, unit and samples in a record."""
    head = file.read(256)
    count = int(head[252:256].strip(b"\0"))
    fields = file.read(256 * count)

    def column(start: int, width: int) -> list[bytes]:
        return [fields[start * count + width * i :][:width].strip() for i in range(count)]

    return head, column(0, 16), column(96, 8), column(216, 8)


def _edf_scales(path: Path) -> Array:
    """MNE takes a unit for volts unless it is spelled exactly uV or mV."""
    with path.open("rb") as file:
        _, labels, units, _ = _edf_header(file)
    scales = {b"uv": 1e-6, b"UV": 1e-6, b"mv": 1e-3, b"MV": 1e-3}
    own = [unit for label, unit in zip(labels, units, strict=True) if b"Annotations" not in label]
    return np.array([scales.get(unit, 1) for unit in own])


def _refuse_paused_edf(path: Path) -> None:
    """MNE joins the records of a discontinuous file as if they had no gaps."""
    with path.open("rb") as file:
        head, labels, _, samples = _edf_header(file)
        if head[193:197] != b"DF+D":
            return
        sample_bytes = 3 if head[0] == 255 else 2
        sizes = [sample_bytes * int(count) for count in samples]
        first = next(i for i, label in enumerate(labels) if b"Annotations" in label)
        starts_s = []
        while len(record := file.read(sum(sizes))) == sum(sizes):
            starts_s.append(float(record[sum(sizes[:first]) :].partition(b"\x14")[0]))
    gaps = np.flatnonzero(np.abs(np.diff(starts_s) - float(head[244:252])) > 0.001)
    if len(gaps):
        raise Refusal(
            f"it is a discontinuous EDF+D file, with a pause after {starts_s[gaps[0]]:g} s; "
            "export each part as a continuous file, with its own words"
        )


def _refuse_segments(path: Path) -> None:
    """MNE joins BrainVision's segments as if they were one recording."""
    header = path.read_text("latin-1")
    if re.search(r"(?im)^\s*(SegmentationType\s*=\s*(?!NOT)\w|Averaged\s*=\s*YES)", header):
        raise Refusal(
            "it is a segmented BrainVision export; export the continuous data, or save the "
            "segments as MNE epochs"
        )


def _open_with_mne(path: Path) -> Any:
    mne = extra("mne")
    suffix = path.suffix.lower()
    if suffix in (".edf", ".bdf"):
        _refuse_paused_edf(path)
    if suffix == ".vhdr":
        _refuse_segments(path)
    if suffix == ".fif" and mne.what(path) == "epochs":
        return mne.read_epochs(path)
    try:
        return mne.io.read_raw(path)
    except TypeError:  # how MNE says that an EEGLAB file holds epochs
        if suffix != ".set":
            raise
        return mne.read_epochs_eeglab(path)


def _eeglab_codes(path: Path) -> list[str]:
    """Each epoch's event at time zero, where MNE would join all of its events."""
    content = extra("pymatreader").read_mat(path, ignore_fields=["data"])
    epochs = content.get("EEG", content).get("epoch")
    if not isinstance(epochs, dict) or "eventlatency" not in epochs:
        return []
    codes = []
    for kinds, latency_ms in zip(epochs["eventtype"], epochs["eventlatency"], strict=True):
        distance_ms = np.abs(np.array(latency_ms, float, ndmin=1))
        at_zero = np.array(kinds, object, ndmin=1)[distance_ms == distance_ms.min()]
        codes.append(markers.TOGETHER.join(map(str, at_zero)))
    return codes


def _with_epoch_labels(signal: Signal, epochs: Any, path: Path) -> Signal:
    names = {number: name for name, number in epochs.event_id.items()}
    codes = [names.get(number, str(number)) for number in epochs.events[:, 2].tolist()]
    if path.suffix.lower() == ".set":
        with _damaged():
            codes = _eeglab_codes(path) or codes
    signal = replace(signal, annotations=Markers.of(signal.annotations.time_s, codes))
    if epochs.metadata is None:
        return signal
    records = epochs.metadata
    if not isinstance(records, list):  # it is a list only where pandas is not installed
        records = records.to_dict("records")
    rows = [["" if x is None or x != x else str(x) for x in row.values()] for row in records]
    return replace(signal, table=Table([str(name) for name in records[0]], rows))


def _with_annotations(signal: Signal, raw: Any, suffix: str) -> Signal:
    notes = raw.annotations
    texts = [str(description) for description in notes.description]
    found = markers.sort_annotations(
        Markers.of(notes.onset - raw.first_time, texts, notes.duration), eeglab=suffix == ".set"
    )
    return replace(signal, annotations=found.markers).with_lost(found.bad, found.breaks.time_s)


def _with_mne_line(signal: Signal, name: str, line: Array, is_bdf: bool) -> Signal:
    if 0 < np.abs(line).max() < 0.1:  # MNE took its levels for µV, and gave volts
        line = 1e6 * line
    if is_bdf and name == "STATUS":
        status = np.round(line).astype(np.int64)
        restarts = 1 + np.flatnonzero(np.diff(status & BIOSEMI_NEW_EPOCH) > 0)
        signal = signal.with_lost(Markers(), restarts / signal.rate)
        line = status % BIOSEMI_NEW_EPOCH
    return signal.with_line(name, line)


def read_mne(path: Path) -> Signal:
    suffix = path.suffix.lower()
    with _damaged(), extra("mne").use_log_level("error"):
        data = _open_with_mne(path)
        x = data.get_data()  # with "all", epochs leave out their bad channels
        scales = _edf_scales(path) if suffix in (".edf", ".bdf") else np.ones(x.shape[-2])
    names = [dsi24.site(label) for label in data.ch_names]
    kinds = data.get_channel_types()
    lines = [i for i, kind in enumerate(kinds) if kind == "stim" or channels.is_trigger(names[i])]
    rows = [i for i in range(len(names)) if i not in lines]
    if "eeg" not in kinds:
        raise Refusal("it has no EEG channel; set the channels' types")
    signal = from_arrays(
        (1e6 * scales[rows, None] * x[..., rows, :]).astype(np.float32),
        float(data.info["sfreq"]),
        [data.ch_names[i] for i in rows],
        getattr(data, "tmin", None),
        is_eeg=[kinds[i] == "eeg" for i in rows],
    )
    places = {
        name: channel["loc"][:3] for name, channel in zip(names, data.info["chs"], strict=True)
    }
    signal = replace(
        signal,
        bad=frozenset(map(dsi24.site, data.info["bads"])),
        positions={name: p for name, p in places.items() if np.isfinite(p).all() and p.any()},
    )
    if signal.epoch_samples:
        return _with_epoch_labels(signal, data, path)

    if {"STI 014", "STI101"} & set(names):  # MNE's sum of STI 001, STI 002, ..., one for each bit
        lines = [i for i in lines if not re.fullmatch(r"STI ?00\d|STI01\d|STI 01[56]", names[i])]
    for i in lines:
        signal = _with_mne_line(signal, names[i], x[i], is_bdf=suffix == ".bdf")
    return _with_annotations(signal, data, suffix)


# The HDF5 files of the paper's authors' recorder


def sample_clock(stamps_s: Array, rate: float) -> tuple[Array, Array]:
    """When each sample was taken, and where that is unsure.

    Samples are stamped as they arrive, in bursts, so the least late stamps are the true ones.
    """
    nominal_s = np.arange(len(stamps_s)) / rate
    seconds = np.array_split(np.arange(len(stamps_s)), max(1, int(nominal_s[-1])))
    lag_s = np.array([np.min(stamps_s[rows] - nominal_s[rows]) for rows in seconds])
    unsure = np.r_[False, np.diff(stamps_s) > 0.1]
    for i in np.flatnonzero(np.abs(np.diff(lag_s)) > 0.015):  # a lasting step: samples are missing
        unsure[seconds[i][0] : seconds[i + 1][-1] + 1] = True
    clock_s = nominal_s + np.interp(nominal_s, [nominal_s[rows].mean() for rows in seconds], lag_s)
    return np.maximum.accumulate(clock_s), unsure


def read_h5(path: Path) -> Signal:
    """One-back targets and false alarms are excluded (§2.2)."""
    with _damaged(), extra("h5py").File(path, "r") as file:
        notes = dict(file["metadata"].attrs)
        board = str(notes.get("device_type", "dsi24"))
        if "dsi" not in board.lower():  # another has other rows, and another clock
            raise Refusal(f"it is from a {board} board, not a DSI-24; export it as npz or EDF")
        labels = {int(row): name for row, name in json.loads(notes["eeg_channel_mapping"]).items()}
        rate = float(notes["eeg_sampling_rate"])
        eeg = file["eeg_data"][:][list(labels)]
        stamps_s = file["eeg_timestamps"][:]
        shown = file["stimulus_data"][:]
        shown = shown[shown["word"] != b""]  # an aborted run ends in blank records
        words = [word.decode() for word in shown["word"]]
        start_s = shown["stimulus_start_time"]
        duration_s = shown["stimulus_end_time"] - start_s
        pressed = np.zeros(len(shown), bool)
        if "is_target_event" in shown.dtype.names:
            pressed = shown["is_target_event"].astype(bool) | ~np.isnan(shown["response_time_s"])

    signal = from_arrays(eeg, rate, labels.values())
    if stamps_s.shape != signal.lost.shape:
        raise Refusal(f"it has {len(signal.lost)} samples but {len(stamps_s)} time stamps")
    clock_s, unsure = sample_clock(stamps_s, rate)
    onset_s = np.interp(start_s, clock_s, np.arange(len(clock_s)), np.nan, np.nan) / rate
    same_for_all = notes.get("isi_duration", ""), notes.get("subject_id", "")
    rows = [
        [str(cell) for cell in (*cells, *same_for_all)]
        for cells in zip(words, onset_s, duration_s, pressed, strict=True)
    ]
    table = Table(["word", "onset", "duration", "exclude", "isi", "subject"], rows)
    return replace(signal, lost=unsure, table=table, lines=())  # its stamps place the words


# Where one run is saved in two formats, the earlier one here is read.
READERS = {".csv": read_csv, ".npz": read_npz, ".h5": read_h5} | dict.fromkeys(
    (".fif", ".bdf", ".edf", ".vhdr", ".set"), read_mne
)


def files_of(path: Path) -> list[Path]:
    """A recording's file, and any others that hold its samples or markers."""
    suffix = path.suffix.lower()
    others = []
    if suffix == ".vhdr":
        header = path.read_text("utf-8", errors="replace")
        named = re.findall(r"(?im)^(?:Data|Marker)File\s*=\s*(.+?)\s*$", header)
        others = [path.parent / name for name in named]
        others += [path.with_suffix(".eeg"), path.with_suffix(".vmrk")]
    elif suffix == ".set":
        own = path.with_suffix(".fdt")
        others = [own] if own.exists() else list(path.parent.glob("*.fdt"))
    elif suffix == ".fif":
        others = _later_parts(path)
    files = [path, *sorted({other for other in others if other.is_file()})]
    if sum(file.stat().st_size for file in files if file.suffix != ".fdt") > MAX_BYTES:
        raise Refusal(f"{path} is larger than the limit of {MAX_BYTES // 10**9} GB; cut it up")
    return files


def _later_parts(path: Path) -> list[Path]:
    """A FIF file over 2 GB goes on in NAME-1.fif, or in BIDS from _split-01 to _split-02."""
    if "_split-01" in path.name:
        pattern = re.escape(path.name).replace(r"_split\-01", r"_split\-\d+")
    else:
        pattern = rf"{re.escape(path.stem)}-\d+{path.suffix}"
    parts = [p for p in path.parent.iterdir() if p != path and re.fullmatch(pattern, p.name)]
    if not parts:
        return []
    with naming(path), _damaged(), extra("mne").use_log_level("error"):
        if extra("mne").what(path) == "epochs":
            return parts
        read = {Path(name).name for name in extra("mne").io.read_raw_fif(path).filenames}
    return [part for part in parts if part.name in read]


def read_signal(path: Path) -> Signal:
    if path.suffix.lower() not in READERS:
        raise Refusal(f"{path} is not a recording: those end in {', '.join(READERS)}")
    files_of(path)  # refuses one that is too large
    with naming(path):
        signal = READERS[path.suffix.lower()](path)
    if signal.is_dsi24 and re.search(r"(?i)[_-]filtered([_-]|$)", path.stem):
        return replace(signal, lags=True)
    return signal
