"""What every engine does, and the choice between them."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from pachi.model.devices import claim_device, gpu_count
from pachi.settings import Settings
from pachi.workers import usable_cores

log = logging.getLogger(__name__)

# Arrays by name, each with a row per tile:
#   maps           C x 7 x 7 float16, if asked for
#   features       C, the maps' mean
# and, if the engine has heads:
#   probabilities  one for each class of each task
#   evidence       category classes x 4 x 4, where in the tile each class's logit comes from
#   distance       from the training data, in mean absolute deviations
Scores = dict[str, NDArray[Any]]
HEAD_OUTPUTS = ("probabilities", "evidence", "distance")


class Engine(Protocol):
    name: str

    def run(self, batches: Iterable[NDArray[Any]], maps: bool = False) -> Iterator[Scores]:
        """Score each batch, in order: uint8 N x 224 x 224 x 3 tiles, or float16 feature maps."""


@dataclass(frozen=True)
class Compute:
    """Where and how a network runs. None of it changes the answers."""

    device: str = "auto"
    engine: str = "auto"
    threads: int | None = None
    weights: Path | None = None

    @classmethod
    def of(cls, settings: Settings, threads: int | None = None) -> "Compute":
        weights = Path(settings.weights) if settings.weights else None
        return cls(settings.device, settings.engine, threads, weights)

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda" or (self.device == "auto" and gpu_count() > 0)


def join(parts: Sequence[Scores]) -> Scores:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def in_batches(
    score: Callable[[Iterator[NDArray[Any]]], Iterator[Scores]], batches: Iterable[NDArray[Any]]
) -> Iterator[Scores]:
    """Let ``score`` cut the stream of rows as suits it, and give them back in ``batches``' sizes.

    Work then flows across the ends of batches and slides, where cores would otherwise idle.
    """
    sizes: deque[int] = deque()

    def counted() -> Iterator[NDArray[Any]]:
        for batch in batches:
            sizes.append(len(batch))
            yield batch

    held: list[Scores] = []
    rows = 0
    for scores in score(counted()):
        held.append(scores)
        rows += len(scores["features"])
        while sizes and sizes[0] <= rows:
            size, joined = sizes.popleft(), join(held)
            yield {name: value[:size] for name, value in joined.items()}
            held, rows = [{name: value[size:] for name, value in joined.items()}], rows - size


def prepare(backbones: dict[str, str], model: Path | None, compute: Compute) -> None:
    """Fetch and convert what ``open_engine`` will need, so that its jobs need no network."""
    from pachi.model.conversion import converted_backbone, converted_heads
    from pachi.model.weights import verified_weights

    if not compute.on_gpu and compute.engine != "torch":
        converted = [converted_backbone(*item, compute.weights) for item in backbones.items()]
        if all(converted):
            if model:
                converted_heads(model)
            return
    for name, sha256 in backbones.items():
        verified_weights(name, sha256, compute.weights)


def _cpu_engine(backbones: dict[str, str], model: Path | None, compute: Compute) -> Engine | None:
    from pachi.model.conversion import converted_backbone, converted_heads
    from pachi.model.cpu_engine import CpuEngine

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

    from pachi.model.heads import load_heads
    from pachi.model.network import Backbone, Backbones
    from pachi.model.torch_engine import TorchEngine
    from pachi.model.weights import verified_weights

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
    with claim_device(compute.on_gpu) as device:
        engine = None
        if device == "cpu" and compute.engine != "torch":
            engine = _cpu_engine(backbones, model, compute)
        engine = engine or _torch_engine(backbones, model, compute, device, tiles)
        log.info("Engine: %s", engine.name)
        yield engine
