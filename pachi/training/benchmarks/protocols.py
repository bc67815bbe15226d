"""The tasks of the paper's tables, and the ways of splitting their images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pachi._plumbing.pixels import Array
from pachi.datasets.bach import BACH_CLASSES
from pachi.datasets.breakhis import BREAKHIS_CODES, BREAKHIS_MPP, SUBTYPES, SUBTYPES_OF
from pachi.datasets.patch import Patch
from pachi.evaluation.folds import assign_folds

FOLDS = 5
MIN_IMAGES_PER_CLASS = 5
EVA_CLASSES = [BREAKHIS_CODES[code] for code in ("F", "TA", "DC", "MC")]
EVA_HELD_OUT = (
    *("18842D", "19979", "15275", "15792", "16875", "3909", "5287", "16716", "2773", "5695"),
    *("16184CD", "23060CD", "21998CD", "21998EF"),
)

Split = tuple[Array, Array]  # Which images train, and which are scored.


class TooLittleData(Exception):
    """A cell of a table that cannot be filled. Its row says why."""


@dataclass(frozen=True)
class Problem:
    name: str
    classes: list[str]
    label: Callable[[Patch], str]  # Outside ``classes`` for an image that takes no part.
    protocols: tuple[str, ...]
    magnification: int | None = None

    def includes(self, patch: Patch) -> bool:
        return self.label(patch) in self.classes and self.magnification in (
            None,
            patch.magnification,
        )


def _own(patch: Patch) -> str:
    return patch.label


def _malignancy(patch: Patch) -> str:
    return "malignant" if patch.label in SUBTYPES_OF["invasive"] else "benign"


def _power(patch: Patch) -> str:
    if _malignancy(patch) == "benign":
        return ""
    return "low" if patch.magnification in (40, 100) else "high"


_ALL = ("paper", "patient", "official")
BACH_PROBLEMS = [Problem("four_class", BACH_CLASSES, _own, ("paper", "patient"))]
SUBTYPE_PROBLEMS = [
    Problem(name, SUBTYPES_OF[category], _own, _ALL, magnification)
    for name, category in (("benign_subtypes", "benign"), ("malignant_subtypes", "invasive"))
    for magnification in BREAKHIS_MPP
]
BREAKHIS_PROBLEMS = [
    *(Problem("binary", ["benign", "malignant"], _malignancy, _ALL, m) for m in BREAKHIS_MPP),
    *SUBTYPE_PROBLEMS,
    *(Problem("eight_class", SUBTYPES, _own, _ALL, m) for m in BREAKHIS_MPP),
    Problem("eva_four_class", EVA_CLASSES, _own, ("eva",), 40),
]
MAGNIFICATION_PROBLEMS = [Problem("low_or_high_magnification", ["low", "high"], _power, _ALL)]


def _test_sides(
    protocol: str, patches: Sequence[Patch], labels: Array, groups: Array, seed: int
) -> list[Array]:
    if protocol == "eva":
        return [np.array([patch.section in EVA_HELD_OUT for patch in patches])]
    if protocol == "patient" and not patches[0].section:
        return [np.array([patch.test for patch in patches])]
    units = groups if protocol == "patient" else np.arange(len(patches))
    folds = assign_folds(units, labels.tolist(), FOLDS, seed)
    return [folds == fold for fold in np.unique(folds)]


def make_splits(
    problem: Problem,
    protocol: str,
    patches: Sequence[Patch],
    groups: Array,
    contents: Sequence[str],
    official: list[dict[str, str]],
    seed: int,
) -> list[Split]:
    """Splits of ``patches``, all of which take part in ``problem``. Raises TooLittleData.

    Augmented copies belong to their image, so they go to its side.
    """
    labels = np.array([problem.classes.index(problem.label(patch)) for patch in patches], int)
    for name, count in zip(
        problem.classes, np.bincount(labels, minlength=len(problem.classes)), strict=True
    ):
        if count < MIN_IMAGES_PER_CLASS:
            raise TooLittleData(
                f"{count} image(s) of {name}, and {MIN_IMAGES_PER_CLASS} are needed"
            )
    if protocol == "official":
        if not official:
            raise TooLittleData("dsfold1.txt to dsfold5.txt are not in or beside the dataset")
        sides = [np.array([fold.get(patch.path.stem) for patch in patches]) for fold in official]
        splits = [(side == "train", side == "test") for side in sides]
    else:
        splits = [(~test, test) for test in _test_sides(protocol, patches, labels, groups, seed)]
    if protocol == "patient":
        # BACH's split is given, so anything that it shares with the test side leaves training.
        marks = np.array([(c, p.patient or c) for c, p in zip(contents, patches, strict=True)])
        splits = [
            (train & ~np.isin(marks, marks[test]).any(axis=1), test) for train, test in splits
        ]
    splits = [(train, test) for train, test in splits if test.any()]
    for number, name in enumerate(problem.classes):
        if not all((labels[train] == number).any() for train, _ in splits):
            raise TooLittleData(f"a split leaves no {name} to train on")
        if not any((labels[test] == number).any() for _, test in splits):
            raise TooLittleData(f"no {name} is held out")
    return splits
