"""Fitting the slide call: the weights of its questions, and the risk that it takes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from pachi._plumbing.pixels import Array
from pachi.aggregate.lesions import MISS_COST, asked_among, call_limits, lesion_features
from pachi.aggregate.tiles import TileMap
from pachi.models.rules import CallRule, LesionFit

# With higher levels too, a fit rests on how sure the networks are of their own data. Tumours on
# other laboratories' scans are as large, but less certain.
LEVELS = [0.5]
FOCUS_CONFIDENCE = 0.5
CERTAIN_AREA_TILES = 48  # It only caps a `min_fraction` that a user sets.
WEIGHT_PENALTY = 0.01
REAL_SLIDE_WEIGHT = 20  # In assembled slides.
ERROR_COST = 3  # Of a false alarm, in slides left for review.
# Where several cost the same, the one that exact probabilities would ask for comes first.
RISKS = sorted((n / 100 for n in range(5, 31)), key=lambda risk: abs(risk - 1 / ERROR_COST))


@dataclass(frozen=True)
class Known:
    """A slide whose class is known, and whose tiles no network was trained on."""

    features: Array
    label: int
    is_real: bool

    @classmethod
    def of(cls, tiles: TileMap, label: int, first_tumour: int, is_real: bool = False) -> Known:
        return cls(lesion_features(tiles, LEVELS, first_tumour), label, is_real)


def unfitted_rule(tiers: Sequence[list[str]], tile_mm2: float) -> CallRule:
    """With thresholds that hold no call back."""
    confidence = [FOCUS_CONFIDENCE] * (len(tiers) - 1)
    certain = round(CERTAIN_AREA_TILES * tile_mm2, 3)
    return CallRule(list(tiers), confidence, 0, 0, certain, FOCUS_CONFIDENCE)


def _logistic(features: Array, yes: Array, weights: Array) -> list[float]:
    """Only the constant may be negative. Slides of either answer count alike in all."""
    weights = weights / np.bincount(yes, weights, 2)[yes.astype(int)] / 2
    penalty = WEIGHT_PENALTY * (np.arange(features.shape[1]) > 0)

    def loss(own: Array) -> tuple[float, Array]:
        logits = features @ own
        value = weights @ (np.logaddexp(0, logits) - yes * logits) + penalty @ own**2 / 2
        return float(value), (weights * (expit(logits) - yes)) @ features + penalty * own

    bounds = [(None, None)] + [(0, None)] * (features.shape[1] - 1)
    found = minimize(loss, np.zeros(len(bounds)), jac=True, method="L-BFGS-B", bounds=bounds)
    return [round(float(weight), 4) for weight in found.x]


def _answers(scores: Array, risk: float) -> dict[str, Array]:
    low, high = call_limits(risk)
    return {"called": scores >= high, "cleared": scores < low}


def _outcomes(scores: Array, is_tumour: Array, risk: float) -> dict[str, float]:
    """The shares of slides with tumour, and of the others, that are called so or cleared."""
    return {
        f"{name}_{answer}": round(float(given[among].mean()), 3)
        for name, among in (("tumour", is_tumour), ("others", ~is_tumour))
        for answer, given in _answers(scores, risk).items()
        if among.any()
    }


def fit_call(
    slides: Sequence[Known], first_tumour: int
) -> tuple[LesionFit, dict[str, dict[str, float]]]:
    """The fit, and how it did on the assembled and the real slides that it was fitted on."""
    features, labels, is_real = (
        np.array([getattr(slide, name) for slide in slides])
        for name in ("features", "label", "is_real")
    )
    weights, classes = np.where(is_real, REAL_SLIDE_WEIGHT, 1.0), features.shape[1] + 1
    is_tumour = labels >= first_tumour

    def fitted(number: int, weights: Array) -> list[float]:
        among = np.isin(labels, asked_among(number, first_tumour, classes))
        return _logistic(features[among, number - 1], labels[among] >= number, weights[among])

    scores = expit(features[:, first_tumour - 1] @ fitted(first_tumour, weights))
    # Which kind of tumour it is, or which mild class, is fitted most on the slides that get a call.
    sure = weights * np.where(is_tumour, scores, 1 - scores) ** 2
    questions = [fitted(n, weights if n == first_tumour else sure) for n in range(1, classes)]

    def cost(risk: float) -> float:
        called, cleared = _answers(scores, risk).values()
        wrong = np.where(is_tumour, MISS_COST * cleared, called)
        return float(weights @ (ERROR_COST * wrong + ~(called | cleared)))

    risk = min(RISKS, key=cost)
    return LesionFit(LEVELS, questions, risk), {
        kind: {"slides": int(among.sum()), **_outcomes(scores[among], is_tumour[among], risk)}
        for kind, among in (("assembled_slides", ~is_real), ("real_slides", is_real))
        if among.any()
    }
