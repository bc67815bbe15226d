"""Classification metrics, with intervals from resampling patients."""

from collections.abc import Callable

import numpy as np
import sklearn.metrics

from pachi._plumbing.pixels import Array

CALIBRATION_BINS = 10
RESAMPLES = 200
# A class is named where so many held-out patients were right this often, and surely that often.
MIN_PATIENTS, MIN_PRECISION, MIN_LOWER_BOUND = 4, 0.8, 0.65
METRICS = (
    *("accuracy", "accuracy_one_vs_rest", "balanced_accuracy", "sensitivity", "specificity"),
    *("precision", "f1", "auc", "calibration_error"),
)


def confusion_matrix(
    truth: Array, predicted: Array, size: int, weights: Array | None = None
) -> Array:
    """Rows are true classes, and columns predicted ones."""
    return np.asarray(
        sklearn.metrics.confusion_matrix(
            truth, predicted, labels=np.arange(size), sample_weight=weights
        )
    )


def auc(positive: Array, score: Array, weights: Array) -> float:
    if not (weights[~positive].any() and weights[positive].any()):
        return np.nan
    false, found, _ = sklearn.metrics.roc_curve(
        positive, score, sample_weight=weights, drop_intermediate=False
    )
    return float(np.trapezoid(found, false))


def scores(
    truth: Array, probabilities: Array, predicted: Array | None = None, weights: Array | None = None
) -> dict[str, float]:
    """Means over the classes that occur in ``truth``, each taken against the rest.

    ``predicted`` defaults to the most probable class. One past the last class stands for no call,
    which counts as a miss. With two classes, the second is the positive one.
    """
    classes = probabilities.shape[1]
    weights = np.ones(len(truth)) if weights is None else weights
    top = probabilities.argmax(axis=1)
    matrix = confusion_matrix(truth, top if predicted is None else predicted, classes + 1, weights)
    present, total = np.flatnonzero(matrix.sum(axis=1)), weights.sum()
    right, actual, called = (v[present] for v in (matrix.diagonal(), matrix.sum(1), matrix.sum(0)))
    rightly_not = total - actual - called + right
    with np.errstate(invalid="ignore"):
        per_class = {
            "sensitivity": right / actual,
            "specificity": rightly_not / (total - actual),
            "precision": np.nan_to_num(right / called),
            "f1": 2 * right / (actual + called),
        }
    if classes == len(present) == 2:
        per_class = {name: values[1:] for name, values in per_class.items()}
        per_class["specificity"] = (right / actual)[:1]
    confidence = probabilities.max(axis=1)
    bins = np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    gaps = np.bincount(bins, weights * ((top == truth) - confidence))
    return {
        "accuracy": float(right.sum() / total),
        "accuracy_one_vs_rest": float((right + rightly_not).mean() / total),
        "balanced_accuracy": float((right / actual).mean()),
        **{name: float(values.mean()) for name, values in per_class.items()},
        "auc": float(np.mean([auc(truth == n, probabilities[:, n], weights) for n in present])),
        "calibration_error": float(np.abs(gaps).sum() / total),
    }


@sklearn.config_context(assume_finite=True, skip_parameter_validation=True)  # type: ignore[untyped-decorator]
def resampled(
    measure: Callable[[Array], dict[str, float]], groups: Array
) -> dict[str, tuple[float, float, float]]:
    """Each figure with its 95% interval, from drawing whole groups with replacement.

    ``measure`` gives the figures for a weight of each item.
    """
    names, member_of = np.unique(groups, return_inverse=True)
    rng, draws = np.random.default_rng(0), []
    for _ in range(RESAMPLES if len(names) > 1 else 0):
        weights = np.bincount(rng.integers(len(names), size=len(names)), minlength=len(names))
        draws.append(measure(weights[member_of].astype(float)))
    result = {}
    for name, value in measure(np.ones(len(groups))).items():
        finite = [draw[name] for draw in draws if np.isfinite(draw[name])]
        low, high = np.percentile(finite, [2.5, 97.5]) if finite else [np.nan] * 2
        result[name] = value, float(low), float(high)
    return result


def with_intervals(
    truth: Array, probabilities: Array, groups: Array, predicted: Array | None = None
) -> dict[str, tuple[float, float, float]]:
    return dict(resampled(lambda weights: scores(truth, probabilities, predicted, weights), groups))


def _wilson_lower(share: float, count: int) -> float:
    z = 1.645
    spread = z * np.sqrt(share * (1 - share) / count + z**2 / (4 * count**2))
    return float((share + z**2 / (2 * count) - spread) / (1 + z**2 / count))


def reliable_confidence(
    confidence: Array,
    right: Array,
    patients: Array,
    weights: Array | None = None,
    lowest: float = 0.5,
) -> float | None:
    """The lowest confidence from which held-out answers were reliably right, if there is one."""
    weights = np.ones(len(right)) if weights is None else weights
    for level in np.arange(lowest, 0.96, 0.05):
        if (count := len(set(patients[(named := confidence >= level)]))) >= MIN_PATIENTS:
            share = min(1.0, float(np.average(right[named], weights=weights[named])))
            if share >= MIN_PRECISION and _wilson_lower(share, count) >= MIN_LOWER_BOUND:
                return round(float(level), 2)
    return None
