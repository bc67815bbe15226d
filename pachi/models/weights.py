"""Finding a backbone's pretrained weights: in the user's folder, the hub's cache, or the hub."""

from difflib import get_close_matches
from pathlib import Path

import pachi
from pachi._plumbing.files import atomic_write, cache_folder, file_digest, read_json
from pachi.errors import InputError
from pachi.models.encoders import ENCODERS, Encoder, encoder_of, shown_name

FINETUNED_BACKBONES = ("convnext_pico.d1_in1k",)
PAPER_BACKBONES = ("densenet201.tv_in1k", "vgg16.tv_in1k")
TABLE_6_BACKBONES = (*PAPER_BACKBONES, "legacy_xception.tf_in1k")
TABLE_7_BACKBONES = (*TABLE_6_BACKBONES, "inception_resnet_v2.tf_in1k")
_NOT_ON_THE_HUB = "legacy_xception"  # timm knows another address for it.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
CONFIG_FILE, PROCESSOR_FILE = "config.json", "preprocessor_config.json"


def _repository(encoder: Encoder) -> str:
    name = encoder.source
    if "/" in name:
        return name
    if "." not in name:
        import timm

        if not timm.is_model(name):
            close = get_close_matches(name.lower(), ENCODERS, 1)
            hint = f"Did you mean {close[0]}?" if close else f"Ours are {', '.join(ENCODERS)}."
            raise InputError(f"{name} is no encoder, timm model or folder. {hint}")
        if timm.list_pretrained(f"{name}.*") and (default := timm.models.get_pretrained_cfg(name)):
            name = f"{name}.{default.tag}"
    return f"timm/{name}"


def _weights_in(folder: Path) -> Path | None:
    found = (folder / name for name in WEIGHT_FILES if (folder / name).is_file())
    return next(found, None) if (folder / CONFIG_FILE).is_file() else None


def _fetch_command(encoder: Encoder, folder: Path | None) -> str:
    revision = f" --revision {encoder.revision}" if encoder.revision else ""
    target = f"{folder or 'DIR'}/{encoder.name}"
    return f"`hf download {_repository(encoder)}{revision} --local-dir {target}`"


def _from_hub(encoder: Encoder) -> Path:
    import httpx
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError

    repository, revision = _repository(encoder), encoder.revision
    cached = try_to_load_from_cache(repository, CONFIG_FILE, revision=revision)
    found = _weights_in(Path(cached).parent) if isinstance(cached, str) else None

    def download(name: str) -> Path:
        agent = {"library_name": "pachi", "library_version": pachi.__version__}
        return Path(hf_hub_download(repository, name, revision=revision, **agent))  # type: ignore[call-overload]

    def lacks_scaling(config: Path) -> bool:
        is_needed = not encoder.scaling and "architecture" not in read_json(config)
        return is_needed and not config.with_name(PROCESSOR_FILE).is_file()

    if found and not lacks_scaling(found.with_name(CONFIG_FILE)):
        return found
    try:
        if lacks_scaling(download(CONFIG_FILE)):
            download(PROCESSOR_FILE)
        try:
            return download(WEIGHT_FILES[0])
        except RemoteEntryNotFoundError:
            return download(WEIGHT_FILES[1])
    except (OSError, ValueError, httpx.HTTPError) as error:
        remedy = f"run {_fetch_command(encoder, None)} where you can, and set weights=DIR."
        if encoder.gated or isinstance(error, GatedRepoError):
            remedy = (
                f"It is gated: ask for access on the page of {repository} on Hugging Face, then "
                f"log in here with `hf auth login`, or set HF_TOKEN. Without a connection, {remedy}"
            )
        else:
            remedy = f"Check its name, or {remedy}"
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"{repository} could not be downloaded ({cause}). {remedy}") from error


def _through_timm(backbone: str) -> Path:
    folder = cache_folder() / "weights" / backbone
    if not _weights_in(folder):
        import timm
        from timm.models._hub import save_for_hf

        try:
            network = timm.create_model(backbone, pretrained=True)
        except (OSError, RuntimeError) as error:
            raise InputError(f"{backbone} could not be downloaded ({error}).") from error
        with atomic_write(folder) as partial:
            save_for_hf(network, str(partial), safe_serialization=True)
    return folder / WEIGHT_FILES[0]


def find_weights(backbone: str, folder: Path | None = None) -> Path:
    """A backbone's weights file, with its config.json beside it.

    With a ``folder``, which holds a subfolder for each backbone, the network is never used.
    """
    encoder = encoder_of(backbone)
    places = [folder / name for name in encoder.folder_names] if folder else []
    places += [Path(encoder.source)] * encoder.is_folder
    if not places:
        is_elsewhere = encoder.name.startswith(_NOT_ON_THE_HUB)
        return _through_timm(encoder.name) if is_elsewhere else _from_hub(encoder)
    if found := next(filter(None, map(_weights_in, places)), None):
        return found
    lacks = f"lacks {CONFIG_FILE} or {WEIGHT_FILES[0]}"
    if encoder.is_folder:
        raise InputError(
            f"{encoder.source} {lacks}. If it has moved, put it in DIR/{encoder.name}, and set "
            "weights=DIR."
        )
    raise InputError(f"{places[0]} {lacks}. Run {_fetch_command(encoder, folder)}.")


def hash_weights(backbones: list[str], folder: Path | None) -> dict[str, str]:
    """Each backbone's name with the SHA-256 of its weights, which is how a model records them."""
    return {name: file_digest(find_weights(name, folder)) for name in backbones}


def verified_weights(backbone: str, sha256: str, folder: Path | None) -> Path:
    """The weights file, provided that it is the one on which the heads were trained."""
    path = find_weights(backbone, folder)
    if (found := file_digest(path)) != sha256:
        raise InputError(
            f"{path} has SHA-256 {found[:12]}, but the model was trained on {sha256[:12]}. "
            f"Fetch {shown_name(backbone)} again, or point weights= at the original."
        )
    return path
