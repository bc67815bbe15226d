"""What each slide's results depend on, and so whether those on disk are current."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pachi._plumbing.files import digest, file_digest, read_json
from pachi.config import Settings
from pachi.datasets.columns import NO_COLUMN
from pachi.datasets.diagnoses import resolve_labels
from pachi.datasets.discovery import Slide
from pachi.datasets.fingerprint import UNREACHABLE
from pachi.datasets.reviews import Review
from pachi.datasets.targets import column_of, known_labels, target_key
from pachi.errors import InputError, refuse
from pachi.models.description import DEFAULT_MODEL, Description, read_description
from pachi.models.rules import THRESHOLDS, Rule
from pachi.store.layout import Layout, is_whole, store_attributes
from pachi.store.ownership import Product, slide_product

# Raise the first when a release changes tiles or probabilities, and the second when it changes
# calls or report files. What an earlier release made is then redone, and never served.
# tests/test_versions.py fails when results change and these do not.
RESULTS_VERSION = 3
REPORTS_VERSION = 5


@dataclass(frozen=True)
class SlideJob:
    """A slide as it was when the plan was made."""

    slide: Slide
    fingerprint: str
    size: int
    pixels_key: str  # All that decides its tiles and feature maps, but the `mpp` setting.
    scan: str = ""  # As it was last seen, if it cannot be reached.
    reviews: tuple[Review, ...] = ()

    @property
    def id(self) -> str:
        return self.slide.id

    @property
    def reviews_key(self) -> str:
        """A receipt holds that of the reviews which its files show."""
        return digest(list(map(vars, self.reviews))) if self.reviews else ""

    def is_shown_by(self, receipt: Mapping[str, Any]) -> bool:
        return bool(receipt.get("reviews", "") == self.reviews_key)


def classifying_run(settings: Settings, number: int) -> RunConfig:
    """With the model that ``settings`` name, provided that it can call slides."""
    model = read_description(settings.model_folder)
    if model.pooling and model.pooling.tumour_only:
        return RunConfig(settings, read_description(DEFAULT_MODEL), number, model)
    if model.pooling:
        unused = settings.pick("keep_tiles", "keep_maps", *THRESHOLDS[1:])
        unused["exports"] = "features" in settings.exports and "features"
        refuse(
            "The configuration",
            [
                f"{name}={value} has no effect on {model.name}, which pools a slide's embeddings."
                for name, value in unused.items()
                if value is not None and value is not False
            ],
        )
        return RunConfig(settings, model, number)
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
    return RunConfig(settings, model, number)


@dataclass(frozen=True)
class RunConfig:
    """A run's settings and model, which together decide what is current."""

    settings: Settings
    model: Description  # In the run that embeds, it has no tasks.
    number: int
    subtype_model: Description | None = None  # A slide-level model that pools the model's foci.

    @property
    def embeds(self) -> bool:
        return not self.model.tasks

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.settings.layout.root, self.model.name if self.embeds else "")

    @property
    def folder(self) -> Path:
        return self.layout.runs / str(self.number)

    @property
    def heads_folder(self) -> Path | None:
        """That of the model whose heads the engine runs."""
        if self.embeds:
            return None
        return DEFAULT_MODEL if self.subtype_model else self.settings.model_folder

    @property
    def pooling_model(self) -> Description | None:
        """The model that needs the slides' embeddings."""
        return self.model if self.model.pooling else self.subtype_model

    def with_backbones(self, backbones: dict[str, str]) -> RunConfig:
        return replace(self, model=replace(self.model, backbones=backbones))

    @cached_property
    def rule(self) -> Rule:
        """The model's rule for slide calls, with the user's thresholds."""
        rule = self.model.call or self.model.pooling
        assert rule
        return rule.overridden(self.settings.pick(*THRESHOLDS))

    @cached_property
    def kept(self) -> set[str]:
        """The arrays that stores hold only on request."""
        wanted = {"maps": self.settings.keep_maps, "features": "features" in self.settings.exports}
        return {name for name, on in wanted.items() if on}

    @property
    def keeps_features(self) -> bool:
        return self.embeds or bool(self.kept)

    @cached_property
    def report_key(self) -> str:
        if self.embeds:
            return "embeddings"
        subtypes = self.subtype_model and self.subtype_model.to_json()
        return digest(REPORTS_VERSION, self.model.to_json(), asdict(self.rule), subtypes)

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

    def engine_will_do(self, record: Mapping[str, Any]) -> bool:
        """`engine=torch` asks for exact results. Those serve any later run as well."""
        if self.settings.engine != "torch" or not record.get("tiles"):
            return True
        engine = record.get("row", record).get("engine") or ""
        return engine.startswith("pytorch cpu" if self.settings.device == "cpu" else "pytorch")

    def is_current(self, job: SlideJob, record: Mapping[str, Any]) -> bool:
        """Whether a store's attributes, or a receipt, come from this slide, model and engine."""
        inputs = record.get("inputs", {})
        same_model = inputs.get("model") == self._model_keys[1]
        return self.same_pixels(job, inputs) and same_model and self.engine_will_do(record)

    def _has_all(self, job: SlideJob, record: Mapping[str, Any]) -> bool:
        if not record.get("tiles"):
            return True
        if self.embeds:
            file = self.layout.of("embedding", job.id)
            return file.is_file() and file.stat().st_size == record["embedding_bytes"]
        tile_store = self.layout.of("tile_store", job.id)
        return self.kept <= set(record["kept"]) and (
            not self.settings.keep_tiles
            or self.same_pixels(job, store_attributes(tile_store).get("inputs", {}))
        )

    def product(self, job: SlideJob) -> Product:
        extras = [*self.settings.exports, *["tile_store"] * self.settings.keep_tiles]
        return slide_product(self.layout, job.id, extras)

    def fault_store(self, job: SlideJob) -> Path:
        """Where a fault that may be the machine's is recorded. The next run does not see it."""
        return self.folder / "faults" / f"{job.id}.zarr"

    def is_settled(self, job: SlideJob) -> bool:
        """Whether this run has done all that it can to classify the slide."""
        return self.fault_store(job).exists() or self.is_classified(job)

    def is_classified(self, job: SlideJob) -> bool:
        store = self.layout.of("store", job.id)
        record = store_attributes(store)
        return self.is_current(job, record) and self._has_all(job, record) and is_whole(store)

    def receipt(self, job: SlideJob) -> dict[str, Any]:
        """What the slide's last report left behind, written after all its other files."""
        return read_json(self.layout.of("receipt", job.id))

    def is_fresh(self, job: SlideJob, receipt: Mapping[str, Any]) -> bool:
        return receipt.get("report_key") == self.report_key and self.is_current(job, receipt)

    def is_reported(self, job: SlideJob, receipt: Mapping[str, Any]) -> bool:
        return (
            self.is_fresh(job, receipt)
            and not receipt.get("retry")
            and self._has_all(job, receipt)
            and (not receipt["tiles"] or set(self.settings.exports) <= set(receipt["files"]))
            and all(self.layout.of(kind, job.id).exists() for kind in receipt["files"])
        )

    def truth(self, slides: Sequence[Slide]) -> list[str]:
        """The class that each slide's label stands for. Empty where it has none."""
        if self.embeds or self.settings.target:  # Labels are then for the model that is trained.
            return [""] * len(slides)
        if self.model.pooling:
            return self.pooled_truth(slides)
        labels = [slide.label for slide in slides]
        if self.subtype_model:  # Its column may be the one that counts as the label.
            own = zip(labels, map(self._pooled_label, slides), strict=True)
            labels = ["" if label == subtype else label for label, subtype in own]
        resolved = resolve_labels(labels, self.model.category_of, self.settings.labels)
        return [resolved[label] for label in labels]

    def _pooled_label(self, slide: Slide) -> str:
        assert self.pooling_model and self.pooling_model.pooling
        parts = (pair.casefold().partition(":") for pair in self.settings.columns)
        named = {role.strip(): column.strip() for role, _, column in parts}.get("label")
        if named == NO_COLUMN or (named and not self.subtype_model):
            return slide.label
        return column_of(slide, self.pooling_model.pooling.target) or ""

    def pooled_truth(self, slides: Sequence[Slide]) -> list[str]:
        """The same for the slide-level model, from the column that it learnt."""
        model = self.pooling_model
        if not (model and model.pooling):
            return [""] * len(slides)
        classes, labels = model.classes, list(map(self._pooled_label, slides))
        given = {target_key(pair.rpartition(":")[0]) for pair in self.settings.labels}
        learnt = [p for p in model.pooling.labels if target_key(p.rpartition(":")[0]) not in given]
        return known_labels(labels, classes, [*learnt, *self.settings.labels])

    def check_labels(self, slides: Sequence[Slide]) -> None:
        """A label that names no class stops the run here, before any work."""
        self.truth(slides)
        self.pooled_truth(slides)

    def cohort_key(self, jobs: Sequence[SlideJob], receipts: Sequence[Mapping[str, Any]]) -> str:
        """Changes when the cohort's tables would."""
        slides, rows = [job.slide for job in jobs], [r.get("row") for r in receipts]
        reviews = [job.reviews_key for job in jobs]
        truths = self.truth(slides), self.pooled_truth(slides)
        return digest(self.report_key, list(map(vars, slides)), rows, reviews, truths)
