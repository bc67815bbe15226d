"""The classify job: one model load for a batch, with dask reading ahead of the engine."""

import logging
import shutil
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from pachi._plumbing.files import atomic_write, remove
from pachi._plumbing.pixels import Array
from pachi._plumbing.processes import run_ahead, usable_cores
from pachi._plumbing.progress import progress
from pachi.aggregate.foci import SHOWN_FOCI, find_foci
from pachi.errors import JobError, SlideError, StoreError
from pachi.models.description import CATEGORY, read_description
from pachi.models.engines.base import Engine, Scores, join
from pachi.models.engines.choice import open_engine
from pachi.pipeline.freshness import RunConfig, SlideJob
from pachi.pipeline.jobs.outcomes import DAMAGED_STORE, provenance, record_failure, record_fault
from pachi.pipeline.jobs.tile import tile_slides, tile_store
from pachi.pipeline.plan import Plan
from pachi.slides.grid import Grid
from pachi.store.arrays import create_array, new_store, open_store, read_rows, write_arrays
from pachi.store.layout import is_whole, store_attributes
from pachi.store.tiles import CHUNK_TILES, read_ahead, wanted_chunks

log = logging.getLogger(__name__)

TOP_TILES = 4  # For each category class.
_SURVEY_ARRAYS = ("overview", "tissue_mask", "tile_status", "tile_coverage", "stain_example")


@dataclass
class _Slide:
    """A slide on its way through the engine."""

    job: SlideJob
    path: Path
    tiles: zarr.Group
    used: Array
    earlier: zarr.Group | None  # A store whose feature maps spare the backbones.
    scores: list[Scores] = field(default_factory=list)
    top: Scores = field(default_factory=dict)


def _open(run: RunConfig, job: SlideJob, folder: Path) -> _Slide:
    path, store = tile_store(folder, job), run.settings.layout.of("store", job.id)
    tiles, before = open_store(path), store_attributes(store)
    used = read_rows(tiles, "used")
    reusable = (
        "maps" in before.get("kept", ())
        and run.same_pixels(job, before["inputs"])
        and before["tiles"] == used.sum()
        and is_whole(store)
    )
    if reusable:
        log.info("%s: the kept feature maps spare the backbones.", job.slide.name)
    return _Slide(job, path, tiles, used, open_store(store) if reusable else None)


def _inputs(slides: Sequence[_Slide], pixels: deque[Array], threads: int) -> Iterator[Array]:
    """What the engine gets. The same tiles join ``pixels``, to wait for their scores."""
    chunks = read_ahead(((slide.path, slide.used) for slide in slides), threads)
    for slide in slides:
        start = 0
        for _ in wanted_chunks(slide.used):
            pixels.append(next(chunks))
            count = len(pixels[-1])
            if slide.earlier:
                yield read_rows(slide.earlier, "maps", slice(start, start + count))
            else:
                yield pixels[-1]
            start += count


def _keep_top_tiles(
    slide: _Slide, scores: Scores, tiles: Array, start: int, classes: slice
) -> None:
    """Keep each class's most probable tiles so far, since the tile store will not last."""

    def best(probabilities: Array) -> Array:
        return np.unique(np.argsort(-probabilities[:, classes], axis=0, kind="stable")[:TOP_TILES])

    rows = best(scores["probabilities"])
    if slide.top:  # Copy only those that enter the lead.
        known = len(slide.top["index"])
        both = best(np.concatenate([slide.top["probabilities"], scores["probabilities"][rows]]))
        slide.top = {name: values[both[both < known]] for name, values in slide.top.items()}
        rows = rows[both[both >= known] - known]
    new = {name: scores[name][rows] for name in ("probabilities", "evidence")}
    new |= {"index": start + rows, "tiles": tiles[rows]}
    slide.top = join([slide.top, new]) if slide.top else new


def _focus_tiles(run: RunConfig, slide: _Slide, places: Array, scores: Scores) -> dict[str, Array]:
    """The most probable tile of each of the first foci, since the tile store will not last."""
    probabilities = scores["probabilities"][:, run.model.columns(CATEGORY)].astype(float)
    areas = read_rows(slide.tiles, "tile_coverage")[tuple(places.T)]
    foci = find_foci(places, areas, probabilities, run.model.tasks[CATEGORY].classes, run.rule, 1)
    if not foci:
        return {}
    index = np.sort([focus.tiles[0] for focus in foci[:SHOWN_FOCI]])
    wanted = np.isin(np.arange(len(slide.used)), np.flatnonzero(slide.used)[index])
    tiles = np.concatenate(list(read_ahead([(slide.path, wanted)], 1)))
    return {"focus_index": index, "focus_tiles": tiles}


def _write_predictions(run: RunConfig, slide: _Slide, group: zarr.Group, grid: Grid) -> None:
    for name in _SURVEY_ARRAYS:
        write_arrays(group, {name: read_rows(slide.tiles, name)})
    if not slide.scores:
        return
    scores = join(slide.scores)
    if not all(np.isfinite(values).all() for values in scores.values()):
        raise SlideError("gave a non-finite output from the model, even in fp32.")
    places = read_rows(slide.tiles, "places")[slide.used]
    coords = places[:, ::-1] * [grid.step_x, grid.step_y] + [grid.x, grid.y]
    top = {f"top_{name}": slide.top[name] for name in ("index", "tiles", "evidence")}
    write_arrays(
        group, {"coords": coords, **scores, **top, **_focus_tiles(run, slide, places, scores)}
    )


def _finish(
    run: RunConfig, slide: _Slide, results: Iterator[tuple[Scores, Array]], engine: str
) -> None:
    """Take the slide's share of ``results``, and write its store."""
    record = provenance(run, slide.job)
    tiled = store_attributes(slide.path)
    record |= {name: tiled[name] for name in ("format", "grid", "mpp_source", "stain", "tiles")}
    record["inputs"] = run.inputs(slide.job, "mpp_setting" in tiled["inputs"])
    kept = run.kept | ({"maps"} if slide.earlier else set())
    record |= {"engine": engine, "kept": sorted(kept)}
    try:
        with new_store(run.settings.layout.of("store", slide.job.id), record) as group:
            maps: Any = None
            start = 0
            for _ in wanted_chunks(slide.used):
                scores, tiles = next(results)
                _keep_top_tiles(slide, scores, tiles, start, run.model.columns(CATEGORY))
                if "maps" in kept:
                    shape = (record["tiles"], *scores["maps"].shape[1:])
                    if maps is None:
                        rows = min(CHUNK_TILES, record["tiles"])
                        maps = create_array(group, "maps", shape, "float16", rows, False)
                    maps[start : start + len(tiles)] = scores["maps"]
                names = {"probabilities", "distance"} | kept - {"maps"}
                slide.scores.append({name: scores[name].copy() for name in sorted(names)})
                start += len(tiles)
            _write_predictions(run, slide, group, Grid(**record["grid"]))
    except SlideError as error:
        record_failure(run, slide.job, error, record)
    slide.scores, slide.top = [], {}


def _release(run: RunConfig, slide: _Slide) -> None:
    if run.settings.keep_tiles:
        with atomic_write(run.settings.layout.of("tile_store", slide.job.id)) as partial:
            shutil.move(slide.path, partial)
    remove(slide.path)


def classify_stores(
    run: RunConfig, jobs: Sequence[SlideJob], folder: Path, engine: Engine, threads: int
) -> None:
    """Turn tile stores into prediction stores. Each slide is safe on disk as soon as it is done."""
    slides = [_open(run, job, folder) for job in jobs]
    pixels: deque[Array] = deque()
    keep_maps = run.settings.keep_maps or any(slide.earlier for slide in slides)
    with progress("Classifying", "tiles", total=sum(int(s.used.sum()) for s in slides)) as bar:

        def results() -> Iterator[tuple[Scores, Array]]:
            for scores in engine.run(_inputs(slides, pixels, threads), keep_maps):
                bar.update(len(pixels[0]))
                yield scores, pixels.popleft()

        stream = results()

        def finished() -> Iterator[_Slide]:
            for slide in slides:
                _finish(run, slide, stream, engine.name)
                yield slide

        # Deleting a store waits on the disk for longer than reading it takes, so it runs behind.
        with ThreadPoolExecutor(4) as pool:
            list(run_ahead(pool, lambda slide: _release(run, slide), finished(), len(slides)))
        next(stream, None)  # Lets the engine wind down.


class _NoEngine:
    """Stands in where a batch has no tile at all, so that no model is loaded for it."""

    name = "none"

    def run(self, batches: Any, maps: bool = False) -> Iterator[Scores]:
        return iter(())


def classify_batch(plan: Plan, batch: int, threads: int) -> None:
    run, folder, cores = plan.run, plan.tile_folder(batch), usable_cores(threads)
    settings = run.settings
    if read_description(settings.model_folder).hash != run.model.hash:
        raise JobError(f"{settings.model_folder} has changed during the run. Run it again.")
    due = [job for job in plan.batch_jobs(batch) if not run.is_settled(job)]
    with ExitStack() as stack:
        engine: Engine = _NoEngine()

        def classify(jobs: list[SlideJob]) -> None:
            nonlocal engine
            tiles = sum(store_attributes(tile_store(folder, job))["tiles"] for job in jobs)
            if tiles and isinstance(engine, _NoEngine):
                compute = settings.compute(threads)
                opened = open_engine(run.model.backbones, settings.model_folder, compute, tiles)
                engine = stack.enter_context(opened)
            classify_stores(run, jobs, folder, engine, cores)

        try:
            classify([job for job in due if is_whole(tile_store(folder, job))])
        except StoreError as error:
            log.warning("%s The batch's remaining slides are tiled again.", error)
        # What is left was over the tile budget, met a fault, or had its store lost or damaged.
        for job in (job for job in due if not run.is_settled(job)):
            for _, fault in tile_slides(run, [job], folder, 1, cores):
                record_fault(run, job, fault)
            try:
                if not run.is_settled(job):
                    classify([job])
            except StoreError as error:
                log.warning("%s", error)
                record_fault(run, job, DAMAGED_STORE)
    remove(folder)
