"""The variant of OpenAI's chat completions API that a server accepts."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from reward.chat import Chat
from reward.models.backends.openai_schema import ChatRequest
from reward.models.protocol import JsonSchema, SamplingParams

# Ollama ignores the second name, and OpenAI's reasoning models reject the first.
TOKEN_LIMIT_NAMES = ("max_tokens", "max_completion_tokens")
MAX_TOP_LOGPROBS = 20  # OpenAI's maximum, and vLLM's default maximum
DISABLE_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
# The optional sampling parameters, each with the values to try, best first. Without those outside OpenAI's
# API, vLLM and llama.cpp apply the settings in the model's files. `top_k` precedes `temperature`, because a
# server may not validate it for greedy decoding.
OPTIONAL_PARAMETERS: dict[str, tuple[object, ...]] = {
    "top_k": (-1, 0, 50),
    "top_p": (1.0,),
    "min_p": (0.0,),
    "repetition_penalty": (1.0,),
    "seed": (0,),
    "temperature": (0.0, 0.01),
}
DEFAULT_PARAMETERS = {name: values[0] for name, values in OPTIONAL_PARAMETERS.items()} | DISABLE_THINKING
# Constraints that some implementations of structured output reject.
BOUND_KEYWORDS = frozenset(
    {"pattern", "minLength", "maxLength", "minItems", "maxItems", "minimum", "maximum"}
)

ResponseFormat = dict[str, object] | None


@dataclass(frozen=True)
class ServerDialect:
    """The parameters that a server accepts. The defaults suit vLLM, SGLang and llama.cpp.

    Attributes:
        token_limit_names: The names under which the token limit is sent.
        parameters: The accepted optional parameters. The value of `temperature` is its minimum, and that of
            `top_k` disables the filter unless it is positive.
        reasoning_tokens: Added to every token limit, for a model whose reasoning cannot be disabled.
        min_tokens: The lowest token limit that the server accepts.
        top_logprobs: The number of log-probabilities to request at a position.
    """

    token_limit_names: tuple[str, ...] = TOKEN_LIMIT_NAMES
    parameters: Mapping[str, object] = field(default_factory=DEFAULT_PARAMETERS.copy)
    reasoning_tokens: int = 0
    min_tokens: int = 1
    top_logprobs: int = MAX_TOP_LOGPROBS

    def with_parameters(self, parameters: Mapping[str, object]) -> ServerDialect:
        """Return a copy that also has `parameters`."""
        return replace(self, parameters={**self.parameters, **parameters})

    def build_request(
        self, model_id: str, messages: Chat, sampling_params: SamplingParams, seed: int = 0
    ) -> ChatRequest:
        """Build the body of a request, with the nearest settings that the server accepts.

        Args:
            model_id: The server's name of the model.
            messages: The messages, in the server's format.
            sampling_params: The requested settings.
            seed: The seed of the completion.

        Returns:
            The body.
        """
        request: ChatRequest = {"model": model_id, "messages": messages, **self.parameters}
        token_limit = max(sampling_params.max_new_tokens, self.min_tokens) + self.reasoning_tokens
        request |= dict.fromkeys(self.token_limit_names, token_limit)
        if "temperature" in request:
            request["temperature"] = max(request["temperature"], sampling_params.temperature)
        if "seed" in request:
            request["seed"] = seed
        if "top_k" in request and sampling_params.top_k:
            request["top_k"] = sampling_params.top_k
        elif request.get("top_k", 0) > 0:
            del request["top_k"]
        return request

    def build_logprobs_request(self, model_id: str, messages: Chat) -> ChatRequest:
        """Build the body of a request for the most likely first tokens after `messages`."""
        # At temperature 1, the probabilities are the same whether a server reports them raw or scaled.
        sampling_params = SamplingParams(max_new_tokens=1, temperature=1.0, top_k=0)
        request = self.build_request(model_id, messages, sampling_params)
        return request | {"logprobs": True, "top_logprobs": self.top_logprobs}


def list_response_formats(schema: JsonSchema) -> dict[str, ResponseFormat]:
    """List the values of `response_format` that ask for `schema`, by description, strictest first."""
    return {
        "the JSON schema": build_schema_format(schema),
        "the JSON schema without its bounds and patterns": build_schema_format(remove_bounds(schema)),
        "JSON mode": {"type": "json_object"},
        "the prompt alone": None,
    }


def remove_bounds(schema: JsonSchema) -> JsonSchema:
    """Return `schema` without the `BOUND_KEYWORDS` of itself, its properties and its items."""
    relaxed_schema = {keyword: value for keyword, value in schema.items() if keyword not in BOUND_KEYWORDS}
    if "items" in schema:
        relaxed_schema["items"] = remove_bounds(schema["items"])
    if "properties" in schema:
        properties = schema["properties"]
        relaxed_schema["properties"] = {name: remove_bounds(value) for name, value in properties.items()}
    return relaxed_schema


def build_schema_format(schema: JsonSchema) -> ResponseFormat:
    """Return the `response_format` that enforces `schema`."""
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema, "strict": True}}
