"""A model that looks wide as well as close: training it, and scoring with it."""

import numpy as np
import pytest
import synthetic
from support import options_of, read_csv, run
from synthetic import TILE, write_slide

import pachi
from pachi.datasets.patch import Patch
from pachi.errors import InputError
from pachi.models.description import DEFAULT_MODEL, read_description
from pachi.scoring import Scorer
from pachi.slides.wide import blocks, blocks_of
from pachi.store.predictions import Predictions
from pachi.training import assembled
from pachi.training.data import ordered_classes
from pachi.training.train import train

KINDS = {"stroma": "normal", "DCIS": "in_situ", "IDC": "invasive"}


@pytest.fixture(scope="module")
def config(tmp_path_factory, training):
    folder = tmp_path_factory.mktemp("views")
    synthetic.write_patches(folder / "fields", KINDS, 6, (2 * TILE, 2 * TILE))
    write_slide(folder / "clear.svs", "nnn", "nnn")
    write_slide(folder / "tumour.svs", "nXX", "nXX")
    (folder / "sheet.csv").write_text("path,label\nclear.svs,stroma\ntumour.svs,IDC\n")
    return {
        **{name: training[name] for name in ("weights", "backbones")},
        "results": folder / "results",
        "data": folder,
        "mpp": 1.3,
        "model_mpp": 1.3,
        "sources": [
            {"kind": "patches", "path": "fields"},
            {"kind": "slides", "path": "sheet.csv", "call_only": True},
        ],
        "severity": ",".join(KINDS),
        "steps": 100,
        "batch_size": 8,
    }


@pytest.fixture(scope="module")
def model(config):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(assembled, "ASSEMBLED_SLIDES", 300)
        return train(options_of(1, **config))


def test_one_command_builds_both_views_and_the_call_for_a_users_classes(model, tmp_path):
    description = read_description(model)
    assert [view.mpp for view in description.views] == [1.3, 2.6]
    assert description.call.tiers == [["stroma"], ["DCIS", "IDC"]]
    task = description.tasks["category"]
    assert (task.training["images"], task.held_out["real_slides"]["slides"]) == (18, 2)
    for name, letter in {"stroma": "n", "DCIS": "s", "IDC": "X"}.items():
        rows = ["nnnnnnnn", *[f"nnnn{letter * 4}"] * 4]
        write_slide(tmp_path / f"slides/{name}.svs", *rows, seed=7)
    cohort = run(model=model, slides=tmp_path / "slides", results=tmp_path / "results")
    for name, row in cohort.items():
        assert (row["category"], row["predicted"]) == (name, name)
        assert sum(float(row[f"prob_{kind}"]) for kind in KINDS) == pytest.approx(1, abs=1e-3)
        tumour = float(row["prob_DCIS"]) + float(row["prob_IDC"])
        assert float(row["tumour_score"]) == pytest.approx(tumour, abs=1e-3)
    assert len(read_csv(tmp_path / "results/tiles/IDC.csv")) == 40
    store = Predictions(tmp_path / "results/stores/IDC.zarr")
    assert store["close_look"][store.places[:, 1] > 5].all()
    assert "The most suspicious places" in (tmp_path / "results/pages/stroma.html").read_text()


def test_a_correction_reaches_both_views(model, tmp_path):
    slide = write_slide(tmp_path / "a.svs", "bbbb", "bbbb", "bbbb")
    (tmp_path / "sheet.csv").write_text(f"path,label\n{slide.name},DCIS\n")
    folder = train(options_of(1, model=model, slides=tmp_path / "sheet.csv", results=tmp_path))
    before, after = (read_description(path).views for path in (model, folder))
    assert [view.backbones for view in before] == [view.backbones for view in after]
    assert all(a.heads_sha256 != b.heads_sha256 for a, b in zip(before, after, strict=True))
    tiles = np.stack([synthetic.tissue(kind, 9) for kind in ("benign", "normal", "invasive")])
    leading = pachi.load_model(folder).predict(tiles).idxmax(axis=1)
    assert leading.tolist() == ["prob_DCIS", "prob_stroma", "prob_IDC"]


def test_slides_for_the_call_need_labels_before_any_training(config):
    sources = [config["sources"][0], {"kind": "slides", "path": "clear.svs", "call_only": True}]
    with pytest.raises(InputError, match="clear has no label"):
        train(options_of(**config | {"sources": sources}))


@pytest.mark.parametrize(
    ("severity", "tumour", "expected"),
    [
        ("normal,in_situ,invasive", "", "in_situ,invasive"),
        ("Normal,Fibroadenoma,DCIS,IDC", "", "DCIS,IDC"),
        ("normal,benign", "", "benign"),
        ("stroma,low,high", "", "low,high"),
        ("stroma,inflamed,cancer", "Cancer", "cancer"),
    ],
)
def test_every_class_that_may_be_tumour_counts_as_tumour(severity, tumour, expected):
    patches = [Patch(None, name) for name in severity.split(",")]
    _, tiers = ordered_classes(patches, severity.split(","), [tumour] * bool(tumour))
    assert tiers[-1] == expected.split(",")
    with pytest.raises(InputError, match="must name the last classes"):
        ordered_classes(patches, severity.split(","), severity.split(",")[:1])


def test_each_tile_lies_at_its_place_in_a_block_with_its_neighbours_around_it():
    places = np.argwhere(np.random.default_rng(0).random((11, 14)) < 0.6)
    shade = {(row, column): 14 * row + column for row, column in places.tolist()}
    tiles = (np.full((TILE, TILE, 3), value, np.uint8) for value in shade.values())
    pictures, (corners, numbers) = list(blocks(tiles, places)), blocks_of(places)
    middles = 32 + 56 + 112 * np.arange(4)
    own = np.stack(pictures)[:, middles][:, :, middles, 0].ravel()
    assert own[numbers].tolist() == list(shade.values())
    for picture, (top, left) in zip(pictures, corners.tolist(), strict=True):
        around = (top - 1, left - 1), (top + 4, left + 4)
        assert picture[(0, -1), (0, -1), 0].tolist() == [shade.get(p, 255) for p in around]


class Fixed:
    """An engine whose answer for a tile is the probability of tumour that its pixels spell."""

    def __init__(self, channel, classes):
        self.channel, self.classes, self.seen = channel, classes, 0

    def run(self, batches, maps=False):
        for batch in batches:
            at = [112] if batch.shape[1] == TILE else 88 + 112 * np.arange(4)
            tumour = (batch[:, at][:, :, at, self.channel].reshape(-1, 1) / 100).clip(max=0.99)
            self.seen += len(tumour)
            category = np.hstack([1 - tumour, 1 - tumour, tumour, tumour]) / 2
            yield {
                "probabilities": np.pad(category, ((0, 0), (0, self.classes - 4)), "edge"),
                "evidence": np.ones((len(tumour), 4, 4, 4)),
            }


def test_only_doubtful_tiles_get_a_close_look_and_its_share_rises_smoothly():
    model, percents = read_description(DEFAULT_MODEL), [2, 18, 22, 40, 80]
    tiles = np.stack([np.full((TILE, TILE, 3), (wide, 80, 0), np.uint8) for wide in percents])
    scorer = Scorer(model, Fixed(1, 4), Fixed(0, len(model.classes)))
    scores = scorer.slide(np.argwhere(np.ones((1, 5))), lambda chosen: [tiles[chosen]])
    assert scores["close_look"].tolist() == [False, False, True, True, True]
    assert scorer.close.seen == 3
    tumour = scores["probabilities"][:, 2:4].sum(axis=1)
    assert tumour == pytest.approx([0.02, 0.18, 0.269, 0.62, 0.8], abs=0.001)
