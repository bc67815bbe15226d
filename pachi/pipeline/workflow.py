"""The Snakefile's one helper: what each rule waits for, and what it is given."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Any

from snakemake.io import directory
from snakemake.logging import logger as snakemake_logger

from pachi.config import PROJECT
from pachi.pipeline.dataset_job import DatasetJob
from pachi.pipeline.embeddings import embedding_layout
from pachi.pipeline.invocation import Invocation, stops_cleanly
from pachi.pipeline.lock import hold_lock
from pachi.pipeline.runs import SlideRun, Stamps
from pachi.pipeline.targets import USES, refuse_unused
from pachi.store.layout import REPORTS
from pachi.store.ownership import refuse_obstacles
from pachi.training.inputs import labelled_slides

# A larger cohort's files are made all the same, but enter the DAG only when something names them:
# Snakemake spends milliseconds on each slide, in every run.
MAX_LISTED_SLIDES = 1000
DATASET_RULES = [target for target in USES if target not in ("slides", "patches")]


class _ToSnakemakeLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        snakemake_logger.warning(f"pachi: {record.getMessage()}")


class WorkflowPlan:
    """Methods that take ``wildcards`` are for Snakemake to call."""

    def __init__(self, invocation: Invocation) -> None:
        self.invocation, self.settings = invocation, (settings := invocation.settings)
        name = "pachi-cuda12" if settings.cuda == 12 else "pachi"
        self.environment = str(PROJECT / f"envs/{name}.yaml")
        self.slides = SlideRun(invocation, settings.layout, lambda: self._refuse_unused("slides"))
        self.embed = SlideRun(invocation, embedding_layout(settings), self._refuse_unused_by_embed)
        self.paths, self.resources = self.slides.paths, self.slides.resources
        self._stamps = Stamps(invocation, settings.layout)
        self._locks: list[IO[str]] = []
        self._planned: dict[str, list[str]] = {}
        invocation.before_deleting(self._delete_undeclared)

    @stops_cleanly
    def _delete_undeclared(self, outputs: set[Path], dry: bool) -> None:
        """Snakemake would delete files that a user edited, and leave those that no rule names."""
        products = [p for run in (self.slides, self.embed) for p in run.products_among(outputs)]
        if products:
            refuse_obstacles(products)
        for product in products:
            # It leaves any folder that is not empty, too.
            paths = [p for p in product.paths if p.is_dir() or (p.exists() and p not in outputs)]
            for path in paths:
                snakemake_logger.info(f"{'Would delete' if dry else 'Deleting'} {path}")
            product.remove([] if dry else paths)

    def stop_with_summary(self) -> None:
        """If every failed job gave its reason, end with those, and not with Snakemake's error."""
        reasons = []
        for logs in self.invocation.failed_logs:
            text = "".join(log.read_text(errors="replace") for log in logs if log.is_file())
            _, found, reason = text.rpartition("\npachi: ")
            if not found:
                return
            reasons.append(f"\npachi: {reason.strip()}")
        if reasons:
            raise SystemExit("\n".join(sorted(set(reasons))))

    def _refuse_unused(self, target: str) -> None:
        """A setting need only be of use to one of the command's targets."""
        invocation, settings = self.invocation, self.settings
        targets = [target, *filter(invocation.asks_for, DATASET_RULES)]
        if target in ("slides", "patches") or invocation.asks_for("all"):
            targets += [name for name in ("slides", "patches") if getattr(settings, name)]
        refuse_unused(settings, list(dict.fromkeys(targets)))

    def _refuse_unused_by_embed(self) -> None:
        """Where a slide-level model needs the embeddings, its own target is checked."""
        is_needed = self.settings.model or self.settings.target
        if self.invocation.asks_for("embed") or not is_needed:
            self._refuse_unused("embed")

    def job(self, wildcards: Any) -> list[str]:
        return self.invocation.job_command

    # Slides.

    def pattern(self, kind: str, slide: str = "{slide}") -> str:
        """The path of a slide's file, as rules name it."""
        return str(self.paths.of(kind, slide))

    def output(self, kind: str) -> Any:
        pattern = self.pattern(kind)
        return directory(pattern) if pattern.endswith(".zarr") else pattern

    def slide_files(self, kind: str) -> Callable[[Any], list[str]]:
        """An input function for users' rules: that file of every slide, in the cohort's order."""
        run = self.embed if kind == "embedding" else self.slides
        layout = replace(run.paths, root=self.invocation.prefixed.root)
        return lambda wildcards: [str(layout.of(kind, job.id)) for job in run.plan.jobs]

    def embeddings_for_model(self, wildcards: Any) -> list[str]:
        """What a slide-level model waits for."""
        due = self.slides.planner.to_be_pooled() if self.invocation.is_main else []
        return self.embed.batches_of(due) if due else []

    def default_targets(self, wildcards: Any) -> list[str]:
        targets = [self.dataset_marker("patches", "checked")] if self.settings.patches else []
        if self.settings.slides or not self.settings.patches:
            targets += [*self.slides.all_reported(wildcards), f"{self.paths.state}/slides.checked"]
            if len(jobs := self.slides.plan.jobs) <= MAX_LISTED_SLIDES:
                targets += [self.pattern(kind, job.id) for job in jobs for kind in REPORTS]
        return targets

    # Training, benchmarks and patches.

    def dataset_marker(self, target: str, step: str) -> str:
        return f"{self.paths.state}/jobs/{DatasetJob(target, self.settings).stem}.{step}"

    def dataset_log(self, target: str, step: str = "") -> str:
        return f"{self.paths.logs}/{DatasetJob(target, self.settings).stem}{step}.log"

    @stops_cleanly
    def _plan_dataset_job(self, job: DatasetJob) -> list[str]:
        invocation, stamp = self.invocation, Stamps.name_of(job.stem)
        self._refuse_unused(job.target)
        job.refuse_obstacles()
        rules = ["classify_patches"] if job.target == "patches" else [job.target]
        forced = invocation.forces(*rules, *["benchmark"] * bool(job.benchmark))
        forced |= not invocation.forced_files.isdisjoint(job.product.paths)
        current = job.product.is_current(job.key()) and not forced
        if not current:
            job.check_data()
        if invocation.runs_jobs:
            job.clear_leftovers()
            self._locks.append(hold_lock(self.settings.layout, job.product.name.replace("/", ".")))
            for product in job.side_products:
                product.claim()
            if forced:
                job.product.expire()
        if current:
            return self._stamps.made_from(stamp)
        return [*self._stamps.new(stamp), *self._slides_for_training(job)]

    def _slides_for_training(self, job: DatasetJob) -> list[str]:
        """A slide-level model waits for its labelled slides' embeddings, and perhaps their foci."""
        if not job.settings.target:
            return []
        ids = [slide.id for slide in labelled_slides(job.settings.training())]
        runs = [self.embed, self.slides] if job.settings.tumour_only else [self.embed]
        return [marker for run in runs for marker in run.batches_of(ids)]

    def dataset_target(self, wildcards: Any) -> str:
        return str(wildcards.job).partition(".")[0]

    def dataset_stamp(self, wildcards: Any) -> list[str]:
        job = DatasetJob(self.dataset_target(wildcards), self.settings)
        if self.invocation.is_main and job.target not in self._planned:
            self._planned[job.target] = self._plan_dataset_job(job)
        return self._planned.get(job.target, [])

    def dataset_settings(self, wildcards: Any, output: Any) -> str:
        """Takes ``output`` for the same reason as ``run_folder``."""
        needs_gpu = self.invocation.on_cluster and self.settings.device != "cpu"
        settings = replace(self.settings, device="cuda") if needs_gpu else self.settings
        return json.dumps(asdict(settings))


_PLANS: dict[Any, WorkflowPlan] = {}  # By the `rules` of each module.


@stops_cleanly
def plan_workflow(config: Mapping[str, Any], workflow: Any, rules: Any) -> WorkflowPlan:
    """Each `use rule` of a module reads the Snakefile again, and must get the same plan."""
    logger = logging.getLogger("pachi")
    logger.handlers, logger.propagate = [_ToSnakemakeLog()], False
    if rules not in _PLANS:
        _PLANS[rules] = WorkflowPlan(Invocation(config, workflow, rules))
    return _PLANS[rules]
