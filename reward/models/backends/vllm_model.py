"""A `LanguageModel` on vLLM's Python engine.

The engine runs in a child process. It receives prompts as the same token IDs that training uses.
"""

import os
from collections.abc import Sequence
from functools import cached_property
from importlib.util import find_spec
from itertools import chain
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from reward.chat import Chat
from reward.errors import InputError
from reward.hashing import compute_hash
from reward.models.backends.local import LocalModel
from reward.models.backends.vllm_process import VllmOutput, VllmProcess, VllmRequest
from reward.models.checkpoints import ADAPTER_CONFIG_NAME, ADAPTER_WEIGHTS_NAME, Checkpoint, find_file
from reward.models.device import DTypeLike, free_memory
from reward.models.memory_budget import get_engine_memory_kwargs
from reward.models.protocol import (
    JSON_SPELLING_OPTIONS,
    Generation,
    GenerationRequest,
    LabelReadings,
    SamplingParams,
)
from reward.models.shapes import read_model_shape
from reward.storage.atomic_io import read_json

VLLM_PREFIX = "vllm:"
VLLM_PYTHON_ENV_VAR = "PERSONAL_ALIGN_VLLM_PYTHON"
SUPPORTED_MAX_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# vLLM does not start unless a sequence of the full context length fits in its KV cache.
DEFAULT_MAX_MODEL_LEN = 8192
MEMORY_OPTIONS = frozenset({"gpu_memory_utilization", "device_memory_utilization", "kv_cache_memory_bytes"})
PARALLELISM_OPTIONS = ("tensor_parallel_size", "pipeline_parallel_size")
OUTPUT_VERSION = 2  # part of the fingerprint


def is_vllm_available() -> bool:
    """Return whether vLLM is installed here, or in the environment that `VLLM_PYTHON_ENV_VAR` names."""
    return VLLM_PYTHON_ENV_VAR in os.environ or find_spec("vllm") is not None


class VllmModel(LocalModel):
    """A causal language model on vLLM. The engine starts on first use.

    Args:
        name: A Hub model, a model directory, a LoRA adapter or a run directory.
        dtype: The dtype of the weights. "auto" and None select the default of the device.
        revision: The branch, tag or commit of a Hub model.
        engine_kwargs: Passed to `vllm.LLM`. Unless they size its memory, the engine leaves room for other
            models, or takes all free memory after `allow_whole_device`.

    Raises:
        InputError: If vLLM is not installed, `name` is not a model, a size is not a positive integer, or
            tensor parallelism is requested in a run with several local ranks.
    """

    def __init__(
        self, name: str | Path, /, dtype: DTypeLike = None, revision: str | None = None, **engine_kwargs: Any
    ) -> None:
        if not is_vllm_available():
            raise InputError(
                "vLLM is not installed. Run `pip install 'personal-align[vllm]'`, or set "
                f"{VLLM_PYTHON_ENV_VAR} to the interpreter of an environment that has it."
            )
        for option in ("max_model_len", *PARALLELISM_OPTIONS):
            value = engine_kwargs.get(option, 1)
            if not isinstance(value, int) or value < 1:
                raise InputError(f"The vLLM option {option} must be a positive integer, got {value!r}.")
        local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        self._has_gpu_per_rank = local_world_size > 1
        tensor_parallel_size = engine_kwargs.get("tensor_parallel_size", 1)
        if self._has_gpu_per_rank and tensor_parallel_size > 1:
            raise InputError(
                f"Got tensor_parallel_size={tensor_parallel_size} with {local_world_size} local ranks. Each "
                "rank has a single GPU, so tensor parallelism needs a single process, or a server."
            )

        super().__init__(Checkpoint(name, dtype, revision=revision))
        self.name = VLLM_PREFIX + self.name
        self.engine_kwargs = engine_kwargs
        default_context_length = min(DEFAULT_MAX_MODEL_LEN, self.context_length)
        self.context_length = engine_kwargs.get("max_model_len", default_context_length)
        numerical_options = [
            engine_kwargs.get(name) for name in ("quantization", "kv_cache_dtype", "hf_overrides")
        ]
        self.fingerprint = compute_hash(VLLM_PREFIX, OUTPUT_VERSION, self.fingerprint, numerical_options)
        self._is_alone = False

    @cached_property
    def model(self) -> VllmProcess:
        """The running engine."""
        checkpoint = self.checkpoint
        base = checkpoint.base or checkpoint
        default_kwargs = {
            "model": base.name,
            "revision": base.revision,
            "dtype": str(checkpoint.dtype).removeprefix("torch."),
            "max_model_len": self.context_length,
            "enable_prefix_caching": True,
            "generation_config": "vllm",  # ignore the checkpoint's sampling settings
            "structured_outputs_config": {"backend": "guidance"},
            **self._get_memory_kwargs(),
        }

        adapter_path = None
        adapter_config_path = find_file(checkpoint.name, ADAPTER_CONFIG_NAME, checkpoint.revision)
        if adapter_config_path:
            # This downloads the weights of a Hub adapter into the directory of its configuration.
            find_file(checkpoint.name, ADAPTER_WEIGHTS_NAME, checkpoint.revision)
            adapter_path = str(adapter_config_path.parent)
            default_kwargs["enable_lora"] = True
            default_kwargs["max_lora_rank"] = _round_up_lora_rank(read_json(adapter_config_path)["r"])

        return VllmProcess(
            engine_kwargs=default_kwargs | self.engine_kwargs | {"hf_overrides": self._get_hf_overrides()},
            adapter_path=adapter_path,
            gpu_index=checkpoint.device.index if self._has_gpu_per_rank else None,
            python_executable=os.environ.get(VLLM_PYTHON_ENV_VAR),
        )

    def allow_whole_device(self) -> None:
        """Let the engine take all free GPU memory when it starts, until it is released."""
        self._is_alone = True

    def release(self) -> None:
        """Stop the engine until it is next needed."""
        self._is_alone = False
        process = vars(self).pop("model", None)
        if process is not None:
            process.stop()

    def generate(
        self, requests: Sequence[GenerationRequest], sampling_params: SamplingParams
    ) -> list[list[Generation]]:
        """Generate completions.

        Args:
            requests: The prompts, each with its number of completions, seed and optional JSON schema.
            sampling_params: The decoding parameters of all requests.

        Returns:
            For each request, its `n` completions.

        Raises:
            InputError: If a prompt and its completion exceed the context, or the engine exits.
        """
        prompts = self._encode_requests(requests, sampling_params.max_new_tokens)
        is_greedy = not sampling_params.temperature
        engine_requests = []
        for request, prompt in zip(requests, prompts, strict=True):
            sampling_kwargs = {
                "max_tokens": sampling_params.max_new_tokens,
                "temperature": sampling_params.temperature,
                "top_k": sampling_params.top_k,
                "stop_token_ids": sorted(self._stop_token_ids),
                "n": 1 if is_greedy else request.n,  # vLLM requires n=1 for greedy decoding
                "seed": request.seed,
                "schema": request.schema and {**request.schema, "x-guidance": JSON_SPELLING_OPTIONS},
            }
            engine_requests.append(VllmRequest(prompt, sampling_kwargs))

        generations = []
        for request, outputs in zip(requests, self._run_engine(engine_requests), strict=True):
            completions = [
                self._decode_completion(request, list(output.token_ids), output.finished)
                for output in outputs
            ]
            generations.append(completions * request.n if is_greedy else completions)
        return generations

    def label_logprobs(self, chats: Sequence[Chat], labels: Sequence[str]) -> LabelReadings:
        """Compute the log-probability that each completion starts with each label.

        Args:
            chats: The prompts.
            labels: Single-token words. A label's probability includes its case and whitespace variants.

        Returns:
            The log-probabilities. No row fails.

        Raises:
            InputError: If a prompt exceeds the context, a label is not a single token, or the engine exits.
        """
        token_ids_by_label = [self._find_label_token_ids(label) for label in labels]
        # Generate a token, because `prompt_logprobs` would bypass the prefix cache.
        sampling_kwargs = {
            "max_tokens": 1,
            "temperature": 0.0,
            "logprob_token_ids": list(chain.from_iterable(token_ids_by_label)),
            "detokenize": False,
        }
        prompts = self._encode_label_prompts(chats, max_new_tokens=1)
        engine_requests = [VllmRequest(prompt, sampling_kwargs) for prompt in prompts]

        logprobs = np.empty((len(chats), len(labels)))
        for row, [output] in enumerate(self._run_engine(engine_requests)):
            for column, token_ids in enumerate(token_ids_by_label):
                variant_logprobs = [output.first_token_logprobs[token_id] for token_id in token_ids]
                logprobs[row, column] = np.logaddexp.reduce(variant_logprobs)
        return LabelReadings(logprobs, {})

    def _get_memory_kwargs(self) -> dict[str, float]:
        if MEMORY_OPTIONS & self.engine_kwargs.keys():
            return {}
        free_memory()  # The engine's process cannot use the blocks that this process keeps for reuse.
        device_count = prod(self.engine_kwargs.get(option, 1) for option in PARALLELISM_OPTIONS)
        shape = read_model_shape(self.checkpoint)
        return get_engine_memory_kwargs(
            shape, self.context_length, self.checkpoint.device, device_count, self._is_alone
        )

    def _get_hf_overrides(self) -> dict[str, object]:
        """Request float32 logits, because in bfloat16 different responses tie. vLLM needs a plain head."""
        quantization_config = getattr(self.checkpoint.config, "quantization_config", None) or {}
        head_overrides = {} if quantization_config.get("lm_head") else {"head_dtype": "float32"}
        return head_overrides | self.engine_kwargs.get("hf_overrides", {})

    def _run_engine(self, requests: list[VllmRequest]) -> list[list[VllmOutput]]:
        """Run `requests`. An empty list does not start the engine."""
        return self.model.generate(requests) if requests else []


def _round_up_lora_rank(rank: int) -> int:
    for supported_rank in SUPPORTED_MAX_LORA_RANKS:
        if supported_rank >= rank:
            return supported_rank
    return rank
