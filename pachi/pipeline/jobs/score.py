"""Tile stores through an engine, with dask reading ahead, into each slide's lasting files."""

import logging
import shutil
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from tqdm import tqdm

from pachi._plumbing.files import atomic_write, remove
from pachi._plumbing.pixels import Array
from pachi.aggregate.foci import SHOWN_FOCI, find_foci
from pachi.errors import SlideError
from pachi.models.description import CATEGORY, CallRule
from pachi.models.engines.base import Engine, Scores, join
from pachi.pipeline.embeddings import pinned
from pachi.pipeline.freshness import RunConfig, SlideJob
from pachi.pipeline.jobs.outcomes import SURVEY_ARRAYS, provenance, record_failure
from pachi.pipeline.jobs.tile import tile_store
from pachi.slides.grid import Grid
from pachi.store.arrays import create_array, new_store, open_store, read_rows, write_arrays
from pachi.store.layout import is_whole, store_attributes
from pachi.store.tiles import CHUNK_TILES, read_ahead, wanted_chunks

log = logging.getLogger(__name__)

TOP_TILES = 4  # For each category class.

Results = Iterator[tuple[Scores, Array]]  # Each chunk's scores, with its tiles.


@dataclass
class _Slide:
    """A slide on its way through the engine."""

    job: SlideJob
    path: Path
    tiles: zarr.Group
    used: Array
    earlier: zarr.Group | None  # A store whose feature maps spare the backbones.
    top: Scores = field(default_factory=dict)

    @cached_property
    def places(self) -> Array:
        return np.asarray(read_rows(self.tiles, "places")[self.used])


def _open(run: RunConfig, job: SlideJob, folder: Path) -> _Slide:
    path, store = tile_store(folder, job), run.layout.of("store", job.id)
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


def _focus_tiles(run: RunConfig, slide: _Slide, scores: Scores) -> dict[str, Array]:
    """The most probable tile of each of the first foci, since the tile store will not last."""
    probabilities = scores["probabilities"][:, run.model.columns(CATEGORY)].astype(float)
    places = slide.places
    areas = read_rows(slide.tiles, "tile_coverage")[tuple(places.T)]
    assert isinstance(run.rule, CallRule)
    foci = find_foci(places, areas, probabilities, run.model.tasks[CATEGORY].classes, run.rule, 1)
    if not foci:
        return {}
    index = np.sort([focus.tiles[0] for focus in foci[:SHOWN_FOCI]])
    wanted = np.isin(np.arange(len(slide.used)), np.flatnonzero(slide.used)[index])
    tiles = np.concatenate(list(read_ahead([(slide.path, wanted)], 1)))
    return {"focus_index": index, "focus_tiles": tiles}


def _check_finite(scores: Scores) -> Scores:
    if not all(np.isfinite(values).all() for values in scores.values()):
        raise SlideError("gave a non-finite output from the model, even in fp32.")
    return scores


def _write_predictions(
    run: RunConfig, slide: _Slide, results: Results, group: zarr.Group, record: dict[str, Any]
) -> None:
    maps: Any = None
    start, parts, kept = 0, [], set(record["kept"])
    for scores, tiles in results:
        _keep_top_tiles(slide, scores, tiles, start, run.model.columns(CATEGORY))
        if "maps" in kept:
            shape = (record["tiles"], *scores["maps"].shape[1:])
            if maps is None:
                rows = min(CHUNK_TILES, record["tiles"])
                maps = create_array(group, "maps", shape, "float16", rows, False)
            maps[start : start + len(tiles)] = scores["maps"]
        names = {"probabilities", "distance"} | kept - {"maps"}
        parts.append({name: scores[name].copy() for name in sorted(names)})
        start += len(tiles)
    scores = _check_finite(join(parts))
    top = {f"top_{name}": slide.top[name] for name in ("index", "tiles", "evidence")}
    write_arrays(group, scores | top | _focus_tiles(run, slide, scores))


def _write_embeddings(
    run: RunConfig, slide: _Slide, results: Results, coords: Array, grid: Grid
) -> int:
    """Returns the size of the file."""
    from pachi.store.embeddings import new_embeddings

    path, start = run.layout.of("embedding", slide.job.id), 0
    model = run.with_backbones(pinned(run)).model
    run.product(slide.job).claim()
    with ExitStack() as stack:
        for scores, tiles in results:
            if not start:
                about = slide.job.slide.name, coords, scores["features"].shape[1], grid, model
                features = stack.enter_context(new_embeddings(path, *about))
            features[start : start + len(tiles)] = _check_finite(scores)["features"]
            start += len(tiles)
    return path.stat().st_size


def _finish(run: RunConfig, slide: _Slide, stream: Results, engine: str) -> None:
    """Take the slide's share of ``stream``, and write its store."""
    record = provenance(run, slide.job)
    tiled = store_attributes(slide.path)
    record |= {name: tiled[name] for name in ("format", "grid", "mpp_source", "stain", "tiles")}
    record["inputs"] = run.inputs(slide.job, "mpp_setting" in tiled["inputs"])
    record |= {"engine": engine, "kept": sorted(run.kept | ({"maps"} if slide.earlier else set()))}
    results, grid = islice(stream, len(wanted_chunks(slide.used))), Grid(**record["grid"])
    coords = slide.places[:, ::-1] * [grid.step_x, grid.step_y] + [grid.x, grid.y]
    try:
        with new_store(run.layout.of("store", slide.job.id), record) as group:
            write_arrays(group, {name: read_rows(slide.tiles, name) for name in SURVEY_ARRAYS})
            if len(coords):
                write_arrays(group, {"coords": coords})
                if run.embeds:
                    record["embedding_bytes"] = _write_embeddings(run, slide, results, coords, grid)
                else:
                    _write_predictions(run, slide, results, group, record)
    except SlideError as error:
        deque(results, maxlen=0)  # The rest of its share must not go to the next slide.
        record_failure(run, slide.job, error, record)
    slide.top = {}


def _release(run: RunConfig, slide: _Slide) -> None:
    if run.settings.keep_tiles:
        with atomic_write(run.layout.of("tile_store", slide.job.id)) as partial:
            shutil.move(slide.path, partial)
    remove(slide.path)


def score_stores(
    run: RunConfig, jobs: Sequence[SlideJob], folder: Path, engine: Engine, threads: int, bar: tqdm
) -> Iterator[SlideJob]:
    """Yields each slide as soon as it is safe on disk."""
    slides = [_open(run, job, folder) for job in jobs]
    pixels: deque[Array] = deque()
    keep_maps = run.settings.keep_maps or any(slide.earlier for slide in slides)

    def results() -> Results:
        for scores in engine.run(_inputs(slides, pixels, threads), keep_maps):
            bar.update(len(pixels[0]))
            yield scores, pixels.popleft()

    stream, releases = results(), []
    # Deleting a store waits on the disk for longer than reading it takes, so it runs behind.
    with ThreadPoolExecutor(4) as pool:
        for slide in slides:
            _finish(run, slide, stream, engine.name)
            releases.append(pool.submit(_release, run, slide))
            if run.settings.keep_tiles:  # Its report counts on them.
                releases[-1].result()
            yield slide.job
    for release in releases:
        release.result()
    next(stream, None)  # Lets the engine wind down.
