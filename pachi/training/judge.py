"""What follows once the networks are saved: fitting the slide call, and the card's figures."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from pachi._plumbing.files import file_digest
from pachi._plumbing.pixels import Array
from pachi._plumbing.processes import usable_cores
from pachi._plumbing.progress import progress
from pachi._plumbing.sizes import TILE_PX
from pachi.aggregate.callers import caller_of
from pachi.aggregate.tiles import TileMap, tier_probability
from pachi.datasets.discovery import Slide
from pachi.datasets.patch import Patch
from pachi.errors import InputError, SlideError
from pachi.evaluation.folds import group_images
from pachi.models.description import CATEGORY
from pachi.models.rules import CallRule
from pachi.scoring import Scorer, open_scorer
from pachi.slides.readers.formats import open_slide
from pachi.slides.stain import Stain
from pachi.slides.survey import GridReader, survey_slide
from pachi.slides.tiling import Tiler
from pachi.store.arrays import new_store, write_arrays
from pachi.store.tiles import TileStore, write_tiles
from pachi.training.assembled import assembled_slides
from pachi.training.calibrate import Known, fit_call
from pachi.training.frozen import Trainer
from pachi.training.task import Trained, figures

SCORED_AT_ONCE = 32  # Test images.


@dataclass(frozen=True)
class CallSlide:
    """A slide that no network is trained on, and that the call is fitted on."""

    slide: Slide
    label: int
    mpp: float | None  # If it has none of its own.


def tile_mm2(mpp: float) -> float:
    return (TILE_PX * mpp / 1000) ** 2


def _scored(item: CallSlide, scorer: Scorer, path: Path, threads: int) -> TileMap:
    model, slide = scorer.model, item.slide
    assert model.mpp
    reader = GridReader(open_slide(Path(slide.path)), model.mpp, slide.mpp, item.mpp)
    survey = survey_slide(reader, Path(slide.roi) if slide.roi else None, threads)
    tiler = Tiler(reader, survey, Stain(**model.stain))
    with new_store(path, {}) as group:
        if len(tiler.places):
            write_tiles(group, len(tiler.places), tiler.tiles, threads)
        write_arrays(group, tiler.arrays)
    if not len((tiles := TileStore(path, threads)).places):
        raise SlideError("has no usable tile.")
    probabilities = scorer.slide(tiles.places, tiles.read)["probabilities"]
    own = probabilities[:, model.columns(CATEGORY)], model.tasks[CATEGORY].classes
    return tiles.tile_map(*own, reader.grid.tile_mm2)


def _real_slides(
    slides: Sequence[CallSlide], folder: Path, trainer: Trainer
) -> Iterator[tuple[TileMap, int]]:
    with (
        open_scorer(folder, trainer.compute, for_slides=True) as scorer,
        TemporaryDirectory(dir=trainer.cache) as scratch,
    ):
        path, cores = Path(scratch) / "tiles.zarr", usable_cores(trainer.compute.threads)
        for item in progress("Scoring", "slides", slides):
            try:
                yield _scored(item, scorer, path, cores), item.label
            except SlideError as error:
                raise InputError(
                    f"{item.slide.name} {error} Mend it or leave it out, and run the same command "
                    "again: the networks are kept."
                ) from error


def _as_tumour(trained: Trained, labels: Array, probabilities: Array) -> tuple[Array, Array]:
    """Labels and probabilities for two classes: the most severe tier, against all the rest."""
    classes, tier = trained.examples.classes, trained.examples.tiers[-1]
    tumour = tier_probability(probabilities, classes, tier)
    return np.isin(classes, tier)[labels].astype(int), np.column_stack([1 - tumour, tumour])


def _figures_by_source(trained: Trained, rule: CallRule, area_mm2: float) -> dict[str, Any]:
    """The share of held-out images taken for tumour, and the calls on held-out slides."""
    examples = trained.examples
    patches = [examples.patches[n] for n in trained.held_out]
    truth, probabilities = _as_tumour(trained, trained.labels, trained.probabilities)
    # As a heatmap paints it, or by the tier's probability, whichever finds more.
    leads = np.isin(examples.classes, rule.tumour)[trained.probabilities.argmax(axis=1)]
    taken = leads | (probabilities[:, 1] >= 0.5)
    sources, slides = np.array([patch.source for patch in patches]), defaultdict(list)
    for number, patch in enumerate(patches):
        if patch.slide:
            slides[patch.source, patch.slide].append(number)
    calls: dict[str, Counter[str]] = defaultdict(Counter)
    for (source, _), own in slides.items():
        places, areas = np.array([patches[n].place for n in own]), np.full(len(own), area_mm2)
        tiles = TileMap(places, areas, trained.probabilities[own], examples.classes, area_mm2)
        calls[source][caller_of(rule).call(tiles).category or "no_call"] += 1

    def share(chosen: Array) -> float | None:
        return round(float(taken[chosen].mean()), 3) if chosen.any() else None

    return {
        source: {
            "tumour_found": share((sources == source) & (truth == 1)),
            "others_taken": share((sources == source) & (truth == 0)),
            "calls": dict(calls[source]),
        }
        for source in dict.fromkeys(sources.tolist())
    }


def fitted_rule(
    rule: CallRule, trained: Trained, slides: Sequence[CallSlide], folder: Path, trainer: Trainer
) -> tuple[CallRule, dict[str, Any]]:
    """The rule of the model in ``folder`` with its fit, and the figures behind that."""
    assert trainer.view.mpp
    area, first = tile_mm2(trainer.view.mpp), trained.examples.classes.index(rule.tumour[0])
    known = [Known.of(*slide, first) for slide in assembled_slides(trained, area)]
    if slides:
        known += [Known.of(*slide, first, True) for slide in _real_slides(slides, folder, trainer)]
    fit, found = fit_call(known, first)
    rule = replace(rule, fit=fit)
    return rule, {**found, "sources": _figures_by_source(trained, rule, area)}


def figures_on_test(
    trained: Trained, patches: Sequence[Patch], folder: Path, trainer: Trainer
) -> dict[str, Any]:
    """These images had no part in fitting, calibrating or choosing anything."""
    with open_scorer(folder, trainer.compute) as scorer:
        parts = (patches[n : n + SCORED_AT_ONCE] for n in range(0, len(patches), SCORED_AT_ONCE))
        scored = [scorer.images([trainer.view.field(p).rgb for p in part]) for part in parts]
        probabilities = np.concatenate(scored)[:, scorer.model.columns(CATEGORY)].astype(float)
    labels = np.array([trained.examples.classes.index(patch.label) for patch in patches])
    groups = group_images(patches, [file_digest(patch.path) for patch in patches])
    found = {"test": figures(labels, probabilities, groups)}
    if trained.examples.tiers:
        found["test_most_severe"] = figures(*_as_tumour(trained, labels, probabilities), groups)
    return found
