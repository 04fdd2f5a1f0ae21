"""Writes a user's table back with new columns beside it, in a form where their text stays text."""

from collections.abc import Callable
from pathlib import Path

import pandas as pd

from kshot.atomic import replacing
from kshot.errors import KshotError
from kshot.eval.report.spreadsheet import write_csv

LONGEST_CELL = 32_767  # characters in a workbook; openpyxl cuts longer text in silence


def beside(table: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    """Both tables' columns. A new name that the user's table has already gets the prefix `predicted_`."""
    taken, names = {str(name).casefold() for name in table.columns}, []
    for name in new.columns:
        while name in taken:
            name = f"predicted_{name}"
        names.append(name)
    return pd.concat([table, new.set_axis(names, axis=1)], axis=1)


def writer(path: Path) -> Callable[[pd.DataFrame], None]:
    """The function that writes a table there. An unknown format is refused now, before there is work to lose."""
    write = _WRITERS.get(path.suffix.lower())
    if write is None:
        raise KshotError(f"cannot write a table as {path.name}; end the name with {', '.join(_WRITERS)}")

    def write_whole(frame: pd.DataFrame) -> None:
        with replacing(path) as partial:
            try:
                write(frame, partial)
            except (ValueError, TypeError) as error:
                raise KshotError(
                    f"{path.suffix} cannot hold this table ({error.args[0]}); write .csv instead"
                ) from error

    return write_whole


def _write_workbook(frame: pd.DataFrame, path: Path) -> None:
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    texts = [value for value in [*frame.columns, *frame.to_numpy().ravel()] if isinstance(value, str)]
    if any(len(text) > LONGEST_CELL or ILLEGAL_CHARACTERS_RE.search(text) for text in texts):
        raise ValueError(f"a text has a control character, or more than {LONGEST_CELL:,} characters")
    with pd.ExcelWriter(path, engine="openpyxl") as workbook:
        frame.to_excel(workbook, index=False)
        for row in workbook.book.active.iter_rows():
            for cell in row:
                if isinstance(cell.value, str):
                    cell.data_type = "s"  # openpyxl takes "=…" for a formula


_WRITERS: dict[str, Callable[[pd.DataFrame, Path], object]] = {
    ".csv": write_csv,
    ".tsv": lambda frame, path: write_csv(frame, path, "\t"),
    ".json": lambda frame, path: frame.to_json(path, orient="records", force_ascii=False, double_precision=15),
    ".jsonl": lambda frame, path: frame.to_json(
        path, orient="records", force_ascii=False, double_precision=15, lines=True
    ),
    ".parquet": lambda frame, path: frame.to_parquet(path, index=False),
    ".xlsx": _write_workbook,
}
