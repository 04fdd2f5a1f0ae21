"""Encoder inference against transformers."""

import json

import numpy as np
import pytest
import torch
import transformers

from kshot.engine import Encoder
from kshot.engine.packing import Item
from kshot.engine.precision import Precision
from kshot.errors import KshotError
from kshot.kernels.twins import TorchOps
from tests.tiny import ENCODERS

CLASSIFIER, SPANS = "AutoModelForSequenceClassification", "AutoModelForQuestionAnswering"
TEXTS = ["a warm and funny film", "bad", "the plot is dull and the acting is bad. " * 12, "who wrote it?", "bad"]
TOLERANCES = {"fp32": 1e-5, "auto": 0.01}


def reference(name, auto_class):
    model = getattr(transformers, auto_class).from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def best_answer(model, tokenizer, question, passage, max_length=384, stride=128):
    """The usual search of transformers' examples, on windows that the tokeniser cuts itself."""
    backend = tokenizer.backend_tokenizer
    asked, whole = (backend.encode(text, add_special_tokens=False) for text in (question.strip(), passage))
    whole.truncate(max_length - len(asked) - tokenizer.num_special_tokens_to_add(pair=True), stride)
    offsets = [whole.offsets, *(part.offsets for part in whole.overflowing)]
    framed = backend.post_process(asked, whole)
    spans, nulls, segmented = {}, [], model.config.model_type == "bert"
    for window, places in zip([framed, *framed.overflowing], offsets, strict=True):
        at = len(window) - 1 - len(places)
        types = {"token_type_ids": (torch.arange(len(window)) >= at).long()[None]} if segmented else {}
        out = model(torch.tensor([window.ids]), **types)
        starts, ends = out.start_logits[0].tolist(), out.end_logits[0].tolist()
        nulls.append(starts[0] + ends[0])
        for i in range(len(places)):
            for j in range(i, min(i + 30, len(places))):
                key = places[i][0], places[j][1]
                spans[key] = max(spans.get(key, -np.inf), starts[at + i] + ends[at + j])
    probabilities = torch.tensor([*spans.values(), min(nulls)]).softmax(0)
    start, stop = [*spans, (0, 0)][probabilities.argmax()]
    return passage[start:stop], probabilities.max().item(), probabilities[-1].item()


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("family", [*ENCODERS, "gpt2", "llama"])
def test_classification(tiny_model, family, precision):
    folder = tiny_model(family, CLASSIFIER)
    model, tokenizer = reference(folder, CLASSIFIER)
    texts = [(text,) for text in TEXTS] + list(zip(TEXTS, reversed(TEXTS), strict=True))
    expected = [model(**tokenizer(*text, return_tensors="pt")).logits[0].log_softmax(0) for text in texts]
    encoder, done = Encoder.load(folder, device="cpu", precision=precision, token_budget=40), []
    np.testing.assert_allclose(encoder.classify(texts, progress=done.append), expected, atol=TOLERANCES[precision])
    assert sum(done) == len(texts)
    encoder.warm_up()
    assert encoder.classify([]).shape == (0, 2)
    assert encoder.classify([""]).shape == (1, 2)
    assert encoder.precision.refused == {}


@pytest.mark.parametrize("family", ENCODERS)
def test_answers_across_windows(tiny_model, family):
    folder = tiny_model(family, SPANS)
    model, tokenizer = reference(folder, SPANS)
    passages = [text.strip() for text in TEXTS]
    encoder = Encoder.load(folder, "span", "cpu", "fp32", token_budget=70)
    encoder.warm_up()
    for answer, passage in zip(encoder.answer(["Who wrote"] * 5, passages, 32, 8), passages, strict=True):
        text, *probabilities = best_answer(model, tokenizer, "Who wrote", passage, 32, 8)
        assert answer.text == text == passage[answer.start : answer.stop]
        assert [answer.confidence, answer.no_answer] == pytest.approx(probabilities, abs=1e-5)


def test_an_empty_passage_has_no_answer(tiny_model):
    (answer,) = Encoder.load(tiny_model("bert", SPANS), "span", "cpu").answer(["who?"], [" "])
    assert (answer.text, answer.confidence, answer.no_answer) == ("", 1.0, 1.0)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("family", ENCODERS)
def test_masks(tiny_model, family, precision):
    model, tokenizer = reference(tiny_model(family), "AutoModelForMaskedLM")
    choices, expected = [" good", " not so bad", " bad"], []
    for text in TEXTS:
        for word in tokenizer(choices, add_special_tokens=False).input_ids:
            ids = tokenizer(text.strip() + tokenizer.mask_token * len(word) + ".", return_tensors="pt").input_ids
            logprobs = model(ids).logits[ids == tokenizer.mask_token_id].log_softmax(1)
            expected.append(logprobs[range(len(word)), word].sum())
    encoder = Encoder.load(tiny_model(family), "mask", "cpu", precision, token_budget=40)
    encoder.warm_up()
    found = encoder.fill([(text.strip(), ".") for text in TEXTS], choices)
    np.testing.assert_allclose(found.ravel(), expected, atol=TOLERANCES[precision])
    assert encoder.precision.refused == {}
    with pytest.raises(KshotError, match="same tokens"):
        encoder.fill([("a", ".")], [" good", " good"])


class Skewed(TorchOps):
    def __init__(self, error):
        super().__init__(torch.device("cpu"))
        self.error = error

    def norm(self, x, layer):
        return super().norm(x, layer) + self.error


def test_a_precision_that_errs_gives_way_to_fp32(tiny_model, caplog):
    exact = Encoder.load(tiny_model("bert", CLASSIFIER), device="cpu", precision="fp32")
    checked = Encoder(exact.stack, precision=Precision(exact.device, fast=Skewed(0.5)))
    assert (checked.classify_items(exact.framer.texts(TEXTS)) == exact.classify(TEXTS)).all()
    assert checked.describe()["precision"] == "fp32"
    assert "using fp32" in caplog.text


@pytest.mark.parametrize("lead", [-2e-5, 2e-5])
def test_near_ties_get_the_label_of_fp32(tiny_model, lead):
    exact = Encoder.load(tiny_model("bert", CLASSIFIER), device="cpu", precision="fp32")
    items = exact.framer.texts(TEXTS[:1])
    exact.stack.parameters["classifier.bias"][0] += np.diff(exact.classify_items(items)).item() + lead
    checked = Encoder(exact.stack, precision=Precision(exact.device, fast=Skewed(1e-3)))
    assert checked.classify_items(items).argmax() == (lead < 0)
    assert checked.describe()["rescored_rows"] == 1


def test_running_out_of_memory_halves_the_budget(tiny_model):
    class Cramped(TorchOps):
        def linear(self, x, layer):
            if len(x) > 25:
                raise torch.OutOfMemoryError
            return super().linear(x, layer)

    exact = Encoder.load(tiny_model("bert", CLASSIFIER), device="cpu", precision="fp32")
    cramped, done = Encoder(exact.stack, "classifier", Precision(exact.device, "fp32", Cramped(exact.device)), 40), []
    items = [Item(np.arange(size)) for size in (20, 5, 20, 5, 20, 20, 5)]
    np.testing.assert_allclose(cramped.classify_items(items, done.append), exact.classify_items(items), atol=1e-6)
    assert (sum(done), cramped.describe()["token_budget"], cramped.describe()["out_of_memory"]) == (7, 20, True)
    with pytest.raises(KshotError, match="does not fit"):
        cramped.classify_items([Item(np.arange(26))])


def test_the_wrong_kind_of_model_or_input_is_refused(tiny_model):
    with pytest.raises(KshotError, match="no classification head"):
        Encoder.load(tiny_model("bert"))
    with pytest.raises(KshotError, match="opt family: choose another model"):
        Encoder.load(tiny_model("opt"))
    with pytest.raises(KshotError, match="decoder and cannot find spans"):
        Encoder.load(tiny_model("gpt2"), "span")
    encoder = Encoder.load(tiny_model("bert", CLASSIFIER))
    with pytest.raises(KshotError, match="head='span'"):
        encoder.answer(["who?"], ["me"])
    with pytest.raises(KshotError, match="from 1 to 512 tokens"):
        encoder.classify_items([Item(np.zeros(513, int))])


def test_public_sentiment_checkpoint(data_dir):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    rows = [line.split("\t") for line in (data_dir / "sst2/dev.tsv").read_text().splitlines()[1:]]
    found = Encoder.load(name).classify([text for text, _ in rows])
    assert (found.argmax(1) == [int(label) for _, label in rows]).sum() == 794
    model, tokenizer = reference(name, CLASSIFIER)
    logits = model(**tokenizer([text for text, _ in rows[:16]], padding=True, return_tensors="pt")).logits
    np.testing.assert_allclose(found[:16], logits.log_softmax(1), atol=0.01)


def test_public_squad_checkpoint(data_dir):
    name = "distilbert/distilbert-base-cased-distilled-squad"
    articles = json.loads((data_dir / "squad_v2/dev-v2.0.json").read_bytes())["data"][::5]
    pairs = [(each["paragraphs"][0]["qas"][0]["question"], each["paragraphs"][0]["context"]) for each in articles]
    answers = Encoder.load(name, "span").answer(*zip(*pairs, strict=True), max_tokens=160, stride=32)
    model, tokenizer = reference(name, SPANS)
    for answer, pair in zip(answers, pairs, strict=True):
        text, confidence, _ = best_answer(model, tokenizer, *pair, 160, 32)
        assert (answer.text, answer.confidence) == (text, pytest.approx(confidence, abs=0.01))
