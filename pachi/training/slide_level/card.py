"""A slide-level model's card, written from its own description."""

import re

from pachi.models.description import CATEGORY, Description, Task
from pachi.models.encoders import encoder_of, shown_name
from pachi.training.card import chance_note, interval


def _plain(text: str) -> str:
    """A sheet's text, which Markdown must not act on."""
    return re.sub(r"([\\`*\[\]<>|&])", r"\\\1", " ".join(text.split()))


def unnamed(task: Task) -> int:
    """How many of its training slides name no patient."""
    return int(sum(task.training["slides"].values()) - task.training["slides_with_patient"])


def _held_out_whole(task: Task) -> str:
    if task.training["fold_by"] == "site":
        return "sites"
    return "slides" if unnamed(task) else "patients"


def headline(model: Description) -> str:
    """The figures that a trainer must see."""
    held_out = (task := model.tasks[CATEGORY]).held_out
    auc, (_, low, high) = held_out["folds"]["auc"], held_out["auc_over_baseline"]
    verdict = (
        "better" if (low or 0) > 0 else "worse" if (high or 0) < 0 else "not clearly different"
    )
    text = (
        f"On held-out {_held_out_whole(task)}, the AUC is {interval(auc)}.{chance_note(auc)} Mean "
        f"pooling reaches {interval(held_out['baseline']['auc'])}, so attention is {verdict}."
    )
    if unnamed(task):
        text += (
            f" {unnamed(task):,} of the slides name no patient, so one patient may be in two folds "
            "and flatter these figures. Name the column with columns=patient:COLUMN."
        )
    return text


def _calls(model: Description) -> str:
    assert model.pooling
    held_out, level = model.tasks[CATEGORY].held_out, model.pooling.min_confidence
    if level is None:
        return (
            "**It names no class**: at no probability were held-out slides reliably right. It "
            "still gives probabilities."
        )
    return (
        f"A class is named from a probability of {level:.2f}. Of {held_out['folds']['images']:,} "
        f"held-out slides, {held_out['named']['slides']:,} reached it, and "
        f"{held_out['named']['right']:,} of those were right. The threshold and the temperature "
        "were fitted on these slides, so that is a fit, not a test."
    )


def model_card(model: Description) -> str:
    assert model.pooling
    task, (backbone,) = model.tasks[CATEGORY], model.backbones
    trained, slides = task.training, sum(task.training["slides"].values())
    encoder = f"{shown_name(backbone)} (licence: {encoder_of(backbone).licence})"
    if model.finetuned:
        encoder = "the default model's backbone (for non-commercial research only)"
    tiles = "the tiles in the default model's foci" if model.pooling.tumour_only else "all tiles"
    metrics = ("auc", "balanced_accuracy", "calibration_error")
    lines = [
        f"# Model card: {model.name}",
        "",
        f"Gated attention over {tiles}, embedded by {encoder} at {model.mpp} µm/px. It learnt the "
        f"column {_plain(model.pooling.target)}. Its hash is `{model.hash}`. "
        "**For research, not diagnosis.**",
        "",
        "## Data",
        "",
        "| Class | Slides |",
        "|---|---|",
        *(f"| {_plain(name)} | {count:,} |" for name, count in trained["slides"].items()),
        "",
        f"{trained['slides_with_patient']:,} of {slides:,} slides name their patient. Any other "
        f"counts as a patient of its own, which flatters the figures if it is not. left_out.csv "
        f"has the reasons why {trained['left_out']:,} more were not used.",
        "",
        "The terms of these slides and of the encoder bind the model. **The CSV files here name "
        "slides and patients.** It runs without them, so leave them out when you share it.",
        "",
        "## Figures",
        "",
        headline(model),
        "",
        "| Pooling | AUC | Balanced accuracy | Calibration error |",
        "|---|---|---|---|",
        *(
            f"| {title} | {' | '.join(interval(task.held_out[kind][m]) for m in metrics)} |"
            for title, kind in (("Attention (this model)", "folds"), ("Mean", "baseline"))
        ),
        "",
        f"Attention's AUC less that of the mean is {interval(task.held_out['auc_over_baseline'])}. "
        f"Each of {task.members} folds held out whole {_held_out_whole(task)}, and the model is "
        "the mean of the folds' networks. Intervals are 95%, from resampling patients, or slides "
        "that name none. Probabilities take every class to be equally common.",
        "",
        "![Held-out slides](performance.png)",
        "",
        "## Calls",
        "",
        _calls(model),
        "",
        "## Rebuilding it",
        "",
        "```sh",
        trained["command"],
        "```",
    ]
    return "\n".join(lines) + "\n"
