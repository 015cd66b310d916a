"""The platform, cores and memory that this process may use."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax
import psutil

Job = TypeVar("Job")

_THREADS_VARIABLE = "JAXRL_TABULAR_THREADS"
_CONTAINER_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")
_worker = threading.local()


class Cancelled(Exception):
    """Unwinds a job whose caller has stopped waiting for it."""


def platform() -> str:
    """Where JAX computes by default: "cpu", "gpu" or "tpu"."""
    device = jax.default_device.value
    return getattr(device, "platform", device) or jax.default_backend()


def thread_count() -> int:
    if setting := os.environ.get(_THREADS_VARIABLE):
        if not setting.isdecimal() or int(setting) < 1:
            raise ValueError(f"{_THREADS_VARIABLE} must be a positive integer, not {setting!r}")
        return int(setting)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_in_parallel(work: Callable[[Job], None], jobs: Iterable[Job]) -> None:
    """Do the jobs on all cores. The calling thread only waits, so Ctrl-C reaches it at once."""
    if hasattr(_worker, "stop"):  # Already a job among others: the cores are taken.
        for job in jobs:
            work(job)
        return

    stop, lock, pending = threading.Event(), threading.Lock(), iter(jobs)
    # JAX's context managers hold for one thread only.
    x64, device = jax.enable_x64.value, jax.default_device.value

    def take_jobs() -> None:
        _worker.stop = stop
        try:
            with jax.enable_x64(x64), jax.default_device(device):
                while not stop.is_set():
                    with lock:
                        job = next(pending, None)
                    if job is None:
                        return
                    work(job)
        except Cancelled:
            return
        except BaseException:
            stop.set()
            raise

    threads = thread_count()
    pool = ThreadPoolExecutor(threads, thread_name_prefix="jaxrl_tabular")
    try:
        for worker in [pool.submit(take_jobs) for _ in range(threads)]:
            worker.result()
    finally:
        stop.set()
        pool.shutdown(wait=False)


def concurrently(*calls: Callable[[], Any]) -> list[Any]:
    """The results of the calls, made as jobs of `run_in_parallel`."""
    results: list[Any] = [None] * len(calls)

    def call(number: int) -> None:
        results[number] = calls[number]()

    run_in_parallel(call, range(len(calls)))
    return results


def raise_if_cancelled() -> None:
    """Call this between the slices of a long job of `run_in_parallel`."""
    if _worker.stop.is_set():
        raise Cancelled


def require_memory(size: int, subject: str, remedy: str = "") -> None:
    """Refuse, before allocating anything, what would need more than the free memory."""
    free = psutil.virtual_memory().available
    if (
        _CONTAINER_MEMORY_LIMIT.exists()
        and (limit := _CONTAINER_MEMORY_LIMIT.read_text().strip()) != "max"
    ):
        free = min(free, int(limit) - psutil.Process().memory_info().rss)
    if size > free:
        raise MemoryError(
            f"{subject} needs about {size / 1e9:,.1f} GB of memory, "
            f"but {free / 1e9:,.1f} GB is free{remedy and '; '}{remedy}"
        )
