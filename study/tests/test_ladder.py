"""The ladder, against a literal loop, look-alikes, nulls and planted signals."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import eval as metrics
from study.bench import madeup
from study.bench.madeup import Text, ladder_of
from study.data.shown import Shown
from study.evidence import ladder
from study.evidence.ladder import RUNGS, verdict
from study.tests.helpers import prose


@pytest.fixture(scope="module")
def corpus():
    """Targets that follow length, as a language model's do, and differ from word to word."""
    words, run, target, rng = prose(50)
    return Text(words, target + np.outer(np.log(np.char.str_len(words)), rng.normal(size=16)), run)


def by_all_pairs(p, t):
    matches = np.array([[a @ b for b in t] for a in p])
    return matches.diagonal().mean() / math.sqrt((matches**2).mean())


def test_every_rung_equals_a_loop_over_all_pairs_of_least_squares_residuals(corpus):
    rng = np.random.default_rng(0)
    words, target, run, _ = madeup.excerpt(corpus, 2, 170, rng)
    pred = madeup.with_noise(target, rng, 3)
    got = ladder.ladder(pred, target, words, run)
    block = np.arange(340) % 170 // 20 + 100 * run
    blocks = block[:, None] == np.unique(block)
    shown = Shown.of(words, run)
    distinct = len(set(metrics.phrases(words, run)))
    nuisances = ladder.nuisances(
        shown, ladder._regressors(shown, target, 1, distinct, False), distinct
    )
    columns = [np.c_[blocks, nuisances.regressors[:, : len(x)]] for x in nuisances.inverses]
    for key, x in zip(RUNGS, [run[:, None] == [0, 1], blocks, *columns], strict=True):
        p, t = (y - x @ np.linalg.lstsq(x.astype(float), y, 1e-5)[0] for y in (pred, target))
        assert got[key] == pytest.approx(by_all_pairs(p, t), rel=1e-5)


@given(st.floats(1e-6, 1e6), st.floats(-100, 100))
def test_scaling_or_shifting_the_predictions_changes_nothing(corpus, scale, shift):
    rng = np.random.default_rng(0)
    text = madeup.one_run(corpus, rng)
    pred = madeup.with_noise(text.target, rng, 5)
    moved = scale * (pred + shift * rng.normal(size=16))
    assert ladder_of(moved, text) == pytest.approx(ladder_of(pred, text), rel=1e-6)


def test_interleaved_runs_give_the_ladder_of_consecutive_ones(corpus):
    rng = np.random.default_rng(0)
    text = madeup.excerpt(corpus, 2, 300, rng)
    pred = madeup.with_noise(text.target, rng, 5)
    mixed = np.arange(600).reshape(2, 300).T.ravel()
    interleaved = Text(text.words[mixed], text.target[mixed], text.run[mixed])
    assert ladder_of(pred[mixed], interleaved) == pytest.approx(ladder_of(pred, text))


@pytest.mark.parametrize("name", madeup.LOOK_ALIKES)
def test_a_look_alike_is_seldom_called_word(corpus, name):
    """At the allowed 4%, three of ten would happen once in 160 tries."""
    assert [madeup.verdict_on(name, corpus, seed) for seed in range(10)].count("word") < 3


@pytest.mark.parametrize("design", [madeup.one_run, madeup.many_runs, madeup.shared_text])
def test_a_word_decoder_is_called_word(corpus, design):
    rng = np.random.default_rng(0)
    text = design(corpus, rng)
    assert verdict(ladder_of(madeup.with_noise(text.target, rng, 8), text)) == "word"


def test_length_without_noise_leaves_exactly_nothing_beyond_length(corpus):
    text = madeup.many_runs(corpus, np.random.default_rng(0))
    scores = ladder_of(
        madeup.regress([np.log1p(madeup.lengths(text))], text, np.random.default_rng(0), 0), text
    )
    assert verdict(scores) == "length"
    assert scores["dprime_beyond_length"] == 0


def test_a_constant_prediction_shows_nothing(corpus):
    text = madeup.one_run(corpus, np.random.default_rng(0))
    scores = ladder_of(np.full(text.target.shape, 0.1), text)
    assert {scores[f"{key}_high"] for key in RUNGS} == {0}


def test_too_few_trials_give_no_value(corpus):
    text = madeup.excerpt(corpus, 1, 12, np.random.default_rng(0))
    assert math.isnan(ladder_of(text.target, text)["dprime_beyond_neighbours"])


def neighbour_with_its_own_target(corpus, offset):
    """Every fourth word is a trial, and each one's target holds some of an excluded neighbour's."""
    rng = np.random.default_rng(0)
    words, target, run, _ = madeup.many_runs(corpus, rng)
    target = target[:, :8]  # so few components that a neighbour's can all be taken away
    is_trial = np.arange(len(words)) % 4 == 1
    beside = np.roll(target, -offset, 0)
    target = np.where(is_trial[:, None], target + beside, target)
    return madeup.with_noise(beside, rng)[is_trial], target, words, run, is_trial


@pytest.mark.parametrize("offset, later_words", [(-1, 1), (1, 1), (2, 2)])
def test_an_excluded_word_is_still_a_neighbour(corpus, offset, later_words):
    pred, target, words, run, is_trial = neighbour_with_its_own_target(corpus, offset)
    rows = pred, target[is_trial], words[is_trial], run[is_trial]
    told = ladder.ladder(pred, target, words, run, is_trial=is_trial, later_words=later_words)
    assert ladder.ladder(*rows)["dprime_beyond_length"] > 1
    assert told["dprime_beyond_length"] < told["dprime"] / 10


def test_pooling_folds_doubles_the_variance(corpus):
    rng = np.random.default_rng(0)
    text = madeup.many_runs(corpus, rng)
    shown = Shown.of(text.words, text.run)
    terms = ladder.terms(madeup.noise(text, rng)[:, None], text.target, shown)
    (whole,) = ladder.summaries(terms)
    (pooled,) = ladder.summaries(ladder.pool([terms.of(text.run < 5), terms.of(text.run >= 5)]))
    assert pooled["dprime"] == pytest.approx(whole["dprime"])
    half = whole["dprime_high"] - whole["dprime"]
    assert pooled["dprime_high"] - pooled["dprime"] == pytest.approx(math.sqrt(2) * half)


def test_the_papers_gain_allows_for_people_who_read_the_same_text(corpus):
    """Everyone has the same noise, so there is only one sample of the text."""
    above = 0
    for seed in range(40):
        rng = np.random.default_rng(seed)
        text = madeup.excerpt(corpus, 1, 150, rng).read_by(8)
        pred = madeup.with_noise(np.tile(rng.normal(size=(150, 16)), (8, 1)), rng, 0.3)
        above += metrics.score(pred, *text[1::-1], text.run, group=text.group)["within_run_low"] > 0
    assert above / 40 < 0.1


def rungs(*values, prefix=""):
    return {
        prefix + key + end: value + change
        for key, value in zip(RUNGS, values, strict=True)
        for end, change in (("", 0), ("_low", -0.02))
    }


@pytest.mark.parametrize(
    "scores, expected",
    [
        (rungs(1, 1, 1, 0.3), "word"),
        (rungs(1, 1, 1, 0.06), "length"),  # above zero, but not above 5% of the rung before
        (rungs(1, 0, 1, 1), "context"),  # a rung needs all above it
        (rungs(1, 1, math.nan, math.nan), "context"),
        (rungs(0, 1, 1, 1) | {"overall_low": 1, "context_tracking_low": 1}, "passage"),
        (rungs(0, 1, 1, 1) | {"overall_low": 1, "context_tracking_low": -1}, "nothing"),
        (rungs(1, 1, 1, 1) | rungs(1, 1, 1, 1, prefix="own_"), "word"),
        (rungs(1, 1, 1, 1) | rungs(1, 1, 1, 0, prefix="own_"), "length"),
        (rungs(1, 1, 1, 1) | rungs(0, 0, 0, 0, prefix="own_"), "context"),
    ],
)
def test_the_verdict_is_the_lowest_rung_of_an_unbroken_chain(scores, expected):
    assert verdict(scores) == expected
