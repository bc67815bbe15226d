import numpy as np
import pytest
from sklearn import metrics as reference

from pachi.evaluation.metrics import METRICS, scores, with_intervals


def _draw(classes, seed):
    rng = np.random.default_rng(seed)
    truth = rng.integers(classes, size=200)
    counts = rng.integers(1, 6, (200, classes)) + 2 * np.eye(classes)[truth]  # Many ties.
    return truth, counts / counts.sum(axis=1, keepdims=True), rng.integers(1, 4, 200).astype(float)


@pytest.mark.parametrize("classes", [2, 4, 8])
def test_metrics_agree_with_scikit_learn(classes):
    truth, probabilities, weights = _draw(classes, classes)
    called, weighted = probabilities.argmax(axis=1), {"sample_weight": weights}
    average = "binary" if classes == 2 else "macro"
    precision, recall, f1, _ = reference.precision_recall_fscore_support(
        truth, called, average=average, **weighted
    )
    (tn, fp), (_, tp) = reference.multilabel_confusion_matrix(truth, called, **weighted).transpose(
        1, 2, 0
    )
    ranked = probabilities[:, 1] if classes == 2 else probabilities
    expected = {
        "accuracy": reference.accuracy_score(truth, called, **weighted),
        "accuracy_one_vs_rest": np.mean((tn + tp) / weights.sum()),
        "balanced_accuracy": reference.balanced_accuracy_score(truth, called, **weighted),
        "sensitivity": recall,
        "specificity": (tn / (tn + fp))[1] if classes == 2 else np.mean(tn / (tn + fp)),
        "precision": precision,
        "f1": f1,
        "auc": reference.roc_auc_score(truth, ranked, multi_class="ovr", **weighted),
    }
    found = scores(truth, probabilities, weights=weights)
    assert tuple(found) == METRICS
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_calibration_error_is_the_gap_between_confidence_and_accuracy():
    probabilities = np.array([[0.95, 0.05]] * 4 + [[0.35, 0.65]] * 4)
    truth = np.array([0, 0, 0, 1, 1, 1, 1, 1])
    assert scores(truth, probabilities)["calibration_error"] == pytest.approx((0.2 + 0.35) / 2)


def test_no_call_is_a_miss():
    found = scores(
        np.array([0, 0, 1, 1]), np.eye(2)[[0, 0, 1, 1]], predicted=np.array([0, 2, 1, 2])
    )
    assert found["sensitivity"] == found["specificity"] == found["accuracy"] == 0.5


def test_intervals_follow_patients_not_images():
    truth, probabilities, _ = _draw(2, 0)
    repeated = np.arange(200) % 10
    truth, probabilities = truth[repeated], probabilities[repeated]
    by_image, by_patient = (
        with_intervals(truth, probabilities, g)["accuracy"] for g in (np.arange(200), repeated)
    )
    assert by_patient[2] - by_patient[1] > 3 * (by_image[2] - by_image[1]) > 0
