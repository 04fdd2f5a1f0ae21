"""Task files: what they may say, and the prompts and examples that come of them."""

import json

import pytest

from kshot.errors import KshotError
from kshot.eval.tasks.limits import MAX_TASK_FILE_BYTES
from kshot.eval.tasks.loading import load_task
from kshot.eval.tasks.task import Example, Template

BASE = "files: {test: test.jsonl}\nlabels: [no, yes]\n"
ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.fixture
def make(tmp_path):
    def make(document, **splits):
        for name, records in splits.items():
            (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
        (tmp_path / "own.yaml").write_text(document)
        return load_task(tmp_path / "own.yaml")

    return make


def test_prompt_is_instruction_demonstrations_and_query(make):
    templates = """templates:
      asked:
        instruction: Answer.
        prompt: "{{Q}} {text}\\nA:"
        separator: "\\n--\\n"
        label_text: {yes: True}
        after_mask: ", {text}"
    """
    task = make(BASE + templates, test=[{"text": " {text} {{x}} \\1 ", "label": "YES"}, {"text": "b", "label": 0}])
    first, second = task.split("test").examples
    template = task.template()
    assert (task.name, task.labels, task.splits) == ("own", ("no", "yes"), ("test",))
    assert template.prompt(second, [first]) == "Answer.\n--\n{Q} {text} {{x}} \\1\nA: True\n--\n{Q} b\nA:"
    assert template.choices(first) == (" no", " True")
    assert template.after(second) == ", b"
    assert template.query(first.content_free()) == "{Q} N/A\nA:"


def test_terminator_is_scored_when_a_label_is_a_prefix_of_another():
    example = Example("0", "0", {"text": "a"}, label=0)
    template = Template("t", "{text}:", verbalisers=("card", "fee", "card lost"))
    assert template.choices(example) == (" card\n", " fee\n", " card lost\n")
    assert template.demonstration(example) == "a: card"


def test_no_space_follows_a_prompt_that_ends_in_white_space():
    template = Template("t", "{text}\n", verbalisers=("a", "b"))
    assert template.choices(Example("0", "0", {"text": "x"})) == ("a", "b")


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (BASE + "template: x", "unknown key 'template'; did you mean 'templates'"),
        (BASE + "templates: {a: {prompt: '{text}', stop: x}}", "templates, a: unknown key 'stop'"),
        (BASE + "templates: {a: '{text.__class__}'}", "names no field"),
        (BASE + "templates: {a: '{label}'}", "names no field"),
        (BASE + "templates: {a: '{text|eval}'}", "names no filter"),
        (BASE + "templates: {a: 'Sentiment:'}", "shows nothing of an example"),
        (BASE + "templates:\n  a:\n    prompt: {text}", "put quotes around it"),
        (BASE + "label_text: [same, Same]", "cannot be told apart"),
        (BASE + "label_text: [one]", "give 2 texts"),
        (BASE + "labels: [a, b]", "line 3: 'labels' is given twice"),
        (BASE + "kind: regression", "'regression' is unknown"),
        (BASE + "kind: question", "no fixed labels"),
        (BASE + "columns: {answers: a}", "does not use it"),
        (BASE + "evaluate: dev", "name splits that `files` has"),
        (BASE + "sizes: {test: many}", "expected a whole number"),
        (BASE + "hub: pandas", "expected owner/name"),
        (BASE + "name: !!python/name:os.getcwd ''", "runs no code"),
        (BASE + "\tkind: choice", "line 3: not YAML"),
        ("labels: [a, b]", "files: missing"),
        ("", "expected `key: value` lines"),
        ("#" * (MAX_TASK_FILE_BYTES + 1), "larger than the limit"),
        (ALIAS_BOMB, "aliases expand past"),
        ("a: &a [*a]", "an alias contains itself"),
    ],
    ids=lambda value: value[-24:],
)
def test_bad_task_files_get_one_line(make, document, message):
    with pytest.raises(KshotError, match=message) as error:
        make(document)
    assert "\n" not in str(error.value)


def test_unknown_names_list_the_known_ones(make):
    with pytest.raises(KshotError, match=r"unknown task 'sst3'.*sst2"):
        load_task("sst3")
    with pytest.raises(KshotError, match="no template 'x'; it has label"):
        make(BASE).template("x")
    with pytest.raises(KshotError, match="no split 'train'; it has test"):
        make(BASE).split("train")


def test_unknown_label_names_its_cell(make):
    task = make(BASE, test=[{"text": "a", "label": "no"}, {"text": "b", "label": 2}])
    with pytest.raises(KshotError, match=r"test.jsonl, row 2, column 'label': '2' is not a label"):
        task.split("test")


def test_numeric_label_names_are_not_positions(make):
    task = make(
        "files: {test: test.jsonl}\nlabels: [1, 2]", test=[{"text": "a", "label": 1}, {"text": "b", "label": 2}]
    )
    assert [example.label for example in task.split("test").examples] == [0, 1]


def test_training_loses_copies_of_evaluated_rows(make):
    train = [{"text": f"row {n}", "label": n % 2} for n in range(20)]
    task = make("files: {train: train.jsonl, test: test.jsonl}", train=train, test=[{"text": "ROW 3", "label": 1}])
    texts = [example.fields["text"] for name in ("train", "calibration") for example in task.split(name).examples]
    assert sorted(texts) == sorted(f"row {n}" for n in range(20) if n != 3)


def test_group_column_keeps_rows_together_and_lets_no_copy_leak(make):
    rows = [{"text": f"row {n % 75}", "label": n % 2, "user": n // 2} for n in range(100)]
    task = make("files: rows.jsonl\ncolumns: {group: user}", rows=rows)
    for key in (lambda example: int(example.id) // 2, lambda example: example.fields["text"]):
        parts = [set(map(key, task.split(name).examples)) for name in task.splits]
        assert sum(map(len, parts)) == len(set().union(*parts))


def test_evaluated_file_is_never_a_training_split(make):
    assert make("files: {train: test.jsonl, test: test.jsonl}\nlabels: [a, b]").splits == ("test",)


@pytest.mark.parametrize("labels", [(1, 0), ("B", "a"), ("Blue", "4")])
def test_right_choice_by_position_letter_or_text(make, labels):
    rows = [{"q": "Sky?", "a": "red", "b": "blue", "c": "tan"}, {"q": "2+2?", "a": 4, "b": 1, "c": None}]
    document = "kind: choice\nfiles: {test: test.jsonl}\ncolumns: {question: q, choices: [a, b, c]}"
    task = make(document, test=[{**row, "label": label} for row, label in zip(rows, labels, strict=True)])
    sky, total = task.split("test").examples
    assert (sky.label, total.label) == (1, 0)
    assert task.template().choices(total) == (" 4", " 1")
    assert task.template().demonstration(sky) == "Question: Sky?\nAnswer: blue"


def test_choice_out_of_range_names_its_cell(make):
    rows = [{"text": "q", "choices": ["x", "y"], "label": label} for label in (1, 2)]
    with pytest.raises(KshotError, match="row 2, column 'label': '2' is no choice"):
        make("kind: choice\nfiles: {test: test.jsonl}", test=rows).split("test")


@pytest.mark.parametrize(
    ("cell", "answers", "starts"),
    [
        ("cat", ("cat",), (2,)),
        (["cat", "dog"], ("cat", "dog"), (2, -1)),
        ([{"text": "cat", "answer_start": 9}], ("cat",), (9,)),
        ([{"text": "cat", "answer_start": "9"}], ("cat",), (9,)),
        ([{"text": "cat", "answer_start": 5}], ("cat",), (2,)),
        ({"text": ["cat"], "answer_start": [9.0]}, ("cat",), (9,)),
        ({"text": [], "answer_start": []}, (), ()),
        ("", (), ()),
    ],
)
def test_answers_in_each_layout(make, cell, answers, starts):
    row = {"context": "a cat, a cat", "question": "What?", "answers": cell}
    task = make("kind: question\nfiles: {test: test.jsonl}", test=[row])
    (example,) = task.split("test").examples
    assert (example.answers, example.answer_starts) == (answers, starts)
    assert task.template().demonstration(example).endswith("Answer: cat" if answers else "Answer: unanswerable")
