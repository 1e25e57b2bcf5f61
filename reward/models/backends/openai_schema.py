"""The parts of OpenAI's chat completions API that the backend sends and reads.

The `openai` package does not validate responses, so these pydantic models do.
"""

from typing import Any

from pydantic import AliasChoices, BaseModel, Field, TypeAdapter, model_validator

from reward.reasoning import remove_reasoning

# The JSON body of a request. `ServerDialect` decides which keys it has besides `model` and `messages`.
ChatRequest = dict[str, Any]

FINISHED_REASONS = ("stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls")
TRUNCATED_REASONS = ("length", "max_tokens", "model_length")


class ServedModelInfo(BaseModel):
    """An entry of a server's `/models` list. The optional fields are None if the server omits them.

    Attributes:
        id: The name of the model in requests.
        root: vLLM's path of the weights.
        meta: llama.cpp's description of the weights.
        max_model_len: The context length, under the name that vLLM, Together or Groq gives it.
    """

    id: str
    root: str | None = None
    meta: dict[str, Any] | None = None
    max_model_len: int | None = Field(
        default=None, validation_alias=AliasChoices("max_model_len", "context_length", "context_window")
    )

    @property
    def context_length(self) -> int | None:
        """The context length that the server reports."""
        return self.max_model_len or (self.meta or {}).get("n_ctx")


class _ModelPage(BaseModel):
    data: list[ServedModelInfo]


def parse_model_list(content: bytes) -> list[ServedModelInfo]:
    """Parse the body of `/models`, which is an object with `data`, or on Together, a bare list.

    Raises:
        ValueError: If it is neither.
    """
    adapter: TypeAdapter[_ModelPage | list[ServedModelInfo]] = TypeAdapter(_ModelPage | list[ServedModelInfo])
    models = adapter.validate_json(content)
    return models if isinstance(models, list) else models.data


class TopLogprob(BaseModel):
    """A candidate token and its log-probability."""

    token: str
    logprob: float = Field(le=1e-3)


class TokenLogprobs(BaseModel):
    """The most likely tokens at a position of the completion."""

    top_logprobs: list[TopLogprob] = []


class ChoiceLogprobs(BaseModel):
    """The log-probabilities at every position of the completion."""

    content: list[TokenLogprobs] | None = None
    # The format of the older completions API, which some servers also use for chats.
    top_logprobs: list[dict[str, float] | None] | dict[str, Any] | None = None


class CalledFunction(BaseModel):
    """The function of a tool call. OpenAI's `arguments` is JSON text, and some servers send an object."""

    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(BaseModel):
    """A tool call."""

    function: CalledFunction


class ChoiceMessage(BaseModel):
    """The assistant's message."""

    content: str | None = None
    refusal: str | None = None
    tool_calls: list[ToolCall] | None = None
    # Set by a server that separates the reasoning from the answer.
    reasoning: Any = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))

    @model_validator(mode="before")
    @classmethod
    def _join_content_parts(cls, message: Any) -> Any:
        """Mistral's reasoning models send `content` as a list of `thinking` and `text` parts."""
        if not isinstance(message, dict) or not isinstance(message.get("content"), list):
            return message
        parts = [part for part in message["content"] if isinstance(part, dict)]
        text = "".join(str(part.get("text", "")) for part in parts if part.get("type") == "text")
        has_thinking = any(part.get("type") == "thinking" for part in parts)
        return {**message, "content": text, "reasoning": has_thinking}


class CompletionTokenDetails(BaseModel):
    """The parts of a completion's token count."""

    reasoning_tokens: int | None = None


class Usage(BaseModel):
    """The token counts of a request."""

    prompt_tokens: int | None = None
    completion_tokens_details: CompletionTokenDetails | None = None


class Choice(BaseModel):
    """A completion."""

    message: ChoiceMessage
    finish_reason: str
    logprobs: ChoiceLogprobs | None = None
    usage: Usage = Usage()  # Copied from the response.

    @property
    def is_finished(self) -> bool:
        """Whether the model ended its turn."""
        return self.finish_reason.lower() in FINISHED_REASONS

    @property
    def is_truncated(self) -> bool:
        """Whether the token limit ended the completion."""
        return self.finish_reason.lower() in TRUNCATED_REASONS

    @property
    def has_reasoning(self) -> bool:
        """Whether the model spent tokens on reasoning, be it separated, in the content, or hidden."""
        content = self.message.content or ""
        details = self.usage.completion_tokens_details
        is_hidden = bool(details and details.reasoning_tokens) or (self.is_truncated and not content)
        return is_hidden or bool(self.message.reasoning) or remove_reasoning(content) != content.strip()

    @property
    def first_token_logprobs(self) -> list[TopLogprob]:
        """The most likely first tokens. Empty if the server returned no log-probabilities."""
        if self.logprobs is None:
            return []
        if self.logprobs.content:
            return self.logprobs.content[0].top_logprobs
        positions = self.logprobs.top_logprobs
        logprobs = positions[0] or {} if positions and isinstance(positions, list) else {}
        return [TopLogprob(token=token, logprob=min(logprob, 0.0)) for token, logprob in logprobs.items()]


class ChatCompletion(BaseModel):
    """The body of a response."""

    choices: list[Choice] = Field(min_length=1)
    usage: Usage | None = None
