"""Machines other than this one: a device, Python's version, a cluster, and Windows's pipes."""

import os
import shutil
import subprocess

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import study
from study.decoders import fast, machine, workers
from study.decoders.jobs import PRESETS
from study.tests.helpers import BIN, ROOT, prose, run_cli

OTHER = torch.device("xpu")


def is_tagged(x):
    return getattr(x.untyped_storage(), "on_device", False)


class Tagging(TorchFunctionMode):
    """CPU tensors that behave as if on another device: they mix with no others, nor with numpy."""

    uses = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        tagged = any(map(is_tagged, tensors))
        attribute = function.__self__.__name__ if name == "__get__" else ""
        if tagged and attribute in ("device", "is_cpu"):
            return OTHER if attribute == "device" else False
        if name in ("__set__", "_parse_to"):
            return function(*args, **kwargs)
        assert not (tagged and name in ("numpy", "__array__")), "it is still on the device"

        goal = torch.device("cpu") if name == "cpu" else kwargs.pop("device", None)
        if name == "to" and args[1:] and not isinstance(args[1], torch.dtype):
            goal = args[1] if not torch.is_tensor(args[1]) else ("cpu", OTHER)[is_tagged(args[1])]
            args = args if torch.is_tensor(args[1]) else (args[0], "cpu", *args[2:])
        if goal is None and tagged and name not in ("copy_", "_has_compatible_shallow_copy_type"):
            is_index = name in ("__getitem__", "__setitem__") and is_tagged(args[0])
            checked = [x for x in tensors if x.ndim and (x.is_floating_point() or not is_index)]
            assert all(map(is_tagged, checked)), f"{name} got a tensor that was left behind"

        out = function(*args, **kwargs)
        on_device = tagged if goal is None else torch.device(goal).type == OTHER.type
        if goal is not None and torch.is_tensor(out) and is_tagged(out) != on_device:
            out = out.clone()
        if on_device and name != "copy_":
            self.uses += 1
            for x in tree_leaves(out):
                if isinstance(x, torch.Tensor):
                    x.untyped_storage().on_device = True
        return out


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(machine, "choose", lambda *_: machine.Machine(OTHER, torch.float32))
    with Tagging() as mode:
        yield mode


def test_the_stand_in_device_catches_a_tensor_left_behind(device):
    x = torch.ones(3).to(OTHER)
    with pytest.raises(AssertionError, match="left behind"):
        x + torch.ones(3)
    with pytest.raises(AssertionError, match="still on the device"):
        x.exp().numpy()
    assert (x + 1).cpu().numpy().tolist() == [2, 2, 2]


def test_fit_decode_and_analyse_leave_no_tensor_behind(device, simulated, tiny, tmp_path):
    options = tiny | {"layer": 1, "cache": tmp_path / "cache"}
    recording = min(simulated.glob("*.npz"))
    settings = {name: options[name] for name in ("llm", "rate_hz", "cache")}
    steps = [
        lambda: study.fit(simulated, tmp_path / "fit", **options, transformer=True),
        lambda: study.predict(tmp_path / "fit", recording, cache=options["cache"]),
        lambda: study.analyse(simulated, tmp_path / "out", **settings, channels="O1,Cz"),
    ]
    for step in steps:
        before = device.uses
        step()
        assert device.uses > before


@pytest.fixture
def unusable_gpu(monkeypatch):
    """As with a driver that is too old."""

    def fail():
        raise RuntimeError("The NVIDIA driver on your system is too old. Please update it.")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", lambda *_, **__: fail())


def test_a_gpu_that_torch_cannot_use_is_named_and_the_cpu_serves(unusable_gpu, capsys):
    assert machine.choose().device.type == "cpu"
    assert "driver on your system is too old" in capsys.readouterr().err
    with pytest.raises(ValueError, match="cannot use the GPU.*--device cpu"):
        machine.choose("cuda")


def test_without_onednn_the_convolutions_avoid_nnpack_and_bfloat16(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    torch.backends.nnpack.set_flags(True)
    layer = torch.nn.Conv2d(4, 4, (1, 3))
    fast.attach(layer)
    with torch.profiler.profile() as profile:
        layer(torch.ones(64, 4, 1, 50))
    called = " ".join(event.name for event in profile.events())
    assert "slow_conv2d" in called
    assert machine.choose("cpu").dtype == torch.float32


def test_only_a_sweep_minds_a_slurm_array_with_gaps(
    monkeypatch, simulated, tmp_path, quick, capsys
):
    for name, value in {"MIN": 1, "MAX": 7, "COUNT": 3, "ID": 3}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    flags = simulated, "--out", tmp_path, "--jobs=0", *quick
    assert run_cli(capsys, "fit", *flags)[0] == 0
    assert "has gaps" in run_cli(capsys, "sweep", 2, *flags)[2]


def test_a_slurm_jobs_memory_limits_the_workers(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "3000")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    assert workers.Workers(workers.AUTO, [PRESETS["quick"]], machine.choose("cpu")).count == 1


def test_workers_leave_no_warning_about_semaphores(simulated, tmp_path, quick):
    command = [BIN / "silentread", "fit", simulated, "--out", tmp_path, "--fold=all", "--jobs=2"]
    done = subprocess.run([*command, *quick], capture_output=True, text=True, check=True)
    assert "semaphore" not in done.stderr


def test_output_is_utf8_whatever_the_pipes_code_page(tmp_path):
    words, run, target, _ = prose(3)
    np.savez(tmp_path / "p", pred=target, target=target, words=words, run=run)
    command = [BIN / "silentread", "audit", tmp_path / "p.npz"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert "d′" in printed.decode("utf-8")


@pytest.mark.parametrize("version", ["3.9.6", "3.15.1", None])
def test_make_refuses_a_python_that_the_pins_lack_and_leaves_nothing(tmp_path, version):
    for name in ("Makefile", "pyproject.toml", "constraints.txt", ".python-version"):
        shutil.copy(ROOT / name, tmp_path)
    python = tmp_path / "python"
    if version:
        python.write_text(f"#!/bin/sh\necho Python {version}\n")
        python.chmod(0o755)
    command = ["make", "-C", tmp_path, "test", f"PYTHON={python}"]
    done = subprocess.run(command, env=os.environ | {"MAKEFLAGS": ""}, capture_output=True)
    assert b"is not Python 3.14" in done.stderr.splitlines()[0]
    assert not (tmp_path / ".venv").exists()
