"""reviews.csv: what reviewers said. It is the user's data, so rows are only ever added."""

import csv
import fcntl
import logging
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from itertools import islice
from pathlib import Path

from pachi._plumbing.csv_files import as_typed, csv_text
from pachi._plumbing.files import digest, read_json, write_json
from pachi.datasets.folders import STATE_FOLDER
from pachi.datasets.labels import match_class
from pachi.datasets.sheets import HEADER_WITHIN_ROWS, SEPARATORS, Row, read_sheet
from pachi.datasets.spelling import plain
from pachi.errors import InputError, refuse

log = logging.getLogger(__name__)

MAX_NOTE_CHARACTERS = 2000
ADDED = "added"
# The labels that name no class. The second withdraws an answer, or carries a note alone.
NOT_ASSESSABLE, NO_ANSWER = "not_assessable", "no_answer"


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
    scan: str = ""  # The slide's content, whatever its name: see ``scan_of``.

    @property
    def answer(self) -> str:
        return "" if self.label == NO_ANSWER else self.label

    @property
    def key(self) -> str:
        """What a spreadsheet leaves as it is."""
        return digest(self.time, self.path or self.slide)


COLUMNS = [field.name for field in fields(Review)]
_NEEDED = COLUMNS[:-1]  # Files from before release 0.5 have no `scan`.


def _header(start: bytes) -> str | None:
    """That line of a file, with any separator, and below any title."""
    lines = islice(start.decode("utf-8-sig", "replace").lower().splitlines(), HEADER_WITHIN_ROWS)
    return next((line for line in lines if set(_NEEDED) <= set(re.findall(r"\w+", line))), None)


def holds_reviews(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return bool(_header(file.read(2**16)))
    return False


def _scans_file(path: Path) -> Path:
    return path.parent / STATE_FOLDER / "review-scans.json"


def remember_scans(path: Path, scans: Mapping[str, str]) -> None:
    """For rows that do not name their scan, by ``Review.key``."""
    if scans:
        write_json(_scans_file(path), read_json(_scans_file(path)) | dict(scans))


def _review(row: Row, problems: list[str]) -> Review:
    typed = {name.casefold(): as_typed(text) for name, text in row.cells.items()}
    cells = {name: typed.get(name, "") for name in COLUMNS}
    cells |= {name: plain(cells[name]) for name in ("focus", "x", "y", "scan")}
    cells["mpp"] = str(row.mpp(problems) or "")
    cells["label"] = match_class(cells["label"], (NOT_ASSESSABLE, NO_ANSWER)) or cells["label"]
    problems += [row.problem(f"{name} is empty.") for name in ("slide", "label") if not cells[name]]
    if not re.fullmatch(rf"\d*|{ADDED}", cells["focus"]):
        problems.append(row.problem(f"focus {typed['focus']!r} is not a number, added or empty."))
    elif cells["focus"] and not all(re.fullmatch(r"-?\d{1,12}", cells[name]) for name in "xy"):
        problems.append(row.problem("a focus needs its x and y, in whole pixels."))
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
    known = read_json(_scans_file(path))
    return [r if r.scan else replace(r, scan=known.get(r.key, "")) for r in reviews]


def add_review(path: Path, review: Review) -> None:
    """In the file's own columns. One write under a lock, on disk before this returns."""
    with path.open("a+b", buffering=0) as file:
        with suppress(OSError):  # Some cluster file systems have no locks.
            fcntl.flock(file, fcntl.LOCK_EX)
        size, columns, separator = file.seek(0, os.SEEK_END), COLUMNS, ","
        before = csv_text([COLUMNS])
        if size:
            if not (header := _header(os.pread(file.fileno(), 2**16, 0))):
                raise InputError(
                    f"{path.name} has other columns than pachi writes, so nothing was added to "
                    'it. Save it as "CSV UTF-8" with its first columns, or rename it.'
                )
            separator = max(SEPARATORS, key=header.count)
            columns = [name.strip() for name in next(csv.reader([header], delimiter=separator))]
            before = "" if os.pread(file.fileno(), 1, size - 1) == b"\n" else "\n"
        if "scan" not in columns:
            remember_scans(path, {review.key: review.scan})
        row = (before + csv_text([map(vars(review).get, columns)], separator)).encode(
            errors="replace"
        )
        if file.write(row) != len(row):
            file.truncate(size)  # Half a row would spoil the next.
            raise InputError("The disk is full, so the review was not saved.")
        os.fsync(file.fileno())


def whole_slide(reviews: Sequence[Review]) -> Review | None:
    """Of one slide's reviews, the last word on it as a whole."""
    return next((review for review in reversed(reviews) if not review.focus), None)
