"""The prefix tree of a set of token sequences, laid out depth-first."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from itertools import compress, pairwise
from operator import ne

import numpy as np

from kshot.engine.tokens import ID_BYTES, common_length, unpack_ids
from kshot.kernels.plan import Ints, ragged_arange

LEAF = -1  # in `Tree.tokens`: the place of a decoding row
HUBS = 16
SHORTEST_HUB = 16  # tokens


class Tree:
    """Each distinct token has one *place*. The token at place p is seen from the places p to `stop[p]`.

    The last `reads[i]` tokens of sequence i are read; `read_places` lists their places, sequence after sequence.
    The first `leaves` sequences go on by decoding, each at a place of its own, `leaf_places[i]`.
    """

    def __init__(self, sequences: Sequence[bytes], reads: Sequence[int] | Ints, leaves: int = 0) -> None:
        order = sorted(range(len(sequences)), key=sequences.__getitem__)
        ordered = [sequences[i] for i in order]
        distinct = [True, *map(ne, ordered, ordered[1:])]
        self._sequences = list(compress(ordered, distinct))
        ranks, counts = np.empty(len(order), np.intp), np.asarray(reads)
        ranks[order] = np.cumsum(distinct) - 1
        lengths = np.fromiter(map(len, self._sequences), np.intp) // ID_BYTES
        # The trunk is the tokens that all sequences begin with and none reads. What follows it is a sequence's branch.
        unread = int((lengths[ranks] - counts).min())
        self._trunk = trunk = min(common_length(ordered[0], ordered[-1]) // ID_BYTES, unread)
        ids = unpack_ids(b"".join([sequence[trunk * ID_BYTES :] for sequence in self._sequences]))
        lengths -= trunk
        self._bounds = np.append(0, np.cumsum(lengths))
        owners = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        depths = (np.arange(len(ids)) - self._bounds[owners]).astype(np.min_scalar_type(lengths.max()))
        shared = _shared_with_previous(ids, lengths, owners, depths)
        leaf_counts = np.bincount(ranks[:leaves], minlength=len(lengths))
        stops = trunk + np.cumsum(lengths - shared + leaf_counts)  # one past each branch's own places

        # Among the tokens of one depth, each new one is followed by its copies in the next branches.
        by_depth = np.argsort(depths, kind="stable")
        firsts = np.flatnonzero((depths >= shared[owners])[by_depth])
        copies, new = np.diff(firsts, append=len(ids)), by_depth[firsts]
        places = (stops - leaf_counts - lengths)[owners[new]] + depths[new]
        self._places = np.empty(len(ids), np.int32)  # of every branch's tokens
        self._places[by_depth] = np.repeat(places, copies)

        self.tokens, self.positions, self.stop = (np.full(stops[-1], fill, np.int32) for fill in (LEAF, 0, stops[-1]))
        self.tokens[:trunk], self.positions[:trunk] = unpack_ids(ordered[0])[:trunk], np.arange(trunk)
        self.tokens[places], self.positions[places] = ids[new], trunk + depths[new].astype(np.int32)
        self.stop[places] = stops[owners[by_depth[firsts + copies - 1]]]
        self.read_places = self._places[ragged_arange(self._bounds[ranks + 1] - counts, counts)]
        self.leaf_places = np.empty(leaves, np.int32)
        self.leaf_places[np.argsort(ranks[:leaves], kind="stable")] = ragged_arange(stops - leaf_counts, leaf_counts)

    def path(self, sequence: bytes) -> Ints:
        """The places of the longest prefix of `sequence` that is in the tree."""
        after = bisect_left(self._sequences, sequence)
        neighbours = range(max(after - 1, 0), min(after + 1, len(self._sequences)))
        length, i = max((common_length(self._sequences[i], sequence) // ID_BYTES, i) for i in neighbours)
        return np.concatenate([np.arange(self._trunk), self._places[self._bounds[i] : self._bounds[i + 1]]])[:length]

    def hubs(self) -> list[bytes]:
        """The paths that a later call is most likely to begin with: the last, and those that many sequences share."""
        marks = self._sequences[:: -(-len(self._sequences) // HUBS)]
        prefixes = {a[: common_length(a, b) // ID_BYTES * ID_BYTES] for a, b in pairwise(marks)}
        hubs = [self._sequences[-1]]
        for prefix in sorted(prefixes, key=lambda prefix: (-len(prefix), prefix)):
            if len(prefix) >= SHORTEST_HUB * ID_BYTES and not any(hub.startswith(prefix) for hub in hubs):
                hubs.append(prefix)
        return hubs


def _shared_with_previous(ids: Ints, lengths: Ints, owners: Ints, depths: Ints) -> Ints:
    """How many of its first tokens each of the joined branches has in common with the one before."""
    previous = np.append(0, lengths[:-1])[owners]
    same = (depths < previous) & (ids == ids[np.arange(len(ids)) - previous])
    return np.minimum.reduceat(np.where(same, lengths[owners], depths), np.cumsum(lengths) - lengths)
