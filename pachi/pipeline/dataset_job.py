"""The targets that are one job over a whole dataset: training, benchmarks and patches."""

from dataclasses import dataclass, replace
from pathlib import Path

from pachi._plumbing.files import digest, remove_partials
from pachi.config import Settings, defaults
from pachi.datasets.fingerprint import patch_fingerprints
from pachi.datasets.patches import read_patches
from pachi.errors import InputError
from pachi.models.description import read_description, read_tile_model
from pachi.pipeline.freshness import RESULTS_VERSION
from pachi.pipeline.lock import held_locks
from pachi.pipeline.targets import benchmark_dataset, unused
from pachi.pipeline.training_data import check_training_data
from pachi.store.ownership import Product, refuse_obstacles
from pachi.training.inputs import backbones_needed, base_model, check_choices, inputs_key


@dataclass(frozen=True)
class DatasetJob:
    target: str  # `patches`, `train`, `train_subtypes` or `benchmark_<name>`.
    given: Settings

    @property
    def benchmark(self) -> str | None:
        name = self.target.removeprefix("benchmark_")
        return name if name != self.target else None

    @property
    def download(self) -> str | None:
        """The public dataset that it needs, if the user names no copy."""
        if self.benchmark or self.target == "train_subtypes":
            dataset = benchmark_dataset(self.benchmark or "breakhis")
            return None if getattr(self.given, dataset) else dataset
        return None

    @property
    def _own_settings(self) -> Settings:
        """Without those that are meant for another target of the same command."""
        unset = defaults()
        return replace(self.given, **{n: unset[n] for n in unused(self.given, [self.target])})

    @property
    def settings(self) -> Settings:
        if not self.download:
            return self._own_settings
        folder = str(self.given.layout.root / "datasets" / self.download)
        return replace(self._own_settings, **{self.download: folder})  # type: ignore[arg-type]

    @property
    def backbones(self) -> list[str]:
        if self.target == "patches":
            return read_description(self.given.model_folder).pretrained_backbones
        return backbones_needed(self.target, self.settings.training())

    @property
    def stem(self) -> str:
        """What its logs and markers are named."""
        is_training = self.target.startswith("train")
        return f"{self.target}.{self.given.name}" if is_training else self.target

    @property
    def product(self) -> Product:
        name = "patches.csv" if self.target == "patches" else f"models/{self.given.name}"
        name = f"benchmarks/{self.benchmark}" if self.benchmark else name
        return Product(self.given.layout, name, [self.given.layout.root / name])

    @property
    def side_products(self) -> list[Product]:
        """Its logs and its cache, which keep changing, so they are claimed and never sealed."""
        layout = self.given.layout
        logs = [layout.logs / f"{self.stem}{step}.log" for step in ("", ".download", ".check")]
        cache = [Product(layout, "features", [layout.features])] * (self.target != "patches")
        return [Product(layout, f"logs/{self.stem}", logs), *cache]

    def refuse_obstacles(self) -> None:
        data = self.settings.pick("patches", "slides", "bach", "breakhis", "data").values()
        refuse_obstacles([self.product, *self.side_products], filter(None, data))

    def check_data(self) -> None:
        if self.target == "train":
            check_training_data(self.settings.training())

    def clear_leftovers(self) -> None:
        """What killed jobs half wrote. While another is at work, any of it may be that one's."""
        layout = self.given.layout
        if held_locks(layout) <= {"slides"}:
            caches = [layout.features, *layout.features.glob("*/")]
            for folder in (layout.root / "models", layout.root / "benchmarks", *caches):
                remove_partials(folder)

    def key(self) -> str:
        """Changes when the product would. Listing the data also reports its problems early."""
        settings = self._own_settings
        if self.download and not self.benchmark:
            # The data may be yet to come, so it is left out of the key, as it is for a benchmark.
            check_choices(options := self.settings.training())
            base = base_model(self.target, options)
            choices = inputs_key(f"benchmark_{self.download}", settings.training())
            return digest(self.target, choices, base and base.to_json())
        if self.target != "patches":
            return digest(self.target, inputs_key(self.target, settings.training()))
        if not settings.patches:
            raise InputError("No patches were named. Pass --config patches=PATH.")
        data = patch_fingerprints(read_patches(Path(settings.patches), settings.mpp))
        model = read_tile_model(settings.model_folder, "classify patches").to_json()
        exact = settings.engine == "torch" and settings.device
        return digest(RESULTS_VERSION, data, model, settings.mpp, settings.weights, exact)
