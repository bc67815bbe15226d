"""What the benchmarks share: slides assembled from BACH's fields, and timing a whole command."""

import csv
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from pachi._plumbing.pixels import Array, resample
from pachi._plumbing.processes import usable_cores
from pachi.datasets.bach import BACH_FIELD_UM
from pachi.datasets.images import load_image
from pachi.datasets.patch import Patch

ROOT = Path(__file__).resolve().parents[1]
CORES = usable_cores()
GLASS = 243


def mosaic(fields: Sequence[Patch], columns: int, mpp: float = 0.5) -> Array:
    """Fields side by side, row by row, on glass."""
    width, height = (round(side / mpp) for side in BACH_FIELD_UM)
    margin, rows = round(600 / mpp), -(-len(fields) // columns)
    pixels = np.full((rows * height + 2 * margin, columns * width + 2 * margin, 3), GLASS, np.uint8)
    for number, field in enumerate(fields):
        top, left = margin + number // columns * height, margin + number % columns * width
        pixels[top : top + height, left : left + width] = resample(
            np.asarray(load_image(field.path)), (width, height)
        )
    return pixels


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_gb: float  # Resident memory, summed over the command's processes.
    output: str


def seconds_of(function: Callable[[], Any]) -> float:
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def timed(command: Sequence[Any], folder: Path) -> Timing:
    log, peak, start = folder / "last.log", 0, time.perf_counter()
    with log.open("w") as file:
        process = psutil.Popen(
            list(map(str, command)), cwd=folder, stdout=file, stderr=subprocess.STDOUT
        )
        while True:
            try:
                process.wait(0.25)
                break
            except psutil.TimeoutExpired:
                try:
                    family = [process, *process.children(recursive=True)]
                    peak = max(peak, sum(member.memory_info().rss for member in family))
                except psutil.NoSuchProcess:
                    continue
    if process.returncode:
        raise SystemExit(f"{command} failed:\n{log.read_text()[-3000:]}")
    return Timing(time.perf_counter() - start, peak / 1e9, log.read_text())


def snakemake(folder: Path, *arguments: str, **config: Any) -> Timing:
    command = [
        sys.executable,
        "-m",
        "snakemake",
        *arguments,
        "-s",
        ROOT / "Snakefile",
        "--cores",
        16,
    ]
    return timed(
        [*command, "--config", *(f"{k}={v}" for k, v in {"device": "cpu", **config}.items())],
        folder,
    )


def read_csv(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines()))


def read_cohort(results: Path) -> list[dict[str, str]]:
    return read_csv(results / "cohort.csv")


def count_tiles(results: Path) -> int:
    (table,) = [*results.glob("cohort.csv"), *results.glob("embeddings/*.csv")]
    return sum(int(row["tiles"]) for row in read_csv(table))


def row(*cells: object) -> None:
    """A line of a Markdown table."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
