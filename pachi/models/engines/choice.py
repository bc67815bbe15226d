"""Choosing an engine for a machine, and fetching what it needs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from pachi._plumbing.processes import usable_cores
from pachi.models.description import weights_folder
from pachi.models.engines.base import Engine
from pachi.models.engines.devices import Compute, claim_device
from pachi.models.weights import verified_weights

if TYPE_CHECKING:
    from pachi.models.engines.cpu import Graphs

log = logging.getLogger(__name__)


def _graphs(
    backbones: dict[str, str], model: Path | None, compute: Compute, keeps_features: bool
) -> "Graphs | None":
    """None if PyTorch is to run the network."""
    if compute.engine == "torch":
        return None
    from pachi.models.engines.conversion import ConversionError
    from pachi.models.engines.cpu import convert

    try:
        return convert(backbones, model, weights_folder(model, compute.weights), keeps_features)
    except ConversionError as error:
        log.warning("%s, so PyTorch runs it.", error)
        return None


def prepare(
    backbones: dict[str, str],
    model: Path | None,
    compute: Compute,
    for_gpu: bool,
    keeps_features: bool,
) -> None:
    """Fetch and convert what ``open_engine`` will need, so that its jobs need no network."""
    if for_gpu or not _graphs(backbones, model, compute, keeps_features):
        for name, sha256 in backbones.items():
            verified_weights(name, sha256, weights_folder(model, compute.weights))


def _torch_engine(
    backbones: dict[str, str], model: Path | None, compute: Compute, device: str
) -> Engine:
    import torch

    from pachi.models.backbone import load_backbones
    from pachi.models.engines.pytorch import TorchEngine
    from pachi.models.heads import load_heads

    torch.set_num_threads(usable_cores(compute.threads))
    network = load_backbones(backbones, weights_folder(model, compute.weights))
    heads = load_heads(model) if model else None
    return TorchEngine(network, heads, device, tuned=compute.engine == "tuned")


@contextmanager
def open_engine(
    backbones: dict[str, str], model: Path | None, compute: Compute, keeps_features: bool = False
) -> Iterator[Engine]:
    """An engine for ``backbones``, and for the heads of ``model`` if there is one."""
    with claim_device(compute.on_gpu) as device:
        if device == "cpu" and (graphs := _graphs(backbones, model, compute, keeps_features)):
            from pachi.models.engines.cpu import open_cpu_engine

            engine: Engine = open_cpu_engine(graphs, compute)
        else:
            engine = _torch_engine(backbones, model, compute, device)
        log.info("Engine: %s", engine.name)
        yield engine
