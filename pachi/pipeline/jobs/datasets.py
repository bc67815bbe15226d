"""The jobs of a DatasetJob: fetching what it needs, and making its product."""

import logging
from pathlib import Path

from pachi.errors import InputError
from pachi.pipeline.dataset_job import DatasetJob

log = logging.getLogger(__name__)


def download_inputs(job: DatasetJob) -> None:
    from pachi.datasets.download import ARCHIVES, download
    from pachi.models.weights import find_weights

    if job.download:
        download(ARCHIVES[job.download], Path(getattr(job.settings, job.download)))
    for name in job.backbones:
        try:
            find_weights(name, job.given.compute().weights)
        except InputError:
            if not job.benchmark:  # A benchmark leaves that backbone's cells empty.
                raise


def make_product(job: DatasetJob, threads: int) -> None:
    """Snakemake reruns jobs for reasons of its own, which are not worth hours of training."""
    product, key = job.product, job.key()
    if product.is_current(key):
        log.info("%s is current.", product.paths[0])
        return
    job.check_data()
    product.claim()
    is_final = True
    if job.benchmark:
        from pachi.training.benchmarks.run import run_benchmark

        run_benchmark(job.benchmark, job.settings.training(threads))
    elif job.target == "patches":
        from pachi.pipeline.jobs.classify_patches import classify_patches

        classify_patches(job.settings, threads)
    elif job.settings.target:
        from pachi.pipeline.jobs.train_on_slides import awaits_slides, train_on_slides

        is_final = not awaits_slides(job.settings)
        train_on_slides(job.settings, threads)
    else:
        from pachi.training.train import train

        train(job.settings.training(threads))
    product.seal(key if is_final else None)
    log.info("Wrote %s.", product.paths[0])
