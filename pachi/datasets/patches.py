"""Patch datasets that users bring: a folder of class folders, or a sheet."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pachi.datasets.bach import bach_patch
from pachi.datasets.breakhis import breakhis_patch
from pachi.datasets.labels import class_key, match_class
from pachi.datasets.patch import IMAGE_SUFFIXES, Patch, list_images
from pachi.datasets.sheets import SHEET_SUFFIXES, read_sheet
from pachi.datasets.spelling import whole_number
from pachi.errors import InputError, refuse

_BACH_FOLDER = re.compile(r"photos|.*(bach|iciar).*", re.IGNORECASE)
_SUBTYPE_COLUMNS = ("subtype", "tumourtype", "tumortype")


def _patch(path: Path, label: str, mpp: float | None) -> Patch:
    """Anyone may name a file benign/b001.png, so BACH is also known by the folder above."""
    if known := breakhis_patch(path):
        return known
    if _BACH_FOLDER.fullmatch(path.parent.parent.name) and (known := bach_patch(path)):
        return replace(known, mpp=mpp, field_um=None) if mpp else known
    return Patch(path, label, mpp=mpp)


def _sheet_patches(sheet: Path, mpp: float | None, columns: Sequence[str]) -> list[Patch]:
    problems: list[str] = []
    patches = []
    for row in read_sheet(sheet, problems, columns):
        path, own_mpp = row.file("path", problems), row.mpp(problems)
        if path:
            known = _patch(path, "", mpp)
            known = replace(known, mpp=own_mpp, field_um=None) if own_mpp else known
            label = whole_number(row["label"]) or known.label
            patient = row["patient"] or known.patient
            patches.append(
                replace(known, label=label, patient=patient, **site_and_subtype(row.other_cells))
            )
    refuse(sheet, problems)
    return patches


def site_and_subtype(cells: Mapping[str, str]) -> dict[str, Any]:
    """Those fields of a Patch, from a sheet's other columns."""
    by_key = {class_key(name): text for name, text in cells.items()}
    subtype = next((by_key[name] for name in _SUBTYPE_COLUMNS if name in by_key), "")
    return {"site": by_key.get("site", ""), "subtype": subtype}


def read_patches(
    source: Path, mpp: float | None = None, columns: Sequence[str] = ()
) -> list[Patch]:
    """A sheet's patches, or a folder's, each labelled by the folder that holds it."""
    if source.suffix.lower() in SHEET_SUFFIXES and not source.is_dir():
        patches = _sheet_patches(source, mpp, columns)
    else:
        root = source.absolute()
        patches = [
            _patch(path, "" if root in (path, path.parent) else path.parent.name, mpp)
            for path in list_images(source)
        ]
    if not patches:
        raise InputError(f"{source} holds no images ({', '.join(IMAGE_SUFFIXES)}).")
    return same_spelling(patches)


def same_spelling(patches: list[Patch]) -> list[Patch]:
    """Labels that differ only in case or spacing, all spelt as the first of them."""
    spellings = list(dict.fromkeys(patch.label for patch in patches))
    canonical = {label: match_class(label, spellings) or label for label in spellings}
    return [replace(patch, label=canonical[patch.label]) for patch in patches]
