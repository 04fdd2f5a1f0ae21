import pandas as pd

from kshot.eval.report.spreadsheet import csv_text


def test_nul_is_replaced_and_hides_no_formula():
    frame = pd.DataFrame({"answer": ["a\0b", "\0=cmd()", "=cmd()"]})
    assert csv_text(frame).split() == ["answer", "a\ufffdb", "\ufffd=cmd()", "'=cmd()"]
