"""Attention over a chunk of a prefix tree, as a single FlexAttention kernel that skips masked blocks.

No mask is stored: the kernel computes it from the tree, and only for blocks that are partly masked.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from reward.models.prefix_sharing.attention_kernels import LayerSpec, Locality
from reward.models.prefix_sharing.tree import copy_to_device
from reward.models.prefix_sharing.tree_attention import ChunkLayout

BLOCK_SIZE = 128
MIN_TABLE_SIZE = 65_536
HEAD_DIMS = (64, 128, 256)


def supports_flex_attention(spec: LayerSpec, query_HQD: Tensor) -> bool:
    """Return whether `FlexAttention` applies. Fewer queries than a block would compile another kernel."""
    _, query_count, head_dim = query_HQD.shape
    return query_count > BLOCK_SIZE and head_dim in HEAD_DIMS and not spec.softcap and spec.sinks_H is None


class FlexAttention:
    """The attention of every layer that has the same locality.

    Args:
        layout: The queries and keys.
        locality: The positions that a query attends to.
        device: The model's device.

    Attributes:
        block_mask: The blocks to compute, and the mask function of those that are partly masked.
    """

    def __init__(self, layout: ChunkLayout, locality: Locality, device: torch.device) -> None:
        tree = layout.tree
        first_positions = locality.get_first_positions(torch.from_numpy(tree.positions[layout.query_nodes]))
        # Repeating the last entry fills the last block without changing its minimum or maximum.
        query_nodes, query_firsts = map(_split_into_blocks, (layout.query_nodes, first_positions.numpy()))
        key_nodes = _split_into_blocks(layout.key_nodes)
        key_ends = tree.ends[key_nodes]
        key_positions = tree.positions[key_nodes]

        first_queries = query_nodes[:, :1]
        last_queries = query_nodes[:, -1:]
        is_attended = (key_nodes[:, 0] <= last_queries) & (key_ends.max(1) > first_queries)
        is_attended &= key_positions.max(1) >= query_firsts.min(1, keepdims=True)
        is_unmasked = (key_nodes[:, -1] < first_queries) & (key_ends.min(1) > last_queries)
        is_unmasked &= key_positions.min(1) >= query_firsts.max(1, keepdims=True)

        # The compiler handles the tensors of a mask function best if their shapes rarely change.
        capacity = max(MIN_TABLE_SIZE, 1 << (key_nodes.size - 1).bit_length())
        nodes_Q, firsts_Q, nodes_K, ends_K, positions_K = [
            copy_to_device(np.pad(blocks.flatten().astype(np.int32), (0, capacity - blocks.size)), device)
            for blocks in (query_nodes, query_firsts, key_nodes, key_ends, key_positions)
        ]

        def compute_mask(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            is_ancestor = (nodes_K[key] <= nodes_Q[query]) & (nodes_Q[query] < ends_K[key])
            return is_ancestor & (positions_K[key] >= firsts_Q[query])

        self.block_mask = BlockMask.from_kv_blocks(
            *_list_blocks(is_attended & ~is_unmasked, device),
            *_list_blocks(is_unmasked, device),
            BLOCK_SIZE=BLOCK_SIZE,
            mask_mod=compute_mask,
            seq_lengths=(len(layout.query_nodes), len(layout.key_nodes)),
            compute_q_blocks=False,  # only a backward pass reads them
        )

    def __call__(self, spec: LayerSpec, query_HQD: Tensor, key_GKD: Tensor, value_GKD: Tensor) -> Tensor:
        """Return a layer's attention output, of shape [Q, H, D]."""
        output = get_flex_kernel()(
            query_HQD[None],
            key_GKD[None].contiguous(),  # each memory layout would compile another kernel
            value_GKD[None].contiguous(),
            block_mask=self.block_mask,
            scale=spec.scale,
            enable_gqa=True,
        )
        return output[0].transpose(0, 1)


@cache
def get_flex_kernel() -> Callable[..., Tensor]:
    """Return FlexAttention, compiled on first use, and for any token count once that has changed."""
    return torch.compile(flex_attention, fullgraph=True)


def _split_into_blocks(values: np.ndarray) -> np.ndarray:
    return np.pad(values, (0, -len(values) % BLOCK_SIZE), mode="edge").reshape(-1, BLOCK_SIZE)


def _list_blocks(is_listed: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return, for each block of queries, the number of listed key blocks and their indices."""
    counts = is_listed.sum(1, dtype=np.int32)
    indices = np.argsort(~is_listed, axis=1, kind="stable").astype(np.int32)
    return copy_to_device(counts, device)[None, None], copy_to_device(indices, device)[None, None]
