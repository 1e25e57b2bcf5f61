"""A KV cache in which the samples of a prompt share its keys and values."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from reward.models.prefix_sharing.architectures import apply_logit_softcap
from reward.models.prefix_sharing.attention import compute_hidden_states
from reward.models.prefix_sharing.attention_kernels import (
    LayerSpec,
    Locality,
    build_attention_bias,
    compute_attention,
)
from reward.models.prefix_sharing.linear_attention import (
    DeltaNetInputs,
    DeltaNetState,
    advance_states,
    concatenate_states,
)
from reward.models.prefix_sharing.tree_forward import TreeForward

# At or below this fraction of active prompts, copying the cache costs less than reading the finished ones.
COMPACTION_THRESHOLD = 0.75
# On a CPU, a prompt that is this many tokens shorter than the previous ones starts another attention call.
MIN_SKIPPED_PADDING = 48


class SharedPromptKVCache:
    """A KV cache with a single entry per prompt, so that a step reads a prompt once for all of its samples.

    An entry has the left-padded prompt, and then, for each step, a slot per sample. A sample attends to the
    prompt and to its slots. A "row" is a sample's index in the batch, as in `TokenSampler`. Linear attention
    has a state per row instead. The cache is the `TokenMixer` of a decoding step.

    Args:
        prefill: A finished pass over the prompts, with `cache_all_nodes`. Its keys and values are moved here.
        sample_counts: The number of samples of each prompt.
        max_steps: Maximum number of decoding steps.

    Attributes:
        prompt_indices_R: The cache entry of each row.
    """

    def __init__(self, prefill: TreeForward, sample_counts: Sequence[int], max_steps: int) -> None:
        device = prefill.model.device
        tree = prefill.tree
        paths = [torch.as_tensor(tree.get_path(leaf), device=device) for leaf in tree.leaves]
        nodes_PL = pad_sequence(paths, batch_first=True, padding_value=-1, padding_side="left")
        self._prompt_mask_PL = nodes_PL >= 0
        self._slots_per_step = max(sample_counts)

        prompt_indices = np.repeat(np.arange(len(sample_counts)), sample_counts)
        self.prompt_indices_R = torch.as_tensor(prompt_indices, device=device)
        self._slot_indices_R = torch.cat([torch.arange(count, device=device) for count in sample_counts])
        self._prompt_lengths_R = self._prompt_mask_PL.sum(1)[self.prompt_indices_R]

        slot_count = max_steps * self._slots_per_step
        self._keys = _move_prefill_states(prefill.keys, nodes_PL, slot_count)
        self._values = _move_prefill_states(prefill.values, nodes_PL, slot_count)
        self.is_compiled = prefill.is_compiled

        self._recurrent_states: dict[int, DeltaNetState] = {}
        for layer_index in list(prefill.recurrent_states):
            states_by_node = prefill.recurrent_states.pop(layer_index)
            row_states = [states_by_node[leaf] for leaf in tree.leaves[prompt_indices]]
            self._recurrent_states[layer_index] = concatenate_states(row_states)

    def plan_steps(self, rows: list[int], stop_step: int) -> None:
        """Fix the tensor shapes of the next steps.

        Args:
            rows: The rows that every step computes, until the next plan.
            stop_step: The index after the last step of the plan.
        """
        active_prompts, compacted_indices = self.prompt_indices_R[rows].unique(return_inverse=True)
        if len(active_prompts) <= COMPACTION_THRESHOLD * len(self._prompt_mask_PL):
            self._prompt_mask_PL = self._prompt_mask_PL[active_prompts]
            self.prompt_indices_R[rows] = compacted_indices
            for states_by_layer in (self._keys, self._values):
                for layer_index, states in states_by_layer.items():
                    states_by_layer[layer_index] = states[active_prompts]

        self._planned_rows = torch.tensor(rows, device=self.prompt_indices_R.device)
        self._planned_prompts = self.prompt_indices_R[rows]
        self._planned_slots = self._slot_indices_R[rows]
        self._planned_prompt_lengths = self._prompt_lengths_R[rows]
        self._stop_step = stop_step
        self._entry_ranges = _group_by_padding(self._prompt_mask_PL)

    def compute_logits(self, model: PreTrainedModel, tokens_R: Tensor, step: Tensor) -> Tensor:
        """Run a decoding step, and add its keys and values to the cache.

        Within a plan the shapes are static, and no tensor's value is read into Python, so a CUDA graph can
        capture this method.

        Args:
            model: The model that ran the prefill.
            tokens_R: The last token of each planned row.
            step: The index of the step, as a scalar tensor.

        Returns:
            The next-token logits of the planned rows, of shape [R, V].
        """
        prompt_length = self._prompt_mask_PL.shape[1]
        self._write_indices = prompt_length + step * self._slots_per_step + self._planned_slots
        self._step = step
        self._bias_by_kind: dict[tuple[Locality, int], Tensor] = {}
        self.positions_T = self._planned_prompt_lengths + step
        hidden_states = compute_hidden_states(model, tokens_R, self)
        return apply_logit_softcap(model, model.get_output_embeddings()(hidden_states))

    def compute_attention(
        self, spec: LayerSpec, query_HTD: Tensor, key_GTD: Tensor, value_GTD: Tensor
    ) -> Tensor:
        """Return the attention output of a layer, of shape [R, H, D]."""
        prompt_count, prompt_length = self._prompt_mask_PL.shape
        head_count, _, head_dim = query_HTD.shape

        cached_keys = self._keys[spec.layer_index]
        cached_values = self._values[spec.layer_index]
        cached_keys[self._planned_prompts, :, self._write_indices] = key_GTD.transpose(0, 1)
        cached_values[self._planned_prompts, :, self._write_indices] = value_GTD.transpose(0, 1)

        heads_per_group = head_count // len(key_GTD)
        kind = (spec.locality, heads_per_group)
        if kind not in self._bias_by_kind:
            mask = self._build_attention_mask(spec.locality)
            self._bias_by_kind[kind] = build_attention_bias(mask, heads_per_group, query_HTD.dtype)

        queries = query_HTD.new_zeros(prompt_count, head_count, self._slots_per_step, head_dim)
        queries[self._planned_prompts, :, self._planned_slots] = query_HTD.transpose(0, 1)
        key_count = prompt_length + self._stop_step * self._slots_per_step
        outputs = []
        for entries, padding in self._entry_ranges:
            keys = cached_keys[entries, :, padding:key_count]
            values = cached_values[entries, :, padding:key_count]
            bias = self._bias_by_kind[kind][entries, :, :, padding:]
            outputs.append(compute_attention(queries[entries], keys, values, bias, spec))
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return output[self._planned_prompts, :, self._planned_slots]

    def compute_recurrence(self, delta_net: nn.Module, inputs: DeltaNetInputs) -> Tensor:
        """Return the output of a layer's recurrence, of shape [R, H, D]."""
        cached_state = self._recurrent_states[vars(delta_net)["layer_idx"]]
        state = DeltaNetState(*(tensor[self._planned_rows] for tensor in cached_state))
        segments = DeltaNetInputs(*(tensor[:, None] for tensor in inputs))
        outputs, state = advance_states(delta_net, state, segments, torch.ones_like(self._planned_rows))
        for cached_tensor, tensor in zip(cached_state, state, strict=True):
            cached_tensor[self._planned_rows] = tensor
        return outputs[:, 0]

    def _build_attention_mask(self, locality: Locality) -> Tensor:
        """Return whether each sample attends to each key, with shape [P, slots per step, K]."""
        prompt_length = self._prompt_mask_PL.shape[1]
        device = self._prompt_mask_PL.device

        is_same_sample = torch.eye(self._slots_per_step, dtype=torch.bool, device=device)
        sample_mask = F.pad(is_same_sample.repeat(1, self._stop_step), (prompt_length, 0), value=True)

        # The distance from the current token back to each key. It is negative for the slots of later steps.
        distances = self._step - torch.arange(-prompt_length, self._stop_step, device=device)
        slot_distances = distances[prompt_length:, None].expand(-1, self._slots_per_step).flatten()
        distances_K = torch.cat([distances[:prompt_length], slot_distances])

        # A prompt's padding precedes position 0, so this excludes it too.
        positions_P = self._prompt_mask_PL.sum(1) + self._step
        max_distances_P = positions_P - locality.get_first_positions(positions_P)
        return sample_mask & (distances_K >= 0) & (distances_K <= max_distances_P[:, None, None])


def _group_by_padding(prompt_mask_PL: Tensor) -> list[tuple[slice, int]]:
    """Return ranges of cache entries, each with the length of the left padding that all of them have.

    On a CPU, reading the cache is a quarter of a step's time. On a GPU, further kernels would cost more.
    """
    if not prompt_mask_PL.is_cpu:
        return [(slice(None), 0)]
    paddings = (~prompt_mask_PL).sum(1).tolist()
    starts = [0]
    for index, padding in enumerate(paddings):
        if padding >= paddings[starts[-1]] + MIN_SKIPPED_PADDING:
            starts.append(index)
    return [
        (slice(start, stop), min(paddings[start:stop])) for start, stop in pairwise([*starts, len(paddings)])
    ]


def _move_prefill_states(
    states_by_layer: dict[int, Tensor], nodes_PL: Tensor, slot_count: int
) -> dict[int, Tensor]:
    """Convert keys or values from [G, nodes, D] to [P, G, L + slot_count, D].

    Each layer is removed from `states_by_layer` as it is converted, to limit peak memory.
    """
    cache = {}
    for layer_index in sorted(states_by_layer):
        states_PGLD = states_by_layer.pop(layer_index)[:, nodes_PL].transpose(0, 1)
        cache[layer_index] = F.pad(states_PGLD, (0, 0, 0, slot_count)).contiguous()
    return cache
