"""`python -m bench …`, or `kshot bench …`."""

import sys

from kshot.bench.cli import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], "python -m bench" if __package__ == "bench" else "kshot bench"))
