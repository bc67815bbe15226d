"""A paragraph for a paper's methods, with what a run used."""

import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from pachi._plumbing.sizes import TILE_PX
from pachi._plumbing.versions import versions
from pachi.models.description import CATEGORY, CallRule, Description, Pooling, Rule
from pachi.models.encoders import shown_name

_SOFTWARE = ("python", "openslide-python", "tifffile", "zarr", "torch", "timm", "openvino")
_CITATIONS = (
    "DEEP_Pachi: Ukwuoma et al., Diagnostics 12(5), 1152, 2022.",
    "Snakemake: Mölder et al., F1000Research 10, 33, 2021.",
    "OpenSlide: Goode et al., Journal of Pathology Informatics 4, 27, 2013.",
)
_ATTENTION = "Gated attention: Ilse, Tomczak and Welling, ICML 2018."


def _by_tiles(model: Description, rule: CallRule) -> str:
    tumour, classes = " or ".join(rule.tumour), model.tasks[CATEGORY].classes
    return (
        f"Each tile was classified as {', '.join(classes)} by the DEEP_Pachi model "
        f"{model.name} (hash {model.hash}), on {'fine-tuned' if model.finetuned else 'frozen'} "
        f"{_backbones(model)}. Connected tiles with a probability of {tumour} of "
        f"{rule.focus_confidence:g} or more formed foci, and no slide with a focus was cleared. A "
        f"slide was called {tumour} if tiles with a probability of {rule.confidence[-1]:g} or more "
        f"formed regions of at least {rule.min_area_mm2:g} mm², which added up to "
        f"{rule.min_fraction:.0%} of the clear tissue or to {rule.certain_area_mm2:g} mm². "
    )


def _backbones(model: Description) -> str:
    return " and ".join(map(shown_name, model.backbones))


def _by_attention(model: Description, rule: Pooling) -> str:
    level = rule.min_confidence
    return (
        f"Tiles {'in foci ' * rule.tumour_only}were embedded at {model.mpp:g} µm a pixel by "
        f"{_backbones(model)}, and pooled by the gated attention model {model.name} (hash "
        f"{model.hash}) into probabilities of {', '.join(model.classes)}. "
        + ("No class was named. " if level is None else f"A class was named from {level:g}. ")
    )


def methods_paragraph(
    model: Description, rule: Rule, rows: Sequence[Mapping[str, Any]], subtypes: Description | None
) -> str:
    assert model.mpp
    calls = _by_tiles(model, rule) if isinstance(rule, CallRule) else _by_attention(model, rule)
    if subtypes and subtypes.pooling:
        calls += _by_attention(subtypes, subtypes.pooling)
    task, stain = model.tasks[CATEGORY], model.stain["method"]
    statuses = ", ".join(f"{n:,} {s}" for s, n in Counter(row["status"] for row in rows).items())
    releases = ", ".join(sorted({row["pachi_version"] for row in rows}))
    software = ", ".join(f"{name} {versions()[name]}" for name in _SOFTWARE if name in versions())
    colours = "without stain normalisation" if stain == "none" else f"normalised by {stain.title()}"
    paragraph = (
        f"{len(rows):,} slide(s) were analysed with pachi {releases} ({software}). Tissue was cut "
        f"into tiles of {TILE_PX} pixels at {model.mpp:g} µm a pixel, "
        f"{colours}. {calls}The slides' statuses were: {statuses}."
    )
    data = dict.fromkeys(source["terms"] for source in task.training.get("sources", ()))
    lines = [
        textwrap.fill(paragraph, 100),
        "",
        *_CITATIONS[bool(model.pooling) :],
        *[_ATTENTION] * bool(model.pooling or subtypes),
        *(f"Training data: {d}." for d in data),
    ]
    return "\n".join(lines) + "\n"
