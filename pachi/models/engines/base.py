"""What every engine does."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from pachi._plumbing.sizes import BLOCK_PX, BLOCK_TILES, TILE_PX

# Arrays by name, each with a row per tile:
#   maps           C x 7 x 7 float16, if asked for
#   features       C, the maps' mean
# and, if the engine has heads:
#   probabilities  one for each class of each task
#   evidence       category classes x 4 x 4, where in the tile each class's logit comes from
Scores = dict[str, NDArray[Any]]
HEAD_OUTPUTS = ("probabilities", "evidence")
# How far a faster route may move the answers from PyTorch's in fp32.
MAX_MEAN_ERROR, MAX_ERROR, MIN_COSINE = 0.005, 0.05, 0.999


@dataclass(frozen=True)
class Network:
    """What an engine runs."""

    backbones: dict[str, str]
    view: Path | None  # The folder of its heads, if it has any.
    side_px: int = TILE_PX  # Of the pictures that it takes.
    in_floats: bool = False  # Its features are kept, and int8 would move them.


class Engine(Protocol):
    name: str

    def run(self, batches: Iterable[NDArray[Any]], maps: bool = False) -> Iterator[Scores]:
        """Score each batch, in order: uint8 tiles or blocks, channels last, or float16 maps."""


def tiles_in(side_px: int) -> int:
    """How many rows of scores a picture gives."""
    return BLOCK_TILES**2 if side_px == BLOCK_PX else 1


def join(parts: Sequence[Scores]) -> Scores:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


@dataclass(frozen=True)
class Drift:
    mean_error: float  # Of the probability that moves most.
    max_error: float
    min_cosine: float  # Of features.

    @property
    def keeps_answers(self) -> bool:
        return self.mean_error <= MAX_MEAN_ERROR and self.max_error <= MAX_ERROR

    @property
    def keeps_features(self) -> bool:
        return self.min_cosine > MIN_COSINE


def drift(found: Scores, exact: Scores) -> Drift:
    errors = np.abs(found.get("probabilities", 0) - exact.get("probabilities", np.zeros(1)))
    a, b = found["features"], exact["features"]
    cosines = (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    return Drift(float(errors.mean(axis=0).max()), float(errors.max()), float(cosines.min()))


def in_batches(
    score: Callable[[Iterator[NDArray[Any]]], Iterator[Scores]], batches: Iterable[NDArray[Any]]
) -> Iterator[Scores]:
    """Let ``score`` cut the stream of rows as suits it, and give them back in ``batches``' sizes.

    Work then flows across the ends of batches and slides, where cores would otherwise idle.
    """
    sizes: deque[int] = deque()

    def counted() -> Iterator[NDArray[Any]]:
        for batch in batches:
            sizes.append(len(batch) * tiles_in(batch.shape[2]))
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
