"""The tile job: each slide in a child process, into a temporary store."""

import logging
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator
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

_WAIT_SECONDS = 0.05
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


def _fault(run: RunConfig, job: SlideJob, outcome: object) -> str:
    """What happened, if it may be the machine's fault."""
    if isinstance(outcome, Crash) and outcome.killed:
        return f"was killed by {outcome}, most likely for lack of memory."
    if isinstance(outcome, Crash):
        try:
            _check_still_there(job, read_through=True)
        except _Unsettled as unsettled:
            return str(unsettled)
        error = SlideError(f"crashed its reader ({outcome}). Copy or export it again.")
        record_failure(run, job, error, provenance(run, job))
    elif isinstance(outcome, DiskError):
        raise outcome
    elif isinstance(outcome, _Unsettled):
        return str(outcome)
    elif isinstance(outcome, PachiError):
        return f"could not be tiled ({outcome})."
    return ""


def tile_slides(
    run: RunConfig, jobs: Iterable[SlideJob], folder: Path, workers: int, threads: int
) -> Iterator[tuple[SlideJob, str]]:
    """Yields each slide as it ends, with what happened if it may be the machine's fault."""
    slides = run.settings.slides
    outcomes = isolated_map(lambda job: tile_slide(run, job, folder, threads), jobs, workers)
    for job, outcome in outcomes:
        if (fault := _fault(run, job, outcome)) and slides and not os.path.exists(slides):
            raise JobError(f"{slides} can no longer be reached. Run again once it can.")
        yield job, fault


def _tile_within_budget(
    plan: Plan, batch: int, waiting: deque[SlideJob], workers: int, cores: int
) -> Iterator[SlideJob]:
    """Takes slides from ``waiting`` until the batch's share of the disk is full."""
    run, folder = plan.run, plan.tile_folder(batch)
    # Imported before forking, so that the children need not each do it.
    versions()
    if run.model.stain["method"] == "vahadane":
        import_tiatoolbox("tools.stainextract", "Vahadane")
    if any(job.slide.path.lower().endswith(".jp2") for job in waiting):
        with suppress(PachiError):  # Then that slide fails with the reason, and no other.
            import_tiatoolbox("wsicore.wsireader", "Reading JP2")

    def within_budget() -> Iterable[SlideJob]:
        while waiting and folder_bytes(folder) <= plan.batch_bytes:
            yield waiting.popleft()

    workers = max(1, min(workers, len(waiting)))
    for job, fault in tile_slides(run, within_budget(), folder, workers, cores // workers):
        if fault:
            log.warning("%s %s It is tried again, by itself.", job.slide.name, fault)
        yield job


def _untiled(folder: Path, jobs: Iterable[SlideJob]) -> deque[SlideJob]:
    for leftover in folder.glob(".*"):
        remove(leftover)
    return deque(job for job in jobs if not is_whole(tile_store(folder, job)))


def tile_ahead(
    plan: Plan, batch: int, due: list[SlideJob], workers: int, cores: int
) -> Iterator[SlideJob]:
    """Yields each slide once it is tiled or has failed. Whoever takes them must free the disk."""
    folder = plan.tile_folder(batch)
    waiting = _untiled(folder, due)
    given = [job for job in due if job not in waiting]
    yield from given
    while waiting:
        for job in _tile_within_budget(plan, batch, waiting, workers, cores):
            given.append(job)
            yield job
        if waiting and any(tile_store(folder, job).exists() for job in given):
            time.sleep(_WAIT_SECONDS)
        elif waiting:  # What fills the disk was left by killed children, and nobody will take it.
            remove(folder)


def tile_batch(plan: Plan, batch: int, threads: int) -> None:
    due = (job for job in plan.batch_jobs(batch) if not plan.run.is_settled(job))
    waiting, cores = _untiled(plan.tile_folder(batch), due), usable_cores(threads)
    tiled = _tile_within_budget(plan, batch, waiting, cores, cores)
    list(progress("Tiling", "slides", tiled, len(waiting)))
    if waiting:
        log.info("Budget reached: the classify job tiles the last %d.", len(waiting))
