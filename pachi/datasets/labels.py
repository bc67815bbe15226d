"""Matching the class names that users type."""

import re
from collections.abc import Collection


def class_key(label: str) -> str:
    """What `In situ`, `InSitu` and `in_situ` have in common."""
    return re.sub(r"[\s_-]+", "", label).casefold()


def match_class(label: str, classes: Collection[str]) -> str | None:
    return next((name for name in classes if class_key(name) == class_key(label)), None)
