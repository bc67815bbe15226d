"""A new category head for each view."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from pachi._plumbing.sizes import TILE_PX, WIDE_FACTOR
from pachi.datasets.images import image_field_um
from pachi.errors import refuse
from pachi.models.backbone import takes_any_size
from pachi.models.description import BACKBONES_FOLDER, CATEGORY, read_view, view_folders
from pachi.models.heads import Heads, load_heads
from pachi.models.network import SwinHead
from pachi.models.weights import find_weights
from pachi.training.draft import Part
from pachi.training.examples import Examples
from pachi.training.finetune import finetune
from pachi.training.fit import MapReader, moments_of, pooled_features
from pachi.training.frozen import Trainer
from pachi.training.recipes import Recipe
from pachi.training.task import Trained

log = logging.getLogger(__name__)

ANCHOR_TILES = 384
# A wide view needs this share of the images to be slides, or this many tiles wide.
MIN_LARGE_SHARE, LARGE_TILES = 0.25, 1.5


def wide_trainer(close: Trainer, model: Path | None = None) -> Trainer:
    """On the backbones of the ``model``'s wide view if it has one, or else on the close view's."""
    assert close.view.mpp
    view, compute = (
        replace(close.view, mpp=WIDE_FACTOR * close.view.mpp, is_wide=True),
        close.compute,
    )
    for folder in view_folders(model)[1:] if model else ():
        view = replace(view, backbones=read_view(folder).backbones)
        compute = replace(compute, weights=folder / BACKBONES_FOLDER)
    return replace(close, view=view, compute=compute)


def _can_look_wide(trainer: Trainer, examples: Examples) -> bool:
    view, weights = trainer.view, trainer.compute.weights
    if not (view.mpp and examples.tiers):
        return False
    least_um = LARGE_TILES * TILE_PX * view.mpp
    large = [bool(p.slide) or min(image_field_um(p)) >= least_um for p in examples.patches]
    if examples.chances @ large < MIN_LARGE_SHARE:
        log.info("The model gets no wide view: few images are %.0f µm wide.", least_um)
        return False
    if not all(takes_any_size(find_weights(name, weights)) for name in view.backbones):
        log.info("The model gets no wide view: that needs convolutional backbones.")
        return False
    return True


def _part(trained: Trained, trainer: Trainer) -> Part:
    """``trainer`` has the backbones that the trained heads stand on."""
    examples, rng = trained.examples, np.random.default_rng(trainer.seed)
    drawn = rng.choice(len(examples.patches), ANCHOR_TILES, p=examples.chances)
    distinct, of_drawn = np.unique(drawn, return_inverse=True)
    samples = trainer.features([examples.patches[n] for n in distinct], 0)
    images = [samples[n].copies[0] for n in of_drawn]
    pooled = pooled_features(MapReader(), [(own, int(rng.integers(len(own)))) for own in images])
    heads = Heads(images[0].channels, {})
    heads.tasks[CATEGORY] = nn.ModuleList(trained.heads)
    heads.training_mean, heads.training_std = moments_of(pooled)
    heads.anchors = pooled[..., None, None]
    return Part(trainer, heads)


def _first_heads(base: Path | None, classes: Sequence[str]) -> list[SwinHead | None]:
    """For the close view and the wide one, the head that fine-tuning starts from."""
    if not base or read_view(base).tasks[CATEGORY].classes != classes:
        return [None, None]
    folders = view_folders(base)
    return [load_heads(folder).members(CATEGORY)[0] for folder in (folders[0], folders[-1])]


def train_category(
    trainer: Trainer, examples: Examples, recipe: Recipe, base: Path | None
) -> tuple[Trained, list[Part]]:
    """The task, and each view's network. ``base`` is a model to start from."""
    if recipe.name != "finetune":
        views = [(trainer.train(examples, recipe), trainer)]
    else:
        trainers = [trainer] + (
            [wide_trainer(trainer, base)] if _can_look_wide(trainer, examples) else []
        )
        views = [
            finetune(own, examples, recipe, head)
            for own, head in zip(trainers, _first_heads(base, examples.classes), strict=False)
        ]
    trained = replace(views[0][0], wide_logits=views[1][0].logits if views[1:] else None)
    if examples.tiers and trainer.view.mpp:
        unseen = [name for n, name in enumerate(examples.classes) if n not in trained.labels]
        refuse(
            "Fitting the slide call",
            [f"no {name} can be held out: it needs two or more patients." for name in unseen],
        )
    return trained, [_part(*view) for view in views]
