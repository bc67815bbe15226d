"""A slide-level model on a slide's embeddings, into a store of predictions."""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import softmax

from pachi._plumbing.pixels import Array
from pachi.errors import JobError
from pachi.models.description import CATEGORY, Description, read_description
from pachi.models.rules import CallRule
from pachi.pipeline.embeddings import check_weights, embedding_run, pinned
from pachi.pipeline.freshness import RunConfig, SlideJob
from pachi.pipeline.jobs.outcomes import SURVEY_ARRAYS, provenance
from pachi.slides.readers.formats import open_slide
from pachi.slides.survey import GridReader
from pachi.store.arrays import new_store, write_arrays
from pachi.store.embeddings import Embeddings
from pachi.store.predictions import Predictions

if TYPE_CHECKING:
    from pachi.models.attention import AttentionHeads

ATTENDED_TILES = 8
_FROM_EMBEDDING = ("format", "grid", "mpp_source", "stain", "engine", "status", "reason")


def tumour_tiles(embedded: Predictions, classified: Predictions, rule: CallRule) -> Array:
    """The numbers of the embedded tiles whose centres lie in the other store's foci."""
    if not (len(embedded) and len(classified)):
        return np.zeros(0, int)
    grid, tumour = classified.grid, classified.tiles.probability_of(rule.tumour)
    in_focus = np.zeros((grid.rows + 1, grid.columns + 1), bool)
    in_focus[tuple(classified.places.T)] = tumour >= rule.focus_confidence
    centres = embedded["coords"] + (embedded.grid.step_x // 2, embedded.grid.step_y // 2)
    columns, rows = ((centres - (grid.x, grid.y)) // (grid.step_x, grid.step_y)).T
    return np.flatnonzero(in_focus[rows.clip(0, grid.rows), columns.clip(0, grid.columns)])


def embedded_slide(embedding: RunConfig, job: SlideJob) -> Predictions:
    """Its store in the run that embeds. Raises JobError if that run met a fault."""
    own = embedding.job(job.slide, job.fingerprint, job.size)
    if not embedding.is_classified(own):
        reason = embedding.receipt(own).get("row", {}).get("reason", "")
        raise JobError(reason.removeprefix(f"{job.slide.name} ") or "It has no embeddings")
    return Predictions(embedding.layout.of("store", job.id))


@cache
def _heads(folder: Path, model_hash: str) -> AttentionHeads:
    from pachi.models.attention import load_attention

    if read_description(folder).hash != model_hash:
        raise JobError(f"{folder} has changed during the run")
    return load_attention(folder)


def load_pooling(run: RunConfig) -> None:
    """Before forking, so that the workers need not each import torch."""
    import torch

    torch.set_num_threads(1)  # A pool of threads would hang in the children.
    assert run.pooling_model
    _heads(run.settings.model_folder, run.pooling_model.hash)


def _pooled(
    run: RunConfig, job: SlideJob, model: Description, embedded: Predictions, features: Embeddings
) -> dict[str, Array]:
    heads, temperature = (
        _heads(run.settings.model_folder, model.hash),
        model.tasks[CATEGORY].temperature,
    )
    slide, attention, tiles = heads.of_slide(features.read())
    chosen = slice(None) if features.chosen is None else features.chosen
    top = np.argsort(-attention, kind="stable")[:ATTENDED_TILES]
    assert model.mpp
    reader = GridReader(
        open_slide(Path(job.slide.path)), model.mpp, job.slide.mpp, run.settings.mpp
    )
    return {
        "coords": embedded["coords"][chosen],
        "attention": attention,
        "probabilities": softmax(tiles / temperature, axis=1),
        "slide_probabilities": softmax(slide / temperature),
        "top_index": top,
        "top_tiles": np.stack([reader.read(*place) for place in embedded.places[chosen][top]]),
    }


def pool_slide(
    run: RunConfig, job: SlideJob, path: Path, classified: Predictions | None = None
) -> None:
    """Write the store at ``path``. With a ``classified`` slide, only its foci are pooled."""
    model, embedding = run.pooling_model, embedding_run(run.settings, run.number)
    assert model
    embedded = embedded_slide(embedding, job)
    check_weights(embedding, pinned(embedding))
    chosen = None
    if classified is not None:
        assert isinstance(run.rule, CallRule)
        chosen = tumour_tiles(embedded, classified, run.rule)
    record = provenance(run, job) | {"model": model.for_stores(), "kept": []}
    record |= {name: v for name, v in embedded.attributes.items() if name in _FROM_EMBEDDING}
    record["inputs"] = run.inputs(job, "mpp_setting" in embedded.attributes["inputs"])
    record["tiles"] = len(embedded if chosen is None else chosen)
    with new_store(path, record) as group:
        if embedded.surveyed:
            write_arrays(group, {name: embedded[name] for name in SURVEY_ARRAYS})
        if record["tiles"]:
            features = Embeddings(embedding.layout.of("embedding", job.id), chosen)
            write_arrays(group, _pooled(run, job, model, embedded, features))
