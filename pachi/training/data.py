"""From sources to labelled patches: their names, their classes and their scale."""

import logging
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from pachi._plumbing.sizes import TILE_PX
from pachi.datasets.bach import BACH_CLASSES
from pachi.datasets.diagnoses import usual_class
from pachi.datasets.images import image_field_um
from pachi.datasets.labels import IGNORE, class_key, match_class, read_renames
from pachi.datasets.patch import Patch
from pachi.datasets.patches import same_spelling
from pachi.errors import InputError, refuse
from pachi.slides.stain import Stain
from pachi.training.from_slides import Cutting, cut_patches
from pachi.training.options import TrainingOptions
from pachi.training.sources import Source
from pachi.training.view import fitted_stain

log = logging.getLogger(__name__)

MAX_CLASSES = 100
# For each slide and label. Fine-tuning pays for steps and not for tiles, so a few slides give more.
SLIDE_TILES, FINETUNING_TILES, MOST_SLIDE_TILES = 100, 10_000, 1_000


def fitting_mpp(patches: Sequence[Patch], preferred_mpp: float) -> float | None:
    """The preferred scale, made finer if the typical patch is too small for it."""
    unscaled = [patch for patch in patches if not patch.has_scale]
    if len(unscaled) == len(patches):
        log.warning("No pixel size (mpp=): images are squeezed, and the model cannot read slides.")
        return None
    refuse("The dataset", [f"{patch.path} has no pixel size, unlike others." for patch in unscaled])
    typical_um = statistics.median_low(min(image_field_um(patch)) for patch in patches)
    return min(preferred_mpp, round(typical_um / TILE_PX, 4))


def slide_patches(
    options: TrainingOptions,
    sources: Sequence[Source],
    mpp: float | None,
    stain: Stain,
    finetuning: bool,
) -> list[Patch]:
    if not (sources := [source for source in sources if source.kind == "slides"]):
        return []
    if not mpp:
        raise InputError("Slides need a model with a scale. Set model_mpp=, or give patches mpp=.")
    if not (count := sum(len(source.slides()) for source in sources)):
        raise InputError("No review marks a place to learn from.")
    share = finetuning * FINETUNING_TILES // count
    cutting = Cutting(mpp, fitted_stain(stain), max(SLIDE_TILES, min(share, MOST_SLIDE_TILES)))
    threads = options.compute.threads
    return [p for source in sources for p in cut_patches(source, cutting, options.cache, threads)]


def renamed(patches: Sequence[Patch], pairs: Sequence[str]) -> list[Patch]:
    """With the `labels` setting applied to labels and subtypes."""
    renames = read_renames(pairs)
    used = {class_key(name) for patch in patches for name in (patch.label, patch.subtype)}
    refuse("labels", [f"no image is labelled {old}." for old in renames if old not in used])
    refuse(
        "The dataset (use class folders, or a label column)",
        [f"{patch.path} has no label." for patch in patches if not patch.label],
    )

    def new(name: str) -> str:
        return renames.get(class_key(name), name)

    ignored = Counter(patch.label for patch in patches if class_key(new(patch.label)) == IGNORE)
    for label, count in ignored.items():
        log.info("%d images labelled %s are left out.", count, label)
    kept = [patch for patch in patches if patch.label not in ignored]
    return same_spelling([replace(p, label=new(p.label), subtype=new(p.subtype)) for p in kept])


def in_classes(patches: Sequence[Patch], classes: Sequence[str], subject: str) -> list[Patch]:
    """With labels spelt as in ``classes``, which must hold them all."""
    spelling = {label: match_class(label, classes) for label in {p.label for p in patches}}
    problems = [
        f"the class {label} is not in it. Rename it with labels={label}:NEW, or {label}:{IGNORE}."
        for label in sorted(spelling)
        if not spelling[label]
    ]
    refuse(subject, problems)
    return [replace(patch, label=spelling[patch.label] or "") for patch in patches]


def _tiers(classes: list[str], tumour: Sequence[str]) -> list[list[str]]:
    """Unless ``tumour`` says otherwise, a class is never cleared if its name leaves any doubt."""
    if tumour:
        first = len(classes) - len(tumour)
        if first < 1 or {match_class(name, classes) for name in tumour} != set(classes[first:]):
            raise InputError(
                f"tumour={','.join(tumour)} must name the last classes of "
                f"severity={','.join(classes)}, and not its first."
            )
    else:
        mild = [n for n, name in enumerate(classes) if usual_class(name) in ("normal", "benign")]
        first = min(max(mild, default=0) + 1, len(classes) - 1)
    log.info("These classes count as tumour: %s. tumour= changes that.", ", ".join(classes[first:]))
    return [*([name] for name in classes[:first]), classes[first:]]


def ordered_classes(
    patches: Sequence[Patch], severity: list[str], tumour: Sequence[str] = ()
) -> tuple[list[str], list[list[str]]]:
    """The classes, and their tiers from the background up; none if they have no order."""
    labels = sorted({patch.label for patch in patches})
    if not 2 <= len(labels) <= MAX_CLASSES:
        raise InputError(
            f"Training needs 2 to {MAX_CLASSES} classes, and the dataset has {len(labels)}: "
            f"{', '.join(labels[:10])}. To correct a model with fewer, name it with model=."
        )
    order = severity or BACH_CLASSES
    found = [match_class(label, order) for label in labels]
    if severity:
        subject = f"severity={','.join(severity)}"
        in_classes(patches, severity, subject)
        refuse(subject, [f"no image is of class {name}." for name in order if name not in found])
    elif not all(found) or BACH_CLASSES[0] not in found:
        if tumour:
            raise InputError("tumour= needs severity=, which puts all the classes in order.")
        log.warning("Without severity=, this model will classify patches, but not slides.")
        return labels, []
    classes = [name for name in order if name in found]
    return classes, _tiers(classes, tumour)
