"""Is my change better? Seeds, `audit A B`, and the runs for a training loop of one's own."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import ttest_ind

import silentread
import study
from study.bench import madeup
from study.decoders.results import stored_config
from study.evidence import predictions
from study.evidence.compare import compare
from study.store import METHOD_FILES
from study.tests.helpers import FORMAT_1, FORMAT_2, ROOT, commands, prose, run_cli

WORDS, RUN, TARGET, _ = prose(20)
TEXT = madeup.Text(WORDS, TARGET, RUN)


def compared(capsys, a, b):
    return json.loads(run_cli(capsys, "audit", a, b, "--json")[1])


def foreign(strength, seed=0):
    pred = strength * TARGET + np.random.default_rng(seed).normal(size=TARGET.shape)
    return predictions.from_arrays(dict(pred=pred, target=TARGET, words=WORDS, run=RUN))


# Made-up predictions


def test_seeds_of_one_method_seldom_win_and_half_the_dprime_usually_loses():
    same = [madeup.comparison(TEXT, seed)["better"] for seed in range(20)]
    half = [madeup.comparison(TEXT, seed, 0.5)["better"] for seed in range(20)]
    assert same.count("neither") >= 17  # at 5%, four winners in 20 come once in 60 times
    assert half.count("A") > 10


def test_where_seeds_differ_far_more_than_trials_the_interval_is_welchs():
    a = [foreign(strength) for strength in (0.2, 0.4, 0.7)]
    b = [foreign(strength) for strength in (0.3, 0.35, 0.4, 0.45)]
    each = [[compare([fit], [fit])["a"]["dprime"] for fit in side] for side in (a, b)]
    expected = ttest_ind(*each, equal_var=False).confidence_interval()
    found = compare(a, b)["difference"]
    assert (found["dprime_low"], found["dprime_high"]) == pytest.approx(expected, abs=0.005)


def test_seeds_that_agree_leave_the_interval_of_the_trials():
    a, b = foreign(0.2), foreign(0.1, seed=1)
    assert compare([a] * 3, [b] * 3)["difference"] == pytest.approx(compare([a], [b])["difference"])


def test_foreign_files_get_a_winner_as_predictions():
    found = compare([foreign(0.1)], [foreign(0.2)])
    assert found["better"] == "B"
    assert "not as a method" in found["notes"][0]


def test_only_the_trials_that_both_kept_are_compared():
    """A is perfect on the trials that B rejected, and the two are alike on all others."""
    (b,) = foreign(0.1)
    b = replace(b, format=3)
    rejected = np.arange(len(RUN)) % 3 == 0
    a = replace(b, pred=np.where(rejected[:, None], 9 * TARGET, b.pred))
    found = compare([[a.among(RUN > 0)]], [[b.among(~rejected)]])
    assert found["trials"] == sum(~rejected & (RUN > 0))
    assert found["difference"]["dprime"] == 0


def test_foreign_files_with_other_trials_are_refused():
    (p,) = foreign(0.1)
    with pytest.raises(ValueError, match="different trials"):
        compare([[p]], [[p.among(RUN > 0)]])


def test_files_whose_folds_cut_the_runs_differently_are_refused():
    (whole,) = foreign(0.1)
    first = np.arange(len(RUN)) < 300
    with pytest.raises(ValueError, match="folds must agree"):
        compare([[whole]], [[whole.among(first), whole.among(~first)]])


# Real fits


@pytest.fixture(scope="module")
def seeds(simulated, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeds")
    return folder, study.fit(simulated, folder, seed=[0, 1], **tiny)


def test_each_seed_is_the_fit_that_it_would_be_alone(seeds, simulated, tiny, tmp_path):
    alone = study.fit(simulated, tmp_path, seed=1, **tiny)
    stored = json.loads((seeds[0] / "seed-1/result.json").read_text())
    assert stored["history"] == alone["history"] != seeds[1][0]["history"]


def test_the_command_takes_several_seeds(seeds, simulated, quick, capsys):
    flags = "--out", seeds[0], "--seed", 0, "--seed", 1
    assert run_cli(capsys, "fit", simulated, *flags, *quick)[1].count("Reused") == 2


def test_a_later_seed_joins_the_others(seeds, simulated, tiny, tmp_path, capsys):
    shutil.copytree(seeds[0], tmp_path, dirs_exist_ok=True)
    study.fit(simulated, tmp_path, seed=2, **tiny)
    assert compared(capsys, tmp_path, seeds[0])["seeds"] == [3, 2]


@pytest.mark.parametrize("seed", [5, [5, 6]])
def test_a_folder_of_seeds_takes_no_fit_with_other_settings(seeds, simulated, tiny, seed):
    with pytest.raises(ValueError, match="holds a fit with other"):
        study.fit(simulated, seeds[0], seed=seed, lr=0.01, **tiny)


def test_each_seed_can_pool_its_own_folds(simulated, tiny, tmp_path, capsys):
    found = study.fit(simulated, tmp_path, seed=[0, 1], fold="all", train_fraction=0.3, **tiny)
    assert [(fit["config"]["seed"], len(fit["folds"])) for fit in found] == [(0, 5), (1, 5)]
    assert compared(capsys, tmp_path, tmp_path)["trials"] == found[0]["included"]


def test_fits_that_reject_other_trials_are_compared(seeds, simulated, tiny, tmp_path, capsys):
    study.fit(simulated, tmp_path, seed=[0, 1], window_s=0.9, **tiny)
    short, long = (np.load(x / "seed-0/predictions.npz")["is_trial"] for x in (seeds[0], tmp_path))
    found = compared(capsys, seeds[0], tmp_path)
    assert found["seeds"] == [2, 2]
    assert found["trials"] == sum(short & long) < sum(short)


def test_one_seed_of_the_network_wins_and_loses_nothing(seeds, capsys):
    one = seeds[0] / "seed-0"
    found = compared(capsys, one, one / "linear")
    assert found["difference"]["dprime_high"] < 0
    assert found["better"] == found["better_beyond_length"] == "neither"
    assert "--seed 0 --seed 1" in " ".join(run_cli(capsys, "audit", one, seeds[0])[1].split())


@pytest.mark.parametrize("release", [FORMAT_1, FORMAT_2])
def test_an_earlier_releases_network_is_one_seed_too(release, capsys):
    assert "one seed" in compared(capsys, release / "fit", release / "fit")["notes"][0]


def test_a_folder_of_seeds_has_no_single_audit(seeds, capsys):
    assert "several seeds" in run_cli(capsys, "audit", seeds[0])[2]


@pytest.mark.parametrize(
    "line, flag",
    [
        ("fit data --epochs 1 --epochs=2", "--epochs"),
        ("fit data --transformer --no-transformer", "--transformer"),
        ("fit data --out a --out b", "--out"),
        ("analyse data --out a --channels Cz --channels Pz", "--channels"),
        ("reproduce --seed 0 --seed 1", "--seed"),
        ("sweep 1 data --cache a --cache b", "--cache"),
    ],
)
def test_a_flag_that_can_act_once_is_refused_twice(line, flag, capsys):
    status, _, err = run_cli(capsys, *line.split())
    assert status == 1
    assert err.startswith(f"silentread: {flag} is given more than once")


def test_the_walk_through_goes_from_an_edit_to_a_comparison(tmp_path, quick):
    shutil.copytree(ROOT / "study", tmp_path / "study", ignore=shutil.ignore_patterns("tests"))
    for name in METHOD_FILES:
        shutil.copy(ROOT / name, tmp_path)
    main = shlex.join([sys.executable, "-c", "import sys, study.cli; sys.exit(study.cli.main())"])
    small = f'if [ $1 = fit ]; then set -- "$@" {shlex.join(quick)}; fi'
    script = f'silentread() {{ {small}; {main} "$@"; }}\n{commands("docs/porting.md", "GELU")}'
    script = re.sub(r"--runs \d+", "--runs 5", script)
    printed = subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, text=True)
    before, after = (np.load(tmp_path / x / "seed-2/predictions.npz") for x in ("elu", "gelu"))
    assert not np.array_equal(before["pred"], after["pred"])
    assert "A has 3 seeds and B 3 seeds" in " ".join(printed.split())


# A training loop of one's own


def test_sides_are_the_runs_that_fit_uses_where_people_share_text(simulated, tiny, tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    for person in range(3):  # one text, each with other EEG
        signal = dict(np.load(simulated / "run-0001.npz"))
        signal["eeg"] = np.roll(signal["eeg"], person, axis=0)
        np.savez(data / f"sub-{person}.npz", **signal)
        shutil.copy(simulated / "run-0001.tsv", data / f"sub-{person}.tsv")
    result = study.fit(data, tmp_path / "fit", **tiny)
    saved = np.load(tmp_path / "fit/predictions.npz")
    train, val = study.sides(data, **tiny)
    config = stored_config(result["config"])
    model, *_ = silentread.fit(train, val, config, lambda *_: {"within_run": 0})
    assert silentread.Evaluation(model, val, config).words == saved["words"].tolist()
    assert sum(run.included.sum() for run in train) == result["train_trials"]
    assert [run.group for run in val] == ["sub-0", "sub-1", "sub-2"]
