"""The ways to train: fine-tuning, and our recipe and the paper's for frozen backbones."""

from dataclasses import dataclass, replace

from pachi.training.options import TrainingOptions


@dataclass(frozen=True)
class Recipe:
    name: str
    mpp: float | None  # None squeezes each image into one tile.
    stain: str
    copies: int | None  # Augmented copies of each image; None for as many as make PAPER_IMAGES.
    members: int  # Heads that are averaged.
    epochs: int
    learning_rate: float
    attention_heads: int = 8
    label_smoothing: float = 0.1
    weight_decay: float = 0.0
    feature_dropout: float = 0.0
    backbone_learning_rate: float = 0.0
    frozen_share: float = 1.0  # Of a backbone's layers, from the first.
    batch_size: int = 16  # Tiles in a step of fine-tuning.
    steps: int | None = None  # Of each trial in fine-tuning, in place of its epochs.


PAPER_IMAGES = 1500
FEW_COPIES = 2  # For benchmarks and for BreaKHis, where five would take hours.
SUBTYPE_HEADS = 3
RECIPES = {
    "finetune": Recipe(
        "finetune",
        1.1,
        "none",
        copies=0,
        members=1,
        epochs=8,
        learning_rate=2e-3,
        label_smoothing=0.05,
        weight_decay=0.05,
        feature_dropout=0.1,
        backbone_learning_rate=2e-4,
        frozen_share=0.2,
    ),
    "paper": Recipe("paper", None, "none", None, members=1, epochs=100, learning_rate=1e-3),
    "pachi": Recipe(
        "pachi",
        1.3,
        "macenko",
        copies=5,
        members=5,
        epochs=8,
        learning_rate=3e-3,
        weight_decay=0.05,
        feature_dropout=0.25,
    ),
}


def recipe_of(name: str, options: TrainingOptions, **defaults: object) -> Recipe:
    """The preset, changed by ``defaults`` and then by whatever the user has set."""
    chosen = options.pick("stain", "copies", "epochs", "batch_size", "steps") | {
        "mpp": options.model_mpp
    }
    changes = defaults | {name: value for name, value in chosen.items() if value is not None}
    return replace(RECIPES[name], **changes)  # type: ignore[arg-type]
