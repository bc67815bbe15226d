"""The tables and the page that span all slides."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pachi._plumbing.csv_files import write_csv
from pachi._plumbing.files import remove, write_text
from pachi.aggregate.patients import patient_columns, roll_up
from pachi.datasets.discovery import Slide, printable
from pachi.datasets.reviews import Review
from pachi.models.description import CATEGORY, CallRule, Description
from pachi.reports.cohort_page import STATUSES, write_cohort_page
from pachi.reports.methods import methods_paragraph
from pachi.reports.summary import result_columns
from pachi.store.layout import Layout

FOCUS_COLUMNS = ["slide", "focus", "category", "score", "area_mm2", "diameter_mm", "x", "y"]


@dataclass(frozen=True)
class CohortSlide:
    slide: Slide
    result: Mapping[str, Any]  # As ``write_slide_files`` gave it.
    truth: str = ""  # The class that its review or its label stands for.
    review: Review | None = None


def _rows(slides: Sequence[CohortSlide], columns: list[str]) -> list[dict[str, Any]]:
    """Each slide's row. The sheet's own columns join ``columns``."""
    own: dict[str, str] = {}
    typed = dict.fromkeys(name for item in slides for name in item.slide.extra)
    for name in typed:
        own[name] = name
        while own[name] in columns or (own[name] != name and own[name] in typed):
            own[name] = f"sheet_{own[name]}"
        columns.append(own[name])
    return [
        {
            "slide": item.slide.name,
            "id": item.slide.id,
            "patient": item.slide.patient,
            **item.result["row"],
            "path": printable(item.slide.path),
            "label": item.slide.label,
            "review": item.review.label if item.review else "",
            "review_note": item.review.note if item.review else "",
            "truth": item.truth,
            **{own[name]: text for name, text in item.slide.extra.items()},
        }
        for item in slides
    ]


def write_cohort_files(
    layout: Layout,
    model: Description,
    rule: CallRule,
    slides: Sequence[CohortSlide],
    note: str = "",
) -> str:
    """Write ``layout.cohort_files``, and validation/ for labels. Returns counts by status."""
    classes, files = model.tasks[CATEGORY].classes, layout.cohort_files
    columns = ["slide", "id", "patient", *result_columns(model, rule), "path", "label"]
    columns += ["review", "review_note", "truth"]
    ours = len(columns)
    rows = _rows(slides, columns)
    patients, validation = roll_up(rows, classes, rule), None
    if any(item.truth for item in slides):
        from pachi.evaluation.validation import validate

        probabilities = [item.result["probabilities"] for item in slides]
        validation = validate(
            layout.root / "validation", rows, patients, probabilities, classes, rule.tiers[-1]
        )
    else:
        remove(layout.root / "validation")
    write_csv(files["cohort"], rows, columns)
    write_csv(files["patients"], patients, patient_columns(classes, rule))
    foci = [{"slide": item.slide.name, **focus} for item in slides for focus in item.result["foci"]]
    write_csv(files["foci"], sorted(foci, key=lambda focus: -focus["score"]), FOCUS_COLUMNS)
    write_text(files["methods"], methods_paragraph(model, rule, rows))
    write_cohort_page(layout, model, rule, rows, columns[ours:], patients, validation, note)
    found = Counter(row["status"] for row in rows)
    return ", ".join(f"{found[status]:,} {status}" for status in STATUSES if found[status])
