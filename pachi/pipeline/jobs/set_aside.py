"""Keeping a folder of embeddings to one set of weights and one scale, without losing any.

What was made otherwise moves to a folder of its own, whether or not the run lists that slide. A
slide-level model of an earlier default backbone looks in that very folder.
"""

import logging
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from pachi._plumbing.files import remove
from pachi.pipeline.embeddings import marked_name, pin_weights
from pachi.pipeline.freshness import RunConfig
from pachi.store.embeddings import made_with
from pachi.store.layout import store_attributes
from pachi.store.ownership import refuse_obstacles, slide_product

log = logging.getLogger(__name__)


def _others(run: RunConfig) -> Iterator[tuple[str, RunConfig]]:
    """Each slide that was embedded otherwise, with the run that its file would suit."""
    layout, ours = run.layout, (list(run.model.backbones.values()), run.model.mpp)
    for path in sorted(layout.embeddings.glob("*.h5")):
        if (made := made_with(path)) and made != ours:
            stored = store_attributes(layout.of("store", path.stem)).get("model", {})
            names = stored.get("backbones", run.model.backbones)
            model = replace(
                run.model, backbones=dict(zip(names, made[0], strict=False)), mpp=made[1]
            )
            name = marked_name(layout.encoder, model)
            yield path.stem, replace(run, model=replace(model, name=name))


def set_aside_others(run: RunConfig) -> None:
    """``run`` has the checksums of its weights."""
    if not (others := dict(_others(run))):
        return
    refuse_obstacles(
        [slide_product(r.layout, slide) for slide, other in others.items() for r in (run, other)]
    )
    for slide, other in others.items():
        pin_weights(other, other.model.backbones)
        (product := slide_product(other.layout, slide)).claim()
        for kind in ("store", "embedding"):
            if (source := run.layout.of(kind, slide)).exists():
                remove(target := other.layout.of(kind, slide))
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(source, target)
        product.seal()
    for folder, count in Counter(other.layout.embeddings for other in others.values()).items():
        log.warning(
            "%d file(s) in %s were made with other weights or at another scale. They are now in "
            "%s, which you may delete.",
            *(count, run.layout.embeddings, folder),
        )
