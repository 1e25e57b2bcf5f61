"""Merging an adapter into its base model, and converting the result to a storage dtype."""

import torch
from peft import PeftModel
from transformers import PreTrainedModel

from reward.errors import InputError


def merge_adapter(model: PeftModel) -> PreTrainedModel:
    """Add the adapter to the weights of its base model.

    Args:
        model: The model with its adapter, in float32. It is modified in place.

    Returns:
        The base model, without adapter layers. Its input and output embeddings stay tied only if the adapter
        left them equal.

    Raises:
        InputError: If the adapter is of a type that cannot be merged, or has a weight that is not finite.
    """
    base_model = model.get_base_model()
    was_tied = getattr(base_model.config, "tie_word_embeddings", False)
    if was_tied:
        _untie_weights(base_model)
    try:
        merged_model = model.merge_and_unload(safe_merge=True)
    except (AttributeError, NotImplementedError, ValueError) as error:
        raise InputError(f"--run: the adapter cannot be merged: {error} Serve it as an adapter.") from None
    if was_tied:
        _retie_equal_embeddings(merged_model)
    return merged_model


def convert_parameters(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Round the parameters to `dtype` in place. Unlike `model.to`, this keeps the precision of buffers."""
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    for config in (model.config, *(getattr(model.config, name, None) for name in model.config.sub_configs)):
        if config is not None:
            config.dtype = dtype


def _untie_weights(model: PreTrainedModel) -> None:
    """Copy each shared weight, because merging into one of two tied layers would change both."""
    seen_ids = set()
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if id(parameter) in seen_ids:
                setattr(module, name, torch.nn.Parameter(parameter.detach().clone(), requires_grad=False))
            seen_ids.add(id(parameter))
    _configure_tying(model, is_tied=False)


def _retie_equal_embeddings(model: PreTrainedModel) -> None:
    input_embeddings = model.get_input_embeddings()
    output_embeddings = model.get_output_embeddings()
    if torch.equal(input_embeddings.weight, output_embeddings.weight):
        output_embeddings.weight = input_embeddings.weight
        _configure_tying(model, is_tied=True)


def _configure_tying(model: PreTrainedModel, is_tied: bool) -> None:
    model.config.tie_word_embeddings = is_tied
    model.config.get_text_config().tie_word_embeddings = is_tied
