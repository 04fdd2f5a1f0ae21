"""Where the Triton kernels run in tests: on the GPU if there is one, and otherwise in Triton's interpreter."""

import os

import pytest
import torch

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
DTYPES = [
    pytest.param(torch.float32, id="fp32"),
    pytest.param(torch.float16, id="fp16"),
    pytest.param(torch.bfloat16, id="bf16", marks=needs_gpu),  # the interpreter is silently wrong in bf16
]


def pytest_configure():
    """Triton reads this when it is first imported, which torch or transformers may do at any time."""
    if DEVICE.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def triton_ops(monkeypatch):
    """`triton_ops(dtype)` gives the ops on `DEVICE`."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    from kshot.kernels.gpu.ops import TritonOps

    patch_tensor = interpreter._patch_lang_tensor

    def with_index(tensor, scope):  # Triton 3.6 calls int() on an array of one element, which NumPy 2.4 refuses
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", with_index)
    return lambda dtype: TritonOps(DEVICE, dtype)


class PlainRecorder:
    """Replays by calling again. As with a graph, each replay overwrites one result, and capturing runs nothing."""

    def __init__(self, owner):
        pass

    def capture(self, forward):
        results = []

        def replay():
            results.append(forward())
            return results[0].copy_(results[-1])

        return replay


@pytest.fixture
def captures(monkeypatch):
    """The recorder of each capture. They are real on a GPU."""
    from kshot.engine import replay

    seen = []

    class Counting(replay.Recorder if DEVICE.type == "cuda" else PlainRecorder):
        def capture(self, forward):
            seen.append(self)
            return super().capture(forward)

    monkeypatch.setattr(replay, "Recorder", Counting)
    return seen


@pytest.fixture
def loose_cublas():
    """Sets every cuBLAS shortcut, as a caller might have, and gives the settings."""
    matmul = torch.backends.cuda.matmul
    loose = {"fp32_precision": "tf32", "allow_fp16_accumulation": True, "allow_fp16_reduced_precision_reduction": True}
    before = {name: getattr(matmul, name) for name in loose}
    for name, value in loose.items():
        setattr(matmul, name, value)
    yield loose
    for name, value in before.items():
        setattr(matmul, name, value)
