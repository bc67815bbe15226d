"""From labelled slides' embeddings to a model folder."""

import logging
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import softmax

from pachi._plumbing.csv_files import write_csv
from pachi._plumbing.files import write_text
from pachi._plumbing.pixels import Array
from pachi._plumbing.processes import usable_cores
from pachi.datasets.discovery import Slide
from pachi.datasets.fingerprint import content_id
from pachi.datasets.patch import Patch
from pachi.datasets.spelling import group_key
from pachi.datasets.targets import SITE, column_of
from pachi.errors import InputError, refuse
from pachi.evaluation.folds import assign_folds, group_images
from pachi.evaluation.metrics import reliable_confidence, resampled, scores
from pachi.evaluation.plots import draw_performance
from pachi.models.description import BACKBONES_FOLDER, CATEGORY, Description, Task, TrainedOn
from pachi.models.engines.devices import claim_device
from pachi.models.heads import save_heads
from pachi.models.rules import Pooling
from pachi.store.embeddings import Embeddings
from pachi.training.card import rebuild_command
from pachi.training.draft import new_model, write_description
from pachi.training.options import TrainingOptions
from pachi.training.slide_level.card import headline, model_card, unnamed
from pachi.training.slide_level.fit import balanced_weights, cross_validate
from pachi.training.task import figures, fit_temperature, rounded

log = logging.getLogger(__name__)

FOLDS = 5
LOWEST_CONFIDENCE = 0.7  # However good the model, a slide below this is too near a toss-up.


@dataclass(frozen=True)
class Labelled:
    slide: Slide
    label: str
    embeddings: Embeddings


def _groups(slides: Sequence[Slide], contents: Sequence[str], by_site: bool) -> Array:
    """Slides of one patient go together, as do copies of one file, and perhaps a site's."""
    cases = [Patch(Path(s.path), patient=s.patient or f"\0{n}") for n, s in enumerate(slides)]
    sites = [column_of(slide, SITE) or "" for slide in slides] if by_site else ()
    return group_images(cases, contents, sites)


def _warn_of_copies(used: Sequence[Labelled], contents: Sequence[str]) -> None:
    """Contents are only sampled, so this is no ground for stopping."""
    first: dict[tuple[str, str | None], Labelled] = {}
    for item, content in zip(used, contents, strict=True):
        if (other := first.setdefault((content, item.slide.roi), item)).label != item.label:
            log.warning(
                "%s (%s) seems to be a copy of %s (%s). If it is, keep one row and train again.",
                *(item.slide.name, item.label, other.slide.name, other.label),
            )


def _folds(groups: Array, labels: Array, classes: Sequence[str], options: TrainingOptions) -> Array:
    assigned = assign_folds(groups, labels.tolist(), FOLDS, options.seed)
    folds = np.unique(assigned, return_inverse=True)[1]  # With few groups, a fold may be empty.
    lonely = [name for n, name in enumerate(classes) if len(set(folds[labels == n])) < 2]
    refuse(
        f"Holding out each {options.fold_by or 'patient'}",
        [f"every usable slide of the class {name} lies in one fold." for name in lonely],
        "Each class needs slides from several. Merge or drop it with labels=.",
    )
    return folds


def _write_predictions(
    path: Path, used: Sequence[Labelled], folds: Array, probabilities: Array, classes: list[str]
) -> None:
    rows = [
        {
            "slide": item.slide.name,
            "patient": item.slide.patient,
            "fold": fold + 1,
            "label": item.label,
            "predicted": classes[row.argmax()],
            **{f"prob_{name}": float(value) for name, value in zip(classes, row, strict=True)},
        }
        for item, fold, row in zip(used, folds.tolist(), probabilities, strict=True)
    ]
    write_csv(path, rows)


def _held_out(labels: Array, ours: Array, baseline: Array, patients: Array) -> dict[str, Any]:
    def gain(weights: Array) -> dict[str, float]:
        first, second = (scores(labels, found, None, weights)["auc"] for found in (ours, baseline))
        return {"auc": first - second}

    return {
        "folds": figures(labels, ours, patients),
        "baseline": figures(labels, baseline, patients),
        "auc_over_baseline": rounded(resampled(gain, patients)["auc"]),
    }


def _min_confidence(
    held_out: dict[str, Any], labels: Array, probabilities: Array, patients: Array
) -> float | None:
    """Adds to ``held_out`` what became of the held-out slides under it."""
    if (held_out["folds"]["auc"][1] or 0) <= 0.5:
        return None
    right, confidence = probabilities.argmax(axis=1) == labels, probabilities.max(axis=1)
    weights = balanced_weights(labels, patients)
    level = reliable_confidence(confidence, right, patients, weights, LOWEST_CONFIDENCE)
    if level is not None:
        named = confidence >= level
        held_out["named"] = {"slides": int(named.sum()), "right": int(right[named].sum())}
    return level


def train_slide_model(
    options: TrainingOptions,
    used: Sequence[Labelled],
    left_out: Mapping[str, str],
    encoder: Description,
    weights_folder: Path | None,
    foci_from: str | None = None,
) -> Path:
    """``left_out`` has the reason for each slide that is not used."""
    assert options.target
    for reason, count in Counter(r.removeprefix(f"{n} ") for n, r in left_out.items()).items():
        log.warning("%d slide(s) are left out of training: %s", count, reason)
    counts = Counter(item.label for item in used)
    if len(classes := sorted(counts)) < 2:
        raise InputError(
            f"Only {len(classes)} class(es) have a usable slide, for the reasons above."
        )
    log.info("Slides: %s.", ", ".join(f"{counts[name]:,} {name}" for name in classes))
    slides, labels = [item.slide for item in used], np.array([classes.index(i.label) for i in used])
    contents = list(map(content_id, slides))
    _warn_of_copies(used, contents)
    patients = _groups(slides, contents, False)
    folds = _folds(_groups(slides, contents, options.fold_by == SITE), labels, classes, options)

    torch.set_num_threads(usable_cores(options.compute.threads))
    with claim_device(options.compute.on_gpu) as device:
        bags = [item.embeddings for item in used]
        found = cross_validate(bags, labels, patients, folds, options.epochs, options.seed, device)
    weights = balanced_weights(labels, patients)
    temperature = round(fit_temperature(list(found.logits[:, None]), labels, weights), 3)
    probabilities = softmax(found.logits.astype(float) / temperature, axis=1)
    held_out = _held_out(labels, probabilities, found.baseline, patients)
    level = _min_confidence(held_out, labels, probabilities, patients)
    training = {
        "slides": {name: counts[name] for name in classes},
        "slides_with_patient": sum(bool(slide.patient) for slide in slides),
        "left_out": len(left_out),
        "fold_by": options.fold_by or "patient",
        "command": rebuild_command(options),
    }
    task = Task(classes, len(set(folds)), temperature, 1, training, held_out)

    names = [name for slide in slides for name in (slide.patient, group_key(slide.patient))]
    folder = Path(options.results) / "models" / options.name
    with new_model(folder) as partial:
        if encoder.finetuned:  # A later release may ship another default model.
            assert weights_folder
            shutil.copytree(weights_folder, partial / BACKBONES_FOLDER)
        sha256 = save_heads(found.heads, partial)
        model = replace(
            encoder,
            name=folder.name,
            channels=found.heads.mean.shape[-1],
            heads_sha256=sha256,
            tasks={CATEGORY: task},
            pooling=Pooling(options.target, options.labels, options.tumour_only, level, foci_from),
            trained_on=TrainedOn(sha256[:16], []).including(contents, names),
        )
        write_description(model, partial)
        write_text(partial / "README.md", model_card(model))
        _write_predictions(partial / "cross_validation.csv", used, folds, probabilities, classes)
        _write_predictions(partial / "baseline.csv", used, folds, found.baseline, classes)
        reasons = [{"slide": name, "reason": reason} for name, reason in left_out.items()]
        write_csv(partial / "left_out.csv", reasons, ["slide", "reason"])
        title = f"Each slide, by a fold that never saw {'it' if unnamed(task) else 'its patient'}"
        draw_performance(partial / "performance.png", title, classes, labels, probabilities)
    log.info("%s", headline(model))
    log.info("Trained. Use it with model=%s, and read its README.md first.", folder)
    return folder
