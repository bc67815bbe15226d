"""`snakemake embed`: features with no model, planned and resumed as classifying is."""

import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest
import torch
from conftest import TINY_BACKBONE
from safetensors.torch import load_file, save_file
from support import ROOT, embed, read_csv, settings_of, snakemake, snapshot
from synthetic import MPP, TILE, section, write_slide

from pachi._plumbing.files import write_json
from pachi.errors import InputError
from pachi.models.backbone import Backbone
from pachi.models.description import Task
from pachi.models.rules import Pooling
from pachi.models.weights import find_weights
from pachi.pipeline import embeddings
from pachi.pipeline.jobs.prepare import prepare_run
from pachi.pipeline.planner import Planner
from pachi.pipeline.status import describe
from pachi.store.layout import Layout


@pytest.fixture
def job(tmp_path, weights):
    write_slide(tmp_path / "slides/a.svs", "nX", "nn")
    write_slide(tmp_path / "slides/blank.svs", " ")
    places = {name: tmp_path / name for name in ("slides", "results")}
    return places | {"weights": weights, "encoder": TINY_BACKBONE, "model_mpp": MPP}


def test_every_slide_gets_a_row_and_only_what_is_missing_is_redone(job, tmp_path, weights):
    folder = job["results"] / "embeddings" / TINY_BACKBONE
    (job["slides"] / "broken.svs").write_bytes(b"not a slide")
    done = snakemake(tmp_path, "embed", **job)
    assert done.returncode == 1
    head, reason = done.stdout.splitlines()[-2:]
    assert head == "pachi: 1 of 3 slides failed. All the others are done."
    assert reason.startswith("  broken: is not a slide")
    assert "WorkflowError" not in done.stdout
    rows = read_csv(folder.with_name(f"{TINY_BACKBONE}.csv"))
    assert [row["status"] for row in rows] == ["ok", "no_tissue", "failed"]
    assert [path.name for path in folder.iterdir()] == ["a.h5"]
    assert not (job["results"] / "stores").exists()

    with h5py.File(folder / "a.h5") as file:
        assert file["coords"][:].tolist() == [[224, 224], [448, 224], [224, 448], [448, 448]]
        assert file["coords"].attrs["patch_size_level0"] == TILE
        assert file.attrs["tile_size_um"] == pytest.approx(TILE * MPP)
        assert file["feats"] == file["features"]
        tile = torch.tensor(section("nX", "nn")[224:448, 448:672]).permute(2, 0, 1)[None] / 255
        network = Backbone(f"embedding:{TINY_BACKBONE}", find_weights(TINY_BACKBONE, weights))
        errors = np.linalg.norm(file["features"][:] - network(tile).flatten().numpy(), axis=1)
        assert errors[1] < 0.2 * errors[[0, 2, 3]].min()

    before = snapshot(job["results"])
    for name in ("b", "c"):
        write_slide(job["slides"] / f"{name}.svs")
    done = snakemake(tmp_path, folder / "b.h5", **job)
    assert done.returncode == 0, done.stdout
    assert dict(snapshot(job["results"]).items() - before.items()).keys() == {
        f"embeddings/{TINY_BACKBONE}/b.h5"
    }


def test_a_lost_file_is_made_again_and_a_users_own_is_never_replaced(job):
    path = job["results"] / "embeddings" / TINY_BACKBONE / "a.h5"
    embed(**job)
    assert not embed(**job).batches
    path.unlink()
    assert f"{TINY_BACKBONE}\n2 slides: 1 done, 1 waiting" in describe(Layout(job["results"]))
    assert [batch.slides for batch in embed(**job).batches] == [[0]]
    path.write_text("mine")
    with pytest.raises(InputError, match=r"a\.h5 has been changed"):
        embed(**job)
    assert path.read_text() == "mine"


def test_embeddings_of_two_sets_of_weights_are_never_mixed(job, tmp_path):
    embed(**job)
    other = shutil.copytree(job["weights"], tmp_path / "other")
    file = other / TINY_BACKBONE / "model.safetensors"
    save_file({name: 2 * values for name, values in load_file(file).items()}, file)
    write_slide(job["slides"] / "b.svs")
    with pytest.raises(InputError, match="are not those that made"):
        embed(**job | {"weights": other})


def made_with(results):
    """Each folder's slides, with their scale and weights."""
    found = {}
    for path in sorted(results.glob("embeddings/*/*.h5")):
        with h5py.File(path) as file:
            about = file["coords"].attrs["model_mpp"], *file["features"].attrs["sha256"]
        found.setdefault(path.parent.name, {})[path.stem] = about
    return found


def test_another_scale_sets_aside_even_slides_that_the_run_does_not_list(job):
    write_slide(job["slides"] / "b.svs")
    embed(**job)
    (before,) = made_with(job["results"]).values()
    embed(**job | {"slides": job["slides"] / "a.svs", "model_mpp": 2})
    now, aside = made_with(job["results"]).values()
    assert ({name: about[0] for name, about in now.items()}, aside) == ({"a": 2}, before)
    for scale in (MPP, 2):  # The folder that they were set aside in is then in the way.
        embed(**job | {"model_mpp": scale})
    scales = [{about[0] for about in own.values()} for own in made_with(job["results"]).values()]
    assert (scales[0], sorted(map(list, scales[1:]))) == ({2}, [[MPP], [2]])


def test_forcing_other_weights_on_fewer_slides_mixes_nothing(job, tmp_path):
    write_slide(job["slides"] / "b.svs")
    embed(**job)
    before = made_with(job["results"])[TINY_BACKBONE]
    other = shutil.copytree(job["weights"], tmp_path / "other")
    file = other / TINY_BACKBONE / "model.safetensors"
    save_file({name: 2 * values for name, values in load_file(file).items()}, file)
    settings = settings_of(**job | {"weights": other, "slides": job["slides"] / "a.svs"})
    (planner := Planner(settings, reclassify=True, embeds=True)).request_all()
    prepare_run(planner.save())
    assert list(made_with(job["results"]).values()) == [before]
    assert TINY_BACKBONE not in made_with(job["results"])


def test_a_new_default_model_leaves_the_old_embeddings_to_the_models_that_need_them(
    job, tmp_path, monkeypatch
):
    config = {name: job[name] for name in ("slides", "results")} | {"engine": "torch"}
    write_slide(job["slides"] / "b.svs")
    model = shutil.copytree(ROOT / "tests/data/format-2-model", tmp_path / "model")
    with monkeypatch.context() as patch:
        patch.setattr(embeddings, "DEFAULT_MODEL", model)
        old = embed(**config).run.model
    before = made_with(job["results"])["default"]
    embed(**config | {"slides": job["slides"] / "a.svs"})
    now, aside = made_with(job["results"]).values()
    assert (list(now), aside) == (["a"], before)
    assert now["a"][1] != before["a"][1]

    task = Task(["x", "y"], 1, 1)
    pooled = replace(old, tasks={"category": task}, pooling=Pooling("er", [], False, None))
    write_json(model / "model.json", pooled.to_json())
    plan = embed(**config, model=model)
    assert [batch.slides for batch in plan.batches if batch.classify] == [[2]]  # It has no tissue.
    assert made_with(job["results"])[plan.run.layout.encoder] == before
    assert embeddings.pinned(plan.run) == old.backbones


def test_a_link_that_is_broken_for_one_run_keeps_its_embeddings(job, tmp_path):
    slide, away = job["slides"] / "a.svs", tmp_path / "away.svs"
    slide.rename(target := tmp_path / "a.svs")
    slide.symlink_to(target)
    embed(**job)
    before = snapshot(folder := job["results"] / "embeddings" / TINY_BACKBONE)
    target.rename(away)
    embed(**job)
    assert read_csv(f"{folder}.csv")[0]["status"] == "failed"
    away.rename(target)
    assert [batch.classify for batch in embed(**job).batches] == [False]
    assert (read_csv(f"{folder}.csv")[0]["status"], snapshot(folder)) == ("ok", before)


def test_a_folder_whose_weights_change_is_embedded_again(job, tmp_path):
    folder = shutil.copytree(job.pop("weights") / TINY_BACKBONE, tmp_path / "my encoder")
    embed(**job | {"encoder": folder})
    state = load_file(folder / "model.safetensors")
    save_file({name: 2 * values for name, values in state.items()}, folder / "model.safetensors")
    assert [batch.slides for batch in embed(**job | {"encoder": folder}).batches] == [[0, 1]]
    with h5py.File(job["results"] / "embeddings/my-encoder/a.h5") as file:
        assert file["features"].attrs["encoder"] == "my-encoder"


def test_without_an_encoder_it_is_the_default_models_backbone_and_exact(job):
    embed(slides=job["slides"], results=job["results"], device="cpu")
    with h5py.File(job["results"] / "embeddings/default/a.h5") as file:
        assert file["features"].shape == (9, 512)
    assert "int8" not in read_csv(job["results"] / "embeddings/default.csv")[0]["engine"]
