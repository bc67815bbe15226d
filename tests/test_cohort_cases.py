"""One cohort with every kind of slide that laboratories have, run through the workflow."""

import json
import shutil

import numpy as np
import pytest
import synthetic
import tifffile
import zarr
from PIL import Image, ImageDraw, ImageFilter
from support import HAS_TIATOOLBOX, cohort, read_csv, run, snakemake
from synthetic import GLASS, MPP, TILE, at_mpp, section, spoil_tiles

from pachi.slides.pyramid import write_pyramid

FORMATS = [
    "aperio",
    "generic",
    "ome_tiff",
    "ome_zarr",
    "ome_zarr3",
    "dicom",
    *["jp2"] * HAS_TIATOOLBOX,
    "plain",
    "CAPITALS",
]
ALSO_THE_SAME = ["nanometres", "oblong_pixels", "bounds", "unscanned", "wrong_mpp"]
NAMES = [
    "007",
    "NA",
    "A.1",
    "A.2",
    "TCGA-A1-A0SB-01Z-00-DX1.B34C267B",
    "a b",
    "a,b",
    "{x}",
    "Zoë",
    "🔬",
    "<script>",
]
INKS = {
    "green": (30, 150, 120),
    "blue": (30, 70, 190),
    "black": (30, 30, 30),
    "red": (215, 30, 45),
    "violet": (70, 12, 110),
}
EXPECTED = {
    **dict.fromkeys([*FORMATS, *ALSO_THE_SAME, *NAMES, "'=1+1"], ("ok", "invasive")),
    **{f"{colour}_ink": ("ok", "normal") for colour in INKS},
    "few_bad_tiles": ("ok", "invasive"),
    "bad_overview": ("ok", "invasive"),
    "faint": ("ok", "invasive"),
    "part_blurred": ("ok", "normal"),
    "bubble": ("ok", "normal"),
    "region": ("ok", "normal"),
    "blank": ("no_tissue", "No tissue"),
    "fat": ("no_tissue", "fat"),
    "speck": ("no_call", "Too little tissue"),
    "blurred": ("no_call", "blur"),
    "mostly_blurred": ("no_call", "cannot be ruled out"),
    "immunostain": ("no_call", "immunostain"),
    "fluorescence": ("no_call", "fluorescence"),
    "channels": ("no_call", "fluorescence"),
    "mask": ("no_call", "label mask"),
    "grey_mask": ("no_call", "label mask"),
    "no_mpp": ("failed", "has no pixel size. Add an mpp column"),
    "dpi": ("failed", "implausible pixel size of 352.8"),
    "coarse": ("failed", "too coarse at 8 µm/px"),
    "many_bad_tiles": ("failed", "tiles are unreadable"),
    "truncated": ("failed", "is truncated"),
    "empty": ("failed", "0 bytes"),
    "lonely": ("failed", "needs its folder"),
    "bad_region": ("failed", "that cannot be read"),
    "region_elsewhere": ("failed", "covers no tile"),
}


def _square(left, top, side):
    corners = [(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)]
    return [[(left + x * side) * TILE, (top + y * side) * TILE] for x, y in corners]


def _blurred(pixels, from_column):
    soft = np.asarray(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(4)))
    return np.hstack([pixels[:, : from_column * TILE], soft[:, from_column * TILE :]])


def _formats(folder, add):
    pixels = at_mpp(section("nnXX", "nnXX", "nnXX"), 0.65)
    add(write_pyramid(folder / "aperio.svs", pixels, 0.65))
    add(shutil.copy(folder / "aperio.svs", folder / "CAPITALS.SVS"))
    add(write_pyramid(folder / "generic.tiff", pixels, 0.65, compression="zlib"))
    add(synthetic.write_ome_tiff(folder / "ome_tiff.ome.tif", pixels, 0.65))
    add(synthetic.write_ome_tiff(folder / "nanometres.ome.tiff", pixels, 650, "nm"))
    add(synthetic.write_ome_zarr(folder / "ome_zarr.ome.zarr", pixels, 0.65))
    add(synthetic.write_ome_zarr(folder / "ome_zarr3.zarr", pixels, 0.65, version=3))
    add(synthetic.write_dicom(folder / "dicom", pixels, 0.65))
    add(synthetic.write_leica(folder / "bounds.scn", pixels, 0.65, (1000, 700)))
    add(
        write_pyramid(folder / "oblong_pixels.tiff", at_mpp(pixels, (0.65, 1.0), 0.65), (0.65, 1.0))
    )
    add(write_pyramid(folder / "wrong_mpp.svs", pixels, 0.25), mpp=0.65)
    Image.fromarray(pixels).save(
        folder / "jp2.jp2", tile_size=(1024, 1024), quality_layers=[12], irreversible=True
    )
    if HAS_TIATOOLBOX:
        add(folder / "jp2.jp2", mpp=0.65)
    Image.fromarray(pixels).save(folder / "plain.png", compress_level=1)
    add(folder / "plain.png", mpp=0.65)
    alpha = np.where((pixels == GLASS).all(axis=2), 0, 255).astype("u1")
    alpha[2 * TILE : -2 * TILE, 2 * TILE : -2 * TILE] = 255
    rgba = np.dstack([pixels * (alpha > 0)[..., None], alpha])
    add(write_pyramid(folder / "unscanned.tiff", rgba, 0.65, compression="zlib", extrasamples=[2]))


def _quality(slide):
    normal = section("nnnnn", "nnnnn", "nnnnn")
    for name, colour in INKS.items():
        stroke = Image.new("RGB", normal.shape[1::-1], "white")
        ImageDraw.Draw(stroke).line([(3.5 * TILE, 0), (3.5 * TILE, 5 * TILE)], colour, 130)
        stroke = np.asarray(stroke.filter(ImageFilter.GaussianBlur(6))) / 255
        slide(f"{name}_ink", (normal * stroke).astype("u1"))
    faint = (GLASS * (section("XXXX", "XXXX") / GLASS) ** 0.3).astype("u1")
    faint[40:160] = 15
    slide("faint", faint)
    slide("part_blurred", _blurred(section("nnnnXX", "nnnnXX"), 5))
    slide("mostly_blurred", _blurred(section("nnXXXX", "nnXXXX"), 3))
    slide("blurred", _blurred(section("XXX", "XXX"), 0))
    bubble = Image.fromarray(normal)
    ImageDraw.Draw(bubble).circle((3.5 * TILE, 2.5 * TILE), 90, outline=(40, 40, 42), width=7)
    slide("bubble", np.asarray(bubble))
    fat = Image.new("RGB", (5 * TILE, 5 * TILE), (GLASS,) * 3)
    for y, x in np.ndindex(16, 16):
        ImageDraw.Draw(fat).circle(
            (150 + 54 * x + 27 * (y % 2), 150 + 47 * y), 28, outline=(205, 120, 185), width=2
        )
    slide("fat", np.asarray(fat))
    slide("blank", section("  "))
    slide("speck", section("X"))
    brown = section("XXX", "XXX", stroma=(190, 195, 222), nucleus=(125, 80, 45))
    slide("immunostain", brown)
    slide("fluorescence", (GLASS - normal.clip(0, GLASS)) * np.array([0, 1, 1], "u1"))
    mask = section("    ", "    ")
    mask[TILE:, TILE : 3 * TILE], mask[TILE:, 3 * TILE :] = (200, 0, 200), (255, 140, 0)
    slide("mask", mask, compression="zlib")


def _faults(folder, add, slide):
    pixels = section("XXXXXX", "XXXXXX", "XXXXXX", "XXXXXX")
    spoil_tiles(slide("few_bad_tiles", pixels), [16])
    spoil_tiles(slide("bad_overview", pixels), [0], level=1)
    spoil_tiles(slide("many_bad_tiles", pixels), range(8, 28))
    truncated = slide("truncated", pixels)
    truncated.write_bytes(truncated.read_bytes()[:200_000])
    add(write_pyramid(folder / "no_mpp.svs", pixels, None))
    add(write_pyramid(folder / "dpi.tiff", pixels, 25400 / 72))
    add(write_pyramid(folder / "coarse.svs", pixels, 8))
    tifffile.imwrite(
        folder / "channels.ome.tif", np.ones((4, 512, 512), "u2"), metadata={"axes": "CYX"}
    )
    add(folder / "channels.ome.tif")
    Image.fromarray(pixels[..., 0] // 100).save(folder / "grey_mask.png")
    add(folder / "grey_mask.png", mpp=1)
    for name in ("empty.svs", "lonely.mrxs"):
        (folder / name).write_bytes(b"" if name == "empty.svs" else b"not its data")
        add(folder / name)


@pytest.fixture(scope="module")
def results(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("cases")
    lines = ["Cohort of 2024;;;", "", "Path;Slide;MPP;ROI;status"]

    def add(path, name="", mpp="", roi=""):
        lines.append(f"{path.name};{name};{str(mpp).replace('.', ',')};{roi};kept")
        return path

    def slide(name, pixels, **options):
        return add(write_pyramid(folder / f"{name}.tiff", pixels, MPP, **options))

    _formats(folder, add)
    _quality(slide)
    _faults(folder, add, slide)
    for name in (*NAMES, "=1+1"):
        add(synthetic.write_slide(folder / f"{name}.svs", "XX", "XX"))
    holed = synthetic.write_slide(folder / "holed.svs", "nnnnXX", "nXXnXX", "nXXnXX", "nnnnXX")
    regions = {
        "region": [_square(1, 1, 4), _square(2, 2, 2)],
        "region_elsewhere": [_square(50, 50, 4)],
    }
    for name, rings in regions.items():
        (folder / f"{name}.geojson").write_text(
            json.dumps({"type": "Polygon", "coordinates": rings})
        )
        add(holed, name, roi=f"{name}.geojson")
    (folder / "bad.geojson").write_text("{")
    add(holed, "bad_region", roi="bad.geojson")
    (folder / "sheet.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    done = snakemake(folder, **tiny, slides="sheet.csv", results="my results")
    assert "9 of" in done.stdout, done.stdout
    return folder / "my results"


@pytest.mark.parametrize("name", EXPECTED)
def test_each_slide_has_its_status_and_reason(results, name):
    row, (status, text) = cohort(results)[name], EXPECTED[name]
    assert row["status"] == status, row["reason"]
    if status == "ok":
        assert (row["category"], row["reason"]) == (text, "")
    else:
        assert text in row["reason"]
        assert row["category"] == ""
    report = read_csv(results / "reports" / f"{row['id']}.csv")
    assert {(line["slide"], line["status"]) for line in report} == {(name, status)}
    called = [
        line["class"] for line in report if line["task"] == "category" and line["called"] == "true"
    ]
    assert called == ([text] if status == "ok" else [])
    assert len(read_csv(results / "tiles" / f"{row['id']}.csv")) == int(row["tiles"])


def test_one_image_gives_the_same_area_in_every_format(results):
    rows = cohort(results)
    assert set(rows) == set(EXPECTED)
    for name in (*FORMATS, *ALSO_THE_SAME):
        assert float(rows[name]["tissue_mm2"]) == pytest.approx(12 * 0.2912**2, rel=0.02), name
        assert float(rows[name]["area_invasive_mm2"]) == pytest.approx(6 * 0.2912**2, rel=0.02), (
            name
        )


def test_excluded_area_is_reported_by_cause(results):
    rows = cohort(results)
    cases = {
        "part_blurred": "blur",
        "bubble": "edge",
        "few_bad_tiles": "unreadable",
        "region": "outside_roi",
    }
    for name, cause in (cases | {f"{colour}_ink": "ink" for colour in INKS}).items():
        assert float(rows[name][f"excluded_{cause}_mm2"]) > 0, name
    assert {rows[f"{colour}_ink"]["tiles"] for colour in INKS} == {
        "15"
    }  # The stroke is painted out.
    assert [rows[name]["tiles"] for name in ("region", "faint", "bad_overview")] == [
        "12",
        "8",
        "24",
    ]


def test_the_pixel_size_says_where_it_came_from_and_own_columns_pass_through(results):
    rows = cohort(results)
    assert (rows["aperio"]["mpp_source"], rows["wrong_mpp"]["mpp_source"]) == ("file", "sheet")
    assert rows["aperio"]["sheet_status"] == "kept"


def test_only_fitting_subtypes_are_voted_on_and_separable_ones_are_named(results):
    rows = cohort(results)
    assert rows["aperio"]["subtype"] == rows["aperio"]["subtype_top"] == "ductal_carcinoma"
    assert rows["region"]["subtype"] == rows["region"]["subtype_top"] == ""
    report = read_csv(results / "reports/aperio.csv")
    for task in ("category", "subtype"):
        assert sum(float(r["probability"]) for r in report if r["task"] == task) == pytest.approx(1)
    assert float(next(r for r in report if r["class"] == "adenosis")["probability"]) == 0


@pytest.mark.parametrize("levels", [1, 2])
def test_a_half_copied_ome_zarr_is_not_cleared(job, levels):
    pixels = synthetic.section(*["nbnb"] * 3, *["XXXX"] * 3)
    path = synthetic.write_ome_zarr(job["slides"] / "a.zarr", pixels, synthetic.MPP)
    for chunk in [*path.glob("0/0.*.0.[23].*"), *path.glob("1/0.*")]:
        chunk.unlink()
    group = zarr.open_group(path)
    (pyramid,) = group.attrs["multiscales"]
    group.attrs["multiscales"] = [pyramid | {"datasets": pyramid["datasets"][:levels]}]
    row = run(**job)["a"]
    assert (row["status"], "unreadable" in row["reason"]) == ("failed", True)
