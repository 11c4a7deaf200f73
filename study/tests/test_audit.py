"""Any decoder's predictions to a verdict."""

import json

import numpy as np
import pytest
import torch

import llama_embed
import study
from study.data import simulate
from study.decoders import machine
from study.tests.helpers import PASSAGES, SMOL, prose, run_cli
from test_silentread import impostor, real


@pytest.mark.parametrize(
    "kind, verdict",
    [("identity", "word"), ("length", "length"), ("passage", "passage"), ("noise", "nothing")],
)
def test_audit_names_what_the_numbers_support(kind, verdict):
    found = []
    for seed in range(3):  # an interval misses its zero now and then
        pred, target, words, run = (x[:6000] for x in impostor(kind, seed))
        found.append(study.audit(5 + pred / 100, target + 5, words, run)["verdict"])
    assert found.count(verdict) >= 2


@real
def test_audit_of_ridge_decoders_with_real_contextual_targets():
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
            found.append(
                study.audit(
                    pred=x[held] @ weights + mean,
                    target=y[held],
                    words=words[held],
                    run=run[held],
                )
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
        assert status == 1
        assert cause in err
        assert err.count("\n") == 1
    np.savez(path, **good | {"run": 0 * run})
    got = json.loads(run_cli(capsys, "audit", path, "--json")[1])
    assert got["within_run"] > 50
    assert got["within_run_low"] is got["context_tracking"] is None
    assert got["centred"]


def test_audit_refuses_a_temperature_given_as_the_scale():
    words, run, target, _ = prose(2, 100)
    with pytest.raises(ValueError, match="looks like a temperature; give its inverse, 14.29"):
        study.audit(target, target, words, run, scale=0.07)


def test_the_ladder_does_not_depend_on_the_scale_as_the_gain_does():
    pred, target, words, run = (x[:3000] for x in impostor("identity", 0))
    cold, hot = (study.audit(pred, target, words, run, scale=scale) for scale in (1, 30))
    assert cold["dprime"] == hot["dprime"]
    assert hot["within_run"] > 2 * cold["within_run"]


def test_a_misspelt_array_is_refused_and_not_ignored():
    words, run, target, _ = prose(2, 100)
    with pytest.raises(ValueError, match="no array folds"):
        study.audit(target, target, words, run, folds=run)


def test_shuffled_folds_keep_their_true_neighbours():
    """Each target holds some of the previous word's, which is all that the predictions know."""
    words, run, own, rng = prose(20, dim=4)
    before = np.roll(own, 1, axis=0)
    pred = np.roll(own + before / 2, 1, axis=0) + rng.normal(size=own.shape)
    fold = rng.integers(5, size=len(run))
    assert study.audit(pred, own + before / 2, words, run, fold=fold)["verdict"] == "context"


def test_previous_puts_dropped_words_back_as_neighbours():
    words, run, target, rng = prose(10)
    before = np.roll(words, 1)
    pred = np.outer(np.log(np.char.str_len(before)), rng.normal(size=16))
    rows = [x[1::2] for x in (pred + rng.normal(size=pred.shape), target + pred, words, run)]
    assert study.audit(*rows)["verdict"] == "word"
    assert study.audit(*rows, previous=before[1::2])["verdict"] == "context"
