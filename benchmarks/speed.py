"""Times each stage and each interface, beside tiatoolbox and WSInfer. Run it on a quiet machine.

    python benchmarks/speed.py --bach DIR --work DIR [--wsinfer PYTHON] [PART ...]

It prints Markdown tables. docs/speed.md has the method and the current figures.
"""

import argparse
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # As in a job. The peers' PyTorch does not use it.

import imagecodecs
import numpy as np
import tifffile
from common import CORES, GLASS, ROOT, count_tiles, mosaic, row, snakemake, timed

import pachi
from pachi.cohort.plan import Plan, make_plan, start
from pachi.datasets import Patch, read_bach
from pachi.files import folder_bytes, read_json, write_json
from pachi.patches import at_scale, cut_tiles
from pachi.pixels import Array
from pachi.settings import load_settings
from pachi.slides.pyramid import write_pyramid
from pachi.stages.classify import classify_stores
from pachi.stages.cohort import write_cohort
from pachi.stages.report import report_slide
from pachi.stages.tile import tile_slide, tile_store
from pachi.store.arrays import open_store, read_rows
from pachi.store.layout import store_attributes

JOB = [sys.executable, ROOT / "workflow/scripts/job.py"]


@dataclass(frozen=True)
class Bench:
    work: Path
    fields: list[Patch]
    wsinfer: Path | None
    peer_slides: int

    def slides(
        self, name: str, count: int, rows: int, columns: int, mpp: float = 0.5, **options: Any
    ) -> Path:
        """A folder of slides, made once."""
        for number in range(count):
            if not (path := self.work / name / f"{name}-{number}.svs").exists():
                chosen = np.random.default_rng(number).choice(len(self.fields), rows * columns)
                write_pyramid(
                    path, mosaic([self.fields[n] for n in chosen], columns, mpp), mpp, **options
                )
        return self.work / name

    def fresh(self, name: str = "results") -> Path:
        shutil.rmtree(self.work / name, ignore_errors=True)
        return self.work / name

    def plan(self, slides: Path) -> Plan:
        plan = make_plan(
            load_settings({"slides": str(slides), "results": str(self.fresh()), "device": "cpu"})
        )
        start(plan)
        return plan

    def giant(self, name: str, width: int, height: int, pyramid: bool, tissue: float) -> Path:
        """A slide at 0.25 µm/px whose left part is one field, repeated. It is never in memory."""
        if (path := self.work / f"{name}.svs").exists():
            return path
        field = mosaic(self.fields[100:101], 1, 0.25)[2400:4448, 2400:4448]
        with tifffile.TiffWriter(path, bigtiff=True) as tiff:
            for step in (1, 4, 16, 64) if pyramid else (1,):
                level = np.tile(field[::step, ::step], (step, step, 1))
                jpegs = [
                    imagecodecs.jpeg_encode(level[y : y + 256, x : x + 256].copy(), 75)
                    for y in range(0, 2048, 256)
                    for x in range(0, 2048, 256)
                ]
                glass = imagecodecs.jpeg_encode(np.full((256, 256, 3), GLASS, np.uint8), 75)
                rows, columns = -(-height // step // 256), -(-width // step // 256)
                tiles = (
                    jpegs[y % 8 * 8 + x % 8] if x < tissue * columns else glass
                    for y, x in np.ndindex(rows, columns)
                )
                layout = {
                    "shape": (height // step, width // step, 3),
                    "dtype": "u1",
                    "tile": (256, 256),
                }
                tiff.write(
                    tiles,
                    **layout,
                    compression="jpeg",
                    description="Aperio\n|MPP = 0.25",
                    metadata=None,
                )
        return path


def seconds_of(function: Callable[[], Any]) -> float:
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def _beside_peers(bench: Bench, slides: Path, peers: list[str]) -> None:
    ours, tiles = (
        snakemake(bench.work, slides=slides, results=bench.fresh()),
        count_tiles(bench.work / "results"),
    )
    rate = tiles / ours.seconds
    row(
        "pachi, the whole `snakemake` command",
        tiles,
        f"{ours.seconds:.0f}",
        f"{rate:.2f}",
        "",
        f"{ours.peak_gb:.1f}",
        "",
    )
    shared = bench.fresh("peer-slides")
    shared.mkdir()
    for path in sorted(slides.iterdir())[: bench.peer_slides]:
        (shared / path.name).symlink_to(path)
    for peer in peers:
        python = bench.wsinfer if peer == "wsinfer" else sys.executable
        whole = timed(
            [python, ROOT / "benchmarks/peer.py", peer, shared, bench.work / "peer"], bench.work
        )
        count, seconds = map(
            float, [line for line in whole.output.splitlines() if line.strip()][-1].split()
        )
        rates = f"{count / whole.seconds:.2f}", f"{count / seconds:.2f}"
        ratios = f"{rate * whole.seconds / count:.2f} ({rate * seconds / count:.2f})"
        row(peer, int(count), f"{whole.seconds:.0f}", *rates, f"{whole.peak_gb:.1f}", ratios)


def _peers(bench: Bench, slides: Path, peers: list[str]) -> None:
    snakemake(bench.work, results=bench.fresh())  # Fetches and converts the network.
    if bench.wsinfer and not (bench.work / "model.pt").exists():
        timed(
            [
                sys.executable,
                ROOT / "benchmarks/peer.py",
                "torchscript",
                slides,
                bench.work / "peer",
            ],
            bench.work,
        )
    row(
        "Tool",
        "Tiles",
        "Seconds",
        "Tiles/s",
        "Without start-up",
        "Peak GB",
        "pachi is faster by (without their start-up)",
    )
    _beside_peers(bench, slides, [*peers, "wsinfer"] if bench.wsinfer else peers)


def peers_large(bench: Bench) -> None:
    _peers(bench, bench.slides("large", 4, 9, 9), ["tiatoolbox"])


def peers_small(bench: Bench) -> None:
    _peers(bench, bench.slides("small", 1, 2, 3), ["tiatoolbox", "tiatoolbox-fastest"])


def reading(bench: Bench) -> None:
    """One core. Ours is the whole of tiling a slide; theirs is only reading and normalising."""
    from tiatoolbox.data import stain_norm_target
    from tiatoolbox.tools.stainnorm import MacenkoNormalizer
    from tiatoolbox.wsicore.wsireader import WSIReader

    normaliser = MacenkoNormalizer()
    normaliser.fit(stain_norm_target())
    j2k = {
        "compression": 33005,
        "compressionargs": {"codecformat": "j2k", "level": 36, "reversible": False},
    }
    folders = {
        "JPEG, 0.5 µm/px": bench.slides("large", 1, 9, 9),
        "JPEG, 0.25 µm/px": bench.slides("fine", 1, 5, 5, 0.25),
        "JPEG 2000, 0.5 µm/px": bench.slides("j2k", 1, 5, 5, **j2k),
    }
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    row("Slide", "Tiles", "pachi, ms a tile", "tiatoolbox, ms a tile", "Ratio")
    for name, folder in folders.items():
        plan = bench.plan(min(folder.iterdir()))
        ours = min(
            seconds_of(lambda p=plan: tile_slide(p.run, p.work[0], p.scratch, 1)) for _ in range(3)
        )
        (store,) = plan.scratch.iterdir()
        grid, places = store_attributes(store)["grid"], read_rows(open_store(store), "places")
        reader = WSIReader.open(plan.work[0].slide.path)

        def theirs(
            reader: Any = reader, places: Array = places, step: int = grid["step_x"]
        ) -> None:
            for place in places:
                normaliser.transform(reader.read_rect(place[::-1] * step, (224, 224), 1.3, "mpp"))

        ours, peer = 1000 * ours / len(places), 1000 * seconds_of(theirs) / len(places)
        row(name, len(places), f"{ours:.2f}", f"{peer:.1f}", f"{peer / ours:.1f}")
    os.sched_setaffinity(0, cores)


class _NoOp:
    """An engine that costs nothing. Its answers vary, so that reports have their usual work."""

    name = "no-op"

    def run(self, batches: Iterable[Array], maps: bool = False) -> Iterator[dict[str, Array]]:
        rng = np.random.default_rng(0)
        for tiles in batches:
            parts = [rng.dirichlet(np.ones(classes), len(tiles)) for classes in (4, 8)]
            yield {
                "probabilities": np.hstack(parts).astype(np.float32),
                "evidence": rng.random((len(tiles), 4, 4, 4), np.float32),
                "distance": np.ones(len(tiles), np.float32),
            }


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
            [*JOB, "tile", "--run", plan.folder, "--batch", 0, "--threads", CORES], bench.work
        )
        tiles = store_attributes(next(plan.tile_folder(0).iterdir()))["tiles"]
        row(name, tiles, f"{job.seconds:.1f}", f"{job.peak_gb:.2f} GB")
    folder, (work,) = plan.tile_folder(0), plan.work
    batch = [replace(work, slide=replace(work.slide, name=f"copy-{n}")) for n in range(5)]
    for copy in batch:
        shutil.copytree(tile_store(folder, work), tile_store(folder, copy))
    seconds = seconds_of(lambda: classify_stores(plan.run, [work, *batch], folder, _NoOp(), CORES))
    for copy in batch:
        shutil.rmtree(plan.run.settings.layout.of("store", copy.id))
    row(
        "Classifying six such warm stores with a no-op model",
        6 * tiles,
        f"{seconds:.2f}",
        f"{6 * tiles / seconds:,.0f} tiles/s",
    )
    seconds = seconds_of(lambda: report_slide(plan.run, plan.work[0]))
    row(
        "Its reports",
        tiles,
        f"{seconds:.2f}",
        f"{folder_bytes(bench.work / 'results') / 1e6:.0f} MB of results",
    )


def tiny_slides(bench: Bench, count: int) -> Path:
    """Links to one slide of four tiles."""
    if not (source := bench.work / "tiny.svs").exists():
        field = at_scale(bench.fields[100], 1.3)[:448, :448]
        write_pyramid(
            source, np.pad(field, ((224, 224), (224, 224), (0, 0)), constant_values=GLASS), 1.3
        )
    folder = bench.fresh(f"tiny-{count}")
    folder.mkdir()
    for number in range(count):
        os.link(source, folder / f"{number:05}.svs")
    return folder


def many_slides(bench: Bench) -> None:
    row("What", "Seconds", "Figure")
    slides, config = tiny_slides(bench, 200), {"results": bench.fresh(), "tile_budget_gb": 0.1}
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

    before, receipt = written(), read_json(next(config["results"].glob(".pachi/receipts/*")))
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

    slides = tiny_slides(bench, 10_000)
    for what, extra in (
        ("", {}),
        (
            ", in 1,000 batches",
            {"tile_budget_gb": 95e-9 * (bench.work / "tiny.svs").stat().st_size},
        ),
    ):
        dry = snakemake(bench.work, "--dry-run", slides=slides, results=bench.fresh(), **extra)
        row(f"A dry run of 10,000 slides{what}", f"{dry.seconds:.1f}", f"{dry.peak_gb:.2f} GB")
    plan = bench.plan(slides)
    for work in plan.work:
        write_json(plan.run.settings.layout.of("receipt", work.id), receipt)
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
    model = pachi.load_model(device="cpu")
    tiles = np.concatenate([cut_tiles(at_scale(field, 1.3)) for field in bench.fields[:16]])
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
            f"{6 * count / seconds:.1f} tiles/s",
        )
    config = {"patches": sheet, "results": bench.fresh(), "copies": 1}
    for what, seed in (("", 0), (", again with another seed", 1)):
        seconds = snakemake(bench.work, "train", **config, seed=seed).seconds
        row(f"`train`, 20 BACH fields and a copy of each{what}", f"{seconds:.0f}", "")


PARTS = {
    part.__name__: part
    for part in (peers_large, peers_small, reading, large_slides, many_slides, interfaces)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--bach", type=Path, required=True, help="slides are assembled from it")
    parser.add_argument("--work", type=Path, required=True, help="a folder for about 6 GB")
    parser.add_argument("--wsinfer", type=Path, help="the python of an environment with WSInfer")
    parser.add_argument("--peer-slides", type=int, default=4, help="give the peers only so many")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    fields = [patch for patch in read_bach(args.bach) if not patch.test]
    bench = Bench(
        args.work.absolute(), fields, args.wsinfer and args.wsinfer.absolute(), args.peer_slides
    )
    for name in args.parts or PARTS:
        print(f"\n## {name}\n")
        PARTS[name](bench)
