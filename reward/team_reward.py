"""`TeamCriteriaReward`: applies team criteria to any reward function."""

from collections.abc import Iterable, Sequence
from typing import Any

from reward.checklist import scoring
from reward.checklist.reward import ChecklistReward
from reward.contract import RewardFunction, Row, TrlReward, build_rows
from reward.data.sources import Source
from reward.errors import InputError
from reward.explanation import Explanation
from reward.functions import call_reward_function, find_checklist_reward, get_reward_name
from reward.hashing import compute_hash
from reward.quality.assessment import count_assessments
from reward.saving.manifest import TeamComponent
from reward.saving.saver import RewardSaver


class TeamCriteriaReward(TrlReward):
    """Ranks a completion that fails a team criterion below every completion that passes them all.

    Within each of the two groups, a higher reward stays higher. The result is from 0 to 1: a reward that may
    be outside that range is first mapped into it by an increasing function. A completion in which `reward`
    finds a defect stays below both groups.

    Args:
        reward: Any function with TRL's reward signature.
        checklist: The reward whose judge and `team_criteria` apply.
        max_failure_rate: The fraction of recent judgments that may fail before a call raises `JudgmentError`.

    Raises:
        InputError: If `checklist` has no team criteria.

    Example:
        ```python
        team = ChecklistReward(judge, team_criteria=[{"criterion": "The response is rude.", "avoid": True}])
        reward = TeamCriteriaReward(FusionReward.from_pretrained(path), team)
        ```
    """

    def __init__(
        self, reward: RewardFunction, checklist: ChecklistReward, max_failure_rate: float = 0.2
    ) -> None:
        super().__init__(get_reward_name(reward), max_failure_rate)
        if not checklist.team_criteria:
            raise InputError("`checklist` has no team criteria. Pass `team_criteria` to its constructor.")
        self.reward = reward
        self.checklist = checklist

    def prepare(self, rows: Iterable[Row]) -> None:
        """Call `prepare` on the wrapped reward, if it is a `TrlReward`."""
        if isinstance(self.reward, TrlReward):
            self.reward.prepare(rows)

    def add_votes(self, votes: Source) -> None:
        """Add feedback to the wrapped reward, if it is a `TrlReward`."""
        if isinstance(self.reward, TrlReward):
            self.reward.add_votes(votes)

    def release(self) -> None:
        """Free the weights of the wrapped reward and of the judge until they are next needed."""
        if isinstance(self.reward, TrlReward):
            self.reward.release()
        self.checklist.release()

    @property
    def fingerprint(self) -> str | None:
        """A hash of the wrapped reward, the judge and the criteria, or None if that reward has none."""
        fingerprint = getattr(self.reward, "fingerprint", None)
        if not fingerprint:
            return None
        return compute_hash(fingerprint, self.checklist.judge.fingerprint, self.checklist.team_criteria)

    @property
    def checklist_reward(self) -> ChecklistReward | None:
        """The `ChecklistReward` that the wrapped reward is or contains, if any."""
        return find_checklist_reward(self.reward)

    def to_component(self, saver: RewardSaver) -> TeamComponent:
        """Add both rewards to `saver`, and return this reward's entry in `reward.json`."""
        return TeamComponent(
            name=self.__name__,
            max_failure_rate=self.max_failure_rate,
            checklist=saver.add_reward(self.checklist),
            reward=saver.add_reward(self.reward),
        )

    def _judge(
        self,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        include_details: bool,
        columns: dict[str, Any],
    ) -> list[Explanation]:
        # This reward logs under the wrapped reward's name, so that one must not log too.
        inner_columns = columns | {"log_metric": None} if isinstance(self.reward, TrlReward) else columns
        explanations = call_reward_function(
            self.reward, prompts, completions, include_details, **inner_columns
        )
        verdicts = self.checklist.judge_team_criteria(build_rows(prompts, completions, columns, ()))
        has_unit_range = getattr(self.reward, "has_unit_range", False)
        results = []
        for explanation, row_verdicts in zip(explanations, verdicts, strict=True):
            reward = explanation["reward"]
            if reward is not None and not has_unit_range:
                explanation = explanation | {"reward": (1 + reward / (1 + abs(reward))) / 2}
            results.append(
                scoring.apply_team_criteria(explanation, self.checklist.team_criteria, row_verdicts)
            )
        count_assessments(results, self.counters)
        return results


def apply_team_criteria(reward: RewardFunction, checklist: ChecklistReward) -> RewardFunction:
    """Return `reward` under the team criteria of `checklist`, unless it applies the same ones already."""
    applied_by = reward.checklist if isinstance(reward, TeamCriteriaReward) else reward
    is_applied = (
        isinstance(applied_by, ChecklistReward) and applied_by.team_criteria == checklist.team_criteria
    )
    if is_applied or not checklist.team_criteria:
        return reward
    return TeamCriteriaReward(reward, checklist, checklist.max_failure_rate)
