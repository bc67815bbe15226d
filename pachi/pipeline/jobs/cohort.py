"""The cohort job: the tables and the page that span all slides."""

import logging

from pachi._plumbing.files import remove
from pachi.datasets.demo import DEMO_NOTE
from pachi.errors import JobError
from pachi.pipeline.plan import Plan
from pachi.reports.cohort import CohortSlide, write_cohort_files
from pachi.store.ownership import cohort_product

log = logging.getLogger(__name__)


def write_cohort(plan: Plan, after: str = "") -> None:
    """``after`` is the run whose marker the job waited for. Later runs must name it again."""
    run, layout = plan.run, plan.run.settings.layout
    receipts = [run.receipt(job) for job in plan.jobs]
    results = []
    truths = run.truth([job.slide for job in plan.jobs])
    for job, receipt, truth in zip(plan.jobs, receipts, truths, strict=True):
        if not run.is_fresh(job, receipt):
            raise JobError(
                f"The report of {job.slide.name} is missing or stale. Run the command again."
            )
        results.append(CohortSlide(job.slide, receipt, truth, run.reviews.get(job.slide.name)))
    note = "" if run.settings.slides else DEMO_NOTE
    product = cohort_product(layout)
    product.claim()
    counts = write_cohort_files(layout, run.model, run.rule, results, note)
    product.seal(run.cohort_key(plan.jobs, receipts), after=after)
    remove(plan.scratch)
    log.info(
        "%s. See %s and %s.", counts, layout.cohort_files["cohort"], layout.cohort_files["page"]
    )
