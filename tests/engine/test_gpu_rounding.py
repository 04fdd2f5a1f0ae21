"""Random weights have no outliers. Real GPT-2's do, so this is where fp16 must be shown to pass `auto`'s check.

On a GPU the kernels run. On a CPU the twins round where the kernels do, or more often.
"""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from kshot.engine import Engine
from kshot.engine.precision import BOUNDS, Precision
from kshot.eval.tasks.loading import load_task
from kshot.kernels.backends import choose_ops
from kshot.kernels.twins import TorchOps, activate
from tests.gpu import DEVICE


class RoundedOps(TorchOps):
    """The fp16 twins, with products summed in fp32 as tensor cores do. Few CPUs have a fast fp16 product."""

    def linear(self, x, layer):
        bias = None if layer.bias is None else layer.bias.half().float()
        return activate(F.linear(x.half().float(), self.weight(layer).float(), bias).half(), layer)


@pytest.fixture(scope="module")
def exact(data_dir):
    return Engine.load("openai-community/gpt2", DEVICE, "fp32")


@pytest.fixture(scope="module")
def half(exact):
    ops = choose_ops(DEVICE, "fp16") if DEVICE.type == "cuda" else RoundedOps(DEVICE, torch.float16)
    return Engine(exact.model, exact.tokens, Precision(DEVICE, "auto", fast=ops))


def test_auto_keeps_fp16_on_labels(exact, half, data_dir):
    task = load_task("sst2", data=data_dir)
    template, examples = next(iter(task.templates.values())), task.split("validation").examples
    shots = "".join(template.demonstration(example) + template.separator for example in examples[:2])
    prompts, choices = [shots + template.query(example) for example in examples[2:10]], template.choices(examples[0])
    found, right = half.score(prompts, choices).logprobs, exact.score(prompts, choices).logprobs
    assert half.precision.has_passed("labels") and "labels" not in half.precision.refused
    assert 0 < np.abs(found - right).max() <= BOUNDS["labels"].largest


def test_auto_keeps_fp16_on_running_text(exact, half, data_dir):
    task = load_task("lambada", data=data_dir)
    examples = task.split(task.evaluation_splits[0]).examples[:3]
    texts = [" ".join(example.fields.values()) for example in examples]
    found, right = half.rolling(texts), exact.rolling(texts)
    assert half.precision.has_passed("text") and "text" not in half.precision.refused
    assert 0 < np.abs(found.logprobs - right.logprobs).sum() <= BOUNDS["text"].mean * right.tokens.sum()
