"""The figures that a category head's card gives: by source, and on the test split."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from pachi._plumbing.pixels import Array
from pachi.aggregate.call import call_slide
from pachi.aggregate.foci import tier_probability
from pachi.evaluation.folds import group_images
from pachi.models.description import CallRule
from pachi.training.features import Sample
from pachi.training.task import Trained, figures


def _as_tumour(trained: Trained, labels: Array, probabilities: Array) -> tuple[Array, Array]:
    """Labels and probabilities for two classes: the most severe tier, against all the rest."""
    classes, tier = trained.examples.classes, trained.examples.tiers[-1]
    tumour = tier_probability(probabilities, classes, tier)
    return np.isin(classes, tier)[labels].astype(int), np.column_stack([1 - tumour, tumour])


def figures_by_source(trained: Trained, rule: CallRule, tile_mm2: float) -> dict[str, Any]:
    """The share of held-out images taken for tumour, and the calls on held-out slides."""
    examples = trained.examples
    patches = [examples.patches[n] for n in trained.held_out]
    truth, probabilities = _as_tumour(trained, trained.labels, trained.probabilities)
    # As a heatmap paints it, or by the tier's probability, whichever finds more.
    leads = np.isin(examples.classes, rule.tiers[-1])[trained.probabilities.argmax(axis=1)]
    taken = leads | (probabilities[:, 1] >= 0.5)
    sources, slides = np.array([patch.source for patch in patches]), defaultdict(list)
    for number, patch in enumerate(patches):
        if patch.slide:
            slides[patch.source, patch.slide].append(number)
    calls: dict[str, Counter[str]] = defaultdict(Counter)
    for (source, _), tiles in slides.items():
        places, areas = np.array([patches[n].place for n in tiles]), np.full(len(tiles), tile_mm2)
        call = call_slide(places, areas, trained.probabilities[tiles], examples.classes, rule)
        calls[source][call.category or "no_call"] += 1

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


def figures_on_test(trained: Trained, samples: Sequence[Sample]) -> dict[str, Any]:
    """These images had no part in fitting, calibrating or choosing anything."""
    patches, probabilities = [sample.patch for sample in samples], trained.predict(samples)
    labels = np.array([trained.examples.classes.index(patch.label) for patch in patches])
    groups = group_images(patches, [sample.content for sample in samples])
    found = {"test": figures(labels, probabilities, groups)}
    if trained.examples.tiers:
        found["test_most_severe"] = figures(*_as_tumour(trained, labels, probabilities), groups)
    return found
