"""Keeps each contender in a process of its own, so that its memory is its own and runs can still take turns."""

from __future__ import annotations

import gc
import multiprocessing
import pkgutil
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from typing import Any

import torch

from kshot.bench.contenders import Contender
from kshot.bench.jobs import Answer, Batch, Job
from kshot.engine.meters import Meter, latency, milliseconds

_hosted: dict[str, Contender] = {}  # in each host


class ThisProcess(Executor):
    def submit(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(call(*args, **kwargs))
        return future


class Hosts:
    """`hosts[name]` is an executor that lasts until the `with` block ends. Every process has as many threads."""

    def __init__(self, one_process: bool = False) -> None:
        self.separate = not one_process
        self._executors: dict[str, Executor] = {}

    def __getitem__(self, name: str) -> Executor:
        if self.separate and name not in self._executors:
            context, threads = multiprocessing.get_context("spawn"), torch.get_num_threads()
            self._executors[name] = ProcessPoolExecutor(1, context, _prepare, (threads,))
        return self._executors[name] if self.separate else ThisProcess()

    def __enter__(self) -> Hosts:
        return self

    def __exit__(self, *exception: object) -> None:
        for executor in self._executors.values():
            executor.shutdown(cancel_futures=True)


def _prepare(threads: int) -> None:
    torch.set_num_threads(threads)


def load(name: str, kind: str, job: Job, options: dict[str, Any]) -> None:
    """`kind` is `module:Class` among the contenders."""
    if job.device.type == "cuda":
        torch.cuda.set_device(job.device)
    _hosted[name] = pkgutil.resolve_name(f"kshot.bench.contenders.{kind}")(job, **options)


def unload(name: str) -> None:
    if name in _hosted:
        _hosted.pop(name).close()
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def check(name: str, batch: Batch, warm_up: Batch) -> dict[int, Answer]:
    contender = _hosted[name]
    contender.start()
    found = contender.answer(batch)
    contender.warm_up(warm_up)
    return dict(zip(batch, found, strict=True))


def timed_run(name: str, batches: Sequence[Batch], device: torch.device) -> tuple[dict[str, Any], dict[int, Answer]]:
    """The meter's figures, with `fixed_seconds` and `work_seconds`, and the answers."""
    contender, found = _hosted[name], dict[int, Answer]()

    def work() -> None:
        for batch in batches:
            found.update(zip(batch, contender.work(batch), strict=False))

    with Meter(device) as meter:
        fixed, rest = milliseconds(contender.start, device), milliseconds(work, device)
    return meter.cost() | {"fixed_seconds": fixed / 1000, "work_seconds": rest / 1000}, found


def describe(name: str, batches: Sequence[Batch]) -> dict[str, Any]:
    return _hosted[name].describe(batches)


def single_items(name: str, items: Batch, device: torch.device) -> dict[str, Any]:
    """The latency of one item at a time, once the prefix is cached."""
    _hosted[name].start()
    return latency(lambda i: _hosted[name].work([i]), items, device)
