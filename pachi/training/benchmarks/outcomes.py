"""A benchmark's results: metrics.csv, a picture for each cell, and a page beside the paper."""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pachi._plumbing.csv_files import write_csv
from pachi._plumbing.files import atomic_write, write_text
from pachi._plumbing.pixels import Array
from pachi.evaluation.metrics import METRICS, with_intervals
from pachi.evaluation.plots import draw_performance

# What Ukwuoma et al. (Diagnostics, 2022) print in their Tables 6 to 9 and 11.
PAPER_FIGURES = Path(__file__).with_name("paper_figures.csv")
COLUMNS = [
    *("protocol", "task", "magnification", "model", "metric", "value", "ci_low", "ci_high"),
    *("images", "cases", "paper", "note"),
]


@dataclass(frozen=True)
class Outcome:
    protocol: str
    task: str
    magnification: int | None
    model: str
    classes: list[str]
    images: int
    scored: tuple[Array, Array, Array] | None  # Truth, probabilities and groups.
    note: str

    @property
    def cell(self) -> dict[str, str]:
        power = f"{self.magnification}X" if self.magnification else "all"
        return {
            "protocol": self.protocol,
            "task": self.task,
            "magnification": power,
            "model": self.model,
        }


def _rows(outcome: Outcome, paper: list[dict[str, str]]) -> dict[str, dict[str, Any]]:
    keys = ("task", "magnification", "model")
    printed = next((row for row in paper if all(row[k] == outcome.cell[k] for k in keys)), {})
    metrics = with_intervals(*outcome.scored) if outcome.scored else {}
    return {
        metric: {
            **outcome.cell,
            "metric": metric,
            **dict(zip(("value", "ci_low", "ci_high"), metrics.get(metric, ()), strict=False)),
            "images": outcome.images,
            "cases": len(set(outcome.scored[2])) if outcome.scored else None,
            "paper": printed.get(metric),
            "note": outcome.note,
        }
        for metric in METRICS
    }


def write_outcomes(folder: Path, outcomes: list[Outcome], source: str) -> None:
    paper = list(csv.DictReader(PAPER_FIGURES.read_text().splitlines()))
    rows: list[dict[str, Any]] = []
    page = [
        f"# Results on {source}",
        "",
        "The paper's accuracy is most likely the mean of one-against-rest accuracies, and it "
        "splits by image. Only `patient` and `eva` rows say anything about a new patient.",
        "",
        "| Protocol | Task | Power | Model | Images | Top-1 | Balanced (95%) | AUC "
        "| One against rest | Paper |",
        "|---|---|---|---|---|---|---|---|---|---|",
    ]
    with atomic_write(folder) as partial:
        for outcome in outcomes:
            found, names = _rows(outcome, paper), list(outcome.cell.values())
            rows += found.values()
            cells = [outcome.note, "", "", ""]
            if outcome.scored:
                picture = f"plots/{'-'.join(names).replace('/', '-').replace(':', '-')}.png"
                draw_performance(
                    partial / picture, ", ".join(names), outcome.classes, *outcome.scored[:2]
                )
                names[-1] = f"[{outcome.model}]({picture})"
                shown = ("accuracy", "balanced_accuracy", "auc", "accuracy_one_vs_rest")
                cells = [f"{found[metric]['value']:.3f}" for metric in shown]
                cells[1] += " ({ci_low:.2f} to {ci_high:.2f})".format(**found["balanced_accuracy"])
            printed = found["accuracy_one_vs_rest"]["paper"] or ""
            page.append(f"| {' | '.join([*names, str(outcome.images), *cells, printed])} |")
        write_csv(partial / "metrics.csv", rows, COLUMNS)
        write_text(partial / "results.md", "\n".join(page) + "\n")
