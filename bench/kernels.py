"""`bench kernels`: each op is checked against its twin, then timed beside it and against the measured ceilings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from statistics import median

import torch

from kshot.bench.cases import SHAPES, Call, Inputs, Shapes, Work, cases
from kshot.bench.ceilings import TRIAL_SECONDS, Ceilings, call_seconds, measure_ceilings
from kshot.bench.report import Columns, Report, Row, spread
from kshot.kernels.backends import choose_device, choose_ops, fastest_precision
from kshot.kernels.strict import strict_products
from kshot.kernels.twins import TorchOps

ERRORS = {"fp32": 1e-5, "int16": 2e-3, "fp16": 4e-3, "bf16": 3e-2}  # allowed, as a share of the largest value
COLUMNS: Columns = {
    "": ("case", ""),
    "error": ("error", ".1e"),
    "ms": ("milliseconds", ".3f"),
    "spread": ("spread", ".0%"),
    "x twin": ("lead_over_twin", ".2f"),
    "x plain torch": ("lead_over_plain", ".2f"),
    "of matrix rate": ("share_of_matrix_rate", ".0%"),
    "of bandwidth": ("share_of_bandwidth", ".0%"),
    "scratch MB": ("scratch_bytes", "MB"),
    "plain's MB": ("plain_scratch_bytes", "MB"),
}


def error_of(work: Work, case: Callable[[Inputs], Work], shapes: Shapes, device: torch.device) -> float:
    """How far the work's first result is from the fp32 twin's, as a share of the largest value."""
    right = case(Inputs(TorchOps(device), shapes)).call()
    return float((work.call().float() - right).abs().max() / right.abs().max())


def scratch_bytes(call: Call, device: torch.device) -> int | None:
    """What a call allocates on a GPU, its result included."""
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    call()
    return torch.cuda.max_memory_allocated(device) - before


def measure(name: str, ops: TorchOps, precision: str, ceilings: Ceilings, tiny: bool) -> Row:
    device, trial = ops.device, 0.0 if tiny else TRIAL_SECONDS
    shapes = SHAPES["tiny" if tiny else device.type]
    case = cases(shapes)[name]
    work = case(Inputs(ops, shapes))
    row: Row = {"case": name, "error": error_of(work, case, shapes, device)}
    if not row["error"] <= ERRORS[precision]:
        return row | {"failure": f"{name} differs from its twin by {row['error']:.2g}"}
    seconds = median(times := call_seconds(work.call, device, trial))
    twin = case(Inputs(TorchOps(device, ops.dtype), shapes))
    row |= {
        "milliseconds": 1000 * seconds,
        "spread": spread(times),
        "lead_over_twin": median(call_seconds(twin.call, device, trial)) / seconds,
        "share_of_matrix_rate": work.operations / seconds / ceilings.limit(precision) or None,
        "share_of_bandwidth": work.traffic / seconds / ceilings.bytes_per_second,
        "scratch_bytes": scratch_bytes(work.call, device),
    }
    if work.plain:
        row["lead_over_plain"] = median(call_seconds(work.plain, device, trial)) / seconds
        row["plain_scratch_bytes"] = scratch_bytes(work.plain, device)
    return row


def add_kernels(report: Report, device: torch.device, precision: str, ceilings: Ceilings, tiny: bool) -> None:
    ops = choose_ops(device, precision)
    with torch.no_grad(), strict_products(device):
        rows = [measure(name, ops, precision, ceilings, tiny) for name in cases(SHAPES["tiny"])]
    report.add("kernels", f"Kernels: {ops.name}, {precision}", rows, COLUMNS)


def run(out: Path, device: str = "auto", precision: str = "auto", tiny: bool = False) -> None:
    where = choose_device(device)
    precision = fastest_precision(where) if precision == "auto" else precision
    ceilings, shapes = measure_ceilings(where, tiny), SHAPES["tiny" if tiny else where.type]
    report = Report(out, where, precision=precision, shapes=asdict(shapes), ceilings=asdict(ceilings))
    print(ceilings)
    add_kernels(report, where, precision, ceilings, tiny)
    report.finish()
