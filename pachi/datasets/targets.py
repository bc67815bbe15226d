"""A sheet's column of classes that a slide-level model learns, such as ER status or grade."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from pachi.datasets.columns import column_key
from pachi.datasets.discovery import Slide
from pachi.datasets.labels import IGNORE, read_renames
from pachi.datasets.spelling import group_key, plain, whole_number
from pachi.errors import InputError, refuse

SITE = "site"
MAX_CLASSES = 30
MIN_PATIENTS = 3  # Of each class.
_BLANK = ("", "na", "n/a", "#n/a", "nan", "null", "?", "unknown", IGNORE)
_NO_ANSWER = f"labels='OLD:NEW,OTHER:{IGNORE}'"


def target_key(label: str) -> str:
    """Without letter case and the gaps between words. A minus stays: it may mean negative."""
    return re.sub(r"[\s_]+|(?<=[^\W\d])-(?=[^\W\d])", "", plain(label))


def column_of(slide: Slide, column: str) -> str | None:
    """None if its sheet has no such column."""
    cells = {"label": slide.label, **slide.extra}
    if len(found := [name for name in cells if column_key(name) == column_key(column)]) > 1:
        exact = [name for name in found if name == column]
        if not exact:
            raise InputError(
                f"{column} could be the column {' or '.join(found)}. Spell it exactly."
            )
        found = exact
    return cells[found[0]] if found else None


def _meanings(labels: Iterable[str], pairs: Sequence[str]) -> dict[str, str]:
    """Each label after renaming, or nothing if it gives no class."""
    renames = read_renames(pairs, target_key)
    names = {label: renames.get(target_key(label), label) for label in labels}
    blank = _BLANK if "+" in names.values() else (*_BLANK, "-")
    return {label: "" if target_key(name) in blank else name for label, name in names.items()}


def training_labels(slides: Sequence[Slide], target: str, pairs: Sequence[str]) -> list[str]:
    """A slide's class as most often spelt, or nothing. Raises InputError if none is learnable."""
    cells = [column_of(slide, target) for slide in slides]
    if not any(cells):
        columns = ", ".join(slides[0].extra) or "none but the usual"
        raise InputError(
            f"target={target} names no filled column. Give slides= a sheet that has one. Its "
            f"columns now: {columns}."
        )
    typed = [cell or "" for cell in cells]
    meanings, keys = _meanings(typed, pairs), set(map(target_key, typed))
    spellings: dict[str, str] = {}
    for name, _ in Counter(meanings[cell] for cell in typed).most_common():
        spellings.setdefault(target_key(name), whole_number(name))
    labels = [spellings[target_key(meanings[cell])] for cell in typed]
    patients = defaultdict(set)
    for slide, label in zip(slides, labels, strict=True):
        patients[label].add(group_key(slide.patient) or ("", slide.id))
    patients.pop("", None)
    problems = [
        f"no slide is labelled {old}, which labels= renames."
        for old in read_renames(pairs, target_key)
        if old not in keys
    ]
    if not 2 <= len(patients) <= MAX_CLASSES:
        problems.append(
            f"it has {len(patients):,} class(es), and training needs 2 to {MAX_CLASSES}: "
            f"{', '.join(list(patients)[:10])}. Put numbers into bands."
        )
    else:
        problems += [
            f"the class {name} has {len(own)} patient(s), and each needs {MIN_PATIENTS}."
            for name, own in patients.items()
            if len(own) < MIN_PATIENTS
        ]
    refuse(f"The column {target}", problems, f"Merge or drop classes, as in {_NO_ANSWER}.")
    return labels


def known_labels(labels: Sequence[str], classes: Sequence[str], pairs: Sequence[str]) -> list[str]:
    """Each as one of a model's ``classes``, or nothing. Raises InputError for any other."""
    spellings = {target_key(name): name for name in (*classes, "")}
    # A cohort may be all negative, with no plus to show what its minus means.
    meanings = _meanings([*labels, *classes], pairs)
    unknown = [
        name for name in dict.fromkeys(labels) if target_key(meanings[name]) not in spellings
    ]
    refuse(
        "The list of labels",
        [f"{name!r} is none of the model's classes: {', '.join(classes)}." for name in unknown],
        f"Say what each means, as in {_NO_ANSWER}. To validate nothing, set columns=label:none.",
    )
    return [spellings[target_key(meanings[label])] for label in labels]
