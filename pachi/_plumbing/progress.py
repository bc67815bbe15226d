"""Progress bars that suit both a terminal and a log file."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

tqdm.monitor_interval = 0  # Its monitor thread could hold a lock across a fork.


def progress(
    what: str, unit: str, items: Iterable[Any] | None = None, total: int | None = None
) -> tqdm:
    seconds = 0.2 if sys.stderr.isatty() else 15
    return tqdm(items, desc=what, total=total, unit=f" {unit}", mininterval=seconds, miniters=1)
