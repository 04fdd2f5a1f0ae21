"""Tables for spreadsheets, in which text stays text."""

import re
from pathlib import Path

import pandas as pd

from kshot.atomic import replacing

# A spreadsheet reads a field that starts so as a formula; it skips leading white space first.
FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def as_text(value: object) -> object:
    """Put an apostrophe before a string that a spreadsheet would run."""
    if isinstance(value, str) and FORMULA.match(value) and not NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def _field(value: object) -> object:
    """A model can generate NUL, which spreadsheets drop."""
    return as_text(value.replace("\0", "\ufffd") if isinstance(value, str) else value)


def csv_text(frame: pd.DataFrame, separator: str = ",", header: bool = True) -> str:
    safe = frame.astype(object).map(_field).rename(columns=_field)
    # With CRLF as the line end, the writer quotes a field that holds either character.
    return safe.to_csv(sep=separator, header=header, index=False, lineterminator="\r\n")


def write_csv(frame: pd.DataFrame, path: Path, separator: str = ",") -> None:
    """Write `frame` whole or not at all, with the byte-order mark by which Excel knows UTF-8."""
    with replacing(path) as partial:
        partial.write_bytes(csv_text(frame, separator).encode("utf-8-sig"))
