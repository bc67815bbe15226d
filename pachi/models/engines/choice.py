"""Choosing an engine for a machine, and fetching what it needs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from pachi._plumbing.processes import usable_cores
from pachi.models.description import weights_folder
from pachi.models.engines.base import Engine
from pachi.models.engines.devices import Compute, claim_device

log = logging.getLogger(__name__)


def prepare(backbones: dict[str, str], model: Path | None, compute: Compute) -> None:
    """Fetch and convert what ``open_engine`` will need, so that its jobs need no network."""
    from pachi.models.engines.conversion import converted_backbone, converted_heads
    from pachi.models.weights import verified_weights

    compute = replace(compute, weights=weights_folder(model, compute.weights))
    if not compute.on_gpu and compute.engine != "torch":
        converted = [converted_backbone(*item, compute.weights) for item in backbones.items()]
        if all(converted):
            if model:
                converted_heads(model)
            return
    for name, sha256 in backbones.items():
        verified_weights(name, sha256, compute.weights)


def _cpu_engine(backbones: dict[str, str], model: Path | None, compute: Compute) -> Engine | None:
    from pachi.models.engines.conversion import converted_backbone, converted_heads
    from pachi.models.engines.cpu import CpuEngine

    folders = []
    for name, sha256 in backbones.items():
        if (folder := converted_backbone(name, sha256, compute.weights)) is None:
            log.warning("The CPU engine cannot convert %s, so PyTorch runs it.", name)
            return None
        folders.append(folder)
    return CpuEngine(folders, converted_heads(model) if model else None, compute.threads)


def _torch_engine(
    backbones: dict[str, str], model: Path | None, compute: Compute, device: str, tiles: int
) -> Engine:
    import torch

    from pachi.models.engines.pytorch import TorchEngine
    from pachi.models.heads import load_heads
    from pachi.models.network import Backbone, Backbones
    from pachi.models.weights import verified_weights

    torch.set_num_threads(usable_cores(compute.threads))
    network = Backbones(
        Backbone(name, verified_weights(name, sha256, compute.weights))
        for name, sha256 in backbones.items()
    )
    heads = load_heads(model) if model else None
    return TorchEngine(network, heads, device, tuned=compute.engine == "tuned", tiles=tiles)


@contextmanager
def open_engine(
    backbones: dict[str, str], model: Path | None, compute: Compute, tiles: int = 0
) -> Iterator[Engine]:
    """An engine for ``backbones`` and the heads of ``model``, for a job of about ``tiles``."""
    compute = replace(compute, weights=weights_folder(model, compute.weights))
    with claim_device(compute.on_gpu) as device:
        engine = None
        if device == "cpu" and compute.engine != "torch":
            engine = _cpu_engine(backbones, model, compute)
        engine = engine or _torch_engine(backbones, model, compute, device, tiles)
        log.info("Engine: %s", engine.name)
        yield engine
