"""Every C++ kernel against its torch twin, on each instruction set that this processor has."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
import torch

from kshot.kernels.layers import Linear, Norm, Vocabulary
from kshot.kernels.native import NativeOps, instruction_sets
from kshot.kernels.plan import PAGE, Ranges
from kshot.kernels.twins import ACTIVATIONS, TorchOps

CPU = torch.device("cpu")
TWIN = TorchOps(CPU)


@pytest.fixture(params=product(["int16", "fp32"], instruction_sets()), ids="-".join)
def ops(request):
    torch.manual_seed(0)
    return NativeOps(*request.param)


@pytest.fixture(params=[1, 3], autouse=True)
def threads(request, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: request.param)


def tolerance(ops):
    """Rounding a run of 256 to a norm of 46,000 errs by 1e-4 of a typical value; two factors and five sigma: 1e-3."""
    return 1e-3 if ops.rounds else 1e-5


def assert_near(ops, actual, expected):
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= tolerance(ops) * expected.square().mean().sqrt()


def transposed(x):
    return x.T.contiguous().T


@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 7, 3), (6, 64, 256), (7, 65, 257), (50, 130, 777), (17, 15, 31)])
@pytest.mark.parametrize("x_order", [torch.clone, transposed])
@pytest.mark.parametrize("w_order", [torch.clone, transposed])
def test_products_in_every_memory_order(ops, shape, x_order, w_order):
    rows, outputs, inputs = shape
    x, stream = x_order(torch.randn(rows, inputs)), torch.randn(rows, outputs)
    layer = Linear(w_order(torch.randn(outputs, inputs)), torch.randn(outputs))
    assert_near(ops, ops.linear(x, layer), TWIN.linear(x, layer))
    assert_near(ops, ops.matmul(x, layer.weight, layer.bias), TWIN.linear(x, layer))
    assert_near(ops, ops.add_linear(stream, x, layer), TWIN.add_linear(stream, x, layer))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("gated", [False, True])
def test_activations_are_as_exact_as_fp32(ops, activation, gated):
    bias = torch.cat([torch.linspace(-12, 12, 996), torch.tensor([0, -300, 300, 1e-8])])
    layer = Linear(torch.zeros(1000, 4), bias[torch.randperm(1000)], activation, gated)
    x = torch.ones(2, 4)
    expected = TorchOps(CPU, torch.float64).linear(x, layer).float()
    torch.testing.assert_close(ops.linear(x, layer), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("order", [lambda w: w.view(70, 70), lambda w: w.view(70, 70).T])
def test_misaligned_weights(ops, order):
    stored = torch.frombuffer(bytearray(b"\0" + torch.randn(71 * 70).numpy().tobytes()), dtype=torch.float32, offset=1)
    x, layer = torch.randn(9, 70), Linear(order(stored[70:]), stored[:70])
    assert_near(ops, ops.linear(x, layer), TWIN.linear(x, layer))


def test_gated_product(ops):
    x, layer = torch.randn(9, 40), Linear(torch.randn(2 * 37, 40), None, "none", gated=True)
    assert_near(ops, ops.linear(x, layer), TWIN.linear(x, layer))


@pytest.mark.parametrize("order", [torch.clone, transposed])
@pytest.mark.parametrize("size", [1e-25, 1.0, 1e25])
def test_no_sum_overflows(ops, order, size):
    runs = torch.stack([torch.ones(512), -torch.ones(512), torch.eye(512)[0], torch.eye(512)[:2].sum(0)])
    assert_near(ops, ops.matmul(order(runs * size), order(runs)) / size, runs @ runs.T)


@pytest.mark.parametrize("order", [torch.clone, transposed])
def test_zero_tiny_and_nan_rows(ops, order):
    x = torch.randn(5, 300)
    x[0], x[1], x[2, 7], x[3, 290] = 0, 1e-42, torch.nan, torch.inf
    out = ops.matmul(order(x), torch.randn(20, 300))
    assert (out[0] == 0).all() and out[1].abs().max() < 1e-30
    assert out[2].isnan().all() and not out[3].isfinite().any() and out[4].isfinite().all()


@pytest.mark.parametrize("rms", [False, True])
@pytest.mark.parametrize("shape", [(0, 8), (3, 5), (70, 777), (4, 3, 20)])
def test_norm(ops, rms, shape):
    x, width = torch.randn(shape) + 3, shape[-1]
    layer = Norm(torch.randn(width), None if rms else torch.randn(width), 1e-5, rms)
    torch.testing.assert_close(ops.norm(x, layer), TWIN.norm(x, layer))


@pytest.mark.parametrize(("dim", "pairs"), [(64, 32), (64, 8), (12, 3)])
def test_rotate(ops, dim, pairs):
    x, angles = torch.randn(7, 9, dim)[:, 2:5], torch.randn(7, pairs)
    expected = TWIN.rotate(x, angles.cos(), angles.sin())
    torch.testing.assert_close(ops.rotate(x, angles.cos(), angles.sin()), expected)


def attend(ops, q, k, v, ranges, slots, places):
    cache = ops.new_cache(len(ranges.page_first), *k.shape[1:])
    return ops.attend(q, k, v, cache, ranges.plan(slots, places, ops.tile, CPU), q.shape[2] ** -0.5)


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(2, 2, 64), (6, 2, 13), (2, 1, 128), (1, 1, 256)])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("every", [1, 23])
def test_attention_on_packed_sequences(ops, heads, kv_heads, dim, causal, every):
    lengths = np.array([1, 15, 16, 17, 2, 129, 140, 5])
    slots = np.arange(lengths.sum())
    q, (k, v) = torch.randn(len(slots), heads, dim)[::every], torch.randn(2, len(slots), kv_heads, dim)
    inputs = q, k, v, Ranges.packed(lengths, causal), slots, slots[::every]
    torch.testing.assert_close(attend(ops, *inputs), attend(TWIN, *inputs), atol=tolerance(ops), rtol=0)


def test_attention_on_scattered_slots_ignores_hidden_keys(ops):
    random = np.random.default_rng(0)
    slots, first = random.permutation(20 * PAGE)[:250], random.integers(0, 40, 250)
    stop = first + random.integers(1, 12, 250)
    first[0], stop[0] = 0, 40
    ranges = Ranges(20)
    ranges.show(slots[:200], first[:200], stop[:200])
    q, (k, v) = torch.randn(40, 2, 32), torch.randn(2, 250, 2, 32)
    expected = attend(TWIN, q, k, v, ranges, slots, np.arange(40))
    k[200:] = v[200:] = torch.nan
    torch.testing.assert_close(
        attend(ops, q, k, v, ranges, slots, np.arange(40)), expected, atol=tolerance(ops), rtol=0
    )


@pytest.mark.parametrize("poisoned", range(3))
@pytest.mark.parametrize("rows", [8, 32])
def test_attention_lets_nan_through(ops, poisoned, rows):
    qkv, slots = torch.randn(3, rows, 1, 16), np.arange(rows)
    qkv[poisoned, 3, 0, 5] = torch.nan
    out = attend(ops, *qkv, Ranges.packed(np.array([4, rows - 4]), True), slots, slots)
    assert out.isnan().any(1).tolist() == [i == 3 for i in range(rows)]


def test_a_query_of_zeros_gives_the_mean_of_what_it_sees(ops):
    (k, v), slots = torch.randn(2, 200, 1, 16), np.arange(200)
    out = attend(ops, torch.zeros_like(k), k, v, Ranges.packed(np.array([200]), True), slots, slots)
    torch.testing.assert_close(out, v[:, 0].cumsum(0) / torch.arange(1, 201)[:, None], atol=tolerance(ops), rtol=0)


def test_flat_attention_on_the_largest_values_does_not_overflow(ops):
    ones, slots = torch.ones(300, 1, 64), np.arange(300)
    out = attend(ops, ones, ones, ones, Ranges.packed(np.array([300]), True), slots, slots)
    torch.testing.assert_close(out, ones[:, 0], atol=tolerance(ops), rtol=0)


@pytest.mark.parametrize(("rows", "size", "width"), [(1, 2, 5), (13, 4097, 300), (50, 63, 64)])
def test_score(ops, rows, size, width):
    centre = 20 * torch.randn(width)
    hidden, weight = centre + torch.randn(rows, width), torch.randn(size, width) / width**0.5 + 0.01
    vocabulary = Vocabulary(weight, torch.randn(size), centre)
    targets = torch.randint(rows, (99,), dtype=torch.int32), torch.randint(size, (99,), dtype=torch.int32)
    expected = (hidden.double() @ weight.double().T + vocabulary.bias).log_softmax(1).float()
    top = expected.topk(2)
    for backend in (TWIN, ops):
        scored = backend.score(hidden, vocabulary, *targets)
        assert torch.equal(scored.best, top.indices[:, 0])
        torch.testing.assert_close(scored.targets, expected[targets], atol=1e-3, rtol=0)
        torch.testing.assert_close(scored.best_logprob, top.values[:, 0], atol=1e-3, rtol=0)
        torch.testing.assert_close(scored.margin, top.values[:, 0] - top.values[:, 1], atol=1e-3, rtol=0)
        torch.testing.assert_close(backend.logits(hidden, vocabulary).log_softmax(1), expected, atol=1e-3, rtol=0)


def test_the_lowest_of_equal_tokens_is_best(ops):
    bias = torch.zeros(5000).index_fill(0, torch.tensor([77, 78, 141, 4999]), 1.0)
    vocabulary, none = Vocabulary(torch.zeros(5000, 8), bias, torch.zeros(8)), torch.empty(0, dtype=torch.int32)
    for backend in (TWIN, ops):
        scored = backend.score(torch.ones(1, 8), vocabulary, none, none)
        assert (scored.best.item(), scored.margin.item()) == (77, 0)


@pytest.mark.parametrize(
    ("x", "problem"),
    [
        (torch.zeros(3, 9), "shape"),
        (torch.zeros(3, 8, 1), "axes"),
        (torch.zeros(3, 8).double(), "type"),
        (torch.zeros(3, 16)[:, ::2], "strides"),
        (torch.zeros(8).expand(3, 8), "strides"),
    ],
)
def test_wrong_arrays_are_refused(ops, x, problem):
    with pytest.raises(ValueError, match=problem):
        ops.linear(x, Linear(torch.zeros(4, 8)))


@pytest.mark.parametrize("field", ["slots", "pages", "offsets"])
@pytest.mark.parametrize("index", [-1, 16])
def test_wrong_plans_are_refused(ops, field, index):
    x, slots = torch.zeros(4, 1, 8), np.arange(4)
    plan = Ranges.packed(np.array([4]), True).plan(slots, slots, ops.tile, CPU)
    plan = dataclasses.replace(plan, **{field: torch.full_like(getattr(plan, field), index)})
    with pytest.raises(ValueError, match=f"{field} has an index out of range"):
        ops.attend(x, x, x, ops.new_cache(1, 1, 8), plan, 1.0)


@pytest.mark.parametrize(("row", "token"), [(2, 0), (-1, 0), (0, 5), (0, -1)])
def test_wrong_targets_are_refused(ops, row, token):
    vocabulary = Vocabulary(torch.zeros(5, 8), None, torch.zeros(8))
    with pytest.raises(ValueError, match="out of range"):
        ops.score(torch.zeros(2, 8), vocabulary, *torch.tensor([[row], [token]], dtype=torch.int32))


def test_weights_packed_for_other_kernels_are_refused(ops):
    other = NativeOps("fp32" if ops.rounds else "int16", ops.name)
    x = np.zeros((4, 4), np.float32)
    with pytest.raises(ValueError, match="packed for other kernels"):
        ops.kernels.linear(x, other.kernels.packed(x, None, None, False, 1), "none", None, x.copy(), 1)


def test_recycled_outputs_never_overlap(ops):
    layer = Linear(torch.eye(128))
    kept = [ops.linear(torch.full((100 + i % 3, 128), float(i)), layer) for i in range(20)][::2]
    kept += [ops.linear(torch.full((100, 128), float(i)), layer) for i in range(20, 60, 2)]
    assert [out.round().unique().tolist() for out in kept] == [[i] for i in range(0, 60, 2)]


def test_python_threads_do_not_disturb_each_other(ops):
    layer, inputs = Linear(torch.randn(200, 300)), [torch.randn(rows, 300) for rows in range(1, 120, 5)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda x: ops.linear(x, layer), inputs))
    assert all(torch.equal(out, ops.linear(x, layer)) for x, out in zip(inputs, together, strict=True))
