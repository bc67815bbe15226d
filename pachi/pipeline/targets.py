"""The workflow's targets, and the settings that each one uses."""

from collections.abc import Collection
from dataclasses import asdict

from pachi.config import Settings, defaults
from pachi.errors import refuse
from pachi.models.rules import THRESHOLDS
from pachi.training.inputs import BENCHMARKS

# These say where and how to compute, so one config file may give them to every target.
_MACHINE = (
    *("results", "weights", "device", "engine", "scratch", "tile_budget_gb", "parallel_batches"),
    *("cuda", "gpu_partition", "gres"),
)
_FITTING = ("recipe", "copies", "epochs", "seed")
_FEATURES = ("backbones", "stain", "model_mpp")


def benchmark_dataset(benchmark: str) -> str:
    return "bach" if benchmark.startswith("bach") else "breakhis"


USES = {
    "slides": (
        *("slides", "mpp", "model", "labels", "columns", *THRESHOLDS),
        *("exports", "keep_tiles", "keep_maps"),
    ),
    "patches": ("patches", "mpp", "model"),
    "embed": ("slides", "mpp", "columns", "encoder", "model_mpp"),
    "train": (
        *("target", "encoder", "tumour_only", "fold_by"),
        *("patches", "slides", "bach", "breakhis", "sources", "data", "labels", "mpp", "model"),
        *("name", "severity", "tumour", "columns", "steps", "batch_size", *_FITTING, *_FEATURES),
    ),
    "train_subtypes": ("breakhis", "model", "name", *_FITTING),
    **{f"benchmark_{n}": (benchmark_dataset(n), *_FITTING, *_FEATURES) for n in BENCHMARKS},
}


def _in_words(targets: Collection[str]) -> str:
    words = {"slides": "classifying slides", "patches": "classifying patches"}
    words |= {"embed": "embedding slides"}
    words |= {f"benchmark_{name}": "benchmarks" for name in BENCHMARKS if len(targets) > 1}
    return " or ".join(dict.fromkeys(words.get(target, target) for target in targets))


def unused(settings: Settings, targets: Collection[str]) -> list[str]:
    """The settings that are set, and that none of ``targets`` would look at."""
    used, unset = {*_MACHINE, *(name for t in targets for name in USES[t])}, defaults()
    return [n for n, value in asdict(settings).items() if n not in used and value != unset[n]]


def refuse_unused(settings: Settings, targets: Collection[str]) -> None:
    problems = []
    for name in unused(settings, targets):
        value = getattr(settings, name)
        typed = ",".join(map(str, value)) if isinstance(value, list) else value
        problems.append(
            f"{name}={typed} has no effect on {_in_words(targets)}. It is for "
            f"{_in_words([target for target, names in USES.items() if name in names])}."
        )
    refuse("The configuration", problems, "Leave such settings out, or name their target.")
