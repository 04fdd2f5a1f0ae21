import numpy as np
import pytest

from kshot.engine.answers import candidates
from kshot.engine.framing import Framer
from kshot.errors import KshotError
from tests.tiny import tiny_tokenizer

PASSAGE = "Warm and funny film, the best of the year. The plot is dull and the acting is terrible"


@pytest.fixture(params=["bert", "roberta"])
def family(request):
    return request.param


@pytest.fixture
def framer(family):
    return Framer(tiny_tokenizer(family), 512)


def test_special_tokens_in_a_text_stay_text(framer):
    tokenizer = framer.tokenizer
    (item,) = framer.texts([" ".join(tokenizer.all_special_tokens)])
    assert (item.tokens[0], item.tokens[-1]) == (tokenizer.cls_token_id, tokenizer.sep_token_id)
    assert not {*item.tokens[1:-1]} & {tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.mask_token_id}


@pytest.mark.parametrize("sizes", [(30,), (3, 30), (30, 3), (30, 20), (20, 30), (20, 20), (2, 2)])
@pytest.mark.parametrize("limit", [15, 16])
def test_long_texts_are_cut_as_the_tokeniser_cuts_them(framer, family, sizes, limit):
    texts = [" and" * size for size in sizes]
    (item,) = framer.texts([texts], limit)
    assert item.tokens.tolist() == tiny_tokenizer(family)(*texts, truncation=True, max_length=limit).input_ids
    assert framer.truncated == (sum(sizes) > 4)


def test_every_answer_is_found_again_wherever_the_windows_fall(framer):
    """Labels become logits, and the logits an answer: at the first token, the last, and across each window's edge."""
    (reading,) = framer.readings(["Who"], [PASSAGE], max_tokens=15, stride=8)
    assert len(reading.windows) > 3
    words = PASSAGE.split()
    for first in range(len(words) - 1):
        text = " ".join(words[first : first + 2])
        start = len(" ".join([*words[:first], text])) - len(text)
        logits = []
        for item in reading.labelled(start, start + len(text)):
            assert len(item.tokens) <= 15
            logits.append(np.zeros((len(item.tokens), 2)))
            logits[-1][item.target, (0, 1)] = 20
        answer = candidates(reading, logits).answer(PASSAGE)
        assert (answer.text, answer.start, answer.confidence) == (text, start, pytest.approx(1))


def test_no_answer_targets_the_first_token(framer):
    (reading,) = framer.readings(["Who wrote it? " * 500], [PASSAGE], max_tokens=24)
    assert {item.target for item in reading.labelled(0, 0)} == {(0, 0)}
    assert (reading.windows[0].start, reading.windows[-1].stop) == (0, len(reading.offsets))


@pytest.mark.parametrize(("max_tokens", "stride"), [(64, 64), (64, 61), (None, 400), (64, -1)])
def test_a_stride_that_cannot_advance_is_refused(framer, max_tokens, stride):
    with pytest.raises(KshotError, match="stride"):
        framer.readings(["Who?"], [PASSAGE], max_tokens, stride)


@pytest.mark.parametrize("max_tokens", [2, 513])
def test_impossible_lengths_are_refused(framer, max_tokens):
    with pytest.raises(KshotError, match="max tokens"):
        framer.texts(["a"], max_tokens)
