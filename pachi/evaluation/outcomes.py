"""What became of labelled slides or patients, in the terms of a laboratory's day."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

# By whether it holds tumour, and by whether it was called so, left without a call, or cleared.
OUTCOMES = {
    True: ("found", "tumour_for_review", "missed"),
    False: ("false_alarm", "clear_for_review", "cleared"),
}
UNORDERED_OUTCOMES = ("right", "no_call", "wrong")


@dataclass(frozen=True)
class Case:
    """A slide or a patient with a label."""

    name: str
    patient: str
    truth: str
    category: str  # Empty without a call.
    tumour_score: float | None
    is_tumour: bool
    outcome: str

    @property
    def disagrees(self) -> bool:
        return self.category not in ("", self.truth)


def judged(
    name: str, patient: str, truth: str, category: str, score: float | None, tumour: Sequence[str]
) -> Case:
    """``tumour`` is empty for classes without an order, where a call is only right or wrong."""
    if not tumour:
        outcome = "no_call" if not category else "right" if category == truth else "wrong"
        return Case(name, patient, truth, category, None, False, outcome)
    answer = 0 if category in tumour else 2 if category else 1
    return Case(
        name, patient, truth, category, score, truth in tumour, OUTCOMES[truth in tumour][answer]
    )


def counts(cases: Sequence[Case]) -> dict[str, int]:
    found = Counter(case.outcome for case in cases)
    if found.keys() <= set(UNORDERED_OUTCOMES):
        return {"labelled": len(cases)} | {name: found[name] for name in UNORDERED_OUTCOMES}
    totals = {
        "tumour": sum(c.is_tumour for c in cases),
        "clear": sum(not c.is_tumour for c in cases),
    }
    other = Counter(case.outcome for case in cases if case.category != case.truth)
    return (
        totals
        | {name: found[name] for names in OUTCOMES.values() for name in names}
        | {f"{name}_as_other_class": other[name] for name in ("found", "cleared")}
    )


def by_class(cases: Sequence[Case], classes: Sequence[str]) -> list[dict[str, Any]]:
    return [
        {
            "class": name,
            "labelled": sum(case.truth == name for case in cases),
            "called_rightly": sum(case.truth == case.category == name for case in cases),
            "no_call": sum(case.truth == name and not case.category for case in cases),
            "called": sum(case.category == name for case in cases),
        }
        for name in classes
    ]


def patient_truths(
    slides: Sequence[tuple[str, str]], classes: Sequence[str], tumour: Sequence[str]
) -> dict[str, str]:
    """Each patient's most severe label, unless an unlabelled slide might hold tumour.

    Without an order of classes, only a patient whose labels agree has one.
    """
    labels = defaultdict(set)
    for patient, truth in slides:
        labels[patient].add(truth)
    if not tumour:
        return {p: max(said) for p, said in labels.items() if p and len(said - {""}) == 1}
    worst = {
        p: max(said - {""}, key=classes.index) for p, said in labels.items() if p and any(said)
    }
    return {p: truth for p, truth in worst.items() if truth in tumour or "" not in labels[p]}


def review_curve(cases: Sequence[Case]) -> list[dict[str, Any]]:
    """If every slide from some score up is reviewed: how many that is, and the tumours left.

    Slides without a score come first, in a row that has none.
    """
    scores = np.array([np.inf if c.tumour_score is None else c.tumour_score for c in cases])
    levels, level_of = np.unique(-scores, return_inverse=True)
    tumours = np.cumsum(np.bincount(level_of, [case.is_tumour for case in cases])).astype(int)
    reviewed = np.cumsum(np.bincount(level_of))
    return [
        {
            "tumour_score": -level if np.isfinite(level) else None,
            "slides_reviewed": slides,
            "share_reviewed": slides / len(cases),
            "tumours_missed": int(tumours[-1]) - seen,
        }
        for level, slides, seen in zip(
            levels.tolist(), reviewed.tolist(), tumours.tolist(), strict=True
        )
    ]
