"""`MixedReward`: a weighted sum of rewards, in which a component's failure is never counted as 0."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from reward.contract import RewardCounter, RewardFunction, Row, TrlReward
from reward.data import Feedback, load_feedback
from reward.data.history import sample_population
from reward.data.sources import Source
from reward.errors import InputError
from reward.explanation import Explanation
from reward.functions import call_reward_function, find_checklist_reward, get_reward_name
from reward.fusion.rating_pairs import build_pairs, get_prompts
from reward.hashing import compute_hash
from reward.saving.manifest import MixedComponent
from reward.saving.saver import RewardSaver

if TYPE_CHECKING:
    from reward.checklist.reward import ChecklistReward

CALIBRATION_SAMPLE_SIZE = 64


class MixedReward(TrlReward):
    """The sum of `weight * reward / scale` over the component rewards, or None if any of them fails.

    The scales are frozen at the first call: scales computed per batch would differ between ranks and steps.

    Args:
        rewards: The components: any functions with TRL's reward signature.
        weights: One weight per component. Defaults to equal weights that sum to 1.
        scales: One positive divisor per component, which `calibrate` can estimate. Defaults to 1, which suits
            rewards from 0 to 1, such as those of this library.
        max_failure_rate: The fraction of recent judgments that may fail before a call raises `JudgmentError`.
        name: The reward's name in the trainer's logs.

    Raises:
        InputError: If `rewards`, `weights` or `scales` is invalid.
    """

    def __init__(
        self,
        rewards: Sequence[RewardFunction],
        weights: Sequence[float] | None = None,
        scales: Sequence[float] | None = None,
        max_failure_rate: float = 0.2,
        name: str = "mixed",
    ) -> None:
        super().__init__(name, max_failure_rate)
        self.rewards = list(rewards)
        if not self.rewards or not all(map(callable, self.rewards)):
            type_names = ", ".join(type(reward).__name__ for reward in self.rewards)
            raise InputError(f"`rewards` must be a non-empty list of reward functions, got [{type_names}].")

        reward_count = len(self.rewards)
        self.weights = (1 / reward_count,) * reward_count if weights is None else tuple(weights)
        self.scales = (1.0,) * reward_count if scales is None else tuple(scales)
        if len(self.weights) != reward_count or not all(map(math.isfinite, self.weights)):
            raise InputError(
                f"`weights` must be {reward_count} finite numbers, one for each reward, got {self.weights}."
            )
        if len(self.scales) != reward_count or not all(0 < scale < math.inf for scale in self.scales):
            raise InputError(
                f"`scales` must be {reward_count} positive numbers, one for each reward, got {self.scales}."
            )
        self.names = _get_unique_names(self.rewards)

    def calibrate(self, prompts: Sequence[Any], completions: Sequence[Any], **columns: Any) -> MixedReward:
        """Set the scales so that every component has the within-prompt standard deviation of the first.

        Pass the same rows on every rank, with several completions per prompt.

        Args:
            prompts: One prompt per completion.
            completions: The completions.
            **columns: Dataset columns. Rows are grouped by prompt and `user_id`.

        Returns:
            This reward.

        Raises:
            InputError: If the reward has already been called, or no prompt has two scored completions.
        """
        scored_row_count = self.counters.get_total(RewardCounter.ROWS)
        if scored_row_count:
            raise InputError(
                f"`scales` is frozen, because this reward has already scored {scored_row_count} rows. "
                "Call `calibrate` before the first call."
            )
        component_rewards = []
        for explanations in self._call_components(prompts, completions, False, columns):
            component_rewards.append([explanation["reward"] for explanation in explanations])
        reward_matrix = np.array(component_rewards, dtype=float).T  # A reward of None becomes NaN.
        user_ids = columns.get("user_id") or [None] * len(prompts)
        group_keys = [
            compute_hash(prompt, user_id) for prompt, user_id in zip(prompts, user_ids, strict=True)
        ]

        stds = _compute_within_group_std(reward_matrix, group_keys)
        if stds.any():
            reference_std = stds[stds > 0][0]
            # A component with zero variance has no scale to estimate, so its scale is unchanged.
            self.scales = tuple(np.where(stds > 0, stds / reference_std, self.scales).tolist())
        return self

    def calibrate_on_feedback(self, feedback: Sequence[Feedback]) -> MixedReward:
        """Call `calibrate` on both responses of a fixed sample of the pairs in `feedback`."""
        prompts = []
        completions = []
        user_ids = []
        for pair in sample_population(build_pairs(feedback), CALIBRATION_SAMPLE_SIZE):
            for prompt, text in zip(get_prompts(pair), (pair.chosen, pair.rejected), strict=True):
                prompts.append(prompt)
                completions.append([{"role": "assistant", "content": text}])
                user_ids.append(pair.user_id)
        return self.calibrate(prompts, completions, user_id=user_ids)

    def prepare(self, rows: Iterable[Row]) -> None:
        """Call `prepare` on each component that is a `TrlReward`.

        Args:
            rows: The dataset's rows.
        """
        rows = list(rows)
        for reward in self._get_trl_rewards():
            reward.prepare(rows)

    def add_votes(self, votes: Source) -> None:
        """Add new preferences to each component that is a `TrlReward`.

        Args:
            votes: Any source that `load_feedback` accepts.
        """
        feedback = load_feedback(votes)
        for reward in self._get_trl_rewards():
            reward.add_votes(feedback)

    def release(self) -> None:
        """Free the components' weights until they are next needed."""
        for reward in self._get_trl_rewards():
            reward.release()

    @property
    def fingerprint(self) -> str | None:
        """A hash of the components, weights and scales, or None if a component has no fingerprint."""
        fingerprints = [getattr(reward, "fingerprint", None) for reward in self.rewards]
        if not all(fingerprints):
            return None
        return compute_hash(fingerprints, self.weights, self.scales)

    @property
    def checklist_reward(self) -> ChecklistReward | None:
        """The first `ChecklistReward` that a component is or contains, if any."""
        for reward in self.rewards:
            checklist_reward = find_checklist_reward(reward)
            if checklist_reward is not None:
                return checklist_reward
        return None

    def to_component(self, saver: RewardSaver) -> MixedComponent:
        """Add the components to `saver`, and return this reward's entry in `reward.json`."""
        return MixedComponent(
            name=self.__name__,
            max_failure_rate=self.max_failure_rate,
            rewards=[saver.add_reward(reward) for reward in self.rewards],
            weights=list(self.weights),
            scales=list(self.scales),
        )

    def _judge(
        self,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        include_details: bool,
        columns: dict[str, Any],
    ) -> list[Explanation]:
        explanations_by_component = self._call_components(prompts, completions, include_details, columns)
        mixed_explanations = []
        for row_explanations in zip(*explanations_by_component, strict=True):
            components = dict(zip(self.names, row_explanations, strict=True))
            mixed_explanations.append(self._mix_explanations(components))
        return mixed_explanations

    def _get_trl_rewards(self) -> list[TrlReward]:
        return [reward for reward in self.rewards if isinstance(reward, TrlReward)]

    def _call_components(
        self,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        include_details: bool,
        columns: dict[str, Any],
    ) -> list[list[Explanation]]:
        return [
            call_reward_function(reward, prompts, completions, include_details, **columns)
            for reward in self.rewards
        ]

    def _mix_explanations(self, components: dict[str, Explanation]) -> Explanation:
        truncated_fields = []
        for component in components.values():
            truncated_fields.extend(component["cuts"])
        truncated_fields = list(dict.fromkeys(truncated_fields))

        for name, component in components.items():
            if component["failure"]:
                failure = f"{name}: {component['failure']}"
                return {"reward": None, "failure": failure, "cuts": truncated_fields, "parts": components}

        terms = []
        for weight, component, scale in zip(self.weights, components.values(), self.scales, strict=True):
            component_reward = cast(float, component["reward"])  # Only a failed judgment has no reward.
            terms.append(weight * component_reward / scale)
        explanation: Explanation = {
            "reward": sum(terms),
            "failure": None,
            "cuts": truncated_fields,
            "parts": components,
        }
        defects = [component["defect"] for component in components.values() if "defect" in component]
        if defects:
            explanation["defect"] = next(filter(None, defects), None)
        return explanation


def _get_unique_names(rewards: Sequence[RewardFunction]) -> list[str]:
    """Return the rewards' names, with the 1-based position appended to each name that is repeated."""
    names = [get_reward_name(reward) for reward in rewards]
    unique_names = []
    for position, name in enumerate(names, start=1):
        unique_names.append(name if names.count(name) == 1 else f"{name}_{position}")
    return unique_names


def _compute_within_group_std(reward_matrix: np.ndarray, group_keys: Sequence[str]) -> np.ndarray:
    """Return, for each column, the square root of the mean sample variance within a group of rows."""
    rows_by_group: dict[str, list[np.ndarray]] = defaultdict(list)
    for group_key, row in zip(group_keys, reward_matrix, strict=True):
        if np.isfinite(row).all():
            rows_by_group[group_key].append(row)
    variances = [np.var(rows, axis=0, ddof=1) for rows in rows_by_group.values() if len(rows) > 1]
    if not variances:
        raise InputError(
            f"`calibrate` needs a prompt with two completions that every reward scores, got none in "
            f"{len(group_keys)} rows. Pass several `completions` per prompt."
        )
    return np.sqrt(np.mean(variances, axis=0))
