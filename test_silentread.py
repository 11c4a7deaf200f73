"""Tests of the four method files alone. Copy it along with them.

It opens with plain references for the model, the loss and the metrics. The rest follows the paper.
The tests need pytest and hypothesis. One that compares with MNE or transformers skips without it,
and those of the serial port skip without a C compiler. SILENTREAD_SHARED names a folder of real
files, and turns on the tests that need those files or download SmolLM2.
"""

import copy
import csv
import itertools
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import weakref
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from torch import nn

import dsi24
import eval as metrics
import llama_embed
import silentread
from silentread import Config, Decoder, Run

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

HERE = Path(dsi24.__file__).parent
METHOD_FILES = ("dsi24", "llama_embed", "silentread", "eval")
SHARED = Path(os.environ.get("SILENTREAD_SHARED", "")) / "data"
real = pytest.mark.skipif(not os.environ.get("SILENTREAD_SHARED"), reason="needs real files")
SMOL = "HuggingFaceTB/SmolLM2-135M"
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


# The paper, as plainly as it can be written


def plain_layer(layer, x):
    """S2: a pre-norm transformer block on (L, D), in which word i attends to the words j ≤ i."""
    attention = layer.self_attn
    qkv = F.linear(layer.norm1(x), attention.in_proj_weight, attention.in_proj_bias)
    q, k, v = qkv.view(len(x), 3, attention.num_heads, -1).unbind(1)  # each (L, heads, d)
    scores = torch.einsum("ihd,jhd->hij", q, k) / math.sqrt(q.shape[-1])
    position = torch.arange(len(x))
    future = position[None, :] > position[:, None]
    weights = scores.masked_fill(future, -math.inf).softmax(dim=-1)
    h = x + attention.out_proj(torch.einsum("hij,jhd->ihd", weights, v).flatten(1))
    return h + layer.linear2(F.gelu(layer.linear1(layer.norm2(h))))


@torch.no_grad()
def plain_predict(model, run, config, masked=()):
    """S2: one run's predictions, with [MASK] for excluded words and at the `masked` positions."""
    x = model.mask_token.repeat(len(run.words), 1)
    x[run.included] = model.encoder(silentread.windows(run, config))
    x[list(masked)] = model.mask_token
    if config.transformer:
        x = x + model.position[: len(x)]
        for layer in model.layers:
            x = plain_layer(layer, x)
        x = model.norm(x)
    return F.normalize(model.eeg_projection(x[run.included]), dim=1)


def plain_loss(pred, target, scale, run=None):
    """§2.6: each trial's cross-entropy in both directions. With `run`, against other runs only."""
    logits = scale * pred @ target.T
    trials = range(len(logits))
    terms = []
    for i, side in itertools.product(trials, (logits, logits.T)):
        candidates = [j for j in trials if run is None or j == i or run[j] != run[i]]
        terms.append(side[i, candidates].logsumexp(0) - side[i, i])
    return torch.stack(terms).mean()


def pool_gain(pred, target, word, scale, orders):
    """§2.8: each trial's hit, less its mean hit with the predictions in each of `orders`."""
    pred = F.normalize(torch.as_tensor(pred).float(), dim=1)
    target = F.normalize(torch.as_tensor(target).float(), dim=1)
    word = torch.from_numpy(np.unique(word, return_inverse=True)[1])
    same_word = F.one_hot(word).float()

    def hit(pred):
        probability = (scale * pred @ target.T).softmax(1)
        mass = probability @ same_word
        rank = (mass > mass.gather(1, word[:, None])).sum(1)
        return 100 * (rank < 10).double()

    chance = torch.stack([hit(pred[order]) for order in orders]).mean(0)
    return (hit(pred) - chance).numpy()


def permutation_score(pred, target, word, run, scale):
    """Table S1 on core words, as the paper has it: five draws, ten permutations of each pool."""
    rng = np.random.default_rng(0)
    runs = [np.flatnonzero(run == r) for r in np.unique(run)]
    gains = defaultdict(list)

    def add(name, rows, pool):
        if len(set(word[pool])) > 10:
            orders = [rng.permutation(len(pool)) for _ in range(10)]
            gains[name].append(pool_gain(pred[rows], target[pool], word[pool], scale, orders))

    for _ in range(5):
        mate = np.arange(len(run))
        shuffled = rng.permutation(len(run))
        for rows in runs:
            mate[rows] = np.roll(rows, rng.integers(1, len(rows)))
            for i in range(0, len(rows), 512):
                add("within_run", rows[i : i + 512], rows[i : i + 512])
        for pool in shuffled[: len(run) // 512 * 512].reshape(-1, 512):
            add("overall", pool, pool)
            add("context_tracking", mate[pool], pool)
    return {name: float(np.concatenate(pools).mean()) for name, pools in gains.items()}


def rotation_gains(pred, target, words, pool):
    """Each trial's gain in its pool. Rotations give each trial each prediction: an exact null."""
    gains = np.zeros(len(words))
    for label in np.unique(pool):
        rows = np.flatnonzero(pool == label)
        rotations = [np.roll(np.arange(len(rows)), k) for k in range(len(rows))]
        gains[rows] = pool_gain(pred[rows], target[rows], cores(words[rows]), 1 / 0.07, rotations)
    return gains


def one_pass_per_group(model, runs, config, groups):
    """S6.1: each trial's prediction from the pass that masks its group of positions."""
    out = []
    for run in runs:
        position = np.flatnonzero(run.included)
        pred = torch.zeros(len(position), config.dim)
        for k in range(groups):
            masked = range(k, len(run.words), groups)
            own = position % groups == k
            pred[own] = plain_predict(model, run, config, masked)[own]
        out.append(pred)
    return torch.cat(out)


# The method files against those references


def perturbed(config):
    """A model with no weight left at 0 or 1, where a slip would not show."""
    torch.manual_seed(0)
    model = Decoder(config, 12)
    for p in model.parameters():
        p.data += 0.1 * torch.randn_like(p)
    return model.eval()


def uneven_runs():
    """Two runs of different lengths, the first with excluded words."""
    long = planted(1, 45, excluded=lambda r: np.arange(45) % 7 == 0)
    return long + planted(1, 20)


@pytest.mark.parametrize("transformer", [False, True])
def test_predictions_equal_the_plain_causal_formula(transformer):
    config = replace(TINY, transformer=transformer)
    model = perturbed(config)
    runs = uneven_runs()
    x = torch.cat([silentread.windows(run, config) for run in runs])
    expected = torch.cat([plain_predict(model, run, config) for run in runs])
    torch.testing.assert_close(model(x, silentread.included_trials(runs)), expected)


@pytest.mark.parametrize("mask_negatives", [False, True])
def test_a_batchs_loss_equals_the_plain_formula(mask_negatives):
    config = replace(TINY, transformer=True, mask_negatives=mask_negatives)
    model = perturbed(config)
    runs = uneven_runs()
    pred = torch.cat([plain_predict(model, run, config) for run in runs])
    states = torch.cat([torch.tensor(run.targets[run.included]) for run in runs])
    target = F.normalize(model.target_projection(states), dim=1)
    own_run = np.repeat([0, 1], [run.included.sum() for run in runs])
    expected = plain_loss(pred, target, model.log_scale.exp(), own_run if mask_negatives else None)
    got = silentread.batch_loss(model, silentread.cut_batch(runs, config), config, torch.float32)
    torch.testing.assert_close(got, expected)


def three_runs():
    """Noisy predictions, targets, words and runs. The 390 trials make one mixed pool."""
    words, run, target, rng = prose(3, 130)
    return target + 3 * rng.normal(size=target.shape), target, words, run


def frequency_bins(target, words, run):
    return metrics.prepare(target, words, run, 1, np.random.default_rng(0)).frequency_bin


@pytest.mark.parametrize("regime", ["within_run", "overall"])
def test_score_equals_a_loop_that_permutes_in_every_bin(regime):
    pred, target, words, run = three_runs()
    pool = run if regime == "within_run" else np.zeros_like(run)
    gains = rotation_gains(pred, target, words, pool)
    bins = frequency_bins(target, words, run)
    got = metrics.score(pred, target, words, run)
    assert gains.mean() > 5
    assert got[regime] == pytest.approx(gains.mean())
    for b, name in enumerate(metrics.BINS):
        assert got[f"{regime}_{name}"] == pytest.approx(gains[bins == b].mean())


@pytest.fixture(scope="module")
def topical():
    """Twelve runs whose predictions know a little of the word, and of the passage."""
    words, run, target, rng = prose(12)
    target = target + rng.normal(size=(12, 16))[run]
    return target + 4 * rng.normal(size=target.shape), target, words, run


def test_score_agrees_with_ten_permutations_of_pools_of_512(topical):
    pred, target, words, run = topical
    got = metrics.score(pred, target, words, run)
    expected = permutation_score(pred, target, cores(words), run, 1 / 0.07)
    assert len(expected) == 3
    for name, gain in expected.items():
        assert gain > 1.5, name
        assert got[name] == pytest.approx(gain, abs=0.6), name  # 3 SD of the loop's draws


# Made-up data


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


def presentation(words, seed=0):
    """Onsets in seconds, with the paper's jitter and breaks."""
    steps = 0.5 + np.random.default_rng(seed).uniform(0, 0.1, words)
    return 3 + np.cumsum(steps + 6 * (np.isin(np.arange(words), range(100, words, 100))))


@cache
def passages():
    """40 runs of 600 made-up words in sentences, by Zipf's law. Common words are short."""
    rng = np.random.default_rng(0)
    vocabulary = {}
    while len(vocabulary) < 4000:
        length = 1 + rng.poisson(0.7 * math.log(2 + len(vocabulary)))
        letters = [rng.choice(list("aeiou" if i % 2 else "bdghklmnprstw")) for i in range(length)]
        vocabulary["".join(letters)] = None
    frequency = 1 / np.arange(1, 4001)
    words = rng.choice(list(vocabulary), 40 * 600, p=frequency / frequency.sum()).tolist()
    marks = rng.choice(["", ",", ".", "?”"], len(words), p=[0.86, 0.07, 0.06, 0.01]).tolist()
    shown = []
    for word, mark, mark_before in zip(words, marks, [".", *marks], strict=False):
        starts_sentence = mark_before in (".", "?”")
        shown.append((word.capitalize() if starts_sentence else word) + mark)
    return [shown[i : i + 600] for i in range(0, len(shown), 600)]


def prose(runs, length=None, dim=16, seed=0):
    """Text with a random target for each word: words, run, target and a generator."""
    rng = np.random.default_rng(seed)
    texts = [passage[:length] for passage in passages()[:runs]]
    words = np.concatenate(texts)
    run = np.repeat(np.arange(runs), [len(text) for text in texts])
    word = metrics.codes(cores(words))
    vectors = rng.normal(size=(word.max() + 1, dim))
    return words, run, vectors[word], rng


def cores(words):
    return np.array([metrics.core(word) for word in words])


def write_llama(folder, texts):
    """A small, random, sharded model with Llama-3.1's RoPE and grouped key-value heads."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=1500, special_tokens=["<s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.save(str(folder / "tokenizer.json"))

    rope = dict(
        rope_type="llama3",
        rope_theta=5e5,
        factor=8.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=8192,
    )
    config = dict(
        model_type="llama",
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
        rms_norm_eps=1e-5,
        tie_word_embeddings=True,
    )
    (folder / "config.json").write_text(json.dumps(config))

    generator = torch.Generator().manual_seed(0)

    def matrix(*shape):
        return 0.1 * torch.randn(shape, generator=generator)

    def norm():
        return 0.5 + torch.rand(32, generator=generator)

    shards = defaultdict(dict)
    shards[0] = {"model.embed_tokens.weight": matrix(1500, 32)}
    for layer in range(21):
        parts = {
            "input_layernorm": norm(),
            "self_attn.q_proj": matrix(128, 32),
            "self_attn.k_proj": matrix(64, 32),
            "self_attn.v_proj": matrix(64, 32),
            "self_attn.o_proj": matrix(32, 128),
            "post_attention_layernorm": norm(),
            "mlp.gate_proj": matrix(48, 32),
            "mlp.up_proj": matrix(48, 32),
            "mlp.down_proj": matrix(32, 48),
        }
        for part, weight in parts.items():
            shards[1 + layer // 4][f"model.layers.{layer}.{part}.weight"] = weight
    shards[6]["model.norm.weight"] = norm()

    weight_map = {}
    for number, shard in shards.items():
        name = f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors"
        save_file(shard, folder / name, {"format": "pt"})
        weight_map |= dict.fromkeys(shard, name)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


# Refusals


def refused(cause, function, *arguments, **options):
    """Whether the call ends in a method file's own Refusal, which names the cause."""
    with pytest.raises(ValueError, match=cause) as caught:
        function(*arguments, **options)
    return type(caught.value).__module__ in METHOD_FILES


# §2.3 and S0: channels and the CSV export


@pytest.mark.parametrize(
    "label, name",
    [("EEG FP1-Pz", "Fp1"), ("Fp1.", "Fp1"), (" t7 ", "T3"), ("Cz-REF", "Cz"), ("F3-F4", "F3-F4")],
)
def test_a_site_is_a_label_without_decoration(label, name):
    assert dsi24.site(label) == name


def test_both_files_list_the_same_channels():
    assert dsi24.CHANNELS == silentread.CHANNELS


def test_the_mean_of_the_ear_clips_is_subtracted():
    sensors = {"Cz": np.array([10.0]), "A1": np.array([1.0]), "A2": np.array([3.0])}
    assert dsi24.linked_ears(sensors) == {"Cz": 8}


def test_scalp_electrodes_named_like_ears_are_left_alone():
    sensors = {"A1": np.array([1.0]), "A2": np.array([3.0]), "A3": np.array([10.0])}
    assert dsi24.linked_ears(sensors) == {"A1": 1, "A2": 3, "A3": 10}


@pytest.mark.parametrize("rate", [300, 600])
def test_an_export_gives_its_signal_and_trigger_with_lost_samples_in_place(tmp_path, rate):
    eeg = noise(700)
    trigger = np.arange(700) // 50 % 2 * 4
    lines = export(eeg, rate, trigger)
    got = dsi24.read_csv(write(tmp_path / "a.csv", lines[:125] + lines[128:]))
    assert got.rate == rate
    assert np.flatnonzero(got.lost).tolist() == [120, 121, 122]
    np.testing.assert_allclose(got.eeg[:, ~got.lost], eeg[:, ~got.lost], atol=1e-9)
    np.testing.assert_array_equal(got.trigger, trigger)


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
#ifndef VERSION_1_13
int DSI_Headset_GetFeatureAvailability(void *h, const char *name) { return !is("locked"); }
void DSI_Headset_ConfigureADC(void *h, unsigned r, unsigned f) { if (!is("locked")) rate = r; }
#endif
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


def compile_stand_in(folder, *flags):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    source = write(folder / "dsi.c", [STAND_IN])
    subprocess.run(["cc", "-shared", "-fPIC", *flags, "-o", folder / "dsi.so", source], check=True)
    return folder / "dsi.so"


@pytest.fixture(scope="session")
def libdsi(tmp_path_factory):
    return compile_stand_in(tmp_path_factory.mktemp("dsi"))


@pytest.fixture
def headset(tmp_path, monkeypatch):
    """Gives the stand-in its samples: (19, S) µV against linked ears, of which `kept` arrive."""

    def load(eeg, rate=600, trigger=0, kept=slice(None), mode="plain"):
        pz = eeg[16]
        time_s = 5 + np.arange(eeg.shape[1]) / rate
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
    eeg = noise(2000)
    kept = ~np.isin(np.arange(2000), [7, *range(500, 756)])
    trigger = np.arange(2000) // 50 % 2
    headset(eeg, rate, trigger, kept, mode)
    assert refused(cause, list, dsi24.record(tmp_path / "a.csv", "COM4", libdsi, timeout_s=0.3))
    got = dsi24.read_csv(tmp_path / "a.csv")
    assert got.rate == rate
    np.testing.assert_array_equal(got.lost, ~kept)
    np.testing.assert_array_equal(got.trigger[kept], trigger[kept])
    np.testing.assert_allclose(got.eeg[:, kept], eeg[:, kept], atol=1e-9)


def test_libdsi_1_13_streams_at_the_headsets_own_rate(tmp_path, headset):
    headset(noise(1000), 300)
    rate_hz, rows = next(dsi24.stream("COM4", compile_stand_in(tmp_path, "-DVERSION_1_13")))
    assert rate_hz == 300
    assert rows.shape[1] == 22


def test_libdsi_1_13_cannot_give_another_rate(tmp_path, headset):
    headset(noise(1000), 300)
    library = compile_stand_in(tmp_path, "-DVERSION_1_13")
    assert refused("too old", next, dsi24.stream("COM4", library, rate=600))


def test_a_recording_is_never_overwritten(tmp_path):
    path = write(tmp_path / "a.csv", ["precious"])
    assert refused("never overwritten", list, dsi24.record(path, "COM4", tmp_path / "libDSI.so"))
    assert path.read_text() == "precious\n"


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"rate": 600}, "runs at 300 Hz, not 600: other rates are locked"),
        ({"port": "COM9"}, "Failed to open"),
        ({"library": __file__}, "not the vendor's"),
    ],
)
def test_a_recording_that_cannot_start_leaves_no_file(tmp_path, libdsi, headset, change, cause):
    headset(noise(100), mode="locked")
    arguments = {"port": "COM4", "library": libdsi} | change
    assert refused(cause, list, dsi24.record(tmp_path / "a.csv", **arguments))
    assert not (tmp_path / "a.csv").exists()


def test_a_closed_stream_gives_ctrl_c_back(libdsi, headset):
    headset(noise(1000))
    before = signal.getsignal(signal.SIGINT)
    blocks = dsi24.stream("COM4", libdsi)
    next(blocks)
    assert signal.getsignal(signal.SIGINT) is not before
    blocks.close()
    assert signal.getsignal(signal.SIGINT) is before


# §2.4 Filters


def mne_clean(eeg, rate, mains_hz=50, zero_phase=False):
    """§2.4 through MNE."""
    mne = pytest.importorskip("mne")
    iir = {"order": 4, "ftype": "butter", "output": "sos"}
    how = {"method": "iir", "phase": "zero" if zero_phase else "forward", "verbose": "error"}
    eeg = mne.filter.detrend(eeg, 1)
    eeg = mne.filter.notch_filter(eeg, rate, mains_hz, notch_widths=1, iir_params=dict(iir), **how)
    return mne.filter.filter_data(eeg, rate, 1, 80, iir_params=dict(iir), **how)


@pytest.mark.parametrize("rate, mains", [(600, 50), (300, 60)])
@pytest.mark.parametrize("zero_phase", [False, True])
def test_filters_match_mne(rate, mains, zero_phase):
    eeg = noise(20 * rate, channels=3) + np.linspace(2000, 2300, 20 * rate)
    expected = mne_clean(eeg, rate, mains, zero_phase)
    np.testing.assert_allclose(dsi24.clean(eeg, rate, mains, zero_phase), expected, atol=1e-6)


@pytest.mark.parametrize(
    "rate, hz, gain",
    [(600, 0.1, 0), (600, 10, 1), (600, 50, 0), (600, 280, 0), (100, 0.1, 0), (100, 45, 1)],
)
def test_the_filters_pass_their_band_alone(rate, hz, gain):
    wave = np.sin(2 * np.pi * hz * np.arange(60 * rate) / rate)
    settled = dsi24.clean(wave, rate)[10 * rate :]
    assert settled.std() / wave.std() == pytest.approx(gain, abs=0.01)


@pytest.mark.parametrize(
    "function, arguments, cause",
    [
        (dsi24.clean, (noise(100), 2), "rate must be above 2 Hz"),
        (dsi24.clean, (noise(100), math.nan), "rate must be above 2 Hz"),
        (dsi24.clean, (noise(100), 600, 0), "mains at 0 Hz"),
        (dsi24.clean, (noise(0), 600), "no samples"),
        (dsi24.resample, (noise(100), 0, 600), "from 0 Hz"),
        (dsi24.resample, (noise(100), 600, math.nan), "to nan Hz"),
        (dsi24.pulses, (noise(100),), "trigger line"),
        (dsi24.match, (noise(100), presentation(100)), "flat list"),
    ],
)
def test_impossible_rates_and_shapes_are_refused(function, arguments, cause):
    assert refused(cause, function, *arguments)


# §2.4 Triggers


def trigger_line(*stretches):
    """From (level, samples) pairs, with 40 samples of rest before, between and after them."""
    rest = np.zeros(40, int)
    parts = [np.repeat(levels, widths) for levels, widths in stretches]
    return np.concatenate([rest, *(np.r_[part, rest] for part in parts)])


def test_pulses_survive_glitches():
    holed = [2, 0, 2], [10, 1, 19]
    line = trigger_line((2, 30), (2, 1), holed, (2, 30), (8, 2), *[(2, 30)] * 7)
    assert dsi24.pulses(line).tolist() == [40, 151, 221, *range(333, 800, 70)]


def test_pulses_that_are_all_short_are_no_glitches():
    line = trigger_line((1, 2), (1, 3), (1, 1), (1, 2))
    assert dsi24.pulses(line).tolist() == [40, 82, 125, 166]


def test_a_change_of_level_is_an_onset_with_its_code():
    found = dsi24.events(trigger_line(([5, 2, 7], [20, 20, 20])))
    assert found.onset.tolist() == [40, 60, 80]
    assert found.code.tolist() == [5, 2, 7]


def test_a_line_that_is_high_as_the_recording_starts_has_no_onset_there():
    assert dsi24.pulses(trigger_line((1, 30), (1, 30))[60:]).tolist() == [50]


@real
def test_real_trigger_lines_have_their_25_pulses():
    lines = defaultdict(list)
    with open(SHARED / "dsi24/dsi24_trigger_runs.txt", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            lines[row["recording"]] += [float(row["value"])] * int(row["n_samples"])
    assert {len(dsi24.pulses(np.array(line))) for line in lines.values()} == {25}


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
    jitter_s = np.random.default_rng(seed).uniform(-0.008, 0.008, words)
    shown_s = zero_s + true_s * (1 + drift) + jitter_s
    time_s, confirmed = dsi24.match(np.sort(np.r_[true_s[heard], extra_s]), shown_s)
    np.testing.assert_array_equal(confirmed, heard)
    np.testing.assert_array_equal(time_s[heard], true_s[heard])


REGULAR_S = 0.5 * np.arange(200)
NEARLY_REGULAR_S = REGULAR_S + np.random.default_rng(0).integers(2, size=200) / 60  # late frames


@pytest.mark.parametrize(
    "pulse_s, shown_s, cause",
    [
        (presentation(600, 1), presentation(600, 2), "same run"),
        (REGULAR_S[1:], REGULAR_S, "so regular"),
        (0.5 * np.arange(3000), REGULAR_S, "two alignments fit"),
        (
            np.sort(np.r_[presentation(99), presentation(99) - 0.2]),
            presentation(99),
            "other events",
        ),
        (np.r_[NEARLY_REGULAR_S[1:], 100], NEARLY_REGULAR_S, "two alignments fit"),
        (REGULAR_S[:2], REGULAR_S, "200 words to 2 pulses by time: too few"),
    ],
)
def test_matching_refuses_what_it_cannot_tell(pulse_s, shown_s, cause):
    assert refused(cause, dsi24.match, pulse_s, shown_s)


def test_regular_timing_is_matched_where_both_ends_fix_it():
    time_s, confirmed = dsi24.match(np.delete(REGULAR_S, 70), REGULAR_S)
    assert np.flatnonzero(~confirmed).tolist() == [70]
    assert time_s[70] == pytest.approx(REGULAR_S[70])


def test_one_pulse_confirms_neither_of_two_words():
    pulse_s = presentation(100)
    _, confirmed = dsi24.match(pulse_s, np.insert(pulse_s, 41, pulse_s[40] + 0.01))
    assert np.flatnonzero(~confirmed).tolist() == [40, 41]


# §2.4 Windows


@pytest.mark.parametrize("lock, start_s", [("onset", 5.0), ("centre", 5.1), ("offset", 5.2)])
@pytest.mark.parametrize(
    "rate, new_rate", [(600, 600), (600, 200), (300, 600), (500, 600), (1000, 200)]
)
def test_an_impulse_lands_on_the_right_sample(lock, start_s, rate, new_rate):
    eeg = noise(10 * rate) / 10
    eeg[3, round(5.3 * rate)] = 200
    eeg = dsi24.resample(dsi24.clean(eeg, rate, zero_phase=True), rate, new_rate)
    onsets = np.array([5 * new_rate])
    offsets = np.array([round(5.7 * new_rate)])
    run = Run(eeg, onsets, ["one"], offsets=offsets, rate_hz=new_rate)
    (window,) = silentread.windows(run, Config(lock=lock))
    channel, sample = np.unravel_index(int(window.argmax()), window.shape)
    assert window.shape == (19, new_rate // 2)
    assert channel == 3
    assert sample == round((5.3 - start_s) * new_rate)


def ramp():
    """A run at 100 Hz whose signal tells its sample, at 1 / 20 µV each, with one of each fault."""
    eeg = np.tile(np.arange(1000) / 20, (19, 1))
    eeg[0, 249] = -100.1  # Fp1, on a window's last sample
    eeg[1, 355] = 101  # just past a window
    eeg[17, 410] = 500  # O1
    onsets = np.array([5, 100, 200, 300, 400, 500, 600, 700, 960])
    lost = np.arange(1000) == 620
    return Run(eeg, onsets, [*"abcde…ghi"], excluded=onsets == 700, lost=lost, rate_hz=100)


@pytest.mark.parametrize(
    "change, kept",
    [
        ({}, [5, 100, 300]),
        ({"channels": ("Fp1", "Fp2", "Cz")}, [5, 100, 300, 400]),
        ({"shift_s": 0.1}, [100]),
        ({"baseline": True}, [100, 300]),
    ],
)
def test_rejection_looks_at_all_that_a_window_may_need(change, kept):
    run = silentread.reject(ramp(), Config(**change))
    assert run.onsets[run.included].tolist() == kept


def test_rejection_gives_each_trials_reason():
    run = silentread.reject(ramp(), Config())
    assert dict(zip(run.onsets.tolist(), run.reasons, strict=True)) == {
        5: "",
        100: "",
        200: "amplitude",
        300: "",
        400: "amplitude",
        500: "no letter or digit",
        600: "lost samples",
        700: "excluded",
        960: "outside the recording",
    }


def test_a_second_rejection_keeps_the_reasons():
    once = silentread.reject(ramp(), Config())
    assert silentread.reject(once, Config()).reasons == once.reasons


def test_an_evaluation_does_not_trust_a_rejection_under_other_settings():
    (run,) = planted(1)
    run.eeg[0, run.onsets[3]] = 150
    lenient = silentread.reject(run, replace(TINY, reject_uv=200))
    assert 3 not in silentread.Evaluation(Decoder(TINY, 12), [lenient], TINY).position


@pytest.mark.parametrize("given, names", [("Cz", ("Cz",)), ("Cz,O1", ("Cz", "O1"))])
def test_channels_may_be_given_as_text(given, names):
    assert Config(channels=given).channels == names


def one_trial():
    """The ramp, with only its trial at sample 100."""
    run = ramp()
    return replace(run, excluded=run.onsets != 100)


def test_a_window_is_in_units_of_100_microvolts():
    (window,) = silentread.windows(one_trial(), Config())
    np.testing.assert_allclose(window, ramp().eeg[:, 100:150] / 100, rtol=1e-6)


def test_the_baseline_is_the_100_ms_before_the_onset():
    eeg = ramp().eeg
    (window,) = silentread.windows(one_trial(), Config(baseline=True))
    np.testing.assert_allclose(window, (eeg[:, 100:150] - eeg[:, 90:100].mean()) / 100, atol=1e-7)


def test_the_random_shift_takes_every_step_up_to_its_limit():
    run = one_trial()
    config = Config(shift_s=0.1)
    rng = np.random.default_rng(0)
    firsts = [float(silentread.windows(run, config, rng)[0, 0, 0]) for _ in range(400)]
    assert {round(2000 * first) for first in firsts} == set(range(90, 111))


def test_an_offset_lock_needs_durations():
    assert refused("duration", silentread.reject, ramp(), Config(lock="offset"))


@pytest.mark.parametrize("own_hz, samples", [(None, 100), (600, 300)])
def test_a_run_with_no_rate_takes_the_configs(own_hz, samples):
    run = Run(noise(1000), np.array([100]), ["one"], rate_hz=own_hz)
    assert silentread.windows(run, Config(rate_hz=200)).shape == (1, 19, samples)


# §2.5 Targets


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"), [" ".join(run) for run in passages()])


@pytest.fixture(params=["random", pytest.param(SMOL, marks=real)])
def language_model(request, llama):
    return llama if request.param == "random" else request.param


def transformers_states(model, words, layers):
    """An independent route: the last token over the last letter or digit of each word."""
    transformers = pytest.importorskip("transformers")
    reference = transformers.AutoModel.from_pretrained(model, dtype=torch.float32)
    tokenizer = Tokenizer.from_file(str(llama_embed.fetch(str(model), "tokenizer.json")))
    encoding = tokenizer.encode(" ".join(words), add_special_tokens=False)
    rows = []
    at = 0
    for word in words:
        end = at + max((i for i, c in enumerate(word) if c.isalnum()), default=len(word) - 1)
        rows.append(1 + max(t for t, (a, b) in enumerate(encoding.offsets) if a <= end < b))
        at += len(word) + 1
    with torch.no_grad():
        ids = torch.tensor([[reference.config.bos_token_id, *encoding.ids]])
        states = reference(ids, output_hidden_states=True).hidden_states
    return {layer: states[layer][0, rows].float() for layer in layers}


def test_hidden_states_match_transformers(language_model):
    words = AWKWARD + passages()[0][:300]
    expected = transformers_states(language_model, words, (0, 20))
    got = llama_embed.embed([["Another", "run."], words], language_model)
    for layer, states in expected.items():
        error = (got[layer][1] - states).norm(dim=1) / states.norm(dim=1)
        assert error.max() < 1e-4


def test_hidden_states_in_bfloat16_point_as_in_float32(language_model):
    words = AWKWARD + passages()[0][:100]
    exact = llama_embed.embed([words], language_model)
    rounded = llama_embed.embed([words], language_model, dtype=torch.bfloat16)
    assert not torch.equal(rounded[20][0], exact[20][0])
    for layer in (0, 20):
        cosine = F.cosine_similarity(rounded[layer][0], exact[layer][0])
        assert cosine.mean() > 0.9995
        assert cosine.min() > 0.995


def test_a_hidden_state_does_not_depend_on_later_words(llama):
    words = passages()[0][:60]
    start, whole = llama_embed.embed([words[:20], words], llama)[20]
    torch.testing.assert_close(start, whole[:20], atol=1e-4, rtol=1e-4)


def test_memory_holds_one_blocks_weights(llama, monkeypatch):
    block = llama_embed.block
    used = []
    alive = []

    def watched(x, weights, *rest):
        used.extend(weakref.ref(weight) for weight in weights)
        return block(x, weights, *rest)

    def count():
        alive.append(sum(weight() is not None for weight in used))

    monkeypatch.setattr(llama_embed, "block", watched)
    llama_embed.embed([AWKWARD], llama, [3], on_block=count)
    assert len(used) == 3 * len(llama_embed.PARTS)
    assert alive == [0, 0, 0]  # each block's weights are gone before the next are read


@real
def test_llamas_own_tokenizer_gives_the_papers_example():
    tokenizer = Tokenizer.from_file(str(SHARED / "llama-3.1-8b/tokenizer.json"))
    ids, last = llama_embed.tokenize(tokenizer, ["a", "corkscrew.", "Ż"], 128000)
    assert ids[last[1]] == tokenizer.token_to_id("crew")
    assert last[2] == len(ids) - 1


@real
def test_llamas_own_config_gives_the_frequencies_of_transformers():
    reference = pytest.importorskip("transformers.models.llama.modeling_llama")
    folder = SHARED / "llama-3.1-8b"
    expected = reference.LlamaRotaryEmbedding(reference.LlamaConfig.from_pretrained(folder))
    angles = llama_embed.rope_angles(llama_embed.read_config(str(folder)), 2)
    torch.testing.assert_close(angles[1], expected.inv_freq, rtol=1e-6, atol=0)


@settings(max_examples=300)
@given(st.text(max_size=8) | st.text("aŻß9_’'.“ -कि\u0301", max_size=6))
def test_both_files_find_the_same_core(word):
    end = llama_embed.core_end(word)
    core = metrics.core(word)
    if core:
        assert metrics.core(word[: end + 1]) == core
        assert metrics.core(word[:end]) != core
    else:
        assert end == len(word) - 1


@pytest.mark.parametrize("words", [["का", "की।", "के"], ["ไม่", "ไม้"], ["مِن", "مِنَ", "مِنْ،"]])
def test_words_that_differ_in_a_last_combining_mark_have_their_own_targets(llama, words):
    (states,) = llama_embed.embed([words], llama, [0])[0]
    assert len(states.unique(dim=0)) == len(words)


def test_only_the_shards_that_a_layer_needs_are_downloaded(llama, monkeypatch):
    asked = set()

    def download(model, name):
        asked.add(name)
        return (llama / name).resolve(strict=True)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    llama_embed.embed([AWKWARD], "org/open", [2])
    shard_of = json.loads((llama / "model.safetensors.index.json").read_text())["weight_map"]
    shards = set(shard_of.values())
    needed = {file for key, file in shard_of.items() if re.search(r"embed|layers\.[01]\.", key)}
    assert needed < shards
    assert asked & shards == needed


def test_mean_embeddings_average_the_tokens_of_a_word_after_a_space(llama):

    shard_of = json.loads((llama / "model.safetensors.index.json").read_text())["weight_map"]
    table = load_file(llama / shard_of["model.embed_tokens.weight"])["model.embed_tokens.weight"]
    ids = Tokenizer.from_file(str(llama / "tokenizer.json")).encode(" corkscrew").ids
    (got,) = llama_embed.mean_embeddings(["corkscrew"], llama)
    assert len(ids) > 1
    torch.testing.assert_close(got, table[ids].mean(0))


# §2.6 and S2: the model


def test_the_full_size_encoder_is_the_papers():
    encoder = Decoder(Config()).encoder

    def convolutions(path):
        found = [layer for layer in path.modules() if isinstance(layer, nn.Conv1d)]
        return [(layer.out_channels, *layer.kernel_size, *layer.stride) for layer in found]

    assert convolutions(encoder.global_path) == [(48, 11, 1), (96, 9, 2), (192, 7, 2), (384, 5, 2)]
    assert convolutions(encoder.local_path) == [(48, 11, 1), (96, 9, 1), (192, 7, 1)]
    assert sum(p.numel() for p in encoder.parameters()) == 1_916_225


def test_the_full_size_transformer_and_projection_are_the_papers():
    model = Decoder(Config(transformer=True))
    assert len(model.layers) == 4
    assert model.layers[3].self_attn.num_heads == 8
    assert model.layers[3].linear1.out_features == 1024
    assert model.layers[3].dropout.p == 0.4
    assert model.position.shape == (1400, 256)
    assert model.target_projection.weight.shape == (256, 4096)


def test_the_temperature_starts_and_stops_as_clips():
    model = Decoder(TINY, 12)
    assert model.scale.item() == pytest.approx(1 / 0.07)
    model.log_scale.data.fill_(9)
    assert model.scale == 100


def test_the_full_size_model_trains():
    config = Config(transformer=True, lr=1e-3)
    states = np.random.default_rng(0).normal(size=(31, 4096))
    run = Run(noise(31 * 300), 300 * np.arange(31), ["word"] * 31, states)
    torch.manual_seed(0)
    model = Decoder(config)
    optimizer = silentread.adamw(model, config)
    losses = []
    for _ in range(8):
        loss = silentread.batch_loss(
            model, silentread.cut_batch([run], config), config, torch.float32
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.5


def fit_tiny(runs, config=TINY, **options):
    train, val = silentread.split(runs, config)
    return silentread.fit(train, val, config, metrics.score_by_run, **options)


def test_a_hook_on_every_layer_of_the_encoder_fires_in_training():
    leaves = set()
    fired = set()

    def note(layer, inputs, output):
        if layer.training:
            fired.add(layer)

    def attach(model):
        for layer in model.encoder.modules():
            if not list(layer.children()):
                leaves.add(layer)
                layer.register_forward_hook(note)

    fit_tiny(planted(), replace(TINY, epochs=1), speed_up=attach)
    assert len(leaves) == 7 * 4 + 2 + 9  # the blocks, the two poolings and the head
    assert fired == leaves


def test_each_swapped_activation_changes_the_training_loss():
    runs = planted(2)
    model = Decoder(TINY, 12)

    def loss(model):
        torch.manual_seed(0)  # the same dropout each time
        return silentread.batch_loss(
            model, silentread.cut_batch(runs, TINY), TINY, torch.float32
        ).item()

    assert loss(copy.deepcopy(model)) == loss(model)
    activations = [name for name, layer in model.named_modules() if isinstance(layer, nn.ELU)]
    assert len(activations) == 9
    for name in activations:
        edited = copy.deepcopy(model)
        edited.set_submodule(name, nn.ReLU())
        assert loss(edited) != loss(model), name


def first_runs_predictions(model, config, *runs):
    return silentread.Evaluation(model, runs, config).pred[: len(runs[0].words)]


@pytest.mark.parametrize("transformer", [False, True])
def test_a_prediction_depends_on_neither_labels_nor_other_runs(transformer):
    config = replace(TINY, transformer=transformer)
    model = perturbed(config)
    run, other = planted(2)
    relabelled = replace(run, words=other.words, targets=other.targets)
    before = first_runs_predictions(model, config, run)
    after = first_runs_predictions(model, config, relabelled, other)
    assert torch.equal(before, after)


@pytest.mark.parametrize("transformer", [False, True])
def test_a_prediction_does_not_depend_on_later_trials(transformer):
    config = replace(TINY, transformer=transformer)
    model = perturbed(config)
    run, other = planted(2)
    cut = run.onsets[30]
    spliced = replace(run, eeg=np.c_[run.eeg[:, :cut], other.eeg[:, cut:]])
    before = first_runs_predictions(model, config, run)
    after = first_runs_predictions(model, config, spliced)
    assert torch.equal(before[:30], after[:30])
    assert not torch.allclose(before[30], after[30])


# §2.6 Training


def test_the_learning_rate_warms_up_and_falls_as_a_cosine():
    rates = [silentread.learning_rate(step, 1000, Config()) for step in (24, 49, 50, 525, 999)]
    assert rates == pytest.approx([5e-5, 1e-4, 1e-4, 5e-5, 0], abs=1e-9)


def test_biases_norms_and_the_temperature_do_not_decay():
    model = Decoder(replace(TINY, transformer=True), 12)
    groups = silentread.adamw(model, TINY).param_groups
    decay = {p: group["weight_decay"] for group in groups for p in group["params"]}
    for name, p in model.named_parameters():
        exempt = re.search(r"bias|norm|log_scale|path\.\d\.1|head\.[15]", name)
        assert decay[p] == (0 if exempt else 0.1), name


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
    config = replace(TINY, epochs=10, **change)
    runs = planted(20)
    model, epoch, history = fit_tiny(runs, config)
    gains = [entry["within_run"] for entry in history]
    assert len(gains) == 11
    assert gains[0] < 20
    assert gains[epoch] > 20
    assert gains[epoch] == max(gains)
    _, val = silentread.split(runs, config)
    out = silentread.Evaluation(model, val, config)
    kept = metrics.score(out.pred, out.target, out.words, out.run, out.scale)
    assert kept["within_run"] == gains[epoch]


def test_a_fit_returns_the_weights_of_its_best_epoch_and_not_its_last():
    gains = iter([99, 1, 3, 2])  # the pass before training is never chosen
    checkpoints = []
    runs = planted(4)

    def score(*trials):
        return {"within_run": next(gains)}

    got = silentread.fit(runs[:2], runs[2:], TINY, score, on_epoch=checkpoints.append)
    assert got.epoch == 2
    torch.testing.assert_close(got.model.state_dict(), checkpoints[1].last, atol=0, rtol=0)


@pytest.mark.parametrize("learn", [False, True])
def test_the_temperature_moves_only_if_it_is_learned(learn):
    before, after = fit_tiny(planted(), replace(TINY, epochs=1, learn_temperature=learn)).history
    moved = after["temperature"] != before["temperature"]
    assert moved == learn


def freeze_biases_before_batchnorm(model):
    """Their gradient is rounding noise alone, which AdamW turns into steps of full size.

    BatchNorm's running mean lags behind those steps. In so short a fit that moves the validation
    loss by several percent, between two float32 fits as well.
    """
    for layer, following in itertools.pairwise(model.encoder.modules()):
        if isinstance(following, nn.BatchNorm1d):
            layer.bias.requires_grad_(False)


@pytest.mark.parametrize("transformer", [False, True])
def test_a_fit_in_bfloat16_follows_the_fit_in_float32(transformer):
    """bfloat16 rounds by 0.4%. Without dropout, rounding is all that the two fits differ by."""
    config = replace(TINY, transformer=transformer, dropout=0, transformer_dropout=0)
    options = {"speed_up": freeze_biases_before_batchnorm}
    exact = fit_tiny(planted(), config, **options)
    rounded = fit_tiny(planted(), config, dtype=torch.bfloat16, **options)
    assert rounded.history[1]["train_loss"] != exact.history[1]["train_loss"]
    assert {p.dtype for p in rounded.model.parameters()} == {torch.float32}
    for ours, expected in zip(rounded.history[1:], exact.history[1:], strict=True):
        assert ours["train_loss"] == pytest.approx(expected["train_loss"], rel=0.02)
        assert ours["val_loss"] == pytest.approx(expected["val_loss"], rel=0.02)


def test_masked_negatives_leave_no_batch_of_one_run():
    """Such a batch has a loss of 0, which would halve the mean."""
    runs = planted(6)
    config = replace(TINY, mask_negatives=True, epochs=1)
    entry = silentread.fit(runs[:3], runs[3:], config, metrics.score_by_run).history[1]
    assert entry["train_loss"] > 0.75 * math.log(60)
    assert entry["val_loss"] > 0.75 * math.log(60)


SEEDED = replace(TINY, transformer=True, shift_s=0.05)  # every source of chance


@pytest.fixture(scope="module")
def unbroken():
    """A fit, and its checkpoint after each epoch."""
    checkpoints = []
    return fit_tiny(planted(), SEEDED, on_epoch=checkpoints.append), checkpoints


def test_a_seed_fixes_a_fit(unbroken):
    first, _ = unbroken
    again = fit_tiny(planted(), SEEDED)
    assert again.history == first.history
    torch.testing.assert_close(again.model.state_dict(), first.model.state_dict(), atol=0, rtol=0)


def test_another_seed_gives_another_fit(unbroken):
    first, _ = unbroken
    assert fit_tiny(planted(), replace(SEEDED, seed=1)).history != first.history


def test_a_resumed_fit_ends_as_an_unbroken_one(unbroken):
    first, checkpoints = unbroken
    again = fit_tiny(planted(), SEEDED, resume=checkpoints[0])
    assert again.history == first.history
    torch.testing.assert_close(again.model.state_dict(), first.model.state_dict(), atol=0, rtol=0)


def test_a_fit_leaves_the_callers_random_state():
    before = torch.get_rng_state()
    fit_tiny(planted(), replace(SEEDED, epochs=1))
    assert torch.equal(torch.get_rng_state(), before)


def test_rejected_trials_never_reach_batchnorm():
    states = []
    for artefact_uv in (150, 1e6):
        runs = planted()
        for run in runs:
            run.eeg[:, 610:640] = artefact_uv
            run.targets[10] = artefact_uv
        states.append(fit_tiny(runs, replace(TINY, transformer=True, epochs=1)).model.state_dict())
    torch.testing.assert_close(*states, atol=0, rtol=0)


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
    train, val = silentread.split(runs, Config(fold=fold))

    def ten_grams(side):
        return {tuple(map(metrics.core, run.words[i : i + 10])) for run in side for i in range(51)}

    assert not ten_grams(train) & ten_grams(val)
    assert len(train) + len(val) == 20
    assert 3 <= len(val) <= 5


@pytest.fixture(scope="module")
def forty():
    """Runs by ten groups. The first twenty have an ISI of 0.1 s, and the rest have none."""
    return planted(40, isi_s=lambda r: 0.1 if r < 20 else 0.0, group=lambda r: str(r % 10))


def validating(runs, **changes):
    _, val = silentread.split(runs, Config(**changes))
    return names(val)


def test_five_equal_folds_hold_every_run(forty):
    folds = [validating(forty, fold=k) for k in range(1, 6)]
    assert set().union(*folds) == names(forty)
    assert {len(fold) for fold in folds} == {8}


def test_a_larger_fraction_only_adds_training_runs(forty):
    smaller = set()
    for tenths in range(1, 11):
        train, val = silentread.split(forty, Config(train_fraction=tenths / 10, seed=3))
        assert names(val) == validating(forty)
        assert names(train) > smaller
        assert len(train) == round(32 * tenths / 10)
        smaller = names(train)


def test_an_isi_subset_comes_after_the_split(forty):
    train, val = silentread.split(forty, Config(isi_s=0.0))
    assert names(val) == validating(forty) & names(forty[20:])
    assert names(train + val) == names(forty[20:])


def test_held_out_groups_are_unseen_in_training(forty):
    train, val = silentread.split(forty, Config(hold_out="group"))
    held_out = {run.group for run in val}
    assert len(held_out) == 2
    assert not held_out & {run.group for run in train}


def same_text(runs):
    return [replace(run, words=runs[0].words) for run in runs]


@given(st.lists(st.text("abc", min_size=1, max_size=8), min_size=2, max_size=2))
def test_two_short_texts_are_linked_or_not_whichever_comes_first(texts):
    forwards = silentread.linked_texts([*map(list, texts)])
    backwards = silentread.linked_texts([*map(list, reversed(texts))])
    assert len(set(forwards)) == len(set(backwards))


def test_copies_that_each_lost_30_percent_of_their_rows_are_linked():
    rng = np.random.default_rng(0)
    copies = [[word for word in text if rng.random() > 0.3] for text in passages() * 2]
    labels = silentread.linked_texts(copies)
    assert labels[:40] == labels[40:]
    assert len(set(labels)) == 40


def test_shuffles_of_a_small_vocabulary_are_not_linked():
    rng = np.random.default_rng(0)
    lists = [[f"w{k}" for k in rng.integers(20, size=300)] for _ in range(20)]
    assert len(set(silentread.linked_texts(lists))) == 20


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"hold_out": "group", "layer": 20}, "memorise"),
        ({"hold_out": "group", "transformer": True}, "memorise"),
        ({}, "cannot split"),
    ],
)
def test_a_split_that_would_leak_text_is_refused(forty, change, cause):
    assert refused(cause, silentread.split, same_text(forty), Config(**change))


@pytest.mark.parametrize(
    "change, cause", [({"hold_out": "group"}, "group column"), ({"isi_s": 0.0}, "isi column")]
)
def test_a_split_names_the_column_that_it_lacks(change, cause):
    assert refused(cause, silentread.split, planted(), Config(**change))


# §2.8 Scores


@pytest.mark.parametrize(
    "word, core",
    [
        ("“Horse,”", "horse"),
        ("DON’T", "don't"),
        ("_well-to-do_", "well-to-do"),
        ("…", ""),
        ("Straße.", "strasse"),
    ],
)
def test_a_core_word_has_no_case_and_no_outer_punctuation(word, core):
    assert metrics.core(word) == core


@pytest.mark.parametrize("word, core", [("हैं।", "हैं"), ("“ไม่”", "ไม่"), ("Cafe\u0301,", "café")])
def test_a_core_word_keeps_its_combining_marks(word, core):
    assert metrics.core(word) == core


def test_frequency_bins_are_thirds_of_the_words_by_their_count():
    _, target, words, run = three_runs()
    bins = frequency_bins(target, words, run)
    rare, mid, frequent = (Counter(cores(words[bins == b])) for b in range(3))
    assert len(rare) + len(mid) + len(frequent) == len(set(cores(words)))
    assert np.ptp([len(rare), len(mid), len(frequent)]) <= 1
    assert max(rare.values()) <= min(mid.values())
    assert max(mid.values()) <= min(frequent.values())


@pytest.mark.parametrize("regime", ["within_run", "overall"])
def test_headroom_is_the_gains_share_of_what_chance_leaves(regime):
    got = metrics.score(*three_runs())
    top10 = got[f"{regime}_top10"]
    chance = got[f"{regime}_chance"]
    assert got[f"{regime}_headroom"] == pytest.approx((top10 - chance) / (100 - chance))


def test_a_pools_distinct_words_are_counted():
    pred, target, words, run = three_runs()
    assert metrics.score(pred, target, words, run)["overall_words"] == len(set(cores(words)))


def test_the_context_independent_gain_is_what_context_leaves(topical):
    got = metrics.score(*topical)
    assert got["context_independent"] == pytest.approx(got["overall"] - got["context_tracking"])


@given(st.integers(0, 99), st.sampled_from([0.0, 1e-20, 1.0]), st.sampled_from([1.0, 14.3, 100.0]))
def test_a_constant_prediction_gains_nothing(seed, size, scale):
    words, run, target, rng = prose(2, 77, 67, seed)
    pred = np.tile(size * rng.normal(size=67), (len(run), 1))
    got = metrics.score(pred, target, words, run, scale)
    gains = [x for key, x in got.items() if not re.search("top10|chance|words|frequency_only", key)]
    assert np.abs(gains).max() < 1e-9


@pytest.mark.parametrize(
    "spoil, cause",
    [
        (lambda d: {"pred": np.where(d["run"][:, None], np.nan, d["pred"])}, "260 of 390 rows"),
        (lambda d: {"pred": d["pred"][:, :3]}, r"pred is \(390, 3\) but target \(390, 16\)"),
        (lambda d: {"words": d["words"][1:]}, r"words has shape \(389,\)"),
        (lambda d: {"words": d["run"]}, "words must be text"),
        (lambda d: {"words": np.resize([*"abcdefgh"], 390)}, "8 distinct words"),
        (lambda d: {"run": np.arange(390) // 5}, "at most 5 trials in a run"),
        (lambda d: {"scale": -1.0}, "positive"),
    ],
)
def test_score_names_bad_input(spoil, cause):
    good = dict(zip(("pred", "target", "words", "run"), three_runs(), strict=True))
    assert refused(cause, metrics.score, **good | spoil(good))


# §2.9 Position probes


def reader_of_position(signal_size):
    """A predictor that adds a positional part to each unmasked trial's EEG; then its trials.

    Targets drift along a run, and the predictor knows that drift. The EEG is noise, plus
    `signal_size` times the word.
    """
    words, run, vectors, rng = prose(40, 150)
    position = np.arange(len(run)) % 150
    drift = rng.normal(size=(150, 16)).cumsum(axis=0)[position] / 6
    eeg = signal_size * vectors + 0.5 * rng.normal(size=vectors.shape)

    def predict(masked):
        return drift + np.where(masked[:, None], 0, eeg)

    return predict, vectors + drift, words, run


def probed(signal_size):
    """The probes of `reader_of_position`, with the within-run gain that it would report."""
    predict, *trials = reader_of_position(signal_size)
    unmasked = predict(np.zeros(6000, bool))
    got = metrics.probes(predict, *trials)
    got["within_run"] = metrics.score_by_run(unmasked, *trials)["within_run"]
    shown = ("within_run", "position_only", "position_corrected")
    print(f"signal {signal_size}:", {key: round(got[key], 2) for key in shown})
    return got


def test_position_alone_is_caught():
    got = probed(signal_size=0)
    assert got["within_run"] > 2  # the primary metric is fooled
    assert got["position_only_low"] > 2
    assert got["position_corrected_low"] < 0
    assert got["dispersion"] > 0.01


def test_a_word_signal_survives_the_correction_for_position():
    got = probed(signal_size=0.25)
    assert got["position_only_low"] > 2
    assert got["position_corrected_low"] > 2


def test_each_probe_term_equals_its_own_loop():
    words, run, vectors, rng = prose(2, 64)
    position = np.arange(128) % 64
    drift = rng.normal(size=(64, 16))[position]
    eeg = vectors + rng.normal(size=vectors.shape)
    # The words 1 and 16 back colour a target. The paper's groups mask the second with the trial.
    earlier = np.eye(128, k=-1) + np.eye(128, k=-16)
    earlier *= run[:, None] == run
    target = drift + earlier @ vectors + 2 * vectors

    def predict(masked):
        seen = np.where(masked[:, None], 0, eeg)
        return drift + earlier @ seen + 2 * seen

    def gain(pred):
        return rotation_gains(pred, target, words, run).mean()

    adjacent = np.eye(128, k=-1) * earlier
    position_only = gain(drift)
    grouped = gain(drift + adjacent @ eeg)
    exact = gain(drift + earlier @ eeg)
    full = gain(drift + earlier @ eeg + 2 * eeg)
    expected = {
        "position_only": position_only,
        "position_corrected": full - position_only,
        "preceding_eeg": grouped - position_only,
        "current_trial": full - grouped,
        "preceding_eeg_exact": exact - position_only,
        "current_trial_exact": full - exact,
    }
    got = metrics.probes(predict, target, words, run, leave_one_out=drift + earlier @ eeg)
    assert len({0, position_only, grouped, exact, full}) == 5  # or a mix-up would not show
    assert {key: got[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize("transformer", [False, True])
def test_leave_one_out_equals_a_masked_pass_per_position(transformer):
    config = replace(TINY, transformer=transformer)
    model = perturbed(config)
    got = silentread.Evaluation(model, uneven_runs(), config).leave_one_out()
    expected = one_pass_per_group(model, uneven_runs(), config, groups=45)
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=0)


def test_the_papers_groups_count_excluded_words_as_positions():
    config = replace(TINY, transformer=True)
    model = perturbed(config)
    out = silentread.Evaluation(model, uneven_runs(), config)
    got = metrics.grouped_leave_one_out(out.predict, out.position)
    expected = one_pass_per_group(model, uneven_runs(), config, groups=16)
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=0)


def probes_of(model, config):
    out = silentread.Evaluation(model, uneven_runs(), config)
    trials = out.target, out.words, out.run, out.scale
    return metrics.probes(out.predict, *trials, position=out.position)


def test_dispersion_is_the_masked_predictions_distance_from_their_centroid():
    config = replace(TINY, transformer=True)
    model = perturbed(config)
    blind = one_pass_per_group(model, uneven_runs(), config, groups=1)
    expected = 1 - F.cosine_similarity(blind, blind.mean(0)).mean().item()
    assert probes_of(model, config)["dispersion"] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("key", ["position_only", "preceding_eeg", "dispersion"])
def test_without_the_transformer_only_the_current_trial_counts(key):
    assert probes_of(perturbed(TINY), TINY)[key] == pytest.approx(0, abs=1e-9)


# Beyond the paper: intervals


def test_where_clusters_differ_the_interval_is_a_t_interval_over_them():
    rng = np.random.default_rng(0)
    cluster = np.arange(600) // 100
    x = rng.normal(size=6)[cluster] + rng.normal(size=600)
    expected = scipy.stats.ttest_1samp(x.reshape(6, -1).mean(axis=1), 0).confidence_interval()
    (got,) = metrics.interval(x[None], cluster, text=np.arange(600))
    assert got.named("x")["x_low"] == pytest.approx(expected.low)
    assert got.named("x")["x_high"] == pytest.approx(expected.high)


def test_ten_readers_with_the_same_values_are_no_more_evidence_than_one():
    x = np.random.default_rng(0).normal(size=100)
    reader, text = np.divmod(np.arange(1000), 100)
    (got,) = metrics.interval(np.tile(x, (1, 10)), reader, text)
    assert got.error == pytest.approx(scipy.stats.sem(x))


def test_groups_change_the_interval_and_not_the_gain():
    pred, target, words, run = three_runs()
    by_run = metrics.score(pred, target, words, run)
    by_group = metrics.score(pred, target, words, run % 2, group=run // 2)
    assert by_group["within_run"] == by_run["within_run"]
    assert by_group["within_run_low"] != by_run["within_run_low"]


def test_intervals_cover_a_true_zero():
    covered = Counter()
    for seed in range(200):  # predictions and targets both differ by run, but independently
        words, run, target, rng = prose(8, 32, 8, seed)
        pred = rng.normal(size=target.shape) + 0.5 * rng.normal(size=(8, 8))[run]
        target = target + 0.5 * rng.normal(size=(8, 8))[run]
        got = metrics.score(pred, target, words, run, seed=seed)
        for key in ("within_run", "overall"):
            covered[key] += got[f"{key}_low"] <= 0 <= got[f"{key}_high"]
    print("coverage", {key: count / 200 for key, count in covered.items()})
    assert 0.9 <= covered["within_run"] / 200 <= 0.99
    assert 0.9 <= covered["overall"] / 200 <= 0.99


# Beyond the paper: what frequency, length and the passage alone would earn


def test_the_no_eeg_guess_names_each_runs_ten_commonest_words():
    pred, target, words, run = three_runs()
    commonest = [Counter(cores(words[run == r])).most_common(10) for r in range(3)]
    named = sum(count for top in commonest for _, count in top)
    got = metrics.score(pred, target, words, run)
    assert got["frequency_only"] == pytest.approx(100 * named / 390)


def impostor(kind, seed):
    """Predictions that know one thing alone, over 40 runs; then targets, words and runs."""
    words, run, target, rng = prose(40, seed=seed)
    noisy = rng.normal(size=target.shape)
    if kind == "noise":
        return noisy, target, words, run
    if kind == "identity":
        return target + 5 * noisy, target, words, run
    if kind == "passage":
        topic = rng.normal(size=(40, 16))[run]
        return topic + noisy, target + topic, words, run

    length = scipy.stats.zscore(np.log1p(np.char.str_len(words)))[:, None]
    axis = rng.normal(size=(1, 16))
    sensed = length + rng.normal(size=length.shape)
    return sensed @ axis + noisy, target + length @ axis, words, run


MIXED = ["overall", "context_tracking"]


@pytest.mark.parametrize(
    "kind, gains, zeros",
    [
        ("identity", ["within_run"], []),
        ("length", ["within_run"], []),  # which is why study/ adds a ladder
        ("passage", MIXED, ["within_run", "context_independent"]),
        ("noise", [], ["within_run", *MIXED, "context_independent"]),
    ],
)
def test_each_gain_rewards_what_it_should(kind, gains, zeros):
    def scores(seed):
        if "overall" in gains + zeros:
            return metrics.score(*impostor(kind, seed))
        return metrics.score_by_run(*impostor(kind, seed))  # cheaper

    draws = [scores(seed) for seed in range(3)]  # 72,000 trials, so 0.5 pp is over 3 SE
    mean = {key: float(np.mean([draw[key] for draw in draws])) for key in gains + zeros}
    print(kind, {key: round(value, 2) for key, value in mean.items()})
    for key in gains:
        assert mean[key] > 2, key
    for key in zeros:
        assert abs(mean[key]) < 0.5, key


# The files stand alone


@pytest.mark.parametrize("name", METHOD_FILES)
def test_no_method_file_imports_another(name):
    source = (HERE / f"{name}.py").read_text("utf-8")
    imported = set(re.findall(r"^\s*(?:from|import) (\w+)", source, re.MULTILINE))
    assert not imported & {*METHOD_FILES, "study"}


def test_importing_the_method_files_changes_no_setting():
    code = """
import os, signal, torch

def state():
    return (
        dict(os.environ), signal.getsignal(signal.SIGINT), torch.get_num_threads(),
        torch.get_default_dtype(), torch.is_grad_enabled(), torch.get_float32_matmul_precision(),
        torch.initial_seed(),
    )

before = state()
import dsi24, eval, llama_embed, silentread
assert state() == before
"""
    subprocess.run([sys.executable, "-c", code], cwd=HERE, check=True)
