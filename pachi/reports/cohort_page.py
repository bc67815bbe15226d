"""index.html, and cohort.js, through which a slide's page knows its patient and its neighbours."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from pachi._plumbing.colours import class_colours
from pachi._plumbing.files import write_text
from pachi.aggregate.decision import REVIEWER
from pachi.aggregate.subtypes import UNDETERMINED
from pachi.datasets.discovery import slide_id
from pachi.models.description import CATEGORY, Description
from pachi.models.rules import Rule
from pachi.reports.html import render, write_page
from pachi.store.layout import Layout

if TYPE_CHECKING:
    from pachi.evaluation.validation import Validation

Row = dict[str, Any]
STATUSES = ("ok", "no_call", "no_tissue", "failed")
_FINAL = ("final_category", "decided_by", "final_tumour_mm2")
_MODEL = ("call", "likeliest", "tumour_score", "tumour_mm2", "probability", "subtype")
_SLIDE_COLUMNS = ("slide", *_FINAL, *_MODEL, "largest_focus_mm", "label", "patient", "reason")
_UNDECIDED = ("slides_open", "slides_not_assessable")
_PATIENT_COLUMNS = (
    *("patient", *_FINAL, "slides", *_UNDECIDED),
    *(*_MODEL, "slides_called", "deciding_slide", "reason"),
)
# These name classes that are not the row's own.
_UNSEARCHED = ("likeliest", "reason")


def _cells(row: Row, chances: Sequence[str]) -> Row:
    """With the columns that only the page has."""
    call = row.get("category") or row["status"]
    return row | {
        **{name: row.get(name) or None for name in _UNDECIDED},
        "call": f"{call}, partial" if row["status"] == "partial" else call,
        "likeliest": None if row.get("category") else row.get("predicted"),
        "probability": max((row[name] for name in chances if name in row), default=None),
        "subtype": None if row.get("subtype") == UNDETERMINED else row.get("subtype"),
        "label": row.get("truth") if chances else row.get("label"),  # Of the column it learnt.
    }


def _marks(row: Row, disagrees: bool) -> list[str]:
    """The filters that a row passes."""
    state = {REVIEWER: "reviewed", "": "open"}.get(row["decided_by"])
    found = row["status"], row["final_category"], state, disagrees and "disagrees"
    return [mark for mark in found if mark]


def _table(
    rows: Sequence[Row],
    columns: Sequence[str],
    searched: Sequence[str],
    linked: str,
    disagreeing: Collection[str],
) -> Row:
    """A row is its cells, then the id that it links to, its filters, and the texts to search."""
    shown = [name for name in columns if any(row.get(name) not in (None, "") for row in rows)]
    texts = [*(name for name in shown if name not in _UNSEARCHED), *searched]
    return {
        "columns": shown,
        "rows": [
            [
                *(None if row.get(name) == "" else row.get(name) for name in shown),
                slide_id(str(row[linked])),
                _marks(row, row[columns[0]] in disagreeing),
                [text for text in map(row.get, texts) if text and isinstance(text, str)],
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
    slides, people = ([_cells(row, chances) for row in own] for own in (rows, named))
    wrong = validations[CATEGORY].disagreeing if CATEGORY in validations else {}
    tables = {
        "slides": _table(
            slides, _SLIDE_COLUMNS, ["review_note", *searched], "slide", wrong.get("slides", ())
        ),
        "patients": _table(
            people, _PATIENT_COLUMNS, [], "deciding_slide", wrong.get("patients", ())
        ),
    }
    script = render("cohort.js", tables=tables, colours=list(class_colours(classes).items()))
    write_text(files["script"], script)
    write_page(
        files["page"],
        "index.html",
        model,
        notes=notes,
        script=script,
        slides=len(rows),
        patients=len(named),
        tumour=" or ".join(rule.tumour),
        decided=Counter(row["decided_by"] for row in rows),
        validations=validations,
    )
