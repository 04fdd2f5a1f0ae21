"""`python -m eval …`, or `kshot eval …`."""

import sys

from kshot.eval.cli import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], "python -m eval" if __package__ == "eval" else "kshot eval"))
