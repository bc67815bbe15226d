"""Tile stores through the scorer, with dask reading ahead, into each slide's lasting files."""

import logging
import shutil
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from tqdm import tqdm

from pachi._plumbing.files import atomic_write, remove
from pachi._plumbing.pixels import Array
from pachi.aggregate.foci import SHOWN_FOCI, find_foci
from pachi.errors import SlideError
from pachi.models.description import CATEGORY
from pachi.models.engines.base import Scores, join
from pachi.models.engines.choice import Engines
from pachi.models.rules import CallRule
from pachi.pipeline.embeddings import pinned
from pachi.pipeline.freshness import RunConfig, SlideJob
from pachi.pipeline.jobs.outcomes import SURVEY_ARRAYS, provenance, record_failure
from pachi.pipeline.jobs.tile import tile_store
from pachi.scoring import Reader, Scorer
from pachi.slides.grid import Grid
from pachi.store.arrays import create_array, new_store, open_store, read_rows, write_arrays
from pachi.store.layout import is_whole, store_attributes
from pachi.store.tiles import CHUNK_TILES, TileStore

log = logging.getLogger(__name__)

TOP_TILES = 4  # For each category class.


class _Counted(TileStore):
    """Moves a progress bar as the tiles are first read."""

    def __init__(self, path: Path, threads: int, bar: tqdm) -> None:
        super().__init__(path, threads)
        self._bar, self.uncounted = bar, len(self.places)

    def count(self, tiles: int) -> None:
        self._bar.update(tiles := min(tiles, self.uncounted))
        self.uncounted -= tiles

    def read(self, chosen: Array | bool = True) -> Iterator[Array]:
        for tiles in super().read(chosen):
            yield tiles
            self.count(len(tiles))


def _earlier_maps(run: RunConfig, job: SlideJob, tiles: int) -> Reader | None:
    """The feature maps of an earlier store, if they spare the close view's backbones."""
    path = run.layout.of("store", job.id)
    before = store_attributes(path)
    if not (
        "maps" in before.get("kept", ())
        and run.same_pixels(job, before["inputs"])
        and run.engine_will_do(before)
        and before["tiles"] == tiles
        and is_whole(path)
    ):
        return None
    log.info("%s: the kept feature maps spare the backbones.", job.slide.name)
    return _maps_in(open_store(path))


def _maps_in(group: zarr.Group) -> Reader:
    def read(chosen: Array) -> Iterator[Array]:
        for start in range(0, len(chosen), CHUNK_TILES):
            if chosen[rows := slice(start, start + CHUNK_TILES)].any():
                yield read_rows(group, "maps", rows)[chosen[rows]]

    return read


def _check_finite(scores: Scores) -> Scores:
    if not all(np.isfinite(values).all() for values in scores.values()):
        raise SlideError("gave a non-finite output from the model, even in fp32.")
    return scores


def _write_kept(group: zarr.Group, scored: Iterable[Scores], record: dict[str, Any]) -> Scores:
    """Write every tile's features or maps, and return its other scores."""
    maps: Any = None
    start, parts = 0, []
    for scores in map(_check_finite, scored):
        if "maps" in scores:
            if maps is None:
                shape = record["tiles"], *scores["maps"].shape[1:]
                maps = create_array(
                    group, "maps", shape, "float16", min(CHUNK_TILES, shape[0]), False
                )
            maps[start : start + len(scores["maps"])] = scores["maps"]
        parts.append({name: values.copy() for name, values in scores.items() if name != "maps"})
        start += len(scores["features"])
    scores = join(parts)
    if "features" in record["kept"]:
        write_arrays(group, {"features": scores["features"]})
    return scores


def _shown_tiles(run: RunConfig, tiles: TileStore, scores: Scores, grid: Grid) -> dict[str, Array]:
    """The most probable tiles of each class and of the first foci: the tile store will not last."""
    assert isinstance(run.rule, CallRule)
    probabilities = scores["probabilities"][:, run.model.columns(CATEGORY)]
    evidence = tiles.tile_map(probabilities, run.model.tasks[CATEGORY].classes, grid.tile_mm2)
    top = np.unique(np.argsort(-probabilities, axis=0, kind="stable")[:TOP_TILES])
    foci = np.sort([focus.tiles[0] for focus in find_foci(evidence, run.rule)[:SHOWN_FOCI]])
    both = np.union1d(top, foci)
    pixels = np.concatenate(list(tiles.read(np.isin(np.arange(len(evidence)), both))))
    shown = {"top_evidence": scores["evidence"][top]}
    for kind, index in (("top", top), ("focus", foci)):
        if len(index):
            shown |= {f"{kind}_index": index, f"{kind}_tiles": pixels[np.isin(both, index)]}
    return shown


def _write_predictions(
    run: RunConfig,
    tiles: TileStore,
    earlier: Reader | None,
    engines: Engines,
    group: zarr.Group,
    record: dict[str, Any],
) -> None:
    scorer, read, known = Scorer(run.model, *engines.views), earlier or tiles.read, {}
    if kept := record["kept"]:
        scored = engines.features.run(read(np.ones(record["tiles"], bool)), "maps" in kept)
        known = _write_kept(group, scored, record)

    def look(chosen: Array) -> Scores:
        # Only what the usual engine said will do: asking for a file must not change an answer.
        if known and engines.features is scorer.close:
            return {name: values[chosen] for name, values in known.items()}
        return scorer.look_closely(read(chosen))

    scores = _check_finite(scorer.slide(tiles.places, tiles.read, look))
    write_arrays(group, {name: scores[name] for name in ("probabilities", "close_look")})
    write_arrays(group, _shown_tiles(run, tiles, scores, Grid(**record["grid"])))


def _write_embeddings(
    run: RunConfig, job: SlideJob, scored: Iterable[Scores], coords: Array, grid: Grid
) -> int:
    """Returns the size of the file."""
    from pachi.store.embeddings import new_embeddings

    path, start = run.layout.of("embedding", job.id), 0
    model = run.with_backbones(pinned(run)).model
    run.product(job).claim()
    with ExitStack() as stack:
        for rows in (_check_finite(scores)["features"] for scores in scored):
            if not start:
                about = job.slide.name, coords, rows.shape[1], grid, model
                features = stack.enter_context(new_embeddings(path, *about))
            features[start : start + len(rows)] = rows
            start += len(rows)
    return path.stat().st_size


def _score(run: RunConfig, job: SlideJob, tiles: TileStore, engines: Engines | None) -> None:
    """Write the slide's store. One without tiles needs no ``engines``."""
    record, tiled = provenance(run, job), store_attributes(tiles.path)
    record |= {name: tiled[name] for name in ("format", "grid", "mpp_source", "stain", "tiles")}
    record["inputs"] = run.inputs(job, "mpp_setting" in tiled["inputs"])
    earlier, grid = _earlier_maps(run, job, record["tiles"]), Grid(**record["grid"])
    record["engine"] = engines.name if engines else "none"
    record["kept"] = sorted(run.kept | ({"maps"} if earlier else set()))
    coords = tiles.places[:, ::-1] * [grid.step_x, grid.step_y] + [grid.x, grid.y]
    try:
        with new_store(run.layout.of("store", job.id), record) as group:
            write_arrays(group, {name: read_rows(tiles.group, name) for name in SURVEY_ARRAYS})
            if engines and len(coords):
                write_arrays(group, {"coords": coords})
                if run.embeds:
                    scored = engines.features.run(tiles.read())
                    record["embedding_bytes"] = _write_embeddings(run, job, scored, coords, grid)
                else:
                    _write_predictions(run, tiles, earlier, engines, group, record)
    except SlideError as error:
        record_failure(run, job, error, record)


def _release(run: RunConfig, job: SlideJob, path: Path) -> None:
    if run.settings.keep_tiles:
        with atomic_write(run.layout.of("tile_store", job.id)) as partial:
            shutil.move(path, partial)
    remove(path)


def score_stores(
    run: RunConfig,
    jobs: Sequence[SlideJob],
    folder: Path,
    engines: Engines | None,
    threads: int,
    bar: tqdm,
) -> Iterator[SlideJob]:
    """Yields each slide as soon as it is safe on disk."""
    releases = []
    # Deleting a store waits on the disk for longer than reading it takes, so it runs behind.
    with ThreadPoolExecutor(4) as pool:
        for job in jobs:
            _score(run, job, tiles := _Counted(tile_store(folder, job), threads, bar), engines)
            tiles.count(tiles.uncounted)
            releases.append(pool.submit(_release, run, job, tiles.path))
            if run.settings.keep_tiles:  # Its report counts on them.
                releases[-1].result()
            yield job
    for release in releases:
        release.result()
