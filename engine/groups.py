"""Cuts a call's prompts into groups that are tokenised and run in turn, so that memory does not grow with the call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import TypeVar

import numpy as np

from kshot.engine.results import Progress
from kshot.engine.tokens import ID_BYTES, Text
from kshot.errors import KshotError

GROUP_PROMPTS = 4096
GROUP_BYTES = 8 << 20  # of token ids, roughly: a character of text makes about one

T = TypeVar("T")


def sorted_groups(prompts: Sequence[Text], copies: Sequence[int]) -> list[list[int]]:
    """The prompts' indices, with shared prefixes side by side. Prompt i makes `copies[i]` sequences."""
    keys = [prompt if isinstance(prompt, str) else _sortable(prompt) for prompt in prompts]
    groups: list[list[int]] = []
    size = GROUP_BYTES
    for i in sorted(range(len(keys)), key=keys.__getitem__):
        if size >= GROUP_BYTES or len(groups[-1]) == GROUP_PROMPTS:
            groups.append([])
            size = 0
        groups[-1].append(i)
        size += len(prompts[i]) * copies[i] * (1 if isinstance(prompts[i], str) else ID_BYTES)
    return groups


def _sortable(ids: Text) -> str:
    try:
        return np.asarray(ids, np.int32).reshape(len(ids)).tobytes().decode("latin-1")
    except (TypeError, ValueError, OverflowError) as error:
        raise KshotError(f"a prompt must be a string or a list of token ids, not {ids!r:.40}") from error


def prepared(
    groups: list[list[int]], prepare: Callable[[list[int]], T]
) -> Iterator[tuple[list[int], T, Callable[[], object]]]:
    """Each group, what `prepare` makes of it, and a call that prepares the next one early, while a device is busy.

    A thread would not do: it would hold the interpreter's lock just when kernels should be launched.
    """
    made = lru_cache(1)(lambda i: prepare(groups[i]))
    for i, group in enumerate(groups):
        yield group, made(i), partial(made, min(i + 1, len(groups) - 1))


class Ticker:
    """Turns shares of groups into whole prompts for a progress bar. Work that is done again is not told again."""

    def __init__(self, progress: Progress | None) -> None:
        self._progress, self._told = progress, 0

    def within(self, before: int, size: int) -> Callable[[float], None]:
        """Reports on a group of `size` prompts that has `before` others before it."""

        def report(share: float) -> None:
            if self._progress and (done := before + int(share * size)) > self._told:
                self._progress(done - self._told)
                self._told = done

        return report
