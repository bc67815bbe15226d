"""Only what changed is redone, and nothing stale is served."""

import os
import shutil

import pytest
import synthetic
from support import finish, options_of, read_csv, run, settings_of, snapshot, started
from synthetic import write_slide

from pachi.errors import InputError
from pachi.models.engines import cpu as cpu_engine
from pachi.pipeline import freshness
from pachi.pipeline.dataset_job import DatasetJob
from pachi.pipeline.jobs.tile import tile_batch
from pachi.pipeline.planner import Planner
from pachi.pipeline.status import describe
from pachi.slides.pyramid import write_pyramid
from pachi.store.layout import store_attributes
from pachi.training.train import train

COHORT_FILES = {
    *("cohort.csv", "patients.csv", "foci.csv", "summary.csv"),
    *("cohort.js", "methods.txt", "index.html"),
}


@pytest.fixture
def done(job):
    write_slide(job["slides"] / "a.svs", "nnXX", "nnXX")
    write_slide(job["slides"] / "b.svs")
    run(**job)
    return job


def due(**config):
    slides = Planner(settings_of(**config)).due
    return {name: "classify" if classify else "report" for name, (_, classify) in slides.items()}


def test_a_new_slide_is_the_only_work_and_touches_no_other_file(done):
    before = snapshot(done["results"])
    write_slide(done["slides"] / "0.svs")
    assert due(**done) == {"0": "classify"}
    assert list(run(**done)) == ["0", "a", "b"]
    after = snapshot(done["results"])
    assert {name for name in before if after[name] != before[name]} == COHORT_FILES


def test_a_replaced_slide_is_withdrawn_at_once_and_then_redone(done):
    write_slide(done["slides"] / "b.svs", "XX", "XX")
    assert due(**done) == {"b": "classify"}
    plan = started(**done)
    assert not (done["results"] / "reports/b.csv").exists()
    assert not (done["results"] / "cohort.csv").exists()
    assert "1 done, 1 waiting" in describe(plan.run.settings.layout)
    assert finish(plan)["b"]["category"] == "invasive"


def test_a_removed_slide_leaves_the_table_but_keeps_its_store(done):
    (done["slides"] / "a.svs").unlink()
    assert due(**done) == {}
    assert list(run(**done)) == ["b"]
    assert (done["results"] / "stores/a.zarr").is_dir()


def test_a_moved_cohort_and_an_edited_sheet_need_no_slide_work(done, tmp_path):
    shutil.copytree(done["slides"], tmp_path / "moved")
    (tmp_path / "sheet.csv").write_text("path,patient\nmoved/a.svs,P1\nmoved/b.svs,P1\n")
    done["slides"] = tmp_path / "sheet.csv"
    assert due(**done) == {}
    assert run(**done)["a"]["patient"] == "P1"


def test_the_mpp_setting_redoes_only_slides_that_lack_a_pixel_size(done):
    write_pyramid(done["slides"] / "c.svs", synthetic.section("XX", "XX"), None)
    assert run(**done)["c"]["status"] == "failed"
    assert due(**done, mpp=1.3) == {"c": "classify"}
    assert run(**done, mpp=1.3)["c"]["mpp_source"] == "setting"
    assert due(**done, mpp=1.3) == {}
    assert due(**done, mpp=1.0) == {"c": "classify"}


def test_a_threshold_or_a_lost_report_redoes_reports_alone(done):
    (done["results"] / "heatmaps/a.png").unlink()
    assert due(**done) == {"a": "report"}
    assert due(**done, min_area_mm2=5) == {"a": "report", "b": "report"}
    assert run(**done, min_area_mm2=5)["a"]["category"] != "invasive"


@pytest.mark.parametrize(
    ("version", "redone"), [("RESULTS_VERSION", "classify"), ("REPORTS_VERSION", "report")]
)
def test_an_upgrade_that_changes_results_redoes_them(done, monkeypatch, version, redone):
    monkeypatch.setattr(freshness, version, getattr(freshness, version) + 1)
    assert due(**done) == {"a": redone, "b": redone}


def test_with_maps_kept_a_new_head_needs_no_backbone_pass(
    done, training, datasets, monkeypatch, tmp_path
):
    run(**done, keep_maps=True)
    config = {
        "results": training["results"],
        "breakhis": datasets["breakhis"],
        "copies": 1,
        "epochs": 1,
    }
    done["model"] = train(
        options_of(**config, model=done["model"], weights=done["weights"], seed=1, name="again")
    )
    assert due(**done) == {"a": "classify", "b": "classify"}
    run(**{**done, "results": tmp_path / "afresh"})

    real = cpu_engine.CpuEngine._score

    def without_pixels(self, tile, keep_maps):
        assert tile.dtype != "uint8"
        return real(self, tile, keep_maps)

    monkeypatch.setattr(cpu_engine.CpuEngine, "_score", without_pixels)
    assert run(**done)["a"]["model"] == "again"
    for kept, fresh in zip(
        *(read_csv(r / "tiles/a.csv") for r in (done["results"], tmp_path / "afresh")), strict=True
    ):
        assert list(map(float, kept.values())) == pytest.approx(
            list(map(float, fresh.values())), abs=5e-3
        )
    assert store_attributes(done["results"] / "stores/a.zarr")["kept"] == ["maps"]


def test_tiles_are_deleted_unless_kept(done, tmp_path):
    assert not list(done["results"].rglob("tiles/c*"))
    run(**done, keep_tiles=True, scratch=tmp_path / "scratch")
    assert list((done["results"] / "tile_stores/a.zarr").glob("tiles/c*"))
    assert not list((tmp_path / "scratch").iterdir())
    assert due(**done, keep_tiles=True) == {}


def test_a_batch_stops_tiling_at_its_budget_and_still_finishes(job):
    for number in range(8):
        write_pyramid(
            job["slides"] / f"{number}.svs",
            synthetic.section("nnnn", "nnnn"),
            1.3,
            compressionargs={"level": 30},
        )
    plan = started(**job, tile_budget_gb=0.0025, parallel_batches=1)
    tile_batch(plan, 0, 1)
    assert 1 <= len(list(plan.tile_folder(0).iterdir())) < len(plan.batches[0].slides)
    assert {row["tiles"] for row in finish(plan).values()} == {"8"}


def test_exports_last_until_their_predictions_change(done):
    export = done["results"] / "exports/features/a.h5"
    run(**done, exports="features")
    assert due(**done) == {}
    run(**done, min_confidence=0.9)
    assert export.exists()
    write_slide(done["slides"] / "a.svs", seed=5)
    started(**done)
    assert not export.exists()


def test_links_into_a_lost_file_system_stop_the_run_and_cost_no_result(done, tmp_path):
    for name in ("a.svs", "b.svs"):
        (done["slides"] / name).unlink()
        (done["slides"] / name).symlink_to(tmp_path / "unmounted" / name)
    before = snapshot(done["results"])
    with pytest.raises(InputError, match=r"a\.svs cannot be reached"):
        started(**done)
    assert snapshot(done["results"]) == before


def test_one_broken_link_fails_that_slide_and_keeps_its_predictions_and_exports(done, tmp_path):
    run(**done, exports="features")
    exported = snapshot(done["results"] / "exports")
    slide = done["slides"] / "a.svs"
    slide.rename(tmp_path / "away.svs")
    slide.symlink_to(tmp_path / "unmounted/a.svs")
    rows = run(**done)
    assert (rows["a"]["status"], rows["b"]["status"]) == ("failed", "ok")
    assert "broken link" in rows["a"]["reason"]
    (tmp_path / "away.svs").rename(slide)
    assert due(**done) == {"a": "report"}
    assert run(**done)["a"]["category"] == "invasive"
    assert snapshot(done["results"] / "exports") == exported


def test_asking_for_the_exact_engine_redoes_what_another_made(done, datasets):
    assert due(**done, engine="torch") == {"a": "classify", "b": "classify"}
    assert run(**done, engine="torch")["a"]["engine"].startswith("pytorch cpu fp32")
    assert due(**done, engine="torch") == due(**done) == {}
    config = done | {"slides": None, "patches": datasets["bach"]}
    keys = {DatasetJob("patches", settings_of(**config, engine=e)).key() for e in ("auto", "torch")}
    assert len(keys) == 2


@pytest.mark.parametrize("lacking", ["a chunk", "half a chunk"])
def test_an_ome_zarr_is_redone_once_its_copy_is_whole(job, lacking):
    path = job["slides"] / "a.ome.zarr"
    synthetic.write_ome_zarr(path, synthetic.section("XX", "XX"), 1.3, version=3)
    chunk = max((file for file in path.glob("0/c/**/*") if file.is_file()), key=os.path.getsize)
    content = chunk.read_bytes()
    chunk.unlink()
    if lacking == "half a chunk":
        chunk.write_bytes(content[: len(content) // 2])
    run(**job)
    chunk.write_bytes(content)
    assert due(**job) == {"a": "classify"}
    assert run(**job)["a"]["category"] == "invasive"


def test_two_files_of_one_size_and_time_swap_their_calls_with_their_names(job):
    a, b, spare = (job["slides"] / name for name in ("a.svs", "b.svs", "spare"))
    write_slide(a, "XX", "XX")
    write_slide(b, "nn", "nn")
    size = max(a.stat().st_size, b.stat().st_size)
    for path in (a, b):
        os.truncate(path, size)
        os.utime(path, (1e9, 1e9))
    assert [row["category"] for row in run(**job).values()] == ["invasive", "normal"]
    for old, new in ((a, spare), (b, a), (spare, b)):
        old.rename(new)
    assert [row["category"] for row in run(**job).values()] == ["normal", "invasive"]
