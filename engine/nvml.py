"""What NVIDIA's management library says of the card behind a torch device."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import pynvml
import torch


class Unavailable(Exception):
    """A figure cannot be had. The message says why."""


def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError) as error:
        raise Unavailable(f"NVML: {error}") from error


@cache
def _handle(uuid: str) -> Any:
    """torch gives a UUID without NVML's prefix, which tells a whole card from a MIG instance."""
    pynvml.nvmlInit()
    try:
        return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except pynvml.NVMLError_NotFound:
        return pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")


class Card:
    """Found by UUID, because NVML numbers cards its own way and ignores CUDA_VISIBLE_DEVICES.

    Each reading raises `Unavailable` rather than give 0 for what it does not know.
    """

    def __init__(self, device: torch.device) -> None:
        self.uuid = str(torch.cuda.get_device_properties(device).uuid)

    def _read(self, query: Callable[..., Any], *arguments: Any) -> Any:
        return _ask(query, _ask(_handle, self.uuid), *arguments)

    def process_bytes(self) -> int:
        """This process's memory on the card, its CUDA context included."""
        ours = [p for p in self._read(pynvml.nvmlDeviceGetComputeRunningProcesses) if p.pid == os.getpid()]
        if not ours:
            raise Unavailable("NVML does not list this process, as in a container that hides process ids")
        if not ours[0].usedGpuMemory:
            raise Unavailable("NVML does not know each process's memory here, as under WSL")
        return ours[0].usedGpuMemory

    def device_bytes(self) -> int:
        """All processes' memory on the card. Version 2 of the query leaves out what the driver sets aside."""
        if not (used := self._read(pynvml.nvmlDeviceGetMemoryInfo, pynvml.nvmlMemory_v2).used):
            raise Unavailable("NVML reports no memory in use on a card that is in use")
        return used

    def joules(self) -> float:
        """The whole card's energy since the driver was loaded."""
        return self._read(pynvml.nvmlDeviceGetTotalEnergyConsumption) / 1000

    def power_limit_watts(self) -> float:
        return self._read(pynvml.nvmlDeviceGetEnforcedPowerLimit) / 1000

    def driver(self) -> str:
        _ask(_handle, self.uuid)
        return _ask(pynvml.nvmlSystemGetDriverVersion)
