"""WikiText as lm-evaluation-harness reads it, so that perplexities can be compared."""

import re

_TITLE = re.compile(r"\n(?= ?= [^=\n].* = ?$)", re.MULTILINE)
_BEFORE_BRACKETS = {
    "s '": "s'",
    **{f" @{mark}@ ": mark for mark in "-,."},
    **{f" {mark} ": f"{mark} " for mark in ":;.!?,"},
}
_BRACKETS = ("()", "[]", "{}", '""', "''")
_AFTER_BRACKETS = {
    **{" ".join("=" * depth): "=" * depth for depth in (4, 3, 2)},
    " ° ": "°",
    " \n": "\n",
    "\n ": "\n",
    " N ": " 1 ",
    " 's": "'s",
}


def articles(text: str) -> list[str]:
    """The text cut before each top-level heading, ` = Title = `."""
    return [article for article in _TITLE.split(text) if article.strip()]


def detokenize(text: str) -> str:
    """Undo the spaces that WikiText's tokeniser put around punctuation."""
    text = _replace(text, _BEFORE_BRACKETS)
    for pair in _BRACKETS:
        left, right = map(re.escape, pair)
        text = re.sub(f"{left}[^{right}]*{right}", _tighten, text)
    return _replace(text, _AFTER_BRACKETS)


def _tighten(bracketed: re.Match[str]) -> str:
    text = bracketed[0]
    return text[0] + text[1:-1].strip() + text[-1]


def _replace(text: str, replacements: dict[str, str]) -> str:
    for old, new in replacements.items():
        text = text.replace(old, new)
    return text
