"""The plan of a run: the slides that are not current, in batches.

The main process makes it from what is on disk and saves it under a new number. Jobs, on any
machine, read only that file. So a new slide shifts no other slide's work, and a run that was
killed is simply planned again, without the slides that it finished.
"""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from pachi._plumbing.files import PARTIAL_SUFFIX, digest, read_json, remove, write_json
from pachi.config import Settings
from pachi.datasets.demo import DEMO_FINGERPRINT, demo_slide
from pachi.datasets.discovery import Slide, find_slides
from pachi.datasets.fingerprint import UNREACHABLE
from pachi.errors import InputError, JobError, refuse
from pachi.models.description import parse_description
from pachi.models.engines.devices import gpu_count
from pachi.pipeline.freshness import Run, Work, slide_model
from pachi.store.layout import EXPORTS, REPORTS, Layout, store_attributes

PLAN_FILE = "plan.json"
MAX_BATCH_SLIDES = 100
# For estimates only: the tile job holds to the budget if they are wrong.
TILE_BYTES_PER_FILE_BYTE = 3
LARGE_SECTION_MM2 = 400
BUDGET_GB_PER_BATCH = 10
LOCAL_WINDOW, CLUSTER_WINDOW = 3, 32


@dataclass(frozen=True)
class Batch:
    slides: list[int]  # Places in the plan's work.
    classify: bool  # False where the predictions are current, and only reports are due.


@dataclass(frozen=True)
class Plan:
    number: int
    run: Run
    work: list[Work]
    batches: list[Batch]
    window: int  # How many batches' tiles may be on disk at once.
    batch_bytes: int
    gpus: int  # On this machine; on a cluster, 1 if jobs ask for one.
    on_cluster: bool
    redo: bool = False

    @property
    def folder(self) -> Path:
        return runs_folder(self.run.settings.layout) / str(self.number)

    @property
    def scratch(self) -> Path:
        """Where this results folder's temporary tiles go."""
        settings = self.run.settings
        if settings.scratch:
            return Path(settings.scratch) / f"pachi-{digest(settings.results)}"
        return settings.layout.state / "tiles"

    def moved_to(self, results: Path) -> "Plan":
        """The same plan, in a results folder that may have been moved or mounted elsewhere."""
        return replace(
            self, run=Run(replace(self.run.settings, results=str(results)), self.run.model)
        )

    def tile_folder(self, batch: int) -> Path:
        return self.scratch / f"{self.number}-{batch}"

    def batch_work(self, batch: int) -> list[Work]:
        return [self.work[index] for index in self.batches[batch].slides]

    def estimated_tile_bytes(self, batch: int) -> int:
        return sum(_tile_bytes(self.run, work) for work in self.batch_work(batch))


def _tile_bytes(run: Run, work: Work) -> int:
    """From the file's size, but a 40X scan of gigabytes holds no more tissue than fits on glass."""
    assert run.model.mpp
    most = int(3 * LARGE_SECTION_MM2 * 1e6 / run.model.mpp**2)
    return min(TILE_BYTES_PER_FILE_BYTE * work.size, most)


def runs_folder(layout: Layout) -> Path:
    return layout.state / "runs"


def last_number(layout: Layout) -> int:
    plans = runs_folder(layout).glob(f"*/{PLAN_FILE}")
    return max((int(path.parent.name) for path in plans), default=0)


def load_plan(folder: Path) -> Plan:
    if not (saved := read_json(folder / PLAN_FILE)):
        raise JobError(f"The plan in {folder} is gone: a later run has taken over.")
    run = saved.pop("run")
    work = [Work(**{**item, "slide": Slide(**item["slide"])}) for item in saved.pop("work")]
    batches = [Batch(**batch) for batch in saved.pop("batches")]
    run = Run(Settings(**run["settings"]), parse_description(run["model"], folder))
    return Plan(run=run, work=work, batches=batches, **saved)


def _pack(sizes: dict[int, int], max_bytes: int, max_slides: int) -> Iterator[list[int]]:
    batch: list[int] = []
    size = 0
    for place, needs in sizes.items():
        if batch and (size + needs > max_bytes or len(batch) == max_slides):
            yield batch
            batch, size = [], 0
        batch.append(place)
        size += needs
    if batch:
        yield batch


def _cohort_key(run: Run, work: list[Work]) -> str:
    return digest(run.report_key, run.settings.results, [asdict(item) for item in work])


def make_plan(settings: Settings, on_cluster: bool = False, redo: bool = False) -> Plan:
    """Plan what remains to be done. This writes nothing, and opens no slide."""
    run, layout = Run(settings, slide_model(settings)), settings.layout
    if settings.slides:
        if settings.slides == settings.results:
            raise InputError(f"results={settings.results} is the folder of slides. Name another.")
        work = [run.work(slide) for slide in find_slides(Path(settings.slides))]
        # Links into a file system that is down must not turn finished slides into failed ones.
        lost = [item.slide.path for item in work if item.fingerprint == UNREACHABLE]
        refuse(
            settings.slides, [f"{path} cannot be reached. Is it a broken link?" for path in lost]
        )
    else:
        work = [run.work(demo_slide(layout.state), (DEMO_FINGERPRINT, 0))]
    due = [n for n, item in enumerate(work) if redo or not run.is_reported(item, run.receipt(item))]
    number = last_number(layout)
    last = runs_folder(layout) / str(number)
    if not due and (last / "cohort.done").exists():
        saved = load_plan(last)
        if _cohort_key(saved.run, saved.work) == _cohort_key(run, work):
            return replace(saved, redo=False)

    gpus = 0 if settings.device == "cpu" else 1 if on_cluster else gpu_count()
    window = settings.parallel_batches or (
        CLUSTER_WINDOW if on_cluster else LOCAL_WINDOW + 2 * gpus
    )
    batch_bytes = int((settings.tile_budget_gb or BUDGET_GB_PER_BATCH * window) * 1e9 / window)
    to_report = {n: 0 for n in due if not redo and run.is_classified(work[n])}
    to_classify = {n: _tile_bytes(run, work[n]) for n in sorted(set(due) - set(to_report))}
    # A small cohort is still cut finely enough to reach every GPU.
    most = min(MAX_BATCH_SLIDES, math.ceil(len(to_classify) / max(1, gpus)))
    batches = [Batch(slides, True) for slides in _pack(to_classify, batch_bytes, most)]
    batches += [Batch(s, False) for s in _pack(to_report, batch_bytes, 5 * MAX_BATCH_SLIDES)]
    if on_cluster and gpus:
        run = Run(replace(settings, device="cuda"), run.model)  # A job that asks for one needs it.
    return Plan(number + 1, run, work, batches, window, batch_bytes, gpus, on_cluster, redo)


def _withdraw_stale(plan: Plan) -> None:
    """Delete what no longer holds, before the work that replaces it begins."""
    layout = plan.run.settings.layout
    for number in range(len(plan.batches)):
        for work in plan.batch_work(number):
            receipt = plan.run.receipt(work)
            stale = ["store"] if plan.redo else []
            if plan.redo or not plan.run.is_fresh(work, receipt):
                stale += ["receipt", *REPORTS]
                for path in layout.cohort_files.values() if receipt else ():
                    remove(path)
            if plan.batches[number].classify:
                record = store_attributes(layout.of("store", work.id))
                stale += [] if plan.run.is_current(work, record) else EXPORTS
                if not plan.run.same_pixels(work, record.get("inputs", {})):
                    stale.append("tile_store")
            for kind in stale:
                remove(layout.of(kind, work.id))


def start(plan: Plan) -> None:
    """Save a new plan and clear up after earlier runs. The caller holds the folder's lock."""
    layout = plan.run.settings.layout
    if plan.number <= last_number(layout):
        if load_plan(plan.folder).work == plan.work:
            return
        raise InputError(f"Another run has just changed {layout.root}. Run the command again.")
    _withdraw_stale(plan)
    remove(plan.scratch)
    for folder in (layout.root, *layout.slide_folders):
        for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
            remove(leftover)
    fields = asdict(plan)
    fields["run"]["model"] = plan.run.model.to_json()
    remove(plan.folder)
    write_json(plan.folder / PLAN_FILE, fields)
    for folder in runs_folder(layout).iterdir():
        if folder != plan.folder:
            remove(folder)
