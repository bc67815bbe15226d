"""model.json: all that a trained model knows about itself, so that no setting can disagree."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pachi._plumbing.files import digest
from pachi._plumbing.sizes import WIDE_FACTOR
from pachi.errors import InputError
from pachi.models.rules import CallRule, LesionFit, Pooling

FORMAT_VERSION = 4
SHIPPED_MODELS = ("default", "paper")
DEFAULT_MODEL = Path(__file__).parent / "default"
DESCRIPTION_FILE = "model.json"
HEADS_FILE = "heads.safetensors"
INT8_FILE = "int8.safetensors"
BACKBONES_FOLDER = "backbones"  # Of a fine-tuned model, laid out as a weights= folder is.
WIDE_FOLDER = "wide"  # The wide view's heads, backbones and ranges, laid out as the model's are.
CATEGORY, SUBTYPE = "category", "subtype"


@dataclass(frozen=True)
class Task:
    """One output of the model: the mean logits of ``members`` heads, over ``temperature``."""

    classes: list[str]
    members: int
    temperature: float
    attention_heads: int = 8
    # How it was trained, and how it did on patients that it was not trained on.
    training: dict[str, Any] = field(default_factory=dict)
    held_out: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Wide:
    """A model's second network, for the wide view. Its fields are as the first one's."""

    backbones: dict[str, str]
    channels: int
    heads_sha256: str
    int8: dict[str, Any] | None = None


@dataclass(frozen=True)
class TrainedOn:
    """The slides and patients that a model was trained on, as salted hashes."""

    salt: str
    hashes: list[str]

    def _hashes(self, contents: Iterable[str], patients: Iterable[str]) -> set[str]:
        names = [f"slide {content}" for content in contents if content]
        names += [f"patient {patient.casefold()}" for patient in patients if patient]
        return {digest(self.salt, name) for name in set(names)}

    def including(self, contents: Iterable[str], patients: Iterable[str]) -> TrainedOn:
        """``contents`` are slides' ``content_id``."""
        return TrainedOn(self.salt, sorted({*self.hashes, *self._hashes(contents, patients)}))

    @cached_property
    def _known(self) -> set[str]:
        return set(self.hashes)

    def has(self, content: str = "", patient: str = "") -> bool:
        return not self._known.isdisjoint(self._hashes([content], [patient]))


@dataclass(frozen=True)
class Description:
    name: str
    backbones: dict[str, str]  # Name to SHA-256 of the weights, in the order of their channels.
    channels: int
    heads_sha256: str
    mpp: float | None  # None for a model that squeezes whole images, and so cannot read slides.
    stain: dict[str, Any]
    tasks: dict[str, Task]
    call: CallRule | None
    finetuned: bool = False  # Its backbones' weights are its own, and lie in its folder.
    pooling: Pooling | None = None  # For a slide-level model.
    int8: dict[str, Any] | None = None  # The checksum of its ranges, and what int8 did in a check.
    trained_on: TrainedOn | None = None  # Formats 1 and 2 did not record it.
    wide: Wide | None = None

    @property
    def views(self) -> list[Description]:
        """Each network as a model of its own, the close one first. The last has every task."""
        if not (self.wide and self.mpp):
            return [self]
        return [
            replace(self, wide=None, tasks={CATEGORY: self.tasks[CATEGORY]}),
            replace(self, wide=None, mpp=WIDE_FACTOR * self.mpp, **vars(self.wide)),
        ]

    @property
    def classes(self) -> list[str]:
        """Every task's classes, in the order of the probability columns."""
        return [name for task in self.tasks.values() for name in task.classes]

    @property
    def category_of(self) -> dict[str, str]:
        """The category that each category and each subtype belongs to."""
        subtypes = self.call.subtypes if self.call else {}
        own = {name: name for name in self.tasks[CATEGORY].classes}
        return own | {name: category for category, names in subtypes.items() for name in names}

    @property
    def pretrained_backbones(self) -> list[str]:
        """Those whose weights must be fetched."""
        return [] if self.finetuned else list(self.backbones)

    def columns(self, task: str) -> slice:
        start = self.classes.index(self.tasks[task].classes[0])
        return slice(start, start + len(self.tasks[task].classes))

    @property
    def features_key(self) -> str:
        """Changes when the feature maps of a slide would."""
        return digest(list(self.backbones.items()), self.mpp, self.stain)

    @property
    def hash(self) -> str:
        """Changes when the probabilities of a tile would."""
        tasks = [(task.classes, task.temperature) for task in self.tasks.values()]
        return digest(
            self.features_key, self.heads_sha256, tasks, *(view.hash for view in self.views[1:])
        )

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    def for_stores(self) -> dict[str, Any]:
        """Without the list of training slides, which each of thousands of stores would repeat."""
        return replace(self, trained_on=None).to_json()


def _call_of_format_1(call: dict[str, Any]) -> dict[str, Any]:
    """It had a limit on the training distance, and no foci."""
    kept = {name: value for name, value in call.items() if name != "max_distance"}
    return kept | {"focus_confidence": min(0.5, call["confidence"][-1])}


def parse_description(fields: dict[str, Any], source: object) -> Description:
    fields = dict(fields)
    version = fields.pop("format_version", None)
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{source} has model format {version}, and this release of pachi reads formats up to "
            f"{FORMAT_VERSION}. Upgrade pachi."
        )
    try:
        if version == 1 and fields["call"]:
            fields["call"] = _call_of_format_1(fields["call"])
        fields["tasks"] = {name: Task(**task) for name, task in fields["tasks"].items()}
        if fields["call"] and fields["call"].get("fit"):
            fields["call"] = fields["call"] | {"fit": LesionFit(**fields["call"]["fit"])}
        kinds = {"call": CallRule, "pooling": Pooling, "trained_on": TrainedOn, "wide": Wide}
        for name, kind in kinds.items():
            fields[name] = fields.get(name) and kind(**fields[name])
        return Description(**fields)
    except (KeyError, TypeError) as error:
        raise InputError(f"{source} is not a pachi model description: {error}") from error


def model_folder(model: str | None) -> Path:
    """The folder of a shipped model's name, or of a path."""
    return (
        DEFAULT_MODEL.with_name(model) if model in SHIPPED_MODELS else Path(model or DEFAULT_MODEL)
    )


def read_description(folder: Path) -> Description:
    path = folder / DESCRIPTION_FILE
    try:
        return parse_description(json.loads(path.read_bytes()), path)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{folder} is not a trained model ({error}). Name the folder that `train` made, "
            "such as results/models/custom."
        ) from error


def read_tile_model(folder: Path, use: str) -> Description:
    """Raises InputError for a slide-level model, which cannot serve that ``use``."""
    if (model := read_description(folder)).pooling:
        raise InputError(f"{model.name} is a model of whole slides, so it cannot {use}.")
    return model


def view_folders(model: Path) -> list[Path]:
    """Where the files of each of its ``views`` are."""
    return [model, model / WIDE_FOLDER][: len(read_description(model).views)]


def read_view(folder: Path) -> Description:
    """The one network whose files are in one of the ``view_folders``."""
    if folder.name == WIDE_FOLDER and not (folder / DESCRIPTION_FILE).exists():
        return read_description(folder.parent).views[1]
    return read_description(folder).views[0]


def weights_folder(view: Path | None, pretrained: Path | None) -> Path | None:
    """Where a network's backbones are: with it if it is fine-tuned, or else with the pretrained."""
    return view / BACKBONES_FOLDER if view and read_view(view).finetuned else pretrained
