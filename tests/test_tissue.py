"""Which tiles are classified, in what colours, and what becomes of the other tissue."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import synthetic
from PIL import Image, ImageDraw, ImageFilter
from support import run
from synthetic import GLASS, MPP, TILE, at_mpp, section, tissue

from pachi._plumbing.pixels import sample_picture
from pachi.errors import NotJudged, SlideError
from pachi.reports.exclusions import excluded_areas, unseen_mm2, why_not_cleared, without_tiles
from pachi.slides.pyramid import write_pyramid
from pachi.slides.quality import Tile, judge
from pachi.slides.tissue import INK, TISSUE

PICTURE = section("nnXX", "nnXX", "nnXX")


@pytest.fixture
def surveyed(tmp_path):
    return lambda pixels, mpp=MPP: synthetic.surveyed(
        write_pyramid(tmp_path / "a.svs", pixels, mpp)
    )


class Store(SimpleNamespace):
    """What ``exclusions`` reads of a store."""

    def __getitem__(self, name):
        return getattr(
            self, {"tile_status": "tiles", "tile_coverage": "coverage", "tissue_mask": "mask"}[name]
        )


def classified(survey):
    """In tiles."""
    return survey.coverage[survey.tiles == Tile.USED].sum()


def restained(pixels, change):
    density = change(-np.log(pixels.clip(1) / GLASS))
    return (GLASS * np.exp(-density)).round().clip(0, 255).astype("u1")


def blurred(pixels, radius=4):
    return np.asarray(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(radius)))


def pieces(boxes, columns=10, rows=6):
    pixels = np.full((rows * TILE, columns * TILE, 3), GLASS, np.uint8)
    for seed, (x, y, width, height) in enumerate(boxes):
        pixels[y : y + height, x : x + width] = tissue("invasive", seed, (width, height))
    return pixels


PIECES = {
    "a core that just overhangs two rows": [(100, 2 * TILE - 28, 2000, 2 * TILE + 56)],
    "crumbs on corners": [(2 * n * TILE - 96, 2 * TILE - 96, 192, 192) for n in range(1, 5)],
    "crumbs anywhere": [(100 + 410 * (n % 5), 170 + 93 * n, 192, 192) for n in range(10)],
}


@pytest.mark.parametrize("name", PIECES)
def test_edges_and_crumbs_are_classified_and_the_rest_is_accounted_for(surveyed, name):
    _, survey = surveyed(pieces(PIECES[name]))
    mask = (survey.mask == TISSUE).mean() * survey.tiles.size
    assert mask == pytest.approx(sum(w * h for *_, w, h in PIECES[name]) / TILE**2, rel=0.07)
    assert classified(survey) >= 0.97 * mask
    excluded = sum(excluded_areas(Store(**vars(survey))).values()) / survey.grid.tile_mm2
    assert classified(survey) + excluded == pytest.approx(mask)


def test_a_nest_of_cells_in_fat_is_classified_and_fat_alone_is_not():
    fat = Image.new("RGB", (TILE, TILE), (GLASS,) * 3)
    for y, x in np.ndindex(4, 4):
        ImageDraw.Draw(fat).circle((76 * x + 38 * (y % 2), 66 * y), 39, outline=(205, 120, 185))
    pixels, glass = np.array(fat), np.float32([GLASS] * 3)
    assert judge(pixels, glass) == Tile.FAT
    pixels[60:130, 60:130] = tissue("invasive", size=(70, 70))
    assert judge(pixels, glass) == Tile.USED


@pytest.mark.parametrize(
    ("pixels", "reason"),
    [
        (pieces([(300 * n, 300, 30, 30) for n in range(1, 7)]), "too small"),
        (restained(PICTURE, lambda density: 0.05 * density), "too pale"),
    ],
)
def test_tissue_too_small_or_too_pale_is_not_said_to_be_absent(tmp_path, pixels, reason):
    _, survey = synthetic.surveyed(
        write_pyramid(tmp_path / "a.tif", pixels, MPP, compression="zlib")
    )
    store = Store(**vars(survey))
    assert not classified(survey)
    status, text = without_tiles(store, excluded_areas(store))
    assert status == "no_call"
    assert reason in text


@pytest.mark.parametrize("strength", [0.3, 0.18])
def test_pale_sharp_tissue_is_not_blur(surveyed, strength):
    _, survey = surveyed(restained(PICTURE, lambda density: strength * density))
    assert classified(survey) == pytest.approx(12, rel=0.03)


@pytest.mark.parametrize(
    "tint", [(1, 0.95, 0.82), (0.85, 0.9, 1), (1, 0.93, 0.97), (0.9, 1, 0.9), (0.75,) * 3]
)
def test_tinted_uneven_noisy_glass_is_glass_and_its_tint_leaves_the_tiles(surveyed, tint):
    y, x = np.meshgrid(*(np.linspace(-1, 1, n) for n in PICTURE.shape[:2]), indexing="ij")
    light = np.float32(tint) * (1 - 0.06 * (x * x + y * y))[..., None]
    noise = np.random.default_rng(0).normal(0, 3, PICTURE.shape)
    reader, survey = surveyed((PICTURE * light + noise).clip(0, 255).astype("u1"))
    assert (survey.tiles == Tile.USED).sum() == 12
    assert survey.coverage.sum() == pytest.approx(12, rel=0.03)
    expected = PICTURE[TILE : 2 * TILE, TILE : 2 * TILE].mean(axis=(0, 1))
    np.testing.assert_allclose(reader.read(1, 1).mean(axis=(0, 1)), expected, atol=5)


PENS = {
    "black": (0.38, 0.26, 0.35),
    "light black": (0.5, 0.4, 0.48),
    "blue": (0.38, 0.54, 0.9),
    "red": (0.9, 0.25, 0.3),
}


@pytest.mark.parametrize("pen", PENS)
def test_pen_over_tissue_is_painted_out_and_the_tissue_beside_it_is_classified(surveyed, pen):
    pixels = section(*["nnnnXXXX"] * 3)
    stroke = np.zeros((*pixels.shape[:2], 1))
    stroke[TILE:-TILE, round(3.5 * TILE) : round(6.5 * TILE)] = 1
    reader, survey = surveyed((pixels * np.float32(PENS[pen]) ** stroke).astype("u1"))
    under = stroke[7::14, 7::14, 0] > 0
    assert (survey.mask[under] == INK).mean() > 0.97
    assert classified(survey) == pytest.approx(15, rel=0.03)
    assert np.ptp(reader.read(2, 3)[:, TILE // 2 :], axis=(0, 1)).max() == 0
    assert excluded_areas(Store(**vars(survey)))[Tile.INK] >= 9 * survey.grid.tile_mm2


@pytest.mark.parametrize(
    "colours", [{"nucleus": (45, 25, 70)}, {"nucleus": (185, 50, 70)}], ids=["lymphocytes", "blood"]
)
def test_packed_cells_of_the_colour_of_ink_are_tissue(surveyed, colours):
    pixels = section(*["nnnnn"] * 3)
    pixels[TILE : 3 * TILE, TILE : 3 * TILE] = tissue((3300, 3), size=(2 * TILE,) * 2, **colours)
    _, survey = surveyed(pixels)
    assert classified(survey) == pytest.approx(15, rel=0.02)


def test_blurred_dark_tissue_is_blur_and_not_ink(surveyed):
    assert (surveyed(blurred(section("XXX", "XXX"), 8))[1].tiles[1:3, 1:4] == Tile.BLUR).all()


@pytest.mark.parametrize("quality", [30, 50, 70, 90])
def test_compression_neither_hides_blur_nor_passes_for_it(tmp_path, quality):
    sharp, jpeg = at_mpp(sample_picture(), MPP, 0.5), {"compressionargs": {"level": quality}}
    sharp = np.pad(sharp, ((0, 2 * TILE), (0, 2 * TILE), (0, 0)), "symmetric")[
        : 3 * TILE, : 3 * TILE
    ]
    for pixels, verdict in ((sharp, Tile.USED), (blurred(sharp, 3.3), Tile.BLUR)):
        pixels = np.pad(pixels, ((TILE, TILE), (TILE, TILE), (0, 0)), constant_values=GLASS)
        _, survey = synthetic.surveyed(write_pyramid(tmp_path / "a.svs", pixels, MPP, **jpeg))
        assert (survey.tiles[1:4, 1:4] == verdict).all()


STROMA = section(*["nnnnnnn"] * 5)
BAND = np.s_[3 * TILE : 4 * TILE, TILE:-TILE]


def pleated(density, where):
    return density + where[..., None] * sum(np.roll(density, n, axis=0) for n in (-TILE, TILE))


@pytest.mark.parametrize("slope", [0, 0.3])
def test_a_fold_is_excluded_and_counts_as_unseen(surveyed, slope):
    y, x = np.indices(STROMA.shape[:2]) / TILE
    fold = abs(y - 3.5 - slope * (x - 4.5)) < 0.5
    _, survey = surveyed(restained(STROMA, lambda density: pleated(density, fold)))
    share = fold.reshape(7, TILE, 9, TILE).mean(axis=(1, 3))[1:-1, 1:-1]
    assert (survey.tiles[1:-1, 1:-1][share > 0.35] == Tile.FOLD).all()
    assert (survey.tiles[1:-1, 1:-1][share < 0.15] == Tile.USED).all()
    unseen = unseen_mm2(excluded_areas(Store(**vars(survey)))) / survey.grid.tile_mm2
    assert unseen == pytest.approx((survey.tiles == Tile.FOLD).sum(), rel=0.02)


@pytest.mark.parametrize(
    "cells",
    [
        {"kind": "invasive", "stroma": (190, 95, 160), "nucleus": (70, 25, 110)},
        {"kind": (3300, 3), "nucleus": (45, 25, 70)},
        {"kind": (3300, 3), "nucleus": (185, 50, 70)},
        {"kind": (500, 4), "stroma": (215, 110, 170), "nucleus": (150, 25, 90)},
    ],
    ids=["tumour", "lymphocytes", "blood", "cells of the stroma's own hue"],
)
def test_a_dark_band_of_cells_is_not_a_fold(surveyed, cells):
    pixels = STROMA.copy()
    pixels[BAND] = tissue(size=(7 * TILE, TILE), **cells)
    assert classified(surveyed(pixels)[1]) == pytest.approx(35, rel=0.02)


def faded(pixels):
    return restained(pixels, lambda density: 0.04 * density)


LARGE, SMALL = section(*["nnnnn"] * 5), section(*["XX"] * 5)


@pytest.mark.parametrize(
    ("spoil", "gap", "cause", "words"),
    [
        (faded, 1, Tile.PALE, "too pale"),
        (faded, 0, Tile.PALE, "too pale"),
        (blurred, 1, Tile.BLUR, "a piece"),
    ],
    ids=["a faded piece", "the faded end of a piece", "a blurred piece"],
)
def test_a_lesser_part_that_is_wholly_unseen_is_measured_and_named(
    surveyed, spoil, gap, cause, words
):
    beside = spoil(SMALL)[:, (1 - gap) * TILE :]
    _, survey = surveyed(np.hstack([LARGE[:, : (6 + gap) * TILE], beside]))
    excluded = excluded_areas(store := Store(**vars(survey)))
    assert excluded[cause] == pytest.approx(10 * survey.grid.tile_mm2, rel=0.2)
    reason = why_not_cleared(store, excluded)
    assert words in reason
    x, y = map(int, re.search(r"x (\d+), y (\d+)", reason).groups())
    assert (x / TILE, y / TILE) == pytest.approx((7 + 2 * gap, 3.5), abs=0.5)


def test_scattered_losses_and_a_lost_crumb_cast_no_doubt(surveyed):
    pixels = np.hstack([LARGE, blurred(section("X", "X", " ", " ", " "))])
    for row, column in np.ndindex(3, 3):
        spot = pixels[(2 * row + 1) * TILE :, (2 * column + 1) * TILE :][:TILE, :TILE]
        spot[:] = blurred(spot)
    excluded = excluded_areas(store := Store(**vars(surveyed(pixels)[1])))
    assert unseen_mm2(excluded) > 0.8
    assert why_not_cleared(store, excluded) == ""


def test_a_slide_with_a_faded_section_is_not_cleared(job):
    write_pyramid(job["slides"] / "whole.svs", LARGE, MPP)
    write_pyramid(job["slides"] / "faded.svs", np.hstack([LARGE, faded(SMALL)]), MPP)
    rows = run(**job)
    assert rows["whole"]["category"] == "normal"
    assert rows["faded"]["status"] == "no_call"
    assert "too pale" in rows["faded"]["reason"]


@pytest.mark.parametrize(
    ("dye", "reason"),
    [
        ((0.07, 1, 0.11), "no haematoxylin"),
        ((0.26, 1, 0.65), "no haematoxylin"),
        ((0.8, 1.3, 0.55), "PAS"),
        ((0.93, 1, 0.41), "no eosin"),
    ],
)
def test_a_section_of_one_dye_is_not_judged(surveyed, dye, reason):
    pixels = restained(at_mpp(PICTURE, 0.65), lambda density: density[..., 1:2] * dye)
    with pytest.raises(NotJudged, match=reason):
        surveyed(pixels, 0.65)


def test_a_pixel_size_that_is_ten_times_too_small_is_refused(surveyed):
    with pytest.raises(SlideError, match=r"implausible pixel size of 0\.084"):
        surveyed(PICTURE, 0.084)
    with pytest.raises(SlideError, match=r"states a pixel size of 0\.15 .* several times larger"):
        surveyed(np.tile(at_mpp(sample_picture(), 1.5, 0.5), (7, 7, 1)), 0.15)


@pytest.mark.parametrize("mpp", [0.15, 0.25])
def test_a_true_small_pixel_size_is_not_refused_for_noise(surveyed, mpp):
    pixels = at_mpp(sample_picture()[:700, :700], mpp, 0.5)
    noise = np.random.default_rng(0).integers(-12, 13, (*pixels.shape[:2], 1), np.int16)
    assert classified(surveyed((pixels + noise).clip(0, 255).astype("u1"), mpp)[1]) > 1
