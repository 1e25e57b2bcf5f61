"""Attention over a chunk of a prefix tree, with PyTorch's precompiled kernels.

In depth-first order, a range of nodes attends only to itself and to the ancestors of its first node. So each
block of queries reads only those keys. On a CPU, a long unbranched span of keys needs no mask at all, since
every descendant attends to all of it: its attention is computed apart, and merged by its log-sum-exp.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from reward.models.prefix_sharing.attention_kernels import (
    LayerSpec,
    Locality,
    build_attention_bias,
    compute_attention,
    is_fused_attention_slow,
)
from reward.models.prefix_sharing.tree import PrefixTree, copy_to_device
from reward.models.torch_compat import compute_cpu_attention

# Queries per attention call. Small blocks skip more masked pairs; on a GPU, kernel launches cost more.
CPU_QUERY_BLOCK_SIZE = 96
GPU_QUERY_BLOCK_SIZE = 512
# A smaller span does not repay its merge. A span's own queries need a mask, so a long one is split.
MIN_SPAN_KEYS = 64
MIN_SPAN_QUERIES = 32
MAX_SPAN_KEYS = 384


@dataclass(frozen=True)
class ChunkLayout:
    """The nodes that take part in a layer's attention.

    Attributes:
        tree: The prefix tree.
        query_nodes: The node of each query, in ascending order.
        key_nodes: The node of each key, in ascending order. They include every ancestor of a query.
    """

    tree: PrefixTree
    query_nodes: np.ndarray
    key_nodes: np.ndarray


class _QueryBlock(NamedTuple):
    """The keys that a block of queries attends to, and its attention bias over them."""

    queries: slice
    key_indices: Tensor
    bias: Tensor


class _Span(NamedTuple):
    """A range of keys, and a range of queries that attend to all of them."""

    keys: slice
    queries: slice


class BlockAttention:
    """The attention of every layer that has the same locality and number of heads.

    Args:
        layout: The queries and keys.
        spec: The parameters of one such layer.
        query_HQD: Its queries.
        group_count: Its number of key-value heads.
    """

    def __init__(self, layout: ChunkLayout, spec: LayerSpec, query_HQD: Tensor, group_count: int) -> None:
        has_plain_scores = spec.locality == Locality() and not spec.softcap and spec.sinks_H is None
        # The kernel that returns a log-sum-exp has no gradient for it.
        has_kernel = query_HQD.is_cpu and torch.is_inference_mode_enabled()
        uses_spans = has_plain_scores and has_kernel and not is_fused_attention_slow(query_HQD)
        self._spans = _find_spans(layout) if uses_spans else []
        self._blocks = _build_query_blocks(layout, self._spans, spec.locality, query_HQD, group_count)

    def __call__(self, spec: LayerSpec, query_HQD: Tensor, key_GKD: Tensor, value_GKD: Tensor) -> Tensor:
        """Return a layer's attention output, of shape [Q, H, D]."""
        if self._spans:
            return self._compute_with_spans(spec, query_HQD, key_GKD, value_GKD)
        outputs = []
        for block in self._blocks:
            key = key_GKD.index_select(1, block.key_indices)
            value = value_GKD.index_select(1, block.key_indices)
            output = compute_attention(
                query_HQD[None, :, block.queries], key[None], value[None], block.bias, spec
            )
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)

    def _compute_with_spans(self, spec: LayerSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output_QHD = torch.empty(query.transpose(0, 1).shape)
        log_sum_QH = torch.empty(output_QHD.shape[:2])
        for block in self._blocks:
            block_key = key.index_select(1, block.key_indices)
            block_value = value.index_select(1, block.key_indices)
            output_QHD[block.queries], log_sum_QH[block.queries] = _compute_partial_attention(
                query[:, block.queries], block_key, block_value, block.bias, spec.scale
            )
        for span in self._spans:
            output, log_sum = _compute_partial_attention(
                query[:, span.queries], key[:, span.keys], value[:, span.keys], None, spec.scale
            )
            earlier_log_sum = log_sum_QH[span.queries]
            output_QHD[span.queries].lerp_(output.float(), (log_sum - earlier_log_sum).sigmoid()[:, :, None])
            log_sum_QH[span.queries] = torch.logaddexp(earlier_log_sum, log_sum)
        return output_QHD.to(query.dtype)


def _compute_partial_attention(
    query_HQD: Tensor, key_GKD: Tensor, value_GKD: Tensor, bias: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Return the output, of shape [Q, H, D], and the log-sum-exp of the scores, of shape [Q, H]."""
    head_count, query_count, head_dim = query_HQD.shape
    stacked_queries = query_HQD.reshape(1, len(key_GKD), -1, head_dim)
    output, log_sum = compute_cpu_attention(stacked_queries, key_GKD[None], value_GKD[None], bias, scale)
    return output.reshape(query_HQD.shape).transpose(0, 1), log_sum.reshape(head_count, query_count).T


def _find_spans(layout: ChunkLayout) -> list[_Span]:
    """Find runs of keys that have the same descendants, and the queries that follow each run."""
    key_ends = layout.tree.ends[layout.key_nodes]
    first_query = layout.query_nodes[0]
    # All the ancestors of the first query that have descendants beyond the last are alike.
    key_ends = key_ends.clip(max=layout.query_nodes[-1] + 1)
    run_bounds = [0, *(np.flatnonzero(np.diff(key_ends)) + 1).tolist(), len(key_ends)]
    cached_key_count = int(np.searchsorted(layout.key_nodes, first_query))

    spans = []
    for run_start, run_stop in pairwise(run_bounds):
        if run_stop - run_start < MIN_SPAN_KEYS:
            continue
        # The keys before the first query are a single span, because none of them is also a query.
        first_bound = min(max(run_start + MAX_SPAN_KEYS, cached_key_count), run_stop)
        for start, stop in pairwise([run_start, *range(first_bound, run_stop, MAX_SPAN_KEYS), run_stop]):
            node_bounds = [layout.key_nodes[stop - 1] + 1, key_ends[start]]
            query_start, query_stop = np.searchsorted(layout.query_nodes, node_bounds).tolist()
            if stop - start >= MIN_SPAN_KEYS and query_stop - query_start >= MIN_SPAN_QUERIES:
                spans.append(_Span(slice(start, stop), slice(query_start, query_stop)))
    return spans


def _build_query_blocks(
    layout: ChunkLayout, spans: list[_Span], locality: Locality, query_HQD: Tensor, group_count: int
) -> list[_QueryBlock]:
    """Cover the attended pairs that `spans` omits. The masks are computed on the model's device."""
    tree = layout.tree
    device = query_HQD.device
    # A key's remaining queries are the nodes from itself up to its stop.
    key_stops = tree.ends[layout.key_nodes]
    for span in spans:
        key_stops[span.keys] = layout.query_nodes[span.queries.start]
    key_positions = tree.positions[layout.key_nodes]
    first_positions = locality.get_first_positions(
        torch.from_numpy(tree.positions[layout.query_nodes])
    ).numpy()
    key_table = copy_to_device(np.stack([layout.key_nodes, key_stops, key_positions]), device)
    query_table = copy_to_device(np.stack([layout.query_nodes, first_positions]), device)

    blocks = []
    block_size = CPU_QUERY_BLOCK_SIZE if device.type == "cpu" else GPU_QUERY_BLOCK_SIZE
    for start in range(0, len(layout.query_nodes), block_size):
        queries = slice(start, start + block_size)
        block_nodes = layout.query_nodes[queries]
        next_queries = np.searchsorted(block_nodes, layout.key_nodes)
        is_attended = next_queries < np.searchsorted(block_nodes, key_stops)
        is_attended &= key_positions >= first_positions[queries].min()
        key_indices = copy_to_device(np.flatnonzero(is_attended), device)

        nodes_K, stops_K, positions_K = key_table[:, key_indices]
        nodes_Q1, first_positions_Q1 = query_table[:, queries, None]
        mask_QK = (nodes_K <= nodes_Q1) & (nodes_Q1 < stops_K) & (positions_K >= first_positions_Q1)
        bias = build_attention_bias(mask_QK[None], len(query_HQD) // group_count, query_HQD.dtype)
        blocks.append(_QueryBlock(queries, key_indices, bias))
    return blocks
