"""How much of a device's memory a KV cache or a vLLM engine may take."""

from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig

from reward.models.device import DeviceMemory, get_device_memory
from reward.models.shapes import ModelShape, compute_kv_bytes_per_token

# The rest of the free memory is for the prefill's activations and for the logits.
FREE_MEMORY_CACHE_FRACTION = 0.5
# Larger batches are no faster on a CPU.
CPU_MAX_CACHE_TOKENS = 48_000

# The KV cache of a vLLM engine that shares its device, as a fraction of the device's memory.
SHARED_ENGINE_CACHE_FRACTION = 0.1
MAX_SHARED_ENGINE_CACHE_TOKENS = 2**19
# An engine's CUDA context, activations and CUDA graphs.
ENGINE_OVERHEAD_BYTES = 2_000_000_000
# What an engine leaves free for the CUDA context of its parent process.
ENGINE_HEADROOM_BYTES = 1_000_000_000
# vLLM rounds a sequence up to whole blocks, and reserves a block.
ENGINE_CACHE_PADDING_TOKENS = 2048


@dataclass(frozen=True)
class EngineBudget:
    """The memory of a vLLM engine on each of its devices.

    Attributes:
        cache_bytes: The size of the KV cache.
        total_bytes: The size of the weights, the KV cache and the overhead.
    """

    cache_bytes: int
    total_bytes: int


def compute_cache_tokens(free_bytes: float, kv_bytes_per_token: int) -> int:
    """Return the number of tokens that a decoder may cache in `free_bytes` of memory. It is at least 1."""
    return max(1, int(FREE_MEMORY_CACHE_FRACTION * free_bytes / kv_bytes_per_token))


def get_cache_token_budget(config: PreTrainedConfig, dtype: torch.dtype, device: torch.device) -> int:
    """Size a decoder's KV cache from the memory that is free now. Call it after the weights have loaded.

    Args:
        config: The model's configuration.
        dtype: The dtype of the KV cache.
        device: The model's device.

    Returns:
        The maximum number of tokens in the KV cache of one batch.
    """
    kv_bytes_per_token = compute_kv_bytes_per_token(config, dtype)
    token_count = compute_cache_tokens(get_device_memory(device).free_bytes, kv_bytes_per_token)
    return token_count if device.type == "cuda" else min(token_count, CPU_MAX_CACHE_TOKENS)


def plan_shared_engine(
    shape: ModelShape,
    context_length: int,
    memory: DeviceMemory,
    device_count: int = 1,
    max_cache_tokens: int = MAX_SHARED_ENGINE_CACHE_TOKENS,
) -> EngineBudget:
    """Size a vLLM engine that leaves room for a trainer or for other models.

    Args:
        shape: The engine's model.
        context_length: The longest sequence. The KV cache always holds one, or vLLM would not start.
        memory: The memory of one device, before the engine starts.
        device_count: The number of devices that the model is partitioned across.
        max_cache_tokens: The most tokens that are worth caching.

    Returns:
        The budget. It exceeds the free memory only if the model cannot fit.
    """
    fixed_bytes = shape.weight_bytes // device_count + ENGINE_OVERHEAD_BYTES
    cache_bytes = min(
        int(SHARED_ENGINE_CACHE_FRACTION * memory.total_bytes),
        max_cache_tokens * shape.kv_bytes_per_token,
        memory.free_bytes - fixed_bytes - ENGINE_HEADROOM_BYTES,
    )
    min_cache_bytes = (context_length + ENGINE_CACHE_PADDING_TOKENS) * shape.kv_bytes_per_token
    cache_bytes = max(cache_bytes, min_cache_bytes)
    return EngineBudget(cache_bytes, fixed_bytes + cache_bytes)


def get_engine_memory_kwargs(
    shape: ModelShape, context_length: int, device: torch.device, device_count: int, is_alone: bool
) -> dict[str, float]:
    """Choose the memory arguments of `vllm.LLM` from the memory that is free now.

    Args:
        shape: The engine's model.
        context_length: The longest sequence.
        device: The engine's device, or the first of them.
        device_count: The number of devices that the model is partitioned across.
        is_alone: Whether nothing else loads while the engine runs. On a GPU, it then takes all free memory.

    Returns:
        `gpu_memory_utilization`, and for an engine that shares its device, `kv_cache_memory_bytes`.
    """
    memory = get_device_memory(device)
    usable_bytes = max(1, memory.free_bytes - ENGINE_HEADROOM_BYTES)
    is_gpu = device.type == "cuda"
    if is_alone and is_gpu:
        return {"gpu_memory_utilization": usable_bytes / memory.total_bytes}
    max_cache_tokens = MAX_SHARED_ENGINE_CACHE_TOKENS if is_gpu else CPU_MAX_CACHE_TOKENS
    budget = plan_shared_engine(shape, context_length, memory, device_count, max_cache_tokens)
    # With an explicit cache size, vLLM only checks at startup that the fraction is free. An error in the
    # estimate of the weights therefore cannot leave it without a cache.
    return {
        "gpu_memory_utilization": min(budget.total_bytes, usable_bytes) / memory.total_bytes,
        "kv_cache_memory_bytes": budget.cache_bytes,
    }
