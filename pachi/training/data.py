"""What a category head is trained on: its patches, their classes and their scale."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pachi._plumbing.sizes import TILE_PX
from pachi.datasets.images import image_field_um
from pachi.datasets.labels import match_class
from pachi.datasets.patches import BACH_CLASSES, Patch, read_bach, read_breakhis, read_patches
from pachi.errors import InputError, refuse
from pachi.training.options import TrainingOptions

log = logging.getLogger(__name__)

BACH_TIERS = [["normal"], ["benign"], ["in_situ", "invasive"]]
MAX_CLASSES = 100


@dataclass(frozen=True)
class Dataset:
    source: str  # The setting that named it.
    patches: list[Patch]
    classes: list[str]
    tiers: list[list[str]]  # From the background up; empty if the classes have no order.


def _labelled(source: str, patches: list[Patch], severity: list[str]) -> Dataset:
    """Labels are respelt as in ``severity``, or as BACH's if they are its four."""
    problems = [f"{patch.path} has no label." for patch in patches if not patch.label]
    refuse("The dataset (use class folders, or a label column)", problems)
    labels = sorted({patch.label for patch in patches})
    if not 2 <= len(labels) <= MAX_CLASSES:
        raise InputError(
            f"Training needs 2 to {MAX_CLASSES} classes, and the dataset has {len(labels)}: "
            f"{', '.join(labels[:10])}."
        )
    order = severity or BACH_CLASSES
    spelling = {label: match_class(label, order) for label in labels}
    if severity:
        problems = [f"the class {label} is not in it." for label in labels if not spelling[label]]
        problems += [f"no image is of class {c}." for c in order if c not in spelling.values()]
        refuse(f"severity={','.join(severity)}", problems)
    elif not all(spelling.values()) or BACH_CLASSES[0] not in spelling.values():
        log.warning("Without severity=, this model will classify patches, but not slides.")
        return Dataset(source, patches, labels, [])
    classes = [name for name in order if name in spelling.values()]
    tiers = BACH_TIERS if order == BACH_CLASSES else [[name] for name in order]
    tiers = [kept for tier in tiers if (kept := [name for name in tier if name in classes])]
    respelt = [replace(patch, label=spelling[patch.label] or "") for patch in patches]
    return Dataset(source, respelt, classes, tiers)


def category_dataset(options: TrainingOptions, threads: int | None) -> Dataset | None:
    """None where only subtypes are trained, and the category head of ``model`` is kept."""
    named = [name for name in ("patches", "bach", "slides") if getattr(options, name)]
    if len(named) > 1:
        raise InputError(f"Train on one of {' and '.join(named)}: each gives the category head.")
    if options.patches:
        patches = read_patches(Path(options.patches), options.mpp)
    elif options.bach:
        patches = read_bach(Path(options.bach))
    elif options.slides:
        from pachi.training.from_slides import cut_patches

        patches = cut_patches(options, threads)
    elif not options.breakhis:
        raise InputError("Nothing to train on. Pass patches=, slides=, bach= or breakhis=.")
    elif options.recipe == "paper":  # It has no scale, so it cannot share a category head.
        patches = read_breakhis(Path(options.breakhis))
    else:
        return None
    return _labelled(named[0] if named else "breakhis", patches, options.severity)


def fitting_mpp(patches: Sequence[Patch], preferred_mpp: float) -> float | None:
    """The preferred scale, made finer if the patches are too small for it."""
    unscaled = [patch for patch in patches if not patch.has_scale]
    if len(unscaled) == len(patches):
        log.warning("No pixel size (mpp=): images are squeezed, and the model cannot read slides.")
        return None
    refuse("The dataset", [f"{patch.path} has no pixel size, unlike others." for patch in unscaled])
    smallest_um = min(min(image_field_um(patch)) for patch in patches)
    return min(preferred_mpp, round(smallest_um / TILE_PX, 4))
