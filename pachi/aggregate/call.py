"""The decision: what every way of calling a slide gives, and when no call is safe."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from pachi._plumbing.pixels import Array
from pachi.aggregate.tiles import TileMap
from pachi.models.rules import Rule

MIN_TILES = 3
MAX_UNSEEN_SHARE = 0.5  # With more of the tissue than this unseen, finding nothing says nothing.


def answer_columns(classes: Sequence[str]) -> list[str]:
    return ["predicted", *(f"prob_{name}" for name in classes)]


def answer_cells(classes: Sequence[str], probabilities: Array) -> dict[str, Any]:
    """What every slide and patient with tiles gets, called or not."""
    cells = classes[int(probabilities.argmax())], *probabilities.round(4).tolist()
    return dict(zip(answer_columns(classes), cells, strict=True))


@dataclass(frozen=True)
class Call:
    category: str  # Empty if no call is safe; ``reason`` then says why.
    reason: str
    support: Array  # For each tile, whether the call rests on it.
    probabilities: Array  # Of the whole slide, whether or not there is a call.


class SlideCaller(Protocol):
    def call(self, tiles: TileMap) -> Call: ...

    def describe(self) -> str:
        """Its rule, for a paper's methods."""


def if_safe(call: Call, tiles: TileMap, rule: Rule, unseen_mm2: float = 0, doubt: str = "") -> Call:
    """Finding no tumour counts only if enough was seen. ``doubt`` is a reason why it was not."""
    seen = tiles.areas_mm2.sum()
    if rule.tumour and len(tiles) < MIN_TILES:
        doubt = f"Too little tissue: {len(tiles)} usable tile(s), and a call needs {MIN_TILES}."
    elif not call.category or call.category in rule.tumour:
        return call
    elif seen < MIN_TILES * tiles.tile_mm2 / 2:  # Tiles may be mostly glass.
        verb = "clear" if rule.tumour else "call"
        doubt = f"Too little tissue to {verb} the slide: {seen:.2g} mm²."
    elif (share := unseen_mm2 / (unseen_mm2 + seen)) > MAX_UNSEEN_SHARE:
        other = "a worse" if rule.tumour else "another"
        doubt = (
            f"{share:.0%} of the tissue is excluded as unfit to judge, so {other} finding than "
            f"{call.category} cannot be ruled out."
        )
    return replace(call, category="", reason=doubt) if doubt else call
