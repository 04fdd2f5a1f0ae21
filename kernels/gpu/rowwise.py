# mypy: allow-untyped-defs
"""The kernels between matrix products. Each makes one trip to memory and computes in fp32.

They are bound by memory, so a layer's options are arguments, not constants: each compiles once for each type.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kshot.kernels.gpu.launch import blocks, launch
from kshot.kernels.layers import Linear, Norm

BLOCK = tl.constexpr(1024)  # elements that a program takes at a time
ACTIVATIONS = ("none", "gelu", "gelu_tanh", "relu", "silu", "tanh")
GELU, GELU_TANH, RELU, SILU, TANH = map(tl.constexpr, range(1, len(ACTIVATIONS)))


@triton.jit
def _activated(x, activation):
    if activation == GELU:
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif activation == GELU_TANH:  # (1 + tanh(u)) / 2 is sigmoid(2u)
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif activation == RELU:
        x = tl.where(x < 0, 0.0, x)  # tl.maximum would hide NaN
    elif activation == SILU:
        x = x * tl.sigmoid(x)
    elif activation == TANH:
        x = 2 * tl.sigmoid(2 * x) - 1
    return x


@triton.jit
def _biased(product, bias, columns, inside):
    return tl.load(product + columns, inside, 0.0).to(tl.float32) + tl.load(bias + columns, inside, 0.0)


@triton.jit(do_not_specialize=["activation", "gated"])
def bias_activation_kernel(product, bias, out, width, activation, gated):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    product += row * width * (1 + gated)
    x = _activated(_biased(product, bias, columns, inside), activation)
    if gated != 0:
        x *= _biased(product, bias, columns + width, inside)
    tl.store(out + row * width + columns, x, inside)


def bias_activation(product: Tensor, bias: Tensor, layer: Linear) -> Tensor:
    """Finishes a layer from its bare, contiguous product [rows, out], which it may overwrite."""
    out = product.new_empty(len(product), product.shape[1] // 2) if layer.gated else product
    rows, width = out.shape
    options = ACTIVATIONS.index(layer.activation), int(layer.gated)
    launch(bias_activation_kernel, (rows, blocks(width, BLOCK.value)), product, bias, out, width, *options)
    return out


@triton.jit
def _added(stream, product, bias, columns, width):
    return tl.load(stream + columns, columns < width, 0.0) + _biased(product, bias, columns, columns < width)


@triton.jit(do_not_specialize=["rms", "replaces_stream"])
def add_norm_kernel(stream, product, bias, gain, shift, new_stream, normed, width, eps, rms, replaces_stream):
    """A row is read three times, the later two from the cache, so one tile serves every width."""
    row = tl.program_id(0).to(tl.int64) * width
    stream, product = stream + row, product + row
    lanes = tl.arange(0, BLOCK)
    mean = 0.0
    if rms == 0:
        sums = tl.zeros([BLOCK], tl.float32)
        for start in range(0, width, BLOCK):
            sums += _added(stream, product, bias, start + lanes, width)
        mean = tl.sum(sums) / width
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        centred = tl.where(start + lanes < width, _added(stream, product, bias, start + lanes, width) - mean, 0.0)
        squares += centred * centred
    scale = tl.rsqrt(tl.sum(squares) / width + eps)
    for start in range(0, width, BLOCK):
        columns = start + lanes
        inside = columns < width
        x = _added(stream, product, bias, columns, width)
        y = (x - mean) * scale * tl.load(gain + columns, inside) + tl.load(shift + columns, inside)
        tl.store(new_stream + row + columns, tl.where(replaces_stream != 0, y, x), inside)
        tl.store(normed + row + columns, y, inside)


def add_norm(stream: Tensor, product: Tensor, bias: Tensor, norm: Norm, shift: Tensor) -> tuple[Tensor, Tensor]:
    """The new fp32 stream, and its norm in the product's type. All are contiguous [rows, width]."""
    rows, width = stream.shape
    outputs = torch.empty_like(stream), torch.empty_like(product)
    options = float(norm.eps), int(norm.rms), int(norm.replaces_stream)
    launch(add_norm_kernel, (rows,), stream, product, bias, norm.weight, shift, *outputs, width, *options)
    return outputs


@triton.jit
def rotate_kernel(x, cos, sin, row_stride, head_stride, heads, pairs):
    row = tl.program_id(0).to(tl.int64)
    index = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = index < heads * pairs
    pair = index % pairs
    x += row * row_stride + index // pairs * head_stride + pair
    a, b = tl.load(x, inside).to(tl.float32), tl.load(x + pairs, inside).to(tl.float32)
    c, s = tl.load(cos + row * pairs + pair, inside), tl.load(sin + row * pairs + pair, inside)
    tl.store(x, a * c - b * s, inside)
    tl.store(x + pairs, b * c + a * s, inside)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Turns x [rows, heads, dim] in place, by contiguous cos and sin [rows, pairs]."""
    (rows, heads, _), pairs = x.shape, cos.shape[1]
    launch(rotate_kernel, (rows, blocks(heads * pairs, BLOCK.value)), x, cos, sin, *x.stride()[:2], heads, pairs)
