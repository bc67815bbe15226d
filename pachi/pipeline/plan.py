"""The plan of a run, as the main process saves it and as jobs, on any machine, read it."""

from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from pachi._plumbing.files import digest, read_json, remove, write_json
from pachi.config import Settings, defaults
from pachi.datasets.discovery import Slide
from pachi.datasets.folders import STATE_FOLDER
from pachi.datasets.reviews import Review
from pachi.errors import JobError
from pachi.models.description import parse_description
from pachi.pipeline.freshness import RunConfig, SlideJob
from pachi.store.layout import Layout

PLAN_FILE = "plan.json"
# For estimates only: the tile job holds to the budget if they are wrong.
TILE_BYTES_PER_FILE_BYTE = 3.6  # At 1 µm/px.
LARGE_SECTION_MM2 = 400


@dataclass(frozen=True)
class Batch:
    slides: list[int]  # Places in the plan's jobs.
    classify: bool  # False where the predictions are current, and only reports are due.


@dataclass(frozen=True)
class Plan:
    run: RunConfig
    jobs: list[SlideJob]  # Every slide of the cohort, whether or not it is in a batch.
    batches: list[Batch]
    window: int  # How many batches' tiles may be on disk at once.
    batch_bytes: int
    gpus: int  # On this machine; on a cluster, 1 if jobs ask for one.
    on_cluster: bool
    redo: bool = False

    @property
    def scratch(self) -> Path:
        """Where this results folder's temporary tiles go."""
        settings = self.run.settings
        if settings.scratch:
            return Path(settings.scratch) / f"pachi-{digest(str(self.run.layout.state))}"
        return self.run.layout.state / "tiles"

    def tile_folder(self, batch: int) -> Path:
        return self.scratch / f"{self.run.number}-{batch}"

    def batch_jobs(self, batch: int) -> list[SlideJob]:
        return [self.jobs[place] for place in self.batches[batch].slides]

    def estimated_tile_bytes(self, job: SlideJob) -> int:
        """From the file's size, but a scan of gigabytes holds no more tissue than fits on glass."""
        assert self.run.model.mpp
        most = int(3 * LARGE_SECTION_MM2 * 1e6 / self.run.model.mpp**2)
        return min(int(TILE_BYTES_PER_FILE_BYTE * job.size / self.run.model.mpp**2), most)


def last_number(layout: Layout) -> int:
    plans = layout.runs.glob(f"[0-9]*/{PLAN_FILE}")
    return max((int(path.parent.name) for path in plans), default=0)


def next_number(layout: Layout) -> int:
    """Snakemake deletes a job's log, so a run takes a folder of logs that nobody has used."""
    number = last_number(layout) + 1
    while (layout.logs / str(number)).exists() or (layout.runs / str(number)).exists():
        number += 1
    return number


def save_plan(plan: Plan) -> None:
    """Earlier runs keep only the markers that finished files name as their inputs."""
    run = plan.run
    saved = vars(plan) | {
        "run": {
            "settings": asdict(run.settings),
            "model": run.model.to_json(),
            "subtype_model": run.subtype_model and run.subtype_model.to_json(),
        },
        "batches": list(map(vars, plan.batches)),
        "work": [
            vars(job) | {"slide": vars(job.slide), "reviews": list(map(vars, job.reviews))}
            for job in plan.jobs
        ],
    }
    del saved["jobs"]
    write_json(run.folder / PLAN_FILE, saved)
    for folder in set(run.folder.parent.glob("[0-9]*")) - {run.folder}:
        markers = set(folder.glob("report*.done"))
        for path in set(folder.iterdir()) - markers if markers else [folder]:
            remove(path)


def _job(saved: dict[str, Any]) -> SlideJob:
    reviews = tuple(Review(**review) for review in saved.get("reviews", ()))
    return replace(SlideJob(**saved), slide=Slide(**saved["slide"]), reviews=reviews)


def load_plan(folder: Path) -> Plan:
    """The results folder is the one that ``folder`` lies in, even if it has been moved."""
    if not (saved := read_json(folder / PLAN_FILE)):
        raise JobError(f"The plan in {folder} is gone: a later run has taken over.")
    state = next(parent for parent in folder.parents if parent.name == STATE_FOLDER)
    settings = saved["run"]["settings"] | {"results": str(state.parent)}
    if len(settings) < len(fields(Settings)):  # Saved by an earlier release.
        settings = defaults() | settings
    model = parse_description(saved["run"]["model"], folder)
    subtypes = saved["run"].get("subtype_model")
    subtypes = subtypes and parse_description(subtypes, folder)
    return Plan(
        RunConfig(Settings(**settings), model, int(folder.name), subtypes),
        list(map(_job, saved["work"])),
        [Batch(**batch) for batch in saved["batches"]],
        *(saved[name] for name in ("window", "batch_bytes", "gpus", "on_cluster", "redo")),
    )
