"""The one place where kernels are launched."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

COMPILER = {"enable_fp_fusion": True}  # multiply-adds; Triton warns from 3.9 on unless told


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any, **options: Any) -> None:
    """Runs a kernel on its first argument's device. Triton itself would use the current one."""
    if all(grid):
        with torch.cuda.device(first.get_device()):
            kernel[grid](first, *arguments, **options, **COMPILER)


def blocks(count: int, size: int) -> int:
    """How many blocks of `size` hold `count`. It costs the host far less than `triton.cdiv`."""
    return -(-count // size)
