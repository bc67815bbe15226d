"""The pathology encoders that are known by name, and what any other backbone's name stands for.

Light enough for the Snakefile.
"""

import os
import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Scaling = tuple[tuple[float, float, float], tuple[float, float, float]]  # Mean and deviation.

IMAGENET: Scaling = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
HALVES: Scaling = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
BIOPTIMUS: Scaling = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
LUNIT: Scaling = (0.70322989, 0.53606487, 0.66096631), (0.21716536, 0.26081574, 0.20723464)
SWIGLU = {"mlp_layer": "SwiGLUPacked", "act_layer": "silu"}

HUB_PREFIX = "hf-hub:"
# Before a backbone's name, these say what it gives in place of its last feature maps: its published
# embedding alone, or that embedding beside every place of the maps.
EMBEDDING, EMBEDDING_AND_MAPS = "embedding:", "encoder:"


@dataclass(frozen=True)
class Encoder:
    """Every encoder gets tiles of 224 pixels. Its config.json says which library builds it."""

    source: str  # A repository of the hub, a timm name, or a folder.
    licence: str = "see its own page"
    gated: bool = False
    # The class token; that and the mean patch token; or whatever the model itself pools.
    embedding: Literal["class", "class+mean", "pooled"] = "pooled"
    scaling: Scaling | None = None  # None takes it from the checkpoint's configuration.
    arguments: dict[str, Any] = field(default_factory=dict)  # For timm, where config.json has none.
    mpp: float = 0.5
    name: str = ""
    revision: str | None = None

    @property
    def is_folder(self) -> bool:
        return os.path.isabs(self.source)

    @property
    def spelling(self) -> str:
        """One name for all the ways of typing it."""
        is_listed = self.name in ENCODERS and ENCODERS[self.name].source == self.source
        name = self.name if is_listed else self.source
        return f"{name}@{self.revision}" if self.revision else name

    @property
    def folder_names(self) -> list[str]:
        """What its folder may be called under `weights`."""
        return list(dict.fromkeys([self.name, os.path.basename(self.source)]))


def _kaiko(architecture: str) -> Encoder:
    source = f"1aurent/{architecture}.kaiko_ai_towards_large_pathology_fms"
    return Encoder(source, "kaiko.ai non-commercial licence", False, "class", HALVES)


def _lunit(architecture: str) -> Encoder:
    source = f"1aurent/{architecture}.lunit_dino"
    return Encoder(source, "Lunit non-commercial licence", False, "class", LUNIT)


_NO_DERIVATIVES, _OWKIN = "CC BY-NC-ND 4.0", "Owkin non-commercial licence"
_LAYER_SCALE = {"init_values": 1e-5}
_UNI2 = {"img_size": 224, "patch_size": 14, "embed_dim": 1536, "depth": 24, "num_heads": 24}
_UNI2 |= {"mlp_ratio": 5.33334, "no_embed_class": True, "reg_tokens": 8}  # type: ignore[dict-item]

ENCODERS = {
    "uni": Encoder("MahmoodLab/UNI", _NO_DERIVATIVES, True, "class", IMAGENET, _LAYER_SCALE),
    "uni2-h": Encoder(
        "MahmoodLab/UNI2-h", _NO_DERIVATIVES, True, "class", IMAGENET, _UNI2 | _LAYER_SCALE | SWIGLU
    ),
    "virchow2": Encoder("paige-ai/Virchow2", _NO_DERIVATIVES, True, "class+mean", IMAGENET, SWIGLU),
    "h-optimus-0": Encoder(
        "bioptimus/H-optimus-0",
        "Apache 2.0",
        True,
        "class",
        BIOPTIMUS,
        _LAYER_SCALE | {"img_size": 224},
    ),
    "h0-mini": Encoder("bioptimus/H0-mini", _NO_DERIVATIVES, True, "class", BIOPTIMUS, SWIGLU),
    "prov-gigapath": Encoder("prov-gigapath/prov-gigapath", "Apache 2.0", True, "class", IMAGENET),
    "phikon": Encoder("owkin/phikon", _OWKIN, False, "class", IMAGENET),
    "phikon-v2": Encoder("owkin/phikon-v2", _OWKIN, False, "class", IMAGENET),
    "midnight": Encoder("kaiko-ai/midnight", "MIT", False, "class+mean", HALVES),
    "kaiko-vits16": _kaiko("vit_small_patch16_224"),
    "kaiko-vits8": _kaiko("vit_small_patch8_224"),
    "kaiko-vitb16": _kaiko("vit_base_patch16_224"),
    "kaiko-vitb8": _kaiko("vit_base_patch8_224"),
    "kaiko-vitl14": _kaiko("vit_large_patch14_reg4_dinov2"),
    "lunit-vits16": _lunit("vit_small_patch16_224"),
    "lunit-vits8": _lunit("vit_small_patch8_224"),
}


def bare_name(backbone: str) -> str:
    return backbone.removeprefix(EMBEDDING).removeprefix(EMBEDDING_AND_MAPS)


def encoder_of(backbone: str) -> Encoder:
    """Of a listed name, a timm name, `owner/name` on the hub, or a folder's absolute path.

    All but a folder may end in `@revision`. A folder that is named for a listed encoder holds it.
    """
    source, revision = bare_name(backbone).removeprefix(HUB_PREFIX), ""
    if not (is_folder := os.path.isabs(source)):
        source, _, revision = source.partition("@")
    for name, listed in ENCODERS.items():
        own = os.path.basename(listed.source) if is_folder else listed.source
        if (os.path.basename(source) if is_folder else source).lower() in (name, own.lower()):
            source = source if is_folder else listed.source
            return replace(listed, source=source, name=name, revision=revision or None)
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", os.path.basename(source)).strip(".-") or "encoder"
    return Encoder(source, name=name, revision=revision or None)


def shown_name(backbone: str) -> str:
    """For cards, pages and files that are passed on: without the path to a folder."""
    encoder = encoder_of(backbone)
    return encoder.name if encoder.is_folder else bare_name(backbone)
