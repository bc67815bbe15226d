"""What a released format version stored must open whole in every later release.

What is in data/ was written once, in the format that it is named for. Never write it again.
"""

from pathlib import Path

import pytest
import torch

from pachi.models.heads import load_heads
from pachi.reports.summary import summarise
from pachi.store.predictions import Predictions
from pachi.store.results import SlideResult

STORE = Path(__file__).parent / "data" / "format-1.zarr"
MODEL = STORE.with_name("format-1-model")  # Random weights, on maps of four channels.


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


def test_a_model_of_format_1_gives_the_probabilities_that_it_gave():
    probabilities, _, _ = load_heads(MODEL)(torch.linspace(0, 1, 196).view(1, 4, 7, 7))
    assert probabilities[0].tolist() == pytest.approx([0.0124, 0.0114, 0.0915, 0.8847], abs=1e-4)
