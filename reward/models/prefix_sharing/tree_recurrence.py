"""Gated DeltaNet over a chunk of a prefix tree, one level of unbranched segments at a time."""

from collections import defaultdict
from itertools import batched, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from reward.models.prefix_sharing.linear_attention import (
    DeltaNetInputs,
    DeltaNetState,
    advance_states,
    concatenate_states,
    create_empty_state,
)
from reward.models.prefix_sharing.tree import NO_PARENT, PrefixTree, copy_to_device

MAX_SEGMENTS_PER_BATCH = 64  # each has a state of about 2 MB
MIN_PADDED_LENGTH = 64  # the delta rule's own chunk size


class _SegmentBatch(NamedTuple):
    """Segments of similar length, none of which descends from another."""

    parent_nodes: list[int]
    last_nodes: list[int]
    token_indices_BS: Tensor
    lengths_B: Tensor


class TreeRecurrence:
    """The order in which to run the nodes from `start` to `stop`, which is the same in every layer.

    Args:
        tree: The prefix tree.
        start: The chunk's first node.
        stop: The index after its last node.
        device: The model's device.
    """

    def __init__(self, tree: PrefixTree, start: int, stop: int, device: torch.device) -> None:
        self._batches = []
        output_indices_T = np.empty(stop - start, dtype=np.int64)
        output_count = 0
        for segments in _group_segments(tree, start, stop):
            starts_B, stops_B = np.array(segments).T
            lengths_B = stops_B - starts_B
            nodes_BS = starts_B[:, None] + np.arange(lengths_B.max())
            is_token_BS = nodes_BS < stops_B[:, None]
            output_indices_T[nodes_BS[is_token_BS] - start] = output_count + np.flatnonzero(is_token_BS)
            output_count += nodes_BS.size
            batch = _SegmentBatch(
                parent_nodes=tree.parents[starts_B].tolist(),
                last_nodes=(stops_B - 1).tolist(),
                token_indices_BS=copy_to_device(nodes_BS.clip(max=stop - 1) - start, device),
                lengths_B=copy_to_device(lengths_B, device),
            )
            self._batches.append(batch)
        self._output_indices_T = copy_to_device(output_indices_T, device)

    def compute_outputs(
        self,
        delta_net: nn.Module,
        inputs: DeltaNetInputs,
        earlier_states: dict[int, DeltaNetState],
        nodes_to_cache: set[int],
    ) -> tuple[Tensor, dict[int, DeltaNetState]]:
        """Run a layer's recurrence.

        Args:
            delta_net: transformers' module, for its weights.
            inputs: The inputs of the chunk's tokens.
            earlier_states: The cached states of earlier chunks, by node.
            nodes_to_cache: The nodes whose states to return, if they end a segment.

        Returns:
            The outputs, of shape [T, H, D], and the states to cache.
        """
        states = {NO_PARENT: create_empty_state(delta_net, inputs.projections), **earlier_states}
        needed_nodes = nodes_to_cache.union(*(batch.parent_nodes for batch in self._batches))
        outputs = []
        for batch in self._batches:
            initial_state = concatenate_states([states[node] for node in batch.parent_nodes])
            batch_inputs = DeltaNetInputs(*(tensor[batch.token_indices_BS] for tensor in inputs))
            output, final_state = advance_states(delta_net, initial_state, batch_inputs, batch.lengths_B)
            outputs.append(output.flatten(0, 1))
            for row, node in enumerate(batch.last_nodes):
                if node in needed_nodes:  # a view would keep the whole batch alive
                    states[node] = DeltaNetState(*(tensor[row : row + 1].clone() for tensor in final_state))
        cached_states = {node: state for node, state in states.items() if node in nodes_to_cache}
        return torch.cat(outputs)[self._output_indices_T], cached_states


def _group_segments(tree: PrefixTree, start: int, stop: int) -> list[tuple[tuple[int, int], ...]]:
    """Split a range of nodes into segments, and return batches of their bounds, parents first."""
    depth_by_last_node: dict[int, int] = {}
    groups = defaultdict(list)
    for segment_start, segment_stop in pairwise(tree.get_segment_bounds(start, stop).tolist()):
        depth = depth_by_last_node.get(tree.parents[segment_start], 0) + 1
        depth_by_last_node[segment_stop - 1] = depth
        length_class = ((segment_stop - segment_start - 1) // MIN_PADDED_LENGTH).bit_length()
        groups[depth, length_class].append((segment_start, segment_stop))

    batches: list[tuple[tuple[int, int], ...]] = []
    for key in sorted(groups):
        batches.extend(batched(groups[key], MAX_SEGMENTS_PER_BATCH))
    return batches
