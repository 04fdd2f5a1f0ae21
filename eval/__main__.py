"""`python -m eval …`, or `kshot eval …`."""

import gc
import sys

from kshot.eval.cli import main

if __name__ == "__main__":
    # Libraries and tables are millions of objects that stay. Searching them for cycles, at exit too, takes seconds.
    gc.set_threshold(20_000)
    status = main(sys.argv[1:], "python -m eval" if __package__ == "eval" else "kshot eval")
    gc.freeze()
    sys.exit(status)
