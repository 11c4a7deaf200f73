"""A data folder as runs: pair each recording with its words, and prepare each pair once."""

from __future__ import annotations

import json
import math
import re
import zipfile
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

import dsi24
import silentread
from silentread import Config, Run
from study import store
from study.data import prepare, signals
from study.data.prepare import Prepared
from study.data.signals import Signal
from study.data.words import Words, column_name, from_rows, read_words
from study.text import naming

CODE = store.code_digest(
    "dsi24.py",
    *(f"study/data/{name}.py" for name in ("signals", "words", "markers", "prepare", "folder")),
    without=("stream", "record", "_libdsi", "_Libdsi", "why_rejected"),
)


@dataclass(frozen=True)
class Reading:
    """The options that say how to read a folder's files."""

    word_column: str = "word"
    where: tuple[str, ...] = ()


class Pair(NamedTuple):
    name: str
    recording: Path
    words: Path | None


def stem(path: Path) -> str:
    """What a recording shares with its words file and with its filtered twin."""
    return re.sub(r"([_-](raw|filtered|eeg|epo|events))+$", "", path.stem.casefold())


def pairs(place: Path) -> list[Pair]:
    """Each recording in a folder and its subfolders, or one recording, with its words file."""
    if not place.exists():
        raise ValueError(f"{place} does not exist")
    root = place if place.is_dir() else place.parent
    found: dict[tuple[Path, str], list[Path]] = {}
    for path in sorted(root.rglob("*") if place.is_dir() else root.iterdir()):
        parts = path.relative_to(root).parts
        aside = any(part[0] == "." or part in ("derivatives", "sourcedata") for part in parts)
        if not aside and path.name not in ("predictions.npz", "results.csv") and path.is_file():
            found.setdefault((path.parent, stem(path)), []).append(path)
    out = []
    for paths in found.values():
        recordings, words = (
            [path for suffix in suffixes for path in paths if path.suffix.lower() == suffix]
            for suffixes in (signals.READERS, (".tsv", ".txt"))
        )
        if not place.is_dir():
            recordings = [path for path in paths if path.name == place.name]
        if recordings:
            best = min(recordings, key=lambda path: "filtered" in path.stem.lower())
            out.append(Pair(best.relative_to(root).as_posix(), best, words[0] if words else None))
    if not out:
        raise ValueError(f"{place} holds no recording ({', '.join(signals.READERS)})")
    return out


@dataclass(frozen=True)
class Data:
    """A data folder, which is only ever read, and where its caches go."""

    place: Path
    cache: Path
    reading: Reading = Reading()

    @cached_property
    def pairs(self) -> list[Pair]:
        return pairs(self.place)

    @cached_property
    def digests(self) -> list[str]:
        """A name for each pair's content and for how it is read."""
        digests = []
        for pair in tqdm(self.pairs, "reading", delay=2, leave=False):
            words = store.file_digest(pair.words) if pair.words else None
            signal = signals.signal_digest(pair.recording)
            digests.append(store.digest(signal, words, asdict(self.reading), CODE))
        return digests

    @cached_property
    def key(self) -> str:
        return store.digest([pair.name for pair in self.pairs], self.digests)

    @cached_property
    def simulated(self) -> bool:
        """Whether the simulator wrote the first recording."""
        first = self.pairs[0].recording
        if first.suffix != ".npz" or not zipfile.is_zipfile(first):
            return False
        with zipfile.ZipFile(first) as file:
            return "simulated.npy" in file.namelist()

    @cached_property
    def mains_hz(self) -> float:
        """Judged from at most eight recordings, spread over the folder."""
        path = self.cache / "mains" / f"{self.key}.json"
        if not path.exists():
            sample = self.pairs[:: math.ceil(len(self.pairs) / 8)]
            hums = [prepare.hum(signals.read_signal(pair.recording)) for pair in sample]
            store.write_text(path, json.dumps(hums))
        return prepare.mains_hz(json.loads(path.read_text()))

    def words(self, pair: Pair, signal: Signal | None = None) -> Words:
        """From the words file, or else from a table inside the recording."""
        if pair.words:
            return read_words(pair.words, self.reading.word_column, self.reading.where)
        if not (rows := (signal or signals.read_signal(pair.recording)).rows):
            raise ValueError(
                f"{pair.recording} has no words: put them in {pair.recording.stem}.tsv or .txt "
                "beside it, or move it out of the folder"
            )
        with naming(pair.recording):
            return from_rows(rows, column_name(self.reading.word_column), self.reading.where)

    def runs(self, config: Config) -> list[Run]:
        """Every run, memory-mapped from the cache and without targets."""
        others = sorted(set(config.channels) - set(dsi24.CHANNELS))
        settings = config.rate_hz, config.mains_hz, config.zero_phase, others
        runs: list[Run] = []
        progress = tqdm(self.pairs, "filtering", delay=2, leave=False)
        for pair, digest in zip(progress, self.digests, strict=True):
            path = self.cache / "signals" / f"{store.digest(digest, settings)}.safetensors"
            if not path.exists():
                self.filter(pair, config, path)
            recording = Prepared.load(path, pair.name)
            self.check_origin(pair, recording.simulated)
            runs += prepare.cut_runs(recording, config)
        return runs

    def check_origin(self, pair: Pair, simulated: str | None) -> None:
        if bool(simulated) != self.simulated:
            raise ValueError(
                f"one of {pair.name} and {self.pairs[0].name} is simulated, and one not"
            )

    def split(self, runs: list[Run], config: Config) -> tuple[list[Run], list[Run]]:
        """§2.7. Runs with no trials left go after the split, so that rejection cannot move it."""
        if other := [run for run in runs if run.rate_hz != runs[0].rate_hz]:
            raise ValueError(
                f"{other[0].name} is at {other[0].rate_hz:g} Hz and {runs[0].name} at "
                f"{runs[0].rate_hz:g}; cut epochs keep their rate, so resample them to one"
            )
        with naming(self.place):
            sides = silentread.split(runs, config)
        train, val = ([run for run in side if run.included.sum() > 1] for side in sides)
        if not train or not val:
            raise ValueError(f"{self.place}: a side of fold {config.fold} has only rejected trials")
        return train, val

    def filter(self, pair: Pair, config: Config, path: Path) -> None:
        with store.lock(path):
            if path.exists():  # another worker was first
                return
            signal = signals.read_signal(pair.recording)
            words = self.words(pair, signal)
            with naming(pair.recording):
                recording = prepare.prepare(pair.name, signal, words, config)
            recording.save(path)
