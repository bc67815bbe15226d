"""Running a benchmark: every model on every task under every protocol."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import accumulate, pairwise, product
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pachi._plumbing.files import digest, file_digest
from pachi.aggregate.images import image_probabilities
from pachi.datasets.bach import read_bach
from pachi.datasets.breakhis import read_breakhis, read_official_folds
from pachi.datasets.patch import Patch
from pachi.errors import InputError
from pachi.models.backbone import Backbone
from pachi.models.weights import find_weights
from pachi.slides.stain import default_target
from pachi.training.benchmarks.cells import Cell, attach_features, make_cells
from pachi.training.benchmarks.design import Model, design_of
from pachi.training.benchmarks.outcomes import Outcome, write_outcomes
from pachi.training.fit import MapReader, fit_head
from pachi.training.options import TrainingOptions
from pachi.training.parallel import run_fits, training_device
from pachi.training.recipes import Recipe
from pachi.training.view import View

log = logging.getLogger(__name__)

Spans = dict[str, tuple[int, int]]  # Where each backbone's channels lie in the cached maps.


@dataclass(frozen=True)
class _Fit:
    """One model on one split of a cell."""

    cell: Cell
    model: Model
    split: int
    recipe: Recipe
    seed: int

    @property
    def key(self) -> str:
        return digest(self.cell.key(self.split), asdict(self.model), asdict(self.recipe), self.seed)

    def score(self, spans: Spans, device: str) -> dict[str, Tensor]:
        cell, backbones = self.cell, self.model.backbones
        start, stop = spans[backbones[0]][0], spans[backbones[-1]][1]
        make = partial(self.model.head, stop - start, len(cell.problem.classes))
        reader = MapReader(device, (start, stop))
        train, test = map(np.flatnonzero, cell.splits[self.split])
        units = train if cell.protocol == "paper" else cell.groups[train]
        seed = self.seed * len(cell.splits) + self.split
        head = fit_head(
            make, reader, cell.pick(train), cell.labels[train], units, self.recipe, seed
        )
        images = map(image_probabilities, reader.logits(head, cell.pick(test)))
        return {"probabilities": torch.from_numpy(np.stack(list(images)))}


def _available_weights(models: list[Model], folder: Path | None) -> dict[str, Path]:
    """The weights that can be had. Cells that need any others are left empty."""
    found, errors = {}, []
    for name in dict.fromkeys(name for model in models for name in model.backbones):
        try:
            found[name] = find_weights(name, folder)
        except InputError as error:
            log.warning("%s", error)
            errors.append(str(error))
    if not any(set(model.backbones) <= set(found) for model in models):
        raise InputError("\n".join(errors))
    return found


def _spans(weights: dict[str, Path]) -> Spans:
    channels = (Backbone(name, path).channels for name, path in weights.items())
    return dict(zip(weights, pairwise(accumulate(channels, initial=0)), strict=True))


def _outcome(cell: Cell, model: Model, probabilities: list[Tensor], lacking: list[str]) -> Outcome:
    problem, images, scored = cell.problem, len(cell.members), None
    note = cell.note or (f"The weights of {lacking[0]} could not be had." if lacking else "")
    if not note:
        tested = np.concatenate([np.flatnonzero(test) for _, test in cell.splits])
        scored = cell.labels[tested], np.concatenate(probabilities), cell.groups[tested]
        images = len(np.unique(tested))
    names = cell.protocol, problem.name, problem.magnification, model.name
    return Outcome(*names, problem.classes, images, scored, note)


def _with_carcinoma(outcomes: list[Outcome]) -> Iterator[Outcome]:
    """BACH's four classes are also scored as carcinoma or not."""
    for outcome in outcomes:
        yield outcome
        if outcome.task == "four_class":
            scored = None
            if outcome.scored:
                truth, probabilities, groups = outcome.scored
                scored = truth // 2, probabilities.reshape(-1, 2, 2).sum(axis=2), groups
            classes = ["no_carcinoma", "carcinoma"]
            yield replace(outcome, task="carcinoma", classes=classes, scored=scored)


def _read_dataset(
    name: str, options: TrainingOptions
) -> tuple[str, list[Patch], list[dict[str, str]]]:
    """Its title, its images, and its official folds."""
    source = Path(getattr(options, name))
    if name == "bach":
        return "BACH", read_bach(source), []
    return "BreaKHis", read_breakhis(source), read_official_folds(source)


def run_benchmark(name: str, options: TrainingOptions) -> Path:
    """Run one of BENCHMARKS, and return the folder of its results."""
    compute, cache = options.compute, options.cache
    design = design_of(name, options)
    recipe, models = design.recipe, design.models
    title, patches, official = _read_dataset(design.dataset, options)
    cells = make_cells(design.problems, patches, official, options.seed)
    weights = _available_weights(models, compute.weights)
    hashes = {backbone: file_digest(path) for backbone, path in weights.items()}

    # The paper's protocol has the paper's pixels too: no stain step, and Table 4's augmentation.
    by_image = [cell for cell in cells if cell.protocol == "paper"]
    copies = 1 if options.copies is None and recipe.copies else recipe.copies
    view = View(hashes, recipe.mpp, default_target(options.stain or "none"), "paper")
    attach_features(by_image, patches, view, copies, cache, compute)
    others = [cell for cell in cells if cell.protocol != "paper"]
    view = View(hashes, recipe.mpp, default_target(recipe.stain), recipe.name)
    attach_features(others, patches, view, recipe.copies, cache, compute)

    lacking = {model.name: [b for b in model.backbones if b not in weights] for model in models}
    fits = [
        _Fit(cell, model, split, recipe, options.seed)
        for cell, model in product(cells, models)
        if not lacking[model.name]
        for split in range(len(cell.splits))
    ]
    with training_device(compute) as (device, workers):
        score = partial(_Fit.score, spans=_spans(weights), device=device)
        results = run_fits([(fit.key, fit) for fit in fits], score, cache, workers)
    probabilities = defaultdict(list)
    for fit, result in zip(fits, results, strict=True):
        probabilities[fit.cell, fit.model.name].append(result["probabilities"])

    outcomes = [
        _outcome(cell, model, probabilities[cell, model.name], lacking[model.name])
        for cell, model in product(cells, models)
    ]
    folder = Path(options.results) / "benchmarks" / name
    source = f"{len(patches):,} images of {title}, with the `{recipe.name}` recipe"
    write_outcomes(folder, list(_with_carcinoma(outcomes)), source)
    return folder
