"""Which files in a results folder pachi made. Only those may be replaced or deleted."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pachi._plumbing.files import file_digest, read_json, remove, write_json
from pachi.errors import refuse
from pachi.store.layout import REPORTS, SLIDE_FILES, Layout, store_attributes

_RELEASED_TABLES = {
    "cohort.csv": b"slide,id,patient,status,",
    "patients.csv": b"patient,",
    "foci.csv": b"slide,focus,",
    "index.html": b"<!doctype html>",
    "patches.csv": b"path,label,predicted,",
}
_RELEASED_FOLDERS = {"validation": {"metrics.csv", "confusion.csv", "performance.png"}}
_CLOCK_SLACK_SECONDS = 2


def _names(folder: Path) -> list[str]:
    return sorted(name for name in os.listdir(folder) if name[0] != ".")


def _signature(path: Path) -> Any:
    """A file's hash, or those in a folder by name. Times would not outlast a copy.

    Nobody types into a zarr store, and its chunks are many, so it has only its names.
    """
    if not path.is_dir():
        return file_digest(path) if path.is_file() else None
    names = _names(path)
    return names if path.suffix == ".zarr" else {name: _signature(path / name) for name in names}


def _changed(path: Path, made: Any, sealed: float) -> Path | None:
    """The first file that is not as it was when it was ``sealed``. One that is gone is no loss."""
    try:
        if isinstance(made, dict):
            inner = (_changed(path / name, made.get(name), sealed) for name in _names(path))
            return next(filter(None, inner), None)
        if not isinstance(made, list):
            return None if made and file_digest(path) == made else path
        if not set(_names(path)) <= set(made):
            return path
        # Earlier releases recorded only the names in any folder, so times are all there is.
        files = () if path.suffix == ".zarr" else filter(Path.is_file, path.rglob("[!.]*"))
        return next((f for f in files if f.stat().st_mtime > sealed + _CLOCK_SLACK_SECONDS), None)
    except OSError:
        return path


def _describes_itself(path: Path) -> bool:
    """Stores, models and the feature cache are known by what they hold."""
    if path.suffix == ".zarr":
        return {"inputs", "versions", "format_version"} <= set(store_attributes(path))
    if path.parent.name == "models":
        return "format_version" in read_json(path / "model.json")
    return path.name == "features" and any(
        re.search("[0-9a-f]{16}", entry.name) for entry in path.glob("*")
    )


@dataclass(frozen=True)
class Product:
    """Files that are made together, and pachi's record of having made them.

    A job calls ``claim`` before it writes and ``seal`` afterwards, so what a kill leaves between
    the two is still known to be pachi's.
    """

    layout: Layout
    name: str
    paths: Sequence[Path]

    @property
    def _record_file(self) -> Path:
        return self.layout.state / "made" / f"{self.name}.json"

    def record(self) -> dict[str, Any]:
        return read_json(self._record_file)

    def _relative(self, path: Path) -> str:
        return str(path.relative_to(self.layout.root))

    def _made_before_records(self, path: Path) -> bool:
        """Release 0.1 kept no such records, so its files are known by their shape."""
        state = self.layout.state
        if not ((state / "receipts").is_dir() or (state / "errands").is_dir()):
            return False
        if not os.access(path, os.R_OK):
            return False
        if path.is_dir():
            names = set(_names(path))
            is_benchmark = path.parent.name == "benchmarks" and "results.md" in names
            return is_benchmark or names <= _RELEASED_FOLDERS.get(path.name, set())
        if path.name not in _RELEASED_TABLES:
            return False
        with path.open("rb") as file:
            return file.read(100).lower().startswith(_RELEASED_TABLES[path.name])

    def _obstacle(self, path: Path, record: dict[str, Any]) -> str | None:
        files_made = record.get("files", {})
        if _describes_itself(path) or (made := files_made.get(self._relative(path), [])) is None:
            return None
        sealed = self._record_file.stat().st_mtime if made else 0
        if not (changed := _changed(path, made, sealed)):
            return None
        if made:
            return f"{changed} has been changed or added to since pachi wrote it."
        if not record and self._made_before_records(path):
            return None
        return f"{path} was not made by pachi."

    def obstacles(self) -> list[str]:
        """What lies where these files go, and is not pachi's to replace."""
        present = list(filter(os.path.lexists, self.paths))
        record = self.record() if present else {}
        return list(filter(None, (self._obstacle(path, record) for path in present)))

    def remove(self, paths: Iterable[Path]) -> None:
        """Delete those of ``paths`` that pachi made."""
        record = self.record()
        for path in [p for p in paths if os.path.lexists(p) and not self._obstacle(p, record)]:
            remove(path)

    def claim(self) -> None:
        refuse_obstacles([self])
        files = self.record().get("files", {}) | dict.fromkeys(map(self._relative, self.paths))
        write_json(self._record_file, {"files": files})

    def seal(self, key: str | None = None, **notes: Any) -> None:
        """Record the files as they now are, and the ``key`` of what they were made from."""
        files = self.record().get("files", {})
        files |= {self._relative(path): _signature(path) for path in self.paths}
        files = {name: made for name, made in files.items() if (self.layout.root / name).exists()}
        write_json(self._record_file, {"files": files, "key": key, **notes})

    def expire(self) -> None:
        if record := self.record():
            write_json(self._record_file, record | {"key": None})

    def is_current(self, key: str) -> bool:
        record = self.record()
        return record.get("key") == key and all(
            (self.layout.root / name).exists() for name in record["files"]
        )


@dataclass(frozen=True)
class SlideProduct(Product):
    slide_id: str

    def _made_before_records(self, path: Path) -> bool:
        store = store_attributes(self.layout.of("store", self.slide_id))
        receipt = read_json(self.layout.of("receipt", self.slide_id))
        kinds = receipt.get("files") or (SLIDE_FILES if store and "run" not in store else ())
        return any(self.layout.of(kind, self.slide_id) == path for kind in kinds)

    def claim(self) -> None:
        """Also takes over the exports of release 0.1 that this run does not ask for."""
        if not self.record():
            every = (self.layout.of(kind, self.slide_id) for kind in SLIDE_FILES)
            old = [path for path in every if path.exists() and self._made_before_records(path)]
            if old:
                Product(self.layout, self.name, old).seal()
        super().claim()


def slide_product(layout: Layout, slide_id: str, extras: Iterable[str] = ()) -> Product:
    """A slide's reports and store, and the kinds in ``extras``."""
    if layout.encoder:
        return Product(layout, f"slides/{slide_id}", [layout.of("embedding", slide_id)])
    paths = [layout.of(kind, slide_id) for kind in (*REPORTS, "store", *extras)]
    return SlideProduct(layout, f"slides/{slide_id}", paths, slide_id)


def cohort_product(layout: Layout) -> Product:
    validation = [] if layout.encoder else [layout.root / "validation"]
    return Product(layout, "cohort", [*layout.cohort_files.values(), *validation])


def _inputs_among(places: set[str], inputs: Iterable[str]) -> Iterator[str]:
    """Inputs that are outputs too, or lie inside one, by whatever links they are named."""
    for given in inputs:
        place = os.path.realpath(given)
        while place not in places and place != os.path.dirname(place):
            place = os.path.dirname(place)
        if place in places:
            yield f"{given} is an input of this run, which would replace {place}."


def refuse_obstacles(products: Sequence[Product], inputs: Iterable[str] = ()) -> None:
    """Raise InputError if making ``products`` would harm a user's file or one of ``inputs``."""
    outputs = [os.path.split(path) for product in products for path in product.paths]
    folders = {folder: os.path.realpath(folder) for folder in {folder for folder, _ in outputs}}
    above = sorted({up for folder in map(Path, folders) for up in (folder, *folder.parents)})
    obstacles = [
        *(f"{up} is not a folder." for up in above if os.path.lexists(up) and not up.is_dir()),
        *_inputs_among({f"{folders[folder]}/{name}" for folder, name in outputs}, inputs),
        *(obstacle for product in products for obstacle in product.obstacles()),
    ]
    refuse(
        f"The results folder {products[0].layout.root}",
        list(dict.fromkeys(obstacles)),
        "pachi replaces only what it made. Move these away, or choose another results=.",
    )
