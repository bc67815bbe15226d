"""`patches=`: a dataset through the same scorer as a slide, into patches.csv."""

import csv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from pachi._plumbing.csv_files import write_csv
from pachi._plumbing.pixels import Array
from pachi._plumbing.processes import run_ahead, usable_cores
from pachi._plumbing.progress import progress
from pachi.config import Settings
from pachi.datasets.discovery import printable
from pachi.datasets.images import at_scale
from pachi.datasets.patch import Patch
from pachi.datasets.patches import read_patches
from pachi.errors import InputError, PachiError, SlideError
from pachi.models.description import CATEGORY, Description, read_description
from pachi.scoring import open_scorer
from pachi.slides.stain import Stain, normalise

HELD_BYTES = 2**26  # A dataset of any size passes through in groups of about this size.


def _fill(row: dict[str, Any], probabilities: Array, model: Description) -> None:
    if not np.isfinite(probabilities).all():
        row.update(status="failed", reason="The model gave a non-finite output, even in fp32.")
        return
    leading = probabilities[model.columns(CATEGORY)].argmax()
    row["predicted"] = model.tasks[CATEGORY].classes[leading]
    row.update(zip((f"prob_{n}" for n in model.classes), probabilities.tolist(), strict=True))


def classify_patches(settings: Settings, threads: int | None = None) -> Path:
    """Every patch gets a row, with its reason if it failed."""
    model, cores = read_description(settings.model_folder), usable_cores(threads)
    patches = read_patches(Path(settings.patches or ""), settings.mpp)
    if model.mpp and not any(patch.has_scale for patch in patches):
        raise InputError(
            f"The patches in {settings.patches} have no pixel size. Add an mpp column to the "
            "sheet, or pass --config mpp=0.5."
        )

    def pixels_of(patch: Patch) -> Array | SlideError:
        try:
            return normalise(at_scale(patch, model.mpp), Stain(**model.stain))
        except SlideError as error:
            return error

    rows: list[dict[str, Any]] = []
    waiting: list[tuple[dict[str, Any], Array]] = []
    with (
        open_scorer(settings.model_folder, settings.compute(threads)) as scorer,
        ThreadPoolExecutor(cores) as pool,
        progress("Classifying", "patches", total=len(patches)) as bar,
    ):
        held = 0
        for patch, rgb in zip(patches, run_ahead(pool, pixels_of, patches, 4 * cores), strict=True):
            rows.append(
                {
                    "path": printable(str(patch.path)),
                    "label": printable(patch.label),
                    "status": "ok",
                }
            )
            if isinstance(rgb, SlideError):
                rows[-1].update(status="failed", reason=printable(str(rgb)))
            else:
                waiting.append((rows[-1], rgb))
                held += rgb.nbytes
            if waiting and (held >= HELD_BYTES or len(rows) == len(patches)):
                scored = scorer.images([rgb for _, rgb in waiting])
                for (row, _), probabilities in zip(waiting, scored, strict=True):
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
