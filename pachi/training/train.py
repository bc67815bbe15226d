"""`snakemake train`: from datasets to a model folder."""

import logging
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from torch import nn

from pachi.datasets import SUBTYPES_OF
from pachi.errors import InputError
from pachi.files import aside, write_json, write_text
from pachi.model.description import (
    CATEGORY,
    DESCRIPTION_FILE,
    SUBTYPE,
    CallRule,
    Description,
    Task,
    read_description,
)
from pachi.model.engine import Compute
from pachi.model.heads import Heads, load_heads, save_heads
from pachi.model.weights import DEFAULT_BACKBONES, hash_weights
from pachi.settings import Settings
from pachi.stain import Stain, default_target
from pachi.training.augment import FOR_SLIDES
from pachi.training.card import model_card, rebuild_command
from pachi.training.category import most_severe_figures, train_category
from pachi.training.data import BACH_TIERS, Dataset, category_dataset, fitting_mpp
from pachi.training.features import View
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


def _with_new_category(settings: Settings, compute: Compute, data: Dataset) -> _Draft:
    recipe = recipe_of(settings)
    if recipe.mpp and not settings.model_mpp:
        recipe = replace(recipe, mpp=fitting_mpp(data.patches, recipe.mpp))
    if settings.breakhis and data.source != "breakhis":  # Refused now, and not after the training.
        if not (data.tiers and recipe.mpp):
            raise InputError(_NO_SLIDE_CALL)
        check_categories(data.classes)
    backbones = hash_weights(settings.backbones or list(DEFAULT_BACKBONES), compute.weights)
    augmentation = FOR_SLIDES if recipe.name == "pachi" else recipe.name
    view = View(backbones, recipe.mpp, default_target(recipe.stain), augmentation)
    trainer = Trainer(settings, view, compute)
    category = train_category(trainer, data, recipe)
    task = category.trained.task
    task.training.update(dataset=data.source, command=rebuild_command(settings))
    return _Draft(trainer, category.heads, {CATEGORY: task}, category.rule, category.trained)


def _with_kept_category(settings: Settings, compute: Compute) -> _Draft:
    base = read_description(settings.model_folder)
    if clashes := [name for name in ("backbones", "stain", "model_mpp") if getattr(settings, name)]:
        raise InputError(
            f"{clashes[0]}= cannot change while the category head of {base.name} is kept. "
            "Pass bach= too, to train both heads."
        )
    if not base.call:
        raise InputError(_NO_SLIDE_CALL)
    check_categories(base.tasks[CATEGORY].classes)
    trainer = Trainer(
        settings, View(base.backbones, base.mpp, Stain(**base.stain), FOR_SLIDES), compute
    )
    heads = load_heads(settings.model_folder)
    return _Draft(trainer, heads, {CATEGORY: base.tasks[CATEGORY]}, base.call)


def _add_subtypes(draft: _Draft, breakhis: Path) -> None:
    assert draft.rule
    subtypes = train_subtypes(draft.trainer, breakhis)
    task = draft.tasks[SUBTYPE] = subtypes.trained.task
    task.training.update(dataset="breakhis", command=rebuild_command(draft.trainer.settings))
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
    with aside(folder) as partial:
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


def train(settings: Settings, threads: int | None = None) -> Path:
    """Train a model and return its folder. An earlier model of that name lasts until it is done."""
    compute = Compute.of(settings, threads)
    if data := category_dataset(settings, threads):
        draft = _with_new_category(settings, compute, data)
    else:
        draft = _with_kept_category(settings, compute)
    if settings.breakhis and not (data and data.source == "breakhis"):
        _add_subtypes(draft, Path(settings.breakhis))
    folder = Path(settings.results) / "models" / settings.name
    _save(draft, folder)
    log.info("Trained. Use it with model=%s, and read its README.md first.", folder)
    return folder
