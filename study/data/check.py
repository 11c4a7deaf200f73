"""Everything that is wrong with a data folder or a recording, and what mends it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
from tqdm import tqdm

import eval as metrics
from silentread import Array, Config, Run
from study import text
from study.data import channels, folder, markers, pairs, prepare, splits
from study.data.folder import Data
from study.data.pairs import Pair
from study.data.reading import Reading
from study.data.signals import Signal
from study.data.words import Words

COLUMNS = (
    "Hz",
    "s",
    "words",
    "pulses",
    "lost",
    "flat or railed",
    "interpolated",
    "hum",
    "rejected",
)
FLAT_UV = 5  # a live electrode moves more than this in a second
DSI24_RAIL_UV = 9830


@dataclass
class Findings:
    """Of one recording."""

    name: str
    cells: dict[str, str] = field(default_factory=dict)  # by COLUMNS
    facts: dict[str, str] = field(default_factory=dict)  # by topic
    problems: list[str] = field(default_factory=list)
    person: str | None = None
    runs: list[Run] = field(default_factory=list)  # without their signal
    fingerprint: Array | None = None

    @contextmanager
    def noting_refusals(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, OSError) as error:
            if isinstance(error, ValueError) and not text.is_refusal(error):
                raise
            self.add(str(error))

    def add(self, problem: str) -> None:
        named = self.name.rpartition(".")[0].rpartition("_")[0] or self.name.rpartition(".")[0]
        problem = problem if named in problem.partition(": ")[0] else f"{self.name}: {problem}"
        if problem not in self.problems:
            self.problems.append(problem)


def sensor_fault(x: Array, signal: Signal) -> str | None:
    x = x[~signal.lost]
    if not np.isfinite(x).all():
        return "has NaN or infinite values"
    railed = np.abs(np.abs(x) - DSI24_RAIL_UV) < 1
    if signal.is_dsi24 and railed.sum() > 0.001 * len(x):
        return f"is railed for {railed.mean():.1%} of the time"
    second = round(signal.rate)
    seconds = len(x) // second
    flat = np.ptp(x[: seconds * second].reshape(seconds, second), axis=1) < FLAT_UV
    return f"is flat for {flat.sum()} of {seconds} s" if flat.any() else None


def check_channels(found: Findings, signal: Signal, config: Config) -> None:
    """The electrodes that a fit would depend on, those of its reference too."""
    reference = channels.reference_channels(
        config.reference, signal.sensors, signal.scalp, signal.bad
    )
    used = [name for name in config.channels if name in signal.sensors]
    against = "their average" if reference and set(reference) >= set(used) - signal.bad else ""
    against = against or " and ".join(reference) or "the recording's own reference"
    left_out = [name for name in signal.sensors if name not in (*used, *reference)]
    found.facts["Channels used"] = f"{' '.join(used) or 'none'}, against {against}"
    found.facts["Channels left out"] = " ".join(left_out)
    found.cells["interpolated"] = " ".join(name for name in used if name in signal.bad) or "none"

    by_fault: dict[str, list[str]] = {}
    for name in dict.fromkeys([*used, *reference]):
        x = signal.sensors[name]
        is_zero_reference = name == "Pz" and signal.is_dsi24 and not x.any()
        fault = None if name in signal.bad or is_zero_reference else sensor_fault(x, signal)
        if fault:
            by_fault.setdefault(fault, []).append(name)
    found.cells["flat or railed"] = " ".join(sum(by_fault.values(), [])) or "none"
    for fault, names in by_fault.items():
        remedy = "leave it out with --channels"
        if set(names) & set(reference):
            remedy = "choose another --reference, since that is part of every channel"
        found.add(
            f"{', '.join(names)} {fault}; mark it or the stretch bad (docs/data.md), or {remedy}"
        )


def check_markers(found: Findings, signal: Signal) -> None:
    found.cells["pulses"] = str(len(markers.moments_s(signal.markers, signal.rate)))
    parts = [signal.markers.counts() or "none"]
    parts += [f"the {line.name} line holds only noise" for line in signal.lines if line.floating]
    if signal.breaks_s:
        parts.append(f"paused or cut {text.count(len(signal.breaks_s), 'time')}")
    found.facts["Markers"] = "; ".join(parts)


def placed_words(found: Findings, data: Data, pair: Pair, signal: Signal) -> Words | None:
    """The words, if they can be read and put on their samples."""
    found.cells["words"] = "none"
    has_words = pair.words or signal.table or data.reading.word_prefix is not None
    if not has_words and not data.place.is_dir():
        return None
    with found.noting_refusals():
        words = pairs.words_of(pair, data.reading, signal)
        found.cells["words"] = str(len(words.word))
        if words.clock_in_ms:
            found.facts["The log's clock"] = "read as milliseconds"
        onset_s = markers.onsets_s(signal, words, data.reading.event)
        unplaced = (np.isnan(onset_s) & ~words.exclude).sum()
        if unplaced:
            found.cells["words"] += f" ({unplaced} with no pulse)"
        return words
    return None


def stand_in_words(signal: Signal, config: Config) -> Words:
    """With no usable words, a trial for each epoch, or one window after another."""
    onset_s = np.arange(0, max(signal.length_s - config.window_s, 1e-9), config.window_s)
    if signal.epoch_samples:
        onset_s = signal.annotations.time_s
    count = len(onset_s)
    duration_s = np.full(count, config.window_s)
    return Words(["word"] * count, np.zeros(count, bool), onset_s, duration=duration_s)


def check_trials(
    found: Findings, data: Data, signal: Signal, words: Words | None, config: Config
) -> None:
    if words:
        recording = prepare.prepare(found.name, signal, words, data.reading, config)
    else:
        stand_in = stand_in_words(signal, config)
        no_markers = Reading(event=() if signal.epoch_samples else ("none",))
        recording = prepare.prepare(found.name, signal, stand_in, no_markers, config)
        recording = replace(recording, needs_latency=False)
    if recording.warning:
        found.add(recording.warning)
    with found.noting_refusals():
        data.check_recording(recording)
    runs = prepare.cut_runs(recording, config)
    rejected = 1 - np.concatenate([run.included for run in runs]).mean()
    found.cells["rejected"] = f"{rejected:.0%}"
    if rejected > 0.5:
        cause = prepare.why_rejected(recording, runs, config)
        found.add(f"{rejected:.0%} of the trials are rejected, mostly because {cause}")
    found.fingerprint = folder.fingerprint(recording, config)
    found.person = recording.reader
    if words:
        found.runs = [replace(run, eeg=run.eeg[:, :0].copy(), lost=None) for run in runs]


def inspect(data: Data, pair: Pair, config: Config, detect_mains: bool) -> Findings:
    found = Findings(pair.name)
    with found.noting_refusals():
        signal = pairs.read_signal(pair)
        found.cells["Hz"] = f"{signal.rate:g}"
        found.cells["s"] = f"{signal.length_s:.1f}"
        found.cells["lost"] = "0" if signal.epoch_samples else str(signal.lost.sum())
        check_markers(found, signal)
        words = placed_words(found, data, pair, signal)

        hum = prepare.hum(signal)
        mains = max(hum, key=hum.__getitem__)
        is_clear = hum[mains] > prepare.CLEAR_HUM
        found.cells["hum"] = (
            f"{mains} Hz, {10 * np.log10(hum[mains]):.0f} dB" if is_clear else "none"
        )
        if detect_mains:
            config = replace(config, mains_hz=prepare.mains_hz([hum]))

        check_channels(found, signal, config)
        check_trials(found, data, signal, words, config)
    return found


def describe_split(data: Data, recordings: list[Findings], config: Config) -> str:
    runs = folder.with_groups([(found.person, found.runs) for found in recordings])
    with text.naming(data.place):
        folds = splits.assign(runs, config)
        train, val = splits.sides(runs, folds, config)
    for run in val:
        scored = [word for word, kept in zip(run.words, run.included, strict=True) if kept]
        if len(set(map(metrics.core, scored))) > metrics.TOP:
            break
    else:
        raise ValueError(
            f"no validation run has more than {metrics.TOP} distinct words, so every guess would "
            "be in the top ten; use longer runs or more words"
        )
    train_trials = sum(int(run.included.sum()) for run in train)
    val_trials = sum(int(run.included.sum()) for run in val)
    return (
        f"Fold {config.fold} trains on {len(train)} runs ({train_trials:,} trials) and validates "
        f"on {len(val)} ({val_trials:,}), split by {folds.held_out}."
    )


def print_facts(recordings: list[Findings]) -> None:
    """Each fact once, with the recordings that it holds for unless that is all of them."""
    for topic in dict.fromkeys(topic for found in recordings for topic in found.facts):
        names: dict[str, list[str]] = {}
        for found in recordings:
            if found.facts.get(topic):
                names.setdefault(found.facts[topic], []).append(found.name)
        for fact, some in names.items():
            which = f" in {some[0]}" + (f" and {len(some) - 1} more" if len(some) > 1 else "")
            print(text.printable(f"{topic}{'' if len(some) == len(recordings) else which}: {fact}"))


def check(data: Data, config: Config, detect_mains: bool) -> int:
    """Print the table, the split and every problem. Returns how many problems there are."""
    progress = tqdm(data.pairs, "checking", delay=2, leave=False)
    recordings = [inspect(data, pair, config, detect_mains) for pair in progress]
    rows = [[found.name, *(found.cells.get(name, "?") for name in COLUMNS)] for found in recordings]
    header = ["simulated recording" if data.simulated else "recording", *COLUMNS]
    print(text.table(header, [[text.printable(cell) for cell in row] for row in rows]) + "\n")
    print_facts(recordings)

    whole = Findings("")
    if detect_mains and {"50", "60"} <= {found.cells.get("hum", "")[:2] for found in recordings}:
        whole.add(
            "some recordings hum at 50 Hz and some at 60, and a fit filters out only one; fit "
            "them apart, or choose with --mains-hz"
        )
    with whole.noting_refusals():
        prints = {f.name: f.fingerprint for f in recordings if f.fingerprint is not None}
        folder.refuse_copies(list(prints), list(prints.values()))
    if data.place.is_dir() and any(found.runs for found in recordings):
        with whole.noting_refusals():
            print(describe_split(data, recordings, config))
    problems = [problem for found in (*recordings, whole) for problem in found.problems]
    print("\n".join(f"problem: {text.printable(p)}" for p in problems) or "No problems found.")
    return len(problems)
