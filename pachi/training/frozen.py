"""Training a task on frozen backbones: a head for each fold of patients."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor

from pachi._plumbing.files import digest
from pachi.datasets.patch import Patch
from pachi.models.engines.devices import Compute
from pachi.models.network import SwinHead
from pachi.training.examples import Examples
from pachi.training.features import Sample, cache_features
from pachi.training.fit import MapReader, fit_head
from pachi.training.parallel import check_finite, run_fits, training_device
from pachi.training.recipes import PAPER_IMAGES, Recipe
from pachi.training.task import Trained
from pachi.training.view import View

FOLDS = 5


@dataclass(frozen=True)
class Trainer:
    """What the tasks of one model share."""

    view: View
    compute: Compute  # Its weights are those of the view's backbones.
    cache: Path
    seed: int

    def features(self, patches: Sequence[Patch], copies: int | None) -> list[Sample]:
        copies = math.ceil(PAPER_IMAGES / len(patches)) if copies is None else copies
        return cache_features(patches, self.view, copies, self.cache, self.compute)

    def train(self, examples: Examples, recipe: Recipe) -> Trained:
        samples, seed = self.features(examples.patches, recipe.copies), self.seed
        folds = examples.folds(recipe.members if recipe.members > 1 else FOLDS, seed)
        used = sorted(set(folds.tolist()) - {-1})[: recipe.members]
        channels = samples[0].copies[0].channels
        make = partial(SwinHead, channels, len(examples.classes), recipe.attention_heads)
        data = [s.key for s in samples], examples.key, examples.patients.tolist(), folds.tolist()

        def of_fold(chosen: np.ndarray) -> list[Sample]:
            return [samples[n] for n in np.flatnonzero(chosen).tolist()]

        with training_device(self.compute) as (device, workers):
            reader = MapReader(device)

            def fit(fold: int) -> dict[str, Tensor]:
                seen = folds != fold
                known = of_fold(seen), examples.labels[seen], examples.patients[seen]
                head = fit_head(
                    make, reader, *known, recipe, seed * FOLDS + fold, examples.chances[seen]
                )
                return head.state_dict()

            fits = [(digest(data, asdict(recipe), seed, fold), fold) for fold in used]
            heads, logits = [make().eval() for _ in used], []
            for fold, head, state in zip(
                used, heads, run_fits(fits, fit, self.cache, workers), strict=True
            ):
                head.load_state_dict(check_finite(state))
                logits += reader.logits(head.to(device), of_fold(folds == fold))
        held_out = np.concatenate([np.flatnonzero(folds == fold) for fold in used])
        return Trained(examples, recipe, [head.cpu() for head in heads], held_out, logits)
