"""Running a transformers model on a single flat row of tokens, which belong to several sequences.

The model's layers run unmodified. Only the operations between tokens are replaced: a `TokenMixer` computes
attention, through transformers' `AttentionInterface`, and the recurrence of linear attention.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol, TypedDict

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from reward.models.prefix_sharing.architectures import (
    find_sharing_obstacle,
    get_text_model,
    list_token_wise_modules,
)
from reward.models.prefix_sharing.attention_kernels import LayerSpec, Locality
from reward.models.prefix_sharing.linear_attention import DeltaNetInputs, run_delta_net
from reward.models.transformers_compat import get_attention_implementation

# By the implementation that runs on ordinary inputs. Gemma 2 and gpt-oss do not support SDPA.
SDPA_IMPLEMENTATION = "shared_prefix"
EAGER_IMPLEMENTATION = "shared_prefix_or_unfused"
# cuDNN, which PyTorch prefers on recent GPUs, is excluded: it builds a plan per shape, and no shape repeats.
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class TokenMixer(Protocol):
    """Determines which earlier tokens each token of a flat row depends on.

    Attributes:
        positions_T: The position of each token in its sequence.
        is_compiled: Whether to run the layers that `compilation.add_compiled_layers` added.
    """

    positions_T: Tensor
    is_compiled: bool

    def compute_attention(
        self, spec: LayerSpec, query_HTD: Tensor, key_GTD: Tensor, value_GTD: Tensor
    ) -> Tensor:
        """Return the attention output of a layer, of shape [T, H, D]."""

    def compute_recurrence(self, delta_net: nn.Module, inputs: DeltaNetInputs) -> Tensor:
        """Return the output of a Gated DeltaNet layer's recurrence, of shape [T, H, D]."""


class FlatInputs(TypedDict):
    """The keyword arguments of a forward pass over a flat row of tokens."""

    input_ids: Tensor
    position_ids: Tensor
    mixer: TokenMixer
    attention_mask: Tensor


def can_share_prefixes(config: PreTrainedConfig) -> bool:
    """Return whether prefix sharing reproduces the outputs of the model that `config` describes."""
    return find_sharing_obstacle(config) is None


def enable_shared_attention(model: PreTrainedModel) -> None:
    """Make a model accept the result of `build_flat_inputs`. Its outputs for other inputs do not change.

    Args:
        model: A model for which `can_share_prefixes` is true. It is modified in place.
    """
    text_model = get_text_model(model)
    implementation = get_attention_implementation(text_model.config)
    if implementation in (SDPA_IMPLEMENTATION, EAGER_IMPLEMENTATION):
        return
    name, build_mask, fallback = SDPA_IMPLEMENTATION, sdpa_mask, sdpa_attention_forward
    if implementation == "eager":
        name, build_mask, fallback = EAGER_IMPLEMENTATION, eager_mask, _run_eager_attention
    # A mixer has Python state that differs in every call, so a compiled layer must not trace it.
    AttentionInterface.register(name, torch.compiler.disable(partial(_dispatch_attention, fallback)))
    AttentionMaskInterface.register(name, build_mask)
    text_model.set_attn_implementation(name)
    for layer in text_model.layers:
        if delta_net := getattr(layer, "linear_attn", None):
            delta_net.forward = partial(_dispatch_delta_net, delta_net)


def build_flat_inputs(tokens_T: Tensor, mixer: TokenMixer) -> FlatInputs:
    """Build the keyword arguments of a forward pass that uses `mixer` in every layer.

    Args:
        tokens_T: The token IDs.
        mixer: Computes the operations between tokens.

    Returns:
        The inputs of a model on which `enable_shared_attention` was called.
    """
    return {
        "input_ids": tokens_T[None],
        "position_ids": mixer.positions_T[None],
        "mixer": mixer,
        # transformers treats a 4D mask as already prepared, so this placeholder stops it from building any.
        "attention_mask": tokens_T.new_empty(1, 1, 1, 1),
    }


def compute_hidden_states(
    model: PreTrainedModel, tokens_T: Tensor, mixer: TokenMixer, output_indices: Tensor | None = None
) -> Tensor:
    """Run the model, without its head, on a flat row of tokens.

    Args:
        model: A model on which `enable_shared_attention` was called.
        tokens_T: The token IDs.
        mixer: Computes the operations between tokens.
        output_indices: The tokens whose states to return, at least one. For the others, the last layer
            computes only keys and values. None selects every token.

    Returns:
        The last layer's hidden states, of shape [selected tokens, hidden_size].
    """
    text_model = get_text_model(model)
    with ExitStack() as hooks:
        if output_indices is not None:
            for module in list_token_wise_modules(text_model.layers[-1]):
                hooks.enter_context(module.register_forward_pre_hook(partial(_select_tokens, output_indices)))
                scatter_tokens = partial(_scatter_tokens, output_indices, len(tokens_T))
                hooks.enter_context(module.register_forward_hook(scatter_tokens))
        hidden_states = text_model(**build_flat_inputs(tokens_T, mixer), use_cache=False).last_hidden_state[0]
    return hidden_states if output_indices is None else hidden_states[output_indices]


def _select_tokens(indices: Tensor, _module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return args[0][:, indices], *args[1:]


def _scatter_tokens(
    indices: Tensor, token_count: int, _module: nn.Module, _args: object, output: Tensor | tuple[Tensor, ...]
) -> Tensor | tuple[Tensor, ...]:
    """Restore a module's output to `token_count` rows, with zeros. Experts also return router scores."""
    states = output[0] if isinstance(output, tuple) else output
    scattered = states.new_zeros(*states.shape[:-2], token_count, states.shape[-1])
    scattered.index_copy_(-2, indices, states)
    return (scattered, *output[1:]) if isinstance(output, tuple) else scattered


def _dispatch_attention(
    fallback: Callable[..., tuple[Tensor, Tensor | None]],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    mixer: TokenMixer | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    with sdpa_kernel(SDPA_BACKENDS):
        if mixer is None:
            return fallback(module, query, key, value, attention_mask, **kwargs)
        locality = Locality(window=kwargs.get("sliding_window"))
        if module.config.model_type == "llama4_text":
            if module.config.layer_types[module.layer_idx] == "chunked_attention":
                locality = Locality(chunk_size=module.config.attention_chunk_size)
            if module.attn_temperature_tuning and not module.use_rope:
                query = _correct_temperature(module, query, mixer.positions_T)
        spec = LayerSpec(
            module.layer_idx, kwargs["scaling"], locality, kwargs.get("softcap"), kwargs.get("s_aux")
        )
        return mixer.compute_attention(spec, query[0], key[0], value[0])[None], None


def _run_eager_attention(module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """Run the unfused attention of the module's own architecture, which each modeling file defines."""
    return vars(inspect.getmodule(type(module)))["eager_attention_forward"](module, *args, **kwargs)


def _correct_temperature(module: Any, query_BHTD: Tensor, positions_T: Tensor) -> Tensor:
    """Rescale Llama 4's queries by their positions. transformers scaled them by their indices in the row."""
    indices_T = torch.arange(len(positions_T), device=positions_T.device)
    steps = (torch.stack([positions_T, indices_T]) + 1) // module.floor_scale
    expected_scales, applied_scales = steps.float().log1p() * module.attn_scale + 1
    return (query_BHTD * (expected_scales / applied_scales)[:, None]).to(query_BHTD.dtype)


@torch.compiler.disable
def _dispatch_delta_net(
    delta_net: nn.Module, hidden_states: Tensor, mixer: TokenMixer | None = None, **kwargs: Any
) -> Tensor:
    if mixer is None:
        return type(delta_net).forward(delta_net, hidden_states, **kwargs)
    return run_delta_net(delta_net, hidden_states, mixer.compute_recurrence)
