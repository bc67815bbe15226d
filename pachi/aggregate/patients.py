"""The roll-up by patient: the most severe call among a patient's slides."""

from collections import defaultdict
from typing import Any

Row = dict[str, Any]


def patient_columns(classes: list[str]) -> list[str]:
    return [
        *("patient", "status", "reason", "category", "confidence", "subtype", "deciding_slide"),
        *("slides", "slides_called", "tissue_mm2", *(f"area_{name}_mm2" for name in classes)),
    ]


def _patient(slides: list[Row], classes: list[str]) -> Row:
    called = [slide for slide in slides if slide["status"] == "ok"]
    unjudged = [slide["slide"] for slide in slides if slide["status"] in ("no_call", "failed")]
    row = {"patient": slides[0]["patient"], "slides": len(slides), "slides_called": len(called)}
    for name in ("tissue_mm2", *(f"area_{name}_mm2" for name in classes)):
        row[name] = round(sum(slide.get(name) or 0 for slide in slides), 4)
    reason = f"No call on {', '.join(unjudged[:10])}." if unjudged else ""
    if not called:
        return row | {"status": "no_call", "reason": reason or "No tissue found."}
    worst = max(
        called, key=lambda s: (classes.index(s["category"]), s[f"area_{s['category']}_mm2"])
    )
    # A slide that was not judged might hold something worse, unless nothing is.
    status = "partial" if unjudged and worst["category"] != classes[-1] else "ok"
    row |= {name: worst.get(name) for name in ("category", "confidence", "subtype")}
    return row | {"status": status, "reason": reason, "deciding_slide": worst["slide"]}


def roll_up(cohort: list[Row], classes: list[str]) -> list[Row]:
    """A slide without a patient has a row of its own."""
    by_patient = defaultdict(list)
    for row in cohort:
        by_patient[row["patient"] or ("", row["id"])].append(row)
    return [_patient(slides, classes) for slides in by_patient.values()]
