"""Gated attention over a slide's embeddings (Ilse, Tomczak and Welling, ICML 2018)."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from pachi._plumbing.pixels import Array
from pachi.models.description import CATEGORY, read_description
from pachi.models.heads import head_weights

HIDDEN, GATES, DROPOUT = 64, 32, 0.25
TILES_AT_ONCE = 4096


def _uniform(members: int, inputs: int, outputs: int) -> nn.Parameter:
    return nn.Parameter((2 * torch.rand(members, inputs, outputs) - 1) / inputs**0.5)


class AttentionHeads(nn.Module):
    """Independent members side by side, so that one matrix product serves all the folds."""

    mean: Tensor
    spread: Tensor

    def __init__(self, members: int, channels: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(members, 1, channels))
        self.register_buffer("spread", torch.ones(members, channels, 1))
        self.project, self.gate = (
            _uniform(members, channels, HIDDEN),
            _uniform(members, HIDDEN, 2 * GATES),
        )
        self.score = _uniform(members, GATES, 1)
        self.classify = nn.Parameter(torch.zeros(members, HIDDEN, classes))
        self.project_bias, self.gate_bias, self.classify_bias = (
            nn.Parameter(torch.zeros(members, 1, size)) for size in (HIDDEN, 2 * GATES, classes)
        )

    def forward(self, features: Tensor, members: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """Of tiles x channels: each member's score for each tile, and its logits for each.

        The classifier is linear, so pooling these logits is the same as classifying a pooled tile.
        """
        # Standardising is folded into the weights, since each member has moments of its own.
        weights = self.project[members] / self.spread[members]
        bias = self.project_bias[members] - self.mean[members] @ weights
        joined = features @ weights.transpose(0, 1).flatten(1)
        hidden = (joined.unflatten(1, (-1, HIDDEN)).transpose(0, 1) + bias).relu()
        values, gates = torch.baddbmm(self.gate_bias[members], hidden, self.gate[members]).chunk(
            2, dim=2
        )
        scores = (values.tanh() * gates.sigmoid()) @ self.score[members]
        classify = functional.dropout(self.classify[members], DROPOUT, self.training)
        return scores, torch.baddbmm(self.classify_bias[members], hidden, classify)

    @torch.inference_mode()
    def of_slide(self, features: Array, members: slice = slice(None)) -> tuple[Array, Array, Array]:
        """The slide's logits, each tile's share of the attention, and each tile's own logits."""
        starts, device = range(0, len(features), TILES_AT_ONCE), self.mean.device
        parts = [
            self(torch.tensor(features[n : n + TILES_AT_ONCE], device=device), members)
            for n in starts
        ]
        scores, logits = (torch.cat(part, dim=1) for part in zip(*parts, strict=True))
        found = pool(scores, logits), scores.softmax(dim=1)[..., 0], logits
        slide, attention, tiles = (values.mean(dim=0).cpu().numpy() for values in found)
        return slide, attention, tiles


def pool(scores: Tensor, logits: Tensor) -> Tensor:
    """Tiles lie along the last axis but one."""
    return (scores.softmax(dim=-2) * logits).sum(dim=-2)


def load_attention(folder: Path) -> AttentionHeads:
    description = read_description(folder)
    task = description.tasks[CATEGORY]
    heads = AttentionHeads(task.members, description.channels, len(task.classes))
    heads.load_state_dict(head_weights(folder))
    return heads.eval()
