"""The cost of a model's forward passes: two operations per parameter and token, plus the bytes it reads."""

from dataclasses import dataclass
from math import ceil, expm1

from alignment.estimate.hardware import Hardware
from alignment.estimate.models import ModelCost
from reward.models.batching import CPU_MAX_BATCH_TOKENS
from reward.models.generation_shards import MIN_SHARD_SIZE, compute_gpu_shard_size
from reward.models.memory_budget import CPU_MAX_CACHE_TOKENS

HALF_PRECISION_BYTES = 2
# Assumed: reading a checkpoint from the page cache or a fast disk, and building the model and its tokenizer.
LOAD_BYTES_PER_SECOND = 1e9
LOAD_OVERHEAD_SECONDS = 0.4
VLLM_STARTUP_SECONDS = 60
# A batch is padded to its longest prompt, and decodes until its longest completion ends.
PROMPT_PADDING = 1.5
LONGEST_COMPLETION_RATIO = 3


@dataclass(frozen=True)
class Operation:
    """Forward passes of one model.

    Attributes:
        model: The model.
        tokens: The token positions, as a run counts them.
        context_tokens: The mean number of positions that each attends to.
        logit_tokens: The positions whose logits are computed.
        decoding_steps: The number of passes that decode one token per row. 0 for large batches.
        compute_factor: The arithmetic, relative to a plain forward pass. It includes any backward pass.
        is_eager: Whether a GPU decodes without CUDA graphs.
    """

    model: ModelCost
    tokens: float
    context_tokens: float = 0
    logit_tokens: float = 0
    decoding_steps: float = 0
    compute_factor: float = 1
    is_eager: bool = False

    def compute_seconds(self, hardware: Hardware) -> float:
        """Return the time on one device."""
        shape = self.model.shape
        head_parameters = shape.vocab_size * shape.hidden_size
        attention_flops = 4 * self.context_tokens * shape.layer_count * shape.hidden_size
        flops = self.tokens * (2 * self.model.active_parameters + attention_flops)
        flops += 2 * self.logit_tokens * head_parameters
        seconds = self.compute_factor * flops / hardware.flops
        if not self.decoding_steps:
            return seconds

        weight_bytes = (self.model.layer_parameters + head_parameters) * hardware.parameter_bytes
        kv_bytes = shape.kv_bytes_per_token * hardware.parameter_bytes / HALF_PRECISION_BYTES
        read_bytes = self.decoding_steps * weight_bytes + self.tokens * self.context_tokens * kv_bytes
        seconds += read_bytes / hardware.bytes_per_second
        launch_seconds = self.decoding_steps * shape.layer_count * hardware.layer_seconds
        if hardware.gpu_bytes is None:
            return seconds + launch_seconds
        # A GPU computes while Python launches the next kernels.
        return max(seconds, launch_seconds) if self.is_eager else seconds


@dataclass(frozen=True)
class SamplingLoad:
    """A set of sampling requests.

    Attributes:
        request_count: The number of prompts.
        samples_per_request: The number of completions of each.
        prompt_tokens: The mean length of a prompt.
        new_prompt_tokens: The mean length of the part that no other prompt in its batch has.
        completion_tokens: The mean length of a completion.
        max_new_tokens: Its limit.
    """

    request_count: float
    samples_per_request: float
    prompt_tokens: float
    new_prompt_tokens: float
    completion_tokens: float
    max_new_tokens: int


def list_generation_operations(
    model: ModelCost, generations: list[SamplingLoad], hardware: Hardware
) -> list[Operation]:
    """Return the prefill and the decoding of requests that are batched together."""
    request_count = sum(item.request_count for item in generations)
    if not request_count:
        return []
    operations = []
    cache_tokens = 0.0
    for item in generations:
        row_count = item.request_count * item.samples_per_request
        if model.shares_prefixes:
            prefill_tokens = item.request_count * item.new_prompt_tokens
        else:
            prefill_tokens = row_count * item.prompt_tokens * PROMPT_PADDING
        cache_tokens += item.request_count * item.prompt_tokens * PROMPT_PADDING
        cache_tokens += row_count * item.max_new_tokens
        operations.append(Operation(model, prefill_tokens, item.prompt_tokens / 2, item.request_count))

    shard_count = count_shards(request_count, hardware)
    batch_count = ceil(max(shard_count, cache_tokens / _get_cache_size(model, hardware)))
    longest = max(
        min(item.max_new_tokens, LONGEST_COMPLETION_RATIO * item.completion_tokens) for item in generations
    )
    for item in generations:
        tokens = item.request_count * item.samples_per_request * item.completion_tokens
        context_tokens = item.prompt_tokens * PROMPT_PADDING + item.completion_tokens / 2
        steps = batch_count * longest * item.request_count / request_count
        is_eager = not model.shares_prefixes
        operations.append(Operation(model, tokens, context_tokens, tokens, steps, is_eager=is_eager))
    return operations


def count_shards(request_count: float, hardware: Hardware) -> int:
    """Return the number of calls into which `request_count` generation requests are divided."""
    shard_size = MIN_SHARD_SIZE
    if hardware.gpu_bytes is not None:
        shard_size = compute_gpu_shard_size(ceil(request_count), rank_count=1)
    return ceil(request_count / shard_size)


def compute_load_seconds(model: ModelCost) -> float:
    """Return the time to load a model that is already downloaded."""
    if not model.shape.parameter_count:
        return 0
    overhead_seconds = VLLM_STARTUP_SECONDS if model.uses_vllm else LOAD_OVERHEAD_SECONDS
    return overhead_seconds + model.shape.weight_bytes / LOAD_BYTES_PER_SECOND


def count_distinct_draws(option_count: float, draw_count: float) -> float:
    """Return the expected number of distinct values in `draw_count` uniform draws from `option_count`."""
    if option_count <= 1:
        return min(1, draw_count)
    return -option_count * expm1(-draw_count / option_count)


def _get_cache_size(model: ModelCost, hardware: Hardware) -> float:
    """Return the tokens in the KV cache of one batch: on a GPU, half of the memory beside the weights."""
    if hardware.gpu_bytes is None:
        return CPU_MAX_CACHE_TOKENS
    free_bytes = hardware.gpu_bytes - model.shape.weight_bytes
    return max(CPU_MAX_BATCH_TOKENS, free_bytes / 2 / max(1, model.shape.kv_bytes_per_token))
