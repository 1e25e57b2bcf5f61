"""The JSON bodies of the reward server's requests and responses.

The models validate a body's structure. The content of a row is validated by the reward and the data loaders,
which accept more layouts than the `TypedDict` classes here document in the OpenAPI schema.
"""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from pydantic import AfterValidator, BaseModel, ConfigDict, FiniteFloat, GetPydanticSchema, TypeAdapter

from reward.explanation import Label


class TextPart(TypedDict):
    """A part of a message's content."""

    type: Literal["text"]
    text: str


class ChatMessage(TypedDict):
    """A message in OpenAI's format. `rating`, `feedback` and `edit` are read only in a chat log."""

    role: Literal["user", "assistant", "system", "tool"]
    content: str | list[TextPart] | None
    tool_calls: NotRequired[list[dict[str, Any]]]
    rating: NotRequired[float | str | bool]
    feedback: NotRequired[str]
    edit: NotRequired[str]


type TextOrChat = str | list[ChatMessage]


class PairRow(TypedDict):
    """A user's choice between two responses."""

    user_id: str
    prompt: TextOrChat
    chosen: str
    rejected: str
    timestamp: NotRequired[float | str]


class RatingRow(TypedDict):
    """A user's rating of one response, with an optional comment."""

    user_id: str
    prompt: TextOrChat
    response: str
    rating: float | str | bool
    feedback: NotRequired[str]
    timestamp: NotRequired[float | str]


class ChatLogRow(TypedDict):
    """A logged conversation, with the user's stated profile."""

    user_id: str
    messages: list[ChatMessage]
    profile: NotRequired[str]
    timestamp: NotRequired[float | str]


type FeedbackRow = PairRow | RatingRow | ChatLogRow


class CriterionRow(TypedDict):
    """A criterion of an explicit checklist."""

    criterion: str
    label: NotRequired[Label]
    avoid: NotRequired[bool]


class PromptRow(TypedDict):
    """A dataset row."""

    prompt: TextOrChat
    user_id: NotRequired[str | None]
    profile: NotRequired[str | None]
    history: NotRequired[list[FeedbackRow] | None]
    checklist: NotRequired[list[str | CriterionRow] | None]


class ScoreColumns(TypedDict, total=False):
    """Dataset columns, each a list with one value per completion. Other columns are passed on too."""

    user_id: list[str | None]
    profile: list[str | None]
    history: list[list[FeedbackRow] | None]
    checklist: list[list[str | CriterionRow] | None]


def _document_as(documented_type: Any) -> GetPydanticSchema:
    """Return an annotation that sets a field's JSON schema, and leaves its validation unchanged."""
    core_schema = TypeAdapter(documented_type).core_schema
    return GetPydanticSchema(get_pydantic_json_schema=lambda _, handler: handler(core_schema))


def _check_text_or_chat(value: Any) -> Any:
    is_chat = isinstance(value, list) and all(isinstance(message, dict) for message in value)
    if not is_chat and not isinstance(value, str | int):
        raise ValueError(f"expected text or a list of messages, got {type(value).__name__}")
    return value


_TextOrChatField = Annotated[Any, AfterValidator(_check_text_or_chat), _document_as(TextOrChat)]


class ScoreRequest(BaseModel):
    """The body of `POST /score`.

    Attributes:
        prompts: One prompt per completion.
        completions: The completions to score.
        columns: Dataset columns, each with one value per completion.
        explain: Whether to include the details that are expensive to compute.
    """

    prompts: list[_TextOrChatField]
    completions: list[_TextOrChatField]
    columns: Annotated[dict[str, list[Any]], _document_as(ScoreColumns)] = {}
    explain: bool = False


class PrepareRequest(BaseModel):
    """The body of `POST /prepare`."""

    rows: list[Annotated[dict[str, Any], _document_as(PromptRow)]]


class VotesRequest(BaseModel):
    """The body of `POST /votes`. Its rows may have any layout that `load_feedback` reads."""

    rows: list[Annotated[dict[str, Any], _document_as(FeedbackRow)]]


class ExplanationSchema(BaseModel):
    """The required keys of an `Explanation`. Its other keys are preserved without validation."""

    model_config = ConfigDict(extra="allow", strict=True)

    reward: FiniteFloat | None
    failure: str | None
    cuts: list[str]


class ScoreResponse(BaseModel):
    """The response of `POST /score`, with one explanation per completion."""

    explanations: list[ExplanationSchema]


class InfoResponse(BaseModel):
    """The response of `GET /info`.

    Attributes:
        name: The reward's name.
        fingerprint: A hash that changes whenever the rewards may change, or None if there is none.
        columns: The dataset columns that the reward reads, or None if it may read any.
    """

    name: str
    fingerprint: str | None
    columns: list[str] | None = None


class PrepareResponse(BaseModel):
    """The response of `POST /prepare`.

    Attributes:
        rows: The number of rows prepared.
        known_user_rows: The number whose user has feedback, on the server or in the row's `history`.
        unknown_user_rows: The number with another `user_id`, and no `profile` or `checklist`.
    """

    rows: int
    known_user_rows: int = 0
    unknown_user_rows: int = 0


class VotesResponse(BaseModel):
    """The response of `POST /votes`.

    Attributes:
        votes: The number of accepted feedback records, including those that the server already had.
        skipped: The number of rows or comparisons that gave no record, and of forgotten users' records, by
            reason. Absent if there are none.
    """

    votes: int
    skipped: dict[str, int] = {}


class ErrorResponse(BaseModel):
    """The response with any status other than 200.

    Attributes:
        detail: The error message.
        cause: For a status that a client retries, a short and constant form of `detail`.
    """

    detail: str
    cause: str | None = None
