"""`snakemake train`: from sources to a model folder."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from pachi._plumbing.files import write_text
from pachi.datasets.breakhis import read_breakhis
from pachi.datasets.diagnoses import resolve_labels
from pachi.datasets.fingerprint import content_id
from pachi.datasets.patch import Patch
from pachi.datasets.spelling import group_key
from pachi.errors import InputError, refuse
from pachi.models.backbone import has_tokens
from pachi.models.description import (
    CATEGORY,
    SUBTYPE,
    Description,
    TrainedOn,
    view_folders,
    weights_folder,
)
from pachi.models.encoders import EMBEDDING_AND_MAPS, bare_name, encoder_of
from pachi.models.heads import load_heads
from pachi.models.weights import find_weights, hash_weights
from pachi.slides.stain import Stain, default_target
from pachi.training.calibrate import unfitted_rule
from pachi.training.card import headline, model_card, rebuild_command
from pachi.training.category import train_category, wide_trainer
from pachi.training.correct import correct
from pachi.training.data import fitting_mpp, in_classes, ordered_classes, renamed, slide_patches
from pachi.training.draft import Draft, Part, new_model, save_networks, write_description
from pachi.training.examples import Examples
from pachi.training.frozen import Trainer
from pachi.training.inputs import backbones_needed, base_model, check_choices
from pachi.training.judge import CallSlide, figures_on_test, fitted_rule, tile_mm2
from pachi.training.options import TrainingOptions
from pachi.training.recipes import FEW_COPIES, SUBTYPE_HEADS, Recipe, recipe_of
from pachi.training.sources import Source, recipe_name, sources_of
from pachi.training.subtypes import subtype_examples, with_subtypes
from pachi.training.task import Trained
from pachi.training.view import View

log = logging.getLogger(__name__)


def _new_backbones(options: TrainingOptions) -> dict[str, str]:
    """A transformer brings its published embedding, however it was named."""
    folder, backbones = options.compute.weights, {}
    for name, sha256 in hash_weights(backbones_needed("train", options), folder).items():
        is_transformer = has_tokens(find_weights(name, folder))
        backbones[f"{EMBEDDING_AND_MAPS}{bare_name(name)}" if is_transformer else name] = sha256
    return backbones


def _trainer(
    options: TrainingOptions, recipe: Recipe, base: Description | None, patches: Sequence[Patch]
) -> Trainer:
    augmentation, compute = "paper" if recipe.name == "paper" else "live", options.compute
    if base:
        compute = replace(compute, weights=weights_folder(options.model_folder, compute.weights))
        view = View(base.backbones, base.mpp, Stain(**base.stain), augmentation)
    else:
        fits = recipe.mpp and patches and not options.model_mpp
        mpp = fitting_mpp(patches, recipe.mpp) if recipe.mpp and fits else recipe.mpp
        view = View(_new_backbones(options), mpp, default_target(recipe.stain), augmentation)
    return Trainer(view, compute, options.cache, options.seed)


def _record(
    options: TrainingOptions, sources: Sequence[Source], patches: Sequence[Patch]
) -> dict[str, Any]:
    """What a card says of a task's data. It names no file and no patient."""
    counts = Counter(patch.source for patch in patches)
    listed = [
        {
            "name": source.name,
            "images": counts[source.name],
            "weight": source.weight,
            "terms": source.terms,
        }
        for source in sources
        if counts[source.name]
    ]
    return {"sources": listed, "seed": options.seed, "command": rebuild_command(options)}


def _trained_on(
    sources: Sequence[Source], patches: Sequence[Patch], base: Description | None, salt: str
) -> TrainedOn:
    """Without the patients of BACH and BreaKHis, whose plain numbers any sheet may also use."""
    own = {source.name for source in sources if source.kind == "patches"}
    slides = [slide for source in sources if source.kind == "slides" for slide in source.slides()]
    patients = [patch.patient for patch in patches if patch.source in own]
    earlier = (base and base.trained_on) or TrainedOn(salt, [])
    patients += [slide.patient for slide in slides]
    return earlier.including(map(content_id, slides), [*patients, *map(group_key, patients)])


def _base_parts(options: TrainingOptions, trainer: Trainer) -> list[Part]:
    folders = view_folders(options.model_folder)
    trainers = [trainer, *(wide_trainer(trainer, options.model_folder) for _ in folders[1:])]
    return [Part(own, load_heads(f), f) for own, f in zip(trainers, folders, strict=True)]


def _call_slides(
    sources: Sequence[Source], classes: list[str], pairs: Sequence[str]
) -> list[CallSlide]:
    listed = [(slide, source.mpp) for source in sources for slide in source.slides()]
    found = resolve_labels((slide.label for slide, _ in listed), {c: c for c in classes}, pairs)
    unlabelled = [f"{slide.name} has no label." for slide, _ in listed if not found[slide.label]]
    refuse("A source with call_only", unlabelled)
    return [CallSlide(slide, classes.index(found[slide.label]), mpp) for slide, mpp in listed]


def _add_subtypes(draft: Draft, subtypes: Examples, options: TrainingOptions) -> Trained:
    """On the widest view, which sees every tile."""
    assert draft.rule
    trainer, heads = draft.parts[-1].trainer, draft.parts[-1].heads
    recipe = recipe_of("pachi", options, copies=FEW_COPIES, members=SUBTYPE_HEADS)
    recipe = replace(recipe, steps=None, mpp=trainer.view.mpp, stain=trainer.view.stain.method)
    trained = trainer.train(subtypes, recipe)
    draft.tasks[SUBTYPE], draft.rule = trained.task, with_subtypes(draft.rule, trained)
    heads.tasks[SUBTYPE] = nn.ModuleList(trained.heads)
    return trained


def train(options: TrainingOptions) -> Path:
    """Train a model and return its folder. An earlier model of that name is kept beside it."""
    every_source = sources_of(options)
    sources = [source for source in every_source if not source.call_only]
    name = recipe_name(options, sources)
    keeps_category = name in ("subtypes", "correct")
    base = base_model("train", options)
    check_choices(options)
    few = {"copies": FEW_COPIES}
    usual: dict[str, Any] = few if keeps_category else {}
    if options.encoder:  # As it was trained, and with few copies, since a pass is costly.
        usual = few | {"mpp": encoder_of(options.encoder).mpp, "stain": "none"}
    recipe = recipe_of("pachi" if keeps_category else name, options, **usual)

    if name == "paper" and all(source.subtypes_only for source in sources):
        # It has no scale, so it cannot share a category head: the subtypes are its categories.
        patches = [replace(p, source=sources[0].name) for p in read_breakhis(sources[0].paths[0])]
        for_subtypes: set[str] = set()
    else:
        patches = [p for source in sources if source.kind != "slides" for p in source.patches()]
        for_subtypes = {source.name for source in sources if source.subtypes_only}
    trainer = _trainer(options, recipe, base, [p for p in patches if p.source not in for_subtypes])
    view = trainer.view
    recipe = replace(recipe, mpp=view.mpp, stain=view.stain.method)
    patches += slide_patches(options, sources, view.mpp, view.stain, name == "finetune")
    patches = renamed(patches, options.labels)
    own = [patch for patch in patches if patch.source not in for_subtypes]

    if base and keeps_category:
        classes, tiers = base.tasks[CATEGORY].classes, base.call.tiers if base.call else []
    else:
        classes, tiers = ordered_classes(own, options.severity, options.tumour)
    own = in_classes(own, classes, f"The list of classes ({', '.join(classes)})")
    weights = {source.name: source.weight for source in sources}
    examples = Examples([patch for patch in own if not patch.test], classes, weights, tiers)
    subtypes = None
    if for_subtypes or (tiers and view.mpp and not keeps_category):
        if not (tiers and view.mpp):
            raise InputError(
                "breakhis= adds subtypes to slide calls: that needs a scale and severity=."
            )
        named = [*examples.patches, *(patch for patch in patches if patch.source in for_subtypes)]
        subtypes = subtype_examples(named, classes, asked=bool(for_subtypes))

    for_call = [source for source in every_source if source.call_only]
    if for_call and (keeps_category or not (tiers and view.mpp)):
        raise InputError("A source with call_only needs a new model, with a scale and severity=.")
    call_slides, test = _call_slides(for_call, classes, options.labels), [p for p in own if p.test]

    record, trained = _record(options, sources, examples.patches), None
    if base and keeps_category:
        draft = Draft(_base_parts(options, trainer), dict(base.tasks), base.call, base.finetuned)
        if name == "correct":
            for part in draft.parts:
                correct(base, part.heads, part.trainer, examples, recipe)
            draft.tasks[CATEGORY].training.setdefault("corrections", []).append(
                record | {"base": base.name}
            )
    else:
        if test:
            log.info("%d images of BACH's test split are kept out of training.", len(test))
        lacking = sorted(set(classes) - {patch.label for patch in examples.patches})
        refuse("The dataset", [f"the class {name} has test images only." for name in lacking])
        start = options.model_folder if base else None
        trained, parts = train_category(trainer, examples, recipe, start)
        trained.task.training.update(record, base=base and base.name)
        trained.task.training["call_sources"] = [source.terms for source in for_call]
        rule = unfitted_rule(tiers, tile_mm2(view.mpp)) if tiers and view.mpp else None
        finetuned = name == "finetune" or bool(base and base.finetuned)
        draft = Draft(parts, {CATEGORY: trained.task}, rule, finetuned)
    if subtypes and draft.rule:
        paths = {patch.path for patch in subtypes.patches}
        _add_subtypes(draft, subtypes, options).task.training.update(
            _record(options, sources, [p for p in patches if p.path in paths])
        )

    folder = Path(options.results) / "models" / options.name
    seen = _trained_on(every_source, patches, base, examples.key)
    with new_model(folder) as partial:
        model = save_networks(draft, folder.name, partial, seen, [p for p in patches if not p.test])
        if trained and model.call:
            rule, found = fitted_rule(model.call, trained, call_slides, partial, trainer)
            model = replace(model, call=rule)
            trained.task.held_out.update(found)
        if trained and test:
            trained.task.held_out.update(figures_on_test(trained, test, partial, trainer))
        write_description(model, partial)
        write_text(partial / "README.md", model_card(model))
    log.info("%s", headline(model))
    log.info("Trained. Use it with model=%s, and read its README.md first.", folder)
    return folder
