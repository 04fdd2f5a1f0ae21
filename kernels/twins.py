"""The ops in plain torch. They define what every other back end must compute, and they are differentiable."""

from __future__ import annotations

import math
import mmap
import platform
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from kshot.kernels.layers import Linear, Norm, Vocabulary
from kshot.kernels.plan import PAGE, Plan

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
    "tanh": torch.tanh,
}
VOCABULARY_TILE = 4096
ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"


class Scored(NamedTuple):
    """What label scoring keeps of the distribution over the vocabulary. Log-probabilities are fp32."""

    targets: Tensor  # [targets]  log-probability of each target token
    best: Tensor  # [rows]  the most probable token, the lowest among equals
    best_logprob: Tensor  # [rows]
    margin: Tensor  # [rows]  its lead over the second


def activate(y: Tensor, layer: Linear) -> Tensor:
    if not layer.gated:
        return ACTIVATIONS[layer.activation](y)
    gate, value = y.chunk(2, dim=-1)
    return ACTIVATIONS[layer.activation](gate) * value


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, through oneDNN where that applies: torch's default, MKL, leaves AVX-512 unused on AMD processors."""
    inference = not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    dense = weight.is_contiguous() or weight.T.is_contiguous()  # oneDNN has only a reference loop for the rest
    if ONEDNN and inference and dense and x.is_cpu and x.dtype == torch.float32 and x.dim() == 2 and len(x):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros on the CPU, outside malloc's heap: they take memory only once used, and give it all back when freed."""
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # a kernel built without huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


class TorchOps:
    """The op set. Other back ends subclass it and replace the ops that they have kernels for.

    With a 16-bit `dtype`, products and the KV cache are in that type. The residual stream, norms and softmax are fp32.
    """

    name = "torch"
    capturable = False  # in a CUDA graph; such ops also skip slot -1, and give zeros for a query at place -1

    def __init__(self, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self.device, self.dtype = device, dtype
        self.rounds = dtype != torch.float32  # the factors of its products, to 16 bits
        self.tile = 64 if device.type == "cpu" else 512  # queries to an attention tile; on a GPU, launches cost most
        self._linears: WeakKeyDictionary[Linear, Tensor] = WeakKeyDictionary()
        self._vocabularies: WeakKeyDictionary[Vocabulary, tuple[Tensor, Tensor]] = WeakKeyDictionary()

    def weight(self, layer: Linear) -> Tensor:
        """The layer's weight in `dtype`."""
        if self.dtype == layer.weight.dtype:
            return layer.weight
        if layer not in self._linears:
            self._linears[layer] = layer.weight.to(self.dtype)
        return self._linears[layer]

    def centred(self, hidden: Tensor, vocabulary: Vocabulary) -> tuple[Tensor, Tensor, Tensor | None]:
        """The two factors of the vocabulary product in `dtype`, and its fp32 bias."""
        if self.dtype == torch.float32:
            return hidden, vocabulary.weight, vocabulary.bias
        if vocabulary not in self._vocabularies:
            mean, bias = vocabulary.offsets()
            self._vocabularies[vocabulary] = (vocabulary.weight - mean).to(self.dtype), bias
        return (hidden - vocabulary.centre).to(self.dtype), *self._vocabularies[vocabulary]

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        """[rows, in] -> [rows, out]"""
        bias = None if layer.bias is None else layer.bias.to(self.dtype)
        return activate(product(x.to(self.dtype), self.weight(layer), bias), layer)

    def norm(self, x: Tensor, layer: Norm) -> Tensor:
        """[..., width] -> the same in fp32"""
        if layer.rms:
            return F.rms_norm(x.float(), layer.weight.shape, layer.weight, layer.eps)
        return F.layer_norm(x.float(), layer.weight.shape, layer.weight, layer.bias, layer.eps)

    def dropout(self, x: Tensor) -> Tensor:
        """Marks where training drops activations."""
        return x

    def add_linear(self, stream: Tensor, x: Tensor, layer: Linear) -> Tensor:
        """Adds a sublayer's closing product to the fp32 residual stream [rows, width], which is left as it was."""
        return stream + self.dropout(self.linear(x, layer))

    def add_norm(self, stream: Tensor, x: Tensor, layer: Linear, norm: Norm) -> tuple[Tensor, Tensor]:
        """`add_linear`, then a norm. Gives the new stream and the next sublayer's input, which may be in `dtype`."""
        stream = self.add_linear(stream, x, layer)
        normed = self.norm(stream, norm)
        return normed if norm.replaces_stream else stream, normed

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotary positions: x [rows, heads, dim], with cos and sin [rows, pairs]. It may overwrite x."""
        pairs = cos.shape[-1]
        cos, sin = cos[:, None], sin[:, None]
        a, b, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(x.dtype)

    def new_cache(self, pages: int, heads: int, dim: int) -> Tensor:
        """One layer's KV cache. The first axis is the page; the rest is the back end's own business."""
        shape = (pages, PAGE, 2, heads, dim)
        if self.device.type == "cpu":
            return lazy_zeros(shape, self.dtype)
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, cache: Tensor | None, plan: Plan, scale: float) -> Tensor:
        """Stores k and v [new tokens, kv heads, dim], then attends from q [queries, heads, dim].

        Gives [queries, heads * dim]. With no cache, token i is slot i.
        """
        if cache is not None:
            stored = cache.flatten(0, 1)
            stored[plan.slots.long()] = torch.stack([k, v], dim=1).to(self.dtype)
            q, k, v = q.to(self.dtype), stored[:, 0], stored[:, 1]
        slots = (plan.pages[:, None] * PAGE + torch.arange(PAGE, device=q.device)).flatten()
        bounds = (plan.offsets * PAGE).tolist()
        tiles = [q[:0]]
        for i, start in enumerate(range(0, len(q), plan.tile)):
            seen = slots[bounds[i] : bounds[i + 1]]
            seen = seen[seen < len(k)]
            places = plan.places[start : start + plan.tile, None]
            mask = (plan.first[seen] <= places) & (places < plan.stop[seen])
            factors = q[start : start + plan.tile], k.index_select(0, seen), v.index_select(0, seen)
            queries, keys, values = (factor.transpose(0, 1)[None] for factor in factors)
            mixed = F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True)
            tiles.append(mixed[0].transpose(0, 1))
        return torch.cat(tiles).flatten(1)

    def logits(self, hidden: Tensor, vocabulary: Vocabulary, start: int = 0, stop: int | None = None) -> Tensor:
        """fp32 [rows, stop - start], up to a constant for each row."""
        hidden, weight, bias = self.centred(hidden, vocabulary)
        logits = product(hidden.float(), weight[start:stop].float())
        return logits if bias is None else logits + bias[start:stop]

    def score(self, hidden: Tensor, vocabulary: Vocabulary, rows: Tensor, tokens: Tensor) -> Scored:
        """Softmax over the vocabulary for hidden [rows, width], read at the int32 targets (`rows[i]`, `tokens[i]`)."""
        picked = torch.zeros(len(rows), device=hidden.device)
        totals, leaders, indices = [], [], []
        for start in range(0, len(vocabulary.weight), VOCABULARY_TILE):
            logits = self.logits(hidden, vocabulary, start, start + VOCABULARY_TILE)
            columns = (tokens - start).clamp(0, logits.shape[1] - 1)
            picked = torch.where(tokens >= start, logits[rows, columns], picked)
            top, index = logits.max(1, keepdim=True)
            totals.append(logits.logsumexp(1, keepdim=True))
            leaders += [top, logits.scatter(1, index, -torch.inf).amax(1, keepdim=True)]
            indices += [index + start] * 2
        total, tops = torch.cat(totals, 1).logsumexp(1), torch.cat(leaders, 1)
        best = torch.cat(indices, 1).gather(1, tops.argmax(1, keepdim=True))[:, 0]
        top, second = tops.topk(2).values.unbind(1)
        return Scored(picked - total[rows], best, top - total, top - second)
