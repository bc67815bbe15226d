"""Which of a sheet's columns hold the patient and the label, where they have other names."""

import re
from collections.abc import Sequence

_USUAL_NAMES = {
    "patient": r"(patient|case|subject)(id|no|nr|number|code)?",
    "label": r"(final|true|reference)?(diagnosis|dx)|groundtruth|truelabel",
}
NO_COLUMN = "none"


def column_key(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold()


def stand_in_columns(
    header: Sequence[str], named: Sequence[str], problems: list[str]
) -> dict[str, str]:
    """The column that stands for each role; empty for none. ``named`` holds `role:column` pairs."""
    chosen = {}
    for pair in named:
        role, _, column = (part.strip() for part in pair.partition(":"))
        found = [name for name in header if name and column_key(name) == column_key(column)]
        if role.casefold() not in _USUAL_NAMES or not column:
            problems.append(f"columns={pair} is not patient:COLUMN or label:COLUMN.")
        elif len(found) != 1 and column.casefold() != NO_COLUMN:
            problems.append(f"columns={pair} names {len(found)} of its columns, and not one.")
        else:
            chosen[role.casefold()] = found[0] if found else ""
    for role, pattern in _USUAL_NAMES.items():
        if role in chosen or role in header:
            continue
        found = [name for name in header if re.fullmatch(pattern, column_key(name))]
        found = [name for name in found if column_key(name).startswith(role)] or found
        if len(found) > 1:
            problems.append(
                f"{' and '.join(found)} could each be the {role}. Say which, as in "
                f"columns='{role}:{found[0]}'."
            )
        elif found:
            chosen[role] = found[0]
    return chosen
