"""The JSON bodies of the policy server's requests and responses."""

from typing import Annotated, Any, Literal, NotRequired, Self, TypedDict

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, StringConstraints, model_validator

from alignment.inference.results import ChecklistItem, ScoredCompletion
from alignment.serving.user_store import ProfileSource
from alignment.update.lineage_deletion import LineageDeletion, format_forget_command
from reward.serving.schemas import VotesResponse

EXTENSION_KEY = "personal_align"


class SelectionOptions(BaseModel):
    """The `personal_align` field of a chat completion request. It has exactly one of the attributes.

    Attributes:
        best_of: The number of candidates to sample. The one with the highest reward is the answer.
        refine: The maximum number of times that the draft is rewritten to meet the checklist.
    """

    model_config = ConfigDict(extra="forbid", strict=True)

    best_of: PositiveInt | None = None
    refine: PositiveInt | None = None

    @property
    def candidate_count(self) -> int:
        """The maximum number of completions that are sampled."""
        return self.best_of or 1 + (self.refine or 0)

    @model_validator(mode="after")
    def _check_one_method(self) -> Self:
        if (self.best_of is None) == (self.refine is None):
            raise ValueError("set either `best_of` or `refine`")
        return self


class ChatCompletionRequest(BaseModel):
    """The fields of OpenAI's request that the server reads. The upstream receives all others unchanged."""

    model_config = ConfigDict(extra="allow")

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    user: Any = None
    safety_identifier: Any = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    seed: int | None = None
    n: int | None = None
    personal_align: SelectionOptions | None = None


class SelectionReport(TypedDict):
    """The `personal_align` field of a response to a request that had one.

    Attributes:
        method: The option that the request set.
        profile: The profile in the policy's prompt.
        checklist: The user's criteria for the prompt.
        reward: The reward of the answer. None if no judgment succeeded: the answer is then the first sample.
        scores: The answer's score on each criterion of `checklist`.
        failure: The cause of the answer's failed judgment, or None.
        selected: The index of the answer in `candidates`.
        candidates: Every sample, or the draft followed by its rewrites.
        counts: What failed, was truncated or was too long to rewrite, by cause.
    """

    method: Literal["best_of", "refine"]
    profile: str
    checklist: list[ChecklistItem]
    reward: float | None
    scores: list[float | None]
    failure: str | None
    selected: int
    candidates: list[ScoredCompletion]
    counts: NotRequired[dict[str, int]]


class FeedbackResponse(VotesResponse):
    """The response of `POST /votes`.

    Attributes:
        changed_profiles: The number of users whose profile changed.
    """

    changed_profiles: int


class CorrectionRequest(BaseModel):
    """The body of `PUT /users/{user_id}`."""

    model_config = ConfigDict(extra="forbid")

    profile: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class UserResponse(BaseModel):
    """The response of `GET` and `PUT /users/{user_id}`.

    Attributes:
        user_id: The user.
        profile: The profile that their next prompt gets.
        source: As in `ServedProfile`.
        run_feedback: Their feedback in the run's data.
        posted_feedback: Their feedback and corrections since, in order of arrival.
    """

    user_id: str
    profile: str
    source: ProfileSource
    run_feedback: list[dict[str, Any]]
    posted_feedback: list[dict[str, Any]]


class DeletionResponse(BaseModel):
    """The response of `DELETE /users/{user_id}`.

    Attributes:
        deleted_rows: The number of rows deleted from the served run, by file or directory name.
        linked_runs: The same counts for each other run of its lineage, by path.
        remaining_runs: The command that deletes the user, for each run that has them and is not linked.
    """

    deleted_rows: dict[str, int]
    linked_runs: dict[str, dict[str, int]]
    remaining_runs: dict[str, str]

    @classmethod
    def from_deletion(cls, deletion: LineageDeletion) -> Self:
        """Return the response to a deletion in which no linked run failed."""
        linked_results = deletion.linked_results.items()
        return cls(
            deleted_rows=deletion.result.deleted_row_counts,
            linked_runs={str(run): result.deleted_row_counts for run, result in linked_results},
            remaining_runs={str(run): format_forget_command(run) for run in deletion.unlinked_runs},
        )
