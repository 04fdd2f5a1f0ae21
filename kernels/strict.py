"""Keeps the caller's torch settings from loosening the engine's matrix products."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def strict_products(device: torch.device) -> Iterator[None]:
    """Within it, fp32 products are IEEE (no TF32, no autocast) and 16-bit products are summed in fp32.

    torch has only process-wide switches for this. Those that are loose are tightened, and put back afterwards.
    """
    matmul: Any = torch.backends.cuda.matmul if device.type == "cuda" else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    wanted: dict[str, Any] = {} if matmul.fp32_precision in ("ieee", "none") else {"fp32_precision": "ieee"}
    if device.type == "cuda":
        shortcuts = "fp16_accumulation", "fp16_reduced_precision_reduction", "bf16_reduced_precision_reduction"
        wanted |= {f"allow_{name}": False for name in shortcuts if getattr(matmul, f"allow_{name}")}
    with ExitStack() as restore:
        for name, value in wanted.items():
            restore.callback(setattr, matmul, name, getattr(matmul, name))
            setattr(matmul, name, value)
        if torch.is_autocast_enabled(device.type):
            restore.enter_context(torch.autocast(device.type, enabled=False))
        yield
