"""Colours that colour-blind readers can tell apart, from Okabe and Ito's palette."""

from collections.abc import Sequence

PALETTE = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#56B4E9", "#CC79A7", "#F0E442", "#000000")
ATTENTION_COLOURS = ("#56B4E9", "#FFF3B0", "#F0C442", "#E67F00", "#A50F15")  # From the least up.
_BETWEEN = ("#009E73", "#F0E442", "#0072B2", "#E69F00", "#CC79A7")


def class_colours(classes: Sequence[str]) -> dict[str, str]:
    """The background is always sky blue, and the most severe class vermilion."""
    between = (_BETWEEN[n % len(_BETWEEN)] for n in range(len(classes) - 2))
    return dict(zip(classes, ["#56B4E9", *between, "#D55E00"], strict=True))
