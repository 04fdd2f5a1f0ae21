"""Compiles the kernels for a card that need not be here: `python -m tests.kernels.compile_gpu 80 86` prints JSON.

The real ops are called on CPU tensors, with each launch turned into a compilation, so the kernels get the same
argument types and specialisations as on the card. It is a process of its own because Triton decides at import whether
it interprets or compiles.
"""

import json
import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from kshot.engine.graphs import STEP_TILE
from kshot.kernels.backends import DTYPES
from kshot.kernels.gpu import attention, rowwise, vocabulary
from kshot.kernels.gpu.launch import COMPILER
from kshot.kernels.gpu.ops import TritonOps
from kshot.kernels.layers import Linear, Norm, Vocabulary
from kshot.kernels.plan import Ranges, upload

CPU = torch.device("cpu")


def call_every_configuration(ops, rows, shortfall=0):
    """Widths that fall short of a multiple of 16 get binaries of their own, with narrower loads."""
    width = 64 - shortfall
    x, layer = torch.zeros(rows, width), Linear(torch.zeros(width, width), None, "gelu", gated=rows % 2 == 0)
    ops.linear(x, layer)
    ops.add_norm(x, x, Linear(layer.weight), Norm(torch.ones(width), None, 1e-5, rms=rows % 2 == 0))
    words = Vocabulary(torch.zeros(1001, width), None, torch.zeros(width))
    ops.score(x, words, *upload([np.arange(rows)] * 2, CPU))
    ops.logits(x, words)
    for dim in (block - shortfall for block in attention.HEAD_BLOCKS):
        q, k, v = torch.zeros(rows, 3, 2, dim, dtype=ops.dtype).unbind(1)
        ops.rotate(q, *torch.zeros(2, rows, dim // 2))
        for tile in (ops.tile, STEP_TILE):
            plan = Ranges.packed(np.array([rows]), causal=True).plan(np.arange(rows), np.arange(rows), tile, CPU)
            ops.attend(q, k, v, ops.new_cache(1, 2, dim), plan, 1.0)
            ops.attend(q, k, v, None, plan, 1.0)


def compile_all(capability):
    """One record for each distinct binary, with the case that needed it."""
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_stream=lambda _: 0)
    driver.get_current_device = lambda: capability  # Triton keeps its binaries by device
    triton.runtime.driver.set_active(driver)
    records, case = {}, {}

    def compile_only(kernel, grid, *arguments, **options):
        binary = kernel.warmup(*arguments, grid=grid, **options, **COMPILER)
        if binary.hash not in records:
            ptx = binary.asm["ptx"]
            records[binary.hash] = case | {
                "kernel": binary.name,
                "options": options,
                "shared": binary.metadata.shared,
                "tensor_cores": "mma.sync" in ptx or "wgmma.mma_async" in ptx,
                "prefetches": "cp.async.cg" in ptx,
            }

    attention.launch = rowwise.launch = vocabulary.launch = compile_only
    for name, dtype in DTYPES.items():
        for rows in (3, vocabulary.FEW_ROWS + 1, 1, 16, 34, 1024):
            case.update(capability=capability, precision=name, aligned=True)
            call_every_configuration(TritonOps(CPU, dtype), rows)
    case.update(precision="fp16", aligned=False)
    for rows in (3, vocabulary.FEW_ROWS + 1):
        call_every_configuration(TritonOps(CPU, torch.float16), rows, shortfall=12)
    return list(records.values())


if __name__ == "__main__":
    print(json.dumps([record for capability in sys.argv[1:] for record in compile_all(int(capability))]))
