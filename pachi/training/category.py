"""A new category head, and the slide call that rests on it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from pachi._plumbing.sizes import TILE_PX
from pachi.datasets.patch import Patch
from pachi.errors import refuse
from pachi.models.description import CATEGORY
from pachi.models.heads import Heads
from pachi.training.calibrate import fit_call_rule
from pachi.training.correct import as_anchors
from pachi.training.draft import Draft
from pachi.training.fit import MapReader, moments_of, pooled_features
from pachi.training.frozen import Trainer
from pachi.training.judge import figures_by_source, figures_on_test
from pachi.training.task import Trained

SAMPLED_TILES = 512
ANCHOR_VALUES = 4_000_000  # 8 MB of a model's file.


def _heads(trained: Trained, trainer: Trainer) -> Heads:
    examples, rng = trained.examples, np.random.default_rng(trainer.seed)
    drawn = rng.choice(len(examples.patches), SAMPLED_TILES, p=examples.chances)
    distinct, of_drawn = np.unique(drawn, return_inverse=True)
    samples = trainer.features([examples.patches[n] for n in distinct], 0)
    images = [samples[n].copies[0] for n in of_drawn]
    tiles = [(image, int(rng.integers(len(image)))) for image in images]
    heads = Heads(images[0].channels, {})
    heads.tasks[CATEGORY] = nn.ModuleList(trained.heads)
    heads.training_mean, heads.training_std = moments_of(pooled_features(MapReader(), tiles))
    anchors = torch.cat([as_anchors(maps) for maps in MapReader().batches(tiles)])
    heads.anchors = anchors[: ANCHOR_VALUES // anchors[0].numel()]
    return heads


def finish_category(
    trained: Trained, trainer: Trainer, test: Sequence[Patch], finetuned: bool
) -> Draft:
    """``trainer`` has the backbones that the trained heads stand on."""
    examples, task, rule = trained.examples, trained.task, None
    if examples.tiers and trainer.view.mpp:
        unseen = [name for n, name in enumerate(examples.classes) if n not in trained.labels]
        refuse(
            "Fitting the slide call",
            [f"no {name} can be held out: it needs two or more patients." for name in unseen],
        )
        tile_mm2 = (TILE_PX * trainer.view.mpp / 1000) ** 2
        rule, task.held_out["assembled_slides"] = fit_call_rule(trained, tile_mm2)
        task.held_out["sources"] = figures_by_source(trained, rule, tile_mm2)
    if test:
        task.held_out.update(figures_on_test(trained, trainer.features(test, 0)))
    return Draft(trainer, _heads(trained, trainer), {CATEGORY: task}, rule, finetuned)
