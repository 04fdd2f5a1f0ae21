"""The built-in tasks in each layout that people have them in."""

import json
import sys

import pandas as pd
import pytest

from kshot.errors import KshotError
from kshot.eval.tasks.loading import builtin_tasks, load_task

SENTENCES = {"sentence": ["a fine film . ", "dull "], "label": [1, 0]}


@pytest.fixture
def hub(monkeypatch):
    """Stands in for the Hub: put columns and features under (name, configuration, split)."""
    datasets = pytest.importorskip("datasets")
    sets = {}

    def load_dataset(*name, split):
        if (*name, split) not in sets:
            raise ConnectionError("no route\nto the Hub")
        columns, labels = sets[(*name, split)]
        rows = datasets.Dataset.from_dict(columns)
        return rows.cast_column("label", datasets.ClassLabel(names=labels)) if labels else rows

    monkeypatch.delenv("KSHOT_DATA", raising=False)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return sets


@pytest.mark.parametrize("name", ["sst2", "mnli", "squad_v2"])
def test_study_tasks_have_five_templates_with_the_harness_among_them(name):
    templates = load_task(name).templates
    assert len({template.pattern for template in templates.values()}) >= 5
    assert "harness" in templates


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("demo_sentiment", (128, 32, 60)), ("demo_inference", (36, 9, 45)), ("demo_questions", (13, 3, 30))],
)
def test_demo_tasks_ship_with_their_data(name, sizes):
    task = load_task(name)
    assert name in builtin_tasks() and "model-labelled" in task.description
    splits = [task.split(split).examples for split in task.splits]
    assert tuple(map(len, splits)) == sizes
    assert all(start >= 0 for examples in splits for example in examples for start in example.answer_starts)


def test_sst2_is_the_same_from_glue_parquet_and_the_hub(tmp_path, hub):
    (tmp_path / "glue/SST-2").mkdir(parents=True)
    (tmp_path / "glue/SST-2/dev.tsv").write_text("sentence\tlabel\na fine film . \t1\ndull \t0\n")
    for shard in (0, 1):
        pd.DataFrame(SENTENCES)[shard : shard + 1].to_parquet(tmp_path / f"validation-0000{shard}-of-00002.parquet")
    hub["nyu-mll/glue", "sst2", "validation"] = (SENTENCES, ["negative", "positive"])
    splits = [load_task("sst2", data).split("validation") for data in (tmp_path / "glue", tmp_path, None)]
    assert len({split.digest for split in splits}) == 1
    assert splits[0].short and splits[0].official_size == 872

    template, example = load_task("sst2").template(), splits[0].examples[0]
    assert template.demonstration(example) == "Review: a fine film .\nSentiment: positive"
    assert template.choices(example) == (" negative", " positive")


def test_digest_follows_text_and_labels(tmp_path):
    digests = set()
    for row in ("good\t1", "good\t0", "fine\t1"):
        (tmp_path / "dev.tsv").write_text(f"sentence\tlabel\n{row}\n")
        digests.add(load_task("sst2", tmp_path).split("validation").digest)
    assert len(digests) == 3


def test_hub_integers_mean_what_the_hub_says(hub):
    hub["nyu-mll/glue", "sst2", "validation"] = (SENTENCES, ["positive", "negative"])
    assert [example.label for example in load_task("sst2").split("validation").examples] == [0, 1]
    for split in ("train", "test"):
        hub["legacy-datasets/banking77", split] = ({"text": ["a", "b"], "label": [0, 1]}, ["top_up", "age_limit"])
    task = load_task("banking77")
    assert [task.labels[example.label] for example in task.split("test").examples] == ["top_up", "age_limit"]


def test_hidden_labels_and_an_unreachable_hub(hub):
    hub["nyu-mll/glue", "sst2", "test"] = ({**SENTENCES, "label": [-1, -1]}, ["negative", "positive"])
    with pytest.raises(KshotError, match="no rows with both a text and a label"):
        load_task("sst2").split("test")
    with pytest.raises(KshotError, match="from the Hub: no route; check the network, or give --data"):
        load_task("sst2").split("validation")


def test_missing_library_folder_and_file(monkeypatch, tmp_path):
    monkeypatch.delenv("KSHOT_DATA", raising=False)
    monkeypatch.setitem(sys.modules, "datasets", None)
    for data, message in [(None, r"kshot\[hub\]"), (tmp_path / "no", "does not exist"), (tmp_path, "no dev.tsv")]:
        with pytest.raises(KshotError, match=message):
            load_task("sst2", data).split("validation")


def test_squad_is_the_same_from_official_json_and_the_hub(tmp_path, hub):
    questions = [
        {"id": "a", "question": "Who?", "answers": [{"text": "Ann", "answer_start": 0}]},
        {"id": "b", "question": "Why?", "answers": [], "plausible_answers": [{"text": "ran", "answer_start": 4}]},
    ]
    article = {"title": "Runs", "paragraphs": [{"context": "Ann ran.", "qas": questions}]}
    (tmp_path / "dev-v2.0.json").write_text(json.dumps({"version": "v2.0", "data": [article]}))
    columns = {"id": ["a", "b"], "title": ["Runs"] * 2, "context": ["Ann ran."] * 2, "question": ["Who?", "Why?"]}
    answers = [{"text": ["Ann"], "answer_start": [0]}, {"text": [], "answer_start": []}]
    hub["rajpurkar/squad_v2", "validation"] = ({**columns, "answers": answers}, None)

    task = load_task("squad_v2", tmp_path)
    assert task.split("validation").examples == load_task("squad_v2").split("validation").examples
    shown = task.template("harness").demonstration(task.split("validation").examples[1])
    assert shown == "Title: Runs\n\nBackground: Ann ran.\n\nQuestion: Why?\n\nAnswer: unanswerable"


def test_copa_in_superglue_columns(tmp_path):
    row = {"premise": "He fell.", "choice1": "He sang.", "choice2": "He slipped.", "question": "cause", "label": 1}
    (tmp_path / "val.jsonl").write_text(json.dumps(row))
    task = load_task("copa", tmp_path)
    assert task.template().demonstration(task.split("validation").examples[0]) == "He fell, because he slipped."


def test_wikitext_is_cut_into_articles(tmp_path):
    (tmp_path / "wiki.test.raw").write_text(" \n = A = \n x @-@ ray ( 1 ) \n = = Part = = \n = B = \n y \n")
    task = load_task("wikitext2", tmp_path)
    first, second = task.split("test").examples
    assert task.template().query(first) == " = A =\nx-ray (1)\n== Part == "
    assert task.template("raw").query(second) == " = B = \n y \n"
    assert second.words_and_bytes() == (6, 12)


@pytest.mark.parametrize("name", ["sst2", "mnli", "squad_v2", "rte", "banking77", "copa", "lambada", "wikitext2"])
def test_real_evaluation_splits_have_their_official_sizes(data_dir, name):
    task = load_task(name, data_dir)
    for split in map(task.split, task.evaluation_splits):
        assert (len(split.examples), split.skipped) == (split.official_size, 0)


def test_real_mnli_in_its_native_layouts(data_dir):
    samples = data_dir / "mnli/native_samples"
    multinli = load_task("mnli", samples)
    assert [multinli.split(name).skipped for name in multinli.evaluation_splits] == [3, 6]
    glue = load_task("mnli", samples / "glue")
    full = load_task("mnli", data_dir).split("validation_matched").examples
    assert [(e.group, e.label) for e in glue.split("validation_matched").examples] == [
        (e.group, e.label) for e in full[:11]
    ]
    with pytest.raises(KshotError, match="no column 'gold_label' or 'label'"):
        glue.split("test_matched")


def test_real_text_is_worded_as_the_harness_words_it(data_dir):
    mnli = pytest.importorskip("lm_eval.tasks.glue.mnli.utils")
    wikitext = pytest.importorskip("lm_eval.tasks.wikitext.preprocess_wikitext")
    task = load_task("mnli", data_dir)
    for example in task.split("validation_matched").examples:
        assert task.template("harness").query(example) == mnli.doc_to_text(example.fields)
    task = load_task("wikitext2", data_dir)
    for example in task.split("test").examples:
        page = {"page": example.fields["text"]}
        counts = wikitext.process_results(page, [0.0])
        assert task.template().query(example) == wikitext.wikitext_detokenizer(page)
        assert example.words_and_bytes() == (counts["word_perplexity"][1], counts["byte_perplexity"][1])
    task = load_task("lambada", data_dir)
    lines = (data_dir / "lambada/lambada_test.jsonl").read_text(encoding="utf-8").strip().split("\n")
    for example, line in zip(task.split("test").examples, lines, strict=True):
        *words, last = json.loads(line)["text"].split(" ")
        assert (task.template().query(example), task.template().choices(example)) == (" ".join(words), (" " + last,))
