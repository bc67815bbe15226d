"""One slide under review: what the browser is told of it, and what a reviewer's answer means."""

import getpass
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from pachi._plumbing.colours import class_colours
from pachi.datasets.demo import DEMO_FINGERPRINT
from pachi.datasets.discovery import Slide, printable
from pachi.datasets.fingerprint import fingerprint
from pachi.datasets.reviews import MAX_NOTE_CHARACTERS, Review
from pachi.errors import InputError, PachiError, SlideError
from pachi.models.description import CATEGORY
from pachi.models.rules import Pooling, Rule
from pachi.reports.outlines import focus_outline, tiles_outline
from pachi.reports.summary import focus_rows, summarise
from pachi.slides.readers.formats import open_slide
from pachi.slides.survey import GridReader
from pachi.store.predictions import Predictions
from pachi.viewer.pictures import PICTURE_PX, Pyramid

ADDED = "added"
MAX_OUTLINE_CHARACTERS = 30_000  # A spreadsheet's cell holds a little more.


def _as_text(outline: Any) -> str:
    tolerance = 1.0
    while len(text := shapely.to_wkt(outline.simplify(tolerance), 0)) > MAX_OUTLINE_CHARACTERS:
        tolerance *= 2
        outline = outline.buffer(tolerance).buffer(-tolerance)
    return "" if outline.is_empty else str(text)


class Case:
    def __init__(self, slide: Slide, store: Predictions, rule: Rule) -> None:
        self.slide, self._store, self._rule = slide, store, rule
        self._classes = store.model.tasks[CATEGORY].classes
        self._summary = summarise(store, rule)
        self.pyramid = Pyramid(store, self._open_reader) if store.surveyed else None

    def _open_reader(self) -> GridReader:
        """Raises SlideError unless the file is the one that was classified."""
        record, model = self._store.attributes, self._store.model
        if record["fingerprint"] not in (DEMO_FINGERPRINT, fingerprint(self.slide)[0]):
            raise SlideError("has been moved or changed since it was classified. Run pachi again.")
        assert model.mpp
        source = open_slide(Path(self.slide.path))
        return GridReader(source, model.mpp, self.slide.mpp, record["settings"]["mpp"])

    @cached_property
    def _outlines(self) -> list[Any]:
        return [focus_outline(self._store, focus) for focus in self._summary.foci]

    def _map(self, pyramid: Pyramid) -> dict[str, Any]:
        store, grid, trouble = self._store, self._store.grid, ""
        try:
            pyramid.reader  # noqa: B018
        except PachiError:
            trouble = "The file has moved or changed, or cannot be read here. This is its overview."
        tiles = []
        if len(store):
            probabilities = store.probabilities(CATEGORY)
            if isinstance(self._rule, Pooling):
                tumour = store["attention"] / store["attention"].max()
            else:
                tumour = store.tiles.probability_of(self._rule.tumour)
            tiles = (
                np.column_stack(
                    [store.places, probabilities.argmax(axis=1), (100 * tumour).round()]
                )
                .astype(int)
                .tolist()
            )
        return {
            "size": pyramid.size,
            "picturePx": PICTURE_PX,
            "unitUm": pyramid.unit_um,
            "origin": (grid.x, grid.y),
            "unitsPerPx": pyramid.units_per_px,
            "tileSize": pyramid.tile_size,
            "tiles": tiles,  # Row, column, leading class, and percent tumour or attention.
            "trouble": trouble,
        }

    def describe(self) -> dict[str, Any]:
        summary = self._summary
        foci = focus_rows(self._store, summary.foci)
        for row, outline in zip(foci, self._outlines, strict=True):
            rings = shapely.get_rings(shapely.get_parts(outline))
            row["rings"] = [shapely.get_coordinates(ring).round().tolist() for ring in rings]
        return {
            "id": self.slide.id,
            "status": summary.status,
            "category": summary.category,
            "reason": summary.reason,
            "score": summary.figures.get("tumour_score"),
            "colours": list(class_colours(self._classes).items()),
            "strength": "tumour is likelier" if self._rule.tumour else "attention is higher",
            "foci": foci,
            "map": self.pyramid and self._map(self.pyramid),
        }

    def said(self, reviews: Sequence[Review]) -> list[dict[str, Any]]:
        """This slide's reviews. A focus is known by its place, since thresholds renumber foci."""
        said = []
        for review in reviews:
            if review.slide == self.slide.name:
                place = review.focus and shapely.Point(float(review.x), float(review.y))
                within = (n for n, area in enumerate(self._outlines, 1) if area.contains(place))
                focus = review.focus if review.focus in ("", ADDED) else next(within, ADDED)
                shown = ("time", "reviewer", "x", "y", "label", "note")
                said.append({"focus": focus, **{name: getattr(review, name) for name in shown}})
        return said

    def _whole(self, label: str) -> Any:
        """The tissue that a slide's label stands for. A lesion is only a part of its slide."""
        rule = self._rule
        if len(self._store) and (isinstance(rule, Pooling) or label in rule.tiers[0]):
            return tiles_outline(self._store, slice(None))
        if (call := self._summary.call) and call.category == label:
            return tiles_outline(self._store, call.support)
        return shapely.union_all(self._outlines)

    def review(self, answer: Mapping[str, Any]) -> Review:
        """Raises InputError for an answer that the page would not send."""
        label, focus, note = answer.get("label"), answer.get("focus", ""), answer.get("note", "")
        if label not in self._classes:
            raise InputError(f"Choose one of {', '.join(self._classes)}.")
        if not isinstance(note, str) or len(note) > MAX_NOTE_CHARACTERS:
            raise InputError(f"A note is text of at most {MAX_NOTE_CHARACTERS:,} characters.")
        store, place = self._store, ("", "")
        if not focus:
            called, outline = self._summary.category or self._summary.status, self._whole(label)
        else:
            x, y = answer.get("x"), answer.get("y")
            if not (all(isinstance(n, int) and abs(n) < 2**40 for n in (x, y)) and len(store)):
                raise InputError("A focus needs its x and y, on a slide with tissue.")
            place, corners = (str(x), str(y)), store["coords"]
            within = ((np.array([x, y]) - corners) // (store.grid.step_x, store.grid.step_y)) == 0
            under = np.flatnonzero(within.all(axis=1))
            numbers = [
                n for n, found in enumerate(self._summary.foci) if np.isin(under, found.tiles).any()
            ]
            if not len(under) or not (numbers or focus == ADDED):
                raise InputError(
                    "No classified tissue or focus lies there. If results have changed, reload."
                )
            if focus == ADDED:
                leading = store.probabilities(CATEGORY)[under[0]].argmax()
                called, outline = self._classes[leading], tiles_outline(store, under)
            else:
                focus, outline = numbers[0] + 1, self._outlines[numbers[0]]
                called = self._summary.foci[numbers[0]].category
        own_mpp = store.attributes.get("mpp_source") in ("sheet", "setting")
        return Review(
            datetime.now(UTC).isoformat(timespec="seconds"),
            getpass.getuser(),
            self.slide.name,
            self.slide.patient,
            str(focus or ""),
            *place,
            called,
            label,
            " ".join(note.split()),
            printable(self.slide.path),
            str(store.grid.mpp_x) if own_mpp else "",
            _as_text(outline),
        )
