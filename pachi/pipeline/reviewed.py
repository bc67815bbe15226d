"""Which of a cohort's slides each review is of. A review belongs to a scan, not to a name."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pachi.datasets.diagnoses import resolve_labels
from pachi.datasets.discovery import printable, slide_id
from pachi.datasets.labels import match_class
from pachi.datasets.reviews import (
    COLUMNS,
    NO_ANSWER,
    NOT_ASSESSABLE,
    Review,
    holds_reviews,
    read_reviews,
)
from pachi.datasets.spelling import group_key
from pachi.errors import InputError
from pachi.pipeline.freshness import RunConfig, SlideJob
from pachi.store.layout import store_attributes

_REPLACED = "replaced"  # The scan of a review whose slide was replaced before its scan was known.


@dataclass(frozen=True)
class Reviewed:
    jobs: list[SlideJob]  # Each with its reviews.
    scans: dict[str, str]  # Found for rows that name none, for ``remember_scans``.
    unused: list[str]  # Why some reviews, which look as if they were of these slides, are not.


def _in_classes(run: RunConfig, reviews: list[Review]) -> list[Review]:
    """Raises InputError for a label that means nothing to a model of tiles."""
    labels = {review.label for review in reviews} - {NOT_ASSESSABLE, NO_ANSWER}
    if run.model.pooling:  # Reviews of another model's calls are in that model's classes.
        meant = {label: match_class(label, run.model.classes) or "" for label in labels}
    else:
        meant = resolve_labels(sorted(labels), run.model.category_of, run.settings.labels)
    # Only training needs a whole slide's outline, and every job reads the plan.
    return [
        replace(review, label=label, outline=review.focus and review.outline)
        for review in reviews
        if (label := meant.get(review.label, review.label))
    ]


def _scan_then(
    run: RunConfig, review: Review, named: SlideJob | None, by_mark: dict[str, SlideJob]
) -> str:
    """For a row that names no scan: the one last classified under its name. Empty if unknown."""
    mark = store_attributes(run.layout.of("store", slide_id(review.slide))).get("fingerprint")
    if named and not named.scan:  # It cannot be reached now.
        return ""
    if not (job := by_mark.get(mark) if mark else named):
        return _REPLACED if named else ""
    patients = {group_key(review.patient), group_key((named or job).slide.patient)} - {""}
    return _REPLACED if len(patients) > 1 else job.scan


def _owner(review: Review, copies: Sequence[SlideJob]) -> SlideJob | None:
    """A cohort may list one scan several times, as for several regions of it."""
    for fits in (
        [job for job in copies if job.slide.name == review.slide],
        [job for job in copies if printable(job.slide.path) == review.path],
        copies,
    ):
        if len(fits) == 1:
            return fits[0]
    return None


def _read(run: RunConfig, jobs: Sequence[SlideJob]) -> list[Review]:
    """A file that once decided slides must not stop doing so for the way that it was saved."""
    file = run.layout.reviews
    is_spoilt = file.is_file() and file.stat().st_size and not holds_reviews(file)
    if is_spoilt and any(run.receipt(job).get("reviews") for job in jobs):
        raise InputError(
            f'{file} no longer holds reviews that pachi can read. Save it as "CSV UTF-8", with '
            f"the columns {', '.join(COLUMNS)}. To do without them, move it away."
        )
    return _in_classes(run, read_reviews(file))


def with_reviews(run: RunConfig, jobs: Sequence[SlideJob]) -> Reviewed:
    reviews = [] if run.embeds else _read(run, jobs)
    named, by_mark = {j.slide.name: j for j in jobs}, {j.fingerprint: j for j in jobs}
    alike = {group_key(name): name for name in named} if reviews else {}
    copies, own, scans, unused = defaultdict(list), defaultdict(list), {}, {}
    for job in jobs:
        copies[job.scan].append(job)
    for review in reviews:
        scan = review.scan or _scan_then(run, review, named.get(review.slide), by_mark)
        if scan and not review.scan:
            scans[review.key] = scan
        if owner := scan and _owner(review, copies[scan]):
            own[owner.id].append(review)
        elif meant := alike.get(group_key(review.slide)):  # A spreadsheet saves 007 as 7.
            why = "it is of another scan" if scan else "its scan is not known"
            unused[review.slide] = (
                f"The review of {review.slide} is not used: {why}. If it is of {meant}, copy that "
                "slide's scan from cohort.csv into the column scan of reviews.csv."
            )
    reviewed = [replace(job, reviews=tuple(own[job.id])) for job in jobs]
    return Reviewed(reviewed, scans, list(unused.values()))
