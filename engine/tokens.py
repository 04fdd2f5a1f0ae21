"""Text to token ids. The ids are those of each whole string, yet text that strings share is tokenised once.

A sequence of ids is kept as `bytes` (int32), which sort, hash and join at C speed.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kshot.errors import KshotError

ID_BYTES = 4
BATCH = 1024  # texts; the tokeniser's own results take a hundred bytes a token
SHORTEST_SHARED = 48  # characters; a shorter prefix costs less to tokenise again than to cut off
Text = str | Sequence[int] | NDArray[np.integer]
Prompt = str | bytes  # a `Text` whose ids, if it is ids, are checked and packed
# A context, and the continuation to score. A plain tuple, because the garbage collector stops tracking those.
Request = tuple[bytes, bytes]

# Pairs that meet at a space that follows something else. Most tokenisers never join across such a space.
PROBES = [
    (left, right)
    for left in ("word", "A b.", "x:\n\ny!", "it's", "12", "é’", "語")
    for right in (" next", "  two", " \n", " 34", " 's", " .", " ", " 語")
]


class Ending(NamedTuple):
    """Makes a request of a prompt's ids: their last `dropped` bytes give way to `added`, and `continuation` follows."""

    dropped: int
    added: bytes
    continuation: bytes


def pack_ids(ids: Sequence[int] | NDArray[np.integer]) -> bytes:
    return np.asarray(ids, np.int32).tobytes()


def unpack_ids(ids: bytes) -> NDArray[np.int32]:
    return np.frombuffer(ids, np.int32)


def scored_tokens(requests: Sequence[Request]) -> NDArray[np.intp]:
    """How many tokens each continuation has."""
    return np.array([len(continuation) for _, continuation in requests], np.intp) // ID_BYTES


def read_tokens(requests: Sequence[Request]) -> list[int]:
    """How many tokens the model reads for each request: all but the last."""
    return [(len(context) + len(continuation)) // ID_BYTES - 1 for context, continuation in requests]


def common_length(a: Any, b: Any, known: int = 0) -> int:
    """The length of the prefix that two strings, or two `bytes`, share. It is `known` to be at least that."""
    low, high = known, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a.startswith(b[low:middle], low) else (low, middle - 1)
    return low


class Tokens:
    """A causal model's tokeniser. Strings are plain text: a special token's name in one is spelled out."""

    def __init__(self, tokenizer: Any, size: int, ends: Iterable[int] = ()) -> None:
        """`size` is that of the model's vocabulary, and `ends` are the ids that end a generated text."""
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise KshotError("this model has no tokenizer.json: save its tokeniser in that format")
        self.tokenizer, self.size = tokenizer, size
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self.ends = frozenset(ends) or frozenset({tokenizer.eos_token_id} - {None})
        marked = self._backend.encode("a")
        self._opening = pack_ids(marked.ids[: marked.sequence_ids.index(0)])  # what the tokeniser adds itself
        start = next((i for i in (tokenizer.bos_token_id, tokenizer.eos_token_id, *self.ends) if i is not None), 0)
        self.start = self._opening or pack_ids([start])
        self._cuts = self._cuts_at_spaces()

    def count(self, texts: Sequence[Text]) -> NDArray[np.int64]:
        """Each prompt's length in tokens."""
        batches = (self.prompts(self.packed(texts[i : i + 4 * BATCH])) for i in range(0, len(texts), 4 * BATCH))
        return np.fromiter((len(ids) // ID_BYTES for batch in batches for ids in batch), np.int64, len(texts))

    def offsets(self, text: str) -> NDArray[np.int64]:
        """[token, 2]: the characters that each token covers."""
        return self.with_offsets(text)[1]

    def with_offsets(self, text: str) -> tuple[list[int], NDArray[np.int64]]:
        self._backend.encode_special_tokens = True
        encoding = self._backend.encode(text, add_special_tokens=False)
        return encoding.ids, np.array(encoding.offsets, np.int64).reshape(-1, 2)

    def decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)

    def chat(self, texts: Sequence[str]) -> list[NDArray[np.int32]]:
        """The ids of each text as a user's turn in the chat template, up to where the reply begins."""
        if not self.tokenizer.chat_template:
            raise KshotError("this model has no chat template: prompt it with plain text, or choose a chat model")
        special = [token.content for token in self._backend.get_added_tokens_decoder().values() if token.special]
        before, _, after = self._turn("\0").partition("\0")
        encoded = self.encode([self._turn(text) for text in texts], special=True)
        for i, text in enumerate(texts):
            if any(name in text for name in special):
                encoded[i] = self.encode([text])[0].join(self.encode([before, after], special=True))
        return [unpack_ids(ids) for ids in encoded]

    def _turn(self, text: str) -> str:
        turn = [{"role": "user", "content": text}]
        return self.tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)

    def encode(self, texts: Sequence[str], special: bool = False) -> list[bytes]:
        """Each whole string's ids, with nothing added."""
        self._backend.encode_special_tokens = not special  # transformers resets this whenever it is called
        try:
            batches = (list(texts[i : i + BATCH]) for i in range(0, len(texts), BATCH))
            encode = self._backend.encode_batch_fast
            return [pack_ids(found.ids) for batch in batches for found in encode(batch, add_special_tokens=False)]
        except (TypeError, UnicodeError) as error:
            raise KshotError("a text is not valid Unicode: remove its lone surrogates") from error

    def plain(self, text: Text) -> bytes:
        """One text's ids, with nothing added."""
        return self.encode([text])[0] if isinstance(text, str) else self._checked([text])[0]

    def packed(self, texts: Sequence[Text]) -> list[Prompt]:
        given = [text for text in texts if not isinstance(text, str)]
        ids = (each for i in range(0, len(given), BATCH) for each in self._checked(given[i : i + BATCH]))
        return [text if isinstance(text, str) else next(ids) for text in texts]

    def prompts(self, texts: Sequence[Prompt]) -> list[bytes]:
        """What the model reads for each prompt. Token ids are taken as they are."""
        return [ids or self.start for ids in self._contexts(texts)]

    def requests(self, prompts: Sequence[Prompt], choices: Sequence[Sequence[Text]]) -> list[Request]:
        """One request for each choice of each prompt, in that order.

        A continuation's tokens are those of the joined string after the prefix that it shares with the context's own
        tokens. White space that ends the context belongs to the continuation.
        """
        stems = [prompt.rstrip() if isinstance(prompt, str) else prompt for prompt in prompts]
        # Prompts that have the same choices and end alike, as a template's do, share the work on their endings.
        joins = [
            (id(listed), stem[self._last_cut(stem, len(stem)) :], str(prompt)[len(stem) :])
            if isinstance(stem, str)
            else (id(listed), "", "")
            for prompt, stem, listed in zip(prompts, stems, choices, strict=True)
        ]
        distinct = dict(zip(joins, choices, strict=True))
        found = self._endings([(tail, space, end) for (_, tail, space), listed in distinct.items() for end in listed])
        endings = {join: list(islice(found, len(listed))) for join, listed in distinct.items()}
        return [
            (ids[: len(ids) - dropped] + added or self.start, continuation)
            for ids, join in zip(self._contexts(stems), joins, strict=True)
            for dropped, added, continuation in endings[join]
        ]

    def _endings(self, joins: list[tuple[str, str, Text]]) -> Iterator[Ending]:
        """For each end of a context that a continuation may change, white space after that, and continuation."""
        if not all(len(end) for _, _, end in joins):
            raise KshotError("a continuation is empty: there is nothing to score")
        rewrites = [(tail, space + end if isinstance(end, str) else space) for tail, space, end in joins]
        rewrites = [("" if not more or (self._cuts and more[0] == " ") else tail, more) for tail, more in rewrites]
        texts = list({text for tail, more in rewrites for text in (tail, tail + more)})
        pieces = dict(zip(texts, self.encode(texts), strict=True))
        given = iter(self._checked([end for _, _, end in joins if not isinstance(end, str)]))
        for (tail, more), (_, _, end) in zip(rewrites, joins, strict=True):
            old, new = pieces[tail], pieces[tail + more]
            if not isinstance(end, str):
                yield Ending(len(old), new, next(given))
                continue
            kept = common_length(old, new) // ID_BYTES * ID_BYTES
            if kept == len(new):
                raise KshotError("a continuation has no tokens: there is nothing to score")
            yield Ending(len(old) - kept, b"", new[kept:])

    def _contexts(self, texts: Sequence[Prompt]) -> list[bytes]:
        strings = sorted(dict.fromkeys(text for text in texts if isinstance(text, str)))
        encoded = dict(zip(strings, self._encode_sorted(strings), strict=True))
        return [encoded[text] if isinstance(text, str) else text for text in texts]

    def _checked(self, given: list[Any]) -> list[bytes]:
        try:
            arrays = [np.asarray(ids) for ids in given]
        except ValueError as error:
            raise KshotError("a prompt or continuation must be a string or a flat list of token ids") from error
        for ids, array in zip(given, arrays, strict=True):
            if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
                raise KshotError(f"a prompt or continuation must be a string or a list of token ids, not {ids!r:.40}")
        if arrays and (joined := np.concatenate(arrays)).size and not 0 <= joined.min() <= joined.max() < self.size:
            raise KshotError(f"a token id is outside this model's vocabulary, 0 to {self.size - 1}")
        return [pack_ids(array) for array in arrays]

    def _encode_sorted(self, texts: list[str]) -> list[bytes]:
        """Each text takes the ids of what it shares with the one before, and is cut where later ones leave it."""
        trunk = common_length(texts[0], texts[-1]) if texts else 0
        shared = [0, *(self._last_cut(b, common_length(a, b, trunk)) for a, b in pairwise(texts))]
        shared = [cut if cut >= SHORTEST_SHARED else 0 for cut in shared]
        bounds: list[list[int]] = []
        wanted: list[int] = []  # ascending: where the texts after this one leave it
        for text, begin in zip(texts[::-1], shared[::-1], strict=False):
            cuts = [len(text)]
            while wanted and wanted[-1] >= begin:
                cuts.append(wanted.pop())
            wanted.append(begin)
            bounds.append(sorted({begin, *cuts}))
        bounds.reverse()
        pieces = iter(self.encode([t[a:b] for t, cuts in zip(texts, bounds, strict=True) for a, b in pairwise(cuts)]))
        encoded, ids = [], self._opening
        sizes = {0: len(ids)}  # a cut in the current text -> the bytes of ids before it
        for cuts in bounds:
            ids = ids[: sizes[cuts[0]]]
            for cut in cuts[1:]:
                ids += next(pieces)
                sizes[cut] = len(ids)
            encoded.append(ids)
        return encoded

    def _last_cut(self, text: str, before: int) -> int:
        """The last place before that one where the text can be tokenised in two parts, or 0."""
        cut = text.rfind(" ", 0, before) if self._cuts else 0
        while cut > 0 and text[cut - 1].isspace():
            cut = text.rfind(" ", 0, cut)
        return max(cut, 0)

    def _cuts_at_spaces(self) -> bool:
        """Whether no token can span a space that follows another character."""
        added = [token for token in self._backend.get_added_tokens_decoder().values() if not token.special]
        if any(token.rstrip or re.search(r"\S ", token.content) for token in added):
            return False
        encoded = iter(self.encode([text for left, right in PROBES for text in (left, right, left + right)]))
        if any(left + right != whole for left, right, whole in zip(encoded, encoded, encoded, strict=True)):
            return False
        if all(self._words(left) + self._words(right) == self._words(left + right) for left, right in PROBES):
            return True
        vocabulary = self._backend.get_vocab()  # SentencePiece splits nothing beforehand, so its vocabulary decides
        return "▁" in vocabulary and not any(re.search("[^▁]▁", token) for token in vocabulary)

    def _words(self, text: str) -> list[str]:
        splitter = self._backend.pre_tokenizer
        return [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]
