"""The default model's answers, which change only when it is retrained or tiles do."""

import numpy as np
import pytest
from support import DATA, needs_data, read_csv, run
from synthetic import GLASS

from pachi._plumbing.pixels import sample_picture
from pachi.slides.pyramid import write_pyramid

PINNED = [
    [0.048, 0.043, 0.068, 0.841],
    [0.058, 0.051, 0.077, 0.814],
    [0.083, 0.067, 0.089, 0.761],
    [0.053, 0.04, 0.044, 0.862],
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
def test_the_real_biopsy_is_invasive_and_its_first_focus_is_on_the_tumour(tmp_path):
    (row,) = run(slides=DATA / "scans/breast-lobular.tif", results=tmp_path, device="cpu").values()
    assert row["category"] == "invasive"
    first = read_csv(tmp_path / "foci.csv")[0]
    assert first["category"] == "invasive"
    assert (int(first["x"]), int(first["y"])) == (
        pytest.approx(7200, abs=900),
        pytest.approx(2125, abs=475),
    )
