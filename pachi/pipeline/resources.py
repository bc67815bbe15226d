"""What each job asks of the machine or the cluster."""

import math
from collections.abc import Callable
from typing import Any

from pachi._plumbing.sizes import TILE_BYTES
from pachi.models.encoders import bare_name
from pachi.pipeline.invocation import Invocation
from pachi.pipeline.plan import Plan

# The stages are tile, classify and report, for a batch; and dataset, for a DatasetJob. With a GPU,
# the classify job's cores only feed it.
CLUSTER_THREADS = {"tile": 8, "classify": 16, "feed": 4, "report": 4, "dataset": 16}
# Several times what benchmarks/ measures, since a job that overruns is lost.
CORE_SECONDS_PER_TILE = {"tile": 0.1, "classify": 1.0, "feed": 0.04}
MEMORY_MB = {  # For the job, and for each thread.
    "tile": (500, 1500),
    "classify": (2500, 200),
    "feed": (6000, 200),
    "report": (500, 600),
    "dataset": (6000, 600),
}
# For the largest listed encoders, which have 1.1 billion weights.
ENCODER_MB, ENCODER_SLOWDOWN = 16_000, {"classify": 12, "feed": 3}


class Resources:
    def __init__(self, invocation: Invocation, plan: Callable[[], Plan]) -> None:
        self._invocation, self._plan = invocation, plan

    def _work(self, stage: str) -> str:
        return "feed" if stage == "classify" and self._plan().gpus else stage

    def _has_encoder(self) -> bool:
        return any(name != bare_name(name) for name in self._plan().run.model.backbones)

    def threads(self, stage: str) -> Callable[[Any], int]:
        def count(wildcards: Any) -> int:
            if self._invocation.on_cluster:
                return CLUSTER_THREADS[self._work(stage)]
            cores = self._invocation.cores
            if stage == "dataset" or not (gpus := self._plan().gpus):
                return cores
            return max(1, cores // gpus)

        return count

    def _gpu(self) -> dict[str, Any]:
        """Left out where no GPU is wanted: even None would override the user's defaults."""
        settings = self._invocation.settings
        if settings.device == "cpu":
            return {}

        def on_cluster(value: object) -> Callable[[Any], object]:
            return lambda wildcards: value if self._invocation.on_cluster else None

        request = {"gres": on_cluster(settings.gres)} if settings.gres else {"gpu": on_cluster(1)}
        return request | {"slurm_partition": on_cluster(settings.gpu_partition)}

    def of(self, stage: str) -> dict[str, Any]:
        """A rule's `resources`."""

        def megabytes(wildcards: Any, threads: int, attempt: int) -> int:
            fixed, each = MEMORY_MB[self._work(stage)]
            if stage == "classify" and self._has_encoder():
                fixed += ENCODER_MB
            if stage == "report" and self._plan().run.pooling_model:
                each *= 2  # It holds a slide's embeddings.
            if stage in ("tile", "report"):  # A process for each slide.
                threads = min(threads, len(self._plan().batches[int(wildcards.batch)].slides))
            return (fixed + each * threads) * attempt

        def minutes(wildcards: Any, threads: int, attempt: int) -> int:
            if stage == "dataset":
                return 12 * 60 * attempt
            jobs = self._plan().batch_jobs(int(wildcards.batch))
            tiles = sum(map(self._plan().estimated_tile_bytes, jobs)) / TILE_BYTES
            seconds = tiles * CORE_SECONDS_PER_TILE.get(self._work(stage), 0) + 10 * len(jobs)
            if stage == "classify" and self._has_encoder():
                seconds *= ENCODER_SLOWDOWN[self._work(stage)]
            return (10 + math.ceil(seconds / threads / 60)) * attempt

        def local_gpus(wildcards: Any) -> int:
            return int(bool(self._plan().gpus) and not self._invocation.on_cluster)

        asked: dict[str, Any] = {"mem_mb": megabytes, "runtime": minutes}
        if stage == "classify":
            asked["local_gpus"] = local_gpus
        return asked | (self._gpu() if stage in ("classify", "dataset") else {})
