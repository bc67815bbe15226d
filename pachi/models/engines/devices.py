"""Counting GPUs without importing torch, and sharing them out between jobs."""

import ctypes
import fcntl
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pachi.errors import JobError


@cache
def gpu_count() -> int:
    """How many CUDA devices this process may use."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return 0
    return count.value


@dataclass(frozen=True)
class Compute:
    """Where and how a network runs. None of it changes the answers."""

    device: str = "auto"
    engine: str = "auto"
    threads: int | None = None
    weights: Path | None = None

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda" or (self.device == "auto" and gpu_count() > 0)


def _lock_files() -> list[Path]:
    """A file for each visible device, named so that differently masked jobs agree on it."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",")[: gpu_count()] if visible else map(str, range(gpu_count()))
    # Slurm shows each job its own device as number 0.
    owner = f"{os.getuid()}-{os.environ.get('SLURM_JOB_ID', 'local')}"
    folder = Path(tempfile.gettempdir())
    return [folder / f"pachi-{owner}-gpu-{name.strip().replace('/', '-')}.lock" for name in names]


@contextmanager
def claim_device(gpu: bool) -> Iterator[str]:
    """``cpu``, or a GPU that no other pachi job of this user holds; waits until one is free."""
    if not gpu:
        yield "cpu"
        return
    if not gpu_count():
        raise JobError(
            "device=cuda was asked for, but no GPU is visible. Check `nvidia-smi`, "
            "CUDA_VISIBLE_DEVICES and the job's GPU request, or pass device=cpu."
        )
    while True:
        for index, path in enumerate(_lock_files()):
            with path.open("a") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                try:
                    yield f"cuda:{index}"
                finally:
                    fcntl.flock(file, fcntl.LOCK_UN)  # Forked children share the open file.
                return
        time.sleep(0.2)
