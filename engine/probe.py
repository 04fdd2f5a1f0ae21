"""A model's hidden states on a few fixed tokens, which depend on no caller's text."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from kshot.engine.packing import Item, pack
from kshot.engine.stack import Stack
from kshot.kernels.layers import Vocabulary
from kshot.kernels.plan import PAGE
from kshot.kernels.twins import TorchOps

LENGTHS = (19, 5)  # more than a page and a tile, and a neighbour that must stay unseen
LARGEST_ERROR = 1e-3  # of the mean size; two right fp32 paths differ by up to a tenth of that


def probe(stack: Stack, ops: TorchOps, lengths: tuple[int, ...]) -> Tensor:
    """[tokens, width] for sequences of those lengths, or as long as the context."""
    config, size = stack.config, len(stack.parameters["tokens.weight"])
    items = [Item((257 + 101 * np.arange(min(length, config.context))) % size) for length in lengths]
    caches = [ops.new_cache(sum(lengths) // PAGE + 1, config.kv_heads, config.head_dim)] * config.layers
    return stack.forward(ops, pack(items, config.causal, ops), caches)


@torch.no_grad()
def agree(stack: Stack, ops: TorchOps, twins: TorchOps) -> bool:
    """Whether fp32 kernels give the twins' hidden states and, if the model has a vocabulary, their scores."""
    pairs = [(probe(stack, ops, LENGTHS), right := probe(stack, twins, LENGTHS))]
    if (weight := stack.parameters.get("vocabulary.weight")) is not None:
        vocabulary = Vocabulary(weight, stack.parameters.get("vocabulary.bias"), right[0])
        rows = torch.arange(len(right), dtype=torch.int32)
        ours, theirs = (each.score(right, vocabulary, rows, rows % len(weight)).targets for each in (ops, twins))
        pairs.append((ours, theirs))
    return all((a - b).abs().mean() <= LARGEST_ERROR * b.abs().mean() for a, b in pairs)
