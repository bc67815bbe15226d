"""A marked square, on a slide with a bounds offset, read back by other tools' readers."""

import json

import h5py
import jsonschema
import numpy as np
import pytest
import shapely
import synthetic
import zarr
from support import HAS_TIATOOLBOX, needs_tiatoolbox, read_csv, run
from synthetic import MPP, TILE

import pachi

OFFSET = np.array([1000, 700])
SQUARE = np.array([[4 * TILE, 2 * TILE], [6 * TILE, 4 * TILE]])  # From the scanned area's corner.
LEVEL0 = tuple((SQUARE + OFFSET).ravel())


@pytest.fixture(scope="module")
def results(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("exports")
    synthetic.write_leica(
        folder / "007.scn", synthetic.section("nnnnn", "nnnXX", "nnnXX"), MPP, OFFSET
    )
    run(
        **tiny,
        slides=folder / "007.scn",
        results=folder / "results",
        min_area_mm2=0.125,
        exports="ome-zarr,features" + ",tiatoolbox" * HAS_TIATOOLBOX,
    )
    return folder / "results"


def _extent(corners):
    return (*np.min(corners, axis=0), *np.max(corners, axis=0) + TILE)


def test_the_tile_table_and_the_h5_file_are_in_level_0_pixels(results):
    tiles = read_csv(results / "tiles/007.csv")
    corners = np.array([(int(row["minx"]), int(row["miny"])) for row in tiles])
    assert _extent(corners[[float(row["prob_invasive"]) > 0.5 for row in tiles]]) == LEVEL0
    with h5py.File(results / "exports/features/007.h5") as file:
        np.testing.assert_array_equal(file["coords"], corners)
        assert file["coords"].attrs["patch_size_level0"] == TILE
        features = file["features"][:]
    nearest = np.argsort(np.linalg.norm(features - features[-1], axis=1))[:4]
    assert _extent(corners[nearest]) == LEVEL0


def test_geojson_is_in_qupaths_frame_as_regions_and_tiles(results):
    text = (results / "qupath/007.geojson").read_text()
    drawn = zip(shapely.from_geojson(text).geoms, json.loads(text)["features"], strict=True)
    found = {"annotation": [], "tile": []}
    for geometry, feature in drawn:
        properties = feature["properties"]
        if properties["classification"] == {"name": "invasive", "color": [213, 94, 0]}:
            assert properties["measurements"]["prob_invasive"] > 0.5
            found[properties["objectType"]].append(geometry)
    assert (len(found["annotation"]), len(found["tile"])) == (1, 4)
    assert all(
        shapely.union_all(parts).equals(shapely.box(*SQUARE.ravel())) for parts in found.values()
    )


def test_every_feature_has_only_what_qupath_reads_in_the_types_that_it_needs(results):
    """As QuPath 0.4 and later parse an object, in their QuPathTypeAdapters."""
    colour = {
        "type": "array",
        "items": {"type": "integer", "maximum": 255},
        "minItems": 3,
        "maxItems": 3,
    }
    properties = {
        "objectType": {"enum": ["annotation", "tile"]},
        "name": {"type": "string"},
        "classification": {
            "properties": {"name": {"type": "string"}, "color": colour},
            "required": ["name"],
        },
        "measurements": {"type": "object", "additionalProperties": {"type": "number"}},
        "metadata": {"type": "object", "additionalProperties": {"type": "string"}},
    }
    schema = {"properties": properties, "required": ["objectType"], "additionalProperties": False}
    collection = json.loads(
        (results / "qupath/007.geojson").read_text(), parse_constant=pytest.fail
    )
    assert collection["type"] == "FeatureCollection"
    for feature in collection["features"]:
        jsonschema.validate(feature["properties"], schema)
        assert (feature["type"], feature["geometry"]["type"]) == ("Feature", "Polygon")
        assert shapely.geometry.shape(feature["geometry"]).is_valid


def test_the_focus_is_listed_measured_and_outlined(results):
    (focus,), (slide,) = read_csv(results / "foci.csv"), read_csv(results / "cohort.csv")
    assert list(focus) == [
        *("slide", "focus", "category", "score", "area_mm2", "diameter_mm", "x", "y"),
        *("review", "review_note", "found_by"),
    ]
    assert (focus["slide"], focus["focus"], focus["category"]) == ("007", "1", "invasive")
    assert shapely.box(*LEVEL0).contains(shapely.Point(int(focus["x"]), int(focus["y"])))
    assert float(focus["area_mm2"]) == pytest.approx(4 * (TILE * MPP / 1000) ** 2, rel=0.05)
    assert slide["tumour_mm2"] == focus["area_mm2"]
    tumour = float(slide["prob_in_situ"]) + float(slide["prob_invasive"])
    assert float(slide["tumour_score"]) == pytest.approx(tumour, abs=2e-4)
    assert float(slide["tumour_fraction"]) == pytest.approx(4 / 15, rel=0.05)
    assert slide["min_area_mm2"] == "0.125"  # The user's, and not the model's.
    drawn = json.loads((results / "qupath/007.geojson").read_text())["features"][0]
    assert drawn["properties"]["name"] == "Focus 1: invasive"
    outline, square = shapely.geometry.shape(drawn["geometry"]), shapely.box(*SQUARE.ravel())
    assert len(outline.exterior.coords) > 12
    assert (outline & square).area > 0.97 * square.area > 0.8 * outline.area


@needs_tiatoolbox
def test_the_annotation_store_opens_in_tiatoolbox(results, monkeypatch):
    from tiatoolbox.annotation.storage import SQLiteStore

    # Its check for these needs SQLite extensions, which many builds of Python lack.
    monkeypatch.setattr(SQLiteStore, "compile_options", lambda *_: ["ENABLE_JSON1", "ENABLE_RTREE"])
    store = SQLiteStore(results / "exports/tiatoolbox/007.db")
    marked = store.query(where="props['type'] == 'invasive'").values()
    assert len(store) == 15
    assert shapely.union_all([annotation.geometry for annotation in marked]).bounds == LEVEL0


def test_the_ome_zarr_places_the_square_in_microns(results):
    group = zarr.open_group(results / "exports/ome-zarr/007.ome.zarr", mode="r")
    scale, shift = group.attrs["multiscales"][0]["datasets"][0]["coordinateTransformations"]
    channel = [c["label"] for c in group.attrs["omero"]["channels"]].index("invasive")
    centres_um = (
        np.argwhere(group["0"][channel] > 0.5) * scale["scale"][1:] + shift["translation"][1:]
    )
    assert _extent(centres_um[:, ::-1] / MPP - TILE / 2) == pytest.approx(LEVEL0)
    assert np.isnan(group["0"][channel, 0, 0])


def test_results_open_as_pandas_and_dask_with_their_provenance(results):
    opened = pachi.open_results(results)
    assert opened.cohort[["slide", "tiles", "category"]].to_numpy().tolist() == [
        ["007", 15, "invasive"]
    ]
    assert opened.patients["slides"].sum() == 1
    assert opened.foci["area_mm2"].tolist() == opened.cohort["tumour_mm2"].tolist()
    slide = opened.slide("007")
    np.testing.assert_allclose(
        slide.arrays["probabilities"].compute(), slide.tiles.filter(like="prob_")
    )
    record = slide.provenance
    assert (record["format_version"], record["versions"]["pachi"]) == (1, pachi.__version__)
    assert record["fingerprint"] == opened.cohort["fingerprint"][0]
    assert record["inputs"]["model"] == opened.cohort["model_hash"][0]
    with pytest.raises(pachi.PachiError, match="no result for a slide named '7'"):
        opened.slide("7")
