"""The direct reader against OpenSlide, and what every reader must honour."""

import io

import imagecodecs
import numpy as np
import pytest
import simplejpeg
import synthetic
import tifffile
from PIL import Image, ImageCms
from support import DATA, needs_data, needs_tiatoolbox

from pachi._plumbing.pixels import sample_picture
from pachi._plumbing.threads import in_parallel
from pachi.errors import DamagedRegion, SlideError
from pachi.slides.pyramid import write_pyramid
from pachi.slides.readers import pictures as image_source
from pachi.slides.readers.formats import open_slide
from pachi.slides.readers.jpeg2000 import decode_j2k
from pachi.slides.survey import GridReader

PICTURE = np.pad(sample_picture(), ((0, 203), (0, 459), (0, 0)), "symmetric")
APERIO = "Aperio Image Library\ntest|MPP = 0.5"


def _tiles():
    padded = np.pad(PICTURE, ((0, 256), (0, 256), (0, 0)))
    return [
        padded[y : y + 256, x : x + 256].copy()
        for y in range(0, 1203, 256)
        for x in range(0, 1459, 256)
    ]


def _write_encoded(path, encoded, compression, photometric, **options):
    layout = {"shape": PICTURE.shape, "dtype": "u1", "tile": (256, 256), "metadata": None}
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(iter(encoded), compression=compression, description=APERIO, **layout, **options)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages[0].tags["PhotometricInterpretation"].overwrite(photometric)
    return path


def _shared_tables(path):
    """As Aperio's scanners write: RGB, with the tables apart and nothing to say that it is RGB."""

    def jpeg(tile, streamtype):
        data = io.BytesIO()
        Image.frombytes("YCbCr", (256, 256), tile.tobytes()).save(
            data, "JPEG", quality=85, subsampling=0, streamtype=streamtype
        )
        return data.getvalue()

    tiles = _tiles()
    encoded = [jpeg(tile, 2) for tile in tiles]
    return _write_encoded(
        path, encoded, "jpeg", 2, jpegtables=jpeg(tiles[0], 1), subsampling=(1, 1)
    )


def _sparse(path):
    encoded = [
        b"" if n % 4 == 1 else simplejpeg.encode_jpeg(tile, colorsubsampling="420")
        for n, tile in enumerate(_tiles())
    ]
    return _write_encoded(path, encoded, "jpeg", 6)


def _j2k(path, ycbcr):
    tiles = [
        np.asarray(Image.fromarray(tile).convert("YCbCr" if ycbcr else "RGB")) for tile in _tiles()
    ]
    encoded = [
        imagecodecs.jpeg2k_encode(t, 42, codecformat="j2k", mct=not ycbcr, reversible=False)
        for t in tiles
    ]
    return _write_encoded(path, encoded, 33003 if ycbcr else 33005, 2)


WRITERS = {
    "ycbcr pyramid": lambda path: write_pyramid(path, PICTURE, 0.5),
    "rgb, shared tables": _shared_tables,
    "sparse": _sparse,
    "j2k rgb": lambda path: _j2k(path, False),
    "j2k ycbcr": lambda path: _j2k(path, True),
}


def _mean_difference(path, mpp):
    direct, reference = (GridReader(open_slide(path, way), 1.3, mpp, None) for way in (True, False))
    assert "read directly" in direct.source.format
    places = list(np.ndindex(direct.grid.rows, direct.grid.columns))  # The edges too.
    return np.mean(
        [np.abs(direct.read(*p).astype(int) - reference.read(*p)).mean() for p in places]
    )


@pytest.mark.parametrize("mpp", [0.25, 0.5, 1.0])
@pytest.mark.parametrize("kind", WRITERS)
def test_the_direct_reader_is_within_two_grey_levels_of_openslide(tmp_path, kind, mpp):
    assert _mean_difference(WRITERS[kind](tmp_path / "slide.svs"), mpp) < 2


@needs_data
@pytest.mark.parametrize("mpp", [0.25, 0.5])
@pytest.mark.parametrize("name", ["CMU-1-Small-Region.svs", "tcga-cr-7395-01a-01-ts1.svs"])
def test_it_is_so_on_scanners_files(name, mpp):
    assert _mean_difference(DATA / "slides" / name, mpp) < 2


def test_each_stored_tile_is_decoded_once_and_tasks_start_in_order(tmp_path, monkeypatch):
    reader = GridReader(
        open_slide(write_pyramid(tmp_path / "a.svs", PICTURE, 0.5)), 1.3, None, None
    )
    decoded, real = [], simplejpeg.decode_jpeg
    monkeypatch.setattr(
        simplejpeg, "decode_jpeg", lambda data, **k: decoded.append(k) or real(data, **k)
    )
    for place in np.ndindex(reader.grid.rows, reader.grid.columns):
        reader.read(*place)
    assert decoded == [{"min_width": 128, "min_height": 128}] * 30
    started = []
    in_parallel(started.append, range(120), 1)
    assert started == list(range(120))


@pytest.mark.parametrize("direct", [True, False])
def test_a_bad_tile_is_an_error_and_spoils_no_other(tmp_path, direct):
    path = write_pyramid(tmp_path / "a.svs", PICTURE, 0.5)
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        file.seek(tiff.pages[0].dataoffsets[0] + 3000)
        file.write(
            b"\xff\xd9" * 50
        )  # Its header is sound, so a lenient decoder would fill in grey.
    source = open_slide(path, direct)
    with pytest.raises(DamagedRegion):
        source.read(0, 1, (0, 0, 100, 100))
    np.testing.assert_allclose(
        np.mean(source.read(0, 1, (300, 300, 400, 400))), PICTURE[300:400, 300:400].mean(), atol=1
    )


def test_an_embedded_colour_profile_is_honoured(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # The same profile with its red and blue primaries exchanged, describing pixels stored as BGR.
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    paths = [
        write_pyramid(tmp_path / "a.tiff", PICTURE, 1.3, compression="zlib"),
        write_pyramid(
            tmp_path / "b.tiff",
            PICTURE[..., ::-1].copy(),
            1.3,
            compression="zlib",
            iccprofile=swapped,
        ),
    ]
    plain, profiled = (GridReader(open_slide(path), 1.3, None, None).read(1, 1) for path in paths)
    assert np.abs(plain.astype(int) - profiled).mean() < 1


@needs_tiatoolbox
def test_no_pixel_size_is_taken_from_a_picture_or_made_up(tmp_path):
    Image.fromarray(PICTURE).save(tmp_path / "a.png", dpi=(50_800, 50_800))
    Image.fromarray(PICTURE[:256, :256]).save(tmp_path / "a.jp2")
    synthetic.write_ome_tiff(tmp_path / "a.ome.tif", PICTURE, None)
    assert [open_slide(path).mpp for path in tmp_path.iterdir()] == [None] * 3


def test_a_plain_image_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(image_source, "MAX_WHOLE_PIXELS", 1000)
    Image.fromarray(PICTURE).save(tmp_path / "a.jpg")
    with pytest.raises(SlideError, match="Save it as a tiled TIFF"):
        open_slide(tmp_path / "a.jpg")


@pytest.mark.parametrize("share", [0.00001, 0.001, 0.5, 0.97, 0.9999])
def test_a_copy_cut_anywhere_is_named_as_truncated(tmp_path, share):
    path = write_pyramid(tmp_path / "a.svs", PICTURE, 0.5)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(SlideError, match="is truncated"):
        open_slide(path)


@pytest.mark.parametrize("shrink", [2, 4, 8])
@pytest.mark.parametrize(
    ("order", "layers"), [("LRCP", [10]), ("LRCP", [40, 10]), ("RPCL", [40, 10])]
)
@pytest.mark.parametrize("precincts", [{}, {"precinct_size": (256, 256)}])
def test_jpeg_2000_shrinks_as_its_own_decoder_would(shrink, order, layers, precincts):
    data = io.BytesIO()
    options = {"no_jp2": True, "irreversible": True, "progression": order, "quality_layers": layers}
    Image.fromarray(PICTURE[:240, :240]).save(data, "JPEG2000", **options, **precincts)
    expected = Image.open(data)
    expected.reduce = shrink.bit_length() - 1
    expected.load()
    found = decode_j2k(data.getvalue(), shrink, ycbcr=False)
    np.testing.assert_allclose(found.astype(int), np.asarray(expected), atol=1)
