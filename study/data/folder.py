"""A data folder as runs: pair the files, filter each once, and cut long recordings."""

from __future__ import annotations

import itertools
import json
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.signal import welch
from tqdm import tqdm

import dsi24
import silentread
from silentread import Array, Config, Run
from study import align, cache, formats
from study.formats import Signal
from study.text import naming
from study.words import Words, column_name, from_rows, read_words

RUN_WORDS = 600  # §2.2
CODE = ("dsi24", "study/formats", "study/words", "study/align", "study/recordings")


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
            for suffixes in (formats.READERS, (".tsv", ".txt"))
        )
        if not place.is_dir():
            recordings = [path for path in paths if path.name == place.name]
        if recordings:
            best = min(recordings, key=lambda path: "filtered" in path.stem.lower())
            out.append(Pair(best.relative_to(root).as_posix(), best, words[0] if words else None))
    if not out:
        raise ValueError(f"{place} holds no recording ({', '.join(formats.READERS)})")
    return out


def hum(signal: Signal) -> dict[str, float]:
    """Power at 50 and 60 Hz over the power beside them, in the median channel."""
    if signal.epoch_samples or signal.rate < 140 or len(signal.lost) < 2 * signal.rate:
        return {"50": 1.0, "60": 1.0}
    minute = np.nan_to_num([x[: round(60 * signal.rate)] for x in signal.eeg.values()])
    hz, power = welch(minute, signal.rate, nperseg=round(signal.rate))
    out = {}
    for mains in (50, 60):
        away = np.abs(hz - mains)
        beside = np.median(power[:, (away > 2.5) & (away < 6.5)], axis=1) + 1e-30
        out[str(mains)] = float(np.median(power[:, away.argmin()] / beside))
    return out


def mains_hz(hums: list[dict[str, float]]) -> float:
    """The paper's 50 Hz, unless the data clearly hum at 60. Headers are unreliable."""
    at_50, at_60 = (np.median([h[mains] for h in hums]) for mains in ("50", "60"))
    return 60.0 if at_60 > 3 * max(at_50, 1) else 50.0


def prepare(signal: Signal, words: Words, config: Config) -> tuple[dict[str, Any], dict[str, Any]]:
    """§2.4: the arrays and notes that every window setting and channel set can be cut from."""
    onset_s = align.onsets_s(signal, words)
    names = [name for name in signal.eeg if name in dsi24.CHANNELS + config.channels]
    eeg = np.array([signal.eeg[name] for name in names]).reshape(len(names), len(signal.lost))
    broken = ~np.isfinite(eeg).all(1)
    eeg[broken] = 0
    rate, lost = signal.rate, signal.lost
    if not signal.epoch_samples and names:  # cut epochs count as filtered, and keep their rate
        eeg = dsi24.clean(eeg, rate, config.mains_hz, config.zero_phase)
        eeg, rate = dsi24.resample(eeg, rate, config.rate_hz), config.rate_hz
        borders = (np.arange(eeg.shape[1] + 1) - 0.5) * signal.rate / rate + 0.5
        before = np.r_[0, lost.cumsum()]
        first, last = (f(borders).astype(int).clip(0, len(lost)) for f in (np.floor, np.ceil))
        lost = before[last[1:]] > before[first[:-1]]
    nothing = np.full(len(onset_s), np.nan)
    arrays = {
        "eeg": eeg.astype(np.float32),
        "lost": lost,
        "onset_s": onset_s,
        "duration_s": nothing.copy() if words.duration is None else words.duration,
        "isi_s": nothing if words.isi is None else words.isi,
        "exclude": words.exclude,
        "broken": broken,
        "spread_uv": eeg[:, ::7].std(1),
    }
    notes = {"words": words.word, "groups": words.group, "channels": names, "rate": rate}
    return arrays, notes | {"epoch_samples": signal.epoch_samples, "simulated": signal.simulated}


def cut_runs(
    name: str, a: Mapping[str, Array], notes: Mapping[str, Any], config: Config
) -> list[Run]:
    """What `prepare` made, as runs of one group and about 600 words, with artefacts rejected."""
    rate, words = notes["rate"], notes["words"]
    excluded = a["exclude"] | np.isnan(a["onset_s"])
    onset_s, timed = np.nan_to_num(a["onset_s"]) + config.latency_s, a["duration_s"] > 0
    onsets = np.round(onset_s * rate).astype(int)
    offsets = np.round((onset_s + np.nan_to_num(a["duration_s"])) * rate).astype(int)
    whole = Run(a["eeg"], onsets, words, lost=a["lost"], channels=notes["channels"], name=name)
    whole = replace(whole, offsets=offsets if timed.any() else None, rate_hz=rate)
    rows = silentread.channel_rows(whole, config)
    if a["broken"][rows].any():
        channel = config.channels[a["broken"][rows].argmax()]
        raise ValueError(f"{name}: channel {channel} has NaN or infinite values")
    if (spread_uv := np.median(a["spread_uv"][rows])) < 0.1:
        cause = "is flat" if spread_uv < 1e-9 else "looks like volts or millivolts; give µV"
        raise ValueError(f"{name}: the signal varies by {spread_uv:.1g} and {cause}")
    starts = silentread.window_starts(whole, config)
    excluded |= a["lost"][onsets.clip(0, len(a["lost"]) - 1)] | (~timed & (config.lock != "onset"))
    if period := notes["epoch_samples"]:  # never cut a window from a neighbour's epoch
        excluded |= starts // period != np.cumsum(~np.isnan(a["onset_s"])) - 1

    person = re.search(r"(?:^|[/_])(sub-[a-zA-Z0-9]+)", name)
    groups = notes["groups"] or [person and person[1]] * len(words)
    parts: list[Array] = []
    for _, same in itertools.groupby(range(len(words)), groups.__getitem__):
        index = np.array(list(same))
        parts += np.array_split(index, max(1, round(len(index) / RUN_WORDS)))
    runs = []
    for number, index in enumerate(parts, 1):
        isi_s = a["isi_s"][index][~np.isnan(a["isi_s"][index])]
        run = replace(
            whole,
            onsets=onsets[index],
            offsets=offsets[index] if timed.any() else None,
            words=[words[i] for i in index],
            excluded=excluded[index],
            isi_s=float(np.median(isi_s)) if len(isi_s) else None,
            group=groups[index[0]],
            name=f"{name} #{number}" if len(parts) > 1 else name,
        )
        runs.append(silentread.reject(run, config))
    if all(run.included.sum() < 2 for run in runs):
        unlimited = replace(config, reject_uv=1e9)
        if excluded.all() and not period or a["exclude"].all():
            cause = "its words are all excluded or have no onset"
        elif silentread.reject(replace(whole, excluded=excluded), unlimited).included.sum() > 1:
            worst = config.channels[a["spread_uv"][rows].argmax()]
            most_uv = a["spread_uv"][rows].max()
            cause = f"its windows pass {config.reject_uv:g} µV ({worst} varies by {most_uv:.3g} µV)"
        else:
            cause = (
                f"its {config.window_s:g} s windows and their margins leave the recorded samples"
            )
        raise ValueError(f"{name}: every trial is rejected, because {cause}")
    return runs


@dataclass(frozen=True)
class Data:
    """A data folder, which is only ever read, and where its caches go."""

    place: Path
    cache: Path
    word_column: str = "word"
    where: tuple[str, ...] = ()

    @cached_property
    def pairs(self) -> list[Pair]:
        return pairs(self.place)

    @cached_property
    def digests(self) -> list[str]:
        """A name for each pair's content and for how it is read."""
        how = self.word_column, self.where, cache.code_digest(*CODE)
        return [
            cache.digest(
                formats.signal_digest(p.recording), p.words and cache.file_digest(p.words), how
            )
            for p in tqdm(self.pairs, "reading", delay=2, leave=False)
        ]

    @cached_property
    def key(self) -> str:
        return cache.digest([pair.name for pair in self.pairs], self.digests)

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
            sample = self.pairs[:: -(-len(self.pairs) // 8)]
            hums = [hum(formats.read_signal(pair.recording)) for pair in sample]
            cache.write_text(path, json.dumps(hums))
        return mains_hz(json.loads(path.read_text()))

    def words(self, pair: Pair, signal: Signal | None = None) -> Words:
        """From the words file, or else from a table inside the recording."""
        if pair.words:
            return read_words(pair.words, self.word_column, self.where)
        if not (rows := (signal or formats.read_signal(pair.recording)).rows):
            raise ValueError(
                f"{pair.recording} has no words: put them in {pair.recording.stem}.tsv or .txt "
                "beside it, or move it out of the folder"
            )
        with naming(pair.recording):
            return from_rows(rows, column_name(self.word_column), self.where)

    def runs(self, config: Config) -> list[Run]:
        """Every run, memory-mapped from the cache and without targets."""
        others = sorted(set(config.channels) - set(dsi24.CHANNELS))
        settings = config.rate_hz, config.mains_hz, config.zero_phase, others
        runs: list[Run] = []
        progress = tqdm(self.pairs, "filtering", delay=2, leave=False)
        for pair, digest in zip(progress, self.digests, strict=True):
            path = self.cache / "signals" / f"{cache.digest(digest, settings)}.safetensors"
            if not path.exists():
                self.filter(pair, config, path)
            tensors, notes = cache.load(path)
            self.check_origin(pair, notes["simulated"])
            runs += cut_runs(pair.name, {k: x.numpy() for k, x in tensors.items()}, notes, config)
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
        with cache.lock(path):
            if path.exists():  # another worker was first
                return
            signal = formats.read_signal(pair.recording)
            words = self.words(pair, signal)
            with naming(pair.recording):
                arrays, notes = prepare(signal, words, config)
            cache.save(path, arrays, **notes)
