"""The tile job: each slide in a child process, into a temporary store."""

import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from pachi._plumbing.files import folder_bytes, remove
from pachi._plumbing.pixels import import_tiatoolbox
from pachi._plumbing.processes import Crash, isolated_map, usable_cores
from pachi._plumbing.progress import progress
from pachi._plumbing.versions import versions
from pachi.datasets.demo import DEMO_FINGERPRINT
from pachi.datasets.fingerprint import UNREACHABLE, fingerprint
from pachi.errors import DiskError, JobError, NotJudged, PachiError, SlideError
from pachi.pipeline.freshness import RunConfig, SlideJob
from pachi.pipeline.jobs.outcomes import provenance, record_failure
from pachi.pipeline.plan import Plan
from pachi.slides.grid import usable_mpp
from pachi.slides.readers.formats import open_slide
from pachi.slides.stain import Stain
from pachi.slides.survey import GridReader, survey_slide
from pachi.slides.tiling import Tiler, check_damage
from pachi.store.arrays import new_store, write_arrays
from pachi.store.layout import is_whole
from pachi.store.tiles import write_tiles

log = logging.getLogger(__name__)

_PROBE_BYTES = 8 * 2**20
_GONE = "cannot be reached: it has been removed, or is a broken link."


class _Unsettled(JobError):
    """The slide's files are gone, changing or unreadable. The message follows its name."""


def tile_store(folder: Path, job: SlideJob) -> Path:
    return folder / f"{job.id}.zarr"


def _check_still_there(job: SlideJob, read_through: bool) -> None:
    """A lost file system or a file still being copied is no fault of the slide."""
    if job.fingerprint == DEMO_FINGERPRINT:
        return
    path = Path(job.slide.path)
    if (now := fingerprint(job.slide)[0]) != job.fingerprint:
        raise _Unsettled(_GONE if now == UNREACHABLE else "has changed during the run.")
    try:
        for part in (path, *map(Path, job.slide.parts)) if read_through else ():
            for file in filter(Path.is_file, (part, *part.glob("**/*"))):
                with file.open("rb", buffering=0) as content:
                    while content.read(_PROBE_BYTES):
                        pass
    except PermissionError:
        return
    except OSError as error:
        raise _Unsettled(f"lies on a file system that failed ({error.strerror}).") from error


def tile_slide(run: RunConfig, job: SlideJob, folder: Path, threads: int) -> None:
    """Write the slide's tile store or, if the slide itself is at fault, its failure."""
    slide, record = job.slide, provenance(run, job)
    assert run.model.mpp
    if job.fingerprint == UNREACHABLE:
        raise _Unsettled(_GONE)
    try:
        source = open_slide(Path(slide.path))
        record["format"] = source.format
        record["inputs"] = run.inputs(job, not slide.mpp and not usable_mpp(source.mpp))
        reader = GridReader(source, run.model.mpp, slide.mpp, run.settings.mpp)
        record |= {"grid": asdict(reader.grid), "mpp_source": reader.mpp_source}
        survey = survey_slide(reader, Path(slide.roi) if slide.roi else None, threads)
        tiler = Tiler(reader, survey, Stain(**run.model.stain))
        with new_store(tile_store(folder, job), record) as group:
            if len(tiler.places):
                write_tiles(group, len(tiler.places), tiler.tiles, threads)
            check_damage(survey)
            _check_still_there(job, read_through=survey.is_damaged)
            record |= {"stain": asdict(tiler.stain), "tiles": int(tiler.used.sum())}
            write_arrays(group, tiler.arrays)
    except SlideError as error:
        # A failure to open or to read may be the file system's. One of scale or stain cannot be.
        in_reading = "grid" in record or "format" not in record
        _check_still_there(job, read_through=in_reading and not isinstance(error, NotJudged))
        record_failure(run, job, error, record)


def tile_slides(
    run: RunConfig, jobs: Iterable[SlideJob], folder: Path, workers: int, threads: int
) -> list[tuple[SlideJob, str]]:
    """Returns the slides whose fault may be the machine's, each with what happened."""
    faults = []
    outcomes = isolated_map(lambda job: tile_slide(run, job, folder, threads), jobs, workers)
    for job, outcome in outcomes:
        if isinstance(outcome, Crash) and outcome.killed:
            faults.append((job, f"was killed by {outcome}, most likely for lack of memory."))
        elif isinstance(outcome, Crash):
            try:
                _check_still_there(job, read_through=True)
                error = SlideError(f"crashed its reader ({outcome}). Copy or export it again.")
                record_failure(run, job, error, provenance(run, job))
            except _Unsettled as unsettled:
                faults.append((job, str(unsettled)))
        elif isinstance(outcome, DiskError):
            raise outcome
        elif isinstance(outcome, _Unsettled):
            faults.append((job, str(outcome)))
        elif isinstance(outcome, PachiError):
            faults.append((job, f"could not be tiled ({outcome})."))
    if faults and run.settings.slides and not os.path.exists(run.settings.slides):
        raise JobError(f"{run.settings.slides} can no longer be reached. Run again once it can.")
    return faults


def tile_batch(plan: Plan, batch: int, threads: int) -> None:
    run, folder = plan.run, plan.tile_folder(batch)
    due = [
        job
        for job in plan.batch_jobs(batch)
        if not run.is_settled(job) and not is_whole(tile_store(folder, job))
    ]
    for leftover in folder.glob(".*"):
        remove(leftover)
    # Imported before forking, so that the children need not each do it.
    versions()
    if run.model.stain["method"] == "vahadane":
        import_tiatoolbox("tools.stainextract", "Vahadane")
    if any(job.slide.path.lower().endswith(".jp2") for job in due):
        with suppress(PachiError):  # Then that slide fails with the reason, and no other.
            import_tiatoolbox("wsicore.wsireader", "Reading JP2")

    def within_budget() -> Iterable[SlideJob]:
        for number, job in enumerate(progress("Tiling", "slides", due)):
            if folder_bytes(folder) > plan.batch_bytes:
                log.info("Budget reached: the classify job tiles the last %d.", len(due) - number)
                return
            yield job

    cores = usable_cores(threads)
    workers = max(1, min(cores, len(due)))
    for job, fault in tile_slides(run, within_budget(), folder, workers, cores // workers):
        log.warning("%s %s The classify job tries it again, by itself.", job.slide.name, fault)
