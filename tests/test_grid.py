import pytest
from hypothesis import given
from hypothesis import strategies as st

from pachi.errors import SlideError
from pachi.slides.grid import MAX_GRID_TILES, choose_mpp, make_grid

SIDES, OFFSETS, MPPS = st.integers(1, 400_000), st.integers(0, 100_000), st.floats(0.05, 3)


@given(OFFSETS, OFFSETS, SIDES, SIDES, MPPS, MPPS)
def test_the_grid_just_covers_the_slide_in_square_microns(x, y, width, height, mpp_x, mpp_y):
    try:
        grid = make_grid((x, y, x + width, y + height), (mpp_x, mpp_y), 1.3, 224)
    except SlideError:
        tiles = (width * mpp_x / 290 + 1) * (height * mpp_y / 290 + 1)
        assert max(mpp_x, mpp_y) > 1.9 * 1.3 or tiles > MAX_GRID_TILES
        return
    left, top, right, bottom = grid.box(grid.rows - 1, grid.columns - 1)
    assert grid.box(0, 0)[:2] == (x, y)
    assert left < x + width <= right
    assert top < y + height <= bottom
    assert (grid.step_x * mpp_x, grid.step_y * mpp_y) == pytest.approx((291.2, 291.2), rel=0.005)


def test_a_slide_past_the_limits_is_refused():
    with pytest.raises(SlideError, match="the limits are"):
        make_grid((0, 0, 3_000_000, 100), (0.25, 0.25), 1.3, 224)


def test_the_sheet_overrides_the_file_and_the_setting_only_fills_in():
    assert choose_mpp((0.5, 0.5), 0.25, 1.0) == ((0.25, 0.25), "sheet")
    assert choose_mpp((0.5, 0.5), None, 1.0) == ((0.5, 0.5), "file")
    assert choose_mpp((352.8, 352.8), None, 1.0) == ((1.0, 1.0), "setting")
