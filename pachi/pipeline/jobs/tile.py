"""The tile job: each slide in a child process, into a temporary store."""

import logging
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pachi._plumbing.files import folder_bytes, remove
from pachi._plumbing.pixels import import_tiatoolbox
from pachi._plumbing.processes import Crash, isolated_map, usable_cores
from pachi._plumbing.progress import progress
from pachi._plumbing.versions import versions
from pachi.datasets.demo import DEMO_FINGERPRINT
from pachi.datasets.discovery import printable
from pachi.datasets.fingerprint import UNREACHABLE, fingerprint
from pachi.errors import JobError, NotJudged, PachiError, SlideError
from pachi.pipeline.freshness import Run, Work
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


def tile_store(folder: Path, work: Work) -> Path:
    return folder / f"{work.id}.zarr"


def provenance(run: Run, work: Work) -> dict[str, Any]:
    """The attributes with which every store of a slide starts."""
    return {
        "slide": work.slide.name,
        "path": work.slide.path,
        "fingerprint": work.fingerprint,
        "inputs": run.inputs(work, used_mpp_setting=False),
        "model": run.model.to_json(),
        "settings": asdict(run.settings),
        "versions": versions(),
        "tiles": 0,
    }


def _check_still_there(work: Work, read_through: bool) -> None:
    """A lost file system or a file still being copied is no fault of the slide."""
    if work.fingerprint == DEMO_FINGERPRINT:
        return
    path = Path(work.slide.path)
    if (now := fingerprint(work.slide)[0]) != work.fingerprint:
        what = "can no longer be reached" if now == UNREACHABLE else "has changed during the run"
        raise JobError(f"{path} {what}. Run the same command again.")
    try:
        for part in (path, *map(Path, work.slide.parts)) if read_through else ():
            for file in filter(Path.is_file, (part, *part.glob("**/*"))):
                with file.open("rb", buffering=0) as content:
                    while content.read(_PROBE_BYTES):
                        pass
    except PermissionError:
        return
    except OSError as error:
        raise JobError(f"The file system failed under {path}: {error}.") from error


def record_verdict(run: Run, work: Work, error: SlideError, record: dict[str, Any]) -> None:
    """Give a slide the store that says why it has no predictions."""
    status = "no_call" if isinstance(error, NotJudged) else "failed"
    reason = f"{printable(Path(work.slide.path).name)} {printable(str(error))}"
    log.warning("%s: %s", status, reason)
    verdict = {"status": status, "reason": reason, "tiles": 0}
    with new_store(run.settings.layout.of("store", work.id), record | verdict):
        pass


def tile_slide(run: Run, work: Work, folder: Path, threads: int) -> None:
    """Write the slide's tile store or, if the slide itself is at fault, its verdict."""
    slide, record = work.slide, provenance(run, work)
    assert run.model.mpp
    try:
        source = open_slide(Path(slide.path))
        record["format"] = source.format
        record["inputs"] = run.inputs(work, not slide.mpp and not usable_mpp(source.mpp))
        reader = GridReader(source, run.model.mpp, slide.mpp, run.settings.mpp)
        record |= {"grid": asdict(reader.grid), "mpp_source": reader.mpp_source}
        survey = survey_slide(reader, Path(slide.roi) if slide.roi else None, threads)
        tiler = Tiler(reader, survey, Stain(**run.model.stain))
        with new_store(tile_store(folder, work), record) as group:
            if len(tiler.places):
                write_tiles(group, len(tiler.places), tiler.tiles, threads)
            check_damage(survey)
            _check_still_there(work, read_through=survey.is_damaged)
            record |= {"stain": asdict(tiler.stain), "tiles": int(tiler.used.sum())}
            write_arrays(group, tiler.arrays)
    except SlideError as error:
        # A failure to open or to read may be the file system's. One of scale or stain cannot be.
        in_reading = "grid" in record or "format" not in record
        _check_still_there(work, read_through=in_reading and not isinstance(error, NotJudged))
        record_verdict(run, work, error, record)


def tile_slides(run: Run, slides: Iterable[Work], folder: Path, workers: int, threads: int) -> None:
    """A crash costs one slide. The machine's faults are raised once the others have finished."""
    faults = []
    outcomes = isolated_map(lambda work: tile_slide(run, work, folder, threads), slides, workers)
    for work, outcome in outcomes:
        if isinstance(outcome, Crash) and not outcome.killed:
            _check_still_there(work, read_through=True)
            error = SlideError(f"crashed its reader ({outcome}). Copy or export it again.")
            record_verdict(run, work, error, provenance(run, work))
        elif isinstance(outcome, Crash):
            faults.append(
                f"{work.slide.name}: killed by {outcome}, most likely for lack of memory."
            )
        elif isinstance(outcome, PachiError):
            faults.append(f"{work.slide.name}: {outcome}")
    if faults:
        raise JobError("\n".join(["Tiling failed, through no fault of the slides:", *faults]))


def tile_batch(plan: Plan, batch: int, threads: int) -> None:
    run, folder = plan.run, plan.tile_folder(batch)
    due = [
        work
        for work in plan.batch_work(batch)
        if not run.is_classified(work) and not is_whole(tile_store(folder, work))
    ]
    for leftover in folder.glob(".*"):
        remove(leftover)
    # Imported before forking, so that the children need not each do it.
    versions()
    if run.model.stain["method"] == "vahadane":
        import_tiatoolbox("tools.stainextract", "Vahadane")
    if any(work.slide.path.lower().endswith(".jp2") for work in due):
        import_tiatoolbox("wsicore.wsireader", "Reading JP2")

    def within_budget() -> Iterable[Work]:
        for number, work in enumerate(progress("Tiling", "slides", due)):
            if folder_bytes(folder) > plan.batch_bytes:
                log.info("Budget reached: the classify job tiles the last %d.", len(due) - number)
                return
            yield work

    cores = usable_cores(threads)
    workers = max(1, min(cores, len(due)))
    tile_slides(run, within_budget(), folder, workers, cores // workers)
