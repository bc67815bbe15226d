"""What each slide's results depend on, and so whether those on disk are current."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pachi._plumbing.files import digest, file_digest, read_json
from pachi.config import Settings
from pachi.datasets.diagnoses import resolve_labels
from pachi.datasets.discovery import Slide
from pachi.datasets.fingerprint import UNREACHABLE
from pachi.datasets.reviews import Review, read_reviews, slide_reviews
from pachi.errors import InputError
from pachi.models.description import THRESHOLDS, CallRule, Description, read_description
from pachi.store.layout import is_whole, store_attributes
from pachi.store.ownership import Product, slide_product

# Raise the first when a release changes tiles or probabilities, and the second when it changes
# calls or report files. What an earlier release made is then redone, and never served.
# tests/test_versions.py fails when results change and these do not.
RESULTS_VERSION = 2
REPORTS_VERSION = 2


@dataclass(frozen=True)
class SlideJob:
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
    return model


@dataclass(frozen=True)
class RunConfig:
    """A run's settings and model, which together decide what is current."""

    settings: Settings
    model: Description
    number: int

    @property
    def folder(self) -> Path:
        return self.settings.layout.runs / str(self.number)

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

    def job(self, slide: Slide, mark: str, size: int) -> SlideJob:
        try:
            roi = slide.roi and file_digest(Path(slide.roi))
        except OSError:
            roi = UNREACHABLE
        key = digest(RESULTS_VERSION, mark, slide.mpp, roi, self._model_keys[0])
        return SlideJob(slide, mark, size, key)

    def inputs(self, job: SlideJob, used_mpp_setting: bool) -> dict[str, Any]:
        """What a store records that it was made from."""
        inputs: dict[str, Any] = {"pixels": job.pixels_key, "model": self._model_keys[1]}
        return inputs | ({"mpp_setting": self.settings.mpp} if used_mpp_setting else {})

    def same_pixels(self, job: SlideJob, inputs: Mapping[str, Any]) -> bool:
        mpp = self.settings.mpp
        return inputs.get("pixels") == job.pixels_key and inputs.get("mpp_setting", mpp) == mpp

    def is_current(self, job: SlideJob, record: Mapping[str, Any]) -> bool:
        """Whether a store's attributes, or a receipt, come from this slide and model."""
        inputs = record.get("inputs", {})
        return self.same_pixels(job, inputs) and inputs.get("model") == self._model_keys[1]

    def _has_all(self, job: SlideJob, record: Mapping[str, Any]) -> bool:
        if not record.get("tiles"):
            return True
        tile_store = self.settings.layout.of("tile_store", job.id)
        return self.kept <= set(record["kept"]) and (
            not self.settings.keep_tiles
            or self.same_pixels(job, store_attributes(tile_store).get("inputs", {}))
        )

    def product(self, job: SlideJob) -> Product:
        extras = [*self.settings.exports, *["tile_store"] * self.settings.keep_tiles]
        return slide_product(self.settings.layout, job.id, extras)

    def fault_store(self, job: SlideJob) -> Path:
        """Where a fault that may be the machine's is recorded. The next run does not see it."""
        return self.folder / "faults" / f"{job.id}.zarr"

    def is_settled(self, job: SlideJob) -> bool:
        """Whether this run has done all that it can to classify the slide."""
        return self.fault_store(job).exists() or self.is_classified(job)

    def is_classified(self, job: SlideJob) -> bool:
        store = self.settings.layout.of("store", job.id)
        record = store_attributes(store)
        return self.is_current(job, record) and self._has_all(job, record) and is_whole(store)

    def receipt(self, job: SlideJob) -> dict[str, Any]:
        """What the slide's last report left behind, written after all its other files."""
        return read_json(self.settings.layout.of("receipt", job.id))

    def is_fresh(self, job: SlideJob, receipt: Mapping[str, Any]) -> bool:
        return receipt.get("report_key") == self.report_key and self.is_current(job, receipt)

    def is_reported(self, job: SlideJob, receipt: Mapping[str, Any]) -> bool:
        return (
            self.is_fresh(job, receipt)
            and not receipt.get("retry")
            and self._has_all(job, receipt)
            and (not receipt["tiles"] or set(self.settings.exports) <= set(receipt["files"]))
            and all(self.settings.layout.of(kind, job.id).exists() for kind in receipt["files"])
        )

    @cached_property
    def reviews(self) -> dict[str, Review]:
        return slide_reviews(read_reviews(self.settings.layout.reviews))

    def truth(self, slides: Sequence[Slide]) -> list[str]:
        """Each slide's class, by its review or else by its label. Empty where there is neither."""
        labels = [self.reviews.get(slide.name, slide).label for slide in slides]
        resolved = resolve_labels(labels, self.model.category_of, self.settings.labels)
        return [resolved[label] for label in labels]

    def cohort_key(self, jobs: Sequence[SlideJob], receipts: Sequence[Mapping[str, Any]]) -> str:
        """Changes when the cohort's tables would."""
        slides, rows = [vars(job.slide) for job in jobs], [r.get("row") for r in receipts]
        reviews = list(map(vars, self.reviews.values()))
        return digest(self.report_key, slides, rows, reviews, self.settings.labels)
