"""How a model sees a patch in training, which is as it would see it in use."""

from dataclasses import dataclass, replace

from pachi._plumbing.pixels import Array
from pachi._plumbing.sizes import WIDE_FACTOR
from pachi._plumbing.versions import code_digest
from pachi.datasets.images import at_scale
from pachi.datasets.patch import Patch
from pachi.slides.stain import Stain, default_target, fit_stain, stain_map
from pachi.training.augment import Field

MIN_TILE_SHARE = 0.5  # A patch's side may fall this far short of a tile, and is mirrored out.


def pixels_code() -> str:
    """A hash of the code between a file and a backbone's maps."""
    training = ("training/view", "training/*augment")
    return code_digest(
        *training, "datasets/images", "slides/stain", "_plumbing/pixels", "models/backbone"
    )


def fitted_stain(target: Stain) -> Stain:
    """What is fitted to a slide for ``target``. Raw pixels need a fit too, to be augmented."""
    return default_target("macenko") if target.method == "none" else target


@dataclass(frozen=True)
class View:
    """All that decides an image's feature maps."""

    backbones: dict[str, str]
    mpp: float | None
    stain: Stain
    augmentation: str  # `live`, or a benchmark's `pachi` or `paper`.
    is_wide: bool = False

    def raw(self, patch: Patch) -> Array:
        if self.is_wide and patch.surroundings:
            return at_scale(replace(patch, path=patch.surroundings, mpp=self.mpp), self.mpp)
        return at_scale(patch, self.mpp, MIN_TILE_SHARE / (WIDE_FACTOR if self.is_wide else 1))

    def field(self, patch: Patch) -> Field:
        """A tile of a slide is normalised by that slide's fit, and any other patch by its own."""
        rgb = self.raw(patch)
        stain = Stain(**patch.stain) if patch.stain else fit_stain(rgb, fitted_stain(self.stain))
        if self.stain.method == "none":
            return Field(rgb, stain)
        return Field(stain_map(stain, self.stain)(rgb), default_target("macenko"))
