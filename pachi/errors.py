"""The errors that users read. Each message names the thing, the value and the remedy."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

MAX_LISTED_PROBLEMS = 100


class PachiError(Exception):
    """Stops a run or a job, and is shown without a traceback."""


class InputError(PachiError):
    """A setting, sheet, dataset or model is wrong."""


class SlideError(PachiError):
    """A fault of one slide. It is recorded as that slide's result, and the others go on."""


class NotJudged(SlideError):
    """A sound slide that is no H&E section, and so gets no call."""


class DamagedRegion(SlideError):
    """Part of a slide cannot be decoded."""


class StoreError(PachiError):
    """A zarr store is incomplete, damaged or from a later release."""


class JobError(PachiError):
    """A fault of the machine. The job fails so that it is retried, and no slide is blamed."""


class DiskError(JobError):
    """The disk that results go to is full or read-only, so no slide can go on."""


def disk_error(error: BaseException) -> DiskError | None:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
        return DiskError(f"Results cannot be written: {error}. Free some space, and run again.")
    return None


@contextmanager
def naming_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if full := disk_error(error):
            raise full from error
        raise


def refuse(subject: object, problems: Sequence[str], remedy: str = "") -> None:
    """Raise one InputError that lists all of ``problems``, if there are any."""
    if not problems:
        return
    lines = [f"  - {problem}" for problem in problems[:MAX_LISTED_PROBLEMS]]
    if len(problems) > len(lines):
        lines.append(f"  - and {len(problems) - len(lines):,} more")
    count = "a problem" if len(problems) == 1 else f"{len(problems):,} problems"
    raise InputError("\n".join([f"{subject} has {count}:", *lines, remedy]).rstrip())
