"""Where everything lies under a results folder. Light enough for the Snakefile."""

from dataclasses import dataclass
from functools import cached_property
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
_STORES = ("store", "tile_store")
SLIDE_FILES = {
    **REPORTS,
    **EXPORTS,
    "store": ("stores", ".zarr"),
    "tile_store": ("tile_stores", ".zarr"),
}


@dataclass(frozen=True)
class Layout:
    root: Path
    encoder: str = ""  # The run that embeds has state and logs of its own, for each encoder.

    @cached_property
    def _kinds(self) -> dict[str, tuple[Path, str]]:
        files = {kind: (self.root / folder, end) for kind, (folder, end) in SLIDE_FILES.items()}
        if self.encoder:
            files = {"embedding": (self.embeddings, ".h5")} | {
                kind: (self.state / SLIDE_FILES[kind][0], ".zarr") for kind in _STORES
            }
        hidden = {"receipt": ("receipts", ".json"), "subtype_store": ("subtypes", ".zarr")}
        return files | {kind: (self.state / name, end) for kind, (name, end) in hidden.items()}

    def of(self, kind: str, slide_id: str) -> Path:
        folder, suffix = self._kinds[kind]
        return folder / f"{slide_id}{suffix}"

    def slide_id_of(self, path: Path) -> str | None:
        """If ``path`` is one of a slide's files."""
        ends = (end for folder, end in self._kinds.values() if folder == path.parent)
        return next((path.name.removesuffix(end) for end in ends if path.name.endswith(end)), None)

    @property
    def embeddings(self) -> Path:
        return self.root / "embeddings" / self.encoder

    @property
    def state(self) -> Path:
        state = self.root / STATE_FOLDER
        return state / "embeddings" / self.encoder if self.encoder else state

    @property
    def runs(self) -> Path:
        """A numbered folder for each run, with its plan and the markers of its jobs."""
        return self.state / "runs"

    @property
    def logs(self) -> Path:
        return self.root / "logs" / (self.encoder and f"embed.{self.encoder}")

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
        return [folder for folder, _ in self._kinds.values()]

    @property
    def cohort_files(self) -> dict[str, Path]:
        if self.encoder:
            return {"cohort": self.embeddings.with_name(f"{self.encoder}.csv")}
        names = {
            "cohort": "cohort.csv",
            "patients": "patients.csv",
            "foci": "foci.csv",
            "summary": "summary.csv",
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
