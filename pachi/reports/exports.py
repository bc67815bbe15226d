"""A slide's predictions in other tools' formats."""

import json
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import shapely
import zarr
from PIL import ImageColor
from shapely.affinity import translate
from shapely.geometry import mapping

from pachi._plumbing.colours import class_colours
from pachi._plumbing.files import atomic_write, write_text
from pachi._plumbing.pixels import Array, import_tiatoolbox
from pachi.models.description import CATEGORY
from pachi.reports.outlines import tile_boxes
from pachi.reports.places import CONFIRMED, OPEN, PLACE_COLOURS, Place
from pachi.reports.summary import Summary
from pachi.store.predictions import Predictions


def _boxes(store: Predictions, origin: tuple[int, int]) -> Array:
    return np.asarray(shapely.transform(tile_boxes(store), lambda points: points - origin))


def _measurements(store: Predictions, probabilities: Array) -> dict[str, float]:
    names = (f"prob_{name}" for name in store.model.classes)
    return dict(zip(names, probabilities.astype(float).round(4).tolist(), strict=True))


def _qupath_features(store: Predictions, leading: Array) -> list[dict[str, Any]]:
    classes = store.model.tasks[CATEGORY].classes
    colours = class_colours(classes)
    boxes = _boxes(store, (store.grid.x, store.grid.y))  # QuPath counts from the scanned area.

    def feature(kind: str, outline: str, tiles: Array) -> dict[str, Any]:
        name = classes[leading[tiles[0]]]
        measurements = _measurements(store, store["probabilities"][tiles].mean(axis=0))
        measurements["tissue_mm2"] = round(float(store.areas_mm2[tiles].sum()), 4)
        if store.model.pooling:
            measurements["attention"] = round(float(store["attention"][tiles].sum()), 6)
        classification = {"name": name, "color": ImageColor.getrgb(colours[name])}
        properties = {
            "objectType": kind,
            "classification": classification,
            "measurements": measurements,
        }
        return {"type": "Feature", "geometry": json.loads(outline), "properties": properties}

    features = []
    centres = shapely.STRtree(shapely.centroid(boxes))
    for number in np.unique(leading):
        for region in shapely.get_parts(shapely.union_all(boxes[leading == number])):
            outline = shapely.to_geojson(shapely.simplify(region, 0))
            features.append(
                feature("annotation", outline, np.sort(centres.query(region, "contains")))
            )
    outlines = enumerate(shapely.to_geojson(boxes))
    return features + [feature("tile", outline, np.array([n])) for n, outline in outlines]


def _focus_feature(place: Place, origin: tuple[int, int]) -> dict[str, Any]:
    """One that no longer counts as tumour is of another class, so that `focus` selects the rest."""
    row, kind = place.row, "focus" if place.state in (OPEN, CONFIRMED) else place.state
    measured = ("focus", "score", "area_mm2", "diameter_mm")
    return {
        "type": "Feature",
        "geometry": mapping(
            shapely.set_precision(translate(place.outline, *np.negative(origin)), 1)
        ),
        "properties": {
            "objectType": "annotation",
            "name": f"Focus {place.number}: {place.answer or row['category'] or 'a note'}",
            "classification": {
                "name": kind,
                "color": ImageColor.getrgb(PLACE_COLOURS[place.state]),
            },
            "measurements": {name: row[name] for name in measured if row[name] is not None},
            "metadata": {name: row[name] for name in ("review", "review_note", "found_by")},
        },
    }


def write_qupath(path: Path, store: Predictions, summary: Summary) -> None:
    """Foci and merged regions as annotations, followed by every tile."""
    origin = (store.grid.x, store.grid.y) if "grid" in store.attributes else (0, 0)
    features = [_focus_feature(place, origin) for place in summary.places]
    features += _qupath_features(store, summary.leading) if len(store) else []
    collection = {"type": "FeatureCollection", **summary.decision.cells, "features": features}
    write_text(path, json.dumps(collection, separators=(",", ":")))


def write_ome_zarr(path: Path, store: Predictions, _: Summary) -> None:
    """OME-NGFF 0.4: a channel a class, a pixel a tile, and NaN where there is none."""
    grid, classes = store.grid, store.model.classes
    maps = np.full((len(classes), grid.rows, grid.columns), np.nan, np.float32)
    maps[:, *store.places.T] = store["probabilities"].T
    scale = [1, grid.step_y * grid.mpp_y, grid.step_x * grid.mpp_x]
    centre = [0, grid.y * grid.mpp_y + scale[1] / 2, grid.x * grid.mpp_x + scale[2] / 2]
    steps = [{"type": "scale", "scale": scale}, {"type": "translation", "translation": centre}]
    space = [{"name": axis, "type": "space", "unit": "micrometer"} for axis in "yx"]
    colours = class_colours(store.model.tasks[CATEGORY].classes)
    pyramid = {
        "version": "0.4",
        "name": store.attributes["slide"],
        "axes": [{"name": "c", "type": "channel"}, *space],
        "datasets": [{"path": "0", "coordinateTransformations": steps}],
    }
    channels = [
        {
            "label": name,
            "color": colours.get(name, "#FFFFFF")[1:],
            "active": name in colours,
            "window": {"min": 0, "max": 1, "start": 0, "end": 1},
        }
        for name in classes
    ]
    with atomic_write(path) as partial:
        attributes = {"multiscales": [pyramid], "omero": {"version": "0.4", "channels": channels}}
        zarr.create_group(partial, zarr_format=2, attributes=attributes).create_array(
            "0", data=maps, fill_value=np.nan, chunk_key_encoding={"name": "v2", "separator": "/"}
        )


def write_annotation_store(path: Path, store: Predictions, summary: Summary) -> None:
    storage = import_tiatoolbox("annotation.storage", "The tiatoolbox export")
    base: Any = storage.SQLiteStore

    class Store(base):
        """tiatoolbox's own check needs SQLite extensions, which many builds of Python lack."""

        @staticmethod
        def compile_options() -> list[str]:
            with closing(sqlite3.connect(":memory:")) as connection:
                return [option for (option,) in connection.execute("pragma compile_options")]

    classes = store.model.tasks[CATEGORY].classes
    database = Store()
    database.append_many(
        [
            storage.Annotation(box, {"type": classes[number], **_measurements(store, row)})
            for box, number, row in zip(
                tile_boxes(store), summary.leading, store["probabilities"], strict=True
            )
        ],
        keys=[str(number) for number in range(len(store))],
    )
    database.commit()
    with atomic_write(path) as partial:
        database.dump(str(partial))
    database.close()


def write_features(path: Path, store: Predictions, _: Summary) -> None:
    from pachi.store.embeddings import new_embeddings

    features, name = store["features"], store.attributes["slide"]
    about = name, store["coords"], features.shape[1], store.grid, store.model
    with new_embeddings(path, *about) as dataset:
        dataset[:] = features


EXPORTERS: dict[str, Callable[[Path, Predictions, Summary], None]] = {
    "ome-zarr": write_ome_zarr,
    "tiatoolbox": write_annotation_store,
    "features": write_features,
}
