"""The scorer: a model's networks together, from the pixels of a slide or a patch to probabilities.

A model with a wide view sees all of a slide in that, and looks closely where it leaves doubt. Any
other model looks closely at every tile.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from scipy.special import softmax

from pachi._plumbing.pixels import Array
from pachi.aggregate.views import blended, close_shares
from pachi.datasets.images import cut_tiles
from pachi.models.description import CATEGORY, Description, read_description
from pachi.models.engines.base import HEAD_OUTPUTS, Engine, Scores, join
from pachi.models.engines.choice import open_engines
from pachi.models.engines.devices import Compute
from pachi.slides.wide import blocks, blocks_of, shrunk

# From a choice among a slide's tiles to those tiles, in order and in batches.
Reader = Callable[[Array], Iterable[Array]]
Look = Callable[[Array], Scores]  # From such a choice to what the close view says of those tiles.


def _logits(scores: Scores) -> Array:
    return np.asarray(np.log(scores["probabilities"].astype(float) + 1e-30))


@dataclass(frozen=True)
class Scorer:
    model: Description
    close: Engine
    wide: Engine | None = None

    def _probabilities(self, logits: Array) -> Array:
        tasks = map(self.model.columns, self.model.tasks)
        return np.hstack([softmax(logits[:, task], axis=1) for task in tasks], dtype=np.float32)

    def look_closely(self, batches: Iterable[Array]) -> Scores:
        """At tiles, or at their feature maps."""
        parts = self.close.run(batches)
        return join([{name: part[name].copy() for name in HEAD_OUTPUTS} for part in parts])

    def slide(self, places: Array, read: Reader, look: Look | None = None) -> Scores:
        """Each tile's `probabilities`, its `evidence`, and whether it had a `close_look`."""
        everywhere = np.ones(len(places), bool)
        look = look or (lambda chosen: self.look_closely(read(chosen)))
        if not self.wide:
            return look(everywhere) | {"close_look": everywhere}
        assert self.model.call
        pictures = blocks(chain.from_iterable(read(everywhere)), places)
        scored = self.wide.run(picture[None] for picture in pictures)
        logits = np.concatenate(list(map(_logits, scored)))[blocks_of(places)[1]]
        classes, category = self.model.tasks[CATEGORY].classes, self.model.columns(CATEGORY)
        shares = close_shares(logits[:, category], np.isin(classes, self.model.call.tumour))
        evidence = np.zeros((len(places), len(classes), 4, 4), np.float32)
        if (doubted := shares > 0).any():
            close = look(doubted)
            evidence[doubted] = close["evidence"]
            logits[doubted, category] = blended(
                logits[doubted, category], _logits(close), shares[doubted]
            )
        probabilities = self._probabilities(logits)
        return {"probabilities": probabilities, "evidence": evidence, "close_look": doubted}

    def images(self, images: Sequence[Array]) -> Array:
        """The probabilities of each of some patches, at the model's scale. Both views see each."""

        def mean_logits(engine: Engine, images: Iterable[Array]) -> Array:
            scored = engine.run(map(cut_tiles, images))
            return np.stack([_logits(tiles).mean(axis=0) for tiles in scored])

        logits = mean_logits(self.close, images)
        if self.wide:
            close, logits = logits, mean_logits(self.wide, map(shrunk, images))
            category = self.model.columns(CATEGORY)
            logits[:, category] = blended(logits[:, category], close)
        return self._probabilities(logits)


@contextmanager
def open_scorer(folder: Path, compute: Compute, for_slides: bool = False) -> Iterator[Scorer]:
    """For patches, or else for slides: the wide view is compiled for one size of picture."""
    model = read_description(folder)
    with open_engines(model.backbones, folder, compute, for_slides=for_slides) as engines:
        yield Scorer(model, *engines.views)
