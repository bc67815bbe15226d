"""The vote on a called slide's subtype."""

from collections.abc import Sequence

import numpy as np

from pachi._plumbing.pixels import Array
from pachi.aggregate.call import Call
from pachi.models.rules import CallRule

UNDETERMINED = "undetermined"


def among(probabilities: Array, classes: Sequence[str], allowed: Sequence[str]) -> Array:
    """Probabilities given that the class is one of ``allowed``."""
    kept = (probabilities + 1e-12) * np.isin(classes, allowed)
    return np.asarray(kept / kept.sum(axis=-1, keepdims=True))


def vote_subtype(
    call: Call, areas_mm2: Array, probabilities: Array, classes: Sequence[str], rule: CallRule
) -> tuple[Array, str] | None:
    """The lesion tiles' mean among the subtypes that fit, and the subtype that it carries."""
    if call.category not in rule.subtypes:
        return None
    votes = among(probabilities[call.support], classes, rule.subtypes[call.category])
    mean = np.average(votes, axis=0, weights=areas_mm2[call.support])
    needed = rule.subtype_confidence.get(call.category)
    carried = needed is not None and mean.max() >= needed
    return mean, classes[int(mean.argmax())] if carried else UNDETERMINED
