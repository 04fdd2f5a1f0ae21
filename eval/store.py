"""The run folder: results.json, and one Parquet file of rows for each cell (docs/run-format.md)."""

import copy
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from kshot.atomic import WriteError, replacing
from kshot.errors import KshotError

FORMAT = 1
IDENTITY = ("task", "split", "model", "method", "template", "shots", "seed", "settings")

Record = dict[str, Any]


class Run:
    """A run folder. A cell is finished once results.json lists it, and its files are whole before that.

    `cells` holds one record for each cell. A record whose inputs have since changed moves to `superseded`, with its
    files kept, and comes back if the old inputs do.
    """

    def __init__(self, path: str | os.PathLike[str], create: bool = False) -> None:
        self.path = Path(path)
        self._file = self.path / "results.json"
        if not create and not self._file.is_file():
            raise KshotError(f"{self.path} has no results.json; name the folder that a run wrote (its --out)")
        self._results: Record = {"format": FORMAT, "environment": {}, "cells": []}
        self._stored: bytes | None = None
        self.refresh()

    @classmethod
    def for_writing(cls, out: str | os.PathLike[str] | None, name: str) -> "Run":
        """The run in `out`, or else in runs/NAME. It is made if it is not there."""
        return cls(Path(out).expanduser() if out else Path("runs", Path(name).name), create=True)

    @property
    def cells(self) -> list[Record]:
        return self._results["cells"]

    @property
    def superseded(self) -> list[Record]:
        return self._results.get("superseded", [])

    @property
    def environment(self) -> Record:
        """Versions and hardware of the command that last added a cell."""
        return self._results["environment"]

    @property
    def study(self) -> Record:
        """The study last run here: `name`, `shots`, `left_out` (sentences) and `failed` (cells and their errors)."""
        return self._results.get("study", {})

    def refresh(self) -> None:
        """Read results.json again, as another process may have added to it."""
        if self._file.exists() and (stored := self._file.read_bytes()) != self._stored:
            self._results, self._stored = _parse(stored, self._file), stored

    def rows(self, cell: Record, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """The cell's predictions, one row for each example: all columns, or those of `columns` that it has."""
        return self.table("cells", cell["id"], columns)

    def prompts(self, cell: Record) -> pd.DataFrame:
        """The exact prompts of a prompted cell: columns `id` (the example's) and `prompt`."""
        if not cell.get("prompts"):
            raise KshotError(f"method {cell['method']} has no prompts; ask for those of a prompted cell")
        table = self.table("prompts", cell["prompts"])
        return pd.DataFrame({"id": table["id"], "prompt": table["prefix"].astype(str) + table["query"]})

    def frame(self, cells: Sequence[Record] | None = None) -> pd.DataFrame:
        """One row for each cell, with its settings, metrics and cost as columns."""
        rows = [
            {name: cell[name] for name in IDENTITY[:-1]}
            | cell["settings"]
            | {"n": cell["n"]}
            | {name: value for name, value in cell["metrics"].items() if not isinstance(value, dict | list)}
            | {name: cell["cost"].get(name) for name in ("seconds", "examples_per_second")}
            | {"id": cell["id"]}
            for cell in (self.cells if cells is None else cells)
        ]
        frame = pd.DataFrame(rows).astype({"shots": "Int64", "seed": "Int64"} if rows else {})
        frame.attrs["run"] = str(self.path)
        return frame

    def only(self, cells: Sequence[Record]) -> "Run":
        """A view of the run that has just these cells, for analysis."""
        view = copy.copy(self)
        view._results = self._results | {"cells": list(cells)}
        return view

    def table(self, folder: str, key: str, columns: Sequence[str] | None = None) -> pd.DataFrame:
        file = self.file(folder, key, ".parquet")
        try:
            with pq.ParquetFile(file) as source:
                present = columns and [name for name in columns if name in source.schema_arrow.names]
                return source.read(present).to_pandas()
        except (OSError, pa.ArrowException) as error:
            raise KshotError(f"{file} is missing or damaged; delete it and run the command that made it") from error

    def write_table(self, folder: str, key: str, table: pd.DataFrame) -> None:
        with replacing(self.file(folder, key, ".parquet")) as partial:
            table.to_parquet(partial, index=False, compression="zstd")

    def file(self, folder: str, key: str, suffix: str = "") -> Path:
        """The path of a content key. Keys are read from results.json, so they must not lead out of the folder."""
        if not re.fullmatch(r"[\w-]+", str(key)):
            raise KshotError(f"{self._file} is damaged: {key!r} is not a key; restore it, or choose another --out")
        return self.path / folder / f"{key}{suffix}"

    def finished(self, key: str) -> list[Record]:
        """The cells, current or superseded, that the pass with this key made. Empty unless all their rows are there."""
        cells = [cell for cell in [*self.superseded, *self.cells] if cell.get("pass") == key]
        return cells if all(self.file("cells", cell["id"], ".parquet").is_file() for cell in cells) else []

    def add(self, cells: Sequence[Record], environment: Record | None = None) -> None:
        """List cells whose files are written, and set aside those that they make stale."""
        keys = {cell["id"] for cell in cells}
        with self._editing() as results:
            current: list[Record] = []
            stale = [old for old in self.superseded if old["id"] not in keys]
            for old in self.cells:
                if old["id"] not in keys:
                    (stale if any(_supersedes(cell, old) for cell in cells) else current).append(old)
            results.update(cells=[*current, *cells], superseded=stale, environment=environment or self.environment)

    def note_study(self, study: Record) -> None:
        with self._editing() as results:
            results["study"] = study

    @contextmanager
    def lock(self, key: str) -> Iterator[None]:
        """Keep other processes out of one piece of work. The system frees the lock of a process that dies."""
        lock = FileLock(self.file(".locks", key))
        try:
            lock.acquire()
        except OSError as error:
            raise WriteError(f"cannot write in {self.path}: {error.strerror}; choose another --out") from error
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def _editing(self) -> Iterator[Record]:
        with self.lock("results"):
            self.refresh()
            results = dict(self._results)
            yield results
            stored = json.dumps(results, allow_nan=False).encode()
            with replacing(self._file) as partial:
                partial.write_bytes(stored)
            self._results, self._stored = results, stored


def _supersedes(new: Record, old: Record) -> bool:
    """Whether `old` is the same cell, or was made from another version of an input that both name."""
    if all(new[name] == old[name] for name in IDENTITY):
        return True
    before = old.get("inputs", {})
    return any(before.get(name, digest) != digest for name, digest in new.get("inputs", {}).items())


def _parse(stored: bytes, file: Path) -> Record:
    damaged = KshotError(f"{file} is damaged or is not kshot's; restore it, or choose another --out to start afresh")
    try:
        results = json.loads(stored)
    except (ValueError, RecursionError) as error:
        raise damaged from error
    if not isinstance(results, dict) or not isinstance(results.get("format"), int):
        raise damaged
    if results["format"] > FORMAT:
        raise KshotError(f"{file} has format {results['format']}, and this kshot reads up to {FORMAT}; upgrade kshot")
    lists = [results.get("cells"), results.get("superseded", [])]
    whole = all(isinstance(cells, list) and all(map(_is_record, cells)) for cells in lists)
    if not whole or not isinstance(results.get("environment"), dict):
        raise damaged
    return results


def _is_record(cell: Any) -> bool:
    keys = isinstance(cell, dict) and cell.keys() >= {*IDENTITY, "id", "kind", "n", "metrics", "cost"}
    return keys and all(isinstance(cell[name], dict) for name in ("settings", "metrics", "cost"))
