"""Cost beside quality: a system's time, memory and energy, the Pareto frontier, and when training pays."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from kshot.eval.analysis.systems import System
from kshot.eval.store import Record

MEMORY = ("allocated_bytes", "reserved_bytes", "nvml_bytes", "nvml_device_bytes", "resident_bytes")


@dataclass(frozen=True)
class Cost:
    """Means over a system's cells; None where nothing was measured. Times are seconds."""

    device: str | None  # None where the cells ran on different hardware; no time is then given
    bulk: float | None  # for each prediction, when the whole split is scored at once
    single: float | None  # median, for one example alone
    single_p95: float | None
    training: float | None
    memory: dict[str, float]  # peak bytes, by the name of each measure
    training_memory: dict[str, float]
    joules: float | None  # for each prediction
    training_joules: float | None

    @classmethod
    def of(cls, system: System) -> "Cost":
        devices = {device(cell) for cell in system.cells}
        cells = system.cells if len(devices) == 1 else ()
        costs, trainings = [cell["cost"] for cell in cells], [cell.get("training") or {} for cell in cells]
        latencies, each = [cost.get("latency") or {} for cost in costs], 1 / system.dataset.n
        return cls(
            devices.pop() if cells else None,
            _mean(costs, "seconds", each),
            _mean(latencies, "median_ms", 1e-3),
            _mean(latencies, "p95_ms", 1e-3),
            _mean(trainings, "seconds"),
            _memory(costs),
            _memory(trainings),
            _mean(costs, "energy_joules", each),
            _mean(trainings, "energy_joules"),
        )

    def total(self, predictions: int) -> float | None:
        """Training, and then this many predictions in bulk."""
        return None if self.bulk is None else (self.training or 0) + self.bulk * predictions


def device(cell: Record) -> str:
    """The hardware that the cell's times belong to."""
    hardware = cell.get("hardware") or {}
    return str(hardware.get("name") or "")


def per_device_hour(system: System) -> float | None:
    """The headline metric over the hours that training and scoring the split took."""
    seconds = Cost.of(system).total(system.dataset.n)
    return system.score / (seconds / 3600) if seconds and system.score is not None else None


def pareto(costs: Sequence[float], merits: Sequence[float]) -> list[int]:
    """The points, cheapest first, that no other beats on one count while matching on the other."""
    frontier: list[int] = []
    for i in sorted(range(len(costs)), key=lambda i: (costs[i], -merits[i])):
        last = frontier[-1] if frontier else i
        if merits[i] > merits[last] or (costs[i], merits[i]) == (costs[last], merits[last]):
            frontier.append(i)
    return frontier


def break_even(trained: Cost, prompted: Cost) -> tuple[float | None, float | None]:
    """The predictions past which training has cost less time than prompting, served singly and in bulk.

    Infinite where prompting is as fast; None where a time is missing, or the two ran on different hardware.
    """

    def predictions(own: float | None, other: float | None) -> float | None:
        if own is None or other is None or trained.training is None or trained.device != prompted.device:
            return None
        return trained.training / (other - own) if other > own else float("inf")

    return predictions(trained.single, prompted.single), predictions(trained.bulk, prompted.bulk)


def _mean(records: Iterable[Record], key: str, scale: float = 1.0) -> float | None:
    values = [record[key] for record in records if record.get(key) is not None]
    return fmean(values) * scale if values else None


def _memory(records: Sequence[Record]) -> dict[str, float]:
    return {name: peak for name in MEMORY if (peak := _mean(records, name)) is not None}
