"""A cell of a benchmark's table: one task under one protocol, with its splits and features."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pachi._plumbing.files import digest, file_digest
from pachi._plumbing.pixels import Array
from pachi.datasets.patch import Patch
from pachi.evaluation.folds import group_images
from pachi.models.engines.devices import Compute
from pachi.training.benchmarks.protocols import Problem, Split, TooLittleData, make_splits
from pachi.training.features import Sample, cache_features
from pachi.training.recipes import PAPER_IMAGES
from pachi.training.view import View


@dataclass(eq=False)
class Cell:
    problem: Problem
    protocol: str
    members: Array  # The images that take part, as places in the dataset.
    labels: Array
    groups: Array
    splits: list[Split] = field(default_factory=list)
    samples: dict[int, Sample] = field(default_factory=dict)  # By place among ``members``.
    note: str = ""  # Why it has no splits.

    def pick(self, places: Array) -> list[Sample]:
        return [self.samples[place] for place in places]

    def key(self, split: int) -> str:
        """Changes when the data of one fit does."""
        arrays = [part.tolist() for part in (self.labels, self.groups, *self.splits[split])]
        return digest(self.protocol, split, [s.key for s in self.samples.values()], arrays)


def make_cells(
    problems: list[Problem], patches: list[Patch], official: list[dict[str, str]], seed: int
) -> list[Cell]:
    contents = [file_digest(patch.path) for patch in patches]
    groups, cells = group_images(patches, contents), []
    for problem in problems:
        members = np.flatnonzero([problem.includes(patch) for patch in patches])
        chosen, own = [patches[n] for n in members], [contents[n] for n in members]
        labels = np.array([problem.classes.index(problem.label(patch)) for patch in chosen])
        for protocol in problem.protocols:
            cells.append(cell := Cell(problem, protocol, members, labels, groups[members]))
            try:
                cell.splits = make_splits(
                    problem, protocol, chosen, cell.groups, own, official, seed
                )
            except TooLittleData as error:
                cell.note = f"Too little data: {error}."
    return cells


def _copies_needed(cells: list[Cell], copies: int | None, images: int) -> list[int]:
    """For each image: -1 if no cell uses it, 0 if it is only scored, or its augmented copies."""
    needed = np.full(images, -1)
    for cell in cells:
        for train, test in cell.splits:
            # The paper's recipe sets a fifth aside, to stop on.
            wanted = math.ceil(PAPER_IMAGES / (0.8 * train.sum())) if copies is None else copies
            np.maximum.at(needed, cell.members[train], wanted)
            np.maximum.at(needed, cell.members[test], 0)
    return list(needed.tolist())


def attach_features(
    cells: list[Cell],
    patches: list[Patch],
    view: View,
    copies: int | None,
    cache: Path,
    compute: Compute,
) -> None:
    """Fill the cells' ``samples``. An image that several cells use is computed once."""
    counts = _copies_needed(cells, copies, len(patches))
    used = [n for n, count in enumerate(counts) if count >= 0]
    chosen, counts = [patches[n] for n in used], [counts[n] for n in used]
    samples = dict(zip(used, cache_features(chosen, view, counts, cache, compute), strict=True))
    for cell in cells:
        cell.samples = {place: samples[n] for place, n in enumerate(cell.members) if n in samples}
