"""The cohort job: the tables and the page that span all slides."""

import logging

from pachi._plumbing.files import remove
from pachi.datasets.demo import DEMO_NOTE
from pachi.errors import JobError
from pachi.pipeline.plan import Plan
from pachi.reports.cohort import write_cohort_files

log = logging.getLogger(__name__)


def write_cohort(plan: Plan) -> None:
    run, layout = plan.run, plan.run.settings.layout
    results = []
    for work in plan.work:
        if not run.is_fresh(work, receipt := run.receipt(work)):
            raise JobError(
                f"The report of {work.slide.name} is missing or stale. Run the command again."
            )
        results.append((work.slide, receipt))
    note = "" if run.settings.slides else DEMO_NOTE
    counts = write_cohort_files(layout, run.model, run.rule, results, note)
    remove(plan.scratch)
    (plan.folder / "cohort.done").touch()
    log.info(
        "%s. See %s and %s.", counts, layout.cohort_files["cohort"], layout.cohort_files["page"]
    )
