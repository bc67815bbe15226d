"""Adding corrections to a model, even from one slide.

The backbones stay as they are. Each category head learns the corrections through a change to its
embedding, while it is held to what it said of the training tiles that the model carries as anchors.
"""

import copy

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pachi._plumbing.files import digest
from pachi._plumbing.processes import usable_cores
from pachi._plumbing.sizes import MAP_SIDE
from pachi.errors import InputError
from pachi.models.description import CATEGORY, Description
from pachi.models.heads import Heads
from pachi.training.examples import Examples
from pachi.training.fit import BATCH, MapReader, Standardised, draw_tiles
from pachi.training.frozen import Trainer
from pachi.training.parallel import check_finite, run_fits
from pachi.training.recipes import Recipe

STEPS = 120
LEARNING_RATE = 1e-3
ANCHOR_WEIGHT = 1.0


def _as_maps(anchors: Tensor, like: Tensor) -> Tensor:
    """An anchor is a map's mean or, up to format 3, the means of its 2 x 2 patches.

    It borrows the finer detail of ``like``, or the head would tell it from a tile by its evenness.
    """
    shift = anchors - functional.adaptive_avg_pool2d(like, anchors.shape[-1])
    return like + functional.interpolate(shift, MAP_SIDE + 1)[..., :MAP_SIDE, :MAP_SIDE]


def correct(
    base: Description, heads: Heads, trainer: Trainer, examples: Examples, recipe: Recipe
) -> None:
    """Change the category heads of ``heads`` in place."""
    if not len(heads.anchors):
        raise InputError(
            f"The model {base.name} is from an earlier release, and lacks what correcting needs. "
            "Train it again with the corrections as one more source."
        )
    samples, steps = trainer.features(examples.patches, recipe.copies), recipe.steps or STEPS
    members = heads.members(CATEGORY)

    def fit(member: int) -> dict[str, Tensor]:
        torch.manual_seed(trainer.seed)
        rng = np.random.default_rng([trainer.seed, member])
        kept = copy.deepcopy(members[member]).requires_grad_(False)
        head = Standardised(kept, heads.training_mean, heads.training_std, recipe, True).eval()
        optimiser = torch.optim.Adam(head.tied.parameters(), LEARNING_RATE)
        schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)
        rows = draw_tiles(samples, examples.labels, examples.chances, steps * BATCH, rng)
        labels = torch.tensor([label for _, label in rows]).split(BATCH)
        for maps, truth in zip(
            MapReader().batches([tile for tile, _ in rows]), labels, strict=True
        ):
            held = _as_maps(heads.anchors[torch.randint(len(heads.anchors), (len(maps),))], maps)
            with torch.no_grad():
                said = members[member](held).softmax(dim=1)
            loss = functional.cross_entropy(
                head(maps), truth, label_smoothing=recipe.label_smoothing
            )
            optimiser.zero_grad()
            (loss + ANCHOR_WEIGHT * functional.cross_entropy(head(held), said)).backward()
            optimiser.step()
            schedule.step()
        return head.folded().state_dict()

    key = base.hash, [sample.key for sample in samples], examples.key, steps, trainer.seed
    fits = [(digest(key, member), member) for member in range(len(members))]
    states = run_fits(fits, fit, trainer.cache, usable_cores(trainer.compute.threads))
    for head, state in zip(members, states, strict=True):
        head.load_state_dict(check_finite(state))
