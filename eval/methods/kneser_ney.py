"""A smoothed word n-gram language model that gives every text a probability."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator

ORDER = 3
DISCOUNT = 0.75
PIECE = re.compile(r" ?\w+| ?[^\w\s]+|\s+")  # the pieces of a text, joined, are the text
END_OF_WORD = 256

Gram = tuple[str, ...]


class KneserNey:
    """Interpolated Kneser-Ney smoothing, which ends not in a fixed vocabulary but in spelling a word byte by byte.

    So an unknown word costs what it takes to spell, and the perplexity can stand beside an open-vocabulary model's.
    """

    def __init__(self, texts: Iterable[str]) -> None:
        level = Counter(gram for text in texts for gram in _grams(text))
        self._counts: Counter[Gram] = Counter()
        for _ in range(ORDER):  # a shorter n-gram counts the different words that come before it
            self._counts.update(level)
            words, level = level, Counter(gram[1:] for gram in level)
        self._followers = Counter(gram[:-1] for gram in self._counts)
        self._totals: Counter[Gram] = Counter()
        for gram, count in self._counts.items():
            self._totals[gram[:-1]] += count
        symbols = Counter(range(END_OF_WORD + 1))
        symbols.update(symbol for (word,) in words for symbol in _spelling(word))
        self._spelling = {symbol: math.log(count / symbols.total()) for symbol, count in symbols.items()}

    def logprob(self, gram: Gram) -> float:
        """Of the last word, after the others."""
        known, escape = 0.0, 1.0  # the probability is `known`, plus `escape` times that of the spelling
        for start in range(len(gram)):
            if total := self._totals.get(history := gram[start:-1]):
                known += escape * max(self._counts.get(gram[start:], 0) - DISCOUNT, 0.0) / total
                escape *= DISCOUNT * self._followers[history] / total
        spelt = math.log(escape) + sum(self._spelling[symbol] for symbol in _spelling(gram[-1]))
        return math.log(known + math.exp(spelt)) if known else spelt

    def score(self, text: str) -> tuple[float, int]:
        """The text's log-probability, and its number of pieces."""
        logprobs = [self.logprob(gram) for gram in _grams(text)]
        return sum(logprobs), len(logprobs)


def _grams(text: str) -> Iterator[Gram]:
    pieces = [""] * (ORDER - 1) + PIECE.findall(text)
    return zip(*(pieces[start:] for start in range(ORDER)), strict=False)


def _spelling(word: str) -> list[int]:
    return [*word.encode(), END_OF_WORD]
