"""Patch datasets: BACH, BreaKHis, a folder of class folders, or a sheet."""

import csv
import re
from dataclasses import dataclass, replace
from pathlib import Path

from pachi.datasets.folders import walk
from pachi.datasets.labels import class_key, match_class
from pachi.datasets.sheets import SHEET_SUFFIXES, read_sheet
from pachi.errors import InputError, refuse

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")

BACH_CLASSES = ["normal", "benign", "in_situ", "invasive"]
BACH_FIELD_UM = (2048 * 0.42, 1536 * 0.42)
# By a file name's letters: the class, and where its hundred images start in the sorted dataset.
_BACH_PREFIXES = {
    "b": ("benign", 0),
    "is": ("in_situ", 100),
    "iv": ("invasive", 200),
    "n": ("normal", 300),
}
_BACH_NAME = re.compile(r"(b|is|iv|n)(\d{3})", re.IGNORECASE)
_BACH_TEST = [(41, 59), (60, 90), (139, 169), (240, 258), (260, 273), (345, 368)]

BREAKHIS_CODES = {
    "A": "adenosis",
    "F": "fibroadenoma",
    "PT": "phyllodes_tumor",
    "TA": "tubular_adenoma",
    "DC": "ductal_carcinoma",
    "LC": "lobular_carcinoma",
    "MC": "mucinous_carcinoma",
    "PC": "papillary_carcinoma",
}
SUBTYPES = list(BREAKHIS_CODES.values())
SUBTYPES_OF = {"benign": SUBTYPES[:4], "invasive": SUBTYPES[4:]}
# The scale at which its nuclei match BACH's (docs/model-card.md), and not the documented optics'.
BREAKHIS_MPP = {power: 90 / power for power in (40, 100, 200, 400)}
_BREAKHIS_NAME = re.compile(
    rf"SOB_[BM]_({'|'.join(BREAKHIS_CODES)})-\d+-(\d+)([A-Z]*)-(40|100|200|400)-\d+", re.IGNORECASE
)


@dataclass(frozen=True)
class Patch:
    """One image of a dataset. Its scale is ``mpp``, or ``field_um`` where copies get resized."""

    path: Path
    label: str = ""
    patient: str = ""
    mpp: float | None = None
    field_um: tuple[float, float] | None = None
    magnification: int | None = None
    section: str = ""  # BreaKHis: the case number with its section letters.
    test: bool = False  # BACH: on the test side of the leaderboard split.

    @property
    def has_scale(self) -> bool:
        return bool(self.mpp or self.field_um)


def breakhis_patch(path: Path) -> Patch | None:
    """What a BreaKHis file name says, whatever the folder layout."""
    if not (match := _BREAKHIS_NAME.fullmatch(path.stem)):
        return None
    code, case, letters, magnification = (part.upper() for part in match.groups())
    mpp = BREAKHIS_MPP[int(magnification)]
    return Patch(
        path,
        BREAKHIS_CODES[code],
        patient=case,
        field_um=(700 * mpp, 460 * mpp),
        magnification=int(magnification),
        section=case + letters,
    )


def bach_patch(path: Path) -> Patch | None:
    """What a BACH file name says, provided that its folder names the same class."""
    if not (match := _BACH_NAME.fullmatch(path.stem)):
        return None
    label, start = _BACH_PREFIXES[match[1].lower()]
    if class_key(path.parent.name) != class_key(label) or not 1 <= int(match[2]) <= 100:
        return None
    index = start + int(match[2]) - 1
    test = any(low <= index < high for low, high in _BACH_TEST)
    return Patch(path, label, field_um=BACH_FIELD_UM, test=test)


def _images(folder: Path) -> list[Path]:
    if not folder.exists():
        raise InputError(f"{folder} does not exist.")
    paths = [where / name for where, _, names in walk(folder) for name in names] or [folder]
    return [path.absolute() for path in paths if path.suffix.lower() in IMAGE_SUFFIXES]


def _once_each(
    patches: list[Patch | None], dataset: str, folder: Path, example: str
) -> list[Patch]:
    """Sorted by name. A dataset that was unpacked twice still counts once."""
    named = {patch.path.stem.upper(): patch for patch in reversed(patches) if patch}
    if not named:
        raise InputError(f"{folder} holds no {dataset} image, such as {example}.")
    return [named[name] for name in sorted(named)]


def read_breakhis(folder: Path) -> list[Patch]:
    patches = list(map(breakhis_patch, _images(folder)))
    return _once_each(patches, "BreaKHis", folder, "SOB_B_A-14-22549AB-100-001.png")


def read_bach(folder: Path) -> list[Patch]:
    """With patients, if a labels.csv in or beside the folder has `file` and `patient` columns."""
    patches = _once_each(list(map(bach_patch, _images(folder))), "BACH", folder, "Benign/b001.tif")
    patients: dict[str, str] = {}
    for labels in (folder / "labels.csv", folder.absolute().parent / "labels.csv"):
        if labels.is_file():
            for row in csv.DictReader(labels.read_text("utf-8-sig").splitlines()):
                patients.setdefault(Path(row.get("file") or "").stem, row.get("patient") or "")
    return [replace(patch, patient=patients.get(patch.path.stem, "")) for patch in patches]


def _sheet_patches(sheet: Path, mpp: float | None) -> list[Patch]:
    problems: list[str] = []
    patches = []
    for row in read_sheet(sheet, problems):
        path, own_mpp = row.file("path", problems), row.mpp(problems)
        if path:
            known = breakhis_patch(path) or bach_patch(path) or Patch(path, mpp=mpp)
            known = replace(known, mpp=own_mpp, field_um=None) if own_mpp else known
            label, patient = row["label"] or known.label, row["patient"] or known.patient
            patches.append(replace(known, label=label, patient=patient))
    refuse(sheet, problems)
    return patches


def read_patches(source: Path, mpp: float | None = None) -> list[Patch]:
    """A sheet's patches, or a folder's, each labelled by the folder that holds it."""
    if source.suffix.lower() in SHEET_SUFFIXES and not source.is_dir():
        patches = _sheet_patches(source, mpp)
    else:
        root = source.absolute()
        patches = [
            breakhis_patch(path)
            or bach_patch(path)
            or Patch(path, "" if root in (path, path.parent) else path.parent.name, mpp=mpp)
            for path in _images(source)
        ]
    if not patches:
        raise InputError(f"{source} holds no images ({', '.join(IMAGE_SUFFIXES)}).")
    return same_spelling(patches)


def same_spelling(patches: list[Patch]) -> list[Patch]:
    """Labels that differ only in case or spacing, all spelt as the first of them."""
    spellings = list(dict.fromkeys(patch.label for patch in patches))
    canonical = {label: match_class(label, spellings) or label for label in spellings}
    return [replace(patch, label=canonical[patch.label]) for patch in patches]
