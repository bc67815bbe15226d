"""The category head, and the slide call that rests on it."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import softmax
from torch import nn

from pachi._plumbing.sizes import TILE_PX
from pachi.errors import refuse
from pachi.models.description import CATEGORY, CallRule
from pachi.models.heads import Heads
from pachi.training.calibrate import fit_call_rule
from pachi.training.data import Dataset
from pachi.training.features import Sample
from pachi.training.fit import MapReader, moments, tiles_of
from pachi.training.recipes import Recipe
from pachi.training.task import Trained, Trainer, figures, groups_of

log = logging.getLogger(__name__)

DISTANCE_TILES = 1000


@dataclass(frozen=True)
class Category:
    trained: Trained
    heads: Heads
    rule: CallRule | None  # None without a scale or an order of severity.


def most_severe_figures(
    trained: Trained, tier: list[str], samples: Sequence[Sample], truth: Sequence[bool]
) -> dict[str, Any]:
    """How well the classes of ``tier``, taken together, are told from all the rest."""
    severe = trained.probabilities(samples)[:, np.isin(trained.task.classes, tier)].sum(axis=1)
    return figures(np.array(truth, int), np.column_stack([1 - severe, severe]), groups_of(samples))


def _max_distance(heads: Heads, samples: Sequence[Sample]) -> float:
    """Twice as far from the training data as nearly all of that data lies."""
    tiles = tiles_of(samples)
    spaced = tiles[:: math.ceil(len(tiles) / DISTANCE_TILES)]
    distances = np.concatenate([heads.distance(maps) for maps in MapReader().batches(spaced)])
    return round(2 * float(np.percentile(distances, 99)), 2)


def _call_rule(trained: Trained, data: Dataset, mpp: float, max_distance: float) -> CallRule:
    unseen = [name for number, name in enumerate(data.classes) if number not in trained.labels]
    refuse(
        "Fitting the slide call",
        [f"no {name} can be held out: it needs two or more patients." for name in unseen],
    )
    fields = [
        softmax(logits / trained.task.temperature, axis=1).reshape(*sample.copies[0].grid, -1)
        for sample, logits in zip(trained.held_out, trained.logits, strict=True)
    ]
    tile_mm2 = (TILE_PX * mpp / 1000) ** 2
    rule, trained.task.held_out["assembled_slides"] = fit_call_rule(
        fields, trained.labels, trained.groups, data.classes, data.tiers, tile_mm2, max_distance
    )
    return rule


def _score_test_images(trained: Trained, data: Dataset, samples: Sequence[Sample]) -> None:
    """These had no part in fitting, calibrating or choosing anything."""
    labels, held_out = [sample.patch.label for sample in samples], trained.task.held_out
    truth = np.array([data.classes.index(label) for label in labels])
    held_out["test"] = figures(truth, trained.probabilities(samples), groups_of(samples))
    if data.tiers:
        severe = [label in data.tiers[-1] for label in labels]
        held_out["test_most_severe"] = most_severe_figures(trained, data.tiers[-1], samples, severe)


def train_category(trainer: Trainer, data: Dataset, recipe: Recipe) -> Category:
    training = [patch for patch in data.patches if not patch.test]
    if test := [patch for patch in data.patches if patch.test]:
        log.info("%d images of BACH's test split are kept out of training.", len(test))
    lacking = set(data.classes) - {patch.label for patch in training}
    refuse("The dataset", [f"the class {name} has test images only." for name in sorted(lacking)])

    samples = trainer.features(training, recipe.copies)
    trained = trainer.train(samples, data.classes, recipe)
    heads = Heads(samples[0].copies[0].channels, {})
    heads.tasks[CATEGORY] = nn.ModuleList(trained.heads)
    heads.training_mean, heads.training_std = moments(MapReader(), tiles_of(samples))
    rule = None
    if data.tiers and recipe.mpp:
        rule = _call_rule(trained, data, recipe.mpp, _max_distance(heads, samples))
    if test:
        _score_test_images(trained, data, trainer.features(test, 0))
    return Category(trained, heads, rule)
