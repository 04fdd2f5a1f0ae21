"""verdicts.csv, on which a person marks the errors that the rules found. It is only ever appended to."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from kshot.atomic import replacing
from kshot.eval.report.formats import clipped
from kshot.eval.report.spreadsheet import csv_text

logger = logging.getLogger(__name__)

COLUMNS = ["key", "verdict", "note", "data", "system", "kind", "example", "gold", "predicted", "confidence", "text"]
LONGEST = 10_000  # characters in a field; a spreadsheet's cell holds 32,767
EMPTY = ("\ufeff" + ",".join(COLUMNS) + "\r\n").encode()


@dataclass(frozen=True)
class Verdicts:
    marks: dict[str, dict[str, str]] = field(default_factory=dict)  # by key: `verdict` and `note`
    tally: dict[tuple[str, str], int] = field(default_factory=dict)  # by kind and verdict
    problem: str = ""


def sync_verdicts(path: Path, examples: Sequence[dict[str, Any]]) -> Verdicts:
    """Read the marks, and add the examples that the sheet lacks. Every byte already there stays."""
    content = path.read_bytes() if path.exists() else EMPTY
    try:
        separator, header, rows = _parse(content.decode("utf-8-sig"))
    except (ValueError, csv.Error) as error:
        problem = f"{path.name} was left as it is, and not read ({error}); save it as CSV UTF-8, with its header row"
        logger.warning(problem)
        return Verdicts(problem=problem)
    current, listed = {example["key"]: example for example in examples}, {row.get("key") for row in rows}
    if new := [_clip(example) for key, example in current.items() if key not in listed]:
        added = csv_text(pd.DataFrame(new).reindex(columns=header), separator, header=False)
        with replacing(path) as partial:
            partial.write_bytes(content + (b"" if content.endswith(b"\n") else b"\r\n") + added.encode())
    marks = {
        row["key"]: {"verdict": row.get("verdict", "").strip().lower(), "note": row.get("note", "").strip()}
        for row in rows
        if row.get("key") in current and (row.get("verdict") or row.get("note"))
    }
    tally = Counter((current[key]["kind"], mark["verdict"]) for key, mark in marks.items() if mark["verdict"])
    return Verdicts(marks, dict(sorted(tally.items())))


def _parse(text: str) -> tuple[str, list[str], list[dict[str, str]]]:
    """Spreadsheets save with their locale's separator, which the header shows."""
    separator = found[0] if (found := re.search(r"[,;\t]", text)) else ","
    header, *lines = [*csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=True)] or [[]]
    header = [name.strip().lower() for name in header]
    if not {"key", "verdict"} <= set(header):
        raise ValueError("it has no key or verdict column")
    return separator, header, [dict(zip(header, line, strict=False)) for line in lines]


def _clip(example: dict[str, Any]) -> dict[str, Any]:
    return {name: clipped(value, LONGEST) if isinstance(value, str) else value for name, value in example.items()}
