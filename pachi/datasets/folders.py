"""Walking the folders that users point at."""

import os
from collections.abc import Iterator
from pathlib import Path

from pachi.errors import InputError

STATE_FOLDER = ".pachi"
_SIDE_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found")


def _unreadable(error: OSError) -> None:
    raise InputError(f"The folder {error.filename} cannot be listed: {error.strerror}.") from error


def walk(root: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Like ``os.walk``: sorted, through links once, without hidden files or pachi's own results."""
    seen = set()
    for folder, folders, files in os.walk(root, onerror=_unreadable, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen or (STATE_FOLDER in folders and Path(folder) != root):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(
            name for name in folders if name[0] != "." and name not in _SIDE_FOLDERS
        )
        yield Path(folder), folders, sorted(name for name in files if name[0] != ".")
