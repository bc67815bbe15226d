"""OME-Zarr: a pyramid of arrays with named axes and units, or a folder of such pyramids."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from defusedxml import ElementTree

from pachi._plumbing.pixels import Array
from pachi.errors import DamagedRegion, SlideError
from pachi.slides.readers.focus import sharpest
from pachi.slides.readers.ome import declared_order, in_microns
from pachi.slides.readers.samples import Stored, channel_order, in_colour
from pachi.slides.readers.scenes import Picture, join_scenes
from pachi.slides.readers.source import UNDECODABLE, Source
from pachi.slides.readers.tiled import from_levels


def _check_whole(chunk: Path, codec: str) -> None:
    """Blosc and JPEG decode a chunk that is cut short, and make up the rest."""
    with suppress(FileNotFoundError), chunk.open("rb") as file:
        header, length = file.read(16), file.seek(0, os.SEEK_END)
        file.seek(max(0, length - 16))
        if ("blosc" in codec and length < max(16, int.from_bytes(header[12:], "little"))) or (
            "jpeg" in codec and header.startswith(b"\xff\xd8") and b"\xff\xd9" not in file.read()
        ):
            raise DamagedRegion("a chunk is cut short")


def _is_brightfield(channel: Array) -> bool:
    """A fluorescence image is dark and a label mask flat, and either may leave a colour empty."""
    values = channel[::4, ::4]
    return bool(np.median(values) > 80 and (len(np.unique(values)) > 8 or 215 < values.min() < 255))


def _may_be_sparse(arrays: list[Any]) -> bool:
    """Whether absent chunks may be unscanned glass, and not the rest of a copy that is under way.

    A writer leaves out blank chunks only, so the coarser levels must be there to show the tissue.
    """
    if len(arrays) == 1:
        return bool(arrays[0].fill_value)  # Black, the default, is no colour of glass.
    return all(array.nchunks_initialized for array in arrays[1:])


def _stored(
    root: Path, array: Any, axes: str, plane: dict[str, int], mpp: float, sparse: Callable[[], bool]
) -> Stored:
    lengths, steps = (dict(zip(axes, each, strict=True)) for each in (array.shape, array.chunks))
    codec = (
        "" if array.shards else repr(getattr(array.metadata, "codecs", array.compressors)).lower()
    )
    kept = [axis for axis in axes if axis not in plane]
    fill = array.fill_value or 0

    def samples(row: int, column: int) -> Array | None:
        starts = {"Y": row * steps["Y"], "X": column * steps["X"], **plane}
        spans = {a: slice(starts[a], starts[a] + steps[a]) for a in "YX"} | {"C": slice(None)}
        chunks = (
            range(-(-lengths[a] // steps[a])) if a == "C" else [starts[a] // steps[a]] for a in axes
        )
        for place in product(*chunks) if "blosc" in codec or "jpeg" in codec else ():
            _check_whole(root / array.path / array.metadata.encode_chunk_key(place), codec)
        try:
            pixels = array[tuple(plane[a] if a in plane else spans[a] for a in axes)]
        except UNDECODABLE as error:
            raise DamagedRegion(str(error)) from error
        pixels = np.asarray(pixels.transpose([kept.index(a) for a in "YXC"]))
        # A chunk that is absent reads as the fill value.
        blank = [part.flat[0] == fill and (part == fill).all() for part in pixels.T]
        if all(blank) and not sparse():
            raise DamagedRegion("a chunk is absent, and no coarser level shows that it is glass")
        if all(blank):
            return None
        if (
            not fill
            and len(blank) == 3
            and any(blank)
            and _is_brightfield(pixels[..., blank.index(False)])
        ):
            raise DamagedRegion("one colour of a chunk is absent")
        return pixels

    size, tile = (lengths["X"], lengths["Y"]), (steps["X"], steps["Y"])
    return Stored(size, tile, lengths.get("C", 1), array.dtype, samples, mpp)


def _attributes(group: Any) -> Any:
    return group.attrs.get("ome", group.attrs)


def _images(group: Any) -> Iterator[Any]:
    """The groups that hold a pyramid, with numbered ones in the order of their numbers."""
    if "multiscales" in _attributes(group):
        yield group
        return
    for name, child in sorted(group.groups(), key=lambda item: (len(item[0]), item[0])):
        if name != "labels":
            yield from _images(child)


def _pyramids(group: Any) -> list[Any]:
    """Those that start from one array are the same scan, shrunk in different ways."""
    listed = _attributes(group)["multiscales"]
    firsts = [pyramid["datasets"][0]["path"] for pyramid in listed]
    return [listed[firsts.index(first)] for first in dict.fromkeys(firsts)]


def _picture(root: Path, group: Any, pyramid: Any, described: Any) -> Picture:
    """``described`` is its Image element in the OME-XML, if there is one."""
    axes = [a if isinstance(a, dict) else {"name": a} for a in pyramid.get("axes", "tczyx")]
    letters = "".join(axis["name"][0].upper() for axis in axes).replace("S", "C")
    scales = np.ones((len(pyramid["datasets"]), len(axes)))
    for scale, dataset in zip(scales, pyramid["datasets"], strict=True):
        for part in (dataset, pyramid):
            for step in part.get("coordinateTransformations", []):
                scale *= step.get("scale", 1)
    x, y = letters.index("X"), letters.index("Y")
    mpp = in_microns(*((scales[0, n], axes[n].get("unit")) for n in (x, y)))
    arrays = [group[dataset["path"]] for dataset in pyramid["datasets"]]
    channels = _attributes(group).get("omero", {}).get("channels", [])
    order = channel_order(
        [str(channel.get("label", "")) for channel in channels],
        [int(str(channel.get("color") or 0).lstrip("#")[:6], 16) for channel in channels],
    )
    name = f"{pyramid.get('name', '')} {group.basename}"
    if described is not None:
        order, name = order or declared_order(described), f"{name} {described.get('Name', '')}"

    sparse = cache(partial(_may_be_sparse, arrays))

    def open_plane(plane: dict[str, int]) -> Source:
        levels = zip(arrays, scales[:, x].tolist(), strict=True)
        stored = [_stored(root, array, letters, plane, scale, sparse) for array, scale in levels]
        return replace(from_levels("ome-zarr", in_colour(stored, order, None)), mpp=mpp)

    others = {a: n for a, n in zip(letters, arrays[0].shape, strict=True) if a not in "CYX"}
    planes = [dict(zip(others, at, strict=True)) for at in np.ndindex(*others.values())]
    opened = partial(sharpest, [partial(open_plane, plane) for plane in planes])
    size = arrays[0].shape[x], arrays[0].shape[y]
    return Picture(name, size, mpp, True, len(arrays) > 1, opened)


def open_ome_zarr(path: Path) -> Source:
    from imagecodecs.numcodecs import register_codecs

    register_codecs(verbose=False)
    groups = list(_images(zarr.open_group(path, mode="r")))
    described = []
    if (xml := path / "OME" / "METADATA.ome.xml").is_file():
        described = ElementTree.parse(xml).findall("{*}Image")
    if len(groups) < max(1, len(described)):
        raise SlideError(
            f"holds {len(groups)} of {max(1, len(described))} OME-Zarr image(s). Copy the whole "
            "folder again, with its hidden files."
        )
    described += [None] * (len(groups) - len(described))
    return join_scenes(
        [
            _picture(path, group, pyramid, image)
            for group, image in zip(groups, described, strict=True)
            for pyramid in _pyramids(group)
        ]
    )
