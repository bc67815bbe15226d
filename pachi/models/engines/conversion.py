"""Converting the PyTorch definition for the CPU runtime, once, into a cache."""

import logging
import warnings
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock

from pachi._plumbing.files import atomic_write, cache_folder, digest, read_json, write_json
from pachi._plumbing.versions import code_digest
from pachi.errors import JobError, PachiError
from pachi.models.description import INT8_FILE, read_description
from pachi.models.encoders import encoder_of, shown_name
from pachi.models.engines import int8, runtime

log = logging.getLogger(__name__)

_CODE = (
    *("models/backbone", "models/network", "models/heads"),
    *("models/engines/tracing", "models/engines/int8"),
)
_GRAPH_FILE, _SIZES_FILE = "net.xml", "sizes.json"


class ConversionError(Exception):
    """The runtime cannot reproduce a network. Nothing is cached, so the next job tries again."""


def _is_whole(folder: Path) -> bool:
    """Clusters purge caches file by file."""
    sizes = read_json(folder / _SIZES_FILE)
    return bool(sizes) and all(
        (folder / name).is_file() and (folder / name).stat().st_size == size
        for name, size in sizes.items()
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
        write_json(partial / _SIZES_FILE, {p.name: p.stat().st_size for p in partial.iterdir()})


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


def converted_backbones(backbones: dict[str, str], weights: Path | None) -> Path:
    """The graph from one uint8 tile to its joined feature maps."""

    def convert() -> Any:
        from pachi.models.engines.tracing import traced_backbones

        return traced_backbones(backbones, weights)

    return _cached(" and ".join(map(shown_name, backbones)), _key(backbones), convert)


def int8_backbones(model: Path, weights: Path | None) -> Path:
    """The same in integers, for a model whose description has an ``int8`` record."""
    description = read_description(model)
    assert description.int8
    sha256 = description.int8["sha256"]

    def convert() -> Any:
        graph = runtime.read(converted_backbones(description.backbones, weights))
        return int8.quantised(graph, int8.load_ranges(model / INT8_FILE, sha256))

    return _cached(f"{description.name} to int8", (_key(description.backbones), sha256), convert)


def converted_heads(model: Path) -> Path:
    """The graph from one tile's feature maps to what the heads give."""

    def convert() -> Any:
        from pachi.models.engines.tracing import traced_heads

        return traced_heads(model)

    return _cached("the heads", read_description(model).hash, convert)
