"""The `kshot` command: `kshot eval …` and `kshot bench …` are `python -m eval …` and `python -m bench …`."""

import argparse
import runpy
import sys

from kshot import __version__


def main() -> None:
    parser = argparse.ArgumentParser(prog="kshot", description="Fast, exact evaluation of language models.")
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("tool", choices=["eval", "bench"], help="evaluate models, or measure kshot's speed")
    tool = parser.parse_args(sys.argv[1:2]).tool
    sys.argv[:2] = [f"kshot {tool}"]
    runpy.run_module(f"kshot.{tool}", run_name="__main__")


if __name__ == "__main__":
    main()
