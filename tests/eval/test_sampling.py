"""Samples, hold-outs and demonstrations."""

from collections import Counter

import pytest

from kshot.errors import KshotError
from kshot.eval.tasks.limits import MAX_SHOTS
from kshot.eval.tasks.loading import load_task
from kshot.eval.tasks.partition import hold_out
from kshot.eval.tasks.phrases import hold_out_sentences
from kshot.eval.tasks.sampling import SELECTIONS, check_shots, demonstration_pool, demonstrations, limit
from kshot.eval.tasks.task import Example, Split, Task


def rows(labels, per_group=1, texts=None):
    return tuple(
        Example(str(n), f"group {n // per_group}", {"text": texts[n] if texts else f"row {n}"}, label)
        for n, label in enumerate(labels)
    )


def task_without_training_rows(examples):
    split = Split("test", examples)
    return Task("own", "classification", ("text",), ("a", "b", "c"), {}, ("test",), ("test",), lambda name: split)


def test_limit_samples_all_classes_of_a_sorted_file():
    examples = rows([0] * 900 + [1] * 98 + [2] * 2)
    sample = limit(examples, 50)
    assert Counter(example.label for example in sample) == {0: 44, 1: 5, 2: 1}
    assert sample[:5] != examples[:5]
    assert {e.id for e in limit(examples, 20)} < {e.id for e in sample} == {e.id for e in limit(examples[::-1], 50)}
    assert limit(examples, None) == limit(examples, 5000) == examples
    with pytest.raises(KshotError, match="1 or more"):
        limit(examples, 0)


def test_limit_takes_whole_groups_and_trims_the_last():
    sample = limit(rows([0, 1, 2] * 50, per_group=3), 11)
    assert sorted(Counter(example.group for example in sample).values()) == [2, 3, 3, 3]


def test_hold_out_keeps_groups_whole_and_a_row_of_each_class():
    kept, held = hold_out(rows([0, 1] * 20 + [2], per_group=2), 100, "seed")
    assert not {example.group for example in kept} & {example.group for example in held}
    assert {example.label for example in kept} == {0, 1, 2} and len(held) == 38


def test_held_out_sentences_take_their_phrases_with_them():
    sentences = [f"film {n} tells a long and rather winding tale ." for n in range(10)]
    phrases = [f"{n} tells a long and rather winding tale ." for n in range(10)]
    examples = rows([0] * 22, texts=[*sentences, *phrases, "rather winding tale", "winding tale"])
    kept, held = hold_out_sentences(examples, 2, "seed")
    numbers = {int(example.id) for example in held}
    assert len(numbers) == 2 and max(numbers) < 10
    assert {int(example.id) for example in kept} == set(range(22)) - numbers - {n + 10 for n in numbers} - {20}


def test_demonstrations_are_shared_fixed_by_the_seed_and_balanced_at_every_length():
    task = load_task("demo_inference")
    examples = task.split("validation").examples
    alone = demonstrations(task, examples, 16, 44)
    others = [demonstrations(task, examples, 16, seed)[0] for seed in (42, 43)]
    assert demonstrations(load_task("demo_inference"), examples[5:6], 16, 44)[0] == alone[0] not in others
    assert all(shown is alone[0] for shown in alone)
    assert len({example.id for example in alone[0]}) == 16
    for shots in range(1, 17):
        assert demonstrations(task, examples, shots, 44)[0] == alone[0][:shots]
        counts = [sum(example.label == label for example in alone[0][:shots]) for label in range(3)]
        assert max(counts) - min(counts) <= 1


def test_demonstrations_include_unanswerable_questions():
    task = load_task("demo_questions")
    shown = demonstrations(task, task.split("validation").examples, 4, 42)[0]
    assert sum(not example.answers for example in shown) == 2


@pytest.mark.parametrize("selection", SELECTIONS)
def test_an_example_never_sees_its_own_group_and_gets_the_same_alone(selection):
    examples = rows([0, 1] * 6, per_group=2)
    task = task_without_training_rows(examples)
    for example, shown in zip(examples, demonstrations(task, examples, 6, 42, selection), strict=True):
        assert len(shown) == 6 and example.group not in {other.group for other in shown}
        assert demonstrations(task, [example], 6, 42, selection) == [shown]
    with pytest.raises(KshotError, match="only 10 rows can serve"):
        demonstrations(task, examples, 11, 42, selection)


def test_random_demonstrations_differ_by_example_and_stay_balanced():
    task = load_task("demo_sentiment")
    drawn = demonstrations(task, task.split("validation").examples, 4, 42, "random")
    assert len({tuple(example.id for example in shown) for shown in drawn}) == 60
    assert {sum(example.label for example in shown) for shown in drawn} == {2}


def test_retrieval_puts_the_nearest_first():
    pool = rows([0, 1, 2], texts=["parcel is late", "my card was stolen", "card fee"])
    query = Example("q", "q", {"text": "Card stolen!"})
    (shown,) = demonstrations(task_without_training_rows(pool), [query], 3, None, "retrieved")
    assert [example.id for example in shown] == ["1", "2", "0"]


@pytest.mark.parametrize(
    ("name", "shots", "message"),
    [
        ("sst2", MAX_SHOTS + 1, "out of range"),
        ("sst2", -1, "out of range"),
        ("wikitext2", 1, "takes no demonstrations"),
        ("demo_questions", 14, "only 13 rows"),
    ],
)
def test_impossible_shots_are_refused(name, shots, message):
    with pytest.raises(KshotError, match=message):
        check_shots(load_task(name), shots)


def test_real_sst2_holds_out_sentences_that_training_does_not_touch(data_dir):
    task = load_task("sst2", data_dir)
    train, held = ([e.fields["sentence"].split() for e in task.split(n).examples] for n in ("train", "calibration"))
    whole = "".join(f" {' '.join(words)} \n" for words in train)
    phrases = {" ".join(words) for words in train if len(words) >= 3}
    assert len(held) == 500 and len(train) > 60_000
    for words in held:
        assert f" {' '.join(words)} " not in whole
        assert phrases.isdisjoint(" ".join(words[a:b]) for a in range(len(words)) for b in range(a, len(words) + 1))
    assert min(len(example.fields["sentence"].split()) for example in demonstration_pool(task)) >= 8


@pytest.mark.parametrize("name", ["mnli", "squad_v2"])
def test_real_calibration_rows_share_no_passage_with_training(data_dir, name):
    task = load_task(name, data_dir)
    train, held = ({e.fields[task.inputs[0]] for e in task.split(n).examples} for n in ("train", "calibration"))
    assert held and train.isdisjoint(held)
