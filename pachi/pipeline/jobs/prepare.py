"""The prepare job: it clears away what no longer holds, and gets the network ready."""

from pathlib import Path

from pachi._plumbing.files import remove, remove_partials
from pachi.datasets.demo import write_demo
from pachi.datasets.fingerprint import UNREACHABLE
from pachi.models.engines.devices import require_gpu
from pachi.pipeline.embeddings import fetch_weights, pin_weights
from pachi.pipeline.freshness import SlideJob
from pachi.pipeline.plan import Batch, Plan
from pachi.store.layout import EXPORTS, REPORTS, store_attributes
from pachi.store.ownership import cohort_product


def _withdraw(plan: Plan, batch: Batch, job: SlideJob) -> bool:
    """Delete a slide's stale files. Returns whether the cohort's tables rest on any."""
    run, layout = plan.run, plan.run.layout
    receipt = run.receipt(job)
    outdated = plan.redo or not run.is_fresh(job, receipt)
    record, redo = store_attributes(layout.of("store", job.id)), plan.redo
    if away := job.fingerprint == UNREACHABLE:
        # Nothing of it can be made again now, so it is taken to be as it was last seen.
        job, redo = run.job(job.slide, record.get("fingerprint", UNREACHABLE), 0), False
    stale = ["store"] * redo
    if run.embeds:
        stale += ["embedding"] * (batch.classify and not (away and run.is_current(job, record)))
    elif outdated:
        stale += REPORTS
    if not run.embeds and (batch.classify or run.model.pooling):
        if redo or not run.is_current(job, record):
            stale += EXPORTS
        if not run.same_pixels(job, record.get("inputs", {})):
            stale.append("tile_store")
    run.product(job).remove(layout.of(kind, job.id) for kind in stale)
    remove(layout.of("receipt", job.id))
    return outdated and bool(receipt)


def clear_stale(plan: Plan) -> None:
    layout = plan.run.layout
    slides = [(batch, plan.jobs[place]) for batch in plan.batches for place in batch.slides]
    if sum(_withdraw(plan, batch, job) for batch, job in slides):
        tables = cohort_product(layout)
        tables.remove(tables.paths)
    remove(plan.scratch)
    for folder in (layout.root, *layout.slide_folders):
        remove_partials(folder)


def prepare_run(plan: Plan) -> None:
    run, settings = plan.run, plan.run.settings
    if any(batch.classify for batch in plan.batches):
        if settings.device == "cuda" and not plan.on_cluster:
            require_gpu()
        backbones = run.model.backbones
        if run.embeds:
            from pachi.pipeline.jobs.set_aside import set_aside_others

            backbones = fetch_weights(run, plan.redo)
            set_aside_others(run.with_backbones(backbones))
            pin_weights(run, backbones)
        # A model that brings its own weights is converted while its first slide is being tiled.
        if plan.on_cluster or run.model.pretrained_backbones:
            from pachi.models.engines.choice import prepare

            prepare(
                backbones, run.heads_folder, settings.compute(), plan.gpus > 0, run.keeps_features
            )
        if not settings.slides:
            write_demo(Path(plan.jobs[0].slide.path))
    clear_stale(plan)  # Last, so that a run that is refused costs no result.
