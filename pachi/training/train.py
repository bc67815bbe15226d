"""`snakemake train`: from datasets to a model folder."""

import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from scipy.special import softmax
from torch import nn

from pachi.datasets import (
    BACH_CLASSES,
    SUBTYPES,
    SUBTYPES_OF,
    Patch,
    read_bach,
    read_breakhis,
    read_patches,
)
from pachi.errors import InputError, refuse
from pachi.files import aside, write_json, write_text
from pachi.folders import match_class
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
from pachi.patches import image_field_um
from pachi.pixels import TILE_PX, Array
from pachi.settings import Settings
from pachi.stain import Stain, default_target
from pachi.training.calibrate import fit_call_rule, image_probabilities, subtype_confidence
from pachi.training.card import model_card
from pachi.training.features import Sample, View, cache_features
from pachi.training.fit import Learner, moments, tiles_of
from pachi.training.recipes import FEW_COPIES, PAPER_IMAGES, Recipe, recipe_of
from pachi.training.task import Trained, figures, groups_of, train_task

log = logging.getLogger(__name__)

BACH_TIERS = [["normal"], ["benign"], ["in_situ", "invasive"]]
SUBTYPE_MAGNIFICATIONS = (40, 100)  # Fields at 200X and 400X are smaller than a tile.
MAX_CLASSES = 100


@dataclass(frozen=True)
class _Context:
    settings: Settings
    view: View
    compute: Compute

    @property
    def cache(self) -> Path:
        return Path(self.settings.results) / "features"

    def features(self, patches: Sequence[Patch], copies: int | None) -> list[Sample]:
        copies = math.ceil(PAPER_IMAGES / len(patches)) if copies is None else copies
        return cache_features(patches, self.view, copies, self.cache, self.compute)

    def train(self, samples: Sequence[Sample], classes: list[str], recipe: Recipe) -> Trained:
        return train_task(samples, classes, recipe, self.settings.seed, self.cache, self.compute)


def _category_patches(settings: Settings, compute: Compute) -> tuple[str, list[Patch]]:
    named = [name for name in ("patches", "bach", "slides") if getattr(settings, name)]
    if len(named) > 1:
        raise InputError(f"Train on one of {' and '.join(named)}: each gives the category head.")
    if settings.patches:
        return "patches", read_patches(Path(settings.patches), settings.mpp)
    if settings.bach:
        return "bach", read_bach(Path(settings.bach))
    if settings.slides:
        from pachi.training.from_slides import cut_patches

        return "slides", cut_patches(settings, compute.threads)
    if not settings.breakhis:
        raise InputError("Nothing to train on. Pass patches=, slides=, bach= or breakhis=.")
    # The paper's recipe has no scale, so it cannot share the default's category head.
    return "breakhis", read_breakhis(Path(settings.breakhis)) if settings.recipe == "paper" else []


def _classes(
    patches: list[Patch], severity: list[str]
) -> tuple[list[Patch], list[str], list[list[str]]]:
    """The patches with their labels respelt, the classes, and their tiers if they have an order."""
    problems = [f"{patch.path} has no label." for patch in patches if not patch.label]
    refuse("The dataset (use class folders, or a label column)", problems)
    labels = sorted({patch.label for patch in patches})
    if not 2 <= len(labels) <= MAX_CLASSES:
        raise InputError(
            f"Training needs 2 to {MAX_CLASSES} classes, and the dataset has {len(labels)}: "
            f"{', '.join(labels[:10])}."
        )
    order = severity or BACH_CLASSES
    spelling = {label: match_class(label, order) for label in labels}
    if severity:
        problems = [f"the class {label} is not in it." for label in labels if not spelling[label]]
        problems += [f"no image is of class {c}." for c in order if c not in spelling.values()]
        refuse(f"severity={','.join(severity)}", problems)
    elif not all(spelling.values()) or BACH_CLASSES[0] not in spelling.values():
        log.warning("Without severity=, this model will classify patches, but not slides.")
        return patches, labels, []
    classes = [name for name in order if name in spelling.values()]
    tiers = BACH_TIERS if order == BACH_CLASSES else [[name] for name in order]
    tiers = [kept for tier in tiers if (kept := [name for name in tier if name in classes])]
    return [replace(p, label=spelling[p.label] or "") for p in patches], classes, tiers


def _scale(patches: Sequence[Patch], recipe: Recipe, settings: Settings) -> float | None:
    """The recipe's scale, made finer if the patches are too small for it."""
    unscaled = [patch for patch in patches if not patch.has_scale]
    if recipe.mpp is None or settings.model_mpp:
        return recipe.mpp
    if len(unscaled) == len(patches):
        log.warning("No pixel size (mpp=): images are squeezed, and the model cannot read slides.")
        return None
    refuse("The dataset", [f"{patch.path} has no pixel size, unlike others." for patch in unscaled])
    smallest_um = min(min(image_field_um(patch)) for patch in patches)
    return min(recipe.mpp, round(smallest_um / TILE_PX, 4))


def _most_severe(trained: Trained, tiers: list[list[str]], probabilities: Array) -> Array:
    """Probabilities of two classes: all the rest, and the most severe tier."""
    severe = probabilities[:, np.isin(trained.task.classes, tiers[-1])].sum(axis=1)
    return np.column_stack([1 - severe, severe])


def _test(
    context: _Context, trained: Trained, tiers: list[list[str]], patches: list[Patch]
) -> None:
    """Score images that had no part in fitting, calibrating or choosing anything."""
    samples = context.features(patches, 0)
    probabilities, groups = trained.probabilities(samples), groups_of(samples)
    truth = np.array([trained.task.classes.index(patch.label) for patch in patches])
    trained.task.held_out["test"] = figures(truth, probabilities, groups)
    if tiers:
        severe = np.array([patch.label in tiers[-1] for patch in patches], int)
        two = _most_severe(trained, tiers, probabilities)
        trained.task.held_out["test_most_severe"] = figures(severe, two, groups)


def _train_category(
    context: _Context,
    patches: list[Patch],
    classes: list[str],
    tiers: list[list[str]],
    recipe: Recipe,
) -> tuple[Trained, Heads, CallRule | None]:
    test = [patch for patch in patches if patch.test]
    if test:
        log.info("%d images of BACH's test split are kept out of training.", len(test))
    training = [patch for patch in patches if not patch.test]
    lacking = set(classes) - {patch.label for patch in training}
    refuse("The dataset", [f"the class {name} has test images only." for name in sorted(lacking)])
    samples = context.features(training, recipe.copies)
    trained = context.train(samples, classes, recipe)
    heads = Heads(samples[0].copies[0].channels, {})
    heads.tasks[CATEGORY] = nn.ModuleList(trained.heads)
    learner, tiles = Learner(nn.Identity, slice(None), "cpu"), tiles_of(samples)
    heads.training_mean, heads.training_std = moments(learner, tiles)
    rule = None
    if tiers and context.view.mpp:
        unseen = [name for number, name in enumerate(classes) if number not in trained.labels]
        refuse(
            "Fitting the slide call",
            [f"no {name} can be held out: it needs two or more patients." for name in unseen],
        )
        spaced = tiles[:: math.ceil(len(tiles) / 1000)]
        distances = np.concatenate([heads.distance(maps) for maps in learner.batches(spaced)])
        fields = [
            softmax(logits / trained.task.temperature, axis=1).reshape(*sample.copies[0].grid, -1)
            for sample, logits in zip(trained.held_out, trained.logits, strict=True)
        ]
        rule, trained.task.held_out["assembled_slides"] = fit_call_rule(
            fields,
            trained.labels,
            trained.groups,
            classes,
            tiers,
            tile_mm2=(TILE_PX * context.view.mpp / 1000) ** 2,
            max_distance=round(2 * float(np.percentile(distances, 99)), 2),
        )
    if test:
        _test(context, trained, tiers, test)
    return trained, heads, rule


def _train_subtype(context: _Context, rule: CallRule) -> tuple[Trained, list[Sample], CallRule]:
    folder = Path(context.settings.breakhis or "")
    patches = [p for p in read_breakhis(folder) if p.magnification in SUBTYPE_MAGNIFICATIONS]
    classes = [name for name in SUBTYPES if any(patch.label == name for patch in patches)]
    if len(classes) < 2:
        raise InputError(f"{folder} needs 40X or 100X images of at least two subtypes.")
    recipe = replace(recipe_of(context.settings, copies=FEW_COPIES), mpp=context.view.mpp)
    samples = context.features(patches, recipe.copies)
    trained = context.train(samples, classes, replace(recipe, stain=context.view.stain.method))
    trained.task.training["dataset"] = "breakhis"
    probabilities = image_probabilities(trained.logits, trained.task.temperature)
    subtypes = {
        category: fitting
        for category, names in SUBTYPES_OF.items()
        if (fitting := [name for name in names if name in classes])
    }
    confidence = {
        category: subtype_confidence(probabilities, trained.labels, trained.groups, classes, names)
        for category, names in subtypes.items()
    }
    return trained, samples, replace(rule, subtypes=subtypes, subtype_confidence=confidence)


def _command(settings: Settings) -> str:
    """How to train the same model again, without this machine's paths."""
    sources = [
        f"{n}=PATH"
        for n in ("patches", "slides", "bach", "breakhis", "model")
        if getattr(settings, n)
    ]
    chosen = settings.pick(
        "mpp", "severity", "backbones", "stain", "model_mpp", "copies", "epochs", "seed"
    )
    chosen |= {
        "recipe": settings.recipe if settings.recipe != "pachi" else None,
        "name": settings.name,
    }
    options = [
        f"{name}={','.join(value) if isinstance(value, list) else value}"
        for name, value in chosen.items()
        if value or (name, value) == ("copies", 0)
    ]
    return " ".join(["snakemake --cores 16 train --config", *sources, *options])


def _reuse(settings: Settings) -> tuple[Description, View]:
    base = read_description(settings.model_folder)
    clashes = [name for name in ("backbones", "stain", "model_mpp") if getattr(settings, name)]
    if clashes:
        raise InputError(
            f"{clashes[0]}= cannot change while the category head of {base.name} is kept. "
            "Pass bach= too, to train both heads."
        )
    return base, View(base.backbones, base.mpp, Stain(**base.stain), "pachi")


def train(settings: Settings, threads: int | None = None) -> Path:
    """Train a model and return its folder. An earlier model of that name lasts until it is done."""
    compute = Compute.of(settings, threads)
    source, patches = _category_patches(settings, compute)
    category = None
    tasks: dict[str, Task] = {}
    if patches:
        patches, classes, tiers = _classes(patches, settings.severity)
        recipe = recipe_of(settings)
        recipe = replace(recipe, mpp=_scale(patches, recipe, settings))
        if settings.breakhis and source != "breakhis" and not (tiers and recipe.mpp):
            raise InputError(
                "breakhis= adds subtypes to slide calls: that needs a scale and severity=."
            )
        backbones = hash_weights(settings.backbones or list(DEFAULT_BACKBONES), compute.weights)
        view = View(backbones, recipe.mpp, default_target(recipe.stain), recipe.name)
        context = _Context(settings, view, compute)
        category, heads, rule = _train_category(context, patches, classes, tiers, recipe)
        tasks[CATEGORY] = category.task
        category.task.training.update(dataset=source, command=_command(settings))
    else:
        base, view = _reuse(settings)
        context, heads, rule = (
            _Context(settings, view, compute),
            load_heads(settings.model_folder),
            base.call,
        )
        tasks[CATEGORY] = base.tasks[CATEGORY]
    if settings.breakhis and (source != "breakhis" or not patches):
        if not rule or not set(SUBTYPES_OF) & set(tasks[CATEGORY].classes):
            raise InputError("BreaKHis's subtypes need a category named benign or invasive.")
        if set(SUBTYPES) & set(tasks[CATEGORY].classes):
            raise InputError(
                "The categories already include BreaKHis's subtypes. Leave breakhis= out."
            )
        subtype, samples, rule = _train_subtype(context, rule)
        subtype.task.training["command"] = _command(settings)
        tasks[SUBTYPE], heads.tasks[SUBTYPE] = subtype.task, nn.ModuleList(subtype.heads)
        if category and rule.tiers == BACH_TIERS:
            malignant = np.array([s.patch.label in SUBTYPES_OF["invasive"] for s in samples], int)
            two = _most_severe(category, rule.tiers, category.probabilities(samples))
            category.task.held_out["breakhis_most_severe"] = figures(
                malignant, two, groups_of(samples)
            )

    folder = Path(settings.results) / "models" / settings.name
    with aside(folder) as partial:
        partial.mkdir()
        sha256, channels = save_heads(heads, partial), len(heads.training_mean)
        description = Description(
            settings.name,
            view.backbones,
            channels,
            sha256,
            view.mpp,
            asdict(view.stain),
            tasks,
            rule,
        )
        write_json(partial / DESCRIPTION_FILE, description.to_json(), indent=1)
        write_text(partial / "README.md", model_card(description))
    log.info("Trained. Use it with model=%s, and read its README.md first.", folder)
    return folder
