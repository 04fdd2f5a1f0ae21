"""The whole engine through the Triton kernels and the padded decoding steps."""

import numpy as np
import pytest
import torch

from kshot.engine import Encoder, Engine, graphs
from kshot.engine.packing import Item
from kshot.engine.precision import Precision
from kshot.engine.runner import TokenScores, TreeRunner
from kshot.engine.tokens import scored_tokens
from kshot.errors import KshotError
from tests.gpu import DEVICE, needs_gpu

SHARED = "Review: a warm and funny film, and the best of the year.\nSentiment: positive\n\nReview:"
PROMPTS = [f"{SHARED} the plot is dull", f"{SHARED} the acting is bad and the film is terrible", "Who wrote it"]
GROUPED = ("llama", "qwen3")
KERNELS = {"add_norm", "attend", "bias_activation", "logits", "merge", "rotate", "store", "summarise", "targets"}
CHOICES = [" positive", " not so good"]


@pytest.fixture
def engines(tiny_model, triton_ops, captures):
    """`engines(family, dtype)` gives an engine on the kernels, and one on the fp32 twins on the CPU."""

    def build(family, dtype=torch.float32, requested="fp32", token_budget=24):
        folder = tiny_model(family, num_attention_heads=2, **{"num_key_value_heads": 1} if family in GROUPED else {})
        loaded, ops = Engine.load(folder, DEVICE, "fp32"), triton_ops(dtype)
        ops.capturable = True
        fast = Engine(loaded.model, loaded.tokens, Precision(DEVICE, requested, fast=ops), token_budget)
        return fast, Engine.load(folder, "cpu", "fp32")

    return build


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "qwen3"])
def test_scores_equal_the_twins(engines, family):
    fast, exact = engines(family)
    np.testing.assert_allclose(fast.score(PROMPTS, CHOICES).logprobs, exact.score(PROMPTS, CHOICES).logprobs, atol=1e-4)
    assert fast.describe()["kernels"] == "triton"


def test_auto_keeps_the_fp16_kernels(engines):
    fast, exact = engines("gpt2", torch.float16, "auto")
    found, right = fast.score(PROMPTS, CHOICES), exact.score(PROMPTS, CHOICES)
    assert (np.abs(found.logprobs - right.logprobs) <= 0.01 * right.tokens).all()
    assert not fast.precision.refused and 0 < fast.describe()["largest_error"] <= 0.01


def test_auto_catches_a_wrong_kernel(engines, monkeypatch, caplog):
    fast, exact = engines("gpt2", torch.float16, "auto", token_budget=None)
    monkeypatch.setattr("kshot.kernels.gpu.attention.store", lambda *arguments: None)
    np.testing.assert_allclose(fast.score(PROMPTS, CHOICES).logprobs, exact.score(PROMPTS, CHOICES).logprobs, atol=1e-4)
    assert "using fp32" in caplog.text


def assert_same_outputs(found, right):
    assert [output.tokens for output in found] == [output.tokens for output in right]
    np.testing.assert_allclose([output.logprob for output in found], [output.logprob for output in right], atol=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_padded_steps_decode_as_the_twins_while_rows_leave(engines, captures, family):
    fast, exact = engines(family)
    stop = exact.tokens.decode(exact.generate(PROMPTS[:1], 3)[0].tokens[2:]) or None
    right = exact.generate(PROMPTS, 5, stop)
    assert len({len(output.tokens) for output in right}) > 1
    assert_same_outputs(fast.generate(PROMPTS, 5, stop), right)
    assert len(captures) == 1


def test_graphs_are_captured_again_when_the_cache_grows(engines, captures):
    fast, exact = engines("gpt2", token_budget=None)
    for prompts in (PROMPTS[2:], [SHARED * 2]):
        assert_same_outputs(fast.generate(prompts, 3), exact.generate(prompts, 3))
    assert len(set(captures)) == 2


def test_steps_of_several_tiles_leave_a_kept_prefix_intact(engines):
    fast, exact = engines("gpt2", token_budget=None)
    prompts = [[*range(20), 30 + i] for i in range(33)]  # padded to 64: one tile is partly padding, one wholly
    assert_same_outputs(fast.generate(prompts, 2), exact.generate(prompts, 2))
    assert_same_outputs(fast.generate(prompts[:1], 1), exact.generate(prompts[:1], 1))


def test_rows_are_padded_to_few_sizes():
    sizes = [graphs.padded_rows(rows) for rows in range(1, 1025)]
    assert all(size >= rows and size % graphs.STEP_TILE == 0 for rows, size in enumerate(sizes, 1))
    assert sorted(set(sizes)) == [16, 32, 64, *range(128, 1025, 128)]


def test_an_encoder_equals_the_twins(tiny_model, triton_ops):
    folder = tiny_model("bert", "AutoModelForSequenceClassification")
    items = [Item(np.arange(5, 5 + length), second=length // 2) for length in (1, 19, 7)]
    precision = Precision(DEVICE, "fp32", fast=triton_ops(torch.float32))
    found = Encoder(Encoder.load(folder, device=DEVICE).stack, precision=precision).classify_items(items)
    right = Encoder.load(folder, device="cpu", precision="fp32").classify_items(items)
    np.testing.assert_allclose(found, right, atol=1e-5)


def test_warming_up_reaches_every_kernel(engines, monkeypatch):
    fast, _ = engines("llama", torch.float16, "fp16", token_budget=None)
    launched = set()

    def record(kernel, grid, *arguments, **options):
        launched.add((kernel.__name__.removesuffix("_kernel"), options.get("ROWS") or options.get("QUERIES")))
        if kernel.__name__ == "logits_kernel":  # nothing is computed, but sampling needs finite logits
            arguments[3].zero_()

    for module in ("attention", "rowwise", "vocabulary"):
        monkeypatch.setattr(f"kshot.kernels.gpu.{module}.launch", record)
    monkeypatch.setattr("kshot.engine.runner.read_targets", lambda scored, rows, tokens: torch.zeros(3, len(rows)))
    fast.device = torch.device("cuda")
    fast.warm_up()
    assert {name for name, _ in launched} == KERNELS
    assert {
        ("summarise", 32),
        ("summarise", 128),
        ("attend", 16),
        ("attend", 64),
    } < launched


@needs_gpu
def test_a_chunk_never_waits_for_the_device(engines, monkeypatch):
    fast, _ = engines("llama", torch.float16, "fp16")
    fast.warm_up()
    prefill = TreeRunner._prefill

    def forbidding_waits(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return prefill(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(TreeRunner, "_prefill", forbidding_waits)
    assert np.isfinite(fast.score(PROMPTS, CHOICES).logprobs).all()


def test_the_next_group_is_queued_before_waiting_for_this_one(tiny_model, monkeypatch):
    engine, events = Engine.load(tiny_model("gpt2"), "cpu", "fp32"), []
    requests = engine.tokens.requests

    class Queueing:
        computed = 0

        def run(self, queued, *rest):
            events.append("queue")
            return lambda: events.append("wait") or TokenScores(*np.zeros((3, scored_tokens(queued).sum())))

    monkeypatch.setattr("kshot.engine.groups.GROUP_PROMPTS", 2)
    monkeypatch.setattr(engine.model, "runner", lambda ops, budget: Queueing())
    monkeypatch.setattr(engine.tokens, "requests", lambda *texts: events.append("tokenise") or requests(*texts))
    engine.precision.fast.device = torch.device("cuda", 0)
    engine.score(PROMPTS, CHOICES)
    assert events == ["tokenise", "queue", "tokenise", "queue", "wait", "wait"]


def test_weights_that_do_not_fit_are_refused_in_one_line(tiny_model, monkeypatch):
    def full(*arguments):
        raise torch.OutOfMemoryError

    folder = tiny_model("gpt2")
    monkeypatch.setattr(torch.Tensor, "to", full)
    with pytest.raises(KshotError, match="does not fit"):
        Engine.load(folder)
