"""Which slides a path stands for: one slide, a folder of them, or a sheet."""

import hashlib
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pachi.datasets.folders import log_skipped, walk
from pachi.datasets.sheets import SHEET_SUFFIXES, read_sheet
from pachi.errors import InputError, refuse

SLIDE_SUFFIXES = (
    *(".svs", ".tif", ".tiff", ".btf", ".tf8", ".ndpi", ".vms", ".vmu", ".scn", ".mrxs", ".bif"),
    *(".svslide", ".czi", ".avs", ".qptiff", ".jp2"),
)
# These get a row too, whose reason says how to convert them.
UNREAD_SUFFIXES = (
    *(".vsi", ".isyntax", ".i2syntax", ".kfb", ".sdpc", ".mds", ".mdsx", ".tmap"),
    *(".zvi", ".lif", ".nd2", ".oir"),
)
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp")
_ALL_SUFFIXES = (*SLIDE_SUFFIXES, *UNREAD_SUFFIXES, ".dcm", ".zarr", *PICTURE_SUFFIXES)
_PACKED = (".gz", ".bz2", ".xz", ".zst", ".zip", ".7z", ".tar", ".part", ".partial", ".crdownload")
MAX_SLIDES = 200_000
MAX_ID_LENGTH = 200
_SAFE_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_SIDE_PICTURE = re.compile(r"(^|[\W_])(label|macro|thumb|thumbnail|preview)$", re.IGNORECASE)
_SERIES_TAG = 0x0020000E
_NUMBERED = re.compile(r"\.\d+")  # DICOM files are often named by an identifier, 1.2.840.7.


@dataclass(frozen=True)
class Slide:
    name: str
    path: str
    parts: list[str] = field(default_factory=list)  # Its other files or folders.
    patient: str = ""
    label: str = ""
    mpp: float | None = None
    roi: str | None = None
    extra: dict[str, str] = field(default_factory=dict)

    @property
    def id(self) -> str:
        return slide_id(self.name)


def slide_id(name: str) -> str:
    """A name that is safe in a file name, a command and a link."""
    if _SAFE_ID.fullmatch(name) and len(name) <= MAX_ID_LENGTH:
        return name
    letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    slug = re.sub(r"[^A-Za-z0-9]+", "-", letters)[:60].strip("-") or "slide"
    return f"{slug}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def printable(file_name: str) -> str:
    """A file name as text, even if its bytes are not UTF-8."""
    return os.fsencode(file_name).decode(errors="replace")


def _name_of(path: Path) -> str:
    if _NUMBERED.fullmatch(path.suffix):
        return printable(path.name)
    return printable(re.sub(r"(?<=.)\.ome$", "", path.stem, flags=re.IGNORECASE))


def _is_zarr(folder: Path) -> bool:
    return folder.suffix.lower() == ".zarr"


def _is_dicom(path: Path) -> bool:
    """The standard gives its files no suffix, so those are known by their first bytes."""
    if path.suffix.lower() in (".dcm", ".dicom"):
        return True
    is_bare = not path.suffix or _NUMBERED.fullmatch(path.suffix)
    if is_bare and path.name.upper() != "DICOMDIR" and path.is_file():
        with suppress(OSError), path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    return False


def _series_of(path: Path) -> str | None:
    from pydicom.filereader import read_partial

    try:
        with path.open("rb") as file:
            header = read_partial(file, stop_when=lambda tag, *_: tag > _SERIES_TAG)
        return str(header.SeriesInstanceUID)
    except Exception:  # pydicom raises many kinds for a file that is cut short.
        return None


def _dicom_series(folder: Path, names: list[str]) -> list[list[Path]]:
    series: dict[str | None, list[Path]] = defaultdict(list)
    for name in names:
        if not name.startswith(".") and _is_dicom(folder / name):
            series[_series_of(folder / name)].append(folder / name)
    damaged = series.pop(None, [])
    if damaged and len(series) <= 1:
        # It leads the folder's one slide, which then fails: the rest may lack the finest level.
        return [[*damaged, *next(iter(series.values()), [])]]
    return [*series.values(), *([file] for file in damaged)]


def _slide_at(path: Path) -> Slide:
    """The slide that a file starts, with the files that belong to it."""
    parts: list[Path] = []
    if path.suffix.lower() == ".mrxs":
        parts = [path.with_suffix("")]
    elif path.suffix.lower() in (".vms", ".vmu"):
        parts = sorted(p for p in path.parent.iterdir() if p.name.startswith(path.stem))
    elif _is_dicom(path):
        series = _dicom_series(path.parent, sorted(os.listdir(path.parent)))
        parts = next((files for files in series if path in files), [])
    return Slide(_name_of(path), str(path), [str(part) for part in parts if part != path])


def _is_side_picture(stem: str, slide_stems: set[str]) -> bool:
    """Scanners leave a thumbnail or a label beside a slide, and a label may name the patient."""
    beginnings = (stem[: match.start()] for match in re.finditer(r"[\W_]|$", stem))
    return bool(_SIDE_PICTURE.search(stem)) or any(start in slide_stems for start in beginnings)


def _is_slide_file(path: Path) -> bool:
    """Scanners save labels as TIFF too, but never in a slide format: `2_macro.svs` is a slide."""
    if path.suffix.lower() in (".tif", ".tiff"):
        return not _SIDE_PICTURE.search(path.stem)
    return path.suffix.lower() in SLIDE_SUFFIXES + UNREAD_SUFFIXES


def _log_left_out(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.suffix.lower() in _ALL_SUFFIXES:
            log_skipped(path, "by its name, it is a slide's label or thumbnail")
        elif path.suffix.lower() in _PACKED and path.stem.lower().endswith(_ALL_SUFFIXES):
            log_skipped(path, "it is packed, or is still being copied")


def _slides_among(folder: Path, folders: list[str], names: list[str]) -> list[Slide]:
    """The slides that lie directly in a folder, given the names of its subfolders and files."""
    files = [folder / name for name in names]
    paths = [path for path in files if _is_slide_file(path)]
    paths += [folder / name for name in folders if _is_zarr(folder / name)]
    stems = {_name_of(path) for path in paths}
    paths += [
        path
        for path in files
        if path.suffix.lower() in PICTURE_SUFFIXES and not _is_side_picture(path.stem, stems)
    ]
    slides = list(map(_slide_at, paths))
    series = _dicom_series(folder, names)
    for first, *others in series:
        # DICOM files are named by number, and their folder by the slide.
        name = printable(folder.name) if len(series) == 1 and not paths else _name_of(first)
        slides.append(Slide(name, str(first), list(map(str, others))))
    return slides


def _slides_in(root: Path, subfolders: bool = True) -> Iterator[Slide]:
    if not root.is_dir() or _is_zarr(root):
        yield _slide_at(root)
        return
    for folder, folders, names in walk(root, _ALL_SUFFIXES):
        slides = _slides_among(folder, folders, names)
        owned = {part for slide in slides for part in (slide.path, *slide.parts)}
        _log_left_out(folder / name for name in names if str(folder / name) not in owned)
        folders[:] = [name for name in folders if subfolders and str(folder / name) not in owned]
        yield from slides


def _sheet_slides(sheet: Path, problems: list[str], columns: Sequence[str]) -> Iterator[Slide]:
    for row in read_sheet(sheet, problems, columns):
        path, roi, mpp = row.file("path", problems), row.file("roi", problems), row.mpp(problems)
        if not path:
            continue
        try:
            # A row is one slide, so a slip such as "/" must not search the whole disk.
            found = list(_slides_in(path, subfolders=False))
        except InputError as error:
            problems.append(row.problem(str(error)))
            continue
        if len(found) != 1:
            what = f"the folder {row['path']!r} holds {len(found)} slides. Name the slide's file."
            problems.append(row.problem(what))
            continue
        yield Slide(
            row["slide"] or found[0].name,
            found[0].path,
            found[0].parts,
            row["patient"],
            row["label"],
            mpp,
            str(roi) if roi else None,
            row.other_cells,
        )


def find_slides(source: Path, columns: Sequence[str] = ()) -> list[Slide]:
    """Raises InputError, listing every problem, before any work is done."""
    problems: list[str] = []
    is_sheet = source.suffix.lower() in SHEET_SUFFIXES and not source.is_dir()
    if source.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise InputError(f"{source} is in a format that is not read. Save it as xlsx or CSV.")
    slides: dict[str, Slide] = {}
    for slide in _sheet_slides(source, problems, columns) if is_sheet else _slides_in(source):
        if (first := slides.setdefault(slide.id, slide)) is not slide:
            problems.append(
                f"two slides are named {slide.name!r}: {first.path} and {slide.path}. Rename one, "
                "or tell them apart in a sheet's slide column."
            )
        if len(slides) > MAX_SLIDES:
            raise InputError(f"{source} has more than {MAX_SLIDES:,} slides. Split the cohort.")
    refuse(source, problems)
    if not slides:
        suffixes = " ".join((*SLIDE_SUFFIXES, ".dcm", ".zarr", *PICTURE_SUFFIXES))
        raise InputError(f"{source} holds no slides ({suffixes}).")
    return list(slides.values()) if is_sheet else sorted(slides.values(), key=lambda s: s.name)
