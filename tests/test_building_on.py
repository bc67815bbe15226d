"""The workflow as other workflows use it: by its files, as a module, and included."""

import re
import shutil
import sys

import pytest
from support import ROOT, cohort, execute, read_csv, run, snakemake, snapshot
from synthetic import write_slide

SNAKEFILE = str(ROOT / "workflow/Snakefile")


@pytest.fixture
def two(job):
    write_slide(job["slides"] / "S1.svs", "nnXX", "nnXX")
    write_slide(job["slides"] / "S2.svs")
    return {name: str(value) for name, value in job.items()} | {"results": "results"}


def own_workflow(folder, text, *arguments):
    (folder / "Snakefile").write_text(text)
    done = execute([sys.executable, "-m", "snakemake", "--cores", 2, *arguments], cwd=folder)
    assert done.returncode == 0, done.stdout
    return done.stdout


def jobs_of(output):
    """How many jobs of each rule Snakemake planned."""
    table = output.partition("Job stats:")[2].partition("\ntotal")[0]
    return {rule: int(count) for rule, count in re.findall(r"^(\w+) +(\d+)$", table, re.MULTILINE)}


def test_asking_for_one_slides_report_does_that_slide_only(tmp_path, two):
    done = snakemake(tmp_path, "results/reports/S1.csv", "--no-hooks", **two)
    assert done.returncode == 0, done.stdout
    first = snapshot(tmp_path / "results")
    assert "reports/S1.csv" in first
    assert all("S1" in name for name in first)
    assert "Nothing to be done" in snakemake(tmp_path, "results/heatmaps/S1.png", **two).stdout

    assert snakemake(tmp_path, **two).returncode == 0
    assert list(cohort(tmp_path / "results")) == ["S1", "S2"]
    assert first.items() < snapshot(tmp_path / "results").items()
    assert "results/qupath/S2.geojson" in snakemake(tmp_path, "--summary", **two).stdout
    assert "no slide of this cohort has the id S3" in (
        snakemake(tmp_path, "results/reports/S3.csv", **two).stdout
    )


def test_a_rule_on_a_modules_report_reruns_when_a_threshold_changes(tmp_path, two):
    text = f"""
rule all:
    input: "called.txt"

module pachi:
    snakefile: {SNAKEFILE!r}
    config: {{**{two!r}, **config}}

use rule * from pachi as pachi_*

use rule classify from pachi as pachi_classify with:
    threads: 1

rule called:
    input: "results/reports/S1.csv"
    output: "called.txt"
    shell: "grep category.*true {{input}} > {{output}} || touch {{output}}"
"""
    own_workflow(tmp_path, text)
    assert "invasive" in (tmp_path / "called.txt").read_text()
    assert not (tmp_path / "results/stores/S2.zarr").exists()
    assert "Nothing to be done" in own_workflow(tmp_path, text)
    shutil.rmtree(tmp_path / ".snakemake")
    jobs = jobs_of(own_workflow(tmp_path, text, "--config", "min_area_mm2=5"))
    assert "called" in jobs
    assert "pachi_classify" not in jobs
    assert "invasive" not in (tmp_path / "called.txt").read_text()


def test_two_cohorts_are_two_modules_and_their_slides_share_batches(tmp_path, two):
    other = two | {"slides": str(write_slide(tmp_path / "T1.svs"))}
    text = f"""
module first:
    snakefile: {SNAKEFILE!r}
    config: {two!r}

module second:
    snakefile: {str(ROOT / "Snakefile")!r}
    config: {other!r}
    prefix: "second"

use rule * from first as first_*
use rule * from second as second_*

rule joined:
    default_target: True
    input: first.PACHI.slide_files("report"), second.PACHI.slide_files("report"),
        "second/results/cohort.csv"
    output: "joined.csv"
    run: shell("cat {{input}} > {{output}}")
"""
    jobs = jobs_of(own_workflow(tmp_path, text))
    assert (jobs["first_classify"], jobs["second_classify"], jobs["first_slide_files"]) == (1, 1, 2)
    lines = (tmp_path / "joined.csv").read_text().splitlines()
    assert {line.partition(",")[0] for line in lines} == {"slide", "S1", "S2", "T1"}
    assert list(cohort(tmp_path / "second/results")) == ["T1"]


def test_it_can_be_included_beside_a_users_own_hooks_rules_and_settings(tmp_path, two):
    text = f"""
config.update({two!r}, samples="mine", exports="features")

rule all:
    input: "results/cohort.csv", "results/reports/mine.csv", "results/exports/features/S1.h5"

include: {SNAKEFILE!r}

onstart:
    shell("touch started")

rule mine:
    input: "results/stores/S1.zarr"
    output: touch("results/reports/mine.csv")
"""
    own_workflow(tmp_path, text)
    assert (tmp_path / "started").exists()
    assert (tmp_path / "results/reports/mine.csv").exists()
    assert cohort(tmp_path / "results")["S1"]["category"] == "invasive"


def test_a_new_slide_gets_its_row_wherever_and_however_the_command_is_run(tmp_path, two):
    run(**two | {"results": tmp_path / "first"})
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "first").rename(tmp_path / "results")
    before = snapshot(tmp_path / "results")
    write_slide(tmp_path / "slides/S3.svs")
    two["results"] = "../results/"
    done = snakemake(tmp_path / "elsewhere", "../results/cohort.csv", **two)
    assert done.returncode == 0, done.stdout
    assert list(cohort(tmp_path / "results")) == ["S1", "S2", "S3"]

    (tmp_path / "slides/S3.svs").unlink()
    assert snakemake(tmp_path, **two | {"results": tmp_path / "results"}).returncode == 0
    assert list(cohort(tmp_path / "results")) == ["S1", "S2"]
    after = snapshot(tmp_path / "results")
    assert not [name for name in before if "/" in name and after[name] != before[name]]


def test_forcing_a_rule_or_a_file_redoes_it(tmp_path, two):
    run(**two | {"results": tmp_path / "results"})

    def redone(*arguments):
        before = snapshot(tmp_path / "results")
        assert (done := snakemake(tmp_path, *arguments, **two)).returncode == 0, done.stdout
        return {name for name, t in snapshot(tmp_path / "results").items() if t != before[name]}

    one = redone("--force", "results/reports/S2.csv")
    assert "reports/S2.csv" in one
    assert not [name for name in one if "S1" in name or "stores" in name]
    assert {"stores/S1.zarr/zarr.json", "cohort.csv"} < redone("--forcerun", "classify")


def test_the_manuals_module_runs_as_it_is_printed(tmp_path, two):
    text = (ROOT / "docs/extending.md").read_text().split("```python")[1].partition("```")[0]
    (tmp_path / "pachi").symlink_to(ROOT)
    (tmp_path / "slides").rename(tmp_path / "scans")
    own_workflow(tmp_path, text, "--config", *(f"{n}={two[n]}" for n in ("model", "weights")))
    assert {row["slide"] for row in read_csv(tmp_path / "all_reports.csv")} == {"S1", "S2"}


def test_a_slide_that_is_named_after_a_checkpoint_is_not_served_stale(tmp_path, two):
    run(**two | {"results": tmp_path / "results"})
    for name in ("S1", "S2"):
        write_slide(tmp_path / f"slides/{name}.svs", "XX", "XX")
    text = f"""
config.update({two!r})

rule all:
    input: lambda _: f"results/reports/{{open(checkpoints.pick.get().output[0]).read()}}.csv"

include: {SNAKEFILE!r}

checkpoint pick:
    input: "results/reports/S1.csv"
    output: "picked"
    shell: "printf S2 > {{output}}"
"""
    own_workflow(tmp_path, text)
    report = read_csv(tmp_path / "results/reports/S2.csv")
    assert next(row["class"] for row in report if row["called"] == "true") == "invasive"


def test_cpu_jobs_keep_the_users_partition(tmp_path, two):
    done = snakemake(tmp_path, "-n", "--default-resources", "slurm_partition=mine", **two)
    (asked,) = re.findall(r"rule classify:.*?resources: (.*?)\n", done.stdout, re.DOTALL)
    assert "slurm_partition=mine" in asked
