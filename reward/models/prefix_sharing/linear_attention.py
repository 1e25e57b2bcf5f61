"""Gated DeltaNet, the linear attention of Qwen3.5, from and to an explicit state.

Such a layer summarizes a prefix in a state of fixed size. So a branch of a prefix tree starts from the state
in which its parent ended.

Further shape suffixes: C convolution channels, S the length of a padded segment.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.activations import ACT2FN

from reward.models.transformers_compat import get_delta_rule


class DeltaNetInputs(NamedTuple):
    """The token-wise inputs of the recurrence. Their leading dimensions are [T] or [B, S].

    Attributes:
        projections: The queries, keys and values before the convolution.
        write_rates: Each head's beta. With a rate and a decay of 0, a token leaves the memory unchanged.
        log_decays: The logarithm of each head's decay.
    """

    projections: Tensor
    write_rates: Tensor
    log_decays: Tensor


class DeltaNetState(NamedTuple):
    """The summary of each of a batch of prefixes.

    Attributes:
        recent_projections: Those of the last tokens, of shape [B, convolution kernel size - 1, C].
        memory: The recurrent state in float32, of shape [B, H, key dimension, value dimension].
    """

    recent_projections: Tensor
    memory: Tensor


def count_state_bytes(config: PreTrainedConfig) -> int:
    """Return the size of one sequence's recurrent states, over all layers. It is 0 for most models."""
    text_config = config.get_text_config()
    layer_count = list(getattr(text_config, "layer_types", None) or ()).count("linear_attention")
    if not layer_count or not hasattr(text_config, "linear_num_value_heads"):
        return 0
    head_size = text_config.linear_key_head_dim * text_config.linear_value_head_dim
    return layer_count * text_config.linear_num_value_heads * head_size * torch.float32.itemsize


def concatenate_states(states: Sequence[DeltaNetState]) -> DeltaNetState:
    """Join batches of states."""
    return DeltaNetState(*(torch.cat(tensors) for tensors in zip(*states, strict=True)))


def create_empty_state(delta_net: Any, projections: Tensor) -> DeltaNetState:
    """Return the state of an empty prefix, as a batch of one, on the device of `projections`."""
    recent_projections = projections.new_zeros(1, delta_net.conv_kernel_size - 1, delta_net.conv_dim)
    memory_shape = (1, delta_net.num_v_heads, delta_net.head_k_dim, delta_net.head_v_dim)
    return DeltaNetState(recent_projections, projections.new_zeros(memory_shape, dtype=torch.float32))


def run_delta_net(
    delta_net: Any, hidden_states: Tensor, compute_recurrence: Callable[[nn.Module, DeltaNetInputs], Tensor]
) -> Tensor:
    """Run a Gated DeltaNet module on a flat row of tokens.

    Args:
        delta_net: transformers' module, for its weights.
        hidden_states: Its input, of shape [1, T, hidden_size].
        compute_recurrence: Returns the recurrence's output for each token, of shape [T, H, D].

    Returns:
        The module's output, in the shape of `hidden_states`.
    """
    states = hidden_states[0]
    time_steps = F.softplus(delta_net.in_proj_a(states).float() + delta_net.dt_bias)
    inputs = DeltaNetInputs(
        projections=delta_net.in_proj_qkv(states),
        write_rates=delta_net.in_proj_b(states).sigmoid(),
        log_decays=-delta_net.A_log.float().exp() * time_steps,
    )
    outputs = compute_recurrence(delta_net, inputs).reshape(-1, delta_net.head_v_dim)
    gates = delta_net.in_proj_z(states).reshape(outputs.shape)
    return delta_net.out_proj(delta_net.norm(outputs, gates).reshape(1, len(states), -1))


def advance_states(
    delta_net: Any, state: DeltaNetState, inputs: DeltaNetInputs, lengths_B: Tensor
) -> tuple[Tensor, DeltaNetState]:
    """Continue each prefix of a batch with a segment of tokens.

    Args:
        delta_net: transformers' module, for its weights.
        state: The state of each prefix. It is not modified.
        inputs: The segments, padded on the right with any finite values.
        lengths_B: The number of tokens in each segment.

    Returns:
        The outputs, of shape [B, S, H, D], and the state after each segment.
    """
    batch_size, padded_length, _ = inputs.projections.shape
    device = lengths_B.device
    projections = torch.cat([state.recent_projections, inputs.projections], dim=1)
    recent_indices = lengths_B[:, None] + torch.arange(delta_net.conv_kernel_size - 1, device=device)
    recent_projections = projections.take_along_dim(recent_indices[:, :, None], dim=1)

    # Calling the module applies any adapter. It pads both ends by the kernel size minus 1.
    start = delta_net.conv_kernel_size - 1
    convolved = delta_net.conv1d(projections.mT).mT[:, start : start + padded_length]
    sizes = [delta_net.key_dim, delta_net.key_dim, delta_net.value_dim]
    query, key, value = ACT2FN[delta_net.activation](convolved).split(sizes, dim=-1)
    heads_per_group = delta_net.num_v_heads // delta_net.num_k_heads
    key_shape = (batch_size, padded_length, -1, delta_net.head_k_dim)

    is_token = (torch.arange(padded_length, device=device) < lengths_B[:, None])[:, :, None]
    outputs, memory = get_delta_rule(is_single_token=padded_length == 1)(
        query.reshape(key_shape).repeat_interleave(heads_per_group, dim=2),
        key.reshape(key_shape).repeat_interleave(heads_per_group, dim=2),
        value.reshape(batch_size, padded_length, -1, delta_net.head_v_dim),
        g=inputs.log_decays * is_token,
        beta=inputs.write_rates * is_token,
        initial_state=state.memory,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return outputs, DeltaNetState(recent_projections, memory)
