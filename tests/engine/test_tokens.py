import random

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from kshot.engine.files import locate
from kshot.engine.tokens import Tokens, common_length, unpack_ids
from kshot.errors import KshotError
from tests.tiny import CORPUS, tiny_tokenizer

PIECES = [
    "\n",
    "\n\n",
    " ",
    "  ",
    "\t",
    "'s",
    ".",
    ":",
    " the",
    "Review",
    " film",
    " 12",
    "3",
    "é",
    "語",
    "<|endoftext|>",
]


def trained(pre_tokenizer=None, normalizer=None):
    """A tokeniser that adds its own start token."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer, backend.normalizer = pre_tokenizer, normalizer
    backend.train_from_iterator([CORPUS], trainers.BpeTrainer(special_tokens=["<unk>", "<s>"], show_progress=False))
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", unk_token="<unk>")


def with_phrase():
    tokenizer = tiny_tokenizer("gpt2")
    tokenizer.add_tokens(["the film"])
    return tokenizer


TOKENIZERS = {
    "gpt2": lambda: locate("openai-community/gpt2").tokenizer(),
    "smollm2": lambda: AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M"),
    "pythia": lambda: AutoTokenizer.from_pretrained("EleutherAI/pythia-70m"),
    "metaspace": lambda: trained(pre_tokenizers.Metaspace(prepend_scheme="first")),
    "spanning": lambda: trained(pre_tokenizers.Metaspace(split=False)),
    "prepending": lambda: trained(pre_tokenizers.Metaspace(), normalizers.Prepend("▁")),
    "phrase": with_phrase,
}


@pytest.fixture
def tokens():
    tokenizer = tiny_tokenizer("gpt2")
    return Tokens(tokenizer, len(tokenizer))


@pytest.mark.parametrize("name", TOKENIZERS)
def test_ids_are_those_of_the_whole_string(name):
    tokenizer, draw = TOKENIZERS[name](), random.Random(0)
    tokens, texts = Tokens(tokenizer, len(tokenizer)), ["Review: it"]
    for _ in range(300):
        parent = draw.choice(texts)
        texts.append(parent[: draw.randint(len(parent) * 3 // 4, len(parent))] + "".join(draw.choices(PIECES, k=15)))
    endings = ["".join(draw.choices(PIECES, k=2)) + "a" for _ in texts]

    def whole(text):
        return tokenizer(text, split_special_tokens=True).input_ids

    assert [unpack_ids(ids).tolist() for ids in tokens.prompts(texts)] == [whole(text) for text in texts]
    for text, ending, request in zip(texts, endings, tokens.requests(texts, [[e] for e in endings]), strict=True):
        joined, own = whole(text + ending), whole(text.rstrip())
        kept = common_length("".join(map(chr, joined)), "".join(map(chr, own)))
        assert [unpack_ids(ids).tolist() for ids in request] == [joined[:kept], joined[kept:]]


def test_shared_text_is_tokenised_once(tokens, monkeypatch):
    seen, encode = [], tokens.encode
    monkeypatch.setattr(tokens, "encode", lambda texts: seen.extend(texts) or encode(texts))
    tokens.requests([f"{CORPUS}Review: film {i}\nSentiment:" for i in range(50)], [[" good", " bad"]] * 50)
    assert sum(map(len, seen)) < len(CORPUS) + 50 * 20


def test_a_token_that_spans_the_join_is_the_continuation(tokens):
    (request,) = tokens.requests(["Ans"], [["wer"]])
    assert request == (tokens.start, tokens.plain("Answer"))


def test_white_space_belongs_to_the_continuation(tokens):
    assert tokens.requests(["Answer: "], [["yes"]]) == tokens.requests(["Answer:"], [[" yes"]])


@pytest.mark.parametrize("name", ["gpt2", "metaspace"])
@pytest.mark.parametrize("context", ["", " ", "\n", "it"])
def test_there_is_never_more_than_one_start_token(name, context):
    tokenizer = TOKENIZERS[name]()
    (request,) = Tokens(tokenizer, len(tokenizer)).requests([context], [[" is"]])
    starts = unpack_ids(b"".join(request)).tolist().count(tokenizer.bos_token_id)
    assert starts == (0 if (name, context) == ("gpt2", "it") else 1)


def test_special_tokens_stay_text_even_after_transformers_has_used_the_tokeniser(tokens):
    end = tokens.tokenizer("<|endoftext|>").input_ids[0]
    assert end not in unpack_ids(tokens.prompts(["a<|endoftext|>"])[0])


def test_chat_keeps_the_templates_special_tokens_but_not_the_users(tokens):
    with pytest.raises(KshotError, match="no chat template"):
        tokens.chat(["yes"])
    tokens.tokenizer.chat_template = "<|endoftext|>{{ messages[0].content }}<|endoftext|>Answer:"
    plain, marked = tokens.chat(["yes", "a<|endoftext|>b"])
    assert plain.tolist() == tokens.tokenizer("<|endoftext|>yes<|endoftext|>Answer:").input_ids
    assert marked.tolist().count(tokens.tokenizer.eos_token_id) == 2
    assert tokens.decode(marked.tolist()) == "<|endoftext|>a<|endoftext|>b<|endoftext|>Answer:"
