"""Damage, kills, full disks and exhausted memory: work heals, or ends in one true line."""

import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest
import safetensors.torch
import torch

import silentread
import study
from study import store
from study.data import pairs, tables
from study.decoders import machine
from study.tests.helpers import BIN, run_cli
from test_silentread import TINY, planted, write


@pytest.fixture(scope="module")
def finished(simulated, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    study.fit(simulated, folder / "fit", **tiny | {"cache": folder / "cache"})
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def stable(result):
    return {key: value for key, value in result.items() if key not in ("seconds", "finished")}


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b"{}"])
def test_damaged_cache_files_are_rebuilt(copy, simulated, tiny, damage):
    for kind in ("mains", "signals", "targets"):
        for path in (copy / "cache" / kind).glob("[!.]*"):
            path.write_bytes(damage(path.read_bytes()))
    again = study.fit(simulated, copy / "again", **tiny | {"cache": copy / "cache"})
    assert stable(again) == stable(json.loads((copy / "fit/result.json").read_text()))


@pytest.mark.parametrize("name", ["model.safetensors", "predictions.npz"])
def test_a_fit_that_has_lost_a_file_is_not_reused(copy, simulated, quick, capsys, name):
    (copy / "fit" / name).unlink()
    assert run_cli(capsys, "fit", simulated, "--out", copy / "fit", *quick)[1].startswith("Fitted")
    assert (copy / "fit" / name).exists()


def test_a_damaged_checkpoint_starts_the_fit_again(tmp_path, simulated, tiny):
    write(tmp_path / "checkpoint.safetensors", ["half"])
    assert len(study.fit(simulated, tmp_path, **tiny)["history"]) == 3


@pytest.mark.parametrize("content", ["", '{"format": 2}', "[]"])
def test_a_damaged_result_is_named_and_left_out_of_the_report(copy, capsys, content):
    damaged = write(copy / "other/result.json", [content])
    status, _, err = run_cli(capsys, "report", copy)
    assert status == 0
    assert f"{damaged} is damaged" in err
    assert len((copy / "results.csv").read_text().splitlines()) == 2


def test_a_file_edited_while_it_is_read_is_not_cached(simulated, tmp_path, monkeypatch):
    for path in simulated.glob("run-0001.*"):
        shutil.copy(path, tmp_path)
    table = tmp_path / "run-0001.tsv"
    original = table.read_text()
    read = pairs.words_of

    def read_an_edit(*arguments):
        table.write_text(original.replace("the\t", "teh\t"))
        words = read(*arguments)
        table.write_text(original)
        return words

    with monkeypatch.context() as patch, pytest.raises(ValueError, match="changed while"):
        patch.setattr(pairs, "words_of", read_an_edit)
        study.load(tmp_path, cache=tmp_path / ".cache")
    assert "teh" not in study.load(tmp_path, cache=tmp_path / ".cache")[0].words


def test_a_huge_words_file_is_refused_before_anything_is_hashed(simulated, tmp_path, monkeypatch):
    shutil.copy(simulated / "run-0001.npz", tmp_path)
    with (tmp_path / "run-0001.tsv").open("wb") as file:
        file.truncate(tables.MAX_BYTES + 1)
    monkeypatch.setattr(store, "file_digest", None)
    with pytest.raises(ValueError, match="larger than the limit"):
        study.load(tmp_path, cache=tmp_path / ".cache")


@pytest.mark.parametrize("umask, mode", [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_stored_files_follow_the_umask(tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        store.save(tmp_path / "a.safetensors", {"x": torch.ones(1)})
    finally:
        os.umask(before)
    assert (tmp_path / "a.safetensors").stat().st_mode & 0o777 == mode


def test_a_killed_runs_partial_file_is_cleared_and_a_live_ones_is_not(tmp_path):
    code = f"""import pathlib, time; from study import store
with store.whole(pathlib.Path({str(tmp_path / "a")!r})) as partial:
    partial.write_text("half"); print(flush=True); time.sleep(60)"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        store.write_text(tmp_path / "b", "whole")
        while_alive = list(tmp_path.rglob("*-a"))
        writer.kill()
    store.write_text(tmp_path / "b", "whole")
    assert len(while_alive) == 1
    assert list(tmp_path.iterdir()) == [tmp_path / "b"]


def fails(error):
    def raiser(*arguments, **options):
        raise error

    return raiser


def test_a_write_that_the_system_refuses_gives_the_systems_error(tmp_path):
    """A limit on file size stands in for a full disk: safetensors reports both alike."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            store.save(tmp_path / "a.safetensors", {"x": torch.ones(10_000)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert not list(tmp_path.iterdir())


FULL = safetensors.SafetensorError("I/O error: No space left on device (os error 28)")


@pytest.mark.parametrize(
    "place, name, failure, cause",
    [
        (safetensors.torch, "save_file", fails(FULL), "the disk is full"),
        (silentread, "clip_loss", lambda *_: torch.empty(2**50), "silentread: memory ran out"),
        (silentread, "clip_loss", fails(MemoryError()), "silentread: memory ran out"),
        (silentread, "clip_loss", fails(torch.OutOfMemoryError("CUDA out of memory.")), "GPU's"),
        (silentread, "clip_loss", fails(KeyboardInterrupt()), "stopped"),
    ],
)
def test_a_machines_failure_is_one_true_line(
    simulated, tmp_path, quick, capsys, monkeypatch, place, name, failure, cause
):
    monkeypatch.setattr(place, name, failure)
    status, _, err = run_cli(capsys, "fit", simulated, "--out", tmp_path, *quick)
    assert status != 0
    assert cause in err
    assert err.count("\n") == 1


def test_ctrl_c_during_the_imports_is_one_line(simulated, tmp_path, quick):
    command = [BIN / "silentread", "fit", simulated, "--out", tmp_path, *quick]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while "libtorch" not in open(f"/proc/{process.pid}/maps").read():
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert process.stderr.read() == "silentread: stopped; any finished work is kept\n"


def sweep(simulated, out, quick, *flags):
    fractions = [f"--train-fraction={fraction}" for fraction in (0.5, 1)]
    return ["sweep", "2", simulated, "--out", out, *quick, "--layer=0", *fractions, *flags]


def test_results_are_the_same_for_every_number_of_jobs(simulated, tmp_path, quick, capsys):
    found = []
    for jobs in (1, 2):
        run_cli(capsys, *sweep(simulated, tmp_path / str(jobs), quick, f"--jobs={jobs}"))
        paths = sorted((tmp_path / str(jobs)).rglob("result.json"))
        found.append([stable(json.loads(path.read_text())) for path in paths])
    assert len(found[0]) == 2
    assert found[0] == found[1]


def test_workers_do_not_run_the_calling_script_again(simulated, tmp_path, quick):
    arguments = [str(x) for x in sweep(simulated, tmp_path, quick, "--jobs=2")]
    lines = ["import study.cli", "print('once', flush=True)", f"study.cli.main({arguments})"]
    printed = subprocess.check_output([sys.executable, write(tmp_path / "s.py", lines)], text=True)
    assert printed.count("once") == 1
    assert printed.count("fitted") == 2


def is_alive(pid):
    try:
        return open(f"/proc/{pid}/stat").read().split()[2] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_ctrl_c_or_a_kill_leaves_no_worker_behind(simulated, tmp_path, quick, how):
    flags = sweep(simulated, tmp_path, quick, "--jobs=2")
    flags[flags.index("--epochs") + 1] = "5000"
    command = [BIN / "silentread", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as process:
        while process.poll() is None and not list(tmp_path.glob("*/*/checkpoint.*")):
            time.sleep(0.05)
        children = subprocess.check_output(["pgrep", "-P", str(process.pid)]).split()
        (os.killpg if how == signal.SIGINT else os.kill)(process.pid, how)
        errors = process.stderr.read()  # which ends only when every child has let go of it
    time.sleep(0.5)
    assert len(children) >= 2
    assert not any(is_alive(int(pid)) for pid in children)
    assert b"Traceback" not in errors


def test_one_failed_fit_does_not_end_the_other_torchrun_workers(simulated, tmp_path, quick):
    flags = [*quick, "--layer=0", "--train-fraction=1", "--isi-s=0.5", "--isi-s=both"]
    flags[flags.index("--epochs") + 1] = "40"
    launcher = [BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [*launcher, "--no-python", BIN / "silentread", "sweep", "2", simulated, *flags]
    done = subprocess.run([*command, "--out", tmp_path], capture_output=True, text=True)
    assert "no ISI of 0.5" in done.stderr
    assert len(list(tmp_path.rglob("result.json"))) == 1
    assert done.returncode == 1


@pytest.mark.parametrize("precision, allowed", [("float32", False), ("auto", True)])
def test_float32_on_a_gpu_is_not_tf32(monkeypatch, precision, allowed):
    answers = dict(device_count=1, is_available=True, set_device=None, is_bf16_supported=True)
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    monkeypatch.setattr(machine, "_why_unusable", lambda device: None)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", not allowed)
    machine.choose("cuda", precision)
    assert torch.backends.cudnn.allow_tf32 == allowed


def test_the_next_batch_is_cut_while_a_device_works_on_this_one():
    cut = []

    def groups():
        for words in (20, 30, 40):
            cut.append(words)
            yield planted(1, words)

    arriving = silentread.batches_on(torch.device("meta"), groups(), TINY)
    first = next(arriving)
    deadline = time.monotonic() + 30
    while len(cut) < 2 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert cut == [20, 30]
    assert [len(batch.x) for batch in (first, *arriving)] == [20, 30, 40]
