"""Calling a slide by thresholds alone, as `paper` and the models of formats 1 to 3 do.

Every test here counts tiles above a threshold, and none averages a tile with others. So more
tumour, or more certain tumour, can never make a call milder.
"""

from dataclasses import dataclass

import numpy as np

from pachi._plumbing.pixels import Array
from pachi.aggregate.call import Call
from pachi.aggregate.foci import find_foci
from pachi.aggregate.tiles import TileMap
from pachi.models.rules import CallRule

MAX_SEVERE_SHARE = 1 / 3  # No slide is cleared while the worst tier is this likely.


def large_enough(tiles: TileMap, chosen: Array, rule: CallRule, share: float = 1) -> Array | None:
    """The ``chosen`` tiles in regions of the rule's least area, if they add up to enough."""
    areas, clear = tiles.areas_mm2, tiles.probability_of(rule.tumour) < rule.focus_confidence
    # A share of the clear tissue, since false regions grow with it, capped so as to hide no tumour.
    enough = min(rule.min_fraction * areas[clear].sum(), rule.certain_area_mm2)
    regions = tiles.regions(chosen)
    found = chosen & (np.bincount(regions, areas)[regions] >= share * rule.min_area_mm2)
    return found if found.any() and areas[found].sum() >= share * enough else None


def area_test(rule: CallRule) -> str:
    return (
        f"tiles with a probability of {rule.confidence[-1]:g} or more formed regions of at least "
        f"{rule.min_area_mm2:g} mm², which added up to {rule.min_fraction:.0%} of the clear tissue "
        f"or to {rule.certain_area_mm2:g} mm²"
    )


@dataclass(frozen=True)
class ThresholdCaller:
    rule: CallRule

    def _tier(self, tiles: TileMap, number: int) -> tuple[str, str, Array] | None:
        rule, tier = self.rule, self.rule.tiers[number]
        confident = tiles.probability_of(tier) >= rule.confidence[number - 1]
        if (found := large_enough(tiles, confident, rule)) is None:
            return None
        leading = np.argmax([tiles.probability_of([name]) for name in tier], axis=0)
        # Half of the area is enough, so that the worse class is called wherever it is the larger.
        for index in reversed(range(1, len(tier))):
            if (own := large_enough(tiles, found & (leading >= index), rule, 0.5)) is not None:
                return tier[index], "", own
        return tier[0], "", found

    def _decide(self, tiles: TileMap) -> tuple[str, str, Array]:
        tiers, everywhere = self.rule.tiers, np.ones(len(tiles), bool)
        if found := self._tier(tiles, len(tiers) - 1):
            return found
        if (suspicious := tiles.probability_of(tiers[-1]) >= self.rule.focus_confidence).any():
            reason = f"Suspicious of {' or '.join(tiers[-1])}, but too small or uncertain to call."
            return "", reason, suspicious
        means = [np.average(tiles.probability_of(t), weights=tiles.areas_mm2) for t in tiers]
        rival = len(means) - 1
        if means[-1] <= MAX_SEVERE_SHARE:
            for number in reversed(range(1, len(tiers) - 1)):
                if found := self._tier(tiles, number):
                    return found
            if not (rival := int(np.argmax(means))):
                return tiers[0][0], "", everywhere
        reason = (
            f"Weak evidence: {' or '.join(tiers[rival])} has a mean probability of "
            f"{means[rival]:.0%}, but too little of the tissue is confident."
        )
        return "", reason, everywhere

    def call(self, tiles: TileMap) -> Call:
        """Its probabilities are not calibrated: the best focus's score, shared out by class."""
        category, reason, support = self._decide(tiles)
        foci, tumour = find_foci(tiles, self.rule), np.isin(tiles.classes, self.rule.tumour)
        score = foci[0].score if foci else tiles.probability_of(self.rule.tumour).max()
        mean = tiles.mean_over(support) + 1e-12
        scale = np.where(tumour, score / mean[tumour].sum(), (1 - score) / mean[~tumour].sum())
        return Call(category, reason, support, mean * scale)

    def describe(self) -> str:
        return (
            f"No slide with a focus was cleared. A slide was called {' or '.join(self.rule.tumour)}"
            f" if {area_test(self.rule)}."
        )
