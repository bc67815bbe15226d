"""What each benchmark compares: its tasks, its models and their recipe."""

from dataclasses import dataclass, replace
from itertools import product

from torch import nn

from pachi.models.network import WIDTH, SwinHead, plain_head
from pachi.training.benchmarks.protocols import (
    BACH_PROBLEMS,
    BREAKHIS_PROBLEMS,
    MAGNIFICATION_PROBLEMS,
    SUBTYPE_PROBLEMS,
    Problem,
)
from pachi.training.inputs import backbones_needed
from pachi.training.options import TrainingOptions
from pachi.training.recipes import FEW_COPIES, Recipe, recipe_of


@dataclass(frozen=True)
class Model:
    name: str
    backbones: list[str]
    attention_heads: int | None  # None for the backbones alone, under a plain head.

    def head(self, channels: int, classes: int) -> nn.Module:
        if self.attention_heads:
            return SwinHead(channels, classes, self.attention_heads)
        return plain_head(
            channels, classes, (2 * WIDTH, WIDTH) if self.name == "vgg16" else (WIDTH,)
        )


@dataclass(frozen=True)
class Design:
    dataset: str  # The setting that names it.
    problems: list[Problem]
    models: list[Model]
    recipe: Recipe


def design_of(name: str, options: TrainingOptions) -> Design:
    if name.endswith("_paper"):
        options = replace(options, recipe="paper")
    defaults: dict[str, object] = {"copies": FEW_COPIES} if options.recipe != "paper" else {}
    backbones = backbones_needed(f"benchmark_{name}", options)
    models = [Model("deep_pachi", backbones, 8), Model("backbones", backbones, None)]
    if name.startswith("bach"):
        return Design(
            "bach", BACH_PROBLEMS, models, recipe_of(options.recipe or "pachi", options, **defaults)
        )

    defaults["mpp"] = None  # Squeezed, as in the paper: 400X fields are smaller than a tile.
    problems = BREAKHIS_PROBLEMS
    if name == "table6":
        problems = MAGNIFICATION_PROBLEMS
        grid = product(range(1, len(backbones) + 1), (2, 4, 8, 16))
        models = [Model(f"{n}_backbones_{heads}_heads", backbones[:n], heads) for n, heads in grid]
        if options.recipe == "paper":
            defaults |= {"learning_rate": 3e-3, "epochs": 50}
    elif name == "table7":
        problems = SUBTYPE_PROBLEMS
        models = [Model(backbone.partition(".")[0], [backbone], None) for backbone in backbones]
    return Design(
        "breakhis", problems, models, recipe_of(options.recipe or "pachi", options, **defaults)
    )
