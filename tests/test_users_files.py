"""pachi replaces or deletes only what it made. Anything else in its way stops the run."""

import json
import os
import shutil
import tarfile
import time

import pytest
from forking import forked
from support import ROOT, cohort, finish, run, settings_of, snakemake, snapshot, started
from synthetic import write_slide

import pachi
from pachi.errors import InputError
from pachi.pipeline.dataset_job import DatasetJob
from pachi.pipeline.jobs.report import report_batch
from pachi.pipeline.status import describe
from pachi.pipeline.targets import refuse_unused
from pachi.reports import slide as slide_reports
from pachi.store.layout import Layout

SQUARE = {"type": "Polygon", "coordinates": [[[0, 0], [900, 0], [900, 900], [0, 900], [0, 0]]]}


def write(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def test_slides_in_a_folder_named_validation_are_not_deleted(tmp_path, tiny):
    slide = write_slide(tmp_path / "validation/S1.svs")
    write(tmp_path / "sheet.csv", "path,label\nvalidation/S1.svs,normal\n")
    done = snakemake(tmp_path, **tiny, slides="sheet.csv", results=".")
    assert done.returncode == 1
    assert f"{slide} is an input of this run" in done.stdout
    assert "Traceback" not in done.stdout
    assert {path.name for path in tmp_path.iterdir()} == {".snakemake", "sheet.csv", "validation"}
    assert slide.exists()


@pytest.mark.parametrize(
    "name",
    [
        *("cohort.csv", "patients.csv", "foci.csv", "index.html", "validation/notes.txt"),
        *("qupath/S1.geojson", "reports/S1.csv", "stores/S1.zarr/mine", "tiles"),
        *("exports/features/S1.h5", "tile_stores/S1.zarr/mine"),
    ],
)
def test_a_file_in_the_way_stops_the_run_before_any_work(job, name):
    write_slide(job["slides"] / "S1.svs")
    mine = write(job["results"] / name)
    with pytest.raises(InputError, match=r"not made by pachi|is not a folder"):
        started(**job, exports="features", keep_tiles=True)
    assert [path for path in job["results"].rglob("*") if path.is_file()] == [mine]


def test_a_users_files_in_a_used_results_folder_are_safe_too(job, tmp_path):
    results = job["results"]
    write_slide(job["slides"] / "S1.svs")
    job["slides"] = write(tmp_path / "sheet.csv", "path,label\nslides/S1.svs,normal\n")
    names = ("reviews.csv", "exports/features/S1.h5", ".upload.partial", "logs/1/prepare.log")
    beside = [write(results / name) for name in names]
    run(**job)
    write_slide(tmp_path / "slides/S1.svs", seed=3)
    for name in ("qupath/S1.geojson", "validation/notes.txt", "patients.csv"):
        mine = write(results / name)
        with pytest.raises(InputError, match="has been changed or added to"):
            started(**job)
        mine.unlink()
    plan = started(**job)
    finish(plan)
    assert plan.run.number > 1
    assert [path.read_text() for path in beside] == ["mine"] * len(beside)


@pytest.mark.parametrize("recorded", ["by hashes", "by names, as earlier releases did"])
def test_notes_typed_into_a_file_of_validation_are_safe(job, tmp_path, recorded):
    write_slide(job["slides"] / "S1.svs")
    job["slides"] = write(tmp_path / "sheet.csv", "path,label\nslides/S1.svs,invasive\n")
    run(**job)
    if recorded != "by hashes":
        record = json.loads((file := job["results"] / ".pachi/made/cohort.json").read_text())
        record["files"]["validation"] = sorted(record["files"]["validation"])
        file.write_text(json.dumps(record))
    plan = started(**job)
    notes = write(job["results"] / "validation/disagreements.csv")
    os.utime(notes, (time.time() + 60,) * 2)
    for step in (lambda: finish(plan), lambda: started(**job)):
        with pytest.raises(InputError, match=r"disagreements\.csv has been changed"):
            step()
    assert notes.read_text() == "mine"
    notes.unlink()
    assert run(**job)["S1"]["truth"] == "invasive"


def test_deleting_all_output_takes_the_stores_and_nothing_that_was_edited(job, tmp_path):
    write_slide(job["slides"] / "S1.svs")
    job["slides"] = write(tmp_path / "sheet.csv", "path,label\nslides/S1.svs,normal\n")
    run(**job | {"exports": "features"})
    write(job["results"] / "reviews.csv", "")
    edited, before = write(job["results"] / "qupath/S1.geojson"), snapshot(job["results"])
    code, printed = forked(tmp_path, "--delete-all-output", **job)
    assert (code, snapshot(job["results"])) == (1, before)
    assert "S1.geojson has been changed" in printed
    edited.unlink()
    before = snapshot(job["results"])
    code, printed = forked(tmp_path, "--delete-all-output", "--dry-run", **job)
    assert (code, snapshot(job["results"])) == (0, before)
    assert f"Would delete {job['results']}/stores/S1.zarr" in printed
    assert forked(tmp_path, "--delete-all-output", **job, exports="features")[0] == 0
    assert list(snapshot(job["results"])) == ["reviews.csv"]
    assert run(**job)["S1"]["status"] == "ok"


def test_an_input_is_safe_even_if_pachi_made_it(job, tmp_path):
    write_slide(job["slides"] / "S1.svs")
    run(**job)
    (tmp_path / "link").symlink_to(job["results"])
    sheet = write(tmp_path / "sheet.csv", "path,roi\nslides/S1.svs,link/qupath/S1.geojson\n")
    for slides in (sheet, job["results"] / "cohort.csv"):
        with pytest.raises(InputError, match="is an input of this run"):
            started(**job | {"slides": slides})


def test_what_a_killed_report_job_left_is_still_pachis(job, monkeypatch):
    write_slide(job["slides"] / "S1.svs")
    run(**job)

    def killed(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(slide_reports, "write_slide_page", killed)
        report_batch(started(**job, min_area_mm2=9), 0, 1)
    assert run(**job)["S1"]["status"] == "ok"


@pytest.mark.parametrize(
    ("target", "name"),
    [
        ("train", "models/custom/notes.txt"),
        ("train", "features/mine.h5"),
        ("train", "logs/train.custom.log"),
        ("benchmark_bach", "benchmarks/bach/notes.txt"),
        ("patches", "patches.csv"),
    ],
)
def test_training_benchmarks_and_patches_replace_nothing_of_the_users(tmp_path, target, name):
    job = DatasetJob(target, settings_of(results=tmp_path))
    job.refuse_obstacles()
    write(tmp_path / name)
    with pytest.raises(InputError, match="was not made by pachi"):
        job.refuse_obstacles()


def test_the_demo_does_not_replace_a_cohorts_tables(job, tmp_path):
    write_slide(job["slides"] / "S1.svs")
    run(**job)
    before = snapshot(job["results"])
    done = snakemake(tmp_path)
    assert done.returncode == 1
    assert "the demo would replace the tables" in done.stdout
    assert snapshot(job["results"]) == before


@pytest.mark.parametrize(
    ("target", "setting"),
    [
        ("slides", {"backbones": "resnet18"}),
        ("slides", {"model_mpp": 0.5}),
        ("patches", {"exports": "features"}),
        ("train", {"min_area_mm2": 1}),
        ("train_subtypes", {"severity": "a,b"}),
        ("benchmark_bach", {"name": "mine"}),
    ],
)
def test_a_setting_that_the_target_would_ignore_is_refused(target, setting):
    refuse_unused(settings_of(device="cpu", scratch="tiles"), [target])
    with pytest.raises(InputError, match=rf"{next(iter(setting))}=.* has no effect on .*It is for"):
        refuse_unused(settings_of(**setting), [target])


def test_a_results_folder_of_release_0_1_opens_and_is_rerun_in_place(job, tmp_path):
    with tarfile.open(ROOT / "tests/data/results-0.1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    assert pachi.open_results(job["results"]).cohort["slide"].tolist() == ["S1"]
    assert len(pachi.open_results(job["results"]).slide("S1").tiles) == 1
    assert describe(Layout(job["results"])).startswith("1 slides:")
    for target in ("patches", "train"):
        DatasetJob(target, settings_of(results=job["results"])).refuse_obstacles()

    write_slide(job["slides"] / "S1.svs", "XX", "XX")
    write_slide(job["slides"] / "S2.svs")
    region = write(job["results"] / "qupath/S2.geojson", json.dumps(SQUARE))
    with pytest.raises(InputError, match=r"has a problem:\n.*S2\.geojson was not made"):
        started(**job)
    shutil.move(region, tmp_path)
    done = snakemake(tmp_path, **job)
    assert done.returncode == 0, done.stdout
    assert [row["category"] for row in cohort(job["results"]).values()] == ["invasive", "normal"]
    assert not (job["results"] / "exports/features/S1.h5").exists()
