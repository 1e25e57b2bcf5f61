"""Finds a server's dialect by sending it the kinds of request that a run sends, on a fixed prompt.

No provider is recognized by name: a URL can hide any server, and providers change what they accept.
"""

import logging
from dataclasses import dataclass, replace
from itertools import product

from reward.errors import InputError
from reward.models.backends.openai_client import OpenAIChatClient, Rejection
from reward.models.backends.openai_dialect import (
    DISABLE_THINKING,
    MAX_TOP_LOGPROBS,
    OPTIONAL_PARAMETERS,
    TOKEN_LIMIT_NAMES,
    ResponseFormat,
    ServerDialect,
    list_response_formats,
)
from reward.models.backends.openai_schema import Choice
from reward.models.protocol import JsonSchema, SamplingParams

logger = logging.getLogger(__name__)

PROBE_CHAT = [{"role": "user", "content": "Answer Yes or No: is water wet?"}]
JSON_PROBE_CHAT = [{"role": "user", "content": "Reply with a short example in JSON."}]
# Some APIs accept no lower limit.
PROBE_TOKENS = 16
MAX_REASONING_TOKENS = 4096
TOP_LOGPROBS_COUNTS = (MAX_TOP_LOGPROBS, 5)
MIN_PROBE_LOGPROB = -50.0  # Servers report an impossible token as -9999 or as negative infinity.
# What a user loses with each parameter. The others only undo a self-hosted server's defaults.
CONSEQUENCES = {
    "seed": "its samples are not reproducible",
    "temperature": "it samples at its own temperature, also as a judge or writer",
}


@dataclass(frozen=True)
class ServerCapabilities:
    """The result of `ServerProbe.find_capabilities`.

    Attributes:
        dialect: The parameters that the server accepts.
        logprobs: The likeliest first tokens after `PROBE_CHAT`, with their log-probabilities.
        missing_logprobs_reason: Why `logprobs` is empty, if it is.
    """

    dialect: ServerDialect
    logprobs: dict[str, float]
    missing_logprobs_reason: str = ""


class ServerProbe:
    """Probes one model of a server. Every setting that affects results and is rejected is logged.

    Args:
        client: The server's client.
        model_id: The model to probe.
        context_length: The model's context length, if it is known.
        opens_reasoning: Whether the model's chat template ends inside a reasoning block.
    """

    def __init__(
        self, client: OpenAIChatClient, model_id: str, context_length: int | None, opens_reasoning: bool
    ) -> None:
        self._client = client
        self._model_id = model_id
        self._name = f"{client.url}#{model_id}"
        self._opens_reasoning = opens_reasoning
        self._reasoning_tokens = MAX_REASONING_TOKENS
        if context_length:
            self._reasoning_tokens = min(MAX_REASONING_TOKENS, context_length // 2)

    def find_capabilities(self) -> ServerCapabilities:
        """Find the dialect and the support of log-probabilities. With the default dialect, in two requests.

        Returns:
            The capabilities.

        Raises:
            InputError: If the server rejects the API key or even a minimal request.
            JudgmentError: If the server is unavailable.
        """
        dialect = ServerDialect()
        logprobs_reply = self._request_logprobs(dialect)
        if isinstance(logprobs_reply, Choice) and self._is_answer(self._request_text(dialect, token_limit=2)):
            return self._build_capabilities(dialect, logprobs_reply)

        # The reasoning effort decides which of the other parameters a reasoning model accepts.
        dialect = self._reduce_reasoning(self._find_minimal_dialect())
        if isinstance(self._request_text(dialect, token_limit=1), Rejection):
            dialect = replace(dialect, min_tokens=PROBE_TOKENS)
        for name in OPTIONAL_PARAMETERS:
            dialect = self._add_parameter(dialect, name)
        if dialect.reasoning_tokens:
            return ServerCapabilities(dialect, {}, "it reasons before it answers")
        return self._find_logprobs(dialect)

    def find_response_format(
        self, dialect: ServerDialect, schema: JsonSchema, sampling_params: SamplingParams
    ) -> ResponseFormat:
        """Find the strictest `response_format` for `schema` that the server accepts.

        Args:
            dialect: The server's dialect.
            schema: The schema of the requests that were rejected.
            sampling_params: The settings of those requests.

        Returns:
            The value of `response_format`, or None to omit it.

        Raises:
            JudgmentError: If the server is unavailable.
        """
        request = dialect.build_request(self._model_id, JSON_PROBE_CHAT, sampling_params)
        response_formats = list_response_formats(schema)
        rejections: list[Rejection] = []
        for description, response_format in response_formats.items():
            format_parameter = {"response_format": response_format} if response_format else {}
            reply = self._client.send_probe(request | format_parameter)
            if isinstance(reply, Choice):
                if rejections:
                    message = "%s rejects a JSON schema (%s), so its replies are constrained by %s."
                    logger.warning(message, self._name, rejections[0], description)
                return response_format
            rejections.append(reply)
        return next(iter(response_formats.values()))  # The format is not the cause.

    def _find_minimal_dialect(self) -> ServerDialect:
        """Find a token limit that the server accepts. OpenAI rejects one that ends a model's reasoning."""
        name_choices = [TOKEN_LIMIT_NAMES, *((name,) for name in TOKEN_LIMIT_NAMES)]
        rejections = []
        for reasoning_tokens, names in product((0, self._reasoning_tokens), name_choices):
            dialect = ServerDialect(names, parameters={}, reasoning_tokens=reasoning_tokens)
            reply = self._request_text(dialect)
            if isinstance(reply, Choice):
                return dialect
            rejections.append(reply)
        self._client.check_permission(rejections[-1])
        reasons = "; ".join(dict.fromkeys(map(str, rejections)))
        raise InputError(f"{self._name} rejects a minimal chat request ({reasons}). Check the server's log.")

    def _add_parameter(self, dialect: ServerDialect, name: str) -> ServerDialect:
        """Return `dialect` with the first value of the optional parameter `name` that is accepted."""
        rejections = []
        for value in OPTIONAL_PARAMETERS[name]:
            candidate = dialect.with_parameters({name: value})
            top_k = value if name == "top_k" and isinstance(value, int) and value > 0 else 0
            reply = self._request_text(candidate, token_limit=1, top_k=top_k)
            if isinstance(reply, Choice):
                return candidate
            rejections.append(reply)
        if name in CONSEQUENCES:
            message = "%s rejects `%s` (%s), so %s."
            logger.warning(message, self._name, name, rejections[0], CONSEQUENCES[name])
        return dialect

    def _reduce_reasoning(self, dialect: ServerDialect) -> ServerDialect:
        """Disable the model's reasoning, or else request little of it and raise the token limits."""
        reply = self._request_text(dialect.with_parameters(DISABLE_THINKING))
        if isinstance(reply, Choice):
            dialect = dialect.with_parameters(DISABLE_THINKING)
        else:
            reply = self._request_text(dialect)
        if self._is_answer(reply) and not dialect.reasoning_tokens:
            return dialect

        no_effort_dialect = replace(dialect, reasoning_tokens=0).with_parameters({"reasoning_effort": "none"})
        if self._is_answer(self._request_text(no_effort_dialect)):
            return no_effort_dialect

        dialect = replace(dialect, reasoning_tokens=self._reasoning_tokens)
        low_effort_dialect = dialect.with_parameters({"reasoning_effort": "low"})
        message = "%s reasons before it answers, so each request may use %d more tokens."
        logger.warning(message, self._name, self._reasoning_tokens)
        return low_effort_dialect if isinstance(self._request_text(low_effort_dialect), Choice) else dialect

    def _find_logprobs(self, dialect: ServerDialect) -> ServerCapabilities:
        rejections = []
        for count in TOP_LOGPROBS_COUNTS:
            candidate = replace(dialect, top_logprobs=count)
            reply = self._request_logprobs(candidate)
            if isinstance(reply, Choice):
                return self._build_capabilities(candidate, reply)
            rejections.append(reply)
        return ServerCapabilities(dialect, {}, str(rejections[0]))

    def _build_capabilities(self, dialect: ServerDialect, reply: Choice) -> ServerCapabilities:
        logprobs = {
            entry.token: max(entry.logprob, MIN_PROBE_LOGPROB) for entry in reply.first_token_logprobs
        }
        return ServerCapabilities(dialect, logprobs, "" if logprobs else "it ignores `logprobs`")

    def _is_answer(self, reply: Choice | Rejection) -> bool:
        """Return whether `reply` is a completion that does not start with reasoning."""
        return isinstance(reply, Choice) and not reply.has_reasoning and not self._opens_reasoning

    def _request_text(
        self, dialect: ServerDialect, token_limit: int = PROBE_TOKENS, top_k: int = 0
    ) -> Choice | Rejection:
        sampling_params = SamplingParams(token_limit, temperature=0.0, top_k=top_k)
        return self._client.send_probe(dialect.build_request(self._model_id, PROBE_CHAT, sampling_params))

    def _request_logprobs(self, dialect: ServerDialect) -> Choice | Rejection:
        return self._client.send_probe(dialect.build_logprobs_request(self._model_id, PROBE_CHAT))
