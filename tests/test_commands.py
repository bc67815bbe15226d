"""The manual's commands can be planned, and commands end with a message, never a traceback."""

import errno
import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml
from forking import forked, in_child
from support import ROOT, settings_of
from synthetic import write_slide

from pachi import cli
from pachi._plumbing.csv_files import write_csv
from pachi.datasets.reviews import COLUMNS
from pachi.pipeline.dataset_job import DatasetJob
from pachi.pipeline.jobs import main as jobs
from pachi.pipeline.planner import Planner

RECIPE = ROOT / "config/default-model.yaml"
_COMMAND = r"(?:^|`|\.venv/bin/)((?:snakemake (?=.*--(?:cores|profile))|pachi run [^`\n])[^`\n]*)"


def manual_commands():
    pages = [ROOT / "README.md", ROOT / "config/README.md", *sorted(ROOT.glob("docs/*.md"))]
    text = "\n".join(page.read_text() for page in pages).replace("\\\n", "")
    found = (shlex.split(line, comments=True) for line in re.findall(_COMMAND, text, re.MULTILINE))
    return sorted(set(map(shlex.join, found)))


def lay_out_recipe(data, datasets, slide):
    """Something of the right kind at each path that the shipped model's recipe names."""
    image = next(datasets["bach"].rglob("*.jpg"))
    for source in yaml.safe_load(RECIPE.read_text())["sources"]:
        paths = [source["path"]] if isinstance(source["path"], str) else source["path"]
        for path in (data / name.replace("**", "any").replace("*", "any") for name in paths):
            path.parent.mkdir(parents=True, exist_ok=True)
            if source["kind"] in datasets:
                shutil.copytree(datasets[source["kind"]], path, dirs_exist_ok=True)
            elif path.suffix == ".csv":
                own = shutil.copy(slide if source["kind"] == "slides" else image, path.parent)
                write_csv(path, [{"path": own, "label": "normal"}])
            elif path.suffix:
                shutil.copy(slide, path)
            else:
                path.mkdir(exist_ok=True)
                shutil.copy(slide if source["kind"] == "slides" else image, path)


@pytest.fixture(scope="module")
def clone(tmp_path_factory, datasets):
    """A working folder with all that the manual's commands name."""
    folder = tmp_path_factory.mktemp("clone")
    (folder / "config").symlink_to(ROOT / "config")
    slide, rows = write_slide(folder / "slides/S1.svs"), []
    for n in range(9):
        path = shutil.copy(slide, folder / f"slides/S1{n}.svs")
        rows.append({"path": path, "MRN": n, "histology": ("IDC", "ILC", "mixed")[n % 3]})
    write_csv(folder / "sheet.csv", rows)
    write_csv(folder / "new.csv", [{"path": slide, "MRN": 1, "Histology": "B5b"}])
    write_csv(folder / "corrections.csv", [{"path": slide, "label": "normal"}])
    said = {"slide": "S1", "label": "normal", "path": slide, "outline": "POLYGON EMPTY"}
    write_csv(folder / "results/reviews.csv", [said], COLUMNS)
    for name in ("custom", "histology"):
        shutil.copytree(ROOT / "tests/data/format-2-model", folder / "results/models" / name)
    lay_out_recipe(folder / "data", datasets, slide)
    return folder


def filled_in(command, datasets):
    stand_ins = {
        **{f"{name}=DIR": f"{name}={path}" for name, path in datasets.items()},
        "patches=PATH": f"patches={datasets['bach']}",
        "data=DIR": "data=data",
        "sheet.csv columns=label": "new.csv columns=label",
        "SHEET": "sheet.csv",
        "COLUMN": "histology",
        "PATH": "slides",
        "SLIDES": "slides",
        "DIR": "out",
    }
    if not shutil.which("conda"):
        stand_ins["--use-conda"] = ""
    if not (shutil.which("conda") and find_spec("snakemake_executor_plugin_slurm")):
        stand_ins["--profile config/profiles/slurm"] = "--cores 16"
    for old, new in stand_ins.items():
        command = command.replace(old, new)
    return shlex.split(command)


def test_the_manuals_commands_are_found():
    assert len(manual_commands()) > 15
    assert "snakemake --cores 16 train_subtypes" in manual_commands()


@pytest.mark.parametrize("command", manual_commands())
def test_every_command_in_the_manual_can_be_planned(command, clone, datasets, monkeypatch):
    program, *arguments = filled_in(command, datasets)
    if program == "pachi":
        monkeypatch.chdir(clone)
        monkeypatch.setattr(cli, "set_up_process", lambda: None)
        monkeypatch.setattr(os, "execv", lambda _, given: arguments.__setitem__(slice(None), given))
        cli.main(arguments)
        del arguments[:3]
    else:
        arguments += ["--snakefile", str(ROOT / "Snakefile")]
    code, printed = in_child(clone, [*arguments, "--dry-run"])
    assert code == 0, printed
    assert "This was a dry-run" in printed


def test_subtypes_need_no_data_to_be_named_and_are_trained_once(tmp_path, datasets):
    job = DatasetJob("train_subtypes", settings_of(results=tmp_path))
    key = job.key()
    assert (job.download, job.settings.breakhis) == ("breakhis", f"{tmp_path}/datasets/breakhis")
    shutil.copytree(datasets["breakhis"], job.settings.breakhis)
    assert job.key() == key
    assert DatasetJob("train_subtypes", settings_of(results=tmp_path, model="paper")).key() != key


def test_a_disk_that_is_already_full_gets_a_message(tmp_path, monkeypatch, capsys):
    slides, real = write_slide(tmp_path / "a.svs"), Path.write_text
    plan = Planner(settings_of(slides=slides, results=tmp_path / "begun")).save()

    def write_text(path, *arguments, **options):
        if path.suffix == ".partial":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(path, *arguments, **options)

    monkeypatch.setattr(Path, "write_text", write_text)
    code, printed = forked(tmp_path, slides=slides)
    assert code == 1
    assert printed.strip().endswith("No space left on device. Free some space, and run again.")
    assert "Traceback" not in printed
    monkeypatch.setattr(jobs, "set_up_process", lambda: None)
    monkeypatch.setitem(jobs.JOBS, "report", lambda _: write_text(Path("any.partial")))
    assert jobs.main(["report", "--run", str(plan.run.folder)]) == 1
    assert "Free some space" in capsys.readouterr().err


def test_status_is_quiet_when_its_reader_has_left_and_in_any_locale(tmp_path, monkeypatch):
    (slide := tmp_path / "Zoë.svs").touch()
    Planner(settings_of(slides=slide, results=tmp_path)).save()
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "pachi", "status", tmp_path]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, cwd=ROOT)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")
