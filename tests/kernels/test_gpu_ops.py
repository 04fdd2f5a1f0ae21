"""Each Triton op against its twin, on sizes that divide no tile."""

import numpy as np
import pytest
import torch

from kshot.errors import KshotError
from kshot.kernels.layers import Linear, Norm, Vocabulary
from kshot.kernels.plan import PAGE, Ranges, upload
from kshot.kernels.twins import ACTIVATIONS, TorchOps
from tests.gpu import DEVICE, DTYPES, needs_gpu

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # the interpreter's NumPy, on planted NaNs
SUM_ORDER = {"rtol": 0, "atol": 1e-4}  # a thousand fp32 terms in another order; tensor cores truncate their sums
every_dtype = pytest.mark.parametrize("dtype", DTYPES)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def agrees(triton_ops):
    """Checks that `call(ops)` is as close to the fp32 twins as the twins of the same type are, within a factor."""

    def check(dtype, call):
        results = [call(ops) for ops in (triton_ops(dtype), TorchOps(DEVICE, dtype), TorchOps(DEVICE))]
        for got, twin, exact in zip(*(r if isinstance(r, tuple) else (r,) for r in results), strict=True):
            largest = exact.abs().max().item()
            rounding = largest * max(torch.finfo(got.dtype).eps, 64 * torch.finfo(torch.float32).eps)
            tolerance = 2 * (twin - exact).abs().max().item() + rounding
            torch.testing.assert_close(got.float(), exact.float(), rtol=0, atol=tolerance)

    return check


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def random_linear(inputs, outputs, biased=True, **options):
    return Linear(randn(inputs, outputs).T / inputs**0.5, randn(outputs) if biased else None, **options)


def random_vocabulary(size, width, biased=True):
    return Vocabulary(randn(size, width) / width**0.5 + 0.1, randn(size) if biased else None, randn(width) / 10)


@every_dtype
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("gated", "biased", "outputs"), [(False, True, 1030), (True, False, 2054), (True, True, 6)])
def test_bias_and_activation(agrees, dtype, activation, gated, biased, outputs):
    x, layer = 3 * randn(2, 20), random_linear(20, outputs, biased, activation=activation, gated=gated)
    agrees(dtype, lambda ops: ops.linear(x, layer))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_keep_nan_and_survive_large_values(triton_ops, activation):
    x = torch.tensor([[torch.nan], [6e4], [-6e4]], device=DEVICE)
    got = triton_ops(torch.float32).linear(x, Linear(torch.ones(1, 1, device=DEVICE), None, activation))
    torch.testing.assert_close(got, ACTIVATIONS[activation](x), equal_nan=True)


@every_dtype
@pytest.mark.parametrize(("width", "rms", "replaces"), [(50, False, False), (1100, True, False), (2049, False, True)])
def test_residual_and_norm(agrees, dtype, width, rms, replaces):
    stream, x, layer = randn(3, width) + 2, randn(3, 20), random_linear(20, width, biased=not rms)
    norm, before = Norm(randn(width), None if rms else randn(width), 1e-5, rms, replaces), stream.clone()
    agrees(dtype, lambda ops: ops.add_norm(stream, x, layer, norm))
    assert torch.equal(stream, before)


@every_dtype
@pytest.mark.parametrize(("heads", "dim", "pairs"), [(3, 12, 6), (2, 20, 2), (17, 128, 64)])
def test_rotation_of_a_slice_leaves_its_neighbours(agrees, dtype, heads, dim, pairs):
    joint, angles = randn(3, 2, heads, dim), 10 * randn(3, pairs)

    def rotate(ops):
        x, other = joint.to(ops.dtype, copy=True).unbind(1)
        return ops.rotate(x, angles.cos(), angles.sin()), other

    agrees(dtype, rotate)


def qkv(tokens, heads, kv_heads, dim):
    """Slices of one projection, as the stack gives them."""
    return randn(tokens, heads + 2 * kv_heads, dim).split([heads, kv_heads, kv_heads], dim=1)


@every_dtype
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(4, 2, 12), (1, 1, 80), (1, 1, 256)])
def test_attention_over_packed_sequences(agrees, dtype, causal, heads, kv_heads, dim):
    lengths = np.array([1, 17, 49, 2])
    places, factors = np.arange(lengths.sum()), qkv(lengths.sum(), heads, kv_heads, dim)
    ranges = Ranges.packed(lengths, causal)
    agrees(dtype, lambda ops: ops.attend(*factors, None, ranges.plan(places, places, ops.tile, DEVICE), dim**-0.5))


def tree_ranges():
    """A prefix of 70 tokens in scattered pages, with two branches of 3 and 18 tokens, and each token's slot."""
    pages = np.array([9, 2, 7, 4, 11, 0, 5, 8])
    slots = (pages[:, None] * PAGE + np.arange(PAGE)).ravel()[np.r_[0:70, 80:83, 96:114]]
    ranges = Ranges(13)
    ranges.show(slots, np.arange(91), np.repeat([91, 73, 91], [70, 3, 18]))
    return ranges, slots


@every_dtype
@pytest.mark.parametrize("tile", [16, 64])
def test_attention_over_a_tree_in_two_calls(agrees, dtype, tile):
    (ranges, slots), (q, k, v), read = tree_ranges(), qkv(91, 2, 1, 24), np.array([69, 70, 72, 73, 90])

    def attend(ops):
        cache = ops.new_cache(13, 1, 24)
        ops.attend(q[:0], k[:69], v[:69], cache, ranges.plan(slots[:69], read[:0], tile, DEVICE), 0.2)
        return ops.attend(q[read], k[69:], v[69:], cache, ranges.plan(slots[69:], read, tile, DEVICE), 0.2), cache

    agrees(dtype, attend)


@every_dtype
@pytest.mark.parametrize("prefix", [63, 64, 200, 1024, 1100])
def test_attention_after_a_prefix_that_all_queries_see(agrees, dtype, prefix):
    slots, (q, k, v) = np.arange(prefix + 70), qkv(prefix + 70, 1, 1, 24)
    ranges = Ranges(len(slots) // PAGE + 1)
    ranges.show(slots, slots, np.repeat([prefix + 70, prefix + 30, prefix + 70], [prefix, 30, 40]))
    agrees(dtype, lambda ops: ops.attend(q[prefix:], k, v, None, ranges.plan(slots, slots[prefix:], 64, DEVICE), 0.2))


@every_dtype
@pytest.mark.parametrize("stale", [torch.nan, torch.inf, 6e4])
def test_hidden_and_unwritten_slots_never_leak(triton_ops, dtype, stale):
    ops, (ranges, slots), factors = triton_ops(dtype), tree_ranges(), qkv(71, 1, 1, 16)
    plan = ranges.plan(slots[:71], np.arange(71), ops.tile, DEVICE)  # slots 71 and 72 are shown, but not yet written
    clean = ops.attend(*factors, ops.new_cache(13, 1, 16), plan, 0.25)
    assert torch.equal(ops.attend(*factors, ops.new_cache(13, 1, 16).fill_(stale), plan, 0.25), clean)


@needs_gpu
def test_a_cache_of_more_than_two_to_the_31_values(triton_ops):
    ops, (q, k, v), pages = triton_ops(torch.float16), qkv(3, 8, 8, 128), 2**16 + 1
    slots, ranges = (pages - 1) * PAGE + np.arange(3), Ranges(pages)
    ranges.show(slots, np.arange(3), np.full(3, 3))
    far = ops.attend(q, k, v, ops.new_cache(pages, 8, 128), ranges.plan(slots, np.arange(3), 64, DEVICE), 0.1)
    near = ops.attend(q, k, v, None, Ranges.packed(np.array([3]), True).plan(slots, np.arange(3), 64, DEVICE), 0.1)
    assert torch.equal(far, near)


def test_too_large_a_head_is_refused(triton_ops):
    plan = Ranges.packed(np.array([1]), True).plan(np.arange(1), np.arange(1), 64, DEVICE)
    with pytest.raises(KshotError, match="up to 256 values, not 272"):
        triton_ops(torch.float16).attend(*qkv(1, 1, 1, 272), None, plan, 1.0)


@every_dtype
@pytest.mark.parametrize(
    ("rows", "size", "width", "programs"), [(1, 301, 70, 2048), (3, 5, 1030, 2048), (35, 700, 20, 4), (131, 300, 33, 1)]
)
def test_label_scoring(agrees, triton_ops, monkeypatch, dtype, rows, size, width, programs):
    monkeypatch.setattr("kshot.kernels.gpu.vocabulary.PROGRAMS", programs)  # few: a split holds several tiles
    monkeypatch.setattr("kshot.kernels.gpu.vocabulary.ROW_GROUP", 2)
    hidden, vocabulary = 3 * randn(rows, width), random_vocabulary(size, width, biased=rows > 1)
    targets = upload([np.array([rows - 1, 0, 0, rows // 2]), np.array([size - 1, 0, 3, size // 2])], DEVICE)
    got = triton_ops(dtype).score(hidden, vocabulary, *targets)
    twin = TorchOps(DEVICE, dtype).score(hidden, vocabulary, *targets)  # the same rounded factors, summed in fp32
    torch.testing.assert_close(got, twin, **SUM_ORDER)


@every_dtype
@pytest.mark.parametrize("programs", [1, 2048])
def test_ties_go_to_the_lowest_token_and_nan_shows(triton_ops, monkeypatch, dtype, programs):
    ops = triton_ops(dtype)
    monkeypatch.setattr("kshot.kernels.gpu.vocabulary.PROGRAMS", programs)
    bias = torch.zeros(400, device=DEVICE)
    bias[:128], bias[[140, 150, 399]] = -torch.inf, 5
    hidden, vocabulary = randn(2, 16), Vocabulary(torch.zeros(400, 16, device=DEVICE), bias, randn(16))
    hidden[1, 3] = torch.nan
    got = ops.score(hidden, vocabulary, *upload([np.array([0, 0, 1]), np.array([399, 0, 200])], DEVICE))
    assert (got.best[0], got.margin[0]) == (140, 0)
    torch.testing.assert_close(got.targets[:2], bias.log_softmax(0)[[399, 0]])
    assert got.targets[2].isnan() and got.best_logprob[1].isnan() and 0 <= got.best[1] < 400


@every_dtype
def test_logits(triton_ops, dtype):
    hidden, vocabulary = randn(33, 70), random_vocabulary(301, 70)
    for span in ((), (3, 140)):
        twin = TorchOps(DEVICE, dtype).logits(hidden, vocabulary, *span)
        torch.testing.assert_close(triton_ops(dtype).logits(hidden, vocabulary, *span), twin, **SUM_ORDER)


@every_dtype
def test_no_rows(triton_ops, dtype):
    ops, x, none = triton_ops(dtype), randn(0, 16), np.arange(0)
    layer, vocabulary = random_linear(16, 16, activation="gelu"), random_vocabulary(9, 16)
    plan = Ranges(1).plan(none, none, ops.tile, DEVICE)
    assert ops.linear(x, layer).shape == (0, 16)
    assert [y.shape for y in ops.add_norm(x, x, layer, Norm(randn(16), None, 1e-5))] == [(0, 16)] * 2
    assert ops.rotate(randn(0, 2, 8), randn(0, 4), randn(0, 4)).shape == (0, 2, 8)
    assert ops.attend(*qkv(0, 2, 1, 8), ops.new_cache(1, 1, 8), plan, 1.0).shape == (0, 16)
    assert ops.logits(x, vocabulary).shape == (0, 9)
    assert [len(y) for y in ops.score(x, vocabulary, *upload([none, none], DEVICE))] == [0] * 4
    assert [len(y) for y in ops.score(randn(2, 16), vocabulary, *upload([none, none], DEVICE))] == [0, 2, 2, 2]


@needs_gpu
def test_fp32_is_ieee_whatever_the_caller_has_set(triton_ops, loose_cublas):
    x, layer = randn(256, 512), random_linear(512, 256, biased=False)
    exact = x.double() @ layer.weight.double().T
    torch.testing.assert_close(triton_ops(torch.float32).linear(x, layer).double(), exact, rtol=0, atol=2e-5)
