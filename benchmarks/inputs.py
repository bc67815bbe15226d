"""The slides that are timed, made from BACH's fields."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from common import GLASS, mosaic

from pachi.config import load_settings
from pachi.datasets.images import at_scale
from pachi.datasets.patch import Patch
from pachi.pipeline.plan import Plan
from pachi.pipeline.planner import Planner
from pachi.slides.pyramid import write_pyramid


@dataclass(frozen=True)
class Bench:
    work: Path
    fields: list[Patch]
    scans: Path
    wsinfer: Path | None

    def real(self, *names: str) -> Path:
        """A folder of links to those scans, or to all that are H&E."""
        (folder := self.fresh("scans")).mkdir()
        for path in self.scans.glob("*.tif"):
            if path.stem in names or not (names or path.stem.endswith("-pas")):
                # tiatoolbox finds no pixel size in them under their own suffix.
                (folder / f"{path.stem}.svs").symlink_to(path)
        return folder

    def slides(
        self, name: str, count: int, rows: int, columns: int, mpp: float = 0.5, **options: Any
    ) -> Path:
        """A folder of slides, made once."""
        for number in range(count):
            if not (path := self.work / name / f"{name}-{number}.svs").exists():
                chosen = np.random.default_rng(number).choice(len(self.fields), rows * columns)
                write_pyramid(
                    path, mosaic([self.fields[n] for n in chosen], columns, mpp), mpp, **options
                )
        return self.work / name

    def fresh(self, name: str = "results") -> Path:
        shutil.rmtree(self.work / name, ignore_errors=True)
        return self.work / name

    def plan(self, slides: Path, model: str = "default") -> Plan:
        planner = Planner(
            load_settings(
                {
                    "slides": str(slides),
                    "results": str(self.fresh()),
                    "device": "cpu",
                    "model": model,
                }
            )
        )
        planner.request_all()
        return planner.save()

    def giant(self, name: str, width: int, height: int, pyramid: bool, tissue: float) -> Path:
        """A slide at 0.25 µm/px whose left part is one field, repeated. It is never in memory."""
        if (path := self.work / f"{name}.svs").exists():
            return path
        field = mosaic(self.fields[100:101], 1, 0.25)[2400:4448, 2400:4448]
        with tifffile.TiffWriter(path, bigtiff=True) as tiff:
            for step in (1, 4, 16, 64) if pyramid else (1,):
                level = np.tile(field[::step, ::step], (step, step, 1))
                jpegs = [
                    imagecodecs.jpeg_encode(level[y : y + 256, x : x + 256].copy(), 75)
                    for y in range(0, 2048, 256)
                    for x in range(0, 2048, 256)
                ]
                glass = imagecodecs.jpeg_encode(np.full((256, 256, 3), GLASS, np.uint8), 75)
                rows, columns = -(-height // step // 256), -(-width // step // 256)
                tiles = (
                    jpegs[y % 8 * 8 + x % 8] if x < tissue * columns else glass
                    for y, x in np.ndindex(rows, columns)
                )
                layout = {
                    "shape": (height // step, width // step, 3),
                    "dtype": "u1",
                    "tile": (256, 256),
                }
                tiff.write(
                    tiles,
                    **layout,
                    compression="jpeg",
                    description="Aperio\n|MPP = 0.25",
                    metadata=None,
                )
        return path

    def tiny_slides(self, count: int) -> Path:
        """Links to one slide of four tiles."""
        if not (source := self.work / "tiny.svs").exists():
            field = at_scale(self.fields[100], 1.3)[:448, :448]
            write_pyramid(
                source, np.pad(field, ((224, 224), (224, 224), (0, 0)), constant_values=GLASS), 1.3
            )
        folder = self.fresh(f"tiny-{count}")
        folder.mkdir()
        for number in range(count):
            os.link(source, folder / f"{number:05}.svs")
        return folder
