"""Finds and reads the table behind a split: a file beside the task file or under the data folder, or the Hub."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kshot.engine.files import bound_hub_timeout
from kshot.errors import KshotError
from kshot.eval.tasks.files import read_text
from kshot.eval.tasks.table import Table
from kshot.eval.tasks.tables import from_arrow, read_table
from kshot.eval.tasks.taskfile import WHOLE, TaskFile
from kshot.eval.tasks.wikitext import articles


class MissingDataError(KshotError):
    """A split's file does not exist."""


def read_source(spec: TaskFile, split: str, data: Path | None) -> Table:
    on_hub = spec.hub and (data is None if spec.folders else not spec.files[split])
    table = _read_hub(spec.hub, split) if on_hub else _join([_read_file(spec, p) for p in _locate(spec, split, data)])
    return _from_native_copa(table) if spec.layout == "copa" and table.find("choice1") else table


def _locate(spec: TaskFile, split: str, data: Path | None) -> list[Path]:
    """The files of the first name or pattern that matches any."""
    patterns = list(spec.files[split])
    if not spec.folders:
        folders = [spec.folder, *([data] if data else [])]
    elif data is None:
        raise MissingDataError(f"{spec.name} needs a data folder; give --data or set KSHOT_DATA")
    elif not data.is_dir():
        raise MissingDataError(f"the data folder {data} does not exist; check --data and KSHOT_DATA")
    else:
        folders = [data / name for name in spec.folders if (data / name).is_dir()] or [data]
        patterns += [f"{split}.jsonl", f"{split}.parquet", f"{split}-*.parquet"]  # as the Hub names them
    for folder in folders:
        for pattern in patterns:
            path = folder / Path(pattern).expanduser()
            if found := [path] if path.is_file() else sorted(filter(Path.is_file, path.parent.glob(path.name or "."))):
                return found
    fix = f"--data should name a folder that holds {spec.folders[0]}/" if spec.folders else "check the path"
    raise MissingDataError(f"{spec.name}: no {' or '.join(patterns) or split + ' file'} in {folders[0]}; {fix}")


def _read_file(spec: TaskFile, path: Path) -> Table:
    if spec.kind == "perplexity" and path.suffix.lower() in (".txt", ".raw", ".md"):
        text = read_text(path)
        documents = articles(text) if spec.layout == "wikitext" else [text]
        rows = [[document] for document in documents]
        return Table(str(path), spec.columns["text"][:1], rows, range(1, len(rows) + 1), max_characters=math.inf)
    return read_table(path, () if spec.layout == "copa" else spec.wanted)


def _join(shards: Sequence[Table]) -> Table:
    first = shards[0]
    if len(shards) == 1:
        return first
    for shard in shards:
        if shard.columns != first.columns:
            raise KshotError(f"{shard.source} and {first.source} have different columns; make them the same")
    rows = [row for shard in shards for row in shard.rows]
    source = f"{first.source} joined with {len(shards) - 1} more"
    return replace(first, source=source, rows=rows, numbers=range(1, len(rows) + 1))


def _read_hub(hub: Sequence[str], split: str) -> Table:
    name = " ".join(hub)
    try:
        import datasets
    except ImportError:
        raise KshotError(f"reading {name} from the Hub needs `pip install 'kshot[hub]'`; or give --data") from None
    bound_hub_timeout()
    try:
        rows = datasets.load_dataset(*hub, split="train" if split == WHOLE else split)
    except Exception as error:  # `datasets` passes on the errors of whichever HTTP client it uses
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise KshotError(
            f"cannot load {name} ({split}) from the Hub: {cause}; check the network, or give --data"
        ) from None
    return from_arrow(f"{name} ({split}) on the Hub", rows.data.table)


def _from_native_copa(table: Table) -> Table:
    """SuperGLUE's columns as one sentence to complete: "The man fell, because" and "he slipped."."""

    def record(premise: str, question: str, label: str, *choices: str) -> dict[str, Any]:
        query = f"{premise.strip().removesuffix('.')}, {'because' if question == 'cause' else 'therefore'}"
        endings = [text[:1].lower() + text[1:] for text in choices]
        return {"query": query, "choices": endings, "gold": label}

    columns = [table.texts(name) for name in ("premise", "question", "label", "choice1", "choice2")]
    return Table.from_records(table.source, zip(table.numbers, map(record, *columns), strict=True))
