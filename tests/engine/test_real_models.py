"""Published checkpoints against transformers in fp32, under default settings."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from kshot.engine import Engine
from kshot.kernels.native import instruction_sets
from tests.engine.reference import reference

GPT2 = "openai-community/gpt2"
CHOICES = [" negative", " positive"]


def sst2(data_dir, name):
    rows = [line.split("\t") for line in (data_dir / "sst2" / name).read_text("utf-8").splitlines()[1:]]
    return [f"Review: {sentence.strip()}\nSentiment:" for sentence, _ in rows], [int(label) for _, label in rows]


@pytest.mark.parametrize(
    ("name", "bound", "keeps_16_bits"),
    [
        ("EleutherAI/pythia-70m", 0.02, False),
        ("HuggingFaceTB/SmolLM2-135M", 0.01, True),
        ("openai-community/gpt2-medium", 0.01, True),
        (GPT2, 0.01, True),
    ],
)
def test_labels_are_within_the_bound(data_dir, name, bound, keeps_16_bits):
    queries, labels = sst2(data_dir, "dev.tsv")
    shots = "".join(f"{query}{CHOICES[label]}\n\n" for query, label in zip(queries[:2], labels, strict=False))
    prompts = queries[2:8] + [shots + query for query in queries[8:12]]
    engine, expected = Engine.load(name, "cpu"), reference(name).scores(prompts, CHOICES)
    found = engine.score(prompts, CHOICES).logprobs
    assert_allclose(found, expected, atol=bound)
    assert_array_equal(found.argmax(1), expected.argmax(1))
    assert engine.describe()["precision"] == ("int16" if keeps_16_bits and instruction_sets() else "fp32")
    if name == GPT2:
        assert_allclose(engine.score(prompts, CHOICES, exact=True).logprobs, expected, atol=0.001)


def test_running_text_is_within_the_bound(data_dir):
    alone = reference(GPT2)
    ids = alone.ids((data_dir / "wikitext2" / "wiki.test.raw").read_text("utf-8")[:2000])
    found = Engine.load(GPT2, "cpu").loglikelihood([(ids[:i], ids[i : i + 1]) for i in range(1, len(ids))])
    errors = np.abs(found.logprobs - alone.token_logprobs(ids, len(ids) - 1))
    assert errors.max() < 0.05 and errors.mean() < 0.003


def test_greedy_text_equals_transformers():
    prompts = ["The capital of France is", "Q: Who wrote Hamlet?\nA:", "1, 2, 3,"]
    expected = [reference(GPT2).greedy(prompt, 12) for prompt in prompts]
    for precision in ("fp32", "auto"):
        assert [output.tokens for output in Engine.load(GPT2, "cpu", precision).generate(prompts, 12)] == expected


def test_gpt2_gets_531_of_sst2_zero_shot(data_dir):
    prompts, labels = sst2(data_dir, "dev.tsv")
    assert (Engine.load(GPT2).score(prompts, CHOICES).logprobs.argmax(1) == labels).sum() == 531
