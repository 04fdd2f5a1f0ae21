"""The op set on Triton kernels, with the layers' matrix products left to cuBLAS."""

from __future__ import annotations

from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from kshot.kernels.gpu import attention, rowwise
from kshot.kernels.gpu import vocabulary as scoring
from kshot.kernels.layers import Linear, Norm, Vocabulary
from kshot.kernels.plan import Plan
from kshot.kernels.strict import strict_products
from kshot.kernels.twins import Scored, TorchOps


class TritonOps(TorchOps):
    """No op waits for the device, so any run of them can be captured in a CUDA graph. Not differentiable.

    The KV cache is laid out as the twins'. With TRITON_INTERPRET=1 the ops also run on the CPU, slowly.
    """

    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(device, dtype)
        self.tile, self.capturable = attention.WIDE_TILE, device.type == "cuda"
        self._biases: WeakKeyDictionary[Linear, Tensor] = WeakKeyDictionary()
        self._zeros: dict[int, Tensor] = {}

    def _or_zeros(self, bias: Tensor | None, size: int) -> Tensor:
        if bias is None and size not in self._zeros:
            self._zeros[size] = torch.zeros(size, dtype=torch.float32, device=self.device)
        return self._zeros[size] if bias is None else bias

    def _product(self, x: Tensor, layer: Linear, bias: Tensor | None = None) -> Tensor:
        if self.dtype != torch.float32:
            return F.linear(x.to(self.dtype), self.weight(layer), bias)
        with strict_products(self.device):
            return F.linear(x, layer.weight, bias)

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        if layer.activation != "none" or layer.gated:
            product = self._product(x, layer)
            return rowwise.bias_activation(product, self._or_zeros(layer.bias, product.shape[1]), layer)
        if layer.bias is not None and layer not in self._biases:
            self._biases[layer] = layer.bias.to(self.dtype)
        return self._product(x, layer, self._biases.get(layer))  # cuBLAS adds a lone bias at no cost

    def add_norm(self, stream: Tensor, x: Tensor, layer: Linear, norm: Norm) -> tuple[Tensor, Tensor]:
        bias, shift = self._or_zeros(layer.bias, stream.shape[1]), self._or_zeros(norm.bias, stream.shape[1])
        return rowwise.add_norm(stream.contiguous(), self._product(x, layer), bias, norm, shift)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = _dense_rows(x)
        rowwise.rotate(x, cos.contiguous(), sin.contiguous())
        return x

    def attend(self, q: Tensor, k: Tensor, v: Tensor, cache: Tensor | None, plan: Plan, scale: float) -> Tensor:
        q, k, v = (_dense_rows(factor.to(self.dtype)) for factor in (q, k, v))
        if cache is not None:
            attention.store(cache, k, v, plan.slots)
            k, v = cache.flatten(0, 1).unbind(1)
        return attention.attend(q, k, v, plan, scale)

    def _factors(self, hidden: Tensor, vocabulary: Vocabulary) -> tuple[Tensor, Tensor, Tensor]:
        hidden, weight, bias = self.centred(hidden, vocabulary)
        return hidden.contiguous(), weight.contiguous(), self._or_zeros(bias, len(weight))

    def logits(self, hidden: Tensor, vocabulary: Vocabulary, start: int = 0, stop: int | None = None) -> Tensor:
        if self.dtype == torch.float32:
            with strict_products(self.device):
                return super().logits(hidden, vocabulary, start, stop)
        hidden, weight, bias = self._factors(hidden, vocabulary)
        return scoring.logits(hidden, weight[start:stop], bias[start:stop])

    def score(self, hidden: Tensor, vocabulary: Vocabulary, rows: Tensor, tokens: Tensor) -> Scored:
        return scoring.score(*self._factors(hidden, vocabulary), rows.contiguous(), tokens.contiguous())


def _dense_rows(x: Tensor) -> Tensor:
    """[rows, heads, dim] with nothing between a row's values. Slices of a joint projection are so already."""
    return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()
