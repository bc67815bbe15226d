"""The cohort job: the tables and the page that span all slides."""

import logging
from collections import Counter
from typing import Any

from pachi.cohort.demo import DEMO_NOTE
from pachi.cohort.discover import printable
from pachi.cohort.plan import Plan
from pachi.errors import JobError
from pachi.files import remove
from pachi.model.description import CATEGORY
from pachi.reports.colours import class_colours
from pachi.reports.html import write_page
from pachi.reports.patients import patient_columns, roll_up
from pachi.reports.summary import result_columns
from pachi.tables import write_csv

log = logging.getLogger(__name__)

PAGE_COLUMNS = [
    *("slide", "patient", "label", "status", "category", "confidence", "subtype", "tissue_mm2"),
    *("tiles", "training_distance", "reason"),
]


def _rows(plan: Plan, columns: list[str]) -> tuple[list[dict[str, Any]], list[Any]]:
    """Each slide's row and category probabilities. The sheet's own columns join ``columns``."""
    own: dict[str, str] = {}
    typed = dict.fromkeys(name for work in plan.work for name in work.slide.extra)
    for name in typed:
        own[name] = name
        while own[name] in columns or (own[name] != name and own[name] in typed):
            own[name] = f"sheet_{own[name]}"
        columns.append(own[name])
    rows, probabilities = [], []
    for work in plan.work:
        slide, receipt = work.slide, plan.run.receipt(work)
        if not plan.run.is_fresh(work, receipt):
            raise JobError(
                f"The report of {slide.name} is missing or stale. Run the command again."
            )
        names = {"slide": slide.name, "id": work.id, "patient": slide.patient, "label": slide.label}
        extra = {own[name]: text for name, text in slide.extra.items()}
        rows.append({**names, **receipt["row"], "path": printable(slide.path), **extra})
        probabilities.append(receipt["probabilities"])
    return rows, probabilities


def write_cohort(plan: Plan) -> None:
    run, layout = plan.run, plan.run.settings.layout
    classes = run.model.tasks[CATEGORY].classes
    columns = ["slide", "id", "patient", *result_columns(run.model), "path", "label"]
    rows, probabilities = _rows(plan, columns)
    validation = None
    if any(row["label"] for row in rows):
        from pachi.reports.validation import validate

        validation = validate(layout.root / "validation", rows, probabilities, classes, run.rule)
    elif (layout.root / "validation" / "confusion.csv").exists():
        remove(layout.root / "validation")
    write_csv(layout.cohort_files["cohort"], rows, columns)
    write_csv(layout.cohort_files["patients"], roll_up(rows, classes), patient_columns(classes))

    shown = [name for name in PAGE_COLUMNS if any(row.get(name) for row in rows)]
    found = Counter((name, row[name]) for row in rows for name in ("status", "category"))
    buttons = [("status", status) for status in ("failed", "no_call", "no_tissue", "ok")]
    buttons += [("category", name) for name in reversed(classes)]
    write_page(
        layout.cohort_files["page"],
        "index.html",
        run.model,
        note="" if run.settings.slides else DEMO_NOTE,
        columns=shown,
        rows=[[None if row.get(n) == "" else row.get(n) for n in (*shown, "id")] for row in rows],
        counts={button: found[button] for button in buttons if found[button]},
        colours=class_colours(classes),
        validation=validation,
    )
    remove(plan.scratch)
    (plan.folder / "cohort.done").touch()
    counts = ", ".join(f"{found[b]:,} {b[1]}" for b in reversed(buttons[:4]) if found[b])
    log.info(
        "%s. See %s and %s.", counts, layout.cohort_files["cohort"], layout.cohort_files["page"]
    )
