"""Everything that is wrong with a data folder or a recording, and what mends it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
from tqdm import tqdm

import eval as metrics
from silentread import Array, Config
from study import text
from study.data import channels, folder, onsets, pairs, prepare, splits
from study.data.folder import Data, Part, Study
from study.data.pairs import Pair
from study.data.signals import Signal
from study.data.words import Reading, Words

COLUMNS = "Hz,s,words,pulses,lost,flat or railed,interpolated,hum,rejected".split(",")
FLAT_UV = 5  # a live electrode moves more than this in a second
DSI24_RAIL_UV = 9830


@dataclass
class Findings:
    """Of one recording."""

    name: str
    cells: dict[str, str] = field(default_factory=dict)  # by COLUMNS
    facts: dict[str, str] = field(default_factory=dict)  # by topic
    problems: list[str] = field(default_factory=list)
    mains_hz: float | None = None  # if it clearly hums
    part: Part | None = None  # without its signal

    @contextmanager
    def noting_refusals(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, OSError) as error:
            if isinstance(error, ValueError) and not text.is_refusal(error):
                raise
            self.problems.append(str(error))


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
    left_out = [name for name in signal.sensors if name not in (*used, *reference)]

    def spelled(names: Iterable[str]) -> list[str]:
        return [signal.spelling.get(name, name) for name in names]

    against = channels.reference_in_words(config.reference, spelled(reference))
    found.facts["Channels used"] = f"{' '.join(spelled(used)) or 'none'}, against {against}"
    found.facts["Channels left out"] = " ".join(spelled(left_out))
    found.cells["interpolated"] = " ".join(spelled(x for x in used if x in signal.bad)) or "none"

    by_fault: dict[str, list[str]] = {}
    for name in dict.fromkeys([*used, *reference]):
        x = signal.sensors[name]
        is_zero_reference = name == "Pz" and signal.is_dsi24 and not x.any()
        fault = None if name in signal.bad or is_zero_reference else sensor_fault(x, signal)
        if fault:
            by_fault.setdefault(fault, []).extend(spelled([name]))
    found.cells["flat or railed"] = " ".join(sum(by_fault.values(), [])) or "none"
    for fault, names in by_fault.items():
        remedy = "leave it out with --channels"
        if set(names) & set(spelled(reference)):
            remedy = "choose another --reference, since that is part of every channel"
        found.problems.append(
            f"{found.name}: {', '.join(names)} {fault}; mark it or the stretch bad "
            f"(docs/data.md), or {remedy}"
        )


def stand_in_words(signal: Signal, config: Config) -> Words:
    """With no usable words, a trial for each epoch, or one window after another."""
    onset_s = np.arange(0, max(signal.length_s - config.window_s, 1e-9), config.window_s)
    if signal.epoch_samples:
        onset_s = signal.annotations.time_s
    count = len(onset_s)
    duration_s = np.full(count, config.window_s)
    exclude = np.zeros(count, bool)
    return Words(["word"] * count, exclude, onset_s, duration=duration_s, are_markers=True)


def check_trials(found: Findings, data: Data, pair: Pair, signal: Signal, config: Config) -> None:
    """The signal is checked even where the words are missing or refused."""
    words = None
    found.cells["words"] = "none"
    if data.place.is_dir() or pairs.has_words(pair, data.reading, signal):
        with found.noting_refusals():
            read = pairs.words_of(pair, data.reading, signal)
            found.cells["words"] = str(len(read.word))
            with text.naming(pair.name):
                onsets.onsets_s(signal, read, data.reading.event)
            words = read

    reading = data.reading if words else Reading()
    with text.naming(pair.name):
        recording = prepare.prepare(
            pair.name, signal, words or stand_in_words(signal, config), reading, config
        )
    if recording.warning:
        found.problems.append(f"{pair.name}: {recording.warning}")
    with found.noting_refusals():
        data.check_recording(recording)
    part = Part.of(recording, config)
    rejected = 1 - part.shown.is_trial.mean()
    found.cells["rejected"] = f"{rejected:.0%}"
    if rejected > 0.5:
        cause = prepare.why_rejected(recording, part.runs, config)
        found.problems.append(
            f"{pair.name}: {rejected:.0%} of the trials are rejected, mostly because {cause}"
        )
    if words:
        runs = [replace(run, eeg=run.eeg[:, :0].copy(), lost=None) for run in part.runs]
        found.part = part._replace(runs=runs, recording=replace(recording, eeg=runs[0].eeg))


def inspect(data: Data, pair: Pair, config: Config, detect_mains: bool) -> Findings:
    found = Findings(pair.name)
    with found.noting_refusals():
        signal = pairs.read_signal(pair)
        found.cells["Hz"] = f"{signal.rate:g}"
        found.cells["s"] = f"{signal.length_s:.1f}"
        found.cells["lost"] = "0" if signal.epoch_samples else str(signal.lost.sum())
        found.cells["pulses"] = str(len(signal.markers.moments_s(signal.rate)))
        found.facts["Markers"] = "; ".join([signal.markers.counts() or "none", *signal.line_faults])
        if signal.breaks_s:
            found.facts["Paused or cut"] = text.count(len(signal.breaks_s), "time")

        hum = prepare.hum(signal)
        mains = max(hum, key=hum.__getitem__)
        found.cells["hum"] = "none"
        if hum[mains] > prepare.CLEAR_HUM:
            found.mains_hz = mains
            found.cells["hum"] = f"{mains} Hz, {10 * np.log10(hum[mains]):.0f} dB"
        if detect_mains:
            config = replace(config, mains_hz=prepare.mains_hz([hum]))

        with text.naming(pair.name):
            check_channels(found, signal, config)
        check_trials(found, data, pair, signal, config)
    return found


def describe_split(study: Study, config: Config) -> str:
    split = splits.assign(study, config)
    train, val = splits.sides(study, split, config)
    shown = study.shown[val]
    no_targets = np.zeros((len(shown.words), 1))
    trials = metrics.prepare(no_targets, shown.words, shown.run, 1, np.random.default_rng(0))
    metrics.within_run_pools(trials)  # refuses runs with too few distinct words
    return (
        f"Fold {config.fold} trains on {len(study.runs_with(train))} runs ({train.sum():,} trials) "
        f"and validates on {len(study.runs_with(val))} ({val.sum():,}), split by {split.held_out}."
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
    if detect_mains and {50, 60} <= {found.mains_hz for found in recordings}:
        whole.problems.append(
            "some recordings hum at 50 Hz and some at 60, and a fit filters out only one; fit "
            "them apart, or choose with --mains-hz"
        )
    parts = [found.part for found in recordings if found.part]
    if parts and data.place.is_dir():
        with whole.noting_refusals():
            print(describe_split(folder.assemble(parts), config))
    problems = [problem for found in (*recordings, whole) for problem in found.problems]
    print("\n".join(f"problem: {text.printable(p)}" for p in problems) or "No problems found.")
    return len(problems)
