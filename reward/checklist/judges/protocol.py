"""The `Judge` protocol, with its input and output types."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from reward.counters import CounterId, Counters
from reward.errors import InputError
from reward.models.protocol import LanguageModel

SCORE_COUNT_FAILURE = "the judge gave the wrong number of scores"


class JudgeCounter(CounterId):
    """The counters of a cascade. A judgment is one response on one criterion."""

    CASCADE_JUDGMENTS = "judgments by the cascade"
    ESCALATIONS = "judgments escalated to the teacher"


@dataclass(frozen=True)
class JudgeInput:
    """One response to judge.

    Attributes:
        profile: The user's profile. It may be empty.
        query: The prompt, as a transcript.
        response: The text to score.
        criteria: The statements to score it on, without their labels.
    """

    profile: str = field(repr=False)
    query: str = field(repr=False)
    response: str = field(repr=False)
    criteria: tuple[str, ...] = field(repr=False)

    def to_dict(self) -> dict[str, object]:
        """Return the hashed form, whose keys are fixed."""
        return {
            "profile": self.profile,
            "query": self.query,
            "response": self.response,
            "criteria": self.criteria,
        }


@dataclass(frozen=True)
class Verdict:
    """A judge's result for one `JudgeInput`. A score outside [0, 1], or NaN, makes it a failure.

    Attributes:
        scores: How far each criterion is true of the response, from 0 to 1. Empty if `failure` is set.
        failure: The cause of a failed judgment, or None. It is logged, so it must not quote the input.
        cuts: The names of the fields that were truncated.
        escalation_count: The number of criteria that a cascade sent to its teacher. None for other judges.
    """

    scores: tuple[float, ...] = ()
    failure: str | None = None
    cuts: tuple[str, ...] = ()
    escalation_count: int | None = None

    def __post_init__(self) -> None:
        if not self.failure and not all(0 <= score <= 1 for score in self.scores):
            object.__setattr__(self, "failure", "a score is not a number from 0 to 1")
        if self.failure:
            object.__setattr__(self, "scores", ())


@dataclass(frozen=True)
class JudgeCapabilities:
    """What callers may assume of a judge. A judge declares them in an optional `capabilities` attribute.

    Attributes:
        response_only: Whether a score depends on the response and one criterion alone: the judge reads
            neither the profile, the query nor the other criteria.
        language_model: The judge's language model, which a writer may share.
    """

    response_only: bool = False
    language_model: LanguageModel | None = None


@runtime_checkable
class Judge(Protocol):
    """Scores responses on criteria. Pass an implementation to `ChecklistReward` as `judge`."""

    @property
    def fingerprint(self) -> str:
        """A cache key that changes whenever the judge's scores may change."""

    def judge(self, inputs: Sequence[JudgeInput], /) -> list[Verdict]:
        """Score each response on each of its criteria.

        Args:
            inputs: The responses to judge. It may be empty.

        Returns:
            One verdict per input, in order. A failed judgment sets `Verdict.failure` instead of raising.
        """

    def release(self) -> None:
        """Free the weights until they are next needed."""


def call_judge(judge: Judge, inputs: Sequence[JudgeInput], counters: Counters | None = None) -> list[Verdict]:
    """Call a judge, and check the type of its result.

    Args:
        judge: The judge.
        inputs: The responses to judge.
        counters: Receives the `JudgeCounter` totals, if the judge is a cascade.

    Returns:
        One verdict per input, in order.

    Raises:
        InputError: If the judge does not return one `Verdict` per input.
    """
    verdicts = list(judge.judge(inputs))
    if len(verdicts) != len(inputs) or not all(isinstance(verdict, Verdict) for verdict in verdicts):
        type_names = sorted({type(verdict).__name__ for verdict in verdicts})
        raise InputError(
            f"{type(judge).__name__}.judge must return one Verdict for each of its {len(inputs)} inputs, "
            f"got {len(verdicts)} values of the types {type_names}."
        )
    for judge_input, verdict in zip(inputs, verdicts, strict=True):
        if counters is not None and verdict.escalation_count is not None:
            counters.add(JudgeCounter.CASCADE_JUDGMENTS, len(judge_input.criteria))
            counters.add(JudgeCounter.ESCALATIONS, verdict.escalation_count)
    return verdicts


def get_capabilities(judge: Judge) -> JudgeCapabilities:
    """Return the capabilities that `judge` declares, or the defaults."""
    return getattr(judge, "capabilities", JudgeCapabilities())
