"""A run over the cohort's slides, to classify them or to embed them, as its rules see it.

pachi judges what is current from the results folder alone, and tells Snakemake in the one way that
needs no `.snakemake`: work that is due starts from a stamp that is newer than every result. Files
that are current name the inputs that they were made from, as `ancient`, so nothing reruns.
"""

import tempfile
import uuid
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Any

from snakemake.io import ancient

from pachi._plumbing.files import write_text
from pachi.pipeline.invocation import Invocation, stops_cleanly
from pachi.pipeline.lock import busy, hold_lock, is_locked
from pachi.pipeline.plan import Plan, last_number, load_plan, next_number
from pachi.pipeline.planner import Planner
from pachi.pipeline.resources import Resources
from pachi.store.layout import Layout
from pachi.store.ownership import Product, cohort_product


@cache
def _spare_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="pachi-")


class Stamps:
    """The files in a layout's state that rules wait for."""

    def __init__(self, invocation: Invocation, layout: Layout) -> None:
        self._invocation, self._state = invocation, layout.state
        self.paths = replace(layout, root=Path(invocation.results))  # As the rules spell them.

    @staticmethod
    def name_of(work: str) -> str:
        """Alone in its folder: Snakemake remembers what the folders that it has seen lack."""
        return f"stamps/{work}/stamp"

    def new(self, name: str) -> list[str]:
        """Its text is new too, since Snakemake compares checksums."""
        if not self._invocation.runs_jobs:
            write_text(stamp := Path(_spare_folder().name) / name, uuid.uuid4().hex)
            return [str(stamp)]
        write_text(self._state / name, uuid.uuid4().hex)
        return [str(self.paths.state / name)]

    def made_from(self, name: str) -> list[str]:
        exists = (self._state / name).is_file()
        return [ancient(str(self.paths.state / name))] if exists else []


class SlideRun:
    """Methods that take ``wildcards`` are for Snakemake to call."""

    def __init__(self, invocation: Invocation, layout: Layout, check: Callable[[], None]) -> None:
        """``check`` raises InputError if the settings do not suit the run."""
        self._invocation, self._layout, self._check = invocation, layout, check
        self._stamps = Stamps(invocation, layout)
        self._lock: IO[str] | None = None
        self.resources = Resources(invocation, lambda: self.plan)
        self.number = next_number(layout) if invocation.is_main else last_number(layout)
        # The paths of the rules.
        self.paths = self._stamps.paths
        self.run, self.logs = self.paths.runs / str(self.number), self.paths.logs / str(self.number)
        # A job of an earlier run that is still queued then finds no rule, and does no harm.
        self.batch_markers = self.paths.runs / f"{{run,{self.number}}}"
        self.batch_logs = self.paths.logs / "{run}"

    def _forced(self) -> tuple[bool, set[str] | bool]:
        """Whether every slide is redone, and for which the reports are."""
        invocation = self._invocation
        named = {i for file in invocation.forced_files if (i := self._layout.slide_id_of(file))}
        if self._layout.encoder:
            return invocation.forces("prepare_embed", "tile_for_embed", "embed_slides"), named
        again = invocation.forces("report_slides", "slide_files") or named
        return invocation.forces("prepare", "tile", "classify"), again

    @cached_property
    @stops_cleanly
    def planner(self) -> Planner:
        invocation, layout = self._invocation, self._layout
        self._check()
        if invocation.runs_jobs and is_locked(layout, "slides"):
            raise busy(layout)
        planner = Planner(
            invocation.settings,
            invocation.on_cluster,
            *self._forced(),
            number=self.number,
            embeds=bool(layout.encoder),
        )
        if invocation.runs_jobs:
            self._lock = hold_lock(layout, "slides")
            if last_number(layout) >= self.number:  # It began while this one was being planned.
                raise busy(layout)
            planner.save()
        if planner.plan.gpus and not invocation.on_cluster:
            invocation.limit("local_gpus", planner.plan.gpus)
        return planner

    @cached_property
    @stops_cleanly
    def plan(self) -> Plan:
        if self._invocation.is_main:
            return self.planner.plan
        return load_plan(self._layout.runs / str(self.number))

    @stops_cleanly
    def folder(self, wildcards: Any, output: Any) -> str:
        """Saves the plan, which is whole by the time that Snakemake asks for a job's params.

        Taking ``output`` keeps Snakemake from rerunning a job because this value has changed.
        """
        if self._invocation.runs_jobs:
            self.planner.save()
        return str(self.plan.run.folder)

    @cached_property
    @stops_cleanly
    def _stamp(self) -> list[str]:
        return self._stamps.new(Stamps.name_of("slides")) if self._invocation.is_main else []

    def stamp(self, wildcards: Any) -> list[str]:
        return self._stamp

    def products_among(self, outputs: set[Path]) -> list[Product]:
        """Those that ``outputs`` are a part of. The cohort's tables stand for every slide."""
        if "planner" not in vars(self):  # No job of this run is in the DAG.
            return []
        run, tables = self.plan.run, cohort_product(self._layout)
        if is_locked(self._layout, "slides"):
            raise busy(self._layout)
        slides = list(map(run.product, self.plan.jobs))
        if outputs.isdisjoint(tables.paths):
            return [product for product in slides if not outputs.isdisjoint(product.paths)]
        return [tables, *slides]

    def _marker(self, name: str) -> str:
        return f"{self.run}/{name}.done"

    def earlier_batch(self, wildcards: Any) -> list[str]:
        """The batch whose tiles must be gone before this one's are made."""
        batches, window = self.plan.batches, self.plan.window
        earlier = (n for n in range(int(wildcards.batch) - 1, -1, -1) if batches[n].classify)
        stage = "report" if self._layout.encoder else "classify"
        return [self._marker(f"{stage}-{n}") for n in islice(earlier, window - 1, window)]

    def tiles(self, wildcards: Any) -> list[str]:
        """On one machine, a job tiles its own batch. On a cluster, that would hold up a GPU."""
        if self.plan.on_cluster and self.plan.batches[int(wildcards.batch)].classify:
            return [self._marker(f"tile-{wildcards.batch}")]
        return [self._marker("prepare"), *self._stamp, *map(ancient, self.earlier_batch(wildcards))]

    def predictions(self, wildcards: Any) -> str:
        classify = self.plan.batches[int(wildcards.batch)].classify
        return self._marker(f"classify-{wildcards.batch}" if classify else "prepare")

    def batches_of(self, slide_ids: Iterable[str]) -> list[str]:
        """What to wait for until those slides are current."""
        planner = self.planner
        batches = sorted({planner.request(slide) for slide in slide_ids if slide in planner.due})
        return [self._marker(f"report-{batch}") for batch in batches]

    def batch_of_slide(self, wildcards: Any) -> list[str]:
        """A slide joins a batch only here, when something needs its files."""
        if not self._invocation.is_main:
            return []
        planner, slide = self.planner, wildcards.slide
        if slide in planner.due:
            return self.batches_of([slide])
        if slide not in planner.receipts:  # A missing input leaves the path to a user's own rule.
            return [f"(no slide of this cohort has the id {slide})"]
        if made_by := planner.receipts[slide].get("made_by"):
            return self._stamps.made_from("runs/{run}/report-{batch}.done".format(**made_by))
        return []

    def all_batches(self, wildcards: Any) -> list[str]:
        if self._invocation.is_main:
            self.planner.request_all()
        batches = (self._marker(f"report-{batch}") for batch in range(len(self.plan.batches)))
        return [self._marker("prepare"), *batches]

    def all_reported(self, wildcards: Any) -> list[str]:
        if self._invocation.is_main and not self.planner.tables_are_current:
            return [self._marker("reported")]
        after = cohort_product(self._layout).record().get("after")
        return self._stamps.made_from(f"runs/{after}/reported.done")
