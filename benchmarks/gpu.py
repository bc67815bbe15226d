"""Checks the GPU engine's routes against fp32, and times them against eager PyTorch.

    python benchmarks/gpu.py [--tiles N] [--device cuda]

It needs only torch, timm and numpy, and no network: backbones that are not in the hub's cache get
random weights. It fails if a route's features are more than 1% from fp32.
"""

import argparse
import os
import sys
import time
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import torch

from pachi.errors import InputError
from pachi.models.backbone import Backbone, Backbones
from pachi.models.description import model_folder
from pachi.models.engines.base import join
from pachi.models.engines.pytorch import TorchEngine
from pachi.models.heads import load_heads
from pachi.models.weights import PAPER_BACKBONES, find_weights

BATCH, MAX_ERROR = 64, 0.01


def backbone(name: str) -> Backbone:
    try:
        return Backbone(name, find_weights(name))
    except InputError:
        print(f"{name}: random weights")
        return Backbone(name, None)


def eager(
    network: torch.nn.Module, heads: torch.nn.Module, tiles: np.ndarray, device: str
) -> np.ndarray:
    with torch.inference_mode():
        maps = network(torch.from_numpy(tiles).to(device).permute(0, 3, 1, 2).contiguous() / 255)
        heads(maps)[0].cpu()
        return maps.mean(dim=(2, 3)).cpu().numpy()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--tiles", type=int, default=16_384)
    parser.add_argument("--device", default="cuda:0")
    args = parser.parse_args()
    args.device = "cuda:0" if args.device == "cuda" else args.device
    if args.device != "cpu" and not torch.cuda.is_available():
        return parser.error("there is no GPU here; --device cpu tries the script itself")
    hardware = "a CPU" if args.device == "cpu" else torch.cuda.get_device_name()
    print(f"torch {torch.__version__} on {hardware}")
    torch.manual_seed(0)
    network, heads = Backbones(map(backbone, PAPER_BACKBONES)), load_heads(model_folder("paper"))
    blobs = torch.nn.functional.interpolate(
        torch.rand(min(BATCH, args.tiles), 3, 40, 40), 224, mode="bilinear"
    )
    tiles = (255 * blobs).permute(0, 2, 3, 1).contiguous().byte().numpy()
    batches = [tiles] * max(1, args.tiles // len(tiles))
    count = len(tiles) * len(batches)

    baseline = network.to(args.device), heads.to(args.device), tiles, args.device
    with torch.backends.cudnn.flags(True, allow_tf32=False):
        expected = eager(*baseline)
    eager(*baseline)
    start = time.perf_counter()
    for _ in batches:
        eager(*baseline)
    base_rate = count / (time.perf_counter() - start)
    print(f"eager fp32: {base_rate:,.1f} tiles/s")

    worst = 0.0
    for tuned in (False, True):
        start = time.perf_counter()
        engine = TorchEngine(network.cpu(), heads, args.device, tuned)
        features = join(list(engine.run(batches[:16])))["features"][-len(tiles) :]
        warm_up, start = time.perf_counter() - start, time.perf_counter()
        list(engine.run(batches))
        rate = count / (time.perf_counter() - start)
        error = float(
            (np.linalg.norm(features - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
        )
        worst = max(worst, error if np.isfinite(error) else np.inf)
        print(
            f"{engine.name}: {rate:,.1f} tiles/s, {rate / base_rate:.2f} times eager; "
            f"features within "
            f"{error:.3%}; batches of {engine.batch_size}; {warm_up:.0f} s to warm up"
        )
    return int(worst > MAX_ERROR)


if __name__ == "__main__":
    sys.exit(main())
