"""Turns texts into an encoder's sequences. Special tokens come only from the frame, never from the texts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from kshot.engine.packing import Item
from kshot.errors import KshotError
from kshot.kernels.plan import Ints

MAX_TOKENS = 512
WINDOW_TOKENS = 384
TEXTS_AT_ONCE = 2048  # the tokeniser's records take far more memory than the ids kept from them

Texts = Sequence[str | Sequence[str]]  # each one text, or a pair


@dataclass(frozen=True, eq=False)
class Window:
    """A question with one stretch of its passage."""

    item: Item
    position: int  # of the stretch in `item.tokens`
    start: int  # the stretch is the passage's tokens `start:stop`
    stop: int


@dataclass(frozen=True, eq=False)
class Reading:
    """One question, with all the windows that cover its passage."""

    windows: list[Window]
    offsets: Ints  # [passage tokens, 2] characters

    def content(self) -> bytes:
        return self.windows[0].item.content()

    def labelled(self, start: int, stop: int) -> list[Item]:
        """The windows, targeting the passage's characters `start:stop`, or their first token if they lack any."""
        first = int(np.searchsorted(self.offsets[:, 1], start, side="right"))
        last = int(np.searchsorted(self.offsets[:, 0], stop)) - 1
        items = []
        for window in self.windows:
            shift = window.position - window.start
            inside = start < stop and window.start <= first <= last < window.stop
            items.append(
                Item(window.item.tokens, window.item.second, (first + shift, last + shift) if inside else (0, 0))
            )
        return items


class Framer:
    """Wraps a transformers tokeniser. Each distinct text is tokenised once a call."""

    def __init__(self, tokenizer: Any, context: int) -> None:
        self.tokenizer, self.context = tokenizer, context
        self.truncated = 0  # texts that `texts` has cut short
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = True
        pair = self._backend.encode("a", "a")
        self._frames = {1: _frame(self._backend.encode("a")), 2: _frame(pair)}
        # BERT counts the tokens from the second text on as segment 1; RoBERTa has one segment.
        self._segmented = any(pair.type_ids) and "token_type_ids" in tokenizer.model_input_names

    def room(self, max_tokens: int | None, parts: int, default: int = MAX_TOKENS) -> int:
        """The tokens left for one text or a pair, in a sequence of `max_tokens`."""
        max_tokens = min(default, self.context) if max_tokens is None else max_tokens
        special = sum(map(len, self._frames[parts]))
        if not special + parts <= max_tokens <= self.context:
            raise KshotError(
                f"max tokens is {max_tokens}: choose from {special + parts} to this model's {self.context}"
            )
        return max_tokens - special

    def ids(self, texts: Sequence[str]) -> list[Ints]:
        """Each text's tokens, with no special ones."""
        found = {text: np.array(encoding.ids, np.int32) for text, encoding in self._encode(texts, offsets=False)}
        return [found[text] for text in texts]

    def frame(self, *parts: Ints) -> Item:
        """The sequence for the tokens of one text or a pair."""
        frame = self._frames[len(parts)]
        pieces = [piece for special, part in zip(frame, parts, strict=False) for piece in (special, part)]
        tokens = np.concatenate([*pieces, frame[-1]])
        if not len(tokens):  # a decoder's empty text
            tokens = np.array([self.tokenizer.eos_token_id], np.int32)
        return Item(tokens, sum(map(len, pieces[:3])) if len(parts) == 2 and self._segmented else 0)

    def position(self, *parts: Ints) -> int:
        """Where, in `frame(*parts)`, the last part begins."""
        return sum(map(len, self._frames[len(parts)][:-1])) + sum(map(len, parts[:-1]))

    def texts(self, texts: Texts, max_tokens: int | None = None) -> list[Item]:
        """Sequences for classification. A text that is too long loses its end; in a pair, the longer loses first."""
        rows = [(text,) if isinstance(text, str) else tuple(text) for text in texts]
        if (sizes := {len(row) for row in rows}) - {1, 2}:
            raise KshotError("a classifier reads one text or a pair: join the other fields into those")
        rooms = {size: self.room(max_tokens, size) for size in sizes}
        ids = iter(self.ids([text for row in rows for text in row]))
        items = []
        for row in rows:
            parts, room = [next(ids) for _ in row], rooms[len(row)]
            if sum(map(len, parts)) > room:
                self.truncated += 1
                parts = _cut(parts, room)
            items.append(self.frame(*parts))
        return items

    def readings(
        self,
        questions: Sequence[str],
        passages: Sequence[str],
        max_tokens: int | None = None,
        stride: int | None = None,
    ) -> list[Reading]:
        """Sliding windows. `stride` is how many tokens neighbours share: by default a third of the window.

        A question is cut to 64 tokens, or to half of the room that the stride leaves if that is less.
        """
        room = self.room(max_tokens, 2, WINDOW_TOKENS)
        window = room + sum(map(len, self._frames[2]))
        stride = min(window // 3, room - 2) if stride is None else stride
        if not 0 <= stride <= room - 2:
            raise KshotError(
                f"a stride of {stride} tokens does not let a window of {window} advance: "
                f"choose a stride from 0 to {room - 2}, or raise max tokens"
            )
        found = {
            text: (np.array(encoding.ids, np.int32), np.array(encoding.offsets, np.int32).reshape(-1, 2))
            for text, encoding in self._encode(passages, offsets=True)
        }
        readings = []
        for question, passage in zip(self.ids([text.strip() for text in questions]), passages, strict=True):
            question = question[: min(64, (room - stride) // 2)]
            (ids, offsets), size = found[passage], room - len(question)
            windows = [
                Window(self.frame(question, part), self.position(question, part), start, start + len(part))
                for start in range(0, max(1, len(ids) - stride), size - stride)
                for part in [ids[start : start + size]]
            ]
            readings.append(Reading(windows, offsets))
        return readings

    def _encode(self, texts: Sequence[str], offsets: bool) -> Iterator[tuple[str, Any]]:
        encode = self._backend.encode_batch if offsets else self._backend.encode_batch_fast
        distinct = list(dict.fromkeys(texts))
        for start in range(0, len(distinct), TEXTS_AT_ONCE):
            chunk = distinct[start : start + TEXTS_AT_ONCE]
            yield from zip(chunk, encode(chunk, add_special_tokens=False), strict=True)


def _frame(probe: Any) -> list[Ints]:
    """The special tokens before, between and after the texts of an encoding."""
    frame: list[list[int]] = [[]]
    for text, run in groupby(zip(probe.sequence_ids, probe.ids, strict=True), key=lambda token: token[0]):
        if text is None:
            frame[-1] += [token for _, token in run]
        else:
            frame.append([])
    return [np.array(tokens, np.int32) for tokens in frame]


def _cut(parts: list[Ints], room: int) -> list[Ints]:
    if len(parts) == 1:
        return [parts[0][:room]]
    shorter = int(len(parts[0]) > len(parts[1]))
    kept = min(len(parts[shorter]), room // 2)
    return [part[: kept if i == shorter else room - kept] for i, part in enumerate(parts)]
