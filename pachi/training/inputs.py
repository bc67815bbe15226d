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
from pachi.datasets.fingerprint import fingerprint, patch_fingerprints
from pachi.datasets.labels import read_renames
from pachi.models.description import Description, read_description
from pachi.models.weights import (
    FINETUNED_BACKBONES,
    PAPER_BACKBONES,
    TABLE_6_BACKBONES,
    TABLE_7_BACKBONES,
)
from pachi.training.options import TrainingOptions
from pachi.training.sources import recipe_name, sources_of

BENCHMARKS = ("bach", "breakhis", "bach_paper", "breakhis_paper", "table6", "table7")
_CHOICES = (
    *("mpp", "labels", "severity", "recipe", "backbones", "stain", "model_mpp", "copies"),
    *("epochs", "steps", "batch_size", "seed"),
)
_CODE = (
    *("training/**/*", "evaluation/*", "aggregate/*", "datasets/*", "models/**/*", "slides/**/*"),
    "_plumbing/pixels",
)


def _base_model(target: str, options: TrainingOptions) -> Description | None:
    """The model that is started from, if any."""
    if target.startswith("benchmark_"):
        return None
    keeps = target == "train_subtypes" or recipe_name(options, sources_of(options)) == "subtypes"
    return read_description(options.model_folder) if keeps or options.model else None


def backbones_needed(target: str, options: TrainingOptions) -> list[str]:
    """The backbones whose pretrained weights must be fetched first."""
    if base := _base_model(target, options):
        return base.pretrained_backbones
    usual = {"benchmark_table6": TABLE_6_BACKBONES, "benchmark_table7": TABLE_7_BACKBONES}
    if target == "train" and recipe_name(options, sources_of(options)) == "finetune":
        return options.backbones or list(FINETUNED_BACKBONES)
    return options.backbones or list(usual.get(target, PAPER_BACKBONES))


def _data(target: str, options: TrainingOptions) -> Iterator[Any]:
    if options.breakhis:  # Benchmarks and the paper's recipe read every magnification.
        yield patch_fingerprints(read_breakhis(Path(options.breakhis)))
        yield read_official_folds(Path(options.breakhis)) if target != "train" else None
    if target == "train" or options.bach:
        for source in sources_of(options):
            yield source.weight, source.terms, source.mpp
            if source.kind == "slides":
                for slide in source.slides():
                    parts = [*slide.parts, *filter(None, [slide.roi])]
                    yield repr(slide), fingerprint(replace(slide, parts=parts))
            elif not source.subtypes_only:
                yield patch_fingerprints(source.patches())


def inputs_key(target: str, options: TrainingOptions) -> str:
    """Changes when the data, the choices or the code do. Raises InputError for bad data."""
    read_renames(options.labels)
    base = _base_model(target, options)
    return digest(
        list(_data(target, options)),
        base and base.to_json(),
        options.pick(*_CHOICES),
        str(options.compute.weights),
        code_digest(*_CODE),
    )
