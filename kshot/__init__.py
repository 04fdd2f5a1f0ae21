"""kshot: fast, exact evaluation of language models."""

from pathlib import Path

__version__ = "0.1.0"

# Installed, the subpackages lie inside this folder. In a checkout they lie beside it.
if not (Path(__file__).parent / "engine").is_dir():
    __path__.append(str(Path(__file__).parent.parent))
