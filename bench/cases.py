"""One case for each op at each shape. `bench kernels`, `bench gpu` and pytest-benchmark all run these."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kshot.engine.graphs import STEP_TILE
from kshot.kernels.layers import Activation, Linear, Norm, Vocabulary
from kshot.kernels.plan import PAGE, Ints, Ranges, upload
from kshot.kernels.twins import TorchOps, product

HEAD = 64
Call = Callable[[], Tensor]


@dataclass(frozen=True)
class Shapes:
    """GPT-2's, with as many tokens as the engine gives the device at a time."""

    prefill: int  # tokens in a chunk
    decode: int  # rows in a step
    scored: int  # rows that meet the vocabulary
    width: int = 768
    vocabulary: int = 50257
    layers: int = 12  # a decoding step takes their weights in turn, so that they are not all in a cache
    prefix: int = 480  # tokens that all queries see
    query: int = 32  # tokens of each query's own


SHAPES = {
    "cpu": Shapes(1024, 32, 128),
    "cuda": Shapes(8192, 256, 2048),
    "tiny": Shapes(40, 3, 5, width=128, vocabulary=300, layers=2, prefix=19, query=7),
}


@dataclass(frozen=True)
class Work:
    """A call, ready to time. The first call of any back end's gives the same result."""

    call: Call
    operations: int  # in matrix products
    traffic: int  # bytes that must be read or written
    plain: Call | None = None  # the usual way to write it in torch, where the twin is not that


class Inputs:
    """The same random tensors for every back end, in the type that its ops take."""

    def __init__(self, ops: TorchOps, shapes: Shapes) -> None:
        self.ops, self.shapes, self._generator = ops, shapes, torch.Generator(ops.device).manual_seed(0)
        self.stored = 2 if ops.rounds else 4  # bytes for a weight, key or value

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.ops.device)

    def activations(self, *shape: int) -> Tensor:
        return self.normal(*shape).to(self.ops.dtype)

    def layers(self, rows: int, inputs: int, outputs: int, activation: Activation = "none") -> Iterator[Linear]:
        count = self.shapes.layers if rows == self.shapes.decode else 1
        weight, bias = self.normal(outputs, inputs) / inputs**0.5, self.normal(outputs)
        layers = [Linear(weight.clone(), bias, activation) for _ in range(count)]
        for layer in layers:  # packs it
            self.ops.linear(torch.zeros(1, inputs, device=self.ops.device), layer)
        return cycle(layers)

    def norm(self) -> Norm:
        return Norm(1 + self.normal(self.shapes.width) / 10, self.normal(self.shapes.width), 1e-5)


def linear(given: Inputs, rows: int, factor: int, activation: Activation) -> Work:
    width = given.shapes.width
    x, layers = given.activations(rows, width), given.layers(rows, width, factor * width, activation)
    traffic = factor * width * width * given.stored + (1 + factor) * x.nbytes
    return Work(lambda: given.ops.linear(x, next(layers)), 2 * factor * rows * width * width, traffic)


def add_norm(given: Inputs, rows: int) -> Work:
    width, norm = given.shapes.width, given.norm()
    stream, x, layers = (
        given.normal(rows, width),
        given.activations(rows, 4 * width),
        given.layers(rows, 4 * width, width),
    )
    traffic = 4 * width * width * given.stored + x.nbytes + 3 * stream.nbytes
    return Work(lambda: given.ops.add_norm(stream, x, next(layers), norm)[1], 8 * rows * width * width, traffic)


def norm(given: Inputs, rows: int) -> Work:
    x = given.normal(rows, given.shapes.width)
    return Work(partial(given.ops.norm, x, given.norm()), 0, 2 * x.nbytes)


def rotate(given: Inputs, rows: int) -> Work:
    x, angles = given.activations(rows, given.shapes.width // HEAD, HEAD), given.normal(rows, HEAD // 2)
    return Work(partial(given.ops.rotate, x, angles.cos(), angles.sin()), 0, 2 * x.nbytes)


def attend(given: Inputs, kind: str) -> Work:
    """Queries after a shared prefix: all their tokens, or the last of each. For an encoder, sequences on their own."""
    ops, shapes = given.ops, given.shapes
    prefix, heads = 0 if kind == "encoder" else shapes.prefix, shapes.width // HEAD
    rows = shapes.decode if kind == "decode" else (shapes.prefill - prefix) // shapes.query
    ends = prefix + shapes.query * np.arange(1, rows + 1)
    slots, stop = np.arange(ends[-1]), np.concatenate([np.full(prefix, ends[-1]), np.repeat(ends, shapes.query)])
    first, ranges = stop - shapes.query if kind == "encoder" else slots, Ranges(len(slots) // PAGE + 1)
    ranges.show(slots, first, stop)
    cache, (q, k, v) = ops.new_cache(len(ranges.page_first), heads, HEAD), given.activations(3, len(slots), heads, HEAD)

    def call(places: Ints) -> Call:
        tile = STEP_TILE if ops.capturable and len(places) < len(slots) else ops.tile  # as the engine's steps have it
        plan = ranges.plan(places, places, tile, ops.device)
        return partial(ops.attend, q[places], k[places], v[places], cache, plan, HEAD**-0.5)

    call(slots)()  # fills the cache
    places = ends - 1 if kind == "decode" else slots
    seen = int((np.searchsorted(places, stop) - np.searchsorted(places, first)).sum())
    traffic = 2 * len(slots) * shapes.width * given.stored + 4 * q[places].nbytes
    return Work(call(places), 4 * seen * shapes.width, traffic)


def _vocabulary(given: Inputs, rows: int) -> tuple[Tensor, Vocabulary, int, int]:
    size, width = given.shapes.vocabulary, given.shapes.width
    vocabulary = Vocabulary(given.normal(size, width) / width**0.5, None, torch.zeros(width, device=given.ops.device))
    return given.normal(rows, width), vocabulary, 2 * rows * size * width, size * width * given.stored


def score(given: Inputs, rows: int) -> Work:
    """Two labels a row. The plain way is a matrix product, log-softmax and gather."""
    hidden, vocabulary, operations, traffic = _vocabulary(given, rows)
    targets = np.arange(2 * rows)
    owners, tokens = upload([targets // 2, targets * 97 % len(vocabulary.weight)], given.ops.device)
    weight, columns = vocabulary.weight.to(given.ops.dtype), tokens.long().view(rows, 2)

    def plain() -> Tensor:
        return F.log_softmax(product(hidden.to(weight.dtype), weight), 1, dtype=torch.float32).gather(1, columns)

    return Work(lambda: given.ops.score(hidden, vocabulary, owners, tokens).targets, operations, traffic, plain)


def logits(given: Inputs, rows: int) -> Work:
    """Back ends may shift a row's logits, so each is taken less its first."""
    hidden, vocabulary, operations, traffic = _vocabulary(given, rows)

    def call() -> Tensor:
        found = given.ops.logits(hidden, vocabulary)
        return found[:, :: len(vocabulary.weight) // 64] - found[:, :1]

    return Work(call, operations, traffic + 4 * rows * len(vocabulary.weight))


def matmul(given: Inputs, rows: int) -> Work:
    """A weight's gradient in training: neither factor is packed beforehand, and both are transposed."""
    width = given.shapes.width
    gradient, x = given.activations(rows, 4 * width), given.activations(rows, width)
    call = partial(getattr(given.ops, "matmul", product), gradient.T, x.T)
    return Work(call, 8 * rows * width * width, gradient.nbytes + x.nbytes + 4 * width * width * x.itemsize)


def cases(shapes: Shapes) -> dict[str, Callable[[Inputs], Work]]:
    """By the op's name and the shape's."""
    found: dict[str, Callable[[Inputs], Work]] = {}
    for shape, rows in (("prefill", shapes.prefill), ("decode", shapes.decode)):
        found |= {
            f"linear {shape}": partial(linear, rows=rows, factor=3, activation="none"),
            f"linear+gelu {shape}": partial(linear, rows=rows, factor=4, activation="gelu_tanh"),
            f"add_norm {shape}": partial(add_norm, rows=rows),
            f"norm {shape}": partial(norm, rows=rows),
            f"rotate {shape}": partial(rotate, rows=rows),
            f"attend {shape}": partial(attend, kind=shape),
            f"score {shape}": partial(score, rows=shapes.scored if shape == "prefill" else rows),
        }
    return found | {
        "logits decode": partial(logits, rows=shapes.decode),
        "attend encoder": partial(attend, kind="encoder"),
        "matmul training": partial(matmul, rows=shapes.prefill),
    }
