"""Writing CSV files that a spreadsheet will not run."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pachi._plumbing.files import write_text

NUMBER = r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?"
_IS_NUMBER = re.compile(NUMBER, re.IGNORECASE)


def _as_cell(value: Any) -> str:
    if value is None or value != value:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.7g}"
    text = str(value)
    runs = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if runs and not _IS_NUMBER.fullmatch(text) else text


def as_typed(cell: str) -> str:
    """A cell that we wrote, without the mark that keeps a spreadsheet from running it."""
    return re.sub(r"^'(?=\s*[=+\-@])", "", cell)


def csv_text(rows: Iterable[Iterable[Any]], separator: str = ",") -> str:
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator="\n")
    writer.writerows(map(_as_cell, row) for row in rows)
    return text.getvalue()


def write_csv(
    path: Path, rows: Sequence[Mapping[str, Any]], columns: Sequence[str] | None = None
) -> None:
    """Write rows under ``columns``, by default every key in the order first seen."""
    columns = columns or list(dict.fromkeys(name for row in rows for name in row))
    write_text(path, csv_text([columns, *([row.get(name) for name in columns] for row in rows)]))
