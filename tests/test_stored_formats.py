"""What a released format version stored must open whole in every later release.

The store in data/ was written once by the release that it is named for. Never write it again.
"""

from pathlib import Path

import pytest

from pachi.reports.summary import summarise
from pachi.results import SlideResult
from pachi.store.predictions import Predictions

STORE = Path(__file__).parent / "data" / "format-1.zarr"


def test_a_store_and_the_model_description_in_it_of_format_1_open_whole():
    result = SlideResult(STORE)
    arrays = {name: array.compute() for name, array in result.arrays.items()}
    assert {name: array.shape for name, array in arrays.items()} == {
        "coords": (1, 2),
        "distance": (1,),
        "overview": (192, 192, 3),
        "probabilities": (1, 12),
        "stain_example": (2, 224, 224, 3),
        "tile_coverage": (3, 3),
        "tile_status": (3, 3),
        "tissue_mask": (48, 48),
        "top_evidence": (1, 4, 4, 4),
        "top_index": (1,),
        "top_tiles": (1, 224, 224, 3),
    }
    assert result.tiles.iloc[0, :4].tolist() == [224] * 4
    store = Predictions(STORE)
    assert store.model.hash == result.provenance["inputs"]["model"]
    assert summarise(store, store.model.call).figures["tissue_mm2"] == pytest.approx(
        0.0848, rel=0.02
    )
