"""Walking the folders that users point at."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from pachi.errors import InputError

log = logging.getLogger(__name__)

STATE_FOLDER = ".pachi"
# Those of a results folder that hold pictures or zarr stores, which would pass for slides.
_RESULT_FOLDERS = (
    *("heatmaps", "pages", "stores", "tile_stores", "exports", "embeddings", "validation"),
    *("models", "features", "benchmarks", "datasets"),
)
_SIDE_FOLDERS = (
    *("__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found"),
    *(STATE_FOLDER, ".snakemake", ".git", ".ipynb_checkpoints"),
)


def _unreadable(error: OSError) -> None:
    raise InputError(f"The folder {error.filename} cannot be listed: {error.strerror}.") from error


def log_skipped(path: Path, reason: str) -> None:
    log.warning("Skipped %s: %s. A sheet can name a slide that is skipped.", path, reason)


def _searched(folder: Path, folders: list[str]) -> Iterator[str]:
    holds_results = STATE_FOLDER in folders
    for name in sorted(set(folders) - set(_SIDE_FOLDERS)):
        if holds_results and name in _RESULT_FOLDERS:
            log_skipped(folder / name, "pachi writes results there")
        elif name[0] == ".":
            log_skipped(folder / name, "it is hidden")
        else:
            yield name


def walk(root: Path, wanted: tuple[str, ...] = ()) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Like ``os.walk``: sorted, through links once, without hidden files or pachi's own results.

    It logs the folders that it leaves out, and the hidden files with a suffix in ``wanted``.
    """
    seen: dict[str, str] = {}
    for top, folders, files in os.walk(root, onerror=_unreadable, followlinks=True):
        folder = Path(top)
        if (first := seen.setdefault(os.path.realpath(top), top)) != top:
            log_skipped(folder, f"it is the same folder as {first}")
            folders.clear()
            continue
        folders[:] = _searched(folder, folders)
        for name in files:
            # macOS leaves a `._` file beside each file that it copies.
            if name[0] == "." and not name.startswith("._") and name.lower().endswith(wanted):
                log_skipped(folder / name, "it is hidden")
        yield folder, folders, sorted(name for name in files if name[0] != ".")
