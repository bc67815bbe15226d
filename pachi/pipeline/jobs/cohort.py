"""The cohort job: the tables and the page that span all slides."""

import logging
from collections import Counter
from dataclasses import replace
from typing import Any

from pachi._plumbing.csv_files import write_csv
from pachi._plumbing.files import remove
from pachi.datasets.demo import DEMO_NOTE
from pachi.datasets.discovery import Slide
from pachi.datasets.fingerprint import content_id
from pachi.datasets.spelling import group_key
from pachi.errors import JobError
from pachi.pipeline.freshness import RunConfig
from pachi.pipeline.plan import Plan
from pachi.reports.cohort import CohortSlide, write_cohort_files
from pachi.reports.cohort_page import STATUSES
from pachi.store.ownership import cohort_product

log = logging.getLogger(__name__)

EMBEDDING_COLUMNS = ["slide", "id", "patient", "status", "reason", "tiles", "tissue_mm2", "engine"]


def _trained_on(run: RunConfig, slide: Slide) -> str:
    """`slide` or `patient`, if a model of the run has seen it."""
    records = [m.trained_on for m in (run.model, run.subtype_model) if m and m.trained_on]
    content = content_id(slide) if records else ""
    if any(record.has(content=content) for record in records):
        return "slide"
    names = slide.patient, group_key(slide.patient)
    return "patient" if any(record.has(patient=n) for record in records for n in names) else ""


def _write_tables(plan: Plan, receipts: list[dict[str, Any]]) -> None:
    run, slides = plan.run, [job.slide for job in plan.jobs]
    if run.embeds:
        rows = [
            {"slide": slide.name, "id": slide.id, "patient": slide.patient, **receipt["row"]}
            for slide, receipt in zip(slides, receipts, strict=True)
        ]
        write_csv(run.layout.cohort_files["cohort"], rows, EMBEDDING_COLUMNS)
        return
    subtypes = run.pooled_truth(slides) if run.subtype_model else [""] * len(slides)
    results = [
        CohortSlide(job.slide, job.scan, receipt, job.reviews, truth, subtype)
        for job, receipt, truth, subtype in zip(
            plan.jobs, receipts, run.truth(slides), subtypes, strict=True
        )
    ]
    results = [
        replace(item, trained_on=_trained_on(run, item.slide)) if item.is_labelled else item
        for item in results
    ]
    note = "" if run.settings.slides else DEMO_NOTE
    write_cohort_files(run.layout, run.model, run.rule, results, note, run.subtype_model)


def write_cohort(plan: Plan, after: str = "") -> None:
    """``after`` is the run whose marker the job waited for. Later runs must name it again."""
    run, layout = plan.run, plan.run.layout
    receipts = [run.receipt(job) for job in plan.jobs]
    for job, receipt in zip(plan.jobs, receipts, strict=True):
        if not run.is_fresh(job, receipt):
            raise JobError(
                f"The report of {job.slide.name} is missing or stale. Run the command again."
            )
    product = cohort_product(layout)
    product.claim()
    _write_tables(plan, receipts)
    product.seal(run.cohort_key(plan.jobs, receipts), after=after)
    remove(plan.scratch)
    found = Counter(receipt["row"]["status"] for receipt in receipts)
    counts = ", ".join(f"{found[status]:,} {status}" for status in STATUSES if found[status])
    other = layout.embeddings if run.embeds else layout.cohort_files["page"]
    log.info("%s. See %s and %s.", counts, layout.cohort_files["cohort"], other)
