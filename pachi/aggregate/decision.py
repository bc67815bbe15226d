"""The final word on a slide or a patient: the reviewer's if there is one, or else the model's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pachi.datasets.reviews import NOT_ASSESSABLE

MODEL, REVIEWER = "model", "reviewer"


@dataclass(frozen=True)
class Decision:
    """Without a category, it is open."""

    category: str = ""
    by: str = ""
    tumour_mm2: float | None = None  # None where nobody has measured it.

    @property
    def cells(self) -> dict[str, Any]:
        return dict(zip(decision_columns(), (self.category, self.tumour_mm2, self.by), strict=True))


def decision_columns(has_areas: bool = True) -> list[str]:
    return ["final_category", *["final_tumour_mm2"] * has_areas, "decided_by"]


@dataclass(frozen=True)
class Answers:
    """What a reviewer has said of one slide. An empty label is no answer."""

    slide: str
    foci: Sequence[str]  # Of the model's foci, from the largest down.
    added: Sequence[str]


def _category(
    called: str, said: Answers, classes: Sequence[str], tumour: Sequence[str]
) -> tuple[str, str]:
    def worst(*labels: str) -> str:
        return max((name for name in labels if name in classes), key=classes.index, default="")

    found = worst(*said.foci, *said.added)
    is_tumour, all_answered = found in tumour, all(said.foci)
    if said.slide == NOT_ASSESSABLE and not is_tumour:
        return NOT_ASSESSABLE, REVIEWER
    if said.slide:  # A focus's answer counts for its region.
        return worst(said.slide, found), REVIEWER
    if found == classes[-1] or (all_answered and is_tumour):
        return found, REVIEWER
    if all_answered and NOT_ASSESSABLE in said.foci:
        return NOT_ASSESSABLE, REVIEWER
    if all_answered and said.foci:  # A mild call rests on other tissue than its foci.
        return worst(found, "" if called in tumour else called), REVIEWER
    # A call of tumour falls with the largest focus, and the others then need their answers.
    largest = said.foci[0] if said.foci else ""
    if not called or (called in tumour and largest not in ("", called)):
        return "", ""
    final = worst(called, found)
    return final, REVIEWER if final == found else MODEL


def decide_slide(
    called: str,
    said: Answers,
    classes: Sequence[str],
    tumour: Sequence[str],
    standing_mm2: float | None,
) -> Decision:
    """``standing_mm2`` is the tissue in the foci that were not dismissed, and in those added."""
    category, by = _category(called, said, classes, tumour)
    if category in tumour:
        return Decision(category, by, standing_mm2 or None)
    return Decision(category, by, 0 if tumour and category in classes else None)


def decide_patient(
    slides: Sequence[Mapping[str, Any]], classes: Sequence[str], tumour: Sequence[str], called: str
) -> Decision:
    """From the slides' rows. ``called`` is the model's own call of the patient."""
    reviewed = [slide for slide in slides if slide["decided_by"] == REVIEWER]
    finals = {slide["final_category"] for slide in slides}
    if not tumour:  # Classes without an order have no worst.
        said = {slide["final_category"] for slide in reviewed} - {NOT_ASSESSABLE}
        if said or finals == {NOT_ASSESSABLE}:
            return Decision(max(said or finals), REVIEWER) if len(said) <= 1 else Decision()
        return Decision(called, MODEL if called else "")
    final = max(finals & set(classes), key=classes.index, default="")
    is_waiting = any(not s["decided_by"] and s["status"] != "no_tissue" for s in slides)
    if (is_waiting and final != classes[-1]) or not (final or reviewed):
        return Decision()
    areas = [s["final_tumour_mm2"] for s in slides if s["final_category"] in classes]
    area = round(sum(areas), 4) if areas and None not in areas else None
    return Decision(final or NOT_ASSESSABLE, REVIEWER if reviewed else MODEL, area)
