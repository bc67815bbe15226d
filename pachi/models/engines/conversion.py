"""Converting the PyTorch definition for the CPU runtimes, once, into a cache."""

import logging
import subprocess
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from filelock import FileLock

from pachi._plumbing.files import atomic_write, cache_folder, digest, read_json, write_json
from pachi._plumbing.processes import isolated_map
from pachi._plumbing.sizes import TILE_PX
from pachi._plumbing.versions import code_digest
from pachi.errors import JobError
from pachi.models.description import read_description
from pachi.models.engines.runtimes import LOADERS, NCNN_FILE, ONNX_FILE, VERSIONS
from pachi.models.weights import verified_weights

if TYPE_CHECKING:
    from torch import Tensor, nn

log = logging.getLogger(__name__)

_CODE = ("models/network", "models/heads", "models/engines/conversion")
ROUTES_FILE = "routes.json"
_SIZES_FILE = "sizes.json"
MAX_RELATIVE_ERROR = 1e-4


def _export_onnx(module: "nn.Module", example: "Tensor", folder: Path) -> None:
    import torch

    torch.onnx.export(module, (example,), folder / ONNX_FILE, dynamo=False)


def _export_ncnn(module: "nn.Module", example: "Tensor", folder: Path) -> None:
    import pnnx
    import torch

    torch.jit.trace(module, example, check_trace=False).save(folder / "net.pt")
    shape = ",".join(map(str, example.shape))
    command = [pnnx.EXEC_PATH, "net.pt", f"inputshape=[{shape}]", "fp16=0"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


def _convert_backbone(name: str, weights: Path, folder: Path) -> None:
    """Export to each runtime, and list those that then agree with PyTorch."""
    import torch

    from pachi.models.network import Backbone

    backbone = Backbone(name, weights)
    example = torch.rand(1, 3, TILE_PX, TILE_PX, generator=torch.Generator().manual_seed(0))
    image, expected = example.numpy(), backbone(example).numpy()

    def error_of(route: str) -> float:
        maps = LOADERS[route](folder / route)(image)[0]
        return float(np.linalg.norm(maps - expected) / np.linalg.norm(expected))

    routes = []
    for route, export in ((NCNN_FILE, _export_ncnn), (ONNX_FILE, _export_onnx)):
        try:
            export(backbone, example, folder)
        except (RuntimeError, subprocess.CalledProcessError) as error:
            log.info("%s does not export to %s: %s", name, route, str(error)[:200])
            continue
        # In a child, because a runtime may crash on a graph that it does not understand.
        ((_, outcome),) = isolated_map(error_of, [route], 1)
        if isinstance(outcome, float) and outcome < MAX_RELATIVE_ERROR:
            routes.append(route)
        else:
            log.info("%s as %s does not match PyTorch: %s", name, route, outcome)
    stems = {Path(route).stem for route in routes}
    for path in folder.iterdir():
        if path.stem not in stems or path.suffix == ".pt":
            path.unlink()
    write_json(folder / ROUTES_FILE, {"backbone": name, "routes": routes})


def _is_whole(folder: Path) -> bool:
    """Clusters purge caches file by file."""
    sizes = read_json(folder / _SIZES_FILE)
    return bool(sizes) and all(
        (folder / name).is_file() and (folder / name).stat().st_size == size
        for name, size in sizes.items()
    )


def _cached(what: str, sha256: str, convert: Callable[[Path], None]) -> Path:
    folder = cache_folder() / "engines" / digest(what, sha256, VERSIONS, code_digest(*_CODE))
    if _is_whole(folder):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not _is_whole(folder):
                log.info("Converting %s for the CPU engine. This is done once.", what)
                with atomic_write(folder) as partial, warnings.catch_warnings(action="ignore"):
                    partial.mkdir()
                    convert(partial)
                    sizes = {path.name: path.stat().st_size for path in partial.iterdir()}
                    write_json(partial / _SIZES_FILE, sizes)
    except OSError as error:
        raise JobError(
            f"The cache in {cache_folder()} cannot be written ({error.strerror}). Set PACHI_CACHE "
            "to a folder that can be."
        ) from error
    return folder


def converted_backbone(name: str, sha256: str, weights: Path | None) -> Path | None:
    """The folder of a backbone's converted forms, or None if no runtime reproduces it."""
    folder = _cached(
        name,
        sha256,
        lambda to: _convert_backbone(name, verified_weights(name, sha256, weights), to),
    )
    return folder if read_json(folder / ROUTES_FILE)["routes"] else None


def converted_heads(model: Path) -> Path:
    """The ONNX file of a trained model's heads."""
    description = read_description(model)

    def convert(folder: Path) -> None:
        import torch

        from pachi.models.heads import load_heads
        from pachi.models.network import MAP_SIDE

        maps = torch.zeros(1, description.channels, MAP_SIDE, MAP_SIDE)
        _export_onnx(load_heads(model), maps, folder)

    return _cached("the heads", description.hash, convert) / ONNX_FILE
