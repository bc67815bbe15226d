"""A model on its way to being saved."""

import filecmp
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any

from pachi._plumbing.files import atomic_write, write_json
from pachi.datasets.patch import Patch
from pachi.models.description import (
    BACKBONES_FOLDER,
    DESCRIPTION_FILE,
    WIDE_FOLDER,
    Description,
    Task,
    TrainedOn,
    Wide,
)
from pachi.models.heads import Heads, save_heads
from pachi.models.rules import CallRule
from pachi.training.frozen import Trainer
from pachi.training.quantise import calibrate_int8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Part:
    """One view's network."""

    trainer: Trainer  # On its backbones.
    heads: Heads
    base: Path | None = None  # The folder of an earlier model's view that has the same backbones.


@dataclass
class Draft:
    parts: list[Part]  # The close view first.
    tasks: dict[str, Task]
    rule: CallRule | None
    finetuned: bool


def _keep_earlier(folder: Path, new: Path) -> None:
    """Results may rest on the model that had this name, so it moves to `<name>.1` and so on."""
    files = (path for path in folder.rglob("*") if path.is_file())
    twins = ((path, new / path.relative_to(folder)) for path in files)
    if all(twin.is_file() and filecmp.cmp(path, twin, shallow=False) for path, twin in twins):
        return
    names = (folder.with_name(f"{folder.name}.{number}") for number in count(1))
    kept = folder.rename(next(path for path in names if not path.exists()))
    log.info("The earlier model of that name is kept as %s.", kept)


@contextmanager
def new_model(folder: Path) -> Iterator[Path]:
    """Yields a folder to fill, which then takes that name."""
    with atomic_write(folder) as partial:
        partial.mkdir()
        yield partial
        _keep_earlier(folder, partial)


def write_description(description: Description, folder: Path) -> None:
    write_json(folder / DESCRIPTION_FILE, description.to_json(), indent=1)


def _save_part(part: Part, folder: Path, finetuned: bool) -> dict[str, Any]:
    """Returns the fields that describe it."""
    folder.mkdir(exist_ok=True)
    if finetuned:
        assert part.trainer.compute.weights
        shutil.copytree(part.trainer.compute.weights, folder / BACKBONES_FOLDER)
    return {
        "backbones": part.trainer.view.backbones,
        "channels": len(part.heads.training_mean),
        "heads_sha256": save_heads(part.heads, folder, halved=True),
    }


def save_networks(
    draft: Draft, name: str, folder: Path, trained_on: TrainedOn, patches: Sequence[Patch]
) -> Description:
    """Fill ``folder`` with a model that runs. int8 is calibrated on ``patches``."""
    view = draft.parts[0].trainer.view
    parts = list(zip(draft.parts, (folder, folder / WIDE_FOLDER), strict=False))
    fields = [_save_part(*part, draft.finetuned) for part in parts]

    def written() -> Description:
        description = Description(
            name=name,
            mpp=view.mpp,
            stain=asdict(view.stain),
            tasks=draft.tasks,
            call=draft.rule,
            finetuned=draft.finetuned,
            trained_on=trained_on,
            wide=Wide(**fields[1]) if fields[1:] else None,
            **fields[0],
        )
        write_description(description, folder)
        return description

    written()
    for own, (part, place) in zip(fields, parts, strict=True):
        trainer = part.trainer
        own["int8"] = calibrate_int8(place, patches, trainer.view, trainer.compute, part.base)
    return written()
