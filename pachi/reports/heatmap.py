"""The pictures of a slide: class and exclusion layers, and the heatmap that joins them."""

import math
import textwrap
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from PIL import Image, ImageColor, ImageDraw, ImageFont

from pachi._plumbing.colours import ATTENTION_COLOURS, class_colours
from pachi._plumbing.files import atomic_write
from pachi._plumbing.pixels import Array, resample
from pachi.aggregate.attention import BAND_NAMES, attention_bands
from pachi.aggregate.decision import REVIEWER
from pachi.aggregate.foci import SHOWN_FOCI
from pachi.models.description import CATEGORY
from pachi.reports.exclusions import EXCLUSION_COLOURS, EXCLUSION_NAMES, excluded_column
from pachi.reports.html import words
from pachi.reports.places import CONFIRMED, OPEN, PLACE_COLOURS, Place
from pachi.reports.summary import Summary
from pachi.slides.quality import EXCLUDED, Tile
from pachi.store.predictions import Predictions

PICTURE_PX = 1400
OPACITY = 0.6
LEGEND_PX = 330
_LINE_PX = {OPEN: 4, CONFIRMED: 8}  # Any other outline is thin, so colour alone need not tell them.


@dataclass(frozen=True)
class Layers:
    """Pictures of one size. All but the tissue are transparent where they say nothing."""

    tissue: Image.Image
    classes: Image.Image
    foci: Image.Image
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


def _draw_foci(store: Predictions, places: list[Place], size: tuple[int, int]) -> Image.Image:
    grid, picture = store.grid, Image.new("RGBA", size)
    scale = np.divide(size, (grid.columns * grid.step_x, grid.rows * grid.step_y))
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(22)
    for place in reversed(places):
        colour = PLACE_COLOURS[place.state]
        for ring in shapely.get_rings(shapely.get_parts(place.outline)):
            points = (shapely.get_coordinates(ring) - (grid.x, grid.y)) * scale
            draw.line(points.ravel().tolist(), colour, _LINE_PX.get(place.state, 2), "curve")
        if place.number <= SHOWN_FOCI or not place.focus:
            x, y = shapely.get_coordinates(place.outline).T
            top = (np.array([x[y.argmin()], y.min()]) - (grid.x, grid.y)) * scale
            where = tuple(np.clip(top - (0, 14), 14, np.subtract(size, 14)))
            draw.text(
                where, str(place.number), colour, font, "mm", stroke_width=3, stroke_fill="white"
            )
    return picture


def _painting(store: Predictions, summary: Summary) -> tuple[Array, dict[str, str]]:
    """Each tile's entry in a legend, and the entries' colours: its class, or its attention."""
    if store.model.pooling:
        bands = attention_bands(store["attention"]) if len(store) else np.zeros(0, int)
        return bands, dict(zip(BAND_NAMES, ATTENTION_COLOURS, strict=True))
    return summary.leading, class_colours(store.model.tasks[CATEGORY].classes)


def draw_layers(store: Predictions, summary: Summary) -> Layers:
    grid = store.grid
    scale = min(PICTURE_PX / max(grid.columns, grid.rows), 128)
    size = max(1, round(grid.columns * scale)), max(1, round(grid.rows * scale))
    leading = np.zeros((grid.rows, grid.columns), np.uint8)
    entries, colours = _painting(store, summary)
    if summary.call:
        leading[tuple(store.places.T)] = entries + 1
    # Excluded tiles are hatched, so that colour alone need not tell them from classes.
    hatch = np.add.outer(np.arange(size[1]), np.arange(size[0])) % 8 < 3
    excluded = (_spread(store["tile_status"], size).clip(Tile.USED) - Tile.USED) * hatch
    width_mm = grid.columns * grid.step_x * grid.mpp_x / 1000
    decade = 10 ** math.floor(math.log10(width_mm / 4))
    bar_mm = max(n * decade for n in (1, 2, 5) if n * decade <= width_mm / 3.99)
    return Layers(
        Image.fromarray(resample(store["overview"], size)),
        _painted(_spread(leading, size), list(colours.values())),
        _draw_foci(store, summary.places, size),
        _painted(excluded, [EXCLUSION_COLOURS[cause] for cause in EXCLUDED]),
        bar_mm,
        bar_mm / width_mm,
    )


def legend(store: Predictions, summary: Summary) -> list[tuple[str, str, float, bool]]:
    """Each entry's name, colour and area, and whether it is an exclusion."""
    painted, colours = _painting(store, summary)
    areas = np.bincount(painted, store.areas_mm2 if len(store) else None, len(colours))
    entries = [(*entry, float(a), False) for entry, a in zip(colours.items(), areas, strict=True)]
    for cause in EXCLUDED:
        if area := summary.figures[excluded_column(cause)]:
            entries.append((EXCLUSION_NAMES[cause], EXCLUSION_COLOURS[cause], area, True))
    return entries


def flattened(layers: Layers) -> Image.Image:
    """On grey tissue, so that pink and purple do not shift the classes' colours."""
    picture = layers.tissue.convert("L").convert("RGBA")
    picture = Image.blend(
        picture, Image.alpha_composite(picture, layers.classes.convert("RGBA")), OPACITY
    )
    for layer in (layers.excluded, layers.foci):
        picture.alpha_composite(layer.convert("RGBA"))
    return picture


def _headline(summary: Summary) -> tuple[str, str]:
    called = words(summary.category or summary.status)
    if summary.decision.by == REVIEWER:
        return words(summary.decision.category), f"by review; the model: {called}"
    return called, "by the model"


def write_heatmap(path: Path, store: Predictions, summary: Summary, layers: Layers) -> None:
    picture, entries = flattened(layers), legend(store, summary)
    page = Image.new(
        "RGB",
        (picture.width + LEGEND_PX, max(picture.height + 40, 360 + 28 * len(entries))),
        "white",
    )
    page.paste(picture)
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(18)
    left, top = picture.width + 20, 120
    draw.text((left, 14), path.stem[:30], "black", font)
    for line, (at, size) in zip(_headline(summary), ((46, 30), (84, 18)), strict=True):
        draw.text((left, at), line, "black", ImageFont.load_default(size))
    for name, colour, area, hatched in entries:
        for offset in range(0, 20, 6) if hatched else range(19):
            draw.rectangle((left + offset, top, left + offset + 1, top + 19), colour)
        draw.text((left + 30, top), f"{words(name)}: {area:.2f} sq mm", "black", font)
        top += 28
    for state, count in Counter(place.state for place in summary.places).items():
        outline = PLACE_COLOURS[state], min(5, _LINE_PX.get(state, 1))
        draw.rectangle((left, top, left + 19, top + 19), None, *outline)
        draw.text((left + 30, top), f"{words(state)} foci: {count}", "black", font)
        top += 28
    if summary.decision.by == REVIEWER and (area := summary.decision.tumour_mm2 or 0):
        draw.text((left, top), f"tumour after review: {area:.2f} sq mm", "black", font)
        top += 28
    draw.text((left, top + 22), "For research, not diagnosis.", "#555555", font)
    bar = round(layers.bar_share * picture.width)
    draw.rectangle((10, picture.height + 16, 10 + bar, picture.height + 22), "black")
    draw.text((20 + bar, picture.height + 8), f"{layers.bar_mm:g} mm", "black", font)
    with atomic_write(path) as partial:
        page.save(partial, "PNG", compress_level=3)


def write_no_heatmap(path: Path, summary: Summary) -> None:
    """A slide that was not read has a picture too, which says why it shows no tissue."""
    lines = [path.stem[:60], ", ".join(_headline(summary)), "", *textwrap.wrap(summary.reason, 70)]
    page = Image.new("RGB", (720, 40 + 26 * len(lines)), "white")
    ImageDraw.Draw(page).text((20, 20), "\n".join(lines), "black", ImageFont.load_default(18))
    with atomic_write(path) as partial:
        page.save(partial, "PNG")
