"""The model card, written from the model's own description."""

from typing import Any

from pachi.models.description import CATEGORY, SUBTYPE, Description
from pachi.training.options import TrainingOptions

_DATASETS = {
    "bach": (
        "ICIAR 2018 BACH, part A, training split only (Aresta et al., Medical Image Analysis 56, "
        "2019; CC BY-NC-ND 4.0)"
    ),
    "breakhis": (
        "BreaKHis (Spanhol et al., IEEE Transactions on Biomedical Engineering 63(7), 2016; "
        "non-commercial research use, with citation)"
    ),
    "patches": "the trainer's own patches, whose terms apply",
    "slides": "the trainer's own labelled slides or regions, whose terms apply",
}
_EVALUATIONS = {
    "test": "test images of new patients",
    "test_most_severe": "the same, as {severe} or not",
    "breakhis_most_severe": "BreaKHis (another laboratory), as {severe} or not",
    "folds": "folds held out in training",
}


def rebuild_command(options: TrainingOptions) -> str:
    """How to train the same model again, without the trainer's paths."""
    paths = options.pick("patches", "slides", "bach", "breakhis", "model")
    chosen: dict[str, Any] = {name: "PATH" for name, path in paths.items() if path}
    chosen |= options.pick(
        "mpp", "severity", "backbones", "stain", "model_mpp", "copies", "epochs", "seed"
    )
    if options.recipe:
        chosen["recipe"] = options.recipe
    options = [
        f"{name}={','.join(value) if isinstance(value, list) else value}"
        for name, value in (chosen | {"name": options.name}).items()
        if value or (name, value) == ("copies", 0)
    ]
    return " ".join(["snakemake --cores 16 train --config", *options])


def _interval(figure: list[Any]) -> str:
    value, low, high = (" - " if part is None else f"{part:.2f}" for part in figure)
    return f"{value} ({low} to {high})"


def _figures(model: Description) -> list[str]:
    severe = " or ".join(model.call.tiers[-1]) if model.call else ""
    lines = [
        "| Task | Scored on | Images | Groups | Balanced accuracy | AUC | Calibration error |",
        "|---|---|---|---|---|---|---|",
    ]
    for name, task in model.tasks.items():
        for kind, title in _EVALUATIONS.items():
            if found := task.held_out.get(kind):
                metrics = (found[m] for m in ("balanced_accuracy", "auc", "calibration_error"))
                cells = [name, title.format(severe=severe), found["images"], found["groups"]]
                lines.append(f"| {' | '.join(map(str, [*cells, *map(_interval, metrics)]))} |")
    return lines


def _slide_calls(model: Description) -> list[str]:
    rule = model.call
    if not rule:
        return ["This model has no scale or no order of severity, so it classifies patches only."]
    fitted = model.tasks[CATEGORY].held_out["assembled_slides"]
    levels = zip(rule.tiers[1:], rule.confidence, strict=True)
    lines = [
        "**The slide call was fitted on slides assembled from held-out images. It is not validated "
        "on scanned slides.**",
        "",
        f"- A tile is confident from a probability of "
        f"{', and '.join(f'{level:.2f} for ' + ' or '.join(tier) for tier, level in levels)}.",
        f"- A call needs confident regions of {rule.min_area_mm2:.2g} mm² or more, which add up to "
        f"{rule.min_fraction:.0%} of the tissue or to {rule.certain_area_mm2:.2g} mm².",
        f"- On the {fitted['slides']} assembled slides that these were fitted on, sensitivity "
        f"for the most severe tier is {fitted['sensitivity']:.2f} and specificity "
        f"{fitted['specificity']:.2f}. That is a fit, not a test: expect less on new patients.",
    ]
    for category, level in rule.subtype_confidence.items():
        named = f"named from a probability of {level:.2f}" if level else "always `undetermined`"
        lines.append(f"- The subtype of {category} slides is {named}.")
    if SUBTYPE in model.tasks and None in rule.subtype_confidence.values():
        lines.append(
            "- `snakemake --cores 16 train_subtypes` retrains subtypes on all of BreaKHis."
        )
    return lines


def model_card(model: Description) -> str:
    scale = f"{model.mpp} µm/px" if model.mpp else "no fixed scale"
    lines = [
        f"# Model card: {model.name}",
        "",
        f"DEEP_Pachi on {' and '.join(model.backbones)}, at {scale}, with stain normalisation "
        f"`{model.stain['method']}`. Its hash is `{model.hash}`. **For research, not diagnosis.**",
        "",
        "## Data and terms",
        "",
    ]
    for name, task in model.tasks.items():
        trained = task.training
        lines.append(
            f"- **{name}** ({', '.join(task.classes)}): the mean of {task.members} head(s), "
            f"trained on {trained['images']:,} images of {_DATASETS[trained['dataset']]}. "
            f"{trained['images_with_patient']:,} of them have a known patient."
        )
    if any(task.training["dataset"] in ("bach", "breakhis") for task in model.tasks.values()):
        lines += [
            "",
            "Because of these data, the weights are for **non-commercial research** only.",
        ]
    commands = dict.fromkeys(task.training["command"] for task in model.tasks.values())
    lines += [
        "",
        "## Figures",
        "",
        *_figures(model),
        "",
        "Intervals are 95%, from resampling groups. A group is a patient or, where the patient is "
        "unknown, a run of neighbouring file names. Such runs can still share a patient, so folds "
        "of them flatter the model. The temperature was fitted on the folds.",
        "",
        "## Slide calls",
        "",
        *_slide_calls(model),
        "",
        "## Rebuilding it",
        "",
        "```sh",
        *commands,
        "```",
    ]
    return "\n".join(lines) + "\n"
