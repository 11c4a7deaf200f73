"""Everything that is wrong with a data folder or a recording, before any training."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from tqdm import tqdm

import dsi24
from silentread import Config, Run
from study import text
from study.data import markers, prepare, signals
from study.data.folder import Data, Pair
from study.data.signals import Signal
from study.data.words import Words

HEADER = "recording, Hz, s, words, pulses, lost, flat or railed, hum, rejected".split(", ")
FLAT_UV = 5  # a live electrode moves more than this in a second
RAIL_UV = 9830  # the DSI-24's limit


def bad_sensors(signal: Signal, config: Config) -> dict[str, str]:
    """What is wrong with each electrode that the fit would depend on, ear clips included."""
    out, second = {}, round(signal.rate)
    for name in (*config.channels, *dsi24.EARS):
        x = signal.sensors.get(name)
        if x is None or (name == "Pz" and not x.any() and "A1" in signal.sensors):
            continue  # Pz is the headset's reference
        x = x[~signal.lost]
        if not np.isfinite(x).all():
            out[name] = "has NaN or infinite values"
        elif (railed := np.mean(np.abs(np.abs(x) - RAIL_UV) < 1) if len(x) else 0) > 0.001:
            out[name] = f"is railed for {railed:.1%} of the time"
        elif seconds := len(x) // second:
            flat = np.ptp(x[: seconds * second].reshape(seconds, second), axis=1) < FLAT_UV
            if flat.any():
                out[name] = f"is flat for {flat.sum()} of {seconds} s"
    return out


def stand_in_words(signal: Signal, config: Config) -> Words:
    """With no usable words, a trial for each epoch, or one window after another."""
    length_s = len(signal.lost) / signal.rate
    onset_s = np.arange(0, max(length_s - config.window_s, 1e-9), config.window_s)
    count = len(signal.marks_s if signal.epoch_samples else onset_s)
    durations_s = np.full(count, config.window_s)
    return Words(["word"] * count, np.zeros(count, bool), onset=onset_s, duration=durations_s)


def inspect(
    data: Data, pair: Pair, config: Config, detect_mains: bool
) -> tuple[list[str], list[str], list[Run]]:
    """A recording's row of the table, its problems, and its runs without their signal."""
    problems, words, runs = [], None, []
    try:
        signal = signals.read_signal(pair.recording)
    except ValueError as error:
        return [pair.name, *"?" * (len(HEADER) - 1)], [str(error)], []
    try:
        if pair.words or signal.rows or data.place.is_dir():
            words = data.words(pair, signal)
    except ValueError as error:
        problems.append(str(error))
    count = str(len(words.word)) if words else "none"
    if words:
        try:
            if unplaced := (np.isnan(markers.onsets_s(signal, words)) & ~words.exclude).sum():
                count = f"{count} ({unplaced} with no pulse)"
        except ValueError as error:
            problems.append(f"{pair.name}: {error}")
            words = None
    bad, hums = bad_sensors(signal, config), prepare.hum(signal)
    for fault in dict.fromkeys(bad.values()):
        names = [name for name in bad if bad[name] == fault]
        ear = " (an ear clip is part of every channel)" if set(names) & set(dsi24.EARS) else ""
        problems.append(f"{pair.name}: {', '.join(names)} {fault}{ear}")
    mains = max(hums, key=hums.__getitem__)
    hum = f"{mains} Hz, {10 * np.log10(hums[mains]):.0f} dB" if hums[mains] > 3 else "none"
    if detect_mains:
        config = replace(config, mains_hz=prepare.mains_hz([hums]))
    rejected = "?"
    try:
        recording = prepare.prepare(
            pair.name, signal, words or stand_in_words(signal, config), config
        )
        data.check_origin(pair, signal.simulated)
        runs = prepare.cut_runs(recording, config)
        share = 1 - np.concatenate([run.included for run in runs]).mean()
        rejected = f"{share:.0%}"
        if share > 0.5:
            problems.append(f"{pair.name}: {rejected} of the trials are rejected")
    except ValueError as error:
        problems.append(str(error))
    runs = [replace(r, eeg=r.eeg[:, :0].copy(), lost=None) for r in runs if words]
    lost = 0 if signal.epoch_samples else signal.lost.sum()
    row = [pair.name, f"{signal.rate:g}", f"{len(signal.lost) / signal.rate:.1f}", count]
    row += [str(len(signal.marks_s)), str(lost), " ".join(bad) or "none", hum, rejected]
    return row, problems, runs


def check(data: Data, config: Config, detect_mains: bool) -> int:
    """Print the table, the split and every problem. Returns how many problems there are."""
    found = [
        inspect(data, pair, config, detect_mains)
        for pair in tqdm(data.pairs, "checking", delay=2, leave=False)
    ]
    rows = [[text.printable(cell) for cell in row] for row, _, _ in found]
    problems = [problem for _, some, _ in found for problem in some]
    runs = [run for _, _, some in found for run in some]
    print(
        text.table(["simulated recording", *HEADER[1:]] if data.simulated else HEADER, rows) + "\n"
    )
    if len({row[HEADER.index("hum")][:2] for row in rows} & {"50", "60"}) == 2:
        problems.append(
            "some recordings hum at 50 Hz and some at 60, and a fit filters out only one"
        )
    if data.place.is_dir():
        try:
            train, val = data.split(runs, config)
            trials = [sum(int(run.included.sum()) for run in side) for side in (train, val)]
            print(
                f"Fold {config.fold} trains on {len(train)} runs ({trials[0]:,} trials) "
                f"and validates on {len(val)} ({trials[1]:,})."
            )
        except ValueError as error:
            problems.append(str(error))
    print("\n".join(f"problem: {text.printable(p)}" for p in problems) or "No problems found.")
    return len(problems)
