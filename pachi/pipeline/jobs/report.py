"""The report job: every file of a slide that follows from its store."""

from pachi._plumbing.files import write_json
from pachi._plumbing.pixels import import_tiatoolbox
from pachi._plumbing.processes import as_pachi_error, forked_map, usable_cores
from pachi._plumbing.progress import progress
from pachi.datasets.demo import DEMO_FINGERPRINT, DEMO_NOTE
from pachi.errors import DiskError, InputError, StoreError
from pachi.pipeline.freshness import RunConfig, SlideJob
from pachi.pipeline.jobs.outcomes import DAMAGED_STORE, record_fault
from pachi.pipeline.plan import Plan
from pachi.reports.slide import write_slide_files
from pachi.store.layout import EXPORTS, REPORTS
from pachi.store.predictions import Predictions


def report_slide(run: RunConfig, job: SlideJob, batch: int = 0) -> None:
    layout, product = run.settings.layout, run.product(job)
    retry = run.fault_store(job).exists()
    store = Predictions(run.fault_store(job) if retry else layout.of("store", job.id))
    store.model = run.model  # The same predictions, but perhaps with newer thresholds or figures.
    paths = {kind: layout.of(kind, job.id) for kind in (*REPORTS, *run.settings.exports)}
    note = DEMO_NOTE if job.fingerprint == DEMO_FINGERPRINT else ""
    product.claim()
    if retry:
        product.remove(layout.of(kind, job.id) for kind in EXPORTS)
    written, result = write_slide_files(job.slide.name, store, run.rule, paths, note)
    product.seal()
    receipt = {
        **{name: store.attributes.get(name) for name in ("inputs", "tiles", "kept")},
        "report_key": run.report_key,
        "files": [*written, "store"],
        "retry": retry,
        "made_by": {"run": run.number, "batch": batch},
        **result,
    }
    write_json(layout.of("receipt", job.id), receipt)


def report_batch(plan: Plan, batch: int, threads: int) -> None:
    run = plan.run
    due = [job for job in plan.batch_jobs(batch) if not run.is_reported(job, run.receipt(job))]
    if due and "tiatoolbox" in run.settings.exports:
        import_tiatoolbox("annotation.storage", "The tiatoolbox export")  # Once, before forking.

    def report(job: SlideJob) -> None:
        try:
            if not run.is_settled(job):
                raise StoreError(DAMAGED_STORE)
            report_slide(run, job, batch)
        except Exception as error:  # Whatever one slide does, the others get their reports.
            fault = as_pachi_error(error)
            if isinstance(fault, DiskError | InputError):
                raise fault from None
            if isinstance(fault, StoreError):
                record_fault(run, job, DAMAGED_STORE)
            else:
                record_fault(run, job, f"could not be reported ({fault}).")
            report_slide(run, job, batch)

    reported = forked_map(report, due, min(usable_cores(threads), max(1, len(due))))
    list(progress("Reporting", "slides", reported, len(due)))
