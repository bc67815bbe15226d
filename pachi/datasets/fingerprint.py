"""Telling whether a slide has changed, without reading it."""

import os
from collections.abc import Iterator
from pathlib import Path
from stat import S_ISDIR

from pachi._plumbing.files import digest
from pachi.datasets.discovery import Slide

UNREACHABLE = "unreachable"
# An OME-Zarr may have a million chunks. Its metadata and its levels' folders stand for them.
FOLDER_DEPTH = 2


def _entries(path: Path, depth: int) -> Iterator[tuple[int, int, bool]]:
    status = path.stat()
    is_folder = S_ISDIR(status.st_mode)
    yield 0 if is_folder else status.st_size, status.st_mtime_ns, os.access(path, os.R_OK)
    if is_folder and depth:
        for child in sorted(path.iterdir()):
            if child.name[0] != "." or child.name.startswith(".z"):
                yield from _entries(child, depth - 1)


def fingerprint(slide: Slide) -> tuple[str, int]:
    """A hash of its files' sizes and times of change, and their size in bytes.

    Paths play no part, so a cohort that is moved, or copied with its times, is not redone.
    """
    try:
        paths = [Path(slide.path), *(Path(part) for part in slide.parts if os.path.exists(part))]
        entries = [entry for path in paths for entry in _entries(path, FOLDER_DEPTH)]
    except OSError:
        return UNREACHABLE, 0
    return digest(entries), sum(size for size, _, _ in entries)
