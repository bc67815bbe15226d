"""The sources that a model is trained on. Light enough for the Snakefile."""

import glob
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pachi.datasets.bach import read_bach
from pachi.datasets.breakhis import CATEGORY_OF, read_breakhis
from pachi.datasets.corrections import reviewed_slides
from pachi.datasets.discovery import Slide, find_slides
from pachi.datasets.patch import Patch
from pachi.datasets.patches import read_patches
from pachi.datasets.reviews import holds_reviews
from pachi.errors import InputError, refuse
from pachi.training.options import TrainingOptions

MAGNIFICATIONS = (40, 100)  # BreaKHis's fields at 200X and 400X are smaller than a tile.
_TERMS = {
    "bach": (
        "ICIAR 2018 BACH, part A, training split only (Aresta et al., Medical Image Analysis 56, "
        "2019; CC BY-NC-ND 4.0: non-commercial research only)"
    ),
    "breakhis": (
        "BreaKHis (Spanhol et al., IEEE Transactions on Biomedical Engineering 63(7), 2016; "
        "non-commercial research only, with citation)"
    ),
    "patches": "The trainer's own patches, whose terms apply",
    "slides": "The trainer's own labelled slides or regions, whose terms apply",
}


@dataclass(frozen=True)
class Source:
    name: str
    kind: str  # patches, slides, bach or breakhis
    paths: list[Path]
    terms: str
    mpp: float | None
    weight: float = 1.0
    label: str = ""  # For images or slides that have none.
    subtypes_only: bool = False
    columns: Sequence[str] = ()
    call_only: bool = False  # Its slides fit the slide call, and no network is trained on them.

    def patches(self) -> list[Patch]:
        """Of any kind but slides."""
        if self.kind == "patches":
            found = [
                patch for path in self.paths for patch in read_patches(path, self.mpp, self.columns)
            ]
        elif self.kind == "bach":
            found = [patch for path in self.paths for patch in read_bach(path)]
        else:
            found = [
                replace(patch, label=CATEGORY_OF[patch.label], subtype=patch.label)
                for path in self.paths
                for patch in read_breakhis(path)
                if patch.magnification in MAGNIFICATIONS
            ]
            if not found:
                raise InputError(f"{self.paths[0]} holds no 40X or 100X image.")
        return [replace(p, source=self.name, label=p.label or self.label) for p in found]

    def slides(self) -> list[Slide]:
        found = [
            slide
            for path in self.paths
            for slide in (
                reviewed_slides(path) if holds_reviews(path) else find_slides(path, self.columns)
            )
        ]
        return [replace(slide, label=slide.label or self.label) for slide in found]


def _listed(entry: Mapping[str, Any], options: TrainingOptions, problems: list[str]) -> Source:
    typed = [entry["path"]] if isinstance(entry["path"], str) else entry["path"]
    root, paths = options.data or os.getcwd(), []
    for text in map(os.path.expanduser, typed):
        exists = os.path.exists(os.path.join(root, text))
        if not (found := [text] if exists else glob.glob(text, root_dir=root, recursive=True)):
            problems.append(f"{text} does not exist in {root}. Set data= to the folder above it.")
        paths += [Path(root, path) for path in sorted(found)]
    kind = entry["kind"]
    if entry.get("call_only") and kind != "slides":
        problems.append(
            f"call_only is for slides, and {entry.get('name', kind)} is of kind {kind}."
        )
    return Source(
        entry.get("name", kind),
        kind,
        paths,
        entry.get("terms", _TERMS[kind]),
        entry.get("mpp") or options.mpp,
        entry.get("weight", 1.0),
        entry.get("label", ""),
        call_only=entry.get("call_only", False),
    )


def sources_of(options: TrainingOptions) -> list[Source]:
    """Those listed under `sources`, and one for each setting that names data."""
    problems: list[str] = []
    sources = [_listed(entry, options, problems) for entry in options.sources]
    sources += [
        Source(kind, kind, [Path(path)], terms, options.mpp, subtypes_only=kind == "breakhis")
        for kind, terms in _TERMS.items()
        if (path := getattr(options, kind))
    ]
    problems += [
        f"{count} are named {name}. Give each a name of its own."
        for name, count in Counter(source.name for source in sources).items()
        if count > 1
    ]
    refuse("sources", problems)
    if all(source.call_only for source in sources):
        raise InputError(
            "Nothing to train on. Pass patches=, slides=, bach=, breakhis= or sources."
        )
    return [replace(source, columns=options.columns) for source in sources]


def recipe_name(options: TrainingOptions, sources: Sequence[Source]) -> str:
    """The recipe, or what is done to an existing model: `subtypes` or `correct`."""
    if options.recipe != "paper" and all(source.subtypes_only for source in sources):
        return "subtypes"
    if options.recipe:
        return options.recipe
    # Only frozen backbones have copies: fine-tuning augments afresh at every step.
    is_frozen = options.copies is not None or options.encoder
    return "correct" if options.model else "pachi" if is_frozen else "finetune"
