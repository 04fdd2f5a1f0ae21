"""Opens a user's text, JSON and YAML files, within limits and with errors that name the place."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from kshot.errors import KshotError
from kshot.eval.tasks.limits import MAX_DATA_BYTES, MAX_TASK_FILE_BYTES

_NOT_SPACE = re.compile(r"\S")


def check_file(path: Path, max_bytes: int = MAX_DATA_BYTES) -> None:
    if not path.is_file():
        raise KshotError(f"{path} is not a file; check the path")
    if path.stat().st_size > max_bytes:
        raise KshotError(f"{path} is larger than the limit of {max_bytes:,} bytes; use a smaller file")


def read_text(path: Path, max_bytes: int = MAX_DATA_BYTES) -> str:
    """UTF-8 text without a byte-order mark, every line ending made "\\n"."""
    check_file(path, max_bytes)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise KshotError(f'{path}, line {line}: not UTF-8; save it as UTF-8 (in Excel, "CSV UTF-8")') from None
    except OSError as error:
        raise KshotError(f"{path} cannot be read: {error.strerror}") from None


def read_json_values(path: Path) -> Iterator[tuple[int, Any]]:
    """(line, value) for each top-level value: one in a JSON file, many in JSON Lines."""
    text, decoder = read_text(path), json.JSONDecoder()
    line, start, end = 1, 0, 0
    while following := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, following.start())
        start = following.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            place = f"{path}, line {error.lineno}, column {error.colno}"
            raise KshotError(f"{place}: {error.msg}; JSON allows no comments, fences or trailing commas") from None
        except (RecursionError, ValueError):
            raise KshotError(f"{path}, line {line}: a value is too long or too deeply nested to be data") from None
        yield line, value


def read_yaml(path: Path) -> Any:
    """Dicts, lists and strings only, so `no` and `1.0` stay as typed and no tag builds an object."""
    text = read_text(path, MAX_TASK_FILE_BYTES)
    try:
        root = yaml.compose(text, Loader=yaml.BaseLoader)
        return None if root is None else _YamlReader(path).value(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = "indent with spaces, and put quotes around text that holds {, : or #"
        raise KshotError(f"{path}, line {line}: not YAML ({error.problem}); {advice}") from None
    except yaml.YAMLError as error:
        raise KshotError(f"{path}: not YAML ({str(error).splitlines()[0]})") from None
    except RecursionError:
        raise KshotError(f"{path}: nested too deeply, or an alias contains itself; flatten it") from None


class _YamlReader:
    """Writes aliases out against a budget, since a few lines of them can stand for gigabytes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._budget = MAX_TASK_FILE_BYTES

    def value(self, node: yaml.Node) -> Any:
        self._budget -= 1 + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
        if self._budget < 0:
            raise KshotError(f"{self._path}: its aliases expand past {MAX_TASK_FILE_BYTES:,} bytes; use fewer")
        if node.tag.removeprefix("tag:yaml.org,2002:") not in ("str", "seq", "map"):
            raise self._error(node, f"the tag {node.tag} is not allowed, as this file runs no code; remove it")
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item) for item in node.value]
        return self._mapping(node) if isinstance(node, yaml.MappingNode) else node.value

    def _mapping(self, node: yaml.Node) -> dict[str, Any]:
        mapping = {}
        for key_node, value_node in node.value:
            key = self.value(key_node)
            if not isinstance(key, str):
                raise self._error(key_node, "a key must be text; put quotes around it")
            if key in mapping:
                raise self._error(key_node, f"{key!r} is given twice; keep one")
            mapping[key] = self.value(value_node)
        return mapping

    def _error(self, node: yaml.Node, problem: str) -> KshotError:
        return KshotError(f"{self._path}, line {node.start_mark.line + 1}: {problem}")
