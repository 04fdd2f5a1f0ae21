"""Rows and columns from any source, with the place of each cell for error messages."""

import math
import re
import reprlib
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kshot.errors import KshotError
from kshot.eval.tasks.limits import MAX_CELLS, MAX_FIELD_CHARACTERS

if TYPE_CHECKING:
    import pandas as pd

Names = str | Sequence[str]  # a column's name, or its possible names in order of preference
_SURROGATE = re.compile("[\ud800-\udfff]")


def folded(text: str) -> str:
    """Text without differences of letter case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def name_key(name: str) -> str:
    """What two spellings of one column or label share: "Card Arrival" is "card_arrival"."""
    return folded(name.replace("_", " ")) or name


def alternatives(names: Names) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def listed(names: Sequence[object], most: int = 12) -> str:
    """Values for a one-line message."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(reprlib.repr, names[:most])) + rest


def check_cells(source: str, rows: int, columns: int) -> None:
    if rows * columns > MAX_CELLS:
        raise KshotError(f"{source} has {rows:,} rows of {columns:,} columns, over {MAX_CELLS:,} cells; drop some")


@dataclass(frozen=True)
class Table:
    """Cells as the source has them. Blank rows are gone, and every row is as wide as the header."""

    source: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]] = field(repr=False)
    numbers: Sequence[int] = field(repr=False)  # each row's number as its editor shows it
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the Hub's names for integer labels
    max_characters: float = MAX_FIELD_CHARACTERS

    @classmethod
    def from_records(cls, source: str, records: Iterable[tuple[int, Any]]) -> "Table":
        """From (row number, dict) pairs. A key that a record lacks is an empty cell."""
        kept = []
        for number, record in records:
            if not isinstance(record, dict):
                raise KshotError(f'{source}, row {number}: expected an object such as {{"text": …, "label": …}}')
            if not all(map(is_blank, record.values())):
                kept.append((number, record))
        columns = list(dict.fromkeys(key for _, record in kept for key in record))
        check_cells(source, len(kept), len(columns))
        rows = [[record.get(key) for key in columns] for _, record in kept]
        return cls(source, columns, rows, [number for number, _ in kept])

    def find(self, names: Names) -> str | None:
        """The header's spelling of the first name that it has."""
        for name in alternatives(names):
            if matches := self._matches(name):
                return name if name in self.columns else self.columns[matches[0]]
        return None

    def require(self, names: Names) -> str:
        if (name := self.find(names)) is None:
            wanted = " or ".join(map(repr, alternatives(names)))
            found = f"its columns are {listed(self.columns)}" if self.columns else "it is empty"
            raise KshotError(f"{self.source} has no column {wanted}; {found}")
        return name

    def column(self, names: Names) -> list[Any]:
        """A column's values. Records that spell one key in several ways give one column."""
        name = self.require(names)
        matches = self._matches(name)
        if len(matches) > 1:
            filled = [[row[index] for index in matches if not is_blank(row[index])] for row in self.rows]
            if all(len(values) <= 1 for values in filled):
                return [values[0] if values else None for values in filled]
            if self.columns.count(name) > 1 or name not in alternatives(names):
                raise KshotError(f"{self.source} has {len(matches)} columns named {name!r}; rename all but one")
        index = self.columns.index(name)
        return [row[index] for row in self.rows]

    def texts(self, names: Names) -> list[str]:
        name = self.require(names)
        return [self.text(value, row, name) for row, value in enumerate(self.column(names))]

    def text(self, value: Any, row: int, column: str) -> str:
        """One value as text: "" if there is none, and 1.0 as "1"."""
        if isinstance(value, str):
            if len(value) > self.max_characters:
                raise KshotError(f"{self.where(row, column)}: over {self.max_characters:,} characters; shorten it")
            if not value.isascii() and _SURROGATE.search(value):
                raise KshotError(f"{self.where(row, column)}: half of a \\u escape pair; complete or remove it")
            return value
        if isinstance(value, list | dict | bytes):
            raise KshotError(f"{self.where(row, column)}: expected text, found {reprlib.repr(value)}")
        if is_blank(value):
            return ""
        return str(int(value) if isinstance(value, float) and value.is_integer() else value)

    def where(self, row: int, column: str) -> str:
        return f"{self.source}, row {self.numbers[row]}, column {column!r}"

    def frame(self) -> "pd.DataFrame":
        """Every column with its values untouched: "007" and "NA" stay text."""
        import pandas as pd

        return pd.DataFrame(list(self.rows), columns=list(self.columns), dtype=object)

    def _matches(self, name: str) -> list[int]:
        return [index for index, column in enumerate(self.columns) if name_key(column) == name_key(name)]
