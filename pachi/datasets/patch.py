"""One image of a patch dataset, and listing such images."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pachi.datasets.folders import walk
from pachi.errors import InputError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")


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
    site: str = ""  # The laboratory.
    subtype: str = ""
    source: str = ""  # In training, the name of its source.
    # If it was cut from a slide: its name, the tile's row and column, and the slide's stain.
    slide: str = ""
    place: tuple[int, int] | None = None
    stain: dict[str, Any] | None = field(default=None, hash=False)
    surroundings: Path | None = None  # The tile amid its neighbours, as the wide view sees it.

    @property
    def has_scale(self) -> bool:
        return bool(self.mpp or self.field_um)


def list_images(folder: Path) -> list[Path]:
    if not folder.exists():
        raise InputError(f"{folder} does not exist.")
    paths = [where / name for where, _, names in walk(folder) for name in names] or [folder]
    return [path.absolute() for path in paths if path.suffix.lower() in IMAGE_SUFFIXES]


def once_each(patches: list[Patch | None], dataset: str, folder: Path, example: str) -> list[Patch]:
    """Sorted by name. A dataset that was unpacked twice still counts once."""
    named = {patch.path.stem.upper(): patch for patch in reversed(patches) if patch}
    if not named:
        raise InputError(f"{folder} holds no {dataset} image, such as {example}.")
    return [named[name] for name in sorted(named)]
