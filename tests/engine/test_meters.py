import json
import os
import threading
from types import SimpleNamespace

import numpy as np
import pynvml
import pytest
import torch

from kshot.engine import meters, nvml
from kshot.engine.meters import GPU_FIGURES, Meter, Peak, hardware, latency
from tests.engine.fake_nvml import FakeCard, FakeNvml
from tests.gpu import DEVICE, needs_gpu

MB = 2**20
UUIDS = ["0a1b2c3d-0000-4000-8000-000000000000", "9f8e7d6c-1111-4111-8111-111111111111"]


@pytest.fixture
def library(monkeypatch):
    """Two cards, under a torch that numbers them as CUDA does."""
    cards = [FakeCard(f"GPU-{UUIDS[i]}", (i + 1) * 5000 * MB, {1: MB, os.getpid(): (i + 1) * 900 * MB}) for i in (0, 1)]
    fake = FakeNvml(cards)

    def properties(device):
        name = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[device.index]
        uuid = UUIDS[int(name)] if name.isdecimal() else name[4:]
        return SimpleNamespace(uuid=uuid, name="Card", major=8, minor=6, multi_processor_count=82, total_memory=MB)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setattr(pynvml, "nvmlLib", fake)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(meters, "SHORTEST_ENERGY", 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: 300 * MB)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda device: 400 * MB)
    for name in ("synchronize", "empty_cache", "reset_peak_memory_stats"):
        monkeypatch.setattr(torch.cuda, name, lambda *device: None)
    nvml._handle.cache_clear()
    yield fake
    nvml._handle.cache_clear()


def cost_on(library, device="cuda:0"):
    with Meter(device) as meter:
        for i, card in enumerate(library.cards):
            card.millijoules += (i + 1) * 1500
    cost = meter.cost()
    assert set(cost["missing"]) == {name for name, value in cost.items() if value is None}
    assert 0 not in cost.values()
    return cost


def test_the_three_memories_each_have_their_own_name(library):
    cost = cost_on(library)
    assert [cost[name] for name in GPU_FIGURES] == [300 * MB, 400 * MB, 900 * MB, 5000 * MB, 1.5]


@pytest.mark.parametrize(
    ("visible", "device", "card"),
    [("1", "cuda:0", 1), ("1,0", "cuda:0", 1), ("1,0", "cuda:1", 0), (f"GPU-{UUIDS[1]}", "cuda:0", 1)],
)
def test_the_card_is_matched_by_uuid(library, monkeypatch, visible, device, card):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    cost = cost_on(library, device)
    assert (cost["nvml_bytes"], cost["energy_joules"]) == ((card + 1) * 900 * MB, (card + 1) * 1.5)


def test_a_mig_instance_has_memory_but_no_energy(library, monkeypatch):
    library.cards[1].uuid = f"MIG-{UUIDS[1]}"
    library.failures["nvmlDeviceGetTotalEnergyConsumption"] = pynvml.NVML_ERROR_NOT_SUPPORTED
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", library.cards[1].uuid)
    cost = cost_on(library)
    assert (cost["nvml_bytes"], cost["missing"]) == (1800 * MB, {"energy_joules": "NVML: Not Supported"})


@pytest.mark.parametrize(
    ("processes", "reason"),
    [
        ({}, "container"),
        ({1: MB}, "container"),
        ({os.getpid(): pynvml.NVML_VALUE_NOT_AVAILABLE_ulonglong.value}, "WSL"),
    ],
    ids=["none listed", "host ids", "not available"],
)
def test_without_the_process_only_the_device_figure_is_given(library, processes, reason):
    library.cards[0].processes = processes
    cost = cost_on(library)
    assert (cost["nvml_bytes"], cost["nvml_device_bytes"]) == (None, 5000 * MB)
    assert reason in cost["missing"]["nvml_bytes"]


@pytest.mark.parametrize(
    ("function", "lost"),
    [
        ("nvmlDeviceGetComputeRunningProcesses_v3", {"nvml_bytes"}),
        ("nvmlDeviceGetMemoryInfo_v2", {"nvml_device_bytes"}),
        ("nvmlInitWithFlags", {"nvml_bytes", "nvml_device_bytes", "energy_joules"}),
    ],
)
def test_an_unsupported_query_loses_only_its_figures(library, function, lost):
    library.failures[function] = pynvml.NVML_ERROR_NOT_SUPPORTED
    assert cost_on(library)["missing"] == dict.fromkeys(lost, "NVML: Not Supported")


def test_a_driver_too_old_for_a_query_loses_only_its_figure(library):
    library.failures["nvmlDeviceGetComputeRunningProcesses_v3"] = pynvml.NVML_ERROR_FUNCTION_NOT_FOUND
    assert set(cost_on(library)["missing"]) == {"nvml_bytes"}


def test_energy_is_null_when_the_counter_cannot_resolve_it(library, monkeypatch):
    with Meter("cuda:0") as meter:
        pass
    assert "did not advance" in meter.cost()["missing"]["energy_joules"]
    monkeypatch.setattr(meters, "SHORTEST_ENERGY", 3600)
    assert "too coarse" in cost_on(library)["missing"]["energy_joules"]


def test_hardware_names_the_card(library):
    library.failures["nvmlDeviceGetEnforcedPowerLimit"] = pynvml.NVML_ERROR_NOT_SUPPORTED
    found = json.loads(json.dumps(hardware("cuda:1")))
    assert (found["name"], found["gpu"]["capability"], found["gpu"]["driver"]) == ("Card", "8.6", "580.65.06")
    assert found["gpu"]["missing"] == {"power_limit_watts": "NVML: Not Supported"}


def test_a_peak_between_start_and_stop_is_sampled():
    readings, passed = [1, 9, 2], threading.Event()

    def read():
        if len(readings) == 1:
            passed.set()
            return readings[0]
        return readings.pop(0)

    peak = Peak(read, period=0.001)
    passed.wait()
    assert peak.stop() == 9


def test_the_resident_peak_starts_afresh_and_gpu_figures_are_null_on_the_cpu():
    with Meter("cpu") as first:
        block = np.ones(200 * MB, np.uint8)
    del block
    with Meter("cpu") as second:
        pass
    cost = json.loads(json.dumps(second.cost()))
    assert first.cost()["resident_bytes"] - cost["resident_bytes"] > 150 * MB
    assert cost["missing"] == dict.fromkeys(GPU_FIGURES, "measured only on a GPU")
    assert hardware("cpu")["gpu"] is None


def test_an_error_in_the_block_passes_through_and_ends_the_threads(library):
    with pytest.raises(KeyError), Meter("cuda:0"):
        raise KeyError
    assert "kshot-meter" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(("device", "clock"), [("cpu", "wall"), ("cuda:0", "cuda_events")])
def test_latency_keeps_the_warm_up_apart(library, monkeypatch, device, clock):
    spent = []

    class Event:
        """As CUDA's: its time can be read only if it was made for timing, and has been waited for."""

        def __init__(self, enable_timing=False):
            self.timed, self.complete = enable_timing, False

        def record(self, stream):
            self.at = sum(spent)

        def synchronize(self):
            self.complete = True

        def elapsed_time(self, end):
            assert self.timed and end.timed and end.complete
            return end.at - self.at

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    monkeypatch.setattr(meters, "time", SimpleNamespace(perf_counter=lambda: sum(spent) / 1000 * (clock == "wall")))
    found = latency(spent.append, [5000, *range(101)], device)
    assert (found.pop("clock"), found.pop("missing")) == (clock, {})
    assert found == pytest.approx({"median_ms": 50, "p95_ms": 95, "p99_ms": 99, "warmup_ms": 5000, "calls": 101})


def test_latency_of_one_example_is_null():
    found = latency(str, ["only"], "cpu")
    assert (found["median_ms"], found["calls"]) == (None, 0)
    assert set(found["missing"]) == {"median_ms", "p95_ms", "p99_ms"}


@needs_gpu
def test_peaks_on_a_real_card_start_afresh():
    with Meter(DEVICE) as first:
        torch.ones(512 * MB, dtype=torch.uint8, device=DEVICE)
    with Meter(DEVICE) as second:
        pass
    assert first.cost()["allocated_bytes"] - second.cost()["allocated_bytes"] >= 500 * MB
    assert first.cost()["reserved_bytes"] >= first.cost()["allocated_bytes"]
