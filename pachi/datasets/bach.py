"""ICIAR 2018 BACH, part A: what its file names say."""

import csv
import re
from dataclasses import replace
from pathlib import Path

from pachi.datasets.labels import class_key
from pachi.datasets.patch import Patch, list_images, once_each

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


def read_bach(folder: Path) -> list[Patch]:
    """With patients, if a labels.csv in or beside the folder has `file` and `patient` columns."""
    patches = once_each(
        list(map(bach_patch, list_images(folder))), "BACH", folder, "Benign/b001.tif"
    )
    patients: dict[str, str] = {}
    for labels in (folder / "labels.csv", folder.absolute().parent / "labels.csv"):
        if labels.is_file():
            for row in csv.DictReader(labels.read_text("utf-8-sig").splitlines()):
                patients.setdefault(Path(row.get("file") or "").stem, row.get("patient") or "")
    return [replace(patch, patient=patients.get(patch.path.stem, "")) for patch in patches]
