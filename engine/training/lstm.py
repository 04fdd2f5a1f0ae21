"""A bidirectional LSTM classifier over words, learnt from nothing."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor, nn

from kshot.engine.files import reading
from kshot.engine.framing import MAX_TOKENS
from kshot.engine.packing import Extents, Item, lengths_of, positions_in
from kshot.engine.training.dropout import Dropout
from kshot.engine.training.learner import WEIGHTS, Learner, judge, save_tensors, targets_of
from kshot.engine.training.ops import Arithmetic
from kshot.kernels.plan import Ints, upload

WORD = re.compile(r"\w+|[^\w\s]")
UNKNOWN = 0
LARGEST_VOCABULARY = 30_000
WIDTH = 128
DROPOUT = 0.4


def common_words(texts: Iterable[str]) -> list[str]:
    """The vocabulary. Words seen once are left out, so that training meets unknown words too."""
    counts = Counter(word for text in texts for word in WORD.findall(text.casefold()))
    return [word for word, count in counts.most_common(LARGEST_VOCABULARY) if count > 1]


class BiLstm(Learner):
    """Max-pools each text's states. A pair u, v is classified from u, v, |u - v| and u * v."""

    def __init__(self, words: Sequence[str], labels: int, pair: bool, seed: int = 0) -> None:
        super().__init__()
        self._shape = {"words": list(words), "labels": labels, "pair": pair}
        self._ids = {word: i for i, word in enumerate(words, start=UNKNOWN + 1)}
        self.pair = pair
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            self.embedding = nn.Embedding(len(words) + 1, WIDTH)
            nn.init.normal_(self.embedding.weight, std=0.1)
            self.rightward, self.leftward = (nn.LSTM(WIDTH, WIDTH, batch_first=True) for _ in range(2))
            self.classifier = nn.Linear((8 if pair else 2) * WIDTH, labels)

    def item(self, texts: Sequence[str], target: tuple[int, ...] = ()) -> Item:
        parts = [
            [self._ids.get(word, UNKNOWN) for word in WORD.findall(text.casefold())] or [UNKNOWN] for text in texts
        ]
        parts = [part[: MAX_TOKENS // len(parts)] for part in parts]
        return Item(np.concatenate(parts), len(parts[0]) if self.pair else 0, target)

    def forward(self, items: Sequence[Item], arithmetic: Arithmetic, dropout: Dropout | None) -> tuple[Tensor, Tensor]:
        return judge(self.logits(items, dropout)[..., None], targets_of(items, self.device))

    def logits(self, items: Sequence[Item], dropout: Dropout | None = None) -> Tensor:
        """[items, labels]"""
        rate, dropout = DROPOUT if dropout else 0.0, dropout or Dropout()
        lengths = lengths_of(items)
        if self.pair:
            firsts = np.array([item.second for item in items])
            lengths = np.stack([firsts, lengths - firsts], axis=1).ravel()
        (tokens,) = upload([np.concatenate([item.tokens for item in items])], self.device)
        features = self._pooled(dropout(self.embedding(tokens), rate), lengths)
        if self.pair:
            u, v = features[::2], features[1::2]
            features = torch.cat([u, v, (u - v).abs(), u * v], dim=1)
        return self.classifier(dropout(features, rate))

    def _pooled(self, words: Tensor, lengths: Ints) -> Tensor:
        """[tokens, width] -> [texts, 2 * width]. Each direction pads after its last step, so no state sees padding.

        Padded input takes torch's fused LSTM on a CPU, and a `PackedSequence` does not.
        """
        mirrored = np.repeat(np.cumsum(lengths) - 1, lengths) - positions_in(lengths)
        reverse, ends = upload([mirrored, lengths], self.device)
        padding = (torch.arange(int(lengths.max()), device=self.device) >= ends[:, None])[..., None]
        inputs = {self.rightward: words, self.leftward: words.index_select(0, reverse)}
        extents = Extents.of(lengths, self.device)
        states = [lstm(extents.unpacked(x, 0.0))[0] for lstm, x in inputs.items()]
        return torch.cat(states, dim=2).masked_fill(padding, -torch.inf).max(1).values

    def save(self, folder: Path) -> None:
        tensors = {name: tensor.cpu() for name, tensor in self.state_dict().items()}
        save_tensors(tensors, folder / WEIGHTS, shape=json.dumps(self._shape))

    @classmethod
    def load(cls, folder: Path) -> BiLstm:
        with reading(str(folder), WEIGHTS), safe_open(folder / WEIGHTS, "pt") as file:
            model = cls(**json.loads(file.metadata()["shape"]))
            model.load_state_dict({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
        return model
