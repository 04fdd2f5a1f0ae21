"""The options of an experiment, read the same way from the command line, a study file and Python."""

import math
import reprlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from kshot.errors import KshotError

DEFAULT = "default"  # in a sweep, the value that leaves the setting alone
SEEDS = (42, 43, 44)

Parser = Callable[[str], Any]


def _whole(least: int) -> Parser:
    def parse(text: str) -> int:
        if not (text.isdecimal() and len(text) < 16 and least <= int(text) < 2**32):
            raise ValueError(f"a whole number, at least {least} and under 2^32")
        return int(text)

    return parse


def _real(positive: bool) -> Parser:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not 0 <= value < math.inf or (positive and not value):
            raise ValueError("a number above 0" if positive else "a number, 0 or more")
        return value

    return parse


def _one_of(default: str, *others: str) -> Parser:
    """The default is stored as None, so that naming it makes no second cell."""

    def parse(text: str) -> str | None:
        if text not in (default, *others):
            raise ValueError(" or ".join((default, *others)))
        return None if text == default else text

    return parse


def _flag(text: str) -> bool | None:
    return True if _one_of("false", "true")(text.lower()) else None


@dataclass(frozen=True)
class Option:
    parse: Parser
    help: str
    metavar: str = "N"
    commas: bool = True  # whether a comma separates values

    def values(self, name: str, given: Any) -> tuple[Any, ...]:
        """The distinct values in a list, in a string with commas, or in one bare value."""
        if isinstance(given, str) and self.commas:
            given = [part.strip() for part in given.split(",")]
        elif isinstance(given, str | dict) or not isinstance(given, Iterable):
            given = [given]
        values = []
        for value in given:
            try:
                if isinstance(value, dict | list):
                    raise ValueError("a value or a flat list of values")
                values.append(None if name in SETTINGS and value in (None, DEFAULT) else self.parse(str(value)))
            except ValueError as expected:
                raise KshotError(f"{flag(name)} is {reprlib.repr(value)}; give {expected}") from None
        if not values:
            raise KshotError(f"{flag(name)} is empty; give a value, or leave it out")
        return tuple(values if name == "label_order" else dict.fromkeys(values))


AXES = {
    "model": Option(str, "Hub name or folder (default: the method's own)", "M", commas=False),
    "template": Option(str, "template names, or all (default: the task's first)", "NAME"),
    "shots": Option(_whole(0), "numbers of demonstrations, such as 0,4,16 (default: 0)", "K"),
    "seeds": Option(_whole(0), "seeds, such as 42,43,44", "S"),
    "split": Option(str, "splits to score; evaluation (the default) and calibration are always known", "NAME"),
}

SETTINGS = {
    "limit": Option(_whole(1), "score a seeded sample of this many examples"),
    "precision": Option(_one_of("auto", "fp32", "int16", "fp16", "bf16"), "auto, fp32, int16, fp16 or bf16", "P"),
    "layers": Option(_whole(1), "keep the model's first N layers"),
    "max_tokens": Option(_whole(2), "longest input, answer included (default: the model's context)"),
    "stride": Option(_whole(0), "questions: tokens that windows share; perplexity: tokens that a window moves"),
    "sampling": Option(
        _one_of("fixed", "random", "retrieved"),
        "demonstrations: fixed for the seed (the default), random for each example, or retrieved by similarity",
        "HOW",
    ),
    "order": Option(_whole(0), "shuffle the demonstrations with this seed"),
    "persona": Option(lambda text: text or None, "a line before the prompt; may be repeated", "LINE", commas=False),
    "chat": Option(_flag, "send each prompt as a user's turn of the model's chat template"),
    "answering": Option(_one_of("free", "span"), "free (the default), or span to keep answers to the passage", "HOW"),
    "max_new_tokens": Option(_whole(1), "longest answer (default: 32)"),
    "epochs": Option(_whole(0), "passes over the training rows; 0 evaluates a checkpoint as it is"),
    "min_steps": Option(_whole(0), "add epochs until training has this many steps"),
    "train_limit": Option(_whole(2), "train on a seeded sample of this many rows"),
    "learning_rate": Option(_real(positive=True), "peak learning rate", "X"),
    "batch_size": Option(_whole(1), "examples in a training step"),
    "lm_weight": Option(_real(positive=False), "a decoder's loss is the task's plus X times the language model's", "X"),
    "label_order": Option(str, "the task's labels in the order of the checkpoint's outputs", "A,B"),
}


def setting_values(name: str, given: Any) -> tuple[Any, ...]:
    """The values that a setting sweeps. A label order is one value, though it is written as a list."""
    values = SETTINGS[name].values(name, given)
    return (values,) if name == "label_order" else values


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
