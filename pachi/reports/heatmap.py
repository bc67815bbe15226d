"""The pictures of a slide: class and exclusion layers, and the heatmap that joins them."""

import math
import textwrap
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from pachi._plumbing.colours import class_colours
from pachi._plumbing.files import atomic_write
from pachi._plumbing.pixels import Array, resample
from pachi.models.description import CATEGORY
from pachi.reports.exclusions import EXCLUSION_COLOURS, EXCLUSION_NAMES, excluded_column
from pachi.reports.summary import Summary
from pachi.slides.quality import EXCLUDED, Tile
from pachi.store.predictions import Predictions

PICTURE_PX = 1400
OPACITY = 0.6
LEGEND_PX = 330


@dataclass(frozen=True)
class Layers:
    """Pictures of one size. All but the tissue are transparent where they say nothing."""

    tissue: Image.Image
    classes: Image.Image
    support: Image.Image
    excluded: Image.Image
    bar_mm: float
    bar_share: float  # Of the picture's width.


def _spread(values: Array, size: tuple[int, int]) -> Array:
    """A value for each tile, as one for each pixel."""
    return np.asarray(Image.fromarray(values).resize(size, Image.Resampling.NEAREST))


def _painted(indices: Array, colours: list[str]) -> Image.Image:
    """Index 0 is clear, and the others are ``colours`` in turn."""
    image = Image.fromarray(indices.astype(np.uint8))
    rgba = [(0, 0, 0, 0), *(ImageColor.getcolor(colour, "RGBA") for colour in colours)]
    image.putpalette(np.array(rgba, np.uint8).tobytes(), "RGBA")
    return image


def draw_layers(store: Predictions, summary: Summary) -> Layers:
    grid = store.grid
    scale = min(PICTURE_PX / max(grid.columns, grid.rows), 128)
    size = max(1, round(grid.columns * scale)), max(1, round(grid.rows * scale))
    leading, support = np.zeros((2, grid.rows, grid.columns), np.uint8)
    if summary.call:
        leading[tuple(store.places.T)] = store.probabilities(CATEGORY).argmax(axis=1) + 1
        support[tuple(store.places.T)] = summary.call.support & ~summary.call.support.all()
    inside = np.pad(_spread(support, size), 3)
    core = inside[:-6, 3:-3] & inside[6:, 3:-3] & inside[3:-3, :-6] & inside[3:-3, 6:]
    # Excluded tiles are hatched, so that colour alone need not tell them from classes.
    hatch = np.add.outer(np.arange(size[1]), np.arange(size[0])) % 8 < 3
    excluded = (_spread(store["tile_status"], size).clip(Tile.USED) - Tile.USED) * hatch
    width_mm = grid.columns * grid.step_x * grid.mpp_x / 1000
    decade = 10 ** math.floor(math.log10(width_mm / 4))
    bar_mm = max(n * decade for n in (1, 2, 5) if n * decade <= width_mm / 3.99)
    colours = class_colours(store.model.tasks[CATEGORY].classes)
    return Layers(
        Image.fromarray(resample(store["overview"], size)),
        _painted(_spread(leading, size), list(colours.values())),
        _painted(inside[3:-3, 3:-3] & ~core, ["#000000"]),
        _painted(excluded, [EXCLUSION_COLOURS[cause] for cause in EXCLUDED]),
        bar_mm,
        bar_mm / width_mm,
    )


def legend(store: Predictions, summary: Summary) -> list[tuple[str, str, float, bool]]:
    """Each entry's name, colour and area, and whether it is an exclusion."""
    colours = class_colours(store.model.tasks[CATEGORY].classes)
    entries = [(name, c, summary.figures[f"area_{name}_mm2"], False) for name, c in colours.items()]
    for cause in EXCLUDED:
        if area := summary.figures[excluded_column(cause)]:
            entries.append((EXCLUSION_NAMES[cause], EXCLUSION_COLOURS[cause], area, True))
    return entries


def write_heatmap(path: Path, store: Predictions, summary: Summary, layers: Layers) -> None:
    # On grey tissue, so that pink and purple do not shift the classes' colours.
    picture = layers.tissue.convert("L").convert("RGBA")
    picture = Image.blend(
        picture, Image.alpha_composite(picture, layers.classes.convert("RGBA")), OPACITY
    )
    for layer in (layers.excluded, layers.support):
        picture.alpha_composite(layer.convert("RGBA"))
    entries = legend(store, summary)
    page = Image.new(
        "RGB",
        (picture.width + LEGEND_PX, max(picture.height + 40, 230 + 28 * len(entries))),
        "white",
    )
    page.paste(picture)
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(18)
    left, top = picture.width + 20, 100
    draw.text((left, 14), path.stem[:30], "black", font)
    draw.text((left, 46), summary.category or summary.status, "black", ImageFont.load_default(30))
    for name, colour, area, hatched in entries:
        for offset in range(0, 20, 6) if hatched else range(19):
            draw.rectangle((left + offset, top, left + offset + 1, top + 19), colour)
        draw.text((left + 30, top), f"{name}: {area:.2f} sq mm", "black", font)
        top += 28
    if summary.call and not summary.call.support.all():
        draw.rectangle((left, top, left + 19, top + 19), outline="black", width=3)
        draw.text((left + 30, top), "what the call rests on", "black", font)
    draw.text((left, top + 50), "For research, not diagnosis.", "#555555", font)
    bar = round(layers.bar_share * picture.width)
    draw.rectangle((10, picture.height + 16, 10 + bar, picture.height + 22), "black")
    draw.text((20 + bar, picture.height + 8), f"{layers.bar_mm:g} mm", "black", font)
    with atomic_write(path) as partial:
        page.save(partial, "PNG", compress_level=3)


def write_no_heatmap(path: Path, summary: Summary) -> None:
    """A slide that was not read has a picture too, which says why it shows no tissue."""
    lines = [path.stem[:60], summary.status, "", *textwrap.wrap(summary.reason, 70)]
    page = Image.new("RGB", (720, 40 + 26 * len(lines)), "white")
    ImageDraw.Draw(page).text((20, 20), "\n".join(lines), "black", ImageFont.load_default(18))
    with atomic_write(path) as partial:
        page.save(partial, "PNG")
