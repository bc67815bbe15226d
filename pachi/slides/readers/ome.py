"""OME-TIFF and OME-Zarr: both are a pyramid of arrays, with named axes and units."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
import zarr
from defusedxml import ElementTree
from PIL import Image

from pachi._plumbing.pixels import from_array
from pachi.errors import DamagedRegion, NotJudged
from pachi.slides.readers.source import Rect, Source, shrinking

_MICRONS = {
    **dict.fromkeys(("µm", "μm", "um", "micrometer", "micron"), 1.0),
    **dict.fromkeys(("nm", "nanometer"), 1e-3),
    **dict.fromkeys(("mm", "millimeter"), 1e3),
    **dict.fromkeys(("cm", "centimeter"), 1e4),
    **dict.fromkeys(("m", "meter"), 1e6),
}


def _mpp(*sizes_and_units: tuple[Any, Any]) -> tuple[float, float] | None:
    if not all(size and unit in _MICRONS for size, unit in sizes_and_units):
        return None
    x, y = (float(size) * _MICRONS[unit] for size, unit in sizes_and_units)
    return x, y


def _from_arrays(
    name: str, arrays: Sequence[Any], axes: str, mpp: tuple[float, float] | None, icc: bytes | None
) -> Source:
    """``axes`` has a letter for each dimension. Of any but colour, Y and X, the middle is read."""
    lengths = dict(zip(axes, arrays[0].shape, strict=True))
    colour = "S" if "S" in axes else "C"
    channels = lengths.get(colour, 1)
    # A fourth sample is alpha, but a fourth channel is a fluorophore.
    if channels not in ((3, 4) if colour == "S" else (3,)) or arrays[0].dtype.kind != "u":
        raise NotJudged(
            f"is not a colour scan: it has {channels} channel(s) of {arrays[0].dtype}, as a "
            "fluorescence image or a label mask does."
        )
    sizes = [(array.shape[axes.index("X")], array.shape[axes.index("Y")]) for array in arrays]
    kept = [axis for axis in axes if axis in ("Y", "X", colour)]

    def read(level: int, rect: Rect) -> Image.Image:
        spans = {"X": slice(rect[0], rect[2]), "Y": slice(rect[1], rect[3]), colour: slice(None)}
        try:
            pixels = arrays[level][tuple(spans.get(axis, lengths[axis] // 2) for axis in axes)]
        except (RuntimeError, ValueError) as error:
            raise DamagedRegion(str(error)) from error
        pixels = np.ascontiguousarray(pixels.transpose([kept.index(a) for a in ("Y", "X", colour)]))
        return from_array(pixels)

    return Source(name, sizes, shrinking(read, sizes), mpp=mpp, icc_profile=icc)


def open_ome_tiff(path: Path) -> Source:
    tiff = tifffile.TiffFile(path)
    # The largest image is the slide; the others are its label and macro.
    number, series = max(enumerate(tiff.series), key=lambda item: item[1].size)
    pixels = ElementTree.fromstring(tiff.ome_metadata).findall("{*}Image/{*}Pixels")[number]
    mpp = _mpp(
        *((pixels.get(f"PhysicalSize{a}"), pixels.get(f"PhysicalSize{a}Unit", "µm")) for a in "XY")
    )
    tiff.filehandle.set_lock(True)
    arrays = [zarr.open_array(series.aszarr(level=n), mode="r") for n in range(len(series.levels))]
    return _from_arrays("ome-tiff", arrays, series.axes, mpp, series.keyframe.iccprofile)


def open_ome_zarr(path: Path) -> Source:
    from imagecodecs.numcodecs import register_codecs

    register_codecs(verbose=False)
    group: Any = zarr.open_group(path, mode="r")
    if "multiscales" not in group.attrs.get("ome", group.attrs):
        group = group["0"]  # bioformats2raw puts the slide first, before its label and macro.
    pyramid = group.attrs.get("ome", group.attrs)["multiscales"][0]
    axes = [a if isinstance(a, dict) else {"name": a} for a in pyramid.get("axes", "tczyx")]
    scale = np.ones(len(axes))
    for part in (pyramid["datasets"][0], pyramid):
        for step in part.get("coordinateTransformations", []):
            scale *= step.get("scale", 1)
    letters = "".join(axis["name"][0].upper() for axis in axes)
    mpp = _mpp(*((scale[letters.index(a)], axes[letters.index(a)].get("unit")) for a in "XY"))
    arrays = [group[dataset["path"]] for dataset in pyramid["datasets"]]
    return _from_arrays("ome-zarr", arrays, letters, mpp, None)
