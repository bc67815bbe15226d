"""What a slide's predictions come to: its status, its call, and the figures behind them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pachi._plumbing.pixels import Array
from pachi.aggregate.call import Call, answer_cells, answer_columns, if_safe
from pachi.aggregate.callers import caller_of
from pachi.aggregate.decision import Answers, Decision, decide_slide
from pachi.aggregate.foci import TUMOUR_COLUMNS, Focus, find_foci, tile_classes, tumour_figures
from pachi.aggregate.subtypes import UNDETERMINED, among, vote_subtype
from pachi.aggregate.tiles import tier_probability
from pachi.datasets.reviews import Review, whole_slide
from pachi.models.description import CATEGORY, SUBTYPE, Description
from pachi.models.rules import CallRule, Pooling, Rule
from pachi.reports.exclusions import (
    excluded_areas,
    excluded_column,
    unseen_mm2,
    why_not_cleared,
    without_tiles,
)
from pachi.reports.places import Place, find_places, unmeasured_places
from pachi.slides.quality import EXCLUDED, Tile
from pachi.store.predictions import Predictions


@dataclass
class Summary:
    status: str
    reason: str
    call: Call | None = None
    foci: list[Focus] = field(default_factory=list)
    leading: Array = field(default_factory=lambda: np.zeros(0, int))  # Each tile's class.
    places: list[Place] = field(default_factory=list)  # The foci, then those that reviewers added.
    said: Review | None = None  # Of the slide as a whole.
    decision: Decision = field(default_factory=Decision)
    figures: dict[str, Any] = field(default_factory=dict)  # Cells of cohort.csv.
    classes: dict[str, dict[str, Any]] = field(default_factory=dict)  # Cells of reports/<id>.csv.

    @property
    def category(self) -> str:
        return self.call.category if self.call else ""


def result_columns(model: Description, rule: Rule, subtypes: Description | None) -> list[str]:
    classes, ours = model.tasks[CATEGORY].classes, subtypes.classes if subtypes else []
    measured = answer_columns(classes)
    if isinstance(rule, CallRule):
        measured += ["subtype", "subtype_top", "subtype_probability"]
        measured += [*(f"subtype_prob_{name}" for name in ours), *TUMOUR_COLUMNS]
    return [
        *("status", "reason", "category", "confidence", *measured, "mpp", "tiles", "tissue_mm2"),
        *(f"area_{name}_mm2" for name in classes if model.call),
        *map(excluded_column, EXCLUDED),
        *rule.thresholds,
        *("mpp_source", "format", "model", "model_hash", "engine", "pachi_version", "fingerprint"),
    ]


def _shares(
    names: list[str], mean: Array, leading: Array, areas: Array, called: str
) -> dict[str, Any]:
    return {
        name: {
            "probability": float(mean[number]),
            "tiles": int((leading == number).sum()),
            "area_mm2": round(float(areas[leading == number].sum()), 4),
            "fraction": float(areas[leading == number].sum() / areas.sum()),
            "called": name == called,
        }
        for number, name in enumerate(names)
    }


def _add_subtype(summary: Summary, store: Predictions, call: Call, rule: CallRule) -> None:
    names, votes = store.model.tasks[SUBTYPE].classes, store.probabilities(SUBTYPE)
    if voted := vote_subtype(call, store.areas_mm2, votes, names, rule):
        mean, subtype = voted
        leading = among(votes[call.support], names, rule.subtypes[call.category]).argmax(axis=1)
        summary.classes |= _shares(names, mean, leading, store.areas_mm2[call.support], subtype)
        summary.figures |= {
            "subtype": subtype,
            "subtype_top": names[mean.argmax()],
            "subtype_probability": round(float(mean.max()), 4),
        }


def _add_foci_and_areas(summary: Summary, store: Predictions, call: Call, rule: CallRule) -> None:
    tiles, classes = store.tiles, list(store.tiles.classes)
    summary.foci = foci = find_foci(tiles, rule)
    if foci and not call.category:
        x, y = store.centre(foci[0].tiles[0])
        summary.reason += (
            f" Look at focus 1 of {len(foci)}: {foci[0].diameter_mm:.1f} mm wide, at x {x}, y {y}."
        )
    mean, areas = tiles.mean_over(call.support), tiles.areas_mm2
    summary.classes = _shares(classes, mean, summary.leading, areas, call.category)
    score = float(tier_probability(call.probabilities, classes, rule.tumour))
    summary.figures |= tumour_figures(foci, score, float(areas.sum()))
    summary.figures |= {f"area_{name}_mm2": c["area_mm2"] for name, c in summary.classes.items()}


def _with_tiles(store: Predictions, rule: Rule, excluded: dict[Tile, float]) -> Summary:
    tiles, call = store.tiles, caller_of(rule).call(store.tiles)
    # What is unseen elsewhere on a slide casts no doubt on the subtype of its foci.
    if isinstance(rule, Pooling) and rule.tumour_only:
        call = if_safe(call, tiles, rule)
    else:
        call = if_safe(call, tiles, rule, unseen_mm2(excluded), why_not_cleared(store, excluded))
    summary = Summary("ok" if call.category else "no_call", call.reason, call)
    summary.leading = tile_classes(tiles, rule)
    summary.figures = answer_cells(tiles.classes, call.probabilities)
    summary.figures["tissue_mm2"] = round(float(tiles.areas_mm2.sum()), 4)
    if isinstance(rule, CallRule):
        _add_foci_and_areas(summary, store, call, rule)
        if SUBTYPE in store.model.tasks:
            _add_subtype(summary, store, call, rule)
    else:
        summary.classes = {
            name: {"probability": float(value), "called": name == call.category}
            for name, value in zip(tiles.classes, call.probabilities, strict=True)
        }
    if call.category:
        summary.figures["confidence"] = round(summary.classes[call.category]["probability"], 4)
    return summary


def with_subtype(summary: Summary, model: Description, pooled: Summary | None) -> None:
    """Put what a slide-level model says of the foci in place of the tile model's own subtype."""
    figures = summary.figures
    for name in ("subtype", "subtype_top", "subtype_probability"):
        figures.pop(name, None)
    figures["model"] += f"+{model.name}"
    figures["model_hash"] += f"+{model.hash}"
    if summary.foci:
        figures["subtype"] = (pooled and pooled.category) or UNDETERMINED
    if pooled and pooled.call:
        probabilities = pooled.call.probabilities
        figures |= {
            f"subtype_prob_{name}": pooled.figures[f"prob_{name}"] for name in model.classes
        }
        figures["subtype_top"] = model.classes[int(probabilities.argmax())]
        figures["subtype_probability"] = round(float(probabilities.max()), 4)


def embedding_row(store: Predictions) -> dict[str, Any]:
    """What became of a slide in the run that embeds."""
    record = store.attributes
    status, reason = record.get("status", "ok"), record.get("reason", "")
    if store.surveyed and not len(store):
        status, reason = without_tiles(store, excluded_areas(store))
    area = round(float(store.areas_mm2.sum()), 4) if len(store) else 0
    about = {"status": status, "reason": reason, "engine": record.get("engine")}
    return about | {"tiles": len(store), "tissue_mm2": area}


def _add_reviews(
    summary: Summary, store: Predictions, rule: Rule, reviews: Sequence[Review]
) -> None:
    classes, area = store.model.tasks[CATEGORY].classes, None
    if rule.tumour and store.surveyed:
        summary.places, area = find_places(store, summary.foci, reviews, classes, rule.tumour)
    elif rule.tumour:
        summary.places = unmeasured_places(reviews, rule.tumour)
    summary.said = said = whole_slide(reviews)
    by_size = sorted(summary.places, key=lambda place: -(place.area_mm2 or 0))
    answers = Answers(
        said.answer if said else "",
        [place.answer for place in by_size if place.focus],
        [place.answer for place in by_size if not place.focus],
    )
    summary.decision = decide_slide(summary.category, answers, classes, rule.tumour, area)
    summary.figures |= summary.decision.cells
    summary.figures |= {"review": answers.slide, "review_note": said.note if said else ""}


def summarise(store: Predictions, rule: Rule, reviews: Sequence[Review] = ()) -> Summary:
    record, model = store.attributes, store.model
    if store.surveyed:
        excluded = excluded_areas(store)
        if not len(store):
            summary = Summary(*without_tiles(store, excluded))
        else:
            summary = _with_tiles(store, rule, excluded)
        nothing = {f"area_{name}_mm2": 0 for name in model.tasks[CATEGORY].classes if model.call}
        summary.figures = {"tissue_mm2": 0, **nothing, **summary.figures}
        summary.figures |= {excluded_column(cause): round(a, 4) for cause, a in excluded.items()}
    else:
        summary = Summary(record["status"], record["reason"])
    summary.figures |= {
        "status": summary.status,
        "reason": summary.reason,
        "category": summary.category,
        "mpp": round((store.grid.mpp_x * store.grid.mpp_y) ** 0.5, 5) if "grid" in record else None,
        "tiles": len(store),
        "mpp_source": record.get("mpp_source"),
        "format": record.get("format"),
        "model": model.name,
        "model_hash": model.hash,
        "engine": record.get("engine"),
        **rule.thresholds,
        "pachi_version": record["versions"]["pachi"],
        "fingerprint": record["fingerprint"],
    }
    _add_reviews(summary, store, rule, reviews)
    return summary
