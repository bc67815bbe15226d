"""What each slide's results depend on, and so whether those on disk are current."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pachi._plumbing.files import digest, file_digest, read_json
from pachi.config import Settings
from pachi.datasets.discovery import Slide
from pachi.datasets.fingerprint import UNREACHABLE, fingerprint
from pachi.errors import InputError
from pachi.models.description import THRESHOLDS, CallRule, Description, read_description
from pachi.store.layout import is_whole, store_attributes

# Raise the first when a release changes tiles or probabilities, and the second when it changes
# calls or report files. What an earlier release made is then redone, and never served.
RESULTS_VERSION = 1
REPORTS_VERSION = 1


@dataclass(frozen=True)
class Work:
    """A slide as it was when the plan was made."""

    slide: Slide
    fingerprint: str
    size: int
    pixels_key: str  # All that decides its tiles and feature maps, but the `mpp` setting.

    @property
    def id(self) -> str:
        return self.slide.id


def slide_model(settings: Settings) -> Description:
    """The model that ``settings`` name, provided that it can call slides."""
    model = read_description(settings.model_folder)
    if model.mpp is None:
        raise InputError(
            f"The model {model.name} squeezes whole images, so it has no scale and cannot read "
            "slides. Train it with recipe=pachi, on patches with a pixel size (mpp=)."
        )
    if model.call is None:
        raise InputError(
            f"The model {model.name} has no order of severity, so it cannot call slides. Train it "
            f"again with the background class first, as in severity={','.join(model.classes)}."
        )
    if settings.stain not in (None, model.stain["method"]):
        raise InputError(
            f"stain={settings.stain} is a setting for training. The model {model.name} was trained "
            f"with {model.stain['method']}, and always uses it."
        )
    return model


@dataclass(frozen=True)
class Run:
    """Settings and model together: the judge of what is current."""

    settings: Settings
    model: Description

    @cached_property
    def rule(self) -> CallRule:
        """The model's rule for slide calls, with the user's thresholds."""
        assert self.model.call
        return self.model.call.overridden(self.settings.pick(*THRESHOLDS))

    @cached_property
    def kept(self) -> set[str]:
        """The arrays that stores hold only on request."""
        wanted = {"maps": self.settings.keep_maps, "features": "features" in self.settings.exports}
        return {name for name, on in wanted.items() if on}

    @cached_property
    def report_key(self) -> str:
        return digest(REPORTS_VERSION, self.model.to_json(), asdict(self.rule))

    @cached_property
    def _model_keys(self) -> tuple[str, str]:
        return self.model.features_key, self.model.hash

    def work(self, slide: Slide, known: tuple[str, int] | None = None) -> Work:
        mark, size = known or fingerprint(slide)
        try:
            roi = slide.roi and file_digest(Path(slide.roi))
        except OSError:
            roi = UNREACHABLE
        key = digest(RESULTS_VERSION, mark, slide.mpp, roi, self._model_keys[0])
        return Work(slide, mark, size, key)

    def inputs(self, work: Work, used_mpp_setting: bool) -> dict[str, Any]:
        """What a store records that it was made from."""
        inputs: dict[str, Any] = {"pixels": work.pixels_key, "model": self._model_keys[1]}
        return inputs | ({"mpp_setting": self.settings.mpp} if used_mpp_setting else {})

    def same_pixels(self, work: Work, inputs: Mapping[str, Any]) -> bool:
        mpp = self.settings.mpp
        return inputs.get("pixels") == work.pixels_key and inputs.get("mpp_setting", mpp) == mpp

    def is_current(self, work: Work, record: Mapping[str, Any]) -> bool:
        """Whether a store's attributes, or a receipt, come from this slide and model."""
        inputs = record.get("inputs", {})
        return self.same_pixels(work, inputs) and inputs.get("model") == self._model_keys[1]

    def _has_all(self, work: Work, record: Mapping[str, Any]) -> bool:
        if not record.get("tiles"):
            return True
        tile_store = self.settings.layout.of("tile_store", work.id)
        return self.kept <= set(record["kept"]) and (
            not self.settings.keep_tiles
            or self.same_pixels(work, store_attributes(tile_store).get("inputs", {}))
        )

    def is_classified(self, work: Work) -> bool:
        store = self.settings.layout.of("store", work.id)
        record = store_attributes(store)
        return self.is_current(work, record) and self._has_all(work, record) and is_whole(store)

    def receipt(self, work: Work) -> dict[str, Any]:
        """What the slide's last report left behind, written after all its other files."""
        return read_json(self.settings.layout.of("receipt", work.id))

    def is_fresh(self, work: Work, receipt: Mapping[str, Any]) -> bool:
        return receipt.get("report_key") == self.report_key and self.is_current(work, receipt)

    def is_reported(self, work: Work, receipt: Mapping[str, Any]) -> bool:
        return (
            self.is_fresh(work, receipt)
            and self._has_all(work, receipt)
            and (not receipt["tiles"] or set(self.settings.exports) <= set(receipt["files"]))
            and all(self.settings.layout.of(kind, work.id).exists() for kind in receipt["files"])
        )
