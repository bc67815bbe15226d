"""Finding a backbone's pretrained weights: in the user's folder, the hub's cache, or the hub."""

from pathlib import Path

from pachi._plumbing.files import atomic_write, cache_folder, file_digest
from pachi.errors import InputError

FINETUNED_BACKBONES = ("convnext_pico.d1_in1k",)
PAPER_BACKBONES = ("densenet201.tv_in1k", "vgg16.tv_in1k")
TABLE_6_BACKBONES = (*PAPER_BACKBONES, "legacy_xception.tf_in1k")
TABLE_7_BACKBONES = (*TABLE_6_BACKBONES, "inception_resnet_v2.tf_in1k")
HUB_PREFIX = "hf-hub:"
_NOT_ON_THE_HUB = "legacy_xception"  # timm knows another address for it.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def _repository(backbone: str) -> str:
    if backbone.startswith(HUB_PREFIX):
        return backbone.removeprefix(HUB_PREFIX)
    if "." not in backbone:
        import timm

        tagged = timm.list_pretrained(f"{backbone}.*")
        default = timm.models.get_pretrained_cfg(backbone) if tagged else None
        backbone = f"{backbone}.{default.tag}" if default else backbone
    return f"timm/{backbone}"


def _weights_in(folder: Path) -> Path | None:
    found = (folder / name for name in WEIGHT_FILES if (folder / name).is_file())
    return next(found, None) if (folder / "config.json").is_file() else None


def _from_hub(repository: str, remedy: str) -> Path:
    import httpx
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError

    cached = try_to_load_from_cache(repository, "config.json")
    if isinstance(cached, str) and (found := _weights_in(Path(cached).parent)):
        return found
    try:
        hf_hub_download(repository, "config.json")
        try:
            return Path(hf_hub_download(repository, WEIGHT_FILES[0]))
        except EntryNotFoundError:
            return Path(hf_hub_download(repository, WEIGHT_FILES[1]))
    except (OSError, ValueError, httpx.HTTPError) as error:
        cause = str(error).splitlines()[0]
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
    """The weights file of a timm or ``hf-hub:`` model, with its config.json beside it.

    With a ``folder``, which holds a subfolder for each backbone, the network is never used.
    """
    name = backbone.rpartition("/")[2]
    repository = _repository(backbone)
    fetch = f"`hf download {repository} --local-dir {folder or 'DIR'}/{name}`"
    if folder is None and name.startswith(_NOT_ON_THE_HUB):
        return _through_timm(backbone)
    if folder is None:
        return _from_hub(repository, f"Run {fetch} where you can, and set weights=DIR.")
    if found := _weights_in(folder / name):
        return found
    raise InputError(f"{folder / name} lacks config.json or {WEIGHT_FILES[0]}. Run {fetch}.")


def hash_weights(backbones: list[str], folder: Path | None) -> dict[str, str]:
    """Each backbone's name with the SHA-256 of its weights, which is how a model records them."""
    return {name: file_digest(find_weights(name, folder)) for name in backbones}


def verified_weights(backbone: str, sha256: str, folder: Path | None) -> Path:
    """The weights file, provided that it is the one on which the heads were trained."""
    path = find_weights(backbone, folder)
    if (found := file_digest(path)) != sha256:
        raise InputError(
            f"{path} has SHA-256 {found[:12]}, but the model was trained on {sha256[:12]}. "
            f"Fetch {backbone} again, or point weights= at the original."
        )
    return path
