"""The tables and the page that span all slides."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from pachi._plumbing.colours import class_colours
from pachi._plumbing.csv_files import write_csv
from pachi._plumbing.files import remove
from pachi.aggregate.patients import patient_columns, roll_up
from pachi.datasets.discovery import Slide, printable
from pachi.models.description import CATEGORY, CallRule, Description
from pachi.reports.html import write_page
from pachi.reports.summary import result_columns
from pachi.store.layout import Layout

PAGE_COLUMNS = [
    *("slide", "patient", "label", "status", "category", "tumour_score", "tumour_mm2", "foci"),
    *("subtype", "tissue_mm2", "tiles", "reason"),
]
FOCUS_COLUMNS = ["slide", "focus", "category", "score", "area_mm2", "diameter_mm", "x", "y"]

# Each slide, with the result that ``write_slide_files`` gave. A slide without files has only a
# `row` that holds its `status` and `reason`.
Results = Sequence[tuple[Slide, Mapping[str, Any]]]


def _rows(results: Results, columns: list[str]) -> list[dict[str, Any]]:
    """Each slide's row. The sheet's own columns join ``columns``."""
    own: dict[str, str] = {}
    typed = dict.fromkeys(name for slide, _ in results for name in slide.extra)
    for name in typed:
        own[name] = name
        while own[name] in columns or (own[name] != name and own[name] in typed):
            own[name] = f"sheet_{own[name]}"
        columns.append(own[name])
    rows = []
    for slide, result in results:
        names = {
            "slide": slide.name,
            "id": slide.id,
            "patient": slide.patient,
            "label": slide.label,
        }
        extra = {own[name]: text for name, text in slide.extra.items()}
        rows.append(
            {**names, "category": "", **result["row"], "path": printable(slide.path), **extra}
        )
    return rows


def write_cohort_files(
    layout: Layout, model: Description, rule: CallRule, results: Results, note: str = ""
) -> str:
    """Write ``layout.cohort_files``, and validation/ for labels. Returns counts by status."""
    classes = model.tasks[CATEGORY].classes
    columns = ["slide", "id", "patient", *result_columns(model, rule), "path", "label"]
    rows = _rows(results, columns)
    validation = None
    if any(row["label"] for row in rows):
        from pachi.evaluation.validation import validate

        probabilities = [result.get("probabilities") for _, result in results]
        validation = validate(layout.root / "validation", rows, probabilities, classes, rule)
    elif (layout.root / "validation" / "confusion.csv").exists():
        remove(layout.root / "validation")
    write_csv(layout.cohort_files["cohort"], rows, columns)
    write_csv(
        layout.cohort_files["patients"],
        roll_up(rows, classes, rule),
        patient_columns(classes, rule),
    )
    foci = [{"slide": s.name, **focus} for s, result in results for focus in result.get("foci", ())]
    write_csv(layout.cohort_files["foci"], sorted(foci, key=lambda f: -f["score"]), FOCUS_COLUMNS)

    shown = [name for name in PAGE_COLUMNS if any(row.get(name) for row in rows)]
    found = Counter((name, row[name]) for row in rows for name in ("status", "category"))
    buttons = [("status", status) for status in ("failed", "no_call", "no_tissue", "ok")]
    buttons += [("category", name) for name in reversed(classes)]
    write_page(
        layout.cohort_files["page"],
        "index.html",
        model,
        note=note,
        columns=shown,
        rows=[[None if row.get(n) == "" else row.get(n) for n in (*shown, "id")] for row in rows],
        counts={button: found[button] for button in buttons if found[button]},
        colours=class_colours(classes),
        validation=validation,
    )
    return ", ".join(f"{found[b]:,} {b[1]}" for b in reversed(buttons[:4]) if found[b])
