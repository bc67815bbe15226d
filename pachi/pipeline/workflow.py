"""The Snakefile's one helper: what each rule waits for, and what it is given.

pachi judges what is current from the results folder alone, and tells Snakemake in the one way that
needs no `.snakemake`: work that is due starts from a stamp that is newer than every result. Files
that are current name the inputs that they were made from, as `ancient`, so nothing reruns.
"""

import json
import logging
import tempfile
import uuid
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Any

from snakemake.io import ancient, directory
from snakemake.logging import logger as snakemake_logger

from pachi._plumbing.files import write_text
from pachi.config import PROJECT
from pachi.pipeline.dataset_job import DatasetJob
from pachi.pipeline.invocation import Invocation, stops_cleanly
from pachi.pipeline.lock import busy, hold_lock, is_locked
from pachi.pipeline.plan import Plan, last_number, load_plan, next_number
from pachi.pipeline.planner import Planner
from pachi.pipeline.resources import Resources
from pachi.pipeline.targets import USES, refuse_unused
from pachi.store.layout import REPORTS, SLIDE_FILES, Layout
from pachi.store.ownership import cohort_product

# A larger cohort's files are made all the same, but enter the DAG only when something names them:
# Snakemake spends milliseconds on each slide, in every run.
MAX_LISTED_SLIDES = 1000
_ENDS = {suffix for _, suffix in SLIDE_FILES.values()}
DATASET_RULES = [target for target in USES if target not in ("slides", "patches")]


def _stamp_of(work: str) -> str:
    """Alone in its folder: Snakemake remembers what the folders that it has seen do not hold."""
    return f"stamps/{work}/stamp"


class _ToSnakemakeLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        snakemake_logger.warning(f"pachi: {record.getMessage()}")


class WorkflowPlan:
    """Methods that take ``wildcards`` are for Snakemake to call."""

    environment = str(PROJECT / "envs/pachi.yaml")

    def __init__(self, invocation: Invocation) -> None:
        self.invocation, self.settings = invocation, invocation.settings
        self.resources = Resources(invocation, lambda: self.plan)
        self._layout = layout = self.settings.layout
        self._locks: list[IO[str]] = []
        self._stamps: dict[str, list[str]] = {}
        self.number = next_number(layout) if invocation.is_main else last_number(layout)
        # The paths of the rules.
        self.paths = Layout(Path(invocation.results))
        self.run, self.logs = self.paths.runs / str(self.number), self.paths.logs / str(self.number)
        # A job of an earlier run that is still queued then finds no rule, and does no harm.
        self.batch_markers = self.paths.runs / f"{{run,{self.number}}}"
        self.batch_logs = self.paths.logs / "{run}"

    def _refuse_unused(self, target: str) -> None:
        """A setting need only be of use to one of the command's targets."""
        invocation, settings = self.invocation, self.settings
        targets = [target, *filter(invocation.asks_for, DATASET_RULES)]
        if target in ("slides", "patches") or invocation.asks_for("all"):
            targets += [name for name in ("slides", "patches") if getattr(settings, name)]
        refuse_unused(settings, list(dict.fromkeys(targets)))

    @cached_property
    def _spare_folder(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="pachi-")

    def _new_stamp(self, name: str) -> list[str]:
        """Its text is new too, since Snakemake compares checksums."""
        if not self.invocation.runs_jobs:
            write_text(stamp := Path(self._spare_folder.name) / name, uuid.uuid4().hex)
            return [str(stamp)]
        write_text(self._layout.state / name, uuid.uuid4().hex)
        return [str(self.paths.state / name)]

    def _made_from(self, name: str) -> list[str]:
        exists = (self._layout.state / name).is_file()
        return [ancient(str(self.paths.state / name))] if exists else []

    def job(self, wildcards: Any) -> list[str]:
        return self.invocation.job_command

    # Slides.

    @cached_property
    @stops_cleanly
    def _planner(self) -> Planner:
        invocation, layout = self.invocation, self._layout
        self._refuse_unused("slides")
        if invocation.runs_jobs and is_locked(layout, "slides"):
            raise busy(layout)
        named = [(f, f.name.removesuffix(end)) for f in invocation.forced_files for end in _ENDS]
        forced = {i for file, i in named if any(layout.of(k, i) == file for k in SLIDE_FILES)}
        planner = Planner(
            self.settings,
            invocation.on_cluster,
            reclassify=invocation.forces("prepare", "tile", "classify"),
            rereport=invocation.forces("report_slides", "slide_files") or forced,
            number=self.number,
        )
        if invocation.runs_jobs:
            self._locks.append(hold_lock(layout, "slides"))
            if last_number(layout) >= self.number:  # It began while this one was being planned.
                raise busy(layout)
            planner.save()
        if planner.plan.gpus and not invocation.on_cluster:
            invocation.limit("local_gpus", planner.plan.gpus)
        return planner

    @cached_property
    @stops_cleanly
    def plan(self) -> Plan:
        if self.invocation.is_main:
            return self._planner.plan
        return load_plan(self._layout.runs / str(self.number))

    def run_folder(self, wildcards: Any, output: Any) -> str:
        """Saves the plan, which is whole by the time that Snakemake asks for a job's params.

        Taking ``output`` keeps Snakemake from rerunning a job because this value has changed.
        """
        if self.invocation.runs_jobs:
            self._planner.save()
        return str(self.plan.run.folder)

    def pattern(self, kind: str, slide: str = "{slide}") -> str:
        """The path of a slide's file, as rules name it."""
        return str(self.paths.of(kind, slide))

    def output(self, kind: str) -> Any:
        pattern = self.pattern(kind)
        return directory(pattern) if pattern.endswith(".zarr") else pattern

    def slide_files(self, kind: str) -> Callable[[Any], list[str]]:
        """An input function for users' rules: that file of every slide, in the cohort's order."""
        return lambda wildcards: [
            str(self.invocation.prefixed.of(kind, job.id)) for job in self.plan.jobs
        ]

    def stamp(self, wildcards: Any) -> list[str]:
        if self.invocation.is_main and "slides" not in self._stamps:
            self._stamps["slides"] = self._new_stamp(_stamp_of("slides"))
        return self._stamps.get("slides", [])

    def _marker(self, name: str) -> str:
        return f"{self.run}/{name}.done"

    def earlier_batch(self, wildcards: Any) -> list[str]:
        """The batch whose tiles must be gone before this one's are made."""
        batches, window = self.plan.batches, self.plan.window
        earlier = (n for n in range(int(wildcards.batch) - 1, -1, -1) if batches[n].classify)
        return [self._marker(f"classify-{n}") for n in islice(earlier, window - 1, window)]

    def predictions(self, wildcards: Any) -> str:
        classify = self.plan.batches[int(wildcards.batch)].classify
        return self._marker(f"classify-{wildcards.batch}" if classify else "prepare")

    def batch_of_slide(self, wildcards: Any) -> list[str]:
        """A slide joins a batch only here, when something needs its files."""
        if not self.invocation.is_main:
            return []
        planner, slide = self._planner, wildcards.slide
        if slide in planner.due:
            return [self._marker(f"report-{planner.request(slide)}")]
        if slide not in planner.receipts:  # A missing input leaves the path to a user's own rule.
            return [f"(no slide of this cohort has the id {slide})"]
        made_by = planner.receipts[slide].get("made_by")
        return (
            self._made_from("runs/{run}/report-{batch}.done".format(**made_by)) if made_by else []
        )

    def all_batches(self, wildcards: Any) -> list[str]:
        if self.invocation.is_main:
            self._planner.request_all()
        batches = (self._marker(f"report-{batch}") for batch in range(len(self.plan.batches)))
        return [self._marker("prepare"), *batches]

    def all_reported(self, wildcards: Any) -> list[str]:
        if self.invocation.is_main and not self._planner.tables_are_current:
            return [self._marker("reported")]
        after = cohort_product(self._layout).record().get("after")
        return self._made_from(f"runs/{after}/reported.done")

    def default_targets(self, wildcards: Any) -> list[str]:
        targets = [self.dataset_marker("patches", "checked")] if self.settings.patches else []
        if self.settings.slides or not self.settings.patches:
            targets += [*self.all_reported(wildcards), f"{self.paths.state}/slides.checked"]
            if len(jobs := self.plan.jobs) <= MAX_LISTED_SLIDES:
                targets += [self.pattern(kind, job.id) for job in jobs for kind in REPORTS]
        return targets

    # Training, benchmarks and patches.

    def dataset_marker(self, target: str, step: str) -> str:
        return f"{self.paths.state}/jobs/{DatasetJob(target, self.settings).stem}.{step}"

    def dataset_log(self, target: str, step: str = "") -> str:
        return f"{self.paths.logs}/{DatasetJob(target, self.settings).stem}{step}.log"

    @stops_cleanly
    def _plan_dataset_job(self, job: DatasetJob) -> list[str]:
        invocation, stamp = self.invocation, _stamp_of(job.stem)
        self._refuse_unused(job.target)
        job.refuse_obstacles()
        rules = ["classify_patches"] if job.target == "patches" else [job.target]
        forced = invocation.forces(*rules, *["benchmark"] * bool(job.benchmark))
        forced |= not invocation.forced_files.isdisjoint(job.product.paths)
        current = job.product.is_current(job.key()) and not forced
        if invocation.runs_jobs:
            self._locks.append(hold_lock(self._layout, job.product.name.replace("/", ".")))
            for product in job.side_products:
                product.claim()
            if forced:
                job.product.expire()
        return self._made_from(stamp) if current else self._new_stamp(stamp)

    def dataset_target(self, wildcards: Any) -> str:
        return str(wildcards.job).partition(".")[0]

    def dataset_stamp(self, wildcards: Any) -> list[str]:
        job = DatasetJob(self.dataset_target(wildcards), self.settings)
        if self.invocation.is_main and job.target not in self._stamps:
            self._stamps[job.target] = self._plan_dataset_job(job)
        return self._stamps.get(job.target, [])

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
