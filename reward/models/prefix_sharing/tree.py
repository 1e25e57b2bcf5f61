"""Token sequences merged into a prefix tree (trie), in which a shared prefix appears once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch

NO_PARENT = -1


@dataclass(frozen=True)
class PrefixTree:
    """A prefix tree with a node per token, in depth-first order.

    Node `j` is node `i` or an ancestor of it if and only if `j <= i < ends[j]`.

    Attributes:
        tokens: The token ID of each node.
        positions: The position of each node in its sequences.
        ends: For each node, the index that follows its last descendant.
        leaves: For each sequence, the node of its last token.
    """

    tokens: np.ndarray
    positions: np.ndarray
    ends: np.ndarray
    leaves: np.ndarray

    @classmethod
    def from_sequences(cls, sequences: Sequence[Sequence[int]]) -> PrefixTree:
        """Merge sequences into a tree.

        Args:
            sequences: At least one sequence of token IDs. None of them may be empty.

        Returns:
            The tree, whose `leaves` are in the order of `sequences`.
        """
        token_segments = []
        position_segments = []
        ends = np.empty(sum(map(len, sequences)), dtype=np.int64)
        leaves = np.empty(len(sequences), dtype=np.int64)
        node_count = 0
        previous_sequence = np.empty(0, dtype=np.int64)
        path = np.empty(0, dtype=np.int64)  # the nodes of `previous_sequence`

        # In sorted order, a sequence shares its longest prefix with its predecessor.
        for index in sorted(range(len(sequences)), key=lambda index: list(sequences[index])):
            sequence = np.asarray(sequences[index], dtype=np.int64)
            shared_length = _get_common_prefix_length(sequence, previous_sequence)
            ends[path[shared_length:]] = node_count

            new_nodes = node_count + np.arange(len(sequence) - shared_length)
            token_segments.append(sequence[shared_length:])
            position_segments.append(np.arange(shared_length, len(sequence)))
            node_count += len(new_nodes)

            path = np.concatenate([path[:shared_length], new_nodes])
            leaves[index] = path[-1]
            previous_sequence = sequence
        ends[path] = node_count
        return cls(
            tokens=np.concatenate(token_segments),
            positions=np.concatenate(position_segments),
            ends=ends[:node_count],
            leaves=leaves,
        )

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def parents(self) -> np.ndarray:
        """The parent of each node. That of a sequence's first token is `NO_PARENT`."""
        parents = np.arange(len(self)) - 1
        path = np.full(self.positions.max() + 2, NO_PARENT)  # the latest node at each position, then none
        run_starts = np.flatnonzero(np.diff(self.positions, prepend=0) != 1)
        for start, stop in pairwise([*run_starts, len(self)]):
            position = self.positions[start]
            parents[start] = path[position - 1]
            path[position : position + stop - start] = np.arange(start, stop)
        return parents

    def get_segment_bounds(self, start: int, stop: int) -> np.ndarray:
        """Split a range of nodes after each branching node and after each sequence's last token.

        Returns:
            The first node of each segment, followed by `stop`.
        """
        branches = np.flatnonzero(np.diff(self.ends)) + 1
        return np.unique(np.r_[start, branches, self.leaves + 1, stop].clip(start, stop))

    def get_path(self, node: int) -> np.ndarray:
        """Return the indices of the nodes from the root to `node`, inclusive."""
        return np.flatnonzero(self.ends[: node + 1] > node)


def copy_to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy an array to a device. An ordinary copy to a GPU would wait for all the kernels in its queue."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _get_common_prefix_length(first: np.ndarray, second: np.ndarray) -> int:
    min_length = min(len(first), len(second))
    mismatches = np.flatnonzero(first[:min_length] != second[:min_length])
    return int(mismatches[0]) if len(mismatches) else min_length
