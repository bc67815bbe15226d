import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pachi.aggregate.call import if_safe
from pachi.aggregate.callers import caller_of
from pachi.aggregate.foci import TUMOUR_COLUMNS, find_foci
from pachi.aggregate.patients import roll_up
from pachi.aggregate.tiles import TileMap
from pachi.datasets.bach import BACH_CLASSES
from pachi.errors import InputError
from pachi.models.description import DEFAULT_MODEL, read_description
from pachi.models.rules import CallRule

FITTED = read_description(DEFAULT_MODEL).call
# As a model of format 3 has it: thresholds alone.
RULE = CallRule(FITTED.tiers, [0.65, 0.8], 0.1518, 0.05, 2.914, 0.72)
either_rule = pytest.mark.parametrize("rule", [RULE, FITTED], ids=["thresholds", "fitted"])
NORMAL, BENIGN, IN_SITU, INVASIVE = 0.01 + 0.96 * np.eye(4)
TILE_MM = 0.2464
OPEN = {"final_category": "", "decided_by": "", "final_tumour_mm2": None}
SEVERITY = ["normal", "benign", "", "in_situ", "invasive"]  # No call lies between.


def tiles(grid):
    """NaN is glass."""
    tissue = np.isfinite(grid[..., 0])
    areas = np.full(tissue.sum(), TILE_MM**2)
    return TileMap(np.argwhere(tissue), areas, grid[tissue], BACH_CLASSES, TILE_MM**2)


def call(grid, rule=RULE):
    return if_safe(caller_of(rule).call(tiles(grid)), tiles(grid), rule)


def foci(grid, rule=RULE):
    return find_foci(tiles(grid), rule)


def normal(side):
    return np.tile(NORMAL, (side, side, 1))


@either_rule
@pytest.mark.parametrize("side", [10, 20, 60])
def test_fifteen_percent_of_invasive_carcinoma_outranks_the_majority(side, rule):
    grid = normal(side)
    grid[:, side // 2 :] = BENIGN
    grid[: side // 2, : 3 * side // 10] = INVASIVE
    found = call(grid, rule)
    assert found.category == "invasive"
    assert found.support.mean() <= 0.15
    assert tiles(grid).mean_over(found.support)[3] == pytest.approx(0.97)


def test_stray_tiles_make_no_cancer_but_are_sent_for_review():
    grid = normal(30)
    grid[::3, ::3] = [0, 0, 0, 1]
    assert call(grid).category == ""
    assert len(foci(grid)) == 100


@pytest.mark.parametrize("side", [3, 18, 70])
@pytest.mark.parametrize("around", [NORMAL, BENIGN])
def test_one_suspicious_tile_keeps_any_slide_from_being_cleared(side, around):
    grid = np.tile(around, (side, side, 1))
    assert call(grid).category == BACH_CLASSES[around.argmax()]
    grid[1, 1] = INVASIVE
    assert call(grid).category == ""
    assert "Suspicious of in_situ or invasive" in call(grid).reason


def test_a_benign_patch_does_not_clear_a_slide_that_is_likely_carcinoma():
    grid = np.tile([0.2, 0.2, 0.3, 0.3], (10, 10, 1))
    grid[:3, :4] = BENIGN
    assert call(grid).category not in ("normal", "benign")


def test_a_certain_tumour_of_two_millimetres_in_an_excision_is_called_and_measured():
    grid = normal(80)
    grid[np.hypot(*np.ogrid[-20:60, -30:50]) * TILE_MM <= 1] = INVASIVE
    grid[70, 70] = IN_SITU
    assert call(grid).category == "invasive"
    first, second = foci(grid)
    assert (first.category, second.category) == ("invasive", "in_situ")
    assert first.area_mm2 == pytest.approx(np.pi, rel=0.1)
    assert first.diameter_mm == pytest.approx(2, abs=TILE_MM)
    assert first.score == pytest.approx(0.98)
    assert RULE.focus_confidence < second.score < first.score


@st.composite
def slides_and_more_carcinoma(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    side = draw(st.integers(2, 14))
    lean = draw(st.sampled_from([NORMAL, BENIGN, IN_SITU, INVASIVE, (NORMAL + INVASIVE) / 2]))
    grid = rng.dirichlet(0.05 + draw(st.sampled_from([1, 4, 40])) * lean, (side, side))
    grid[rng.random((side, side)) < draw(st.sampled_from([0, 0.3, 0.6]))] = np.nan
    grid[0, 0] = NORMAL
    levels = st.sampled_from([None, 0.3, 0.6, 0.9])
    focus, confident = draw(levels), draw(levels)
    if focus and confident:
        focus, confident = sorted((focus, confident))
    rule = RULE.overridden(
        {"min_confidence": confident, "focus_confidence": focus, "min_fraction": draw(levels)}
    )
    more, chosen = grid.copy(), rng.random((side, side)) < draw(st.sampled_from([0.02, 0.2, 0.7]))
    tumour = np.nan_to_num(grid[..., 2:].sum(axis=2))
    if draw(st.booleans()):  # Suspicious tiles of either kind, on glass or on clear tissue.
        chosen &= tumour < rule.focus_confidence
        level = rng.uniform(rule.focus_confidence + 1e-6, 1, (chosen.sum(), 1))
        kind = rng.dirichlet([0.5, 0.5], chosen.sum())
        more[chosen] = np.hstack([(1 - level) * [0.5, 0.5], level * kind])
    else:  # Foci become more certain, and more invasive.
        chosen &= tumour >= rule.focus_confidence
        more[chosen] += rng.random((chosen.sum(), 1)) * ([0, 0, 0, 1] - more[chosen])
    return grid, more, rule


@given(slides_and_more_carcinoma())
def test_adding_carcinoma_never_makes_a_call_milder_or_a_score_lower(case):
    before, after, rule = case
    calls = [SEVERITY.index(call(grid, rule).category) for grid in (before, after)]
    assert calls[0] <= calls[1]
    scores = [max((focus.score for focus in foci(g, rule)), default=0) for g in (before, after)]
    assert scores[0] <= scores[1] + 1e-12
    assert not (foci(after, rule) and calls[1] < SEVERITY.index(""))


@given(st.integers(0, 2**32), st.sampled_from([None, 0.05, 0.5]), st.sampled_from([None, 0.5]))
def test_worse_tiles_or_new_tumour_never_make_a_fitted_call_milder(seed, risk, area):
    rng, rule = (
        np.random.default_rng(seed),
        FITTED.overridden({"max_risk": risk, "min_area_mm2": area}),
    )
    side, lean = rng.integers(3, 14), rng.dirichlet([2, 1, 0.3, 0.3])
    before = rng.dirichlet(0.05 + rng.choice([4, 40]) * lean, (side, side))
    before[1:][rng.random((side - 1, side)) < 0.3] = np.nan
    after, chosen = before.copy(), rng.random((side, side)) < rng.choice([0.05, 0.5])
    clear = chosen & (np.nan_to_num(before[..., 2:].sum(axis=2)) <= 0.5)
    after[chosen] += rng.random() * ([0, 0, 0, 1] - after[chosen])
    after[clear, :2], after[clear, 2:] = 0.1, 0.8 * rng.dirichlet([1, 1], clear.sum())
    calls = [call(grid, rule) for grid in (before, after)]
    assert SEVERITY.index(calls[0].category) <= SEVERITY.index(calls[1].category)
    assert calls[0].probabilities[2:].sum() <= calls[1].probabilities[2:].sum() + 1e-12


@either_rule
def test_a_small_tumour_in_a_large_slide_is_found(rule):
    grid = normal(90)
    assert call(grid, rule).category == "normal"
    grid[10:21, 10:21] = INVASIVE
    assert call(grid, rule).category == "invasive"


@either_rule
def test_only_invasion_makes_carcinoma_in_situ_invasive(rule):
    grid = np.tile(IN_SITU, (20, 20, 1))
    assert call(grid, rule).category == "in_situ"
    grid[:8, :8] = INVASIVE
    assert call(grid, rule).category == "invasive"


@pytest.mark.parametrize("tumour", [0.7, 0.95])
@pytest.mark.parametrize("worse", [0, 1])
def test_a_faint_or_small_lesion_is_called_by_its_own_kind_or_not_at_all(tumour, worse):
    calls = set()
    for side in range(1, 15):
        grid = normal(20)
        grid[:side, :side] = [1 - tumour, 0, *(tumour * np.roll([0.75, 0.25], worse))]
        calls.add(call(grid, FITTED).category)
    assert calls - {"normal", "benign", ""} == {BACH_CLASSES[2 + worse]}


@either_rule
@pytest.mark.parametrize("side", [1, 9])
def test_a_slide_without_a_call_still_has_probabilities(rule, side):
    grid = normal(side)
    grid[:2, :2] = [0.25, 0, 0, 0.75]
    found = call(grid, rule.overridden({"max_risk": rule.fit and 0.01}))
    assert found.category == ""
    assert found.probabilities.sum() == pytest.approx(1)
    assert found.probabilities[3] > found.probabilities[2]


def test_max_risk_trades_review_for_risk():
    def calls(risk):
        grids = [normal(9) for _ in range(9)]
        for length, grid in enumerate(grids):
            grid[:2, :length] = [0.2, 0.05, 0.05, 0.7]
        return [call(grid, FITTED.overridden({"max_risk": risk})).category for grid in grids]

    left = [calls(risk).count("") for risk in (0, 0.1, 0.3, 0.5)]
    assert left == sorted(left, reverse=True)
    assert (left[0], left[-1]) == (9, 0)
    with pytest.raises(InputError, match="max_risk= has no effect"):
        RULE.overridden({"max_risk": 0.1})


def test_a_slide_is_cleared_at_half_the_risk_at_which_it_is_called():
    grid = normal(9)
    grid[0, 0] = [0.2, 0.05, 0.05, 0.7]
    score = call(grid, FITTED).probabilities[2:].sum()
    risks = (1.01 * score, 1.99 * score, 2.01 * score)
    calls = [call(grid, FITTED.overridden({"max_risk": risk})).category for risk in risks]
    assert calls == ["", "", "normal"]


@pytest.mark.parametrize("threshold", [{"min_area_mm2": 2}, {"min_confidence": 0.99}])
def test_the_thresholds_can_hold_a_fitted_call_back(threshold):
    grid = normal(9)
    grid[:5, :5] = INVASIVE
    assert call(grid, FITTED).category == "invasive"
    assert "too few tiles meet" in call(grid, FITTED.overridden(threshold)).reason


@either_rule
def test_a_threshold_is_taken_as_it_was_given(rule):
    assert rule.overridden({"focus_confidence": 0.95}).thresholds["focus_confidence"] == 0.95
    assert rule.overridden(rule.thresholds) == rule
    assert rule.overridden({"min_confidence": rule.confidence[-1]}) == rule
    with pytest.raises(InputError, match=r"0\.95 is above min_confidence=0\.9,"):
        rule.overridden({"focus_confidence": 0.95, "min_confidence": 0.9})


def test_a_patient_is_as_likely_to_have_each_class_or_worse_as_their_worst_slide():
    slides = [
        {"patient": "P", "slide": name, "status": "no_call", "category": ""}
        | {f"prob_{c}": p for c, p in zip(BACH_CLASSES, chances, strict=True)}
        for name, chances in {"a": (0.1, 0.7, 0, 0.2), "b": (0.3, 0.1, 0.6, 0)}.items()
    ]
    (row,) = roll_up([slide | OPEN for slide in slides], BACH_CLASSES, FITTED)
    assert [row[f"prob_{name}"] for name in BACH_CLASSES] == [0.1, 0.3, 0.4, 0.2]
    assert row["predicted"] == "in_situ"


@pytest.mark.parametrize("mean", [[0.27, 0.27, 0.23, 0.23], [0.5, 0.05, 0.4, 0.05]])
def test_weak_evidence_is_withheld(mean):
    found = call(np.tile(mean, (10, 10, 1)), RULE.overridden({"focus_confidence": 0.5}))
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
    rows = roll_up([slide(*values) | OPEN for values in slides], BACH_CLASSES, RULE)
    assert [(row["status"], row.get("category")) for row in rows] == [
        ("ok", "in_situ"),
        ("partial", "benign"),
        ("no_call", None),
        ("ok", "normal"),
    ]


def test_a_patient_is_not_cleared_while_one_slide_has_a_focus():
    clear = {"slide": "a", "status": "ok", "category": "normal", "area_normal_mm2": 6}
    clear |= {"tumour_score": 0.1, "tumour_mm2": 0, "foci": 0, "largest_focus_mm": 0}
    doubted = {"slide": "b", "status": "no_call", "category": ""}
    doubted |= {"tumour_score": 0.8, "tumour_mm2": 0.5, "foci": 2, "largest_focus_mm": 0.7}
    slides = [{"patient": "P", "tissue_mm2": 5, **slide} for slide in (clear, doubted)]
    (row,) = roll_up([slide | OPEN for slide in slides], BACH_CLASSES, RULE)
    assert (row["status"], row.get("category"), row["deciding_slide"]) == ("no_call", None, "b")
    assert [row[name] for name in TUMOUR_COLUMNS] == [0.8, 0.5, 0.05, 2, 0.7]
