"""A pretrained network of timm or transformers, as a function from tiles to feature maps."""

import copy
import logging
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from timm.models._hub import load_model_config_from_path, save_for_hf
from torch import Tensor, nn
from torch.nn import functional

from pachi._plumbing.files import read_json
from pachi._plumbing.sizes import BLOCK_PX, BLOCK_TILES, MAP_SIDE, TILE_PX, WINDOW_STEP
from pachi.errors import InputError
from pachi.models.encoders import EMBEDDING, EMBEDDING_AND_MAPS, Encoder, Scaling, encoder_of
from pachi.models.weights import CONFIG_FILE, PROCESSOR_FILE, verified_weights

_TRANSFORMERS_TYPES = ("vit", "dinov2", "dinov2_with_registers")


class _Transformer(nn.Module):
    """A vision transformer of the transformers library, with those of timm's names that we use."""

    def __init__(self, weights: Path, kind: str) -> None:
        import transformers

        super().__init__()
        if kind not in _TRANSFORMERS_TYPES:
            raise ValueError(f"its model_type is {kind}, and not {', '.join(_TRANSFORMERS_TYPES)}")
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.model, loading = transformers.AutoModel.from_pretrained(
            weights.parent,
            use_safetensors=weights.suffix == ".safetensors",
            dtype=torch.float32,
            output_loading_info=True,
            **({"add_pooling_layer": False} if kind == "vit" else {}),
        )
        # The library would fill them with random numbers. The mask token serves only in training.
        if missing := sorted(name for name in loading["missing_keys"] if "mask_token" not in name):
            raise ValueError(f"it lacks {missing[0]}")
        config = self.model.config
        self._options = {"interpolate_pos_encoding": True} if kind == "vit" else {}
        self.num_features = config.hidden_size
        self.num_prefix_tokens = 1 + getattr(config, "num_register_tokens", 0)

    def forward_features(self, images: Tensor) -> Any:
        return self.model(images, **self._options).last_hidden_state

    def forward_head(self, tokens: Tensor, pre_logits: bool) -> Tensor:
        return tokens[:, 0]


@contextmanager
def _no_missing_keys() -> Iterator[None]:
    """Where timm drops a classifier, it leaves any other weight that a file lacks at random.

    It says so only in its log.
    """

    def refuse(record: logging.LogRecord) -> bool:
        if missing := re.match(r"Missing keys \(([^,)]*)", record.getMessage()):
            raise ValueError(f"it lacks {missing[1]}")
        return record.levelno >= logging.WARNING

    log = logging.getLogger("timm.models._builder")
    level = log.level
    log.setLevel(logging.INFO)
    log.addFilter(refuse)
    try:
        yield
    finally:
        log.removeFilter(refuse)
        log.setLevel(level)


def _from_timm(encoder: Encoder, weights: Path | None) -> Any:
    name, arguments = encoder.source, dict(encoder.arguments)
    if weights:
        config, name, own = load_model_config_from_path(weights.parent)
        # Given the folder, timm may load another file than the one whose checksum is recorded.
        config |= {"source": None, "file": str(weights), "custom_load": False}
        arguments |= own | {"pretrained": True, "pretrained_cfg": config}
    if "mlp_layer" in arguments:
        arguments["mlp_layer"] = getattr(timm.layers, arguments["mlp_layer"])
    arguments["num_classes"] = 0
    with _no_missing_keys():
        net: Any = timm.create_model(name, **arguments)
    config = net.pretrained_cfg
    if config.get("fixed_input_size") and config["input_size"][-1] != TILE_PX:
        net.set_input_size(img_size=(TILE_PX, TILE_PX))
    return net


def _load(encoder: Encoder, weights: Path | None) -> tuple[Any, Scaling]:
    config = read_json(weights.with_name(CONFIG_FILE)) if weights else {}
    try:
        if not weights or "architecture" in config:
            net = _from_timm(encoder, weights)
            return net, encoder.scaling or (net.pretrained_cfg["mean"], net.pretrained_cfg["std"])
        if "model_type" not in config:
            raise ValueError(f"its {CONFIG_FILE} is neither timm's nor transformers'")
        processor = read_json(weights.with_name(PROCESSOR_FILE))
        if not (encoder.scaling or "image_mean" in processor):
            raise ValueError(f"it has no {PROCESSOR_FILE} to say how pixels are scaled")
        scaling = encoder.scaling or (processor["image_mean"], processor["image_std"])
        return _Transformer(weights, config["model_type"]), scaling
    except (
        *(RuntimeError, ValueError, TypeError, AssertionError, AttributeError, OSError, EOFError),
        *(SafetensorError, pickle.UnpicklingError),
    ) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"{weights or encoder.source} cannot be loaded ({cause}). Fetch it again or, if it "
            "needs arguments, add it to the list: see docs/encoders.md."
        ) from error


def _area_weights(side: int) -> Tensor:
    """MAP_SIDE x ``side``: the share that each place has in each cell that it lies in."""
    return torch.eye(side).repeat_interleave(MAP_SIDE, 0).view(MAP_SIDE, side, side).mean(dim=1)


class Backbone(nn.Module):
    """One network, frozen at first, from N x 3 x 224 x 224 in [0, 1] to N x C x 7 x 7.

    Where its name asks for the embedding alone, that is N x C x 1 x 1.
    """

    mean: Tensor
    std: Tensor
    pooling: Tensor

    def __init__(self, name: str, weights: Path | None) -> None:
        """Without a ``weights`` file, the weights are random."""
        super().__init__()
        encoder = encoder_of(name)
        self._gives = next((k for k in (EMBEDDING, EMBEDDING_AND_MAPS) if name.startswith(k)), "")
        self._embedding = encoder.embedding
        self.net, scaling = _load(encoder, weights)
        if isinstance(self.net, timm.models.VGG) and not self._gives:
            self.net.pre_logits = nn.Identity()  # type: ignore[assignment]  # 120M parameters.
        for buffer, values in zip(("mean", "std"), scaling, strict=True):
            self.register_buffer(buffer, torch.tensor(values).view(1, 3, 1, 1), False)
        self.requires_grad_(False).eval()
        self.channels: int = self.net.num_features
        if self._gives:
            features = self.net.forward_features(torch.zeros(1, 3, TILE_PX, TILE_PX))
            self.register_buffer("pooling", _area_weights(self._maps(features).shape[-1]), False)
            self.channels = self._with_embedding(features).shape[1]

    def train(self, mode: bool = True) -> Backbone:
        """Frozen means that batch statistics stay fixed too."""
        return super().train(False)

    def unfreeze(self, frozen_share: float) -> None:
        """Let all but that share of the layers learn. The first ones cost most and change least."""
        if isinstance(self.net, _Transformer):
            raise InputError("Only timm's models can be fine-tuned. Set recipe=pachi.")
        matcher = self.net.group_matcher(coarse=False)
        layer_of = timm.models.group_parameters(self.net, matcher, reverse=True)
        first = frozen_share * max(layer_of.values(), default=0)
        for name, values in self.net.named_parameters():
            values.requires_grad_(layer_of.get(name, first) >= first)
        # Depthwise filters are a hundredth of the weights, and a third of a step's time on a CPU.
        for layer in self.net.modules():
            if isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels > 1:
                layer.requires_grad_(False)

    def save(self, folder: Path, source: Path) -> None:
        """As the hub lays a model out, in half precision. ``source`` is the file it came from."""
        net = copy.deepcopy(self.net).to(torch.half, memory_format=torch.contiguous_format)
        arguments = read_json(source.with_name(CONFIG_FILE)).get("model_args")
        if net.pretrained_cfg.get("fixed_input_size"):
            arguments = {**(arguments or {}), "img_size": TILE_PX}
        save_for_hf(net, str(folder), model_args=arguments, safe_serialization=True)
        for path in folder.iterdir():
            path.chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask.

    def _patch_tokens(self, tokens: Tensor) -> Tensor:
        return tokens[:, getattr(self.net, "num_prefix_tokens", 0) :]

    def _maps(self, features: Tensor) -> Tensor:
        if features.ndim == 3:
            tokens = self._patch_tokens(features)
            side = round(int(tokens.shape[1]) ** 0.5)
            return tokens.transpose(1, 2).reshape(-1, self.net.num_features, side, side)
        is_last = features.shape[1] != self.net.num_features
        return features.permute(0, 3, 1, 2) if is_last else features

    def _published(self, features: Tensor) -> Tensor:
        if self._embedding == "class+mean":
            return torch.cat([features[:, 0], self._patch_tokens(features).mean(dim=1)], dim=1)
        if self._embedding == "class":
            return features[:, 0]
        pooled: Tensor = self.net.forward_head(features, pre_logits=True)
        return pooled[:, 0] if pooled.ndim == 3 else pooled  # A ViT may be set to pool nothing.

    def _with_embedding(self, features: Tensor) -> Tensor:
        embedding = self._published(features)[..., None, None]
        if self._gives == EMBEDDING:
            return embedding
        maps = self.pooling @ self._maps(features) @ self.pooling.T
        return torch.cat([embedding.expand(-1, -1, MAP_SIDE, MAP_SIDE), maps], dim=1)

    def forward(self, images: Tensor) -> Tensor:
        features = self.net.forward_features((images - self.mean) / self.std)
        if self._gives:
            return self._with_embedding(features)
        side = int(images.shape[-1]) * MAP_SIDE // TILE_PX
        if (maps := self._maps(features)).shape[-1] != side:
            maps = functional.interpolate(maps, (side, side), mode="bilinear")
        return maps


class Backbones(nn.ModuleList):
    """Several backbones, their maps joined along the channels."""

    @property
    def channels(self) -> int:
        return sum(backbone.channels for backbone in self if isinstance(backbone, Backbone))

    def forward(self, images: Tensor) -> Tensor:
        """A block of the wide view gives a map for each of its tiles, in reading order."""
        maps = torch.cat([backbone(images) for backbone in self], dim=1)
        if int(images.shape[-1]) == BLOCK_PX:
            spans = [slice(n * WINDOW_STEP, n * WINDOW_STEP + MAP_SIDE) for n in range(BLOCK_TILES)]
            windows = [maps[..., rows, columns] for rows in spans for columns in spans]
            return torch.stack(windows, dim=1).flatten(0, 1)
        return maps


def has_tokens(weights: Path) -> bool:
    """Whether it is a transformer, whose class token its feature maps would leave out."""
    if "architecture" not in read_json(weights.with_name(CONFIG_FILE)):
        return True
    with torch.device("meta"):
        architecture = load_model_config_from_path(weights.parent)[1]
        return hasattr(timm.create_model(architecture), "num_prefix_tokens")


def takes_any_size(weights: Path) -> bool:
    """Whether it is convolutional, and so can take a block of the wide view."""
    config = read_json(weights.with_name(CONFIG_FILE))
    return not (has_tokens(weights) or config.get("pretrained_cfg", {}).get("fixed_input_size"))


def load_backbones(backbones: dict[str, str], folder: Path | None) -> Backbones:
    """Each by its name and the SHA-256 that its weights must have."""
    return Backbones(
        Backbone(name, verified_weights(name, sha256, folder)) for name, sha256 in backbones.items()
    )
