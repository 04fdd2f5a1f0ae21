"""Cuts a call's prompts into groups that are tokenised and run in turn, so that memory does not grow with the call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, pairwise

import torch

from kshot.engine.results import Progress
from kshot.engine.tokens import Prompt

GROUP_PROMPTS = 4096
GROUP_BYTES = 8 << 20  # of token ids, roughly: a character of text makes about one


def sorted_groups(prompts: Sequence[Prompt], copies: Sequence[int]) -> list[list[int]]:
    """The prompts' indices, with shared prefixes side by side. Prompt i makes `copies[i]` sequences."""
    groups: list[list[int]] = []
    size = GROUP_BYTES
    for kind in (str, bytes):
        for i in sorted((i for i, each in enumerate(prompts) if isinstance(each, kind)), key=prompts.__getitem__):
            if size >= GROUP_BYTES or len(groups[-1]) == GROUP_PROMPTS:
                groups.append([])
                size = 0
            groups[-1].append(i)
            size += len(prompts[i]) * copies[i]
    return groups


def one_behind[T](queued: Iterable[T], device: torch.device) -> Iterable[T]:
    """On a GPU, holds each item back until the next is queued, so that the card has work while the host reads it.

    A thread would not do: it would hold the interpreter's lock just when kernels should be launched.
    """
    return queued if device.type == "cpu" else (item for item, _ in pairwise(chain(queued, [None])))  # type: ignore[misc]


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
