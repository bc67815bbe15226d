"""Counting GPUs without importing torch, checking them, and sharing them out between jobs."""

import ctypes
import fcntl
import logging
import os
import re
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pachi.errors import JobError

log = logging.getLogger(__name__)

CUDA_12_PACKAGES = "torch==2.10.0 torchvision==0.25.0"  # As in envs/pachi-cuda12.yaml.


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


@cache
def gpu_obstacle() -> str:
    """Why PyTorch cannot use the visible GPUs, with the remedy. Empty if it can."""
    import torch

    build = f"torch {torch.__version__}"
    older = (
        "For a driver before 580, or a V100, set cuda=12 with --use-conda, or run "
        f"`pip install {CUDA_12_PACKAGES}`."
    )
    if not torch.version.cuda:
        return f"{build} is built without CUDA. Install a build that has it."
    with warnings.catch_warnings(action="ignore"):
        if not torch.cuda.is_available():
            return (
                f"its driver does not run CUDA {torch.version.cuda}, which {build} needs. {older}"
            )
        oldest = min(int(re.sub(r"\D", "", name)) for name in torch.cuda.get_arch_list())
        for index in range(torch.cuda.device_count()):
            major, minor = torch.cuda.get_device_capability(index)
            if 10 * major + minor < oldest:
                return (
                    f"{torch.cuda.get_device_name(index)} has compute capability {major}.{minor}, "
                    f"and {build} needs {oldest / 10}. {older}"
                )
    return ""


def require_gpu() -> None:
    """Raises JobError unless a GPU can be used."""
    if not gpu_count():
        raise JobError(
            "device=cuda was asked for, but no GPU is visible. Check `nvidia-smi`, "
            "CUDA_VISIBLE_DEVICES and the job's GPU request, or pass device=cpu."
        )
    if obstacle := gpu_obstacle():
        raise JobError(f"The GPU cannot be used: {obstacle} To do without it, pass device=cpu.")


@cache
def _gpu_is_usable() -> bool:
    if obstacle := gpu_obstacle():
        log.warning("The CPU is used, since the GPU cannot be: %s", obstacle)
    return not obstacle


@dataclass(frozen=True)
class Compute:
    """Where and how a network runs. None of it changes the answers."""

    device: str = "auto"
    engine: str = "auto"
    threads: int | None = None
    weights: Path | None = None

    @property
    def on_gpu(self) -> bool:
        """Raises JobError if a GPU was asked for and cannot be used."""
        if self.device == "cuda":
            require_gpu()
            return True
        return self.device == "auto" and gpu_count() > 0 and _gpu_is_usable()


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
