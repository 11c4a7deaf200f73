"""The tests, in the paper's order. SILENTREAD_SHARED names a folder of real files, and turns on
the checks that need those files or download SmolLM2."""

import csv
import itertools
import json
import math
import os
import pkgutil
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path

import h5py
import mne
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.stats
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoModel, LlamaConfig, LlamaForCausalLM

import dsi24
import eval as metrics
import llama_embed
import silentread
from silentread import Config, Decoder, Run
from study import (
    align,
    audit,
    cache,
    claims,
    cli,
    compare,
    fits,
    formats,
    linear,
    literal,
    machine,
    recordings,
    report,
    reproduce,
    simulate,
    sweeps,
    tables,
    text,
)
from study.words import Words, read_words

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
mne.set_log_level("error")

ROOT, BIN = Path(__file__).parent, Path(sys.executable).parent
SHARED = Path(os.environ.get("SILENTREAD_SHARED", "")) / "data"
real = pytest.mark.skipif(not os.environ.get("SILENTREAD_SHARED"), reason="needs real files")
SMOL = "HuggingFaceTB/SmolLM2-135M"
PASSAGES = simulate.passages(None)
AWKWARD = (
    "“Holmes’s café,” said Żaneta: don’t pay £1,250.75 for O’Neill's (naïve) corkscrew.".split()
)
AWKWARD += ["…", "42nd!"]
TINY = Config(
    rate_hz=100,
    width=4,
    head=16,
    dim=16,
    transformer_layers=2,
    transformer_heads=2,
    batch_runs=2,
    lr=1e-2,
    epochs=3,
)
COLUMNS = "P3 C3 F3 Fz F4 C4 P4 Cz CM A1 Fp1 Fp2 T3 T5 O1 O2 X3 X2 F7 F8 X1 A2 T6 T4".split()


def run_cli(capsys, *arguments):
    status = cli.main([str(argument) for argument in arguments])
    return status, *capsys.readouterr()


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.S)


def export(eeg, rate, trigger=0):
    """The lines of a DSI-Streamer export of (19, S) µV against linked ears."""
    by_name, sample = dict(zip(dsi24.CHANNELS, eeg, strict=True)), np.arange(eeg.shape[1])
    by_name |= {"A1": 7.0, "A2": -7.0}
    table = [(sample + 1) / rate, *(by_name.get(n, 0) - by_name["Pz"] for n in COLUMNS)]
    table += [trigger + 0 * sample, (sample + 1) * 1800 // rate, 0 * sample, (sample + 156) % 256]
    row = "%.4f," + "%.1f," * 24 + "%d,%d,%d,%d,0,"
    return [
        "# Mains_Frequency_(Hz) =,60,,,",
        f"# Sample_Frequency_(Hz) =,{rate},,,",
        "# Sensor_Data_Units =,uV,,,",
        "# Patient_ID =,A NAME,,,",
        f"Time,{','.join(COLUMNS)},Trigger,Time_Offset,ADC_Status,ADC_Sequence,Event,Comments",
        *(row % tuple(values) for values in np.array(table).T.tolist()),
    ]


def write(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", "utf-8", newline="")
    return path


def noise(samples, seed=0, channels=19):
    return np.random.default_rng(seed).normal(0, 10, (channels, samples)).round(1)


def planted(count=10, words=60, strength=6.0, **changes):
    """Runs at 100 Hz whose EEG holds each word's vector."""
    rng = np.random.default_rng(1)
    vectors, runs = rng.normal(size=(40, 12)).astype(np.float32), []
    for r in range(count):
        word, eeg = rng.integers(40, size=words), noise(50 * words + 200, r)
        eeg[:12, 100:-100] += strength * vectors[word].repeat(50, axis=0).T
        onsets, names = 100 + 50 * np.arange(words), [f"w{k}x" for k in word]
        run = Run(eeg, onsets, names, vectors[word], onsets + 50, rate_hz=100, name=f"run {r}")
        runs.append(replace(run, **{key: value(r) for key, value in changes.items()}))
    return runs


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A small, random, sharded model with Llama-3.1's RoPE and grouped key-value heads."""
    folder, tokenizer = tmp_path_factory.mktemp("llama"), Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=1500, special_tokens=["<s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(map(" ".join, PASSAGES), trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    rope = dict(
        rope_type="llama3",
        rope_theta=5e5,
        factor=8.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=8192,
    )
    config = LlamaConfig(
        vocab_size=1500,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=21,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        rope_parameters=rope,
        max_position_embeddings=131072,
        bos_token_id=0,
        initializer_range=0.1,
        rms_norm_eps=1e-5,
    )
    torch.manual_seed(0)
    model = LlamaForCausalLM(config)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    model.save_pretrained(folder, max_shard_size="300KB")
    return folder


@pytest.fixture(scope="session")
def simulated(tmp_path_factory):
    simulate.simulate(folder := tmp_path_factory.mktemp("simulated"), 10)
    return folder


@pytest.fixture(scope="session")
def quick(tmp_path_factory, llama):
    """Flags for a fit of a few seconds."""
    flags = "--preset quick --rate-hz 50 --width 2 --head 16 --dim 8 --epochs 2"
    flags += " --transformer-layers 1 --transformer-heads 1"
    return [*flags.split(), "--llm", str(llama), "--cache", str(tmp_path_factory.mktemp("cache"))]


# §2.2 Text and the simulated participant


def test_the_stories_are_long_enough_and_fall_into_fifty_runs():
    assert sum(map(len, PASSAGES)) > 30_000 and len(PASSAGES) >= 50
    assert all(500 < len(run) < 700 for run in PASSAGES[:-1])
    assert len(list(simulate.STORIES.glob("*.txt"))) == 10


def test_a_gutenberg_download_gives_the_words_of_the_clean_text(tmp_path):
    story = (simulate.STORIES / "01-lighthouse.txt").read_text("utf-8")
    wrapped = re.sub(r"(.{60,}?) ", "\\1\n", story.replace("—", "--").replace(" the ", " _the_ "))
    marks = [f"*** {end} OF THE PROJECT GUTENBERG EBOOK A TALE ***" for end in ("START", "END")]
    book = "\n".join(["\ufeffA preface " * 400, marks[0], wrapped, marks[1], "licence " * 900])
    (tmp_path / "book.txt").write_text(book, "utf-8", newline="\r\n")
    assert simulate.passages(tmp_path / "book.txt") == simulate.passages(
        write(tmp_path / "clean.txt", [story])
    )


def test_the_simulator_follows_the_protocol(simulated, tmp_path):
    first, last = (read_words(simulated / f"run-{r:04d}.tsv") for r in (1, 10))
    assert (first.isi[0], last.isi[0], last.onset[0], last.word) == (0.1, 0, 3, PASSAGES[9])
    jitter = last.duration - [
        {10: 0.6, 11: 0.7, 12: 0.8}.get(len(w), 0.5 if len(w) < 10 else 0.9) for w in last.word
    ]
    assert 0 <= jitter.min() < jitter.max() <= 0.1001
    breaks = np.flatnonzero(np.diff(last.onset) - last.duration[:-1] > 5.99)
    assert breaks[:3].tolist() == [99, 199, 299]
    assert first.exclude.any() and not last.exclude.any() and len(first.word) > len(PASSAGES[0])
    runs = recordings.Data(simulated, tmp_path).runs(TINY)
    assert 0.04 < 1 - np.concatenate([run.included for run in runs]).mean() < 0.11
    with pytest.raises(ValueError, match="never overwritten"):
        simulate.simulate(simulated, 2)


# §2.3 The CSV export


def decimal_commas(line):
    return line.replace(".", ",")


CSV_FORMS = {
    "crlf and a byte-order mark": lambda ls: ["\ufeff" + ls[0], *(x + "\r" for x in ls[1:])],
    "nul bytes and a line with no hash": lambda ls: ["# Record_ID =,a\0\0", "StartdXX,,", *ls],
    "no header": lambda ls: ls[4:],
    "a title and empty rows": lambda ls: [
        "Time of test,noon",
        "",
        *ls[:9],
        "",
        ",,,,",
        *ls[9:],
        "",
    ],
    "lower case": lambda ls: [x.lower() for x in ls],
    "spaces": lambda ls: [x.replace(",", ", ") for x in ls],
    "tabs": lambda ls: [x.replace(",", "\t") for x in ls],
    "semicolons and decimal commas": lambda ls: [decimal_commas(x.replace(",", ";")) for x in ls],
    "decimal commas": lambda ls: [decimal_commas(x) for x in ls],
    "quoted": lambda ls: ['"' + x.replace(",", '","') + '"' for x in ls],
    "quoted decimal commas": lambda ls: [
        decimal_commas('"' + x.replace(",", '","') + '"') for x in ls
    ],
    "a spreadsheet's numbers": lambda ls: [re.sub(r"\.0+,", ",", x) for x in ls],
    "comments": lambda ls: [*ls[:5], *(x + 'a "b, c; d #' for x in ls[5:])],
    "a zero Pz": lambda ls: [
        *ls[:4],
        *(re.sub(r"^((?:[^,]*,){25})", r"\1Pz," if x[0] == "T" else r"\g<1>0,", x) for x in ls[4:]),
    ],
    "a last row cut short": lambda ls: [*ls, ls[-1][:40]],
}


@pytest.mark.parametrize("form", CSV_FORMS)
@pytest.mark.parametrize("rate", [300, 600])
def test_every_form_of_an_export_reads_alike(tmp_path, form, rate):
    eeg, trigger = noise(700), np.arange(700) // 50 % 2 * 4
    got = dsi24.read_csv(write(tmp_path / "a.csv", CSV_FORMS[form](export(eeg, rate, trigger))))
    assert got.rate == rate and not got.lost.any() and got.channels == silentread.CHANNELS
    np.testing.assert_allclose(got.eeg, eeg, atol=1e-9)
    np.testing.assert_array_equal(got.trigger, trigger)


@pytest.mark.parametrize(
    "spoil, cause",
    [
        (
            lambda ls: [
                *ls[:5],
                *(",".join(str(int(c or 0)) for c in decimal_commas(x).split(",")) for x in ls[5:]),
            ],
            "spreadsheet",
        ),
        (lambda ls: [*ls[:5], *ls[:4:-1]], "sorted"),
        (lambda ls: [*ls, ls[-1]], "repeated"),
        (lambda ls: [x.replace("=,600", "=,300") for x in ls], "300 Hz"),
        (lambda ls: [x.replace("uV", "mV") for x in ls], "unit is mV"),
        (lambda ls: [x.replace("O1", "X9") for x in ls], "lacks the channels O1"),
        (lambda ls: [x.replace("A1", "X9") for x in ls], "ear clips"),
        (lambda ls: [*ls[:9], re.sub(",[^,]*", ",nan", ls[9], count=1), *ls[10:]], "NaN"),
        (lambda ls: ls[5:], "column names"),
        (lambda ls: ls[:5], "no samples"),
    ],
)
def test_an_export_that_cannot_be_read_correctly_is_refused(tmp_path, spoil, cause):
    with pytest.raises(ValueError, match=f"a.csv: .*{cause}"):
        dsi24.read_csv(write(tmp_path / "a.csv", spoil(export(noise(700), 600))))


@given(
    st.lists(
        st.tuples(st.integers(2, 900), st.sampled_from([1, 2, 255, 256, 257, 512])), max_size=2
    ),
    st.sampled_from([300, 600]),
    st.sampled_from(["tabs", "decimal commas", "quoted"]),
)
def test_lost_samples_leave_the_rest_in_place(tmp_path_factory, gaps, rate, form):
    eeg, lost = noise(1500), np.zeros(1500, bool)
    for start, length in gaps:
        lost[start : start + length] = True
    lines = export(eeg, rate)
    lines = lines[:5] + list(itertools.compress(lines[5:], ~lost))
    got = dsi24.read_csv(write(tmp_path_factory.getbasetemp() / "a.csv", CSV_FORMS[form](lines)))
    np.testing.assert_array_equal(got.lost, lost)
    np.testing.assert_allclose(got.eeg[:, ~lost], eeg[:, ~lost], atol=1e-9)


@real
@pytest.mark.parametrize(
    "name, samples, first",
    [
        ("v44_raw", 9622, [2322.75, 2030.55, 2989.65, 2386.05]),
        ("v120_raw_pz_column", 12752, [147.9, 12.4, 25.5, -57.8]),
        ("v60_decimal_comma_nul_header", 5960, [-249.75, -471.15, -406.95, -540.75]),
    ],
)
def test_real_exports(name, samples, first):
    got = dsi24.read_csv(SHARED / f"dsi24/dsi24_{name}.csv")
    assert got.eeg.shape == (19, samples) and got.rate == 300 and not got.lost.any()
    rows = [got.channels.index(channel) for channel in ("Fp1", "Cz", "Pz", "O2")]
    np.testing.assert_allclose(got.eeg[rows, 0], first, atol=1e-6)


@real
def test_other_real_files(capsys):
    with pytest.raises(ValueError, match="28 fields under 31"):
        dsi24.read_csv(SHARED / "dsi24/dsi24_v60_botched_comma_repair.csv")
    with pytest.raises(ValueError, match="lacks the channels Fp1, Fp2, F7"):
        dsi24.read_csv(SHARED / "dsi24/dsi7_v119_raw.csv")
    for _, line in pd.read_csv(SHARED / "dsi24/dsi24_trigger_runs.txt").groupby("recording"):
        assert len(dsi24.pulses(np.repeat(line.value, line.n_samples))) == 25
    status, out, _ = run_cli(capsys, "check", SHARED / "dsi24/dsi24_v44_raw.csv")
    assert status == 1 and "A1 is flat" in out
    rest = formats.read_signal(SHARED / "other-formats/eegmat_rest.edf")
    eeg = np.array([rest.eeg[name] for name in dsi24.CHANNELS])
    assert rest.rate == 500 and 5 < eeg.std() < 20 and np.ptp(eeg[:, -400:], axis=1).max() < 1
    assert (
        "is flat for 1 of 182 s"
        in run_cli(capsys, "check", SHARED / "other-formats/eegmat_rest.edf")[1]
    )
    events = read_words(SHARED / "other-formats/peers_events.tsv", "item_name", ["trial_type=WORD"])
    assert (len(events.word), events.word[0], events.onset[0]) == (256, "SCULPTURE", 741.322)
    books = [simulate.read_text(path) for path in (SHARED / "holmes").glob("*.txt")]
    assert sum(len(simulate.split_words(book)) for book in books) == pytest.approx(
        312_332, rel=0.005
    )


# §2.3 The serial port

STAND_IN = r"""
/* libDSI's interface. Samples come from the file $SAMPLES, as rows of 22 doubles. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
typedef void (*Callback)(void *, double, void *);
static const char *error; static Callback callback; static FILE *file; static void *self;
static double row[22], rate; static int started, calls;
static int is(const char *mode) { return !strcmp(getenv("MODE"), mode); }
static void mine(void *h) { if (h != self) error = "NULL Headset pointer"; }
const char *DSI_ClearError(void) { const char *e = error; error = 0; return e; }
void *DSI_Headset_New(const char *p) { rate = 300; calls = started = 0; return self = malloc(1); }
void DSI_Headset_Connect(void *h, const char *port) {
  mine(h); file = fopen(getenv("SAMPLES"), "rb");
  if (strcmp(port, "COM4")) error = "Failed to open COM port";
}
int DSI_Headset_GetFeatureAvailability(void *h, const char *name) { return !is("locked"); }
void DSI_Headset_ConfigureADC(void *h, unsigned r, unsigned f) { if (!is("locked")) rate = r; }
double DSI_Headset_GetSamplingRate(void *h) { return rate; }
void DSI_Headset_ChooseChannels(void *h, const char *names, const char *reference, int swap) {
  const char *all = "Fp1,Fp2,F3,F4,F7,F8,Fz,C3,C4,Cz,T3,T4,T5,T6,P3,P4,O1,O2,A1,A2,TRG";
  if (strcmp(names, all) || strcmp(reference, "Pz") || swap) error = "another montage";
}
void *DSI_Headset_GetChannelByIndex(void *h, unsigned i) { return row + 1 + i; }
double DSI_Channel_GetSignal(void *c) { return *(double *)c; }
void DSI_Headset_SetSampleCallback(void *h, Callback c, void *data) { mine(h); callback = c; }
void DSI_Headset_StartDataAcquisition(void *h) { started = 1; }
void DSI_Headset_StopDataAcquisition(void *h) { started = 0; }
void DSI_Headset_Delete(void *h) { fclose(file); free(h); }
void DSI_Headset_Idle(void *h, double seconds) {
  usleep(is("slow") ? 20000 : 100);
  for (int n = started ? ++calls * 37 % 150 : 0; n > 0; n--) {  /* uneven bursts */
    if (fread(row, sizeof row, 1, file)) callback(h, row[0], 0);
    else if (!is("silent")) error = "the link went down";
  }
}
"""


@pytest.fixture(scope="session")
def libdsi(tmp_path_factory):
    source = write(tmp_path_factory.mktemp("dsi") / "dsi.c", [STAND_IN])
    subprocess.run(["cc", "-shared", "-fPIC", "-o", source.with_suffix(".so"), source], check=True)
    return source.with_suffix(".so")


@pytest.fixture
def headset(tmp_path, monkeypatch):
    def load(eeg, rate=600, trigger=0, kept=slice(None), mode="plain"):
        pz, time_s = eeg[16], 5 + np.arange(eeg.shape[1]) / rate
        rows = np.array([time_s, *(np.delete(eeg, 16, 0) - pz), 3 - pz, -3 - pz, trigger + 0 * pz])
        rows.T[kept].tofile(tmp_path / "samples")
        monkeypatch.setenv("SAMPLES", str(tmp_path / "samples"))
        monkeypatch.setenv("MODE", mode)

    return load


@pytest.mark.parametrize(
    "mode, rate, cause",
    [("plain", 600, "went down"), ("silent", 600, "link is lost"), ("locked", 300, "went down")],
)
def test_a_recording_keeps_its_gaps_and_survives_a_lost_link(
    tmp_path, libdsi, headset, mode, rate, cause
):
    eeg, kept = noise(2000), ~np.isin(np.arange(2000), [7, *range(500, 756)])
    headset(eeg, rate, kept=kept, mode=mode)
    with pytest.raises(ValueError, match=cause):
        list(dsi24.record(tmp_path / "a.csv", "COM4", libdsi, timeout_s=0.3))
    got = dsi24.read_csv(tmp_path / "a.csv")
    assert got.rate == rate and (got.lost == ~kept).all()
    np.testing.assert_allclose(got.eeg[:, kept], eeg[:, kept], atol=1e-9)


def test_record_refuses_and_leaves_no_file(tmp_path, libdsi, headset, capsys):
    headset(noise(100), mode="locked")
    old, new = write(tmp_path / "old.csv", ["precious"]), tmp_path / "new.csv"
    for path, flags, cause in [
        (old, [], "never overwritten"),
        (new, ["--rate", 600], "locked"),
        (new, ["--port", "COM9"], "Failed to open"),
        (new, ["--library", old], "not the vendor's"),
    ]:
        status, _, err = run_cli(
            capsys, "record", path, "--port", "COM4", "--library", libdsi, *flags
        )
        assert status == 1 and cause in err
    assert old.read_text() == "precious\n" and not new.exists()


@pytest.mark.parametrize("how, status", [(signal.SIGINT, 0), (signal.SIGKILL, -9)])
def test_ctrl_c_or_a_kill_leaves_a_readable_recording(tmp_path, libdsi, headset, how, status):
    eeg, path = noise(100_000), tmp_path / "a.csv"
    headset(eeg, mode="slow")
    process = subprocess.Popen(
        [BIN / "silentread", "record", path, "--port=COM4", "--library", libdsi]
    )
    while process.poll() is None and not (path.exists() and path.stat().st_size > 50_000):
        time.sleep(0.01)
    process.send_signal(how)
    assert process.wait(30) == status
    got = dsi24.read_csv(path)
    assert len(got.lost) > 300 and not got.lost.any()
    np.testing.assert_allclose(got.eeg, eeg[:, : len(got.lost)], atol=1e-9)


# §2.4 Triggers and words files


def presentation(words, seed=0):
    """Onsets in seconds, with the paper's jitter and breaks."""
    steps = 0.5 + np.random.default_rng(seed).uniform(0, 0.1, words)
    return 3 + np.cumsum(steps + 6 * (np.isin(np.arange(words), range(100, words, 100))))


def test_pulses_survive_glitches():
    line = [0, 0, 1, 0, 0, 0, 2, 2, 0, 2, 2, 0, 0, 1, 1, 0, 0, 8, 8, 8]
    assert dsi24.pulses(np.array(line)).tolist() == [6, 17]


@given(
    st.integers(60, 700),
    st.integers(0, 99),
    st.floats(-9e-4, 9e-4),
    st.floats(-1e5, 1e5),
    st.sets(st.integers(0, 59), max_size=5),
    st.sets(st.integers(0, 59), max_size=5),
)
def test_matching_by_time_never_mislabels(words, seed, drift, zero_s, missed, spurious):
    true_s = presentation(words, seed)
    heard = ~np.isin(np.arange(words), [k * words // 60 for k in missed])
    extra_s = true_s[[k * words // 60 for k in spurious]] - 0.2
    shown_s = (
        zero_s + true_s * (1 + drift) + np.random.default_rng(seed).uniform(-0.008, 0.008, words)
    )
    time_s, confirmed = dsi24.match(np.sort(np.r_[true_s[heard], extra_s]), shown_s)
    np.testing.assert_array_equal(confirmed, heard)
    np.testing.assert_array_equal(time_s[heard], true_s[heard])


def test_matching_refuses_what_it_cannot_tell():
    with pytest.raises(ValueError, match="same run"):
        dsi24.match(presentation(600, 1), presentation(600, 2))
    regular = 0.5 * np.arange(200)
    with pytest.raises(ValueError, match="so regular"):
        dsi24.match(regular[1:], regular)
    assert np.flatnonzero(~dsi24.match(np.delete(regular, 70), regular)[1]).tolist() == [70]


def test_with_only_words_a_wrong_count_is_refused_with_its_place():
    true_s, words = presentation(300), [f"w{k}x" for k in range(300)]
    missed, spurious = np.delete(true_s, 40), true_s[150] + 0.2
    for pulse_s, message in [
        (missed, "300 words and 299 trigger pulses.*missing near word 41"),
        (np.sort([*true_s, spurious]), "300 words and 301 trigger pulses.*near word 152"),
        (np.sort([*missed, spurious]), "would hide a missed one"),
        (np.r_[missed, true_s[-1] + 9], "would hide a missed one"),
        (np.r_[0.1, missed], "would hide a missed one"),
    ]:
        with pytest.raises(ValueError, match=message):
            align.by_count(pulse_s, words)
    for count in (101, 300):  # the word after the hundredth follows a break
        np.testing.assert_array_equal(align.by_count(true_s[:count], words[:count]), true_s[:count])


def test_a_log_and_its_recording_label_every_remaining_word(tmp_path, libdsi, headset):
    onsets = np.round(600 * presentation(120)).astype(int)
    eeg, trigger = noise(onsets[-1] + 900), np.zeros(onsets[-1] + 900)
    for onset in [*np.delete(onsets, 30), onsets[70] + 150]:
        trigger[onset : onset + 15] = 1
    headset(eeg, trigger=trigger, kept=np.arange(len(trigger)) != onsets[90] + 100)
    with pytest.raises(ValueError, match="went down"):
        list(dsi24.record(tmp_path / "a.csv", "COM4", libdsi))
    write(
        tmp_path / "a.tsv",
        ["word\tshown_at", *(f"w{k}x\t{812 + on / 600 * 1.0007}" for k, on in enumerate(onsets))],
    )
    (run,) = recordings.Data(tmp_path / "a.csv", tmp_path / "cache").runs(Config())
    assert np.flatnonzero(run.excluded).tolist() == [30, 90]  # no pulse; a lost sample
    np.testing.assert_array_equal(run.onsets[run.included], onsets[run.included])


@pytest.mark.parametrize(
    "content",
    [
        'word\tonset\texclude\n"Well,\t1.5\t0\nnull\t2\t1\ncafé"\t2.75\t0\n',
        'Run 1\n\n Word \tOnset (s)\tEXCLUDED\r\n"""Well,"\t1.5\t\r\n'
        '\t\t\r\nnull\t2\tTRUE\r\n"cafe\u0301"""\t2.75\tno',
        '\ufeffonset;word;exclude\n1,5;"""Well,";0\n2;null;1\n2;null;1\n2,2;n/a;0\n2,75;"café""";0\n',
        'word,onset_s,exclude,\n"""Well,",1.5,0,\nnull,2,1,\n"café""",2.75,0,\n',
    ],
)
def test_words_files_as_people_save_them(tmp_path, content):
    words = read_words(write(tmp_path / "a.tsv", [content]))
    assert words.word == ['"Well,', "null", 'café"']
    assert words.onset.tolist() == [1.5, 2, 2.75] and words.exclude.tolist() == [False, True, False]


@pytest.mark.parametrize(
    "content, cause",
    [
        ("word\nwolf_1_17\nthe\nend", "look like labels"),
        ("word\n12\n14\nend", "look like labels"),
        ("item\na", "--word-column"),
        ("word\tonset\na\t2\nb\t1", "reading order"),
        ("word\tduration\na\t500", "give seconds"),
        ("word\tonset\na\t999.5\nb\t1,000.5", "thousands"),
        ("word\texclude\na\tperhaps", "use 1 or 0"),
        ("word,onset\nwell,,1", "more cells"),
        ('word,onset\n"it,1\nis,2\nlate",3', "runs over rows"),
        ("word\tgroup\na\t1\nb\t", "group is empty"),
    ],
)
def test_ambiguous_words_files_are_refused(tmp_path, content, cause):
    with pytest.raises(ValueError, match=f"a.tsv: .*{cause}"):
        read_words(write(tmp_path / "a.tsv", [content]))


# §2.4 Filters, formats and windows


@pytest.mark.parametrize("rate, mains", [(600, 50), (300, 60)])
@pytest.mark.parametrize("zero_phase", [False, True])
def test_filters_match_mne(rate, mains, zero_phase):
    eeg = noise(20 * rate, channels=3) + np.linspace(2000, 2300, 20 * rate)
    expected = literal.mne_clean(eeg, rate, mains, zero_phase)
    np.testing.assert_allclose(dsi24.clean(eeg, rate, mains, zero_phase), expected, atol=1e-6)


@pytest.mark.parametrize("lock, start_s", [("onset", 5.0), ("centre", 5.1), ("offset", 5.2)])
@pytest.mark.parametrize(
    "rate, new_rate", [(600, 600), (600, 200), (300, 600), (500, 600), (1000, 200)]
)
def test_an_impulse_lands_on_the_right_sample(tmp_path, lock, start_s, rate, new_rate):
    eeg = noise(10 * rate) / 10
    eeg[3, round(5.3 * rate)] = 200
    np.savez(tmp_path / "a.npz", eeg=eeg, rate=rate, channels=dsi24.CHANNELS)
    write(tmp_path / "a.tsv", ["word\tonset\tduration", "one\t4.98\t0.7", "two\t7\t0.5"])
    config = Config(rate_hz=new_rate, lock=lock, zero_phase=True, latency_s=0.02, reject_uv=1000)
    x = silentread.windows(recordings.Data(tmp_path, tmp_path / ".c").runs(config)[0], config)
    assert x.shape == (2, 19, new_rate // 2)
    assert divmod(int(x[0].argmax()), x.shape[2]) == (3, round((5.3 - start_s) * new_rate))


def test_rejection_scaling_baseline_and_shift():
    eeg, lost = np.tile(np.arange(1000) / 20, (19, 1)), np.arange(1000) == 620
    eeg[0, 249], eeg[17, 410], eeg[1, 355] = -100.1, 500, 101  # Fp1, O1, and just past a window
    onsets, words = np.array([5, 100, 200, 300, 400, 500, 600, 700, 960]), [*"abcde…ghi"]
    run = Run(eeg, onsets, words, excluded=onsets == 700, lost=lost, rate_hz=100)

    def kept(**changes):
        return onsets[silentread.reject(run, Config(**changes)).included].tolist()

    assert kept() == [5, 100, 300] and kept(channels=sweeps.NO_VISUAL) == [5, 100, 300, 400]
    assert kept(shift_s=0.1) == [100] and kept(baseline=True) == [100, 300]
    one = silentread.reject(run, Config(shift_s=0.1))
    np.testing.assert_allclose(
        silentread.windows(one, Config())[0], eeg[:, 100:150] / 100, rtol=1e-6
    )
    based = (eeg[:, 100:150] - eeg[:, 90:100].mean()) / 100
    np.testing.assert_allclose(silentread.windows(one, Config(baseline=True))[0], based, atol=1e-7)
    rng, config = np.random.default_rng(0), Config(shift_s=0.1)
    starts = {
        round(2000 * float(silentread.windows(one, config, rng)[0, 0, 0])) for _ in range(400)
    }
    assert starts == set(range(90, 111))
    with pytest.raises(ValueError, match="duration"):
        kept(lock="offset")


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


def test_one_run_gives_the_same_windows_in_every_format(simulated, tmp_path):
    file, table = np.load(simulated / "run-0010.npz"), read_words(simulated / "run-0010.tsv")
    eeg, trigger = file["eeg"][:, :18000].astype(float), file["trigger"][:18000]
    onset_s = table.onset[table.onset < 30]
    words = table.word[: len(onset_s)]
    np.savez(tmp_path / "npz.npz", eeg=eeg, rate=600, channels=dsi24.CHANNELS, trigger=trigger)
    write(tmp_path / "csv_raw.csv", export(eeg, 600, trigger))
    write(tmp_path / "csv_filtered.csv", export(0 * eeg, 600, trigger))
    write_h5(tmp_path / "h5.h5", eeg, 50 + np.arange(18000) / 600, words, 50 + onset_s)
    labels = [f"EEG {name}-Pz" for name in (*np.delete(dsi24.CHANNELS, 16), "A1", "A2")]
    (tmp_path / "sub-01").mkdir()
    write_edf(
        tmp_path / "sub-01/sub-01_eeg.edf",
        np.r_[np.delete(eeg, 16, 0), np.zeros((2, 18000))] - eeg[16],
        600,
        labels,
    )
    rows = [f"{at}\tn/a\t{word}" for at, word in zip(onset_s, words, strict=True)]
    write(tmp_path / "sub-01/sub-01_events.tsv", ["onset\tduration\tword", "-1\tn/a\tn/a", *rows])
    modern = [
        {"T3": "T7", "T4": "T8", "T5": "P7", "T6": "P8"}.get(n, n.upper()) for n in dsi24.CHANNELS
    ]
    info = mne.create_info([*modern, "STI"], 600, ["eeg"] * 19 + ["stim"])
    mne.io.RawArray(np.r_[eeg / 1e6, trigger[None]], info, first_samp=77).save(
        tmp_path / "fif_raw.fif"
    )
    eeg.T.astype("<f4").tofile(tmp_path / "samples.eeg")
    write(
        tmp_path / "bv.vhdr",
        [
            "Brain Vision Data Exchange Header File Version 1.0",
            "[Common Infos]",
            "Codepage=UTF-8",
            "DataFile=samples.eeg",
            "MarkerFile=bv.vmrk",
            "DataFormat=BINARY",
            "DataOrientation=MULTIPLEXED",
            "NumberOfChannels=19",
            f"SamplingInterval={1e6 / 600}",
            "[Binary Infos]",
            "BinaryFormat=IEEE_FLOAT_32",
            "[Channel Infos]",
            *(f"Ch{i + 1}={name},,1,µV" for i, name in enumerate(modern)),
        ],
    )
    marks = [f"Mk{i + 1}=Stimulus,S  1,{round(600 * at) + 1},1,0" for i, at in enumerate(onset_s)]
    write(
        tmp_path / "bv.vmrk",
        ["Brain Vision Data Exchange Marker File, Version 1.0", "[Marker Infos]", *marks],
    )
    events = np.rec.fromarrays(
        [["word"] * len(words), (600 * onset_s).round() + 1], names="type,latency"
    )
    eeglab = dict(
        data=eeg,
        srate=600.0,
        nbchan=19,
        pnts=18000,
        trials=1,
        xmin=0.0,
        xmax=17999 / 600,
        event=events,
        chanlocs=np.rec.fromarrays([modern], names="labels"),
    )
    scipy.io.savemat(tmp_path / "lab.set", {"EEG": eeglab}, appendmat=False)
    for name in ("npz", "csv", "fif", "bv", "lab"):
        write(tmp_path / f"{name}.txt", words)

    runs = {run.name: run for run in recordings.Data(tmp_path, tmp_path / ".cache").runs(Config())}
    precision_uv = {"csv_raw.csv": 0.15, "sub-01/sub-01_eeg.edf": 0.05}
    assert len(runs) == 7 and runs["sub-01/sub-01_eeg.edf"].group == "sub-01"
    for name, run in runs.items():
        assert run.words == words
        x, expected = (100 * silentread.windows(r, Config()) for r in (run, runs["npz.npz"]))
        np.testing.assert_allclose(x, expected, atol=precision_uv.get(name, 1e-3), err_msg=name)


def test_hdf5_with_bursts_a_gap_and_the_one_back_task(tmp_path):
    sample, onsets = np.delete(np.arange(24000), range(12000, 12300)), np.arange(900, 23000, 330)
    stamps_s = (
        900
        + sample / 600 * 1.0001
        + np.random.default_rng(0).uniform(-0.015, 0.015, 2000)[sample // 12]
    )
    write_h5(
        tmp_path / "a.h5",
        noise(len(sample)),
        stamps_s,
        ["é"] * len(onsets),
        900 + onsets / 600 * 1.0001,
        3,
        5,
    )
    (run,) = recordings.Data(tmp_path, tmp_path / ".cache").runs(Config())
    assert run.excluded[[3, 5, 33, 34]].all() and run.excluded.sum() < 10 and run.isi_s == 0.1
    assert np.abs(sample[run.onsets] - onsets)[run.included].max() <= 4  # the stamps err by 9


def test_cut_epochs_keep_their_rate_and_never_borrow_from_a_neighbour(tmp_path):
    eeg = np.random.default_rng(0).normal(0, 10, (4, 1, 114))
    np.savez(tmp_path / "a.npz", eeg=eeg, rate=128, channels=["roi"], tmin=-12 / 128)
    write(
        tmp_path / "a.tsv",
        ["word\texclude\tduration", "a\t0\t.5", "b\t1\t.5", "c\t0\t1.4", "d\t0\t.5", "e\t0\t.5"],
    )
    data, config = recordings.Data(tmp_path, tmp_path / ".cache"), Config(channels=("ROI",))
    np.testing.assert_allclose(
        silentread.windows(data.runs(config)[0], config), eeg[..., 12:76] / 100, atol=1e-6
    )
    assert data.runs(replace(config, lock="offset"))[0].included.tolist() == [
        True,
        False,
        False,
        True,
        True,
    ]
    with pytest.raises(ValueError, match="a.npz: every trial is rejected.*leave the recorded"):
        data.runs(replace(config, window_s=0.9))


def test_the_derco_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tale, eeg = (
        ["the", "big", "bad_ish", "wolf", "ran"],
        np.random.default_rng(0).normal(0, 1e-5, (5, 19, 121)),
    )
    for person, kept in {"P1": [0, 1, 4], "P2": [0, 2, 4]}.items():
        labels = pd.DataFrame({"word": [f"{tale[k]}_1_{k}" for k in kept]})
        Path(f"DERCo/{person}/article_1").mkdir(parents=True)
        epochs = mne.EpochsArray(
            eeg[kept], mne.create_info(list(dsi24.CHANNELS), 100, "eeg"), tmin=-0.2, metadata=labels
        )
        epochs.save(f"DERCo/{person}/article_1/preprocessed_epoch.fif")
    with pytest.raises(ValueError, match="look like labels"):
        recordings.Data(Path("DERCo"), tmp_path / "cache").runs(Config())
    exec(examples("data.md")[0], {})
    first, second = recordings.Data(Path("derco-runs"), tmp_path / "cache").runs(Config())
    assert (
        first.words == second.words == ["the", "big", "bad_ish", "…", "ran"]
        and second.group == "p2"
    )
    np.testing.assert_allclose(
        silentread.windows(second, Config()), 1e4 * eeg[[0, 2, 4], :, 20:70], atol=1e-6
    )


def test_trigger_lines_that_rest_above_zero_and_scalp_electrodes_named_like_ears():
    eeg, pulse = noise(3000, channels=3), (np.arange(3000) % 600 // 30 == 10).astype(int)
    signal = formats.from_arrays(eeg, 600, ["A1", "A2", "A3"])
    np.testing.assert_allclose(list(signal.eeg.values()), eeg, atol=1e-5)
    words = Words(list("abcde"), np.zeros(5, bool))
    assert align.onsets_s(formats.with_trigger(signal, 256 + pulse), words).tolist() == [
        0.5,
        1.5,
        2.5,
        3.5,
        4.5,
    ]
    with pytest.raises(ValueError, match="rests high"):
        align.onsets_s(formats.with_trigger(signal, 1 - pulse), words)


def test_mains_is_found_and_caches_follow_content(tmp_path):
    write(tmp_path / "a.tsv", ["word\tonset", "a\t5", "b\t6"])
    for hz, size, expected in [(60, 0, 50), (50, 30, 50), (60, 30, 60)]:
        eeg = noise(6000) + size * np.sin(2 * np.pi * hz * np.arange(6000) / 600)
        np.savez(tmp_path / "a.npz", eeg=eeg, rate=600, channels=dsi24.CHANNELS)
        data = recordings.Data(tmp_path, tmp_path / ".cache")
        assert data.mains_hz == expected
        np.testing.assert_allclose(data.runs(Config())[0].eeg, dsi24.clean(eeg, 600), atol=1e-3)


def test_bad_data_are_named_before_any_training(tmp_path, capsys, quick):
    good = noise(6000)
    faults = {
        "volts": (good / 1e6, "looks like volts"),
        "nan": (np.where(np.arange(19)[:, None] == 9, np.nan, good), "Cz has NaN"),
        "loud": (good * 100, "every trial is rejected"),
        "turned": (good.T, "19 channels, samples"),
        "alone": (good, "cannot split"),
    }
    for name, (eeg, cause) in faults.items():
        write(tmp_path / name / "a.tsv", ["word\tonset", "a\t5", "b\t6"])
        np.savez(tmp_path / name / "a.npz", eeg=eeg, rate=600, channels=dsi24.CHANNELS)
        status, _, err = run_cli(capsys, "fit", tmp_path / name, "--out", tmp_path / ".out", *quick)
        assert status == 1 and cause in err and err.count("\n") == 1
        assert (name if name == "alone" else "a.npz") in err
    status, out, _ = run_cli(capsys, "check", tmp_path)
    assert status == 1 and all(cause in out for _, cause in faults.values())


# §2.5 Targets


def transformers_states(model, words, layers, dtype=torch.float32):
    """An independent route: the last token over the last letter or digit of each word."""
    tokenizer = Tokenizer.from_file(str(llama_embed.fetch(str(model), "tokenizer.json")))
    reference, rows, at = AutoModel.from_pretrained(model, dtype=dtype), [], 0
    encoding = tokenizer.encode(" ".join(words), add_special_tokens=False)
    for word in words:
        end = at + max((i for i, c in enumerate(word) if c.isalnum()), default=len(word) - 1)
        rows.append(1 + max(t for t, (a, b) in enumerate(encoding.offsets) if a <= end < b))
        at += len(word) + 1
    with torch.no_grad():
        ids = torch.tensor([[reference.config.bos_token_id, *encoding.ids]])
        states = reference(ids, output_hidden_states=True).hidden_states
    return {layer: states[layer][0, rows].float() for layer in layers}


@pytest.mark.parametrize("name", ["random", pytest.param(SMOL, marks=real)])
def test_hidden_states_match_transformers(llama, name):
    model, words = llama if name == "random" else name, AWKWARD + PASSAGES[0][:300]
    expected = transformers_states(model, words, (0, 20))
    exact = llama_embed.embed([["Another", "run."], words], model)
    rounded = llama_embed.embed([words], model, dtype=torch.bfloat16)
    for layer, states in expected.items():
        assert ((exact[layer][1] - states).norm(dim=1) / states.norm(dim=1)).max() < 1e-4
        cosine = F.cosine_similarity(rounded[layer][0], states)
        assert cosine.mean() > 0.9995 and cosine.min() > 0.995


@real
def test_llamas_own_tokenizer_and_config():
    folder = SHARED / "llama-3.1-8b"
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids, last = llama_embed.tokenize(tokenizer, ["a", "corkscrew.", "Ż"], 128000)
    assert ids[last[1]] == 39717 == tokenizer.token_to_id("crew") and last[2] == len(ids) - 1
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    angles = llama_embed.rope_angles(llama_embed.read_config(str(folder)), 2)
    torch.testing.assert_close(
        angles[1],
        LlamaRotaryEmbedding(LlamaConfig.from_pretrained(folder)).inv_freq,
        rtol=1e-6,
        atol=0,
    )


@settings(max_examples=300)
@given(st.text(max_size=8) | st.text("aŻß9_’'.“ -", max_size=6))
def test_both_files_find_the_same_core(word):
    end = llama_embed.core_end(word)
    if core := metrics.core(word):
        assert metrics.core(word[: end + 1]) == core and metrics.core(word[:end]) != core
    else:
        assert end == len(word) - 1


def test_only_the_shards_that_a_layer_needs_are_downloaded(llama, monkeypatch):
    import huggingface_hub

    asked, shard = (
        [],
        json.loads((llama / "model.safetensors.index.json").read_text())["weight_map"],
    )

    def download(model, name):
        if model == "org/gated":
            raise huggingface_hub.errors.GatedRepoError.__new__(
                huggingface_hub.errors.GatedRepoError
            )
        asked.append(name)
        return (llama / name).resolve(strict=True)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    llama_embed.embed([AWKWARD], "org/open", [2])
    needed = {file for key, file in shard.items() if re.search(r"embed|layers\.[01]\.", key)}
    assert set(asked) & set(shard.values()) == needed < set(shard.values())
    with pytest.raises(ValueError, match="accept its licence"):
        llama_embed.embed([AWKWARD], "org/gated")


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"model_type": "qwen2"}, "model_type"),
        ({"attention_bias": True}, "attention_bias"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_type"),
        ({"num_hidden_layers": 16}, "no layer 20; choose one from 0 to 16"),
    ],
)
def test_unsupported_models_are_refused(llama, tmp_path, change, cause):
    write(
        tmp_path / "config.json",
        [json.dumps(json.loads((llama / "config.json").read_text()) | change)],
    )
    with pytest.raises(ValueError, match=cause):
        llama_embed.embed([AWKWARD], tmp_path)


# §2.6 and S2: the model and its training


def test_the_full_size_model_is_the_papers_and_trains():
    config = Config(transformer=True)
    assert (config.rate_hz, config.window_s, config.mains_hz, config.reject_uv) == (
        600,
        0.5,
        50,
        100,
    )
    assert (config.epochs, config.batch_runs, config.lr, config.weight_decay, config.warmup) == (
        100,
        4,
        1e-4,
        0.1,
        0.05,
    )
    model = Decoder(config)
    convolutions = [
        (m.out_channels, m.kernel_size[1], m.stride[1])
        for m in model.modules()
        if isinstance(m, torch.nn.Conv2d)
    ]
    assert convolutions == [
        (48, 11, 1),
        (96, 9, 2),
        (192, 7, 2),
        (384, 5, 2),
        (48, 11, 1),
        (96, 9, 1),
        (192, 7, 1),
    ]
    assert sum(p.numel() for p in model.encoder.parameters()) == 1_916_225
    layer = model.layers[3]
    assert (
        len(model.layers),
        layer.self_attn.num_heads,
        layer.linear1.out_features,
        layer.dropout.p,
    ) == (4, 8, 1024, 0.4)
    assert model.position.shape == (1400, 256) and model.target_projection.weight.shape == (
        256,
        4096,
    )
    assert model.scale.item() == pytest.approx(1 / 0.07) and config.dropout == 0.2
    model.log_scale.data.fill_(9)
    assert model.scale == 100
    runs = [replace(run, excluded=np.arange(600) > 30) for run in machine.random_runs(config, 1)]
    torch.manual_seed(0)
    step = machine.training_step(replace(config, lr=1e-3), runs, machine.choose("cpu"))
    losses = [step() for _ in range(8)]
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.parametrize("transformer", [False, True])
def test_the_fast_path_equals_the_literal_one(transformer, monkeypatch):
    """With a dropout so small that it drops nothing, every fast piece still runs."""
    config = replace(TINY, transformer=transformer, dropout=1e-12, transformer_dropout=1e-12)
    runs = [
        silentread.reject(run, config)
        for run in (planted(1, 150, excluded=lambda r: np.arange(150) % 7 == 0) + planted(1, 40))
    ]
    torch.manual_seed(0)
    ours = Decoder(config, 12)
    for p in ours.parameters():
        p.data += 0.1 * torch.randn_like(p)
    stock = literal.Model(config, 12).copy_from(ours)
    x, included = (
        torch.cat([silentread.windows(r, config) for r in runs]),
        silentread.included_trials(runs),
    )
    losses = (
        silentread.batch_loss(ours, runs, config, torch.float32, None),
        stock.loss(x, included, torch.cat([silentread.targets(r) for r in runs])),
    )
    torch.testing.assert_close(*losses)
    sum(losses).backward()
    for a, b in zip(ours.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(a.grad.reshape(b.shape), b.grad, atol=1e-5, rtol=1e-3)
    for a, b in zip(ours.buffers(), stock.buffers(), strict=True):
        torch.testing.assert_close(a, b)
    torch.testing.assert_close(
        ours.eval()(x, included), stock.eval().read(stock.encode(x), included)
    )


def test_fast_dropout_has_the_right_rate_scale_and_gradient():
    torch.manual_seed(0)
    block, x = silentread.Block(3, 8, 5, 1, 0.2), torch.randn(500, 3, 1, 100, requires_grad=True)
    y = block(x)
    assert (y == 0).float().mean() == pytest.approx(0.2, abs=0.003) and not torch.equal(y, block(x))
    expected = F.elu(block[1](block[0](x))) * (y != 0) / 0.8
    torch.testing.assert_close(y, expected)
    weights = torch.randn_like(y)
    torch.testing.assert_close(*(torch.autograd.grad(out, x, weights)[0] for out in (y, expected)))
    q, v = torch.zeros(4, 8, 200, 200), torch.eye(200).expand(4, 8, -1, -1)
    attention = silentread.causal_attention(q, q, v, 0.4) * torch.arange(1, 201)[:, None]
    past = attention[..., torch.ones(200, 200).tril().bool()]
    assert not attention.triu(1).any() and past.max() == pytest.approx(1 / 0.6)
    assert (past == 0).float().mean() == pytest.approx(0.4, abs=0.003)


def test_negative_masking_the_schedule_and_weight_decay():
    pred, target = F.normalize(torch.randn(2, 5, 4), dim=2)
    run, logits, terms = torch.tensor([0, 0, 0, 1, 1]), 3 * pred @ target.T, []
    for i, side in itertools.product(range(5), (logits, logits.T)):
        others = [j for j in range(5) if j == i or run[j] != run[i]]
        terms.append(side[i, others].logsumexp(0) - side[i, i])
    torch.testing.assert_close(
        silentread.clip_loss(pred, target, 3, run), torch.stack(terms).mean()
    )
    rates = [silentread.learning_rate(step, 1000, Config()) for step in (24, 49, 50, 525, 999)]
    assert rates == pytest.approx([5e-5, 1e-4, 1e-4, 5e-5, 0], abs=1e-9)
    model = Decoder(replace(TINY, transformer=True), 12)
    exempt = {id(p) for p in silentread.adamw(model, TINY).param_groups[1]["params"]}
    for name, p in model.named_parameters():
        assert (id(p) in exempt) == bool(
            re.search(r"bias|norm|log_scale|path\.\d\.1|head\.[15]", name)
        )


def fit_tiny(runs, config=TINY, **options):
    return silentread.fit(*silentread.split(runs, config), config, metrics.score_by_run, **options)


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"transformer": True},
        {
            "baseline": True,
            "shift_s": 0.05,
            "mask_negatives": True,
            "learn_temperature": False,
            "lock": "centre",
        },
    ],
)
def test_a_fit_finds_a_planted_signal_and_keeps_its_best_epoch(change):
    config, runs = replace(TINY, epochs=10, **change), planted(20)
    model, epoch, history = fit_tiny(runs, config)
    gains = [entry["within_run"] for entry in history]
    assert len(gains) == 11 and gains[epoch] == max(gains) > 20 > gains[0]
    out = silentread.Evaluation(model, silentread.split(runs, config)[1], config)
    assert (
        metrics.score(out.pred, out.target, out.words, out.run, out.scale)["within_run"]
        == gains[epoch]
    )
    assert (history[-1]["temperature"] != history[0]["temperature"]) == config.learn_temperature


def test_masked_negatives_leave_no_batch_of_one_run():
    runs, config = planted(6), replace(TINY, mask_negatives=True, epochs=1)
    entry = silentread.fit(runs[:3], runs[3:], config, metrics.score_by_run).history[1]
    assert min(entry["train_loss"], entry["val_loss"]) > 0.75 * math.log(60)  # not halved by a 0


def test_a_seed_fixes_a_fit_and_a_resumed_fit_ends_the_same(tmp_path):
    config, runs, states = replace(TINY, transformer=True, shift_s=0.05), planted(), []
    before = torch.get_rng_state()
    first = fit_tiny(runs, config, on_epoch=states.append)
    assert torch.equal(before, torch.get_rng_state())
    fits.save_checkpoint(tmp_path / "c", "key", states[0])
    for again in (
        fit_tiny(runs, config),
        fit_tiny(runs, config, resume=fits.load_checkpoint(tmp_path / "c")[1]),
    ):
        assert again.history == first.history
        torch.testing.assert_close(
            again.model.state_dict(), first.model.state_dict(), atol=0, rtol=0
        )
    assert fit_tiny(runs, replace(config, seed=1)).history != first.history


def test_rejected_trials_never_reach_batchnorm():
    states = []
    for artefact_uv in (150, 1e6):
        runs = planted()
        for run in runs:
            run.eeg[:, 610:640], run.targets[10] = artefact_uv, artefact_uv
        states.append(fit_tiny(runs, replace(TINY, transformer=True, epochs=1)).model.state_dict())
    torch.testing.assert_close(*states, atol=0, rtol=0)


@pytest.mark.parametrize("transformer", [False, True])
def test_a_prediction_depends_on_neither_labels_nor_later_trials(transformer):
    config, (run, other) = replace(TINY, transformer=transformer), planted(2)
    model = Decoder(config, 12)

    def predict(*runs):
        return silentread.Evaluation(model, runs, config).pred[:60]

    assert torch.equal(
        predict(run), predict(replace(run, words=other.words, targets=other.targets), other)
    )
    changed = predict(replace(run, eeg=np.c_[run.eeg[:, :1600], other.eeg[:, 1600:]]))
    assert torch.equal(changed[:30], predict(run)[:30]) and not torch.allclose(
        changed[30], predict(run)[30]
    )


# §2.7 The split


def names(runs):
    return {run.name for run in runs}


@given(
    st.lists(st.tuples(st.integers(0, 19), st.integers(0, 19), st.integers(0, 50)), max_size=4),
    st.integers(1, 5),
)
def test_no_ten_gram_is_on_both_sides(copies, fold):
    runs = planted(20)
    for a, b, at in copies:
        runs[b].words[at : at + 10] = [
            f"“{metrics.core(word).upper()},”" for word in runs[a].words[:10]
        ]
    sides = silentread.split(runs, Config(fold=fold))
    train, val = (
        {tuple(map(metrics.core, r.words[i : i + 10])) for r in side for i in range(51)}
        for side in sides
    )
    assert not train & val and sum(map(len, sides)) == 20 and 3 <= len(sides[1]) <= 5


def test_folds_fractions_isi_subsets_and_groups():
    runs = planted(40, isi_s=lambda r: 0.1 * (r < 20), group=lambda r: str(r % 10))
    folds = [names(silentread.split(runs, Config(fold=k))[1]) for k in range(1, 6)]
    assert set().union(*folds) == names(runs) and {len(fold) for fold in folds} == {8}
    smaller = set()
    for fraction in sweeps.TENTHS:
        train, val = silentread.split(runs, Config(train_fraction=fraction, seed=3))
        assert (
            names(val) == folds[0] and smaller < names(train) and len(train) == round(32 * fraction)
        )
        smaller = names(train)
    train, val = silentread.split(runs, Config(isi_s=0.0))
    assert names(val) == folds[0] & names(runs[20:]) and names(train + val) == names(runs[20:])
    train, val = silentread.split(runs, Config(hold_out="group"))
    assert len({run.group for run in val} - {run.group for run in train}) == 2
    same_text = [replace(run, words=runs[0].words) for run in runs]
    assert silentread.shares_text(*silentread.split(same_text, Config(hold_out="group")))
    for data, change, cause in [
        (same_text, {"hold_out": "group", "layer": 20}, "memorise"),
        (same_text, {"hold_out": "group", "transformer": True}, "memorise"),
        (same_text, {}, "cannot split"),
        (planted(), {"hold_out": "group"}, "group column"),
        (planted(), {"isi_s": 0.0}, "isi column"),
    ]:
        with pytest.raises(ValueError, match=cause):
            silentread.split(data, Config(**change))


def test_a_run_lost_to_rejection_does_not_move_the_split(tmp_path):
    data, runs = recordings.Data(tmp_path, tmp_path), planted(20)
    train, val = data.split(runs, TINY)
    noisy = [replace(run, excluded=np.full(60, run is train[0])) for run in runs]
    assert [*map(names, data.split(noisy, TINY))] == [names(train[1:]), names(val)]


# §2.8 Scores


def prose(runs, length=None, dim=16, seed=0):
    """Natural text with a random target for each word: words, run, target and a generator."""
    rng, texts = (
        np.random.default_rng(seed),
        [[w for w in p if metrics.core(w)][:length] for p in PASSAGES[:runs]],
    )
    words, run = np.concatenate(texts), np.repeat(np.arange(runs), [len(t) for t in texts])
    word = metrics.codes([metrics.core(w) for w in words])
    return words, run, rng.normal(size=(word.max() + 1, dim))[word], rng


def test_core_words():
    assert [metrics.core(w) for w in ("“Horse,”", "DON’T", "_well-to-do_", "…", "Straße.")] == [
        "horse",
        "don't",
        "well-to-do",
        "",
        "strasse",
    ]


def test_score_equals_a_loop_that_permutes_in_every_bin():
    """The rotations of a pool put each prediction against each trial once: an exact null."""
    words, run, target, rng = prose(3, 130)
    pred, cores = (
        target + 3 * rng.normal(size=target.shape),
        np.array([metrics.core(w) for w in words]),
    )
    got, (p, t) = (
        metrics.score(pred, target, words, run),
        torch.tensor(np.array([pred, target])).float(),
    )

    def gains(rows):
        rotations = [np.roll(np.arange(len(rows)), k) for k in range(len(rows))]
        return literal.pool_gain(p[rows], t[rows], cores[rows], 1 / 0.07, rotations)

    within = np.concatenate([gains(np.flatnonzero(run == r)) for r in range(3)])
    bins, count = (
        metrics.Trials(target, words, run, 1, 0).bin,
        pd.Series(cores).map(pd.Series(cores).value_counts()),
    )
    assert np.ptp([len(set(cores[bins == b])) for b in range(3)]) <= 1
    assert (
        count[bins == 0].max()
        <= count[bins == 1].min()
        <= count[bins == 1].max()
        <= count[bins == 2].min()
    )
    for name, gain in (("within_run", within), ("overall", gains(np.arange(390)))):
        assert got[name] == pytest.approx(gain.mean()) and got[name] > 5
        assert [got[f"{name}_{b}"] for b in metrics.BINS] == pytest.approx(
            [gain[bins == b].mean() for b in range(3)]
        )
        assert got[f"{name}_headroom"] == pytest.approx(
            (got[f"{name}_top10"] - got[f"{name}_chance"]) / (100 - got[f"{name}_chance"])
        )
    by_run = within.reshape(3, -1).mean(1)
    assert (got["within_run_low"], got["within_run_high"]) == pytest.approx(
        scipy.stats.ttest_1samp(by_run, 0).confidence_interval()
    )
    commonest = [pd.Series(cores[run == r]).value_counts()[:10].sum() for r in range(3)]
    assert got["frequency_only"] == pytest.approx(100 * sum(commonest) / 390)
    assert got["overall_words"] == len(set(cores))
    grouped = metrics.score(pred, target, words, run % 2, group=run // 2)
    assert (
        grouped["within_run"] == got["within_run"]
        and grouped["within_run_low"] != got["within_run_low"]
    )


def test_score_agrees_with_ten_permutations_of_pools_of_512():
    words, run, target, rng = prose(12)
    topic = rng.normal(size=(12, 16))[run]
    pred, target = target + topic + 4 * rng.normal(size=target.shape), target + topic
    cores, (p, t) = (
        np.array([metrics.core(w) for w in words]),
        torch.tensor(np.array([pred, target])).float(),
    )
    got = metrics.score(p, t, words, run)
    for name, gain in literal.score(p, t, cores, run, 1 / 0.07).items():
        assert gain > 1.5 and got[name] == pytest.approx(gain, abs=0.6)  # 3 SD of the loop's draws
    assert got["context_independent"] == pytest.approx(got["overall"] - got["context_tracking"])


@given(st.integers(0, 99), st.sampled_from([0.0, 1e-20, 1.0]), st.sampled_from([1.0, 14.3, 100.0]))
def test_a_constant_prediction_gains_nothing(seed, size, scale):
    words, run, target, rng = prose(2, 77, 67, seed)
    got = metrics.score(
        np.tile(size * rng.normal(size=67), (len(run), 1)), target, words, run, scale
    )
    gains = [x for key, x in got.items() if not re.search("top10|chance|words|frequency_only", key)]
    assert np.abs(gains).max() < 1e-9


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


@pytest.mark.parametrize(
    "kind, gains, zeros",
    [
        ("identity", "within_run length_matched", ""),
        ("shown", "within_run", "length_matched"),
        ("core", "within_run", "length_matched"),
        ("previous", "within_run", "length_matched"),
        ("passage", "overall context_tracking", "within_run context_independent"),
        ("noise", "", "within_run overall context_tracking context_independent length_matched"),
    ],
)
def test_each_control_catches_its_impostor(kind, gains, zeros):
    def scores(seed):
        if "overall" in gains + zeros:
            return metrics.score(*impostor(kind, seed))
        pred, *labels = impostor(kind, seed)
        terms = metrics.Trials(*labels, 1 / 0.07, 0).within_run(pred)
        return {key: metrics.mean(x) for key, x in terms.items()}

    mean = pd.DataFrame(map(scores, range(10))).mean()
    print(kind, mean[(gains + " " + zeros).split()].round(2).to_dict())
    assert (mean[gains.split()] > 2).all() and (mean[zeros.split()].abs() < 0.5).all()


def test_the_previous_word_is_known_across_a_dropped_trial():
    words, run, target, _ = prose(20)
    before, kept = np.roll(words, 1), np.arange(len(run)) % 2 == 1
    pred = np.random.default_rng(1).normal(size=(40, 16))[[len(w) for w in before]]
    rows = pred[kept], (target + pred)[kept], words[kept], run[kept]
    assert metrics.score(*rows)["length_matched"] > 0.5
    assert abs(metrics.score(*rows, previous=before[kept])["length_matched"]) < 1e-9


def test_intervals_cover_a_true_zero():
    covered = []
    for seed in range(200):  # predictions and targets both differ by run, but independently
        words, run, target, rng = prose(8, 32, 8, seed)
        pred = rng.normal(size=target.shape) + 0.5 * rng.normal(size=(8, 8))[run]
        got = metrics.score(
            pred, target + 0.5 * rng.normal(size=(8, 8))[run], words, run, seed=seed
        )
        covered.append(
            [got[f"{key}_low"] <= 0 <= got[f"{key}_high"] for key in ("within_run", "overall")]
        )
    print("coverage", np.mean(covered, axis=0))
    assert all(0.9 <= share <= 0.99 for share in np.mean(covered, axis=0))


def test_selection_free_is_unbiased_where_the_best_epoch_is_not():
    rng, free, best = np.random.default_rng(0), [], []
    for _ in range(400):
        gains, runs = (
            rng.normal(size=(20, 10)),
            {"trials": [500] * 10, "unit": list(np.arange(10) // 2)},
        )
        history = [{"runs": runs | {"within_run": g, "length_matched": g / 2}} for g in gains]
        got = metrics.selection_free(history)
        assert got["selection_free_length_matched"] == pytest.approx(got["selection_free"] / 2)
        free.append(got["selection_free"])
        best.append(gains.mean(1).max())
    print("selection-free", np.mean(free), "best epoch", np.mean(best))
    assert abs(np.mean(free)) < 3 * scipy.stats.sem(free) and np.mean(best) > 0.5


# §2.9 Position probes


def test_position_alone_is_caught():
    found = []
    for seed in range(10):
        words, run, target, rng = prose(40, 150, seed=seed)
        drift = rng.normal(size=(150, 16)).cumsum(0)[np.arange(len(run)) % 150] / 6
        found.append(metrics.probes(lambda masked, drift=drift: drift, target + drift, words, run))
    mean = pd.DataFrame(found).mean()
    print(mean[["position_only", "position_corrected"]].to_dict())
    assert mean["position_only"] > 2 and abs(mean["position_corrected"]) < 1e-9 < mean["dispersion"]


@pytest.mark.parametrize("transformer", [False, True])
def test_the_probes_sum_and_the_exact_one_equals_a_pass_per_position(transformer):
    config = replace(TINY, transformer=transformer)
    runs = planted(excluded=lambda r: np.arange(60) % 9 == r)
    model = fit_tiny(runs, config).model
    out, stock = (
        silentread.Evaluation(model, runs[:2], config),
        literal.Model(config, 12).copy_from(model).eval(),
    )

    def by_passes(groups):
        with torch.no_grad():
            return torch.cat(
                [
                    stock.leave_out(*run, groups)
                    for run in zip(out.features, out.included, strict=True)
                ]
            )

    torch.testing.assert_close(out.leave_one_out(), by_passes(60), atol=1e-5, rtol=0)
    trials = out.target, out.words, out.run, out.scale
    got = metrics.probes(
        out.predict, *trials, position=out.position, leave_one_out=out.leave_one_out()
    )
    whole = metrics.score(out.pred, *trials)["within_run"]
    for end in ("", "_exact"):
        assert got["position_only"] + got[f"preceding_eeg{end}"] + got[
            f"current_trial{end}"
        ] == pytest.approx(whole)
    assert got["position_corrected"] == pytest.approx(whole - got["position_only"])
    if transformer:
        assert got["position_only"] + got["preceding_eeg"] == pytest.approx(
            metrics.score(by_passes(16), *trials)["within_run"]
        )
        blind = out.predict(np.ones(len(out.run), bool))
        assert got["dispersion"] == pytest.approx(
            1 - F.cosine_similarity(blind, blind.mean(0)).mean().item(), abs=1e-6
        )
    else:
        assert max(abs(got[key]) for key in ("position_only", "preceding_eeg", "dispersion")) < 1e-9


# The linear baseline and the audit


@pytest.mark.parametrize("strength, low, high", [(6, 50, 100), (0, -4, 4)])
def test_the_linear_baseline_finds_only_what_is_there(strength, low, high):
    train, val = silentread.split(planted(30, 200, strength), TINY)
    words, run = [word for r in val for word in r.words], np.arange(1200) // 200
    assert (
        low
        < metrics.score(*linear.cca(train, val, TINY, torch.device("cpu")), words, run)[
            "within_run"
        ]
        < high
    )


@pytest.mark.parametrize(
    "kind, verdict",
    [("identity", "word"), ("shown", "length"), ("passage", "passage"), ("noise", "nothing")],
)
def test_audit_names_what_the_numbers_support(tmp_path, kind, verdict):
    found = []
    for seed in range(3):  # an interval misses its zero now and then
        pred, target, words, run = (x[:6000] for x in impostor(kind, seed))
        np.savez(tmp_path / "p.npz", pred=5 + pred / 100, target=target + 5, words=words, run=run)
        found.append(audit.audit(tmp_path / "p.npz")["verdict"])
    assert found.count(verdict) >= 2


@real
def test_audit_of_ridge_decoders_with_real_contextual_targets(tmp_path):
    texts = PASSAGES[:50]
    states = llama_embed.embed(texts, SMOL, [20], dtype=machine.choose("cpu").dtype)[20]
    y, words = torch.cat(states).numpy(), np.concatenate(texts)
    run = np.repeat(np.arange(50), [len(t) for t in texts])
    rng, held = np.random.default_rng(0), run % 5 % 2 == 1
    for verdict, known in {
        "word": np.array([simulate.identity(word) for word in words]),
        "length": 2 * np.log([[len(word)] for word in words]),
        "passage": 3 * simulate.topics(PASSAGES[:50])[run],
        "nothing": np.zeros((len(run), 1)),
    }.items():
        found = []
        for _ in range(3):
            x = np.pad(known, ((0, 0), (0, 8)))
            x = x - x.mean(0) + rng.normal(size=x.shape)
            mean = y[~held].mean(0)
            weights = np.linalg.solve(
                x[~held].T @ x[~held] + 1e3 * np.eye(x.shape[1]), x[~held].T @ (y[~held] - mean)
            )
            np.savez(
                tmp_path / "p.npz",
                pred=x[held] @ weights + mean,
                target=y[held],
                words=words[held],
                run=run[held],
            )
            found.append(audit.audit(tmp_path / "p.npz"))
        print(
            verdict,
            [
                (
                    r["verdict"],
                    text.interval(r, "within_run"),
                    text.interval(r, "overall"),
                    text.interval(r, "context_tracking"),
                )
                for r in found
            ],
        )
        assert [r["verdict"] for r in found].count(verdict) >= 2


def test_audit_names_bad_input_and_makes_up_no_number(tmp_path, capsys):
    words, run, target, _ = prose(2, 100)
    good, path = dict(pred=target, target=target, words=words, run=run), tmp_path / "p.npz"
    for change, cause in [
        (
            {"pred": target * np.where(run, np.nan, 1)[:, None]},
            "NaN or infinite values in 100 of 200",
        ),
        ({"pred": target[:, :3]}, "pred is (200, 3) but target (200, 16)"),
        ({"words": words[1:]}, "words has shape (199,)"),
        ({"words": run}, "words must be text"),
        ({"words": words.astype(object)}, "dtype str"),
        ({"words": np.resize(words[:8], 200)}, "8 distinct words"),
        ({"run": np.arange(200) // 5}, "at most 5 trials in a run"),
        ({"scale": -1.0}, "positive"),
    ]:
        np.savez(path, **good | change)
        status, _, err = run_cli(capsys, "audit", path)
        assert status == 1 and cause in err and err.count("\n") == 1
    np.savez(path, **good | {"run": 0 * run})
    got = json.loads(run_cli(capsys, "audit", path, "--json")[1])
    assert got["within_run"] > 50 and got["within_run_low"] is got["context_tracking"] is None
    out = " ".join(run_cli(capsys, "audit", path)[1].split())
    assert all(part in out for part in ("single scored run", "centred", "held out", "positional"))


# §2.10 and S3: fits and sweeps, through the command line


def test_csv_files_go_through_check_fit_decode_and_audit(simulated, tmp_path, capsys, quick):
    for r in range(1, 7):
        file, table = (
            np.load(simulated / f"run-000{r}.npz"),
            read_words(simulated / f"run-000{r}.tsv"),
        )
        lines = export(file["eeg"][:, :30000].astype(float), 600, file["trigger"][:30000])
        write(tmp_path / f"data/{r}_raw.csv", lines)
        write(tmp_path / f"data/{r}.txt", [" ".join(table.word[: (table.onset < 50).sum()])])
    new = [shutil.move(tmp_path / "data" / name, tmp_path) for name in ("6_raw.csv", "6.txt")]
    before, out = sorted((tmp_path / "data").iterdir()), tmp_path / "fit"
    status, printed, _ = run_cli(capsys, "check", tmp_path / "data")
    assert status == 0 and "trains on 4 runs" in printed and "50 Hz" in printed
    assert run_cli(capsys, "fit", tmp_path / "data", "--out", out, *quick)[1].startswith("Fitted")
    assert run_cli(capsys, "fit", tmp_path / "data", "--out", out, *quick)[1].startswith("Reused")
    assert (
        "never overwritten"
        in run_cli(capsys, "fit", tmp_path / "data", "--out", out, *quick, "--seed=1")[2]
    )
    assert sorted((tmp_path / "data").iterdir()) == before
    foreign = write(tmp_path / "other/model.safetensors", ["precious"])
    assert run_cli(capsys, "fit", tmp_path / "data", "--out", foreign.parent, *quick)[0] == 1
    assert foreign.read_text() == "precious\n"
    result, audited = fits.read_result(out / "result.json"), audit.audit(out / "predictions.npz")
    assert "A NAME" not in (out / "result.json").read_text() and not result["simulated"]
    assert [audited[key] for key in ("within_run", "length_matched")] == [
        result["within_run"],
        result["length_matched"],
    ]

    def decoded(recording, *flags):
        rows = list(
            csv.reader(
                run_cli(capsys, "decode", out, recording, *quick[-2:], *flags)[1].splitlines(),
                delimiter="\t",
            )
        )
        return [row for row in rows if row[2] == "decoded"]

    rows = decoded(tmp_path / "data" / result["validation_runs"][0])
    hits = 100 * np.mean([metrics.core(row[1]) in row[3:] for row in rows])
    assert hits == pytest.approx(result["within_run_top10"], abs=5)  # rejected words compete too
    assert {len(row) for row in decoded(new[0])} == {13}
    Path(new[1]).unlink()
    rows = decoded(new[0], "--words", write(tmp_path / "list.txt", ["Yes, no", "water yes"]))
    assert len(rows) > 50 and all(sorted(row[3:]) == ["no", "water", "yes"] for row in rows)


def test_the_grids_are_the_papers_and_can_be_narrowed():
    grids = [sweeps.grid(n, Config(), {}) for n in (1, 2, 3)]
    assert [len(grid) for grid in grids] == [576, 20, 192] and all(Config() in g for g in grids)
    assert len(sweeps.grid(1, Config(), {"lock": ["onset", "centre"], "layer": [0]})) == 192
    arm = sweeps.grid(2, Config(), {"layer": [20], "seed": [0, 1]})
    assert len(arm) == 20 and all(config.transformer for config in arm)


def test_every_launcher_deals_each_fit_to_one_worker(monkeypatch):
    shares = []
    for task, rank in itertools.product((2, 4, 6), (0, 1)):
        array = dict(ID=task, MIN=2, MAX=6, STEP=2, COUNT=3)
        for name, value in {f"SLURM_ARRAY_TASK_{k}": v for k, v in array.items()}.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "2")
        shares.append(machine.share())
    assert shares == [(worker, 6) for worker in range(6)]


def test_a_sweep_goes_on_past_a_failure_and_reuses_only_what_matches(
    simulated, tmp_path, capsys, quick
):
    data, out = shutil.copytree(simulated, tmp_path / "data"), tmp_path / "out"
    sweep = ["sweep", 2, data, "--out", out, *quick, "--layer=0", "--train-fraction=0.2"]
    assert "in the cache" in run_cli(capsys, *sweep, "--prepare")[1] and not out.exists()
    status, printed, err = run_cli(capsys, *sweep, "--isi-s=0.5", "--isi-s=both")
    assert status == 1 and "no ISI of 0.5" in err and printed.count("fitted") == 1
    assert [path.name for path in out.glob("*/*/[!.]*")] == ["result.json"]
    assert pd.read_csv(out / "results.csv")[["train_fraction", "simulated"]].values.tolist() == [
        [0.2, True]
    ]
    assert "1 fits, 0 to do" in run_cli(capsys, *sweep, "--dry-run")[1]
    assert "1 to do: about" in run_cli(capsys, *sweep, "--dry-run", "--channels=O1,O2")[1]
    assert (
        "2 to do" in run_cli(capsys, *sweep, "--dry-run", "--seed=20240101", "--seed=20240102")[1]
    )
    write(data / "run-0001.tsv", [(data / "run-0001.tsv").read_text().replace("the\t", "a\t")])
    assert "1 to do" in run_cli(capsys, *sweep, "--dry-run")[1]


def test_two_torchrun_workers_killed_midway_finish_every_fit_once(simulated, tmp_path, quick):
    flags = [*quick, "--layer=0", *(f"--train-fraction={f}" for f in (0.7, 0.8, 0.9, 1))]
    flags[flags.index("--epochs") + 1] = "4"
    command = [
        BIN / "torchrun",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "--no-python",
        BIN / "silentread",
    ]
    command += ["sweep", "2", simulated, "--out", tmp_path, *flags, "--cache", tmp_path / "cache"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        pending = [
            p for p in tmp_path.glob("*/*/checkpoint.*") if not p.with_name("result.json").exists()
        ]
        if pending and list(tmp_path.glob("*/*/result.json")):
            break
        time.sleep(0.01)
    workers = subprocess.check_output(["pgrep", "-P", str(process.pid)]).split()
    for pid in (process.pid, *map(int, workers)):
        os.kill(pid, signal.SIGKILL)
    process.wait()
    done = {path: path.read_bytes() for path in tmp_path.glob("*/*/result.json")}
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert 0 < len(done) < 4 and printed.count("fitted") == 4 - len(done)
    assert all(path.read_bytes() == content for path, content in done.items())
    assert sorted(pd.read_csv(tmp_path / "results.csv").train_fraction) == [0.7, 0.8, 0.9, 1]
    assert all(
        [e["epoch"] for e in r["history"]] == [0, 1, 2, 3, 4]
        for r in sweeps.find_results(tmp_path).values()
    )


def test_a_stored_file_appears_whole_or_not_at_all(tmp_path):
    path = write(tmp_path / "result.json", ['{"format": 2}'])
    with pytest.raises(KeyboardInterrupt), cache.whole(path) as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(ValueError, match="has format 2"):
        fits.read_result(path)


# §3 The report


@pytest.fixture(scope="session")
def reproduced(tmp_path_factory, quick):
    out = tmp_path_factory.mktemp("reproduced")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reproduce, "RUNS", 10)
        patch.setattr(report, "find_spec", lambda name: None)
        assert cli.main(["reproduce", "--out", str(out), *quick]) == 0
    return out


def test_reproduce_writes_its_tables_without_matplotlib(reproduced):
    page = (reproduced / "report.md").read_text("utf-8")
    assert len(sweeps.find_results(reproduced)) == 13 and "Figures need matplotlib" in page
    headings = re.findall("^### .*", page, re.M)
    assert (
        all(heading.endswith("(simulated)") for heading in headings)
        and "Not run.\n" not in page.split("Table 6b")[0]
    )
    assert all(
        part in page
        for part in (
            "(7.5 ± 2.0)",
            "L0, linear",
            "only length: L0",
            "locks do alike (within 1 pp): **not tested**",
        )
    )


@pytest.mark.skipif(
    "SILENTREAD_RESULTS" not in os.environ, reason="needs `make reproduce`'s folder"
)
def test_the_default_reproduction_finds_each_signal_and_no_other():
    results = sweeps.find_results(Path(os.environ["SILENTREAD_RESULTS"]))
    found = {r["title"]: r for r in results.values()}
    assert all(found[cell]["within_run"] >= 3 for cell in compare.CELLS)
    word, length, nothing = (found[f"{k}L0, no TF"] for k in ("", "only length: ", "no signal: "))
    assert (
        word["selection_free_length_matched"] > 1 and word["selection_free_length_matched_low"] > 0
    )
    assert 4 < length["selection_free"] < 8 and length["selection_free_length_matched"] < 1
    assert abs(nothing["within_run"]) < 1
    passage = found["only the passage: L20, TF"]
    assert passage["position_only"] > 1 > abs(passage["current_trial"])
    assert passage["linear"]["context_tracking"] > 1 > abs(passage["linear"]["within_run"])


def made_up(template, sweep, config):
    """A result whose gains follow a known rule."""
    gain = (
        6 + 2 * config.transformer + 4 * math.log10(config.train_fraction) + config.mask_negatives
    )
    gain *= 1 if len(config.channels) == 19 else 0.5
    result = {
        **template,
        "config": asdict(config),
        "experiment": f"sweep{sweep}",
        "preset": "paper",
    }
    for key in template:
        if f"{key}_low" in template:
            result |= metrics.with_interval(key, gain, 0.5)
    return result | {"selection_free_by_run": [gain] * 2}


def test_the_report_returns_known_means_and_slopes(reproduced, tmp_path):
    template = next(r for r in sweeps.find_results(reproduced).values() if r["experiment"] == "fit")
    study = [
        made_up(template, n, config) for n in (1, 2, 3) for config in sweeps.grid(n, Config(), {})
    ]
    for i, result in enumerate(study):
        write(tmp_path / f"{i}/result.json", [json.dumps(result)])
    page = re.sub(" +", " ", report.write(tmp_path).read_text("utf-8"))
    assert len(pd.read_csv(tmp_path / "results.csv")) == 788 and "no matching fit" not in page
    assert "| L20, TF | 144 | 8.5 ± 0.5 (7.8 ± 3.3) |" in page
    assert (
        "| L0, no TF | within-run | +4.0 (1.00) | +4.8 (0.99) | 0.1 → 1 | 2.0 → 6.0 (5.0 → 10.1) |"
        in page
    )
    assert (
        "| within-run | 96 | 7.0 ± 1.0 (9.2 ± 2.7) | 3.5 ± 0.5 (6.3 ± 2.3) | -50% (-32%) |" in page
    )
    assert "each decade of data: **seen** (a check of the pipeline); 4.0 [4.0, 4.0] pp" in page
    assert "negatives costs gain: **not seen**; -1.0" in page and "**not tested" not in page
    figures = re.findall(r"\((figures/figure-(\w+).png)\)", page)
    assert [n for _, n in figures] == [*"3456789", "S1"] and all(
        (tmp_path / p).exists() for p, _ in figures
    )

    partial = [
        r for r in study[:576] if not (r["config"]["transformer"] and r["config"]["mask_negatives"])
    ]
    means = {
        cell: np.mean(compare.values(f, "within_run"))
        for cell, f in compare.by_level(partial, "cell").items()
    }
    assert means == {"L0, no TF": 6, "L0, TF": 8, "L20, no TF": 6, "L20, TF": 8}
    assert "Not run." in tables.scaling(partial)
    missed = [r | {"preset": "quick"} for r in study]
    assert "not tested at the paper's size" in claims.line(claims.CLAIMS[-1], missed)
    assert len(compare.studies([study[0], study[1] | {"study": "other data"}, missed[2]])) == 3


def test_the_report_of_a_single_fit_keeps_users_text_as_text(reproduced, tmp_path):
    result = next(r for r in sweeps.find_results(reproduced).values() if r["experiment"] == "fit")
    result["config"]["llm"] = "=<b>[x](y)\x1b"
    write(tmp_path / "result.json", [json.dumps(result)])
    page = report.write(tmp_path).read_text("utf-8")
    assert r"=\<b\>\[x\](y) " in page and "1 fit under" in page and "Not run." in page
    assert (
        pd.read_csv(tmp_path / "results.csv").llm[0].startswith("'=") and text.cell("-x") == "'-x"
    )


# The manual


@pytest.mark.parametrize(
    "number, name, expected",
    [
        (0, "dsi24", "19 channels, 7 words"),
        (1, "llama_embed", "torch.Size([4, 32])"),
        (2, "silentread", "torch.Size([200, 16]) learned: True"),
        (3, "eval", "above chance: True\nfrom position: 0.0"),
    ],
)
def test_each_method_file_runs_its_example_alone(tmp_path, llama, number, name, expected):
    shutil.copy(ROOT / f"{name}.py", tmp_path)
    write(tmp_path / "run.csv", export(noise(700), 600, np.arange(700) // 50 % 2))
    shutil.copytree(llama, tmp_path / SMOL)  # a folder of that name stands in for the hub
    others = {"dsi24", "llama_embed", "silentread", "eval", "study", "transformers"} - {name}
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({others}))\n{examples('porting.md')[number]}"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).strip()
        == expected
    )


def test_imports_change_no_setting_and_help_imports_nothing_heavy():
    state = """(dict(os.environ), torch.get_num_threads(), torch.get_default_dtype(),
        torch.is_grad_enabled(), torch.get_float32_matmul_precision(), torch.initial_seed(),
        signal.getsignal(2))"""
    code = f"""import os, signal, sys, study.cli
study.cli.parser_for("").format_help()
print("numpy" in sys.modules)
import torch
before = {state}
import dsi24, eval, llama_embed, silentread
print(before == {state})"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [
        "False",
        "True",
    ]
    for name in cli.COMMANDS:
        assert all(
            action.help for action in cli.parser_for(name)._actions[1].choices[name]._actions
        )


def test_every_name_in_the_map_exists():
    page = (ROOT / "docs/paper.md").read_text("utf-8")
    found = re.findall(r"`((?:dsi24|llama_embed|silentread|eval|study)\.(?!py`)[\w.]+)`", page)
    assert len(found) > 30
    for name in found:
        assert pkgutil.resolve_name(name) is not None
