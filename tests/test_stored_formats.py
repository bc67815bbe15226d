"""What a released format version stored must open whole in every later release.

What is in data/ was written once, in the format that it is named for. Never write it again.
"""

from pathlib import Path

import numpy as np
import pytest
import torch

import pachi
from pachi.aggregate.callers import caller_of
from pachi.aggregate.tiles import TileMap
from pachi.datasets.reviews import read_reviews, whole_slide
from pachi.models.attention import load_attention
from pachi.models.description import read_description
from pachi.models.heads import load_heads
from pachi.reports.summary import summarise
from pachi.store.embeddings import Embeddings, made_with
from pachi.store.predictions import Predictions
from pachi.store.results import SlideResult

STORE = Path(__file__).parent / "data" / "format-1.zarr"
MODEL = STORE.with_name("format-1-model")  # Random weights, on maps of four channels.
TILE = (np.arange(224 * 224 * 3) % 251).astype("u1").reshape(1, 224, 224, 3)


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
    probabilities, _ = load_heads(MODEL)(torch.linspace(0, 1, 196).view(1, 4, 7, 7))
    assert probabilities[0].tolist() == pytest.approx([0.0124, 0.0114, 0.0915, 0.8847], abs=1e-4)


def test_a_model_of_format_1_gets_a_threshold_for_foci():
    rule = read_description(MODEL).call
    assert (rule.focus_confidence, rule.confidence, rule.min_fraction) == (0.5, [0.65, 0.65], 0.08)


def test_a_finetuned_model_of_format_2_gives_the_probabilities_that_it_gave():
    folder = STORE.with_name("format-2-model")  # Random weights, with a backbone of its own.
    probabilities = pachi.load_model(folder, "cpu", "torch").predict(TILE)
    assert probabilities.iloc[0].tolist() == pytest.approx(
        [0.1557, 0.0881, 0.285, 0.4712], abs=2e-4
    )
    assert load_heads(folder).anchors.shape == (2, 64, 4, 4)


def test_a_slide_level_model_of_format_3_gives_the_logits_that_it_gave():
    folder = STORE.with_name("format-3-model")  # Random weights, on embeddings of four channels.
    model = read_description(folder)
    assert (model.pooling.target, model.classes) == ("histology", ["ductal", "lobular"])
    assert [model.trained_on.has(patient=name) for name in ("p1", "P2")] == [True, False]
    features = np.linspace(-2, 2, 12, dtype="f4").reshape(3, 4)
    logits, attention, _ = load_attention(folder).of_slide(features)
    assert [*logits, *attention] == pytest.approx(
        [-4.2738, -4.7214, 0.4443, 0.2799, 0.2758], abs=1e-4
    )


def test_a_model_of_format_4_gives_the_probabilities_and_the_call_that_it_gave():
    folder = STORE.with_name("format-4-model")  # Random weights, for two views.
    probabilities = pachi.load_model(folder, "cpu", "torch").predict(TILE).to_numpy()
    assert probabilities[0] == pytest.approx([0.1547, 0.0712, 0.4882, 0.2858], abs=2e-4)
    model, places = read_description(folder), np.argwhere(np.ones((3, 3)))
    tiles = TileMap(places, np.ones(9), probabilities.repeat(9, axis=0), model.classes, 1)
    call = caller_of(model.call).call(tiles)
    assert (call.category, call.probabilities.round(2).tolist()) == (
        "in_situ",
        [0, 0.01, 0.72, 0.27],
    )


def test_embeddings_of_format_1_open_whole():
    path = STORE.with_name("format-1-embeddings.h5")
    assert Embeddings(path).read().ravel().tolist() == pytest.approx(np.linspace(-2, 2, 12))
    checksums, mpp = made_with(path)
    assert ([checksum[:8] for checksum in checksums], mpp) == (["0f5db562", "57b02691"], 1.3)


def test_the_first_reviews_file_opens_whole():
    first, focus, last = reviews = read_reviews(STORE.with_name("format-1-reviews.csv"))
    assert (first.slide, first.called, first.label) == ("007", "no_call", "normal")
    assert (focus.focus, focus.x, focus.mpp) == ("1", "112", "0.5")
    assert focus.note == '=UDH, "florid"\n2 µm'
    assert focus.outline == "POLYGON ((0 0, 224 0, 224 224, 0 224, 0 0))"
    assert whole_slide(reviews) == last
