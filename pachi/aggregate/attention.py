"""From a slide-level model's probabilities to a class, for a slide or for a patient."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pachi._plumbing.pixels import Array
from pachi.aggregate.call import Call
from pachi.aggregate.tiles import TileMap
from pachi.models.rules import Pooling

# A tile's attention is shown against an even share: under it, or from these times as much.
BAND_EDGES = (1, 2, 4, 8)
BAND_NAMES = ["attention under 1x", *(f"attention from {edge}x" for edge in BAND_EDGES)]


def name_class(probabilities: Array, classes: Sequence[str], rule: Pooling) -> tuple[str, str]:
    """The class, or else nothing and the reason."""
    top, confidence = classes[int(probabilities.argmax())], probabilities.max()
    if rule.min_confidence is None:
        return "", "This model was not reliable on held-out patients, so it names no class."
    if confidence < rule.min_confidence:
        return "", (
            f"Weak evidence: {top} has a probability of {confidence:.0%}, and a call needs "
            f"{rule.min_confidence:.0%}."
        )
    return top, ""


@dataclass(frozen=True)
class AttentionCaller:
    rule: Pooling

    def call(self, tiles: TileMap) -> Call:
        assert tiles.pooled is not None
        category, reason = name_class(tiles.pooled, tiles.classes, self.rule)
        return Call(category, reason, np.ones(len(tiles), bool), tiles.pooled)

    def describe(self) -> str:
        level = self.rule.min_confidence
        return "No class was named." if level is None else f"A class was named from {level:g}."


def attention_bands(attention: Array) -> Array:
    return np.digitize(attention * len(attention), BAND_EDGES)
