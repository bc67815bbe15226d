"""How much smaller each level of a pyramid is than the first.

The ratio of their sizes is wrong where levels are padded to whole tiles, by up to a half.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

Size = tuple[int, int]  # Width and height.


def _ratio(base: Size, size: Size) -> float:
    return (base[0] / size[0] + base[1] / size[1]) / 2


def in_proportion(base: Size, size: Size) -> bool:
    """Whether one factor gives both sides, but for rounding."""
    least = max(whole / (part + 2) for whole, part in zip(base, size, strict=True))
    return all(least * (part - 2) <= whole for whole, part in zip(base, size, strict=True))


def _pads_to(base: Size, size: Size, tile: Size, factor: float) -> bool:
    """Whether the first level, itself perhaps padded, comes to ``size`` when shrunk and padded."""
    return all(
        (whole - step) / factor - 1 <= part <= whole / factor + step
        for whole, part, step in zip(base, size, tile, strict=True)
    )


def true_factor(
    base: Size, size: Size, tile: Size, finer: float, stated: Callable[[], float | None]
) -> float | None:
    """A level's factor, or None if it cannot be known. ``finer`` is that of the level before."""
    proportional = in_proportion(base, size)
    if proportional and (size[0] % tile[0] or size[1] % tile[1]):
        return _ratio(base, size)
    # Writers also copy the first level's pixel size, or work one out from the padded sides.
    naive = (base[0] / size[0], base[1] / size[1], _ratio(base, size))
    factor = stated()
    if factor and (factor < 1.1 * finer or not _pads_to(base, size, tile, factor)):
        factor = None
    if factor and not any(math.isclose(factor, each, rel_tol=1e-3) for each in naive):
        return factor
    whole = round(finer)
    fits = [whole * n for n in range(2, 65) if _pads_to(base, size, tile, whole * n)]
    if len(fits) == 1 or (factor and round(factor, 2) in fits):
        return fits[0] if len(fits) == 1 else factor
    return _ratio(base, size) if proportional and not fits else None


def true_factors(
    sizes: Sequence[Size], tiles: Sequence[Size], stated: Callable[[int], float | None]
) -> dict[int, float]:
    """By level. One whose factor is in doubt is left out, and a finer one serves in its place."""
    factors = {0: 1.0}
    for n in range(1, len(sizes)):
        finer = max(factors.values())
        factor = true_factor(sizes[0], sizes[n], tiles[n], finer, partial(stated, n))
        if factor and factor > finer:
            factors[n] = factor
    return factors


def unpadded(base: Size, size: Size, factor: float) -> Size:
    return min(size[0], math.ceil(base[0] / factor)), min(size[1], math.ceil(base[1] / factor))


def could_be_level(base: Size, size: Size, tile: Size) -> bool:
    """Whether a smaller picture has the shape of a level, padded or not."""
    if in_proportion(base, size) or math.isclose(
        base[0] * size[1], base[1] * size[0], rel_tol=0.005
    ):
        return True
    least = max(
        (whole - step) / (part + 1) for whole, part, step in zip(base, size, tile, strict=True)
    )
    padded = not (size[0] % tile[0] or size[1] % tile[1])
    return padded and _pads_to(base, size, tile, max(1, least + 1e-6))
