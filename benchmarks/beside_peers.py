"""pachi beside tiatoolbox and WSInfer: the whole command, and reading alone."""

import os
import sys
from pathlib import Path
from typing import Any

from common import ROOT, count_tiles, row, seconds_of, snakemake, timed
from inputs import Bench

from pachi._plumbing.pixels import Array
from pachi.pipeline.jobs.tile import tile_slide
from pachi.store.arrays import open_store, read_rows
from pachi.store.layout import store_attributes

PEER = ROOT / "benchmarks/peer.py"


def _prepare(bench: Bench, slides: Path) -> None:
    """Fetch and convert the network, for pachi and for WSInfer."""
    snakemake(bench.work, results=bench.fresh(), model="paper")
    if bench.wsinfer and not (bench.work / "model.pt").exists():
        timed([sys.executable, PEER, "torchscript", slides, bench.work / "peer"], bench.work)


def _beside_peers(bench: Bench, slides: Path, peers: list[str]) -> None:
    _prepare(bench, slides)
    row("Tool", "Tiles", "Seconds", "Tiles/s", "Without start-up", "Peak GB", "pachi is faster by")
    ours = snakemake(bench.work, slides=slides, results=bench.fresh(), model="paper")
    tiles = count_tiles(bench.work / "results")
    rate = tiles / ours.seconds
    row("pachi", tiles, f"{ours.seconds:.0f}", f"{rate:.2f}", "", f"{ours.peak_gb:.1f}", "")

    shared = bench.fresh("peer-slides")
    shared.mkdir()
    for path in sorted(slides.iterdir())[: bench.peer_slides]:
        (shared / path.name).symlink_to(path)
    for peer in [*peers, "wsinfer"] if bench.wsinfer else peers:
        python = bench.wsinfer if peer == "wsinfer" else sys.executable
        whole = timed([python, PEER, peer, shared, bench.work / "peer"], bench.work)
        count, seconds = map(float, whole.output.strip().splitlines()[-1].split())
        rates = f"{count / whole.seconds:.2f}", f"{count / seconds:.2f}"
        ratios = f"{rate * whole.seconds / count:.2f} ({rate * seconds / count:.2f})"
        row(peer, int(count), f"{whole.seconds:.0f}", *rates, f"{whole.peak_gb:.1f}", ratios)


def peers_large(bench: Bench) -> None:
    _beside_peers(bench, bench.slides("large", 4, 9, 9), ["tiatoolbox"])


def peers_small(bench: Bench) -> None:
    _beside_peers(bench, bench.slides("small", 1, 2, 3), ["tiatoolbox", "tiatoolbox-fastest"])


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
        plan = bench.plan(min(folder.iterdir()), "paper")
        ours = min(
            seconds_of(lambda p=plan: tile_slide(p.run, p.jobs[0], p.scratch, 1)) for _ in range(3)
        )
        (store,) = plan.scratch.iterdir()
        grid, places = store_attributes(store)["grid"], read_rows(open_store(store), "places")
        reader = WSIReader.open(plan.jobs[0].slide.path)

        def theirs(
            reader: Any = reader, places: Array = places, step: int = grid["step_x"]
        ) -> None:
            for place in places:
                normaliser.transform(reader.read_rect(place[::-1] * step, (224, 224), 1.3, "mpp"))

        ours, peer = 1000 * ours / len(places), 1000 * seconds_of(theirs) / len(places)
        row(name, len(places), f"{ours:.2f}", f"{peer:.1f}", f"{peer / ours:.1f}")
    os.sched_setaffinity(0, cores)
