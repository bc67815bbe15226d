"""Choosing the slide call's thresholds, on slides assembled from held-out tiles."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator
from scipy.special import softmax

from pachi._plumbing.pixels import Array
from pachi.aggregate.call import call_slide
from pachi.aggregate.foci import tier_probability
from pachi.models.description import CallRule
from pachi.training.from_slides import BLOCK_TILES
from pachi.training.task import Trained

ASSEMBLED_SLIDES = 300
SLIDE_SIDES_BLOCKS = (2, 3, 4, 6, 10, 20)  # At 1.1 µm/px, from 2 to 220 mm².
LESION_BLOCKS = (1, 1, 2, 4, 8, 32)
# Most of a real slide is stroma and fat. Where the sources have scans, those give this much of it.
SCANNED_SHARE = 0.8
MAX_CLEARED = 0.05  # Of slides with tumour.
FALSE_CALL_COST = 3  # Against a tumour that is left for review.
MIN_REGION_TILES = 2.5
CERTAIN_AREAS_TILES = (8, 16, 32, 48)
LEVELS = [level / 20 for level in range(10, 20)]


@dataclass(frozen=True)
class _Case:
    """One patient's held-out tiles of one class, in blocks."""

    blocks: Array  # Blocks x tiles x classes.
    tier: int
    chance: float
    scanned: bool


@dataclass(frozen=True)
class _Assembled:
    places: Array
    probabilities: Array
    lesion: Array  # Its tiles' probabilities.
    tier: int


def _cases(trained: Trained) -> list[_Case]:
    examples, size = trained.examples, BLOCK_TILES**2
    members: dict[tuple[object, str], list[tuple[int, Array]]] = defaultdict(list)
    tier_of = {name: number for number, tier in enumerate(examples.tiers) for name in tier}
    for index, logits in zip(trained.held_out.tolist(), trained.logits, strict=True):
        members[examples.patients[index], examples.patches[index].label].append((index, logits))
    # Patients with less than a block, such as one small crop, join others of their source.
    for patient, label in [
        key for key, own in members.items() if sum(len(t) for _, t in own) < size
    ]:
        images = members.pop((patient, label))
        members[examples.patches[images[0][0]].source, label] += images
    cases = []
    for (_, label), images in members.items():
        indices = [index for index, _ in images]
        tiles = softmax(np.concatenate([t for _, t in images]) / trained.temperature, axis=1)
        blocks = np.resize(tiles, (max(1, len(tiles) // size), size, tiles.shape[1]))
        chance, scanned = examples.chances[indices].sum(), bool(examples.patches[indices[0]].slide)
        cases.append(_Case(blocks, tier_of[label], chance, scanned))
    return cases


def _draw(cases: Sequence[_Case], count: int, rng: Generator) -> Array:
    """Blocks of one case, since a patient's errors go together."""
    chances = np.array([case.chance for case in cases])
    blocks = cases[rng.choice(len(cases), p=chances / chances.sum())].blocks
    return np.asarray(blocks[np.resize(rng.permutation(len(blocks)), count)])


def _assemble(cases: Sequence[_Case], top: int, rng: Generator) -> _Assembled:
    """A compact lesion in milder tissue. Half of the slides have tumour."""
    tier, side = top if rng.random() < 0.5 else rng.integers(top), rng.choice(SLIDE_SIDES_BLOCKS)
    count, background = side**2, [case for case in cases if case.tier == 0]
    blocks = _draw([case for case in background if not case.scanned] or background, count, rng)
    if scanned := [case for case in background if case.scanned]:
        stroma = rng.random(count) < SCANNED_SHARE
        blocks[stroma] = _draw(scanned, count, rng)[stroma]
    cells = np.argwhere(np.ones((side, side)))
    nearest = np.argsort(np.hypot(*cells.T), kind="stable")
    size = min(rng.choice(LESION_BLOCKS), count // 2)
    if tier > 1 and rng.random() < 0.5:
        blocks[nearest[-size:]] = _draw([case for case in cases if 0 < case.tier < tier], size, rng)
    blocks[nearest[:size]] = lesion = _draw([c for c in cases if c.tier == tier], size, rng)
    places = BLOCK_TILES * cells[:, None] + np.argwhere(np.ones((BLOCK_TILES, BLOCK_TILES)))
    return _Assembled(places.reshape(-1, 2), np.concatenate(blocks), lesion, int(tier))


def fit_call_rule(trained: Trained, tile_mm2: float) -> tuple[CallRule, dict[str, float]]:
    """The rule, and how it did on the slides that it was fitted on."""
    classes, tiers = trained.examples.classes, list(trained.examples.tiers)
    tier_of = {name: number for number, tier in enumerate(tiers) for name in tier}
    cases, top, rng = _cases(trained), len(tiers) - 1, np.random.default_rng(0)
    slides = [_assemble(cases, top, rng) for _ in range(ASSEMBLED_SLIDES)]
    truth = np.array([slide.tier for slide in slides])

    def called_tiers(rule: CallRule) -> Array:
        calls = (
            call_slide(
                s.places,
                np.full(len(s.places), tile_mm2),
                s.probabilities,
                classes,
                rule.overridden({}),
            )
            for s in slides
        )
        return np.array([tier_of.get(call.category, -1) for call in calls])

    def best(candidates: list[CallRule], tier: int) -> CallRule:
        cost = FALSE_CALL_COST if tier == top else 1
        found = (called_tiers(rule) >= tier for rule in candidates)
        merits = np.array([f[truth >= tier].mean() - cost * f[truth < tier].mean() for f in found])
        tied = np.flatnonzero(merits >= merits.max() - 1e-9)
        return candidates[int(tied[len(tied) // 2])]

    def at_levels(rule: CallRule, tier: int) -> list[CallRule]:
        before, after = rule.confidence[: tier - 1], rule.confidence[tier:]
        return [replace(rule, confidence=[*before, level, *after]) for level in LEVELS]

    # On the lesions alone: a false focus elsewhere must not be what keeps a tumour from clearing.
    peaks = [tier_probability(s.lesion, classes, tiers[-1]).max() for s in slides if s.tier == top]
    suspicious = max(0.05, np.floor(100 * np.quantile(peaks, MAX_CLEARED, method="lower")) / 100)
    areas = [round(tiles * tile_mm2, 3) for tiles in CERTAIN_AREAS_TILES]
    rule = CallRule(
        tiers,
        [0.5] * top,
        round(MIN_REGION_TILES * tile_mm2, 4),
        0.05,
        areas[-1],
        round(float(suspicious), 2),
    )
    rule = best(at_levels(rule, top), top)
    rule = best([replace(rule, certain_area_mm2=area) for area in areas], top)
    for tier in reversed(range(1, top)):
        rule = best(at_levels(rule, tier), tier)
    rule = rule.overridden({})
    called = called_tiers(rule)
    cleared = (called >= 0) & (called < top)
    shares = {
        "tumour_called": (called == top)[truth == top],
        "tumour_cleared": cleared[truth == top],
        "others_called": (called == top)[truth < top],
        "others_cleared": cleared[truth < top],
    }
    return rule, {
        "slides": len(slides),
        **{n: round(float(s.mean()), 3) for n, s in shares.items()},
    }
