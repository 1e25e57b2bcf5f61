"""The interface between the algorithms and a language model backend."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NotRequired, Protocol, TypedDict, runtime_checkable

import numpy as np

from reward.chat import Chat

REFUSAL_FAILURE = "the model refused"

JsonSchema = dict[str, Any]

# llguidance's options for the spelling of `json.dumps`, which a generator is trained on. If whitespace is
# unconstrained, a small model can generate blank lines until the token limit.
JSON_SPELLING_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class SamplingParamsDict(TypedDict):
    """The serialized form of `SamplingParams`."""

    max_new_tokens: int
    temperature: float
    top_k: int


class GenerationRequestDict(TypedDict):
    """The serialized form of `GenerationRequest`."""

    chat: Chat
    n: int
    seed: int
    schema: JsonSchema | None


class GenerationDict(TypedDict):
    """The serialized form of `Generation`."""

    text: str
    finished: bool
    failure: str | None
    token_ids: NotRequired[list[int] | None]


@dataclass(frozen=True)
class SamplingParams:
    """The decoding parameters of a call to `generate`.

    Attributes:
        max_new_tokens: Maximum length of a completion.
        temperature: The softmax temperature. 0 selects greedy decoding.
        top_k: The number of most likely tokens to sample from. 0 disables the filter.
    """

    max_new_tokens: int = 512
    temperature: float = 0.0
    top_k: int = 50

    def to_dict(self) -> SamplingParamsDict:
        """Return the serialized form, whose keys are part of cache keys."""
        return {"max_new_tokens": self.max_new_tokens, "temperature": self.temperature, "top_k": self.top_k}


@dataclass(frozen=True)
class GenerationRequest:
    """A request for completions of a chat.

    Attributes:
        chat: The prompt.
        n: The number of completions.
        seed: The only source of the completions' randomness.
        schema: A JSON schema that every finished completion follows, or None for free text.
    """

    chat: Chat
    n: int = 1
    seed: int = 0
    schema: JsonSchema | None = None

    def to_dict(self) -> GenerationRequestDict:
        """Return the serialized form, whose keys are part of cache keys."""
        return {"chat": self.chat, "n": self.n, "seed": self.seed, "schema": self.schema}


@dataclass(frozen=True)
class Generation:
    """A completion.

    Attributes:
        text: The response: the final answer and any tool calls, without the reasoning.
        finished: False if the completion was truncated at `max_new_tokens`.
        failure: The reason why there is no usable completion. Only the server backend sets it.
        token_ids: The tokens as they were sampled, with the reasoning and the stop token. None if they are
            unknown, as on a server.
    """

    text: str
    finished: bool
    failure: str | None = None
    token_ids: list[int] | None = field(default=None, compare=False, repr=False)

    def to_dict(self) -> GenerationDict:
        """Return the serialized form, whose keys are stored in caches."""
        return {
            "text": self.text,
            "finished": self.finished,
            "failure": self.failure,
            "token_ids": self.token_ids,
        }


class LabelReadings(NamedTuple):
    """The result of `LabelModel.label_logprobs`.

    Attributes:
        logprobs: Log-probabilities, of shape [chats, labels].
        failures: The cause of failure of each row that has no log-probabilities, by row index.
    """

    logprobs: np.ndarray
    failures: dict[int, str]


@runtime_checkable
class LanguageModel(Protocol):
    """A backend that generates chat completions."""

    @property
    def name(self) -> str:
        """The name of the model in messages and reports."""

    @property
    def fingerprint(self) -> str:
        """A hash for cache keys. It changes whenever the model's outputs may change."""

    @property
    def context_length(self) -> int:
        """The maximum number of tokens in a prompt and its completion together."""

    def count_tokens(self, chats: Sequence[Chat]) -> list[int]:
        """Return the token count of each chat, formatted as a prompt."""

    def generate(
        self, requests: Sequence[GenerationRequest], sampling_params: SamplingParams
    ) -> list[list[Generation]]:
        """Generate completions.

        Args:
            requests: The prompts, each with its number of completions, seed and optional JSON schema.
            sampling_params: The decoding parameters of all requests.

        Returns:
            For each request, its `n` completions.
        """

    def release(self) -> None:
        """Free the weights until they are next needed."""


@runtime_checkable
class LabelModel(LanguageModel, Protocol):
    """A language model that also returns next-token log-probabilities."""

    @property
    def has_logprobs(self) -> bool:
        """False for a server that does not return log-probabilities."""

    def label_logprobs(self, chats: Sequence[Chat], labels: Sequence[str]) -> LabelReadings:
        """Compute the log-probability that each completion starts with each label.

        Args:
            chats: The prompts.
            labels: Single-token words, such as "Yes" and "No". A label's probability includes its lowercase
                and uppercase variants, with and without a leading space.

        Returns:
            The log-probabilities, and the rows that failed.
        """
