"""Models, tokens, the prefix tree, scoring, decoding, training and meters. It knows no task."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kshot.engine.decoder import Engine
    from kshot.engine.encoder import Encoder
    from kshot.engine.results import Generation, Scores

__all__ = ["Encoder", "Engine", "Generation", "Scores"]
_MODULES = {"Encoder": "encoder", "Engine": "decoder", "Generation": "results", "Scores": "results"}


def __getattr__(name: str) -> Any:
    """Imports torch only when one of these names is used."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"kshot.engine.{_MODULES[name]}"), name)
