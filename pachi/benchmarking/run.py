"""Running a benchmark: every model on every task under every protocol."""

import logging
import math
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
from pachi.datasets import read_bach, read_breakhis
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


@dataclass
class _Cell:
    problem: Problem
    protocol: str
    members: Array  # The images that take part, as places in the dataset.
    labels: Array
    splits: list[Split] = field(default_factory=list)
    note: str = ""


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


def _weights(models: list[Model], folder: Path | None) -> tuple[dict[str, Path], dict[str, str]]:
    """The weights that can be had, and why the others cannot. Their cells are left empty."""
    found, lacking = {}, {}
    for name in dict.fromkeys(name for model in models for name in model.backbones):
        try:
            found[name] = find_weights(name, folder)
        except InputError as error:
            log.warning("%s", error)
            lacking[name] = str(error)
    if all(set(model.backbones) & set(lacking) for model in models):
        raise InputError("\n".join(lacking.values()))
    return found, lacking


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


def run_benchmark(name: str, settings: Settings, threads: int | None = None) -> Path:
    """Run one of BENCHMARKS, and return the folder of its results."""
    compute, cache = Compute.of(settings, threads), Path(settings.results) / "features"
    problems, models, recipe = _design(name, settings)
    is_bach = name.startswith("bach")
    source = Path((settings.bach if is_bach else settings.breakhis) or "")
    patches = read_bach(source) if is_bach else read_breakhis(source)
    official = [] if is_bach else read_official_folds(source)
    contents = [file_digest(patch.path) for patch in patches]
    groups = group_images(patches, contents)

    cells = []
    for problem in problems:
        members = np.flatnonzero([problem.includes(patch) for patch in patches])
        chosen, own = [patches[n] for n in members], [contents[n] for n in members]
        labels = np.array([problem.classes.index(problem.label(patch)) for patch in chosen])
        for protocol in problem.protocols:
            cells.append(cell := _Cell(problem, protocol, members, labels))
            try:
                cell.splits = make_splits(
                    problem, protocol, chosen, groups[members], own, official, settings.seed
                )
            except TooLittleData as error:
                cell.note = f"Too little data: {error}."

    weights, lacking = _weights(models, compute.weights)
    hashes = {backbone: file_digest(path) for backbone, path in weights.items()}
    view = View(hashes, recipe.mpp, default_target(recipe.stain), recipe.name)
    copies = _copies_needed(cells, recipe, len(patches))
    needed = [n for n, count in enumerate(copies) if count >= 0]
    cached = cache_features(
        [patches[n] for n in needed], view, [copies[n] for n in needed], cache, compute
    )
    samples: dict[int, Sample] = dict(zip(needed, cached, strict=True))
    ends = list(accumulate(Backbone(backbone, path).channels for backbone, path in weights.items()))
    spans = dict(zip(weights, zip([0, *ends], ends, strict=False), strict=True))
    runnable = [model for model in models if not set(model.backbones) & set(lacking)]

    def key_of(cell: _Cell, model: Model, number: int) -> str:
        data = (
            [samples[n].key for n in cell.members],
            cell.labels.tolist(),
            groups[cell.members].tolist(),
        )
        sides = [side.tolist() for side in cell.splits[number]]
        return digest(
            data, sides, cell.protocol, asdict(model), asdict(recipe), settings.seed, number
        )

    fits = {
        key_of(cell, model, number): (cell, model, number)
        for cell, model in product(cells, runnable)
        for number in range(len(cell.splits))
    }
    with training_device(compute) as (device, workers):

        def fit(what: tuple[_Cell, Model, int]) -> dict[str, Tensor]:
            cell, model, number = what
            train, test = cell.splits[number]
            learner = _learner(model, len(cell.problem.classes), spans, device)
            inside = cell.members[train]
            units = inside if cell.protocol == "paper" else groups[inside]
            seed = settings.seed * len(cell.splits) + number
            head = fit_head(
                learner, [samples[n] for n in inside], cell.labels[train], units, recipe, seed
            )
            logits = learner.logits(head, [samples[n] for n in cell.members[test]])
            return {"probabilities": torch.from_numpy(image_probabilities(logits, 1))}

        results = dict(zip(fits, run_fits(fits, fit, cache, workers), strict=True))

    outcomes = []
    for cell, model in product(cells, models):
        problem = cell.problem
        absent = [backbone for backbone in model.backbones if backbone in lacking]
        note = cell.note or (f"The weights of {absent[0]} could not be had." if absent else "")
        scored = None
        if not note:
            tested = np.concatenate([np.flatnonzero(test) for _, test in cell.splits])
            parts = [
                results[key_of(cell, model, n)]["probabilities"] for n in range(len(cell.splits))
            ]
            scored = cell.labels[tested], np.concatenate(parts), groups[cell.members[tested]]
        images = len(set(tested.tolist())) if scored else len(cell.members)
        outcomes.append(
            Outcome(
                cell.protocol,
                problem.name,
                problem.magnification,
                model.name,
                problem.classes,
                images,
                scored,
                note,
            )
        )
    folder = Path(settings.results) / "benchmarks" / name
    data = f"{len(patches):,} images of {'BACH' if is_bach else 'BreaKHis'}"
    write_outcomes(
        folder, list(_with_carcinoma(outcomes)), f"{data}, with the `{recipe.name}` recipe"
    )
    return folder
