"""Slides assembled from what the networks said of images that they never saw."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy import ndimage
from scipy.special import softmax

from pachi._plumbing.pixels import Array
from pachi.aggregate.tiles import TileMap
from pachi.aggregate.views import blended, close_shares
from pachi.training.from_slides import CLUMP_TILES
from pachi.training.task import Trained

ASSEMBLED_SLIDES = 1500
SLIDE_SIDES_BLOCKS = (2, 3, 3, 4, 4, 4, 6, 6, 10, 30)  # At 1.1 µm/px, from 2 to 490 mm².
LESION_BLOCKS = (1, 2, 4, 4, 8, 32)
# From a slide that is all glands to one that is mostly stroma and fat, which only scans give.
SCANNED_SHARES = (0, 0.8)
MOST_MILDER_SHARE = 0.6  # Of a slide, that benign lesions may take.
CASES_A_SLIDE = 3
WINDOW = (0.25, 0.5, 0.25)  # The wide view of a tile takes in half of each neighbour.


@dataclass(frozen=True)
class _Case:
    """One patient's held-out tiles of one class, in blocks."""

    blocks: Array  # Logits: blocks x tiles x views x classes.
    label: int
    chance: float
    scanned: bool


def _cases(trained: Trained) -> list[_Case]:
    examples, size = trained.examples, CLUMP_TILES**2
    members: dict[tuple[object, int], list[tuple[int, Array]]] = defaultdict(list)
    for index, logits in zip(trained.held_out.tolist(), trained.by_view, strict=True):
        members[examples.patients[index], examples.labels[index]].append((index, logits))
    # Patients with less than a block, such as one small crop, join others of their source.
    for patient, label in [
        key for key, own in members.items() if sum(len(t) for _, t in own) < size
    ]:
        images = members.pop((patient, label))
        members[examples.patches[images[0][0]].source, label] += images
    cases = []
    for (_, label), images in members.items():
        indices = [index for index, _ in images]
        tiles = np.concatenate([t for _, t in images]) / trained.temperature
        blocks = np.resize(tiles, (max(1, len(tiles) // size), size, *tiles.shape[1:]))
        chance, scanned = examples.chances[indices].sum(), bool(examples.patches[indices[0]].slide)
        cases.append(_Case(blocks, label, chance, scanned))
    return cases


def _draw(cases: Sequence[_Case], count: int, rng: Generator, patients: int = 1) -> Array:
    """Blocks of few cases, since a patient's errors go together."""
    chances = np.array([case.chance for case in cases])
    drawn = rng.choice(len(cases), patients, p=chances / chances.sum())
    blocks = np.concatenate([cases[number].blocks for number in drawn])
    return np.asarray(blocks[np.resize(rng.permutation(len(blocks)), count)])


def _assemble(
    cases: Sequence[_Case], label: int, first_tumour: int, rng: Generator
) -> tuple[Array, Array]:
    """The places and logits of a compact lesion of that class, in milder tissue."""
    side = rng.choice(SLIDE_SIDES_BLOCKS)
    count, background = side**2, [case for case in cases if case.label == 0]
    patches = [case for case in background if not case.scanned]
    blocks = _draw(patches or background, count, rng, CASES_A_SLIDE)
    if milder := [case for case in cases if 0 < case.label <= min(label, first_tumour - 1)]:
        chosen = rng.random(count) < rng.uniform(0, MOST_MILDER_SHARE)
        blocks[chosen] = _draw(milder, count, rng, CASES_A_SLIDE)[chosen]
    if scanned := [case for case in background if case.scanned]:
        chosen = rng.random(count) < rng.choice(SCANNED_SHARES)
        blocks[chosen] = _draw(scanned, count, rng)[chosen]
    cells = np.argwhere(np.ones((side, side)))
    nearest = np.argsort(np.hypot(*(cells - rng.uniform(0, side - 1, 2)).T), kind="stable")
    size = min(rng.choice(LESION_BLOCKS), count // 2)
    blocks[nearest[:size]] = _draw([case for case in cases if case.label == label], size, rng)
    places = CLUMP_TILES * cells[:, None] + np.argwhere(np.ones((CLUMP_TILES, CLUMP_TILES)))
    return places.reshape(-1, 2), np.concatenate(blocks)


def _as_scored(places: Array, logits: Array, is_tumour: Array) -> Array:
    """The probabilities that the scorer would give."""
    close, *wide = logits.transpose(1, 0, 2)
    if wide:
        grid = np.empty((*(places.max(axis=0) + 1), len(is_tumour)))
        grid[*places.T] = wide[0]
        for axis in (0, 1):
            grid = ndimage.convolve1d(grid, WINDOW, axis, mode="nearest")
        close = blended(grid[*places.T], close, close_shares(grid[*places.T], is_tumour))
    return np.asarray(softmax(close, axis=1))


def assembled_slides(trained: Trained, tile_mm2: float) -> Iterator[tuple[TileMap, int]]:
    """Each with its class. Half of them have tumour."""
    classes, cases, rng = trained.examples.classes, _cases(trained), np.random.default_rng(0)
    is_tumour = np.isin(classes, trained.examples.tiers[-1])
    for number in range(ASSEMBLED_SLIDES):
        label = int(rng.choice(np.flatnonzero(is_tumour == number % 2)))
        places, logits = _assemble(cases, label, int(is_tumour.argmax()), rng)
        probabilities, areas = _as_scored(places, logits, is_tumour), np.full(len(places), tile_mm2)
        yield TileMap(places, areas, probabilities, classes, tile_mm2), label
