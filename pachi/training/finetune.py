"""Fine-tuning the backbones and the category head together.

Two trial networks each leave half of the laboratories and scans out, and are judged on them. The
final network starts from the mean of their weights, and goes on with all the data.
"""

import copy
import math
from dataclasses import asdict, replace

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from pachi._plumbing.files import atomic_write, digest
from pachi._plumbing.processes import usable_cores
from pachi._plumbing.progress import progress
from pachi._plumbing.versions import code_digest
from pachi.datasets.images import cut_tiles
from pachi.models.backbone import Backbone, load_backbones
from pachi.models.encoders import encoder_of
from pachi.models.engines.devices import claim_device
from pachi.models.network import SwinHead
from pachi.models.weights import find_weights, hash_weights
from pachi.training.batches import Batches, Fields
from pachi.training.descent import Network, descend
from pachi.training.examples import Examples
from pachi.training.fit import Standardised, moments_of
from pachi.training.frozen import Trainer
from pachi.training.parallel import check_finite, is_whole
from pachi.training.recipes import Recipe
from pachi.training.task import Trained
from pachi.training.view import pixels_code

TRIALS = 2
MIN_STEPS, MAX_STEPS = 100, 20_000  # Where `steps` is not set.
MOMENT_BATCHES = 4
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


def finetune(
    trainer: Trainer, examples: Examples, recipe: Recipe, head: SwinHead | None = None
) -> tuple[Trained, Trainer]:
    """The task, and a trainer on the fine-tuned backbones. ``head`` is one to start from."""
    view, seed, cores = trainer.view, trainer.seed, usable_cores(trainer.compute.threads)
    folds = examples.folds(TRIALS, seed, by_laboratory=True)
    size = recipe.batch_size
    steps = recipe.steps or int(np.clip(recipe.epochs * len(folds) // size, MIN_STEPS, MAX_STEPS))
    fields = Fields(examples.patches, view, cores)
    choices = (
        asdict(view),
        asdict(recipe),
        steps,
        seed,
        head and digest(head.classify.bias.tolist()),
    )
    key = digest(examples.key, folds.tolist(), choices, pixels_code(), code_digest(*_CODE))
    folder = trainer.cache / f"finetuned-{key}"
    torch.set_num_threads(cores)
    start = _pretrained(trainer, recipe, len(examples.classes), head)

    with claim_device(trainer.compute.on_gpu) as device:
        start.to(device)
        sample = Batches(examples, np.ones(len(folds), bool), fields, size, [seed])
        with torch.no_grad():
            pooled = [start.maps(sample[n][0]).mean(dim=(2, 3)) for n in range(MOMENT_BATCHES)]
        start.head.mean, start.head.spread = moments_of(torch.cat(pooled))

        def fitted(fold: int, title: str, length: int) -> dict[str, Tensor]:
            """The weights after training without that fold, and their logits for it."""
            path, checkpoint = (folder / f"{fold}.{kind}" for kind in ("safetensors", "checkpoint"))
            if not is_whole(path):
                network = copy.deepcopy(start)
                batches = Batches(examples, folds != fold, fields, size, [seed, fold + 1])
                # On a CPU, the network's own threads fill the cores.
                loaders = 0 if device == "cpu" else cores - 1
                descend(network, batches, length, recipe, checkpoint, title, loaders)
                state = {name: v.cpu().contiguous() for name, v in network.state_dict().items()}
                if unseen := np.flatnonzero(folds == fold).tolist():
                    images = progress("Scoring", "images", unseen)
                    tiles = (cut_tiles(fields.get(n).rgb) for n in images)
                    state["logits"], state["tiles"] = network.score(tiles)
                with atomic_write(path) as partial:
                    save_file(check_finite(state), partial)
                checkpoint.unlink(missing_ok=True)
            return load_file(path)

        trials = [
            fitted(n, f"Trial {n + 1} of {TRIALS}", math.ceil(steps / 2)) for n in range(TRIALS)
        ]
        logits = [
            tiles.numpy()
            for trial in trials
            for tiles in trial.pop("logits").split(trial.pop("tiles").tolist())
        ]
        start.load_state_dict(
            {name: sum(trial[name] for trial in trials) / TRIALS for name in trials[0]}
        )
        start.load_state_dict(fitted(TRIALS, "Fine-tuning", steps))

    start.cpu().eval()
    with atomic_write(folder / "backbones") as partial:
        for name, backbone in zip(view.backbones, start.backbones, strict=True):
            assert isinstance(backbone, Backbone)
            source = find_weights(name, trainer.compute.weights)
            backbone.save(partial / encoder_of(name).name, source)
    final = start.head.folded()
    assert isinstance(final, SwinHead)
    held_out = np.concatenate([np.flatnonzero(folds == fold) for fold in range(TRIALS)])
    trained = Trained(examples, replace(recipe, steps=steps), [final], held_out, logits)
    compute = replace(trainer.compute, weights=folder / "backbones")
    view = replace(view, backbones=hash_weights(list(view.backbones), compute.weights))
    return trained, replace(trainer, view=view, compute=compute)
