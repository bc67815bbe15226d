"""A slide's page: the call, and the tissue behind it."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pachi._plumbing.pixels import Array
from pachi._plumbing.sizes import TILE_PX
from pachi.models.description import CATEGORY, CallRule
from pachi.reports.heatmap import NUMBERED_FOCI, Layers, legend
from pachi.reports.html import write_page
from pachi.reports.summary import Summary, focus_rows
from pachi.store.predictions import Predictions

SHOWN_TILES = 4
_MPP_SOURCES = {"file": "the slide's file", "sheet": "the sheet", "setting": "the mpp setting"}


def _spotlight(tile: Array, evidence: Array) -> Image.Image:
    """The tile, dimmed where it adds least to the class."""
    level = ((evidence - evidence.min()) / max(np.ptp(evidence), 1e-9)).astype(np.float32)
    # The 4 x 4 places cover 8 x 8 cells of the feature map, of which the tile fills 7 x 7.
    light = np.asarray(Image.fromarray(level).resize((TILE_PX, TILE_PX), box=(0, 0, 3.5, 3.5)))
    return Image.fromarray((tile * (0.15 + 0.85 * light.clip(0, 1)[..., None])).astype(np.uint8))


def _highest_scoring(store: Predictions, summary: Summary) -> dict[str, list[dict[str, Any]]]:
    """For the called class, and then for each more severe one that leads on any tile."""
    classes = store.model.tasks[CATEGORY].classes
    index = store["top_index"]
    probabilities = store.probabilities(CATEGORY)[index]
    first = classes.index(summary.category) if summary.category else 0
    shown = {}
    for number, name in list(enumerate(classes))[first:]:
        if name == summary.category or summary.classes[name]["tiles"]:
            best = np.argsort(-probabilities[:, number], kind="stable")
            shown[name] = [
                {
                    "picture": Image.fromarray(store["top_tiles"][n]),
                    "evidence": _spotlight(store["top_tiles"][n], store["top_evidence"][n, number]),
                    "probability": probabilities[n, number],
                    **dict(zip("xy", store["coords"][index[n]], strict=True)),
                }
                for n in best[: min(SHOWN_TILES, max(1, summary.classes[name]["tiles"]))]
            ]
    return shown


def write_slide_page(
    path: Path,
    name: str,
    store: Predictions,
    summary: Summary,
    layers: Layers | None,
    rule: CallRule,
    links: dict[str, str],
    note: str,
) -> None:
    attributes, figures, call = store.attributes, summary.figures, summary.call
    record = {
        "Format": figures["format"],
        "Pixel size": figures["mpp"]
        and f"{figures['mpp']:g} µm, from {_MPP_SOURCES[figures['mpp_source']]}",
        "Thresholds": ", ".join(f"{name} {value:g}" for name, value in rule.thresholds.items()),
        "Model": f"{store.model.name}, {store.model.hash}",
        "Engine": attributes.get("engine"),
        "pachi": figures["pachi_version"],
    }
    write_page(
        path,
        "slide.html",
        store.model,
        name=name,
        note=note,
        summary=summary,
        figures=figures,
        rule=rule,
        layers=layers,
        legend=legend(store, summary) if layers else [],
        support_tiles=call and int(call.support.sum()),
        support_mm2=call and store.areas_mm2[call.support].sum(),
        foci=focus_rows(store, summary.foci[:NUMBERED_FOCI]),
        highest_scoring=_highest_scoring(store, summary) if call else {},
        tile_um=TILE_PX * (store.model.mpp or 0),
        stain=list(map(Image.fromarray, store["stain_example"]))
        if call and store.model.stain["method"] != "none"
        else [],
        record=record,
        links=links,
    )
