import numpy as np
import pytest
from support import needs_tiatoolbox

from pachi._plumbing.pixels import sample_picture
from pachi.slides.stain import default_target, fit_stain, stain_map

PICTURE = sample_picture()[::3, ::3]
GLASS = np.array([240, 236, 238], np.float32)


def _restained(strength, tint):
    return (GLASS * ((PICTURE + 1.0) / 256) ** (strength * np.array(tint))).astype(np.uint8)


def _map_for(pixels, method):
    target = default_target(method)
    return stain_map(fit_stain(pixels, target, GLASS), target)


@pytest.mark.parametrize(
    "method", ["macenko", "reinhard", pytest.param("vahadane", marks=needs_tiatoolbox)]
)
def test_two_stainings_come_together_and_glass_stays_white(method):
    pale, dark = _restained(0.5, (1, 1, 1.1)), _restained(1.1, (1.15, 1, 0.9))
    maps = _map_for(pale, method), _map_for(dark, method)
    before = np.abs(pale.astype(int) - dark).mean()
    assert np.abs(maps[0](pale).astype(int) - maps[1](dark)).mean() < before / 3
    glass = np.broadcast_to(GLASS.astype(np.uint8), (4, 4, 3))
    assert min(apply(glass).min() for apply in maps) >= 250


def test_the_map_is_fixed_so_a_tile_does_not_depend_on_its_neighbours():
    apply = _map_for(PICTURE, "macenko")
    np.testing.assert_allclose(apply(PICTURE)[:50, :60], apply(PICTURE[:50, :60]), atol=1)
    assert _map_for(PICTURE, "none")(PICTURE) is PICTURE


@needs_tiatoolbox
def test_macenko_finds_the_stains_that_tiatoolbox_finds():
    from tiatoolbox.tools.stainextract import MacenkoExtractor

    rows = np.array(fit_stain(PICTURE, default_target("macenko"), np.full(3, 255.0)).rows)
    cosines = (rows * MacenkoExtractor().get_stain_matrix(PICTURE.copy())).sum(axis=1)
    assert (cosines / np.linalg.norm(rows, axis=1) > np.cos(np.radians(3))).all()


@pytest.mark.parametrize("colour", [(255, 255, 255), (0, 0, 0), (200, 100, 180)])
def test_a_sample_of_one_colour_gives_a_finite_fit(colour):
    stain = fit_stain(np.full((64, 64, 3), colour, np.uint8), default_target("macenko"), GLASS)
    assert np.isfinite(np.linalg.pinv(stain.rows)).all()
