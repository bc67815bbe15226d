"""Downloading BACH and BreaKHis: resumed, checked, and unpacked without trusting the archive."""

import logging
import shutil
import tarfile
import time
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from typing import IO
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pachi
from pachi._plumbing.files import file_digest, remove
from pachi._plumbing.progress import progress
from pachi.errors import JobError

log = logging.getLogger(__name__)

MAX_UNPACKED_BYTES = 50 * 2**30
RETRY_SECONDS = (1, 5, 30)


@dataclass(frozen=True)
class Archive:
    url: str
    checksum: str  # The algorithm, a colon, and the digest.
    suffixes: tuple[str, ...]  # Of the files that are unpacked.


ARCHIVES = {
    "bach": [
        Archive(
            "https://zenodo.org/records/3632035/files/ICIAR2018_BACH_Challenge.zip",
            "md5:8ae1801334aa943c44627c1eef3631b2",
            (".tif",),
        )
    ],
    "breakhis": [
        Archive(
            "https://www.inf.ufpr.br/vri/databases/BreaKHis_v1.tar.gz",
            "sha256:d118014cf8a58f6d1fc4571e55efb523c932c85cfba2fb05627e455fc40bd640",
            (".png",),
        ),
        Archive(
            "https://www.inf.ufpr.br/lesoliveira/download/mkfold.tar.gz",
            "sha256:db7e2f16c398fbc42286b4f7d65e5f55c8f94d95123a46dfd052d8117d68ae27",
            (".txt",),
        ),
    ],
}


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _continue(url: str, path: Path) -> None:
    try:
        headers = {"Range": f"bytes={_size(path)}-", "User-Agent": f"pachi/{pachi.__version__}"}
        response = urlopen(Request(url, headers=headers), timeout=60)
    except HTTPError as error:
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # Nothing is left to fetch.
        raise
    mode = "ab" if response.status == HTTPStatus.PARTIAL_CONTENT else "wb"
    with response, path.open(mode) as file, progress(path.name, "B", total=response.length) as bar:
        bar.unit_scale = True
        while block := response.read1(2**20):
            bar.update(file.write(block))
        if response.length:
            raise ConnectionError("the connection closed early")


def _fetch(archive: Archive, path: Path) -> None:
    failures, furthest = 0, _size(path)
    while True:
        try:
            _continue(archive.url, path)
            break
        except (OSError, HTTPException) as error:
            failures = 1 if _size(path) > furthest else failures + 1
            furthest = max(furthest, _size(path))
            if failures > len(RETRY_SECONDS):
                raise JobError(
                    f"{archive.url} could not be downloaded ({error}). Run again to resume, or "
                    "pass your own copy as bach=DIR or breakhis=DIR."
                ) from error
            log.warning("%s: %s. Resuming.", archive.url, error)
            time.sleep(RETRY_SECONDS[failures - 1])
    algorithm, expected = archive.checksum.split(":")
    if (found := file_digest(path, algorithm)) != expected:
        path.unlink()
        raise JobError(f"{archive.url} has {algorithm} {found}, not {expected}. It was deleted.")


def _members(path: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    """Regular files only: never a link or a device."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as zipped:
            for info in zipped.infolist():
                yield info.filename, info.file_size, zipped.open(info)
    else:
        with tarfile.open(path) as tar:
            for member in tar:
                if member.isfile() and (content := tar.extractfile(member)):
                    yield member.name, member.size, content


def _unpack(archive: Archive, path: Path, folder: Path) -> None:
    total = 0
    for name, size, content in _members(path):
        relative = PurePosixPath(name)
        if relative.is_absolute() or ".." in relative.parts:
            raise JobError(f"{archive.url} holds {name}, which lies outside its folder.")
        if relative.suffix.lower() in archive.suffixes:
            if (total := total + size) > MAX_UNPACKED_BYTES:
                raise JobError(f"{archive.url} unpacks to over {MAX_UNPACKED_BYTES >> 30} GB.")
            (folder / relative).parent.mkdir(parents=True, exist_ok=True)
            with (folder / relative).open("wb") as file:
                shutil.copyfileobj(content, file)


def download(archives: Sequence[Archive], folder: Path) -> None:
    """Make ``folder`` from the archives, unless it is there. They are kept until it is whole."""
    from filelock import FileLock

    # One fixed, hidden name: the next attempt resumes, and no file of the user's is in the way.
    work = folder.with_name(f".{folder.name}.downloading")
    work.mkdir(parents=True, exist_ok=True)
    with FileLock(work / "lock"):  # Two benchmarks may want the same dataset at once.
        if not folder.exists():
            paths = [work / archive.url.rpartition("/")[2] for archive in archives]
            for archive, path in zip(archives, paths, strict=True):
                _fetch(archive, path)
            remove(staging := work / "unpacked")
            staging.mkdir()
            for archive, path in zip(archives, paths, strict=True):
                _unpack(archive, path, staging)
            staging.rename(folder)
    remove(work)
