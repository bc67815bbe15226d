"""From what the wide view and the close view say of a tile to one answer."""

import numpy as np
from scipy.special import softmax

from pachi._plumbing.pixels import Array

CLOSE_SHARE = 0.5  # Of a tile's logits.
# The close view's share rises from nothing to that between these probabilities of tumour in the
# wide view. A sharp step would let a rounding error change a tile's answer.
DOUBT = (0.2, 0.3)


def close_shares(wide_logits: Array, is_tumour: Array) -> Array:
    """For each tile, how much a close look counts. Where that is nothing, it needs none."""
    return np.asarray(np.interp(softmax(wide_logits, axis=1) @ is_tumour, DOUBT, (0, CLOSE_SHARE)))


def blended(wide_logits: Array, close_logits: Array, shares: Array | float = CLOSE_SHARE) -> Array:
    return np.asarray(wide_logits + np.reshape(shares, (-1, 1)) * (close_logits - wide_logits))
