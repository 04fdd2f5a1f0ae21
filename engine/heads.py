"""The layers that turn final hidden states into labels, spans or words, for inference and for training alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kshot.engine.config import DECODERS, ENCODERS, Config, UnsupportedModel, read_config
from kshot.engine.packing import Extents
from kshot.engine.stack import Stack
from kshot.errors import KshotError
from kshot.kernels.layers import Linear
from kshot.kernels.plan import Ints
from kshot.kernels.twins import TorchOps, activate

Head = Literal["classifier", "span", "mask"]


def stack_config(source: Any, layers: int | None) -> Config:
    """As `read_config`. Heads have no slow path through transformers, so the message says which models serve."""
    try:
        return read_config(source, layers)
    except UnsupportedModel as error:
        raise KshotError(f"{error}: choose another model, of the families {', '.join(ENCODERS + DECODERS)}") from error


def head_layers(config: Config, head: Head) -> tuple[str, ...]:
    """The head's layers, named as in `families`."""
    if config.causal and head != "classifier":
        work = "find spans" if head == "span" else "fill masks"
        raise KshotError(f"a {config.family} model is a decoder and cannot {work}: name an encoder, such as BERT")
    if head == "classifier":
        return ("classifier",) if config.causal else ("pooler", "classifier")
    return ("span",) if head == "span" else ("mask_dense", "mask_norm", "vocabulary")


def summary_places(lengths: Ints, causal: bool) -> Ints:
    """[sequences, 1]: the position that stands for each, an encoder's first and a decoder's last."""
    return (lengths - 1 if causal else np.zeros_like(lengths))[:, None]


def label_logits(stack: Stack, hidden: Tensor, drop: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
    """The summary tokens' hidden states [sequences, width] -> fp32 [sequences, labels]"""
    family = stack.config.family
    if not stack.config.causal:
        pooler = stack.linear("pooler", "relu" if family == "distilbert" else "tanh")
        hidden = drop(apply(drop(hidden) if family == "roberta" else hidden, pooler))
    return apply(hidden, stack.linear("classifier")).float()


def span_logits(stack: Stack, hidden: Tensor, extents: Extents) -> Tensor:
    """[tokens, width] -> fp32 [sequences, longest, 2] for an answer's first and last token; -inf past the end."""
    return extents.unpacked(apply(hidden, stack.linear("span")).float(), -torch.inf)


def word_states(stack: Stack, ops: TorchOps, hidden: Tensor) -> Tensor:
    """What a masked language model multiplies by its vocabulary, [rows, width]."""
    return ops.norm(apply(hidden, stack.linear("mask_dense", stack.config.activation)), stack.norm("mask_norm"))


def apply(x: Tensor, layer: Linear) -> Tensor:
    """A layer in plain torch. Heads are too small to gain from packed weights."""
    return activate(F.linear(x, layer.weight, layer.bias), layer)
