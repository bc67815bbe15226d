"""Paragraphs for a paper's methods, with what a run used."""

import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pachi._plumbing.sizes import TILE_PX
from pachi.aggregate.call import MAX_UNSEEN_SHARE
from pachi.aggregate.callers import caller_of
from pachi.aggregate.decision import MODEL, REVIEWER
from pachi.aggregate.views import DOUBT
from pachi.datasets.reviews import NOT_ASSESSABLE
from pachi.models.description import CATEGORY, Description
from pachi.models.encoders import shown_name
from pachi.models.rules import CallRule, Pooling, Rule
from pachi.reports.exclusions import EXCLUSION_NAMES, MAX_UNSEEN_PIECE_MM2, excluded_column

if TYPE_CHECKING:
    from pachi.evaluation.validation import Validation

Rows = Sequence[Mapping[str, Any]]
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


def _tissue(rows: Rows) -> str:
    def total(column: str) -> float:
        return sum(row.get(column) or 0 for row in rows)

    areas = {name: total(excluded_column(cause)) for cause, name in EXCLUSION_NAMES.items()}
    excluded = "; ".join(f"{name}, {area:,.2f} mm²" for name, area in areas.items() if area)
    return (
        "Tissue was found on an overview, by its optical density and colour against each slide's "
        "own glass. Pen was painted out. Tiles were excluded if they were blurred, folded, too "
        "pale, unreadable, under ink, at a bubble or coverslip edge, or nearly all fat or glass. "
        f"In all, {total('tissue_mm2'):,.2f} mm² was classified, and "
        f"{f'the rest was excluded: {excluded}' if excluded else 'nothing was excluded'}. A slide "
        f"without a finding got no call if over {MAX_UNSEEN_SHARE:.0%} of it, or a piece of "
        f"{MAX_UNSEEN_PIECE_MM2:g} mm² or more, was unfit to judge."
    )


def _patients(rows: Rows, rule: Rule) -> str:
    if not (patients := {row["patient"] for row in rows} - {""}):
        return ""
    return f"The slides were of {len(patients):,} named patient(s). " + (
        "A patient's category was the most severe among their slides. It was left open while a "
        "slide that was not decided could have held a worse one."
        if rule.tumour
        else "A patient's probabilities were the mean of their slides', weighted by area."
    )


def _reviews(rows: Rows, rule: Rule, reviewers: int) -> str:
    by = Counter(row["decided_by"] for row in rows)
    if not reviewers:
        return f"No slide was reviewed: the model decided {by[MODEL]:,}, and {by['']:,} are open."
    finals = [(r["final_category"], r["category"]) for r in rows if r["decided_by"] == REVIEWER]
    changed = sum(called not in ("", final) for final, called in finals)
    unfit = sum(final == NOT_ASSESSABLE for final, _ in finals)
    return (
        f"Slides were reviewed in pachi's viewer from {reviewers:,} account(s), with the model's "
        f"findings in view. Reviews decided {by[REVIEWER]:,} slide(s), of which {changed:,} "
        f"differed from a call of the model and {unfit:,} were not assessable. The model decided "
        f"{by[MODEL]:,}, and {by['']:,} are open."
        + " Dismissed foci did not count towards the final tumour area, and added ones did."
        * bool(rule.tumour)
    )


def _validation(rows: Rows, validations: Mapping[str, Validation]) -> str:
    if not validations:
        return ""
    slides = sum(row["labelled"] for row in next(iter(validations.values())).classes)
    seen = sum(bool(row["trained_on"]) for row in rows)
    return (
        f"The model's own calls were validated on {slides:,} slide(s), against the reviewer's "
        "category or else the sheet's label. A slide without a call counted as not right, and "
        "intervals are 95%, from resampling patients."
        + f" It left out {seen:,} more, as the model was trained on them or their patients."
        * bool(seen)
    )


def methods_text(
    model: Description,
    rule: Rule,
    rows: Rows,
    subtypes: Description | None,
    versions: Sequence[Mapping[str, str]],
    reviewers: int,
    validations: Mapping[str, Validation],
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
    decided = _patients(rows, rule), _reviews(rows, rule, reviewers), _validation(rows, validations)
    lines = [
        *(f"{textwrap.fill(text, 100)}\n" for text in (paragraph, _tissue(rows), *decided) if text),
        *_CITATIONS[bool(model.pooling) :],
        *[_ATTENTION] * bool(model.pooling or subtypes),
        *(f"Training data: {d}." for d in data),
    ]
    return "\n".join(lines) + "\n"
