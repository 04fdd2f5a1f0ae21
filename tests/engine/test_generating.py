import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import chisquare

from kshot.errors import KshotError
from tests.engine.reference import reference
from tests.tiny import CORPUS

PROMPTS = [CORPUS + "Who", CORPUS + "Who wrote", CORPUS, CORPUS, "a", *(f"Review {i}: the" for i in range(12))]


@pytest.mark.parametrize(("tokens", "rows", "cache_bytes"), [(1024, 96, 1 << 30), (7, 3, 1 << 30), (16, 96, 1)])
def test_greedy_output_equals_transformers_for_each_prompt_alone(engine, tiny_model, tokens, rows, cache_bytes):
    executor, alone = engine.executor, reference(tiny_model("gpt2"))
    executor.budget = dataclasses.replace(executor.budget, tokens=tokens, rows=rows, decoding_bytes=cache_bytes)
    for prompt, output in zip(PROMPTS, engine.generate(PROMPTS, 20), strict=True):
        assert output.tokens == alone.greedy(prompt, 20)
        expected = alone.token_logprobs(alone.ids(prompt) + output.tokens, len(output.tokens)).sum()
        assert output.logprob == pytest.approx(expected, abs=5e-3)


@pytest.mark.parametrize("seed", range(8))
def test_random_trees_decode_as_each_prompt_alone(engine, seed):
    """Branches run over several chunks, so some chunks end no prompt. A second call meets the kept prefixes."""
    random, prompts = np.random.default_rng(seed), [[5]]
    for _ in range(10):
        stem = prompts[random.integers(len(prompts))][: random.integers(40)]
        prompts.append(stem + random.integers(5, 50, random.integers(1, 40)).tolist())
    alone = [engine.generate([prompt], 4, choices=[[[7, 8]]])[0] for prompt in prompts]
    executor = engine.executor
    executor.first_budget = dataclasses.replace(executor.budget, tokens=3 + 2 * seed, rows=1 + seed % 4)
    engine.reset()
    for _ in range(2):
        outputs = engine.generate(prompts, 4, choices=[[[7, 8]]] * len(prompts))
        assert [output.tokens for output in outputs] == [output.tokens for output in alone]
        assert_allclose([o.choice_logprobs for o in outputs], [o.choice_logprobs for o in alone], atol=5e-3)


def test_rows_stop_where_they_would_alone(engine):
    free = engine.generate(PROMPTS, 24, temperature=1.0)
    texts = [output.text for output in free]
    first, long = engine.tokens.decode(free[4].tokens[:1]), max(texts, key=len)
    stops = [stop for stop in (first, long[-9:-2], texts[1][8:13], texts[6][3:5]) if "\ufffd" not in stop]
    outputs = engine.generate(PROMPTS, 24, stops, temperature=1.0)
    for whole, output in zip(free, outputs, strict=True):
        found = [whole.text.index(stop) for stop in stops if stop in whole.text]
        assert output.text == whole.text[: min(found, default=None)]
        assert output.truncated == (whole.truncated and not found)
    assert len({len(output.tokens) for output in outputs}) > 2


def test_a_bare_stop_string_is_one_stop(engine):
    assert engine.generate(PROMPTS, 8, "zq e")[0].text == engine.generate(PROMPTS, 8, ["zq e"])[0].text
    assert all(output.truncated for output in engine.generate(PROMPTS, 8, "the film is a word"))


def test_the_end_token_stops_a_row_and_is_not_text(engine):
    engine.tokens.ends = frozenset(engine.generate(["a"], 1)[0].tokens)
    (output,) = engine.generate(["a"], 5)
    assert (output.text, len(output.tokens), output.truncated) == ("", 1, False)


def test_choices_are_scored_in_the_same_pass(engine):
    choices = [" unanswerable", " not so good"]
    outputs = engine.generate(PROMPTS, 1, choices=choices)
    together = engine.describe()["tokens_computed"]
    engine.reset()
    assert_allclose([output.choice_logprobs for output in outputs], engine.score(PROMPTS, choices).logprobs, atol=1e-3)
    assert engine.describe()["tokens_computed"] == together


def test_sampling_depends_on_the_seed_and_not_on_the_batch(engine):
    def sample(prompts, seed):
        return [output.tokens for output in engine.generate(prompts, 6, temperature=1.0, seed=seed)]

    together = sample(PROMPTS, 1)
    assert together[2] != together[3] and together != sample(PROMPTS, 2)
    assert together[5:7] == sample(PROMPTS[6:4:-1], 1)[::-1]


@pytest.mark.parametrize(("top_k", "top_p"), [(5, None), (None, 0.3), (8, 0.7), (None, None)])
def test_samples_follow_the_distribution(engine, top_k, top_p):
    logprobs = engine.score(["a"], [[[token] for token in range(engine.tokens.size)]]).logprobs[0]
    order = np.argsort(-logprobs)[:top_k]
    weights = np.exp(logprobs[order] / 0.5)
    weights = weights[np.cumsum(weights) - weights < (top_p or 2) * weights.sum()]
    outputs = engine.generate(["a"] * 2000, 1, temperature=0.5, top_k=top_k, top_p=top_p)
    counts = np.bincount([output.tokens[0] for output in outputs], minlength=len(logprobs))[order[: len(weights)]]
    assert counts.sum() == 2000
    bins = np.arange(min(len(weights), 10))
    assert chisquare(np.add.reduceat(counts, bins), np.add.reduceat(weights, bins) / weights.sum() * 2000).pvalue > 1e-3


def test_spans_are_whole_words_of_the_passage(engine):
    passages = ["The plot (dull) is by Zoë, the best of 1999.", "yes", "語學", "", "a\nb"] * 3
    for passage, output in zip(passages, engine.generate(PROMPTS[:15], 60, "\n", spans=passages), strict=True):
        assert output.text in passage and bool(output.text) == bool(passage) and not output.truncated
        if passage.startswith("The"):
            assert {*output.text.replace("(", " ").replace(")", " ").replace(",", " ").replace(".", " ").split()} <= {
                *["The", "plot", "dull", "is", "by", "Zoë", "the", "best", "of", "1999"]
            }


def test_a_span_begins_with_the_most_probable_word(engine):
    words = [" good", " film", " plot", " yes"]
    outputs = engine.generate(PROMPTS, 1, spans=["".join(words)[1:]] * len(PROMPTS))
    best = engine.score([engine.tokens.tokenizer(prompt).input_ids for prompt in PROMPTS], words).logprobs.argmax(1)
    assert [output.text for output in outputs] == [words[i].strip() for i in best]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_new_tokens": 0}, "at least 1"),
        ({"max_new_tokens": 1025}, "context"),
        ({"stop": [""]}, "empty"),
        ({"temperature": -1}, "temperature"),
        ({"top_k": 5}, "need a temperature"),
        ({"temperature": 1, "top_p": 0}, "top_p"),
        ({"spans": []}, "one passage for each"),
    ],
)
def test_bad_settings_are_refused(engine, options, message):
    with pytest.raises(KshotError, match=message):
        engine.generate(["a"], **options)
