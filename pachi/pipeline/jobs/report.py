"""The report job: every file of a slide that follows from its store."""

from collections.abc import Iterable, Iterator
from typing import Any

from pachi._plumbing.files import remove, write_json
from pachi._plumbing.processes import as_pachi_error, forked_map, usable_cores
from pachi._plumbing.progress import progress
from pachi.datasets.demo import DEMO_FINGERPRINT, DEMO_NOTE
from pachi.errors import DiskError, InputError, StoreError
from pachi.pipeline.freshness import RunConfig, SlideJob
from pachi.pipeline.plan import Plan
from pachi.store.layout import EXPORTS, REPORTS

# Imports are late here: on one machine this job mostly finds that the classify job has reported.


def _write_files(run: RunConfig, job: SlideJob, retry: bool) -> dict[str, Any]:
    """Returns what the receipt says of them."""
    from pachi.reports.slide import write_slide_files
    from pachi.reports.summary import embedding_row
    from pachi.store.predictions import Predictions

    layout, subtypes = run.layout, None
    store = Predictions(run.fault_store(job) if retry else layout.of("store", job.id))
    store.model = run.model  # The same predictions, but perhaps with newer thresholds or figures.
    about = ("inputs", "tiles", "kept", "embedding_bytes")
    receipt = {name: store.attributes.get(name) for name in about}
    if run.embeds:
        return receipt | {"files": ["store"], "row": embedding_row(store)}
    if run.subtype_model and len(store):
        from pachi.pipeline.jobs.pool import pool_slide

        pool_slide(run, job, layout.of("subtype_store", job.id), store)
        subtypes = Predictions(layout.of("subtype_store", job.id))
    paths = {kind: layout.of(kind, job.id) for kind in (*REPORTS, *run.settings.exports)}
    note = DEMO_NOTE if job.fingerprint == DEMO_FINGERPRINT else ""
    written, result = write_slide_files(
        job.slide.name, store, run.rule, job.reviews, paths, note, run.subtype_model, subtypes
    )
    remove(layout.of("subtype_store", job.id))
    return receipt | {"files": [*written, "store"], **result}


def report_slide(run: RunConfig, job: SlideJob, batch: int | None = 0) -> None:
    """Without a ``batch``, the files still count as made by the one that made them before."""
    product, retry = run.product(job), run.fault_store(job).exists()
    product.claim()
    if retry and not (run.embeds or run.layout.of("store", job.id).exists()):
        product.remove(run.layout.of(kind, job.id) for kind in EXPORTS)
    receipt = _write_files(run, job, retry)
    product.seal()
    made_by = run.receipt(job)["made_by"] if batch is None else {"run": run.number, "batch": batch}
    receipt |= {"report_key": run.report_key, "retry": retry, "made_by": made_by}
    receipt |= {"scan": job.scan, "reviews": job.reviews_key}
    write_json(run.layout.of("receipt", job.id), receipt)


def unreported(plan: Plan, batch: int) -> list[SlideJob]:
    run = plan.run

    def is_done(job: SlideJob) -> bool:
        receipt = run.receipt(job)
        is_fault_of_this_run = receipt.get("retry") and receipt["made_by"]["run"] == run.number
        return is_fault_of_this_run or (run.is_reported(job, receipt) and job.is_shown_by(receipt))

    return [job for job in plan.batch_jobs(batch) if not is_done(job)]


def report_slides(
    run: RunConfig,
    jobs: Iterable[SlideJob],
    batch: int | None,
    workers: int,
    fork_one: bool = False,
) -> Iterator[None]:
    from pachi._plumbing.pixels import import_tiatoolbox
    from pachi.pipeline.jobs.outcomes import DAMAGED_STORE, record_fault

    # Loaded once, before forking.
    if "tiatoolbox" in run.settings.exports:
        import_tiatoolbox("annotation.storage", "The tiatoolbox export")
    if run.pooling_model:
        from pachi.pipeline.jobs.pool import load_pooling, pool_slide

        load_pooling(run)

    def report(job: SlideJob) -> None:
        try:
            if run.model.pooling and not run.is_settled(job):
                pool_slide(run, job, run.layout.of("store", job.id))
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

    return forked_map(report, jobs, workers, fork_one)


def report_batch(plan: Plan, batch: int, threads: int) -> None:
    if due := unreported(plan, batch):
        reported = report_slides(plan.run, due, batch, min(usable_cores(threads), len(due)))
        list(progress("Reporting", "slides", reported, len(due)))
