"""Text to token ids. The ids are those of each whole string, yet text that strings share is tokenised once.

A sequence of ids is kept as `bytes` (int32), which sort, hash and join at C speed.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kshot.errors import KshotError

ID_BYTES = 4
BATCH = 1024  # texts; the tokeniser's own results take a hundred bytes a token
SHORTEST_SHARED = 48  # characters; a shorter prefix costs less to tokenise again than to cut off
Text = str | Sequence[int] | NDArray[np.integer]

# Pairs that meet at a space that follows something else. Most tokenisers never join across such a space.
PROBES = [
    (left, right)
    for left in ("word", "A b.", "x:\n\ny!", "it's", "12", "é’", "語")
    for right in (" next", "  two", " \n", " 34", " 's", " .", " ", " 語")
]


class Request(NamedTuple):
    """A sequence whose last `scored` tokens are to be scored."""

    ids: bytes
    scored: int


def pack_ids(ids: Sequence[int] | NDArray[np.integer]) -> bytes:
    return np.asarray(ids, np.int32).tobytes()


def unpack_ids(ids: bytes) -> NDArray[np.int32]:
    return np.frombuffer(ids, np.int32)


def common_length(a: Any, b: Any) -> int:
    """The length of the prefix that two strings, or two `bytes`, share."""
    low, high = 0, min(len(a), len(b))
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
        batches = (self.prompts(texts[i : i + 4 * BATCH]) for i in range(0, len(texts), 4 * BATCH))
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
        return self.encode([text])[0] if isinstance(text, str) else self._checked(text)

    def prompts(self, texts: Sequence[Text]) -> list[bytes]:
        """What the model reads for each prompt. Token ids are taken as they are."""
        return [ids or self.start for ids in self._contexts(texts)]

    def requests(self, prompts: Sequence[Text], choices: Sequence[Sequence[Text]]) -> list[Request]:
        """One request for each choice of each prompt, in that order.

        A continuation's tokens are those of the joined string after the prefix that it shares with the context's own
        tokens. White space that ends the context belongs to the continuation.
        """
        stems = [prompt.rstrip() if isinstance(prompt, str) else prompt for prompt in prompts]
        # The context's ids, the end of its text that the continuation may change, and the continuation.
        joins: list[tuple[bytes, str, str | bytes]] = []
        for prompt, stem, ids, endings in zip(prompts, stems, self._contexts(stems), choices, strict=True):
            space, tail = "", ""
            if isinstance(prompt, str) and isinstance(stem, str):
                space, tail = prompt[len(stem) :], stem[self._last_cut(stem, len(stem)) :]
            for ending in endings:
                if not len(ending):
                    raise KshotError("a continuation is empty: there is nothing to score")
                if not isinstance(ending, str):
                    joins.append((self.prompts([prompt])[0] if space else ids, "", self._checked(ending)))
                else:
                    ending = space + ending
                    joins.append((ids, "" if self._cuts and ending[0] == " " else tail, ending))
        texts = list({text for _, tail, end in joins if isinstance(end, str) for text in (tail, tail + end)})
        pieces = dict(zip(texts, self.encode(texts), strict=True))
        return [
            self._joined(ids, pieces[tail], pieces[tail + end]) if isinstance(end, str) else self._joined(ids, b"", end)
            for ids, tail, end in joins
        ]

    def _joined(self, context: bytes, tail: bytes, rewritten: bytes) -> Request:
        """The request in which `rewritten` takes the place of the context's `tail`."""
        kept = common_length(tail, rewritten) // ID_BYTES * ID_BYTES if tail else 0
        if kept == len(rewritten):
            raise KshotError("a continuation has no tokens: there is nothing to score")
        context = context[: len(context) - len(tail) + kept] or self.start
        return Request(context + rewritten[kept:], (len(rewritten) - kept) // ID_BYTES)

    def _contexts(self, texts: Sequence[Text]) -> list[bytes]:
        strings = sorted({text for text in texts if isinstance(text, str)})
        encoded = dict(zip(strings, self._encode_sorted(strings), strict=True))
        return [encoded[text] if isinstance(text, str) else self._checked(text) for text in texts]

    def _checked(self, ids: Any) -> bytes:
        array = np.asarray(ids)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise KshotError(f"a prompt or continuation must be a string or a list of token ids, not {ids!r:.40}")
        if array.size and not 0 <= array.min() <= array.max() < self.size:
            raise KshotError(f"a token id is outside this model's vocabulary, 0 to {self.size - 1}")
        return pack_ids(array)

    def _encode_sorted(self, texts: list[str]) -> list[bytes]:
        """Each text takes the ids of what it shares with the one before, and is cut where later ones leave it."""
        shared = [0, *(self._last_cut(b, common_length(a, b)) for a, b in pairwise(texts))]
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
