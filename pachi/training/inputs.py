"""What training and benchmarks will read, known before they start. Light enough for the Snakefile.

A ``target`` is `train`, `train_subtypes` or `benchmark_<name>`. Its options name only its own data.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pachi._plumbing.files import digest
from pachi._plumbing.versions import code_digest
from pachi.datasets.breakhis import read_breakhis, read_official_folds
from pachi.datasets.discovery import Slide, find_slides
from pachi.datasets.fingerprint import fingerprint, patch_fingerprints
from pachi.datasets.labels import read_renames
from pachi.datasets.targets import SITE, column_of, training_labels
from pachi.errors import InputError, refuse
from pachi.models.description import DEFAULT_MODEL, Description, read_description, read_tile_model
from pachi.models.encoders import EMBEDDING_AND_MAPS
from pachi.models.weights import (
    FINETUNED_BACKBONES,
    PAPER_BACKBONES,
    TABLE_6_BACKBONES,
    TABLE_7_BACKBONES,
)
from pachi.training.options import CHOICES, TrainingOptions
from pachi.training.sources import recipe_name, sources_of

BENCHMARKS = ("bach", "breakhis", "bach_paper", "breakhis_paper", "table6", "table7")
# Of what `train` takes, those settings that each way of training has no use for.
_FOR_SLIDES = ("tumour_only", "fold_by")
_UNUSED = {
    "slides": (
        *(
            "patches",
            "bach",
            "breakhis",
            "sources",
            "data",
            "model",
            "severity",
            "tumour",
            "recipe",
        ),
        *("backbones", "stain", "copies", "steps", "batch_size"),
    ),
    "correct": (*_FOR_SLIDES, "severity", "tumour", "epochs", "batch_size"),
    "subtypes": (*_FOR_SLIDES, "severity", "tumour", "steps", "batch_size"),
    "finetune": _FOR_SLIDES,
    "pachi": (*_FOR_SLIDES, "steps", "batch_size"),
    "paper": (*_FOR_SLIDES, "steps", "batch_size"),
}
_CODE = (
    *("training/**/*", "evaluation/*", "aggregate/*", "datasets/*", "models/**/*", "slides/**/*"),
    *("scoring", "_plumbing/pixels"),
)


def base_model(target: str, options: TrainingOptions) -> Description | None:
    """The model that is started from, if any."""
    if target.startswith("benchmark_"):
        return None
    keeps = target == "train_subtypes" or recipe_name(options, sources_of(options)) == "subtypes"
    if not (keeps or options.model):
        return None
    return read_tile_model(options.model_folder, "be trained further. Leave model= out")


def check_choices(options: TrainingOptions) -> None:
    """Raises InputError for a setting that this way of training would not look at."""
    name = "slides" if options.target else recipe_name(options, sources_of(options))
    unused = dict.fromkeys(
        _UNUSED[name], "with target=" if options.target else f"with recipe={name}"
    )
    unused |= dict.fromkeys(() if options.target else _FOR_SLIDES, "without target=")
    if not options.target and (base := base_model("train", options)):
        own = ("backbones", "encoder", "stain", "model_mpp", *unused)
        unused = dict.fromkeys(own, f"when starting from the model {base.name}")
    elif options.encoder:
        unused.setdefault("backbones", "with encoder=")
    problems = [f"{n}= cannot be set {why}." for n, why in unused.items() if getattr(options, n)]
    if options.encoder == "default" and not options.target:
        problems.append("encoder=default needs target=. For its tile head, set model=default.")
    refuse("The configuration", problems)


def labelled_slides(options: TrainingOptions) -> list[Slide]:
    """Those that have a class in the column ``target``."""
    assert options.target
    if not options.slides:
        raise InputError(f"target={options.target} is a column of a sheet. Pass slides=SHEET.")
    slides = find_slides(Path(options.slides), options.columns)
    labels = training_labels(slides, options.target, options.labels)
    slides = [slide for slide, label in zip(slides, labels, strict=True) if label]
    if options.fold_by == SITE:
        lacking = [f"{slide.name} has none." for slide in slides if not column_of(slide, SITE)]
        refuse("The column site, which fold_by=site needs,", lacking)
    return slides


def backbones_needed(target: str, options: TrainingOptions) -> list[str]:
    """The backbones whose pretrained weights must be fetched first."""
    if options.target:  # The run that embeds has fetched them.
        return []
    if base := base_model(target, options):
        return base.pretrained_backbones
    if options.encoder:
        return [f"{EMBEDDING_AND_MAPS}{options.encoder}"]
    usual = {"benchmark_table6": TABLE_6_BACKBONES, "benchmark_table7": TABLE_7_BACKBONES}
    if target == "train" and recipe_name(options, sources_of(options)) == "finetune":
        return options.backbones or list(FINETUNED_BACKBONES)
    return options.backbones or list(usual.get(target, PAPER_BACKBONES))


def _with_regions(slide: Slide) -> tuple[str, int]:
    return fingerprint(replace(slide, parts=[*slide.parts, *filter(None, [slide.roi])]))


def _data(target: str, options: TrainingOptions) -> Iterator[Any]:
    if options.target:
        yield [(repr(slide), _with_regions(slide)) for slide in labelled_slides(options)]
        yield read_description(DEFAULT_MODEL).to_json()
        return
    if options.breakhis:  # Benchmarks and the paper's recipe read every magnification.
        yield patch_fingerprints(read_breakhis(Path(options.breakhis)))
        yield read_official_folds(Path(options.breakhis)) if target != "train" else None
    if target == "train" or options.bach:
        for source in sources_of(options):
            yield source.weight, source.terms, source.mpp, source.call_only
            if source.kind == "slides":
                yield [(repr(slide), _with_regions(slide)) for slide in source.slides()]
            elif not source.subtypes_only:
                yield patch_fingerprints(source.patches())


def inputs_key(target: str, options: TrainingOptions) -> str:
    """Changes when the data, the choices or the code do. Raises InputError for bad data."""
    if target.startswith("train"):
        check_choices(options)
    base = None
    if not options.target:
        read_renames(options.labels)
        base = base_model(target, options)
    return digest(
        list(_data(target, options)),
        base and base.to_json(),
        options.pick(*CHOICES),
        str(options.compute.weights),
        code_digest(*_CODE),
    )
