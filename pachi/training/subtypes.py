"""The subtype head, and when a subtype may be named."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pachi._plumbing.pixels import Array
from pachi.aggregate.subtypes import among
from pachi.datasets.breakhis import CATEGORY_OF, SUBTYPES, SUBTYPES_OF
from pachi.datasets.labels import match_class
from pachi.datasets.patch import Patch
from pachi.errors import InputError
from pachi.evaluation.metrics import reliable_confidence
from pachi.models.rules import CallRule
from pachi.training.examples import Examples
from pachi.training.task import Trained


def subtype_examples(
    patches: Sequence[Patch], categories: Sequence[str], asked: bool
) -> Examples | None:
    """The patches whose subtype is known and fits their label. ``asked`` makes none an error."""
    named = [
        replace(patch, label=name, subtype="")
        for patch in patches
        if (name := match_class(patch.subtype, SUBTYPES)) and CATEGORY_OF[name] == patch.label
    ]
    classes = [name for name in SUBTYPES if any(patch.label == name for patch in named)]
    problem = ""
    if set(SUBTYPES) & set(categories):
        problem = "The categories already include BreaKHis's subtypes. Leave breakhis= out."
    elif not set(SUBTYPES_OF) & set(categories):
        problem = "BreaKHis's subtypes need a category named benign or invasive."
    elif len(classes) < 2:
        problem = "The subtype head needs 40X or 100X images of at least two subtypes."
    if problem and asked:
        raise InputError(problem)
    # As one source, so that every subtype counts alike.
    return None if problem else Examples([replace(p, source="") for p in named], classes, {"": 1})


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
    right = means.argmax(axis=1) == cases[:, 1]
    return reliable_confidence(means.max(axis=1), right, np.arange(len(cases)))


def with_subtypes(rule: CallRule, trained: Trained) -> CallRule:
    classes = trained.examples.classes
    of_category = {
        category: present
        for category, names in SUBTYPES_OF.items()
        if (present := [name for name in names if name in classes])
    }
    held_out = trained.probabilities, trained.labels, trained.patients, classes
    confidence = {name: subtype_confidence(*held_out, own) for name, own in of_category.items()}
    return replace(rule, subtypes=of_category, subtype_confidence=confidence)
