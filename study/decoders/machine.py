"""The device, the precision, and this worker's share of a sweep."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch

from study.text import Refusal

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


@dataclass(frozen=True)
class Machine:
    device: torch.device
    dtype: torch.dtype
    precision: str = "auto"  # as asked for

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def __str__(self) -> str:
        if self.device.type == "cuda":
            return f"{torch.cuda.get_device_name(self.device)} in {self.dtype_name}"
        return f"{torch.get_num_threads()} CPU threads in {self.dtype_name}"


def _variable(name: str, default: int) -> int:
    return int(os.environ.get(name, default))


def _why_unusable(device: str) -> str | None:
    """torch counts a GPU whose driver is too old, or for which it has no kernels."""
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        cause = str(error).strip().split("\n")[0].split(". ")[0]
        return (
            f"torch cannot use the GPU {device} ({cause}); update its driver, or install a build "
            "of torch that fits it"
        )
    return None


def choose(device: str | None = None, precision: str = "auto") -> Machine:
    """CUDA when present (one GPU to a worker), and bfloat16 where the hardware has it."""
    if precision not in ("auto", *DTYPES):
        raise Refusal(f"precision is {precision!r}; choose auto, float32 or bfloat16")
    gpus = torch.cuda.device_count()
    is_asked_for = device is not None
    if device in (None, "cuda") and gpus:
        local_rank = _variable("LOCAL_RANK", _variable("SLURM_LOCALID", 0))
        device = f"cuda:{local_rank % gpus}"
    device = device or "cpu"
    if device != "cpu" and device not in (f"cuda:{index}" for index in range(gpus)):
        raise Refusal(f"there is no device {device}: torch sees the cpu and {gpus} GPUs")
    if device != "cpu" and (problem := _why_unusable(device)):
        if is_asked_for:
            raise Refusal(f"{problem}, or give --device cpu")
        print(f"silentread: {problem}; the CPU is used", file=sys.stderr)
        device = "cpu"

    if device == "cpu":
        capabilities = torch.cpu.get_capabilities()
        in_hardware = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
        may_use = torch.backends.cpu.get_cpu_capability() == "AVX512"  # a user can hold it back
        has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
        has_bfloat16 = in_hardware and may_use and has_onednn
    else:
        torch.cuda.set_device(device)
        # cuDNN's default for float32 is TF32, which keeps only 10 bits of the mantissa.
        torch.backends.cudnn.allow_tf32 = precision != "float32"
        if precision == "float32":
            torch.backends.cuda.matmul.allow_tf32 = False
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    fastest = torch.bfloat16 if has_bfloat16 else torch.float32
    return Machine(torch.device(device), DTYPES.get(precision, fastest), precision)


def share() -> tuple[int, int]:
    """(this worker, all workers), from the variables of torchrun, srun and Slurm job arrays."""
    if "WORLD_SIZE" not in os.environ and "SLURM_STEP_NUM_TASKS" in os.environ:
        rank = _variable("SLURM_PROCID", 0)
        ranks = _variable("SLURM_STEP_NUM_TASKS", 1)
    else:
        rank = _variable("RANK", 0)
        ranks = _variable("WORLD_SIZE", 1)
    tasks = range(
        _variable("SLURM_ARRAY_TASK_MIN", 0),
        _variable("SLURM_ARRAY_TASK_MAX", 0) + 1,
        _variable("SLURM_ARRAY_TASK_STEP", 1),
    )
    if len(tasks) != _variable("SLURM_ARRAY_TASK_COUNT", 1):
        raise Refusal("the Slurm array has gaps; use an unbroken range such as --array=0-7")
    task = tasks.index(_variable("SLURM_ARRAY_TASK_ID", 0))
    return task * ranks + rank, len(tasks) * ranks


@contextmanager
def leaving_together() -> Iterator[None]:
    """Under torchrun, wait at the end for the other workers: it kills all once one exits with 1."""
    workers = _variable("WORLD_SIZE", 1)
    if "TORCHELASTIC_RUN_ID" not in os.environ or workers == 1:
        yield
        return
    board, _, _ = next(torch.distributed.rendezvous("env://"))  # torchrun's own key-value store
    key = f"silentread/finished/{_variable('TORCHELASTIC_RESTART_COUNT', 0)}"
    yield
    with suppress(torch.distributed.DistError):  # whoever holds the store may leave first
        board.add(key, 1)
        while board.add(key, 0) < workers:
            time.sleep(0.2)
