"""The ops on the C++ kernels of csrc/: matrix products and attention in 16-bit integers, or in fp32."""

from __future__ import annotations

import logging
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from kshot.kernels.layers import Linear, Norm, Vocabulary
from kshot.kernels.plan import PAGE, Plan
from kshot.kernels.twins import Scored, TorchOps, lazy_zeros

EXTENSION = "kshot.kernels._native"


@cache
def instruction_sets() -> tuple[str, ...]:
    """Those that both the kernels and this processor have, the fastest first."""
    if find_spec(EXTENSION) is None:
        logging.getLogger(__name__).warning("the C++ kernels are not built here, so the CPU computes in plain torch")
        return ()
    return tuple(import_module(EXTENSION).instruction_sets())


def _array(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.detach().numpy()


class NativeOps(TorchOps):
    """Takes and gives fp32 tensors. Not differentiable.

    int16 keeps a packed copy of the weights. fp32 reads them where they are, and so takes no more memory.
    """

    def __init__(self, precision: str = "int16", instruction_set: str | None = None) -> None:
        super().__init__(torch.device("cpu"))
        self.name, self.rounds = instruction_set or instruction_sets()[0], precision == "int16"
        extension = import_module(EXTENSION)
        self.kernels, self._empty = extension.Kernels(self.name, precision), extension.empty
        self._in_place, self.tile = extension.Layer, self.kernels.tile
        self._layers: WeakKeyDictionary[Linear | Vocabulary, Any] = WeakKeyDictionary()
        self._stretches: WeakKeyDictionary[Vocabulary, Tensor] = WeakKeyDictionary()

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        return self._product(x, layer, None)

    def add_linear(self, stream: Tensor, x: Tensor, layer: Linear) -> Tensor:
        return self._product(x, layer, stream)

    def _product(self, x: Tensor, layer: Linear, residual: Tensor | None) -> Tensor:
        if (weights := self._layers.get(layer)) is None:
            weights = self._layers[layer] = self._prepared(layer.weight, layer.bias, None, layer.gated)
        out = self._empty(len(x), weights.outputs)
        self.kernels.linear(_array(x), weights, layer.activation, _array(residual), out, torch.get_num_threads())
        return torch.from_numpy(out)

    def _prepared(self, weight: Tensor, bias: Tensor | None, balance: Tensor | None, gated: bool) -> Any:
        arguments = _array(weight), _array(bias), _array(balance), gated
        return self.kernels.packed(*arguments, torch.get_num_threads()) if self.rounds else self._in_place(*arguments)

    def matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias` for weights that change, as in training. Either factor may be a transposed view."""
        out = torch.empty(len(x), len(weight)) if out is None else out
        weights = self._in_place(_array(weight), _array(bias), None, False)
        self.kernels.linear(_array(x), weights, "none", None, _array(out), torch.get_num_threads())
        return out

    def norm(self, x: Tensor, layer: Norm) -> Tensor:
        rows = x.flatten(0, -2)
        out = self._empty(*rows.shape)
        weight, bias = _array(layer.weight), _array(layer.bias)
        self.kernels.norm(_array(rows), weight, bias, layer.eps, layer.rms, out, torch.get_num_threads())
        return torch.from_numpy(out.reshape(x.shape))

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        self.kernels.rotate(_array(x), _array(cos), _array(sin), torch.get_num_threads())
        return x

    def new_cache(self, pages: int, heads: int, dim: int) -> Tensor:
        return lazy_zeros((pages, heads, self.kernels.page_words(dim)), torch.int32)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, cache: Tensor | None, plan: Plan, scale: float) -> Tensor:
        if cache is None:
            cache = self.new_cache(len(k) // PAGE + 1, k.shape[1], k.shape[2])
        threads, out = torch.get_num_threads(), self._empty(len(q), q.shape[1] * q.shape[2])
        self.kernels.store(_array(k), _array(v), _array(plan.slots), _array(cache), threads)
        indices = map(_array, (plan.places, plan.first, plan.stop, plan.offsets, plan.pages))
        self.kernels.attend(_array(q), _array(cache), *indices, scale, out.reshape(q.shape), threads)
        return torch.from_numpy(out)

    def _balanced(self, hidden: Tensor, vocabulary: Vocabulary) -> tuple[Any, Any]:
        """The two factors of the vocabulary product.

        Where hidden states have a large mean they also vary most. Shrinking them there, and stretching the embeddings
        to match, spends the 16 bits evenly: on GPT-2 it cuts the product's worst error tenfold.
        """
        if not self.rounds:
            return _array(hidden), self._prepared(vocabulary.weight, vocabulary.bias, None, False)
        if vocabulary not in self._stretches:
            (mean, bias), size = vocabulary.offsets(), vocabulary.centre.abs()
            stretch = (1 + size / (2 * size.mean() + 1e-6)).sqrt()
            self._layers[vocabulary] = self._prepared(vocabulary.weight, bias, torch.stack([mean, stretch]), False)
            self._stretches[vocabulary] = stretch
        return _array((hidden - vocabulary.centre) / self._stretches[vocabulary]), self._layers[vocabulary]

    def logits(self, hidden: Tensor, vocabulary: Vocabulary, start: int = 0, stop: int | None = None) -> Tensor:
        out = self._empty(len(hidden), len(vocabulary.weight))
        self.kernels.linear(*self._balanced(hidden, vocabulary), "none", None, out, torch.get_num_threads())
        return torch.from_numpy(out[:, start:stop])

    def score(self, hidden: Tensor, vocabulary: Vocabulary, rows: Tensor, tokens: Tensor) -> Scored:
        """The targets' own logits are computed in fp32, so the labels of one row share all of the product's error."""
        arguments = *self._balanced(hidden, vocabulary), _array(rows), _array(tokens), torch.get_num_threads()
        return Scored(*map(torch.from_numpy, self.kernels.score(*arguments)))
