"""`patches=`: a dataset through the same tile store and engine as a slide, into patches.csv."""

import csv
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from pachi._plumbing.csv_files import write_csv
from pachi._plumbing.pixels import Array
from pachi._plumbing.processes import run_ahead, usable_cores
from pachi._plumbing.progress import progress
from pachi.aggregate.images import image_probabilities
from pachi.config import Settings
from pachi.datasets.discovery import printable
from pachi.datasets.images import at_scale, cut_tiles
from pachi.datasets.patch import Patch
from pachi.datasets.patches import read_patches
from pachi.errors import InputError, PachiError, SlideError
from pachi.models.description import CATEGORY, Description, read_description
from pachi.models.engines.base import Engine
from pachi.models.engines.choice import open_engine
from pachi.slides.stain import Stain, normalise
from pachi.store.arrays import new_store
from pachi.store.tiles import read_ahead, write_tiles

STORE_TILES = 1024  # A dataset of any size passes through in stores of about this many.


def _classify(tiles: Array, engine: Engine, scratch: Path, threads: int) -> Array:
    with new_store(scratch / "patches.zarr", {}) as group:
        write_tiles(group, len(tiles), lambda rows: tiles[rows], threads)
    chunks = read_ahead([(scratch / "patches.zarr", np.ones(len(tiles), bool))], threads)
    return np.concatenate([scores["probabilities"] for scores in engine.run(chunks)])


def _fill(row: dict[str, Any], probabilities: Array, model: Description) -> None:
    logits = np.log(probabilities.astype(float) + 1e-30)
    mean = np.concatenate([image_probabilities(logits[:, model.columns(t)]) for t in model.tasks])
    if not np.isfinite(mean).all():
        row.update(status="failed", reason="The model gave a non-finite output, even in fp32.")
        return
    row["predicted"] = model.tasks[CATEGORY].classes[mean[model.columns(CATEGORY)].argmax()]
    row.update({f"prob_{name}": float(p) for name, p in zip(model.classes, mean, strict=True)})


def classify_patches(settings: Settings, threads: int | None = None) -> Path:
    """Every patch gets a row, with its reason if it failed."""
    model, cores = read_description(settings.model_folder), usable_cores(threads)
    patches = read_patches(Path(settings.patches or ""), settings.mpp)
    if model.mpp and not any(patch.has_scale for patch in patches):
        raise InputError(
            f"The patches in {settings.patches} have no pixel size. Add an mpp column to the "
            "sheet, or pass --config mpp=0.5."
        )

    def tiles_of(patch: Patch) -> Array | SlideError:
        try:
            return cut_tiles(normalise(at_scale(patch, model.mpp), Stain(**model.stain)))
        except SlideError as error:
            return error

    rows: list[dict[str, Any]] = []
    waiting: list[tuple[dict[str, Any], Array]] = []
    scratch_root = Path(settings.scratch or settings.layout.state)
    scratch_root.mkdir(parents=True, exist_ok=True)
    with (
        open_engine(model.backbones, settings.model_folder, settings.compute(threads)) as engine,
        tempfile.TemporaryDirectory(prefix="pachi-patches-", dir=scratch_root) as scratch,
        ThreadPoolExecutor(cores) as pool,
        progress("Classifying", "patches", total=len(patches)) as bar,
    ):
        held = 0
        for patch, tiles in zip(
            patches, run_ahead(pool, tiles_of, patches, 4 * cores), strict=True
        ):
            rows.append(
                {
                    "path": printable(str(patch.path)),
                    "label": printable(patch.label),
                    "status": "ok",
                }
            )
            if isinstance(tiles, SlideError):
                rows[-1].update(status="failed", reason=printable(str(tiles)))
            else:
                waiting.append((rows[-1], tiles))
                held += len(tiles)
            if waiting and (held >= STORE_TILES or len(rows) == len(patches)):
                joined = np.concatenate([tiles for _, tiles in waiting])
                ends = np.cumsum([len(tiles) for _, tiles in waiting])
                parts = np.split(_classify(joined, engine, Path(scratch), cores), ends[:-1])
                for (row, _), probabilities in zip(waiting, parts, strict=True):
                    _fill(row, probabilities, model)
                waiting, held = [], 0
                bar.update(len(rows) - bar.n)
    path = Path(settings.results) / "patches.csv"
    probabilities_columns = [f"prob_{name}" for name in model.classes]
    write_csv(
        path, rows, ["path", "label", "predicted", *probabilities_columns, "status", "reason"]
    )
    return path


def raise_for_failed_patches(settings: Settings) -> None:
    path = Path(settings.results) / "patches.csv"
    with path.open(encoding="utf-8", newline="") as file:
        failed = [row["reason"] for row in csv.DictReader(file) if row["status"] == "failed"]
    if failed:
        raise PachiError(
            f"{len(failed):,} patch(es) failed; {path} has every row. The first: {failed[0]}"
        )
