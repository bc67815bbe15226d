import json
import logging
import shutil
import sys

import numpy as np
import pytest
import synthetic
import torch
from support import DATA, execute, needs_data

import pachi
from pachi.datasets.bach import read_bach
from pachi.datasets.images import at_scale, cut_tiles
from pachi.errors import InputError
from pachi.models.description import DEFAULT_MODEL, SHIPPED_MODELS
from pachi.models.engines import conversion
from pachi.models.engines.base import join
from pachi.models.engines.pytorch import TorchEngine, fold_batch_norm
from pachi.models.network import Backbone

TILES = np.stack([synthetic.tissue(kind) for kind in synthetic.KINDS])


@pytest.mark.parametrize("model", SHIPPED_MODELS)
def test_the_cpu_engine_is_within_a_thousandth_of_pytorch_on_real_tiles(model):
    tiles = cut_tiles(synthetic.at_mpp(synthetic.real_picture(), 1.0, 0.5))
    fast, reference = (pachi.load_model(model, "cpu", e).predict(tiles) for e in ("auto", "torch"))
    assert (fast - reference).abs().max().max() < 1e-3
    assert fast.shape == (4, 12)
    np.testing.assert_allclose(
        [fast.iloc[:, :4].sum(axis=1), fast.iloc[:, 4:].sum(axis=1)], 1, atol=1e-5
    )


def test_the_shipped_weights_stay_under_70_mb():
    assert sum(path.stat().st_size for path in DEFAULT_MODEL.parent.rglob("*.safetensors")) < 70e6


@needs_data
@pytest.mark.parametrize(
    "tissue_rows",
    [130, pytest.param(38, marks=pytest.mark.xfail(reason="0.32 on a sixth", strict=True))],
)
def test_the_default_model_finds_no_carcinoma_where_benign_tissue_meets_glass(tissue_rows):
    model = pachi.load_model(device="cpu")
    fields = [p for p in read_bach(DATA / "bach") if p.label == "benign" and not p.test][::5]
    mpp = model.description.mpp
    tiles = np.stack([model.normalise(cut_tiles(at_scale(field, mpp)))[1] for field in fields])
    tiles[:, tissue_rows:] = 250
    mean = model.predict(tiles).mean()
    assert mean["prob_in_situ"] + mean["prob_invasive"] < 0.3


def test_predict_checks_its_input_and_takes_an_empty_batch(tiny):
    model = pachi.load_model(tiny["model"], weights=tiny["weights"])
    assert list(model.predict(TILES).iloc[:, :4].idxmax(axis=1)) == [
        f"prob_{k}" for k in synthetic.KINDS
    ]
    assert len(model.predict(TILES[:0])) == 0
    with pytest.raises(InputError, match="uint8"):
        model.predict(TILES / 255)


def test_a_later_format_or_altered_weights_are_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny["model"], tmp_path / "model")
    with (folder / "heads.safetensors").open("ab") as file:
        file.write(b"!")
    with pytest.raises(InputError, match="is not the file"):
        pachi.load_model(folder, engine="torch", weights=tiny["weights"]).predict(TILES)
    (folder / "model.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="model format 99"):
        pachi.load_model(folder)


def test_pytorch_runs_what_cannot_be_converted_and_the_log_says_so(
    tiny, tmp_path, monkeypatch, caplog
):
    expected = pachi.load_model(tiny["model"], weights=tiny["weights"]).predict(TILES)
    monkeypatch.setenv("PACHI_CACHE", str(tmp_path))
    monkeypatch.setattr(conversion, "MAX_RELATIVE_ERROR", 0)
    with caplog.at_level(logging.WARNING):
        found = pachi.load_model(tiny["model"], device="cpu", weights=tiny["weights"]).predict(
            TILES
        )
    assert "so PyTorch runs it" in caplog.text
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_a_purged_cache_is_made_again_and_an_unwritable_one_is_named(tiny, tmp_path, monkeypatch):
    def predict():
        return pachi.load_model(tiny["model"], "cpu", weights=tiny["weights"]).predict(TILES)

    monkeypatch.setenv("PACHI_CACHE", str(tmp_path / "cache"))
    expected = predict()
    for path in list(tmp_path.rglob("net.*")):
        path.unlink()
    np.testing.assert_allclose(predict(), expected, atol=1e-4)
    (tmp_path / "file").touch()
    monkeypatch.setenv("PACHI_CACHE", str(tmp_path / "file/cache"))
    with pytest.raises(pachi.PachiError, match=r"cannot be written.*Set PACHI_CACHE"):
        predict()


def test_the_runtime_makes_no_telemetry_identifier(tiny, tmp_path, monkeypatch):
    for name in ("CI", "ORT_DISABLE_TELEMETRY", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    script = "import sys, numpy, pachi; m = pachi.load_model(sys.argv[1], 'cpu', weights=sys.argv[2]); m.predict(numpy.zeros((1, 224, 224, 3), 'u1'))"  # noqa: E501
    assert execute([sys.executable, "-c", script, tiny["model"], tiny["weights"]]).returncode == 0
    assert not list(tmp_path.rglob("*icrosoft*"))


@pytest.mark.parametrize(("name", "folded"), [("densenet121", 59), ("resnet18", 20)])
def test_folding_batch_norm_keeps_the_features(name, folded):
    torch.manual_seed(0)
    backbone, images = Backbone(name, None), torch.rand(1, 3, 224, 224)
    for norm in backbone.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            for values in (norm.running_var, norm.weight):
                values.uniform_(0.5, 1)
            norm.running_mean.uniform_(-0.1, 0.1)
    expected = backbone(images)
    assert fold_batch_norm(backbone) == folded
    assert (backbone(images) - expected).norm() < 1e-4 * expected.norm()


def _features(engine):
    batches = [TILES[:1], TILES, TILES[1:], TILES, TILES]
    scores = list(engine.run(batches))
    assert [len(part["features"]) for part in scores] == list(map(len, batches))
    return join(scores)["features"]


def test_the_batch_size_backs_off_when_memory_runs_out():
    pool = torch.nn.AdaptiveAvgPool2d(7)
    expected = _features(TorchEngine(pool, None, "cpu"))

    def small_device(_, inputs):
        if len(inputs[0]) > 3:
            raise torch.OutOfMemoryError

    pool.register_forward_pre_hook(small_device)
    engine = TorchEngine(pool, None, "cpu")
    np.testing.assert_array_equal(_features(engine), expected)
    assert engine.batch_size == 2


def test_a_batch_that_overflows_is_redone_exactly():
    engine = TorchEngine(torch.nn.AdaptiveAvgPool2d(7), None, "cpu")
    expected = _features(engine)
    engine._fast = lambda images: torch.full((len(images), 3, 7, 7), torch.inf)
    np.testing.assert_array_equal(_features(engine), expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("engine", ["auto", "tuned"])
def test_the_gpu_agrees_with_the_cpu(engine):
    tiles = cut_tiles(synthetic.real_picture())
    expected = pachi.load_model(device="cpu").predict(tiles)
    np.testing.assert_allclose(
        pachi.load_model(device="cuda", engine=engine).predict(tiles), expected, atol=0.02
    )
