"""Finds a model's files, in a folder or on the Hugging Face Hub, and opens them."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kshot.errors import KshotError

if TYPE_CHECKING:
    from torch import Tensor

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.py"]
WEIGHT_FILES = ["model.safetensors", "pytorch_model.bin"]  # in order of preference; either may be sharded


@dataclass(frozen=True)
class ModelFiles:
    name: str
    folder: Path
    revision: str | None  # the Hub's commit; None for a folder
    config: dict[str, Any]
    weights: list[Path]

    def fingerprint(self) -> str:
        """A hash of the weights, config and tokeniser. A Hub commit fixes them all."""
        if self.revision:
            return self.revision
        paths = sorted({*self.weights, *(path for pattern in SMALL_FILES for path in self.folder.glob(pattern))})
        digests = {path.name: _digest(path, path.stat().st_mtime_ns, path.stat().st_size) for path in paths}
        return hashlib.sha256(json.dumps(digests).encode()).hexdigest()

    def tensors(self) -> dict[str, Tensor]:
        """The checkpoint's tensors, mapped from disk."""
        import torch
        from safetensors.torch import load_file

        tensors: dict[str, Tensor] = {}
        for path in self.weights:
            with reading(self.name, path.name):
                safe = path.suffix == ".safetensors"
                tensors |= load_file(path) if safe else torch.load(path, map_location="cpu", weights_only=True)
        return tensors

    def transformers_config(self, trust_remote_code: bool = False) -> Any:
        from transformers import AutoConfig

        with reading(self.name, "config"):
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=trust_remote_code)

    def tokenizer(self, trust_remote_code: bool = False) -> Any:
        from transformers import AutoTokenizer

        with reading(self.name, "tokeniser"):
            tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=trust_remote_code)
        # Without its files, transformers builds a tokeniser that knows only the special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise KshotError(f"{self.name} has no tokeniser files: save the tokeniser beside the weights")
        return tokenizer


@contextmanager
def reading(model: str, part: str) -> Iterator[None]:
    """Names the file at fault. The parsers raise errors of many types, the tokeniser's a bare `Exception`."""
    try:
        yield
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise KshotError(
                f"{model} runs its own code: allow that with --trust-remote-code if you trust it"
            ) from error
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise KshotError(f"cannot read the {part} of {model} ({cause}): download or save it again") from error


def locate(name: str | Path) -> ModelFiles:
    """A folder, or a Hub model. A model in the Hub's cache is used as it is, without the network."""
    folder, revision = Path(name).expanduser(), None
    if not folder.is_dir():
        folder = _snapshot(str(name))
        revision = folder.name
    if not (folder / "config.json").is_file():
        raise KshotError(f"{name} has no config.json: name a Hub model, or a folder made by save_pretrained")
    with reading(str(name), "config.json"):
        config = dict(json.loads((folder / "config.json").read_bytes()))
    if not (weights := _weights(folder)):
        raise KshotError(f"{name} has no complete {' or '.join(WEIGHT_FILES)}: download or save it again")
    return ModelFiles(str(name), folder, revision, config, weights)


def _weights(folder: Path) -> list[Path]:
    """The files of the preferred format that is all there, or none."""
    for name in WEIGHT_FILES:
        paths = [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            with reading(str(folder), index.name):
                paths = sorted({folder / shard for shard in json.loads(index.read_bytes())["weight_map"].values()})
        if all(path.is_file() for path in paths):
            return paths
    return []


def bound_hub_timeout() -> None:
    """A huge HF_HUB_ETAG_TIMEOUT means "never", but past 24 days it overflows in the Hub client's sockets."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 86_400)


def _snapshot(name: str) -> Path:
    from huggingface_hub import errors, snapshot_download, try_to_load_from_cache

    bound_hub_timeout()
    try:
        cached = try_to_load_from_cache(name, "config.json")
        if isinstance(cached, str) and _weights(folder := Path(cached).parent) and any(folder.glob("[tv]o[kc]*")):
            return folder
        for weights in WEIGHT_FILES:
            patterns = [*SMALL_FILES, weights.replace(".", "*.")]
            folder = Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
            if _weights(folder):
                break
        return folder
    except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
        raise KshotError(
            f"no folder or Hub model is named {name}: check the spelling, or run `hf auth login` if it is private"
        ) from error
    except OSError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise KshotError(
            f"{name} is not a folder, and the Hub did not deliver it ({cause}): check the name and the network"
        ) from error


@cache
def _digest(path: Path, *_version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
