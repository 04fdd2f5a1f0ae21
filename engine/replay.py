"""CUDA graphs, for runs of small kernels that take longer to launch than to run."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

Forward = Callable[[], Tensor]


class Owner(Protocol):
    """What one thread at a time computes with."""

    device: torch.device


_streams: WeakKeyDictionary[Owner, torch.cuda.Stream] = WeakKeyDictionary()  # cuBLAS keeps a workspace for each


class Recorder:
    """Captures graphs into one pool of memory. So a graph's result lasts only until another is replayed."""

    def __init__(self, owner: Owner) -> None:
        if owner not in _streams:
            _streams[owner] = torch.cuda.Stream(owner.device)
        self._stream, self._pool = _streams[owner], torch.cuda.graph_pool_handle()

    def capture(self, forward: Forward) -> Forward:
        """Records a call that has run before, without running it.

        `torch.cuda.graph` would also wait for the device and empty the allocator's cache, in the middle of the work.
        """
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # other threads may go on using CUDA
            try:
                result = forward()
            finally:
                graph.capture_end()
        return partial(_replay, graph, result)


def _replay(graph: torch.cuda.CUDAGraph, result: Tensor) -> Tensor:
    graph.replay()
    return result


class Replays:
    """The first call of a size runs plainly, which compiles its kernels. The second is captured, and replayed after."""

    def __init__(self, owner: Owner) -> None:
        self._recorder = Recorder(owner)
        self._graphs: dict[Hashable, Forward | None] = {}

    def run(self, size: Hashable, forward: Forward) -> Tensor:
        """Every `forward` of one size must do the same, on tensors that stay where they are."""
        if size not in self._graphs:
            self._graphs[size] = None
            return forward()
        graph = self._graphs[size] = self._graphs[size] or self._recorder.capture(forward)
        return graph()
