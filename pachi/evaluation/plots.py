"""Figures of performance, each as PNG and as SVG, with its values on it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from sklearn.metrics import precision_recall_curve, roc_auc_score, roc_curve

from pachi._plumbing.colours import PALETTE
from pachi._plumbing.files import atomic_write
from pachi._plumbing.pixels import Array
from pachi.evaluation.metrics import confusion_matrix


def _save(figure: Figure, path: Path) -> None:
    with atomic_write(path) as partial:
        figure.savefig(partial, format="png", dpi=80)
    # Text stays text, and the same figures give the same file.
    with (
        atomic_write(path.with_suffix(".svg")) as partial,
        rc_context({"svg.fonttype": "none", "svg.hashsalt": "pachi"}),
    ):
        figure.savefig(partial, format="svg", metadata={"Date": None})


def draw_performance(
    path: Path,
    title: str,
    classes: Sequence[str],
    truth: Array,
    probabilities: Array,
    predicted: Array | None = None,
    tumour: tuple[Array, Array] | None = None,
) -> None:
    """In ``predicted``, one past the last class stands for no call.

    ``tumour`` is whether each slide with a score has any, and that score.
    """
    names = [name.replace("$", r"\$") for name in classes]  # Or they would be read as formulas.
    columns = names if predicted is None else [*names, "no call"]
    predicted = probabilities.argmax(axis=1) if predicted is None else predicted
    counts = confusion_matrix(truth, predicted, len(columns))[: len(names)]
    figure = Figure((14, 4.8), layout="constrained")
    figure.suptitle(title)
    matrix, roc, recall = figure.subplots(1, 3)
    shares = counts / np.maximum(1, counts.sum(axis=1, keepdims=True))
    matrix.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if shares[row, column] > 0.6 else "black"
        matrix.text(column, row, count, ha="center", va="center", color=colour)
    matrix.set_xticks(range(len(columns)), columns, rotation=35, ha="right")
    matrix.set_yticks(range(len(names)), names)
    matrix.set(xlabel="Called", ylabel="True")
    curves = [
        (names[n], (truth == n, probabilities[:, n]), {"color": PALETTE[n % len(PALETTE)]})
        for n in np.unique(truth)
    ]
    if tumour:
        curves.append(("tumour or not", tumour, {"color": "black", "linestyle": "--"}))
    for name, scored, line in curves:
        if len(set(scored[0])) < 2:
            continue
        style = line | {"label": f"{name}: AUC {roc_auc_score(*scored):.2f}"}
        roc.plot(*roc_curve(*scored)[:2], **style)
        recall.step(*precision_recall_curve(*scored)[1::-1], where="post", **style)
    roc.plot([0, 1], [0, 1], ":", color="grey", label="chance")
    roc.set(title="ROC", xlabel="1 - specificity", ylabel="Sensitivity")
    recall.set(title="Precision and recall", xlabel="Recall", ylabel="Precision")
    recall.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
    roc.legend(loc="lower right", fontsize="small")
    _save(figure, path)


def draw_review_curve(path: Path, curve: Sequence[Mapping[str, Any]], tumours: int) -> None:
    figure = Figure((7, 4.4), layout="constrained")
    axes = figure.subplots()
    shares = [0, *(100 * point["share_reviewed"] for point in curve)]
    axes.step(
        shares,
        [tumours, *(point["tumours_missed"] for point in curve)],
        where="post",
        color=PALETTE[0],
    )
    none_missed = next(point for point in curve if not point["tumours_missed"])
    axes.plot(100 * none_missed["share_reviewed"], 0, "o", color=PALETTE[3], clip_on=False)
    unscored = curve[0]["slides_reviewed"] if curve[0]["tumour_score"] is None else 0
    which = ["have no score"] * bool(unscored)
    if none_missed["tumour_score"] is not None:
        which.append(f"score {none_missed['tumour_score']:.2f} or more")
    axes.set(
        title=f"Reviewing the {none_missed['share_reviewed']:.0%} of slides that "
        f"{' or '.join(which)}\nreaches all {tumours} with tumour",
        xlabel=f"Slides reviewed (%): {f'the {unscored} without a score, then ' * bool(unscored)}"
        "from the highest score down",
        ylabel="Slides with tumour missed",
        xlim=(0, 100),
        ylim=(-0.03 * tumours, 1.05 * tumours),
    )
    axes.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    _save(figure, path)
