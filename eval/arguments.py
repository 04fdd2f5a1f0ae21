"""The command line's grammar. It imports nothing heavy, so that help and usage errors are instant."""

import argparse
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from kshot.errors import KshotError
from kshot.eval.options import AXES, SETTINGS, flag

TRAINING = ("epochs", "min_steps", "train_limit", "learning_rate", "batch_size", "lm_weight", "label_order")
PROMPTING = ("template", "shots", "sampling", "order", "persona", "chat", "answering", "max_new_tokens")
BOTH = ("model", "seeds", "split", "limit", "precision", "layers", "max_tokens", "stride")
STUDY = ("seeds", "template", "shots", "limit", "precision", "max_tokens", "chat", "epochs", "min_steps", "train_limit")
TASK_HELP = "a built-in task (sst2, mnli, squad_v2, …), a task file or a table"


class UsageError(KshotError):
    """The command line is not one that the grammar allows."""


class Parser(argparse.ArgumentParser):
    """An option that is not given is absent from the result, so that the Python API's defaults hold."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(argument_default=argparse.SUPPRESS, allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see {self.prog} --help")


def parse(argv: Sequence[str], prog: str) -> dict[str, Any]:
    """The command under "command", and the keywords of its call in `kshot.eval.api`. The default is `study`."""
    if not argv or (argv[0].startswith("-") and argv[0] not in ("-h", "--help")):
        argv = ["study", *argv]
    options = vars(_parser(prog).parse_args(argv))
    if "label_text" in options:
        options["label_text"] = dict(options["label_text"])
    return options


def _parser(prog: str) -> Parser:
    parser = Parser(
        prog=prog,
        description="Evaluate language models. With no command, carry out the whole study.",
        epilog="A numeric setting may be a list, such as --layers 4,8,12, which sweeps it.",
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, text: str) -> Parser:
        sub = commands.add_parser(name, help=text, description=text)
        sub.add_argument("--verbose", action="store_true", help="show every notice, and the traceback of an error")
        return sub

    study = command("study", "the whole study, or that of one task or table, or as a study file says")
    study.add_argument("target", nargs="?", metavar="TASK|FILE", help=f"{TASK_HELP}; or a study file")
    study.add_argument("--preset", help="paper (the default on a GPU) or quick (on a CPU)")
    _table_options(study)
    for sub in (study, command("demo", "the whole pipeline, on small data sets that ship in the package")):
        sub.add_argument("--decoder", "--model", metavar="M", help="the model to prompt (default: GPT-2)")
        sub.add_argument("--encoder", metavar="M", help="the model to fine-tune (default: BERT-base)")
        _experiment_options(sub, STUDY)

    for name, text, methods, own in (
        ("prompt", "zero- and few-shot prompting", "prompt (the default), or mask for an encoder", PROMPTING),
        ("finetune", "train on a task and score it", "finetune (the default), ngram or lstm", TRAINING),
    ):
        sub = command(name, text)
        sub.add_argument("task", metavar="TASK", help=TASK_HELP)
        sub.add_argument("--method", help=methods)
        _table_options(sub)
        _experiment_options(sub, (*BOTH, *own))

    _score_options(command("score", "judge predictions made elsewhere"))
    compare = command("compare", "paired tests between two runs")
    compare.add_argument("first", metavar="RUN")
    compare.add_argument("second", metavar="RUN")
    compare.add_argument("--out", metavar="FILE", help="also write the tests as a table")
    command("report", "write a run's tables, figures and report.html").add_argument("run", metavar="RUN")
    _predict_options(command("predict", "label new rows with a finished run's method"))
    return parser


def _experiment_options(parser: Parser, names: Iterable[str]) -> None:
    for name in names:
        option = AXES.get(name) or SETTINGS[name]
        how: dict[str, Any] = {"action": "store" if option.commas else "append", "metavar": option.metavar}
        if name == "chat":
            how = {"action": "store_true"}
        parser.add_argument(flag(name), help=option.help, **how)
    _folder_options(parser)
    _device_options(parser)
    parser.add_argument(
        "--latency-calls", type=int, metavar="N", help="single calls timed in each cell (default: a few)"
    )
    parser.add_argument("--dry-run", action="store_true", help="show the plan and each template, and run nothing")


def _folder_options(parser: Parser) -> None:
    parser.add_argument("--data", metavar="DIR", help="folder of data sets (default: KSHOT_DATA, or else the Hub)")
    parser.add_argument("--out", metavar="RUN", help="the run folder (default: runs/ and the task's or study's name)")


def _device_options(parser: Parser) -> None:
    parser.add_argument("--device", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--trust-remote-code", action="store_true", help="let a model run its own code")
    parser.add_argument("--quiet", action="store_true", help="show no plan or progress")


def _table_options(parser: Parser, words: bool = True) -> None:
    parser.add_argument("--text", action="append", metavar="COLUMN", help="a table's text; give it twice for a pair")
    parser.add_argument("--label", metavar="COLUMN", help="a table's label")
    if words:
        text = "the words that stand for a label in prompts; may be repeated"
        parser.add_argument("--label-text", action="append", type=_pair, metavar="LABEL=WORDS", help=text)


def _score_options(parser: Parser) -> None:
    parser.add_argument("task", metavar="TASK", help=TASK_HELP)
    parser.add_argument("file", metavar="FILE", help="SQuAD's {id: answer}, or a table of class probabilities")
    parser.add_argument("--no-answer", "--na-prob-file", "-n", metavar="FILE", help="SQuAD's {id: no-answer score}")
    parser.add_argument("--name", "--model", help="what to call the model (default: the file's name)")
    parser.add_argument("--split", metavar="NAME", help="default: the task's first evaluation split")
    parser.add_argument("--seed", metavar="S", help="tells apart several files of one model")
    parser.add_argument("--limit", metavar="N", help=SETTINGS["limit"].help)
    _table_options(parser, words=False)
    _folder_options(parser)


def _predict_options(parser: Parser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("rows", metavar="FILE", help="the table to label")
    parser.add_argument("--out", metavar="FILE", help="the table to write (default: a CSV in RUN/predictions)")
    parser.add_argument("--text", action="append", metavar="COLUMN", help="default: the column that the run read")
    parser.add_argument("--target-accuracy", type=float, metavar="X", help="abstain so as to reach this, such as 0.95")
    parser.add_argument("--task", help="which of the run's tasks, if it has several")
    parser.add_argument("--method", help="default: the best on held-out rows")
    parser.add_argument("--precision", metavar="P", help="fp32 (the default here), auto, int16, fp16 or bf16")
    _device_options(parser)


def _pair(text: str) -> tuple[str, str]:
    label, equals, words = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected LABEL=WORDS, not {text!r}")
    return label, words
