"""Fills `{field}` and `{field|filter}` in a template. One pass and no evaluation, so data always stays text."""

import re
from collections.abc import Callable, Collection, Mapping

from kshot.errors import KshotError
from kshot.eval.tasks.wikitext import detokenize

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}|]*)(?:\|([^{}]*))?\}")
_FILTERS: dict[str, Callable[[str], str]] = {
    "strip": str.strip,
    "raw": str,
    "period": lambda text: text.strip().removesuffix(".") + ".",
    "detokenize": detokenize,
}


def fill(pattern: str, fields: Mapping[str, str]) -> str:
    """The pattern with its placeholders replaced. `{{` and `}}` are literal braces."""

    def value(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0][0]
        return _FILTERS[match[2] or "strip"](fields[match[1]])

    return _PLACEHOLDER.sub(value, pattern)


def fields_used(pattern: str, known: Collection[str]) -> set[str]:
    """The fields that a pattern shows. Refuses unknown fields and filters."""
    used = set()
    for match in _PLACEHOLDER.finditer(pattern):
        if match[1] is None:
            continue
        if match[1] not in known:
            raise KshotError(f"{match[0]!r} names no field; use {', '.join(known)}, or double a literal brace")
        if match[2] and match[2] not in _FILTERS:
            raise KshotError(f"{match[0]!r} names no filter; use one of {', '.join(_FILTERS)}")
        used.add(match[1])
    return used
