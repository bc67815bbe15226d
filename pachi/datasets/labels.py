"""Matching the class names that users type."""

import re
from collections.abc import Callable, Collection, Sequence

from pachi.datasets.spelling import plain
from pachi.errors import refuse


def class_key(label: str) -> str:
    """What `In situ`, `InSitu` and `in_situ` have in common. The number -1 keeps its sign."""
    return re.sub(r"(?!^-\d)[\s_-]+", "", plain(label))


def match_class(label: str, classes: Collection[str]) -> str | None:
    return next((name for name in classes if class_key(name) == class_key(label)), None)


IGNORE = "ignore"


def read_renames(pairs: Sequence[str], key: Callable[[str], str] = class_key) -> dict[str, str]:
    """The `labels` setting, by ``key``. Each of its items is `old:new`."""
    parts = [[name.strip() for name in pair.rpartition(":")[::2]] for pair in pairs]
    problems = [
        f"{pair!r} is not old:new, such as IDC:invasive."
        for pair, names in zip(pairs, parts, strict=True)
        if not all(names)
    ]
    renames: dict[str, str] = {}
    for old, new in parts:
        if renames.setdefault(key(old), new) != new:
            problems.append(f"{old} is given two new names.")
    refuse("labels", problems)
    return renames
