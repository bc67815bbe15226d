"""Real conda, a real Slurm, and the installed wheel. .ci/run sets up what these need."""

import os
import re
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from conftest import TINY_BACKBONE
from packaging.requirements import Requirement
from support import ROOT, cohort, execute
from synthetic import write_slide

from pachi.models.engines.devices import CUDA_12_PACKAGES

NAMES = ["007", "a,b {x} Zoë 🔬"]
SLURM = [
    *("--profile", ROOT / "config/profiles/slurm", "--slurm-status-command", "squeue"),
    *("--slurm-init-seconds-before-status-checks", 1, "--seconds-between-status-checks", 1),
    *("--default-resources", "slurm_partition=cpu"),
]


def pins_of(*environments):
    files = (yaml.safe_load((ROOT / f"envs/{name}.yaml").read_text()) for name in environments)
    return dict(pin.split("==") for file in files for pin in file["dependencies"][-1]["pip"])


def test_the_environment_for_cuda_12_differs_only_in_pytorch():
    differences = pins_of("pachi-cuda12").items() - pins_of("pachi").items()
    assert " ".join(map("==".join, sorted(differences))) == CUDA_12_PACKAGES


@pytest.mark.parametrize("environment", ["pachi", "pachi-cuda12"])
def test_the_conda_environment_pins_every_dependency_within_its_range(environment):
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    pins = pins_of("login", environment)
    for requirement in map(Requirement, needed):
        assert pins[requirement.name] in requirement.specifier


@pytest.fixture
def login(tmp_path, monkeypatch):
    """Runs the login environment's Snakemake, which has none of the jobs' packages."""
    monkeypatch.setenv("PATH", f"{os.environ['PACHI_LOGIN_ENV']}/bin:/usr/bin:/bin")

    def snakemake(*arguments):
        conda = ["--conda-prefix", os.environ["PACHI_CONDA_PREFIX"]]
        return execute(
            ["snakemake", "-s", ROOT / "Snakefile", *conda, *arguments], cwd=tmp_path, timeout=600
        )

    return snakemake


@pytest.fixture
def submitted(tmp_path, login, monkeypatch):
    """The arguments of each sbatch. One that asks for a GPU is recorded, then refused."""
    script, record = tmp_path / "bin/sbatch", tmp_path / "submitted"
    script.parent.mkdir()
    script.write_text(
        f'#!/bin/sh\necho "$*" >> "{record}"\n'
        f'case "$*" in *--gpus*|*--gres*) exit 1;; esac\nexec {shutil.which("sbatch")} "$@"\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{script.parent}:{os.environ['PATH']}")
    return lambda: [line.partition("--wrap")[0] for line in record.read_text().splitlines()]


@pytest.mark.system
def test_the_demo_runs_under_conda_as_typed(login, tmp_path):
    done = login("--cores", 16, "--use-conda")
    assert done.returncode == 0, done.stdout
    assert cohort(tmp_path / "results")["demo"]["status"] == "ok"


@pytest.mark.system
def test_a_cohort_runs_to_the_end_on_slurm(login, submitted, job):
    for name in NAMES:
        write_slide(job["slides"] / f"{name}.svs", "XX", "XX")
    config = [f"{name}={value}" for name, value in job.items()]
    done = login(*SLURM, "--config", *config, "exports=tiatoolbox")
    assert done.returncode == 0, done.stdout
    assert {name: row["category"] for name, row in cohort(job["results"]).items()} == dict.fromkeys(
        NAMES, "invasive"
    )
    assert len(submitted()) == 3
    assert all("-p cpu" in line for line in submitted())
    assert all(re.search(r"--mem[ =]\d+", line) and " -t " in line for line in submitted())


@pytest.mark.system
def test_slides_are_embedded_on_slurm(login, submitted, job):
    write_slide(job["slides"] / "a.svs")
    config = [f"{name}={value}" for name, value in job.items() if name != "model"]
    done = login("embed", *SLURM, "--config", *config, f"encoder={TINY_BACKBONE}", "model_mpp=1.3")
    assert done.returncode == 0, done.stdout
    assert (job["results"] / f"embeddings/{TINY_BACKBONE}/a.h5").is_file()
    assert len(submitted()) == 2


@pytest.mark.system
@pytest.mark.parametrize(
    ("setting", "asked"), [("gres=", "--gpus=1"), ("gres=gpu:a100:1", "--gres=gpu:a100:1")]
)
def test_only_classifying_asks_for_a_gpu_and_a_retry_asks_for_more(
    login, submitted, job, setting, asked
):
    write_slide(job["slides"] / "a.svs")
    config = [f"{name}={value}" for name, value in {**job, "device": "auto"}.items()]
    done = login(*SLURM, "--retries", 1, "--config", *config, setting)
    assert done.returncode == 1
    tiling, first, second = submitted()
    assert "gpu" not in re.sub(r"/\S+", "", tiling)
    assert asked in first
    assert "-p gpu" in first
    memory = [int(re.search(r"--mem[ =](\d+)", line)[1]) for line in (first, second)]
    assert memory[1] == 2 * memory[0]


@pytest.mark.system
def test_the_wheel_runs_a_slide_from_an_empty_environment(tmp_path):
    uv, python = [Path(sys.executable).with_name("uv")], tmp_path / "env/bin/python"
    steps = [
        [*uv, "build", "--wheel", "--out-dir", tmp_path, ROOT],
        [*uv, "venv", "--python", sys.executable, tmp_path / "env"],
    ]
    for step in steps:
        assert (done := execute(step)).returncode == 0, done.stdout
    done = execute([*uv, "pip", "install", "--python", python, *tmp_path.glob("*.whl")])
    assert done.returncode == 0, done.stdout
    (tmp_path / "elsewhere").mkdir()
    write_slide(tmp_path / "elsewhere/a.svs")
    done = execute(
        [python.with_name("pachi"), "run", "a.svs", "--results", "out", "--cores", 2],
        cwd=tmp_path / "elsewhere",
    )
    assert done.returncode == 0, done.stdout
    assert (
        cohort(tmp_path / "elsewhere/out")["a"]["tiles"] == "9"
    )  # 2 x 2 at 1.3 µm/px, cut at 1.1.
    shutil.rmtree(tmp_path / "env")
