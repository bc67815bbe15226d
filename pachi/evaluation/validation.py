"""The cohort's calls against its labels and reviews."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pachi._plumbing.csv_files import write_csv
from pachi._plumbing.files import atomic_write
from pachi.evaluation.metrics import auc, confusion_matrix, resampled, with_intervals
from pachi.evaluation.outcomes import Case, by_class, counts, judged, review_curve
from pachi.evaluation.plots import draw_performance, draw_review_curve

Row = dict[str, Any]
SLIDE_COLUMNS = ["slide", "patient", "truth", "category", "tumour_score", "is_tumour", "outcome"]


@dataclass(frozen=True)
class Validation:
    counts: dict[str, dict[str, int]]  # For slides, and for patients if any are named.
    classes: list[dict[str, Any]]
    metrics: dict[str, tuple[float, float, float]]
    pictures: dict[str, Image.Image]
    disagreeing: dict[str, set[str]]  # The names of slides, and of patients.
    unscored: int  # Labelled slides without a score.


def patients_of(cases: Sequence[Case]) -> np.ndarray:
    return np.array([case.patient or f"slide {case.name}" for case in cases])


def _write_tables(
    folder: Path, slides: list[Case], found: Validation, classes: list[str], matrix: np.ndarray
) -> None:
    size = {"slides": len(slides), "patients": len(set(patients_of(slides)))}
    rows = [{"slide": case.name, **vars(case)} for case in slides]
    write_csv(folder / "slides.csv", rows, SLIDE_COLUMNS)
    wrong = [row for row, case in zip(rows, slides, strict=True) if case.disagrees]
    write_csv(folder / "disagreements.csv", wrong, SLIDE_COLUMNS)
    write_csv(folder / "counts.csv", [{"of": of, **row} for of, row in found.counts.items()])
    write_csv(folder / "classes.csv", found.classes)
    if "tumour" in found.counts["slides"]:
        write_csv(folder / "review_curve.csv", review_curve(slides))
    write_csv(
        folder / "metrics.csv",
        [
            dict(metric=name, value=v, ci_low=low, ci_high=high, **size)
            for name, (v, low, high) in found.metrics.items()
        ],
    )
    write_csv(
        folder / "confusion.csv",
        [
            {"label": name, **dict(zip([*classes, "no_call"], matrix[n].tolist(), strict=True))}
            for n, name in enumerate(classes)
        ],
    )


def validate(
    folder: Path,
    cohort: list[Row],
    patients: list[Row],
    probabilities: list[Any],
    classes: list[str],
    tumour: list[str],
) -> Validation:
    """``cohort`` and ``patients`` are the rows of their tables. Some slide must have a `truth`."""

    def case(name: str, row: Row) -> Case:
        called = row.get("category") or ""
        if tumour and row["status"] == "partial" and called not in tumour:
            called = ""  # A patient is not cleared while a slide of theirs has no call.
        return judged(name, row["patient"], row["truth"], called, row.get("tumour_score"), tumour)

    chosen = [n for n, row in enumerate(cohort) if row["truth"]]
    slides = [case(cohort[n]["slide"], cohort[n]) for n in chosen]
    people = [case(row["patient"], row) for row in patients if row["truth"]]
    truth = np.array([classes.index(slide.truth) for slide in slides])
    called = np.array([[*classes, ""].index(slide.category) for slide in slides])
    scores = np.array([probabilities[n] or [1 / len(classes)] * len(classes) for n in chosen])
    metrics = with_intervals(truth, scores, patients_of(slides), called)
    scored = [slide for slide in slides if slide.tumour_score is not None]
    positive = np.array([slide.is_tumour for slide in scored], bool)
    score = np.array([slide.tumour_score for slide in scored])
    if scored:
        metrics |= resampled(
            lambda weights: {"tumour_auc": auc(positive, score, weights)}, patients_of(scored)
        )
    levels = {"slides": slides} | ({"patients": people} if people else {})
    found = Validation(
        {of: counts(cases) for of, cases in levels.items()},
        by_class(slides, classes),
        metrics,
        {},
        {of: {case.name for case in cases if case.disagrees} for of, cases in levels.items()},
        len(slides) - len(scored) if tumour else 0,
    )
    with atomic_write(folder) as partial:
        _write_tables(
            partial, slides, found, classes, confusion_matrix(truth, called, len(classes) + 1)
        )
        drawn = classes, truth, scores, called, (positive, score)
        draw_performance(partial / "performance.png", "Calls against labels", *drawn)
        if tumours := sum(slide.is_tumour for slide in slides):
            draw_review_curve(partial / "review_curve.png", review_curve(slides), tumours)
        for path in sorted(partial.glob("*.png"), reverse=True):
            found.pictures[path.stem] = Image.open(path).copy()
    return found
