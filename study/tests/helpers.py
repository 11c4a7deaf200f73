"""What several test files share: the stories, the commands, and the authors' HDF5 format."""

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
FORMAT_2 = Path(__file__).parent / "format2"
SMOL = "HuggingFaceTB/SmolLM2-135M"
PASSAGES = simulate.passages(None)


def run_cli(capsys, *arguments):
    status = cli.main([str(argument) for argument in arguments])
    return status, *capsys.readouterr()


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.S)


def commands(page, having):
    """The page's block of shell commands that has this text."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)
    return next(block for block in blocks if having in block)


def prose(runs, length=None, dim=16, seed=0):
    """Natural text with a random target for each word: words, run, target and a generator."""
    rng, texts = (
        np.random.default_rng(seed),
        [[w for w in p if metrics.core(w)][:length] for p in PASSAGES[:runs]],
    )
    words, run = np.concatenate(texts), np.repeat(np.arange(runs), [len(t) for t in texts])
    word = metrics.codes([metrics.core(w) for w in words])
    return words, run, rng.normal(size=(word.max() + 1, dim))[word], rng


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
