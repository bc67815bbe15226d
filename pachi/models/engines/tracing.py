"""Tracing PyTorch modules into the runtime's graphs, and checking those against them."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from timm.layers.norm import LayerNorm2d
from torch import Tensor, nn

from pachi._plumbing.sizes import MAP_SIDE
from pachi.models.backbone import load_backbones
from pachi.models.description import read_view
from pachi.models.engines import runtime
from pachi.models.heads import load_heads

MAX_RELATIVE_ERROR = 1e-3


class _ChannelNorm(nn.Module):
    """timm's LayerNorm2d without its transposes, which cost a sixth of a ConvNeXt's time."""

    def __init__(self, norm: LayerNorm2d) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, maps: Tensor) -> Tensor:
        centred = maps - maps.mean(dim=1, keepdim=True)
        scale = torch.rsqrt((centred * centred).mean(dim=1, keepdim=True) + self.norm.eps)
        return centred * scale * self.norm.weight[:, None, None] + self.norm.bias[:, None, None]


class _FromTiles(nn.Module):
    def __init__(self, backbones: nn.Module) -> None:
        super().__init__()
        self.backbones = backbones

    def forward(self, tiles: Tensor) -> Any:
        return self.backbones(tiles.permute(0, 3, 1, 2).float() / 255)


@torch.no_grad()
def _traced(module: nn.Module, example: Tensor) -> Any:
    expected = module.eval()(example)
    for name, part in list(module.named_modules()):
        if type(part) is LayerNorm2d and part.weight is not None:
            module.set_submodule(name, _ChannelNorm(part))
    script = torch.jit.trace(module, example, check_trace=False)
    graph = runtime.openvino.convert_model(script, example_input=example, input=[example.shape])
    outputs = runtime.load(graph, 1)(example.numpy())
    wanted = [expected] if isinstance(expected, Tensor) else expected
    for found, right in zip(outputs, wanted, strict=True):
        if not np.linalg.norm(found - right.numpy()) <= MAX_RELATIVE_ERROR * right.norm().item():
            raise ValueError("its output differs from PyTorch's")
    return graph


def traced_backbones(backbones: dict[str, str], weights: Path | None, side_px: int) -> Any:
    tile = np.random.default_rng(0).integers(256, size=(1, side_px, side_px, 3), dtype=np.uint8)
    return _traced(_FromTiles(load_backbones(backbones, weights)), torch.from_numpy(tile))


def traced_heads(model: Path, tiles: int) -> Any:
    shape = tiles, read_view(model).channels, MAP_SIDE, MAP_SIDE
    return _traced(load_heads(model), torch.rand(shape, generator=torch.Generator().manual_seed(0)))
