"""Fine-tuning on several sources, and correcting a model."""

import shutil
import sys

import numpy as np
import pytest
import synthetic
from safetensors.torch import load_file
from support import execute, options_of, run
from synthetic import write_slide

import pachi
from pachi.datasets.patch import Patch
from pachi.errors import InputError
from pachi.models.description import read_description
from pachi.training import descent
from pachi.training.examples import Examples
from pachi.training.sources import sources_of
from pachi.training.train import train

KINDS = {"Stroma": "normal", "IDC": "invasive"}


@pytest.fixture(scope="module")
def config(tmp_path_factory, training):
    folder = tmp_path_factory.mktemp("finetuning")
    synthetic.write_patches(folder / "north", KINDS | {"unsure": "benign"}, 4)
    synthetic.write_patches(folder / "south", {"normal": "normal", "DCIS": (300, 6)}, 3)
    for number in range(2):
        write_slide(folder / f"clear-{number}.svs", seed=number)
    return {
        **{name: training[name] for name in ("weights", "backbones")},
        "results": folder / "results",
        "data": folder,
        "mpp": 1.3,
        "model_mpp": 1.3,
        "sources": [
            {"name": "north", "kind": "patches", "path": "north", "weight": 3},
            {"name": "south", "kind": "patches", "path": "south", "terms": "CC0"},
            {"name": "scans", "kind": "slides", "path": "clear-*.svs", "label": "normal"},
        ],
        "labels": "stroma:normal,IDC:tumour,dcis:tumour,unsure:ignore",
        "severity": "normal,tumour",
        "steps": 24,
    }


@pytest.fixture(scope="module")
def finetuned(config):
    return train(options_of(1, **config))


def test_a_finetuned_model_carries_its_backbone_and_calls_slides(finetuned, config, tmp_path):
    name = f"{config['backbones']}/model.safetensors"
    before, after = load_file(config["weights"] / name), load_file(finetuned / "backbones" / name)
    changed = {key for key in after if not after[key].equal(before[key].to(after[key].dtype))}
    assert "layer4.0.conv1.weight" in changed
    assert "conv1.0.weight" not in changed
    moved = shutil.copytree(finetuned, tmp_path / "moved")
    slide = write_slide(tmp_path / "a.svs", "nnXX", "nnXX", seed=7)
    row = run(model=moved, slides=slide, results=tmp_path / "results")["a"]  # Without weights=.
    assert (row["category"], row["foci"]) == ("tumour", "1")


def test_the_card_names_each_source_and_no_file(finetuned):
    card = (finetuned / "README.md").read_text()
    assert "| north | 8 | 3 |" in card
    assert "| south | 6 | 1 | CC0 |" in card
    assert "clear-" not in card + (finetuned / "model.json").read_text()
    scans = read_description(finetuned).tasks["category"].held_out["sources"]["scans"]
    assert sum(scans["calls"].values()) == 2


def test_a_killed_finetuning_resumes_to_the_same_model(config, tmp_path, monkeypatch):
    config = config | {"steps": 6}
    monkeypatch.setattr(descent, "CHECKPOINT_SECONDS", 0)
    expected = read_description(train(options_of(1, **config | {"results": tmp_path / "whole"})))
    real, steps = descent.functional.cross_entropy, []

    def dying(*arguments, **options):
        steps.append(None)
        if len(steps) == 21:
            raise KeyboardInterrupt
        return real(*arguments, **options)

    monkeypatch.setattr(descent.functional, "cross_entropy", dying)
    options = options_of(1, **config | {"results": tmp_path / "killed"})
    with pytest.raises(KeyboardInterrupt):
        train(options)
    assert read_description(train(options)) == expected
    assert len(steps) == 3 * 6 + 4 + 1


def test_finetuning_can_start_from_a_model(finetuned, config, tmp_path):
    config = {
        name: value for name, value in config.items() if name not in ("backbones", "model_mpp")
    }
    folder = train(
        options_of(1, **config | {"steps": 4}, model=finetuned, recipe="finetune", name="on")
    )
    tiles = np.stack([synthetic.tissue(kind, 9) for kind in KINDS.values()])
    assert (pachi.load_model(folder).predict(tiles)["prob_tumour"] > 0.5).tolist() == [False, True]
    assert "started from the model custom" in (folder / "README.md").read_text()


def test_one_slide_corrects_a_model_which_keeps_its_other_classes(tiny, tmp_path):
    slide = write_slide(tmp_path / "a.svs", "sss", "sss")
    (tmp_path / "sheet.csv").write_text(f"path,label\n{slide.name},Benign\n")
    folder = train(options_of(**tiny, slides=tmp_path / "sheet.csv", results=tmp_path, steps=60))
    others = write_slide(tmp_path / "b.svs", "nnXX", "nnXX", seed=3)
    new = write_slide(tmp_path / "c.svs", "sss", "sss", seed=4)
    (tmp_path / "sheet.csv").write_text(f"path\n{others.name}\n{new.name}\n")
    before, after = (
        run(**tiny | {"model": model}, slides=tmp_path / "sheet.csv", results=tmp_path / name)
        for name, model in (("before", tiny["model"]), ("after", folder))
    )
    # The model's own in situ tiles look just the same and pull the other way, so benign only leads.
    assert (
        before["c"]["area_in_situ_mm2"] == after["c"]["area_benign_mm2"] == after["c"]["tissue_mm2"]
    )
    for column in ("category", "area_normal_mm2", "area_invasive_mm2"):
        assert after["b"][column] == before["b"][column]
    assert "before it was corrected" in (tmp_path / "after/pages/b.html").read_text()


def test_sources_count_by_their_weights(tmp_path):
    def patches(source, labels, site=""):
        for number, label in enumerate(labels):
            path = tmp_path / f"{source}{site}{number}"
            path.write_text(path.name)
            yield Patch(path, label, path.name, source=source, site=site)

    own = [*patches("own", "aaaaaabbcc"), *patches("other", "aabb")]
    own += [patch for site in "xyzw" for patch in patches("atlas", "ab", site)]
    examples = Examples(own, list("abc"), {"own": 6, "other": 3, "atlas": 1})
    assert examples.chances[:10] == pytest.approx([0.2 / 6] * 6 + [0.1] * 4)
    assert examples.chances[10:14].sum() == pytest.approx(0.3)


def test_each_source_is_spread_over_the_folds(tmp_path):
    patches = []
    for source, labels in (("own", "abc" * 10), ("large", "ab" * 30)):
        for number, label in enumerate(labels):
            (path := tmp_path / f"{source}{number}").write_text(path.name)
            patches.append(Patch(path, label, path.name, source=source))
    folds = Examples(patches, list("abc"), {"own": 1, "large": 1}).folds(2, 0)
    assert np.bincount(folds[:30]).tolist() == [15, 15]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": "IDC"}, "'IDC' is not old:new"),
        ({"labels": "ILC:tumour"}, "no image is labelled ilc"),
        ({"labels": ""}, "the class DCIS is not in it"),
        ({"sources": [{"kind": "slides", "path": "*.ndpi"}]}, r"\*.ndpi does not exist"),
        ({"recipe": "pachi"}, "steps= cannot be set with recipe=pachi"),
        ({"model": "default"}, "backbones= cannot be set when starting from the model default"),
    ],
)
def test_a_wrong_choice_is_named_before_any_training(config, change, message):
    with pytest.raises(InputError, match=message):
        train(options_of(**config | change))


def test_two_sources_may_not_share_a_name(config):
    with pytest.raises(InputError, match="2 are named north"):
        sources_of(options_of(**config | {"sources": config["sources"][:1] * 2}))


def test_heads_are_fitted_after_finetuning_where_pytorch_sees_a_device(tmp_path):
    script = """
import sys, pathlib, torch
from pachi.training.parallel import run_fits

def fit(_):
    weight = torch.ones(1, requires_grad=True)
    (2 * weight).sum().backward()
    return {"gradient": weight.grad}

torch.utils.backend_registration._setup_privateuseone_for_python_backend()
fit(None)
states = run_fits([("a", 0), ("b", 1)], fit, pathlib.Path(sys.argv[1]), 2)
print([state["gradient"].item() for state in states])
"""
    assert "[2.0, 2.0]" in execute([sys.executable, "-c", script, tmp_path]).stdout
