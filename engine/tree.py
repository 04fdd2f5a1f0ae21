"""The prefix tree of a set of token sequences, laid out depth-first."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from kshot.engine.tokens import ID_BYTES, common_length, unpack_ids
from kshot.kernels.plan import Ints

LEAF = -1  # in `Tree.tokens`: the place of a decoding row
HUBS = 16
SHORTEST_HUB = 16  # tokens


class Tree:
    """Each distinct token has one *place*. The token at place p is seen from the places p to `stop[p]`.

    The last `reads[i]` tokens of sequence i are read; `read_places` lists their places, sequence after sequence.
    The first `leaves` sequences go on by decoding, each at a place of its own, `leaf_places[i]`.
    """

    def __init__(self, sequences: Sequence[bytes], reads: Sequence[int], leaves: int = 0) -> None:
        members: dict[bytes, list[int]] = {}
        for i, sequence in enumerate(sequences):
            members.setdefault(sequence, []).append(i)
        self._sequences = sorted(members)
        shared = [common_length(a, b) // ID_BYTES for a, b in pairwise([b"", *self._sequences])]
        lengths = [len(sequence) // ID_BYTES for sequence in self._sequences]
        size = sum(lengths) - sum(shared) + leaves
        self.tokens = np.full(size, LEAF, np.int32)
        self.positions = np.zeros(size, np.int32)
        self.stop = np.full(size, size, np.int32)
        self.read_places = np.empty(sum(reads), np.int32)
        self.leaf_places = np.empty(leaves, np.int32)
        self._ends = []  # the place of each distinct sequence's last token

        read_ends = np.cumsum(reads).tolist()
        numbers, path = np.arange(size, dtype=np.int32), np.empty(max(lengths), np.int32)
        place = depth = 0
        for sequence, kept, length in zip(self._sequences, shared, lengths, strict=True):
            self.stop[path[kept:depth]] = place
            new = slice(place, place + length - kept)
            self.tokens[new], self.positions[new] = unpack_ids(sequence)[kept:], numbers[kept:length]
            path[kept:length] = numbers[new]
            place, depth = new.stop, length
            self._ends.append(place - 1)
            for i in members[sequence]:
                self.read_places[read_ends[i] - reads[i] : read_ends[i]] = path[length - reads[i] : length]
                if i < leaves:
                    self.leaf_places[i] = place
                    place += 1

    def path(self, sequence: bytes) -> Ints:
        """The places of the longest prefix of `sequence` that is in the tree."""
        after = bisect_left(self._sequences, sequence)
        neighbours = range(max(after - 1, 0), min(after + 1, len(self._sequences)))
        length, nearest = max((common_length(self._sequences[i], sequence) // ID_BYTES, i) for i in neighbours)
        end = self._ends[nearest]
        return np.flatnonzero((self.stop[: end + 1] > end) & (self.tokens[: end + 1] != LEAF))[:length]

    def hubs(self) -> list[bytes]:
        """The paths that a later call is most likely to begin with: the last, and those that many sequences share."""
        marks = self._sequences[:: -(-len(self._sequences) // HUBS)]
        prefixes = {a[: common_length(a, b) // ID_BYTES * ID_BYTES] for a, b in pairwise(marks)}
        hubs = [self._sequences[-1]]
        for prefix in sorted(prefixes, key=lambda prefix: (-len(prefix), prefix)):
            if len(prefix) >= SHORTEST_HUB * ID_BYTES and not any(hub.startswith(prefix) for hub in hubs):
                hubs.append(prefix)
        return hubs
