"""Time, memory and energy, with one interface for CPU and GPU. A figure that cannot be had is None, with the reason."""

from __future__ import annotations

import platform
import re
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from kshot.engine.nvml import Card, Unavailable

Readers = dict[str, Callable[[], Any]]

GPU_FIGURES = ("allocated_bytes", "reserved_bytes", "nvml_bytes", "nvml_device_bytes", "energy_joules")
RESIDENT_PERIOD = 0.01  # seconds between samples
NVML_PERIOD = 0.1  # its queries go through the driver, as kernel launches do
SHORTEST_ENERGY = 0.5  # seconds; the card's counter moves in steps, which would swamp a shorter span


class Peak:
    """The largest value of a reading, sampled at the start, at the end, and by a thread in between."""

    def __init__(self, read: Callable[[], int], period: float) -> None:
        self._read, self._period = read, period
        self._largest, self._reason = 0, ""
        self._stopped = threading.Event()
        self._sample()
        self._thread = threading.Thread(target=self._watch, name="kshot-meter", daemon=True)
        self._thread.start()

    def _sample(self) -> None:
        try:
            self._largest = max(self._largest, self._read())
        except Unavailable as reason:
            self._reason = str(reason)

    def _watch(self) -> None:
        while not self._stopped.wait(self._period):
            self._sample()

    def stop(self) -> int:
        self._stopped.set()
        self._thread.join()
        self._sample()
        if not self._largest:
            raise Unavailable(self._reason)
        return self._largest


class Meter:
    """Measures a `with` block. Peaks start afresh at its start, so what ran before does not count.

    Resident memory is sampled: resetting the kernel's own peak would falsify it for whoever watches the process.
    """

    def __init__(self, device: torch.device | str) -> None:
        self.device = torch.device(device)

    def __enter__(self) -> Meter:
        process = psutil.Process()
        gpu = self._start_gpu() if self.device.type == "cuda" else dict.fromkeys(GPU_FIGURES, _no_gpu)
        self._readers = {"resident_bytes": Peak(lambda: process.memory_info().rss, RESIDENT_PERIOD).stop} | gpu
        self._start = time.perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
        finally:
            self.seconds = time.perf_counter() - self._start
            self._figures = _read_all(self._readers)

    def cost(self) -> dict[str, Any]:
        """`seconds`, `resident_bytes` and `GPU_FIGURES` of the finished block; `missing` explains each None."""
        return {"seconds": self.seconds, **self._figures}

    def _start_gpu(self) -> Readers:
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()  # or blocks that earlier work left in torch's pool would count as reserved
        torch.cuda.reset_peak_memory_stats(self.device)
        card = Card(self.device)
        return {
            "energy_joules": partial(self._energy, card, _read_all({"joules": card.joules})),
            "allocated_bytes": partial(torch.cuda.max_memory_allocated, self.device),
            "reserved_bytes": partial(torch.cuda.max_memory_reserved, self.device),
            "nvml_bytes": Peak(card.process_bytes, NVML_PERIOD).stop,
            "nvml_device_bytes": Peak(card.device_bytes, NVML_PERIOD).stop,
        }

    def _energy(self, card: Card, before: dict[str, Any]) -> float:
        if before["missing"]:
            raise Unavailable(before["missing"]["joules"])
        if self.seconds < SHORTEST_ENERGY:
            raise Unavailable(f"NVML's energy counter is too coarse for less than {SHORTEST_ENERGY} s")
        if (joules := card.joules() - before["joules"]) <= 0:
            raise Unavailable("NVML's energy counter did not advance")
        return joules


def _no_gpu() -> None:
    raise Unavailable("measured only on a GPU")


def _read_all(readers: Readers) -> dict[str, Any]:
    figures, missing = {}, {}
    for name, read in readers.items():
        try:
            figures[name] = read()
        except Unavailable as reason:
            figures[name], missing[name] = None, str(reason)
    return figures | {"missing": missing}


def milliseconds(call: Callable[[], object], device: torch.device) -> float:
    """The time of one call, host work included, from an idle device until it is idle again. CUDA events on a GPU."""
    if device.type != "cuda":
        began = time.perf_counter()
        call()
        return (time.perf_counter() - began) * 1000
    stream = torch.cuda.current_stream(device)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize(device)
    start.record(stream)
    call()
    end.record(stream)
    end.synchronize()
    return start.elapsed_time(end)


def latency[Item](call: Callable[[Item], object], items: Iterable[Item], device: torch.device | str) -> dict[str, Any]:
    """Times `call(item)` for each item. The first warms up and compiles, and is reported apart.

    No item is used twice, since its second call could be answered from a cache.
    """
    device = torch.device(device)
    times = [milliseconds(partial(call, item), device) for item in items]
    warm = times[1:]
    percentiles = np.percentile(warm, [50, 95, 99]).tolist() if warm else [None] * 3
    figures = dict(zip(("median_ms", "p95_ms", "p99_ms"), percentiles, strict=True))
    figures["warmup_ms"] = times[0] if times else None
    missing = {name: "needs at least two examples" for name, value in figures.items() if value is None}
    clock = "cuda_events" if device.type == "cuda" else "wall"
    return figures | {"calls": len(warm), "clock": clock, "missing": missing}


def hardware(device: torch.device | str) -> dict[str, Any]:
    """What a figure was measured on. `name` is that of the card, or of the processor if the device is the CPU."""
    device = torch.device(device)
    processor = _processor()
    gpu = _gpu(device) if device.type == "cuda" else None
    return {
        "device": str(device),
        "name": gpu["name"] if gpu else processor,
        "cpu": processor,
        "cores": psutil.cpu_count(),
        "threads": torch.get_num_threads(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpu": gpu,
    }


def _processor() -> str:
    """On Linux, `platform.processor()` names only the architecture."""
    table = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.+)", table.read_text(), re.MULTILINE) if table.exists() else None
    return model[1] if model else platform.processor() or platform.machine()


def _gpu(device: torch.device) -> dict[str, Any]:
    properties, card = torch.cuda.get_device_properties(device), Card(device)
    return {
        "name": properties.name,
        "capability": f"{properties.major}.{properties.minor}",
        "multiprocessors": properties.multi_processor_count,
        "memory_bytes": properties.total_memory,
        "cuda": torch.version.cuda,
    } | _read_all({"driver": card.driver, "power_limit_watts": card.power_limit_watts})
