import numpy as np
import pytest

from pachi.aggregate.call import call_slide
from pachi.aggregate.patients import roll_up
from pachi.datasets.patches import BACH_CLASSES
from pachi.models.description import DEFAULT_MODEL, read_description

RULE = read_description(DEFAULT_MODEL).call
NORMAL, BENIGN, IN_SITU, INVASIVE = 0.04 + 0.84 * np.eye(4)


def call(grid):
    places = np.argwhere(np.ones(grid.shape[:2]))
    return call_slide(places, np.full(len(places), 0.0848), grid.reshape(-1, 4), BACH_CLASSES, RULE)


def normal(side):
    return np.tile(NORMAL, (side, side, 1))


@pytest.mark.parametrize("side", [10, 20, 60])
def test_fifteen_percent_of_invasive_carcinoma_outranks_the_majority(side):
    grid = normal(side)
    grid[:, side // 2 :] = BENIGN
    grid[: side // 2, : 3 * side // 10] = INVASIVE
    found = call(grid)
    assert found.category == "invasive"
    assert found.support.mean() <= 0.15
    assert found.probabilities[3] == pytest.approx(0.88)


def test_stray_tiles_do_not_make_a_cancer():
    grid = normal(30)
    grid[::3, ::3] = [0, 0, 0, 1]
    assert call(grid).category == "normal"


def test_a_small_tumour_in_a_large_slide_is_found():
    grid = normal(70)
    grid[10:21, 10:21] = INVASIVE
    assert call(grid).category == "invasive"


def test_invasion_beside_more_carcinoma_in_situ_is_invasive():
    grid = np.tile(IN_SITU, (20, 20, 1))
    assert call(grid).category == "in_situ"
    grid[:8, :8] = INVASIVE
    assert call(grid).category == "invasive"


@pytest.mark.parametrize("mean", [[0.27, 0.27, 0.23, 0.23], [0.5, 0.05, 0.4, 0.05]])
def test_weak_evidence_is_withheld(mean):
    found = call(np.tile(mean, (10, 10, 1)))
    assert found.category == ""
    assert "Weak evidence" in found.reason


def test_a_patient_has_the_worst_call_and_an_unjudged_slide_shows():
    def slide(name, patient, category):
        status = "ok" if category else "failed"
        areas = {f"area_{category}_mm2": 1.0} if category else {}
        return {
            "slide": name,
            "id": name,
            "patient": patient,
            "status": status,
            "category": category,
            **areas,
        }

    slides = [
        ("a", "1", "normal"),
        ("b", "1", "in_situ"),
        ("c", "2", "benign"),
        ("d", "2", ""),
        ("e", "", ""),
        ("f", "", "normal"),
    ]
    rows = roll_up([slide(*values) for values in slides], BACH_CLASSES)
    assert [(row["status"], row.get("category")) for row in rows] == [
        ("ok", "in_situ"),
        ("partial", "benign"),
        ("no_call", None),
        ("ok", "normal"),
    ]
