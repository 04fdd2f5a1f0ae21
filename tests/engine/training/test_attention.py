import inspect
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kshot.engine.packing import Extents
from kshot.engine.training.attention import Attention, find_flash, group_by_length, torch_flash
from kshot.engine.training.dropout import Dropout, Pool, PooledDropout
from kshot.engine.training.ops import Arithmetic, Rates
from tests.engine.training.samples import fake_flash, gradients, labelled_items


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_flash_attention_gives_what_torch_gives(learner, family):
    arithmetic, calls, found = Arithmetic(torch.device("cpu"), "fp16"), [], []
    for flash in (None, fake_flash(calls)):
        model = learner(family)
        model.rates, model.flash = Rates(), flash
        with arithmetic.autocast():
            model(labelled_items(6), arithmetic, Dropout())[0].sum().backward()
        found.append(gradients(model))
    assert (found[0] - found[1]).norm() < 4 * torch.finfo(torch.float16).eps * found[0].norm()
    model.rates = Rates(attention=0.1)
    with arithmetic.autocast():
        model(labelled_items(2), arithmetic, Dropout())
    assert calls == [0.0, 0.0, 0.1, 0.1]


def test_the_best_kernel_that_can_run_is_chosen(monkeypatch):
    def chosen(capability=(8, 6), head_dim=64, device="cuda"):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        return find_flash.__wrapped__(torch.device(device), head_dim)

    module = SimpleNamespace(__spec__=ModuleSpec("flash_attn", None), flash_attn_varlen_func=fake_flash([]))
    monkeypatch.setitem(sys.modules, "flash_attn", module)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    assert chosen().func is module.flash_attn_varlen_func
    inspect.signature(chosen().func).bind_partial(**chosen().keywords)
    assert chosen(capability=(7, 5)) is chosen(head_dim=12) is chosen(device="cpu") is None
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    assert chosen() is torch_flash


@pytest.mark.parametrize("queries", [2, 12])
def test_the_call_to_torchs_kernel_fits_its_schema_and_is_differentiable(queries):
    q, k, v = (torch.empty(n, 4, 16, dtype=torch.half, device="meta", requires_grad=True) for n in (queries, 12, 12))
    mixed = Attention(Extents.of(np.array([5, 7]), q.device), True, Dropout(), 0.1, torch_flash)(q, k, v, 0.25)
    assert (mixed.shape, mixed.requires_grad) == ((queries, 64), True)


def test_short_sequences_are_not_padded_to_a_long_one():
    groups = group_by_length(np.array([5, 400, 6, 5, 390]), group_cost=2000)
    assert [group.tolist() for group in groups] == [[1, 4], [2, 0, 3]]


def pooled(lengths, seed=0):
    return PooledDropout(Pool.draw(np.random.default_rng(seed), lengths.sum()), 0, lengths)


def test_masks_keep_the_mean_and_are_unrelated():
    lengths, x = np.array([200, 200]), torch.ones(400, 256)
    dropout = pooled(lengths)
    first, next_site, next_step = dropout(x, 0.2), dropout(x, 0.2), pooled(lengths, seed=1)(x, 0.2)
    assert first.unique().tolist() == [0.0, 1.25]
    assert first.mean() == pytest.approx(1, abs=0.01)
    masks = torch.stack([mask.flatten() for mask in (first, next_site, next_step, first.roll(1, 0), first.roll(1, 1))])
    assert (masks.corrcoef() - torch.eye(5)).abs().max() < 0.02


@pytest.mark.parametrize("causal", [False, True])
def test_attention_dropout_zeroes_or_scales_each_weight(causal):
    lengths = np.array([3, 40, 12])
    q, k = torch.randn(2, 55, 4, 55, generator=torch.Generator().manual_seed(0))
    v = torch.eye(55)[:, None].expand(55, 4, 55)  # so the output is the weights themselves
    plain = Attention(Extents.of(lengths, q.device), causal, Dropout(), 0.0, None)(q, k, v, 0.1)
    dropped = Attention(Extents.of(lengths, q.device), causal, pooled(lengths), 0.25, None)(q, k, v, 0.1)
    torch.testing.assert_close(dropped, plain * (dropped > 0) / 0.75)
    assert (dropped[plain > 0] == 0).float().mean() == pytest.approx(0.25, abs=0.03)
