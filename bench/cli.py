"""The command line. Each command is the `run` of the module of its name, which is imported only when it is chosen."""

import math
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from kshot.errors import KshotError
from kshot.eval.arguments import Parser, UsageError
from kshot.eval.cli import FAILED, INTERRUPTED, MISUSED


def _positive(kind: type) -> Callable[[str], Any]:
    def positive(text: str) -> Any:
        if not 0 < (value := kind(text)) < math.inf:
            raise ValueError(text)
        return value

    return positive


OPTIONS: dict[str, dict[str, Any]] = {
    "out": {"type": Path, "metavar": "FILE", "help": "the JSON to write (default: runs/bench/COMMAND.json)"},
    "device": {"help": "auto (the default), cpu, cuda or cuda:N"},
    "precision": {"help": "kshot's: int16, fp16, bf16 or fp32"},
    "model": {"metavar": "M", "help": "the causal model (default: GPT-2)"},
    "encoder": {"metavar": "M", "help": "the encoder (default: BERT-base)"},
    "data": {"metavar": "DIR", "help": "the folder of data sets (default: KSHOT_DATA, or the Hub)"},
    "only": {"type": lambda text: text.split(","), "metavar": "A,B", "help": "the workloads to run; * is a wildcard"},
    "against": {"type": lambda text: text.split(","), "metavar": "A,B", "help": "the peers to run; * is a wildcard"},
    "repeats": {"type": _positive(int), "metavar": "N", "help": "timed runs of each contender (default: 3)"},
    "size": {"type": _positive(float), "metavar": "X", "help": "a factor on every workload's size (default: 1)"},
    "one-process": {"action": "store_true", "help": "start no processes: quicker, but memory is not measured"},
    "tiny": {"action": "store_true", "help": "tiny shapes, to try the command on any device; not a measurement"},
    "token-budget": {"type": _positive(int), "metavar": "N", "help": "tokens in a chunk (default: the engine's)"},
    "trace": {"type": Path, "metavar": "FILE", "help": "write a torch profiler trace there instead of timing"},
    "draw": {"type": Path, "nargs": "+", "metavar": "JSON", "help": "draw earlier runs in one figure instead"},
}
COMMANDS = {
    "peers": (
        "real workloads beside lm-evaluation-harness, tuned transformers and CTranslate2",
        "only against repeats size model encoder data precision one-process",
    ),
    "kernels": ("every op against its torch twin and the device's measured ceilings", "precision tiny"),
    "scaling": (
        "latency, throughput and memory against the number of demonstrations",
        "size model encoder precision token-budget trace draw one-process",
    ),
    "techniques": ("what reuse, 16 bits and the precision check each contribute", "repeats size model data"),
    "goals": ("start-up, one warm query, 32 shots against none, and ten times the examples", "repeats size model data"),
    "sweep": (
        "other sizes, model families and thread counts beside the peers, and whole commands",
        "only repeats size model encoder data one-process",
    ),
    "gpu": ("kernels, scoring, decoding and training on a GPU, with nothing to download", "only repeats size tiny"),
}


def parse(argv: Sequence[str], prog: str) -> dict[str, Any]:
    parser = Parser(prog=prog, description="Measure kshot's speed.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (text, options) in COMMANDS.items():
        command = commands.add_parser(name, help=text, description=text)
        for option in (*options.split(), "device", "out"):
            command.add_argument(f"--{option}", **OPTIONS[option])
    return vars(parser.parse_args(argv))


def main(argv: Sequence[str], prog: str = "kshot bench") -> int:
    """Runs a command, and gives its exit status."""
    try:
        options = parse(argv, prog)
        command = options.pop("command")
        options.setdefault("out", Path("runs", "bench", f"{command}.json"))
        import_module(f"kshot.bench.{command}").run(**options)
    except (KshotError, OSError) as error:
        print("error:", " ".join(str(error).splitlines()), file=sys.stderr)
        return MISUSED if isinstance(error, UsageError) else FAILED
    except KeyboardInterrupt:
        print("interrupted: finished measurements are kept", file=sys.stderr)
        return INTERRUPTED
    return 0
