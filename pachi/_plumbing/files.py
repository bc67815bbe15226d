"""Writing files so that a reader sees all of one or none of it, and naming things by content."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

PARTIAL_SUFFIX = ".partial"


def remove(path: Path) -> None:
    """Delete a file or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _beside(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")


def remove_partials(folder: Path) -> None:
    """Delete what a killed ``atomic_write`` left in a folder. Other tools use the suffix too."""
    for leftover in folder.glob(f".{'[0-9a-f]' * 32}{PARTIAL_SUFFIX}"):
        remove(leftover)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a hidden path for a file or folder, which becomes ``path`` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial, replaced = _beside(path), _beside(path)
    try:
        yield partial
        if path.is_dir():
            path.rename(replaced)
        partial.replace(path)
    finally:
        if replaced.exists() and not path.exists():
            replaced.rename(path)
        remove(partial)
        remove(replaced)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    write_text(path, json.dumps(value, indent=indent) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """The object in one of our own records; empty if that is missing or was cut short."""
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError, NotADirectoryError, IsADirectoryError, TypeError, ValueError:
        return {}


def digest(*values: Any) -> str:
    """A short, stable hash of JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def folder_bytes(path: Path) -> int:
    """The size of a folder, even while it is being written to."""
    total = 0
    for folder, _, names in os.walk(path):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.stat(os.path.join(folder, name)).st_size
    return total


def cache_folder() -> Path:
    """Where converted networks are kept between runs."""
    if folder := os.environ.get("PACHI_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pachi"
