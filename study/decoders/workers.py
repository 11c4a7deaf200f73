"""Work side by side on a CPU, in processes of one thread each.

Threads that share a small tensor wait for each other, all the more beside other programs, and
their number changes the last digits. Processes do neither.
"""

import multiprocessing
import os
import signal
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from silentread import Config
from study.data.folder import Source
from study.decoders.jobs import CODE, Job
from study.decoders.machine import Machine
from study.text import Refusal

AUTO = 0  # as many workers as the cores and the memory allow; only the console command asks for it
SMALL_WIDTH = 16  # a model up to this wide always gets one thread, so --jobs changes no result
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "RAYON_NUM_THREADS",
)
WORTH_WORKERS_BYTES = 200e6  # of recordings to filter
KERNEL_CACHES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")

_ticks: Any = None  # in a worker: a count of finished steps that the parent's bar shows


def tick() -> None:
    if _ticks is not None:
        with _ticks.get_lock():
            _ticks.value += 1


def _memory_bytes() -> float:
    """The machine's memory, or a container's or a Slurm job's share of it."""
    known = hasattr(os, "sysconf") and "SC_PHYS_PAGES" in os.sysconf_names
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if known else 8e9
    total = min(total, 2**20 * float(os.environ.get("SLURM_MEM_PER_NODE", 0)) or total)
    limit = Path("/sys/fs/cgroup/memory.max")
    share = limit.read_text().strip() if limit.exists() else "max"
    return min(total, float(share)) if share.isdigit() else total


def _fit_bytes(config: Config) -> float:
    """Roughly: torch and its kernels, the language model's block or a recording, and a batch."""
    samples = 600 * config.batch_runs * config.window_s * config.rate_hz
    return 2e9 + 200 * samples * config.width


def _keep_kernels(is_small: bool, spare_bytes: float) -> None:
    """Set how many compiled kernels oneDNN keeps. It reads this at its first, here or in a worker.

    It compiles one for each shape, and every batch has its own number of trials. A small model
    spends a tenth of its time on that, unless it has room for more than the usual 1,024. For a
    large one compiling is nothing, and kept kernels lie between freed tensors and grow the heap.
    """
    with_small_model = 4096 if spare_bytes > 1.5e9 else 1024
    for name in KERNEL_CACHES:
        os.environ.setdefault(name, str(with_small_model if is_small else 1))


def _start_worker(ticks: Any, threads: int) -> None:
    global _ticks
    _ticks = ticks
    torch.set_num_threads(threads)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed worker would leak

    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _call[Item, Outcome](function: Callable[[Item], Outcome], item: Item, code: str) -> Outcome:
    if code != CODE:
        raise Refusal("the source was edited as the workers started; run the command again")
    return function(item)


def _filter(job: Job, source: Source) -> None:
    job.data.prepared(source, job.config)


@contextmanager
def _as_workers_start(threads: int) -> Iterator[None]:
    """What a new process inherits: no bars, no Ctrl-C of its own, and no script to run again."""
    environment = dict(os.environ)
    main = sys.modules["__main__"]
    in_main_thread = threading.current_thread() is threading.main_thread()
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN) if in_main_thread else None
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)), TQDM_DISABLE="1")
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
        os.environ.clear()
        os.environ.update(environment)
        if handler is not None:
            signal.signal(signal.SIGINT, handler)


class Workers:
    """`jobs` processes, started when first needed. With None, all work is done in this one."""

    def __init__(
        self, jobs: int | None, configs: Sequence[Config], machine: Machine, launched: bool = False
    ) -> None:
        """A process that was `launched` beside others starts no more, unless it is asked to."""
        if jobs is not None and not 0 <= jobs <= 1024:
            raise Refusal(f"jobs is {jobs}; choose from 1 to 1024")
        cores = torch.get_num_threads()
        memory = 0.7 * _memory_bytes()
        needed = max(map(_fit_bytes, configs))
        may_tune = jobs is not None  # a plain call from Python leaves the process as it is
        if jobs == AUTO:
            jobs = None if launched else max(1, min(cores, int(memory // needed)))
        self.count = jobs or 1
        self.is_parallel = jobs is not None
        on_cpu = machine.device.type == "cpu"
        self.trains = self.is_parallel and on_cpu  # a GPU has one fit at a time
        is_small = all(config.width <= SMALL_WIDTH for config in configs)
        if may_tune:
            _keep_kernels(is_small, spare_bytes=memory / self.count - needed)
        self._threads = 1 if is_small else max(1, cores // min(self.count, len(configs)))
        self._pool: ProcessPoolExecutor | None = None
        self._ticks: Any = None

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, *error: object) -> None:
        if self._pool:
            for process in list(self._pool._processes.values()):
                process.kill()  # a fit goes on from its checkpoint
            self._pool.shutdown(cancel_futures=True)

    def _started(self) -> ProcessPoolExecutor:
        if self._pool is None:
            context = multiprocessing.get_context("spawn")
            self._ticks = context.Value("q", 0)
            with _as_workers_start(self._threads):
                self._pool = ProcessPoolExecutor(
                    self.count, context, _start_worker, (self._ticks, self._threads)
                )
                for _ in range(self.count):  # all start now, while the source is as ours is
                    self._pool.submit(int)
        return self._pool

    def each[Item, Outcome](
        self, function: Callable[[Item], Outcome], items: Sequence[Item], name: str, ticks: int = 0
    ) -> Iterator[Outcome]:
        """function(item) as each finishes. The bar counts items, or else calls of `tick`."""
        if not self.is_parallel or not items:
            yield from map(function, tqdm(items, name, delay=2, leave=False))
            return
        pool = self._started()
        self._ticks.value = 0
        with tqdm(desc=name, total=ticks or len(items), delay=2, leave=False) as bar:
            try:
                waiting = {pool.submit(_call, function, item, CODE) for item in items}
                while waiting:
                    done, waiting = wait(waiting, 0.5, FIRST_COMPLETED)
                    bar.update(self._ticks.get_obj().value - bar.n if ticks else len(done))
                    yield from (future.result() for future in done)
            except BrokenProcessPool:
                raise Refusal(
                    "a worker was killed, most likely for want of memory; give fewer --jobs, and "
                    "finished work is kept"
                ) from None

    def each_fit[Outcome](
        self, function: Callable[[Job], Outcome], jobs: Sequence[Job]
    ) -> Iterator[Outcome]:
        if not self.trains:
            return map(function, jobs)
        epochs = sum(job.config.epochs for job in jobs)
        return self.each(function, jobs, "epochs of all fits", ticks=epochs)

    def filter(self, job: Job) -> None:
        """Side by side, where that is worth starting workers. Otherwise `Data.study` does it."""
        data = job.data
        todo = [one for one in data.sources if not data.filtered_path(one, job.config).exists()]
        size = sum(stamp[0] for one in todo for stamp in one.stamps.values())
        if len(todo) > 1 and size > WORTH_WORKERS_BYTES:
            list(self.each(partial(_filter, job), todo, "filtering"))
