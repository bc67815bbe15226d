"""The settings, checked against the workflow's schema, which also holds their defaults."""

import os
import re
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import asdict, dataclass, fields
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

from pachi._plumbing.imports import without_module
from pachi.errors import refuse
from pachi.models.description import SHIPPED_MODELS, model_folder
from pachi.models.encoders import ENCODERS
from pachi.models.engines.devices import Compute
from pachi.store.layout import Layout
from pachi.training.options import TrainingOptions

_PACKAGE = Path(__file__).parent
# A wheel carries the workflow inside the package; a checkout has it alongside.
PROJECT = _PACKAGE / "project" if (_PACKAGE / "project").is_dir() else _PACKAGE.parent


@dataclass(frozen=True)
class Settings:
    """Plain values, so that they pass through JSON to a job. Paths are absolute."""

    slides: str | None
    patches: str | None
    results: str
    mpp: float | None
    model: str | None
    weights: str | None
    min_confidence: float | None
    min_area_mm2: float | None
    min_fraction: float | None
    focus_confidence: float | None
    max_risk: float | None
    exports: list[str]
    keep_tiles: bool
    keep_maps: bool
    device: str
    engine: str
    cuda: int
    scratch: str | None
    tile_budget_gb: float | None
    parallel_batches: int | None
    gpu_partition: str
    gres: str | None
    bach: str | None
    breakhis: str | None
    sources: list[dict[str, Any]]
    data: str | None
    labels: list[str]
    columns: list[str]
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
    def layout(self) -> Layout:
        return Layout(Path(self.results))

    @property
    def model_folder(self) -> Path:
        return model_folder(self.model)

    def compute(self, threads: int | None = None) -> Compute:
        weights = Path(self.weights) if self.weights else None
        return Compute(self.device, self.engine, threads, weights)

    def training(self, threads: int | None = None) -> TrainingOptions:
        names = (field.name for field in fields(TrainingOptions))
        return TrainingOptions(self.compute(threads), **self.pick(*names))

    def pick(self, *names: str) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name in names}


@cache
def schema() -> dict[str, Any]:
    import yaml

    return dict(yaml.safe_load((PROJECT / "workflow/schemas/config.schema.yaml").read_bytes()))


def defaults() -> dict[str, Any]:
    return {name: rule["default"] for name, rule in schema()["properties"].items()}


def _as_meant(value: Any, rule: Mapping[str, Any]) -> Any:
    """Undo what a command line does to lists, flags and letter case."""
    kinds = rule.get("type", ())
    if value in (None, "") or (value == "null" and "null" in kinds):
        return copy(rule["default"])
    if kinds == "array":
        items = value if isinstance(value, list | tuple) else str(value).split(",")
        return [item if isinstance(item, dict) else str(item).strip() for item in items]
    if isinstance(value, int) and kinds == ["string", "null"] and "format" not in rule:
        return str(value)  # A column may be named 2024.
    if isinstance(value, str) and kinds == "boolean":
        return {"true": True, "yes": True, "false": False, "no": False}.get(value.lower(), value)
    if isinstance(value, str) and ("number" in kinds or "integer" in kinds):
        try:
            return int(value) if value.isdigit() else float(value)
        except ValueError:
            return value
    return value.lower() if isinstance(value, str) and "enum" in rule else value


def _names_a_folder(encoder: str) -> bool:
    """A listed name means the listed encoder, whatever lies in the working folder."""
    is_listed = encoder.lower() in (*ENCODERS, "default")
    return encoder.startswith(("/", ".", "~")) or (os.path.isdir(encoder) and not is_listed)


def _addresses(name: str, value: Any) -> Iterator[str]:
    """URLs where a path belongs. As a path, s3://bucket would be a local folder named `s3:`."""
    for text in [source["path"] for source in value] if name == "sources" else [value]:
        for path in text if isinstance(text, list) else [text]:
            if re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", path or ""):
                yield path


def load_settings(config: Mapping[str, Any]) -> Settings:
    """Raises InputError, listing everything that is wrong."""
    with without_module("rfc3987_syntax"):  # It checks addresses, and takes 1.4 s to import.
        from jsonschema import Draft202012Validator

    rules = schema()["properties"]
    problems = []
    for name in config:
        if name not in rules:
            close = get_close_matches(str(name).lower(), rules, 1)
            hint = f"Did you mean {close[0]}?" if close else "config/README.md lists them."
            problems.append(f"{name} is not a setting. {hint}")
    values = {name: _as_meant(config.get(name), rule) for name, rule in rules.items()}
    for name, rule in rules.items():
        value, is_path = values[name], rule.get("format") == "path"
        if is_path and isinstance(value, int | float):
            problems.append(
                f"{name} arrived as the number {value}, which may not be what you typed. Start "
                f"the path with ./, as in {name}=./2024_01."
            )
        elif value != value:
            problems.append(f"{name} is not a number.")
        elif error := next(Draft202012Validator(rule).iter_errors(value), None):
            problems.append(f"{name}: {error.message}.")
        elif (is_path or name in ("encoder", "sources")) and (
            url := next(_addresses(name, value), "")
        ):
            problems.append(
                f"{name}={url} is a URL, and pachi reads and writes only files. Name a path on "
                "this machine, or mount the store as a folder."
            )
        elif name == "encoder" and value and _names_a_folder(value):
            values[name] = os.path.abspath(os.path.expanduser(value))
            if not os.path.isdir(values[name]):
                problems.append(f"encoder={value} is not a folder.")
        elif is_path and value and not (name == "model" and value in SHIPPED_MODELS):
            values[name] = os.path.abspath(os.path.expanduser(value))
            if name == "results" and set(value) & set("{}<>"):
                problems.append(f"results={value} has one of {{}}<>, which Snakemake would expand.")
            elif name == "results" and os.path.isfile(values[name]):
                problems.append(f"results={value} is a file. Name a folder.")
            elif name not in ("results", "scratch") and not os.path.exists(values[name]):
                problems.append(f"{name}={value} does not exist.")
    refuse("The configuration", problems)
    return Settings(**values)
