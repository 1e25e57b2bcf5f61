"""The cost of a model's matrix multiplications alone, which is a lower bound for a forward pass."""

from functools import cache

import torch

from benchmarks.timing import time_call
from reward.models.prefix_sharing.architectures import get_text_model
from reward.models.transformers_model import TransformersModel

CPU_MATRIX_SIZE = 2048
GPU_MATRIX_SIZE = 8192
PEAK_REPEAT_COUNT = 5


def count_linear_flops(model: TransformersModel, token_count: int) -> float:
    """Return the floating-point operations of `model`'s linear layers on `token_count` tokens."""
    return 2.0 * token_count * sum(layer.weight.numel() for layer in _list_linear_layers(model))


def count_attention_flops(model: TransformersModel, pair_count: int) -> float:
    """Return the operations of full attention's two matrix products, for `pair_count` queries and keys."""
    config = model.checkpoint.config.get_text_config()
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return 4.0 * pair_count * config.num_hidden_layers * config.num_attention_heads * head_dim


@torch.inference_mode()
def run_linear_layers(model: TransformersModel, token_count: int) -> None:
    """Apply only the linear layers of `model` to `token_count` random vectors, in the model's batches."""
    layers = _list_linear_layers(model)
    for start in range(0, token_count, model.batch_tokens):
        row_count = min(model.batch_tokens, token_count - start)
        for layer in layers:
            layer(_get_random_activations(model, layer.in_features)[:row_count])


def measure_peak_flops(model: TransformersModel) -> float:
    """Return the operations per second of a large square matrix product, on `model`'s device and dtype."""
    checkpoint = model.checkpoint
    size = CPU_MATRIX_SIZE if checkpoint.device.type == "cpu" else GPU_MATRIX_SIZE
    matrix = torch.randn(size, size, dtype=checkpoint.dtype, device=checkpoint.device)
    durations = [time_call(lambda: matrix @ matrix)[0] for _ in range(PEAK_REPEAT_COUNT)]
    return 2 * size**3 / min(durations)


def _list_linear_layers(model: TransformersModel) -> list[torch.nn.Linear]:
    return [module for module in get_text_model(model.model).modules() if isinstance(module, torch.nn.Linear)]


@cache
def _get_random_activations(model: TransformersModel, width: int) -> torch.Tensor:
    return torch.randn(model.batch_tokens, width).to(model.checkpoint.device, model.checkpoint.dtype)
