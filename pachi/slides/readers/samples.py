"""From stored samples of any depth and channel order to 8-bit RGB."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from pachi._plumbing.pixels import Array, full_scale, is_alpha, on_white, to_8_bits
from pachi.errors import DamagedRegion, NotJudged
from pachi.slides.readers.levels import Size
from pachi.slides.readers.tiled import Level, shrunk

_PRIMARIES = ("red", "green", "blue")
_PROBE_TILES, _PROBE_TRIES, _PROBE_PIXELS = 12, 2000, 20_000_000


@dataclass(frozen=True)
class Stored:
    """A level as it is in the file."""

    size: Size
    tile: Size
    channels: int
    dtype: np.dtype[np.generic]
    # (row, column) to rows x columns x channels, or None if absent. Raises DamagedRegion.
    samples: Callable[[int, int], Array | None]
    mpp: float | None = None


def channel_order(names: Sequence[str], colours: Sequence[int]) -> list[int] | None:
    """Which channels are red, green and blue, if their names or 0xRRGGBB colours say so."""
    names = [name.strip().casefold() for name in names]
    for found, wanted in (
        (names, _PRIMARIES),
        (names, "rgb"),
        (colours, (255 << 16, 255 << 8, 255)),
    ):
        if all(list(found).count(each) == 1 for each in wanted):
            return [list(found).index(each) for each in wanted]
    return None


def _probe(level: Stored) -> Array:
    """N x channels samples from all over a level."""
    columns, rows = (-(-side // step) for side, step in zip(level.size, level.tile, strict=True))
    found = [np.zeros((0, level.channels), level.dtype)]
    wanted = min(_PROBE_TILES, 1 + _PROBE_PIXELS // (level.tile[0] * level.tile[1]))
    for index in np.random.default_rng(0).permutation(rows * columns)[:_PROBE_TRIES].tolist():
        row, column = divmod(index, columns)
        with suppress(DamagedRegion):
            if (tile := level.samples(row, column)) is not None:
                height, width = (
                    level.size[1] - row * len(tile),
                    level.size[0] - column * level.tile[0],
                )
                found.append(tile[: max(1, height) : 3, :width:3].reshape(-1, level.channels))
        if len(found) > wanted:
            break
    return np.concatenate(found)


def _is_bright(sample: Array, top: int) -> bool:
    return bool(10 * np.count_nonzero(sample.min(axis=1) > top / 3) > len(sample))


def in_colour(
    levels: Sequence[Stored], order: list[int] | None = None, tagged_alpha: bool | None = None
) -> list[Level]:
    """Depth and alpha are taken from the samples, since files misstate both.

    ``tagged_alpha`` is None where channels are not the samples of one colour pixel.
    """
    channels, dtype = levels[0].channels, levels[0].dtype
    refusal = NotJudged(
        f"is not a colour scan: it has {channels} channel(s) of {dtype}, as a fluorescence image "
        "or a label mask does."
    )
    if channels not in (3, 4):
        raise refusal
    if dtype.kind != "u":
        raise NotJudged(
            f"has samples of {dtype}, as a processed or fluorescence image does, and a scan has "
            "unsigned integers. If it is H&E, export it as 8-bit RGB."
        )
    order = order if order and max(order) < channels else [0, 1, 2]
    top, alpha = 255, None
    if channels == 4 or dtype.itemsize > 1:
        sample = _probe(levels[-1])
        top = full_scale(sample[:, order])
        if channels == 4:
            (fourth,) = {0, 1, 2, 3} - set(order)
            if tagged_alpha and is_alpha(sample[:, fourth], sample[:, order[1]]):
                alpha = fourth
            # A fourth fluorophore, or a filler beside a brightfield picture?
            elif tagged_alpha is None and not _is_bright(sample[:, order], top):
                raise refusal

    def level(stored: Stored) -> Level:
        def decode(row: int, column: int, shrink: int) -> Array | None:
            if (samples := stored.samples(row, column)) is None:
                return None
            rgb = to_8_bits(
                samples if channels == 3 and order == [0, 1, 2] else samples[..., order], top
            )
            if alpha is not None:
                rgb = on_white(rgb, samples[..., alpha])
            return shrunk(np.ascontiguousarray(rgb), shrink)

        return Level(stored.size, stored.tile, decode, stored.mpp)

    return [level(stored) for stored in levels]
