"""What the device can do at best, measured, and how much arithmetic a model's work needs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from kshot.engine.meters import milliseconds
from kshot.engine.stack import Stack
from kshot.kernels.backends import choose_ops, fastest_precision
from kshot.kernels.layers import Linear
from kshot.kernels.strict import strict_products
from kshot.kernels.twins import TorchOps

PRODUCTS = {"cpu": [(1024, 768, 3072), (2048, 2048, 2048)], "cuda": [(8192, 768, 3072), (8192, 4096, 4096)]}
STREAM_BYTES = 1 << 29  # far more than any cache
TRIALS = 5
TRIAL_SECONDS = 0.03


def call_seconds(call: Callable[[], object], device: torch.device, trial: float = TRIAL_SECONDS) -> list[float]:
    """A call's time in each of several trials. A short call is repeated, so that the clock's own cost is lost."""
    call()
    count = max(1, int(1000 * trial / milliseconds(call, device)))

    def repeated() -> None:
        for _ in range(count):
            call()

    return [milliseconds(repeated, device) / count / 1000 for _ in range(TRIALS)]


@dataclass(frozen=True)
class Ceilings:
    operations_per_second: dict[str, float]  # by precision; a multiply-add is two operations
    bytes_per_second: float

    def limit(self, precision: str) -> float:
        """For int16 it is at least twice fp32's, so that a slow kernel of kshot's cannot lower its own bar."""
        rates = self.operations_per_second
        if precision == "int16":
            return max(rates["int16"], 2 * rates["fp32"])
        return rates.get(precision, max(rates.values()))  # a GPU's two 16-bit types have one rate

    def __str__(self) -> str:
        rates = ", ".join(f"{name} {rate / 1e9:,.0f} GOP/s" for name, rate in self.operations_per_second.items())
        return f"Measured ceilings: {rates}, memory {self.bytes_per_second / 1e9:,.1f} GB/s"


@torch.no_grad()
def measure_ceilings(device: torch.device, tiny: bool = False) -> Ceilings:
    """The best rate of large matrix products in each precision, and that of reading a large array."""
    shapes, trial = ([(64, 64, 64)], 0.0) if tiny else (PRODUCTS[device.type], TRIAL_SECONDS)

    def rate(ops: TorchOps, rows: int, inputs: int, outputs: int) -> float:
        x = torch.randn(rows, inputs, device=device, dtype=ops.dtype)
        layer = Linear(torch.randn(outputs, inputs, device=device))
        return 2 * rows * inputs * outputs / min(call_seconds(lambda: ops.linear(x, layer), device, trial))

    with strict_products(device):
        precisions = dict.fromkeys(["fp32", fastest_precision(device)])
        tried = {name: [choose_ops(device, name), *[TorchOps(device)] * (name == "fp32")] for name in precisions}
        rates = {name: max(rate(ops, *shape) for ops in every for shape in shapes) for name, every in tried.items()}
    array = torch.ones(1024 if tiny else STREAM_BYTES // 4, device=device)
    return Ceilings(rates, array.nbytes / min(call_seconds(array.sum, device, trial)))


def needed_operations(stack: Stack, tokens: int, reads: int) -> int:
    """The matrix products of `tokens` distinct tokens, `reads` of which are read at the top. Attention is left out.

    The last layer needs only keys and values for the others.
    """
    block, config = stack.blocks[0], stack.config
    weights = sum(layer.weight.numel() for layer in (block.qkv, block.out, block.up, block.down))
    keys_and_values = 2 * config.kv_heads * config.head_dim * config.width
    head = stack.parameters["vocabulary.weight"].numel() if "vocabulary.weight" in stack.parameters else 0
    each_token = (config.layers - 1) * weights + keys_and_values
    return 2 * (tokens * each_token + reads * (weights - keys_and_values + head))
