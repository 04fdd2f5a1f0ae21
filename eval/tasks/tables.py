"""Reads a file of any supported format into a Table."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kshot.errors import KshotError
from kshot.eval.tasks.files import check_file, read_json_values
from kshot.eval.tasks.grids import read_delimited, read_workbook
from kshot.eval.tasks.limits import MAX_DATA_BYTES
from kshot.eval.tasks.table import Names, Table, check_cells


def read_table(path: str | os.PathLike[str], wanted: Sequence[Names] = ()) -> Table:
    """CSV, TSV, JSON, JSON Lines, Parquet or xlsx. The `wanted` columns must exist, and show where the header is."""
    path = Path(path)
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise KshotError(f"{path} is not a table that kshot reads; save it as {', '.join(_READERS)}")
    table = reader(path, wanted)
    for names in wanted:
        table.require(names)
    return table


def _read_json(path: Path, wanted: Sequence[Names]) -> Table:
    """JSON Lines, or one value that holds the records, whatever the file's extension."""
    values = list(read_json_values(path))
    if len(values) == 1 and (records := _records(path, values[0][1], wanted)) is not None:
        values = list(enumerate(records, 1))
    return Table.from_records(str(path), values)


def _records(path: Path, value: Any, wanted: Sequence[Names]) -> list[Any] | None:
    """The records inside a JSON document, or None if it is itself one record."""
    if isinstance(value, list):
        if value and isinstance(value[0], dict) and "paragraphs" in value[0]:
            return _squad_records(path, value)
        return value
    if not isinstance(value, dict) or not value:
        return None
    members = list(value.values())
    if all(isinstance(member, dict) for member in members):  # pandas: {column: {row: …}} or {row: {column: …}}
        if not _has_columns(value, wanted):
            return members
        rows = dict.fromkeys(row for column in members for row in column)
        return [{name: column.get(row) for name, column in value.items()} for row in rows]
    if wanted and _has_columns(value, wanted):
        if all(isinstance(member, list) and len(member) == len(members[0]) for member in members):
            return [dict(zip(value, row, strict=True)) for row in zip(*members, strict=True)]
        return None
    lists = [member for member in members if isinstance(member, list) and member and isinstance(member[0], dict)]
    return _records(path, lists[0], wanted) if len(lists) == 1 else None


def _has_columns(record: dict[str, Any], wanted: Sequence[Names]) -> bool:
    header = Table("", list(record), [], [])
    return all(header.find(names) is not None for names in wanted)


def _squad_records(path: Path, articles: list[Any]) -> list[dict[str, Any]]:
    """SQuAD's official nesting, flattened to a record a question."""

    def questions(article: Any) -> Iterator[dict[str, Any]]:
        for paragraph in article["paragraphs"]:
            for question in paragraph["qas"]:
                yield {"title": article.get("title", ""), "context": paragraph["context"], **question}

    records: list[dict[str, Any]] = []
    for number, article in enumerate(articles, 1):
        try:
            records.extend(questions(article))
        except (KeyError, TypeError):
            layout = '"paragraphs", each with a "context" and a list "qas"'
            raise KshotError(f"{path}, article {number}: not SQuAD's layout, which has {layout}") from None
    return records


def _read_parquet(path: Path, wanted: Sequence[Names]) -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    check_file(path)
    try:
        with pq.ParquetFile(path) as file:
            unpacked = sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups))
            if unpacked > MAX_DATA_BYTES:
                raise KshotError(f"{path} unpacks past the limit of {MAX_DATA_BYTES:,} bytes; use a smaller file")
            check_cells(str(path), file.metadata.num_rows, len(file.schema_arrow))
            data = file.read()
    except (pa.ArrowException, OSError) as error:
        raise KshotError(f"{path} is not readable Parquet ({type(error).__name__}); write it again") from None
    return from_arrow(str(path), data)


def from_arrow(source: str, data: Any) -> Table:
    """An Arrow table, with the names of its integer labels where the `datasets` library recorded them."""
    features = json.loads((data.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    names = {name: kind["names"] for name, kind in features.items() if isinstance(kind, dict) and "names" in kind}
    return replace(Table.from_records(source, enumerate(data.to_pylist(), 1)), class_names=names)


_READERS = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".txt": read_delimited,
    ".json": _read_json,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".parquet": _read_parquet,
    ".xlsx": read_workbook,
}
