"""Checks the GPU engine against fp32, and times it against eager PyTorch.

    python benchmarks/gpu.py [--tiles N] [--device cuda] [--models NAME ...] [--bach DIR --work DIR]

It needs no network: backbones that are not in the hub's cache get random weights. It fails if a
route moves the answers too far. With --bach, it also times the whole command from slide files.
"""

import argparse
import os
import sys
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import torch
from common import count_tiles, row, seconds_of, snakemake
from inputs import Bench

from pachi._plumbing.pixels import Array, sample_tiles
from pachi._plumbing.sizes import BLOCK_TILES
from pachi.datasets.bach import read_bach
from pachi.datasets.images import at_scale, cut_tiles
from pachi.errors import InputError
from pachi.models.backbone import Backbone, Backbones
from pachi.models.description import (
    SHIPPED_MODELS,
    model_folder,
    read_view,
    view_folders,
    weights_folder,
)
from pachi.models.engines.base import Scores, drift, join, tiles_in
from pachi.models.engines.pytorch import TorchEngine
from pachi.models.heads import Heads, load_heads
from pachi.models.weights import find_weights
from pachi.slides.wide import blocks

BATCH = 64
ENCODER = "embedding:vit_small_patch14_dinov2.lvd142m"


def network_of(folder: Path | None) -> tuple[Backbones, Heads | None]:
    """A model's view, or else the encoder."""
    backbones = Backbones()
    for backbone in read_view(folder).backbones if folder else [ENCODER]:
        try:
            backbones.append(
                Backbone(backbone, find_weights(backbone, weights_folder(folder, None)))
            )
        except InputError:
            print(f"{backbone}: random weights")
            backbones.append(Backbone(backbone, None))
    return backbones, load_heads(folder) if folder else None


@torch.inference_mode()
def eager(network: Backbones, heads: Heads | None, tiles: Array, device: str) -> Scores:
    maps = network(torch.from_numpy(tiles).to(device).permute(0, 3, 1, 2).contiguous() / 255)
    scores = {"features": maps.mean(dim=(2, 3))} | (
        {"probabilities": heads(maps)[0]} if heads else {}
    )
    return {name: values.cpu().numpy() for name, values in scores.items()}


def check_engine(name: str, folder: Path | None, batches: list[Array], device: str) -> bool:
    network, heads = network_of(folder)
    baseline = network.to(device), heads and heads.to(device)
    tiles_each = len(batches[0]) * tiles_in(batches[0].shape[1])
    with torch.backends.cudnn.flags(True, allow_tf32=False):
        expected = eager(*baseline, batches[0], device)
    eager(*baseline, batches[0], device)
    few = batches[: max(1, len(batches) // 4)]
    base = (
        len(few)
        * tiles_each
        / seconds_of(lambda: [eager(*baseline, tiles, device) for tiles in few])
    )
    row(name, "eager fp32", f"{base:,.0f}", "", "", "")
    holds = True
    for tuned in (False, True):
        engine = TorchEngine(network.cpu(), heads, device, tuned)
        found = join(list(engine.run(batches[:16])))
        moved = drift({key: found[key][:tiles_each] for key in expected}, expected)
        seconds = seconds_of(lambda engine=engine: list(engine.run(batches)))
        rate = len(batches) * tiles_each / seconds
        errors = f"{moved.max_error:.4f}", f"{moved.min_cosine:.5f}"
        row(name, engine.name, f"{rate:,.0f}", f"{rate / base:.2f}", *errors)
        holds &= moved.keeps_answers and moved.keeps_features
    return holds


def whole_command(bench: Bench, model: str, count: int) -> None:
    slide, slides = bench.giant("giant", 100_000, 80_000, True, 0.85), bench.fresh("slides")
    slides.mkdir()
    for number in range(count):
        os.link(slide, slides / f"{number}.svs")
    for target in ([], ["embed"]):
        settings = {"slides": slides, "results": bench.fresh(), "model": model, "device": "cuda"}
        seconds = snakemake(bench.work, *target, **settings).seconds
        tiles, name = count_tiles(bench.work / "results"), " ".join(["snakemake", *target])
        row(name, f"{tiles:,} tiles", f"{tiles / seconds:,.0f}", "", "", "")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--tiles", type=int, default=16_384)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--models", nargs="+", default=list(SHIPPED_MODELS))
    parser.add_argument("--slides", type=int, default=28)
    parser.add_argument("--bach", type=Path)
    parser.add_argument("--work", type=Path, default=Path("work"))
    args = parser.parse_args()
    device = "cuda:0" if args.device == "cuda" else args.device
    if device != "cpu" and not torch.cuda.is_available():
        return parser.error("there is no GPU here; --device cpu tries the script itself")
    hardware = "a CPU" if device == "cpu" else torch.cuda.get_device_name()
    print(f"torch {torch.__version__} on {hardware}")
    torch.manual_seed(0)
    fields = [patch for patch in read_bach(args.bach) if not patch.test] if args.bach else []
    tiles = (
        np.stack([cut_tiles(at_scale(f, 1.1))[0] for f in fields[::4]])
        if fields
        else sample_tiles()
    )
    tiles = np.resize(tiles, (min(BATCH, args.tiles), *tiles.shape[1:]))
    batches = [tiles] * max(1, args.tiles // len(tiles))
    row("Network", "Route", "Tiles/s", "Times eager", "Largest error", "Least cosine")
    places = np.argwhere(np.ones((2 * BLOCK_TILES, 2 * BLOCK_TILES)))
    wide = np.stack(list(blocks(np.resize(tiles, (len(places), *tiles.shape[1:])), places)))
    holds = [check_engine(ENCODER, None, batches, device)]
    for model in args.models:
        for folder, own in zip(
            view_folders(model_folder(model)), (batches, [wide] * len(batches)), strict=False
        ):
            holds.append(check_engine(folder.name, folder, own, device))
    if fields and args.slides:
        args.work.mkdir(parents=True, exist_ok=True)
        whole_command(
            Bench(args.work.absolute(), fields, Path(), None), args.models[0], args.slides
        )
    return int(not all(holds))


if __name__ == "__main__":
    sys.exit(main())
