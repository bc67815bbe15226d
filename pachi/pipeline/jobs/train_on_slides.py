"""`train` with a `target`: gathering the labelled slides' embeddings for it."""

from pathlib import Path

from pachi.config import Settings
from pachi.datasets.discovery import find_slides
from pachi.datasets.fingerprint import fingerprint
from pachi.datasets.targets import training_labels
from pachi.errors import JobError
from pachi.models.rules import CallRule
from pachi.pipeline.embeddings import embedding_run, pinned
from pachi.pipeline.freshness import SlideJob, classifying_run
from pachi.pipeline.jobs.pool import embedded_slide, tumour_tiles
from pachi.reports.summary import embedding_row
from pachi.store.embeddings import Embeddings
from pachi.store.predictions import Predictions
from pachi.training.inputs import labelled_slides
from pachi.training.slide_level.train import Labelled, train_slide_model


def awaits_slides(settings: Settings) -> bool:
    """Whether a labelled slide met a fault that may pass, so that the next run must train again."""
    runs = [embedding_run(settings, 0), *[classifying_run(settings, 0)] * settings.tumour_only]
    found = ((slide, *fingerprint(slide)) for slide in labelled_slides(settings.training()))
    return not all(run.is_classified(run.job(*slide)) for slide in found for run in runs)


def train_on_slides(settings: Settings, threads: int | None) -> Path:
    assert settings.slides and settings.target
    embedding, classifying = embedding_run(settings, 0), classifying_run(settings, 0)
    slides = find_slides(Path(settings.slides), settings.columns)

    def embeddings_of(job: SlideJob) -> Embeddings | str:
        """Or why it has none."""
        try:
            embedded = embedded_slide(embedding, job)
        except JobError as error:
            return str(error)
        if not len(embedded):
            return str(embedding_row(embedded)["reason"])
        path = embedding.layout.of("embedding", job.id)
        if not settings.tumour_only:
            return Embeddings(path)
        if not classifying.is_classified(job):
            return "The default model could not classify it."
        assert isinstance(classifying.rule, CallRule)
        classified = Predictions(classifying.layout.of("store", job.id))
        chosen = tumour_tiles(embedded, classified, classifying.rule)
        return Embeddings(path, chosen) if len(chosen) else "The default model finds no tumour."

    used, left_out = [], {}
    labels = training_labels(slides, settings.target, settings.labels)
    for slide, label in zip(slides, labels, strict=True):
        found = embeddings_of(classifying.job(slide, *fingerprint(slide))) if label else "No label."
        if isinstance(found, str):
            left_out[slide.name] = found
        else:
            used.append(Labelled(slide, label, found))
    encoder = embedding.with_backbones(pinned(embedding))
    weights = embedding.settings.compute().weights
    foci_from = classifying.model.hash if settings.tumour_only else None
    options = settings.training(threads)
    return train_slide_model(options, used, left_out, encoder.model, weights, foci_from)
