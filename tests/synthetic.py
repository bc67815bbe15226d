"""Small slides and datasets, drawn from seeds."""

import io

import numpy as np
import pydicom
import tifffile
import zarr
from PIL import Image, ImageCms, ImageDraw
from pydicom.encaps import encapsulate
from pydicom.uid import JPEGBaseline8Bit, VLWholeSlideMicroscopyImageStorage, generate_uid

from pachi.slides.pyramid import write_pyramid
from pachi.slides.readers.formats import open_slide
from pachi.slides.stain import default_target
from pachi.slides.survey import GridReader, survey_slide
from pachi.slides.tiling import Tiler

MPP = 1.3
TILE = 224
GLASS = 243
# How many nuclei a tile has, and their radius: what the tiny model learns to tell apart.
KINDS = {"normal": (40, 3), "benign": (45, 9), "in_situ": (420, 2), "invasive": (330, 6)}
LETTERS = {"n": "normal", "b": "benign", "s": "in_situ", "X": "invasive"}


def tissue(kind, seed=0, size=(TILE, TILE), stroma=(228, 155, 198), nucleus=(95, 55, 145)):
    count, radius = KINDS.get(kind, kind)
    rng = np.random.default_rng(seed)
    fibres = Image.fromarray(rng.normal(1, 0.25, (size[1] // 3, size[0] // 3)).astype("f4"))
    thickness = np.asarray(fibres.resize(size, Image.Resampling.BICUBIC))[..., None].clip(0)
    image = Image.fromarray((GLASS * (np.array(stroma) / GLASS) ** thickness).astype("u1"))
    draw = ImageDraw.Draw(image)
    for x, y in rng.random((count * size[0] * size[1] // TILE**2, 2)) * size:
        draw.circle((x, y), radius, tuple(int(v) for v in nucleus + rng.integers(-14, 14)))
    for x, y in rng.random((3 * size[0] * size[1] // TILE**2, 2)) * size:
        draw.circle((x, y), 9, (GLASS,) * 3)
    return np.asarray(image)


def section(*rows, seed=0, **colours):
    """Tissue on glass at the model's scale, a letter a tile, within a tile of margin."""
    pixels = np.full(((len(rows) + 2) * TILE, (len(rows[0]) + 2) * TILE, 3), GLASS, np.uint8)
    for y, row in enumerate(rows, 1):
        for x, letter in enumerate(row, 1):
            if letter in LETTERS:
                tile = tissue(LETTERS[letter], (seed, y, x), **colours)
                pixels[y * TILE :, x * TILE :][:TILE, :TILE] = tile
    return pixels


def at_mpp(pixels, mpp, from_mpp=MPP):
    x, y = mpp if isinstance(mpp, tuple) else (mpp, mpp)
    size = round(pixels.shape[1] * from_mpp / x), round(pixels.shape[0] * from_mpp / y)
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC))


def write_slide(path, *rows, seed=0):
    return write_pyramid(path, section(*(rows or ("nn", "nn")), seed=seed), MPP)


def surveyed(path, model_mpp=MPP):
    """A slide's reader, and its survey once every tile has been looked at."""
    reader = GridReader(open_slide(path), model_mpp, None, None)
    survey = survey_slide(reader, None, 1)
    tiler = Tiler(reader, survey, default_target("none"))
    tiler.tiles(slice(0, len(tiler.places)))
    return reader, survey


def write_ome_tiff(path, pixels, mpp, unit="µm"):
    sizes = {f"PhysicalSize{a}": mpp for a in "XY"} | {f"PhysicalSize{a}Unit": unit for a in "XY"}
    options = {"tile": (256, 256), "compression": "zlib", "photometric": "rgb"}
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(pixels, subifds=1, metadata=sizes if mpp else {}, **options)
        tiff.write(np.asarray(Image.fromarray(pixels).reduce(4)), subfiletype=1, **options)
    return path


def write_ome_zarr(path, pixels, mpp, version=2):
    """Five dimensions, as bioformats2raw writes them."""
    axes = [{"name": n} for n in "tcz"] + [{"name": n, "unit": "micrometer"} for n in "yx"]
    datasets = [
        {"path": str(n), "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 1, s, s]}]}
        for n, s in enumerate((mpp, 4 * mpp))
    ]
    metadata = {"multiscales": [{"axes": axes, "datasets": datasets}]}
    attributes = metadata if version == 2 else {"ome": metadata}
    group = zarr.create_group(path, zarr_format=version, attributes=attributes)
    for number, factor in enumerate((1, 4)):
        level = np.asarray(Image.fromarray(pixels).reduce(factor)).transpose(2, 0, 1)
        group.create_array(str(number), data=level[None, :, None], chunks=(1, 1, 1, 512, 512))
    return path


def _dataset(**values):
    dataset = pydicom.Dataset()
    dataset.update(values)
    return dataset


def write_dicom(folder, pixels, mpp, stem="level", padded=False):
    folder.mkdir(parents=True, exist_ok=True)
    series = generate_uid()
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for number, factor in enumerate((1, 4)):
        image, frames = Image.fromarray(pixels).reduce(factor), []
        if padded:
            whole = tuple(side + -side % 256 for side in image.size)
            image = image.transform(
                whole, Image.Transform.EXTENT, (0, 0, *whole), fillcolor=(GLASS,) * 3
            )
        for y in range(0, image.height, 256):
            for x in range(0, image.width, 256):
                frames.append(io.BytesIO())
                image.crop((x, y, x + 256, y + 256)).save(
                    frames[-1], "JPEG", quality=92, subsampling=1
                )
        spacing = [round(mpp * factor / 1000, 8)] * 2
        dataset = _dataset(
            SOPClassUID=VLWholeSlideMicroscopyImageStorage,
            SOPInstanceUID=generate_uid(),
            SeriesInstanceUID=series,
            ImageType=["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
            DimensionOrganizationType="TILED_FULL",
            TotalPixelMatrixColumns=image.width,
            TotalPixelMatrixRows=image.height,
            TotalPixelMatrixFocalPlanes=1,
            NumberOfFrames=len(frames),
            Rows=256,
            Columns=256,
            SamplesPerPixel=3,
            PhotometricInterpretation="YBR_FULL_422",
            PlanarConfiguration=0,
            BitsAllocated=8,
            BitsStored=8,
            HighBit=7,
            PixelRepresentation=0,
            OpticalPathSequence=[_dataset(ICCProfile=profile)],
            SharedFunctionalGroupsSequence=[
                _dataset(PixelMeasuresSequence=[_dataset(PixelSpacing=spacing)])
            ],
            PixelData=encapsulate([frame.getvalue() for frame in frames]),
        )
        dataset.file_meta = pydicom.FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = JPEGBaseline8Bit
        dataset.save_as(folder / f"{stem}{number}.dcm", enforce_file_format=True)
    return folder


def write_leica(path, pixels, mpp, offset):
    """A scan that starts ``offset`` pixels into the glass, which OpenSlide gives as its bounds."""
    nm, (height, width), (x, y) = round(mpp * 1000), pixels.shape[:2], offset
    description = f"""<?xml version="1.0"?>
<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
<collection sizeX="{(width + x + 500) * nm}" sizeY="{(height + y + 500) * nm}"><image>
<pixels sizeX="{width}" sizeY="{height}"><dimension sizeX="{width}" sizeY="{height}" r="0" ifd="0"/></pixels>
<view sizeX="{width * nm}" sizeY="{height * nm}" offsetX="{x * nm}" offsetY="{y * nm}"/>
<scanSettings><objectiveSettings><objective>20</objective></objectiveSettings><illuminationSettings>
<illuminationSource>brightfield</illuminationSource></illuminationSettings></scanSettings>
</image></collection></scn>"""  # noqa: E501
    resolution = {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "centimeter"}
    options = {"tile": (256, 256), "compression": "jpeg", "metadata": None}
    tifffile.imwrite(path, pixels, description=description, **resolution, **options)
    return path


def spoil_tiles(path, indices, level=0):
    """Overwrite some stored tiles of a TIFF with zeros."""
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages[level]
        spans = [(page.dataoffsets[n], page.databytecounts[n]) for n in indices]
    with open(path, "r+b") as file:
        for offset, length in spans:
            file.seek(offset)
            file.write(bytes(length))
    return path


def _save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_patches(folder, kinds, count, size=(2 * TILE, TILE)):
    for number, (label, kind) in enumerate(kinds.items()):
        for n in range(count):
            _save(folder / label / f"{n:02}.png", tissue(kind, (number, n), size))
    return folder


def write_bach(folder):
    """Ten training and three test images a class, under BACH's names."""
    names = {
        "Normal/n": ("normal", 46),
        "Benign/b": ("benign", 42),
        "InSitu/is": ("in_situ", 40),
        "Invasive/iv": ("invasive", 41),
    }
    for prefix, (kind, first_test) in names.items():
        for n in (*range(1, 11), *range(first_test, first_test + 3)):
            _save(
                folder / "Photos" / f"{prefix}{n:03}.jpg",
                tissue(kind, (len(prefix), n), (662, 496)),
            )
    return folder


def write_breakhis(folder):
    """Two benign and two malignant subtypes, of five patients each, at 100X."""
    kinds = {"B_A": "benign", "B_F": "normal", "M_DC": "invasive", "M_LC": "in_situ"}
    for number, (code, kind) in enumerate(kinds.items()):
        for case in range(5):
            for n in (1, 2):
                name = f"SOB_{code}-14-{number + 1}0{case}AB-100-00{n}.png"
                _save(folder / "100X" / name, tissue(kind, (number, case, n), (485, 318)))
    return folder
