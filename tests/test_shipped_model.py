"""The default model's answers, which change only when it is retrained or tiles do."""

from dataclasses import replace

import numpy as np
import pytest
from support import DATA, needs_data, read_csv, run
from synthetic import GLASS

from pachi._plumbing.pixels import sample_picture
from pachi.aggregate.callers import caller_of
from pachi.slides.pyramid import write_pyramid
from pachi.store.predictions import Predictions

PINNED = [
    [0.019, 0.011, 0.035, 0.935],
    [0.020, 0.010, 0.032, 0.938],
    [0.035, 0.021, 0.064, 0.881],
    [0.019, 0.007, 0.016, 0.958],
]


def test_its_output_on_a_fixed_slide(tmp_path):
    pixels = np.pad(sample_picture(), ((492, 492), (492, 492), (0, 0)), constant_values=GLASS)
    slide = write_pyramid(tmp_path / "a.tiff", pixels, 0.5, compression="zlib")
    run(slides=slide, results=tmp_path / "results", device="cpu", engine="torch")
    tiles = read_csv(tmp_path / "results/tiles/a.csv")
    names = ("normal", "benign", "in_situ", "invasive")
    found = [[float(tile[f"prob_{name}"]) for name in names] for tile in tiles]
    np.testing.assert_allclose(found, PINNED, atol=0.005)


@needs_data
def test_the_real_biopsy_is_not_cleared_and_its_first_focus_is_on_the_tumour(tmp_path):
    (row,) = run(slides=DATA / "scans/breast-lobular.tif", results=tmp_path, device="cpu").values()
    assert row["category"] not in ("normal", "benign")
    first = read_csv(tmp_path / "foci.csv")[0]
    assert first["category"] == "invasive"
    assert (int(first["x"]), int(first["y"])) == (
        pytest.approx(7200, abs=900),
        pytest.approx(2125, abs=475),
    )


@needs_data
def test_clear_tissue_repeated_to_a_resection_is_still_cleared(tmp_path):
    run(slides=DATA / "validation/nerve.svs", results=tmp_path, device="cpu")
    store = Predictions(tmp_path / "stores/nerve.zarr")
    tiles, step = store.tiles, np.ptp(store.places, axis=0) + 1
    repeated = replace(
        tiles,
        places=np.concatenate([tiles.places + step * n for n in np.ndindex(7, 7)]),
        areas_mm2=np.tile(tiles.areas_mm2, 49),
        probabilities=np.tile(tiles.probabilities, (49, 1)),
    )
    assert repeated.areas_mm2.sum() > 500
    calls = [caller_of(store.model.call).call(own).category for own in (tiles, repeated)]
    assert calls == ["normal", "normal"]
