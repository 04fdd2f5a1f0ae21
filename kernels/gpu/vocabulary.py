# mypy: allow-untyped-defs
"""Label scoring: the vocabulary product and its softmax, with logits that never leave the registers.

The vocabulary is cut into *splits*, more of them when rows are few, so that every multiprocessor has work. One kernel
summarises each split for each row, a second merges the summaries, and a third computes the targets' own logits.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kshot.kernels.gpu.launch import blocks, launch
from kshot.kernels.twins import Scored

FEW_ROWS = 64
FEW = {"ROWS": 32, "TOKENS": 128, "DEPTH": 64, "num_warps": 4, "num_stages": 3}  # bound by reading the vocabulary
MANY = {"ROWS": 128, "TOKENS": 128, "DEPTH": 32, "num_warps": 4, "num_stages": 4}  # bound by the tensor cores
IEEE = {"ROWS": 64, "TOKENS": 64, "DEPTH": 16, "num_warps": 4, "num_stages": 2}  # fp32, which has no tensor cores
PROGRAMS = 2048  # aimed at: several waves on any card, so that the last, partly filled one costs little
ROW_GROUP = 8  # row tiles that run side by side, and so share the vocabulary's tiles in the L2 cache
MOST_SPLITS = tl.constexpr(512)
TARGET_BLOCK = tl.constexpr(1024)
FLOOR = tl.constexpr(-1e38)  # a finite start for a running maximum, so that logits of -inf add 0, not NaN


@triton.jit
def _logits(hidden, weight, bias, row, token, rows, tokens, width, DEPTH: tl.constexpr):
    """[row, token], and -inf past the last token. Indices past the end read the last one again, and need no mask."""
    depth = tl.arange(0, DEPTH)
    hidden += tl.minimum(row, rows - 1).to(tl.int64)[:, None] * width + depth[None, :]
    weight += tl.minimum(token, tokens - 1).to(tl.int64)[None, :] * width + depth[:, None]
    logits = tl.zeros([row.shape[0], token.shape[0]], tl.float32)
    for start in range(0, width, DEPTH):
        left = tl.load(hidden + start, depth[None, :] < width - start, 0.0)
        right = tl.load(weight + start, depth[:, None] < width - start, 0.0)
        logits = tl.dot(left, right, logits, input_precision="ieee")
    return logits + tl.load(bias + token, token < tokens, -math.inf)[None, :]


@triton.jit(do_not_specialize=["rows", "tokens", "span"])
def summarise_kernel(
    hidden, weight, bias, summaries, leaders, rows, tokens, width, span,
    ROWS: tl.constexpr, TOKENS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """For each row and split of `span` tokens: the two largest logits, the sum of exp(logit - largest), the leader."""
    first_row = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * ROWS
    if first_row >= rows:
        return
    row, split = first_row + tl.arange(0, ROWS), tl.program_id(1)
    top, second = tl.full([ROWS], FLOOR, tl.float32), tl.full([ROWS], FLOOR, tl.float32)
    total, leader = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.int32)
    for start in range(split * span, tl.minimum(split * span + span, tokens), TOKENS):
        token = start + tl.arange(0, TOKENS)
        logits = _logits(hidden, weight, bias, row, token, rows, tokens, width, DEPTH)
        tile_top = tl.max(logits, 1)
        tile_leader = tl.min(tl.where(logits == tile_top[:, None], token[None, :], tokens - 1), 1)
        tile_second = tl.max(tl.where(token[None, :] == tile_leader[:, None], -math.inf, logits), 1)
        leader = tl.where(tile_top > top, tile_leader, leader)
        second = tl.maximum(tl.minimum(top, tile_top), tl.maximum(second, tile_second))
        new_top = tl.maximum(top, tile_top)
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(logits - new_top[:, None]), 1)
        top = new_top
    entry = row.to(tl.int64) * tl.num_programs(1) + split
    tl.store(summaries + 3 * entry, top, row < rows)
    tl.store(summaries + 3 * entry + 1, second, row < rows)
    tl.store(summaries + 3 * entry + 2, total, row < rows)
    tl.store(leaders + entry, leader, row < rows)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(summaries, leaders, normaliser, best, best_logprob, margin, splits):
    row, split = tl.program_id(0).to(tl.int64), tl.arange(0, MOST_SPLITS)
    entry = summaries + 3 * (row * splits + split)
    tops, seconds = tl.load(entry, split < splits, FLOOR), tl.load(entry + 1, split < splits, FLOOR)
    top = tl.max(tops)
    winner = tl.min(tl.where(tops == top, split, splits - 1))
    log_total = tl.log(tl.sum(tl.load(entry + 2, split < splits, 0.0) * tl.exp(tops - top)))
    tl.store(normaliser + row, top + log_total)
    tl.store(best + row, tl.load(leaders + row * splits + winner))
    tl.store(best_logprob + row, -log_total)
    tl.store(margin + row, top - tl.max(tl.where(split == winner, seconds, tops)))


@triton.jit(do_not_specialize=["rows", "tokens"])
def targets_kernel(hidden, weight, bias, normaliser, rows, tokens, out, width):
    target = tl.program_id(0)
    row, token = tl.load(rows + target).to(tl.int64), tl.load(tokens + target).to(tl.int64)
    sums = tl.zeros([TARGET_BLOCK], tl.float32)
    for start in range(0, width, TARGET_BLOCK):
        depth = start + tl.arange(0, TARGET_BLOCK)
        left = tl.load(hidden + row * width + depth, depth < width, 0.0).to(tl.float32)
        sums += left * tl.load(weight + token * width + depth, depth < width, 0.0).to(tl.float32)
    logprob = tl.sum(sums) + tl.load(bias + token) - tl.load(normaliser + row)
    tl.store(out + target, tl.where(logprob > 0, 0.0, logprob))  # its sum was rounded in another order than the tile's


def score(hidden: Tensor, weight: Tensor, bias: Tensor, rows: Tensor, tokens: Tensor) -> Scored:
    """`TorchOps.score` from contiguous hidden [rows, width] and weight [vocabulary, width], and the fp32 bias."""
    (count, width), size = hidden.shape, len(weight)
    tiles = IEEE if hidden.dtype == torch.float32 else FEW if count <= FEW_ROWS else MANY
    row_tiles = max(1, blocks(count, tiles["ROWS"]))
    wanted_splits = min(MOST_SPLITS.value, blocks(PROGRAMS, row_tiles))
    span = blocks(size, tiles["TOKENS"] * wanted_splits) * tiles["TOKENS"]
    splits = blocks(size, span)

    summaries, leaders = bias.new_empty(count, splits, 3), bias.new_empty(count, splits, dtype=torch.int32)
    grid = min(row_tiles, ROW_GROUP), splits, blocks(count, tiles["ROWS"] * ROW_GROUP)
    launch(summarise_kernel, grid, hidden, weight, bias, summaries, leaders, count, size, width, span, **tiles)
    normaliser, best_logprob, margin = (bias.new_empty(count) for _ in range(3))
    best, targets = bias.new_empty(count, dtype=torch.int64), bias.new_empty(len(rows))
    launch(merge_kernel, (count,), summaries, leaders, normaliser, best, best_logprob, margin, splits)
    launch(targets_kernel, (len(rows),), hidden, weight, bias, normaliser, rows, tokens, targets, width)
    return Scored(targets, best, best_logprob, margin)


@triton.jit(do_not_specialize=["bias", "rows", "tokens"])
def logits_kernel(
    hidden, weight, bias, out, rows, tokens, width, ROWS: tl.constexpr, TOKENS: tl.constexpr, DEPTH: tl.constexpr
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    tile = _logits(hidden, weight, bias, row, token, rows, tokens, width, DEPTH)
    inside = (row < rows)[:, None] & (token < tokens)[None, :]
    tl.store(out + row.to(tl.int64)[:, None] * tokens + token[None, :], tile, inside)


def logits(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """fp32 [rows, vocabulary] from 16-bit factors, for sampling. A 16-bit result would lose more than the product."""
    (rows, width), tokens = hidden.shape, len(weight)
    out = bias.new_empty(rows, tokens)
    grid = blocks(rows, FEW["ROWS"]), blocks(tokens, FEW["TOKENS"])
    launch(logits_kernel, grid, hidden, weight, bias, out, rows, tokens, width, **FEW)
    return out
