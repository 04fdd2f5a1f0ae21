"""Every configuration that the ops can choose compiles for the RTX 3090, the A100 and the H100."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("triton")

SHARED_KB = {80: 163, 86: 99, 90: 227}  # the most that one block may use, from the CUDA programming guide
PRODUCTS = {"attend_kernel", "summarise_kernel", "logits_kernel"}
OTHERS = {"bias_activation_kernel", "add_norm_kernel", "rotate_kernel", "store_kernel", "targets_kernel"}


@pytest.fixture(scope="module")
def binaries(pytestconfig):
    def compiled(capability):
        command = [sys.executable, "-m", "tests.kernels.compile_gpu", str(capability)]
        options = {"env": os.environ | {"TRITON_INTERPRET": "0"}, "cwd": pytestconfig.rootpath}
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, **options).stdout)

    with ThreadPoolExecutor() as pool:
        return [binary for each in pool.map(compiled, SHARED_KB) for binary in each]


@pytest.mark.parametrize("capability", SHARED_KB)
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_every_kernel_compiles_within_shared_memory(binaries, capability, precision):
    ours = [b for b in binaries if (b["capability"], b["precision"]) == (capability, precision)]
    expected = PRODUCTS | OTHERS
    if precision == "fp32":  # logits come from cuBLAS; the merge has only fp32 arguments, so it compiles once
        expected = expected - {"logits_kernel"} | {"merge_kernel"}
    assert {b["kernel"] for b in ours} == expected
    assert max(b["shared"] for b in ours) <= SHARED_KB[capability] * 1024


def test_16_bit_products_use_tensor_cores_and_fp32_never_does(binaries):
    for binary in binaries:
        assert binary["tensor_cores"] == (binary["kernel"] in PRODUCTS and binary["precision"] != "fp32"), binary


def test_products_prefetch_their_tiles(binaries):
    assert all(b["prefetches"] for b in binaries if b["kernel"] in PRODUCTS and b["aligned"])


def test_row_counts_and_alignment_cause_no_recompilation(binaries):
    swept = [b for b in binaries if b["aligned"]]  # those were called with six row counts
    configurations = [(b["capability"], b["precision"], b["kernel"], str(b["options"])) for b in swept]
    assert len(set(configurations)) == len(configurations)
