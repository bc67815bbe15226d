"""Deciding what a run does: the slides that are asked for and are not current, in batches.

Every run is planned afresh from what is on disk. So a new slide shifts no other slide's work, and
a run that was killed is simply planned again, without the slides that it finished.
"""

import logging
import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from pachi._plumbing.files import read_json, write_json
from pachi.config import Settings
from pachi.datasets.demo import DEMO_FINGERPRINT, demo_slide
from pachi.datasets.discovery import Slide, find_slides
from pachi.datasets.fingerprint import UNREACHABLE, Samples, identify, scan_of
from pachi.datasets.reviews import remember_scans
from pachi.errors import InputError, refuse
from pachi.models.engines.devices import gpu_count
from pachi.pipeline.embeddings import embedding_layout, embedding_run
from pachi.pipeline.freshness import RunConfig, SlideJob, classifying_run
from pachi.pipeline.plan import PLAN_FILE, Batch, Plan, last_number, next_number, save_plan
from pachi.pipeline.reviewed import with_reviews
from pachi.store.layout import Layout
from pachi.store.ownership import cohort_product, refuse_obstacles

log = logging.getLogger(__name__)

MAX_BATCH_SLIDES = 100
MAX_REPORT_BATCH_SLIDES = 500
BUDGET_GB_PER_BATCH = 10
LOCAL_WINDOW, CLUSTER_WINDOW = 3, 32


def _refuse_demo_over_a_cohort(layout: Layout) -> None:
    last = read_json(layout.runs / str(last_number(layout)) / PLAN_FILE)
    if slides := last.get("run", {}).get("settings", {}).get("slides"):
        raise InputError(
            f"No slides were named, and the demo would replace the tables in {layout.root}, which "
            f"are of {slides}. Pass slides={slides}, or run the demo with another results=."
        )


def _input_files(settings: Settings, slides: list[Slide]) -> Iterator[str]:
    yield from filter(None, (settings.slides, str(settings.model_folder), settings.weights))
    for slide in slides:
        yield from filter(None, (slide.path, *slide.parts, slide.roi))


class Planner:
    """Making one writes nothing. It raises InputError if the run could harm a user's file."""

    def __init__(
        self,
        settings: Settings,
        on_cluster: bool = False,
        reclassify: bool = False,
        rereport: Collection[str] | bool = False,
        number: int | None = None,
        embeds: bool = False,
    ) -> None:
        """``rereport`` is true for every slide, or holds the ids of some."""
        layout = embedding_layout(settings) if embeds else settings.layout
        gpus = 0 if settings.device == "cpu" else 1 if on_cluster else gpu_count()
        if on_cluster and gpus:
            settings = replace(settings, device="cuda")  # A job that asks for one needs it.
        run = (embedding_run if embeds else classifying_run)(
            settings, number or next_number(layout)
        )
        self._samples_file = layout.state / "samples.json"
        self._samples = Samples(read_json(self._samples_file))
        reviewed = with_reviews(run, self._find_jobs(run))
        jobs, self._scans = reviewed.jobs, reviewed.scans
        for why in reviewed.unused:
            log.warning("%s", why)
        window = settings.parallel_batches or (
            CLUSTER_WINDOW if on_cluster else LOCAL_WINDOW + 2 * gpus
        )
        batch_bytes = int((settings.tile_budget_gb or BUDGET_GB_PER_BATCH * window) * 1e9 / window)
        self.plan = Plan(run, jobs, [], window, batch_bytes, gpus, on_cluster, reclassify)
        self.receipts = {job.id: run.receipt(job) for job in jobs}
        forced = self.receipts if reclassify or rereport is True else rereport or ()
        # The place of each slide that is not current, and whether it must be classified.
        self.due = {
            job.id: (place, not run.model.pooling and (reclassify or not run.is_classified(job)))
            for place, job in enumerate(jobs)
            if job.id in forced
            or not run.is_reported(job, self.receipts[job.id])
            or not job.is_shown_by(self.receipts[job.id])
        }
        self._refuse_obstacles()
        # A small cohort is still cut finely enough to reach every GPU.
        share = math.ceil(sum(classify for _, classify in self.due.values()) / max(1, gpus))
        self._most = {True: min(MAX_BATCH_SLIDES, share), False: MAX_REPORT_BATCH_SLIDES}
        self._filling: dict[bool, tuple[int, int]] = {}  # A batch's number and bytes.
        self._batch_of: dict[str, int] = {}
        self._saved_batches: int | None = None

    def _job(self, run: RunConfig, slide: Slide) -> SlideJob:
        mark, size, content = identify(slide, self._samples)
        job = run.job(slide, mark, size)
        return replace(job, scan=scan_of(content) or run.receipt(job).get("scan", ""))

    def _find_jobs(self, run: RunConfig) -> list[SlideJob]:
        settings = run.settings
        if not settings.slides:
            _refuse_demo_over_a_cohort(run.layout)
            demo = run.job(demo_slide(settings.layout.state), DEMO_FINGERPRINT, 0)
            return [replace(demo, scan=DEMO_FINGERPRINT)]
        if settings.layout.root.exists() and settings.layout.root.samefile(settings.slides):
            raise InputError(f"results={settings.results} is the folder of slides. Name another.")
        slides = find_slides(Path(settings.slides), settings.columns)
        run.check_labels(slides)
        jobs = [self._job(run, slide) for slide in slides]
        # Links into a file system that is down must not turn a finished cohort into a failed one.
        if all(job.fingerprint == UNREACHABLE for job in jobs):
            lost = [f"{slide.path} cannot be reached. Is it a broken link?" for slide in slides]
            refuse(settings.slides, lost)
        return jobs

    def _refuse_obstacles(self) -> None:
        run, jobs = self.plan.run, self.plan.jobs
        products = [run.product(jobs[place]) for place, _ in self.due.values()]
        products.append(cohort_product(run.layout))
        refuse_obstacles(products, _input_files(run.settings, [job.slide for job in jobs]))

    @cached_property
    def tables_are_current(self) -> bool:
        run = self.plan.run
        return not self.due and cohort_product(run.layout).is_current(
            run.cohort_key(self.plan.jobs, list(self.receipts.values()))
        )

    def to_be_pooled(self) -> list[str]:
        """The due slides whose embeddings a slide-level model needs."""
        plan, run = self.plan, self.plan.run
        jobs = [plan.jobs[place] for place, _ in self.due.values()] if run.pooling_model else []
        return [j.id for j in jobs if run.subtype_model or plan.redo or not run.is_classified(j)]

    def request(self, slide_id: str) -> int:
        """Put a due slide in a batch, and return that batch's number."""
        if slide_id not in self._batch_of:
            plan, (place, classify) = self.plan, self.due[slide_id]
            needs = plan.estimated_tile_bytes(plan.jobs[place]) if classify else 0
            number, size = self._filling.get(classify, (None, 0))
            if (
                number is None
                or size + needs > plan.batch_bytes
                or len(plan.batches[number].slides) >= self._most[classify]
            ):
                number, size = len(plan.batches), 0
                plan.batches.append(Batch([], classify))
            plan.batches[number].slides.append(place)
            self._filling[classify], self._batch_of[slide_id] = (number, size + needs), number
        return self._batch_of[slide_id]

    def request_all(self) -> None:
        for slide_id in self.due:
            self.request(slide_id)

    def save(self) -> Plan:
        """A saved batch may start at any time, so later requests go into new ones."""
        if self._saved_batches is None:
            write_json(self._samples_file, self._samples.used)
            remember_scans(self.plan.run.layout.reviews, self._scans)
        if self._saved_batches != len(self.plan.batches):
            save_plan(self.plan)
            self._filling, self._saved_batches = {}, len(self.plan.batches)
        return self.plan
