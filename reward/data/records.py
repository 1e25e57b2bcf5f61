"""The record types that the loaders return. Their text is personal, so `repr` omits it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NotRequired, TypedDict

from reward.chat import Chat
from reward.hashing import compute_hash

StatementSource = Literal["profile", "comment", "follow_up", "conversation"]
# The columns with which a row needs no other feedback.
PERSONALIZATION_COLUMNS = ("profile", "history", "checklist")
POLARITY_BY_THUMB = {1.0: 1.0, 0.0: -1.0, -1.0: -1.0}


class QueryDict(TypedDict):
    """The serialized form of a `Query`."""

    user_id: str | None
    prompt: Chat


class PreferenceDict(QueryDict):
    """The serialized form of a `Preference`."""

    chosen: str
    rejected: str
    timestamp: float | None


class ResponseDict(QueryDict):
    """The serialized form of a `Response`."""

    response: str


class RatingDict(ResponseDict):
    """The serialized form of a `Rating`."""

    feedback_kind: Literal["rating"]
    score: float
    timestamp: float | None
    scale: NotRequired[list[float]]


class StatementDict(ResponseDict):
    """The serialized form of a `Statement`."""

    feedback_kind: Literal["statement"]
    text: str
    source: StatementSource
    timestamp: float | None


@dataclass(frozen=True)
class Query:
    """A user's prompt.

    Attributes:
        user_id: The user, or None in a dataset without user IDs.
        prompt: The conversation, which ends with a user message or a tool result.
        columns: The other columns of a row of `load_queries` or `load_responses`. From `load_feedback`, the
            row's `history` and `checklist`, and its `profile` if it has no user. They are not compared, and
            not part of `to_dict`.
    """

    user_id: str | None
    prompt: Chat = field(repr=False)
    columns: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False, kw_only=True)

    def to_dict(self) -> QueryDict:
        """Return the serialized form, whose keys are part of cache keys and seeds."""
        return {"user_id": self.user_id, "prompt": self.prompt}


@dataclass(frozen=True)
class Preference(Query):
    """One vote: a user's choice between two responses to a prompt.

    Attributes:
        chosen: The preferred response.
        rejected: The other response.
        timestamp: The Unix time of the vote in seconds, if known.
    """

    chosen: str = field(repr=False)
    rejected: str = field(repr=False)
    timestamp: float | None = None

    def to_dict(self) -> PreferenceDict:
        """Return the serialized form, whose keys are part of cache keys and seeds."""
        return {
            **super().to_dict(),
            "chosen": self.chosen,
            "rejected": self.rejected,
            "timestamp": self.timestamp,
        }


@dataclass(frozen=True)
class Rating(Query):
    """A user's rating of one response.

    Attributes:
        response: The rated response.
        score: The rating on the source's scale, comparable within a user. Thumbs up is 1, and down is 0.
        timestamp: The Unix time of the rating in seconds, if known.
        scale: The lowest and the highest score of the source, if it has other scores than 0 and 1. It
            tells one star from a thumbs up. A thumb in such a source has the lowest or the highest score.
    """

    response: str = field(repr=False)
    score: float
    timestamp: float | None = None
    scale: tuple[float, float] | None = field(default=None, compare=False, kw_only=True)

    @property
    def polarity(self) -> float:
        """The score on a scale from -1 to 1. It is 0 for a number whose scale is unknown."""
        if self.scale is None:
            return POLARITY_BY_THUMB.get(self.score, 0.0)
        low, high = self.scale
        return 2 * (self.score - low) / (high - low) - 1

    @cached_property
    def content_hash(self) -> str:
        """A hash that is independent of the user and the time."""
        return compute_hash(self.prompt, self.response, self.score, self.scale)

    def to_dict(self) -> RatingDict:
        """Return the serialized form, which `load_feedback` reads back."""
        row: RatingDict = {
            **super().to_dict(),
            "feedback_kind": "rating",
            "response": self.response,
            "score": self.score,
            "timestamp": self.timestamp,
        }
        if self.scale is not None:
            row["scale"] = list(self.scale)
        return row


@dataclass(frozen=True)
class Statement(Query):
    """Text that a user wrote.

    Attributes:
        text: The user's words.
        source: `profile` is a stated profile or custom instruction. Its `prompt` is empty, and it is never
            held out. `comment` is a comment on `response`. `follow_up` is the user's next message after
            `response`, whether or not it states a preference. `conversation` is a user message that reacts
            to no response, such as the first of a logged conversation.
        response: The response that the text reacts to. Empty if there is none, or the comment is on a pair.
        timestamp: The Unix time of the statement in seconds, if known.
    """

    text: str = field(repr=False)
    source: StatementSource
    response: str = field(default="", repr=False)
    timestamp: float | None = None

    @cached_property
    def content_hash(self) -> str:
        """A hash that is independent of the user and the time."""
        return compute_hash(self.prompt, self.response, self.text, self.source)

    def to_dict(self) -> StatementDict:
        """Return the serialized form, which `load_feedback` reads back."""
        return {
            **super().to_dict(),
            "feedback_kind": "statement",
            "text": self.text,
            "source": self.source,
            "response": self.response,
            "timestamp": self.timestamp,
        }


Feedback = Preference | Rating | Statement


def get_personalization(query: Query) -> dict[str, Any]:
    """Return the `PERSONALIZATION_COLUMNS` that have a value in the row of `query`."""
    return {name: query.columns[name] for name in PERSONALIZATION_COLUMNS if query.columns.get(name)}


def is_profile(record: Query) -> bool:
    """Return whether `record` is a stated profile, which belongs to no prompt."""
    return isinstance(record, Statement) and record.source == "profile"


def select_preferences(records: Iterable[Query]) -> list[Preference]:
    """Return the pairs among `records`, in order."""
    return [record for record in records if isinstance(record, Preference)]


@dataclass(frozen=True)
class Response(Query):
    """A response to a user's prompt.

    Attributes:
        response: The response to score, or a reference answer.
    """

    response: str = field(repr=False)

    def to_dict(self) -> ResponseDict:
        """Return the serialized form, whose keys are part of cache keys and seeds."""
        return {**super().to_dict(), "response": self.response}


class Records[T](list[T]):
    """A list of records, with counts of what the loader skipped.

    Args:
        records: The initial records.

    Attributes:
        skipped: The number of rows or comparisons that produced no record, by reason.
        logged_queries: The prompt of every turn of a chat log, with or without feedback.
    """

    def __init__(self, records: Iterable[T] = ()) -> None:
        super().__init__(records)
        self.skipped: Counter[str] = Counter()
        self.logged_queries: list[Query] = []
