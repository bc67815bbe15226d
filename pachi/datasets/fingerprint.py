"""Telling whether a slide has changed, without reading more than a little of it."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from stat import S_ISDIR, S_ISREG

from pachi._plumbing.files import digest
from pachi.datasets.discovery import Slide
from pachi.datasets.patch import Patch

UNREACHABLE = "unreachable"
SAMPLED_FILES, SAMPLED_BLOCKS, BLOCK_BYTES = 8, 8, 8192

File = tuple[str, os.stat_result]


@dataclass
class Samples:
    """Hashes of content by the files' identity, so that untouched slides are not opened again."""

    known: dict[str, str] = field(default_factory=dict)
    used: dict[str, str] = field(default_factory=dict)


def _files(path: str) -> Iterator[File]:
    """Every file, at any depth: a copy that is under way lacks chunks deep in an OME-Zarr."""
    status = os.stat(path)
    if not S_ISDIR(status.st_mode):
        yield path, status
        return
    for name in sorted(os.listdir(path)):
        if name[0] != "." or name.startswith(".z"):
            yield from _files(os.path.join(path, name))


def _files_of(slide: Slide) -> list[File]:
    paths = [slide.path, *filter(os.path.exists, slide.parts)]
    return [file for path in paths for file in _files(path)]


def _spread(last: int, count: int) -> list[int]:
    return sorted({last * step // (count - 1) for step in range(count)})


def _sample(files: Sequence[File]) -> str:
    """A hash of blocks from all through the files, which tells apart two of one size and time."""
    content = hashlib.sha256()
    for number in _spread(len(files) - 1, SAMPLED_FILES) if files else ():
        path, status = files[number]
        if S_ISREG(status.st_mode) and os.access(path, os.R_OK):
            with open(path, "rb", buffering=0) as file:
                for start in _spread(max(0, status.st_size - BLOCK_BYTES), SAMPLED_BLOCKS):
                    content.update(os.pread(file.fileno(), BLOCK_BYTES, start))
    return content.hexdigest()[:16]


def identify(slide: Slide, samples: Samples | None = None) -> tuple[str, int, str]:
    """Its ``fingerprint``, its size in bytes, and its ``content_id``."""
    samples = samples or Samples()
    try:
        files = _files_of(slide)
        identity = digest([(s.st_ino, s.st_ctime_ns, s.st_size, path) for path, s in files])
        content = samples.used[identity] = samples.known.get(identity) or _sample(files)
    except OSError:
        return UNREACHABLE, 0, ""
    entries = [(status.st_size, status.st_mtime_ns) for _, status in files]
    sizes = [size for size, _ in entries]
    return digest(entries, content), sum(sizes), digest(sizes, content)


def fingerprint(slide: Slide) -> tuple[str, int]:
    """A hash of its files' sizes, times of change and sampled bytes; and their size in bytes.

    Paths play no part, so a cohort that is moved, or copied with its times, is not redone.
    """
    return identify(slide)[:2]


def content_id(slide: Slide) -> str:
    """The same for every copy of a slide, whatever its name and time. Empty if it is gone."""
    return identify(slide)[2]


def scan_of(content: str) -> str:
    """A ``content_id`` for tables. A spreadsheet would take some bare ones for numbers."""
    return content and f"s{content}"


def patch_fingerprints(patches: Sequence[Patch]) -> list[tuple[str, tuple[str, int]]]:
    """What is known of each patch, with the fingerprint of its file."""
    return [(repr(patch), fingerprint(Slide("", str(patch.path)))) for patch in patches]
