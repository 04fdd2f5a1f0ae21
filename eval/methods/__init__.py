"""Methods turn a task's examples into rows. A new one is a `Method` subclass and a line in `METHODS`."""

import importlib
from typing import TYPE_CHECKING

from kshot.errors import KshotError

if TYPE_CHECKING:
    from kshot.eval.methods.method import Method

METHODS = {
    "prompt": "kshot.eval.methods.prompt.Prompt",
    "finetune": "kshot.eval.methods.finetune.Finetune",
    "mask": "kshot.eval.methods.mask.Mask",
    "ngram": "kshot.eval.methods.ngram.Ngram",
    "lstm": "kshot.eval.methods.lstm.Lstm",
}


def method_class(name: str) -> "type[Method]":
    """The class behind a method's name, or behind one of its variants such as `prompt+batch`."""
    path = METHODS.get(name.partition("+")[0])
    if path is None:
        raise KshotError(f"unknown method {name!r}; choose from {', '.join(METHODS)}")
    module, _, attribute = path.rpartition(".")
    return getattr(importlib.import_module(module), attribute)
