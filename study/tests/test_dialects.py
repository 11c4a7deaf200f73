"""DSI-Streamer's exports and language models' files, as they vary and as they get damaged."""

import itertools
import json
import re
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import dsi24
import llama_embed
from test_silentread import AWKWARD, SHARED, export, noise, real, refused, write

# The CSV export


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
    eeg = noise(700)
    trigger = np.arange(700) // 50 % 2 * 4
    lines = CSV_FORMS[form](export(eeg, rate, trigger))
    got = dsi24.read_csv(write(tmp_path / "a.csv", lines))
    assert got.rate == rate
    assert got.channels == dsi24.CHANNELS
    assert not got.lost.any()
    np.testing.assert_allclose(got.eeg, eeg, atol=1e-9)
    np.testing.assert_array_equal(got.trigger, trigger)


def through_a_spreadsheet(lines):
    """Each half of a number with a decimal comma is read as a whole number, and written back."""
    rows = [decimal_commas(line).split(",") for line in lines[5:]]
    return [*lines[:5], *(",".join(str(int(cell or 0)) for cell in row) for row in rows)]


def with_cell(lines, text):
    """The fifth sample's first channel replaced."""
    return [*lines[:9], re.sub(",[^,]*", f",{text}", lines[9], count=1), *lines[10:]]


def with_short_row(lines):
    lines = [decimal_commas(line) for line in lines]
    return [*lines[:9], lines[9][:30], *lines[10:]]


def with_two_hours_lost(lines):
    time_s, rest = lines[-1].split(",", 1)
    return [*lines[:-1], f"{float(time_s) + 256 * 30:.4f},{rest}"]


CSV_FAULTS = {
    "spreadsheet": through_a_spreadsheet,
    "sorted": lambda ls: [*ls[:5], *reversed(ls[5:])],
    "repeated": lambda ls: [*ls, ls[-1]],
    "300 Hz": lambda ls: [x.replace("=,600", "=,300") for x in ls],
    "unit is mV": lambda ls: [x.replace("uV", "mV") for x in ls],
    "lacks the channels O1": lambda ls: [x.replace("O1", "X9") for x in ls],
    "two columns are named O1": lambda ls: [x.replace("X1", "O1") for x in ls],
    "ear clips": lambda ls: [x.replace("A1", "X9") for x in ls],
    "row 5 has NaN": lambda ls: with_cell(ls, "nan"),
    "could not convert string 'loose'": lambda ls: with_cell(ls, "loose"),
    "cut short": with_short_row,
    "split at decimal commas": lambda ls: [*map(decimal_commas, [*ls[:9], "pause", *ls[9:]])],
    "cannot be split into cells": lambda ls: [*ls[:6], ls[6] + "x" * 200_000, *ls[7:]],
    "skips more than 3600 s": with_two_hours_lost,
    "column names": lambda ls: ls[5:],
    "no samples": lambda ls: ls[:5],
}


@pytest.mark.parametrize("cause", CSV_FAULTS)
def test_an_export_that_cannot_be_read_correctly_is_refused(tmp_path, cause):
    lines = CSV_FAULTS[cause](export(noise(700), 600))
    assert refused(f"a.csv: .*{cause}", dsi24.read_csv, write(tmp_path / "a.csv", lines))


@given(
    st.lists(
        st.tuples(st.integers(2, 900), st.sampled_from([1, 2, 255, 256, 257, 512])), max_size=2
    ),
    st.sampled_from([300, 600]),
    st.sampled_from(["tabs", "decimal commas", "quoted"]),
)
def test_lost_samples_leave_the_rest_in_place(tmp_path_factory, gaps, rate, form):
    eeg = noise(1500)
    lost = np.zeros(1500, bool)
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
    assert got.eeg.shape == (19, samples)
    assert got.rate == 300
    assert not got.lost.any()
    rows = [got.channels.index(channel) for channel in ("Fp1", "Cz", "Pz", "O2")]
    np.testing.assert_allclose(got.eeg[rows, 0], first, atol=1e-6)


@real
@pytest.mark.parametrize(
    "name, cause",
    [
        ("dsi24_v60_botched_comma_repair", "28 fields under 31"),
        ("dsi7_v119_raw", "lacks the channels Fp1, Fp2, F7"),
    ],
)
def test_real_exports_that_cannot_be_read_are_refused(name, cause):
    assert refused(cause, dsi24.read_csv, SHARED / f"dsi24/{name}.csv")


# A language model


def resaved(llama, folder, rename):
    """The model in one file, with its weights under other names."""
    weights = {}
    for shard in llama.glob("*.safetensors"):
        weights |= {rename(name): weight for name, weight in load_file(shard).items()}
    shutil.copytree(llama, folder, ignore=shutil.ignore_patterns("model*"))
    save_file(weights, folder / "model.safetensors")
    return folder


def as_head(name):
    return name.replace("model.embed_tokens", "lm_head")


@pytest.mark.parametrize("rename", [lambda name: name.removeprefix("model."), as_head])
def test_a_checkpoint_may_lack_its_prefix_or_hold_only_the_tied_head(llama, tmp_path, rename):
    got = llama_embed.embed([AWKWARD], resaved(llama, tmp_path / "model", rename))
    torch.testing.assert_close(got, llama_embed.embed([AWKWARD], llama))


def test_a_head_that_is_not_tied_is_not_taken_for_the_embeddings(llama, tmp_path):
    folder = resaved(llama, tmp_path / "model", as_head)
    config = json.loads((llama / "config.json").read_text())
    write(folder / "config.json", [json.dumps(config | {"tie_word_embeddings": False})])
    assert refused("no file for model.embed_tokens", llama_embed.embed, [AWKWARD], folder)


@pytest.mark.parametrize(
    "error, cause",
    [
        (OSError(28, "No space left on device"), "cannot save model.safetensors.*free some space"),
        (Exception("peer closed connection"), "download of model.safetensors from org/a broke off"),
    ],
)
def test_a_failed_download_names_its_true_cause(llama, monkeypatch, error, cause):
    def download(model, name):
        if name == "model.safetensors":
            raise error
        return llama / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert refused(cause, llama_embed.embed, [AWKWARD], "org/a")


def test_a_gated_model_says_how_to_get_it(monkeypatch):
    from huggingface_hub.errors import GatedRepoError

    def download(model, name):
        raise GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert refused("accept its licence", llama_embed.embed, [AWKWARD], "org/gated")


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"model_type": "qwen2"}, "model_type"),
        ({"attention_bias": True}, "attention_bias"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_type"),
        ({"num_hidden_layers": 16}, "no layer 20; choose one from 0 to 16"),
        ({"max_position_embeddings": 8}, "takes 8; split the run"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "lacks factor"),
        ({"rope_parameters": "llama3"}, "RoPE settings"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"head_dim": "32"}, "head_dim is '32'"),
        ({"head_dim": 16}, "lack the sizes"),
        ({"bos_token_id": 1500}, "past its 1500 embeddings"),
    ],
)
def test_unsupported_and_incomplete_configs_are_refused(llama, tmp_path, change, cause):
    folder = shutil.copytree(llama, tmp_path / "model")
    config = json.loads((llama / "config.json").read_text())
    write(folder / "config.json", [json.dumps(config | change)])
    assert refused(cause, llama_embed.embed, [AWKWARD], folder)


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("config.json", b'{"model_type": "lla', "config.json is damaged"),
        ("config.json", b"\x80\x81", "config.json is damaged"),
        ("config.json", b"[]", "config.json is damaged"),
        ("tokenizer.json", b"{}", "tokenizer.json is damaged"),
        ("model.safetensors.index.json", b"", "index.json is damaged"),
        ("model.safetensors.index.json", b"{}", "no weight_map"),
        (
            "model.safetensors.index.json",
            b'{"weight_map": {"a": "b"}}',
            "no file for model.embed_tokens",
        ),
        ("model-00002-of-00007.safetensors", b"half", "cannot read the weights in .*00002"),
    ],
)
def test_a_damaged_model_file_is_named(llama, tmp_path, name, content, cause):
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / name).write_bytes(content)
    assert refused(cause, llama_embed.embed, [AWKWARD], folder)


@pytest.mark.parametrize("run", ["a string", [], ["a", 1]])
def test_a_run_must_be_a_list_of_words(llama, run):
    assert refused("list of one or more words", llama_embed.embed, [run], llama)
