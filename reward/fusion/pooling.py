"""Forward passes that retain only mean-pooled hidden states, for selected layers and token spans."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from reward.fusion.readouts import ReadoutPart
from reward.fusion.tokenization import TokenizedInput
from reward.models.batching import batch_by_token_count
from reward.models.prefix_sharing.tree import PrefixTree
from reward.models.prefix_sharing.tree_forward import TreeForward

FINAL_LAYER = -1  # a layer number for the last hidden state, after the final norm

Spans = dict[ReadoutPart, list[range]]  # for each part, the positions to average in each sequence
PooledStates = dict[ReadoutPart, Tensor]  # for each part, a `(sequences, hidden_size)` tensor


class _StopForward(Exception):
    """Ends a forward pass after the deepest layer that is needed."""


def run_shared_prefix_forward(
    model: PreTrainedModel, sequences: Sequence[TokenizedInput], spans: Spans, max_batch_tokens: int
) -> PooledStates:
    """Pool the hidden states of a causal model, computing shared prefixes once.

    Args:
        model: A model on which `enable_shared_attention` was called.
        sequences: The inputs.
        spans: The positions to average. The pass stops early unless a part has `FINAL_LAYER`.
        max_batch_tokens: The maximum number of tokens per chunk.

    Returns:
        The float32 means, by part.
    """
    tree = PrefixTree.from_sequences([sequence.input_ids for sequence in sequences])
    layers = {layer for layer, _ in spans}
    leaves = tree.leaves[:, None]
    pooled_states: PooledStates = {}
    for start, stop, forward in TreeForward(model, tree).iterate_chunks(max_batch_tokens):
        with _capture_hidden_states(model, layers, stop_early=FINAL_LAYER not in layers) as states:
            states[FINAL_LAYER] = forward()[None]
        # A token belongs to a sequence if its subtree contains the sequence's leaf.
        is_in_sequence = (np.arange(start, stop) <= leaves) & (leaves < tree.ends[start:stop])
        for part, part_spans in spans.items():
            layer, _ = part
            chunk_states = states[layer][0].float()
            weights = _compute_pooling_weights(part_spans, tree.positions[start:stop]) * is_in_sequence
            partial_mean = chunk_states.new_tensor(weights) @ chunk_states
            if part in pooled_states:
                pooled_states[part] = pooled_states[part] + partial_mean
            else:
                pooled_states[part] = partial_mean
    return pooled_states


def run_padded_forward(
    model: PreTrainedModel,
    sequences: Sequence[TokenizedInput],
    spans: Spans,
    max_batch_tokens: int,
    compute_logits: bool,
) -> tuple[PooledStates, Tensor | None]:
    """Pool the hidden states of any model through its `forward`. Right padding leaves positions unchanged.

    Args:
        model: The model.
        sequences: The inputs.
        spans: The positions to average.
        max_batch_tokens: The maximum number of tokens per batch.
        compute_logits: Whether to run the whole model. Otherwise the pass stops at the deepest part.

    Returns:
        The float32 means by part, and the logits if they were requested.
    """
    layers = {layer for layer, _ in spans}
    sequence_order: list[int] = []
    state_batches: dict[ReadoutPart, list[Tensor]] = {part: [] for part in spans}
    logit_batches = []
    lengths = [len(sequence.input_ids) for sequence in sequences]
    with _ensure_pad_token(model, sequences) as pad_token_id:
        for indices in batch_by_token_count(lengths, max_batch_tokens):
            inputs = collate_inputs([sequences[index] for index in indices], pad_token_id)
            inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
            with _capture_hidden_states(model, layers, stop_early=not compute_logits) as states:
                logit_batches.append(model(**inputs).logits.float())
            sequence_order.extend(indices)
            for part, part_spans in spans.items():
                layer, _ = part
                batch_spans = [part_spans[index] for index in indices]
                state_batches[part].append(_pool_padded_states(states[layer].float(), batch_spans))

    inverse_order = torch.tensor(sequence_order).argsort()
    pooled_states = {part: torch.cat(batches)[inverse_order] for part, batches in state_batches.items()}
    logits = torch.cat(logit_batches)[inverse_order] if logit_batches else None
    return pooled_states, logits


def find_unused_token_id(sequences: Sequence[TokenizedInput]) -> int:
    """Return the lowest token ID that ends none of `sequences`, for use as a pad token.

    A causal classifier scores its last non-padding token, so a pad token must not end a sequence.
    """
    last_token_ids = {sequence.input_ids[-1] for sequence in sequences}
    return next(token_id for token_id in count() if token_id not in last_token_ids)


def collate_inputs(sequences: Sequence[TokenizedInput], pad_token_id: int) -> dict[str, Tensor]:
    """Pad sequences on the right.

    Args:
        sequences: The inputs.
        pad_token_id: The padding value of `input_ids`.

    Returns:
        `input_ids`, `attention_mask`, and `token_type_ids` if the sequences have them.
    """
    id_rows = [torch.tensor(sequence.input_ids) for sequence in sequences]
    inputs = {
        "input_ids": pad_sequence(id_rows, batch_first=True, padding_value=pad_token_id),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in id_rows], batch_first=True),
    }
    if sequences[0].token_type_ids:
        type_rows = [torch.tensor(sequence.token_type_ids) for sequence in sequences]
        inputs["token_type_ids"] = pad_sequence(type_rows, batch_first=True)
    return inputs


@contextmanager
def _ensure_pad_token(model: PreTrainedModel, sequences: Sequence[TokenizedInput]) -> Iterator[int]:
    """Yield the model's pad token ID, setting a temporary one in its config if it has none."""
    config = model.config.get_text_config()
    original_id = getattr(config, "pad_token_id", None)
    config.pad_token_id = find_unused_token_id(sequences) if original_id is None else original_id
    try:
        yield config.pad_token_id
    finally:
        config.pad_token_id = original_id


@contextmanager
def _capture_hidden_states(
    model: PreTrainedModel, layers: set[int], stop_early: bool
) -> Iterator[dict[int, Tensor]]:
    """Collect the outputs of `layers`. With `stop_early`, exit the `with` block after the deepest one."""
    states: dict[int, Tensor] = {}
    layer_counter = count(1)

    def record_output(_module: nn.Module, _inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
        layer = next(layer_counter)
        if layer in layers:
            states[layer] = output[0] if isinstance(output, tuple) else output
        if stop_early and layer == max(layers):
            raise _StopForward

    with ExitStack() as hooks, suppress(_StopForward):
        for block in _find_transformer_blocks(model):
            hooks.enter_context(block.register_forward_hook(record_output))
        yield states


def _find_transformer_blocks(model: PreTrainedModel) -> nn.ModuleList:
    layer_count = model.config.get_text_config().num_hidden_layers
    module_lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    for module_list in module_lists:
        if len(module_list) == layer_count:
            return module_list
    # A model without one block per layer shares blocks between its layers, as ALBERT does.
    return module_lists[0]


def _pool_padded_states(states: Tensor, spans: Sequence[range]) -> Tensor:
    """Average `(batch, length, hidden_size)` states over each row's span."""
    weights = states.new_tensor(_compute_pooling_weights(spans, np.arange(states.shape[1])))
    return (weights[:, None] @ states)[:, 0]


def _compute_pooling_weights(spans: Sequence[range], positions: np.ndarray) -> np.ndarray:
    """Return the `(spans, positions)` weight of each position in the mean over each span."""
    starts = np.array([span.start for span in spans])[:, None]
    stops = np.array([span.stop for span in spans])[:, None]
    is_in_span = (starts <= positions) & (positions < stops)
    return is_in_span / (stops - starts)
