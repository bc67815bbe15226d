"""The model card, written from the model's own description."""

import shlex
from typing import Any

from pachi.aggregate.callers import caller_of
from pachi.models.description import CATEGORY, SHIPPED_MODELS, SUBTYPE, Description, Task
from pachi.models.encoders import encoder_of, shown_name
from pachi.training.options import CHOICES, TrainingOptions

_EVALUATIONS = {
    "test": "test images of new patients",
    "test_most_severe": "the same, as {severe} or not",
    "folds": "images held out in training",
}
_FITTED = ("assembled_slides", "real_slides")


def rebuild_command(options: TrainingOptions) -> str:
    """How to train the same model again, without the trainer's paths."""
    paths = options.pick("patches", "slides", "bach", "breakhis", "data", "model")
    chosen: dict[str, Any] = {
        name: path if path in SHIPPED_MODELS else "PATH" for name, path in paths.items() if path
    }
    chosen |= options.pick(*CHOICES, "columns", "name")
    if options.encoder and encoder_of(options.encoder).is_folder:
        chosen["encoder"] = "PATH"
    settings = [
        f"{name}={','.join(value) if isinstance(value, list) else value}"
        for name, value in chosen.items()
        if value or (name, value) == ("copies", 0)
    ]
    sources = "--configfile SOURCES.yaml " if options.sources else ""
    return f"snakemake --cores 16 train {sources}--config {shlex.join(settings)}"


def chance_note(auc: list[Any]) -> str:
    return " That is no better than chance." if (auc[1] or 0) <= 0.5 else ""


def headline(model: Description) -> str:
    """The one figure that a trainer must see."""
    task = model.tasks[CATEGORY]
    if "corrections" in task.training:
        return "The corrected model has not been judged. Validate it on slides that it never saw."
    auc = task.held_out["folds"]["auc"]
    return f"On images held out in training, the AUC is {interval(auc)}.{chance_note(auc)}"


def _sources(task: Task) -> list[str]:
    records = [task.training, *task.training.get("corrections", ())]
    # A task that is kept from a model of format 1 names one dataset.
    return [
        f"| {source['name']} | {source['images']:,} | {source['weight']:g} | {source['terms']} |"
        for record in records
        for source in record.get("sources", ())
    ] or [
        f"| {task.training['dataset']} | {task.training['images']:,} | 1 | As in its first card |"
    ]


def _by_source(model: Description) -> list[str]:
    if not (sources := model.tasks[CATEGORY].held_out.get("sources")):
        return []
    lines = [
        "",
        "| Held-out source | Tumour images found | Others taken for tumour | Slide calls |",
        "|---|---|---|---|",
    ]
    for name, found in sources.items():
        shares = [
            "" if found[n] is None else f"{found[n]:.1%}" for n in ("tumour_found", "others_taken")
        ]
        calls = ", ".join(f"{count} `{call}`" for call, count in found["calls"].items())
        lines.append(f"| {' | '.join([name, *shares, calls])} |")
    return lines


def interval(figure: list[Any]) -> str:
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
                lines.append(f"| {' | '.join(map(str, [*cells, *map(interval, metrics)]))} |")
    return lines


def _fitted_on(kind: str, found: dict[str, float]) -> str:
    def shares(name: str) -> str:
        called, cleared = (found.get(f"{name}_{answer}") for answer in ("called", "cleared"))
        return "" if called is None else f"{called:.0%} | {cleared:.0%}"

    cells = (shares(name) or " | " for name in ("tumour", "others"))
    return f"| {kind.removesuffix('_slides').title()} | {found['slides']:,} | {' | '.join(cells)} |"


def _slide_calls(model: Description) -> list[str]:
    rule, held_out = model.call, model.tasks[CATEGORY].held_out
    if not rule:
        return ["This model has no scale or no order of severity, so it classifies patches only."]
    lines = [
        "**The slide call is not validated on scanned slides.** These are the slides that it was "
        "fitted on, so the figures are a fit and not a test. The rest are `no_call`.",
        "",
        "| Slides | Number | Tumour: called | Tumour: cleared | Others: called | Others: cleared |",
        "|---|---|---|---|---|---|",
        *(_fitted_on(kind, held_out[kind]) for kind in _FITTED if kind in held_out),
        "",
        *(
            f"- Real slides: {terms}."
            for terms in model.tasks[CATEGORY].training.get("call_sources", ())
        ),
        f"- {caller_of(rule).describe()}",
        f"- A focus is a connected region with a probability of {' or '.join(rule.tumour)} of "
        f"{rule.focus_confidence:g} or more.",
    ]
    for category, level in rule.subtype_confidence.items():
        named = f"named from a probability of {level:.2f}" if level else "always `undetermined`"
        lines.append(f"- The subtype of {category} slides is {named}.")
    if SUBTYPE in model.tasks and None in rule.subtype_confidence.values():
        lines.append(
            "- `snakemake --cores 16 train_subtypes` retrains subtypes on all of BreaKHis."
        )
    return lines


def _speed(model: Description) -> list[str]:
    return [
        f"- On a CPU, its network for {view.mpp} µm/px runs in int8. On {check['tiles']} tiles of "
        f"its training data, that moved probabilities by {check['mean_error']:.3f} on average, and "
        f"{check['max_error']:.3f} at most."
        for view in model.views
        if (check := view.int8)
    ]


def model_card(model: Description) -> str:
    views = "; and ".join(
        f"{' and '.join(map(shown_name, view.backbones))}, at "
        + (f"{view.mpp} µm/px" if view.mpp else "no fixed scale")
        for view in model.views
    )
    lines = [
        f"# Model card: {model.name}",
        "",
        f"DEEP_Pachi on {'fine-tuned' if model.finetuned else 'frozen'} "
        f"{views}, with stain normalisation "
        f"`{model.stain['method']}`. Its hash is `{model.hash}`. **For research, not diagnosis.**",
        "",
        "## Data and terms",
        "",
        "The terms of all its data bind these weights.",
    ]
    commands = []
    for name, task in model.tasks.items():
        trained, corrections = task.training, task.training.get("corrections", [])
        commands += [record["command"] for record in (trained, *corrections)]
        started = (
            f" It started from the model {trained['base']}, whose terms apply too."
            if trained.get("base")
            else ""
        )
        lines += [
            "",
            f"**{name}** ({', '.join(task.classes)}): {task.members} head(s), trained on "
            f"{trained['images']:,} images, of which {trained['images_with_patient']:,} have a "
            f"known patient or slide.{started}",
            "",
            "| Source | Images | Weight | Credit and terms |",
            "|---|---|---|---|",
            *_sources(task),
        ]
        if corrections:
            lines += ["", "**Its figures and thresholds are from before it was corrected.**"]
    lines += [
        "",
        "## Figures",
        "",
        *_figures(model),
        *_by_source(model),
        "",
        "Intervals are 95%, from resampling groups. A group is a patient or, where the patient is "
        "unknown, a run of neighbouring file names. Such runs can still share a patient, so folds "
        "of them flatter the model. The temperature was fitted on the folds.",
        "",
        "## Slide calls",
        "",
        *_slide_calls(model),
        *_speed(model),
        "",
        "## Rebuilding it",
        "",
        "```sh",
        *dict.fromkeys(commands),
        "```",
    ]
    return "\n".join(lines) + "\n"
