"""What training and benchmarks will read, known before they start. Light enough for the Snakefile.

A ``target`` is `train`, `train_subtypes` or `benchmark_<name>`. Its options name only its own data.
"""

from dataclasses import replace
from pathlib import Path

from pachi._plumbing.files import digest
from pachi.datasets.discovery import Slide, find_slides
from pachi.datasets.fingerprint import fingerprint
from pachi.datasets.patches import read_bach, read_breakhis, read_patches
from pachi.models.description import read_description
from pachi.models.weights import DEFAULT_BACKBONES, TABLE_6_BACKBONES, TABLE_7_BACKBONES
from pachi.training.options import TrainingOptions

BENCHMARKS = ("bach", "breakhis", "bach_paper", "breakhis_paper", "table6", "table7")
_CHOICES = (
    *("mpp", "labels", "severity", "recipe", "backbones", "stain", "model_mpp", "copies"),
    *("epochs", "steps", "seed"),
)


def _keeps_model(target: str, options: TrainingOptions) -> bool:
    alone = options.breakhis and not (options.patches or options.slides or options.bach)
    return bool(alone and target.startswith("train") and options.recipe != "paper")


def backbones_needed(target: str, options: TrainingOptions) -> list[str]:
    """The backbones whose pretrained weights must be fetched first."""
    if _keeps_model(target, options):
        return list(read_description(options.model_folder).backbones)
    tables = {"benchmark_table6": TABLE_6_BACKBONES, "benchmark_table7": TABLE_7_BACKBONES}
    return options.backbones or list(tables.get(target, DEFAULT_BACKBONES))


def inputs_key(target: str, options: TrainingOptions) -> str:
    """Changes when the data, the choices or the code do. Raises InputError for bad data."""
    data = []
    readers = {
        "patches": lambda path: read_patches(path, options.mpp),
        "bach": read_bach,
        "breakhis": read_breakhis,
    }
    for source, read in readers.items():
        if path := getattr(options, source):
            data += [(repr(p), fingerprint(Slide("", str(p.path)))) for p in read(Path(path))]
    for slide in find_slides(Path(options.slides)) if options.slides else ():
        parts = [*slide.parts, *filter(None, [slide.roi])]
        data.append((repr(slide), fingerprint(replace(slide, parts=parts))))
    kept = _keeps_model(target, options) and read_description(options.model_folder).to_json()
    return digest(data, kept, options.pick(*_CHOICES), str(options.compute.weights))
