"""Tables as people save them give the clean file's examples, or an error that names the place."""

import csv
import io
import json
from collections import Counter

import openpyxl
import pandas as pd
import pytest

from kshot.errors import KshotError
from kshot.eval.tasks.limits import MAX_FIELD_CHARACTERS, MAX_LABELS
from kshot.eval.tasks.loading import load_task, read_unlabelled
from kshot.eval.tasks.tables import read_table

ROWS = [
    ("Charged twice, help", "billing"),
    ('He said "no" to the café bill', "billing"),
    ("NA", "billing"),
    ("null", "billing"),
    ("{text} {{x}}", "billing"),
    ("Cannot log in; tried twice", "tech_support"),
    ("Screen goes blank\nafter the update", "tech_support"),
    ("nan", "tech_support"),
    ("007", "tech_support"),
    ("a\ttab", "tech_support"),
]
HEADER = ("ticket text", "team")
FRAME = pd.DataFrame(ROWS, columns=HEADER)


def delimited(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


def load(path, content=None, **options):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_task(path, **{"text": "ticket text", "label": "team", **options})


def pairs(task):
    examples = [example for name in task.splits for example in task.split(name).examples]
    return sorted((example.fields["text"], task.template().verbalisers[example.label]) for example in examples)


CLEAN = delimited([HEADER, *ROWS])
EXPECTED = sorted((text, label.replace("_", " ")) for text, label in ROWS)
RECORDS = FRAME.to_dict("records")
SAVED = {
    "clean.csv": CLEAN,
    "upper.CSV": CLEAN,
    "semicolons.csv": delimited([HEADER, *ROWS], ";"),
    "hint.csv": "sep=;\n" + delimited([HEADER, *ROWS], ";"),
    "excel.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank-rows.csv": delimited([(), HEADER, ("", ""), *ROWS, (), (" ",)]),
    "title.csv": delimited([("Tickets, March", "", "", "v2"), (), HEADER, *ROWS]),
    "joined.csv": delimited([HEADER, *ROWS[:4], HEADER, *ROWS[4:]]),
    "case.csv": delimited([(" Ticket_Text", "TEAM "), *((text, label.upper()) for text, label in ROWS)]),
    "typed.csv": delimited([HEADER, (ROWS[0][0], " Billing. "), *ROWS[1:]]),
    "trailing.csv": delimited([(*row, "", "") for row in [HEADER, *ROWS]]),
    "quoted.tsv": delimited([HEADER, *ROWS], "\t"),
    "records.json": json.dumps(RECORDS, indent=1),
    "wrapped.json": json.dumps({"version": 2, "data": RECORDS}),
    "columns.json": FRAME.to_json(),
    "index.json": FRAME.to_json(orient="index"),
    "lists.json": json.dumps(FRAME.to_dict("list")),
    "lines.json": FRAME.to_json(orient="records", lines=True),
    "keys.jsonl": FRAME.to_json(orient="records", lines=True).replace('"team"', '"Team"', 3) + "\n\n",
    "table.parquet": FRAME.to_parquet(),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_examples(tmp_path, name):
    assert pairs(load(tmp_path / name, SAVED[name])) == EXPECTED


def test_workbook_with_a_cover_sheet_and_a_title(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me", "first", "please"])
    sheet = book.create_sheet("Tickets")
    for row in [("March",), (), HEADER, *ROWS]:
        sheet.append([None, *row])
    book.save(tmp_path / "book.xlsx")
    assert pairs(load(tmp_path / "book.xlsx")) == EXPECTED


@pytest.mark.parametrize("last", ['and ends here "', "never closed", '" quoted " inside'])
def test_glue_quotes_merge_no_rows(tmp_path, last):
    texts = ['" opens a quote', "plain", last]
    path = tmp_path / "dev.tsv"
    path.write_text("sentence\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    assert read_table(path, ["sentence"]).column("sentence") == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "body,team\nx,y\n", "a.csv has no column 'ticket text'; its columns are 'body', 'team'"),
        ("a.csv", "", "it is empty"),
        ("a.csv", "ticket text,team\na,x\nb, with a comma,y\n", "a.csv, row 3, column 3: the header ends"),
        ("a.csv", 'ticket text,team\na,x\n"never closed,y\nb,x\n', "a.csv, row 3: unexpected end of data"),
        ("a.csv", "ticket text,team\na,x\ncafé,y\n".encode("cp1252"), "a.csv, line 3: not UTF-8"),
        ("a.csv", "ticket text,team,team\na,x,y\n", "2 columns named 'team'"),
        ("a.csv", "ticket text,team\na,x\nb,X\n", "needs 2 to 2,000 labels, and this has 1"),
        ("a.csv", "ticket text,team\na,x\nb,y\n", "too few distinct rows"),
        ("a.csv", delimited([HEADER, *((n, n) for n in range(MAX_LABELS + 1))]), "this has 2,001"),
        ("a.csv", delimited([HEADER, ("a", "x"), ("b", "y" * 201)]), "over 200 characters"),
        ("a.csv", CLEAN + "x" * (MAX_FIELD_CHARACTERS + 1) + ",billing", "a.csv, row 12: field larger"),
        ("a.tsv", "ticket text\tteam\na\tx\n" + "x" * (MAX_FIELD_CHARACTERS + 1) + "\ty", "row 3, column 'ticket"),
        ("a.jsonl", '{"ticket text": "a", "team": "x"}\n{"ticket text": "b",}', "a.jsonl, line 2, column 2[01]"),
        ("a.jsonl", '{"ticket text": "a", "team": "x"}\n\n{"team": ["y"]}', "row 3, column 'team': expected text"),
        ("a.json", json.dumps([*RECORDS, {"ticket text": "\ud83d", "team": "x"}]), "row 11, column 'ticket text'"),
        ("a.json", "[1, 2]", "row 1: expected an object"),
        ("a.json", "[" * 100_000, "too deeply nested"),
        ("a.jsonl", "\n".join(f'{{"{n}": 1}}' for n in range(10_001)), "over 100,000,000 cells"),
        ("a.parquet", "text", "not readable Parquet"),
        ("a.xlsx", "text", "not a readable workbook"),
        ("a.xls", "text", "save it as .csv"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_tables_get_one_line(tmp_path, name, content, message):
    with pytest.raises(KshotError, match=message) as error:
        pairs(load(tmp_path / name, content))
    assert "\n" not in str(error.value)


def test_rows_without_a_text_or_label_are_counted(tmp_path, caplog):
    task = load(tmp_path / "a.csv", CLEAN + "no label,\n,billing\nundecided,-\n")
    assert pairs(task) == EXPECTED
    assert task.split("test").skipped == 3
    assert "rows 12, 13, 14" in caplog.text


def test_numeric_labels_are_ordered_by_value_and_can_be_given_text(tmp_path):
    content = delimited([HEADER, *enumerate(["10", "2.0", "-1", "2"] * 5)])
    task = load(tmp_path / "a.csv", content, label_text={-1: "bad", "10": "very good"})
    assert task.labels == ("-1", "2", "10")
    assert task.template().verbalisers == ("bad", "2", "very good")
    with pytest.raises(KshotError, match="'7' is not a label"):
        load(tmp_path / "a.csv", label_text={"7": "seven"})


def test_split_is_stratified_keeps_copies_together_and_ignores_row_order(tmp_path):
    rows = [(f"ticket {n}", "rare" if n < 20 else "common") for n in range(200)]
    rows += [(f" TICKET  {n}", "common") for n in range(100, 110)] + [("thanks", "common")] * 90
    task = load(tmp_path / "a.csv", delimited([HEADER, *rows]))
    backward = load(tmp_path / "b.csv", delimited([HEADER, *reversed(rows)]))
    homes = Counter()
    for name in task.splits:
        texts = sorted(example.fields["text"] for example in task.split(name).examples)
        assert texts == sorted(example.fields["text"] for example in backward.split(name).examples)
        homes.update({" ".join(text.lower().split()) for text in texts})
    assert len(homes) == 201 and set(homes.values()) == {1}
    for name in ("calibration", "test"):
        labels = [task.labels[example.label] for example in task.split(name).examples]
        assert len(labels) in (60, 61) and labels.count("rare") in (5, 6)


def test_two_text_columns(tmp_path):
    content = delimited([("a", "b", "team"), *((f"first {n // 2}", f"second {n}", "xy"[n % 2]) for n in range(20))])
    task = load(tmp_path / "a.csv", content, text=["a", "b"])
    first, second = task.split("test").examples[:2]
    assert first.group == second.group
    assert task.template().query(first) == "Text: {text}\nText: {text2}\nLabel:".format(**first.fields)
    with pytest.raises(KshotError, match="both the text and its answer"):
        load(tmp_path / "a.csv", text="Team")


def test_unlabelled_table_keeps_every_column_and_row(tmp_path):
    path = tmp_path / "new.csv"
    path.write_text("id;Ticket Text;note;note\n007;NA;1.50; a\n008;;=1+1;\n")
    frame, examples = read_unlabelled(path, {"text": "ticket text"})
    assert list(frame.columns) == ["id", "Ticket Text", "note", "note"]
    assert frame.to_numpy().tolist() == [["007", "NA", "1.50", " a"], ["008", "", "=1+1", ""]]
    assert [example.fields for example in examples] == [{"text": "NA"}, {"text": ""}]


def test_one_column_may_hold_commas(tmp_path):
    path = tmp_path / "new.csv"
    path.write_text('text\nlate, again\n"broken, again"\n')
    assert read_table(path, ["text"]).column("text") == ["late, again", "broken, again"]
