"""pachi beside tiatoolbox and WSInfer: the whole command, and reading alone."""

import os
import sys
from pathlib import Path
from typing import Any

import pandas as pd
from common import ROOT, count_tiles, read_cohort, row, seconds_of, snakemake, timed
from inputs import Bench

from pachi._plumbing.pixels import Array
from pachi.models.description import DEFAULT_MODEL, model_folder, read_description
from pachi.models.engines.devices import Compute
from pachi.pipeline.jobs.tile import tile_slide
from pachi.scoring import open_scorer
from pachi.store.arrays import open_store, read_rows
from pachi.store.layout import store_attributes
from pachi.store.tiles import TileStore

PEER = ROOT / "benchmarks/peer.py"
BIOPSY, ENCODER, ENCODER_MPP = "breast-lobular", "vit_small_patch14_dinov2.lvd142m", 1.1


def _beside_peers(bench: Bench, name: str, slides: Path, peers: list[str]) -> None:
    is_model = name != ENCODER
    mpp = read_description(model_folder(name)).mpp if is_model else ENCODER_MPP
    target = [] if is_model else ["embed"]
    config = {"model": name} if is_model else {"encoder": name, "model_mpp": mpp}
    snakemake(bench.work, *target, results=bench.fresh(), **config)  # Fetches and converts.
    row("Tool", "Tiles", "Seconds", "Tiles/s", "Without start-up", "Peak GB", "pachi is faster by")
    ours = snakemake(bench.work, *target, slides=slides, results=bench.fresh(), **config)
    tiles = count_tiles(bench.work / "results")
    rate = tiles / ours.seconds
    row("pachi", tiles, f"{ours.seconds:.0f}", f"{rate:.2f}", "", f"{ours.peak_gb:.1f}", "")
    arguments = [name, mpp, slides, bench.work / "peer"]
    for peer in peers:
        if peer == "wsinfer":
            if not bench.wsinfer:
                continue
            timed([sys.executable, PEER, "torchscript", *arguments], bench.work)
        python = bench.wsinfer if peer == "wsinfer" else sys.executable
        whole = timed([python, PEER, peer, *arguments], bench.work)
        count, seconds = map(float, whole.output.strip().splitlines()[-1].split())
        rates = f"{count / whole.seconds:.2f}", f"{count / seconds:.2f}"
        ratios = f"{rate * whole.seconds / count:.2f} ({rate * seconds / count:.2f})"
        row(peer, int(count), f"{whole.seconds:.0f}", *rates, f"{whole.peak_gb:.1f}", ratios)


def default_model(bench: Bench) -> None:
    _beside_peers(bench, "default", bench.real(), ["tiatoolbox", "tiatoolbox-fastest"])
    _beside_peers(bench, "default", bench.real(BIOPSY), ["tiatoolbox"])


def paper_model(bench: Bench) -> None:
    _beside_peers(
        bench, "paper", bench.real(BIOPSY), ["tiatoolbox", "tiatoolbox-fastest", "wsinfer"]
    )


def embedding(bench: Bench) -> None:
    _beside_peers(bench, ENCODER, bench.real(BIOPSY), ["tiatoolbox"])


def engines(bench: Bench) -> None:
    """The default model on all the scans: the engine alone, and how far it is from fp32."""
    slides, results = bench.real(), bench.fresh()
    whole = snakemake(bench.work, slides=slides, results=results, keep_tiles=True)
    stores = [TileStore(path, 1) for path in results.glob("tile_stores/*")]
    with open_scorer(DEFAULT_MODEL, Compute("cpu"), for_slides=True) as scorer:
        seconds = seconds_of(lambda: [scorer.slide(own.places, own.read) for own in stores])
    alone = count_tiles(results) / seconds
    rate = count_tiles(results) / whole.seconds
    row("Engine alone, tiles/s", f"{alone:.1f}")
    row("Whole command, tiles/s", f"{rate:.1f}, or {rate / alone:.0%} of that")
    exact = bench.fresh("exact")
    snakemake(bench.work, slides=slides, results=exact, engine="torch")
    fast, slow = (
        pd.concat(map(pd.read_csv, sorted(folder.glob("tiles/*.csv")))).filter(like="prob_")
        for folder in (results, exact)
    )
    errors = (fast - slow).abs()
    row(
        "Error against fp32",
        f"{errors.mean().max():.4f} on average, {errors.max().max():.3f} at most",
    )
    calls = [[(r["category"], r["status"]) for r in read_cohort(f)] for f in (results, exact)]
    row("The same calls", calls[0] == calls[1])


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
