"""Restricts decoding to a span of a passage that begins and ends at word boundaries."""

from __future__ import annotations

from dataclasses import dataclass, replace

from kshot.engine.tokens import Tokens

UNSPACED = "\u2e80"  # from here on, scripts are written without spaces, so any character may bound a span


@dataclass(frozen=True)
class Span:
    """The places in a passage that match the tokens decoded so far."""

    passage: str  # after a space, as an answer follows its prompt
    ids: list[int]
    offsets: list[list[int]]
    boundaries: list[bool]  # [token + 1]: a span may begin before this token, or end there
    starts: list[int]
    length: int = 0

    @classmethod
    def over(cls, passage: str, tokens: Tokens) -> Span:
        passage = " " + passage
        ids, array = tokens.with_offsets(passage)
        offsets = array.tolist()
        boundaries = [True] * (len(ids) + 1)
        for i in range(1, len(ids)):
            end, begin = offsets[i - 1][1], offsets[i][0]
            meeting = passage[begin - 1 : begin + 1]
            boundaries[i] = begin >= end and not (meeting.isalnum() and max(meeting) < UNSPACED)
        starts = [i for i, (begin, end) in enumerate(offsets) if boundaries[i] and passage[begin:end].strip()]
        return cls(passage, ids, offsets, boundaries, starts)

    def allowed(self, stops: list[int]) -> list[int]:
        """The tokens that may come next."""
        ends = [start + self.length for start in self.starts]
        following = {self.ids[end] for end in ends if end < len(self.ids)}.difference(stops)
        may_stop = not following or (self.length and any(self.boundaries[end] for end in ends))
        return sorted(following) + stops if may_stop else sorted(following)

    def followed_by(self, token: int) -> Span:
        starts = [start for start in self.starts if self.ids[start + self.length :][:1] == [token]]
        return replace(self, starts=starts, length=self.length + 1)

    def text(self) -> str:
        if not self.length:
            return ""
        start = self.starts[0]
        return self.passage[self.offsets[start][0] : self.offsets[start + self.length - 1][1]].strip()
