"""Delimited text and spreadsheets: grids of cells in which the header has to be found."""

import contextlib
import csv
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from kshot.errors import KshotError
from kshot.eval.tasks.files import check_file, read_text
from kshot.eval.tasks.limits import MAX_DATA_BYTES, MAX_FIELD_CHARACTERS
from kshot.eval.tasks.table import Names, Table, alternatives, check_cells, is_blank, name_key

_DELIMITERS = "\t,;|"  # a header of one column ties, and goes to the tab: commas in its rows are then text
_HEADER_ROWS = 50  # titles and notes may come before the header
_HEADER_CHARACTERS = 100_000

Row = Sequence[Any]


def read_delimited(path: Path, wanted: Sequence[Names]) -> Table:
    """CSV or TSV. The delimiter is the one under which a row has the wanted columns."""
    text = read_text(path)
    lines = text[:_HEADER_CHARACTERS].split("\n")
    with _field_limit():
        headers = {
            mark: _header(csv.reader(lines, delimiter=mark, skipinitialspace=True), wanted) for mark in _DELIMITERS
        }
        delimiter = max(headers, key=lambda mark: headers[mark][0])
        rows = _tab_rows(path, text) if delimiter == "\t" else _quoted_rows(path, text, delimiter)
    return _table(str(path), rows, wanted)


def read_workbook(path: Path, wanted: Sequence[Names]) -> Table:
    """The first sheet that has the wanted columns. A formula gives the value last saved for it."""
    check_file(path)
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        sheet = _best_sheet(path, wanted) if unpacked <= MAX_DATA_BYTES else None
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError, ValueError) as error:
        raise KshotError(
            f"{path} is not a readable workbook ({type(error).__name__}); save it again as .xlsx"
        ) from None
    if sheet is None:
        raise KshotError(f"{path} unpacks past the limit of {MAX_DATA_BYTES:,} bytes; use a smaller file")
    title, rows = sheet
    return _table(f"{path}, sheet {title!r}", rows, wanted)


def _best_sheet(path: Path, wanted: Sequence[Names]) -> tuple[str, list[Row]]:
    import openpyxl

    # openpyxl warns of styles and validation rules that it would lose on saving, which we never do.
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.simplefilter("ignore", UserWarning)
        book = stack.enter_context(contextlib.closing(openpyxl.load_workbook(path, read_only=True, data_only=True)))
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some writers record a wrong size, which would cut rows off

        def fit(sheet: Any) -> tuple[int, bool, bool]:
            (found, width), _ = _header(sheet.iter_rows(values_only=True), wanted)
            return found, width > 0, sheet.sheet_state == "visible"

        best = max(book.worksheets, key=fit)
        return best.title, list(best.iter_rows(values_only=True))


@contextlib.contextmanager
def _field_limit() -> Iterator[None]:
    """The csv module's limit is global, and lower than ours."""
    before = csv.field_size_limit(MAX_FIELD_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _quoted_rows(path: Path, text: str, delimiter: str) -> list[Row]:
    rows: list[Row] = []
    # `a, "b, c"` is typed by hand; where no delimiter is followed by a quote like that, spaces are data.
    typed = f'{delimiter} "' in text and delimiter != "\t"
    lines = (line[0] for line in re.finditer(r".*\n|.+", text))  # StringIO would copy at four bytes a character
    try:
        rows.extend(csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=typed))
    except csv.Error as error:
        advice = f'close each ", double those inside a field, and keep fields under {MAX_FIELD_CHARACTERS:,} characters'
        raise KshotError(f"{path}, row {len(rows) + 1}: {error}; {advice}") from None
    return rows


def _tab_rows(path: Path, text: str) -> Sequence[Row]:
    """Spreadsheets quote fields. GLUE does not, and its fields may open a quote that they never close.

    Read as quoted, such a file either fails or swallows tabs, although its lines are all of one width.
    """
    literal = [line.split("\t") for line in text.split("\n")]
    if '"' not in text:
        return literal
    try:
        quoted = _quoted_rows(path, text, "\t")
    except KshotError:
        return literal
    swallowed = any("\t" in cell for row in quoted for cell in row)
    return literal if swallowed and len({len(row) for row in literal} - {1}) == 1 else quoted


def _header(rows: Iterable[Row], wanted: Sequence[Names]) -> tuple[tuple[int, int], int]:
    """((wanted columns found, width), index) of the first row that has them all, or else of the likeliest one."""
    keys = [{name_key(name) for name in alternatives(names)} for names in wanted]
    best = ((0, 0), 0)
    for index, row in enumerate(itertools.islice(rows, _HEADER_ROWS)):
        cells = [name_key(str(cell)) for cell in row if not is_blank(cell)]
        fit = (sum(not names.isdisjoint(cells) for names in keys), len(cells))
        if keys and fit[0] == len(keys):
            return fit, index
        if fit > best[0]:
            best = (fit, index)
    return best


def _table(source: str, grid: Sequence[Row], wanted: Sequence[Names]) -> Table:
    (found, _), start = _header(grid, wanted)
    header = list(grid[start]) if grid else []
    while header and is_blank(header[-1]):
        header.pop()
    columns = ["" if cell is None else str(cell) for cell in header]
    if found < len(wanted):
        return Table(source, columns, [], [])  # asking for the missing column names the cause
    width = len(header)
    check_cells(source, len(grid), width)
    rows, numbers = [], []
    for number, row in enumerate(grid[start + 1 :], start + 2):
        if len(row) > width and not all(map(is_blank, row[width:])):
            advice = "name every column, and put quotes around text that holds the delimiter"
            raise KshotError(f"{source}, row {number}, column {len(row)}: the header ends at column {width}; {advice}")
        cells = [*row[:width], *[None] * (width - len(row))]
        if cells != header and not all(map(is_blank, cells)):  # files joined end to end repeat the header
            rows.append(cells)
            numbers.append(number)
    return Table(source, columns, rows, numbers)
