"""Makes TRL's trainers compute a batch as a prefix tree, with the same losses and gradients.

A trainer requests the log-probabilities of a padded batch, in which a pair or a group repeats its prompt.
The wrapper runs the same call on the tree's tokens only, and scatters the results into the batch's shape.

Shape suffixes: B is the batch size, L the padded length, and N the number of tokens that have a label.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any

import numpy as np
import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from alignment.training.rows import IGNORE_INDEX
from reward.models.prefix_sharing.architectures import find_sharing_obstacle
from reward.models.prefix_sharing.attention import (
    EAGER_IMPLEMENTATION,
    SDPA_IMPLEMENTATION,
    build_flat_inputs,
    enable_shared_attention,
)
from reward.models.prefix_sharing.tree import PrefixTree
from reward.models.prefix_sharing.tree_forward import TreeChunk, TreeForward
from reward.models.transformers_compat import get_attention_implementation

logger = logging.getLogger(__name__)

type Forward = Callable[..., ModelOutput]

# A call with any other argument runs on the padded batch.
SUPPORTED_ARGUMENTS = frozenset(
    {
        "input_ids",
        "attention_mask",
        "labels",
        "fused_lm_head",
        "use_cache",
        "num_items_in_batch",
        "output_router_logits",
        "router_aux_loss_coef",
    }
)


def enable_prefix_sharing(model: PreTrainedModel | PeftModel) -> None:
    """Make a model compute the shared prefixes of a training batch once.

    It only logs the cause if the result might differ from that of the padded batch, or if the model uses an
    attention implementation that the user chose, such as FlashAttention.

    Args:
        model: The `model` attribute of a TRL trainer. Modified in place.
    """
    if hasattr(model, "get_base_model"):
        model = model.get_base_model()
    if not model.can_generate():  # such as the classifier of `train-judge`
        return
    obstacle = find_sharing_obstacle(model.config) or _find_training_obstacle(model.config.get_text_config())
    if obstacle:
        logger.warning(
            "Training %s computes a prompt once for each of its completions, because %s.",
            model.name_or_path,
            obstacle,
        )
        return
    enable_shared_attention(model)
    model.forward = _wrap_forward(model, model.forward)


def _find_training_obstacle(config: PreTrainedConfig) -> str | None:
    implementation = get_attention_implementation(config)
    if implementation not in ("sdpa", "eager", SDPA_IMPLEMENTATION, EAGER_IMPLEMENTATION):
        return f"its attn_implementation is {implementation!r}"
    if config.attention_dropout:
        return f"its attention_dropout is {config.attention_dropout}"
    if getattr(config, "router_jitter_noise", 0) or getattr(config, "resid_pdrop", 0):
        return "it has a nonzero router_jitter_noise or resid_pdrop"
    return None


def _wrap_forward(model: PreTrainedModel, original_forward: Forward) -> Forward:
    @wraps(original_forward)
    def forward(*args: Any, **kwargs: Any) -> ModelOutput:
        inputs = {name: value for name, value in kwargs.items() if value is not None}
        if args or not _is_supported_call(inputs):
            return original_forward(*args, **kwargs)
        return _run_tree_forward(model, original_forward, **inputs)

    return forward


def _is_supported_call(inputs: dict[str, Any]) -> bool:
    """Return whether a call requests only the log-probabilities of its labels, and has at least one label."""
    if not inputs.get("fused_lm_head") or "attention_mask" not in inputs:
        return False
    if not inputs.keys() <= SUPPORTED_ARGUMENTS:
        return False
    return bool((inputs["labels"][:, 1:] != IGNORE_INDEX).any())


def _run_tree_forward(
    model: PreTrainedModel,
    original_forward: Forward,
    input_ids: Tensor,
    attention_mask: Tensor,
    labels: Tensor,
    **kwargs: object,
) -> ModelOutput:
    """Run `original_forward` on the batch's prefix tree, and return its output in the batch's shape."""
    tree, nodes_BL = _build_tree(input_ids, attention_mask.bool())
    shift_labels_BL = labels[:, 1:]
    has_label_BL = shift_labels_BL != IGNORE_INDEX
    predicting_nodes_N = nodes_BL[:, :-1][has_label_BL]

    chunk = TreeChunk(TreeForward(model, tree), 0, len(tree))

    def replace_inputs(
        module: nn.Module, args: tuple[()], inputs: dict[str, Any]
    ) -> tuple[tuple[()], dict[str, Any]]:
        return args, {**inputs, **build_flat_inputs(chunk.tokens_T, chunk)}

    def select_outputs(module: nn.Module, inputs: object, output: ModelOutput) -> ModelOutput:
        output.last_hidden_state = output.last_hidden_state[:, predicting_nodes_N]
        # The load-balancing loss of experts counts a token once for each row that has it.
        if router_logits := output.get("router_logits"):
            output.router_logits = tuple(logits[nodes_BL.flatten()] for logits in router_logits)
        return output

    with (
        model.base_model.register_forward_pre_hook(replace_inputs, with_kwargs=True),
        model.base_model.register_forward_hook(select_outputs),
    ):
        shift_labels_1N = shift_labels_BL[has_label_BL][None]
        output = original_forward(attention_mask=attention_mask, shift_labels=shift_labels_1N, **kwargs)

    per_token_outputs = {}
    for name, value in output.items():
        if value.dim() == 2:
            per_token_outputs[name] = _scatter_to_batch(value, has_label_BL)
    return replace(output, **per_token_outputs)


def _build_tree(input_ids_BL: Tensor, is_token_BL: Tensor) -> tuple[PrefixTree, Tensor]:
    """Return the prefix tree of the unpadded rows, and each position's node index (0 for padding)."""
    sequences = []
    for input_ids_L, is_token_L in zip(input_ids_BL.cpu(), is_token_BL.cpu(), strict=True):
        sequences.append(input_ids_L[is_token_L].tolist())
    tree = PrefixTree.from_sequences(sequences)

    paths = [tree.get_path(leaf) for leaf in tree.leaves]
    nodes_BL = torch.zeros_like(input_ids_BL)
    nodes_BL[is_token_BL] = nodes_BL.new_tensor(np.concatenate(paths))
    return tree, nodes_BL


def _scatter_to_batch(values_1N: Tensor, has_label_BL: Tensor) -> Tensor:
    return values_1N.new_zeros(has_label_BL.shape).masked_scatter(has_label_BL, values_1N)
