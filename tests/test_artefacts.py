"""Tissue and ink on real pictures. Those of whole slides are at about the mask's scale."""

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from support import DATA, needs_data, run
from synthetic import surveyed

from pachi.errors import NotJudged
from pachi.slides.glass import find_lighting
from pachi.slides.ink import find_ink
from pachi.slides.pyramid import write_pyramid
from pachi.slides.quality import Tile
from pachi.slides.stain_checks import check_stain
from pachi.slides.tissue import INK, TISSUE, find_tissue
from pachi.store.predictions import Predictions

pytestmark = needs_data
SCANS = ["appendix", "breast-lobular", "fat-necrosis", "granulation", "liver", "lymph-nodes"]
SCANS += ["pancreas-carcinoma", "scar", "skin"]


def picture(name):
    return np.asarray(Image.open(DATA / "artefacts" / f"{name}.png").convert("RGB"))


def mask_of(rgb):
    glass = find_lighting(rgb, 1, 1).white
    check_stain(rgb, glass)
    return np.where(find_ink(rgb, glass), INK, find_tissue(rgb, glass) * TISSUE)


def plainly_stained(rgb):
    """Pink or purple, by a rule that owes nothing to the one under test."""
    hue, saturation, _ = np.moveaxis(np.asarray(Image.fromarray(rgb).convert("HSV")), -1, 0)
    return (saturation > 20) & (hue > 165) & (hue < 242)


@pytest.mark.parametrize("name", ["pen_green", "pen_red"])
def test_pen_is_excluded_and_the_tissue_beside_it_is_kept(name):
    rgb, pen = picture(name), picture(f"{name}_mask")[..., 0] > 0
    mask = mask_of(rgb)
    excluded, lost = (mask[pen] == INK).mean(), (mask[plainly_stained(rgb) & ~pen] != TISSUE).mean()
    print(f"{name}: {excluded:.1%} of pen excluded, {lost:.1%} of tissue lost")
    assert excluded >= 0.9
    assert lost <= 0.05


def test_black_pen_over_tissue_is_found_in_a_thumbnail():
    """The rings and the clean tissue are model-labelled, by their brightness."""
    rgb = picture("black-pen-over-tissue")
    middle = np.s_[150:410, 110:420]
    smooth = ndimage.median_filter(rgb[..., 0], 3)[middle]
    rings = smooth < 110
    clean = (smooth > 140) & ~ndimage.binary_dilation(smooth < 125, iterations=2)
    clean &= plainly_stained(rgb)[middle]
    mask = mask_of(rgb)[middle]
    found, lost = (mask[rings] == INK).mean(), (mask[clean] != TISSUE).mean()
    print(f"black pen: {found:.1%} of pen excluded, {lost:.1%} of tissue lost")
    assert found >= 0.9
    assert lost <= 0.03


@pytest.mark.parametrize("name", SCANS)
def test_a_scan_has_no_ink_and_all_its_tissue_is_accounted_for(name):
    _, survey = surveyed(DATA / "scans" / f"{name}.tif", 1.1)
    mask = (survey.mask == TISSUE).mean() * survey.tiles.size
    assert not (survey.mask == INK).any()
    assert survey.coverage[survey.tiles != Tile.GLASS].sum() == pytest.approx(mask, rel=0.001)
    assert survey.coverage[np.isin(survey.tiles, (Tile.USED, Tile.FAT))].sum() > 0.97 * mask


def test_a_real_fold_is_excluded_and_the_dense_tissue_around_it_is_kept():
    """The fold's place is model-labelled."""
    _, survey = surveyed(DATA / "validation/folds.svs", 1.1)
    folded = survey.tiles == Tile.FOLD
    assert folded[3:7, 7:9].any(axis=1).all()
    assert folded.sum() == folded[3:7, 7:9].sum()


@pytest.mark.parametrize("name", ["is099", "is092", "is075"])
def test_a_dark_band_of_carcinoma_in_situ_is_not_a_fold(tmp_path, name):
    pixels = np.asarray(Image.open(DATA / f"bach/Photos/InSitu/{name}.jpg"))
    # Mirrored through its middle, a duct's lining is a solid band with stroma on both sides.
    for rows in (pixels, np.vstack([pixels[:380], pixels[379::-1]])):
        _, survey = surveyed(
            write_pyramid(tmp_path / "a.svs", np.hstack([rows, rows[:, ::-1]]), 0.84), 1.1
        )
        assert not (survey.tiles == Tile.FOLD).any()


def test_a_pas_stain_is_not_judged():
    with pytest.raises(NotJudged, match="PAS"):
        surveyed(DATA / "scans/liver-pas.tif", 1.1)


def test_deeply_stained_carcinoma_is_not_ink(tmp_path):
    for name in ("469387_0", "496639_2"):
        pixels = np.asarray(Image.open(DATA / "bcnb" / f"{name}.jpg"))
        _, survey = surveyed(write_pyramid(tmp_path / "a.svs", pixels, 0.92), 1.1)
        assert not (survey.mask == INK).any()


def test_the_faint_slide_keeps_its_tissue():
    rgb = picture("21-rgb")
    assert (mask_of(rgb)[plainly_stained(rgb)] == TISSUE).mean() > 0.98


@pytest.mark.parametrize("mpp", [0.5, 1.3, 2])
def test_tiles_without_tissue_yield_none(job, mpp):
    for name in ("no-tissue-green-pen", "no-tissue-red-pen", "no-tissue-line"):
        write_pyramid(job["slides"] / f"{name}.svs", picture(name), mpp)
    assert [(row["status"], row["tiles"]) for row in run(**job).values()] == [
        ("no_tissue", "0")
    ] * 3


def test_label_and_macro_images_are_never_copied(job):
    (job["slides"] / "a.svs").symlink_to(DATA / "slides/CMU-1-Small-Region.svs")
    run(**job)
    store = Predictions(job["results"] / "stores/a.zarr")
    pictures = {name for name, array in store.group.arrays() if array.shape[-1] == 3}
    assert pictures == {"overview", "stain_example", "top_tiles", "focus_tiles"}
    assert store["overview"].shape[:2] == (64 * store.grid.rows, 64 * store.grid.columns)
    assert "ScanScope" not in (job["results"] / "stores/a.zarr/zarr.json").read_text()


def test_scanners_odd_files_fail_with_their_causes(job):
    expected = {
        "boxes.tiff": "implausible pixel size of 352.8",
        "unopenable.tiff": "cannot be opened",
        "unreadable.svs": "unreadable",
        "camelyon_jpeg_dicom": "too coarse",
    }
    for name in (*expected, "boxes_dicom"):
        (job["slides"] / name).symlink_to(DATA / "slides" / name)
    rows = run(**job)
    assert len(rows) == 5
    assert rows["boxes_dicom"]["format"] == "dicom"
    for name, reason in expected.items():
        assert reason in rows[name.partition(".")[0]]["reason"]
