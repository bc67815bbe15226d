"""The subtype head, from BreaKHis, and when a subtype may be named."""

from dataclasses import dataclass, replace
from pathlib import Path

from pachi.datasets.patches import SUBTYPES, SUBTYPES_OF, read_breakhis
from pachi.errors import InputError
from pachi.models.description import CallRule
from pachi.training.calibrate import image_probabilities, subtype_confidence
from pachi.training.features import Sample
from pachi.training.recipes import FEW_COPIES, recipe_of
from pachi.training.task import Trained, Trainer

MAGNIFICATIONS = (40, 100)  # Fields at 200X and 400X are smaller than a tile.


@dataclass(frozen=True)
class Subtypes:
    trained: Trained
    samples: list[Sample]
    of_category: dict[str, list[str]]

    def added_to(self, rule: CallRule) -> CallRule:
        trained, classes = self.trained, self.trained.task.classes
        probabilities = image_probabilities(trained.logits, trained.task.temperature)
        confidence = {
            name: subtype_confidence(probabilities, trained.labels, trained.groups, classes, own)
            for name, own in self.of_category.items()
        }
        return replace(rule, subtypes=self.of_category, subtype_confidence=confidence)


def check_categories(categories: list[str]) -> None:
    if set(SUBTYPES) & set(categories):
        raise InputError("The categories already include BreaKHis's subtypes. Leave breakhis= out.")
    if not set(SUBTYPES_OF) & set(categories):
        raise InputError("BreaKHis's subtypes need a category named benign or invasive.")


def train_subtypes(trainer: Trainer, breakhis: Path) -> Subtypes:
    patches = [patch for patch in read_breakhis(breakhis) if patch.magnification in MAGNIFICATIONS]
    classes = [name for name in SUBTYPES if any(patch.label == name for patch in patches)]
    if len(classes) < 2:
        raise InputError(f"{breakhis} needs 40X or 100X images of at least two subtypes.")
    recipe = recipe_of(trainer.options, copies=FEW_COPIES)
    recipe = replace(recipe, mpp=trainer.view.mpp, stain=trainer.view.stain.method)
    samples = trainer.features(patches, recipe.copies)
    of_category = {
        category: present
        for category, names in SUBTYPES_OF.items()
        if (present := [name for name in names if name in classes])
    }
    return Subtypes(trainer.train(samples, classes, recipe), samples, of_category)
