"""One run at a time in a results folder, by a lock that the system drops when its holder dies."""

import fcntl
import logging
from pathlib import Path
from typing import IO

from pachi.errors import InputError
from pachi.store.layout import Layout

log = logging.getLogger(__name__)


def _lock_file(layout: Layout, kind: str) -> Path:
    return layout.state / f"{kind}.lock"


def busy(layout: Layout) -> InputError:
    return InputError(
        f"Another run is at work in {layout.root}. Wait for it, or choose another results=."
    )


def hold_lock(layout: Layout, kind: str) -> IO[str]:
    """The lock lasts while the returned file is open."""
    try:
        layout.state.mkdir(parents=True, exist_ok=True)
        file = _lock_file(layout, kind).open("a")
    except OSError as error:
        raise InputError(
            f"{layout.root} cannot be written to: {error.strerror}. Choose another results=."
        ) from error
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise busy(layout) from None
    except OSError as error:
        log.warning("%s cannot be locked (%s). Start no second run in it.", layout.root, error)
    return file


def is_locked(layout: Layout, kind: str) -> bool:
    try:
        with _lock_file(layout, kind).open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def held_locks(layout: Layout) -> set[str]:
    return {file.stem for file in layout.state.glob("*.lock") if is_locked(layout, file.stem)}
