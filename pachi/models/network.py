"""DEEP_Pachi: pretrained backbones, then two Swin blocks over their joined feature maps."""

from collections.abc import Sequence

import torch
from timm.models.swin_transformer import SwinTransformerBlock
from torch import Tensor, nn
from torch.nn import functional

from pachi._plumbing.sizes import MAP_SIDE
from pachi.models.backbone import Backbone, Backbones
from pachi.models.weights import PAPER_BACKBONES, find_weights

WIDTH = 64


class SwinHead(nn.Module):
    """The trainable part of DEEP_Pachi, from N x C x 7 x 7 feature maps to logits."""

    def __init__(self, channels: int, num_classes: int, attention_heads: int = 8) -> None:
        super().__init__()
        self.embed = nn.Conv2d(channels, WIDTH, 2, stride=2)
        self.position = nn.Parameter(nn.init.trunc_normal_(torch.empty(6, 6, WIDTH), std=0.02))
        self.blocks = nn.Sequential(
            *(
                SwinTransformerBlock(
                    WIDTH, (6, 6), attention_heads, window_size=2, shift_size=shift, proj_drop=0.01
                )
                for shift in (0, 1)
            )
        )
        self.merge = nn.Linear(4 * WIDTH, 2 * WIDTH, bias=False)
        self.hidden = nn.Linear(2 * WIDTH, WIDTH)
        self.dropout = nn.Dropout(0.5)
        self.classify = nn.Linear(WIDTH, num_classes)

    def embedded(self, maps: Tensor) -> Tensor:
        # Of the 12 x 12 padded map, only 8 x 8 holds anything: the rest embeds to the bias.
        patches = functional.conv2d(functional.pad(maps, (0, 1, 0, 1)), self.embed.weight, stride=2)
        return patches.permute(0, 2, 3, 1)

    def attend(self, patches: Tensor) -> Tensor:
        """N x 6 x 6 x 64 tokens from the N x 4 x 4 x 64 embedded patches that hold tissue."""
        assert self.embed.bias is not None
        tokens = functional.pad(patches, (0, 0, 0, 2, 0, 2)) + self.embed.bias + self.position
        attended: Tensor = self.blocks(tokens)
        return attended

    def _hidden(self, tokens: Tensor) -> Tensor:
        # Merging is linear, so the nine merged patches can be averaged before it.
        merged = tokens.reshape(-1, 3, 2, 3, 2, WIDTH).mean(dim=(1, 3)).flatten(1)
        return functional.relu(self.hidden(self.merge(merged)))

    def decide(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.classify(self.dropout(self._hidden(tokens)))
        return logits

    def forward(self, maps: Tensor) -> Tensor:
        return self.decide(self.attend(self.embedded(maps)))

    def explain(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """Logits, and each of the 4 x 4 image tokens' share in them, N x K x 4 x 4.

        Once it is known which hidden units are on, a logit is linear in the tokens.
        """
        tokens = self.attend(self.embedded(maps))
        hidden = self._hidden(tokens)
        gated = self.classify.weight * (hidden > 0).unsqueeze(1)
        # The mean over a window's four places keeps their order in it out of the picture.
        weights = (self.hidden.weight @ self.merge.weight).view(WIDTH, 4, WIDTH).mean(dim=1)
        shares = gated @ weights @ tokens[:, :4, :4].reshape(-1, 16, WIDTH).transpose(1, 2) / 9
        return self.classify(hidden), shares.reshape(-1, self.classify.out_features, 4, 4)


def plain_head(channels: int, num_classes: int, hidden: Sequence[int] = (WIDTH,)) -> nn.Module:
    """The head that the paper gives a backbone alone: pool, flatten and dense layers."""
    layers: list[nn.Module] = [nn.AvgPool2d(2), nn.Flatten()]
    width = channels * (MAP_SIDE // 2) ** 2
    for units in hidden:
        layers += [nn.Linear(width, units), nn.ReLU()]
        width = units
    return nn.Sequential(*layers, nn.Linear(width, num_classes))


class DeepPachi(nn.Module):
    """The whole network, from N x 3 x 224 x 224 RGB in [0, 1] to N x ``num_classes`` logits."""

    def __init__(
        self,
        num_classes: int,
        pretrained: bool = True,
        backbones: Sequence[str] = PAPER_BACKBONES,
        attention_heads: int = 8,
    ) -> None:
        super().__init__()
        self.backbones = Backbones(
            Backbone(name, find_weights(name) if pretrained else None) for name in backbones
        )
        self.head = SwinHead(self.backbones.channels, num_classes, attention_heads)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.backbones(images))
        return logits
