"""A stand-in for libnvidia-ml, as its API reference describes it. The real pynvml runs on top of it."""

from dataclasses import dataclass, field

import pynvml


@dataclass
class FakeCard:
    uuid: str
    used: int
    processes: dict = field(default_factory=dict)  # process id -> bytes
    millijoules: int = 7_000_000


class FakeNvml:
    """Each call returns a status and writes through its pointers. A handle is a card's index, plus 1."""

    def __init__(self, cards):
        self.cards, self.initialised, self.failures = cards, False, {}

    def __getattr__(self, name):
        def call(*arguments):
            if name in self.failures:
                return self.failures[name]
            if not self.initialised and name != "nvmlInitWithFlags":
                return pynvml.NVML_ERROR_UNINITIALIZED
            return getattr(type(self), f"_{name}")(self, *arguments) or pynvml.NVML_SUCCESS

        return call

    def _card(self, handle):
        return self.cards[pynvml.cast(handle, pynvml.c_void_p).value - 1]

    def _nvmlInitWithFlags(self, flags):
        self.initialised = True

    def _nvmlDeviceGetHandleByUUID(self, uuid, handle):
        uuids = [card.uuid.encode() for card in self.cards]
        if uuid.value not in uuids:
            return pynvml.NVML_ERROR_NOT_FOUND
        pynvml.c_void_p.from_buffer(handle._obj).value = uuids.index(uuid.value) + 1

    def _nvmlDeviceGetMemoryInfo_v2(self, handle, memory):
        memory._obj.used = self._card(handle).used

    def _nvmlDeviceGetComputeRunningProcesses_v3(self, handle, count, infos):
        processes = dict(self._card(handle).processes)
        room, count._obj.value = count._obj.value, len(processes)
        if room < len(processes):
            return pynvml.NVML_ERROR_INSUFFICIENT_SIZE
        for i, (pid, used) in enumerate(processes.items()):
            infos[i].pid, infos[i].usedGpuMemory = pid, used

    def _nvmlDeviceGetTotalEnergyConsumption(self, handle, energy):
        energy._obj.value = self._card(handle).millijoules

    def _nvmlDeviceGetEnforcedPowerLimit(self, handle, milliwatts):
        milliwatts._obj.value = 350_000

    def _nvmlSystemGetDriverVersion(self, version, length):
        version.value = b"580.65.06"
