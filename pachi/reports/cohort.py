"""The tables and the page that span all slides."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pachi._plumbing.csv_files import write_csv
from pachi._plumbing.files import remove, write_text
from pachi.aggregate.decision import REVIEWER, decision_columns
from pachi.aggregate.patients import patient_columns, roll_up
from pachi.aggregate.subtypes import UNDETERMINED
from pachi.datasets.discovery import Slide, printable
from pachi.datasets.reviews import NOT_ASSESSABLE, Review
from pachi.evaluation.outcomes import patient_truths
from pachi.models.description import CATEGORY, SUBTYPE, Description
from pachi.models.rules import Rule
from pachi.reports.cohort_page import write_cohort_page
from pachi.reports.methods import methods_text
from pachi.reports.places import FOCUS_COLUMNS
from pachi.reports.summary import result_columns
from pachi.store.layout import Layout

if TYPE_CHECKING:
    from pachi.evaluation.validation import Validation

log = logging.getLogger(__name__)

SUMMARY_COLUMNS = [
    *("slide", "patient", "final_category", "decided_by", "final_tumour_mm2", "tissue_mm2"),
    *("subtype", "status", "category", "tumour_score", "label", "review_note"),
]


@dataclass(frozen=True)
class CohortSlide:
    slide: Slide
    scan: str
    result: Mapping[str, Any]  # As ``write_slide_files`` gave it.
    reviews: Sequence[Review]
    labelled_as: str  # The class that its label stands for.
    subtype_truth: str  # The same, for a model that pools foci.
    trained_on: str = ""  # `slide` or `patient`, if the model has seen a labelled one.

    @property
    def truth(self) -> str:
        """A reviewer's class takes the place of the label's."""
        row = self.result["row"]
        is_reviewed = row["decided_by"] == REVIEWER and row["final_category"] != NOT_ASSESSABLE
        return str(row["final_category"]) if is_reviewed else self.labelled_as

    @property
    def is_labelled(self) -> bool:
        return bool(self.truth or self.subtype_truth)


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
            "scan": item.scan,
            "truth": item.truth,
            "subtype_truth": item.subtype_truth,
            "trained_on": item.trained_on,
            **{own[name]: text for name, text in item.slide.extra.items()},
        }
        for item in slides
    ]


def _summary_row(row: dict[str, Any], tumour: Sequence[str]) -> dict[str, Any]:
    """The model's subtype goes only with a final category that it fits."""
    final = row["final_category"]
    fits = final and (final == row["category"] or (not row["category"] and final in tumour))
    return row if fits and row.get("subtype") != UNDETERMINED else row | {"subtype": ""}


def _with_truths(
    patients: list[dict[str, Any]],
    rows: list[dict[str, Any]],
    classes: list[str],
    tumour: list[str],
) -> list[dict[str, Any]]:
    truths = patient_truths([(row["patient"], row["truth"]) for row in rows], classes, tumour)
    return [row | {"truth": truths.get(row["patient"], "")} for row in patients]


def _as_subtypes(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """With the subtype in the category's place."""
    return [
        row
        | {"truth": row.get("subtype_truth"), "tumour_score": None}
        | {"category": "" if row.get("subtype") in (None, UNDETERMINED) else row["subtype"]}
        for row in rows
    ]


def _chances(rows: list[dict[str, Any]], prefix: str, classes: list[str]) -> list[list[float]]:
    columns = [f"{prefix}_{name}" for name in classes]
    return [[row[name] for name in columns if name in row] for row in rows]


def _validations(
    folder: Path,
    rows: list[dict[str, Any]],
    patients: list[dict[str, Any]],
    models: tuple[Description, Description | None],
    rule: Rule,
) -> dict[str, Validation]:
    """By task. A slide that a model was trained on would flatter it, and is left out."""
    unlabelled = {"truth": "", "subtype_truth": ""}
    rows = [row | unlabelled if row["trained_on"] else row for row in rows]
    remove(folder)
    if not any(row["truth"] or row["subtype_truth"] for row in rows):
        return {}
    from pachi.evaluation.validation import validate

    (model, subtypes), found = models, {}
    if any(row["truth"] for row in rows):
        classes = model.tasks[CATEGORY].classes
        chances = _chances(rows, "prob", classes)
        people = _with_truths(patients, rows, classes, rule.tumour)
        found[CATEGORY] = validate(folder, rows, people, chances, classes, rule.tumour)
    if subtypes and any(row["subtype_truth"] for row in rows):
        chances = _chances(rows, "subtype_prob", subtypes.classes)
        rows = _as_subtypes(rows)
        people = _with_truths(_as_subtypes(patients), rows, subtypes.classes, [])
        found[SUBTYPE] = validate(folder / SUBTYPE, rows, people, chances, subtypes.classes, [])
    return found


def _training_note(slides: Sequence[CohortSlide], model: Description) -> str:
    labelled = sum(item.is_labelled for item in slides)
    if seen := sum(bool(item.trained_on) for item in slides):
        return (
            f"Validation leaves out {seen:,} of {labelled:,} labelled slides, because the model "
            "was trained on them or on their patients. The column trained_on marks them."
        )
    if labelled and not model.trained_on:
        return f"{model.name} does not record what it was trained on, so validation may include it."
    return ""


def _foci_note(model: Description, subtypes: Description | None) -> str:
    if not (subtypes and subtypes.pooling) or subtypes.pooling.foci_from == model.hash:
        return ""
    return (
        f"{subtypes.name} was trained on the foci of an earlier default model, and now pools those "
        f"of today's ({model.hash}). Its card's figures may not hold: train it again."
    )


def write_cohort_files(
    layout: Layout,
    model: Description,
    rule: Rule,
    slides: Sequence[CohortSlide],
    note: str = "",
    subtypes: Description | None = None,
) -> None:
    """Write ``layout.cohort_files``, and validation/ for labels."""
    classes, files = model.tasks[CATEGORY].classes, layout.cohort_files
    columns = ["slide", "id", "patient", *result_columns(model, rule, subtypes), "path", "label"]
    columns += ["review", "review_note", "truth", *["subtype_truth"] * bool(subtypes), "trained_on"]
    columns += [*decision_columns(bool(rule.tumour)), "scan"]
    ours = len(columns)
    rows = _rows(slides, columns)
    patients = _with_truths(roll_up(rows, classes, rule, subtypes), rows, classes, rule.tumour)
    validations = _validations(layout.root / "validation", rows, patients, (model, subtypes), rule)
    caveats = list(filter(None, (_training_note(slides, model), _foci_note(model, subtypes))))
    for caveat in caveats:
        log.warning("%s", caveat)
    write_csv(files["cohort"], rows, columns)
    names = subtypes.classes if subtypes else []
    write_csv(files["patients"], patients, patient_columns(classes, rule, names))
    foci = [{"slide": item.slide.name, **focus} for item in slides for focus in item.result["foci"]]
    by_score = sorted(foci, key=lambda focus: -(focus["score"] or 0))
    write_csv(files["foci"], by_score, FOCUS_COLUMNS)
    short = [name for name in SUMMARY_COLUMNS if name in columns[:ours]]
    write_csv(files["summary"], [_summary_row(row, rule.tumour) for row in rows], short)
    versions = [item.result["versions"] for item in slides]
    reviewers = {review.reviewer for item in slides for review in item.reviews}
    methods = methods_text(model, rule, rows, subtypes, versions, len(reviewers), validations)
    write_text(files["methods"], methods)
    notes = list(filter(None, (note, *caveats)))
    write_cohort_page(layout, model, rule, rows, columns[ours:], patients, validations, notes)
