"""Where a results folder stands: done, waiting and failed."""

import csv
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from pachi.datasets.targets import training_labels
from pachi.errors import InputError, PachiError
from pachi.pipeline.freshness import RunConfig, SlideJob
from pachi.pipeline.lock import is_locked
from pachi.pipeline.plan import Plan, last_number, load_plan
from pachi.store.layout import Layout, store_attributes

LISTED = 50


@dataclass(frozen=True)
class SlideStatus:
    slide: str
    status: str  # As in cohort.csv, or `waiting`.
    reason: str


def _slide_status(run: RunConfig, job: SlideJob) -> SlideStatus:
    receipt = run.receipt(job)
    if run.is_reported(job, receipt) or (receipt.get("retry") and run.is_fresh(job, receipt)):
        return SlideStatus(job.slide.name, receipt["row"]["status"], receipt["row"]["reason"])
    if not run.is_classified(job):
        return SlideStatus(
            job.slide.name, "waiting", f"to be {'embedded' if run.embeds else 'classified'}"
        )
    record = store_attributes(run.layout.of("store", job.id))
    return SlideStatus(
        job.slide.name, record.get("status", "waiting"), record.get("reason", "to be reported")
    )


def _listed(slides: list[SlideStatus], limit: int | None) -> list[str]:
    lines = [f"  {s.slide}: {s.reason.removeprefix(f'{s.slide} ')}" for s in slides[:limit]]
    if len(slides) > len(lines):
        lines.append(f"  and {len(slides) - len(lines):,} more; `pachi status --all` lists them")
    return lines


def raise_for_failures(table: Path) -> None:
    """Fail while a slide in cohort.csv has."""
    with table.open(encoding="utf-8", newline="") as file:
        slides = [SlideStatus(r["slide"], r["status"], r["reason"]) for r in csv.DictReader(file)]
    if failed := [slide for slide in slides if slide.status == "failed"]:
        head = f"{len(failed):,} of {len(slides):,} slides failed. All the others are done."
        raise PachiError("\n".join([head, *_listed(failed, LISTED)]))


def describe(layout: Layout, everything: bool = False) -> str:
    """The slides of the last run, and of the last for each encoder, as they stand now."""
    encoders = sorted(path.name for path in layout.state.glob("embeddings/*"))
    layouts = [Layout(layout.root, encoder) for encoder in ("", *encoders)]
    if not (started := list(filter(last_number, layouts))):
        raise InputError(f"No run on slides has started in {layout.root}.")
    return "\n\n".join(_describe_run(own, everything) for own in started)


def _needed(plan: Plan) -> list[SlideJob]:
    """`train` works only on the slides that have a label, unless another target adds the rest."""
    settings = plan.run.settings
    if not settings.target:
        return plan.jobs
    labels = training_labels([job.slide for job in plan.jobs], settings.target, settings.labels)
    asked = {place for batch in plan.batches for place in batch.slides}
    return [job for place, job in enumerate(plan.jobs) if labels[place] or place in asked]


def _describe_run(layout: Layout, everything: bool) -> str:
    plan = load_plan(layout.runs / str(number := last_number(layout)))
    slides = [_slide_status(plan.run, job) for job in _needed(plan)]
    target = plan.run.settings.target
    counts = Counter(slide.status for slide in slides)
    done = len(slides) - counts["waiting"] - counts["failed"]
    lines = [
        *[f"Embedding with {layout.encoder}"] * bool(layout.encoder),
        f"{len(slides):,} slides: {done:,} done, {counts['waiting']:,} waiting, "
        f"{counts['failed']:,} failed",
        f"Of those done: {counts['ok']:,} ok, {counts['no_call']:,} no_call, "
        f"{counts['no_tissue']:,} no_tissue",
    ]
    if unlabelled := len(plan.jobs) - len(slides):
        lines.append(f"Training needs none of the {unlabelled:,} more that have no {target}.")
    has_tables = layout.encoder or target or layout.cohort_files["cohort"].exists()
    if is_locked(layout, "slides"):
        lines.append(f"A run is in progress. Its logs are in {layout.logs / str(number)}.")
    elif counts["waiting"] or not has_tables:
        lines.append("The last run stopped early, or did only some slides. Run it again to finish.")
    for status in ("failed", "no_call", "no_tissue", "waiting"):
        if chosen := [slide for slide in slides if slide.status == status]:
            lines += [
                f"{status}:",
                *_listed(
                    chosen, None if everything else LISTED // 5 if status == "waiting" else LISTED
                ),
            ]
    return "\n".join(lines)
