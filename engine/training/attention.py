"""Differentiable attention, with dropout, over packed sequences of different lengths."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kshot.engine.packing import Extents
from kshot.engine.training.dropout import Dropout, PooledDropout
from kshot.kernels.plan import Ints, upload

# The padded scores that take as long as starting one more group. On a GPU launches cost more than any padding.
GROUP_COST = {"cpu": 2_000, "cuda": 50_000_000}

Flash = Callable[..., Tensor]


@cache
def find_flash(device: torch.device, head_dim: int) -> Flash | None:
    """A variable-length kernel that the device can run: flash-attn's if it is installed, and otherwise torch's."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0) or head_dim % 8 or head_dim > 128:
        return None
    if find_spec("flash_attn"):
        try:
            from flash_attn import flash_attn_varlen_func

            return partial(flash_attn_varlen_func, deterministic=True)
        except ImportError as error:
            logging.getLogger(__name__).warning("flash-attn does not load (%s), so torch's attention is used", error)
    return torch_flash if torch.backends.cuda.is_flash_attention_available() else None


def torch_flash(*arguments: Tensor | int, dropout_p: float, softmax_scale: float, causal: bool) -> Tensor:
    """The kernel behind torch's nested tensors, in flash-attn's signature. `varlen_attn` calls it without dropout."""
    return torch.ops.aten._flash_attention_forward(*arguments, dropout_p, causal, False, scale=softmax_scale)[0]


def group_by_length(lengths: Ints, group_cost: int) -> list[Ints]:
    """Sequences to pad together: a group ends where padding the rest to its longest would cost more than another."""
    order = np.argsort(-lengths, kind="stable")
    squares = lengths[order] ** 2
    starts = [0]
    for i in range(1, len(order)):
        saved = squares[starts[-1]] - squares[i]
        if saved * (len(order) - i) > group_cost and saved > squares[i] // 2:
            starts.append(i)
    return np.split(order, starts[1:])


@dataclass(frozen=True)
class Layout:
    """Groups of padded sequences. Indices count (token, head) rows, and padding repeats a sequence's last token."""

    queries: Tensor  # the groups' [sequence, head, query], joined
    keys: Tensor  # likewise
    back: Tensor  # where each packed query's row is among `queries`
    masks: list[Tensor]  # for each group, [sequences or 1, 1, queries or 1, keys]: 0 or -inf
    shapes: list[tuple[int, int, int]]  # for each group: sequences, queries, keys


class Attention:
    """One pass's attention. Queries are all the tokens, or one token a sequence that sees the whole of it."""

    def __init__(self, extents: Extents, causal: bool, dropout: Dropout, rate: float, flash: Flash | None) -> None:
        self.extents, self.causal, self.dropout, self.rate, self.flash = extents, causal, dropout, rate, flash
        self._layouts: dict[int, Layout] = {}

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """q [queries, heads, dim] and k, v [tokens, kv heads, dim] -> [queries, heads * dim]"""
        q, k = q.to(v.dtype), k.to(v.dtype)  # a norm on each head leaves them in fp32
        if (repeats := q.shape[1] // k.shape[1]) > 1:
            k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
        if self.flash and v.dtype != torch.float32:
            return self._flash(self.flash, q, k, v, scale).flatten(1)
        return self._grouped(q, k, v, scale).view(len(q), -1)

    def _flash(self, flash: Flash, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        bounds, longest, whole = self.extents.bounds, self.extents.longest, len(q) == len(k)
        asking = bounds if whole else torch.arange(len(bounds), dtype=bounds.dtype, device=q.device)
        return flash(
            *(q, k, v, asking, bounds, longest if whole else 1, longest),
            dropout_p=self.rate,
            softmax_scale=scale,
            causal=self.causal and whole,
        )

    def _grouped(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        _, heads, dim = q.shape
        if len(q) not in self._layouts:
            self._layouts[len(q)] = self._layout(len(q) == len(k), q)
        layout = self._layouts[len(q)]

        def groups(x: Tensor, index: Tensor, axis: int) -> list[Tensor]:
            parts = x.flatten(0, 1).index_select(0, index)
            sizes = [shape[0] * heads * shape[axis] for shape in layout.shapes]
            pieces = parts.split_with_sizes(sizes) if len(sizes) > 1 else [parts]
            return [
                piece.view(shape[0], heads, shape[axis], -1) for piece, shape in zip(pieces, layout.shapes, strict=True)
            ]

        factors = groups(q, layout.queries, 1), groups(k, layout.keys, 2), groups(v, layout.keys, 2), layout.masks
        if self.rate and isinstance(dropout := self.dropout, PooledDropout):
            starts = groups(dropout.starts(len(q), heads), layout.queries, 1)
            mixed = [
                dropout.at(start, torch.add(mask, a @ b.mT, alpha=scale).softmax(-1), self.rate) @ c
                for a, b, c, mask, start in zip(*factors, starts, strict=True)
            ]
        else:
            mixed = [
                F.scaled_dot_product_attention(*group, self.rate, scale=scale) for group in zip(*factors, strict=True)
            ]
        rows = [group.reshape(-1, dim) for group in mixed]
        return (torch.cat(rows) if len(rows) > 1 else rows[0]).index_select(0, layout.back)

    def _layout(self, whole: bool, q: Tensor) -> Layout:
        heads, every_length = np.arange(q.shape[1])[:, None], self.extents.lengths
        starts = np.cumsum(every_length) - every_length
        queries, keys, masks, shapes = [], [], [], []
        for group in group_by_length(every_length, GROUP_COST[q.device.type]):
            lengths = every_length[group, None, None]
            places = np.arange(lengths.max())
            keys.append(((starts[group, None, None] + np.minimum(places, lengths - 1)) * len(heads) + heads).ravel())
            queries.append(keys[-1] if whole else (group[:, None, None] * len(heads) + heads).ravel())
            hidden = places > places[None, :, None] if whole and self.causal else places >= lengths
            masks.append(torch.from_numpy(np.where(hidden, -np.inf, 0)[:, None]).to(q.device, q.dtype))
            shapes.append((len(group), len(places) if whole else 1, len(places)))
        joined = np.concatenate(queries)
        back = np.unique(joined, return_index=True)[1]  # a real row comes before its repeats
        query_rows, key_rows, back_rows = upload([joined, np.concatenate(keys), back], q.device)
        return Layout(query_rows, key_rows, back_rows, masks, shapes)
