"""Faults of training data that would spoil a model or flatter its figures, with no error."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pachi.datasets.discovery import find_slides
from pachi.datasets.labels import IGNORE, class_key, read_renames
from pachi.datasets.targets import training_labels
from pachi.errors import refuse
from pachi.training.options import TrainingOptions
from pachi.training.sources import sources_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Example:
    kind: str  # slides or images
    path: str
    patient: str
    label: str
    roi: str | None = None


def _examples(options: TrainingOptions) -> Iterator[_Example]:
    """The user's own. The public datasets' labels and patients are known."""
    if options.target:
        slides = find_slides(Path(options.slides or ""), options.columns)
        labels = training_labels(slides, options.target, options.labels)
        for slide, label in zip(slides, labels, strict=True):
            yield _Example("slides", slide.path, slide.patient, label or IGNORE, slide.roi)
        return
    renames = read_renames(options.labels)

    def meant(label: str) -> str:
        return class_key(renames.get(class_key(label), label))

    for source in sources_of(options):
        for slide in source.slides() if source.kind == "slides" else ():
            yield _Example("slides", slide.path, slide.patient, meant(slide.label), slide.roi)
        for patch in source.patches() if source.kind == "patches" else ():
            yield _Example("images", str(patch.path), patch.patient, meant(patch.label))


def check_training_data(options: TrainingOptions) -> None:
    """Raises InputError for a file with two labels, and warns where patients are unknown."""
    examples = [example for example in _examples(options) if example.label != IGNORE]
    labels: dict[tuple[str, str | None], str] = {}
    problems = []
    for example in (example for example in examples if example.label):
        first = labels.setdefault((os.path.realpath(example.path), example.roi), example.label)
        if first != example.label:
            problems.append(f"{example.path} is labelled both {first} and {example.label}.")
    refuse("The training data", problems, "Keep one row for each, or give each row its own roi.")
    for kind, stand_in in (("slides", "Each slide"), ("images", "A run of neighbouring files")):
        named = [bool(example.patient) for example in examples if example.kind == kind]
        if not all(named):
            log.warning(
                "%s. %s is held out in a patient's place, so one patient may be in two folds and "
                "flatter the figures. If a sheet's column has them, pass columns=patient:COLUMN.",
                f"{named.count(False):,} of {len(named):,} {kind} name no patient",
                stand_in,
            )
