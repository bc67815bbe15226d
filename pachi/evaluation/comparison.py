"""Two results folders on the same slides, with an interval for each difference."""

from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from pachi._plumbing.pixels import Array
from pachi.errors import InputError
from pachi.evaluation.metrics import auc, resampled
from pachi.evaluation.outcomes import UNORDERED_OUTCOMES
from pachi.store.results import open_results, read_table

_SHARES = {  # What is counted, and among which slides.
    "Tumour found": ("found", True),
    "Tumour missed": ("missed", True),
    "Clear slides cleared": ("cleared", False),
    "False alarms": ("false_alarm", False),
}


def _figures(slides: dict[str, Array], weights: Array) -> dict[str, float]:
    def share(counted: Array, among: Array) -> float:
        return (
            float(weights[counted].sum() / weights[among].sum()) if weights[among].any() else np.nan
        )

    tumour, everyone = slides["is_tumour"] == "true", np.ones(len(weights), bool)
    scored = np.isfinite(slides["tumour_score"])
    is_ordered = not np.isin(slides["outcome"], UNORDERED_OUTCOMES).any()
    return {
        **{
            name: share(slides["outcome"] == outcome, is_ordered & (tumour == among))
            for name, (outcome, among) in _SHARES.items()
        },
        "Left for review": share(slides["category"] == "", everyone),
        "Exactly right": share(slides["category"] == slides["truth"], everyone),
        "Tumour score's AUC": auc(tumour[scored], slides["tumour_score"][scored], weights[scored]),
    }


def _against_labels(folders: tuple[Path, Path]) -> list[str]:
    paths = [folder / "validation/slides.csv" for folder in folders]
    if not all(path.is_file() for path in paths):
        return ["Give both runs labels to compare how often each is right."]
    first, second = (read_table(path).set_index("slide") for path in paths)
    shared = first.index.intersection(second.index)
    alike = shared[first["truth"][shared] == second["truth"][shared]]
    lines = [f"{len(alike):,} slides have the same label in both."]
    if len(alike) < len(shared):
        lines.append(f"{len(shared) - len(alike):,} whose labels differ are left out.")
    if alike.empty:
        return lines
    a, b = ({name: column[alike].to_numpy() for name, column in t.items()} for t in (first, second))

    def differences(weights: Array) -> dict[str, float]:
        before = _figures(a, weights)
        return {name: value - before[name] for name, value in _figures(b, weights).items()}

    patients = np.where(a["patient"] == "", "slide " + alike.to_numpy(), a["patient"]).astype(str)
    own = [_figures(slides, np.ones(len(alike))) for slides in (a, b)]
    lines += ["", f"{'':22}{'A':>6}{'B':>6}  B - A (95% interval, resampling patients)"]
    for name, (value, low, high) in resampled(differences, patients).items():
        if np.isfinite(value):
            interval = f" ({low:+.2f} to {high:+.2f})" if np.isfinite(low) else ""
            lines.append(f"{name:22}{own[0][name]:6.2f}{own[1][name]:6.2f}  {value:+.2f}{interval}")
    return lines


def compare(first: Path, second: Path) -> str:
    tables = [open_results(folder).cohort for folder in (first, second)]
    calls = [
        t["category"].where(t["category"] != "", t["status"]).set_axis(t["slide"]) for t in tables
    ]
    both = pd.concat(calls, axis=1, join="inner")
    if both.empty:
        raise InputError(f"{first} and {second} have no slide's name in common.")
    changes = Counter((a, b) for a, b in both.to_numpy() if a != b)
    lines = [
        f"A: {first} ({len(tables[0]):,} slides)",
        f"B: {second} ({len(tables[1]):,} slides)",
        f"{len(both):,} slides are in both; {len(both) - changes.total():,} have the same call.",
        *(f"  {count:,} from {a} to {b}" for (a, b), count in changes.most_common()),
    ]
    return "\n".join([*lines, *_against_labels((first, second))])
