"""reviews.csv: what reviewers said. It is the user's data, so rows are only ever added."""

import fcntl
import logging
import os
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import astuple, dataclass, fields
from itertools import islice
from pathlib import Path

from pachi._plumbing.csv_files import as_typed, csv_text
from pachi.datasets.discovery import Slide, find_slides
from pachi.datasets.sheets import HEADER_WITHIN_ROWS, Row, read_sheet
from pachi.datasets.spelling import plain
from pachi.errors import InputError, refuse

log = logging.getLogger(__name__)

MAX_NOTE_CHARACTERS = 2000


@dataclass(frozen=True)
class Review:
    time: str
    reviewer: str
    slide: str
    patient: str
    focus: str  # Its number then; `added` for a place that the model missed; empty for the slide.
    x: str
    y: str
    called: str  # What the model said.
    label: str  # What the reviewer says.
    note: str
    path: str
    mpp: str
    outline: str  # The tissue that the label applies to: WKT, in level-0 pixels.


@dataclass(frozen=True)
class ReviewedSlide(Slide):
    outlines: tuple[tuple[str, str], ...] = ()  # Label and WKT. A later one lies over an earlier.


COLUMNS = [field.name for field in fields(Review)]
_HEADER = csv_text([COLUMNS]).encode()


def holds_reviews(path: Path) -> bool:
    """By its header, with any separator, and below any title."""
    with suppress(OSError), path.open("rb") as file:
        lines = islice(file.read(2**16).lower().splitlines(), HEADER_WITHIN_ROWS)
        names = {name.encode() for name in COLUMNS}
        return any(names <= set(re.findall(rb"\w+", line)) for line in lines)
    return False


def _review(row: Row, problems: list[str]) -> Review:
    typed = {name.casefold(): as_typed(text) for name, text in row.cells.items()}
    cells = {name: typed.get(name, "") for name in COLUMNS}
    cells["focus"], cells["mpp"] = plain(cells["focus"]), str(row.mpp(problems) or "")
    problems += [row.problem(f"{name} is empty.") for name in ("slide", "label") if not cells[name]]
    if not re.fullmatch(r"\d*|added", cells["focus"]):
        problems.append(row.problem(f"focus {typed['focus']!r} is not a number, added or empty."))
    return Review(**cells)


def read_reviews(path: Path) -> list[Review]:
    """In the order given. None if the file is absent, or is some other table."""
    if not holds_reviews(path):
        if path.is_file() and path.stat().st_size:
            log.warning(
                "%s lacks the columns that `pachi view` writes, so it is not read. If it holds "
                'reviews, save it as "CSV UTF-8" with the columns %s.',
                path,
                ", ".join(COLUMNS),
            )
        return []
    problems: list[str] = []
    reviews = [_review(row, problems) for row in read_sheet(path, problems)]
    refuse(path, problems, "Mend or delete those rows.")
    return reviews


def add_review(path: Path, review: Review) -> None:
    """One write under a lock, on disk before this returns."""
    with path.open("a+b", buffering=0) as file:
        with suppress(OSError):  # Some cluster file systems have no locks.
            fcntl.flock(file, fcntl.LOCK_EX)
        size, before = file.seek(0, os.SEEK_END), _HEADER
        if size:
            start = os.pread(file.fileno(), len(_HEADER) + 3, 0).removeprefix(b"\xef\xbb\xbf")
            if not start.lower().startswith(_HEADER.strip()):
                raise InputError(
                    f"{path.name} has other columns or separators than pachi writes, so nothing "
                    "was added to it. Save it with commas and its first columns, or rename it."
                )
            before = b"" if os.pread(file.fileno(), 1, size - 1) == b"\n" else b"\n"
        row = before + csv_text([astuple(review)]).encode(errors="replace")
        if file.write(row) != len(row):
            file.truncate(size)  # Half a row would spoil the next.
            raise InputError("The disk is full, so the review was not saved.")
        os.fsync(file.fileno())


def slide_reviews(reviews: list[Review]) -> dict[str, Review]:
    """The last word on each slide as a whole."""
    return {review.slide: review for review in reviews if not review.focus}


def reviewed_slides(path: Path) -> list[Slide]:
    """For training. What was said of a focus lies over what was said of its slide."""
    reviews = read_reviews(path)
    by_slide = defaultdict(list)
    for review in (*slide_reviews(reviews).values(), *(r for r in reviews if r.focus)):
        by_slide[review.slide].append(review)
    slides: list[Slide] = []
    for name, said in by_slide.items():
        if not (outlines := tuple((r.label, r.outline) for r in said if r.outline)):
            log.warning("%s is left out: its review marks no place. Add a focus to it.", name)
            continue
        last = said[-1]
        if not os.path.exists(last.path):
            raise InputError(f"{path} reviews {name}, which is no longer at {last.path}.")
        (found,) = find_slides(Path(last.path))
        mpp = float(last.mpp) if last.mpp else None
        slides.append(
            ReviewedSlide(name, found.path, found.parts, last.patient, mpp=mpp, outlines=outlines)
        )
    return slides
