"""Designs that labs run: what the ladder sees of them, what kind of knowledge, and the families."""

import math
import shlex
from dataclasses import replace

import numpy as np
import pytest

import eval as metrics
import study
from study.bench import designs, madeup
from study.bench.designs import SENTENCES, VOCABULARY, record, since
from study.data import simulate
from study.data.shown import Shown
from study.evidence import audit, ladder
from study.evidence.ladder import RUNGS
from study.report import describe
from study.tests.helpers import prose, run_cli


def audited(known, words, rng, word_code=0.0, **more):
    """Targets are a random code for each word, plus what the predictions know."""
    known = np.reshape(known, (len(words), -1)).astype(float)
    known = (known - known.mean(0)) / known.std(0) @ rng.normal(size=(known.shape[1], 8))
    word = metrics.codes([*map(metrics.core, words)])
    code = rng.normal(size=(word.max() + 1, 8))[word]
    pred = madeup.with_noise(known + word_code * code, rng)
    return study.audit(pred, known + code, words, np.arange(len(words)) // 600, **more)


def onsets(interval_s):
    return np.cumsum(interval_s) - interval_s


BARE = np.array([metrics.core(word) for words in SENTENCES for word in words])
ENDS = np.array([i == len(words) - 1 for words in SENTENCES for i in range(len(words))])


@pytest.mark.parametrize("known", [since(ENDS) == 0, since(ENDS) == 2, ENDS, np.roll(ENDS, -1)])
def test_a_place_that_only_pauses_tell_is_context(known):
    rng = np.random.default_rng(0)
    assert audited(known, BARE, rng)["verdict"] == "word"
    assert audited(known, BARE, rng, onset=onsets(0.5 + 2 * ENDS))["verdict"] == "context"


def test_the_time_since_a_break_in_punctuated_text_is_context():
    words, _, _, rng = prose(6)
    pause = np.arange(len(words)) % 37 == 36
    found = audited(np.exp(-since(pause) / 3), words, rng, onset=onsets(0.5 + 5 * pause))
    assert found["verdict"] == "context"


def test_the_place_since_a_comma_is_context():
    words, _, _, rng = prose(6)
    closes = np.array([not word[-1].isalnum() for word in words])
    assert audited(since(closes) == 1, words, rng)["verdict"] == "context"


@pytest.mark.parametrize("step, verdict", [(0, "length"), (1, "context")])
def test_an_interval_is_the_words_length_and_the_next_words_context(step, verdict):
    words, _, _, rng = prose(6)
    interval_s = rng.choice([0.3, 0.4, 0.5], len(words))
    known = np.roll(interval_s, step) == 0.4
    assert audited(known, words, rng, onset=onsets(interval_s))["verdict"] == verdict


@pytest.mark.parametrize("form", [str.upper, str.capitalize, "{},".format, "“{}".format])
def test_a_capital_or_a_mark_is_length(form):
    rng = np.random.default_rng(0)
    known = rng.random(len(BARE)) < 0.3
    words = np.where(known, [*map(form, BARE)], BARE)
    assert audited(known, words, rng)["verdict"] == "length"


@pytest.mark.parametrize("size", [3, 12, 48])
def test_blocks_of_one_category_leave_the_lower_rungs_untested(size):
    rng = np.random.default_rng(0)
    category = np.arange(2400) // size % 2
    words = np.array(VOCABULARY)[30 * category + rng.integers(30, size=2400)]
    found = audited(category, words, rng)
    assert found["verdict"] == "context"
    assert found["dprime_beyond_neighbours"] is None


def test_a_word_code_is_word_whatever_else_is_known():
    rng = np.random.default_rng(0)
    found = audited(ENDS, BARE, rng, word_code=0.5, onset=onsets(0.5 + 2 * ENDS))
    assert found["verdict"] == "word"


def test_the_previous_words_embedding_is_context_though_the_decoders_space_lacks_it():
    words, run, embedding, rng = prose(4, dim=8)
    known = np.roll(embedding, 1, axis=0)
    target = known @ rng.normal(size=(8, 4)) + 3 * rng.normal(size=(len(words), 4))
    pred = madeup.with_noise(known @ np.linalg.lstsq(known, target)[0], rng)[:, None]
    blind = Shown.of(words, run)
    verdicts = [
        ladder.verdict(ladder.summaries(ladder.terms(pred, target, shown))[0])
        for shown in (blind, replace(blind, embedding=embedding))
    ]
    assert verdicts == ["word", "context"]


def test_shuffled_folds_keep_the_true_neighbours():
    words, run, target, rng = prose(10, dim=8)
    target = target + np.roll(target, 1, axis=0) * (np.arange(len(words)) % 2)[:, None] / 5
    pred = madeup.with_noise(np.roll(target, 1, axis=0), rng)
    found = study.audit(pred, target, words, run, fold=rng.integers(5, size=len(words)))
    assert found["verdict"] == "context"


# What kind of knowledge


@pytest.mark.parametrize("levels", [lambda x: x, lambda x: np.where(x > 0, "high", "")])
def test_a_named_column_takes_away_what_it_explains(levels):
    words, _, code, rng = prose(8, dim=1)
    found = audited(np.tanh(9 * code), words, rng, beyond=levels(code))
    assert found["dprime_beyond_length"] > 0.4
    assert found["dprime_beyond_columns"] < found["dprime_beyond_length"] / 10


def test_new_words_tell_a_shared_geometry_from_letters_and_from_a_trained_code():
    words, run, geometry, rng = prose(20, dim=8)
    cores = [*map(metrics.core, words)]
    letters = rng.normal(size=(256, 8))
    spelling = np.array([letters[list(word.encode())].sum(0) for word in cores]) / 3
    is_new = ~np.isin(cores, np.array(cores)[run < 10])
    knowledge = geometry, spelling, geometry * ~is_new[:, None]
    shown = []
    for known in knowledge:
        pred = madeup.with_noise(known, rng)
        found = study.audit(pred, geometry + spelling, words, run, is_new=is_new)
        assert found["verdict"] == "word"
        shown.append(found["dprime_new_words_low"] > 0)
    assert shown == [True, False, False]


# Intervals and families


def ladder_for(strengths, trials=600):
    words, run, target, rng = prose(len(strengths), trials)
    pred = np.array(strengths)[run, None] * target + rng.normal(size=target.shape)
    return study.audit(pred, target, words, run, group=run)


def half(scores, key):
    return scores[f"{key}_high"] - scores[key]


def test_one_responder_is_word_in_these_recordings_and_not_in_people():
    seven, eight = (ladder_for([0.5] + [0] * others) for others in (6, 7))
    assert seven["verdict"] == eight["verdict"] == "word"
    assert half(eight, "dprime") == pytest.approx(half(seven, "dprime"), rel=0.3)
    assert eight["people_dprime_low"] < 0


def test_a_person_with_150_trials_gets_a_usable_interval():
    found = ladder_for([0.5], trials=150)
    assert found["verdict"] == "word"
    assert found["people_dprime"] is None


def test_a_family_is_corrected_by_holms_method():
    """Of five, the smallest p must be under 0.025 / 5, the next under 0.025 / 4, and so on."""
    family = [
        {key + end: x for key in RUNGS for end, x in (("", 1), ("_low", 0.5), ("_p", p))}
        for p in (0.011, 0.004, math.nan, 0.006, 0.010)
    ]
    verdicts = [scores["verdict"] for scores in audit.judged_together(family)]
    assert verdicts == ["nothing", "word", "nothing", "word", "nothing"]


# From the files to the answer


def codes_of(words):
    return np.array([simulate.identity(word)[:3] for word in words])


@pytest.fixture(scope="module")
def lists(tmp_path_factory, llama):
    """One recording each, of shuffled words. Two people respond, each at their own channels."""
    folder = tmp_path_factory.mktemp("lists")
    rng = np.random.default_rng(0)
    for person, first in ((1, 0), (2, 3), (10, 0)):
        words = rng.choice(VOCABULARY[:30], 900).tolist()
        response = np.pad(6 * codes_of(words) * (person < 10), ((0, 0), (first, 0)))
        kind = ["filler" if i % 3 == 0 else "test's" for i in range(900)]
        record(folder / f"data/sub-{person}", words, np.full(900, 0.6), response, rng, kind=kind)
    return folder / "out", designs.analyse(folder, llm=llama, where="kind=test's")


def test_one_list_each_is_split_into_stretches_and_nobody_is_held_out(lists):
    assert lists[1]["held_out"] == "stretch"
    assert lists[1]["verdict"] == "word"


def test_people_come_in_counting_order_and_a_weak_one_is_no_finding(lists):
    out, found = lists
    rows = [line for line in (out / "report.md").read_text("utf-8").split("\n") if "| sub" in line]
    assert list(found["people"]) == ["sub-1", "sub-2", "sub-10"]
    assert [row.split("|")[2].strip() for row in rows] == ["word", "word", "no word shown"]


def test_an_answer_on_trained_words_says_so(lists):
    out, found = lists
    assert found["new_words_share"] == 0
    assert "trained words being told apart" in (out / "report.md").read_text("utf-8")


def test_the_hours_count_only_the_rows_that_where_keeps(lists):
    assert lists[1]["hours"] == pytest.approx(3 * 600 * 0.6 / 3600, rel=0.01)


def test_the_command_in_the_methods_gives_the_same_analysis(lists, capsys):
    """With any other options, the folder would be refused."""
    out, _ = lists
    page = (out / "report.md").read_text("utf-8").replace("\\", "")
    flags = shlex.split(page.rpartition(": analyse ")[2])
    places = out.parent / "data", "--out", out, "--cache", out.parent / "cache"
    assert run_cli(capsys, "analyse", *places, *flags)[0] == 0


def test_a_slow_response_peaks_where_it_was_planted(tmp_path, llama):
    rng = np.random.default_rng(0)
    bump = np.exp(-(((np.arange(50) / 50 - 0.3) / 0.05) ** 2) / 2)
    for run in range(5):
        words = rng.choice(VOCABULARY[:20], 200).tolist()
        record(tmp_path / f"data/{run}", words, np.ones(200), np.zeros(200), rng)
        arrays = dict(np.load(tmp_path / f"data/{run}.npz"))
        arrays["eeg"][:3, 100:10100] += 4 * np.kron(codes_of(words).T, bump)
        np.savez(tmp_path / f"data/{run}.npz", **arrays)
    course = designs.analyse(tmp_path, llm=llama)["time_course"]
    assert max(course, key=lambda point: point["dprime"])["start_s"] == 0.28


def test_a_fixed_order_in_a_few_blocks_gets_an_answer(tmp_path, llama):
    rng = np.random.default_rng(0)
    for person in range(4):
        interval_s = 0.6 + 5 * (np.arange(120) % 40 == 39)
        record(tmp_path / f"data/sub-{person}", VOCABULARY[:120], interval_s, np.zeros(120), rng)
    assert designs.analyse(tmp_path, llm=llama)["verdict"] == "nothing"


def test_words_that_each_have_their_own_length_cannot_be_tested_beyond_it():
    rng = np.random.default_rng(0)
    word = rng.integers(12, size=2400)
    words = np.array(["w" * (1 + length) for length in range(12)])[word]
    target = rng.normal(size=(12, 8))[word]
    found = study.audit(madeup.with_noise(target, rng), target, words, np.arange(2400) // 600)
    scores = {key: math.nan if value is None else value for key, value in found.items()}
    assert found["dprime_beyond_length"] is None
    assert "a length of its own" in describe.verdict_paragraph(scores, False)
