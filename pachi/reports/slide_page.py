"""A slide's page: the call, and the tissue behind it."""

import base64
import gzip
import os
from pathlib import Path
from string import ascii_lowercase, ascii_uppercase
from typing import Any

import numpy as np
from PIL import Image

from pachi._plumbing.pixels import Array, resample
from pachi._plumbing.sizes import TILE_PX
from pachi.aggregate.foci import SHOWN_FOCI
from pachi.models.rules import Rule
from pachi.reports.heatmap import Layers, draw_layers, flattened, legend
from pachi.reports.html import write_page
from pachi.reports.places import PLACE_COLOURS
from pachi.reports.summary import Summary
from pachi.store.predictions import Predictions

SHOWN_TILES = 4
_MPP_SOURCES = {"file": "the slide's file", "sheet": "the sheet", "setting": "the mpp setting"}
_DOWNLOADS = {
    "report": "Figures by class (CSV)",
    "tiles": "Every tile's probabilities (CSV)",
    "heatmap": "Heatmap (PNG)",
    "qupath": "Foci, regions and tiles for QuPath (GeoJSON)",
    "ome-zarr": "Probability maps (OME-Zarr)",
    "tiatoolbox": "Annotation store (tiatoolbox)",
    "features": "Features (HDF5)",
}
# From disk, a browser would show the one as text, and save the other under the tiles' file name.
_CARRIED = ("qupath", "report")


def _spotlight(tile: Array, evidence: Array) -> Image.Image:
    """The tile, dimmed where it adds least to the class."""
    level = ((evidence - evidence.min()) / max(np.ptp(evidence), 1e-9)).astype(np.float32)
    # The 4 x 4 places cover 8 x 8 cells of the feature map, of which the tile fills 7 x 7.
    light = np.asarray(Image.fromarray(level).resize((TILE_PX, TILE_PX), box=(0, 0, 3.5, 3.5)))
    return Image.fromarray((tile * (0.15 + 0.85 * light.clip(0, 1)[..., None])).astype(np.uint8))


def _on_map(store: Predictions, tile: int) -> dict[str, float]:
    """A tile's centre, in level-0 pixels and in percent of the map."""
    x, y = store.centre(tile)
    top, left = 100 * (store.places[tile] + 0.5) / (store.grid.rows, store.grid.columns)
    return {"x": x, "y": y, "left": round(left, 2), "top": round(top, 2)}


def _foci(store: Predictions, summary: Summary) -> list[dict[str, Any]]:
    """Each with its most probable tile that the store has kept, or else a coarse one."""
    kept: dict[int, Array] = {}
    for kind in ("top", "focus") if summary.foci else ():
        if f"{kind}_index" in store.group:
            kept.update(zip(store[f"{kind}_index"].tolist(), store[f"{kind}_tiles"], strict=True))
    shown = []
    for place, focus in zip(summary.places, summary.foci[:SHOWN_FOCI], strict=False):
        tile = next((n for n in focus.tiles.tolist() if n in kept), focus.tiles[0])
        if (rgb := kept.get(tile)) is None:
            px = len(store["overview"]) // store.grid.rows
            y, x = px * store.places[tile]
            rgb = resample(store["overview"][y : y + px, x : x + px], (TILE_PX, TILE_PX))
        seen = {"picture": Image.fromarray(rgb), "coarse": tile not in kept, "state": place.state}
        shown.append(place.row | seen | _on_map(store, tile))
    return shown


def _shown_tile(store: Predictions, kept: int, classes: list[int]) -> dict[str, Any]:
    """One of the store's top tiles. Only one that had a close look has evidence."""
    tile, rgb = store["top_index"][kept], store["top_tiles"][kept]
    evidence = store["top_evidence"][kept, classes].sum(axis=0)
    return {
        "picture": Image.fromarray(rgb),
        "evidence": _spotlight(rgb, evidence) if evidence.any() else None,
        "probability": store["probabilities"][tile, classes].sum(),
        **_on_map(store, tile),
    }


def _tile_groups(store: Predictions, summary: Summary, rule: Rule) -> list[dict[str, Any]]:
    """The called class's most probable tiles and, without a focus, the most suspicious ones."""
    if not (rule.tumour and summary.call):
        return []
    classes, index, letters = store.tiles.classes, store["top_index"], iter(ascii_lowercase)
    wanted = [] if summary.foci else [(rule.tumour, np.ones(len(index), bool))]
    if summary.category:
        leads = summary.leading[index] == classes.index(summary.category)
        wanted.append(([summary.category], summary.call.support[index] & leads))
    groups = []
    for names, fits in wanted:
        order = np.argsort(-store.tiles.probability_of(names)[index], kind="stable")
        numbers = [classes.index(name) for name in names]
        tiles = [
            _shown_tile(store, kept, numbers) | {"letter": next(letters)}
            for kept in order[fits[order]][:SHOWN_TILES]
        ]
        groups += [{"name": " or ".join(names), "tiles": tiles}] * bool(tiles)
    return groups


def _attended(store: Predictions, summary: Summary) -> dict[str, Any] | None:
    """The tiles that a slide-level model attended to most, and what it made of the slide."""
    if not (store.model.pooling and summary.call):
        return None
    tiles = [
        {
            "letter": letter,
            "picture": Image.fromarray(rgb),
            "attention": store["attention"][tile],
            **_on_map(store, tile),
        }
        for letter, tile, rgb in zip(
            ascii_uppercase, store["top_index"], store["top_tiles"], strict=False
        )
    ]
    return {"tiles": tiles, "tile_um": TILE_PX * (store.model.mpp or 0)}


def _subtype(store: Predictions, summary: Summary) -> dict[str, Any]:
    heatmap = summary.call and flattened(draw_layers(store, summary))
    return {
        "summary": summary,
        "model": store.model,
        "attended": _attended(store, summary),
        "map": heatmap and heatmap.convert("RGB"),
        "legend": [entry for entry in legend(store, summary) if not entry[3]] if heatmap else [],
    }


def _download(kind: str, file: Path, page: Path) -> dict[str, str]:
    packed = gzip.compress(file.read_bytes(), 3, mtime=0) if kind in _CARRIED else b""
    return {
        "title": _DOWNLOADS[kind],
        "place": os.path.relpath(file, page.parent.parent),
        "name": "" if file.is_dir() else f"{page.stem}-{kind}{file.suffix}",
        "packed": base64.b64encode(packed).decode(),
    }


def write_slide_page(
    path: Path,
    name: str,
    store: Predictions,
    summary: Summary,
    layers: Layers | None,
    rule: Rule,
    files: dict[str, Path],
    note: str,
    subtype: tuple[Predictions, Summary] | None,
) -> None:
    """``subtype`` is what a slide-level model made of the foci."""
    figures, call = summary.figures, summary.call
    record = {
        "Format": figures["format"],
        "Pixel size": figures["mpp"]
        and f"{figures['mpp']:g} µm, from {_MPP_SOURCES[figures['mpp_source']]}",
        "Thresholds": ", ".join(f"{n} {v:g}" for n, v in rule.thresholds.items() if v is not None),
        "Model": f"{figures['model']}, {figures['model_hash']}",
        "Engine": store.attributes.get("engine"),
        "pachi": figures["pachi_version"],
    }
    normalised = call and store.model.stain["method"] != "none"
    write_page(
        path,
        "slide.html",
        store.model,
        name=name,
        id=path.stem,
        note=note,
        summary=summary,
        figures=figures,
        rule=rule,
        layers=layers,
        legend=legend(store, summary) if layers else [],
        place_colours=PLACE_COLOURS,
        foci=_foci(store, summary),
        tile_groups=_tile_groups(store, summary, rule),
        attended=_attended(store, summary),
        subtype=subtype and _subtype(*subtype),
        tile_um=TILE_PX * (store.model.mpp or 0),
        stain=list(map(Image.fromarray, store["stain_example"])) if normalised else [],
        record=record,
        downloads=[_download(kind, file, path) for kind, file in files.items()],
    )
