"""What every store of a slide records, and the stores that say why a slide has no predictions."""

import logging
import os
import re
from dataclasses import asdict
from typing import Any

from pachi._plumbing.versions import versions
from pachi.datasets.discovery import Slide, printable
from pachi.datasets.fingerprint import UNREACHABLE
from pachi.errors import NotJudged, SlideError
from pachi.pipeline.freshness import RunConfig, SlideJob
from pachi.store.arrays import new_store

log = logging.getLogger(__name__)

DAMAGED_STORE = "had its store damaged on the disk."
MAX_REASON_LENGTH = 1000
SURVEY_ARRAYS = ("overview", "tissue_mask", "tile_status", "tile_coverage", "stain_example")


def provenance(run: RunConfig, job: SlideJob) -> dict[str, Any]:
    """The attributes with which every store of a slide starts."""
    return {
        "slide": job.slide.name,
        "path": job.slide.path,
        "fingerprint": job.fingerprint,
        "inputs": run.inputs(job, used_mpp_setting=False),
        "model": run.model.for_stores(),
        "settings": asdict(run.settings),
        "versions": versions(),
        "run": run.number,
        "tiles": 0,
    }


def reason_for(slide: Slide, problem: str) -> str:
    """The slide's name and its problem, without file names or paths: those may name a patient."""
    files = [slide.path, *slide.parts, *filter(None, [slide.roi])]
    paths = {spell(file) for file in files for spell in (str, os.path.realpath)}
    names = paths | {os.path.basename(path) for path in paths}
    names |= {os.path.dirname(path) for path in paths} - {"/"}
    if len(stem := os.path.basename(slide.path).partition(".")[0]) > 3:
        names.add(stem)
    names |= {repr(name)[1:-1] for name in names}
    known = "|".join(map(re.escape, sorted(names - {slide.name}, key=len, reverse=True)))
    problem = re.sub(rf"(?<!\w)(?:{known})(?!\w)(?:/[^\s'\"]*)?", "[file]", problem)
    return f"{slide.name} {printable(' '.join(problem.split()))[:MAX_REASON_LENGTH]}"


def record_failure(
    run: RunConfig, job: SlideJob, error: SlideError, record: dict[str, Any]
) -> None:
    """The slide's own fault. It stands until the slide changes."""
    status = "no_call" if isinstance(error, NotJudged) else "failed"
    reason = reason_for(job.slide, str(error))
    log.warning("%s: %s", status, reason)
    outcome = {"status": status, "reason": reason, "tiles": 0}
    with new_store(run.layout.of("store", job.id), record | outcome):
        pass


def record_fault(run: RunConfig, job: SlideJob, problem: str) -> None:
    """A fault that may be the machine's. The slide has failed in this run only."""
    reason = f"{reason_for(job.slide, problem)} The next run tries it again."
    log.warning("failed: %s", reason)
    # Sound predictions are kept, as are those of a slide that may come back.
    if problem == DAMAGED_STORE or not (job.fingerprint == UNREACHABLE or run.is_classified(job)):
        run.product(job).remove([run.layout.of("store", job.id)])
    outcome = {"status": "failed", "reason": reason}
    with new_store(run.fault_store(job), provenance(run, job) | outcome):
        pass
