"""The cases of `bench kernels` under pytest-benchmark. The file is not among the default tests: name it to run it."""

import pytest
import torch

from kshot.bench.cases import SHAPES, Inputs, cases
from kshot.bench.kernels import ERRORS, error_of
from kshot.engine.meters import milliseconds
from kshot.kernels.backends import choose_device, choose_ops, fastest_precision
from kshot.kernels.twins import TorchOps

DEVICE = choose_device()
CASES = cases(SHAPES[DEVICE.type])


@pytest.mark.parametrize("backend", ["kernel", "twin"])
@pytest.mark.parametrize("name", CASES)
def test_op(benchmark, name, backend):
    precision, shapes = fastest_precision(DEVICE), SHAPES[DEVICE.type]
    ops = choose_ops(DEVICE, precision)
    benchmark.group = name
    with torch.no_grad():
        work = CASES[name](Inputs(ops if backend == "kernel" else TorchOps(DEVICE, ops.dtype), shapes))
        assert error_of(work, CASES[name], shapes, DEVICE) <= ERRORS[precision]
        benchmark(milliseconds, work.call, DEVICE)  # which waits for the device
