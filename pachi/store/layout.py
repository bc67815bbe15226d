"""Where everything lies under a results folder. Light enough for the Snakefile."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pachi._plumbing.files import read_json
from pachi.datasets.folders import STATE_FOLDER

STORE_FORMAT_VERSION = 1
# A slide's files, by kind: the folder and the suffix.
REPORTS = {
    "report": ("reports", ".csv"),
    "tiles": ("tiles", ".csv"),
    "heatmap": ("heatmaps", ".png"),
    "qupath": ("qupath", ".geojson"),
    "page": ("pages", ".html"),
}
EXPORTS = {
    "ome-zarr": ("exports/ome-zarr", ".ome.zarr"),
    "tiatoolbox": ("exports/tiatoolbox", ".db"),
    "features": ("exports/features", ".h5"),
}
SLIDE_FILES = {
    **REPORTS,
    **EXPORTS,
    "store": ("stores", ".zarr"),
    "tile_store": ("tile_stores", ".zarr"),
}
_KINDS = {**SLIDE_FILES, "receipt": (f"{STATE_FOLDER}/receipts", ".json")}


@dataclass(frozen=True)
class Layout:
    root: Path

    def of(self, kind: str, slide_id: str) -> Path:
        folder, suffix = _KINDS[kind]
        return self.root / f"{folder}/{slide_id}{suffix}"

    @property
    def state(self) -> Path:
        return self.root / STATE_FOLDER

    @property
    def runs(self) -> Path:
        """A numbered folder for each run, with its plan and the markers of its jobs."""
        return self.state / "runs"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def features(self) -> Path:
        """Training's cache."""
        return self.root / "features"

    @property
    def reviews(self) -> Path:
        """The user's data: no run deletes or rewrites it."""
        return self.root / "reviews.csv"

    @property
    def slide_folders(self) -> list[Path]:
        return [self.root / folder for folder, _ in _KINDS.values()]

    @property
    def cohort_files(self) -> dict[str, Path]:
        names = {
            "cohort": "cohort.csv",
            "patients": "patients.csv",
            "foci": "foci.csv",
            "page": "index.html",
            "script": "cohort.js",
            "methods": "methods.txt",
        }
        return {kind: self.root / name for kind, name in names.items()}


def store_attributes(store: Path) -> dict[str, Any]:
    """A store's attributes, read without zarr; empty if there is no store."""
    return dict(read_json(store / "zarr.json").get("attributes", {}))


def data_bytes(store: Path) -> int:
    """The size of a store's arrays. A store records it, which shows up a lost or cut chunk."""
    return sum(file.stat().st_size for file in store.glob("*/c*"))


def is_whole(store: Path) -> bool:
    return store_attributes(store).get("data_bytes") == data_bytes(store)
