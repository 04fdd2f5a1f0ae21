"""Parameters as the ops take them: plain fp32 tensors. Back ends derive packed forms, keyed by the layer."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

Activation = Literal["none", "gelu", "gelu_tanh", "relu", "silu", "tanh"]


@dataclass(frozen=True, eq=False)
class Linear:
    """`activation(x @ weight.T + bias)`. If gated, the first half of that is activated and multiplies the second."""

    weight: Tensor  # [out, in], in either memory order
    bias: Tensor | None = None  # [out]
    activation: Activation = "none"
    gated: bool = False
    _parts: dict[tuple[int, int], Linear] = field(default_factory=dict, repr=False)

    def part(self, start: int, stop: int) -> Linear:
        """The layer that gives only these outputs. It is the same object each time, so it is packed once."""
        if (start, stop) in self._parts:
            return self._parts[start, stop]
        part = Linear(self.weight[start:stop], None if self.bias is None else self.bias[start:stop])
        if not self.weight.requires_grad:  # a kept view would keep its step's autograd nodes alive
            self._parts[start, stop] = part
        return part


@dataclass(frozen=True, eq=False)
class Norm:
    """Layer norm or RMS norm over the last axis."""

    weight: Tensor  # [width]
    bias: Tensor | None
    eps: float
    rms: bool = False
    replaces_stream: bool = False  # as in BERT: the residual stream goes on from the normalised value


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The output embedding.

    Hidden states and embeddings both have large means, which would take most of a 16-bit product's precision.
    16-bit back ends multiply `hidden - centre` by `weight - mean` instead, and add `offsets()`. That moves all the
    logits of a row by one amount, which softmax does not see.
    """

    weight: Tensor  # [vocabulary, width]
    bias: Tensor | None  # [vocabulary]
    centre: Tensor  # [width], a typical hidden state

    def offsets(self) -> tuple[Tensor, Tensor]:
        """The mean embedding [width], and the bias [vocabulary] that completes the centred product."""
        mean = self.weight.mean(0)
        bias = self.weight @ self.centre - mean @ self.centre
        return mean, bias if self.bias is None else bias + self.bias
