"""A paragraph for a paper's methods, with what a run used."""

import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from pachi._plumbing.sizes import TILE_PX
from pachi.aggregate.callers import caller_of
from pachi.aggregate.views import DOUBT
from pachi.models.description import CATEGORY, Description
from pachi.models.encoders import shown_name
from pachi.models.rules import CallRule, Pooling, Rule

_SOFTWARE = ("python", "openslide-python", "tifffile", "zarr", "torch", "timm", "openvino")
_CITATIONS = (
    "DEEP_Pachi: Ukwuoma et al., Diagnostics 12(5), 1152, 2022.",
    "Snakemake: Mölder et al., F1000Research 10, 33, 2021.",
    "OpenSlide: Goode et al., Journal of Pathology Informatics 4, 27, 2013.",
)
_ATTENTION = "Gated attention: Ilse, Tomczak and Welling, ICML 2018."


def _by_tiles(model: Description, rule: CallRule) -> str:
    tumour, classes = " or ".join(rule.tumour), model.tasks[CATEGORY].classes
    wide = "".join(
        f"A second network, on {_backbones(view)}, saw each tile amid its neighbours at "
        f"{view.mpp:g} µm a pixel. Where that gave a probability of {tumour} over {DOUBT[0]:g}, "
        "the two networks' logits were blended, and elsewhere it alone was used. "
        for view in model.views[1:]
    )
    return (
        f"Each tile was classified as {', '.join(classes)} by the DEEP_Pachi model "
        f"{model.name} (hash {model.hash}), on {'fine-tuned' if model.finetuned else 'frozen'} "
        f"{_backbones(model)}. {wide}Connected tiles with a probability of {tumour} of "
        f"{rule.focus_confidence:g} or more formed foci. {caller_of(rule).describe()} "
    )


def _backbones(model: Description) -> str:
    return " and ".join(map(shown_name, model.backbones))


def _by_attention(model: Description, rule: Pooling) -> str:
    return (
        f"Tiles {'in foci ' * rule.tumour_only}were embedded at {model.mpp:g} µm a pixel by "
        f"{_backbones(model)}, and pooled by the gated attention model {model.name} (hash "
        f"{model.hash}) into probabilities of {', '.join(model.classes)}. "
        f"{caller_of(rule).describe()} "
    )


def methods_paragraph(
    model: Description,
    rule: Rule,
    rows: Sequence[Mapping[str, Any]],
    subtypes: Description | None,
    versions: Sequence[Mapping[str, str]],
) -> str:
    """``versions`` are those that each slide's store was made with."""
    assert model.mpp
    calls = _by_tiles(model, rule) if isinstance(rule, CallRule) else _by_attention(model, rule)
    if subtypes and subtypes.pooling:
        calls += _by_attention(subtypes, subtypes.pooling)
    task, stain = model.tasks[CATEGORY], model.stain["method"]
    statuses = ", ".join(f"{n:,} {s}" for s, n in Counter(row["status"] for row in rows).items())
    releases = ", ".join(sorted({row["pachi_version"] for row in rows}))
    used = {name: sorted({own[name] for own in versions if name in own}) for name in _SOFTWARE}
    software = ", ".join(f"{name} {' and '.join(found)}" for name, found in used.items() if found)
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
