"""Where a results folder stands: done, waiting and failed."""

from collections import Counter
from dataclasses import dataclass

from pachi.errors import InputError, PachiError
from pachi.pipeline.freshness import Run, Work
from pachi.pipeline.lock import is_locked
from pachi.pipeline.plan import Plan, last_number, load_plan, runs_folder
from pachi.store.layout import Layout, store_attributes

LISTED = 50


@dataclass(frozen=True)
class Standing:
    slide: str
    status: str  # As in cohort.csv, or `waiting`.
    reason: str


def _standing(run: Run, work: Work) -> Standing:
    receipt = run.receipt(work)
    if run.is_reported(work, receipt):
        return Standing(work.slide.name, receipt["row"]["status"], receipt["row"]["reason"])
    if not run.is_classified(work):
        return Standing(work.slide.name, "waiting", "to be classified")
    record = store_attributes(run.settings.layout.of("store", work.id))
    return Standing(
        work.slide.name, record.get("status", "waiting"), record.get("reason", "to be reported")
    )


def _listed(slides: list[Standing], limit: int | None) -> list[str]:
    lines = [f"  {slide.slide}: {slide.reason}" for slide in slides[:limit]]
    if len(slides) > len(lines):
        lines.append(f"  and {len(slides) - len(lines):,} more; `pachi status --all` lists them")
    return lines


def raise_for_failures(plan: Plan) -> None:
    slides = (_standing(plan.run, work) for work in plan.work)
    if failed := [slide for slide in slides if slide.status == "failed"]:
        head = f"{len(failed):,} of {len(plan.work):,} slides failed. All the reports are written."
        raise PachiError("\n".join([head, *_listed(failed, LISTED)]))


def describe(layout: Layout, everything: bool = False) -> str:
    """The last run's slides, as they stand now."""
    if not (number := last_number(layout)):
        raise InputError(f"No run on slides has started in {layout.root}.")
    plan = load_plan(runs_folder(layout) / str(number)).moved_to(layout.root)
    slides = [_standing(plan.run, work) for work in plan.work]
    counts = Counter(slide.status for slide in slides)
    done = len(slides) - counts["waiting"] - counts["failed"]
    lines = [
        f"{len(slides):,} slides: {done:,} done, {counts['waiting']:,} waiting, "
        f"{counts['failed']:,} failed",
        f"Of those done: {counts['ok']:,} ok, {counts['no_call']:,} no_call, "
        f"{counts['no_tissue']:,} no_tissue",
    ]
    if is_locked(layout, "slides"):
        lines.append(f"A run is in progress. Its logs are in {layout.root / 'logs' / str(number)}.")
    elif not (plan.folder / "cohort.done").exists():
        lines.append("The last run stopped early. The same command finishes it.")
    for status in ("failed", "no_call", "no_tissue", "waiting"):
        if chosen := [slide for slide in slides if slide.status == status]:
            lines += [
                f"{status}:",
                *_listed(
                    chosen, None if everything else LISTED // 5 if status == "waiting" else LISTED
                ),
            ]
    return "\n".join(lines)
