"""The places on a slide that can be answered for: the model's foci, and those that reviewers add.

An answer holds for the tiles that it was given for, and not for a focus's number. So when a new
threshold or model joins two foci, each keeps its own answer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import shapely

from pachi._plumbing.pixels import Array
from pachi.aggregate.foci import Focus
from pachi.datasets.reviews import ADDED, NOT_ASSESSABLE, Review
from pachi.reports.outlines import focus_outline
from pachi.store.predictions import Predictions

FOCUS_COLUMNS = [
    *("slide", "focus", "category", "score", "area_mm2", "diameter_mm", "x", "y"),
    *("review", "review_note", "found_by"),
]
OPEN, CONFIRMED, DISMISSED = "open", "confirmed", "dismissed"
PLACE_COLOURS = {
    OPEN: "#000000",
    CONFIRMED: "#A40E26",
    DISMISSED: "#6E7781",
    NOT_ASSESSABLE: "#8250DF",
}


@dataclass(frozen=True)
class Place:
    number: int
    x: int  # In level-0 pixels: the centre of a focus's best tile, or where a reviewer pointed.
    y: int
    outline: Any
    area_mm2: float | None
    focus: Focus | None  # None if the model has none there.
    said: Review | None
    state: str

    @property
    def answer(self) -> str:
        return self.said.answer if self.said else ""

    @property
    def row(self) -> dict[str, Any]:
        """As in foci.csv."""
        focus = self.focus
        return {
            "focus": self.number,
            "category": focus.category if focus else "",
            "score": focus and round(focus.score, 4),
            "area_mm2": self.area_mm2 and round(self.area_mm2, 4),
            "diameter_mm": focus and round(focus.diameter_mm, 2),
            "x": self.x,
            "y": self.y,
            "review": self.answer,
            "review_note": self.said.note if self.said else "",
            "found_by": "model" if focus else "reviewer",
        }


def _state(said: Review | None, tumour: Sequence[str]) -> str:
    if not (said and said.answer):
        return OPEN
    if said.answer == NOT_ASSESSABLE:
        return NOT_ASSESSABLE
    return CONFIRMED if said.answer in tumour else DISMISSED


def _outline(review: Review) -> Any:
    """A row that was typed by hand may have only its point."""
    outline = shapely.from_wkt(review.outline or None, on_invalid="ignore")
    if outline is None or outline.is_empty:
        return shapely.Point(int(review.x), int(review.y))
    return shapely.make_valid(outline)


def _cells(store: Predictions, review: Review) -> Array:
    """Which tiles of the grid it was given for, whether or not they voted."""
    grid, outline = store.grid, _outline(review)
    rows, columns = np.ogrid[: grid.rows, : grid.columns]
    left, top = grid.x + columns * grid.step_x, grid.y + rows * grid.step_y
    x, y = int(review.x) - left, int(review.y) - top
    under = (x >= 0) & (x < grid.step_x) & (y >= 0) & (y < grid.step_y)
    shapely.prepare(outline)
    return np.asarray(
        under | shapely.contains_xy(outline, left + grid.step_x / 2, top + grid.step_y / 2)
    )


def _said_of(
    said: Sequence[Review | None], classes: Sequence[str], tumour: Sequence[str]
) -> Review | None:
    """From what was said of a focus's tiles. It is dismissed only if every one of them was."""
    given = [review for review in said if review]
    if not any(review.answer in tumour for review in given) and not all(
        r and r.answer for r in said
    ):
        return next((review for review in given if not review.answer), None)
    first_tumour = classes.index(tumour[0])
    order = ["", *classes[:first_tumour], NOT_ASSESSABLE, *tumour]
    return max(given, key=lambda review: order.index(review.answer))


def _elsewhere(
    reviews: Sequence[Review], lost: Sequence[Review], tumour: Sequence[str]
) -> list[Review]:
    """Added foci, and confirmed ones where the model now has none."""
    added = {(review.x, review.y): review for review in reviews if review.focus == ADDED}
    return [
        *(review for review in lost if review.answer in tumour),
        *(review for review in added.values() if review.answer or review.note),
    ]


def unmeasured_places(reviews: Sequence[Review], tumour: Sequence[str]) -> list[Place]:
    """On a slide that was not tiled."""
    marked = {(r.x, r.y): r for r in reviews if r.focus not in ("", ADDED)}
    return [
        Place(n, int(r.x), int(r.y), _outline(r), None, None, r, _state(r, tumour))
        for n, r in enumerate(_elsewhere(reviews, list(marked.values()), tumour), 1)
    ]


def find_places(
    store: Predictions,
    foci: Sequence[Focus],
    reviews: Sequence[Review],
    classes: Sequence[str],
    tumour: Sequence[str],
) -> tuple[list[Place], float]:
    """The places, and the tissue in those that were not dismissed, in mm²."""
    grid, marks = store.grid, [None, *(r for r in reviews if r.focus not in ("", ADDED))]
    areas = store["tile_coverage"].astype(float) * grid.tile_mm2
    in_focus, mark_of = np.zeros(areas.shape, int), np.zeros(areas.shape, int)
    for number, focus in enumerate(foci, 1):
        in_focus[*store.places[focus.tiles].T] = number
    for number, review in enumerate(marks):
        if review:
            cells = _cells(store, review)
            if not _outline(review).area and (pointed := in_focus[cells].sum()):
                cells = in_focus == pointed
            mark_of[cells] = number
    stands = np.array([_state(review, tumour) in (OPEN, CONFIRMED) for review in marks])
    standing, places = (in_focus > 0) & stands[mark_of], []
    for number, focus in enumerate(foci, 1):
        own = np.unique(mark_of[*store.places[focus.tiles].T])
        said = _said_of([marks[n] for n in own[::-1]], classes, tumour)
        where = *store.centre(focus.tiles[0]), focus_outline(store, focus), focus.area_mm2
        places.append(Place(number, *where, focus, said, _state(said, tumour)))
    lost = [marks[n] for n in np.setdiff1d(mark_of, mark_of[in_focus > 0])]
    for review in _elsewhere(reviews, list(filter(None, lost)), tumour):
        cells, state = _cells(store, review), _state(review, tumour)
        if review.focus == ADDED:  # The reviewer sees tissue there, even if pachi saw none.
            areas[cells & (areas == 0)] = grid.tile_mm2
        standing |= cells & (state == CONFIRMED)
        where = int(review.x), int(review.y), _outline(review), float(areas[cells].sum())
        places.append(Place(len(places) + 1, *where, None, review, state))
    return places, round(float(areas[standing].sum()), 4)
