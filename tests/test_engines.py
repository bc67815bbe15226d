import json
import logging
import shutil
import sys
import threading

import numpy as np
import pytest
import synthetic
import torch
from support import DATA, execute, needs_data, read_csv, run, started

import pachi
from pachi._plumbing.pixels import sample_picture, sample_tiles
from pachi.datasets.bach import read_bach
from pachi.datasets.images import at_scale, cut_tiles
from pachi.errors import InputError, JobError
from pachi.models.backbone import Backbone
from pachi.models.description import DEFAULT_MODEL, INT8_FILE, SHIPPED_MODELS, read_description
from pachi.models.engines import cpu, devices, runtime, tracing
from pachi.models.engines.base import drift, join
from pachi.models.engines.choice import open_engines
from pachi.models.engines.conversion import converted_backbones
from pachi.models.engines.devices import Compute
from pachi.models.engines.pytorch import TorchEngine, fold_batch_norm
from pachi.pipeline.jobs.prepare import prepare_run
from pachi.slides.pyramid import write_pyramid
from pachi.slides.stain import Stain
from pachi.training import quantise
from pachi.training.view import View

TILES = np.stack([synthetic.tissue(kind) for kind in synthetic.KINDS])


@pytest.mark.parametrize("model", SHIPPED_MODELS)
def test_a_shipped_model_runs_in_int8_within_the_bound(model, caplog):
    tiles = sample_tiles()[2:6]
    with caplog.at_level(logging.INFO, "pachi"):
        fast, exact = (pachi.load_model(model, "cpu", e).predict(tiles) for e in ("auto", "torch"))
    assert ("openvino cpu int8" in caplog.text) == runtime.has_int8()
    errors = (fast - exact).abs().to_numpy()
    assert errors[:, :4].mean() < 0.005
    assert errors.max() < 0.05
    assert fast.shape == (4, 12)
    np.testing.assert_allclose(
        [fast.iloc[:, :4].sum(axis=1), fast.iloc[:, 4:].sum(axis=1)], 1, atol=1e-5
    )


def test_the_runtimes_first_call_is_made_before_any_worker_can(tiny, monkeypatch):
    real, threads = runtime.openvino.InferRequest.infer, []

    def infer(*arguments):
        threads.append(threading.current_thread())
        return real(*arguments)

    graph = converted_backbones(read_description(tiny["model"]).backbones, tiny["weights"])
    monkeypatch.setattr(runtime.openvino.InferRequest, "infer", infer)
    runtime.load(graph, 2)
    assert threads == [threading.current_thread()]


def test_features_that_are_kept_are_not_moved_by_int8():
    backbones, found = read_description(DEFAULT_MODEL).backbones, []
    for engine in ("auto", "torch"):
        with open_engines(backbones, DEFAULT_MODEL, Compute("cpu", engine), True) as opened:
            found.append(join(list(opened.features.run([sample_tiles()]))))
    assert drift(*found).keeps_features


def test_asking_for_features_or_maps_changes_no_answer(tmp_path):
    slide = write_pyramid(
        tmp_path / "a.tiff",
        np.pad(sample_picture(), ((500,), (500,), (0,)), constant_values=243),
        1.0,
    )
    for name, asked in {"plain": {}, "kept": {"exports": "features", "keep_maps": True}}.items():
        run(slides=slide, results=tmp_path / name, device="cpu", **asked)
    assert (tmp_path / "kept/exports/features/a.h5").exists()
    for file in ("tiles/a.csv", "cohort.csv"):
        assert read_csv(tmp_path / "kept" / file) == read_csv(tmp_path / "plain" / file)


@pytest.mark.parametrize(("noise", "numbers"), [(0.001, "bf16"), (0.2, "fp32")])
def test_bf16_is_used_only_where_it_keeps_the_answers(tiny, monkeypatch, noise, numbers):
    real, rng = runtime.load, np.random.default_rng(0)

    def load(graph, workers, floats="f32"):
        run, share = real(graph, workers), noise * (floats == "bf16")
        return lambda values: [
            (v * (1 + share * rng.normal(size=(1, v.shape[1], *[1] * (v.ndim - 2))))).astype("f4")
            if share
            else v
            for v in run(values)
        ]

    monkeypatch.setattr(runtime, "load", load)
    monkeypatch.setattr(runtime, "has_bf16", lambda: True)
    monkeypatch.setattr(cpu, "_processor", lambda: f"one with noise of {noise}")
    compute = Compute("cpu", weights=tiny["weights"])
    with open_engines(read_description(tiny["model"]).backbones, tiny["model"], compute) as engine:
        assert engine.name == f"openvino cpu {numbers}"


@pytest.mark.skipif(not runtime.has_int8(), reason="int8 is for x86 processors")
def test_training_calibrates_int8_and_drops_it_if_the_answers_move(
    tiny, datasets, tmp_path, monkeypatch
):
    for name, value in {"MIN_IMAGES": 1, "RANGE_TILES": 16, "CHECK_TILES": 8}.items():
        monkeypatch.setattr(quantise, name, value)
    folder = shutil.copytree(tiny["model"], tmp_path / "model")
    model = read_description(folder)
    view = View(model.backbones, model.mpp, Stain(**model.stain), "live")
    arguments = folder, read_bach(datasets["bach"]), view, Compute("cpu", weights=tiny["weights"])
    with monkeypatch.context() as patch:
        patch.setattr(quantise, "MAX_CHECK_ERROR", 0)
        assert quantise.calibrate_int8(*arguments) is None
    assert not (folder / INT8_FILE).exists()
    assert 0 < quantise.calibrate_int8(*arguments)["max_error"] < 0.05
    assert (folder / INT8_FILE).exists()


@pytest.mark.parametrize(
    ("available", "capability", "cause"),
    [(False, (8, 0), "its driver does not run CUDA"), (True, (7, 0), "compute capability 7.0")],
)
def test_a_gpu_that_cannot_be_used_is_found_out_before_any_work(
    job, monkeypatch, caplog, available, capability, cause
):
    answers = {"is_available": available, "get_arch_list": ["sm_75", "sm_100"], "device_count": 1}
    answers |= {"get_device_capability": capability, "get_device_name": "Tesla V100"}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(devices, "gpu_count", lambda: 1)
    for name in ("gpu_obstacle", "_gpu_is_usable"):
        monkeypatch.setattr(devices, name, getattr(devices, name).__wrapped__)
    synthetic.write_slide(job["slides"] / "a.svs")
    with pytest.raises(JobError, match=f"{cause}.*set cuda=12"):
        prepare_run(started(**job | {"device": "cuda"}))
    assert run(**job | {"device": "auto"})["a"]["engine"].startswith("openvino cpu")
    assert cause in caplog.text


def test_the_shipped_weights_stay_under_70_mb_and_the_default_under_40():
    assert sum(path.stat().st_size for path in DEFAULT_MODEL.rglob("*.*")) < 40e6
    assert sum(path.stat().st_size for path in DEFAULT_MODEL.parent.rglob("*.safetensors")) < 70e6


@needs_data
@pytest.mark.parametrize("tissue_rows", [130, 38])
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


def test_pytorch_runs_what_cannot_be_converted_and_the_next_job_tries_again(
    tiny, tmp_path, monkeypatch, caplog
):
    def predict():
        return pachi.load_model(tiny["model"], "cpu", weights=tiny["weights"]).predict(TILES)

    monkeypatch.setenv("PACHI_CACHE", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(tracing, "MAX_RELATIVE_ERROR", -1)
        found = predict()
    assert "so PyTorch runs it" in caplog.text
    caplog.clear()
    np.testing.assert_allclose(found, predict(), atol=0.02)
    assert "PyTorch" not in caplog.text
    assert list(tmp_path.rglob("net.xml"))


def test_a_purged_or_damaged_cache_is_made_again_and_an_unwritable_one_is_named(
    tiny, tmp_path, monkeypatch
):
    def predict():
        return pachi.load_model(tiny["model"], "cpu", weights=tiny["weights"]).predict(TILES)

    monkeypatch.setenv("PACHI_CACHE", str(tmp_path / "cache"))
    expected = predict()
    for path in list(tmp_path.rglob("net.*")):
        path.unlink()
    np.testing.assert_allclose(predict(), expected, atol=1e-4)
    for path in list(tmp_path.rglob("net.bin")):  # Damaged, at the same size.
        path.write_bytes(bytes(path.stat().st_size))
    np.testing.assert_allclose(predict(), expected, atol=1e-4)
    (tmp_path / "file").touch()
    monkeypatch.setenv("PACHI_CACHE", str(tmp_path / "file/cache"))
    with pytest.raises(pachi.PachiError, match=r"cannot be written.*Set PACHI_CACHE"):
        predict()


def test_the_runtime_makes_no_telemetry_identifier(tiny, tmp_path, monkeypatch):
    for name in ("CI", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    script = "import sys, numpy, pachi; m = pachi.load_model(sys.argv[1], 'cpu', weights=sys.argv[2]); m.predict(numpy.zeros((1, 224, 224, 3), 'u1')); assert 'openvino_telemetry' not in sys.modules"  # noqa: E501
    assert execute([sys.executable, "-c", script, tiny["model"], tiny["weights"]]).returncode == 0
    assert not (tmp_path / "intel").exists()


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
    tiles = cut_tiles(sample_picture())
    expected = pachi.load_model(device="cpu", engine="torch").predict(tiles)
    np.testing.assert_allclose(
        pachi.load_model(device="cuda", engine=engine).predict(tiles), expected, atol=0.02
    )
