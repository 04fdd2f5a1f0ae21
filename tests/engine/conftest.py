import pytest

from kshot.engine import Engine
from kshot.kernels.native import instruction_sets


@pytest.fixture(params=["fp32", "int16"] if instruction_sets() else ["fp32"])
def engine(request, tiny_model):
    """A tiny GPT-2 on the CPU, on the twins and on the C++ kernels."""
    return Engine.load(tiny_model("gpt2"), "cpu", request.param)
