"""From tile probabilities to a slide call: the most severe class with enough confident area."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from pachi._plumbing.pixels import Array
from pachi.models.description import CallRule

UNDETERMINED = "undetermined"
MIN_TILES = 3
MAX_SEVERE_SHARE = 1 / 3  # The background is not called while the worst tier is this likely.
_NEIGHBOURS = np.outer([1, 2, 1], [1, 2, 1]).astype(float)


@dataclass(frozen=True)
class Call:
    category: str  # Empty if there is no call; ``reason`` then says why.
    reason: str
    support: Array  # For each tile, whether the call rests on it.
    probabilities: Array  # Their mean over those tiles.


def smooth(places: Array, probabilities: Array) -> Array:
    """Average each tile with its neighbours, so that no stray tile is confident."""
    grid = np.zeros((*(places.max(axis=0) + 1), probabilities.shape[1]))
    grid[tuple(places.T)] = probabilities
    near = ndimage.convolve(grid, _NEIGHBOURS[..., None], mode="constant")[tuple(places.T)]
    return np.asarray(near / near.sum(axis=1, keepdims=True))


def _connected(places: Array, chosen: Array, areas: Array, min_area_mm2: float) -> Array:
    """Of the ``chosen`` tiles, those in a connected region of at least that area."""
    grid = np.zeros(places.max(axis=0) + 1, bool)
    grid[tuple(places.T)] = chosen
    regions = ndimage.label(grid, np.ones((3, 3)))[0][tuple(places.T)]
    return np.asarray(chosen & (np.bincount(regions, areas)[regions] >= min_area_mm2))


def call_slide(
    places: Array, areas_mm2: Array, probabilities: Array, classes: Sequence[str], rule: CallRule
) -> Call:
    """``places`` holds each tile's row and column, and ``probabilities`` a column a class."""
    everywhere = np.ones(len(places), bool)

    def resting_on(support: Array, category: str, reason: str = "") -> Call:
        mean = np.average(probabilities[support], axis=0, weights=areas_mm2[support])
        return Call(category, reason, support, mean)

    if len(places) < MIN_TILES:
        reason = f"Too little tissue: {len(places)} usable tile(s), and a call needs {MIN_TILES}."
        return resting_on(everywhere, "", reason)
    # A share of the tissue, since false regions grow with it, capped so as not to hide a tumour.
    enough = min(rule.min_fraction * areas_mm2.sum(), rule.certain_area_mm2)

    def region(chosen: Array) -> Array | None:
        found = _connected(places, chosen, areas_mm2, rule.min_area_mm2)
        return found if found.any() and areas_mm2[found].sum() >= enough else None

    smoothed = smooth(places, probabilities)
    for tier, confidence in reversed(list(zip(rule.tiers[1:], rule.confidence, strict=True))):
        within = smoothed[:, [classes.index(name) for name in tier]]
        if (lesion := region(within.sum(axis=1) >= confidence)) is None:
            continue
        for index in reversed(range(len(tier))):
            if (own := region(lesion & (within.argmax(axis=1) == index))) is not None:
                return resting_on(own, tier[index])
        return resting_on(lesion, tier[within[lesion].mean(axis=0).argmax()])
    call = resting_on(everywhere, rule.tiers[0][0])
    shares = [sum(call.probabilities[classes.index(name)] for name in tier) for tier in rule.tiers]
    if np.argmax(shares) == 0 and shares[-1] <= MAX_SEVERE_SHARE:
        return call
    rival = np.argmax(shares) or len(shares) - 1
    reason = (
        f"Weak evidence: {' or '.join(rule.tiers[rival])} has a mean probability of "
        f"{shares[rival]:.0%}, but too little of the tissue is confident."
    )
    return resting_on(everywhere, "", reason)


def among(probabilities: Array, classes: Sequence[str], allowed: Sequence[str]) -> Array:
    """Probabilities given that the class is one of ``allowed``."""
    kept = (probabilities + 1e-12) * np.isin(classes, allowed)
    return np.asarray(kept / kept.sum(axis=-1, keepdims=True))


def vote_subtype(
    call: Call, areas_mm2: Array, probabilities: Array, classes: Sequence[str], rule: CallRule
) -> tuple[Array, str] | None:
    """The lesion tiles' mean among the subtypes that fit, and the subtype that it carries."""
    if call.category not in rule.subtypes:
        return None
    votes = among(probabilities[call.support], classes, rule.subtypes[call.category])
    mean = np.average(votes, axis=0, weights=areas_mm2[call.support])
    needed = rule.subtype_confidence.get(call.category)
    carried = needed is not None and mean.max() >= needed
    return mean, classes[int(mean.argmax())] if carried else UNDETERMINED
