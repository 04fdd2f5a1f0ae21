from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from kshot.engine import Engine, Generation
from kshot.errors import KshotError
from kshot.eval import api
from kshot.eval.cells import Cell, Settings
from kshot.eval.methods.answering import answer
from kshot.eval.methods.prompts import PromptBuilder
from kshot.eval.methods.reader import Reader
from kshot.eval.methods.rows import normalise
from kshot.eval.store import Run
from kshot.eval.tasks.loading import load_task
from kshot.eval.tasks.task import CONTENT_FREE, Example


def cell_of(task, shots=0, **settings):
    return Cell(task.name, "validation", "model", "prompt", None, shots, 42, Settings(**settings))


def logprobs(run, cell):
    return np.stack(run.rows(cell)["logprobs"])


@pytest.mark.parametrize("sampling", ["fixed", "random", "retrieved"])
def test_rows_equal_transformers_on_the_recorded_prompts(sampling, model, tmp_path):
    options = {"shots": 2, "seeds": 42, "limit": 6, "precision": "fp32"}
    api.prompt("demo_sentiment", model=model, sampling=sampling, out=tmp_path, **options)
    run = Run(tmp_path)
    cells = {cell["method"]: cell for cell in run.cells}
    assert list(cells) == ["prompt", "prompt+contextual", "prompt+batch"]
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    labels = [tokenizer.encode(word)[0] for word in (" negative", " positive")]

    @torch.no_grad()
    def scores(prompts):
        logits = [reference(torch.tensor([tokenizer.encode(prompt)])).logits[0, -1] for prompt in prompts]
        return torch.stack(logits).log_softmax(1)[:, labels].double().numpy()

    prompts = run.prompts(cells["prompt"])["prompt"]
    raw, prefixes = scores(prompts), [prompt.rpartition("Review:")[0] for prompt in prompts]
    assert prefixes[0].count("Sentiment:") == 2 and len(set(prefixes)) == (1 if sampling == "fixed" else 6)
    prefixes = [""] * 6 if sampling == "retrieved" else prefixes
    blanks = [scores([f"{prefix}Review: {filler}\nSentiment:" for prefix in prefixes]) for filler in CONTENT_FREE]
    bias = np.log(np.exp(blanks).mean(0))
    for method, expected in (("prompt", raw), ("prompt+contextual", raw - bias), ("prompt+batch", raw - raw.mean(0))):
        np.testing.assert_allclose(logprobs(run, cells[method]), normalise(expected), atol=1e-4)
    np.testing.assert_allclose(run.rows(cells["prompt"])["label_mass"], np.exp(raw).sum(1), rtol=1e-3)
    assert [cell["transductive"] for cell in cells.values()] == [False, False, True]


def test_a_zero_shot_cell_is_computed_once_and_a_seed_stands_alone(model, tmp_path):
    together = api.prompt("demo_sentiment", model=model, shots=[0, 4], limit=4, out=tmp_path / "a")
    alone = api.prompt("demo_sentiment", model=model, shots=4, seeds=44, limit=4, out=tmp_path / "b")
    raw = together[together["method"] == "prompt"]
    assert raw["seed"].fillna(-1).tolist() == [-1, 42, 43, 44]
    a, b = Run(tmp_path / "a"), Run(tmp_path / "b")
    assert set(alone["id"]) <= set(together["id"])
    assert a.prompts(a.cells[-1]).equals(b.prompts(b.cells[-1]))


def test_unequal_labels_are_normalised_and_collapse_is_flagged(model, tmp_path, write_tickets, caplog):
    words = {"billing": "good", "login_problem": "a much longer label", "shipping": "another long label"}
    cells = api.prompt(write_tickets(tmp_path / "t.csv", 40), model=model, label_text=words, out=tmp_path / "run")
    assert "prompt+length" in set(cells["method"])
    assert Run(tmp_path / "run").cells[0]["collapsed"] == {"label": "billing", "share": 1.0}
    assert "predictions collapse" in caplog.text


@pytest.mark.parametrize("sampling", [None, "random"])
def test_overflow_drops_the_last_demonstrations_and_no_more_than_it_must(model, sampling):
    task, count = load_task("demo_inference"), Engine.load(model).tokens.count
    builder, examples = (
        PromptBuilder(task, cell_of(task, 32, sampling=sampling, persona="Be careful.")),
        task.split("validation").examples,
    )
    prompts = builder.build(examples, count, 1000)
    for example, drawn, shown, text in zip(
        examples, builder.demonstrations(examples), prompts.shown, prompts.texts, strict=True
    ):
        assert 0 < len(shown) < 32 and shown == drawn[: len(shown)]
        assert text == builder.template.prompt(example, shown) and text.startswith("Be careful.\n\n")
        fitted, one_more = count([text, builder.template.prompt(example, drawn[: len(shown) + 1])])
        assert fitted <= 1000 < one_more


def test_short_prompts_are_not_tokenised_to_see_whether_they_fit():
    task = load_task("demo_sentiment")
    prompts = PromptBuilder(task, cell_of(task, 4)).build(task.split("validation").examples, pytest.fail, 1024)
    assert set(prompts.shots) == {4} and len(set(map(id, prompts.prefixes))) == 1


def test_the_shots_really_used_are_stored_and_shown(model, tmp_path, command):
    status, out, _ = command(
        *f"prompt demo_inference --model {model} --shots 32 --seeds 1 --limit 3 --out {tmp_path}".split()
    )
    run = Run(tmp_path)
    assert status == 0 and run.rows(run.cells[0])["shots"].between(1, 31).all()
    assert f"32 ({run.cells[0]['mean_shots']:.1f} fit)" in out


def test_an_order_shuffles_the_same_demonstrations():
    task = load_task("demo_sentiment")
    builders = [PromptBuilder(task, cell_of(task, 6, order=order)) for order in (None, 1, 2)]
    prefixes = [one.prefix(one.demonstrations(task.split("validation").examples)[0]) for one in builders]
    assert len(set(prefixes)) == 3 and len({frozenset(prefix.split("\n\n")) for prefix in prefixes}) == 1


def test_chat_wraps_each_prompt_in_a_turn(model, tmp_path):
    engine, task = Engine.load(model), load_task("demo_sentiment")
    engine.tokens.tokenizer.chat_template = "User: {{ messages[0].content }}\nAssistant:\n"
    reader = Reader(engine, task, cell_of(task, 32, chat=True, max_tokens=200))
    prompts, choices = reader.fitted(task.split("validation").examples[:3])
    assert choices[0] == ("negative", "positive")
    for ids, text in zip(reader.inputs(prompts), prompts.texts, strict=True):
        assert engine.tokens.decode(list(ids)).startswith(f"User: {text}\nAssistant:") and len(ids) < 200


def test_other_kinds_of_task_agree_with_the_engine(model, tmp_path):
    texts = ["the plot is dull", "a warm and funny film"]
    (tmp_path / "texts.csv").write_text("\n".join(["text", *texts]))
    (tmp_path / "choices.jsonl").write_text(
        '{"q": "Is it", "choices": ["good", "dull and bad"], "label": 0}\n'
        '{"q": "Who", "choices": ["yes", "no", "maybe"], "label": 2}'
    )
    (tmp_path / "choice.yaml").write_text(
        "kind: choice\nfiles: {test: choices.jsonl}\n"
        'columns: {q: q, choices: choices, label: label}\ntemplates: {t: "{q}"}'
    )
    for kind in ("perplexity", "last_word"):
        (tmp_path / f"{kind}.yaml").write_text(f"kind: {kind}\nfiles: {{test: texts.csv}}\ncolumns: {{text: text}}")
    options, engine = (
        {"model": model, "precision": "fp32", "out": tmp_path / "run"},
        Engine.load(model, precision="fp32"),
    )
    api.prompt(tmp_path / "perplexity.yaml", max_tokens=3, stride=2, **options)
    api.prompt(tmp_path / "last_word.yaml", **options)
    api.prompt(tmp_path / "choice.yaml", **options)
    run = Run(tmp_path / "run")
    perplexity, last_word, raw, length = (run.rows(cell) for cell in run.cells)
    np.testing.assert_allclose(perplexity["logprob"], engine.rolling(texts, 3, 2).logprobs, atol=1e-5)
    pairs = [("the plot is", " dull"), ("a warm and funny", " film")]
    np.testing.assert_allclose(last_word["logprob"], engine.loglikelihood(pairs).logprobs, atol=1e-5)
    scores = engine.score(["Is it"], [" good", " dull and bad"])
    np.testing.assert_allclose(raw["logprobs"][0], [*normalise(scores.logprobs[0]), -np.inf], atol=1e-5)
    np.testing.assert_allclose(length["logprobs"][0][:2], normalise(scores.logprobs / scores.tokens)[0], atol=1e-5)


def test_answers_are_the_engines_and_spans_come_from_the_passage(model, tmp_path):
    options = {"model": model, "limit": 4, "max_new_tokens": 5, "precision": "fp32", "latency_calls": 0}
    api.prompt("demo_questions", answering=["free", "span"], out=tmp_path, **options)
    run, engine = Run(tmp_path), Engine.load(model, precision="fp32")
    free, span = (run.rows(cell) for cell in run.cells)
    prompts = list(run.prompts(run.cells[0])["prompt"])
    outputs = engine.generate(prompts, 5, ["\n"])
    assert list(free["prediction"]) == [output.text.strip() for output in outputs]
    assert list(free["truncated"]) == [output.truncated for output in outputs]
    np.testing.assert_allclose(np.log(free["confidence"]), [output.logprob for output in outputs], atol=1e-4)
    np.testing.assert_allclose(
        np.log(free["no_answer"]), engine.score(prompts, [" unanswerable"]).logprobs[:, 0], atol=1e-4
    )
    assert span["supported"].all()


class TestWindows:
    """The model is a stand-in that answers "the best year" if it reads that, and otherwise abstains."""

    ANSWER = "the best year"

    @pytest.fixture
    def read(self, model):
        def generate(prompts, progress, **options):
            progress(len(prompts))
            assert max(real.tokens.count(prompts)) + options["max_new_tokens"] <= engine.context
            found = [self.ANSWER in prompt for prompt in prompts]
            return [
                Generation(
                    f" {self.ANSWER}" if seen else " Unanswerable",
                    -2.0 if seen else -0.1,
                    [],
                    False,
                    np.array([-3.0 if seen else -0.1]),
                )
                for seen in found
            ]

        real, task = Engine.load(model), load_task("demo_questions")
        engine = SimpleNamespace(tokens=real.tokens, context=100, generate=generate)

        def read(examples, **settings):
            ticks = []
            rows, prompts = answer(Reader(engine, task, cell_of(task, 1, **settings)), examples, ticks.append)
            assert sum(ticks) == len(examples)
            return rows, prompts

        return read

    def question(self, position):
        words = ["film"] * 150
        words.insert(position, self.ANSWER)
        return Example(
            str(position), str(position), {"context": " ".join(words), "question": "Who?"}, answers=(self.ANSWER,)
        )

    def test_an_answer_is_found_wherever_it_lies(self, read):
        rows, prompts = read([self.question(position) for position in range(151)])
        assert rows["correct"].all() and not rows["shots"].any() and len(prompts) > 151
        np.testing.assert_allclose(rows[["confidence", "no_answer"]], np.exp([[-2.0, -3.0]] * 151))

    def test_a_correct_abstention_scores_one(self, read):
        rows, _ = read([replace(self.question(0).with_fields(context="film " * 150), answers=())])
        assert rows.loc[0, ["prediction", "correct", "f1"]].tolist() == ["", True, 1.0]

    def test_what_cannot_be_read_is_refused(self, read):
        with pytest.raises(KshotError, match="lower --stride"):
            read([self.question(0)], stride=90)
        with pytest.raises(KshotError, match="do not fit in 100 tokens"):
            read([self.question(0).with_fields(question="film " * 100)])
