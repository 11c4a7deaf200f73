"""What several test files share: text, made-up predictions, and writers of lab formats."""

import json
import re
import sys
from pathlib import Path

import h5py
import numpy as np

import dsi24
import eval as metrics
from study import cli
from study.data import simulate

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
FORMAT_1 = Path(__file__).parent / "format1"
SMOL = "HuggingFaceTB/SmolLM2-135M"
PASSAGES = simulate.passages(None)


def run_cli(capsys, *arguments):
    status = cli.main([str(argument) for argument in arguments])
    return status, *capsys.readouterr()


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.S)


def prose(runs, length=None, dim=16, seed=0):
    """Natural text with a random target for each word: words, run, target and a generator."""
    rng, texts = (
        np.random.default_rng(seed),
        [[w for w in p if metrics.core(w)][:length] for p in PASSAGES[:runs]],
    )
    words, run = np.concatenate(texts), np.repeat(np.arange(runs), [len(t) for t in texts])
    word = metrics.codes([metrics.core(w) for w in words])
    return words, run, rng.normal(size=(word.max() + 1, dim))[word], rng


def impostor(kind, seed):
    """Made-up predictions over 40 runs of natural text."""
    words, run, target, rng = prose(40, seed=seed)
    shown, stripped = (np.array([len(f(w)) for w in words], float) for f in (str, metrics.core))
    before = np.where(np.diff(run, prepend=-1), 0, np.roll(shown, 1))
    noisy = rng.normal(size=target.shape)
    if kind == "identity":
        return target + 5 * noisy, target, words, run
    if kind == "passage":
        topic = rng.normal(size=(40, 16))[run]
        return topic + noisy, target + topic, words, run
    if kind == "noise":
        return noisy, target, words, run
    lengths = np.log1p({"shown": [shown], "core": [stripped], "previous": [shown, before]}[kind]).T
    axes = rng.normal(size=(lengths.shape[1], 16))
    lengths = (lengths - lengths.mean(0)) / lengths.std(0)
    return (
        (lengths + rng.normal(size=lengths.shape)) @ axes + noisy,
        target + lengths @ axes,
        words,
        run,
    )


def write_edf(path, eeg, rate, labels):
    count, seconds = len(eeg), eeg.shape[1] // rate
    head = [
        (0, 8),
        ("", 160),
        ("01.01.20", 8),
        ("00.00.00", 8),
        (256 * (count + 1), 8),
        ("", 44),
        (seconds, 8),
        (1, 8),
        (count, 4),
    ]
    head += [(label, 16) for label in labels]
    for value, width in [
        ("", 80),
        ("uV", 8),
        (-1000, 8),
        (1000, 8),
        (-32000, 8),
        (32000, 8),
        ("", 80),
        (rate, 8),
        ("", 32),
    ]:
        head += [(value, width)] * count
    samples = np.round(32 * eeg).astype("<i2").reshape(count, seconds, rate).transpose(1, 0, 2)
    path.write_bytes("".join(str(v).ljust(w) for v, w in head).encode() + samples.tobytes())


def write_h5(path, eeg, stamps_s, words, start_s, target=-1, alarm=-1):
    times = [(f"stimulus_{end}_time", "f8") for end in ("start", "end")]
    table = np.zeros(
        len(words) + 5,
        [
            ("word", h5py.string_dtype()),
            *times,
            ("is_target_event", "?"),
            ("response_time_s", "f8"),
        ],
    )
    table["word"] = ""
    for i, (word, at) in enumerate(zip(words, start_s, strict=True)):
        table[i] = word, at, at + 0.5, i == target, 0.4 if i == alarm else np.nan
    with h5py.File(path, "w") as file:
        file["eeg_data"], file["eeg_timestamps"], file["stimulus_data"] = eeg, stamps_s, table
        mapping = json.dumps(dict(enumerate(dsi24.CHANNELS)))
        file.create_group("metadata").attrs.update(
            eeg_sampling_rate=600, eeg_channel_mapping=mapping, subject_id="s1", isi_duration=0.1
        )
