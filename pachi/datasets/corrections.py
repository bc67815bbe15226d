"""Reviews as training data: the reviewed scans, with the tissue that each answer stands for."""

import logging
import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from pachi._plumbing.csv_files import as_typed
from pachi.datasets.discovery import Slide, find_slides
from pachi.datasets.fingerprint import content_id, scan_of
from pachi.datasets.reviews import NOT_ASSESSABLE, Review, read_reviews, whole_slide
from pachi.datasets.sheets import read_sheet
from pachi.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReviewedSlide(Slide):
    # Label and WKT. A later one lies over an earlier, and an empty label only covers.
    outlines: tuple[tuple[str, str], ...] = ()


def _outlines(said: list[Review]) -> tuple[tuple[str, str], ...]:
    """What was said of a focus lies over what was said of its slide."""
    last: dict[str, Review] = {}
    for review in filter(None, (whole_slide(said), *(r for r in said if r.focus))):
        last.pop(review.outline, None)  # An answer for the same tissue takes its place.
        last[review.outline] = review
    in_order = (review for review in last.values() if review.outline)
    return tuple(("" if r.label == NOT_ASSESSABLE else r.answer, r.outline) for r in in_order)


def _paths_now(reviews: Path) -> dict[str, str]:
    """By scan, from the cohort's table, which follows a slide that was renamed or moved."""
    table = reviews.with_name("cohort.csv")
    rows = read_sheet(table, []) if table.is_file() else []
    return {row["scan"]: as_typed(row["path"]) for row in rows if row["scan"]}


def _scan_of(review: Review, path_now: str, file: Path) -> Slide | None:
    if not (paths := list(filter(os.path.exists, (review.path, path_now)))):
        raise InputError(f"{file} reviews {review.slide}, which is no longer at {review.path}.")
    found = (slide for path in paths for slide in find_slides(Path(path)))
    return next((slide for slide in found if review.scan in ("", scan_of(content_id(slide)))), None)


def reviewed_slides(path: Path) -> list[Slide]:
    by_scan, paths_now = defaultdict(list), _paths_now(path)
    for review in read_reviews(path):
        by_scan[review.scan, review.path if not paths_now.get(review.scan) else ""].append(review)
    slides: list[Slide] = []
    for (scan, _), said in by_scan.items():
        last, outlines = said[-1], _outlines(said)
        if not any(label for label, _ in outlines):
            log.warning("%s is left out: no answer marks a place on it.", last.slide)
        elif not (found := _scan_of(last, paths_now.get(scan, ""), path)):
            log.warning("%s is left out: its file is not the scan that was reviewed.", last.slide)
        else:
            mpp = float(last.mpp) if last.mpp else None
            slides.append(
                ReviewedSlide(
                    last.slide, found.path, found.parts, last.patient, mpp=mpp, outlines=outlines
                )
            )
    return slides
