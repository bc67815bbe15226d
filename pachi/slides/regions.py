"""Regions drawn in QuPath (GeoJSON), ASAP or Aperio ImageScope (XML)."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from defusedxml import ElementTree
from shapely.affinity import scale, translate
from shapely.errors import ShapelyError
from shapely.geometry import shape

from pachi._plumbing.pixels import Array
from pachi.errors import SlideError
from pachi.slides.grid import Grid

MAX_REGION_BYTES = 256 * 2**20
MAX_VERTICES = 2_000_000
MAX_COORDINATE = 1e9
_LEAVE_OUT = ("ignore", "ignore*", "exclude", "exclusion", "hole", "holes")
_APERIO_ELLIPSE, _APERIO_LINES = "2", ("3", "4", "5")

Drawn = tuple[str, Any]  # A label, and a shapely geometry.


def _qupath(document: Any, origin: tuple[int, int]) -> Iterator[Drawn]:
    features = document.get("features", [document]) if isinstance(document, dict) else document
    for feature in features:
        properties = feature.get("properties") or {}
        kind = properties.get("objectType") or properties.get("object_type") or feature.get("id")
        if str(kind).removeprefix("Path").removesuffix("Object").lower() in (
            "cell",
            "detection",
            "tile",
        ):
            continue
        label = properties.get("classification") or properties.get("name") or ""
        label = label.get("name", "") if isinstance(label, dict) else label
        if geometry := feature.get("geometry", feature):
            # QuPath counts from the corner of the scanned area.
            yield str(label), translate(shape(geometry), *origin)


def _points(vertices: list[Any]) -> list[tuple[float, ...]]:
    # ASAP writes the decimal mark of the computer's locale.
    return [tuple(float(v.attrib[axis].replace(",", ".")) for axis in "XY") for v in vertices]


def _asap(root: Any) -> Iterator[Drawn]:
    for annotation in root.iter("Annotation"):
        vertices = sorted(annotation.iter("Coordinate"), key=lambda v: int(v.get("Order", 0)))
        if annotation.get("Type") not in ("Dot", "PointSet", "Measurement") and len(vertices) > 2:
            group = annotation.get("PartOfGroup", "None")
            yield "" if group == "None" else group, shapely.Polygon(_points(vertices))


def _aperio(root: Any) -> Iterator[Drawn]:
    for layer in root.iter("Annotation"):
        drawn, holes = [], []
        for region in layer.iter("Region"):
            points = _points(list(region.iter("Vertex")))
            if region.get("Type") == _APERIO_ELLIPSE and len(points) == 2:
                centre, radii = np.mean(points, axis=0), np.ptp(points, axis=0) / 2
                outline = scale(shapely.Point(centre).buffer(1), *radii)
            elif region.get("Type") not in _APERIO_LINES and len(points) > 2:
                outline = shapely.Polygon(points)
            else:
                continue
            values = [a.get("Value") or a.get("Name") for a in region.iterfind("*/Attribute")]
            names = [a.get("Name") for a in layer.iterfind("Attributes/Attribute")]
            label = next(filter(None, [region.get("Text"), *values, layer.get("Name"), *names]), "")
            if region.get("NegativeROA") == "1":
                holes.append(outline)
            else:
                drawn.append((label, outline))
        # A negative region is a hole in its own layer alone.
        cut = _union(holes)
        yield from ((label, _union([outline]) - cut) for label, outline in drawn)


def _union(geometries: list[Any]) -> Any:
    """The area that the geometries enclose, with freehand loops and overlaps mended."""
    points = shapely.get_coordinates(geometries)
    if len(points) > MAX_VERTICES:
        raise ValueError(f"it has more than {MAX_VERTICES:,} vertices")
    if not (np.abs(points) < MAX_COORDINATE).all():
        raise ValueError("a coordinate is not a number of pixels")
    mended = shapely.make_valid(geometries, method="structure", keep_collapsed=False)
    parts = shapely.get_parts(shapely.get_parts(mended))
    return shapely.union_all([part for part in parts if part.area])


def _unread(format: str, remedy: str) -> SlideError:
    return SlideError(f"has a region file in {format} format, which pachi does not read. {remedy}")


def read_regions(path: Path, origin: tuple[int, int] = (0, 0)) -> dict[str, Any]:
    """The area under each label, in level-0 pixels. ``origin`` is the slide's bounds offset."""
    try:
        if path.stat().st_size > MAX_REGION_BYTES:
            raise ValueError(f"it is larger than {MAX_REGION_BYTES >> 20} MB")
        content = path.read_bytes()
        if max(content.count(mark) for mark in (b"[", b"<Vertex ", b"<Coordinate ")) > MAX_VERTICES:
            raise ValueError(f"it has more than {MAX_VERTICES:,} vertices")
        if path.suffix.lower() == ".qpdata":
            raise _unread("QuPath's own", "In QuPath, choose File > Export objects as GeoJSON.")
        if path.suffix.lower() in (".xml", ".annotations", ".ndpa"):
            root = ElementTree.fromstring(content)
            if root.find(".//Region/Vertices/V") is not None:
                raise _unread("HALO XML", "Export the annotations from HALO as GeoJSON.")
            if root.find("ndpviewstate") is not None:
                raise _unread("Hamamatsu NDPA", "Draw the regions in QuPath, and export GeoJSON.")
            drawn = _asap(root) if root.tag == "ASAP_Annotations" else _aperio(root)
        else:
            drawn = _qupath(json.loads(content), origin)
        by_label = defaultdict(list)
        with np.errstate(invalid="ignore"):
            for label, geometry in drawn:
                by_label["ignore" if label.casefold() in _LEAVE_OUT else label].append(geometry)
        left_out = _union(by_label.pop("ignore", []))
        areas = {label: _union(geometries) - left_out for label, geometries in by_label.items()}
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        SyntaxError,
        RecursionError,
        OverflowError,
        ShapelyError,
    ) as error:
        cause = error.strerror if isinstance(error, OSError) else error  # Less the file's name.
        raise SlideError(
            f"has a region file that cannot be read ({cause}). Export it as QuPath GeoJSON, "
            "ASAP XML or Aperio XML."
        ) from error
    if not (areas := {label: area for label, area in areas.items() if area.area}):
        raise SlideError("has a region file that outlines no area. Draw a polygon.")
    return areas


def tiles_within(areas: list[Any], grid: Grid) -> Array:
    """For each tile of the grid, whether at least half of it lies in the areas."""
    area = shapely.union_all(areas)
    shapely.prepare(area)
    across = 4
    xs = grid.x + (np.arange(grid.columns * across) + 0.5) * grid.step_x / across
    ys = grid.y + (np.arange(grid.rows * across) + 0.5) * grid.step_y / across
    inside = shapely.contains_xy(area, xs[None], ys[:, None])
    return np.asarray(inside.reshape(grid.rows, across, -1, across).mean(axis=(1, 3)) >= 0.5)
