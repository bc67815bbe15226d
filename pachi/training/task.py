"""Training one task: a head for each fold of patients, judged on the fold that it never saw."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pachi._plumbing.files import digest
from pachi._plumbing.pixels import Array
from pachi.datasets.patches import Patch
from pachi.errors import InputError
from pachi.evaluation.folds import assign_folds, group_images
from pachi.evaluation.metrics import with_intervals
from pachi.models.description import Task
from pachi.models.engines.devices import Compute
from pachi.models.network import SwinHead
from pachi.training.calibrate import fit_temperature, image_probabilities
from pachi.training.features import Sample, View, cache_features
from pachi.training.fit import MapReader, fit_head
from pachi.training.options import TrainingOptions
from pachi.training.parallel import run_fits, training_device
from pachi.training.recipes import PAPER_IMAGES, Recipe

FOLDS = 5


@dataclass(frozen=True)
class Trained:
    task: Task
    heads: list[SwinHead]
    # The images that some head never saw, and that head's logits for their tiles.
    held_out: list[Sample]
    logits: list[Array]
    labels: Array
    groups: Array

    def probabilities(self, samples: Sequence[Sample]) -> Array:
        """What the finished task says of each image."""
        members = zip(*(MapReader().logits(head, samples) for head in self.heads), strict=True)
        return image_probabilities([np.mean(m, axis=0) for m in members], self.task.temperature)


def groups_of(samples: Sequence[Sample]) -> Array:
    return group_images([s.patch for s in samples], [s.content for s in samples])


def figures(truth: Array, probabilities: Array, groups: Array) -> dict[str, Any]:
    """Metrics as a model's description holds them: the value, then its 95% interval."""
    metrics = with_intervals(truth, probabilities, groups)
    return {
        "images": len(truth),
        "groups": len(set(groups)),
        **{
            name: [round(value, 3) if value == value else None for value in metrics[name]]
            for name in ("balanced_accuracy", "auc", "calibration_error")
        },
    }


def _folds(groups: Array, labels: Array, classes: list[str], seed: int) -> Array:
    """Each image's fold, or -1 if holding it out would leave a head without a class."""
    folds = assign_folds(groups, labels.tolist(), FOLDS, seed)
    for label in range(len(classes)):
        if len(set(folds[labels == label])) == 1:
            folds[np.isin(groups, groups[labels == label])] = -1
    if len(set(labels[folds >= 0])) < 2:
        raise InputError(
            "Too few patients to hold any out. At least two classes need images of two or more "
            "patients each."
        )
    return folds


def _held_out_logits(
    reader: MapReader,
    heads: dict[int, SwinHead],
    samples: Sequence[Sample],
    folds: Array,
    copy: int,
) -> list[Array]:
    """Fold by fold, each head's logits for one copy of the images that it never saw."""
    logits = []
    for fold, head in heads.items():
        unseen = [samples[n] for n in np.flatnonzero(folds == fold).tolist()]
        copies = [replace(sample, copies=sample.copies[copy:]) for sample in unseen]
        logits += reader.logits(head.to(reader.device), copies)
    return logits


@dataclass(frozen=True)
class Trainer:
    """What the tasks of one model share."""

    options: TrainingOptions
    view: View
    compute: Compute

    @property
    def _cache(self) -> Path:
        return self.options.cache

    def features(self, patches: Sequence[Patch], copies: int | None) -> list[Sample]:
        copies = math.ceil(PAPER_IMAGES / len(patches)) if copies is None else copies
        return cache_features(patches, self.view, copies, self._cache, self.compute)

    def train(self, samples: Sequence[Sample], classes: list[str], recipe: Recipe) -> Trained:
        labels = np.array([classes.index(sample.patch.label) for sample in samples])
        groups, seed = groups_of(samples), self.options.seed
        folds = _folds(groups, labels, classes, seed)
        used = sorted(set(folds.tolist()) - {-1})[: recipe.members]
        make = partial(
            SwinHead, samples[0].copies[0].channels, len(classes), recipe.attention_heads
        )
        data = [s.key for s in samples], labels.tolist(), groups.tolist(), folds.tolist()

        with training_device(self.compute) as (device, workers):
            reader = MapReader(device)

            def fit(fold: int) -> dict[str, Tensor]:
                inside = np.flatnonzero(folds != fold)
                seen = [samples[n] for n in inside.tolist()], labels[inside], groups[inside]
                return fit_head(make, reader, *seen, recipe, seed * FOLDS + fold).state_dict()

            fits = [(digest(data, asdict(recipe), seed, fold), fold) for fold in used]
            heads = {fold: make().eval() for fold in used}
            for fold, state in zip(used, run_fits(fits, fit, self._cache, workers), strict=True):
                if not all(torch.isfinite(value).all() for value in state.values()):
                    raise InputError("Training diverged: a head's weights are not finite.")
                heads[fold].load_state_dict(state)
            # A restained copy stands in for another laboratory, which held-out patients are not.
            views = [
                _held_out_logits(reader, heads, samples, folds, copy)
                for copy in range(min(2, len(samples[0].copies)))
            ]

        held = np.concatenate([np.flatnonzero(folds == fold) for fold in used])
        labels, groups = labels[held], groups[held]
        temperature = round(fit_temperature(list(chain(*views)), np.tile(labels, len(views))), 3)
        task = Task(classes, len(heads), temperature, recipe.attention_heads)
        task.training.update(
            images=len(samples),
            images_with_patient=sum(bool(sample.patch.patient) for sample in samples),
            recipe=asdict(recipe),
            seed=seed,
        )
        task.held_out["folds"] = figures(labels, image_probabilities(views[0], temperature), groups)
        on_cpu = [head.cpu() for head in heads.values()]
        return Trained(task, on_cpu, [samples[n] for n in held], views[0], labels, groups)
