"""Inference on padded batches: `TransformersModel`'s fallback for models that cannot share prefixes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, PreTrainedModel

from reward.models.batching import batch_by_token_count
from reward.models.prefix_sharing.logprobs import refine_logits
from reward.models.prefix_sharing.token_sampler import TokenSampler


def decode_with_padding(
    model: PreTrainedModel, prompts: Sequence[list[int]], sample_counts: Sequence[int], sampler: TokenSampler
) -> None:
    """Decode a batch with `model.generate`, which is forced to emit the tokens that `sampler` chooses.

    Args:
        model: A causal language model. Its `generation_config` is replaced.
        prompts: The token IDs of each prompt.
        sample_counts: The number of completions of each prompt.
        sampler: Chooses the tokens and accumulates the completions.
    """
    rows: list[Tensor] = []
    for prompt, sample_count in zip(prompts, sample_counts, strict=True):
        rows.extend(torch.tensor(prompt) for _ in range(sample_count))
    padded_ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left").to(model.device)
    pad_token_id = min(sampler.stop_token_ids)

    def force_sampled_tokens(_input_ids: Tensor, logits: Tensor) -> Tensor:
        next_tokens = padded_ids.new_full((len(logits),), pad_token_id)
        active_rows = sampler.active_rows
        if active_rows:
            next_tokens[active_rows] = sampler.append_next_tokens(active_rows, logits[active_rows])
        return torch.full_like(logits, -torch.inf).scatter_(1, next_tokens[:, None], 0.0)

    # The checkpoint's sampling settings, such as a repetition penalty, must not apply to this path alone.
    model.generation_config = GenerationConfig(
        eos_token_id=sorted(sampler.stop_token_ids), pad_token_id=pad_token_id
    )
    model.generate(
        input_ids=padded_ids.clamp(min=0),
        attention_mask=(padded_ids >= 0).long(),
        max_new_tokens=sampler.sampling_params.max_new_tokens,
        logits_processor=[force_sampled_tokens],
        synced_gpus=False,
    )


def compute_logprobs_with_padding(
    model: PreTrainedModel, prompts: Sequence[list[int]], token_ids: list[int], max_batch_tokens: int
) -> Tensor:
    """Compute next-token log-probabilities on right-padded batches.

    Args:
        model: A causal language model.
        prompts: The token IDs of each prompt.
        token_ids: The tokens whose log-probabilities to return.
        max_batch_tokens: Maximum tokens in a forward pass.

    Returns:
        Log-probabilities, of shape [prompts, token_ids].
    """
    logprobs = torch.empty(len(prompts), len(token_ids), device=model.device)
    for indices in batch_by_token_count([len(prompt) for prompt in prompts], max_batch_tokens):
        logits = _compute_next_token_logits(model, [prompts[index] for index in indices], token_ids)
        logprobs[indices] = logits.float().log_softmax(1)[:, token_ids]
    return logprobs


def _compute_next_token_logits(
    model: PreTrainedModel, prompts: list[list[int]], token_ids: list[int]
) -> Tensor:
    # Right padding follows the last token, so a causal model needs no attention mask.
    input_ids = pad_sequence([torch.tensor(prompt) for prompt in prompts], batch_first=True).to(model.device)
    last_positions = [len(prompt) - 1 for prompt in prompts]

    def select_last_positions(_module: torch.nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        hidden_states = inputs[0]
        return hidden_states[range(len(prompts)), last_positions][:, None]

    def refine_label_logits(module: torch.nn.Module, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
        return refine_logits(module, inputs[0], logits, input_ids.new_tensor(token_ids))

    lm_head = model.get_output_embeddings()
    with (
        lm_head.register_forward_pre_hook(select_last_positions),
        lm_head.register_forward_hook(refine_label_logits),
    ):
        return model(input_ids=input_ids, use_cache=False).logits[:, 0]
