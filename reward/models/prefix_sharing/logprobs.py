"""Next-token log-probabilities of prompts that share their prefixes."""

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from reward.models.prefix_sharing.architectures import apply_logit_softcap
from reward.models.prefix_sharing.tree import PrefixTree, copy_to_device
from reward.models.prefix_sharing.tree_forward import TreeForward

LOGITS_BATCH_SIZE = 256  # rows of full-vocabulary logits in memory at a time


def compute_logprobs_with_shared_prefixes(
    model: PreTrainedModel, tree: PrefixTree, token_ids: list[int], max_chunk_tokens: int, is_compiled: bool
) -> Tensor:
    """Compute next-token log-probabilities, running each shared prefix once.

    Args:
        model: A causal language model on which `enable_shared_attention` was called.
        tree: The prompts.
        token_ids: The tokens whose log-probabilities to return.
        max_chunk_tokens: Maximum tokens in a forward pass.
        is_compiled: Whether to use compiled layers and FlexAttention.

    Returns:
        Log-probabilities in float32, of shape [prompts, token_ids]. A GPU may still be computing them.
    """
    leaf_states = TreeForward(model, tree, is_compiled=is_compiled).compute_leaf_states(max_chunk_tokens)
    lm_head = model.get_output_embeddings()
    label_ids = copy_to_device(np.array(token_ids), model.device)

    logprobs = []
    for hidden_states in leaf_states.split(LOGITS_BATCH_SIZE):
        logits = refine_logits(lm_head, hidden_states, lm_head(hidden_states), label_ids)
        logits = apply_logit_softcap(model, logits)
        logprobs.append(logits[:, label_ids] - logits.logsumexp(1, keepdim=True))
    return torch.cat(logprobs)


def refine_logits(lm_head: nn.Module, hidden_states: Tensor, logits: Tensor, token_ids: Tensor) -> Tensor:
    """Recompute some logits in float32. In bfloat16 their resolution is about 1/8, which would tie scores.

    Args:
        lm_head: The model's head.
        hidden_states: Its input.
        logits: Its output.
        token_ids: The tokens whose logits to recompute.

    Returns:
        All the logits, in float32.
    """
    logits = logits.float()
    # A wrapped head, such as a LoRA layer, is more than its `weight`.
    if type(lm_head) is nn.Linear:
        bias = None if lm_head.bias is None else lm_head.bias[token_ids].float()
        weight = lm_head.weight[token_ids].float()
        logits[..., token_ids] = nn.functional.linear(hidden_states.float(), weight, bias)
    return logits
