"""`snakemake train`: from datasets to a model folder."""

import logging
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from torch import nn

from pachi._plumbing.files import atomic_write, write_json, write_text
from pachi.datasets.patches import SUBTYPES_OF
from pachi.errors import InputError
from pachi.models.description import (
    CATEGORY,
    DESCRIPTION_FILE,
    SUBTYPE,
    CallRule,
    Description,
    Task,
    read_description,
)
from pachi.models.engines.devices import Compute
from pachi.models.heads import Heads, load_heads, save_heads
from pachi.models.weights import DEFAULT_BACKBONES, hash_weights
from pachi.slides.stain import Stain, default_target
from pachi.training.augment import FOR_SLIDES
from pachi.training.card import model_card, rebuild_command
from pachi.training.category import most_severe_figures, train_category
from pachi.training.data import BACH_TIERS, Dataset, category_dataset, fitting_mpp
from pachi.training.features import View
from pachi.training.options import TrainingOptions
from pachi.training.recipes import recipe_of
from pachi.training.subtypes import check_categories, train_subtypes
from pachi.training.task import Trained, Trainer

log = logging.getLogger(__name__)

_NO_SLIDE_CALL = "breakhis= adds subtypes to slide calls: that needs a scale and severity=."


@dataclass
class _Draft:
    """A model on its way to being saved."""

    trainer: Trainer
    heads: Heads
    tasks: dict[str, Task]
    rule: CallRule | None
    category: Trained | None = None  # None if it is kept from an earlier model.


def _with_new_category(options: TrainingOptions, compute: Compute, data: Dataset) -> _Draft:
    recipe = recipe_of(options)
    if recipe.mpp and not options.model_mpp:
        recipe = replace(recipe, mpp=fitting_mpp(data.patches, recipe.mpp))
    if options.breakhis and data.source != "breakhis":  # Refused now, and not after the training.
        if not (data.tiers and recipe.mpp):
            raise InputError(_NO_SLIDE_CALL)
        check_categories(data.classes)
    backbones = hash_weights(options.backbones or list(DEFAULT_BACKBONES), compute.weights)
    augmentation = FOR_SLIDES if recipe.name == "pachi" else recipe.name
    view = View(backbones, recipe.mpp, default_target(recipe.stain), augmentation)
    trainer = Trainer(options, view, compute)
    category = train_category(trainer, data, recipe)
    task = category.trained.task
    task.training.update(dataset=data.source, command=rebuild_command(options))
    return _Draft(trainer, category.heads, {CATEGORY: task}, category.rule, category.trained)


def _with_kept_category(options: TrainingOptions, compute: Compute) -> _Draft:
    base = read_description(options.model_folder)
    if clashes := [name for name in ("backbones", "stain", "model_mpp") if getattr(options, name)]:
        raise InputError(
            f"{clashes[0]}= cannot change while the category head of {base.name} is kept. "
            "Pass bach= too, to train both heads."
        )
    if not base.call:
        raise InputError(_NO_SLIDE_CALL)
    check_categories(base.tasks[CATEGORY].classes)
    trainer = Trainer(
        options, View(base.backbones, base.mpp, Stain(**base.stain), FOR_SLIDES), compute
    )
    heads = load_heads(options.model_folder)
    return _Draft(trainer, heads, {CATEGORY: base.tasks[CATEGORY]}, base.call)


def _add_subtypes(draft: _Draft, breakhis: Path) -> None:
    assert draft.rule
    subtypes = train_subtypes(draft.trainer, breakhis)
    task = draft.tasks[SUBTYPE] = subtypes.trained.task
    task.training.update(dataset="breakhis", command=rebuild_command(draft.trainer.options))
    draft.heads.tasks[SUBTYPE] = nn.ModuleList(subtypes.trained.heads)
    draft.rule = subtypes.added_to(draft.rule)
    if draft.category and draft.rule.tiers == BACH_TIERS:
        # To the category head, BreaKHis is another laboratory.
        malignant = [sample.patch.label in SUBTYPES_OF["invasive"] for sample in subtypes.samples]
        draft.category.task.held_out["breakhis_most_severe"] = most_severe_figures(
            draft.category, BACH_TIERS[-1], subtypes.samples, malignant
        )


def _save(draft: _Draft, folder: Path) -> None:
    view = draft.trainer.view
    with atomic_write(folder) as partial:
        partial.mkdir()
        description = Description(
            name=folder.name,
            backbones=view.backbones,
            channels=len(draft.heads.training_mean),
            heads_sha256=save_heads(draft.heads, partial),
            mpp=view.mpp,
            stain=asdict(view.stain),
            tasks=draft.tasks,
            call=draft.rule,
        )
        write_json(partial / DESCRIPTION_FILE, description.to_json(), indent=1)
        write_text(partial / "README.md", model_card(description))


def train(options: TrainingOptions) -> Path:
    """Train a model and return its folder. An earlier model of that name lasts until it is done."""
    compute = options.compute
    if data := category_dataset(options, compute.threads):
        draft = _with_new_category(options, compute, data)
    else:
        draft = _with_kept_category(options, compute)
    if options.breakhis and not (data and data.source == "breakhis"):
        _add_subtypes(draft, Path(options.breakhis))
    folder = Path(options.results) / "models" / options.name
    _save(draft, folder)
    log.info("Trained. Use it with model=%s, and read its README.md first.", folder)
    return folder
