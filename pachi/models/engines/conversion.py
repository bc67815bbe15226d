"""Converting the PyTorch definition for the CPU runtime, once, into a cache."""

import logging
import warnings
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock

from pachi._plumbing.files import (
    atomic_write,
    cache_folder,
    digest,
    file_digest,
    read_json,
    write_json,
)
from pachi._plumbing.sizes import TILE_PX
from pachi._plumbing.versions import code_digest
from pachi.errors import JobError, PachiError
from pachi.models.description import INT8_FILE, read_view
from pachi.models.encoders import encoder_of, shown_name
from pachi.models.engines import int8, runtime

log = logging.getLogger(__name__)

_CODE = (
    *("models/backbone", "models/network", "models/heads"),
    *("models/engines/tracing", "models/engines/int8", "_plumbing/sizes"),
)
_GRAPH_FILE, _SUMS_FILE = "net.xml", "checksums.json"


class ConversionError(Exception):
    """The runtime cannot reproduce a network. Nothing is cached, so the next job tries again."""


def _is_whole(folder: Path) -> bool:
    """Clusters purge caches file by file, and a damaged network would still run."""
    sums = read_json(folder / _SUMS_FILE)
    return bool(sums) and all(
        (folder / name).is_file() and file_digest(folder / name) == sha256
        for name, sha256 in sums.items()
    )


def _write(folder: Path, what: str, convert: Callable[[], Any]) -> None:
    log.info("Converting %s for the CPU engine. This is done once.", what)
    try:
        with warnings.catch_warnings(action="ignore"):
            graph = convert()
    except PachiError:
        raise
    except Exception as error:  # Tracing and the runtime raise many kinds.
        cause = " ".join(str(error).split())[:200]
        raise ConversionError(f"The CPU engine cannot convert {what} ({cause})") from error
    with atomic_write(folder) as partial:
        partial.mkdir()
        try:
            runtime.openvino.save_model(graph, partial / _GRAPH_FILE, compress_to_fp16=False)
        except RuntimeError as error:
            raise OSError(None, "it may be full") from error
        write_json(partial / _SUMS_FILE, {p.name: file_digest(p) for p in partial.iterdir()})


def _cached(what: str, key: Any, convert: Callable[[], Any]) -> Path:
    folder = cache_folder() / "engines" / digest(key, runtime.VERSION, code_digest(*_CODE))
    try:
        if not _is_whole(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if not _is_whole(folder):
                    _write(folder, what, convert)
    except OSError as error:
        raise JobError(
            f"The cache in {cache_folder()} cannot be written ({error.strerror}). Set PACHI_CACHE "
            "to a folder that can be."
        ) from error
    return folder / _GRAPH_FILE


def _key(backbones: dict[str, str]) -> Any:
    return [(name, sha256, asdict(encoder_of(name))) for name, sha256 in backbones.items()]


def converted_backbones(
    backbones: dict[str, str], weights: Path | None, side_px: int = TILE_PX
) -> Path:
    """The graph from one uint8 tile, or block, to its joined feature maps."""

    def convert() -> Any:
        from pachi.models.engines.tracing import traced_backbones

        return traced_backbones(backbones, weights, side_px)

    return _cached(" and ".join(map(shown_name, backbones)), (_key(backbones), side_px), convert)


def int8_backbones(model: Path, weights: Path | None, side_px: int) -> Path:
    """The same in integers, for a model whose description has an ``int8`` record."""
    description = read_view(model)
    assert description.int8
    sha256 = description.int8["sha256"]

    def convert() -> Any:
        graph = runtime.read(converted_backbones(description.backbones, weights, side_px))
        return int8.quantised(graph, int8.load_ranges(model / INT8_FILE, sha256))

    key = _key(description.backbones), sha256, side_px
    return _cached(f"{description.name} to int8", key, convert)


def converted_heads(model: Path, tiles: int = 1) -> Path:
    """The graph from that many tiles' feature maps to what the heads give."""

    def convert() -> Any:
        from pachi.models.engines.tracing import traced_heads

        return traced_heads(model, tiles)

    return _cached("the heads", (read_view(model).hash, tiles), convert)
