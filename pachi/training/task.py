"""Training one task: a head for each fold of patients, judged on the fold that it never saw."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pachi.errors import InputError
from pachi.files import digest
from pachi.metrics import with_intervals
from pachi.model.description import Task
from pachi.model.engine import Compute
from pachi.model.network import SwinHead
from pachi.pixels import Array
from pachi.training.calibrate import fit_temperature, image_probabilities
from pachi.training.features import Sample
from pachi.training.fit import Learner, fit_head
from pachi.training.folds import run_fits, training_device
from pachi.training.recipes import Recipe
from pachi.training.splits import assign_folds, group_images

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
        learner = Learner(SwinHead, slice(None), "cpu")  # type: ignore[arg-type]
        members = zip(*(learner.logits(head, samples) for head in self.heads), strict=True)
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


def train_task(
    samples: Sequence[Sample],
    classes: list[str],
    recipe: Recipe,
    seed: int,
    cache: Path,
    compute: Compute,
) -> Trained:
    labels = np.array([classes.index(sample.patch.label) for sample in samples])
    groups = groups_of(samples)
    folds = _folds(groups, labels, classes, seed)
    used = sorted(set(folds.tolist()) - {-1})[: recipe.members]
    make = partial(SwinHead, samples[0].copies[0].channels, len(classes), recipe.attention_heads)
    data = [
        (sample.key, int(n), int(g)) for sample, n, g in zip(samples, labels, groups, strict=True)
    ]

    with training_device(compute) as (device, workers):
        learner = Learner(make, slice(None), device)

        def fit(fold: int) -> dict[str, Tensor]:
            inside = np.flatnonzero(folds != fold)
            chosen = [samples[n] for n in inside.tolist()]
            head = fit_head(
                learner, chosen, labels[inside], groups[inside], recipe, seed * FOLDS + fold
            )
            return head.state_dict()

        fits = {digest(data, folds.tolist(), asdict(recipe), seed, fold): fold for fold in used}
        heads = [make().eval() for _ in used]
        for head, state in zip(heads, run_fits(fits, fit, cache, workers), strict=True):
            head.load_state_dict(state)
        held = np.concatenate([np.flatnonzero(folds == fold) for fold in used])

        def held_out_logits(copy: int) -> list[Array]:
            return [
                logits
                for fold, head in zip(used, heads, strict=True)
                for logits in learner.logits(
                    head.to(device),
                    [
                        replace(samples[n], copies=samples[n].copies[copy:])
                        for n in held[folds[held] == fold]
                    ],
                )
            ]

        # A restained copy stands in for the other laboratory that the held-out patients are not.
        views = [held_out_logits(copy) for copy in range(min(2, len(samples[0].copies)))]
    if not all(torch.isfinite(value).all() for head in heads for value in head.parameters()):
        raise InputError("Training diverged: a head's weights are not finite.")
    temperature = round(fit_temperature(list(chain(*views)), np.tile(labels[held], len(views))), 3)
    task = Task(
        classes,
        len(heads),
        temperature,
        recipe.attention_heads,
        training={
            "images": len(samples),
            "images_with_patient": sum(bool(sample.patch.patient) for sample in samples),
            "recipe": asdict(recipe),
            "seed": seed,
        },
        held_out={
            "folds": figures(labels[held], image_probabilities(views[0], temperature), groups[held])
        },
    )
    cpu_heads = [head.cpu() for head in heads]
    return Trained(
        task, cpu_heads, [samples[n] for n in held], views[0], labels[held], groups[held]
    )
