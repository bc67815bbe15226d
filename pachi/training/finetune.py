"""Fine-tuning the backbones and the category head together.

Three trial networks each leave a third of the patients out, and are judged on them. The final one
starts from the mean of their weights, and learns from all the labels and from what the three say.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from pachi._plumbing.files import atomic_write, digest
from pachi._plumbing.pixels import Array
from pachi._plumbing.processes import usable_cores
from pachi._plumbing.progress import progress
from pachi._plumbing.versions import code_digest
from pachi.datasets.images import cut_tiles
from pachi.models.backbone import Backbone, load_backbones
from pachi.models.description import BACKBONES_FOLDER
from pachi.models.encoders import encoder_of
from pachi.models.engines.devices import claim_device
from pachi.models.network import SwinHead
from pachi.models.weights import CONFIG_FILE, WEIGHT_FILES, find_weights, hash_weights
from pachi.training.batches import Batches, Fields
from pachi.training.descent import Network, descend
from pachi.training.examples import Examples
from pachi.training.fit import Standardised, moments_of
from pachi.training.frozen import Trainer
from pachi.training.parallel import check_finite, is_whole
from pachi.training.recipes import Recipe
from pachi.training.task import Trained
from pachi.training.view import View, pixels_code

TRIALS = 3
MIN_STEPS, MAX_STEPS = 100, 20_000  # Where `steps` is not set.
MOMENT_BATCHES = 4
_HEAD_FILE = "head.safetensors"  # With the logits of the trials.
_CODE = ("training/finetune", "training/descent", "training/batches", "training/fit")


def _pretrained(trainer: Trainer, recipe: Recipe, classes: int, head: SwinHead | None) -> Network:
    backbones = load_backbones(trainer.view.backbones, trainer.compute.weights)
    for backbone in backbones:
        assert isinstance(backbone, Backbone)
        backbone.unfreeze(recipe.frozen_share)
    backbones.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    torch.manual_seed(trainer.seed)
    channels, keep = backbones.channels, head is not None
    head = head or SwinHead(channels, classes, recipe.attention_heads)
    return Network(
        backbones,
        Standardised(head, torch.zeros(channels), torch.ones(channels), recipe, keep),
        classes,
    )


def _gentler(recipe: Recipe) -> Recipe:
    """For the final network, which starts from what the trials have learnt."""
    assert recipe.steps
    return replace(
        recipe,
        steps=math.ceil(2 * recipe.steps / 3),
        learning_rate=recipe.learning_rate / 2,
        backbone_learning_rate=recipe.backbone_learning_rate / 2,
    )


def _fit(
    start: Network, trainer: Trainer, examples: Examples, folds: Array, recipe: Recipe, folder: Path
) -> dict[str, Tensor]:
    """Make ``start`` the final network. Returns the trials' logits, for one fold after another."""
    cores, seed = usable_cores(trainer.compute.threads), trainer.seed
    fields = Fields(examples.patches, trainer.view, cores)
    # On a CPU, the network's own threads fill the cores.
    loaders = cores - 1 if start.head.mean.is_cuda else 0

    def batches(fold: int) -> Batches:
        return Batches(examples, folds != fold, fields, recipe.batch_size, [seed, fold])

    def learn(network: Network, fold: int, own: Recipe, teachers: Sequence[Network] = ()) -> None:
        view, checkpoint = (
            "Wide" if trainer.view.is_wide else "Close",
            folder / f"{fold}.checkpoint",
        )
        title = f"{view} view, {'final' if teachers else f'trial {fold + 1} of {TRIALS}'}"
        descend(network, batches(fold), own, checkpoint, title, loaders, teachers)

    with torch.no_grad():
        pooled = [start.maps(batches(TRIALS)[n][0]).mean(dim=(2, 3)) for n in range(MOMENT_BATCHES)]
    start.head.mean, start.head.spread = moments_of(torch.cat(pooled))
    trials, scored = [copy.deepcopy(start) for _ in range(TRIALS)], []
    for fold, network in enumerate(trials):
        learn(network, fold, recipe)
        if unseen := np.flatnonzero(folds == fold).tolist():
            images = progress("Scoring", "images", unseen)
            scored.append(network.score(cut_tiles(fields.get(n).rgb) for n in images))
    states = [network.state_dict() for network in trials]
    start.load_state_dict({name: sum(own[name] for own in states) / TRIALS for name in states[0]})
    learn(start, TRIALS, _gentler(recipe), trials)
    return dict(zip(("logits", "tiles"), map(torch.cat, zip(*scored, strict=True)), strict=True))


def _save(network: Network, held_out: dict[str, Tensor], trainer: Trainer, folder: Path) -> None:
    check_finite(network.cpu().eval().state_dict())
    with atomic_write(folder / BACKBONES_FOLDER) as partial:
        for name, backbone in zip(trainer.view.backbones, network.backbones, strict=True):
            assert isinstance(backbone, Backbone)
            source = find_weights(name, trainer.compute.weights)
            backbone.save(partial / encoder_of(name).name, source)
    state = network.head.folded().state_dict() | check_finite(held_out)
    with atomic_write(folder / _HEAD_FILE) as partial:
        save_file({name: values.contiguous() for name, values in state.items()}, partial)
    for checkpoint in folder.glob("*.checkpoint"):
        checkpoint.unlink()


def _is_finished(folder: Path, view: View) -> bool:
    """Clusters purge caches file by file."""
    places = [folder / BACKBONES_FOLDER / encoder_of(name).name for name in view.backbones]
    weights = [folder / _HEAD_FILE, *(place / WEIGHT_FILES[0] for place in places)]
    return all(map(is_whole, weights)) and all((p / CONFIG_FILE).is_file() for p in places)


def finetune(
    trainer: Trainer, examples: Examples, recipe: Recipe, head: SwinHead | None = None
) -> tuple[Trained, Trainer]:
    """The task, and a trainer on the fine-tuned backbones. ``head`` is one to start from."""
    view, folds, classes = trainer.view, examples.folds(TRIALS, trainer.seed), examples.classes
    usual = int(np.clip(recipe.epochs * len(folds) // recipe.batch_size, MIN_STEPS, MAX_STEPS))
    recipe = replace(recipe, steps=recipe.steps or usual)
    first = head and digest(head.classify.bias.tolist())
    choices = asdict(view), asdict(recipe), trainer.seed, first
    key = digest(examples.key, folds.tolist(), choices, pixels_code(), code_digest(*_CODE))
    if not _is_finished(folder := trainer.cache / f"finetuned-{key}", view):
        torch.set_num_threads(usable_cores(trainer.compute.threads))
        network = _pretrained(trainer, recipe, len(classes), head)
        with claim_device(trainer.compute.on_gpu) as device:
            scored = _fit(network.to(device), trainer, examples, folds, recipe, folder)
        _save(network, scored, trainer, folder)
    state = load_file(folder / _HEAD_FILE)
    logits = [tiles.numpy() for tiles in state.pop("logits").split(state.pop("tiles").tolist())]
    final = SwinHead(state["embed.weight"].shape[1], len(classes), recipe.attention_heads).eval()
    final.load_state_dict(state)
    held_out = np.concatenate([np.flatnonzero(folds == fold) for fold in range(TRIALS)])
    compute = replace(trainer.compute, weights=folder / BACKBONES_FOLDER)
    view = replace(view, backbones=hash_weights(list(view.backbones), compute.weights))
    trained = Trained(examples, recipe, [final], held_out, logits)
    return trained, replace(trainer, view=view, compute=compute)
