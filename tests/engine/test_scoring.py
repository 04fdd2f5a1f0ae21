import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from kshot.engine import Engine, groups
from kshot.errors import KshotError
from tests.engine.reference import reference
from tests.tiny import CORPUS

CHOICES = [" negative", " positive", " not so good", " not so bad", "ly"]
PROMPTS = [CORPUS + "Review: dull", CORPUS + "Review: dull plot", CORPUS + "Review: dull", "a", "", "Answer: ", "Ans"]


def test_scores_equal_those_of_whole_prompts(engine, tiny_model):
    scores = engine.score(PROMPTS, CHOICES)
    assert_allclose(scores.logprobs, reference(tiny_model("gpt2")).scores(PROMPTS, CHOICES), atol=1e-3)
    pairs = [(prompt, choice) for prompt in PROMPTS for choice in CHOICES]
    assert_allclose(engine.loglikelihood(pairs).logprobs, scores.logprobs.ravel(), atol=1e-3)


def test_missing_choices_are_minus_infinity(engine):
    scores = engine.score(["a", "b"], [[" yes"], [" no", " yes"]])
    assert scores.logprobs[0, 1] == -np.inf and scores.tokens.tolist() == [[1, 0], [1, 1]]


def test_nothing_to_score(engine):
    assert engine.score([], CHOICES).logprobs.size == engine.loglikelihood([]).logprobs.size == 0
    assert engine.generate([]) == [] and engine.rolling([""]).logprobs.tolist() == [0]


@pytest.mark.parametrize("seed", range(6))
def test_order_duplication_budget_and_history_change_nothing(tiny_model, monkeypatch, seed):
    random, sequences = np.random.default_rng(seed), [[5, 6]]
    for length in [*random.choice([1, 2, 5, 6, 7, 15, 16, 17, 63, 64, 65], 30), 700]:
        parent = sequences[random.integers(len(sequences))]
        sequences.append(parent[: random.integers(len(parent) + 1)][:300] + random.integers(1, 5, length).tolist())
    choices = [[1], [2], [1, 2], [3, 3, 4]]
    alone = reference(tiny_model("gpt2"))
    expected = np.array([[alone.token_logprobs(s + c, len(c)).sum() for c in choices] for s in sequences])
    monkeypatch.setattr(groups, "GROUP_PROMPTS", 11 if seed % 2 else 4096)
    engine = Engine.load(
        tiny_model("gpt2"), "cpu", "auto" if seed else "fp32", token_budget=[17, 5, 16, 64, 65, 999][seed]
    )
    for _ in range(3):
        order = random.integers(len(sequences), size=40)
        found = engine.score([sequences[i] for i in order], [choices] * 40).logprobs
        assert_allclose(found, expected[order], atol=1e-3)
        assert (found.argmax(1) == expected[order].argmax(1)).all()


def test_each_distinct_token_is_computed_once(engine):
    prefix = list(range(1, 101))
    engine.score([[*prefix, 7, 8], [*prefix, 7, 9], [*prefix, 7, 9], prefix], [[[1], [2], [3, 4]]] * 4)
    assert engine.describe()["tokens_computed"] == 100 + 3 + 3


def test_a_later_call_reuses_each_shared_prefix(engine):
    prefixes = [list(range(start, start + 100)) for start in (1, 2, 3)]
    engine.score([[*prefix, i] for prefix in prefixes for i in range(40)], [" yes"])
    before = engine.describe()["tokens_computed"]
    engine.score([[*prefix, 99, 98] for prefix in prefixes], [" yes"])
    assert engine.describe()["tokens_computed"] - before == 3 * 2
    engine.reset()
    engine.score([prefixes[0]], [" yes"])
    assert engine.describe()["tokens_computed"] == 100


def test_the_cache_does_not_grow_with_the_data(engine):
    random = np.random.default_rng(0)
    engine.loglikelihood([(ids[:1], ids[1:]) for ids in random.integers(1, 300, (64, 1025))])
    cache = engine.executor._runners[engine.precision.fast].cache
    assert len(cache.held) <= 5 * 1024 // 16


def test_kept_prefixes_stay_within_their_budget(engine):
    engine.score(["a"], [" yes"])
    cache = engine.executor._runners[engine.precision.fast].cache
    cache.keep_pages = 20
    for start in range(1, 30):
        engine.score([list(range(start, start + 160))], [" yes"])
    assert len(cache.kept) == 2 and len(cache.held) < 50


def test_ten_times_the_prompts_take_little_more_memory(tiny_model, monkeypatch):
    engine = Engine.load(tiny_model("gpt2"), "cpu", "fp32")  # tracemalloc does not see this KV cache, which is bounded
    monkeypatch.setattr(groups, "GROUP_PROMPTS", 200)
    peaks = []
    for count in (200, 2000):
        prompts = [f"{CORPUS * 4}{i}" for i in range(count)]
        tracemalloc.start()
        engine.score(prompts, [" yes", " no"])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < sum(map(len, prompts)) / 2


@pytest.mark.parametrize(("window", "stride"), [(32, 32), (32, 7), (1, 1), (1024, 1024)])
def test_rolling_scores_every_token_once(engine, tiny_model, window, stride):
    alone = reference(tiny_model("gpt2"))
    ids, expected, done = [alone.tokenizer.bos_token_id, *alone.ids(CORPUS)], 0, 1
    while done < len(ids):
        end = min(len(ids), done + (window if done == 1 else stride))
        expected += alone.token_logprobs(ids[max(0, end - window - 1) : end], end - done).sum()
        done = end
    scores = engine.rolling(["a", CORPUS], window, stride)
    assert scores.tokens.tolist() == [1, len(ids) - 1]
    assert scores.logprobs[1] == pytest.approx(expected, abs=5e-3)


def test_greedy_marks_the_models_own_continuation(engine):
    own = engine.generate([CORPUS], 4)[0].tokens
    assert engine.loglikelihood([(CORPUS, own), (CORPUS, [*own[:3], own[3] ^ 1])]).greedy.tolist() == [True, False]


def test_progress_counts_every_prompt_once(engine):
    for call in (lambda **k: engine.score(PROMPTS, CHOICES, **k), lambda **k: engine.generate(PROMPTS, 3, **k)):
        told = []
        call(progress=told.append)
        assert sum(told) == len(PROMPTS)


def test_an_interrupted_call_leaves_the_engine_right(tiny_model):
    engine = Engine.load(tiny_model("gpt2"), "cpu", token_budget=8)
    expected = engine.score(PROMPTS, CHOICES).logprobs

    def interrupt(count):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        engine.score([f"{i}{CORPUS}" for i in range(5)], CHOICES, progress=interrupt)
    assert_allclose(engine.score(PROMPTS, CHOICES).logprobs, expected, atol=1e-3)


def test_threads_may_share_an_engine(engine):
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda prompt: engine.score([prompt], CHOICES).logprobs[0], PROMPTS))
    assert_allclose(rows, engine.score(PROMPTS, CHOICES).logprobs, atol=1e-3)


def test_running_out_of_memory_halves_the_budget(engine, monkeypatch):
    expected, linear = engine.score(PROMPTS, CHOICES).logprobs, engine.precision.fast.linear

    def cramped(x, layer):
        if len(x) > 40:
            raise torch.OutOfMemoryError
        return linear(x, layer)

    engine.reset()
    monkeypatch.setattr(engine.precision.fast, "linear", cramped)
    assert_allclose(engine.score(PROMPTS, CHOICES).logprobs, expected, atol=1e-3)
    assert (engine.describe()["token_budget"], engine.describe()["out_of_memory"]) == (32, True)


@pytest.mark.parametrize(
    ("prompts", "choices", "message"),
    [
        (["a "], [""], "empty"),
        (["a"], [], "no choices"),
        ("a", [" b"], "must be a list"),
        (["a"], " b", "must be a list"),
        (["a", "b"], [[" c"]], "each of the 2 prompts"),
        ([None], [" b"], "must be a string"),
        ([[1.5]], [" b"], "must be a string"),
        (["a"], [[3]], "must be a string"),
        (["\ud800"], [" b"], "Unicode"),
        ([[10**6]], [" b"], "outside this model's vocabulary"),
        ([[1] * 1025], [" yes"], "1025 tokens.* 1024"),
    ],
)
def test_bad_requests_are_refused(engine, prompts, choices, message):
    with pytest.raises(KshotError, match=message):
        engine.score(prompts, choices)
