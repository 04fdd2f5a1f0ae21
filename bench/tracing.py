"""A profiler trace with a named range for each op. The names are added from outside, so the engine never pays."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from kshot.atomic import replacing
from kshot.kernels.twins import TorchOps


class NamedOps:
    """Stands for a set of ops, and runs each in a range of its name."""

    def __init__(self, ops: TorchOps) -> None:
        self._ops = ops

    @classmethod
    def around(cls, ops: TorchOps) -> TorchOps:
        return cast(TorchOps, cls(ops))

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._ops, name)
        return record_function(f"kshot.{name}")(found) if callable(found) else found


@contextmanager
def tracing(path: Path, device: torch.device) -> Iterator[None]:
    """Writes Chrome's trace format, which Perfetto opens."""
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device.type == "cuda")]) as profiler:
        yield
    with replacing(path) as partial:
        profiler.export_chrome_trace(str(partial))
