"""From tile probabilities to a slide call.

Every test here counts tiles above a threshold, and none averages a tile with others. So more
tumour, or more certain tumour, can never make a call milder.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pachi._plumbing.pixels import Array
from pachi.aggregate.foci import label_regions, tier_probability
from pachi.models.description import CallRule

UNDETERMINED = "undetermined"
MIN_TILES = 3
MAX_SEVERE_SHARE = 1 / 3  # No slide is cleared while the worst tier is this likely.


@dataclass(frozen=True)
class Call:
    category: str  # Empty if there is no call; ``reason`` then says why.
    reason: str
    support: Array  # For each tile, whether the call rests on it.
    probabilities: Array  # Their mean over those tiles.


def call_slide(
    places: Array, areas_mm2: Array, probabilities: Array, classes: Sequence[str], rule: CallRule
) -> Call:
    """``places`` holds each tile's row and column, and ``probabilities`` a column a class."""
    everywhere = np.ones(len(places), bool)
    shares = [tier_probability(probabilities, classes, tier) for tier in rule.tiers]
    suspicious = shares[-1] >= rule.focus_confidence

    def resting_on(support: Array, category: str, reason: str = "") -> Call:
        mean = np.average(probabilities[support], axis=0, weights=areas_mm2[support])
        return Call(category, reason, support, mean)

    if len(places) < MIN_TILES:
        reason = f"Too little tissue: {len(places)} usable tile(s), and a call needs {MIN_TILES}."
        return resting_on(everywhere, "", reason)
    # A share of the clear tissue, since false regions grow with it, capped so as to hide no tumour.
    enough = min(rule.min_fraction * areas_mm2[~suspicious].sum(), rule.certain_area_mm2)

    def lesion(chosen: Array, share: float = 1) -> Array | None:
        regions = label_regions(places, chosen)
        found = chosen & (np.bincount(regions, areas_mm2)[regions] >= share * rule.min_area_mm2)
        return found if found.any() and areas_mm2[found].sum() >= share * enough else None

    def call_tier(number: int) -> Call | None:
        tier = rule.tiers[number]
        if (found := lesion(shares[number] >= rule.confidence[number - 1])) is None:
            return None
        leading = probabilities[:, [classes.index(name) for name in tier]].argmax(axis=1)
        # Half of the area is enough, so that the worse class is called wherever it is the larger.
        for index in reversed(range(1, len(tier))):
            if (own := lesion(found & (leading >= index), 0.5)) is not None:
                return resting_on(own, tier[index])
        return resting_on(found, tier[0])

    if call := call_tier(len(rule.tiers) - 1):
        return call
    if suspicious.any():
        reason = f"Suspicious of {' or '.join(rule.tiers[-1])}, but too small or uncertain to call."
        return resting_on(suspicious, "", reason)
    means = [np.average(share, weights=areas_mm2) for share in shares]
    rival = len(means) - 1
    if means[-1] <= MAX_SEVERE_SHARE:
        for number in reversed(range(1, len(rule.tiers) - 1)):
            if call := call_tier(number):
                return call
        if not (rival := int(np.argmax(means))):
            return resting_on(everywhere, rule.tiers[0][0])
    reason = (
        f"Weak evidence: {' or '.join(rule.tiers[rival])} has a mean probability of "
        f"{means[rival]:.0%}, but too little of the tissue is confident."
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
