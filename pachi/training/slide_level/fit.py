"""Fitting attention for every fold at once, and the mean-pooling baseline beside it."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.nn import functional

from pachi._plumbing.pixels import Array
from pachi._plumbing.processes import run_ahead
from pachi._plumbing.progress import progress
from pachi.errors import InputError
from pachi.models.attention import AttentionHeads, pool
from pachi.store.embeddings import Embeddings
from pachi.training.parallel import check_finite

EPOCHS, MIN_STEPS = 10, 300
SLIDES_A_STEP = 8
BAG_TILES = 512  # Drawn afresh from a slide at each step. Held-out slides are judged whole.
LEARNING_RATE, WEIGHT_DECAY, LABEL_SMOOTHING = 1e-3, 0.05, 0.05
BASELINE_C = 0.01


@dataclass(frozen=True)
class CrossValidation:
    heads: AttentionHeads  # A member for each fold, which never saw that fold.
    logits: Array  # For each slide, from that member.
    baseline: Array  # Likewise, probabilities from the slide's mean embedding.


def _moments(bags: Sequence[Embeddings]) -> tuple[Array, Array]:
    """Each slide's mean and mean square."""
    means, squares = [], []
    for bag in progress("Reading", "slides", bags):
        features = bag.read()
        means.append(features.mean(axis=0))
        squares.append(np.einsum("tc,tc->c", features, features) / len(features))
        if not np.isfinite(squares[-1]).all():
            raise InputError(f"{bag.path} is damaged: it holds non-finite values. Delete it.")
    return np.stack(means).astype(float), np.stack(squares).astype(float)


def _baseline(means: Array, labels: Array, folds: Array, weights: Array) -> Array:
    probabilities = np.zeros((len(labels), labels.max() + 1))
    for fold in range(folds.max() + 1):
        seen = folds != fold
        model = make_pipeline(StandardScaler(), LogisticRegression(C=BASELINE_C, max_iter=1000))
        own = weights[seen] / weights[seen].mean()
        model.fit(means[seen], labels[seen], logisticregression__sample_weight=own)
        probabilities[~seen] = model.predict_proba(means[~seen])
    return probabilities


def _descend(
    heads: AttentionHeads,
    bags: Sequence[Embeddings],
    labels: Array,
    counts_for: Array,
    steps: int,
    seed: int,
) -> None:
    """``counts_for`` is members x slides: each slide's weight in that member's loss."""
    device, rng = heads.mean.device, np.random.default_rng(seed)
    chances = counts_for.mean(axis=0)
    drawn = rng.choice(len(bags), (steps, SLIDES_A_STEP), p=chances / chances.sum())
    shares = torch.tensor(counts_for / chances, dtype=torch.float32, device=device)
    truth = torch.tensor(labels, device=device).expand(len(shares), -1)

    def batch(step: int) -> Array:
        own, chosen = np.random.default_rng([seed, step]), [bags[n] for n in drawn[step]]
        size = min(BAG_TILES, max(map(len, chosen)))
        # A smaller slide's tiles are repeated, which attention cannot tell from the slide itself.
        rows = (np.sort(np.resize(own.permutation(len(bag)), size)) for bag in chosen)
        return np.concatenate([bag.read(part) for bag, part in zip(chosen, rows, strict=True)])

    optimiser = torch.optim.AdamW(heads.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, LEARNING_RATE, total_steps=steps, pct_start=0.15
    )
    readers = max(1, torch.get_num_threads() // 2)
    with ThreadPoolExecutor(readers) as reader:
        batches = run_ahead(reader, batch, range(steps), readers + 1)
        for slides, features in zip(
            drawn, progress("Fitting", "steps", batches, steps), strict=True
        ):
            outputs = heads(torch.from_numpy(features).to(device))
            logits = pool(*(values.unflatten(1, (len(slides), -1)) for values in outputs))
            losses = functional.cross_entropy(
                logits.transpose(1, 2),
                truth[:, slides],
                reduction="none",
                label_smoothing=LABEL_SMOOTHING,
            )
            optimiser.zero_grad()
            (losses * shares[:, slides]).mean().backward()
            optimiser.step()
            schedule.step()


def balanced_weights(labels: Array, patients: Array, among: Array | bool = True) -> Array:
    """They add up to 1. Every class counts alike, and within it every patient."""
    among = np.broadcast_to(among, labels.shape)
    case_of = np.unique(np.column_stack([labels, patients]), axis=0, return_inverse=True)[1]
    weights = among / np.bincount(case_of)[case_of]
    weights = weights / np.bincount(labels, weights)[labels]
    return np.asarray(weights / weights.sum())


def cross_validate(
    bags: Sequence[Embeddings],
    labels: Array,
    patients: Array,
    folds: Array,
    epochs: int | None = None,
    seed: int = 0,
    device: str = "cpu",
) -> CrossValidation:
    """A fixed schedule: with few patients, a validation set is too noisy to stop on."""
    means, squares = _moments(bags)
    members = range(folds.max() + 1)
    counts_for = np.stack([balanced_weights(labels, patients, folds != fold) for fold in members])
    torch.manual_seed(seed)
    heads = AttentionHeads(len(members), means.shape[1], labels.max() + 1)
    mean = counts_for @ means
    variance = (counts_for @ squares - mean**2).clip(0)
    # The floor keeps a channel that is nearly constant in training from exploding later.
    spread = np.sqrt(variance + 0.01 * np.median(variance, axis=1, keepdims=True) + 1e-12)
    heads.mean[:, 0], heads.spread[..., 0] = torch.tensor(mean), torch.tensor(spread)
    steps = max(MIN_STEPS, math.ceil((epochs or EPOCHS) * len(bags) / SLIDES_A_STEP))
    _descend(heads.to(device), bags, labels, counts_for, steps, seed)
    check_finite(heads.eval().state_dict())
    held_out = zip(progress("Scoring", "slides", bags), folds.tolist(), strict=True)
    logits = [heads.of_slide(bag.read(), slice(fold, fold + 1))[0] for bag, fold in held_out]
    baseline = _baseline(means, labels, folds, balanced_weights(labels, patients))
    return CrossValidation(heads.cpu(), np.stack(logits), baseline)
