"""Checks the shape of a YAML document, and says where it is wrong."""

import difflib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from kshot.errors import KshotError
from kshot.eval.tasks.table import listed


@dataclass(frozen=True)
class Section:
    """A mapping in a file read by `read_yaml`."""

    values: dict[str, Any]
    where: str

    @classmethod
    def of(cls, values: Any, where: str, known: Collection[str] | None = None) -> "Section":
        """Refuses anything but a mapping and, if `known` is given, any other key."""
        if not isinstance(values, dict):
            raise KshotError(f"{where}: expected `key: value` lines, found {listed([values])}")
        for key in values:
            if known is not None and key not in known:
                near = difflib.get_close_matches(key.lower(), known, 1)
                advice = f"did you mean {near[0]!r}?" if near else f"use {', '.join(known)}"
                raise KshotError(f"{where}: unknown key {listed([key])}; {advice}")
        return cls(values, where)

    def section(self, key: str, known: Collection[str] | None = None) -> "Section":
        return Section.of(self.values.get(key) or {}, f"{self.where}, {key}", known)

    def text(self, key: str, default: str | None = None) -> str:
        value = self.values.get(key, default)
        if value is None:
            raise self.error(key, "missing; add it")
        if not isinstance(value, str):
            raise self.error(key, f"expected text, found {listed([value])}; put quotes around it")
        return value

    def texts(self, key: str) -> tuple[str, ...]:
        """A list of texts; one may be given bare."""
        value = self.values.get(key) or []
        values = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) and item for item in values):
            raise self.error(key, f"expected text or a list of texts, found {listed([value])}")
        return tuple(values)

    def choice(self, key: str, options: Collection[str], default: str) -> str:
        value = self.text(key, default).strip().lower()
        if value not in (*options, default):
            raise self.error(key, f"{listed([value])} is unknown; use {', '.join(options)}")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        value = self.text(key, None if default is None else str(default))
        if not (value.isdecimal() and len(value) < 16 and int(value) > 0):
            raise self.error(key, f"expected a whole number above 0, found {listed([value])}")
        return int(value)

    def error(self, key: str, problem: str) -> KshotError:
        return KshotError(f"{self.where}, {key}: {problem}")
