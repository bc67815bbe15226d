"""The Snakefile's one helper: what each rule waits for, and what it asks of the machine."""

import json
import math
import os
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import cached_property, wraps
from typing import IO, Any, TypeVar

from pachi._plumbing.sizes import TILE_BYTES
from pachi.config import PROJECT, load_settings
from pachi.errors import PachiError
from pachi.pipeline.errands import Errand
from pachi.pipeline.lock import hold_lock
from pachi.pipeline.plan import Plan, last_number, load_plan, make_plan, runs_folder, start

Method = TypeVar("Method", bound=Callable[..., Any])

CLUSTER_THREADS = {"tile": 8, "classify": 16, "feed": 4, "report": 4, "errand": 16}
# Several times what benchmarks/ measures, since a job that overruns is lost.
CORE_SECONDS_PER_TILE = {"tile": 0.1, "classify": 1.0, "feed": 0.04}
MEMORY_MB = {  # For the job, and for each thread.
    "tile": (500, 1500),
    "classify": (2500, 200),
    "feed": (6000, 200),
    "report": (500, 600),
    "errand": (6000, 600),
}


def _stops_cleanly(method: Method) -> Method:
    """Users' mistakes get their message, and none of Snakemake's traceback."""

    @wraps(method)
    def guarded(*args: Any) -> Any:
        try:
            return method(*args)
        except PachiError as error:
            print(f"\npachi: {error}\n", file=sys.stderr, flush=True)
            os._exit(1)  # Snakemake wraps even SystemExit, from an input function or a hook.

    return guarded  # type: ignore[return-value]


class Director:
    @_stops_cleanly
    def __init__(self, config: Mapping[str, Any], workflow: Any) -> None:
        self.settings = load_settings(config)
        self._workflow = workflow
        self._started = time.strftime("%Y%m%d%H%M%S")
        self._keys: dict[str, str] = {}
        self._locks: list[IO[str]] = []
        # As typed, so that odd characters in the working folder's name never reach the DAG.
        self.results = os.path.normpath(os.path.expanduser(config.get("results") or "results"))
        self.runs = f"{self.results}/.pachi/runs"
        self.errands = f"{self.results}/.pachi/errands"

    def _take_over_recovery(self) -> None:
        """Let the same command go on after a kill, with no --unlock or --rerun-incomplete.

        Our own lock ends with its process, and our files appear whole. This is called while the
        DAG is built, since Snakemake has no execution settings yet when it reads the Snakefile.
        """
        workflow = self._workflow
        workflow.dag_settings.force_incomplete = True
        workflow.persistence.lock = workflow.persistence.unlock = workflow.persistence.noop
        if workflow.execution_settings:
            workflow.execution_settings.keep_going = True

    @property
    def _on_cluster(self) -> bool:
        return bool(self._workflow.non_local_exec or self._workflow.remote_exec)

    @cached_property
    @_stops_cleanly
    def plan(self) -> Plan:
        layout = self.settings.layout
        if not self._workflow.is_main_process:
            return load_plan(runs_folder(layout) / str(last_number(layout)))
        self._take_over_recovery()
        plan = make_plan(self.settings, self._on_cluster, self._workflow.dag_settings.forceall)
        if plan.gpus and not plan.on_cluster:
            self._workflow.register_resource("local_gpus", plan.gpus)
        return plan

    @_stops_cleanly
    def start(self) -> None:
        """The `onstart` hook: the only place where the main process writes."""
        layout = self.settings.layout
        if "plan" in vars(self):
            self._locks.append(hold_lock(layout, "slides"))
            start(self.plan)
        for kind in self._keys:
            self._locks.append(hold_lock(layout, Errand(kind, self.settings).product.name))

    # What rules wait for.

    def marker(self, name: str) -> str:
        return f"{self.runs}/{self.plan.number}/{name}.done"

    def default_targets(self, wildcards: Any) -> list[str]:
        targets = [f"{self.errands}/patches-verdict.done"] if self.settings.patches else []
        if self.settings.slides or not self.settings.patches:
            targets.append(self.marker("verdict"))
        return targets

    def earlier_batch(self, wildcards: Any) -> list[str]:
        """The batch whose tiles must be gone before this one's are made."""
        earlier = int(wildcards.batch) - self.plan.window
        return [self.marker(f"classify-{earlier}")] if earlier >= 0 else []

    def predictions(self, wildcards: Any) -> str:
        classify = self.plan.batches[int(wildcards.batch)].classify
        return self.marker(f"classify-{wildcards.batch}" if classify else "prepare")

    def reports(self, wildcards: Any) -> list[str]:
        batches = range(len(self.plan.batches))
        return [self.marker("prepare"), *(self.marker(f"report-{batch}") for batch in batches)]

    @_stops_cleanly
    def _key(self, kind: str) -> str:
        if kind not in self._keys:
            self._take_over_recovery()
            self._keys[kind] = Errand(kind, self.settings).key()
        return self._keys[kind]

    def errand(self, kind: str) -> Callable[[Any], list[str]]:
        """The input of an errand's target: its receipt, if its product is current."""

        def inputs(wildcards: Any) -> list[str]:
            errand, key = Errand(kind, self.settings), self._key(kind)
            if errand.is_done(key) and not self._workflow.dag_settings.forceall:
                return [f"{self.errands}/{errand.receipt.name}"]
            # With the time in its name, no marker of an earlier run can stand in for this one's.
            return [f"{self.errands}/{kind}.{key}.{self._started}.done"]

        return inputs

    def dataset(self, wildcards: Any) -> list[str]:
        name = Errand(wildcards.kind, self.settings).download
        return [f"{self.results}/datasets/{name}"] if name else []

    # How they run.

    def job(self, wildcards: Any) -> list[str]:
        """Under conda, `python` is the job's own environment."""
        conda = any(
            method.name == "CONDA"
            for method in self._workflow.deployment_settings.deployment_method
        )
        return [
            "python" if conda else sys.executable,
            "-P",
            str(PROJECT / "workflow/scripts/job.py"),
        ]

    def run_folder(self, wildcards: Any) -> str:
        return str(self.plan.folder)

    def errand_settings(self, wildcards: Any) -> str:
        settings = replace(self.settings, device="cuda") if self._asks_for_gpu else self.settings
        return json.dumps(asdict(settings))

    # What they ask for.

    @property
    def _asks_for_gpu(self) -> bool:
        return self._on_cluster and self.settings.device != "cpu"

    def gpu(self, wildcards: Any) -> int | None:
        return 1 if self._asks_for_gpu and not self.settings.gres else None

    def gres(self, wildcards: Any) -> str | None:
        return self.settings.gres if self._asks_for_gpu else None

    def gpu_partition(self, wildcards: Any) -> str | None:
        return self.settings.gpu_partition if self._asks_for_gpu else None

    def local_gpus(self, wildcards: Any) -> int:
        return int(bool(self.plan.gpus) and not self._on_cluster)

    def _work(self, stage: str) -> str:
        """With a GPU, the classify job's cores only feed it."""
        return "feed" if stage == "classify" and self.plan.gpus else stage

    def threads(self, stage: str) -> Callable[[Any], int]:
        def count(wildcards: Any) -> int:
            if self._on_cluster:
                return CLUSTER_THREADS[self._work(stage)]
            cores = int(self._workflow.resource_settings.cores or 1)
            if stage == "errand" or not self.plan.gpus:
                return cores
            feeding = max(1, min(CLUSTER_THREADS["feed"], cores // (4 * self.plan.gpus)))
            return feeding if stage == "classify" else max(1, cores - feeding * self.plan.gpus)

        return count

    def memory_mb(self, stage: str) -> Callable[..., int]:
        def megabytes(wildcards: Any, threads: int, attempt: int) -> int:
            fixed, each = MEMORY_MB[self._work(stage)]
            if stage in ("tile", "report"):  # A process for each slide.
                threads = min(threads, len(self.plan.batches[int(wildcards.batch)].slides))
            return (fixed + each * threads) * attempt

        return megabytes

    def minutes(self, stage: str) -> Callable[..., int]:
        def runtime(wildcards: Any, threads: int, attempt: int) -> int:
            if stage == "errand":
                return 12 * 60 * attempt
            batch = int(wildcards.batch)
            tiles = self.plan.estimated_tile_bytes(batch) / TILE_BYTES
            seconds = tiles * CORE_SECONDS_PER_TILE.get(self._work(stage), 0)
            seconds += 10 * len(self.plan.batches[batch].slides)
            return (10 + math.ceil(seconds / threads / 60)) * attempt

        return runtime
