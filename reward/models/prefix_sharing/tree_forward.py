"""A forward pass over a prefix tree."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from reward.models.prefix_sharing.attention import compute_hidden_states
from reward.models.prefix_sharing.attention_kernels import LayerSpec
from reward.models.prefix_sharing.flex_attention import FlexAttention, supports_flex_attention
from reward.models.prefix_sharing.linear_attention import DeltaNetInputs, DeltaNetState
from reward.models.prefix_sharing.tree import PrefixTree, copy_to_device
from reward.models.prefix_sharing.tree_attention import BlockAttention, ChunkLayout
from reward.models.prefix_sharing.tree_recurrence import TreeRecurrence


class TreeForward:
    """A forward pass over a prefix tree, in chunks of consecutive nodes.

    A chunk depends only on the ancestors of its first node, so a single path is cached between chunks.

    Args:
        model: A model on which `enable_shared_attention` was called.
        tree: The sequences to run.
        cache_all_nodes: Whether to cache every node, as the prefill of decoding.
        is_compiled: Whether to use compiled layers and FlexAttention, for inference.

    Attributes:
        keys: The cached keys by layer index, each of shape [G, cached nodes, D].
        values: The cached values, in the same layout.
        recurrent_states: The cached states of linear attention, by layer index and node.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tree: PrefixTree,
        cache_all_nodes: bool = False,
        is_compiled: bool = False,
    ) -> None:
        self.model = model
        self.tree = tree
        self.cache_all_nodes = cache_all_nodes
        self.is_compiled = is_compiled
        self.keys: dict[int, Tensor] = {}
        self.values: dict[int, Tensor] = {}
        self.recurrent_states: dict[int, dict[int, DeltaNetState]] = {}

    def compute_leaf_states(self, max_chunk_tokens: int) -> Tensor:
        """Run the whole tree. On a GPU it does not wait for the result.

        Args:
            max_chunk_tokens: Maximum nodes in a forward pass.

        Returns:
            The hidden state of each sequence's last token, of shape [sequences, hidden_size].
        """
        unique_leaves, inverse_indices = np.unique(self.tree.leaves, return_inverse=True)
        leaf_states = []
        for start, stop in self._split_into_chunks(max_chunk_tokens):
            leaves = unique_leaves[(unique_leaves >= start) & (unique_leaves < stop)]
            # Not every layer accepts zero tokens.
            chunk = TreeChunk(self, start, stop, output_nodes=leaves if len(leaves) else np.array([start]))
            hidden_states = compute_hidden_states(self.model, chunk.tokens_T, chunk, chunk.output_indices)
            leaf_states.append(hidden_states[: len(leaves)])
        return torch.cat(leaf_states)[copy_to_device(inverse_indices, self.model.device)]

    def iterate_chunks(self, max_chunk_tokens: int) -> Iterator[tuple[int, int, Callable[[], Tensor]]]:
        """Split the tree into chunks.

        Args:
            max_chunk_tokens: Maximum nodes in a chunk.

        Yields:
            The chunk's start and stop indices, and a function that returns its last hidden states. Call the
            function exactly once, before requesting the next chunk.
        """
        for start, stop in self._split_into_chunks(max_chunk_tokens):
            chunk = TreeChunk(self, start, stop)
            yield start, stop, partial(compute_hidden_states, self.model, chunk.tokens_T, chunk)

    def _split_into_chunks(self, max_chunk_tokens: int) -> Iterator[tuple[int, int]]:
        """Yield the bounds of chunks of equal size, because a small remainder would run inefficiently."""
        node_count = len(self.tree)
        chunk_count = -(-node_count // max_chunk_tokens)
        for index in range(chunk_count):
            yield index * node_count // chunk_count, (index + 1) * node_count // chunk_count


class TreeChunk:
    """The `TokenMixer` of a range of nodes.

    A chunk that spans the whole tree caches nothing. It can therefore be differentiated, and recomputed by
    gradient checkpointing.

    Args:
        forward: The pass, which has run every earlier node.
        start: The chunk's first node.
        stop: The index after its last node.
        output_nodes: The only nodes whose last layer is read, in ascending order. None selects all.

    Attributes:
        tokens_T: The token IDs.
        output_indices: The index in the chunk of each of `output_nodes`.
    """

    def __init__(
        self, forward: TreeForward, start: int, stop: int, output_nodes: np.ndarray | None = None
    ) -> None:
        tree = forward.tree
        device = forward.model.device
        self.is_compiled = forward.is_compiled
        self.tokens_T = copy_to_device(tree.tokens[start:stop], device)
        self.positions_T = copy_to_device(tree.positions[start:stop], device)
        self.output_indices = None if output_nodes is None else copy_to_device(output_nodes - start, device)
        self._forward = forward
        self._bounds = (start, stop)
        self._last_layer_index = forward.model.config.get_text_config().num_hidden_layers - 1
        self._attention_by_kind: dict[object, BlockAttention | FlexAttention] = {}

        key_nodes = (
            np.arange(stop) if forward.cache_all_nodes else np.r_[tree.get_path(start), start + 1 : stop]
        )
        self._layout = ChunkLayout(tree, np.arange(start, stop), key_nodes)
        self._output_layout = None if output_nodes is None else ChunkLayout(tree, output_nodes, key_nodes)

        has_later_descendants = tree.ends[key_nodes] > stop
        self._indices_to_cache = copy_to_device(np.flatnonzero(has_later_descendants), device)
        self._states_to_cache = set(key_nodes[has_later_descendants].tolist())
        if forward.cache_all_nodes:
            self._states_to_cache.update(tree.leaves.tolist())

    def compute_attention(
        self, spec: LayerSpec, query_HTD: Tensor, key_GTD: Tensor, value_GTD: Tensor
    ) -> Tensor:
        """Return the attention output of a layer, of shape [T, H, D], and cache what later chunks need."""
        key_GKD = self._update_cache(self._forward.keys, spec.layer_index, key_GTD)
        value_GKD = self._update_cache(self._forward.values, spec.layer_index, value_GTD)
        if (
            spec.layer_index < self._last_layer_index
            or self._output_layout is None
            or self.output_indices is None
        ):
            return self._run_kernel(self._layout, spec, query_HTD, key_GKD, value_GKD)

        query_HQD = query_HTD[:, self.output_indices]
        output_QHD = self._run_kernel(self._output_layout, spec, query_HQD, key_GKD, value_GKD)
        output_THD = output_QHD.new_zeros(len(self.tokens_T), *output_QHD.shape[1:])
        return output_THD.index_copy_(0, self.output_indices, output_QHD)

    def compute_recurrence(self, delta_net: nn.Module, inputs: DeltaNetInputs) -> Tensor:
        """Return the output of a layer's recurrence, of shape [T, H, D], and cache what later chunks need."""
        states_by_layer = self._forward.recurrent_states
        layer_index = vars(delta_net)["layer_idx"]
        outputs, states_by_layer[layer_index] = self._recurrence.compute_outputs(
            delta_net, inputs, states_by_layer.get(layer_index, {}), self._states_to_cache
        )
        return outputs

    @cached_property
    def _recurrence(self) -> TreeRecurrence:
        return TreeRecurrence(self._forward.tree, *self._bounds, self.tokens_T.device)

    def _update_cache(self, cache: dict[int, Tensor], layer_index: int, states_GTD: Tensor) -> Tensor:
        """Prepend a layer's cached keys or values to the chunk's, and replace them in `cache`."""
        states_GKD = states_GTD
        if layer_index in cache:
            states_GKD = torch.cat([cache.pop(layer_index), states_GTD], dim=1)
        if self._forward.cache_all_nodes:
            cache[layer_index] = states_GKD
        elif len(self._indices_to_cache):
            cache[layer_index] = states_GKD[:, self._indices_to_cache]
        return states_GKD

    def _run_kernel(
        self, layout: ChunkLayout, spec: LayerSpec, query_HQD: Tensor, key_GKD: Tensor, value_GKD: Tensor
    ) -> Tensor:
        kind = (layout is self._layout, spec.locality, query_HQD.shape, len(key_GKD))
        if kind not in self._attention_by_kind:
            if self.is_compiled and layout is self._layout and supports_flex_attention(spec, query_HQD):
                self._attention_by_kind[kind] = FlexAttention(layout, spec.locality, query_HQD.device)
            else:
                self._attention_by_kind[kind] = BlockAttention(layout, spec, query_HQD, len(key_GKD))
        return self._attention_by_kind[kind](spec, query_HQD, key_GKD, value_GKD)
