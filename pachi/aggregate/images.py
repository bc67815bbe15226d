"""From a patch's tiles to the patch."""

import numpy as np
from scipy.special import softmax

from pachi._plumbing.pixels import Array


def image_probabilities(tile_logits: Array) -> Array:
    """The softmax of the tiles' mean logits, or log probabilities. Classes are on the last axis."""
    return np.asarray(
        softmax(tile_logits.reshape(-1, tile_logits.shape[-1]).mean(axis=0, dtype=float))
    )
