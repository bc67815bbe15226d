"""The cohort's calls against the sheet's labels."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pachi._plumbing.csv_files import write_csv
from pachi._plumbing.files import atomic_write, remove
from pachi.datasets.labels import match_class
from pachi.evaluation.metrics import confusion_matrix, with_intervals
from pachi.evaluation.plots import draw_performance
from pachi.models.description import CallRule

log = logging.getLogger(__name__)


@dataclass
class Validation:
    slides: int
    unknown: list[str]  # Labels that name no class.
    metrics: dict[str, tuple[float, float, float]] = field(default_factory=dict)
    picture: Image.Image | None = None


def validate(
    folder: Path,
    cohort: list[dict[str, Any]],
    probabilities: list[Any],
    classes: list[str],
    rule: CallRule,
) -> Validation:
    """A subtype's name, as a label, stands for its category."""
    category_of = {name: name for name in classes}
    category_of |= {name: category for category, names in rule.subtypes.items() for name in names}
    labels = {row["label"] for row in cohort} - {""}
    known = {label: category_of.get(match_class(label, category_of) or "") for label in labels}
    unknown = sorted(label for label in labels if not known[label])
    if unknown:
        log.warning(
            "Not validated, since the model has no such class: %s.", ", ".join(unknown[:20])
        )
    chosen = [n for n, row in enumerate(cohort) if known.get(row["label"])]
    if not chosen:
        remove(folder)
        return Validation(0, unknown[:20])
    rows = [cohort[n] for n in chosen]
    truth = np.array([classes.index(known[row["label"]] or "") for row in rows])
    called = np.array([[*classes, ""].index(row["category"]) for row in rows])
    scores = np.array([probabilities[n] or [1 / len(classes)] * len(classes) for n in chosen])
    patients = np.array([row["patient"] or f"slide {row['id']}" for row in rows])
    metrics = with_intervals(truth, scores, patients, called)
    counts = confusion_matrix(truth, called, len(classes) + 1)
    size = {"slides": len(rows), "patients": len(set(patients))}
    with atomic_write(folder) as partial:
        write_csv(
            partial / "metrics.csv",
            [
                dict(metric=name, value=v, ci_low=low, ci_high=high, **size)
                for name, (v, low, high) in metrics.items()
            ],
        )
        write_csv(
            partial / "confusion.csv",
            [
                {"label": name, **dict(zip([*classes, "no_call"], counts[n].tolist(), strict=True))}
                for n, name in enumerate(classes)
            ],
        )
        draw_performance(
            partial / "performance.png", "Calls against labels", classes, truth, scores, called
        )
    return Validation(
        len(rows), unknown[:20], metrics, Image.open(folder / "performance.png").copy()
    )
