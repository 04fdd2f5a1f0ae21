# mypy: allow-untyped-defs
"""Attention as a `Plan` describes it: a program takes some queries of one head, and reads only their tile's pages.

A plan's tensors are slices of one buffer, at any offset. Left to itself Triton would compile again for each pattern
of alignment among them, and for row counts of 1 or a multiple of 16; `do_not_specialize` names those arguments.
"""

import math
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from kshot.errors import KshotError
from kshot.kernels import plan as plans
from kshot.kernels.gpu.launch import blocks, launch
from kshot.kernels.plan import Plan

PAGE = tl.constexpr(plans.PAGE)
NOWHERE = tl.constexpr(int(plans.NOWHERE))
STORE_BLOCK = tl.constexpr(1024)
SCAN = tl.constexpr(1024)  # slots
HEAD_BLOCKS = (64, 128, 256)  # a head is padded to the first that holds it
WIDE_TILE, NARROW_TILE = 64, 16


@triton.jit(do_not_specialize=["slots"])
def store_kernel(cache, k, v, slots, k_stride, v_stride, width):
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if slot < 0:
        return
    columns = tl.program_id(1) * STORE_BLOCK + tl.arange(0, STORE_BLOCK)
    inside = columns < width
    cache += slot * 2 * width + columns
    tl.store(cache, tl.load(k + token * k_stride + columns, inside), inside)
    tl.store(cache + width, tl.load(v + token * v_stride + columns, inside), inside)


def store(cache: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> None:
    """Copies k and v [tokens, kv heads, dim] into cache [pages, PAGE, 2, kv heads, dim]. Slot -1 is skipped."""
    tokens, heads, dim = k.shape
    grid = tokens, blocks(heads * dim, STORE_BLOCK.value)
    launch(store_kernel, grid, cache, k, v, slots, k.stride(0), v.stride(0), heads * dim)


@triton.jit
def _slots(pages, start, end, lanes):
    """The slots of a list of pages, from its entry `start` on, and which of them come before its entry `end`."""
    entry = start + lanes // PAGE
    return tl.load(pages + entry, entry < end, 0) * PAGE + lanes % PAGE, entry < end


@triton.jit
def _end_of_common(pages, first, stop, begin, end, lowest, highest):
    """Where the list's leading pages, which all queries see whole, end. They are a shared prefix, as a rule."""
    lanes = tl.arange(0, SCAN)
    common, scanned = begin, begin
    while common == scanned:
        slot, listed = _slots(pages, scanned, end, lanes)
        seen = listed & (tl.load(first + slot, listed, 0) <= lowest) & (highest < tl.load(stop + slot, listed, 0))
        common += tl.min(tl.where(seen, SCAN, lanes)) // PAGE
        scanned += SCAN // PAGE
    return common


@triton.jit
def _absorbed(products, values, scale, top, total, mixed):
    """One step of online softmax, in base 2."""
    new_top = tl.maximum(top, tl.max(products, 1) * scale)
    weights, kept = tl.exp2(products * scale - new_top[:, None]), tl.exp2(top - new_top)
    mixed = tl.dot(weights.to(values.dtype), values, mixed * kept[:, None], input_precision="ieee")
    return new_top, total * kept + tl.sum(weights, 1), mixed


@triton.jit(do_not_specialize=["places", "first", "stop", "offsets", "pages", "queries", "heads", "group"])
def attend_kernel(
    q, k, v, out, places, first, stop, offsets, pages,
    q_stride, k_stride, v_stride, queries, heads, group, dim, tile, scale,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, DIM: tl.constexpr, COMMON: tl.constexpr,
):  # fmt: skip
    """A query at place -1 sees nothing and gives zeros."""
    first_row = tl.program_id(0) // heads * QUERIES
    head = tl.program_id(0) % heads  # so heads that share keys run side by side
    rows = first_row.to(tl.int64) + tl.arange(0, QUERIES)
    lanes, channels = tl.arange(0, KEYS), tl.arange(0, DIM)[None, :]
    real = (rows < queries)[:, None] & (channels < dim)
    asking = tl.load(q + rows[:, None] * q_stride + head * dim + channels, real, 0.0)
    place = tl.load(places + rows, rows < queries, -1)
    lowest, highest = tl.min(tl.where(place < 0, NOWHERE, place)), tl.max(place)
    k, v = k + head // group * dim, v + head // group * dim

    top = tl.full([QUERIES], -1e38, tl.float32)  # finite, so that a block which a query does not see adds 0, not NaN
    total = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, DIM], tl.float32)
    begin, end = tl.load(offsets + first_row // tile), tl.load(offsets + first_row // tile + 1)
    if COMMON:
        common = _end_of_common(pages, first, stop, begin, end, lowest, highest)
        common -= (common - begin) % (KEYS // PAGE)
        for start in range(begin, common, KEYS // PAGE):
            slot = (tl.load(pages + start + lanes // PAGE) * PAGE + lanes % PAGE).to(tl.int64)[:, None]
            keys = tl.load(k + slot * k_stride + channels, channels < dim, 0.0)
            values = tl.load(v + slot * v_stride + channels, channels < dim, 0.0)
            products = tl.dot(asking, tl.trans(keys), input_precision="ieee")
            top, total, mixed = _absorbed(products, values, scale, top, total, mixed)
        begin = common
    for start in range(begin, end, KEYS // PAGE):
        slot, listed = _slots(pages, start, end, lanes)
        since, until = tl.load(first + slot, listed, 0), tl.load(stop + slot, listed, 0)
        # Slots that the tile does not see are not read: they may hold anything, and 0 times NaN is NaN.
        wanted = ((since <= highest) & (lowest < until))[:, None] & (channels < dim)
        keys = tl.load(k + slot.to(tl.int64)[:, None] * k_stride + channels, wanted, 0.0)
        values = tl.load(v + slot.to(tl.int64)[:, None] * v_stride + channels, wanted, 0.0)
        sees = (since[None, :] <= place[:, None]) & (place[:, None] < until[None, :])
        products = tl.where(sees, tl.dot(asking, tl.trans(keys), input_precision="ieee"), -math.inf)
        top, total, mixed = _absorbed(products, values, scale, top, total, mixed)
    mixed = tl.where(place[:, None] < 0, 0.0, mixed / tl.where(total == 0, 1.0, total)[:, None])
    tl.store(out + (rows[:, None] * heads + head) * dim + channels, mixed, real)


@cache
def configuration(dtype: torch.dtype, tile: int, dim: int) -> dict[str, int]:
    """Sizes that keep a program in its registers, and in the 99 KB of shared memory that an RTX 3090 gives it."""
    if dim > HEAD_BLOCKS[-1]:
        raise KshotError(f"the GPU kernels take heads of up to {HEAD_BLOCKS[-1]} values, not {dim}: use the device cpu")
    if tile % NARROW_TILE:
        raise ValueError(f"a plan's tile must be a multiple of {NARROW_TILE}, not {tile}")
    padded = next(block for block in HEAD_BLOCKS if block >= dim)
    if dtype == torch.float32:
        queries, keys = NARROW_TILE, max(plans.PAGE, 2048 // padded)
    elif tile % WIDE_TILE or padded > 128:
        queries, keys = NARROW_TILE, min(64, 8192 // padded)
    else:
        queries, keys = WIDE_TILE, 4096 // padded
    # A page's number, its slots' ranges and their keys are three dependent loads: four stages prefetch them all.
    return {
        "QUERIES": queries,
        "KEYS": keys,
        "DIM": padded,
        "COMMON": queries == WIDE_TILE,
        "num_warps": 4,
        "num_stages": 4,
    }


def attend(q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float) -> Tensor:
    """q [queries, heads, dim] over k and v [slots, kv heads, dim], each contiguous within a row."""
    queries, heads, dim = q.shape
    out = q.new_empty(queries, heads * dim)
    indices = plan.places, plan.first, plan.stop, plan.offsets, plan.pages
    sizes = q.stride(0), k.stride(0), v.stride(0), queries, heads, heads // k.shape[1], dim
    options = configuration(q.dtype, plan.tile, dim)
    grid = (blocks(queries, options["QUERIES"]) * heads,)
    launch(attend_kernel, grid, q, k, v, out, *indices, *sizes, plan.tile, scale / math.log(2), **options)
    return out
