"""One picture, stored in the many ways that converters and scanners do, reads the same."""

import io
import json
import struct

import imagecodecs
import numpy as np
import pytest
import synthetic
import tifffile
import zarr
from PIL import Image, ImageFilter
from support import needs_tiatoolbox
from synthetic import GLASS, MPP, TILE, section, surveyed

from pachi.datasets.images import load_image
from pachi.errors import SlideError
from pachi.slides.pyramid import write_pyramid
from pachi.slides.quality import Tile
from pachi.slides.readers.formats import open_slide
from pachi.slides.readers.levels import true_factors
from pachi.slides.regions import read_regions
from pachi.slides.survey import GridReader, survey_slide

PICTURE = section("nnXX", "nnXX", "nnXX")
SECOND = section("XX", seed=1)
APERIO = f"Aperio Image Library\ntest|MPP = {MPP}"
SIZE = {"PhysicalSizeX": MPP, "PhysicalSizeY": MPP}
TILED = {"tile": (128, 128), "compression": "zlib", "compressionargs": {"level": 1}}
RGB = {**TILED, "photometric": "rgb"}


def reduced(pixels, factor):
    return np.asarray(Image.fromarray(pixels).reduce(factor))


def resolution(mpp):
    return {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "centimeter", "metadata": None}


def ome(path, pixels, metadata=(), **options):
    tifffile.imwrite(path, pixels, ome=True, metadata=SIZE | dict(metadata), **(TILED | options))


def ome_zarr(path, pixels, axes="cyx", mpp=MPP, name="", attributes=(), factors=(1,), **options):
    scales = [[mpp * factor if axis in "yx" else 1 for axis in axes] for factor in factors]
    datasets = [
        {"path": str(n), "coordinateTransformations": [{"type": "scale", "scale": scale}]}
        for n, scale in enumerate(scales)
    ]
    named = [{"name": axis, "unit": "micrometer"} for axis in axes]
    pyramid = {"axes": named, "datasets": datasets, "name": name}
    attributes = {"multiscales": [pyramid], **dict(attributes)}
    group = zarr.create_group(path, zarr_format=2, attributes=attributes)
    chunks = [256 if axis in "yx" else 1 for axis in axes]
    for n, level in enumerate(pixels if len(factors) > 1 else [pixels]):
        group.create_array(str(n), data=np.moveaxis(level, -1, -3), chunks=chunks, **options)


def padded(pixels, side):
    return np.pad(pixels, [(0, -length % side) for length in pixels.shape[:2]] + [(0, 0)], "edge")


def tiles_of(pixels, side=128):
    pixels = padded(pixels, side)
    places = np.ndindex(pixels.shape[0] // side, pixels.shape[1] // side)
    return [pixels[y * side :, x * side :][:side, :side].copy() for y, x in places]


def encoded(path, levels, compression):
    """Tiles that are already compressed, under an RGB tag."""
    with tifffile.TiffWriter(path) as tiff:
        for number, (shape, tiles) in enumerate(levels):
            layout = {"shape": shape, "dtype": "u1", "tile": (128, 128), "subfiletype": number > 0}
            tiff.write(iter(tiles), compression=compression, **layout, **resolution(MPP))
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for page in tiff.pages:
            page.tags["PhotometricInterpretation"].overwrite(2)


def padded_tiff(path, factors=(1, 2, 4, 8, 16), stated=True):
    with tifffile.TiffWriter(path) as tiff:
        for factor in factors:
            level, mpp = padded(reduced(PICTURE, factor), 128), MPP * (factor if stated else 1)
            tiff.write(level, subfiletype=factor > 1, **resolution(mpp), **RGB)


def padded_ome(path):
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(PICTURE, subifds=2, metadata=SIZE, **RGB)
        for factor in (2, 4):
            tiff.write(padded(reduced(PICTURE, factor), 128), subfiletype=1, **RGB)


def ycbcr_under_rgb_tag(path, subsampling):
    def jpeg(tile):
        Image.fromarray(tile).save(
            data := io.BytesIO(), "JPEG", quality=95, subsampling=subsampling
        )
        return data.getvalue()

    encoded(path, [(PICTURE.shape, map(jpeg, tiles_of(PICTURE)))], "jpeg")


def libvips_jpeg_2000(path):
    """YCbCr under an RGB tag, and converted once more at each level."""
    levels, pixels = [], PICTURE
    for _ in range(2):
        pixels = np.asarray(Image.fromarray(pixels).convert("YCbCr"))
        tiles = [
            imagecodecs.jpeg2k_encode(t, 45, codecformat="j2k", mct=False) for t in tiles_of(pixels)
        ]
        levels.append((pixels.shape, tiles))
        pixels = reduced(pixels, 2)
    encoded(path, levels, 33004)


def page_a_colour(path):
    """As libvips writes it: nothing says which page is which."""
    xml = (
        '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06">'
        '<Image ID="Image:0"><Pixels DimensionOrder="XYCZT" SizeC="3" SizeT="1" SizeZ="1" '
        f'SizeX="{PICTURE.shape[1]}" SizeY="{PICTURE.shape[0]}" Type="uint8" '
        f'PhysicalSizeX="{MPP}" PhysicalSizeY="{MPP}"/></Image></OME>'
    )
    with tifffile.TiffWriter(path) as tiff:
        for channel in range(3):
            tiff.write(PICTURE[..., channel], subifds=1, description=xml, metadata=None, **TILED)
            tiff.write(reduced(PICTURE, 4)[..., channel], subfiletype=1, metadata=None, **TILED)


def deep(bits, dtype="u2"):
    return (PICTURE.astype("u8") * (2**bits - 1) // 255).astype(dtype)


def bgr(path, **channels):
    pixels = np.moveaxis(PICTURE, -1, 0)[::-1]
    ome(path, pixels, {"axes": "CYX", "Channel": channels}, photometric="minisblack")


def with_fourth(fourth):
    return np.dstack([PICTURE, np.broadcast_to(fourth, PICTURE.shape[:2]).astype("u1")])


def stack(sharp):
    soft = np.asarray(Image.fromarray(PICTURE).filter(ImageFilter.BoxBlur(4)))
    return np.stack([PICTURE if plane == sharp else soft for plane in range(3)])


def pages(path, *pictures, **options):
    with tifffile.TiffWriter(path) as tiff:
        for pixels in pictures:
            tiff.write(pixels, **resolution(MPP), **RGB, **options)


def aperio_with_a_hole(path):
    """A tile of glass is absent, and the tile above it is corrupt."""
    tiles = [
        b"" if n == 0 else imagecodecs.jpeg_encode(t, 95) for n, t in enumerate(tiles_of(PICTURE))
    ]
    corrupt = reduced(PICTURE, 4).copy()
    corrupt[:128, :128] = GLASS
    options = {"tile": (128, 128), "compression": "jpeg", "description": APERIO, "metadata": None}
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(iter(tiles), shape=PICTURE.shape, dtype="u1", **options)
        tiff.write(corrupt, **options)


def sparse_ome(path, absent):
    """``absent`` has the numbers of the tiles that each level lacks."""
    with tifffile.TiffWriter(path, ome=True) as tiff:
        for factor, numbers in zip((1, 4), absent, strict=True):
            level = reduced(PICTURE, factor)
            tiles = (None if n in numbers else tile for n, tile in enumerate(tiles_of(level)))
            options = {"subifds": 1, "metadata": SIZE} if factor == 1 else {"subfiletype": 1}
            tiff.write(tiles, shape=level.shape, dtype="u1", **options, **RGB)


def zarr_without(path, *chunks):
    ome_zarr(path, [PICTURE, reduced(PICTURE, 4)], factors=(1, 4))
    for pattern in chunks:
        assert [chunk.unlink() for chunk in path.glob(pattern)]


SAME = {
    "padded.tif": padded_tiff,
    "padded, one resolution.tif": lambda p: padded_tiff(p, stated=False),
    "padded by threes.tif": lambda p: padded_tiff(p, (1, 3, 9)),
    "padded.ome.tif": padded_ome,
    "padded.zarr": lambda p: ome_zarr(
        p, [padded(reduced(PICTURE, f), 256) for f in (1, 2, 4)], factors=(1, 2, 4)
    ),
    "ycbcr 420.tif": lambda p: ycbcr_under_rgb_tag(p, 2),
    "ycbcr 444.tif": lambda p: ycbcr_under_rgb_tag(p, 0),
    "jpeg 2000.tif": lambda p: write_pyramid(
        p, PICTURE, MPP, compression="jpeg2000", compressionargs={"level": 45}
    ),
    "libvips jpeg 2000.tif": libvips_jpeg_2000,
    "webp.tif": lambda p: write_pyramid(
        p, PICTURE, MPP, compression="webp", compressionargs={"level": 95, "lossless": False}
    ),
    "planar.tif": lambda p: pages(p, np.moveaxis(PICTURE, -1, 0), planarconfig="separate"),
    "strips.ome.tif": lambda p: ome(p, PICTURE, photometric="rgb", tile=None, rowsperstrip=7),
    "page a colour.ome.tif": page_a_colour,
    **{
        f"{n} bits.ome.tif": lambda p, n=n: ome(p, deep(n), photometric="rgb")
        for n in (8, 10, 12, 16)
    },
    "14 bits.tif": lambda p: pages(p, deep(14)),
    "12 bits.zarr": lambda p: ome_zarr(p, deep(12)),
    "32 bits.ome.tif": lambda p: ome(p, deep(8, "u4"), photometric="rgb"),
    "bgr by name.ome.tif": lambda p: bgr(p, Name=["Blue", "Green", "Red"]),
    "bgr by colour.ome.tif": lambda p: bgr(p, Color=[65535, 16711935, -16776961]),
    "bgr.zarr": lambda p: ome_zarr(
        p,
        PICTURE[..., ::-1],
        attributes={"omero": {"channels": [{"color": c} for c in ("0000FF", "00FF00", "FF0000")]}},
    ),
    "filler.tif": lambda p: pages(p, with_fourth(0), extrasamples=[0]),
    "filler tagged as alpha.ome.tif": lambda p: ome(p, with_fourth(0), photometric="rgb"),
    "fourth picture.ome.tif": lambda p: ome(
        p, with_fourth(255 - PICTURE[..., 1]), photometric="rgb"
    ),
    "fourth channel.zarr": lambda p: ome_zarr(p, with_fourth(255)),
    "first plane sharp.ome.tif": lambda p: ome(p, stack(0), {"axes": "ZYXS"}, photometric="rgb"),
    "last plane sharp.zarr": lambda p: ome_zarr(p, stack(2), "zcyx"),
    "planes as pages.tif": lambda p: pages(p, *stack(2)),
    "unmarked level.tif": lambda p: pages(p, PICTURE, reduced(PICTURE, 2)),
    "stub profile.svs": lambda p: write_pyramid(p, PICTURE, MPP, iccprofile=bytes(128)),
    "hole.svs": aperio_with_a_hole,
    "no glass tile, no coarse tile.ome.tif": lambda p: sparse_ome(p, ([1, 2], [1, 3, 4])),
    "no coarse chunk.zarr": lambda p: zarr_without(p, "1/*.0.0"),
    "no coarse colour.zarr": lambda p: zarr_without(p, "1/1.0.0"),
}


def assert_shows_the_picture(path):
    reader, survey = surveyed(path)
    assert np.argwhere(survey.tiles == Tile.USED).tolist() == [
        [y, x] for y in (1, 2, 3) for x in (1, 2, 3, 4)
    ]
    assert survey.coverage.sum() == pytest.approx(12, rel=0.02)
    expected = PICTURE[2 * TILE : 3 * TILE, 3 * TILE : 4 * TILE]
    assert np.abs(reader.read(2, 3).astype(int) - expected).mean() < 5  # What JPEG costs.


@pytest.mark.parametrize("name", SAME)
def test_the_picture_reads_the_same_however_it_is_stored(tmp_path, name):
    SAME[name](tmp_path / name)
    assert_shows_the_picture(tmp_path / name)


def test_a_padded_dicom_series_reads_the_same(tmp_path):
    path = synthetic.write_dicom(tmp_path, PICTURE, MPP, padded=True) / "level0.dcm"
    assert open_slide(path).downsamples == pytest.approx([1, 4])
    assert_shows_the_picture(path)


def test_a_level_whose_factor_is_in_doubt_is_left_out():
    sizes = [(104448, 55296), (26624, 14336), (7168, 4096), (1024, 1024)]
    assert true_factors(sizes, [(1024, 1024)] * 4, lambda _: None) == {0: 1, 1: 4, 2: 16}
    assert true_factors(sizes, [(1024, 1024)] * 4, {3: 128}.get)[3] == 128


LABEL = np.asarray(Image.fromarray(section("b")).resize((1500, 1500)))


def ome_scenes(path, order=(0, 1, 2, 3, 4), second_mpp=MPP):
    images = [
        (LABEL, {"PhysicalSizeX": 16, "PhysicalSizeY": 16}),
        (PICTURE, {**SIZE, "Name": "case #1"}),
        (LABEL, {**SIZE, "Name": "label image"}),
        (synthetic.at_mpp(SECOND, second_mpp), {f"PhysicalSize{a}": second_mpp for a in "XY"}),
        (LABEL, {}),
    ]
    with tifffile.TiffWriter(path, ome=True) as tiff:
        for pixels, metadata in map(images.__getitem__, order):
            tiff.write(pixels, metadata=metadata, **RGB)


def zarr_scenes(path):
    zarr.create_group(path, zarr_format=2, attributes={"bioformats2raw.layout": 3})
    for number, (pixels, name) in enumerate([(LABEL, "macro image"), (PICTURE, ""), (SECOND, "")]):
        ome_zarr(path / str(number), pixels, name=name)


def tiff_scenes(path):
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(LABEL, metadata=None)
        for pixels in (SECOND, PICTURE):
            tiff.write(pixels, **resolution(MPP), **RGB)
            tiff.write(reduced(pixels, 4), subfiletype=1, **resolution(4 * MPP), **RGB)
        tiff.write(LABEL, description="label 1500x1500", **resolution(MPP), **RGB)


SCENES = {
    "a.ome.tif": (ome_scenes, 14),
    "reversed.ome.tif": (lambda p: ome_scenes(p, (4, 3, 2, 1, 0)), 14),
    "two pixel sizes.ome.tif": (lambda p: ome_scenes(p, second_mpp=0.9), 14),
    "a.zarr": (zarr_scenes, 14),
    "a.tif": (tiff_scenes, 14),
    "nearly the same.tif": (lambda p: pages(p, section("nnn"), section("nnX")), 6),
    "one size.tif": (lambda p: pages(p, SECOND, section("nn", seed=2)), 4),
}


@pytest.mark.parametrize("name", SCENES)
def test_every_scene_is_read_and_no_label(tmp_path, name):
    write, tiles = SCENES[name]
    write(tmp_path / name)
    reader, survey = surveyed(tmp_path / name)
    assert "2 scenes" in reader.source.format
    assert survey.coverage[survey.tiles == Tile.USED].sum() == pytest.approx(tiles, rel=0.05)


def test_a_scene_lies_where_the_format_says_and_takes_no_region_file(tmp_path):
    ome_scenes(tmp_path / "a.ome.tif")
    source = open_slide(tmp_path / "a.ome.tif")
    x, y = map(int, source.format.split("; ")[1].split())
    assert (source.sample((x, y, x + 896, y + 672), (896, 672)) == SECOND).all()
    with pytest.raises(SlideError, match="does not say which"):
        survey_slide(GridReader(source, MPP, None, None), tmp_path / "a.geojson", 1)


def cut_short(path):
    zarr_without(path)
    chunk = path / "0/1.2.2"
    chunk.write_bytes(chunk.read_bytes()[:-2000])


DAMAGED = {
    "absent tile.ome.tif": lambda p: sparse_ome(p, ([4 * 11 + 4], [])),
    "absent chunk.zarr": lambda p: zarr_without(p, "0/*.2.2"),
    "absent colour.zarr": lambda p: zarr_without(p, "0/1.2.2"),
    "short chunk.zarr": cut_short,
}


@pytest.mark.parametrize("name", DAMAGED)
def test_tissue_that_the_file_has_lost_is_unreadable(tmp_path, name):
    DAMAGED[name](tmp_path / name)
    _, survey = surveyed(tmp_path / name)
    assert survey.tiles[2, 2] == Tile.UNREADABLE
    assert (survey.tiles == Tile.USED).sum() >= 8


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_a_patch_or_a_plain_picture_of_any_depth_reads_the_same(tmp_path, bits):
    tifffile.imwrite(tmp_path / "a.tif", deep(bits), photometric="rgb")
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(deep(bits), level=0))
    for path in tmp_path.iterdir():
        whole = open_slide(path).read(0, 1, (0, 0, *PICTURE.shape[1::-1]))
        for pixels in (np.asarray(load_image(path)), whole):
            assert np.abs(pixels.astype(int) - PICTURE).max() <= 1


@needs_tiatoolbox
def test_a_jp2_of_12_bits_reads_the_same(tmp_path):
    (tmp_path / "a.jp2").write_bytes(imagecodecs.jpeg2k_encode(deep(12), codecformat="jp2"))
    source = open_slide(tmp_path / "a.jp2")
    for level in (0, 2):
        expected = reduced(PICTURE, 2**level)
        found = source.read(level, 1, (0, 0, *source.sizes[level]))
        np.testing.assert_allclose(found.mean(axis=(0, 1)), expected.mean(axis=(0, 1)), atol=1)


def czi(path):
    """A file header that points at no directory."""
    path.write_bytes(struct.pack("<16sqq", b"ZISRAWFILE", 512, 512) + bytes(1024))


REFUSED = {
    "Jane Doe.vsi": (lambda p: tifffile.imwrite(p, LABEL), "Olympus VSI.*bioformats2raw"),
    "Jane Doe.iSyntax": (lambda p: p.write_text("<DataObject>"), "Philips iSyntax.*isyntax2raw"),
    "Jane Doe.czi": (czi, "Zeiss CZI.*JPEG XR.*bioformats2raw"),
    "Jane Doe.mrxs": (lambda p: p.write_text("x"), "needs its folder"),
    "Jane Doe.zarr": (lambda p: p.mkdir(), "cannot be opened"),
    "Jane Doe.tif": (lambda p: p.write_bytes(b"II*\0" + bytes(100)), "cannot be opened"),
    "Jane Doe.png": (lambda p: None, "cannot be opened"),
    "Jane Doe.ome.tif": (
        lambda p: ome(p, LABEL, {"Name": "label", "PhysicalSizeX": 9}),
        "only a label",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_gives_the_true_reason_and_no_file_name(tmp_path, name):
    (write, reason), path = REFUSED[name], tmp_path / "Ward 7" / name
    path.parent.mkdir()
    write(path)
    with pytest.raises(SlideError, match=reason) as error:
        open_slide(path)
    assert not any(word in str(error.value) for word in ("Jane", "Doe", "Ward", "tmp"))


def test_a_region_file_is_refused_by_its_format_and_not_by_its_name(tmp_path):
    corners = "".join(f'<V X="{x}" Y="{y}"/>' for x, y in ((0, 0), (9, 0), (9, 9)))
    halo = f"<Annotations><Annotation><Regions><Region><Vertices>{corners}</Vertices></Region></Regions></Annotation></Annotations>"  # noqa: E501
    (tmp_path / "Doe.annotations").write_text(halo)
    (tmp_path / "Doe.json").write_text(json.dumps([]))
    for suffix, reason in {
        "annotations": "HALO.*GeoJSON",
        "json": "no area",
        "xml": "No such",
    }.items():
        with pytest.raises(SlideError, match=reason) as error:
            read_regions(tmp_path / f"Doe.{suffix}")
        assert "Doe" not in str(error.value)


def _oriented(folder, kind, orientation):
    path, tag = folder / f"a.{kind}", [(274, "H", 1, orientation, True)]
    if kind == "jpg":
        exif = Image.Exif()
        exif[274] = orientation
        Image.fromarray(PICTURE).save(path, exif=exif)
    elif kind == "ome.tif":
        ome(path, PICTURE, photometric="rgb", extratags=tag)
    else:
        write_pyramid(path, PICTURE, MPP, extratags=tag)
    return path


@pytest.mark.parametrize("kind", ["tif", "svs", "ome.tif", "jpg"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_turned_slide_is_read_as_stored_and_takes_no_region(tmp_path, kind, orientation):
    reader = GridReader(open_slide(_oriented(tmp_path, kind, orientation)), MPP, MPP, None)
    assert (
        np.abs(reader.read(1, 3) - PICTURE[TILE:, 3 * TILE :][:TILE, :TILE].astype(int)).mean() < 12
    )
    ring = TILE * np.array([[3, 1], [5, 1], [5, 4], [3, 4], [3, 1]])
    roi = tmp_path / "a.geojson"
    roi.write_text(json.dumps({"type": "Polygon", "coordinates": [ring.tolist()]}))
    if orientation == 1:
        assert (survey_slide(reader, roi, 1).tiles == Tile.USED).sum() == 6
    else:
        with pytest.raises(SlideError, match=rf"orientation tag {orientation}\).*Save it upright"):
            survey_slide(reader, roi, 1)


def test_a_turned_tiff_whose_tiles_openslide_would_scramble_is_refused(tmp_path):
    ycbcr = np.asarray(Image.fromarray(PICTURE).convert("YCbCr"))
    options = {"photometric": "ycbcr", "subsampling": (1, 1), **TILED, **resolution(MPP)}
    tifffile.imwrite(tmp_path / "a.tif", ycbcr, extratags=[(274, "H", 1, 4, True)], **options)
    with pytest.raises(SlideError, match="orientation tag 4"):
        open_slide(tmp_path / "a.tif")
