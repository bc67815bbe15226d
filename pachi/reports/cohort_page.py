"""index.html, and cohort.js, through which a slide's page knows its patient and its neighbours."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pachi._plumbing.colours import class_colours
from pachi._plumbing.files import write_text
from pachi.datasets.discovery import slide_id
from pachi.models.description import CATEGORY, Description
from pachi.models.rules import Rule
from pachi.reports.html import render, write_page
from pachi.store.layout import Layout

if TYPE_CHECKING:
    from pachi.evaluation.validation import Validation

Row = dict[str, Any]
STATUSES = ("ok", "no_call", "no_tissue", "failed")
_RESULT = (
    *("tumour_score", "tumour_mm2", "largest_focus_mm"),
    *("call", "likeliest", "probability", "subtype"),
)
_SLIDE_COLUMNS = ("slide", *_RESULT, "label", "review", "patient", "reason")
_PATIENT_COLUMNS = ("patient", *_RESULT, "slides", "deciding_slide", "reason")


def _marks(row: Row) -> list[str]:
    """The filters that a row passes."""
    marks = [row["status"], row.get("category")]
    if row.get("truth") and row["category"] not in ("", row["truth"]):
        marks.append("disagrees")
    return [mark for mark in (*marks, row.get("review") and "reviewed") if mark]


def _table(
    rows: Sequence[Row],
    columns: Sequence[str],
    searched: Sequence[str],
    linked: str,
    chances: Sequence[str],
) -> Row:
    """A row is its cells, then the id that it links to, its filters, and more text to search."""
    rows = [
        row
        | ({"label": row.get("truth")} if chances else {})  # From the column that the model learnt.
        | {"call": row.get("category") or row["status"]}
        | {"likeliest": None if row.get("category") else row.get("predicted")}
        | {"probability": max((row[name] for name in chances if name in row), default=None)}
        | ({"subtype": ""} if row.get("subtype") == "undetermined" else {})
        for row in rows
    ]
    shown = [name for name in columns if any(row.get(name) not in (None, "") for row in rows)]
    return {
        "columns": shown,
        "rows": [
            [
                *(None if row.get(name) == "" else row.get(name) for name in shown),
                slide_id(str(row[linked])),
                _marks(row),
                " ".join(filter(None, map(row.get, searched))),
            ]
            for row in rows
        ],
    }


def write_cohort_page(
    layout: Layout,
    model: Description,
    rule: Rule,
    rows: list[Row],
    sheet_columns: list[str],
    patients: list[Row],
    validations: dict[str, Validation],
    notes: list[str],
) -> None:
    classes, files = model.tasks[CATEGORY].classes, layout.cohort_files
    named = [row for row in patients if row["patient"]]
    # File names often hold patients' names, so a column that may repeat the path stays off pages.
    searched = [
        name for name in sheet_columns if not any(w in name.casefold() for w in ("file", "path"))
    ]
    chances = [f"prob_{name}" for name in classes if model.pooling]
    tables = {
        "slides": _table(rows, _SLIDE_COLUMNS, ["review_note", *searched], "slide", chances),
        "patients": _table(named, _PATIENT_COLUMNS, [], "deciding_slide", chances),
    }
    script = render("cohort.js", tables=tables, colours=class_colours(classes))
    write_text(files["script"], script)
    found = Counter(mark for row in rows for mark in _marks(row))
    order = [*reversed(classes), *STATUSES[1:], "disagrees", "reviewed"]
    write_page(
        files["page"],
        "index.html",
        model,
        notes=notes,
        script=script,
        slides=len(rows),
        patients=len(named),
        tumour=" or ".join(rule.tumour),
        filters={mark: found[mark] for mark in order if found[mark]},
        validations=validations,
    )
