"""A trained task, with what was said of each image by a model that never saw it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from pachi._plumbing.pixels import Array
from pachi.aggregate.images import image_probabilities
from pachi.aggregate.views import blended
from pachi.evaluation.metrics import with_intervals
from pachi.models.description import Task
from pachi.models.network import SwinHead
from pachi.training.examples import Examples
from pachi.training.recipes import Recipe


def fit_temperature(logits: Sequence[Array], labels: Array, weights: Array) -> float:
    """The temperature that makes held-out images' labels most likely."""
    images = np.log(np.stack(list(map(image_probabilities, logits))) + 1e-30)

    def loss(log_temperature: float) -> float:
        scaled = log_softmax(images / np.exp(log_temperature), axis=1)
        return float(-weights @ scaled[np.arange(len(labels)), labels])

    # Bounded below, since a held-out set without an error would ask for certainty.
    return float(np.exp(minimize_scalar(loss, bounds=np.log([0.5, 50]), method="bounded").x))


def rounded(figure: Sequence[float]) -> list[float | None]:
    return [round(value, 3) if value == value else None for value in figure]


def figures(truth: Array, probabilities: Array, groups: Array) -> dict[str, Any]:
    """Metrics as a model's description holds them: the value, then its 95% interval."""
    metrics = with_intervals(truth, probabilities, groups)
    return {
        "images": len(truth),
        "groups": len(set(groups)),
        **{n: rounded(metrics[n]) for n in ("balanced_accuracy", "auc", "calibration_error")},
    }


@dataclass(frozen=True)
class Trained:
    examples: Examples
    recipe: Recipe
    heads: list[SwinHead]
    held_out: Array  # The places among ``examples`` of the images that some model never saw.
    logits: list[Array]  # That model's, for the tiles of each.
    wide_logits: list[Array] | None = None  # The same, for the windows of a wide view.

    @cached_property
    def by_view(self) -> list[Array]:
        """For each image, tiles x views x classes. Its tiles share its windows evenly."""
        if not self.wide_logits:
            return [tiles[:, None] for tiles in self.logits]
        return [
            np.stack([tiles, windows[np.arange(len(tiles)) * len(windows) // len(tiles)]], axis=1)
            for tiles, windows in zip(self.logits, self.wide_logits, strict=True)
        ]

    @cached_property
    def _blended(self) -> list[Array]:
        return [blended(tiles[:, -1], tiles[:, 0]) for tiles in self.by_view]

    @property
    def labels(self) -> Array:
        return np.asarray(self.examples.labels[self.held_out])

    @property
    def patients(self) -> Array:
        return np.asarray(self.examples.patients[self.held_out])

    @cached_property
    def temperature(self) -> float:
        chances = self.examples.chances[self.held_out]
        return round(fit_temperature(self._blended, self.labels, chances), 3)

    @cached_property
    def probabilities(self) -> Array:
        """Of the held-out images."""
        return np.stack([image_probabilities(tiles / self.temperature) for tiles in self._blended])

    @cached_property
    def task(self) -> Task:
        patches = self.examples.patches
        training = {
            "images": len(patches),
            "images_with_patient": sum(bool(patch.patient) for patch in patches),
            "recipe": asdict(self.recipe),
        }
        held_out = {"folds": figures(self.labels, self.probabilities, self.patients)}
        classes, attention_heads = self.examples.classes, self.recipe.attention_heads
        return Task(classes, len(self.heads), self.temperature, attention_heads, training, held_out)
