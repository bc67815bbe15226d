"""Ways of running the workflow, and of reading what it wrote."""

import csv
import subprocess
import sys
from ctypes.util import find_library
from pathlib import Path

import pytest

from pachi.config import load_settings
from pachi.pipeline.jobs.classify import classify_batch
from pachi.pipeline.jobs.cohort import write_cohort
from pachi.pipeline.jobs.prepare import clear_stale, prepare_run
from pachi.pipeline.jobs.report import report_batch
from pachi.pipeline.planner import Planner

ROOT = Path(__file__).parents[1]
DATA = ROOT.parent / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason=f"the public data is not in {DATA}")
# tiatoolbox needs these of the system, and nothing else here does.
HAS_TIATOOLBOX = all(map(find_library, ("GL", "gthread-2.0", "openjp2")))
needs_tiatoolbox = pytest.mark.skipif(
    not HAS_TIATOOLBOX, reason="libGL, GLib or OpenJPEG is absent"
)


def settings_of(**config):
    return load_settings({k: str(v) if isinstance(v, Path) else v for k, v in config.items()})


def started(on_cluster=False, embeds=False, **config):
    planner = Planner(settings_of(**config), on_cluster, embeds=embeds)
    planner.request_all()
    (prepare_run if embeds else clear_stale)(plan := planner.save())
    return plan


def _work_through(plan):
    """The workflow's jobs, in this process."""
    for number, batch in enumerate(plan.batches):
        if batch.classify:
            classify_batch(plan, number, 2)
        report_batch(plan, number, 2)
    write_cohort(plan)
    return plan


def finish(plan):
    return cohort(_work_through(plan).run.layout.root)


def embed(**config):
    return _work_through(started(embeds=True, **config))


def run(**config):
    plan = started(**config)
    if plan.run.pooling_model:
        embed(**config)
    return finish(plan)


def read_csv(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def cohort(results):
    return {row["slide"]: row for row in read_csv(results / "cohort.csv")}


def snakemake_command(*arguments, **config):
    command = [
        sys.executable,
        "-m",
        "snakemake",
        *arguments,
        "-s",
        ROOT / "Snakefile",
        "--cores",
        "16",
    ]
    return [*map(str, command), "--config", *(f"{name}={value}" for name, value in config.items())]


def execute(command, **options):
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(list(map(str, command)), **merged, **options)


def snakemake(folder, *arguments, **config):
    return execute(snakemake_command(*arguments, **config), cwd=folder)


def snapshot(results):
    """When each result file was last written."""
    files = (path for path in results.rglob("*") if path.is_file())
    return {
        str(path.relative_to(results)): path.stat().st_mtime_ns
        for path in files
        if not {".pachi", "logs"} & set(path.relative_to(results).parts)
    }


def options_of(threads=None, **config):
    return settings_of(**config).training(threads)
