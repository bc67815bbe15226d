"""Reading sheets as people save them."""

import csv
import io
import logging
import re
import unicodedata
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, time
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from pachi._plumbing.csv_files import NUMBER
from pachi._plumbing.sizes import PLAUSIBLE_MPP
from pachi.datasets.columns import stand_in_columns
from pachi.datasets.spelling import group_key, whole_number
from pachi.errors import InputError

log = logging.getLogger(__name__)

SHEET_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
KNOWN_COLUMNS = ("path", "slide", "patient", "label", "mpp", "roi")
MAX_SHEET_BYTES = 256 * 2**20
MAX_SHEET_ROWS = 1_000_000
MAX_SHEET_COLUMNS = 1_000
HEADER_WITHIN_ROWS = 50
SEPARATORS = "\t,;|"

_MPP = re.compile(rf"({NUMBER})\s*(?:[uμ]m(?:/p(?:x|ixel))?)?", re.IGNORECASE)
NOT_GIVEN = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")


@dataclass(frozen=True)
class Row:
    """A row of a sheet. The known columns' names are in lower case, and the others as typed."""

    sheet: Path
    number: int
    cells: dict[str, str]

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column, "")

    @property
    def other_cells(self) -> dict[str, str]:
        return {name: text for name, text in self.cells.items() if name not in KNOWN_COLUMNS}

    def problem(self, what: str) -> str:
        return f"row {self.number}: {what}"

    def file(self, column: str, problems: list[str]) -> Path | None:
        """The file that a cell names, relative to the sheet. A bad one joins ``problems``."""
        text = self[column]
        spellings = [text, text.replace("\\", "/")]
        spellings += [unicodedata.normalize(form, s) for form in ("NFC", "NFD") for s in spellings]
        for spelling in spellings if text else ():
            try:
                if (path := self.sheet.parent / Path(spelling).expanduser()).exists():
                    return path.absolute()
            except OSError, RuntimeError, ValueError:
                continue
        if text and (column == "path" or text.casefold() not in NOT_GIVEN):
            problems.append(self.problem(f"{column} {text!r} does not exist, seen from the sheet."))
        elif column == "path":
            problems.append(self.problem("path is empty."))
        return None

    def mpp(self, problems: list[str]) -> float | None:
        text = unicodedata.normalize("NFKC", self["mpp"])
        if text.casefold() in NOT_GIVEN:
            return None
        match = _MPP.fullmatch(text)
        value = float(match[1].replace(",", ".")) if match else 0
        if PLAUSIBLE_MPP[0] <= value <= PLAUSIBLE_MPP[1]:
            return value
        problems.append(self.problem(f"mpp {text!r} is not a pixel size in µm, such as 0.25."))
        return None


def _cell_text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, int | float) and not isinstance(value, bool) and value % 1 == 0:
        # The number 7 in the format 000 is what its author sees as 007.
        digits = cell.number_format if set(cell.number_format) == {"0"} else ""
        return str(int(value)).zfill(len(digits))
    return "" if value is None else str(value)


def _header_index(rows: Iterable[Sequence[str]]) -> tuple[int, int] | None:
    """The header's number of columns, and where it is: below any title."""
    found = [
        (sum(map(bool, row)), -index)
        for index, row in enumerate(islice(rows, HEADER_WITHIN_ROWS))
        if "path" in (cell.strip().casefold() for cell in row)
    ]
    return (max(found)[0], -max(found)[1]) if found else None


def _workbook_rows(path: Path) -> list[list[str]]:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > 4 * MAX_SHEET_BYTES:
            raise ValueError("it unpacks to more than 1 GB")
    tables = {}
    book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    for page in book.worksheets:
        page.reset_dimensions()
        cells = islice(page.iter_rows(), MAX_SHEET_ROWS + HEADER_WITHIN_ROWS + 1)
        if _header_index(rows := [list(map(_cell_text, row)) for row in cells]):
            tables[page.title] = rows
    book.close()
    if len(tables) > 1:
        raise InputError(f"{path} has a path column on the tabs {', '.join(tables)}. Keep one.")
    return next(iter(tables.values()), [])


def _open_quote(sheet: Path, number: int) -> InputError:
    return InputError(
        f'{sheet} has a quote (") in row {number} that is not closed, so the rows after it would '
        "be read as one cell. Close it or delete it."
    )


def _holds_a_row(sheet: Path, cell: str, separator: str, column: int) -> bool:
    """A stray quote may be closed by another, rows later. A note's own lines name no slide."""
    lines = (line.split(separator) for line in cell.split("\n")[1:])
    paths = (cells[column].strip(' \t"') for cells in lines if len(cells) > column)
    return any(Row(sheet, 0, {"path": path}).file("path", []) for path in paths if path.strip("./"))


def _text_rows(path: Path) -> list[list[str]]:
    text = path.read_text(encoding="utf-8-sig")

    def rows(separator: str) -> Iterator[list[str]]:
        # The blank lines make a last, empty row, unless a quote is still open.
        lines = io.StringIO(f"{text}\n\n")
        number = 0
        try:
            for row in csv.reader(lines, delimiter=separator, skipinitialspace=True):
                number += 1
                yield row
        except csv.Error:  # The cell has grown past the reader's limit.
            raise _open_quote(path, number + 1) from None
        if row:
            raise _open_quote(path, number)

    def header(separator: str) -> tuple[int, int] | None:
        read: list[list[str]] = []
        with suppress(InputError):
            read.extend(islice(rows(separator), HEADER_WITHIN_ROWS))
        return _header_index(read)

    # The separator is the one that parts the header. A lone column of paths keeps its commas.
    separator = max(SEPARATORS, key=lambda mark: (header(mark) or (0,))[0])
    table = list(islice(rows(separator), MAX_SHEET_ROWS + HEADER_WITHIN_ROWS + 3))
    while table and not table[-1]:
        table.pop()
    if found := _header_index(table):
        column = [cell.strip().casefold() for cell in table[found[1]]].index("path")
        for number, row in enumerate(table, 1):
            if any(_holds_a_row(path, cell, separator, column) for cell in row if "\n" in cell):
                raise _open_quote(path, number)
    return table


@cache  # A run reads its sheet several times.
def _warn_of_alike(sheet: Path, *alike: str) -> None:
    log.warning(
        "In %s, the patients %s may be one person%s. Training keeps them in one fold, but "
        "patients.csv gives each a row. Spell each patient in one way.",
        sheet,
        alike[0],
        f", as may {len(alike) - 1:,} more such pairs" if alike[1:] else "",
    )


def _join_patients(sheet: Path, rows: Sequence[Row]) -> None:
    """7.0 is surely the sheet's 7. Only the user knows whether 007 is."""
    typed = {row["patient"] for row in rows}
    spellings: dict[str, dict[str, None]] = defaultdict(dict)
    for row in (row for row in rows if row["patient"]):
        if (whole := whole_number(row["patient"])) in typed:
            row.cells["patient"] = whole
        spellings[group_key(row["patient"])][row["patient"]] = None
    if alike := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        _warn_of_alike(sheet, *alike)


def read_sheet(path: Path, problems: list[str], named: Sequence[str] = ()) -> list[Row]:
    """The rows of a CSV, TSV or xlsx file with a ``path`` column. Faults join ``problems``.

    ``named`` is the `columns` setting.
    """
    try:
        if path.stat().st_size > MAX_SHEET_BYTES:
            raise ValueError(f"it is larger than {MAX_SHEET_BYTES >> 20} MB")
        table = _workbook_rows(path) if path.suffix.lower() == ".xlsx" else _text_rows(path)
    except UnicodeDecodeError as error:
        raise InputError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8" or xlsx.') from error
    except (OSError, ValueError, KeyError, SyntaxError, csv.Error, zipfile.BadZipFile) as error:
        raise InputError(f"{path} cannot be read as a sheet: {error}.") from error
    if not (found := _header_index(table)):
        raise InputError(
            f"{path} has no column named path in its first {HEADER_WITHIN_ROWS} rows. "
            "Add a header row, and save it as UTF-8."
        )
    columns, start = found
    if len(table) - start - 1 > MAX_SHEET_ROWS or columns > MAX_SHEET_COLUMNS:
        raise InputError(
            f"{path} has more than {MAX_SHEET_ROWS:,} rows or {MAX_SHEET_COLUMNS:,} columns. "
            "Split it."
        )
    header = [cell.strip() for cell in table[start]]
    header = [name.casefold() if name.casefold() in KNOWN_COLUMNS else name for name in header]
    problems += [
        f"the column {name!r} appears {count} times."
        for name, count in Counter(header).items()
        if name and count > 1
    ]
    stand_ins = stand_in_columns(header, named, problems)
    rows = []
    for number, cells in enumerate(table[start + 1 :], start + 2):
        cells = [cell.strip() for cell in cells]
        row = Row(path, number, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False)))
        row.cells.pop("", None)
        row.cells.update({role: row[column] for role, column in stand_ins.items()})
        if row["patient"].casefold() in (*NOT_GIVEN, "?", "unknown"):  # Or strangers would merge.
            row.cells["patient"] = ""
        if any(cells[len(header) :]):
            problems.append(row.problem("it has more cells than the header. Quote any separator."))
        elif any(cells) and cells != [cell.strip() for cell in table[start]]:
            rows.append(row)
    _join_patients(path, rows)
    return rows
