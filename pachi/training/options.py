"""What a training run or a benchmark is asked to do. Light enough for the Snakefile."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pachi.models.description import model_folder
from pachi.models.engines.devices import Compute
from pachi.store.layout import Layout

# The settings that decide a model, beside its data.
CHOICES = (
    *("mpp", "labels", "target", "encoder", "tumour_only", "fold_by", "severity", "tumour"),
    *(
        "recipe",
        "backbones",
        "stain",
        "model_mpp",
        "copies",
        "epochs",
        "steps",
        "batch_size",
        "seed",
    ),
)


@dataclass(frozen=True)
class TrainingOptions:
    """Every field but ``compute`` is the setting of the same name. Paths are absolute."""

    compute: Compute
    results: str
    patches: str | None
    slides: str | None
    bach: str | None
    breakhis: str | None
    sources: list[dict[str, Any]]
    data: str | None
    mpp: float | None
    labels: list[str]
    columns: list[str]
    model: str | None
    name: str
    target: str | None
    encoder: str | None
    tumour_only: bool
    fold_by: str | None
    severity: list[str]
    tumour: list[str]
    recipe: str | None
    backbones: list[str]
    stain: str | None
    model_mpp: float | None
    copies: int | None
    epochs: int | None
    steps: int | None
    batch_size: int | None
    seed: int

    @property
    def cache(self) -> Path:
        return Layout(Path(self.results)).features

    @property
    def model_folder(self) -> Path:
        return model_folder(self.model)

    def pick(self, *names: str) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name in names}
