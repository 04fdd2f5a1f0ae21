"""Writing a file so that it is whole or absent, whenever the process dies or the disk fills."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kshot.errors import KshotError


class WriteError(KshotError):
    """Results cannot be stored, so there is no point in computing more of them."""


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a temporary path to write; on success it takes the place of `path` in one step."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        cause = error.strerror or error
        raise WriteError(f"cannot write {path}: {cause}; free space or choose another --out, and run again") from error
