"""The stack's ops as training needs them: differentiable, with dropout, in mixed precision."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kshot.engine.training.attention import Attention
from kshot.engine.training.dropout import Dropout
from kshot.errors import KshotError
from kshot.kernels import native
from kshot.kernels.backends import DTYPES, choose_ops
from kshot.kernels.layers import Linear
from kshot.kernels.plan import Plan
from kshot.kernels.twins import TorchOps, activate


def training_precision(device: torch.device, requested: str = "auto") -> str:
    """For `auto`, the fastest that the device has hardware for."""
    if requested != "auto":
        return requested
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
    capabilities = torch.cpu.get_capabilities()
    if native.instruction_sets() and not capabilities.get("amx_bf16"):
        return "int16"
    return "bf16" if capabilities.get("amx_bf16") or capabilities.get("avx512_bf16") else "fp32"


class Int16Product(torch.autograd.Function):
    """`x @ weight.T + bias`, with this product and both of its gradients' in 16-bit integers."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, ops: native.NativeOps) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.ops = ops
        return ops.matmul(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        gradient = gradient.contiguous()
        bias_gradient = gradient.sum(0) if ctx.needs_input_grad[2] else None
        return ctx.ops.matmul(gradient, weight.T), ctx.ops.matmul(gradient.T, x.T), bias_gradient, None


class Arithmetic:
    """How matrix products are done: in int16, under autocast, or in fp32. Parameters are always fp32."""

    def __init__(self, device: torch.device, precision: str = "auto") -> None:
        self.device, self.name = device, training_precision(device, precision)
        if self.name not in ("int16", *DTYPES):
            raise KshotError(f"unknown precision {precision}: choose auto, int16, {', '.join(DTYPES)}")
        self._native = choose_ops(device, "int16") if self.name == "int16" else None

    def autocast(self) -> torch.autocast:
        half = self.name in ("fp16", "bf16")
        return torch.autocast(self.device.type, DTYPES[self.name] if half else None, enabled=half)

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return Int16Product.apply(x, weight, bias, self._native) if self._native else F.linear(x, weight, bias)


@dataclass(frozen=True)
class Rates:
    """Of dropout."""

    hidden: float = 0.0
    attention: float = 0.0
    head: float = 0.0


class TrainingOps(TorchOps):
    """The ops of one pass."""

    name = "training"

    def __init__(self, arithmetic: Arithmetic, attention: Attention, dropout: Dropout, rate: float) -> None:
        super().__init__(arithmetic.device)
        self._arithmetic, self._attention, self._dropout, self._rate = arithmetic, attention, dropout, rate

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        return activate(self._arithmetic.product(x, layer.weight, layer.bias), layer)

    def dropout(self, x: Tensor) -> Tensor:
        return self._dropout(x, self._rate)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, cache: Tensor | None, plan: Plan, scale: float) -> Tensor:
        return self._attention(q, k, v, scale)
