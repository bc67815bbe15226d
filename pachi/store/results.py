"""A results folder as pandas and dask objects."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dask.array
import pandas as pd

from pachi._plumbing.csv_files import as_typed
from pachi.datasets.discovery import slide_id
from pachi.errors import InputError
from pachi.store.layout import Layout
from pachi.store.predictions import Predictions


def read_table(path: Path, also: Sequence[str] = ()) -> pd.DataFrame:
    """Only our own figures become numbers: a slide named 007 or NA keeps its name."""
    table = pd.read_csv(path, dtype=str, keep_default_na=False)
    figures = (
        r"confidence|subtype_probability|mpp|tiles|slides(_called|_open|_not_assessable)?|max_risk"
        r"|(tissue|(final_)?tumour|area_.*|excluded_.*|min_area|certain_area)_mm2|foci|largest_focus_mm"
        r"|tumour_(score|fraction)|min_(confidence.*|fraction)|focus_confidence"
        r"|(subtype_)?prob_.*"
    )
    for column in table:
        if column in also or re.fullmatch(figures, column):
            table[column] = pd.to_numeric(table[column], errors="coerce")
        else:
            table[column] = table[column].map(as_typed)
    return table


class SlideResult:
    def __init__(self, store: Path) -> None:
        self._store = Predictions(store)

    @property
    def provenance(self) -> dict[str, Any]:
        """The versions, settings, model, fingerprint, grid and stain fit behind the result."""
        return self._store.attributes

    @property
    def tiles(self) -> pd.DataFrame:
        """As tiles/<id>.csv, in level-0 pixels."""
        return pd.DataFrame(self._store.table())

    @property
    def arrays(self) -> dict[str, Any]:
        """Every array of the store, as a lazy dask array."""
        return {
            name: dask.array.from_zarr(array) for name, array in sorted(self._store.group.arrays())
        }


class Results:
    def __init__(self, folder: Path) -> None:
        self._layout = Layout(folder)

    def _table(self, kind: str, *figures: str) -> pd.DataFrame:
        if not (path := self._layout.cohort_files[kind]).is_file():
            raise InputError(
                f"{path} is not written yet. `pachi status` says where the run stands."
            )
        return read_table(path, figures)

    @property
    def cohort(self) -> pd.DataFrame:
        return self._table("cohort")

    @property
    def patients(self) -> pd.DataFrame:
        return self._table("patients")

    @property
    def summary(self) -> pd.DataFrame:
        return self._table("summary")

    @property
    def foci(self) -> pd.DataFrame:
        return self._table("foci", "focus", "score", "area_mm2", "diameter_mm", "x", "y")

    def slide(self, name: str) -> SlideResult:
        """By its name or its id."""
        if not (store := self._layout.of("store", slide_id(name))).is_dir():
            raise InputError(f"{self._layout.root} has no result for a slide named {name!r}.")
        return SlideResult(store)


def open_results(folder: str | os.PathLike[str] = "results") -> Results:
    if not Path(folder).is_dir():
        raise InputError(f"{folder} is not a results folder: it does not exist.")
    return Results(Path(folder))
