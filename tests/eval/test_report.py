"""The report on runs of every shape, in its files and in a real browser."""

import csv
import html
import itertools
import os
import re
import shutil

import pandas as pd
import pytest
from matplotlib.colors import to_hex
from matplotlib.text import Text
from playwright.sync_api import sync_playwright

from kshot.errors import KshotError
from kshot.eval.analysis.recommendation import recommend
from kshot.eval.analysis.systems import results
from kshot.eval.report import build
from kshot.eval.report.answer import answer
from kshot.eval.report.drawing import Chart, Palette, print_style
from kshot.eval.report.findings import Findings
from kshot.eval.report.spreadsheet import write_csv
from kshot.eval.report.table import latex_text, markdown_text
from tests.eval.synthetic import Maker, full_study

SCRIPT = "</td><script>window.ran=1</script>"
HOSTILE = ("=cmd()", r"$x$ $\oops{$", r"\input{secret}", "<script>ran=1</script>")


def findings(run):
    return [Findings(run, dataset, found, recommend(run), 0.9) for dataset, found in results(run).items()]


def table(run, name):
    return pd.read_csv(run.path / "tables" / f"{name}.csv", dtype=str, keep_default_na=False)


def page_text(run):
    """What a reader sees of the page, roughly."""
    page = re.sub(r"<(style|script)>.*?</\1>", "", (run.path / "report.html").read_text(encoding="utf-8"), flags=re.S)
    return html.unescape(re.sub(r"<[^>]+>", " ", page))


def built(run):
    """Build the report, and give the figures that it saved."""
    charts, write = [], Chart.write
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Chart, "write", lambda chart, folder: charts.append(chart) or write(chart, folder))
        assert build.build_report(run) == run.path / "report.html"
    assert not re.search(r"\b(nan|inf|None)\b", page_text(run))
    return charts


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    run = full_study(tmp_path_factory.mktemp("study"), sizes=(150,), templates=2, shots=(0, 4))
    maker = Maker(run.path)
    maker.add(task="squad_v2", kind="question", labels=(), official_size=11873)
    maker.add(task="squad_v2", kind="question", labels=(), official_size=11873, settings={"answering": "span"}, skill=2)
    maker.add(n=150, model="acme", method="novel", architecture="other", skill=0.4)
    run = maker.finish(name="paper", shots={"sst2": 4}, left_out=["MNLI."], failed=[{"cell": "a cell", "error": "why"}])
    return run, built(run)


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    name = f"../{HOSTILE[1]}{HOSTILE[3]}"
    maker = Maker(tmp_path_factory.mktemp("hostile"), task=name, labels=HOSTILE, text=f"=cmd() {SCRIPT} ")
    for template in HOSTILE[:2]:
        maker.add(model=HOSTILE[0], template=template, settings={"persona": f'" onclick="{HOSTILE[2]}'})
    run = maker.finish(name=SCRIPT, left_out=[HOSTILE[2]])
    return run, built(run)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not path and not os.environ.get("CI"):
        pytest.skip("no Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


def opened(browser, run, tmp_path):
    """The page, copied away from its folder. It may raise no error and ask for no other file."""
    url = (tmp_path / "alone.html").as_uri()
    shutil.copy(run.path / "report.html", tmp_path / "alone.html")
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: request.url == url or faults.append(request.url))
    page.goto(url)
    assert not faults
    return page


def test_the_page_in_a_browser(browser, study, tmp_path):
    run, charts = study
    page = opened(browser, run, tmp_path)
    assert page.locator("h2").all_inner_texts()[:3] == ["Answer", "Scores", "Figures"]
    assert "a cell: why" in page.locator(".warning").inner_text()
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth > 500).length") == len(charts)
    assert page.evaluate("[...document.links].every(link => document.querySelector(link.hash))")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    sheet, visible = pd.read_csv(run.path / "verdicts.csv"), page.locator("#examples tbody tr:visible")
    keys = visible.evaluate_all("rows => rows.map(row => row.dataset.key)")
    assert set(keys) == set(sheet["key"])
    page.select_option("[name=kind]", "overconfidence")
    page.select_option("[name=system]", "ngram")
    chosen = sheet[(sheet["kind"] == "overconfidence") & (sheet["system"] == "ngram")]
    assert 0 < visible.count() == len(chosen) < len(sheet)
    page.fill("[name=search]", chosen["text"].iloc[0].upper())
    assert page.locator("output").inner_text() == f"1 of {len(keys)} shown"


def test_every_figure_is_drawn_with_labelled_axes_inside_its_frame(study):
    run, charts = study
    assert "Not drawn" not in page_text(run)
    for chart in charts:
        assert (run.path / "figures" / f"{chart.name}.pdf").read_bytes().startswith(b"%PDF")
        assert chart.name.startswith("flows") or all(ax.get_xlabel() and ax.get_ylabel() for ax in chart.figure.axes)
        for ax in chart.figure.axes:
            assert all(chart.figure.bbox.contains(*corner) for corner in ax.title.get_window_extent().corners())


def test_a_method_keeps_its_colour(study):
    colours = {}
    for line in (line for chart in study[1] for ax in chart.figure.axes for line in ax.lines):
        method = re.split(r",| \(", line.get_label())[0]
        if re.match(r"gpt2|bert|ngram|lstm|acme", method):
            colours.setdefault(method, set()).add(to_hex(line.get_color()))
    assert len(colours) == 9
    assert len(set.union(*colours.values())) == sum(map(len, colours.values())) == 9


def test_the_papers_figures_stand_beside_raw_scores_only(study):
    run, _ = study
    scores = table(run, "classification").set_index("Method")
    assert scores["Paper"][scores["Paper"] != "–"].to_dict() == {
        "gpt2 prompt, 0-shot": "75.5 ± 0.9",
        "gpt2 prompt, 4-shot": "83.1 ± 0.7",
        "bert-base-uncased finetune": "93.3 ± 0.3",
    }
    cells = run.frame().query("task == 'sst2' and split == 'validation' and method == 'prompt' and shots == 4")
    seeds = 100 * cells[cells["order"].isna() & cells["persona"].isna()].groupby("seed")["accuracy"].mean()
    assert scores.loc["gpt2 prompt, 4-shot", "Accuracy"] == f"{seeds.mean():.1f} ± {seeds.std():.1f}"
    assert (
        table(run, "question").set_index("Method").loc["BERT-base, fine-tuned: not run", "Paper's F1"] == "81.3 ± 0.5"
    )
    free, ours = table(run, "question").set_index("Method"), table(run, "paper").set_index("Method")
    assert ours.loc["GPT-2, zero-shot: ours"].iloc[-1] == free.loc["gpt2 prompt, 0-shot", "F1"]
    assert "calibration" not in " ".join(scores["Data"])


def test_two_by_two_sweeps_and_departures(study):
    run, _ = study
    corners = table(run, "two-by-two")[["Prompted", "Fine-tuned"]].to_numpy().ravel()
    methods = ["bert-base-uncased mask", "bert-base-uncased finetune", "gpt2 prompt", "gpt2 finetune"]
    assert all(method in corner for method, corner in zip(methods, corners, strict=True))
    assert {varied.split()[0] for varied in table(run, "sensitivity")["Varied"]} == {"template", "order", "persona"}
    paragraph = (run.path / "methods.md").read_text(encoding="utf-8")
    assert "90 of the official 11,873 examples: the file is short" in paragraph and "Left out: MNLI." in paragraph


def test_a_new_method_appears_everywhere(study):
    run, charts = study
    for name in ("classification", "calibration", "abstention", "cost", "label-errors", "classes", "configurations"):
        assert table(run, name)["Method"].str.contains("acme novel").any(), name
    assert table(run, "comparisons")["B"].str.contains("acme novel").any()
    drawn = {c.name.split("-")[0] for c in charts if any("acme novel" in t.get_text() for t in c.figure.findobj(Text))}
    assert drawn == {"confusion", "flows", "pareto", "reliability", "coverage", "shots"}


def test_hostile_text_stays_text_on_the_page(browser, hostile, tmp_path):
    page = opened(browser, hostile[0], tmp_path)
    assert page.evaluate("[window.ran, document.scripts.length, document.querySelector('[onclick]')]") == [
        None,
        1,
        None,
    ]
    assert page.locator("#examples .text").first.inner_text().startswith(f"=cmd() {SCRIPT}")


def test_hostile_text_stays_text_in_files_and_figures(hostile):
    run, charts = hostile
    for path in run.path.rglob("*.csv"):
        with path.open(encoding="utf-8-sig", newline="") as file:
            assert not any(field.startswith("=") for field in itertools.chain(*csv.reader(file))), path
    assert "'=cmd()" in table(run, "classes")["Class"].tolist()
    latex = "".join(path.read_text(encoding="utf-8") for path in run.path.rglob("*.tex"))
    assert r"\textbackslash{}input\{secret\}" in latex and r"\input" not in latex and "$x$" not in latex
    assert not any(re.search(r"(?<!\\)<script", path.read_text(encoding="utf-8")) for path in run.path.rglob("*.md"))
    labels = [text for chart in charts for text in chart.figure.findobj(Text) if HOSTILE[1] in text.get_text()]
    assert labels and not any(text.get_parse_math() for text in labels)
    assert len(list((run.path / "figures").iterdir())) == 2 * len(charts)


def test_escapes(tmp_path):
    assert latex_text("[a] 5% & b_c\n^^5c") == r"{[}a] 5\% \& b\_c \textasciicircum{}\textasciicircum{}5c"
    assert markdown_text("a|b\n![x](y) $z$") == r"a\|b !\[x\](y) \$z\$"
    texts = ["=1+1", " @x", "+cmd", "-2+3", "\tx", "a\r=b", "-1.5", "plain"]
    write_csv(pd.DataFrame({"=name": texts, "number": -1}), tmp_path / "a.csv")
    saved = pd.read_csv(tmp_path / "a.csv")
    assert saved["'=name"].tolist() == [f"'{text}" for text in texts[:5]] + texts[5:]
    assert (saved["number"] == -1).all()


@pytest.mark.parametrize(
    ("skills", "verdict"),
    [
        ((3.0, 0.8), "bert-base-uncased finetune is best"),
        ((1.5, 1.5), "No single winner"),
        ((-0.1, -0.3), "No winner: the highest score"),
    ],
)
def test_a_winner_is_named_only_when_clear(tmp_path, skills, verdict):
    maker = Maker(tmp_path, n=300)
    maker.add_trained(skill=skills[0])
    maker.add(skill=skills[1])
    sentences = answer(*findings(maker.finish()))
    assert sentences[0].startswith(verdict)
    assert ("no clear difference" in " ".join(sentences)) == (skills[0] == skills[1])
    assert "past 66,667 predictions served singly" in sentences[-1]


def test_many_labels_are_drawn_as_their_most_confused_pairs(tmp_path):
    maker = Maker(tmp_path, labels=[f"intent_{i}" for i in range(77)], n=400)
    rows = maker.add(skill=2)
    study = findings(maker.finish())
    with print_style():
        [chart] = build.example_figures.confusions(study, Palette(study))
    commonest = rows[~rows["correct"]].value_counts(["label", "prediction"])[:10]
    assert [bar.get_width() for bar in chart.figure.axes[0].patches] == commonest.tolist()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([{"n": 1}], "No winner"),
        ([{"skill": 30}], "reaches 100.0% accuracy"),
        (
            [{"kind": "choice", "labels": ()}, {"kind": "last_word", "task": "lambada", "labels": ()}],
            "Last-word prediction",
        ),
        (
            [{"kind": "perplexity", "skill": 1.2}, {"kind": "perplexity", "model": "ngram"}],
            "gpt2 prompt, 0-shot is best",
        ),
        ([{"edit": lambda rows: rows.drop(columns=["logprobs", "confidence"]), "cost": {}}], "Polarity flip"),
    ],
    ids=["one row", "no errors", "other kinds", "perplexity", "labels only"],
)
def test_any_run_has_a_report(tmp_path, cells, expected):
    maker = Maker(tmp_path, task="mine")
    for cell in cells:
        maker.add(**cell)
    built(maker.finish())
    assert expected in page_text(maker.run)


def test_a_verdict_reaches_the_page(tmp_path):
    maker = Maker(tmp_path, kind="last_word", labels=())
    maker.add()
    built(maker.finish())
    pd.read_csv(tmp_path / "verdicts.csv")[:2].assign(verdict="bad gold").to_csv(tmp_path / "verdicts.csv", index=False)
    built(maker.run)
    assert table(maker.run, "verdicts").to_numpy().tolist() == [["wrong answer", "bad gold", "2"]]
    assert page_text(maker.run).count("bad gold") == 3


def test_a_run_with_only_held_out_cells_is_refused(tmp_path):
    maker = Maker(tmp_path)
    maker.add(split="calibration")
    with pytest.raises(KshotError, match="no finished cell"):
        build.build_report(maker.finish())
