"""reviews.csv: what reviewers said. It is the user's data, so rows are only ever added."""

import fcntl
import logging
import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from pachi._plumbing.csv_files import as_typed, csv_text
from pachi.datasets.discovery import Slide, find_slides
from pachi.datasets.sheets import read_sheet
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
    """By its header, with any separator."""
    with suppress(OSError), path.open("rb") as file:
        header = file.readline(1000).lower()
        return all(name.encode() in header for name in COLUMNS)
    return False


def read_reviews(path: Path) -> list[Review]:
    """In the order given. None if the file is absent, or is some other table."""
    if not holds_reviews(path):
        if path.is_file() and path.stat().st_size:
            log.warning("%s lacks the columns that `pachi view` writes, so it is not read.", path)
        return []
    problems: list[str] = []
    rows = read_sheet(path, problems)
    refuse(path, problems)
    return [Review(*(as_typed(row[name]) for name in COLUMNS)) for row in rows]


def add_review(path: Path, review: Review) -> None:
    """One write under a lock, on disk before this returns."""
    with path.open("a+b", buffering=0) as file:
        with suppress(OSError):  # Some cluster file systems have no locks.
            fcntl.flock(file, fcntl.LOCK_EX)
        size, before = file.seek(0, os.SEEK_END), _HEADER
        if size:
            start = os.pread(file.fileno(), len(_HEADER) + 3, 0).removeprefix(b"\xef\xbb\xbf")
            if not start.startswith(_HEADER.strip()):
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
        mpp = float(last.mpp.replace(",", ".")) if last.mpp else None
        slides.append(
            ReviewedSlide(name, found.path, found.parts, last.patient, mpp=mpp, outlines=outlines)
        )
    return slides
