"""What a slide's predictions come to: its status, its call, and the figures behind them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pachi._plumbing.pixels import Array
from pachi.aggregate.attention import name_class
from pachi.aggregate.call import MIN_TILES, UNDETERMINED, Call, among, call_slide, vote_subtype
from pachi.aggregate.foci import TUMOUR_COLUMNS, Focus, find_foci, tier_probability, tumour_figures
from pachi.models.description import CATEGORY, SUBTYPE, CallRule, Description, Pooling, Rule
from pachi.reports.exclusions import excluded_areas, excluded_column, unseen_mm2, without_tiles
from pachi.slides.quality import EXCLUDED, Tile
from pachi.store.predictions import Predictions

# With more of the tissue than this unseen, finding nothing says nothing.
MAX_UNSEEN_SHARE = 0.5


@dataclass
class Summary:
    status: str
    reason: str
    call: Call | None = None
    foci: list[Focus] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)  # Cells of cohort.csv.
    classes: dict[str, dict[str, Any]] = field(default_factory=dict)  # Cells of reports/<id>.csv.

    @property
    def category(self) -> str:
        return self.call.category if self.call else ""


def result_columns(model: Description, rule: Rule, subtypes: Description | None) -> list[str]:
    classes, ours = model.tasks[CATEGORY].classes, subtypes.classes if subtypes else []
    measured = [f"prob_{name}" for name in classes]
    if isinstance(rule, CallRule):
        measured = [*("subtype", "subtype_top", "subtype_probability")]
        measured += [*(f"subtype_prob_{name}" for name in ours), *TUMOUR_COLUMNS]
    return [
        *("status", "reason", "category", "confidence", *measured, "mpp", "tiles", "tissue_mm2"),
        *(f"area_{name}_mm2" for name in classes if model.call),
        *map(excluded_column, EXCLUDED),
        *rule.thresholds,
        *["training_distance"] * bool(model.call),
        *("mpp_source", "format", "model", "model_hash", "engine", "pachi_version", "fingerprint"),
    ]


def focus_rows(store: Predictions, foci: Sequence[Focus]) -> list[dict[str, Any]]:
    """As in foci.csv. x and y are the centre of a focus's most probable tile, in level-0 pixels."""
    rows = []
    for number, focus in enumerate(foci, 1):
        x, y = store["coords"][focus.tiles[0]].tolist()
        rows.append(
            {
                "focus": number,
                "category": focus.category,
                "score": round(focus.score, 4),
                "area_mm2": round(focus.area_mm2, 4),
                "diameter_mm": round(focus.diameter_mm, 2),
                "x": x + store.grid.step_x // 2,
                "y": y + store.grid.step_y // 2,
            }
        )
    return rows


def _shares(
    names: list[str], mean: Array, votes: Array, areas: Array, called: str
) -> dict[str, Any]:
    leading = votes.argmax(axis=1)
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


def _doubt(store: Predictions, call: Call, rule: Rule, unseen: float) -> str:
    """Why finding no tumour says nothing of this slide, if that is so."""
    seen = store.areas_mm2.sum()
    if not call.category or call.category in rule.tumour:
        return ""
    if seen < MIN_TILES * store.grid.tile_mm2 / 2:  # Tiles may be mostly glass.
        verb = "clear" if rule.tumour else "call"
        return f"Too little tissue to {verb} the slide: {seen:.2g} mm²."
    if (share := unseen / (unseen + seen)) > MAX_UNSEEN_SHARE:
        other = "a worse" if rule.tumour else "another"
        return (
            f"{share:.0%} of the tissue is excluded as unfit to judge, so {other} finding than "
            f"{call.category} cannot be ruled out."
        )
    return ""


def _with_tiles(store: Predictions, rule: CallRule, excluded: dict[Tile, float]) -> Summary:
    classes, areas = store.model.tasks[CATEGORY].classes, store.areas_mm2
    probabilities = store.probabilities(CATEGORY)
    call = call_slide(store.places, areas, probabilities, classes, rule)
    distance = float(np.median(store["distance"]))
    if doubt := _doubt(store, call, rule, unseen_mm2(excluded)):
        call = replace(call, category="", reason=doubt)
    foci = find_foci(store.places, areas, probabilities, classes, rule, store.grid.tile_mm2**0.5)
    if foci and not call.category:
        (first,) = focus_rows(store, foci[:1])
        where = (
            f"Look at focus 1 of {len(foci)}: {first['diameter_mm']:.1f} mm wide, "
            f"at x {first['x']}, y {first['y']}."
        )
        call = replace(call, reason=f"{call.reason} {where}")
    summary = Summary("ok" if call.category else "no_call", call.reason, call, foci)
    highest = float(tier_probability(probabilities, classes, rule.tiers[-1]).max())
    summary.classes = _shares(classes, call.probabilities, probabilities, areas, call.category)
    summary.figures = {
        "tissue_mm2": round(float(areas.sum()), 4),
        **tumour_figures(foci, highest, float(areas.sum())),
        "training_distance": round(distance, 3),
        **{f"area_{name}_mm2": cells["area_mm2"] for name, cells in summary.classes.items()},
    }
    if call.category:
        summary.figures["confidence"] = round(summary.classes[call.category]["probability"], 4)
    if SUBTYPE in store.model.tasks:
        names, votes = store.model.tasks[SUBTYPE].classes, store.probabilities(SUBTYPE)
        if voted := vote_subtype(call, areas, votes, names, rule):
            mean, subtype = voted
            votes = among(votes[call.support], names, rule.subtypes[call.category])
            summary.classes |= _shares(names, mean, votes, areas[call.support], subtype)
            summary.figures |= {
                "subtype": subtype,
                "subtype_top": names[mean.argmax()],
                "subtype_probability": round(float(mean.max()), 4),
            }
    return summary


def _pooled(store: Predictions, rule: Pooling, excluded: dict[Tile, float]) -> Summary:
    classes, areas = store.model.classes, store.areas_mm2
    probabilities = store["slide_probabilities"].astype(float)
    call = Call(*name_class(probabilities, classes, rule), np.ones(len(store), bool), probabilities)
    # What is unseen elsewhere on a slide casts no doubt on the subtype of its foci.
    if doubt := _doubt(store, call, rule, 0 if rule.tumour_only else unseen_mm2(excluded)):
        call = replace(call, category="", reason=doubt)
    summary = Summary("ok" if call.category else "no_call", call.reason, call)
    summary.classes = {
        name: {"probability": float(value), "called": name == call.category}
        for name, value in zip(classes, probabilities, strict=True)
    }
    summary.figures = {
        "tissue_mm2": round(float(areas.sum()), 4),
        **{f"prob_{name}": round(c["probability"], 4) for name, c in summary.classes.items()},
        **({"confidence": round(float(probabilities.max()), 4)} if call.category else {}),
    }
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


def summarise(store: Predictions, rule: Rule) -> Summary:
    record, model = store.attributes, store.model
    if store.surveyed:
        excluded = excluded_areas(store)
        if not len(store):
            summary = Summary(*without_tiles(store, excluded))
        elif isinstance(rule, Pooling):
            summary = _pooled(store, rule, excluded)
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
    return summary
