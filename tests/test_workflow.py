"""The workflow as users type it."""

import os
import random
import signal
import subprocess
import sys
import time

import pytest
import synthetic
from support import (
    DATA,
    ROOT,
    cohort,
    execute,
    needs_data,
    read_csv,
    snakemake,
    snakemake_command,
    snapshot,
    started,
)
from synthetic import write_slide

from pachi.pipeline.lock import hold_lock
from pachi.slides.pyramid import write_pyramid

PACHI = [sys.executable, "-m", "pachi"]


def test_with_no_settings_the_demo_runs_and_is_marked(tmp_path):
    done = snakemake(tmp_path)
    assert done.returncode == 0, done.stdout
    row = cohort(tmp_path / "results")["demo"]
    assert (row["status"], row["model"]) == ("ok", "default")
    assert int(row["tiles"]) > 20
    assert "Demo" in row["note"]
    assert "Demo" in (tmp_path / "results/pages/demo.html").read_text()
    assert "Nothing to be done" in snakemake(tmp_path).stdout

    example = (ROOT / "docs/outputs.md").read_text().split("```python")[1].partition("```")[0]
    done = execute([sys.executable, "-c", example], cwd=tmp_path)
    assert done.returncode == 0, done.stdout


@needs_data
def test_real_slides_get_the_right_status_and_a_rerun_changes_nothing(tmp_path):
    import numpy as np
    from PIL import Image

    slides = tmp_path / "slides"
    slides.mkdir()
    for name in ("CMU-1-Small-Region.svs", "tcga-cr-7395-01a-01-ts1.svs", "broken.svs"):
        (slides / name).symlink_to(DATA / "slides" / name)
    write_pyramid(slides / "blank.svs", np.full((2000, 2000, 3), 242, np.uint8), 0.5)
    fields = [Image.open(DATA / f"bach/Photos/Invasive/iv00{n}.jpg") for n in (1, 2, 3)]
    pixels = np.pad(np.hstack(fields), ((350, 350), (350, 350), (0, 0)), constant_values=243)
    for name, mpp in (("fine", 0.25), ("usual", 0.5)):
        write_pyramid(slides / f"{name}.tiff", synthetic.at_mpp(pixels, mpp, 0.84), mpp)

    first = snakemake(tmp_path, slides=slides)
    rows, before = cohort(tmp_path / "results"), snapshot(tmp_path / "results")
    assert first.returncode == 1
    assert "2 of 6 slides failed" in first.stdout
    assert rows["CMU-1-Small-Region"]["status"] in ("ok", "no_call")
    assert int(rows["CMU-1-Small-Region"]["tiles"]) > 5
    assert "no pixel size" in rows["tcga-cr-7395-01a-01-ts1"]["reason"]
    assert (rows["broken"]["status"], rows["blank"]["status"]) == ("failed", "no_tissue")
    assert rows["fine"]["category"] == rows["usual"]["category"] == "invasive"
    areas = [float(rows[name]["tissue_mm2"]) for name in ("fine", "usual")]
    assert areas[0] == pytest.approx(areas[1], rel=0.05)
    assert areas[0] == pytest.approx(3 * 0.860 * 0.645, rel=0.1)

    assert snakemake(tmp_path, slides=slides).returncode == 1
    assert snapshot(tmp_path / "results") == before


def test_pachi_run_status_check_and_report(tmp_path, job):
    write_slide(job["slides"] / "a b.svs", "XX", "XX")
    (job["slides"] / "bad.svs").write_text("not a slide")
    config = ["--config", f"model={job['model']}", f"weights={job['weights']}"]
    checked = execute([*PACHI, "check", "slides", *config], cwd=tmp_path)
    assert checked.returncode == 1
    assert "failed: bad.svs is not a slide" in checked.stdout
    assert "up to 4;" in checked.stdout

    command = [*PACHI, "run", "slides", "--results", "2024_01", "--cores", "2", *config]
    assert execute(command, cwd=tmp_path).returncode == 1
    assert cohort(tmp_path / "2024_01")["a b"]["category"] == "invasive"
    status = execute([*PACHI, "status", "2024_01"], cwd=tmp_path).stdout
    assert "2 slides: 1 done, 0 waiting, 1 failed" in status
    assert "bad: is not a slide" in status

    reported = execute([*command, "--report", "report.html"], cwd=tmp_path)
    assert reported.returncode == 0, reported.stdout
    assert "cohort.csv" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"slide": "x"}, "Did you mean slides?"),
        ({"results": "2024_01"}, "results=./2024_01"),
        ({"slides": "."}, "holds no slides"),
        ({"backbones": "resnet18"}, "has no effect on classifying slides"),
    ],
)
def test_a_wrong_setting_stops_the_run_without_a_traceback(tmp_path, config, message):
    done = snakemake(tmp_path, **config)
    assert done.returncode == 1
    assert message in done.stdout
    assert "Traceback" not in done.stdout


def test_a_dry_run_writes_nothing_and_a_second_run_is_refused(tmp_path, job):
    write_slide(job["slides"] / "a.svs")
    assert snakemake(tmp_path, "--dry-run", **job).returncode == 0
    assert not job["results"].exists()
    with hold_lock(started(**job).run.settings.layout, "slides"):
        assert "Another run is at work" in snakemake(tmp_path, **job).stdout


def test_asking_for_a_gpu_and_not_getting_one_is_an_error(tmp_path, job, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    write_slide(job["slides"] / "a.svs")
    done = snakemake(tmp_path, **{**job, "device": "cuda"})
    assert done.returncode == 1
    assert "no GPU is visible" in done.stdout
    assert not (job["results"] / "stores/a.zarr").exists()


def test_the_default_way_needs_no_opencv_tiatoolbox_or_torch(tmp_path, job, monkeypatch):
    write_slide(job["slides"] / "a.svs")
    assert snakemake(tmp_path, **job).returncode == 0  # Converts the network.
    for module in ("cv2", "tiatoolbox", "torch", "timm"):
        (tmp_path / "blocked").mkdir(exist_ok=True)
        (tmp_path / "blocked" / f"{module}.py").write_text("raise ImportError('libGL.so.1')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "blocked"))
    before = snapshot(job["results"])
    done = snakemake(tmp_path, "--forceall", **job)
    assert done.returncode == 0, done.stdout
    assert all(snapshot(job["results"])[name] > time for name, time in before.items())


def test_patches_get_a_row_each(tmp_path, tiny):
    kinds = {"Invasive": "invasive", "normal": "normal"}
    patches = synthetic.write_patches(tmp_path / "patches", kinds, 3)
    (patches / "normal/cut.png").write_bytes((patches / "normal/00.png").read_bytes()[:300])
    done = snakemake(tmp_path, **tiny, patches=patches, mpp=1.3)
    assert done.returncode == 1
    assert "1 patch(es) failed" in done.stdout
    *rows, cut = read_csv(tmp_path / "results/patches.csv")
    assert [row["predicted"] for row in rows] == [row["label"].lower() for row in rows]
    assert (cut["status"], cut["predicted"]) == ("failed", "")
    before = snapshot(tmp_path / "results")
    assert snakemake(tmp_path, **tiny, patches=patches, mpp=1.3).returncode == 1
    assert snapshot(tmp_path / "results") == before
    (patches / "normal/cut.png").unlink()
    assert snakemake(tmp_path, **tiny, patches=patches, mpp=1.3).returncode == 0


def test_a_model_trained_on_own_classes_calls_slides(tmp_path, training):
    patches = synthetic.write_patches(
        tmp_path / "patches", {"Stroma": "normal", "=tumour": "invasive"}, 6
    )
    config = {
        **training,
        "results": "results",
        "patches": patches,
        "mpp": 1.3,
        "severity": "stroma,=tumour",
    }
    done = snakemake(tmp_path, "train", **config)
    assert done.returncode == 0, done.stdout
    assert "Nothing to be done" in snakemake(tmp_path, "train", **config).stdout
    for change in (["--forcerun", "train"], []):
        seed = {} if change else {"seed": 1}
        assert "rule train:" in snakemake(tmp_path, "train", "-n", *change, **config, **seed).stdout
    slide = write_slide(tmp_path / "a.svs", "nnXX", "nnXX", "nnXX")
    done = snakemake(
        tmp_path, slides=slide, model="results/models/custom", weights=training["weights"]
    )
    assert done.returncode == 0, done.stdout
    assert cohort(tmp_path / "results")["a"]["category"] == "'=tumour"


def _tables(results):
    return {str(path.relative_to(results)): path.read_text() for path in results.rglob("*.csv")}


def test_a_run_killed_at_any_moment_is_finished_by_the_same_command(tmp_path, job):
    """PACHI_KILLS sets how many runs are killed."""
    for number in range(6):
        write_slide(job["slides"] / f"{number}.svs", "nnXX", "nbbX", seed=number)
    job |= {"tile_budget_gb": 0.012, "parallel_batches": 2}
    assert snakemake(tmp_path, **{**job, "results": "warm"}).returncode == 0
    began = time.monotonic()
    assert snakemake(tmp_path, **job).returncode == 0
    seconds, expected = time.monotonic() - began, _tables(job["results"])
    moments = random.Random(0)
    for number in range(int(os.environ.get("PACHI_KILLS", 3))):
        job["results"] = tmp_path / f"killed-{number}"
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen(
            snakemake_command(**job), cwd=tmp_path, start_new_session=True, **quiet
        )
        time.sleep(moments.uniform(0.05, 0.95) * seconds)
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        stores = {
            n: t
            for n, t in snapshot(job["results"]).items()
            if n.startswith("stores/") and "/." not in n
        }
        done = snakemake(tmp_path, **job)
        assert done.returncode == 0, done.stdout
        assert _tables(job["results"]) == expected
        assert stores.items() <= snapshot(job["results"]).items()
        assert not list(job["results"].glob("*/.*.partial"))
