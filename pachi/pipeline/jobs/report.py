"""The report job: every file of a slide that follows from its store."""

from pachi._plumbing.files import remove, write_json
from pachi._plumbing.pixels import import_tiatoolbox
from pachi._plumbing.processes import forked_map, usable_cores
from pachi._plumbing.progress import progress
from pachi.datasets.demo import DEMO_FINGERPRINT, DEMO_NOTE
from pachi.errors import JobError, StoreError
from pachi.pipeline.freshness import Run, Work
from pachi.pipeline.plan import Plan
from pachi.reports.slide import write_slide_files
from pachi.store.layout import REPORTS
from pachi.store.predictions import Predictions


def report_slide(run: Run, work: Work) -> None:
    layout = run.settings.layout
    store = Predictions(layout.of("store", work.id))
    store.model = run.model  # The same predictions, but perhaps with newer thresholds or figures.
    paths = {kind: layout.of(kind, work.id) for kind in (*REPORTS, *run.settings.exports)}
    note = DEMO_NOTE if work.fingerprint == DEMO_FINGERPRINT else ""
    written, result = write_slide_files(work.slide.name, store, run.rule, paths, note)
    receipt = {
        **{name: store.attributes.get(name) for name in ("inputs", "tiles", "kept")},
        "report_key": run.report_key,
        "files": [*written, "store"],
        **result,
    }
    write_json(run.settings.layout.of("receipt", work.id), receipt)


def report_batch(plan: Plan, batch: int, threads: int) -> None:
    run = plan.run
    due = [work for work in plan.batch_work(batch) if not run.is_reported(work, run.receipt(work))]
    if due and "tiatoolbox" in run.settings.exports:
        import_tiatoolbox("annotation.storage", "The tiatoolbox export")  # Once, before forking.

    def report(work: Work) -> str:
        if run.is_classified(work):
            try:
                report_slide(run, work)
                return ""
            except StoreError:
                remove(run.settings.layout.of("store", work.id))
        return work.slide.name

    reported = forked_map(report, due, min(usable_cores(threads), max(1, len(due))))
    if damaged := list(filter(None, progress("Reporting", "slides", reported, len(due)))):
        raise JobError(f"The stores of {', '.join(damaged)} were damaged. Run again to redo them.")
