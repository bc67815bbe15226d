"""What each rule runs. A job imports only its own stage, since imports are most of a short job."""

import argparse
import json
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from pachi.config import Settings
from pachi.errors import PachiError, naming_disk_errors
from pachi.pipeline.dataset_job import DatasetJob
from pachi.pipeline.plan import load_plan


def _prepare(args: argparse.Namespace) -> None:
    from pachi.pipeline.jobs.prepare import prepare_run

    prepare_run(load_plan(args.run))


def _tile(args: argparse.Namespace) -> None:
    from pachi.pipeline.jobs.tile import tile_batch

    tile_batch(load_plan(args.run), args.batch, args.threads)


def _classify(args: argparse.Namespace) -> None:
    from pachi.pipeline.jobs.classify import classify_batch

    classify_batch(load_plan(args.run), args.batch, args.threads)


def _report(args: argparse.Namespace) -> None:
    from pachi.pipeline.jobs.report import report_batch

    report_batch(load_plan(args.run), args.batch, args.threads)


def _cohort(args: argparse.Namespace) -> None:
    from pachi.pipeline.jobs.cohort import write_cohort

    write_cohort(load_plan(args.run), args.after.parent.name if args.after else "")


def _check_failures(args: argparse.Namespace) -> None:
    from pachi.pipeline.status import raise_for_failures

    raise_for_failures(args.table)


def _download(args: argparse.Namespace) -> None:
    from pachi.pipeline.jobs.datasets import download_inputs

    download_inputs(DatasetJob(args.target, args.settings))


def _make(args: argparse.Namespace) -> None:
    from pachi.pipeline.jobs.datasets import make_product

    make_product(DatasetJob(args.target, args.settings), args.threads)


def _check_patches(args: argparse.Namespace) -> None:
    from pachi.pipeline.jobs.classify_patches import raise_for_failed_patches

    raise_for_failed_patches(args.settings)


JOBS: dict[str, Callable[[argparse.Namespace], None]] = {
    job.__name__[1:]: job
    for job in (
        *(_prepare, _tile, _classify, _report, _cohort, _check_failures),
        *(_download, _make, _check_patches),
    )
}


def set_up_process() -> None:
    """Call before numpy is imported: our workers fill the cores, so BLAS must not."""
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    logger = logging.getLogger("pachi")
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.handlers = [logging.StreamHandler()]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    options = {"batch": int, "threads": int, "target": str}
    for name, kind in (options | dict.fromkeys(("run", "after", "table"), Path)).items():
        parser.add_argument(f"--{name}", type=kind)
    parser.add_argument("--settings", type=lambda text: Settings(**json.loads(text)))
    args = parser.parse_args(arguments)
    set_up_process()
    try:
        with naming_disk_errors():
            JOBS[args.job](args)
    except PachiError as error:
        print(f"\npachi: {error}", file=sys.stderr)
        return 1
    return 0
