"""Which files of a folder are recordings, and which tables belong to each."""

import glob
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

import dsi24
from study.data import formats, markers, onsets
from study.data.markers import Markers
from study.data.signals import Signal
from study.data.tables import Table, find_header, parse_table, read_text
from study.data.words import Reading, Words, from_markers, from_table, read_words
from study.text import Refusal, extra, naming

WORD_FILES = (".tsv", ".csv", ".txt")  # where a recording has several, in this order
NEEDED = ("", ".eeg", ".vmrk", ".fdt", *WORD_FILES, *formats.READERS)  # a folder's suffix is ""
OUR_FILES = ("predictions.npz", "results.csv")
ASIDE = ("derivatives", "sourcedata")
BIDS_ASIDE = ("stimuli", "code", "phenotype")


class Pair(NamedTuple):
    name: str
    recording: Path
    words: Path | None
    channels: Path | None = None  # BIDS's channels.tsv
    electrodes: Path | None = None  # its electrodes.tsv
    events: Path | None = None  # and its events.tsv, which is often the words file too

    @property
    def files(self) -> list[Path]:
        tables = dict.fromkeys((self.words, self.channels, self.electrodes, self.events))
        return formats.files_of(self.recording) + [path for path in tables if path]


# Finding pairs


def stem(path: Path) -> str:
    """What a recording shares with its words file and with its filtered twin."""
    name = re.sub(r"_split-01(?=_|$)", "", path.stem.casefold())
    return re.sub(r"([_-](raw|filtered|eeg|epo|events))+$", "", name)


def _files(place: Path) -> list[Path]:
    """In a folder and all that it links to, or else those that share one recording's name."""
    if place.is_dir():
        is_bids = (place / "dataset_description.json").exists() or any(place.glob("sub-*/**/eeg"))
        aside = {*ASIDE, *BIDS_ASIDE} if is_bids else set(ASIDE)
        visible = map(Path, glob.glob("**", root_dir=place, recursive=True))
        paths = [place / path for path in visible if aside.isdisjoint(path.parts)]
    else:
        paths = [path for path in place.parent.iterdir() if stem(path) == stem(place)]
    for path in paths:
        if path.suffix.lower() in NEEDED and not path.exists():
            raise Refusal(f"{path} is a link to nothing; fetch it, or remove the link")
    return sorted(path for path in paths if path.is_file() and path.name not in OUR_FILES)


def _recordings(paths: list[Path]) -> list[Path]:
    """Of the files with one stem, the recordings. A .csv file may be a log instead."""
    found = [path for suffix in formats.READERS for path in paths if path.suffix.lower() == suffix]
    recordings = [p for p in found if p.suffix.lower() != ".csv" or formats.is_export(p)]
    if not recordings and any(path.suffix.lower() in (".tsv", ".txt") for path in paths):
        return found  # an export that has lost its header is refused, not passed over
    return recordings


def _start(path: Path) -> str:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(2**18)


def _names_column(path: Path, column: str) -> bool:
    return find_header(_start(path), column) is not None


def _words_file(paths: list[Path], recordings: list[Path], column: str) -> Path | None:
    """The first that names the words' column, or else plain text, or else any."""
    found = [path for suffix in WORD_FILES for path in paths if path.suffix.lower() == suffix]
    found = [path for path in found if path not in recordings]
    if len(found) > 1:
        tables = [path for path in found if _names_column(path, column)]
        found = tables or [path for path in found if path.suffix.lower() == ".txt"] or found
    return found[0] if found else None


def _sidecar(recording: Path, suffix: str) -> Path | None:
    """A BIDS table: the one beside the recording, or else one that it inherits."""
    name = re.sub(r"_split-\d+|([_-](raw|filtered|eeg|epo))+$", "", recording.stem)
    for beside in (f"{recording.stem}_{suffix}.tsv", f"{name}_{suffix}.tsv"):
        if recording.with_name(beside).exists():
            return recording.with_name(beside)
    in_bids = recording.absolute().parent.name == "eeg" and re.match("sub-.*_eeg", recording.stem)
    if not in_bids or formats.READERS.get(recording.suffix.lower()) is not formats.read_mne:
        return None
    mne_bids = extra("mne_bids")
    try:
        path = mne_bids.get_bids_path_from_fname(recording.absolute(), check=False, verbose="error")
    except KeyError, RuntimeError, ValueError:  # the name has parts that BIDS does not know
        return None
    found = path.find_matching_sidecar(suffix, ".tsv", on_error="ignore")
    if found is None:
        return None
    # mne-bids takes the nearest name, even another run's. To be inherited, it must have no other.
    labels = set(Path(found).stem.split("_")[:-1])
    own = set(recording.stem.split("_"))
    return Path(found) if all(x in own or x.startswith("space-") for x in labels) else None


def _reading_tasks(pairs: list[Pair], reading: Reading) -> list[Pair]:
    """Leave out a BIDS task, such as rest, of which no recording has words while another's do."""

    def task(pair: Pair) -> str:
        found = re.search(r"_task-([a-zA-Z0-9]+)", pair.recording.name)
        return found[1] if found else ""

    def lists_words(path: Path) -> bool:
        if reading.word_prefix is not None:
            return f"\t{reading.word_prefix}".casefold() in _start(path).casefold()
        return path.suffix.lower() == ".txt" or _names_column(path, reading.word_column)

    if len(set(map(task, pairs))) == 1:
        return pairs
    with_words = {task(pair) for pair in pairs if pair.words and lists_words(pair.words)}
    return [p for p in pairs if not with_words or task(p) in with_words or not task(p)]


def find_pairs(place: Path, reading: Reading) -> list[Pair]:
    """Each recording in a folder and its subfolders, or one recording, with its tables."""
    if not place.exists():
        raise Refusal(f"{place} does not exist")
    root = place if place.is_dir() else place.parent
    files = _files(place)
    first_parts = [path for path in (files if place.is_dir() else []) if path.suffix == ".fif"]
    later_parts = {part for path in first_parts for part in formats.files_of(path)[1:]}
    by_stem: dict[tuple[Path, str], list[Path]] = {}
    for path in files:
        if path not in later_parts:
            by_stem.setdefault((path.parent, stem(path)), []).append(path)

    pairs = []
    for paths in by_stem.values():
        recordings = _recordings(paths)
        if place.is_dir() and not recordings:
            continue
        if place.is_dir():
            recording = min(recordings, key=lambda path: "filtered" in path.stem.lower())
        else:
            recording = root / place.name
        words = _words_file(paths, [*recordings, recording], reading.word_column)
        listing = _sidecar(recording, "events")
        pair = Pair(
            name=recording.relative_to(root).as_posix(),
            recording=recording,
            words=words or listing,
            channels=_sidecar(recording, "channels"),
            electrodes=_sidecar(recording, "electrodes"),
            events=listing or (words if words and words.suffix.lower() == ".tsv" else None),
        )
        pairs.append(pair)
    if not pairs:
        raise Refusal(f"{place} holds no recording ({', '.join(formats.READERS)})")
    return _reading_tasks(pairs, reading)


# Reading a pair


def _table(path: Path | None, column: str) -> Table | None:
    if path is None:
        return None
    text = read_text(path)
    with naming(path):
        return parse_table(text, column)


def _with_channels(signal: Signal, table: Table) -> Signal:
    """channels.tsv gives types and marks. A channel that it does not list stays as it is."""
    names = [dsi24.site(name) for name in table.column("name")]
    kinds = dict(zip(names, (kind.upper() for kind in table.column("type")), strict=True))
    status = dict(zip(names, (mark.lower() for mark in table.column("status")), strict=True))
    if not set(names) & set(signal.sensors):
        raise Refusal(f"it names none of the channels {', '.join(signal.sensors)}; use those")
    for mark in status.values():
        if mark not in ("good", "bad", "n/a", ""):
            raise Refusal(f"status is {mark!r}; use good or bad")
    typed = {name: kind for name, kind in kinds.items() if kind not in ("", "N/A")}
    typed_eeg = [
        name
        for name in signal.sensors
        if typed.get(name) == "EEG" or (name not in typed and name in signal.typed_eeg)
    ]
    bad = signal.bad | {name for name in signal.sensors if status.get(name) == "bad"}
    for name, x in signal.sensors.items():
        if kinds.get(name) == "TRIG":
            was_unitless = np.abs(x).max() >= 1e6  # and so was taken for volts
            signal = signal.with_line(name, x / 1e6 if was_unitless else x)
    return replace(signal, typed_eeg=typed_eeg, bad=bad)


def _with_electrodes(signal: Signal, table: Table) -> Signal:
    places = np.column_stack([table.numbers(axis) for axis in "xyz"])
    named = zip(map(dsi24.site, table.column("name")), places, strict=True)
    known = {name: place for name, place in named if np.isfinite(place).all() and place.any()}
    return replace(signal, positions=known or signal.positions)


def _listed_events(pair: Pair, only_marks: bool = False) -> markers.Annotations | None:
    """What a BIDS events table lists by onset and trial_type, as annotations."""
    if pair.events is None or not _names_column(pair.events, "trial_type"):
        return None
    table = _table(pair.events, "trial_type")
    if table is None or not table.has("onset"):
        return None
    with naming(pair.events):
        kinds = table.column("trial_type")
        if only_marks and not any(map(markers.may_be_a_mark, kinds)):
            return None  # its times are not needed, so they cannot refuse it
        onset_s = table.numbers("onset")
        duration_s = np.nan_to_num(table.numbers("duration"))
    listed = Markers.of(onset_s, kinds, duration_s)
    return markers.sort_annotations(listed[~np.isnan(listed.time_s)])


def read_signal(pair: Pair) -> Signal:
    """The recording, with what its tables say of its channels and of bad stretches."""
    signal = formats.read_signal(pair.recording)
    for path, apply in ((pair.channels, _with_channels), (pair.electrodes, _with_electrodes)):
        table = _table(path, "name")
        if table:
            with naming(path):
                signal = apply(signal, table)
        elif path:
            raise Refusal(f"{path}: no column is named name; put the channels' names in one")
    listed = _listed_events(pair, only_marks=True)
    if listed and not signal.epoch_samples:
        signal = signal.with_lost(listed.bad, listed.breaks.time_s)
    return signal


def has_words(pair: Pair, reading: Reading, signal: Signal) -> bool:
    return bool(pair.words or signal.table or reading.word_prefix is not None)


def words_of(pair: Pair, reading: Reading, signal: Signal | None = None) -> Words:
    """From annotations if there is a prefix, else from the words file or a table inside."""
    if pair.words and reading.word_prefix is None:
        return read_words(pair.words, reading)
    signal = signal or read_signal(pair)
    listed = None if reading.word_prefix is None else _listed_events(pair)
    with naming(pair.recording):
        if reading.word_prefix is not None:
            sources = [listed.markers, signal.annotations] if listed else [signal.annotations]
            return from_markers(sources, reading.word_prefix)
        if signal.table:
            return from_table(signal.table, reading)
        if reading.markers_suffice:
            return onsets.unknown_words(signal, reading.event)
    raise Refusal(
        f"{pair.recording} has no words: put them in {pair.recording.stem}.tsv, .csv or .txt "
        "beside it, take them from annotations with --word-prefix, or move it out of the folder"
    )
