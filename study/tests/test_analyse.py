"""`silentread analyse`, the split by sentence, and `fit --fold all`."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dsi24
import eval as metrics
import study
from silentread import Config, Run
from study.data import simulate, splits
from study.decoders.results import find_results
from study.tests.helpers import PASSAGES, ROOT, examples, run_cli
from test_silentread import SHARED, real, write

PROSE = " ".join(word for text in PASSAGES for word in text)
SENTENCES = [
    s.split() for s in re.findall(r"(?<=\. )[A-Z][a-z ,]+\.", PROSE) if 6 < s.count(" ") < 14
]
SENTENCES = SENTENCES[:120]
RATE = 50


def write_study(folder, strengths, length=1.0, seed=0, sentences=SENTENCES, shuffled=True):
    """Simulated. Length is at O1 at 0.1 s, and a code for each word near Cz at 0.3 s."""
    rng = np.random.default_rng(seed)
    for person, strength in strengths.items():
        order = rng.permutation(len(sentences)) if shuffled else range(len(sentences))
        rows = [(word, item) for item in order for word in sentences[item]]
        eeg = rng.normal(0, 8, (19, 25 * len(rows) + 200))
        for i, (word, _) in enumerate(rows):
            at = 100 + 25 * i
            eeg[17, at + 4 : at + 6] += 15 * length * np.log(len(word) / 4)
            eeg[7:10, at + 14 : at + 16] += 12 * strength * simulate.identity(word)[:3, None]
        lines = [f"{word}\t{2 + i / 2}\t{item}\t{person}" for i, (word, item) in enumerate(rows)]
        write(folder / f"{len(person)}{person[-1]}.tsv", ["word\tonset\titem\tgroup", *lines])
        name = folder / f"{len(person)}{person[-1]}.npz"
        np.savez(name, eeg=eeg, rate=RATE, channels=dsi24.CHANNELS, simulated="word")
    return folder


@pytest.fixture(scope="module")
def options(tiny):
    return dict(llm=tiny["llm"], cache=tiny["cache"], rate_hz=RATE)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_study(tmp_path_factory.mktemp("study"), {"Reader A": 1, "Reader B": 1, "c": 0}, 1)


@pytest.fixture(scope="module")
def analysed(data, options, tmp_path_factory):
    out = tmp_path_factory.mktemp("analysed")
    return out, study.analyse(data, out, **options)


def test_a_planted_word_code_is_called_word_on_unseen_sentences(analysed):
    out, found = analysed
    assert found["verdict"] == "word"
    assert found["held_out"] == "sentence"
    assert found == json.loads((out / "analysis.json").read_text())


def test_each_person_has_their_own_verdict_under_their_own_name(analysed):
    verdicts = {name: row["verdict"] for name, row in analysed[1]["people"].items()}
    assert verdicts == {"Reader A": "word", "Reader B": "word", "c": "length"}


def from_length(row):
    return row["dprime_beyond_neighbours"] - row["dprime_beyond_length"]


def beyond_length(row):
    return row["dprime_beyond_length"]


@pytest.mark.parametrize("part, start_s", [(from_length, 0.08), (beyond_length, 0.28)])
def test_the_time_course_peaks_where_each_signal_was_planted(analysed, part, start_s):
    course = analysed[1]["time_course"]
    assert course[0]["start_s"] == -0.2
    assert max(course, key=part)["start_s"] == start_s


@pytest.mark.parametrize(
    "part, sites", [(from_length, ["O1"]), (beyond_length, ["C3", "C4", "Cz"])]
)
def test_the_scalp_map_peaks_where_each_signal_was_planted(analysed, part, sites):
    scalp = analysed[1]["scalp"]
    assert max(scalp, key=lambda name: part(scalp[name])) in sites


def test_the_learning_curve_rises_to_the_whole_result_at_four_fifths_of_the_hours(analysed):
    found = analysed[1]
    first, *_, last = found["learning_curve"]
    assert first["dprime_high"] < last["dprime_low"]
    assert last["dprime"] == found["dprime"]
    assert last["hours"] == pytest.approx(0.8 * found["presented"] * 0.5 / 3600, rel=0.02)


def test_audit_finds_the_same_ladder_in_the_saved_predictions(analysed):
    out, found = analysed
    saved = dict(np.load(out / "predictions.npz"))
    audited = study.audit(**saved)
    assert len(saved["words"]) == found["included"] == found["presented"]
    assert audited["dprime_beyond_length_low"] == pytest.approx(found["dprime_beyond_length_low"])
    assert audited["within_run"] == found["within_run"]


def test_the_saved_decoder_decodes_a_new_recording(analysed, options, tmp_path):
    hits = {}
    for strength in (1, 0):
        folder = write_study(tmp_path / str(strength), {"n": strength}, strength, seed=1)
        decoded = study.predict(analysed[0], folder / "1n.npz", cache=options["cache"])
        pairs = zip(decoded.shown, decoded.best, strict=True)
        hits[strength] = np.mean([metrics.core(word) in best for word, best in pairs])
    assert hits[1] > hits[0] + 0.1


def test_length_alone_is_called_length(options, tmp_path):
    data = write_study(tmp_path / "data", {"a": 0, "b": 0, "c": 0})
    assert study.analyse(data, tmp_path / "out", **options)["verdict"] == "length"


def test_an_analysis_is_reused_and_never_overwritten(analysed, data, options):
    out, found = analysed
    assert study.analyse(data, out, **options) == found
    with pytest.raises(ValueError, match="nothing is ever overwritten"):
        study.analyse(data, out, **options, window_s=0.4)


def runs_of(orders, items=False):
    """A recording for each order of sentences, cut in two in mid-sentence."""
    runs = []
    for person, order in enumerate(orders):
        words = [word for k in order for word in SENTENCES[k]]
        labels = [str(k // 2) for k in order for _ in SENTENCES[k]]
        cut = len(SENTENCES[order[0]]) + 3
        for number, rows in enumerate((slice(cut), slice(cut, None)), 1):
            onsets = 50 * np.arange(len(words))[rows]
            run = Run(np.zeros((19, 9)), onsets, words[rows], name=f"{person} #{number}")
            runs.append(replace(run, items=labels[rows] if items else None))
    return runs


@given(st.lists(st.permutations(range(40)), min_size=6, max_size=8), st.booleans())
def test_no_sentence_or_item_is_ever_in_two_folds(orders, items):
    folds = splits.assign(runs_of(orders, items), Config(), every_fold=True)
    folds_of = {}
    for person, order in enumerate(orders):
        sentence = np.repeat(order, [len(SENTENCES[k]) for k in order])
        fold = np.concatenate(folds.of_word[2 * person :][:2])
        for k in order:
            folds_of.setdefault(k // 2 if items else k, set()).update(fold[sentence == k])
    assert folds.held_out == ("item" if items else "sentence")
    assert {len(found) for found in folds_of.values()} == {1}
    assert folds.numbers == [1, 2, 3, 4, 5]


def test_pauses_end_sentences_that_have_no_full_stop():
    rng = np.random.default_rng(0)
    runs = []
    for person in range(3):
        texts = [SENTENCES[k] for k in rng.permutation(40)]
        gaps = np.concatenate([[90, *[30] * (len(text) - 1)] for text in texts])
        words = [metrics.core(word) for text in texts for word in text]
        runs.append(Run(np.zeros((19, 9)), gaps.cumsum(), words, name=str(person)))
    folds = splits.assign(runs, Config())
    held = [sorted(np.array(r.words)[f == 1]) for r, f in zip(runs, folds.of_word, strict=True)]
    assert held[0] == held[1] == held[2]


def test_a_trial_number_given_as_the_item_is_refused():
    runs = []
    for person in range(8):
        texts = [SENTENCES[k] for k in np.random.default_rng(person).permutation(40)]
        words = [word for text in texts for word in text]
        numbers = [str(trial) for trial, text in enumerate(texts) for _ in text]
        runs.append(
            Run(np.zeros((19, 9)), np.arange(len(words)), words, items=numbers, name=str(person))
        )
    with pytest.raises(ValueError, match="labels the same text alike"):
        splits.assign(runs, Config())


@pytest.fixture(scope="module")
def pooled(data, tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("pooled")
    return out, study.fit(data, out, fold="all", item_column="item", **tiny)


def test_all_folds_score_every_trial_once_and_report_as_one_fit(pooled):
    out, result = pooled
    folds = [json.loads(path.read_text()) for path in sorted(out.glob("fold-*/result.json"))]
    trials = [sum(fold["history"][0]["runs"]["trials"]) for fold in folds]
    assert len(np.load(out / "predictions.npz")["words"]) == result["included"]
    assert result["within_run"] == pytest.approx(
        np.average([f["within_run"] for f in folds], weights=trials), abs=0.1
    )
    assert list(find_results(out)) == [out]


def test_the_pooled_ladder_is_the_mean_of_the_folds_own_ladders(pooled):
    out, result = pooled
    values = [
        json.loads(p.read_text())["linear"]["dprime"] for p in sorted(out.glob("fold-*/*.json"))
    ]
    trials = np.bincount(np.load(out / "predictions.npz")["fold"])[1:]
    assert result["linear"]["dprime"] == pytest.approx(np.average(values, weights=trials))
    assert result["linear"]["verdict"] == "word"


def test_a_pooled_fit_says_how_it_was_split_and_that_the_network_trails(
    pooled, data, quick, capsys
):
    flags = "--fold=all", "--item-column=item", "--out", pooled[0]
    printed = " ".join(run_cli(capsys, "fit", data, *flags, *quick)[1].split())
    assert printed.startswith("Reused L0, no TF, 5 folds pooled")
    assert "The split is by item" in printed
    assert "The network trails the linear decoder" in printed
    assert "from position only" not in printed


def test_audit_says_which_of_two_decoders_is_better(pooled, capsys):
    files = pooled[0] / "predictions.npz", pooled[0] / "linear/predictions.npz"
    found = json.loads(run_cli(capsys, "audit", *files, "--json")[1])
    assert found["better"] == "B"
    assert found["difference"]["dprime_low"] == pytest.approx(pooled[1]["over_linear_dprime_low"])
    assert "By d′, A is better" in run_cli(capsys, "audit", *files[::-1])[1]


def test_audit_refuses_to_compare_different_trials(pooled, capsys):
    files = pooled[0] / "fold-1/predictions.npz", pooled[0] / "fold-2/predictions.npz"
    assert "different trials" in run_cli(capsys, "audit", *files)[2]


@real
def test_the_recipe_for_real_eeg_gives_the_first_persons_trials(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("semantic_surprise_model").symlink_to(SHARED / "word-eeg/semantic_surprise_model")
    exec(next(code for code in examples("analyse.md") if "semantic_surprise_model" in code), {})
    runs = study.load("lindborg", channels="all", window_s=0.75, cache="cache")
    known = dict(np.load(SHARED / "word-eeg/lindborg2023.npz"))
    first = known["person"] == 0
    words = [word for run in runs for word in run.words if word]
    assert words == known["words"][known["word"][first]].tolist()
    included = np.concatenate([run.included for run in runs])
    too_large = np.abs(known["eeg"][first, 12:108]).max(axis=1) > 100  # in the window
    assert included.tolist() == (~known["bad"][first].astype(bool) & ~too_large).tolist()


@real
def test_a_bids_study_of_shuffled_sentences_gets_its_known_answer(tmp_path):
    writer = Path(os.environ["SILENTREAD_SHARED"], "cases/bids_study.py")
    subprocess.run([sys.executable, writer, tmp_path / "bids"], check=True, cwd=ROOT)
    found = study.analyse(tmp_path / "bids", tmp_path / "out", channels="all", cache=tmp_path / "c")
    course = found["time_course"]
    peak = max(course, key=beyond_length)
    assert found["verdict"] == "word"
    assert [name for name, row in found["people"].items() if row["verdict"] != "word"] == ["sub-08"]
    assert 0.32 <= peak["start_s"] < 0.45
    assert max(course, key=from_length)["start_s"] == 0.12
    assert max(beyond_length(row) for row in course if row["end_s"] <= 0) < beyond_length(peak) / 5
