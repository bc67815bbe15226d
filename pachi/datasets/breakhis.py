"""BreaKHis: what its file names say."""

import re
from pathlib import Path

from pachi.datasets.folders import walk
from pachi.datasets.patch import Patch, list_images, once_each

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
OFFICIAL_FOLDS = 5
SUBTYPES = list(BREAKHIS_CODES.values())
SUBTYPES_OF = {"benign": SUBTYPES[:4], "invasive": SUBTYPES[4:]}
# The scale at which its nuclei match BACH's (docs/model-card.md), and not the documented optics'.
BREAKHIS_MPP = {power: 90 / power for power in (40, 100, 200, 400)}
_BREAKHIS_NAME = re.compile(
    rf"SOB_[BM]_({'|'.join(BREAKHIS_CODES)})-\d+-(\d+)([A-Z]*)-(40|100|200|400)-\d+", re.IGNORECASE
)


CATEGORY_OF = {name: category for category, names in SUBTYPES_OF.items() for name in names}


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


def read_breakhis(folder: Path) -> list[Patch]:
    patches = list(map(breakhis_patch, list_images(folder)))
    return once_each(patches, "BreaKHis", folder, "SOB_B_A-14-22549AB-100-001.png")


def read_official_folds(folder: Path) -> list[dict[str, str]]:
    """For each dsfold file in or beside the dataset, each image's side."""
    found = {name: where / name for where, _, names in walk(folder) for name in names}
    beside = folder.absolute().parent
    folds = []
    for name in (f"dsfold{number}.txt" for number in range(1, OFFICIAL_FOLDS + 1)):
        paths = (found.get(name), beside / name, beside / "lists" / name, beside / "mkfold" / name)
        if path := next((path for path in paths if path and path.is_file()), None):
            lines = [line.split("|") for line in path.read_text("utf-8-sig").split()]
            folds.append({Path(line[0]).stem: line[-1] for line in lines})
    return folds
