"""A data folder as runs: each recording is prepared once, in the cache."""

import json
import math
import sys
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

import dsi24
import eval as metrics
from silentread import Array, Config, Run
from study import store
from study.data import channels, pairs, prepare, tables
from study.data.pairs import Pair
from study.data.prepare import Prepared
from study.data.shown import Shown, join
from study.data.words import Reading
from study.text import Refusal, naming, printable

# A name for all that prepares data. The caches go by it.
CODE = store.code_digest("dsi24.py", "llama_embed.py", "study/data")
SAME_SIGNAL = 0.9999  # the correlation of two copies of a recording


class Part(NamedTuple):
    """What one recording gives a study."""

    recording: Prepared
    runs: list[Run]
    shown: Shown
    fingerprint: Array  # a few hundred samples of the chosen channels, at unit length
    why_left_out: str  # if it has no trials. Its words stay in the table, so the split stays too.

    @classmethod
    def of(cls, recording: Prepared, config: Config) -> Part:
        runs = prepare.cut_runs(recording, config)
        rows = [recording.channels.index(name) for name in config.channels[:8]]
        samples = np.linspace(0, recording.eeg.shape[1] - 1, 64).astype(int)
        x = recording.eeg[:, samples][rows].astype(float).ravel()
        fingerprint = x / (np.linalg.norm(x) or 1)
        shown = prepare.table(recording, runs)
        why = ""
        if all(run.included.sum() < 2 for run in runs):
            why = (
                f"every trial is rejected, because {prepare.why_rejected(recording, runs, config)}"
            )
            shown.is_trial[:] = False
        return cls(recording, runs, shown, fingerprint, why)


class Seen(NamedTuple):
    """What a saved decoder has met. It holds no name, and its words are checksums."""

    fingerprints: list[list[float]]  # of the recordings that trained it or chose its epoch
    texts: list[list[str]]  # of each run, the trials that trained it


def checksums(words: Iterable[str]) -> list[str]:
    return [str(zlib.crc32(metrics.core(word).encode(errors="replace"))) for word in words]


class Study(NamedTuple):
    """A data folder. Run r of `runs` has the rows of `shown` whose `run` is r."""

    runs: list[Run]
    shown: Shown
    parts: Sequence[Part] = ()  # the recordings, with the same runs in the same order

    def runs_with(self, is_trial: Array) -> list[Run]:
        """The runs that have any of these (L,) trials. Their other words are excluded."""
        by_run = [is_trial[rows] for rows in metrics.rows_by_label(self.shown.run)]
        pairs = zip(self.runs, by_run, strict=True)
        return [replace(run, excluded=~own) for run, own in pairs if own.any()]

    @property
    def part_of(self) -> Array:
        """(L,) each word's place in `parts`."""
        return np.arange(len(self.parts)).repeat([len(part.shown.words) for part in self.parts])

    def seen(self, in_train: Array, used: Array) -> Seen:
        """By a decoder that trained on these (L,) trials, and `used` those in any way."""
        fingerprints = [self.parts[i].fingerprint.tolist() for i in np.unique(self.part_of[used])]
        runs = self.runs_with(in_train)
        return Seen(fingerprints, [checksums(compress(run.words, run.included)) for run in runs])

    def is_new(self, seen: Seen, is_trial: Array) -> Array:
        """For each of these trials, whether no training trial had its core word."""
        trained = set().union(*seen.texts)
        return np.array([word not in trained for word in checksums(self.shown.words[is_trial])])

    @property
    def left_out(self) -> list[str]:
        return [part.recording.name for part in self.parts if part.why_left_out]

    def spelled(self, names: Sequence[str]) -> list[str]:
        """Channels as the first recording spells them."""
        return [self.parts[0].recording.spelling.get(name, name) for name in names]


def _with_groups(parts: Sequence[Part]) -> list[Run]:
    """The runs, grouped by their `group` column or else by person.

    A column that puts several people in one group names a condition, or nothing, as E-Prime's
    Group of 1 does. Then the people are the groups.
    """

    def key(label: str) -> str:
        return label.casefold().strip(".")

    runs = [(part.recording.reader, run) for part in parts for run in part.runs]
    members = {(key(run.group), key(person)) for person, run in runs if run.group and person}
    merges_people = len(members) > len(dict(members))

    spelling: dict[str, str] = {}
    grouped = []
    for person, run in runs:
        label = (person or run.group) if merges_people else (run.group or person)
        grouped.append(replace(run, group=label and spelling.setdefault(key(label), label)))
    if len(parts) > 1 and len(spelling) == 1 and next(iter(spelling)).isdigit():
        return [replace(run, group=None) for run in grouped]  # a default that nobody changed
    return grouped


def assemble(parts: Sequence[Part]) -> Study:
    """Refuses a copy, which would count twice and could lie on both sides of the split."""
    empty = [part for part in parts if part.why_left_out]
    if len(empty) > len(parts) / 2:
        raise Refusal(f"{empty[0].recording.name}: {empty[0].why_left_out}")
    first = parts[0]
    fingerprints = np.array([part.fingerprint for part in parts])
    names = [part.recording.name for part in parts]
    for i, part in enumerate(parts):
        for twin in np.flatnonzero(fingerprints[:i] @ part.fingerprint > SAME_SIGNAL).tolist():
            raise Refusal(
                f"{names[twin]} and {names[i]} are identical recordings; remove one of them"
            )
        if part.runs[0].rate_hz != first.runs[0].rate_hz:
            raise Refusal(
                f"{names[i]} is at {part.runs[0].rate_hz:g} Hz and {names[0]} at "
                f"{first.runs[0].rate_hz:g}; cut epochs keep their rate, so resample them to one"
            )

    runs = _with_groups(parts)
    shown = join([part.shown for part in parts])
    run = np.repeat(np.arange(len(runs)), [len(run.words) for run in runs])
    groups = [run.group for run in runs]
    group = np.zeros(len(runs), int) if None in groups else metrics.codes(groups)
    item = metrics.codes(shown.item) if shown.item.dtype.kind == "U" else shown.item
    return Study(runs, replace(shown, run=run, group=group[run], item=item), parts)


class Source(NamedTuple):
    """A pair's files as they were when they were hashed."""

    pair: Pair
    digest: str  # names their content, and how it is read
    stamps: dict[Path, tuple[int, ...]]

    def refuse_if_changed(self) -> None:
        """Or what was read would be stored under the name of other content."""
        for path, stamp in self.stamps.items():
            if store.stamp(path) != stamp:
                raise Refusal(f"{path} changed while it was being read; run the command again")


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
            sources.append(Source(pair, digest, stamps))
        return sources

    @cached_property
    def key(self) -> str:
        return store.digest([(source.pair.name, source.digest) for source in self.sources])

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
            raise Refusal(
                f"{self.pairs[0].name} has {', '.join(signal.sensors)}, and none of those is "
                "plainly scalp EEG; name those to use with --channels"
            )
        return tuple(name for name in signal.scalp if name not in named)

    def check_recording(self, recording: Prepared) -> None:
        if bool(recording.simulated) != self.simulated:
            raise Refusal(
                f"one of {recording.name} and {self.pairs[0].name} is simulated, and one not; "
                "keep them in separate folders"
            )
        if recording.needs_latency and not self.latency_given:
            raise Refusal(
                f"{recording.name} is a filtered DSI-Streamer export, whose signal lags its raw "
                "twin by about 0.133 s; use the raw export, or give --latency-s 0.133 (0 if the "
                "onsets allow for the lag)"
            )

    def filtered_path(self, source: Source, config: Config) -> Path:
        others = sorted(set(config.channels) - set(dsi24.CHANNELS))
        filters = config.mains_hz, config.high_pass_hz, config.zero_phase
        settings = config.rate_hz, filters, config.reference, others
        return self.cache / "signals" / f"{store.digest(source.digest, settings)}.safetensors"

    def prepared(self, source: Source, config: Config) -> Prepared:
        """One recording, memory-mapped from the cache."""
        pair = source.pair
        path = self.filtered_path(source, config)

        def make() -> None:
            signal = pairs.read_signal(pair)
            words = pairs.words_of(pair, self.reading, signal)
            with naming(pair.recording):
                recording = prepare.prepare(pair.name, signal, words, self.reading, config)
            source.refuse_if_changed()
            recording.save(path)

        return store.cached(path, partial(Prepared.load, name=pair.name), make)

    def study(self, config: Config) -> Study:
        """Every run, after rejection and without targets."""
        parts = []
        for source in tqdm(self.sources, "filtering", delay=2, leave=False):
            recording = self.prepared(source, config)
            self.check_recording(recording)
            parts.append(Part.of(recording, config))
        study = assemble(parts)
        for part in parts:
            warning = part.recording.warning
            if part.why_left_out:
                warning = f"it is left out: {part.why_left_out}"
            line = printable(f"{part.recording.name}: {warning}")
            if warning and line not in self.told:
                self.told.add(line)
                tqdm.write(line, sys.stderr)
        return study
