"""Running many independent fits: on every core, and each only once, even across a kill."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from pachi._plumbing.files import atomic_write
from pachi._plumbing.processes import forked_map, usable_cores
from pachi._plumbing.progress import progress
from pachi._plumbing.versions import code_digest
from pachi.errors import InputError
from pachi.models.engines.devices import Compute, claim_device


@contextmanager
def training_device(compute: Compute) -> Iterator[tuple[str, int]]:
    """The device, and how many fits run at once."""
    with claim_device(compute.on_gpu) as device:
        yield device, usable_cores(compute.threads) if device == "cpu" else 1


def check_finite(state: dict[str, Tensor]) -> dict[str, Tensor]:
    if not all(torch.isfinite(values).all() for values in state.values()):
        raise InputError("Training diverged: its weights are not finite. Try another seed=.")
    return state


def is_whole(path: Path) -> bool:
    try:
        with safe_open(path, "pt"):
            return True
    except OSError, SafetensorError:
        return False


def _can_fork() -> bool:
    """Where PyTorch sees any device, a forked child can neither go backward nor step with Adam."""
    has_plugin = hasattr(torch, torch._C._get_privateuse1_backend_name())
    return not (torch.accelerator.is_available() or has_plugin)


def run_fits[Fit](
    fits: Sequence[tuple[str, Fit]],
    run: Callable[[Fit], dict[str, Tensor]],
    cache: Path,
    workers: int,
) -> Sequence[dict[str, Tensor]]:
    """The tensors that each fit gives. Its key must change whenever they would."""
    by_key = dict(fits)
    code = code_digest(
        "training/fit", "training/correct", "training/benchmarks/run", "models/network"
    )
    paths = {key: cache / f"fits-{code}" / f"{key}.safetensors" for key in by_key}

    def run_and_save(key: str) -> None:
        torch.set_num_threads(1)  # Also keeps the result the same on any number of cores.
        tensors = {name: value.cpu().contiguous() for name, value in run(by_key[key]).items()}
        with atomic_write(paths[key]) as partial:
            save_file(tensors, partial)

    if missing := [key for key in by_key if not is_whole(paths[key])]:
        done = forked_map(run_and_save, missing, min(workers, len(missing)) if _can_fork() else 1)
        for _ in progress("Fitting", "heads", done, len(missing)):
            pass
    return [load_file(paths[key]) for key, _ in fits]
