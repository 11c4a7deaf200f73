"""Grids of fits, and many workers."""

import itertools
import os
import shutil
import signal
import subprocess
import time

import pandas as pd

from silentread import Config
from study.decoders import machine, sweep
from study.decoders.results import find_results
from study.tests.helpers import (
    BIN,
    run_cli,
)
from test_silentread import write


def test_the_grids_are_the_papers_and_can_be_narrowed():
    grids = [sweep.grid(n, Config(), {}) for n in (1, 2, 3)]
    assert [len(grid) for grid in grids] == [576, 20, 192]
    assert all(Config() in g for g in grids)
    assert len(sweep.grid(1, Config(), {"lock": ["onset", "centre"], "layer": [0]})) == 192
    arm = sweep.grid(2, Config(), {"layer": [20], "seed": [0, 1]})
    assert len(arm) == 20
    assert all(config.transformer for config in arm)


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
    flags = ["sweep", 2, data, "--out", out, *quick, "--layer=0", "--train-fraction=0.2"]
    assert "in the cache" in run_cli(capsys, *flags, "--prepare")[1]
    assert not out.exists()
    status, printed, err = run_cli(capsys, *flags, "--isi-s=0.5", "--isi-s=both")
    assert status == 1
    assert "no ISI of 0.5" in err
    assert printed.count("fitted") == 1
    assert [path.name for path in out.glob("*/*/[!.]*")] == ["result.json"]
    assert pd.read_csv(out / "results.csv")[["train_fraction", "simulated"]].values.tolist() == [
        [0.2, True]
    ]
    assert "1 fits, 0 to do" in run_cli(capsys, *flags, "--dry-run")[1]
    assert "1 to do: about" in run_cli(capsys, *flags, "--dry-run", "--channels=O1,O2")[1]
    assert (
        "2 to do" in run_cli(capsys, *flags, "--dry-run", "--seed=20240101", "--seed=20240102")[1]
    )
    write(data / "run-0001.tsv", [(data / "run-0001.tsv").read_text().replace("the\t", "a\t")])
    assert "1 to do" in run_cli(capsys, *flags, "--dry-run")[1]


def test_two_torchrun_workers_killed_midway_finish_every_fit_once(simulated, tmp_path, quick):
    flags = [*quick, "--layer=0", *(f"--train-fraction={f}" for f in (0.7, 0.8, 0.9, 1))]
    flags[flags.index("--epochs") + 1] = "4"
    flags[flags.index("--cache") + 1] = tmp_path / "cache"
    command = [
        BIN / "torchrun",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "--no-python",
        BIN / "silentread",
    ]
    command += ["sweep", "2", simulated, "--out", tmp_path, *flags]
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
    assert 0 < len(done) < 4
    assert printed.count("fitted") == 4 - len(done)
    assert all(path.read_bytes() == content for path, content in done.items())
    assert sorted(pd.read_csv(tmp_path / "results.csv").train_fraction) == [0.7, 0.8, 0.9, 1]
    assert all(
        [e["epoch"] for e in r.history] == [0, 1, 2, 3, 4] for r in find_results(tmp_path).values()
    )


def test_keep_models_leaves_a_finished_sweep_as_it_is(simulated, tmp_path, capsys, quick):
    flags = ["sweep", 2, simulated, "--out", tmp_path, *quick, "--layer=0", "--train-fraction=0.2"]
    run_cli(capsys, *flags)
    (path,) = tmp_path.glob("*/*/result.json")
    before = path.read_bytes()
    assert "No model was kept for 1 finished fit" in run_cli(capsys, *flags, "--keep-models")[1]
    assert path.read_bytes() == before
