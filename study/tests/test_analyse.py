"""`silentread analyse`, the split by sentence, and `fit --fold all`."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dsi24
import eval as metrics
import study
from study.data import simulate
from study.decoders.results import find_results
from study.tests.helpers import PASSAGES, ROOT, commands, examples, run_cli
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


def test_lost_pooled_predictions_are_made_again_from_the_folds(pooled, data, tiny, tmp_path):
    shutil.copytree(pooled[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / "predictions.npz").unlink()
    again = study.fit(data, tmp_path, fold="all", item_column="item", **tiny)
    assert again["dprime"] == pooled[1]["dprime"]
    assert (tmp_path / "predictions.npz").exists()


def test_a_pooled_result_invents_no_epoch_and_no_history(pooled):
    assert not {"epoch", "history"} & set(pooled[1])


def test_a_fit_and_an_analysis_train_the_same_linear_decoder(pooled, data, options, tmp_path):
    found = study.analyse(data, tmp_path, item_column="item", high_pass_hz=1, **options)
    assert pooled[1]["linear"]["dprime"] == pytest.approx(found["dprime"], rel=1e-3)


def test_check_splits_as_analyse_does(analysed, data, capsys):
    in_fold_1 = (np.load(analysed[0] / "predictions.npz")["fold"] == 1).sum()
    printed = run_cli(capsys, "check", data, f"--rate-hz={RATE}")[1]
    assert f"({in_fold_1:,}), split by sentence" in printed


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
    assert printed.startswith("Reused")
    assert "held out items" in printed
    assert "This network trails the linear decoder" in printed


def test_a_fits_lead_over_the_linear_decoder_is_the_one_that_audit_gives(pooled, capsys):
    files = pooled[0] / "predictions.npz", pooled[0] / "linear/predictions.npz"
    found = json.loads(run_cli(capsys, "audit", *files, "--json")[1])
    assert found["difference"]["dprime_low"] == pytest.approx(pooled[1]["over_linear_dprime_low"])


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
def test_the_recipe_for_real_sentences_finds_the_n400_and_catches_the_baseline(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    table = Path("AurnhammerFrank_CogSci2019/analysis/data_EEG.csv")
    table.parent.mkdir(parents=True)
    table.symlink_to(SHARED / "word-eeg/frank2015.tsv")
    exec(next(code for code in examples("analyse.md") if "AurnhammerFrank" in code), {})
    for line in commands("docs/analyse.md", "frank.py").splitlines()[2:]:
        run_cli(capsys, *line.split()[1:], "--cache=cache")
    n400, baseline = (
        json.loads(Path(f"{name}-answer/analysis.json").read_text())
        for name in ("n400", "baseline")
    )
    assert (n400["included"], n400["presented"]) == (41_009, 46_344)
    assert (n400["verdict"], baseline["verdict"]) == ("word", "context")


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
