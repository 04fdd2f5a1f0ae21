import pytest
import torch

from kshot.kernels.strict import strict_products


def test_cublas_switches_are_tightened_and_put_back(loose_cublas):
    matmul = torch.backends.cuda.matmul
    with pytest.raises(KeyError), strict_products(torch.device("cuda", 0)):
        assert [getattr(matmul, name) for name in loose_cublas] == ["ieee", False, False]
        raise KeyError
    assert {name: getattr(matmul, name) for name in loose_cublas} == loose_cublas


def test_the_callers_autocast_does_not_reach_the_products():
    x = torch.ones(2, 2)
    with torch.autocast("cpu", torch.bfloat16):
        with strict_products(x.device):
            assert (x @ x).dtype == torch.float32
        assert (x @ x).dtype == torch.bfloat16
