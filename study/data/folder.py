"""A data folder as runs: each recording is prepared once, in the cache."""

from __future__ import annotations

import json
import math
import sys
import zipfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from tqdm import tqdm

import dsi24
from silentread import Array, Config, Run
from study import store
from study.data import channels, pairs, prepare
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

    def digest(self, pair: Pair) -> str:
        """A name for a pair's content, as it is now, and for how it is read."""
        content = [store.file_digest(path) for path in pair.files]
        names = pair.recording.name, pair.words and pair.words.suffix
        return store.digest(content, names, asdict(self.reading), CODE)

    @cached_property
    def digests(self) -> list[str]:
        return [self.digest(pair) for pair in tqdm(self.pairs, "reading", delay=2, leave=False)]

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
            hums = [prepare.hum(pairs.read_signal(pair)) for pair in sample]
            store.write_text(path, json.dumps(hums))
        return prepare.mains_hz(json.loads(path.read_text()))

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

    def prepared(self, pair: Pair, digest: str, config: Config) -> Prepared:
        others = sorted(set(config.channels) - set(dsi24.CHANNELS))
        settings = config.rate_hz, config.mains_hz, config.zero_phase, config.reference, others
        path = self.cache / "signals" / f"{store.digest(digest, settings)}.safetensors"
        if not path.exists():
            with store.lock(path):
                if not path.exists():  # or another worker was first
                    signal = pairs.read_signal(pair)
                    words = pairs.words_of(pair, self.reading, signal)
                    with naming(pair.recording):
                        recording = prepare.prepare(pair.name, signal, words, self.reading, config)
                    recording.save(path)
        return Prepared.load(path, pair.name)

    def runs(self, config: Config) -> list[Run]:
        """Every run, memory-mapped from the cache and without targets."""
        by_recording = []
        fingerprints = []
        progress = tqdm(self.pairs, "filtering", delay=2, leave=False)
        for pair, digest in zip(progress, self.digests, strict=True):
            recording = self.prepared(pair, digest, config)
            self.check_recording(recording)
            by_recording.append((recording.reader, prepare.cut_runs(recording, config)))
            fingerprints.append(fingerprint(recording, config))
            if recording.warning and pair.name not in self.told:
                self.told.add(pair.name)
                tqdm.write(printable(f"{pair.name}: {recording.warning}"), sys.stderr)
        refuse_copies([pair.name for pair in self.pairs], fingerprints)
        return with_groups(by_recording)
