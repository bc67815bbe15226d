"""The targets that are one job each: training, benchmarks and patches."""

from dataclasses import dataclass, replace
from pathlib import Path

from pachi.cohort.discover import Slide, find_slides
from pachi.cohort.fingerprint import fingerprint
from pachi.cohort.work import RESULTS_VERSION
from pachi.datasets import read_bach, read_breakhis, read_patches
from pachi.files import digest, read_json, write_json
from pachi.model.description import read_description
from pachi.model.weights import DEFAULT_BACKBONES, TABLE_6_BACKBONES, TABLE_7_BACKBONES
from pachi.settings import Settings

BENCHMARKS = ("bach", "breakhis", "bach_paper", "breakhis_paper", "table6", "table7")
_TRAINING = ("recipe", "backbones", "stain", "model_mpp", "copies", "epochs", "seed")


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
    def _uses_model(self) -> bool:
        settings = self.settings
        retrains = settings.breakhis and not (settings.patches or settings.slides or settings.bach)
        return self.kind == "patches" or bool(
            retrains and not self.benchmark and settings.recipe == "pachi"
        )

    @property
    def backbones(self) -> list[str]:
        if self._uses_model:
            return list(read_description(self.given.model_folder).backbones)
        tables = {"table6": TABLE_6_BACKBONES, "table7": TABLE_7_BACKBONES}
        return self.given.backbones or list(tables.get(self.benchmark or "", DEFAULT_BACKBONES))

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
        settings, data = self.settings, []
        readers = {
            "patches": lambda path: read_patches(path, settings.mpp),
            "bach": read_bach,
            "breakhis": read_breakhis,
        }
        for source, read in readers.items():
            if (path := getattr(settings, source)) and source != self.download:
                data += [(repr(p), fingerprint(Slide("", str(p.path)))) for p in read(Path(path))]
        for slide in find_slides(Path(settings.slides)) if settings.slides else ():
            parts = [*slide.parts, *filter(None, [slide.roi])]
            data.append((repr(slide), fingerprint(replace(slide, parts=parts))))
        model = read_description(settings.model_folder).to_json() if self._uses_model else None
        chosen = settings.pick("mpp", *(() if self.kind == "patches" else (*_TRAINING, "severity")))
        return digest(RESULTS_VERSION, data, model, chosen, settings.weights)

    def is_done(self, key: str) -> bool:
        return self.product.exists() and read_json(self.receipt).get("key") == key

    def record(self, key: str | None) -> None:
        write_json(self.receipt, {"key": key})
