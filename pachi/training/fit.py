"""Fitting one head on cached feature maps."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pachi._plumbing.pixels import Array
from pachi.evaluation.folds import assign_folds
from pachi.models.network import WIDTH, SwinHead
from pachi.training.features import Copy, Sample, read_maps
from pachi.training.recipes import PAPER_IMAGES, Recipe

BATCH = 32
MIN_STEPS = 120  # So that a small dataset is not left half fitted.
MOMENT_TILES = 512
PATIENCE = 10

TileRef = tuple[Copy, int]


@dataclass(frozen=True)
class MapReader:
    """Brings cached maps to a head: the channels that it sees, on the device where it runs."""

    device: str = "cpu"
    channels: tuple[int, int | None] = (0, None)

    def batches(self, tiles: Sequence[TileRef]) -> Iterator[Tensor]:
        """N x C x 7 x 7, in float32."""
        for start in range(0, len(tiles), BATCH):
            maps = read_maps(tiles[start : start + BATCH])[..., slice(*self.channels)]
            yield maps.to(self.device).float().permute(0, 3, 1, 2)

    def logits(self, head: nn.Module, samples: Sequence[Sample]) -> list[Array]:
        """For each sample, the logits of the tiles of its first copy."""
        head.eval()
        with torch.inference_mode():
            logits = torch.cat([head(maps) for maps in self.batches(tiles_of(samples))])
        ends = np.cumsum([len(sample.copies[0]) for sample in samples])
        return np.split(logits.cpu().numpy(), ends[:-1])


def tiles_of(samples: Sequence[Sample]) -> list[TileRef]:
    return [(sample.copies[0], n) for sample in samples for n in range(len(sample.copies[0]))]


def pooled_features(reader: MapReader, tiles: Sequence[TileRef]) -> Tensor:
    return torch.cat([maps.mean(dim=(2, 3)) for maps in reader.batches(tiles)])


def moments_of(pooled: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and spread. The spread has a floor, for silent channels."""
    spread = pooled.std(dim=0, correction=0)
    return pooled.mean(dim=0), spread + 0.05 * spread.median() + 1e-6


class Standardised(nn.Module):
    """A head in training, behind standardisation and dropout of whole channels.

    A Swin head's 2 x 2 embedding is also tied across its four places, since tissue has no up or
    left. That quarters what there is to overfit, and ``folded`` turns it all into plain weights.
    With ``keep``, the tied embedding starts at nothing, and adds to the one that the head has.
    """

    mean: Tensor
    spread: Tensor
    filled: Tensor

    def __init__(
        self, head: nn.Module, mean: Tensor, spread: Tensor, recipe: Recipe, keep: bool = False
    ) -> None:
        super().__init__()
        self.head, self.recipe, self.keep = head, recipe, keep
        self.register_buffer("mean", mean)
        self.register_buffer("spread", spread)
        if isinstance(head, SwinHead):
            head.embed.weight.requires_grad_(False).mul_(keep)
        self.tied = nn.Linear(len(mean), WIDTH, bias=False)
        nn.init.normal_(self.tied.weight, std=(not keep) * 0.1 / len(mean) ** 0.5)
        # The last row and column of patches are half padding.
        filled = torch.tensor([1, 1, 1, 0.5], device=mean.device)
        self.register_buffer("filled", (filled[:, None] * filled)[..., None])

    def _disturbed(self, values: Tensor) -> Tensor:
        """``values`` has its channels last."""
        if not self.training:
            return values
        per_tile = values.new_ones(len(values), 1, 1, values.shape[-1])
        return values * functional.dropout(per_tile, self.recipe.feature_dropout)

    def forward(self, maps: Tensor) -> Tensor:
        if not isinstance(self.head, SwinHead):
            values = self._disturbed((maps.permute(0, 2, 3, 1) - self.mean) / self.spread)
            logits: Tensor = self.head(values.permute(0, 3, 1, 2))
            return logits
        pooled = functional.avg_pool2d(maps, 2, ceil_mode=True).permute(0, 2, 3, 1)
        patches = self.tied(self._disturbed((pooled - self.mean) / self.spread)) * self.filled
        if self.keep:
            patches = patches + self.head.embedded(maps)
        return self.head.decide(self.head.attend(patches))

    @torch.no_grad()
    def folded(self) -> nn.Module:
        if not isinstance(self.head, SwinHead):
            return self
        weight = self.tied.weight / self.spread
        self.head.embed.weight.add_(weight[..., None, None] / 4)
        self.head.position[:4, :4] -= self.filled * (weight @ self.mean)
        return self.head


def _epoch(
    head: nn.Module,
    reader: MapReader,
    rows: Sequence[tuple[TileRef, int]],
    loss: nn.Module,
    step: Callable[[], None],
) -> None:
    head.train()
    labels = torch.tensor([label for _, label in rows], device=reader.device).split(BATCH)
    for maps, truth in zip(reader.batches([tile for tile, _ in rows]), labels, strict=True):
        head.zero_grad()
        loss(head(maps), truth).backward()
        step()


def draw_tiles(
    samples: Sequence[Sample], labels: Array, chances: Array, count: int, rng: np.random.Generator
) -> list[tuple[TileRef, int]]:
    """Tiles of any copy, with their labels. An image's chance does not follow its size."""
    tiles = [[(c, n) for c in sample.copies for n in range(len(c))] for sample in samples]
    drawn = rng.choice(len(samples), count, p=chances / chances.sum())
    return [(tiles[n][rng.integers(len(tiles[n]))], int(labels[n])) for n in drawn]


def _fit_ours(
    make: Callable[[], nn.Module],
    reader: MapReader,
    samples: Sequence[Sample],
    labels: Array,
    chances: Array,
    recipe: Recipe,
    rng: np.random.Generator,
) -> nn.Module:
    """A fixed schedule: with few patients, a validation set is too noisy to stop on."""
    steps = max(MIN_STEPS, recipe.epochs * math.ceil(len(tiles_of(samples)) / BATCH))
    rows = draw_tiles(samples, labels, chances, steps * BATCH, rng)
    mean, spread = moments_of(pooled_features(reader, [tile for tile, _ in rows[:MOMENT_TILES]]))
    head = Standardised(make(), mean, spread, recipe).to(reader.device)
    optimiser = torch.optim.AdamW(
        head.parameters(), recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, recipe.learning_rate, total_steps=steps, pct_start=0.15
    )

    def step() -> None:
        optimiser.step()
        schedule.step()

    _epoch(head, reader, rows, nn.CrossEntropyLoss(label_smoothing=recipe.label_smoothing), step)
    return head.folded()


def _fit_paper(
    make: Callable[[], nn.Module],
    reader: MapReader,
    samples: Sequence[Sample],
    labels: Array,
    groups: Array,
    recipe: Recipe,
    rng: np.random.Generator,
) -> nn.Module:
    """Adam with clipped gradients, slowed on a plateau and stopped early on a held-out fifth."""
    watched = assign_folds(groups, labels.tolist(), 5, int(rng.integers(2**31))) == 0
    fitted = ~watched
    if len(set(labels[fitted])) < len(set(labels)):  # Too few patients to spare any.
        watched = fitted = np.ones(len(samples), bool)
    copies = [
        (image, int(labels[n]))
        for number in range(max(len(sample.copies) for sample in samples))
        for n in rng.permutation(np.flatnonzero(fitted))
        for image in samples[n].copies[number : number + 1]
    ]
    if recipe.copies is None:
        copies = copies[: max(PAPER_IMAGES, int(fitted.sum()))]
    rows = [((image, n), label) for image, label in copies for n in range(len(image))]
    head = make().to(reader.device)
    loss = nn.CrossEntropyLoss(label_smoothing=recipe.label_smoothing)
    optimiser = torch.optim.Adam(head.parameters(), recipe.learning_rate, fused=True)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimiser, factor=0.2, patience=PATIENCE - 1
    )

    def step() -> None:
        nn.utils.clip_grad_value_(head.parameters(), 0.2)
        optimiser.step()

    best, best_epoch, best_state = math.inf, 0, head.state_dict()
    for epoch in range(recipe.epochs):
        _epoch(head, reader, [rows[n] for n in rng.permutation(len(rows))], loss, step)
        logits = reader.logits(head, [samples[n] for n in np.flatnonzero(watched).tolist()])
        means = torch.from_numpy(np.stack([tiles.mean(axis=0) for tiles in logits]))
        value = float(loss(means, torch.from_numpy(labels[watched])))
        plateau.step(value)
        if value < best:
            best, best_epoch, best_state = value, epoch, copy.deepcopy(head.state_dict())
        elif epoch - best_epoch >= PATIENCE:
            break
    head.load_state_dict(best_state)
    return head


def fit_head(
    make: Callable[[], nn.Module],
    reader: MapReader,
    samples: Sequence[Sample],
    labels: Array,
    groups: Array,
    recipe: Recipe,
    seed: int,
    chances: Array | None = None,
) -> nn.Module:
    """The same seed gives the same head. Without ``chances``, every class counts alike."""
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    if recipe.name == "paper":
        return _fit_paper(make, reader, samples, labels, groups, recipe, rng).eval()
    chances = 1 / np.bincount(labels)[labels] if chances is None else chances
    return _fit_ours(make, reader, samples, labels, chances, recipe, rng).eval()
