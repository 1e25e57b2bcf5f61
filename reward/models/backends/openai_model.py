"""A `LanguageModel` on any OpenAI-compatible server."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice

import numpy as np
from transformers import AutoTokenizer

from reward.chat import COMMON_SPECIAL_TOKEN_PREFIXES, Chat, SpecialTokenEscaper
from reward.counters import CounterId, Counters
from reward.errors import InputError, JudgmentError
from reward.hashing import compute_hash, derive_seed
from reward.models.backends.openai_client import (
    REJECTED_FAILURE,
    SERVER_ERROR_FAILURE,
    ChatResult,
    OpenAIChatClient,
    Rejection,
)
from reward.models.backends.openai_dialect import ResponseFormat, build_schema_format
from reward.models.backends.openai_messages import ServedMessageFormat, parse_generation
from reward.models.backends.openai_probe import ServerProbe
from reward.models.backends.openai_schema import ChatRequest, ServedModelInfo
from reward.models.backends.served_weights import identify_weights
from reward.models.message_formats import has_tool_use, inline_tool_use
from reward.models.protocol import (
    REFUSAL_FAILURE,
    Generation,
    GenerationRequest,
    LabelReadings,
    SamplingParams,
)
from reward.models.template import ChatTemplate
from reward.network import validate_url
from reward.tool_use import split_tools

logger = logging.getLogger(__name__)

DEFAULT_CONTEXT_LENGTH = 8192
MAX_MISSING_LABEL_LOG_RATIO = math.log(0.01)
MAX_MODELS_IN_ERROR = 20
# llama.cpp answers 500 to a schema that it cannot compile.
SCHEMA_FAILURES = (REJECTED_FAILURE, SERVER_ERROR_FAILURE.format(500))

# For an overestimate of a prompt's length when there is no tokenizer.
BYTES_PER_TOKEN = 3
TEMPLATE_TOKENS_PER_CHAT = 48
TEMPLATE_TOKENS_PER_MESSAGE = 8


class ServedModelCounter(CounterId):
    """The counters of `OpenAICompatibleModel`."""

    BOUNDED_LABELS = "labels beyond the top log-probabilities, bounded"


class OpenAICompatibleModel:
    """A model on an OpenAI-compatible server. The constructor probes the server's capabilities.

    The parameters after `url` are also the options of a URL that is passed to `load_model`.

    Args:
        url: The root of the API, followed by `#MODEL` unless the server has a single model.
        tokenizer: The Hub name or directory of the model's tokenizer. Without it, token counts are
            overestimated at three bytes per token.
        context_length: The model's context length. None uses the length that the server reports, or 8192.
        concurrency: Maximum number of requests in flight.
        timeout: Maximum seconds for a single attempt.
        deadline: Maximum seconds for a request, retries included.

    Attributes:
        counters: The totals of `ServedModelCounter`.
        dialect: The parameters that the server accepts.

    Raises:
        InputError: If `url` contains credentials or names no model of the server, or the server is unusable.
    """

    def __init__(
        self,
        url: str,
        tokenizer: str | None = None,
        context_length: int | None = None,
        concurrency: int = 32,
        timeout: float = 120.0,
        deadline: float = 300.0,
    ) -> None:
        url_parts = validate_url(url)
        base_url = url_parts._replace(fragment="").geturl().rstrip("/")
        self.name = url
        self.client = OpenAIChatClient(base_url, concurrency, timeout, deadline)
        self.counters = Counters()

        model_info = _select_model(self.client, url, url_parts.fragment)
        self.model_id = model_info.id

        self.template: ChatTemplate | None = None
        escape_text = SpecialTokenEscaper(COMMON_SPECIAL_TOKEN_PREFIXES)
        if tokenizer:
            self.template = ChatTemplate(AutoTokenizer.from_pretrained(tokenizer), tokenizer)
            escape_text = self.template.escape_text
        self._opens_reasoning = self.template is not None and self.template.opens_reasoning

        context_length = context_length or model_info.context_length
        self._probe = ServerProbe(self.client, self.model_id, context_length, self._opens_reasoning)
        try:
            self._capabilities = self._probe.find_capabilities()
        except JudgmentError as error:
            raise InputError(str(error)) from None
        self.dialect = self._capabilities.dialect
        self.context_length: int = DEFAULT_CONTEXT_LENGTH
        if context_length:
            self.context_length = context_length - self.dialect.reasoning_tokens
        self._messages = ServedMessageFormat(self.client, self.model_id, self.dialect, escape_text)
        self._formats_by_schema_hash: dict[str, ResponseFormat] = {}

        # The URL is omitted, because a server that restarts at another address still has the same model.
        model_key = compute_hash(self.model_id, model_info.root, model_info.meta, tokenizer)
        weights_path = model_info.root or self.model_id
        self.fingerprint = identify_weights(model_key, weights_path, self._capabilities.logprobs)
        reasoning_settings = (self.dialect.reasoning_tokens, self.dialect.parameters.get("reasoning_effort"))
        if any(reasoning_settings):
            self.fingerprint = compute_hash(self.fingerprint, reasoning_settings)

    @cached_property
    def has_logprobs(self) -> bool:
        """Whether the server returns the log-probabilities of an answer. If not, the reason is logged."""
        if not self._capabilities.logprobs:
            message = "%s gives no log-probabilities (%s), so it can judge only with judge_kind=one-call."
            logger.warning(message, self.name, self._capabilities.missing_logprobs_reason)
        return bool(self._capabilities.logprobs)

    def count_tokens(self, chats: Sequence[Chat]) -> list[int]:
        """Return the token count of each chat as a prompt. Without a `tokenizer`, it is an overestimate."""
        if self.template:
            return [len(prompt) for prompt in self.template.encode_prompts(chats)]
        return [_estimate_token_count(chat) for chat in chats]

    def generate(
        self, requests: Sequence[GenerationRequest], sampling_params: SamplingParams
    ) -> list[list[Generation]]:
        """Generate completions.

        Args:
            requests: The prompts, each with its number of completions, seed and optional JSON schema.
            sampling_params: The decoding parameters of all requests.

        Returns:
            For each request, its `n` completions. A completion that failed has a `failure`.

        Raises:
            InputError: If the server rejects the API key.
            JudgmentError: If the server became unavailable in the previous call, and still is.
        """
        # Not every server supports `n`, and some limit a seed to 32 bits.
        samples = []
        for request in requests:
            for sample_index in range(request.n):
                seed = derive_seed(request.seed, sample_index) % 2**31
                samples.append(replace(request, n=1, seed=seed))
        results = self._complete_samples(samples, sampling_params)
        generations = (parse_generation(result, self._opens_reasoning) for result in results)
        return [list(islice(generations, request.n)) for request in requests]

    def label_logprobs(self, chats: Sequence[Chat], labels: Sequence[str]) -> LabelReadings:
        """Compute the log-probability that each completion starts with each label.

        Args:
            chats: The prompts.
            labels: Single-token words. A label's probability includes its case and whitespace variants.

        Returns:
            The log-probabilities, which are NaN in the rows that failed, and the cause of each failure.

        Raises:
            InputError: If the server rejects the API key.
            JudgmentError: If the server became unavailable in the previous call, and still is.
        """
        chat_requests = [self._build_logprobs_request(chat) for chat in chats]
        logprobs = np.full((len(chats), len(labels)), np.nan)
        failures = {}
        for row, result in enumerate(self.client.create_completions(chat_requests)):
            logprobs_or_failure = self._parse_label_logprobs(result, labels)
            if isinstance(logprobs_or_failure, str):
                failures[row] = logprobs_or_failure
            else:
                logprobs[row] = logprobs_or_failure
        return LabelReadings(logprobs, failures)

    def release(self) -> None:
        """Do nothing, because the weights are on the server."""

    def _parse_label_logprobs(self, result: ChatResult, labels: Sequence[str]) -> np.ndarray | str:
        """Return the log-probability of each label, or the cause of failure."""
        if isinstance(result, str):
            return result
        if parse_generation(result).failure:
            return REFUSAL_FAILURE
        top_logprobs = result.first_token_logprobs
        if not top_logprobs:
            return "the server gave no log-probabilities"

        logprobs_by_label = []
        for label in labels:
            variants = (label, label.lower(), label.upper())
            matches = [entry.logprob for entry in top_logprobs if entry.token.lstrip(" ") in variants]
            logprobs_by_label.append(matches)
        logprobs = np.array([np.logaddexp.reduce(matches, initial=-np.inf) for matches in logprobs_by_label])
        if all(logprobs_by_label):
            return logprobs

        # A missing label is no likelier than the last top token. That upper bound substitutes for it only if
        # the bound is at most 1% of the probability of a label that is present.
        upper_bound = min(entry.logprob for entry in top_logprobs)
        if upper_bound > logprobs.max() + MAX_MISSING_LABEL_LOG_RATIO:
            return "a label is missing from the server's top log-probabilities"
        self.counters.add(ServedModelCounter.BOUNDED_LABELS)
        return np.maximum(logprobs, upper_bound)

    def _complete_samples(
        self, samples: Sequence[GenerationRequest], sampling_params: SamplingParams
    ) -> list[ChatResult]:
        """Send each request, and again with a weaker `response_format` if the server rejects its schema."""
        chat_requests = [self._build_request(sample, sampling_params) for sample in samples]
        results = self.client.create_completions(chat_requests)

        retries_by_index = {}
        for index, (sample, result) in enumerate(zip(samples, results, strict=True)):
            if not sample.schema or result not in SCHEMA_FAILURES:
                continue
            schema_hash = compute_hash(sample.schema)
            if schema_hash not in self._formats_by_schema_hash:
                response_format = self._probe.find_response_format(
                    self.dialect, sample.schema, sampling_params
                )
                self._formats_by_schema_hash[schema_hash] = response_format
            chat_request = self._build_request(sample, sampling_params)
            if chat_request != chat_requests[index]:
                retries_by_index[index] = chat_request
        if retries_by_index:
            retry_results = self.client.create_completions(list(retries_by_index.values()))
            for index, result in zip(retries_by_index, retry_results, strict=True):
                results[index] = result
        return results

    def _build_request(self, sample: GenerationRequest, sampling_params: SamplingParams) -> ChatRequest:
        messages, tools = self._messages.format(sample.chat)
        chat_request = self.dialect.build_request(self.model_id, messages, sampling_params, sample.seed)
        if tools:
            chat_request["tools"] = tools
        if sample.schema:
            strict_format = build_schema_format(sample.schema)
            response_format = self._formats_by_schema_hash.get(compute_hash(sample.schema), strict_format)
            if response_format:
                chat_request["response_format"] = response_format
        return chat_request

    def _build_logprobs_request(self, chat: Chat) -> ChatRequest:
        messages, tools = self._messages.format(chat)
        chat_request = self.dialect.build_logprobs_request(self.model_id, messages)
        return chat_request | {"tools": tools} if tools else chat_request


def _select_model(client: OpenAIChatClient, url: str, requested_id: str) -> ServedModelInfo:
    """Find the model that the URL names. A server that lists no models is taken to have it."""
    models = client.list_models()
    if isinstance(models, Rejection):
        if requested_id:
            return ServedModelInfo(id=requested_id)
        client.check_permission(models)
        raise client.create_listing_error(str(models))
    if not requested_id and len(models) == 1:
        return models[0]
    models_by_id = {model.id: model for model in models}
    # Gemini's list adds a prefix to the names that requests use, and Ollama's a default tag.
    for listed_id in (requested_id, f"models/{requested_id}", f"{requested_id}:latest"):
        if listed_id in models_by_id:
            return models_by_id[listed_id].model_copy(update={"id": requested_id})
    raise InputError(
        f"{url} does not name a model of the server. "
        f"End the URL with # and one of its models: {', '.join(list(models_by_id)[:MAX_MODELS_IN_ERROR])}."
    )


def _estimate_token_count(chat: Chat) -> int:
    messages = inline_tool_use(*split_tools(chat)) if has_tool_use(chat) else chat
    token_count = TEMPLATE_TOKENS_PER_CHAT
    for message in messages:
        token_count += TEMPLATE_TOKENS_PER_MESSAGE + len(message["content"].encode()) // BYTES_PER_TOKEN
    return token_count
