"""The run that embeds slides: which encoder it is for, and which weights it has used.

Light enough for the Snakefile.
"""

from dataclasses import replace
from pathlib import Path

from pachi._plumbing.files import read_json, write_json
from pachi.config import Settings
from pachi.datasets.discovery import Slide
from pachi.datasets.fingerprint import content_id
from pachi.errors import InputError
from pachi.models.description import BACKBONES_FOLDER, DEFAULT_MODEL, Description, read_description
from pachi.models.encoders import EMBEDDING, encoder_of
from pachi.models.weights import find_weights, hash_weights
from pachi.pipeline.freshness import RunConfig
from pachi.store.layout import Layout

DEFAULT_ENCODER = "default"
_RAW = {"method": "none", "glass": [255.0, 255.0, 255.0], "rows": []}


def _slide_level_model(settings: Settings) -> Description | None:
    model = read_description(settings.model_folder) if settings.model else None
    if not (model and model.pooling):
        return None
    if settings.encoder or settings.model_mpp:
        raise InputError(f"The model {model.name} has its own encoder and scale. Set neither.")
    return model


def marked_name(encoder: str, model: Description) -> str:
    """The folder for embeddings whose weights or scale are no longer those of ``encoder``."""
    return f"{encoder}-{model.features_key[:8]}"


def _encoder(settings: Settings) -> tuple[str, dict[str, str], float, Path | None]:
    """Its name, backbones and scale, and the model whose folder holds its weights, if one does."""
    default, model = read_description(DEFAULT_MODEL), _slide_level_model(settings)
    assert default.mpp
    if model and model.finetuned:
        # The default model of the release that trained it.
        same = model.backbones == default.backbones
        name = DEFAULT_ENCODER if same else marked_name(DEFAULT_ENCODER, model)
        return name, model.backbones, model.mpp or 0, settings.model_folder
    if not model and settings.encoder in (None, DEFAULT_ENCODER):
        return DEFAULT_ENCODER, default.backbones, settings.model_mpp or default.mpp, DEFAULT_MODEL
    encoder = encoder_of(next(iter(model.backbones)) if model else settings.encoder or "")
    mpp = model.mpp if model else settings.model_mpp
    return encoder.name, {f"{EMBEDDING}{encoder.spelling}": ""}, mpp or encoder.mpp, None


def embedding_layout(settings: Settings) -> Layout:
    return Layout(settings.layout.root, _encoder(settings)[0])


def embedding_run(settings: Settings, number: int) -> RunConfig:
    """Its model has no heads. Checksums are known only once weights are fetched: see ``pinned``."""
    name, backbones, mpp, holder = _encoder(settings)
    for backbone in backbones:
        if encoder_of(backbone).is_folder:  # Other weights may be put in it.
            path = find_weights(backbone, settings.compute().weights)
            backbones[backbone] = content_id(Slide("", str(path)))
    model = Description(name, backbones, 0, "", mpp, _RAW, {}, None, finetuned=bool(holder))
    weights = str(holder / BACKBONES_FOLDER) if holder else settings.weights
    plain = replace(settings, weights=weights, exports=[], keep_tiles=False, keep_maps=False)
    return RunConfig(plain, model, number)


def _pin_file(run: RunConfig) -> Path:
    return run.layout.state / "weights.json"


def pinned(run: RunConfig) -> dict[str, str]:
    """The backbones with the checksums that all of the run's embeddings share."""
    return dict(read_json(_pin_file(run)).get(run.model.features_key, {}))


def fetch_weights(run: RunConfig, redo: bool) -> dict[str, str]:
    """Their checksums. Raises InputError if they would not match the embeddings that exist."""
    found = hash_weights(list(run.model.backbones), run.settings.compute().weights)
    if not redo and any(run.layout.embeddings.glob("*.h5")) and pinned(run) not in ({}, found):
        raise InputError(
            f"The weights of {run.model.name} are not those that made {run.layout.embeddings}. "
            "Name the earlier ones with @revision or weights=, or redo them all with --forceall."
        )
    check_weights(run, found)
    return found


def pin_weights(run: RunConfig, found: dict[str, str]) -> None:
    write_json(_pin_file(run), read_json(_pin_file(run)) | {run.model.features_key: found})


def check_weights(run: RunConfig, found: dict[str, str]) -> None:
    if (model := _slide_level_model(run.settings)) and model.backbones != found:
        raise InputError(
            f"The model {model.name} was trained on other weights of {run.model.name} than those "
            "here. Point weights= at the original, and run with --forceall."
        )
