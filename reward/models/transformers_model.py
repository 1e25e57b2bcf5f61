"""A `LanguageModel` that runs in this process, on transformers."""

import logging
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from itertools import chain, repeat
from pathlib import Path

import llguidance.hf
import numpy as np
import torch
from transformers import PreTrainedModel

from reward.chat import Chat
from reward.models.backends.local import LocalModel
from reward.models.backends.padded import compute_logprobs_with_padding, decode_with_padding
from reward.models.batching import batch_by_token_count, get_max_batch_tokens
from reward.models.checkpoints import Checkpoint
from reward.models.device import DTypeLike
from reward.models.int8 import INT8, report_unused_int8
from reward.models.memory_budget import compute_kv_bytes_per_token, get_cache_token_budget
from reward.models.packed_linear import use_packed_weights
from reward.models.prefix_sharing.architectures import find_sharing_obstacle
from reward.models.prefix_sharing.attention import can_share_prefixes, enable_shared_attention
from reward.models.prefix_sharing.compilation import (
    CompilationPolicy,
    add_compiled_layers,
    get_compilation_threshold,
)
from reward.models.prefix_sharing.decoding import decode_with_shared_prefixes
from reward.models.prefix_sharing.linear_attention import count_state_bytes
from reward.models.prefix_sharing.logprobs import compute_logprobs_with_shared_prefixes
from reward.models.prefix_sharing.token_sampler import TokenSampler
from reward.models.prefix_sharing.tree import PrefixTree
from reward.models.protocol import Generation, GenerationRequest, LabelReadings, SamplingParams

logger = logging.getLogger(__name__)

# On a GPU, a decoding step takes about as long as a prefill of this many tokens.
TOKENS_PER_DECODING_STEP = 400


class TransformersModel(LocalModel):
    """A causal language model on transformers. The weights load on first use.

    Args:
        name: A Hub model, a model directory, a LoRA adapter or a run directory.
        dtype: The dtype of the weights. "auto" and None select the default of the device.
        device: The device to run on. None selects the default device.
        revision: The branch, tag or commit of a Hub model.
        share_prefixes: Whether to compute a prefix that several prompts share only once, if the architecture
            supports it. Otherwise the model runs on padded batches.
        batch_tokens: Maximum tokens in a forward pass. None selects the default of the device.
        cache_tokens: Maximum tokens in the KV cache during generation. None sizes it from the free memory.

    Attributes:
        compilation: Decides when the layers are compiled: on CUDA, after `COMPILE_AFTER_TOKENS` tokens.

    Raises:
        InputError: If `name` is not a model or has no chat template, or `dtype` is unknown.
    """

    _transient_attributes = ("model", "_grammar_tokenizer")

    def __init__(
        self,
        name: str | Path,
        dtype: DTypeLike = None,
        device: str | None = None,
        revision: str | None = None,
        share_prefixes: bool = True,
        batch_tokens: int | None = None,
        cache_tokens: int | None = 48_000,
    ) -> None:
        super().__init__(Checkpoint(name, dtype, device, revision))
        if dtype == INT8:
            report_unused_int8(self.name, self.checkpoint.dtype)
        self.shares_prefixes = share_prefixes and can_share_prefixes(self.checkpoint.config)
        self.batch_tokens = batch_tokens or get_max_batch_tokens(self.checkpoint.device.type)
        self.cache_tokens = cache_tokens
        threshold_tokens = get_compilation_threshold(self.checkpoint.device) if self.shares_prefixes else None
        self.compilation = CompilationPolicy(threshold_tokens)
        self._slow_path_cause = find_sharing_obstacle(self.checkpoint.config)

    @cached_property
    def model(self) -> PreTrainedModel:
        """The loaded model."""
        model = self.checkpoint.load(self.checkpoint.generative_class)
        if self.shares_prefixes:
            enable_shared_attention(model)
            add_compiled_layers(model)
        elif self._slow_path_cause:
            logger.warning(
                "%s runs without prefix sharing, because %s. Judging is then about 10 times slower, and "
                "sampling needs more memory. Use `vllm:%s`, or a family listed in docs/models.md.",
                self.name,
                self._slow_path_cause,
                self.name,
            )
            self._slow_path_cause = None  # The weights may be released and loaded again.
        return model

    def generate(
        self, requests: Sequence[GenerationRequest], sampling_params: SamplingParams
    ) -> list[list[Generation]]:
        """Generate completions, in batches whose KV cache fits in `cache_tokens`.

        Args:
            requests: The prompts, each with its number of completions, seed and optional JSON schema.
            sampling_params: The decoding parameters of all requests.

        Returns:
            For each request, its `n` completions.

        Raises:
            InputError: If a prompt and its completion exceed the context, or a schema is unsupported.
        """
        max_new_tokens = sampling_params.max_new_tokens
        prompts = self._encode_requests(requests, max_new_tokens)
        if not requests:
            return []
        config = self.model.config  # the free memory is known only once the weights have loaded
        dtype = self.checkpoint.dtype
        cache_tokens = self.cache_tokens or get_cache_token_budget(config, dtype, self.checkpoint.device)
        # The prefill and the cache each hold a recurrent state.
        state_tokens = 2 * count_state_bytes(config) // compute_kv_bytes_per_token(config, dtype)
        max_samples = max(request.n for request in requests)
        prompt_copies = 1 if self.shares_prefixes else max_samples
        sample_tokens = max_samples * (max_new_tokens + state_tokens)
        cache_sizes = [prompt_copies * len(prompt) + sample_tokens for prompt in prompts]

        generations: list[list[Generation]] = [[] for _ in requests]
        for indices in batch_by_token_count(cache_sizes, cache_tokens):
            batch_requests = [requests[index] for index in indices]
            batch_prompts = [prompts[index] for index in indices]
            batch_generations = self._generate_batch(batch_requests, batch_prompts, sampling_params)
            request_indices = np.repeat(indices, [request.n for request in batch_requests])
            for index, generation in zip(request_indices, batch_generations, strict=True):
                generations[index].append(generation)
        return generations

    def label_logprobs(self, chats: Sequence[Chat], labels: Sequence[str]) -> LabelReadings:
        """Compute the log-probability that each completion starts with each label.

        Args:
            chats: The prompts.
            labels: Single-token words. A label's probability includes its case and whitespace variants.

        Returns:
            The log-probabilities. No row fails.

        Raises:
            InputError: If a prompt exceeds the context, or a label is not a single token.
        """
        return _read_logprobs(self._start_label_logprobs(chats, labels, may_compile=False))

    def stream_label_logprobs(
        self, batches: Iterable[Sequence[Chat]], labels: Sequence[str]
    ) -> list[LabelReadings]:
        """Compute `label_logprobs` for each batch, and prepare the next batch while a GPU runs the previous.

        Unlike `label_logprobs`, it switches to compiled layers in a long run, which changes the rounding.

        Args:
            batches: The prompts of each batch. A generator's work also overlaps the GPU's.
            labels: As in `label_logprobs`.

        Returns:
            The log-probabilities of each batch.
        """
        if getattr(self.label_logprobs, "__func__", None) is not TransformersModel.label_logprobs:
            return [self.label_logprobs(chats, labels) for chats in batches]  # an override still applies
        pending_logprobs = [self._start_label_logprobs(chats, labels, may_compile=True) for chats in batches]
        return [_read_logprobs(logprobs) for logprobs in pending_logprobs]

    def _start_label_logprobs(
        self, chats: Sequence[Chat], labels: Sequence[str], may_compile: bool
    ) -> torch.Tensor:
        """Return a tensor of shape [chats, labels], which a GPU may still be computing."""
        if not chats:
            return torch.empty(0, len(labels))
        prompts = self._encode_label_prompts(chats, max_new_tokens=0)
        token_ids_by_label = [self._find_label_token_ids(label) for label in labels]
        token_ids = list(chain.from_iterable(token_ids_by_label))

        model = self.model  # load the weights outside inference mode
        with torch.inference_mode():
            if self.shares_prefixes:
                tree = PrefixTree.from_sequences(prompts)
                call = partial(
                    compute_logprobs_with_shared_prefixes, model, tree, token_ids, self.batch_tokens
                )
                logprobs = self.compilation.run_call(call, len(tree)) if may_compile else call(False)
            else:
                logprobs = compute_logprobs_with_padding(model, prompts, token_ids, self.batch_tokens)
            logprobs_by_label = logprobs.split([len(label_ids) for label_ids in token_ids_by_label], dim=1)
            return torch.stack([variants.logsumexp(1) for variants in logprobs_by_label], dim=1)

    def _generate_batch(
        self, requests: list[GenerationRequest], prompts: list[list[int]], sampling_params: SamplingParams
    ) -> list[Generation]:
        """Return the completions of all `requests` as a flat list, in request order."""
        has_schema = any(request.schema for request in requests)
        grammar_tokenizer = self._grammar_tokenizer if has_schema else None
        sample_counts = [request.n for request in requests]
        model = self.model  # load the weights outside inference mode

        @torch.inference_mode()
        @use_packed_weights(model)
        def decode_batch(is_compiled: bool) -> TokenSampler:
            sampler = TokenSampler(requests, sampling_params, self._stop_token_ids, grammar_tokenizer)
            if self.shares_prefixes:
                decode_with_shared_prefixes(
                    model, prompts, sample_counts, sampler, self.batch_tokens, is_compiled
                )
            else:
                decode_with_padding(model, prompts, sample_counts, sampler)
            return sampler

        # Ranks must write the same profiles and checklists, whichever of them has started compiling.
        if has_schema or sum(sample_counts) == 1:
            sampler = decode_batch(False)
        else:
            token_count = sum(map(len, prompts)) + sampling_params.max_new_tokens * TOKENS_PER_DECODING_STEP
            sampler = self.compilation.run_call(decode_batch, token_count)
        row_requests = chain.from_iterable(repeat(request, request.n) for request in requests)
        return list(
            map(self._decode_completion, row_requests, sampler.completion_ids, sampler.finished, strict=True)
        )

    @cached_property
    def _grammar_tokenizer(self) -> llguidance.LLTokenizer:
        tokenizer = self.template.tokenizer
        vocab_size = max(self._text_config.vocab_size, len(tokenizer))
        return llguidance.hf.from_tokenizer(tokenizer, vocab_size, sorted(self._stop_token_ids))


def _read_logprobs(logprobs: torch.Tensor) -> LabelReadings:
    return LabelReadings(logprobs.cpu().numpy(), {})
