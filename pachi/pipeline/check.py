"""`pachi check`: reading a cohort's overviews to find problems and costs before it is submitted."""

from pathlib import Path

from pachi._plumbing.processes import Crash, isolated_map, usable_cores
from pachi._plumbing.progress import progress
from pachi._plumbing.sizes import TILE_PX
from pachi.config import Settings
from pachi.datasets.discovery import Slide, find_slides, printable
from pachi.errors import JobError, NotJudged, PachiError
from pachi.pipeline.freshness import RunConfig, slide_model
from pachi.pipeline.targets import refuse_unused
from pachi.slides.quality import Tile
from pachi.slides.readers.formats import open_slide
from pachi.slides.survey import GridReader, survey_slide
from pachi.slides.tiling import check_damage

# From benchmarks/, on an AVX2 core. Any other backbone is taken to be as slow as the slowest.
CORE_SECONDS_PER_TILE = {"convnext_pico": 0.05, "densenet201": 0.12, "vgg16": 0.16}
RESULT_BYTES_PER_SLIDE, RESULT_BYTES_PER_TILE = 4e6, 2e3


def check_cohort(settings: Settings, cores: int | None) -> tuple[str, bool]:
    """The report, and whether every slide can be read."""
    refuse_unused(settings, ["slides"])
    model, slides = (
        slide_model(settings),
        find_slides(Path(settings.slides or ""), settings.columns),
    )
    RunConfig(settings, model, 0).truth(slides)

    def count_tiles(slide: Slide) -> int:
        assert model.mpp
        reader = GridReader(open_slide(Path(slide.path)), model.mpp, slide.mpp, settings.mpp)
        survey = survey_slide(reader, Path(slide.roi) if slide.roi else None, 1)
        check_damage(survey)
        return int((survey.tiles == Tile.USED).sum())

    tiles, findings = [], []
    outcomes = isolated_map(
        count_tiles, progress("Checking", "slides", slides), usable_cores(cores)
    )
    for slide, outcome in outcomes:
        name = printable(Path(slide.path).name)
        if isinstance(outcome, Crash):
            findings.append(f"failed: {name} crashed its reader ({outcome}).")
        elif isinstance(outcome, JobError):
            findings.append(f"failed: {name} could not be read ({outcome}).")
        elif isinstance(outcome, PachiError):
            findings.append(
                f"{'no_call' if isinstance(outcome, NotJudged) else 'failed'}: {name} {outcome}"
            )
        elif outcome:
            tiles.append(outcome)
        else:
            findings.append(f"no_tissue: {name}")
    total = sum(tiles)
    slowest = max(CORE_SECONDS_PER_TILE.values())
    seconds = sum(
        CORE_SECONDS_PER_TILE.get(name.partition(".")[0], slowest) for name in model.backbones
    )
    core_hours = total * seconds / 3600
    kept = len(tiles) * RESULT_BYTES_PER_SLIDE + total * RESULT_BYTES_PER_TILE
    lines = [
        *sorted(findings),
        f"Slides: {len(slides):,}, of which {len(tiles):,} have tissue to classify",
        f"Tiles:  up to {total:,}; the largest slide has {max(tiles, default=0):,}",
        f"Time:   about {core_hours:,.2f} core-hours without a GPU "
        f"({core_hours * 60 / 16:,.0f} min on 16 cores)",
        f"Disk:   about {kept / 1e9:,.2f} GB of results; {total * 3 * TILE_PX**2 / 1e9:,.2f} GB of "
        "tiles pass through, within tile_budget_gb",
    ]
    return "\n".join(lines), not any(finding.startswith("failed") for finding in findings)
