"""A machine's fault fails the job. Only a slide's own fault is recorded against it."""

import errno
import multiprocessing
import os
import signal
import time
from dataclasses import replace

import numpy as np
import pytest
import synthetic
import tifffile
import zarr
from support import finish, run, started
from synthetic import write_slide

from pachi.errors import JobError, StoreError
from pachi.models.engines import devices
from pachi.models.engines.cpu import CpuEngine
from pachi.pipeline.jobs import score, tile
from pachi.pipeline.jobs.classify import classify_batch
from pachi.pipeline.status import describe
from pachi.reports import slide as slide_files
from pachi.store.layout import Layout
from pachi.store.predictions import Predictions


@pytest.fixture
def plan(job, request):
    write_slide(job["slides"] / "a.svs", "XX", "XX")
    write_slide(job["slides"] / "b.svs")
    return started(**job, on_cluster=getattr(request, "param", "") == "cluster")


def categories(rows):
    return [row["category"] for row in rows.values()]


@pytest.mark.parametrize("stage", [tile.tile_batch, classify_batch])
def test_a_full_disk_fails_the_job_and_blames_no_slide(plan, job, monkeypatch, stage):
    if stage is classify_batch:
        tile.tile_batch(plan, 0, 2)

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(zarr.Array, "__setitem__", full)
        with pytest.raises((JobError, OSError), match="No space left"):
            stage(plan, 0, 2)
    assert not list(job["results"].glob("stores/*"))
    assert categories(finish(plan)) == ["invasive", "normal"]


def test_a_lost_file_system_fails_the_job_and_blames_no_slide(plan, job):
    away = job["slides"].rename(job["slides"].with_name("unmounted"))
    with pytest.raises(JobError, match="can no longer be reached"):
        tile.tile_batch(plan, 0, 2)
    away.rename(job["slides"])
    assert categories(finish(plan)) == ["invasive", "normal"]


@pytest.mark.parametrize("damage", ["missing", "flipped"])
def test_a_damaged_tile_store_is_made_again_not_classified(plan, damage):
    tile.tile_batch(plan, 0, 2)
    (chunk,) = plan.tile_folder(0).glob("a.zarr/tiles/c*")
    if damage == "missing":
        chunk.unlink()
    else:
        chunk.write_bytes(bytes(chunk.stat().st_size - 4) + b"oops")
    classify_batch(plan, 0, 2)
    assert categories(finish(plan)) == ["invasive", "normal"]


@pytest.mark.parametrize("plan", ["cluster"], indirect=True)
def test_a_damaged_prediction_store_is_never_reported(plan, job):
    tile.tile_batch(plan, 0, 2)
    classify_batch(plan, 0, 2)
    (chunk,) = job["results"].glob("stores/a.zarr/probabilities/c*")
    chunk.write_bytes(bytes(chunk.stat().st_size - 1) + b"!")
    rows = finish(plan)
    assert (rows["a"]["status"], rows["b"]["status"]) == ("failed", "ok")
    assert "store damaged" in rows["a"]["reason"]
    assert categories(run(**job)) == ["invasive", "normal"]


def test_a_store_of_a_later_format_is_refused_by_name(plan, job):
    finish(plan)
    zarr.open_group(job["results"] / "stores/a.zarr").attrs["format_version"] = 99
    with pytest.raises(StoreError, match="store format 99"):
        Predictions(job["results"] / "stores/a.zarr")


def _dying_on_a(monkeypatch, number):
    real = tile.open_slide

    def open_slide(path):
        if path.name == "a.svs":
            import faulthandler

            faulthandler.disable()
            os.kill(os.getpid(), number)
        return real(path)

    monkeypatch.setattr(tile, "open_slide", open_slide)


def test_a_crashed_reader_costs_that_slide_only(plan, monkeypatch):
    _dying_on_a(monkeypatch, signal.SIGSEGV)
    rows = finish(plan)
    assert (rows["a"]["status"], rows["b"]["status"]) == ("failed", "ok")
    assert "crashed its reader (SIGSEGV)" in rows["a"]["reason"]


def test_the_memory_killer_is_not_the_slides_fault(plan, job, monkeypatch):
    with monkeypatch.context() as patch:
        _dying_on_a(patch, signal.SIGKILL)
        rows = finish(plan)
    assert "lack of memory" in rows["a"]["reason"]
    assert rows["b"]["status"] == "ok"
    assert not (job["results"] / "stores/a.zarr").exists()
    assert categories(run(**job)) == ["invasive", "normal"]


@pytest.mark.parametrize("kind", [ValueError, MemoryError, OSError, SystemExit])
def test_whatever_a_reader_raises_costs_that_slide_and_that_run_only(
    job, tmp_path, monkeypatch, kind
):
    slide = write_slide(job["slides"] / "Jane Roe 1961.svs", "XX", "XX")
    write_slide(job["slides"] / "b.svs")
    job["slides"] = tmp_path / "sheet.csv"
    job["slides"].write_text("path,slide\nslides/Jane Roe 1961.svs,S1\nslides/b.svs,S2\n")
    real = tile.open_slide

    def open_slide(path):
        if path == slide:
            raise kind(f"bad {path}, or {path.name}, or {path.stem}")
        return real(path)

    with monkeypatch.context() as patch:
        patch.setattr(tile, "open_slide", open_slide)
        rows = run(**job)
    assert (rows["S1"]["status"], rows["S2"]["status"]) == ("failed", "ok")
    assert rows["S1"]["reason"].startswith(f"S1 could not be tiled ({kind.__name__}: bad [file]")
    for shown in ("index.html", "pages/S1.html", "reports/S1.csv"):
        assert "Jane Roe" not in (job["results"] / shown).read_text()
    assert "1 done, 0 waiting, 1 failed" in describe(Layout(job["results"]))
    assert categories(run(**job)) == ["invasive", "normal"]


@pytest.mark.parametrize("change", ["grows", "is removed"])
def test_a_file_that_changes_during_the_run_costs_that_slide_only(plan, job, change):
    slide = job["slides"] / "a.svs"
    content = slide.read_bytes()
    slide.unlink()
    if change == "grows":
        slide.write_bytes(content + bytes(100))
    rows = finish(plan)
    assert (rows["a"]["status"], rows["b"]["status"]) == ("failed", "ok")
    assert "next run tries it again" in rows["a"]["reason"]
    slide.write_bytes(content)
    assert categories(run(**job)) == ["invasive", "normal"]


def test_a_report_that_cannot_be_made_costs_that_slide_only(plan, job, monkeypatch):
    real = slide_files.write_slide_files

    def write_slide_files(name, store, *others):
        if name == "a" and len(store):
            raise ZeroDivisionError("division by zero")
        return real(name, store, *others)

    with monkeypatch.context() as patch:
        patch.setattr(slide_files, "write_slide_files", write_slide_files)
        rows = finish(plan)
    assert (rows["a"]["status"], rows["b"]["status"]) == ("failed", "ok")
    again = started(**job)
    assert [batch.classify for batch in again.batches] == [False]
    assert categories(finish(again)) == ["invasive", "normal"]


def test_damaged_files_of_several_formats_leave_the_others_their_rows(job):
    pixels, slides = synthetic.section("XX", "XX"), job["slides"]
    write_slide(slides / "sound.svs")
    tifffile.imwrite(slides / "wide.ome.tif", pixels.astype("u4"), photometric="rgb")
    tifffile.imwrite(
        slides / "profile.svs",
        pixels,
        tile=(256, 256),
        description="Aperio\n|MPP = 1.3",
        metadata=None,
        iccprofile=bytes(128),
    )
    synthetic.write_dicom(slides / "cut", pixels, 1.3)
    for file, size in zip(sorted((slides / "cut").iterdir()), (150, 700), strict=True):
        os.truncate(file, size)
    (slides / "other.vsi").write_bytes(bytes(100))
    rows = run(**job)
    assert rows.pop("sound")["status"] == "ok"
    assert set(rows) == {"wide", "profile", "other", "cut"}
    assert rows["cut"]["status"] == rows["other"]["status"] == "failed"
    assert all(row["status"] == "ok" or row["reason"] for row in rows.values())


def test_a_non_finite_output_fails_the_slide_and_a_device_fault_the_job(plan, job, monkeypatch):
    real, calls = CpuEngine._score, iter(range(100))

    def faulty(self, tile, keep_maps):
        if (call := next(calls)) == 5:
            raise RuntimeError("CUDA error: unspecified launch failure")
        scores = real(self, tile, keep_maps)
        return scores | {"probabilities": scores["probabilities"] * (np.nan if call == 0 else 1)}

    monkeypatch.setattr(CpuEngine, "_score", faulty)
    tile.tile_batch(plan, 0, 1)
    with pytest.raises(RuntimeError, match="CUDA error"):
        classify_batch(plan, 0, 1)
    rows = finish(plan)
    assert "non-finite" in rows["a"]["reason"]
    assert (rows["a"]["status"], rows["b"]["status"]) == ("failed", "ok")


def test_tiling_ahead_waits_for_room_and_a_killed_tiler_fails_the_job(job, monkeypatch):
    for name in "abc":
        write_slide(job["slides"] / f"{name}.svs")
    plan = replace(started(**job), batch_bytes=1)
    real, stores = score._score, []

    def watched(*arguments):
        time.sleep(0.3)
        stores.append(len(list(plan.tile_folder(0).glob("*.zarr"))))
        real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(tile, "folder_bytes", lambda _: os.kill(os.getpid(), signal.SIGKILL))
        with pytest.raises(JobError, match="A worker was killed"):
            classify_batch(plan, 0, 2)
    monkeypatch.setattr(score, "_score", watched)
    assert categories(finish(plan)) == ["normal"] * 3
    assert stores == [1, 1, 1]


def test_input_files_are_never_written_to(plan, job):
    def state():
        return {
            p: (p.stat().st_mtime_ns, p.stat().st_ctime_ns)
            for p in (job["slides"], *job["slides"].iterdir())
        }

    before = state()
    finish(plan)
    assert state() == before


def test_four_jobs_share_two_devices_and_never_pile_up(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "gpu_count", lambda: 2)
    monkeypatch.setattr(devices.tempfile, "gettempdir", lambda: str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    context = multiprocessing.get_context("fork")
    events, both_busy = context.SimpleQueue(), context.Barrier(2)

    def job():
        with devices.claim_device(gpu=True) as device:
            events.put((device, +1))
            both_busy.wait(30)
            time.sleep(0.05)
            events.put((device, -1))

    jobs = [context.Process(target=job) for _ in range(4)]
    for process in jobs:
        process.start()
    for process in jobs:
        process.join()
        assert process.exitcode == 0
    seen = [events.get() for _ in range(8)]
    for device in ("cuda:0", "cuda:1"):
        assert [step for name, step in seen if name == device] == [1, -1, 1, -1]
