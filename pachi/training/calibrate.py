"""What held-out patients say: a temperature, when to name a subtype, and how to call a slide."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import softmax

from pachi._plumbing.pixels import Array
from pachi.aggregate.call import among, call_slide
from pachi.models.description import CallRule

SUBTYPE_PRECISION, SUBTYPE_LOWER_BOUND, SUBTYPE_MIN_PATIENTS = 0.8, 0.65, 4
ASSEMBLED_SLIDES = 240
# Small slides too: smoothing dilutes a small lesion, while a large one passes any threshold.
SLIDE_SIDES_TILES = range(6, 13)
# Prior choices: no assembled slide is large enough to fit them on.
MIN_REGION_TILES, CERTAIN_AREA_TILES = 2.5, 60


def image_probabilities(logits: Sequence[Array], temperature: float) -> Array:
    """An image's probabilities are the mean of its tiles'."""
    return np.stack([softmax(tiles / temperature, axis=1).mean(axis=0) for tiles in logits])


def fit_temperature(logits: Sequence[Array], labels: Array) -> float:
    """The temperature that makes held-out images' labels most likely, classes counting alike."""
    weights = 1 / np.bincount(labels)[labels]
    tiles, counts = np.concatenate(logits), np.array([len(image) for image in logits])
    truth, starts = np.repeat(labels, counts), np.cumsum(counts) - counts

    def loss(log_temperature: float) -> float:
        right = softmax(tiles / np.exp(log_temperature), axis=1)[np.arange(len(tiles)), truth]
        return float(-weights @ np.log(np.add.reduceat(right, starts) / counts + 1e-9))

    # Bounded below, since a held-out set without an error would ask for certainty.
    return float(np.exp(minimize_scalar(loss, bounds=np.log([0.5, 50]), method="bounded").x))


def _wilson_lower(share: float, count: int) -> float:
    z = 1.645
    spread = z * np.sqrt(share * (1 - share) / count + z**2 / (4 * count**2))
    return float((share + z**2 / (2 * count) - spread) / (1 + z**2 / count))


def subtype_confidence(
    probabilities: Array, labels: Array, groups: Array, classes: list[str], allowed: list[str]
) -> float | None:
    """The lowest probability from which held-out patients' subtypes were reliably right."""
    fits = np.isin(np.array(classes)[labels], allowed)
    if len(set(labels[fits])) < 2:
        return None
    votes = among(probabilities[fits], classes, allowed)
    # A patient's images vote together, as a slide's tiles do.
    cases = np.unique(np.column_stack([groups[fits], labels[fits]]), axis=0)
    means = np.stack(
        [votes[(groups[fits] == g) & (labels[fits] == n)].mean(axis=0) for g, n in cases]
    )
    for threshold in np.arange(0.5, 0.96, 0.05):
        right = (means.argmax(axis=1) == cases[:, 1])[means.max(axis=1) >= threshold]
        if (
            len(right) >= SUBTYPE_MIN_PATIENTS
            and right.mean() >= SUBTYPE_PRECISION
            and _wilson_lower(right.mean(), len(right)) >= SUBTYPE_LOWER_BOUND
        ):
            return round(float(threshold), 2)
    return None


@dataclass(frozen=True)
class _Assembled:
    places: Array
    probabilities: Array
    tier: int


def _assemble(
    fields: Sequence[Array], tiers: Array, groups: Array, rng: np.random.Generator
) -> _Assembled:
    """Held-out fields, each rows x columns x classes, with a block of lesion on milder tissue."""
    tier = int(rng.choice(np.unique(tiers)))

    def pool(chosen: Array) -> Array:
        # A slide is one patient, whose errors go together: draw on few groups.
        few = rng.permutation(np.unique(groups[chosen]))[:2]
        return np.flatnonzero(chosen & np.isin(groups, few))

    lesion = pool(tiers == tier)
    milder = [
        pool(tiers == n) for n in np.unique(tiers) if n == 0 or (n < tier and rng.random() < 0.5)
    ]
    height, width = (int(np.median([field.shape[axis] for field in fields])) for axis in (0, 1))
    tiles = int(rng.choice(SLIDE_SIDES_TILES))
    rows, columns = (max(2, tiles // side) for side in (height, width))
    nearest = np.argsort(np.add.outer(np.arange(rows) * height, np.arange(columns) * width), None)
    block = nearest[: max(1, round(rng.uniform(0.15, 0.5) * rows * columns))]
    places, probabilities = [], []
    for cell in range(rows * columns):
        field = fields[rng.choice(lesion if cell in block else np.concatenate(milder))]
        field = field[:height, :width]
        corner = cell // columns * height, cell % columns * width
        places.append(np.argwhere(np.ones(field.shape[:2])) + corner)
        probabilities.append(field.reshape(-1, field.shape[2]))
    return _Assembled(np.concatenate(places), np.concatenate(probabilities), tier)


def fit_call_rule(
    fields: Sequence[Array],
    labels: Array,
    groups: Array,
    classes: list[str],
    tiers: list[list[str]],
    tile_mm2: float,
    max_distance: float,
) -> tuple[CallRule, dict[str, float]]:
    """Choose thresholds on slides assembled from held-out fields. Also returns how they did."""
    tier_of = {name: number for number, tier in enumerate(tiers) for name in tier}
    field_tiers = np.array([tier_of[classes[label]] for label in labels])
    rng = np.random.default_rng(0)
    slides = [_assemble(fields, field_tiers, groups, rng) for _ in range(ASSEMBLED_SLIDES)]
    truth = np.array([slide.tier for slide in slides])

    def called_tiers(rule: CallRule) -> Array:
        calls = (
            call_slide(s.places, np.full(len(s.places), tile_mm2), s.probabilities, classes, rule)
            for s in slides
        )
        return np.array([tier_of.get(call.category, -1) for call in calls])

    def merit(rule: CallRule, tier: int) -> float:
        """Sensitivity and specificity for this tier and above, the weaker counting double."""
        found = called_tiers(rule) >= tier
        both = found[truth >= tier].mean(), (~found[truth < tier]).mean()
        return float(sum(both) + min(both))

    rule = CallRule(
        tiers,
        [0.5] * (len(tiers) - 1),
        min_area_mm2=round(MIN_REGION_TILES * tile_mm2, 4),
        min_fraction=0.05,
        certain_area_mm2=round(CERTAIN_AREA_TILES * tile_mm2, 3),
        max_distance=max_distance,
    )
    for tier in reversed(range(1, len(tiers))):
        fractions = (0.03, 0.05, 0.08) if tier == len(tiers) - 1 else (rule.min_fraction,)
        candidates = [
            replace(
                rule,
                confidence=[*rule.confidence[: tier - 1], level / 20, *rule.confidence[tier:]],
                min_fraction=fraction,
            )
            for fraction, level in product(fractions, range(10, 19))
        ]
        merits = np.array([merit(candidate, tier) for candidate in candidates])
        tied = np.flatnonzero(merits >= merits.max() - 1e-9)
        rule = candidates[tied[len(tied) // 2]]
    called, top = called_tiers(rule), len(tiers) - 1
    return rule, {
        "slides": len(slides),
        "sensitivity": float((called[truth == top] == top).mean()),
        "specificity": float(np.isin(called[truth < top], range(top)).mean()),
        "no_call": float((called < 0).mean()),
    }
