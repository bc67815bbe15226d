"""Decoding a JPEG 2000 tile at a half, a quarter or an eighth of its size."""

import io
import struct

import imagecodecs
import numpy as np
from PIL import Image

from pachi._plumbing.pixels import Array

_START = b"\xff\x4f\xff\x51"  # Of the codestream, and of its size segment.
_CODING_STYLE, _TILE_PART = b"\xff\x52", b"\xff\x90"
_HARMLESS_SEGMENTS = (b"\xff\x51", b"\xff\x5c", b"\xff\x5d", b"\xff\x64")  # Size, steps, comment.
_LRCP, _RLCP, _RPCL = 0, 1, 2


def _with_fewer_levels(stream: bytes, halvings: int) -> bytes | None:
    """The same stream, declared as the smaller image that its first packets make up.

    That holds only where the finest wavelet levels come last. Otherwise this gives None.
    """
    edited, at, style = bytearray(stream), 2, 0
    while (marker := stream[at : at + 2]) != _TILE_PART:
        if marker == _CODING_STYLE:
            style = at
        elif marker not in _HARMLESS_SEGMENTS:
            return None
        at += 2 + int.from_bytes(stream[at + 2 : at + 4])
    if not style or stream[at + 12 : at + 14] != b"\xff\x93":  # The data must follow at once.
        return None
    precincts, order, layers, _, levels = struct.unpack_from(">BBHBB", stream, style + 4)
    sizes = struct.unpack_from(">8I", stream, 8)
    finest_last = order in (_RLCP, _RPCL) or (order, layers) == (_LRCP, 1)
    one_tile = sizes[:4] == sizes[4:] and not any(sizes[2:4])
    if levels < halvings or not finest_last or not one_tile:
        return None
    struct.pack_into(">8I", edited, 8, *(size >> halvings for size in sizes))
    edited[style + 9] = levels - halvings
    if precincts & 1:  # A byte for each level's precinct size ends the segment.
        length = 13 + levels - halvings
        struct.pack_into(">H", edited, style + 2, length)
        del edited[style + 2 + length : style + 2 + length + halvings]
    return bytes(edited)


def decode_j2k(data: bytes, shrink: int, ycbcr: bool) -> Array:
    """RGB. imagecodecs is three times as fast as Pillow, but only Pillow can be asked to shrink."""
    stream, halvings = data[data.index(_START) :], shrink.bit_length() - 1
    if smaller := _with_fewer_levels(stream, halvings) if halvings else stream:
        pixels = np.asarray(imagecodecs.jpeg2k_decode(smaller))
    else:
        with Image.open(io.BytesIO(stream), formats=["JPEG2000"]) as image:
            setattr(image, "reduce", halvings)  # noqa: B010
            image.load()
            pixels = np.asarray(image)
    # Both convert from YCbCr by themselves only where chroma is subsampled.
    if ycbcr and stream[46:48] == b"\x01\x01":
        size = pixels.shape[1], pixels.shape[0]
        return np.asarray(Image.frombytes("YCbCr", size, pixels.tobytes()).convert("RGB"))
    return pixels
