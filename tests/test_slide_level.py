"""From a sheet of labels to a slide-level model, and from that model to calls."""

import json
import shutil

import numpy as np
import pytest
from conftest import TINY_BACKBONE
from forking import forked
from support import cohort, embed, read_csv, run, settings_of, snakemake, snapshot
from synthetic import MPP, write_slide

import pachi
from pachi.datasets.discovery import Slide
from pachi.datasets.targets import known_labels, training_labels
from pachi.errors import InputError
from pachi.models import description
from pachi.models.description import read_description
from pachi.pipeline import freshness
from pachi.pipeline.dataset_job import DatasetJob
from pachi.pipeline.jobs import tile
from pachi.pipeline.jobs.datasets import make_product
from pachi.pipeline.jobs.train_on_slides import train_on_slides
from pachi.pipeline.lock import hold_lock
from pachi.pipeline.planner import Planner
from pachi.pipeline.status import describe
from pachi.store.layout import Layout
from pachi.training.slide_level import fit

LESIONS = {"dense": "X", "fine": "s"}


def write_cohort(folder, names):
    """Slides of six tiles, of which the lesion is the last two. A patient has two slides."""
    lines = ["path,patient,Growth pattern,site"]
    for number, name in enumerate(names):
        label = list(LESIONS)[number // 2 % 2]
        seed = sum(map(ord, name)) + 100 * number
        write_slide(folder / f"{name}.svs", "nnn", f"n{LESIONS[label] * 2}", seed=seed)
        lines.append(f"{name}.svs,{name[0]}-P{number // 2},{label},site {number // 4 % 3}")
    (folder / "sheet.csv").write_text("\n".join(lines) + "\n")
    return folder / "sheet.csv"


@pytest.fixture(scope="module")
def trained(tmp_path_factory, weights):
    folder = tmp_path_factory.mktemp("slide-level")
    sheet = write_cohort(folder / "slides", [f"t{number}" for number in range(24)])
    write_slide(folder / "slides/blank.svs", " ")
    write_slide(folder / "slides/unlabelled.svs")
    sheet.write_text(sheet.read_text() + "blank.svs,,fine,site 0\nunlabelled.svs,,,site 0\n")
    config = {"slides": sheet, "results": folder / "results", "weights": weights, "device": "cpu"}
    config |= {"target": "growth_pattern", "encoder": TINY_BACKBONE, "model_mpp": MPP}
    done = snakemake(folder, "train", **config)
    assert done.returncode == 0, done.stdout
    return config, done.stdout


@pytest.fixture
def new(trained, tmp_path):
    """Settings for the trained model on four slides of new patients."""
    config, _ = trained
    return {
        "slides": write_cohort(tmp_path / "slides", ["n0", "n1", "n2", "n3"]),
        "results": tmp_path / "results",
        "model": config["results"] / "models/custom",
        "weights": config["weights"],
        "device": "cpu",
    }


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(fit, "MIN_STEPS", 100)


def test_one_command_gives_a_model_with_its_held_out_figures(trained):
    config, printed = trained
    model = config["results"] / "models/custom"
    rows = read_csv(model / "cross_validation.csv")
    assert list(rows[0]) == [
        *("slide", "patient", "fold", "label", "predicted", "prob_dense", "prob_fine")
    ]
    assert [row["predicted"] for row in rows] == [row["label"] for row in rows]
    assert len({(row["patient"], row["fold"]) for row in rows}) == len(rows) // 2 == 12
    assert "On held-out patients, the AUC is 1.00" in printed
    assert "Mean pooling reaches" in printed
    left_out = {row["slide"]: row["reason"] for row in read_csv(model / "left_out.csv")}
    assert left_out == {"blank": "No tissue found.", "unlabelled": "No label."}
    assert not list(config["results"].glob("embeddings/*/unlabelled.h5"))
    assert "t-P0" not in (model / "model.json").read_text() + (model / "README.md").read_text()


def test_after_training_no_unlabelled_slide_is_waiting(trained):
    status = describe(Layout(trained[0]["results"]))
    assert "25 slides: 25 done, 0 waiting" in status
    assert "none of the 1 more that have no growth_pattern" in status
    assert "Run it again" not in status


def test_touching_expires_nothing_and_a_killed_training_leaves_nothing(trained, tmp_path):
    config = trained[0] | {"results": shutil.copytree(trained[0]["results"], tmp_path / "results")}
    (leftover := config["results"] / f"models/.{'0' * 32}.partial").mkdir()
    job = DatasetJob("train", settings_of(**config))
    with hold_lock(job.given.layout, "models.another"):
        assert forked(tmp_path, "train", "--touch", "--forceall", **config)[0] == 0
    assert job.product.is_current(job.key())
    assert leftover.exists()
    code, printed = forked(tmp_path, "train", **config)
    assert (code, leftover.exists()) == (0, False)
    assert "Nothing to be done" in printed


def test_a_slide_that_was_away_is_in_the_next_training(trained, tmp_path, monkeypatch, quick):
    config = trained[0] | {"results": shutil.copytree(trained[0]["results"], tmp_path / "results")}
    (config["results"] / "embeddings" / TINY_BACKBONE / "t0.h5").unlink()
    job = DatasetJob("train", settings_of(**config, name="away"))
    with monkeypatch.context() as patch:
        patch.setattr(tile, "fingerprint", lambda _: (tile.UNREACHABLE, 0))
        embed(**config)
    make_product(job, 1)
    assert "next run tries it again" in read_csv(job.product.paths[0] / "left_out.csv")[0]["reason"]
    assert not job.product.is_current(job.key())
    embed(**config)
    make_product(job, 1)
    assert read_csv(job.product.paths[0] / "cross_validation.csv")[0]["slide"] == "t0"
    assert job.product.is_current(job.key())


def test_without_patients_it_says_that_slides_were_held_out(trained, quick):
    sheet = trained[0]["slides"].with_name("unrecognised.csv")
    sheet.write_text(trained[0]["slides"].read_text().replace("path,patient", "path,who"))
    model = train_on_slides(settings_of(**trained[0] | {"slides": sheet, "name": "who"}), 1)
    card = (model / "README.md").read_text()
    assert "On held-out slides" in card
    assert "24 of the slides name no patient" in card
    assert "held-out patients" not in card and "whole patients" not in card


def test_turning_labels_off_withdraws_the_validation(new):
    run(**new)
    assert not Planner(settings_of(**new, columns="label:none")).tables_are_current
    assert run(**new, columns="label:none")["n0"]["truth"] == ""
    assert not (new["results"] / "validation").exists()


def test_it_calls_new_slides_and_patients_and_attends_to_the_lesion(new, tmp_path):
    (new["slides"].parent / "broken.svs").write_text("not a slide")
    new["slides"].write_text(new["slides"].read_text() + "broken.svs,n-P0,,\n")
    done = snakemake(tmp_path, **new)
    assert "1 of 5 slides failed" in done.stdout
    rows, results = cohort(new["results"]), new["results"]
    assert [row["category"] for row in rows.values()] == ["dense", "dense", "fine", "fine", ""]
    assert float(rows["n2"]["prob_fine"]) == float(rows["n2"]["confidence"]) > 0.8
    patients = [(row["status"], row["category"]) for row in read_csv(results / "patients.csv")]
    assert patients == [("partial", "dense"), ("ok", "fine")]
    attention = pachi.open_results(results).slide("n0").tiles["attention"]
    assert attention.sum() == pytest.approx(1)
    assert attention[-2:].sum() > 0.5
    assert (results / "pages/n0.html").read_text().count("of the attention<br>") == 6
    assert read_csv(results / "validation/counts.csv")[0] == {
        **{"of": "slides", "labelled": "4", "right": "4", "no_call": "0", "wrong": "0"}
    }
    before = snapshot(results / "embeddings" / TINY_BACKBONE)
    strict = run(**new, min_confidence=1)["n0"]
    assert (strict["status"], strict["prob_dense"]) == ("no_call", rows["n0"]["prob_dense"])
    assert snapshot(results / "embeddings" / TINY_BACKBONE) == before


def test_validation_leaves_out_its_training_slides_and_their_patients(trained, new):
    folder = new["slides"].parent
    shutil.copy(trained[0]["slides"].with_name("t0.svs"), folder / "renamed.svs")
    sheet = new["slides"].read_text().replace("n1.svs,n-P0", "n1.svs,T-p03")
    new["slides"].write_text(sheet + "renamed.svs,,dense,\n")
    rows = run(**new)
    assert [row["trained_on"] for row in rows.values()] == ["", "patient", "", "", "slide"]
    validated = read_csv(new["results"] / "validation/slides.csv")
    assert [row["slide"] for row in validated] == ["n0", "n2", "n3"]
    assert "leaves out 2 of 5 labelled slides" in (new["results"] / "index.html").read_text()


def test_with_labels_that_mean_nothing_it_says_so_and_names_no_class(trained, new, quick):
    config, _ = trained
    lines = config["slides"].read_text().splitlines()
    marks = ["coin", *(["heads"] * 4 + ["tails"] * 4) * 3, "", ""]
    sheet = config["slides"].with_name("coin.csv")
    sheet.write_text("".join(f"{line},{mark}\n" for line, mark in zip(lines, marks, strict=True)))
    settings = settings_of(**config | {"slides": sheet, "target": "coin", "name": "coin"})
    model = train_on_slides(settings, 2)
    assert "That is no better than chance." in (model / "README.md").read_text()
    row = run(**new | {"model": model})["n0"]
    assert (row["status"], row["category"]) == ("no_call", "")
    assert float(row["prob_heads"]) + float(row["prob_tails"]) == pytest.approx(1, abs=1e-3)


def test_folds_keep_whole_sites_out_on_request(trained, quick):
    model = train_on_slides(settings_of(**trained[0], fold_by="site", name="sites"), 2)
    sites = {row["path"][:-4]: row["site"] for row in read_csv(trained[0]["slides"])}
    pairs = {(sites[r["slide"]], r["fold"]) for r in read_csv(model / "cross_validation.csv")}
    assert len(pairs) == len({fold for _, fold in pairs}) == 3


def test_a_fold_learns_nothing_from_the_slides_that_it_holds_out(quick):
    class Bag:
        def __init__(self, features):
            self.features = features

        def __len__(self):
            return len(self.features)

        def read(self, rows=slice(None)):
            return self.features[rows]

    features = np.random.default_rng(0).normal(size=(12, 5, 8)).astype("f4")
    numbers = np.arange(12)
    labels, folds = numbers % 2, numbers // 4
    first = fit.cross_validate(list(map(Bag, features)), labels, numbers, folds)
    features[:3] = 5 * features[:3] + 3
    second = fit.cross_validate(list(map(Bag, features)), labels, numbers, folds)
    np.testing.assert_allclose(first.logits[3], second.logits[3], atol=1e-4)
    np.testing.assert_allclose(first.baseline[3], second.baseline[3], atol=1e-6)
    assert not np.allclose(first.logits[4], second.logits[4], atol=1e-2)


def test_pooling_only_the_foci_fills_the_subtype(trained, new, tiny, monkeypatch, quick):
    for module in (description, freshness):
        monkeypatch.setattr(module, "DEFAULT_MODEL", tiny["model"])
    config, _ = trained
    run(
        **{name: config[name] for name in ("slides", "results", "weights", "device")},
        model=tiny["model"],
    )
    model = train_on_slides(settings_of(**config, tumour_only=True, name="foci"), 2)
    write_slide(new["slides"].with_name("clear.svs"), "nnn", "nnn")
    new["slides"].write_text(new["slides"].read_text() + "clear.svs,,,\n")
    rows = run(**new | {"model": model})
    assert [row["subtype"] for row in rows.values()] == ["dense", "dense", "fine", "fine", ""]
    assert (rows["n0"]["foci"], rows["clear"]["category"]) == ("1", "normal")
    assert [r["subtype"] for r in read_csv(new["results"] / "patients.csv")] == [
        "dense",
        "fine",
        "",
    ]
    assert (new["results"] / "pages/n0.html").read_text().count("of the attention<br>") == 2
    assert read_csv(new["results"] / "validation/subtype/counts.csv")[0]["right"] == "4"
    assert "earlier default model" not in (new["results"] / "index.html").read_text()
    described = read_description(model).to_json()
    assert described["pooling"].pop("foci_from") == read_description(tiny["model"]).hash
    (model / "model.json").write_text(json.dumps(described))  # As format 3 has it.
    assert run(**new | {"model": model}) == rows
    assert "earlier default model" in (new["results"] / "index.html").read_text()


def test_it_refuses_other_weights_and_uses_that_need_tiles(new, tmp_path):
    with pytest.raises(InputError, match="is a model of whole slides"):
        pachi.load_model(new["model"])
    with pytest.raises(InputError, match=r"min_fraction=0\.1 has no effect"):
        run(**new, min_fraction=0.1)
    model = shutil.copytree(new["model"], tmp_path / "model")
    described = read_description(model).to_json()
    described["backbones"] = dict.fromkeys(described["backbones"], "0" * 64)
    (model / "model.json").write_text(json.dumps(described))
    with pytest.raises(InputError, match="was trained on other weights"):
        embed(**new | {"model": model})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": "grade"}, "names no filled column.*Growth pattern, site"),
        ({"target": "patient"}, "names no filled column"),
        ({"labels": "dense:fine"}, "it has 1 class"),
        ({"labels": "dens:fine"}, "no slide is labelled dens"),
        ({"severity": "dense,fine"}, "severity= cannot be set with target="),
        ({"target": None, "tumour_only": True}, "tumour_only= cannot be set without target="),
    ],
)
def test_a_mistake_stops_it_before_any_work(trained, change, message):
    with pytest.raises(InputError, match=message):
        DatasetJob("train", settings_of(**trained[0] | change)).key()


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (
            ["Ductal", "ductal", "DUCTAL", "lobular", "n/a", "-"],
            ["Ductal"] * 3 + ["lobular", "", ""],
        ),
        (["+", "-", "?"], ["+", "-", ""]),
        (["ER+", "ER-", "er -"], ["ER+", "ER-", "ER-"]),
        (["1", "-1", "none"], ["1", "-1", "none"]),
        (["0.0", "0", "1,0", "1", "1.5", "-1.0"], ["0", "0", "1", "1", "1.5", "-1"]),
        (["low", "low.", "\uff4c\uff4f\uff57", "high"], ["low"] * 3 + ["high"]),
        (["HER2 low", "her2_low", "non-low", "Non low"], ["HER2 low"] * 2 + ["non-low"] * 2),
    ],
)
def test_spellings_of_a_class_are_joined_and_opposites_are_not(cells, labels):
    slides = [Slide(f"s{n}", "", extra={"T": cell}) for n, cell in enumerate(cells * 3)]
    assert training_labels(slides, "t", []) == labels * 3
    assert known_labels(cells, sorted(set(labels) - {""}), []) == labels
