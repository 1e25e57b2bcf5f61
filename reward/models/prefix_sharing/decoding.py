"""Decoding a batch, with a single prefill of the prefixes that its prompts share."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from transformers import PreTrainedModel

from reward.models.prefix_sharing.architectures import apply_logit_softcap, has_experts
from reward.models.prefix_sharing.cuda_graph import CUDAGraphRunner, get_steps_per_plan
from reward.models.prefix_sharing.kv_cache import SharedPromptKVCache
from reward.models.prefix_sharing.token_sampler import TokenSampler
from reward.models.prefix_sharing.tree import PrefixTree
from reward.models.prefix_sharing.tree_forward import TreeForward


def decode_with_shared_prefixes(
    model: PreTrainedModel,
    prompts: Sequence[list[int]],
    sample_counts: Sequence[int],
    sampler: TokenSampler,
    max_chunk_tokens: int,
    is_compiled: bool = False,
) -> None:
    """Decode until every completion is finished or has reached the token limit.

    Args:
        model: A causal language model on which `enable_shared_attention` was called.
        prompts: The token IDs of each prompt.
        sample_counts: The number of completions of each prompt.
        sampler: Chooses the tokens and accumulates the completions.
        max_chunk_tokens: Maximum tokens in a forward pass of the prefill.
        is_compiled: Whether to use compiled layers, and FlexAttention in the prefill.
    """
    max_steps = sampler.sampling_params.max_new_tokens
    tree = PrefixTree.from_sequences(prompts)
    prefill = TreeForward(model, tree, cache_all_nodes=True, is_compiled=is_compiled)
    hidden_states = prefill.compute_leaf_states(max_chunk_tokens)
    cache = SharedPromptKVCache(prefill, sample_counts, max_steps)
    logits = apply_logit_softcap(model, model.get_output_embeddings()(hidden_states))[cache.prompt_indices_R]
    sampler.append_next_tokens(sampler.active_rows, logits)

    can_capture = not has_experts(model)
    planned_rows: list[int] = []
    step = 0
    stop_step = 0
    while active_rows := sampler.active_rows:
        if step == stop_step:
            planned_rows = active_rows
            stop_step = min(step + get_steps_per_plan(model.device), max_steps)
            cache.plan_steps(planned_rows, stop_step)
            run_step = CUDAGraphRunner(partial(cache.compute_logits, model), model.device, can_capture)

        last_tokens = torch.tensor([sampler.completion_ids[row][-1] for row in planned_rows])
        logits = run_step(last_tokens, torch.tensor(step))
        # A finished row stays in the batch until the next plan. Its logits are discarded.
        if active_rows != planned_rows:
            logits = logits[np.searchsorted(planned_rows, active_rows).tolist()]
        sampler.append_next_tokens(active_rows, logits)
        step += 1
