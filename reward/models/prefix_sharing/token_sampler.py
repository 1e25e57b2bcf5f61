"""Next-token sampling with temperature, top-k and JSON schemas, and a random stream per completion."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from reward.errors import InputError
from reward.models.protocol import JSON_SPELLING_OPTIONS, GenerationRequest, JsonSchema, SamplingParams


class TokenSampler:
    """Chooses the tokens of a batch, and accumulates its completions.

    The batch has a row per completion, in request order. A row's random numbers depend only on its request's
    seed and its index within the request, never on the other rows.

    Args:
        requests: The requests of the batch.
        sampling_params: The decoding parameters.
        stop_token_ids: The tokens that finish a completion.
        grammar_tokenizer: The tokenizer for constrained decoding. None if no request has a schema.

    Attributes:
        completion_ids: The tokens of each row so far, with the stop token if it was sampled.
        finished: Whether each row has generated a stop token or completed its schema.

    Raises:
        InputError: If a request's schema is unsupported.
    """

    def __init__(
        self,
        requests: Sequence[GenerationRequest],
        sampling_params: SamplingParams,
        stop_token_ids: set[int],
        grammar_tokenizer: LLTokenizer | None,
    ) -> None:
        self.sampling_params = sampling_params
        self.stop_token_ids = stop_token_ids
        self.completion_ids: list[list[int]] = []
        self.finished: list[bool] = []
        self._matchers: dict[int, LLMatcher] = {}

        uniforms = []
        for request in requests:
            for sample_index in range(request.n):
                row = len(self.completion_ids)
                self.completion_ids.append([])
                self.finished.append(False)
                generator = np.random.default_rng([request.seed, sample_index])
                uniforms.append(generator.random(sampling_params.max_new_tokens))
                if grammar_tokenizer is not None and request.schema:
                    self._matchers[row] = _create_matcher(grammar_tokenizer, request.schema)
        self._uniforms = np.stack(uniforms)  # [rows, steps]

    @property
    def active_rows(self) -> list[int]:
        """The rows that are neither finished nor at the token limit, in ascending order."""
        rows = []
        for row, token_ids in enumerate(self.completion_ids):
            if not self.finished[row] and len(token_ids) < self.sampling_params.max_new_tokens:
                rows.append(row)
        return rows

    def append_next_tokens(self, rows: list[int], logits_RV: Tensor) -> Tensor:
        """Choose the next token of each row, and append it to the row's completion.

        Args:
            rows: The active rows.
            logits_RV: Their next-token logits. Tokens that violate a schema are masked in place.

        Returns:
            The chosen token of each row.
        """
        self._mask_invalid_tokens(rows, logits_RV)
        if self.sampling_params.temperature:
            next_tokens = self._sample_tokens(rows, logits_RV)
        else:
            next_tokens = logits_RV.argmax(-1)
        for row, token_id in zip(rows, next_tokens.tolist(), strict=True):
            self._append_token(row, token_id)
        return next_tokens

    def _mask_invalid_tokens(self, rows: list[int], logits_RV: Tensor) -> None:
        vocab_size = logits_RV.shape[1]
        for index, row in enumerate(rows):
            if row in self._matchers:
                logit_bias = bytearray(self._matchers[row].compute_logit_bias())
                is_allowed = torch.frombuffer(logit_bias, dtype=torch.uint8)[:vocab_size]
                logits_RV[index].masked_fill_(is_allowed.to(logits_RV.device) == 0, -torch.inf)

    def _sample_tokens(self, rows: list[int], logits_RV: Tensor) -> Tensor:
        """Sample from the top-k distribution by inverting its cumulative distribution function."""
        vocab_size = logits_RV.shape[1]
        top_k = min(self.sampling_params.top_k or vocab_size, vocab_size)
        top_logits, top_token_ids = logits_RV.topk(top_k)
        probabilities = (top_logits.float() / self.sampling_params.temperature).softmax(-1)
        cumulative = probabilities.cumsum(-1)

        step = len(self.completion_ids[rows[0]])  # the same for every active row
        uniforms = cumulative.new_tensor(self._uniforms[rows, step])[:, None]
        ranks = (cumulative < uniforms * cumulative[:, -1:]).sum(-1, keepdim=True)
        return top_token_ids.gather(1, ranks)[:, 0]

    def _append_token(self, row: int, token_id: int) -> None:
        self.completion_ids[row].append(token_id)
        if token_id in self.stop_token_ids:
            self.finished[row] = True
            return
        matcher = self._matchers.get(row)
        if matcher is not None and matcher.consume_token(token_id):
            self.finished[row] = matcher.is_stopped()


def _create_matcher(grammar_tokenizer: LLTokenizer, schema: JsonSchema) -> LLMatcher:
    overrides = cast(Any, JSON_SPELLING_OPTIONS)  # llguidance's type for them exists only in its stubs
    grammar = LLMatcher.grammar_from_json_schema(schema, overrides=overrides)
    matcher = LLMatcher(grammar_tokenizer, grammar, log_level=0)
    if matcher.is_error():
        raise InputError(
            f"The request's `schema` cannot be enforced: {matcher.get_error()}. "
            "Use only the JSON Schema features that llguidance supports."
        )
    return matcher
