"""The roll-up by patient: the most severe call among a patient's slides, or their mean."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from pachi.aggregate.attention import name_class
from pachi.aggregate.call import answer_cells, answer_columns
from pachi.aggregate.decision import decide_patient, decision_columns
from pachi.aggregate.foci import TUMOUR_COLUMNS
from pachi.aggregate.subtypes import UNDETERMINED
from pachi.datasets.reviews import NOT_ASSESSABLE
from pachi.models.description import Description
from pachi.models.rules import Pooling, Rule

Row = dict[str, Any]
NAMED_SLIDES = 10


def patient_columns(classes: list[str], rule: Rule, subtypes: Sequence[str] = ()) -> list[str]:
    final = [*decision_columns(bool(rule.tumour)), "slides_open", "slides_not_assessable", "truth"]
    if isinstance(rule, Pooling):
        return [
            *("patient", "status", "reason", "category", "confidence"),
            *answer_columns(classes),
            *("deciding_slide", "slides", "slides_called", "tissue_mm2", *rule.thresholds),
            *final,
        ]
    return [
        *("patient", "status", "reason", "category", "confidence", *answer_columns(classes)),
        *("subtype", "deciding_slide", "slides", "slides_called", *TUMOUR_COLUMNS, "tissue_mm2"),
        *(f"area_{name}_mm2" for name in classes),
        *(f"subtype_prob_{name}" for name in subtypes),
        *rule.thresholds,
        *final,
    ]


def _measurements(slides: list[Row], classes: list[str]) -> Row:
    def total(name: str, of: list[Row]) -> float:
        return round(sum(slide.get(name) or 0 for slide in of), 4)

    row = {
        name: total(name, slides) for name in ("tissue_mm2", *(f"area_{c}_mm2" for c in classes))
    }
    if scored := [slide for slide in slides if "tumour_score" in slide]:
        row |= {name: total(name, scored) for name in ("tumour_mm2", "foci")}
        row |= {name: max(s[name] for s in scored) for name in ("tumour_score", "largest_focus_mm")}
        row["tumour_fraction"] = round(row["tumour_mm2"] / row["tissue_mm2"], 4)
    return row


def _answer(slides: list[Row], classes: list[str]) -> Row:
    """A patient is as likely to have a class or worse as their worst slide is."""
    columns = answer_columns(classes)[1:]
    if not (scored := [[slide[c] for c in columns] for slide in slides if columns[0] in slide]):
        return {}
    or_worse = np.cumsum(np.fliplr(scored), axis=1).max(axis=0)
    return answer_cells(classes, np.diff(or_worse, prepend=0)[::-1])


def _names(slides: list[Row]) -> str:
    return ", ".join(slide["slide"] for slide in slides[:NAMED_SLIDES])


def _call(slides: list[Row], classes: list[str], tumour: list[str]) -> Row:
    called = [slide for slide in slides if slide["status"] == "ok"]
    unjudged = [slide for slide in slides if slide["status"] in ("no_call", "failed")]
    suspicious = sorted((s for s in unjudged if s.get("foci")), key=lambda s: -s["tumour_score"])
    if suspicious and not any(slide["category"] in tumour for slide in called):
        reason = f"Suspicious foci on {_names(suspicious)}."
        return {"status": "no_call", "reason": reason, "deciding_slide": suspicious[0]["slide"]}
    reason = f"No call on {_names(unjudged)}." if unjudged else ""
    if not called:
        reason = reason or f"No tissue on {_names(slides)}."
        return {
            "status": "no_call",
            "reason": reason,
            "deciding_slide": (unjudged or slides)[0]["slide"],
        }
    worst = max(
        called, key=lambda s: (classes.index(s["category"]), s[f"area_{s['category']}_mm2"])
    )
    # A slide that was not judged might hold something worse, unless nothing is.
    status = "partial" if unjudged and worst["category"] != classes[-1] else "ok"
    row = {name: worst.get(name) for name in ("category", "confidence", "subtype")}
    return row | {"status": status, "reason": reason, "deciding_slide": worst["slide"]}


def _pooled_call(slides: list[Row], classes: list[str], rule: Pooling) -> Row:
    """From the mean of the slides' probabilities, each counting by its tissue or by its foci."""
    columns = [f"{'subtype_' * rule.tumour_only}prob_{name}" for name in classes]
    called, area = ("subtype", "tumour_mm2") if rule.tumour_only else ("category", "tissue_mm2")
    if not (scored := [slide for slide in slides if columns[0] in slide]):
        reason = f"No usable tissue on {_names(slides)}."
        return {"status": "no_call", "reason": reason, "deciding_slide": slides[0]["slide"]}
    weights = [slide[area] for slide in scored]
    mean = np.average([[slide[c] for c in columns] for slide in scored], axis=0, weights=weights)
    category, reason = name_class(mean, classes, rule)
    if category and not any(s[called] == category for s in scored):
        category, reason = "", f"No call on {_names(scored)}."
    if failed := [slide for slide in slides if slide["status"] == "failed"]:
        reason = f"{reason} No call on {_names(failed)}.".strip()
    return {
        "status": "no_call" if not category else "partial" if failed else "ok",
        "reason": reason,
        "category": category,
        "confidence": round(float(mean.max()), 4) if category else None,
        "deciding_slide": max(scored, key=lambda s: s[area] * s[columns[mean.argmax()]])["slide"],
        "predicted": classes[int(mean.argmax())],
        **dict(zip(columns, mean.round(4).tolist(), strict=True)),
    }


def _patient(
    slides: list[Row], classes: list[str], rule: Rule, subtypes: Description | None
) -> Row:
    if isinstance(rule, Pooling):
        return _measurements(slides, []) | _pooled_call(slides, classes, rule)
    row = _measurements(slides, classes) | _answer(slides, classes)
    row |= _call(slides, classes, rule.tumour)
    if subtypes and subtypes.pooling and any(slide.get("subtype") for slide in slides):
        pooled = _pooled_call(slides, subtypes.classes, subtypes.pooling)
        row |= {name: value for name, value in pooled.items() if name.startswith("subtype_")}
        row["subtype"] = pooled.get("category") or UNDETERMINED
    return row


def _final(slides: list[Row], classes: list[str], rule: Rule, called: str) -> Row:
    return decide_patient(slides, classes, rule.tumour, called).cells | {
        "slides_open": sum(not slide["decided_by"] for slide in slides),
        "slides_not_assessable": sum(s["final_category"] == NOT_ASSESSABLE for s in slides),
    }


def roll_up(
    cohort: list[Row], classes: list[str], rule: Rule, subtypes: Description | None = None
) -> list[Row]:
    """A slide without a patient has a row of its own. ``subtypes`` is a model that pools foci."""
    by_patient = defaultdict(list)
    for row in cohort:
        by_patient[row["patient"] or ("", row["id"])].append(row)
    return [
        {
            "patient": slides[0]["patient"],
            "slides": len(slides),
            "slides_called": sum(slide["status"] == "ok" for slide in slides),
            **(own := _patient(slides, classes, rule, subtypes)),
            **rule.thresholds,
            **_final(slides, classes, rule, own.get("category") or ""),
        }
        for slides in by_patient.values()
    ]
