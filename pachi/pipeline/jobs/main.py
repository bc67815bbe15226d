"""What each rule runs. A job imports only its own stage, since imports are most of a short job."""

import argparse
import json
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from pachi.config import Settings
from pachi.errors import InputError, PachiError
from pachi.pipeline.errands import Errand
from pachi.pipeline.plan import load_plan


def _prepare(args: argparse.Namespace) -> None:
    from pachi.datasets.demo import write_demo

    plan = load_plan(args.run)
    settings = plan.run.settings
    if not any(batch.classify for batch in plan.batches):
        return
    from pachi.models.engines.choice import prepare

    if not settings.slides:
        write_demo(Path(plan.work[0].slide.path))
    prepare(plan.run.model.backbones, settings.model_folder, settings.compute())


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

    write_cohort(load_plan(args.run))


def _verdict(args: argparse.Namespace) -> None:
    from pachi.pipeline.status import raise_for_failures

    raise_for_failures(load_plan(args.run))


def _download(args: argparse.Namespace) -> None:
    from pachi.datasets.download import ARCHIVES, download

    download(ARCHIVES[args.folder.name], args.folder)


def _fetch(args: argparse.Namespace) -> None:
    from pachi.models.weights import find_weights

    errand = Errand(args.kind, args.settings)
    for name in errand.backbones:
        try:
            find_weights(name, Path(errand.given.weights) if errand.given.weights else None)
        except InputError:
            if not errand.benchmark:  # A benchmark leaves that backbone's cells empty.
                raise


def _errand(args: argparse.Namespace) -> None:
    errand = Errand(args.kind, args.settings)
    errand.record(None)
    if errand.benchmark:
        from pachi.training.benchmarks.run import run_benchmark

        run_benchmark(errand.benchmark, errand.settings.training(args.threads))
    elif errand.kind == "patches":
        from pachi.pipeline.jobs.classify_patches import classify_patches

        classify_patches(errand.settings, args.threads)
    else:
        from pachi.training.train import train

        train(errand.settings.training(args.threads))
    errand.record(args.key)
    logging.getLogger(__name__).info("Wrote %s.", errand.product)


def _patches_verdict(args: argparse.Namespace) -> None:
    from pachi.pipeline.jobs.classify_patches import raise_for_failed_patches

    raise_for_failed_patches(args.settings)


JOBS: dict[str, Callable[[argparse.Namespace], None]] = {
    job.__name__[1:]: job
    for job in (
        _prepare,
        _tile,
        _classify,
        _report,
        _cohort,
        _verdict,
        _download,
        _fetch,
        _errand,
        _patches_verdict,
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
    for name, kind in {
        "run": Path,
        "batch": int,
        "threads": int,
        "folder": Path,
        "kind": str,
        "key": str,
    }.items():
        parser.add_argument(f"--{name}", type=kind)
    parser.add_argument("--settings", type=lambda text: Settings(**json.loads(text)))
    args = parser.parse_args(arguments)
    set_up_process()
    try:
        JOBS[args.job](args)
    except PachiError as error:
        print(f"\npachi: {error}", file=sys.stderr)
        return 1
    return 0
