"""Running a benchmark: every model on every task under every protocol."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import accumulate, product
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pachi.benchmarking.protocols import (
    BACH_PROBLEMS,
    BREAKHIS_PROBLEMS,
    MAGNIFICATION_PROBLEMS,
    SUBTYPE_PROBLEMS,
    Problem,
    Split,
    TooLittleData,
    make_splits,
    read_official_folds,
)
from pachi.benchmarking.tables import Outcome, write_outcomes
from pachi.datasets import Patch, read_bach, read_breakhis
from pachi.errands import Errand
from pachi.errors import InputError
from pachi.files import digest, file_digest
from pachi.model.engine import Compute
from pachi.model.network import WIDTH, Backbone, SwinHead, plain_head
from pachi.model.weights import find_weights
from pachi.pixels import Array
from pachi.settings import Settings
from pachi.stain import default_target
from pachi.training.calibrate import image_probabilities
from pachi.training.features import Sample, View, cache_features
from pachi.training.fit import Learner, fit_head
from pachi.training.folds import run_fits, training_device
from pachi.training.recipes import FEW_COPIES, PAPER_IMAGES, Recipe, recipe_of
from pachi.training.splits import group_images

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    name: str
    backbones: list[str]
    attention_heads: int | None  # None for the backbones alone, under a plain head.


@dataclass(eq=False)
class _Cell:
    problem: Problem
    protocol: str
    members: Array  # The images that take part, as places in the dataset.
    labels: Array
    groups: Array
    splits: list[Split] = field(default_factory=list)
    samples: dict[int, Sample] = field(default_factory=dict)  # By place among ``members``.
    note: str = ""

    def pick(self, places: Array) -> list[Sample]:
        return [self.samples[place] for place in places]

    def key(self, split: int) -> str:
        """Changes when the data of one fit does."""
        arrays = [part.tolist() for part in (self.labels, self.groups, *self.splits[split])]
        return digest(self.protocol, split, [s.key for s in self.samples.values()], arrays)


def _design(name: str, settings: Settings) -> tuple[list[Problem], list[Model], Recipe]:
    if name.endswith("_paper"):
        settings = replace(settings, recipe="paper")
    defaults: dict[str, object] = {"copies": FEW_COPIES} if settings.recipe == "pachi" else {}
    if not name.startswith("bach"):
        defaults["mpp"] = None  # Squeezed, as in the paper: 400X fields are smaller than a tile.
    backbones = Errand(f"benchmark_{name}", settings).backbones
    if name == "table6":
        grid = product(range(1, len(backbones) + 1), (2, 4, 8, 16))
        models = [Model(f"{n}_backbones_{heads}_heads", backbones[:n], heads) for n, heads in grid]
        if settings.recipe == "paper":
            defaults |= {"learning_rate": 3e-3, "epochs": 50}
        return MAGNIFICATION_PROBLEMS, models, recipe_of(settings, **defaults)
    if name == "table7":
        models = [Model(backbone.partition(".")[0], [backbone], None) for backbone in backbones]
        return SUBTYPE_PROBLEMS, models, recipe_of(settings, **defaults)
    models = [Model("deep_pachi", backbones, 8), Model("backbones", backbones, None)]
    problems = BACH_PROBLEMS if name.startswith("bach") else BREAKHIS_PROBLEMS
    return problems, models, recipe_of(settings, **defaults)


def _weights(models: list[Model], folder: Path | None) -> dict[str, Path]:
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


def _learner(model: Model, classes: int, spans: dict[str, tuple[int, int]], device: str) -> Learner:
    start, stop = spans[model.backbones[0]][0], spans[model.backbones[-1]][1]
    if model.attention_heads:
        return Learner(
            partial(SwinHead, stop - start, classes, model.attention_heads),
            slice(start, stop),
            device,
        )
    hidden = (2 * WIDTH, WIDTH) if model.name == "vgg16" else (WIDTH,)
    return Learner(partial(plain_head, stop - start, classes, hidden), slice(start, stop), device)


def _copies_needed(cells: list[_Cell], recipe: Recipe, count: int) -> list[int]:
    """For each image: -1 if no cell uses it, 0 if it is only scored, or its augmented copies."""
    copies = np.full(count, -1)
    for cell in cells:
        for train, test in cell.splits:
            # The paper's recipe sets a fifth aside, to stop on.
            wanted = (
                math.ceil(PAPER_IMAGES / (0.8 * train.sum()))
                if recipe.copies is None
                else recipe.copies
            )
            np.maximum.at(copies, cell.members[train], wanted)
            np.maximum.at(copies, cell.members[test], 0)
    return list(copies.tolist())


def _with_carcinoma(outcomes: list[Outcome]) -> Iterator[Outcome]:
    """BACH's four classes are also scored as carcinoma or not."""
    for outcome in outcomes:
        yield outcome
        if outcome.task == "four_class":
            two = replace(outcome, task="carcinoma", classes=["no_carcinoma", "carcinoma"])
            if outcome.scored:
                truth, probabilities, groups = outcome.scored
                two = replace(
                    two, scored=(truth // 2, probabilities.reshape(-1, 2, 2).sum(axis=2), groups)
                )
            yield two


def _make_cells(
    problems: list[Problem], patches: list[Patch], official: list[dict[str, str]], seed: int
) -> list[_Cell]:
    contents = [file_digest(patch.path) for patch in patches]
    groups, cells = group_images(patches, contents), []
    for problem in problems:
        members = np.flatnonzero([problem.includes(patch) for patch in patches])
        chosen, own = [patches[n] for n in members], [contents[n] for n in members]
        labels = np.array([problem.classes.index(problem.label(patch)) for patch in chosen])
        for protocol in problem.protocols:
            cells.append(cell := _Cell(problem, protocol, members, labels, groups[members]))
            try:
                cell.splits = make_splits(
                    problem, protocol, chosen, cell.groups, own, official, seed
                )
            except TooLittleData as error:
                cell.note = f"Too little data: {error}."
    return cells


def _attach_features(
    cells: list[_Cell],
    patches: list[Patch],
    view: View,
    recipe: Recipe,
    cache: Path,
    compute: Compute,
) -> None:
    copies = _copies_needed(cells, recipe, len(patches))
    needed = [n for n, count in enumerate(copies) if count >= 0]
    chosen, counts = [patches[n] for n in needed], [copies[n] for n in needed]
    samples = dict(zip(needed, cache_features(chosen, view, counts, cache, compute), strict=True))
    for cell in cells:
        cell.samples = {place: samples[n] for place, n in enumerate(cell.members) if n in samples}


def _outcome(cell: _Cell, model: Model, probabilities: list[Tensor], lacking: list[str]) -> Outcome:
    problem, images, scored = cell.problem, len(cell.members), None
    note = cell.note or (f"The weights of {lacking[0]} could not be had." if lacking else "")
    if not note:
        tested = np.concatenate([np.flatnonzero(test) for _, test in cell.splits])
        scored = cell.labels[tested], np.concatenate(probabilities), cell.groups[tested]
        images = len(np.unique(tested))
    names = cell.protocol, problem.name, problem.magnification, model.name
    return Outcome(*names, problem.classes, images, scored, note)


def run_benchmark(name: str, settings: Settings, threads: int | None = None) -> Path:
    """Run one of BENCHMARKS, and return the folder of its results."""
    compute, cache = Compute.of(settings, threads), Path(settings.results) / "features"
    problems, models, recipe = _design(name, settings)
    is_bach = name.startswith("bach")
    source = Path((settings.bach if is_bach else settings.breakhis) or "")
    patches = read_bach(source) if is_bach else read_breakhis(source)
    official = [] if is_bach else read_official_folds(source)
    cells = _make_cells(problems, patches, official, settings.seed)

    weights = _weights(models, compute.weights)
    hashes = {backbone: file_digest(path) for backbone, path in weights.items()}
    # Where images are squeezed as in the paper, its protocol has the rest of its pixels too: no
    # stain step, and Table 4's augmentation.
    by_image = [cell for cell in cells if cell.protocol == "paper" and recipe.mpp is None]
    copies = 1 if settings.copies is None and recipe.copies else recipe.copies
    view = View(hashes, recipe.mpp, default_target(settings.stain or "none"), "paper")
    _attach_features(by_image, patches, view, replace(recipe, copies=copies), cache, compute)
    view = View(hashes, recipe.mpp, default_target(recipe.stain), recipe.name)
    others = [cell for cell in cells if cell not in by_image]
    _attach_features(others, patches, view, recipe, cache, compute)

    ends = list(accumulate(Backbone(backbone, path).channels for backbone, path in weights.items()))
    spans = dict(zip(weights, zip([0, *ends], ends, strict=False), strict=True))
    lacking = {model.name: [b for b in model.backbones if b not in weights] for model in models}
    fits = {
        digest(cell.key(number), asdict(model), asdict(recipe), settings.seed): (
            cell,
            model,
            number,
        )
        for cell, model in product(cells, models)
        for number in range(0 if lacking[model.name] else len(cell.splits))
    }
    with training_device(compute) as (device, workers):

        def fit(what: tuple[_Cell, Model, int]) -> dict[str, Tensor]:
            cell, model, number = what
            train, test = map(np.flatnonzero, cell.splits[number])
            learner = _learner(model, len(cell.problem.classes), spans, device)
            units = train if cell.protocol == "paper" else cell.groups[train]
            seed = settings.seed * len(cell.splits) + number
            head = fit_head(learner, cell.pick(train), cell.labels[train], units, recipe, seed)
            logits = learner.logits(head, cell.pick(test))
            return {"probabilities": torch.from_numpy(image_probabilities(logits, 1))}

        results = run_fits(fits, fit, cache, workers)

    found = defaultdict(list)
    for (cell, model, _), result in zip(fits.values(), results, strict=True):
        found[cell, model.name].append(result["probabilities"])
    outcomes = [
        _outcome(cell, model, found[cell, model.name], lacking[model.name])
        for cell, model in product(cells, models)
    ]
    folder = Path(settings.results) / "benchmarks" / name
    data = f"{len(patches):,} images of {'BACH' if is_bach else 'BreaKHis'}"
    write_outcomes(
        folder, list(_with_carcinoma(outcomes)), f"{data}, with the `{recipe.name}` recipe"
    )
    return folder
