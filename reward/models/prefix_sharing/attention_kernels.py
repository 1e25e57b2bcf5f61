"""Masked grouped-query attention, as pure functions of tensors."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from reward.models.torch_compat import cpu_supports_amx

# Without AMX, PyTorch's fused attention runs bfloat16 at the speed of float32: half that of plain matmuls.
HAS_SLOW_FUSED_CPU_ATTENTION = not cpu_supports_amx()


class Locality(NamedTuple):
    """Which earlier positions of its sequence a query attends to. By default, all of them.

    Attributes:
        window: The size of a sliding window, which includes the query.
        chunk_size: The size of Llama 4's chunks. A query attends only within its own.
    """

    window: int | None = None
    chunk_size: int | None = None

    def get_first_positions(self, positions: Tensor) -> Tensor:
        """Return the first position that the query at each of `positions` attends to."""
        if self.window:
            return (positions - self.window + 1).clamp(min=0)
        if self.chunk_size:
            return positions - positions % self.chunk_size
        return torch.zeros_like(positions)


class LayerSpec(NamedTuple):
    """The parameters of one layer's attention.

    Attributes:
        layer_index: The index of the layer.
        scale: The factor of the attention scores.
        locality: The positions that a query attends to.
        softcap: Gemma 2's bound on the scores.
        sinks_H: gpt-oss's additional score of each head, which has no value vector.
    """

    layer_index: int
    scale: float
    locality: Locality
    softcap: float | None
    sinks_H: Tensor | None


def is_fused_attention_slow(query: Tensor) -> bool:
    """Return whether plain matrix products are faster than PyTorch's fused attention for `query`."""
    return HAS_SLOW_FUSED_CPU_ATTENTION and query.is_cpu and query.dtype == torch.bfloat16


def compute_attention(
    query_BHQD: Tensor, key_BGKD: Tensor, value_BGKD: Tensor, bias: Tensor, spec: LayerSpec
) -> Tensor:
    """Compute grouped-query attention without copying keys, by stacking a group's heads as more queries.

    Args:
        query_BHQD: The queries.
        key_BGKD: The keys.
        value_BGKD: The values.
        bias: The result of `build_attention_bias`.
        spec: The layer's parameters. `bias` already applies its `locality`.

    Returns:
        The attention output, in the shape of `query_BHQD`.
    """
    batch_size, _, _, head_dim = query_BHQD.shape
    queries = query_BHQD.reshape(batch_size, key_BGKD.shape[1], -1, head_dim)
    if spec.softcap or spec.sinks_H is not None:
        output = _compute_probabilities(queries, key_BGKD, bias, spec).to(value_BGKD.dtype) @ value_BGKD
    elif is_fused_attention_slow(queries) and batch_size == 1 and torch.is_inference_mode_enabled():
        scores = torch.baddbmm(bias[0], queries[0], key_BGKD[0].mT, alpha=spec.scale)
        output = scores.softmax(-1) @ value_BGKD[0]
    else:
        output = F.scaled_dot_product_attention(queries, key_BGKD, value_BGKD, bias, scale=spec.scale)
    return output.reshape(query_BHQD.shape)


def build_attention_bias(mask_BQK: Tensor, heads_per_group: int, dtype: torch.dtype) -> Tensor:
    """Convert a boolean attention mask to the additive bias that `compute_attention` takes.

    Args:
        mask_BQK: True where a query attends to a key.
        heads_per_group: The number of query heads per key-value head.
        dtype: The dtype of the queries.

    Returns:
        0 where `mask_BQK` is true and -inf elsewhere, of shape [B, 1, heads_per_group * Q, K].
    """
    bias = torch.zeros_like(mask_BQK, dtype=dtype).masked_fill_(~mask_BQK, -torch.inf)
    return bias.repeat(1, heads_per_group, 1)[:, None]


def _compute_probabilities(queries: Tensor, key_BGKD: Tensor, bias: Tensor, spec: LayerSpec) -> Tensor:
    """Compute the attention weights of stacked queries with a softcap or sinks, which SDPA lacks."""
    scores = (queries @ key_BGKD.mT).float() * spec.scale
    if spec.softcap:
        scores = (scores / spec.softcap).tanh() * spec.softcap
    scores = scores + bias
    if spec.sinks_H is None:
        return scores.softmax(-1)
    batch_size, group_count, row_count, _ = scores.shape
    sinks = spec.sinks_H.float().view(group_count, -1)
    sinks = sinks.repeat_interleave(row_count // sinks.shape[1], dim=1)
    scores = torch.cat([scores, sinks[None, :, :, None].expand(batch_size, -1, -1, -1)], dim=-1)
    return scores.softmax(-1)[..., :-1]
