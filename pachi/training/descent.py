"""The whole network in training, and its steps of gradient descent."""

import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader

from pachi._plumbing.files import atomic_write
from pachi._plumbing.pixels import Array
from pachi._plumbing.progress import progress
from pachi.models.backbone import Backbones
from pachi.training.batches import Batches
from pachi.training.fit import Standardised
from pachi.training.recipes import Recipe

CHECKPOINT_SECONDS = 120
MAX_GRADIENT_NORM = 2.0
SCORED_AT_ONCE = {"cpu": 16, "cuda": 128}
TEACHER_SHARE = 0.6  # Of what a tile is taught to be. The rest is its label.
SHOWN_STEPS = 20  # The loss that is shown is their mean.


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    from pachi.models.engines.runtime import has_bf16

    return has_bf16()


class Network(nn.Module):
    """From N x 224 x 224 x 3 uint8 tiles to logits.

    A linear probe beside the head is trained too, and then dropped: it gives the backbones a
    useful gradient long before a new Swin head does.
    """

    def __init__(self, backbones: Backbones, head: Standardised, classes: int) -> None:
        super().__init__()
        self.backbones, self.head = backbones, head
        channels = backbones.channels
        self.probe = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, classes))

    def maps(self, tiles: Array | Tensor) -> Tensor:
        device = self.head.mean.device
        images = torch.as_tensor(tiles).to(device, non_blocking=True).permute(0, 3, 1, 2) / 255
        with torch.autocast(device.type, torch.bfloat16, _has_bf16(device)):
            maps: Tensor = self.backbones(images)
        return maps.float()

    def loss(
        self, tiles: Tensor, labels: Tensor, smoothing: float, teacher: Network | None = None
    ) -> Tensor:
        tiles, labels = (
            own.to(self.head.mean.device, non_blocking=True) for own in (tiles, labels)
        )
        maps = self.maps(tiles)
        logits = torch.cat([self.head(maps), self.probe(maps.mean(dim=(2, 3)))])
        truth = functional.one_hot(labels, logits.shape[1]) * (1 - smoothing)
        truth += smoothing / logits.shape[1]
        if teacher:
            with torch.no_grad():
                truth.lerp_(teacher.eval().head(teacher.maps(tiles)).softmax(dim=1), TEACHER_SHARE)
        return functional.cross_entropy(logits, truth.repeat(2, 1))

    @torch.inference_mode()
    def score(self, images: Iterable[Array]) -> tuple[Tensor, Tensor]:
        """The logits of all the images' tiles, and how many tiles each image has."""
        self.eval()
        most = SCORED_AT_ONCE[self.head.mean.device.type]
        counts: list[int] = []

        def tiles() -> Iterator[Array]:
            for image in images:
                counts.append(len(image))
                yield from image

        stream = tiles()
        parts = iter(lambda: list(islice(stream, most)), [])
        logits = [self.head(self.maps(np.stack(part))) for part in parts]
        return torch.cat(logits).cpu(), torch.tensor(counts)


def descend(
    network: Network,
    batches: Batches,
    recipe: Recipe,
    checkpoint: Path,
    title: str,
    loaders: int,
    teachers: Sequence[Network] = (),
) -> None:
    """AdamW for one cycle. A later run goes on from ``checkpoint``, to the same result.

    ``teachers`` take turns, which teaches their mean at the cost of one.
    """
    steps = recipe.steps
    assert steps
    parts = network.backbones, nn.ModuleList([network.head, network.probe])
    groups = [[values for values in part.parameters() if values.requires_grad] for part in parts]
    optimiser = torch.optim.AdamW(
        [{"params": group} for group in groups], weight_decay=recipe.weight_decay, fused=True
    )
    rates = [recipe.backbone_learning_rate, recipe.learning_rate]
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, rates, total_steps=steps, pct_start=0.15, cycle_momentum=False
    )
    state: dict[str, Any] = {"network": network, "optimiser": optimiser, "schedule": schedule}
    if checkpoint.is_file():
        for name, saved in torch.load(checkpoint, "cpu").items():
            state[name].load_state_dict(saved)
    left = range(schedule.last_epoch, steps)
    # Forked loaders share the images. Started in any other way, each would get a copy.
    forked: dict[str, Any] = {"multiprocessing_context": "fork", "pin_memory": True}
    loader = DataLoader(
        batches, None, sampler=left, num_workers=loaders, **forked if loaders else {}
    )
    network.train()
    saved_at, losses = time.monotonic(), []
    with progress(title, "steps", total=steps) as bar:
        bar.update(left.start)
        for step, (tiles, labels) in zip(left, loader, strict=True):
            torch.manual_seed(step)  # For dropout.
            teacher = teachers[step % len(teachers)] if teachers else None
            loss = network.loss(tiles, labels, recipe.label_smoothing, teacher)
            optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_([*groups[0], *groups[1]], MAX_GRADIENT_NORM)
            optimiser.step()
            schedule.step()
            losses.append(loss.detach())
            if len(losses) == SHOWN_STEPS:  # Reading a loss makes the loop wait for a GPU.
                bar.set_postfix(loss=f"{torch.stack(losses).mean():.2f}", refresh=False)
                losses.clear()
            bar.update()
            if step + 1 == steps or time.monotonic() - saved_at > CHECKPOINT_SECONDS:
                with atomic_write(checkpoint) as partial:
                    torch.save({name: part.state_dict() for name, part in state.items()}, partial)
                saved_at = time.monotonic()
