"""The classify job: one model load for a batch, while children tile ahead and report behind."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain

from pachi._plumbing.files import remove
from pachi._plumbing.processes import in_background, usable_cores
from pachi._plumbing.progress import progress
from pachi.errors import JobError, StoreError
from pachi.models.description import read_description
from pachi.models.engines.choice import Engines, open_engines
from pachi.pipeline.embeddings import pinned
from pachi.pipeline.freshness import SlideJob
from pachi.pipeline.jobs.outcomes import DAMAGED_STORE, record_fault
from pachi.pipeline.jobs.report import report_slides, unreported
from pachi.pipeline.jobs.score import score_stores
from pachi.pipeline.jobs.tile import tile_ahead, tile_slides, tile_store
from pachi.pipeline.plan import Plan
from pachi.store.layout import is_whole, store_attributes

log = logging.getLogger(__name__)


def _classified(
    plan: Plan, batch: int, due: list[SlideJob], tiled: Iterable[list[SlideJob]], cores: int
) -> Iterator[SlideJob]:
    """Each of ``due``, once it is settled. ``tiled`` gives those that are ready, in rounds."""
    run, folder = plan.run, plan.tile_folder(batch)
    compute, left = run.settings.compute(cores), {job.id: job for job in due}
    with ExitStack() as stack:
        engines: Engines | None = None  # A batch without any tile loads no model.
        bar = stack.enter_context(progress("Embedding" if run.embeds else "Classifying", "tiles"))

        def opened() -> Engines:
            backbones = pinned(run) if run.embeds else run.model.backbones
            return stack.enter_context(
                open_engines(backbones, run.heads_folder, compute, run.keeps_features)
            )

        def classify(jobs: list[SlideJob]) -> Iterator[SlideJob]:
            nonlocal engines
            jobs = [job for job in jobs if is_whole(tile_store(folder, job))]
            tiles = sum(store_attributes(tile_store(folder, job))["tiles"] for job in jobs)
            if tiles and not engines:
                engines = opened()
            bar.total = (bar.total or 0) + tiles
            for job in score_stores(run, jobs, folder, engines, cores, bar):
                yield left.pop(job.id)

        if due and not plan.on_cluster:  # While the first slide is being tiled.
            engines = opened()
        for jobs in tiled:
            try:
                yield from classify(jobs)
            except StoreError as error:
                log.warning("%s Its slide is tiled again.", error)
            for job in (job for job in jobs if job.id in left):  # Or the tiler would wait for room.
                remove(tile_store(folder, job))
        # What is left has failed, met a fault, or had its store lost or damaged.
        for job in list(left.values()):
            if not run.is_settled(job):
                for _, fault in tile_slides(run, [job], folder, 1, cores):
                    if fault:
                        record_fault(run, job, fault)
            try:
                yield from classify([] if run.is_settled(job) else [job])
            except StoreError as error:
                log.warning("%s", error)
                record_fault(run, job, DAMAGED_STORE)
            if job.id in left:
                yield left.pop(job.id)


def classify_batch(plan: Plan, batch: int, threads: int) -> None:
    run, cores = plan.run, usable_cores(threads)
    if run.heads_folder and read_description(run.heads_folder).hash != run.model.hash:
        raise JobError(f"{run.heads_folder} has changed during the run. Run it again.")
    due = [job for job in plan.batch_jobs(batch) if not run.is_settled(job)]
    # The engine is most of a CPU's work, but a GPU waits for tiles.
    tilers = max(1, cores - 2 if plan.gpus else cores // 2)
    with in_background(lambda: tile_ahead(plan, batch, due, tilers, cores)) as tiled:
        classified = _classified(plan, batch, due, tiled, cores)
        if plan.on_cluster and not run.embeds:  # Reports have a job of their own, with no GPU.
            list(classified)
        else:
            ids = {job.id for job in due}
            settled = [job for job in unreported(plan, batch) if job.id not in ids]
            workers = max(1, min(cores // 3, len(due)))
            list(report_slides(run, chain(settled, classified), batch, workers, len(due) > 1))
    remove(plan.tile_folder(batch))
