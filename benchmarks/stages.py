"""pachi alone: very large slides, very many slides, and each interface."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import httpx
import numpy as np
from common import CORES, ROOT, count_tiles, row, seconds_of, snakemake, timed
from inputs import Bench
from tqdm import tqdm

import pachi
from pachi._plumbing.files import folder_bytes, read_json, write_json
from pachi._plumbing.pixels import Array
from pachi.datasets.images import at_scale, cut_tiles
from pachi.models.description import Description
from pachi.models.engines.base import Engine, tiles_in
from pachi.models.engines.choice import Engines
from pachi.pipeline.freshness import SlideJob
from pachi.pipeline.jobs.cohort import write_cohort
from pachi.pipeline.jobs.report import report_slide
from pachi.pipeline.jobs.score import score_stores
from pachi.pipeline.jobs.tile import tile_store
from pachi.pipeline.plan import Plan
from pachi.store.layout import store_attributes

JOB = [sys.executable, ROOT / "workflow/scripts/job.py"]
OWN_WORKFLOW = f"""
include: "{ROOT}/workflow/Snakefile"

rule own:
    input: PACHI.slide_files("report")
"""


class _NoOp:
    """An engine that costs nothing. Its answers vary, so that reports have their usual work."""

    name = "no-op"

    def __init__(self, model: Description) -> None:
        self._classes = [len(task.classes) for task in model.tasks.values()]

    def run(self, batches: Iterable[Array], maps: bool = False) -> Iterator[dict[str, Array]]:
        rng = np.random.default_rng(0)
        for rows in (len(batch) * tiles_in(batch.shape[2]) for batch in batches):
            parts = [rng.dirichlet(np.ones(classes), rows) for classes in self._classes]
            yield {
                "probabilities": np.hstack(parts).astype(np.float32),
                "evidence": rng.random((rows, self._classes[0], 4, 4), np.float32),
            }


def _classify(plan: Plan, jobs: list[SlideJob]) -> None:
    views: list[Engine] = list(map(_NoOp, plan.run.model.views))
    engines, bar = Engines(views, views[0]), tqdm(disable=True)
    list(score_stores(plan.run, jobs, plan.tile_folder(0), engines, CORES, bar))


def large_slides(bench: Bench) -> None:
    row("What", "Tiles", "Seconds", "Figure")
    slides = {
        "Tiling 100,000 x 80,000 without a pyramid": bench.giant(
            "flat", 100_000, 80_000, False, 0.5
        ),
        "Tiling a tenth of that, with a pyramid": bench.giant("tenth", 31_623, 25_298, True, 0.85),
        "Tiling 100,000 x 80,000 with a pyramid": bench.giant("giant", 100_000, 80_000, True, 0.85),
    }
    for name, path in slides.items():
        plan = bench.plan(path)
        job = timed(
            [*JOB, "tile", "--run", plan.run.folder, "--batch", 0, "--threads", CORES], bench.work
        )
        tiles = store_attributes(next(plan.tile_folder(0).iterdir()))["tiles"]
        row(name, tiles, f"{job.seconds:.1f}", f"{job.peak_gb:.2f} GB")
    folder, (job,) = plan.tile_folder(0), plan.jobs
    batch = [replace(job, slide=replace(job.slide, name=f"copy-{n}")) for n in range(5)]
    for copy in batch:
        shutil.copytree(tile_store(folder, job), tile_store(folder, copy))
    seconds = seconds_of(lambda: _classify(plan, [job, *batch]))
    for copy in batch:
        shutil.rmtree(plan.run.settings.layout.of("store", copy.id))
    row(
        "Classifying six such warm stores with a no-op model",
        6 * tiles,
        f"{seconds:.2f}",
        f"{6 * tiles / seconds:,.0f} tiles/s",
    )
    seconds = seconds_of(lambda: report_slide(plan.run, plan.jobs[0]))
    row(
        "Its reports",
        tiles,
        f"{seconds:.2f}",
        f"{folder_bytes(bench.work / 'results') / 1e6:.0f} MB of results",
    )


def viewer(bench: Bench) -> None:
    """Pictures at random places, through the server, from a slide that is in the page cache."""
    row("100,000 x 80,000", "Median ms", "95th percentile", "Slowest")
    plan = bench.plan(bench.giant("giant", 100_000, 80_000, True, 0.85))
    timed([*JOB, "tile", "--run", plan.run.folder, "--batch", 0, "--threads", CORES], bench.work)
    _classify(plan, plan.jobs)
    command = [sys.executable, "-m", "pachi", "view", plan.run.settings.results]
    rng = np.random.default_rng(0)
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
        httpx.Client(trust_env=False, timeout=60) as client,
    ):
        address = f"{server.stdout.readline().split()[1].removesuffix('index.html')}view/giant"
        seconds = seconds_of(lambda: client.get(f"{address}.html").raise_for_status())
        row("Its page", f"{1000 * seconds:.0f}", "", "")
        for halvings in range(8):
            places = rng.uniform(0.2, 0.8, (40, 2)) * (100_000, 80_000) // (256 << halvings)
            urls = [f"{address}/{halvings}/{x:.0f}/{y:.0f}.jpg" for x, y in places]
            times = [1000 * seconds_of(lambda u=u: client.get(u).raise_for_status()) for u in urls]
            row(f"At 1/{2**halvings}", *(f"{ms:.0f}" for ms in np.percentile(times, [50, 95, 100])))
        server.kill()


def many_slides(bench: Bench) -> None:
    row("What", "Seconds", "Figure")
    slides, config = bench.tiny_slides(200), {"results": bench.fresh(), "tile_budget_gb": 0.1}
    first = snakemake(bench.work, slides=slides, **config)
    row(
        "200 slides of 4 tiles, in a 0.1 GB tile budget",
        f"{first.seconds:.0f}",
        f"{first.seconds / 200:.2f} s a slide",
    )

    def written() -> dict[Path, int]:
        return {
            path: path.stat().st_mtime_ns
            for path in config["results"].glob("[!.l]*/**/*")
            if path.is_file()
        }

    before = written()
    os.link(bench.work / "tiny.svs", slides / "new.svs")
    added = snakemake(bench.work, slides=slides, **config)
    changed = len(before.items() - written().items())
    row(
        "One more slide",
        f"{added.seconds:.1f}",
        f"{changed} of the others' {len(before):,} files changed",
    )
    row(
        "A rerun with nothing to do",
        f"{snakemake(bench.work, slides=slides, **config).seconds:.1f}",
        "",
    )


def dry_runs(bench: Bench) -> None:
    row("What", "Seconds", "Figure")
    snakemake(bench.work, slides=bench.tiny_slides(1), results=bench.fresh())
    receipt = read_json(next(bench.work.glob("results/.pachi/receipts/*")))
    slides = bench.tiny_slides(10_000)
    for what, extra in (
        ("", {}),
        (
            ", in 1,000 batches",
            {"tile_budget_gb": 95e-9 * (bench.work / "tiny.svs").stat().st_size},
        ),
    ):
        dry = snakemake(bench.work, "--dry-run", slides=slides, results=bench.fresh(), **extra)
        row(f"A dry run of 10,000 slides{what}", f"{dry.seconds:.1f}", f"{dry.peak_gb:.2f} GB")
    (own := bench.work / "own.smk").write_text(OWN_WORKFLOW)
    command = [sys.executable, "-m", "snakemake", "--dry-run", "-s", own, "--cores", 16]
    dry = timed([*command, "--config", f"slides={slides}", f"results={bench.fresh()}"], bench.work)
    row("The same, under a rule on every report", f"{dry.seconds:.1f}", f"{dry.peak_gb:.2f} GB")
    plan = bench.plan(slides)
    for job in plan.jobs:
        write_json(plan.run.settings.layout.of("receipt", job.id), receipt)
    seconds = seconds_of(lambda: write_cohort(plan))
    row(
        "cohort.csv and index.html for them",
        f"{seconds:.1f}",
        f"{(bench.work / 'results/index.html').stat().st_size / 1e6:.1f} MB page",
    )


def interfaces(bench: Bench) -> None:
    row("What", "Seconds", "Figure")
    snakemake(bench.work, results=bench.fresh())
    demo = snakemake(bench.work, results=bench.fresh())
    row("The demo", f"{demo.seconds:.1f}", f"{count_tiles(bench.work / 'results')} tiles")
    row("Its rerun", f"{snakemake(bench.work, results='results').seconds:.1f}", "")
    command = timed([sys.executable, "-m", "pachi", "run", "--results", bench.fresh()], bench.work)
    row("The demo through `pachi run`", f"{command.seconds:.1f}", "")
    for what, words in {
        "`pachi check`, the nine scans": ["check", bench.real()],
        "`pachi status`": ["status", "results"],
        "`pachi compare`": ["compare", "results", "results"],
    }.items():
        row(what, f"{timed([sys.executable, '-m', 'pachi', *words], bench.work).seconds:.1f}", "")
    model = pachi.load_model(device="cpu")
    tiles = np.concatenate(
        [cut_tiles(at_scale(field, model.description.mpp)) for field in bench.fields[:16]]
    )
    for what, count in (("first call", 1), ("later", 1), ("later", len(tiles))):
        seconds = seconds_of(lambda count=count: model.predict(tiles[:count]))
        row(
            f"`predict`, {count} tile(s), {what}",
            f"{seconds:.2f}",
            f"{count / seconds:.1f} tiles/s",
        )
    for count in (2, 20):
        sheet = bench.work / "patches.csv"
        chosen = bench.fields[:: len(bench.fields) // count][:count]
        sheet.write_text("\n".join(["path", *(str(field.path) for field in chosen)]))
        seconds = snakemake(bench.work, patches=sheet, results=bench.fresh()).seconds
        row(
            f"`patches=`, {count} BACH fields",
            f"{seconds:.1f}",
            f"{9 * count / seconds:.1f} tiles/s",
        )
    config = {"patches": sheet, "results": bench.fresh(), "copies": 1}
    for what, seed in (("", 0), (", again with another seed", 1)):
        seconds = snakemake(bench.work, "train", **config, seed=seed).seconds
        row(f"`train`, 20 BACH fields and a copy of each{what}", f"{seconds:.0f}", "")
