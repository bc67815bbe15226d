"""Every file of a slide that follows from its store."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pachi._plumbing.csv_files import write_csv
from pachi.datasets.reviews import Review
from pachi.models.description import SUBTYPE, Description
from pachi.models.rules import Rule
from pachi.reports.exports import EXPORTERS, write_qupath
from pachi.reports.heatmap import draw_layers, write_heatmap, write_no_heatmap
from pachi.reports.slide_page import write_slide_page
from pachi.reports.summary import summarise, with_subtype
from pachi.store.predictions import Predictions

REPORT_COLUMNS = [
    *("slide", "task", "class", "probability", "tiles", "area_mm2", "fraction", "called"),
    *("status", "reason"),
]


def write_slide_files(
    name: str,
    store: Predictions,
    rule: Rule,
    reviews: Sequence[Review],
    paths: Mapping[str, Path],
    note: str = "",
    subtype_model: Description | None = None,
    subtype_store: Predictions | None = None,
) -> tuple[list[str], dict[str, Any]]:
    """Write every report, and the exports in ``paths`` if the slide has tiles.

    Returns the kinds written, and the slide's result as JSON values, for the cohort's tables.
    """
    summary, subtype = summarise(store, rule, reviews), None
    tasks = {task: (own.classes, summary.classes) for task, own in store.model.tasks.items()}
    if subtype_model and subtype_model.pooling:
        if summary.foci and subtype_store is not None:
            subtype = subtype_store, summarise(subtype_store, subtype_model.pooling)
        with_subtype(summary, subtype_model, subtype and subtype[1])
        tasks[SUBTYPE] = subtype_model.classes, subtype[1].classes if subtype else {}
    about = {"slide": name, "status": summary.status, "reason": summary.reason}
    rows = [
        {**about, "task": task, "class": label, "called": False, **cells.get(label, {})}
        for task, (classes, cells) in tasks.items()
        for label in classes
    ]
    write_csv(paths["report"], rows, REPORT_COLUMNS)
    table = store.table()
    tiles = [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]
    write_csv(paths["tiles"], tiles, list(table))
    write_qupath(paths["qupath"], store, summary)
    written = ["report", "tiles", "qupath", "heatmap"]
    layers = draw_layers(store, summary) if store.surveyed else None
    if layers:
        write_heatmap(paths["heatmap"], store, summary, layers)
    else:
        write_no_heatmap(paths["heatmap"], summary)
    for kind in [kind for kind in EXPORTERS if kind in paths] if len(store) else ():
        EXPORTERS[kind](paths[kind], store, summary)
        written.append(kind)
    files = {kind: paths[kind] for kind in written}
    write_slide_page(paths["page"], name, store, summary, layers, rule, files, note, subtype)
    return [*written, "page"], {
        "row": summary.figures,
        "versions": store.attributes["versions"],
        "foci": [place.row for place in summary.places],
    }
