import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import synthetic
import torch
from PIL import Image
from safetensors.torch import load_file
from support import ROOT, options_of, read_csv, run, snakemake
from synthetic import TILE, write_slide

import pachi
from pachi._plumbing import versions
from pachi.errors import InputError
from pachi.models.description import read_description
from pachi.models.network import SwinHead
from pachi.training import features, fit, inputs
from pachi.training import parallel as folds
from pachi.training.benchmarks import design
from pachi.training.benchmarks import run as benchmarking
from pachi.training.recipes import RECIPES
from pachi.training.subtypes import subtype_confidence
from pachi.training.task import fit_temperature
from pachi.training.train import train


@pytest.fixture
def quick(monkeypatch):
    """Few steps, where what is learnt does not matter."""
    monkeypatch.setattr(fit, "MIN_STEPS", 10)


def test_the_model_records_how_it_was_made_and_how_it_did(tiny):
    model = read_description(tiny["model"])
    assert (model.mpp, model.stain["method"]) == (1.3, "macenko")
    category = model.tasks["category"]
    assert (category.training["images"], category.held_out["test"]["images"]) == (40, 12)
    assert category.held_out["test"]["balanced_accuracy"][0] == 1
    card = (tiny["model"] / "README.md").read_text()
    for fact in (
        "non-commercial research",
        "not validated on scanned slides",
        "train --config bach=PATH",
    ):
        assert fact in card


@pytest.mark.parametrize("keep", [False, True])
def test_folding_the_training_wrapper_keeps_the_logits(keep):
    torch.manual_seed(0)
    wrapped = fit.Standardised(
        SwinHead(16, 3), torch.rand(16), torch.rand(16) + 0.1, RECIPES["pachi"], keep
    ).eval()
    torch.nn.init.normal_(wrapped.tied.weight, std=0.1)
    maps = torch.rand(3, 16, 7, 7)
    expected = wrapped(maps)
    torch.testing.assert_close(wrapped.folded()(maps), expected)


def test_training_is_seeded_and_resumes_from_whatever_survived(
    training, tmp_path, quick, monkeypatch
):
    patches = synthetic.write_patches(tmp_path / "patches", {"a": "normal", "b": "invasive"}, 4)
    config = {**training, "results": tmp_path, "patches": patches, "mpp": 1.3}
    first = read_description(train(options_of(**config))).heads_sha256
    arrays, heads = (
        sorted(tmp_path.glob("features/*.zarr/*-1")),
        sorted(tmp_path.glob("features/fits*/*")),
    )
    next(arrays[0].glob("c*")).unlink()  # As a cluster's purge leaves a cache.
    heads[0].write_bytes(b"")
    kept = {path: path.stat().st_mtime_ns for path in (*arrays[1:], *heads[1:])}
    assert read_description(train(options_of(1, **config))).heads_sha256 == first
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    assert [path.name for path in (tmp_path / "models").iterdir()] == ["custom"]
    monkeypatch.setattr(features, "open_engines", None)  # Another seed needs no backbone.
    assert read_description(train(options_of(**config, seed=1))).heads_sha256 != first
    assert read_description(tmp_path / "models/custom.1").heads_sha256 == first
    (tmp_path / "models/custom/README.md").write_text("My notes")
    train(options_of(**config, seed=1))
    assert (tmp_path / "models/custom.2/README.md").read_text() == "My notes"


def test_retraining_subtypes_keeps_the_category_head(tiny, training, datasets, quick):
    config = {
        "results": training["results"],
        "breakhis": datasets["breakhis"],
        "copies": 1,
        "epochs": 1,
    }
    folder = train(options_of(**tiny, **config, seed=2, name="subtypes"))
    before, after = (load_file(path / "heads.safetensors") for path in (tiny["model"], folder))
    same = {
        name.split(".")[1]
        for name in before
        if name.endswith("embed.weight") and before[name].equal(after[name])
    }
    assert same == {"category"}


def test_the_papers_recipe_makes_a_model_for_patches_but_not_slides(training, tmp_path):
    patches = synthetic.write_patches(tmp_path / "patches", {"a": "normal", "b": "invasive"}, 10)
    folder = train(
        options_of(**{**training, "epochs": 30}, patches=patches, recipe="paper", name="paper")
    )
    model = pachi.load_model(folder, weights=training["weights"])
    assert (model.description.mpp, model.description.stain["method"]) == (None, "none")
    assert list(model.predict(synthetic.tissue("normal")[None])) == ["prob_a", "prob_b"]
    with pytest.raises(InputError, match="no scale"):
        run(model=folder, slides=write_slide(tmp_path / "a.svs"), results=tmp_path)


def test_labelled_slides_and_regions_train_a_model(training, tmp_path):
    lines = ["path,label,roi"]
    for number in range(3):
        write_slide(tmp_path / f"n{number}.svs", seed=number)
        write_slide(tmp_path / f"x{number}.svs", "nXX", "nXX", seed=number)
        lines += [f"n{number}.svs,Normal,", f"x{number}.svs,,tumour.geojson"]
    ring = [[x * TILE, y * TILE] for x, y in ((2, 1), (4, 1), (4, 3), (2, 3), (2, 1))]
    region = {
        "geometry": {"type": "Polygon", "coordinates": [ring]},
        "properties": {"classification": {"name": "Tumour"}},
    }
    (tmp_path / "tumour.geojson").write_text(json.dumps([region]))
    (tmp_path / "sheet.csv").write_text("\n".join(lines))
    folder = train(
        options_of(
            **training, slides=tmp_path / "sheet.csv", severity="normal,tumour", name="drawn"
        )
    )
    assert read_description(folder).tasks["category"].training["images"] == 24
    slide = write_slide(tmp_path / "new.svs", "nnXX", "nnXX", seed=9)
    assert (
        run(model=folder, weights=training["weights"], slides=slide, results=tmp_path / "r")["new"][
            "category"
        ]
        == "tumour"
    )


def test_bad_data_is_named_and_the_earlier_model_stays(training, tmp_path, tiny):
    patches = synthetic.write_patches(tmp_path / "patches", {"a": "normal", "b": "invasive"}, 3)
    config = {**training, "patches": patches, "mpp": 1.3, "name": "tiny"}
    with pytest.raises(InputError, match="the class b is not in it"):
        train(options_of(**config, severity="a,c"))
    for name in ("a/x.png", "b/y.png"):
        (patches / name).write_text(name)
    with pytest.raises(InputError, match=r"(?s)x\.png cannot be read.*y\.png cannot be read"):
        train(options_of(**config))
    assert "subtype" in read_description(tiny["model"]).tasks


def test_one_tiny_crop_is_blamed_and_does_not_set_the_scale(training, tmp_path):
    patches = synthetic.write_patches(tmp_path / "patches", {"a": "normal", "b": "invasive"}, 3)
    Image.fromarray(synthetic.tissue("normal")[:40, :40]).save(patches / "a/crop.png")
    with pytest.raises(InputError, match=r"a problem:\n.*crop\.png covers 52 x 52 µm.*needs 291"):
        train(options_of(**training, patches=patches, mpp=1.3))


def test_a_benchmark_is_stale_once_its_fold_files_or_the_code_change(
    training, datasets, tmp_path, monkeypatch
):
    breakhis = shutil.copytree(datasets["breakhis"], tmp_path / "breakhis")
    options = options_of(**training, breakhis=breakhis)
    keys = [inputs.inputs_key("benchmark_breakhis", options) for _ in range(2)]
    for side in ("train", "test"):
        (breakhis / "dsfold1.txt").write_text(f"SOB_B_A-14-100AB-100-001.png|100|1|{side}")
        keys.append(inputs.inputs_key("benchmark_breakhis", options))
    code = shutil.copytree(
        ROOT / "pachi", tmp_path / "pachi", ignore=shutil.ignore_patterns("*.safetensors")
    )
    monkeypatch.setattr(versions, "__file__", str(code / "_plumbing/versions.py"))
    monkeypatch.setattr(inputs, "code_digest", versions.code_digest.__wrapped__)
    recipes = code / "training/recipes.py"
    recipes.write_text(recipes.read_text().replace("epochs=8", "epochs=9"))
    keys.append(inputs.inputs_key("benchmark_breakhis", options))
    assert keys[0] == keys[1]
    assert len(set(keys)) == 4


def test_chance_results_are_flattened_and_name_no_subtype():
    rng, classes = np.random.default_rng(0), list("abcd")
    labels, logits = rng.integers(4, size=60), 5 * rng.normal(size=(60, 1, 4))
    assert fit_temperature(list(logits), labels, np.ones(60)) > 10
    guesses = np.eye(4)[logits[:, 0].argmax(axis=1)]
    assert subtype_confidence(guesses, labels, np.arange(60), classes, classes) is None
    assert subtype_confidence(np.eye(4)[labels], labels, np.arange(60), classes, classes) == 0.5


def test_the_bach_benchmark_fills_its_table(training, datasets, tmp_path):
    done = snakemake(tmp_path, "benchmark_bach", **training, bach=datasets["bach"])
    assert done.returncode == 0, done.stdout
    folder = training["results"] / "benchmarks/bach"
    rows = [row for row in read_csv(folder / "metrics.csv") if row["metric"] == "balanced_accuracy"]
    assert len(rows) == len(list(folder.glob("plots/*.png"))) == 8
    assert {(row["protocol"], row["images"]) for row in rows} == {
        ("paper", "52"),
        ("patient", "12"),
    }
    assert all(0.9 < float(row["value"]) <= float(row["ci_high"]) <= 1 for row in rows)
    assert "0.999" in (folder / "results.md").read_text()


def test_no_augmented_copy_of_a_scored_patient_is_ever_trained_on(
    training, datasets, quick, monkeypatch, tmp_path
):
    """Watches the very arrays that each fit reads."""
    read, fits, real_read, real_logits = set(), [], fit.read_maps, fit.MapReader.logits

    def logits(self, head, samples):
        fits.append((set(read), samples))
        result = real_logits(self, head, samples)
        read.clear()
        return result

    monkeypatch.setattr(
        fit, "read_maps", lambda tiles: read.update(c.folder for c, _ in tiles) or real_read(tiles)
    )
    monkeypatch.setattr(fit.MapReader, "logits", logits)
    monkeypatch.setattr(folds, "usable_cores", lambda threads: 1)
    problem = design.BREAKHIS_PROBLEMS[1]
    monkeypatch.setattr(design, "BREAKHIS_PROBLEMS", [replace(problem, protocols=("patient",))])
    benchmarking.run_benchmark(
        "breakhis", options_of(**{**training, "results": tmp_path}, breakhis=datasets["breakhis"])
    )
    patient_of = {
        c.folder: s.patch.patient for _, samples in fits for s in samples for c in s.copies
    }
    assert len(fits) == 10
    for trained_on, scored in fits:
        assert any(folder.name.endswith("-1") for folder in trained_on)
        assert not {patient_of[folder] for folder in trained_on} & {s.patch.patient for s in scored}


@pytest.mark.parametrize("name", ["breakhis_paper", "table6", "table7"])
def test_cells_without_data_or_weights_say_so(training, datasets, quick, name, tmp_path):
    breakhis = shutil.copytree(datasets["breakhis"], tmp_path / "breakhis")
    for path in list(breakhis.rglob("SOB_M_*")):
        subtype = path.name.replace("_DC", "_MC").replace("_LC", "_PC").replace("-14-", "-14-9")
        shutil.copy(path, path.with_name(subtype))
        shutil.copy(path, path.with_name(path.name.replace("-100-", "-400-")))
    backbones = training["backbones"] + (
        "" if name == "breakhis_paper" else ",legacy_xception.tf_in1k"
    )
    settings = options_of(**{**training, "backbones": backbones}, breakhis=breakhis)
    rows = read_csv(benchmarking.run_benchmark(name, settings) / "metrics.csv")
    assert any(row["value"] for row in rows)
    assert all(
        bool(row["value"]) != bool(row["note"]) for row in rows if row["metric"] == "accuracy"
    )
    assert any("Too little data" in row["note"] for row in rows)
    assert name == "breakhis_paper" or any("legacy_xception" in row["note"] for row in rows)
