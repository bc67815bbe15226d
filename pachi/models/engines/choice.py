"""Choosing an engine for a machine, and fetching what it needs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pachi._plumbing.processes import usable_cores
from pachi._plumbing.sizes import BLOCK_PX, TILE_PX
from pachi.models.description import read_view, view_folders, weights_folder
from pachi.models.engines.base import Engine, Network
from pachi.models.engines.devices import Compute, claim_device
from pachi.models.weights import verified_weights

if TYPE_CHECKING:
    from pachi.models.engines.cpu import Graphs

log = logging.getLogger(__name__)


def _graphs(network: Network, compute: Compute) -> Graphs | None:
    """None if PyTorch is to run the network."""
    if compute.engine == "torch":
        return None
    from pachi.models.engines.conversion import ConversionError
    from pachi.models.engines.cpu import convert

    try:
        return convert(network, weights_folder(network.view, compute.weights))
    except ConversionError as error:
        log.warning("%s, so PyTorch runs it.", error)
        return None


def _networks(backbones: dict[str, str], model: Path | None, for_slides: bool) -> list[Network]:
    """That of each view, the close one first."""
    wide, side = view_folders(model)[1:] if model else [], BLOCK_PX if for_slides else TILE_PX
    return [Network(backbones, model), *(Network(read_view(w).backbones, w, side) for w in wide)]


def prepare(
    backbones: dict[str, str],
    model: Path | None,
    compute: Compute,
    for_gpu: bool,
    keeps_features: bool,
) -> None:
    """Fetch and convert what ``open_engines`` will need, so that its jobs need no network."""
    networks = _networks(backbones, model, for_slides=True)
    for network in networks + [replace(networks[0], in_floats=True)] * keeps_features:
        if for_gpu or not _graphs(network, compute):
            for name, sha256 in network.backbones.items():
                verified_weights(name, sha256, weights_folder(network.view, compute.weights))


def _engine(network: Network, compute: Compute, device: str) -> Engine:
    if device == "cpu" and (graphs := _graphs(network, compute)):
        from pachi.models.engines.cpu import open_cpu_engine

        return open_cpu_engine(graphs, compute)
    import torch

    from pachi.models.backbone import load_backbones
    from pachi.models.engines.pytorch import TorchEngine
    from pachi.models.heads import load_heads

    torch.set_num_threads(usable_cores(compute.threads))
    backbones = load_backbones(network.backbones, weights_folder(network.view, compute.weights))
    heads = load_heads(network.view) if network.view else None
    return TorchEngine(backbones, heads, device, tuned=compute.engine == "tuned")


@dataclass(frozen=True)
class Engines:
    views: list[Engine]  # The close one first.
    features: Engine  # The close one again, unless features are kept and int8 would move them.

    @property
    def name(self) -> str:
        return " and ".join(dict.fromkeys(engine.name for engine in self.views))


@contextmanager
def open_engines(
    backbones: dict[str, str],
    model: Path | None,
    compute: Compute,
    keeps_features: bool = False,
    for_slides: bool = True,
) -> Iterator[Engines]:
    """For ``backbones`` and, if there is a ``model``, for its heads and its wide view."""
    networks = _networks(backbones, model, for_slides)
    with claim_device(compute.on_gpu) as device:
        views = [_engine(network, compute, device) for network in networks]
        engines = Engines(views, views[0])
        if keeps_features and views[0].name.endswith("int8"):
            engines = Engines(views, _engine(replace(networks[0], in_floats=True), compute, device))
        log.info("Engine: %s", engines.name)
        yield engines
