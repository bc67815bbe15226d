"""`pachi check`: reading a cohort's overviews to find problems and costs before it is submitted."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from pachi._plumbing.pixels import resample, sample_tiles
from pachi._plumbing.processes import Crash, isolated_map, usable_cores
from pachi._plumbing.progress import progress
from pachi._plumbing.sizes import BLOCK_PX, TILE_BYTES
from pachi.config import Settings
from pachi.datasets.discovery import Slide, find_slides, printable
from pachi.errors import DamagedRegion, JobError, NotJudged, PachiError
from pachi.models.engines.choice import open_engines
from pachi.models.engines.devices import gpu_count, gpu_obstacle
from pachi.models.weights import hash_weights
from pachi.pipeline.embeddings import embedding_run
from pachi.pipeline.freshness import RunConfig, classifying_run
from pachi.pipeline.targets import refuse_unused
from pachi.slides.quality import Tile, judge
from pachi.slides.readers.formats import open_slide
from pachi.slides.survey import GridReader, survey_slide
from pachi.slides.tiling import check_damage

RESULT_BYTES_PER_SLIDE, RESULT_BYTES_PER_TILE = 4e6, 2e3
TIMED_TILES = 8
TILES_A_BLOCK, CLOSE_LOOKS = 12, 0.5  # Of tissue, and the share that needs one, on a usual slide.


@dataclass(frozen=True)
class _Cost:
    tiles: int
    reading_seconds: float  # For the overview, and for all the tiles.


def _cost(run: RunConfig, slide: Slide) -> _Cost:
    assert run.model.mpp
    start = time.process_time()
    reader = GridReader(open_slide(Path(slide.path)), run.model.mpp, slide.mpp, run.settings.mpp)
    survey = survey_slide(reader, Path(slide.roi) if slide.roi else None, 1)
    check_damage(survey)
    places, surveyed = np.argwhere(survey.tiles == Tile.USED), time.process_time()
    timed = places[len(places) // 2 :][:TIMED_TILES]
    for place in timed:
        with suppress(DamagedRegion):
            judge(reader.read(*place), survey.light)
    each = (time.process_time() - surveyed) / max(1, len(timed))
    return _Cost(len(places), surveyed - start + each * len(places))


def _time_engine(run: RunConfig) -> tuple[float, str, int]:
    """Seconds a tile on one of this machine's cores, the engine's name, and its features."""
    compute, backbones = replace(run.settings.compute(1), device="cpu"), run.model.backbones
    backbones = hash_weights(list(backbones), compute.weights) if run.embeds else backbones
    with open_engines(backbones, run.heads_folder, compute) as engines:
        (first,) = engines.features.run([(tiles := sample_tiles())[:1]])
        start = time.process_time()
        list(engines.features.run([tiles]))
        close, wide = (time.process_time() - start) / len(tiles), 0.0
        for engine in engines.views[1:]:
            start = time.process_time()
            list(engine.run([resample(tiles[0], (BLOCK_PX, BLOCK_PX))[None]]))
            wide = (time.process_time() - start) / TILES_A_BLOCK
    share = CLOSE_LOOKS if wide and not run.kept else 1
    return wide + share * close, engines.name, first["features"].shape[1]


def _finding(slide: Slide, outcome: _Cost | PachiError | Crash) -> str:
    name = printable(Path(slide.path).name)
    if isinstance(outcome, Crash):
        return f"failed: {name} crashed its reader ({outcome})."
    if isinstance(outcome, JobError):
        return f"failed: {name} could not be read ({outcome})."
    if isinstance(outcome, PachiError):
        return f"{'no_call' if isinstance(outcome, NotJudged) else 'failed'}: {name} {outcome}"
    return "" if outcome.tiles else f"no_tissue: {name}"


def _check_run(run: RunConfig, slides: list[Slide], cores: int) -> list[str]:
    checked = isolated_map(partial(_cost, run), progress("Checking", "slides", slides), cores)
    outcomes = list(checked)
    costs = [cost for _, cost in outcomes if isinstance(cost, _Cost) and cost.tiles]
    total, (seconds, engine, channels) = sum(cost.tiles for cost in costs), _time_engine(run)
    core_hours = (total * seconds + sum(cost.reading_seconds for cost in costs)) / 3600
    each = 4 * channels if run.embeds else RESULT_BYTES_PER_TILE
    kept, largest = len(costs) * RESULT_BYTES_PER_SLIDE + total * each, [c.tiles for c in costs]
    return [
        *sorted(filter(None, (_finding(*outcome) for outcome in outcomes))),
        f"Slides: {len(slides):,}, of which {len(costs):,} have tissue to "
        f"{f'embed with {run.model.name}' if run.embeds else 'classify'}",
        f"Tiles:  up to {total:,}; the largest slide has {max(largest, default=0):,}",
        f"Time:   about {core_hours:,.2f} core-hours on this processor "
        f"({core_hours * 60 / 16:,.0f} min on 16 cores), at {1000 * seconds:.0f} ms a tile in "
        f"{engine}",
        f"Disk:   about {kept / 1e9:,.2f} GB of results; {total * TILE_BYTES / 1e9:,.2f} GB of "
        "tiles pass through, within tile_budget_gb",
    ]


def check_cohort(settings: Settings, cores: int | None) -> tuple[str, bool]:
    """The report, and whether every slide can be read. With an `encoder`, it is for `embed`."""
    refuse_unused(settings, ["embed" if settings.encoder else "slides"])
    slides, run = find_slides(Path(settings.slides or ""), settings.columns), None
    if not settings.encoder:
        (run := classifying_run(settings, 0)).check_labels(slides)
    runs = [run] if run and not run.model.pooling else []
    runs += [embedding_run(settings, 0)] if not run or run.pooling_model else []
    lines = [line for run in runs for line in _check_run(run, slides, usable_cores(cores))]
    if settings.device != "cpu" and gpu_count():
        obstacle = gpu_obstacle()
        lines.append(f"GPU:    {f'cannot be used: {obstacle}' if obstacle else 'will be used'}")
    return "\n".join(lines), not any(line.startswith("failed") for line in lines)
