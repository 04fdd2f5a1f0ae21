"""Chooses the ops for a device and a precision."""

from __future__ import annotations

import logging
from importlib.util import find_spec

import torch

from kshot.errors import KshotError
from kshot.kernels import native
from kshot.kernels.twins import TorchOps

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
PRECISIONS = ("auto", "int16", *DTYPES)


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """`auto` is the current CUDA device if there is one, and otherwise the CPU."""
    kind, _, index = str(name).partition(":")
    if kind == "auto":
        kind = "cuda" if torch.cuda.is_available() else "cpu"
    if kind not in ("cpu", "cuda") or not (index == "" or index.isdecimal()):
        raise KshotError(f"unknown device {name}: choose auto, cpu, cuda or cuda:N")
    if kind == "cpu":
        return torch.device("cpu")
    if int(index or 0) >= torch.cuda.device_count():
        raise KshotError(f"there is no device {name}: torch sees {torch.cuda.device_count()} GPUs here")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def fastest_precision(device: torch.device) -> str:
    """What `auto` tries before fp32."""
    if device.type == "cuda":
        return "fp16"
    return "int16" if native.instruction_sets() else "fp32"


def choose_ops(device: torch.device, precision: str) -> TorchOps:
    if precision == "int16":
        if device.type != "cpu" or not native.instruction_sets():
            raise KshotError("int16 needs kshot's C++ kernels and a CPU with AVX2: use the precision auto")
        return native.NativeOps()
    if precision not in DTYPES:
        raise KshotError(f"unknown precision {precision}: choose {', '.join(PRECISIONS)}")
    if device.type == "cpu" and precision == "fp32" and native.instruction_sets():
        return native.NativeOps("fp32")
    if device.type == "cuda":
        if find_spec("triton") and torch.cuda.get_device_capability(device) >= (8, 0):
            from kshot.kernels.gpu.ops import TritonOps

            return TritonOps(device, DTYPES[precision])
        logging.getLogger(__name__).warning("the GPU kernels need Triton and sm_80 or newer: computing in plain torch")
    return TorchOps(device, DTYPES[precision])
