"""The targets that are one job each: training, benchmarks and patches."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pachi._plumbing.files import digest, read_json, write_json
from pachi.config import Settings
from pachi.datasets.discovery import Slide
from pachi.datasets.fingerprint import fingerprint
from pachi.datasets.patches import read_patches
from pachi.models.description import read_description
from pachi.pipeline.freshness import RESULTS_VERSION
from pachi.training.inputs import backbones_needed, inputs_key


@dataclass(frozen=True)
class Errand:
    kind: str  # `patches`, `train`, `train_subtypes` or `benchmark_<name>`.
    given: Settings

    @property
    def benchmark(self) -> str | None:
        return self.kind.removeprefix("benchmark_") if self.kind.startswith("benchmark_") else None

    @property
    def _sources(self) -> tuple[str, ...]:
        """The settings that name its data."""
        if self.benchmark:
            return ("bach",) if self.benchmark.startswith("bach") else ("breakhis",)
        all_sources = ("patches", "slides", "bach", "breakhis")
        return {"patches": ("patches",), "train_subtypes": ("breakhis",)}.get(
            self.kind, all_sources
        )

    @property
    def download(self) -> str | None:
        """The dataset that it must fetch first, if any."""
        (first, *others) = self._sources
        return first if not others and not getattr(self.given, first) else None

    @property
    def settings(self) -> Settings:
        """With its own data only."""
        sources = dict.fromkeys(("patches", "slides", "bach", "breakhis"))
        sources |= self.given.pick(*self._sources)
        if self.download:
            sources[self.download] = str(Path(self.given.results) / "datasets" / self.download)
        return replace(self.given, **sources)  # type: ignore[arg-type]

    @property
    def backbones(self) -> list[str]:
        if self.kind == "patches":
            return list(read_description(self.given.model_folder).backbones)
        return backbones_needed(self.kind, self.settings.training())

    @property
    def product(self) -> Path:
        if self.benchmark:
            return Path(self.given.results) / "benchmarks" / self.benchmark
        name = "patches.csv" if self.kind == "patches" else f"models/{self.given.name}"
        return Path(self.given.results) / name

    @property
    def receipt(self) -> Path:
        return self.given.layout.state / "errands" / f"{digest(self.product.parts[-2:])}.json"

    def key(self) -> str:
        """Changes when the product would. Listing the data also reports its problems early."""
        settings = self.settings
        if self.kind != "patches":
            missing: dict[str, Any] = {self.download: None} if self.download else {}
            return inputs_key(self.kind, replace(settings, **missing).training())
        patches = read_patches(Path(settings.patches or ""), settings.mpp)
        data = [(repr(patch), fingerprint(Slide("", str(patch.path)))) for patch in patches]
        model = read_description(settings.model_folder).to_json()
        return digest(RESULTS_VERSION, data, model, settings.mpp, settings.weights)

    def is_done(self, key: str) -> bool:
        return self.product.exists() and read_json(self.receipt).get("key") == key

    def record(self, key: str | None) -> None:
        write_json(self.receipt, {"key": key})
