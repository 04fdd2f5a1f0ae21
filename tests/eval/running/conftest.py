import csv

import pytest

from kshot.eval.cli import main

WORDS = {"billing": "invoice refund", "login_problem": "password locked", "shipping": "parcel late"}


@pytest.fixture
def model(tiny_model):
    return tiny_model("gpt2")


@pytest.fixture
def command(capsys):
    """Runs a command line in this process, and gives its status, output and errors."""

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def no_loading(monkeypatch):
    def refuse(*arguments, **options):
        pytest.fail("a model was loaded")

    monkeypatch.setattr("kshot.engine.Engine.load", refuse)


@pytest.fixture(scope="session")
def write_table():
    def write(path, header, rows):
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header, *rows])
        return path

    return write


@pytest.fixture(scope="session")
def write_tickets(write_table):
    """A table sorted by label, in which the words give the label away."""

    def write(path, each=20):
        rows = [(f"{words} number {index}", label) for label, words in WORDS.items() for index in range(each)]
        return write_table(path, ["text", "label"], rows)

    return write
