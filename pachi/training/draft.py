"""A model on its way to being saved."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path

from pachi._plumbing.files import atomic_write, write_json, write_text
from pachi.datasets.patch import Patch
from pachi.models.description import (
    BACKBONES_FOLDER,
    DESCRIPTION_FILE,
    CallRule,
    Description,
    Task,
    TrainedOn,
)
from pachi.models.heads import Heads, save_heads
from pachi.training.card import model_card
from pachi.training.frozen import Trainer
from pachi.training.quantise import calibrate_int8

log = logging.getLogger(__name__)


@dataclass
class Draft:
    trainer: Trainer
    heads: Heads
    tasks: dict[str, Task]
    rule: CallRule | None
    finetuned: bool


def _keep_earlier(folder: Path, new: Path) -> None:
    """Results may rest on the model that had this name, so it moves to `<name>.1` and so on."""
    earlier = folder / DESCRIPTION_FILE
    if not folder.exists():
        return
    if earlier.is_file() and earlier.read_bytes() == (new / DESCRIPTION_FILE).read_bytes():
        ours = {path.relative_to(new) for path in new.rglob("*")}
        if all(path.relative_to(folder) in ours for path in folder.rglob("*")):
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


def save(
    draft: Draft, folder: Path, trained_on: TrainedOn, patches: Sequence[Patch], base: Path | None
) -> Description:
    """int8 is calibrated on ``patches``. ``base`` is a model that has the same backbones."""
    view, compute = draft.trainer.view, draft.trainer.compute
    weights = compute.weights
    with new_model(folder) as partial:
        if draft.finetuned:
            assert weights
            shutil.copytree(weights, partial / BACKBONES_FOLDER)
        description = Description(
            name=folder.name,
            backbones=view.backbones,
            channels=len(draft.heads.training_mean),
            heads_sha256=save_heads(draft.heads, partial),
            mpp=view.mpp,
            stain=asdict(view.stain),
            tasks=draft.tasks,
            call=draft.rule,
            finetuned=draft.finetuned,
            trained_on=trained_on,
        )
        write_description(description, partial)
        description = replace(
            description, int8=calibrate_int8(partial, patches, view, compute, base)
        )
        write_description(description, partial)
        write_text(partial / "README.md", model_card(description))
    return description
