"""The sizes of a model that determine its memory use. They are read from its configuration alone."""

from copy import deepcopy
from dataclasses import dataclass

import torch
from transformers import AutoModel, PreTrainedConfig

from reward.models.checkpoints import Checkpoint
from reward.models.transformers_compat import disable_zero3_init

# The smallest common quantization. It is assumed if a `quantization_config` has no `bits`.
DEFAULT_QUANTIZED_BITS = 4
# Layers of these types have a fixed-size state, or none, instead of a KV cache.
STATELESS_LAYER_TYPES = ("linear_attention", "mamba", "conv")


@dataclass(frozen=True)
class ModelShape:
    """The sizes of a model.

    Attributes:
        name: The model's name in messages.
        parameter_count: The number of parameters.
        weight_bytes: The size of the weights for inference. For a quantized model, a lower bound.
        kv_bytes_per_token: The size of one token's keys and values in all layers.
        layer_count: The number of transformer layers.
        hidden_size: The width of the residual stream.
        vocab_size: The number of tokens in the vocabulary.
        is_quantized: Whether the checkpoint's weights are quantized.
    """

    name: str
    parameter_count: int
    weight_bytes: int
    kv_bytes_per_token: int
    layer_count: int
    hidden_size: int
    vocab_size: int
    is_quantized: bool = False


def read_model_shape(checkpoint: Checkpoint) -> ModelShape:
    """Read the sizes of a model, without downloading or allocating its weights.

    Args:
        checkpoint: A language model, a classifier or an encoder. An adapter has the shape of its base model.

    Returns:
        The shape, in the checkpoint's dtype.

    Raises:
        InputError: If transformers cannot read the configuration.
    """
    text_config = checkpoint.config.get_text_config()
    parameter_count = count_parameters(checkpoint)
    quantization_config = getattr(checkpoint.config, "quantization_config", None)
    parameter_bits = 8 * checkpoint.dtype.itemsize
    if quantization_config:
        is_fp8 = quantization_config.get("quant_method") == "fp8"
        parameter_bits = 8 if is_fp8 else quantization_config.get("bits", DEFAULT_QUANTIZED_BITS)
    return ModelShape(
        name=checkpoint.name,
        parameter_count=parameter_count,
        weight_bytes=int(parameter_count * parameter_bits) // 8,
        kv_bytes_per_token=compute_kv_bytes_per_token(checkpoint.config, checkpoint.dtype),
        layer_count=text_config.num_hidden_layers,
        hidden_size=text_config.hidden_size,
        vocab_size=text_config.vocab_size,
        is_quantized=bool(quantization_config),
    )


def count_parameters(checkpoint: Checkpoint) -> int:
    """Count the parameters of a model on the meta device. A classifier's head is not counted."""
    model_class = checkpoint.generative_class if can_generate(checkpoint) else AutoModel
    create_model = getattr(model_class, "from_config", model_class)
    with disable_zero3_init(), torch.device("meta"), torch.random.fork_rng(devices=[]):
        return create_model(deepcopy(checkpoint.config)).num_parameters()


def can_generate(checkpoint: Checkpoint) -> bool:
    """Return whether the checkpoint's own architecture is a generative language model."""
    return checkpoint.generative_class.__name__ in (checkpoint.config.architectures or ())


def compute_kv_bytes_per_token(config: PreTrainedConfig, dtype: torch.dtype) -> int:
    """Compute the size of one token's keys and values. A sliding-window layer counts as a full one.

    Args:
        config: The model's configuration.
        dtype: The dtype of the KV cache.

    Returns:
        The size in bytes, over all layers. It is at least 1.
    """
    text_config = config.get_text_config()
    layer_types = getattr(text_config, "layer_types", None) or [None] * text_config.num_hidden_layers
    is_heterogeneous = getattr(text_config, "is_heterogeneous", False)
    element_count = 0
    for index, layer_type in enumerate(layer_types):
        if layer_type in STATELESS_LAYER_TYPES:
            continue
        layer_config = text_config.per_layer_config[index] if is_heterogeneous else text_config
        head_count = getattr(layer_config, "num_attention_heads", 1)
        kv_head_count = getattr(layer_config, "num_key_value_heads", None) or head_count
        head_size = getattr(layer_config, "head_dim", None) or layer_config.hidden_size // head_count
        element_count += 2 * kv_head_count * head_size
    return max(1, element_count * dtype.itemsize)
