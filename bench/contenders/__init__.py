"""kshot and its peers behind one interface. Each module imports only its own system."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kshot.bench.jobs import Answer, Batch


class Contender:
    """Made from a job, and any options. Making it loads the model, and is not timed."""

    def start(self) -> None:
        """What a whole job costs once, such as caching its prefix. Nothing may be left of an earlier run."""

    def answer(self, batch: Batch) -> list[Answer]:
        raise NotImplementedError

    def warm_up(self, batch: Batch) -> None:
        """Whatever `answer` has left cold."""

    def work(self, batch: Batch) -> list[Answer]:
        """What is timed. Training gives no answers."""
        return self.answer(batch)

    def describe(self, batches: Sequence[Batch]) -> dict[str, Any]:
        """How the last run went. kshot's has the `operations` that these batches need."""
        return {}

    def close(self) -> None:
        """Undoes any change to the process."""
