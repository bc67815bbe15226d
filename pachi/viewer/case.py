"""One slide under review: what the browser is told of it, and what a reviewer's answer means."""

import getpass
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import numpy as np
import shapely

from pachi._plumbing.colours import class_colours
from pachi.datasets.discovery import Slide, printable
from pachi.datasets.reviews import ADDED, MAX_NOTE_CHARACTERS, NO_ANSWER, NOT_ASSESSABLE, Review
from pachi.errors import InputError
from pachi.models.description import CATEGORY
from pachi.models.rules import Pooling, Rule
from pachi.reports.outlines import tiles_outline
from pachi.reports.places import PLACE_COLOURS, Place
from pachi.reports.summary import Summary, summarise
from pachi.store.predictions import Predictions
from pachi.viewer.pictures import PICTURE_PX, Pyramid, open_pyramid

MAX_OUTLINE_CHARACTERS = 30_000  # A spreadsheet's cell holds a little more.


def _as_text(outline: Any) -> str:
    tolerance = 1.0
    while len(text := shapely.to_wkt(outline.simplify(tolerance), 0)) > MAX_OUTLINE_CHARACTERS:
        tolerance *= 2
        outline = outline.buffer(tolerance).buffer(-tolerance)
    return "" if outline.is_empty else str(text)


def _shown(place: Place) -> dict[str, Any]:
    rings = shapely.get_rings(shapely.get_parts(place.outline))
    return place.row | {
        "state": place.state,
        "rings": [shapely.get_coordinates(ring).round().tolist() for ring in rings],
    }


class Case:
    def __init__(self, slide: Slide, scan: str, store: Predictions, rule: Rule) -> None:
        self.slide, self._scan, self._store, self._rule = slide, scan, store, rule
        self._classes = store.model.tasks[CATEGORY].classes

    @cached_property
    def pyramid(self) -> Pyramid | None:
        return open_pyramid(self.slide, self._store)

    def summary(self, reviews: Sequence[Review]) -> Summary:
        return summarise(self._store, self._rule, reviews)

    def _map(self, pyramid: Pyramid, summary: Summary) -> dict[str, Any]:
        store, tiles = self._store, []
        if len(store):
            if isinstance(self._rule, Pooling):
                tumour = store["attention"] / store["attention"].max()
            else:
                tumour = store.tiles.probability_of(self._rule.tumour)
            columns = store.places, summary.leading, (100 * tumour).round()
            tiles = np.column_stack(columns).astype(int).tolist()
        return {
            "size": pyramid.size,
            "picturePx": PICTURE_PX,
            # A slide may have failed for its pixel size.
            "unitUm": pyramid.unit_um if summary.status != "failed" else None,
            "origin": (pyramid.grid.x, pyramid.grid.y),
            "unitsPerPx": pyramid.units_per_px,
            "tileSize": pyramid.tile_size,
            "tiles": tiles,  # Row, column, class, and percent tumour or attention.
            "isWhole": bool(pyramid.reader),
        }

    def answers(self, reviews: Sequence[Review]) -> dict[str, Any]:
        """All that an answer can change. The first place is the whole slide."""
        summary, shown = self.summary(reviews), ("time", "reviewer", "focus", "label", "note")
        whole = {name: summary.figures[name] for name in ("category", "review", "review_note")}
        return {
            "places": [whole, *map(_shown, summary.places)],
            "final": summary.decision.cells,
            "history": [{name: getattr(review, name) for name in shown} for review in reviews],
        }

    def describe(self) -> dict[str, Any]:
        summary = self.summary(())
        return {
            "id": self.slide.id,
            "status": summary.status,
            "category": summary.category,
            "reason": summary.reason,
            "score": summary.figures.get("tumour_score"),
            "colours": list(class_colours(self._classes).items()),
            "placeColours": PLACE_COLOURS,
            "tumour": self._rule.tumour,
            "map": self.pyramid and self._map(self.pyramid, summary),
        }

    def _whole(self, label: str, summary: Summary) -> Any:
        """The tissue that a slide's label stands for. A lesion is only a part of its slide."""
        rule, store = self._rule, self._store
        if not len(store) or label not in self._classes:
            return shapely.Polygon()
        if isinstance(rule, Pooling) or label in rule.tiers[0]:
            return tiles_outline(store, slice(None))
        if (call := summary.call) and call.category == label:
            return tiles_outline(store, call.support)
        return shapely.union_all([tiles_outline(store, focus.tiles) for focus in summary.foci])

    def _tile_at(self, x: int, y: int) -> Any:
        if not (self._rule.tumour and self.pyramid):
            raise InputError("A focus cannot be added to this slide.")
        grid = self.pyramid.grid
        row, column = (y - grid.y) // grid.step_y, (x - grid.x) // grid.step_x
        if not (0 <= row < grid.rows and 0 <= column < grid.columns):
            raise InputError("That place is outside the slide.")
        return shapely.box(*grid.box(row, column))

    def _focus(
        self, answer: Mapping[str, Any], summary: Summary
    ) -> tuple[Review | None, str, str, Any]:
        """What was said of it before, its `focus` and `called` cells, and its outline."""
        x, y, is_added = answer.get("x"), answer.get("y"), answer["focus"] == ADDED
        if not (isinstance(x, int) and isinstance(y, int)):
            raise InputError("A focus needs its x and y.")
        for place in summary.places:
            if (place.x, place.y) == (x, y) and is_added != bool(place.focus):
                if place.focus:
                    outline = tiles_outline(self._store, place.focus.tiles)
                    return place.said, str(place.number), place.focus.category, outline
                assert place.said
                return place.said, place.said.focus, place.said.called, place.outline
        if not is_added:
            raise InputError("The results have changed since this page was opened. Reload it.")
        return None, ADDED, "", self._tile_at(x, y)

    def review(self, answer: Mapping[str, Any], reviews: Sequence[Review]) -> Review | None:
        """None if it says nothing new. Raises InputError for one that the page would not send."""
        label, note, summary = answer.get("label"), answer.get("note", ""), self.summary(reviews)
        if label not in (*self._classes, NOT_ASSESSABLE, NO_ANSWER):
            raise InputError(f"Choose one of {', '.join(self._classes)}.")
        if not isinstance(note, str) or len(note) > MAX_NOTE_CHARACTERS:
            raise InputError(f"A note is text of at most {MAX_NOTE_CHARACTERS:,} characters.")
        if not self._scan:
            raise InputError("This slide's file could not be reached, so it cannot be reviewed.")
        if answer.get("focus"):
            before, focus, called, outline = self._focus(answer, summary)
            place = str(answer["x"]), str(answer["y"])
        else:
            before, focus, called = summary.said, "", summary.category or summary.status
            place, outline = ("", ""), self._whole(label, summary)
        note, store = " ".join(note.split()), self._store
        if (label, note) == ((before.label, before.note) if before else (NO_ANSWER, "")):
            return None
        own_mpp = store.attributes.get("mpp_source") in ("sheet", "setting")
        return Review(
            datetime.now(UTC).isoformat(timespec="seconds"),
            getpass.getuser(),
            self.slide.name,
            self.slide.patient,
            focus,
            *place,
            called,
            label,
            note,
            printable(self.slide.path),
            str(store.grid.mpp_x) if own_mpp else "",
            _as_text(outline),
            self._scan,
        )
