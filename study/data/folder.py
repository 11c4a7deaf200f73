"""A data folder as runs: each recording is prepared once, in the cache."""

from __future__ import annotations

import json
import math
import sys
import zipfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

import dsi24
from silentread import Array, Config, Run
from study import store
from study.data import channels, pairs, prepare, tables
from study.data.pairs import Pair
from study.data.prepare import Prepared
from study.data.reading import Reading
from study.text import naming, printable

READERS = "tables words events channels signals formats markers pairs prepare folder".split()
CODE = store.code_digest(
    "dsi24.py",
    *(f"study/data/{name}.py" for name in READERS),
    without=("stream", "record", "_libdsi", "_Libdsi", "why_", "_remedy"),
)
SAME_SIGNAL = 0.9999  # the correlation of two copies of a recording


def with_groups(recordings: Sequence[tuple[str | None, list[Run]]]) -> list[Run]:
    """The runs of each (person, runs), grouped by their `group` column or else by person.

    A column that puts several people in one group names a condition, or nothing, as E-Prime's
    Group of 1 does. Then the people are the groups.
    """

    def key(label: str) -> str:
        return label.casefold().strip(".")

    people_in: dict[str, set[str]] = {}
    for person, runs in recordings:
        for run in runs:
            if run.group and person:
                people_in.setdefault(key(run.group), set()).add(key(person))
    merges_people = any(len(people) > 1 for people in people_in.values())

    spelling: dict[str, str] = {}
    grouped = []
    for person, runs in recordings:
        for run in runs:
            label = (person or run.group) if merges_people else (run.group or person)
            grouped.append(replace(run, group=label and spelling.setdefault(key(label), label)))
    if len(recordings) > 1 and len(spelling) == 1 and next(iter(spelling)).isdigit():
        return [replace(run, group=None) for run in grouped]  # a default that nobody changed
    return grouped


def fingerprint(recording: Prepared, config: Config) -> Array:
    """A few hundred samples of the chosen channels, at unit length."""
    rows = [recording.channels.index(name) for name in config.channels[:8]]
    samples = np.linspace(0, recording.eeg.shape[1] - 1, 64).astype(int)
    x = recording.eeg[:, samples][rows].astype(float).ravel()
    return x / (np.linalg.norm(x) or 1)


def refuse_copies(names: Sequence[str], fingerprints: Sequence[Array]) -> None:
    """A copy counts twice in every interval, and can lie on both sides of the split."""
    for i, own in enumerate(fingerprints):
        earlier = np.reshape(fingerprints[:i], (i, len(own)))
        for twin in np.flatnonzero(earlier @ own > SAME_SIGNAL).tolist():
            raise ValueError(
                f"{names[twin]} and {names[i]} are identical recordings; remove one of the two"
            )


class Source(NamedTuple):
    """A pair's files as they were when they were hashed."""

    pair: Pair
    reading: Reading
    digest: str  # names their content, and how it is read
    stamps: dict[Path, tuple[int, ...]]

    def refuse_if_changed(self) -> None:
        """Or what was read would be stored under the name of other content."""
        for path, stamp in self.stamps.items():
            if store.stamp(path) != stamp:
                raise ValueError(f"{path} changed while it was being read; run the command again")


class Filtering(NamedTuple):
    """One recording's place in the cache."""

    source: Source
    config: Config
    path: Path

    def _filter(self) -> None:
        pair, reading, _, _ = self.source
        signal = pairs.read_signal(pair)
        words = pairs.words_of(pair, reading, signal)
        with naming(pair.recording):
            recording = prepare.prepare(pair.name, signal, words, reading, self.config)
        self.source.refuse_if_changed()
        recording.save(self.path)

    def prepared(self) -> Prepared:
        return store.cached(
            self.path, partial(Prepared.load, name=self.source.pair.name), self._filter
        )

    def fill(self) -> None:
        self.prepared()


@dataclass(frozen=True)
class Data:
    """A data folder, which is only ever read, and where its caches go."""

    place: Path
    cache: Path
    reading: Reading = Reading()
    latency_given: bool = False  # the user gave --latency-s, if only as 0
    told: set[str] = field(default_factory=set, compare=False)  # warnings that were printed

    @cached_property
    def pairs(self) -> list[Pair]:
        return pairs.find_pairs(self.place, self.reading)

    @cached_property
    def sources(self) -> list[Source]:
        sources = []
        for pair in tqdm(self.pairs, "reading", delay=2, leave=False):
            files = pair.files  # which refuses a recording that is too large, before it is hashed
            for table in (pair.words, pair.channels, pair.electrodes):
                if table and table.stat().st_size > tables.MAX_BYTES:
                    tables.read_text(table)  # refuses it
            stamps = {path: store.stamp(path) for path in files}
            content = [store.file_digest(path) for path in files]
            names = pair.recording.name, pair.words and pair.words.suffix
            digest = store.digest(content, names, asdict(self.reading), CODE)
            sources.append(Source(pair, self.reading, digest, stamps))
        return sources

    @cached_property
    def key(self) -> str:
        return store.digest(
            [pair.name for pair in self.pairs], [source.digest for source in self.sources]
        )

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

        def survey() -> None:
            sample = self.sources[:: math.ceil(len(self.sources) / 8)]
            hums = [prepare.hum(pairs.read_signal(source.pair)) for source in sample]
            for source in sample:
                source.refuse_if_changed()
            store.write_text(path, json.dumps(prepare.mains_hz(hums)))

        def read(path: Path) -> float:
            hz = store.read_json(path)
            if hz not in (50, 60):
                raise store.Damaged(f"{path} is damaged")
            return float(hz)

        return store.cached(path, read, survey)

    def scalp(self, reference: str) -> tuple[str, ...]:
        """--channels all: the first recording's scalp EEG, less a reference that is named."""
        named = channels.named_reference(reference)
        signal = pairs.read_signal(self.pairs[0])
        if not signal.scalp:
            raise ValueError(
                f"{self.pairs[0].name} has {', '.join(signal.sensors)}, and none of those is "
                "plainly scalp EEG; name those to use with --channels"
            )
        return tuple(name for name in signal.scalp if name not in named)

    def check_recording(self, recording: Prepared) -> None:
        if bool(recording.simulated) != self.simulated:
            raise ValueError(
                f"one of {recording.name} and {self.pairs[0].name} is simulated, and one not; "
                "keep them in separate folders"
            )
        if recording.needs_latency and not self.latency_given:
            raise ValueError(
                f"{recording.name} is a filtered DSI-Streamer export, whose signal lags its raw "
                "twin by about 0.133 s; use the raw export, or give --latency-s 0.133 (0 if the "
                "onsets allow for the lag)"
            )

    def filterings(self, config: Config) -> list[Filtering]:
        others = sorted(set(config.channels) - set(dsi24.CHANNELS))
        settings = config.rate_hz, config.mains_hz, config.zero_phase, config.reference, others
        names = [store.digest(source.digest, settings) for source in self.sources]
        return [
            Filtering(source, config, self.cache / "signals" / f"{name}.safetensors")
            for source, name in zip(self.sources, names, strict=True)
        ]

    def runs(self, config: Config) -> list[Run]:
        """Every run, memory-mapped from the cache and without targets."""
        by_recording = []
        fingerprints = []
        for filtering in tqdm(self.filterings(config), "filtering", delay=2, leave=False):
            recording = filtering.prepared()
            self.check_recording(recording)
            by_recording.append((recording.reader, prepare.cut_runs(recording, config)))
            fingerprints.append(fingerprint(recording, config))
            if recording.warning and recording.name not in self.told:
                self.told.add(recording.name)
                tqdm.write(printable(f"{recording.name}: {recording.warning}"), sys.stderr)
        refuse_copies([pair.name for pair in self.pairs], fingerprints)
        return with_groups(by_recording)
