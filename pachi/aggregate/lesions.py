"""Calling a slide from its lesions, by a small fitted model.

Each class above the background poses a question: is the slide at least that severe? A logistic
model answers it from the mass of the largest lesion that is, and from how much other tissue there
was. No mass has a negative weight, so more tumour never makes a call milder, and invasion is
judged on invasive lesions alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from pachi._plumbing.pixels import Array
from pachi.aggregate.call import Call
from pachi.aggregate.thresholds import area_test, large_enough
from pachi.aggregate.tiles import TileMap
from pachi.models.rules import CallRule, LesionFit

# Masses and areas count by their logarithms. Well below these, they count as nothing.
LEAST_MASS_MM2, LEAST_TISSUE_MM2 = 0.01, 10.0
MISS_COST = 2  # Of a tumour that is cleared, in false alarms: nobody looks at that slide again.


def call_limits(max_risk: float) -> tuple[float, float]:
    """The probabilities of tumour under which a slide is cleared, and from which it is called."""
    # The two meet at a half, where every slide gets a call.
    return max(max_risk / MISS_COST, 2 * max_risk - 0.5), 1 - max_risk


def lesion_features(tiles: TileMap, levels: Sequence[float], first_tumour: int) -> Array:
    """A row for each class above the background, in the order of ``LesionFit.weights``.

    A lesion is a connected region above a level, and its mass is its area times its excess.
    """
    rows, areas = [], tiles.areas_mm2
    for number in range(1, len(tiles.classes)):
        severe = tiles.probability_of(tiles.classes[min(number, first_tumour) :])
        # More tissue holds larger false lesions, so it counts against.
        tissue = -np.log1p(areas[severe <= min(levels)].sum() / LEAST_TISSUE_MM2)
        # A tile of tumour counts whole, for the worse classes or the milder. So a faint lesion
        # is not taken for the milder kind only because it is faint.
        severe = severe * (tiles.probability_of(tiles.classes[number:]) >= severe / 2)
        masses = [
            np.bincount(tiles.regions(severe > level), areas * (severe - level).clip(0)).max()
            for level in levels
        ]
        rows.append([1, *np.log1p(np.divide(masses, LEAST_MASS_MM2)), tissue])
    return np.array(rows)


def asked_among(number: int, first_tumour: int, classes: int) -> range:
    """The classes that a question lies between. Tumour or not is asked first, and of all."""
    if number == first_tumour:
        return range(classes)
    return range(number - 1, first_tumour if number < first_tumour else classes)


def class_probabilities(answers: Array, first_tumour: int) -> Array:
    """From each question's probability of yes."""
    classes = np.arange(len(answers) + 1)
    probabilities = np.ones(len(classes))
    for number, yes in enumerate(answers, 1):
        # A lesion too small to be surely tumour is also too small to be surely its worse kind.
        # That doubt is counted once, or every doubtful slide would lean to the milder kind.
        if number > first_tumour:
            yes = min(1, yes / answers[first_tumour - 1])
        among = np.array(asked_among(number, first_tumour, len(classes)))
        probabilities[among] *= np.where(among >= number, yes, 1 - yes)
    return probabilities


@dataclass(frozen=True)
class LesionCaller:
    rule: CallRule
    fit: LesionFit

    def call(self, tiles: TileMap) -> Call:
        rule, classes, (low, high) = self.rule, tiles.classes, call_limits(self.fit.max_risk)
        first, tumour = classes.index(rule.tumour[0]), tiles.probability_of(rule.tumour)
        features = lesion_features(tiles, self.fit.levels, first)
        answers = expit((features * self.fit.weights).sum(axis=1))
        score, probabilities = answers[first - 1], class_probabilities(answers, first)

        def called(number: int, end: int) -> Call:
            while number + 1 < end and answers[number] >= 0.5:
                number += 1
            own = tiles.probabilities[:, number]
            leads = tiles.probabilities.argmax(axis=1) == number
            support = leads | (own == own.max()) if number else np.ones(len(tiles), bool)
            return Call(classes[number], "", support, probabilities)

        if score < low:
            return called(0, first)
        reason = f"The probability of {' or '.join(rule.tumour)} is {score:.0%}"
        if score < high:
            reason += f": a call needs under {low:.0%}, or {high:.0%} or more."
        elif large_enough(tiles, tumour >= rule.confidence[-1], rule) is None:
            reason += ", but too few tiles meet min_confidence, min_area_mm2 and min_fraction."
        else:
            return called(first, len(classes))
        return Call("", reason, tumour >= min(rule.focus_confidence, tumour.max()), probabilities)

    def describe(self) -> str:
        rule, (low, high) = self.rule, call_limits(self.fit.max_risk)
        return (
            "Logistic models gave each slide's probabilities, from the mass of its largest "
            "connected lesions and the area of its other tissue. A slide was cleared if its "
            f"probability of {' or '.join(rule.tumour)} was under {low:g}, and called so from "
            f"{high:g}"
            + (f" if {area_test(rule)}." if rule.min_area_mm2 or rule.min_fraction else ".")
        )
