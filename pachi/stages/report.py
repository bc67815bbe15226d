"""The report job: every file of a slide that follows from its store."""

import os

from pachi.cohort.plan import Plan
from pachi.cohort.work import Run, Work
from pachi.errors import JobError, StoreError
from pachi.files import remove, write_json
from pachi.pixels import import_tiatoolbox
from pachi.progress import progress
from pachi.reports.exports import EXPORTERS, write_qupath
from pachi.reports.heatmap import draw_layers, write_heatmap
from pachi.reports.slide_page import write_slide_page
from pachi.reports.summary import summarise
from pachi.store.layout import EXPORTS, REPORTS
from pachi.store.predictions import Predictions
from pachi.tables import write_csv
from pachi.workers import forked_map, usable_cores

REPORT_COLUMNS = [
    *("slide", "task", "class", "probability", "tiles", "area_mm2", "fraction", "called"),
    *("status", "reason"),
]


def report_slide(run: Run, work: Work) -> None:
    paths = {kind: run.settings.layout.of(kind, work.id) for kind in (*REPORTS, *EXPORTS, "store")}
    store = Predictions(paths["store"])
    store.model = run.model  # The same predictions, but perhaps with newer thresholds or figures.
    summary = summarise(store, run.rule)
    about = {"slide": work.slide.name, "status": summary.status, "reason": summary.reason}
    rows = [
        {**about, "task": task, "class": name, "called": False, **summary.classes.get(name, {})}
        for task in run.model.tasks
        for name in run.model.tasks[task].classes
    ]
    write_csv(paths["report"], rows, REPORT_COLUMNS)
    table = store.table()
    tiles = [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]
    write_csv(paths["tiles"], tiles, list(table))
    write_qupath(paths["qupath"], store)
    written = ["report", "tiles", "qupath"]
    layers = draw_layers(store, summary) if store.surveyed else None
    if layers:
        write_heatmap(paths["heatmap"], store, summary, layers)
        written.append("heatmap")
    for kind in run.settings.exports if len(store) else ():
        EXPORTERS[kind](paths[kind], store)
        written.append(kind)
    links = {kind: os.path.relpath(paths[kind], paths["page"].parent) for kind in written}
    write_slide_page(paths["page"], store, summary, layers, run.rule, links)
    receipt = {
        **{name: store.attributes.get(name) for name in ("inputs", "tiles", "kept")},
        "report_key": run.report_key,
        "files": [*written, "page", "store"],
        "row": summary.figures,
        "probabilities": summary.call.probabilities.tolist() if summary.call else None,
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
