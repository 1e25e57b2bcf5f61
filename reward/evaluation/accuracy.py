"""Pairwise accuracy: how often a reward ranks the chosen response above the rejected one."""

from collections.abc import Sequence
from itertools import batched
from typing import TypedDict

import numpy as np

from reward.chat import get_prompt_key
from reward.contract import RewardFunction
from reward.data import Preference
from reward.data.records import PERSONALIZATION_COLUMNS
from reward.evaluation.intervals import Estimate, bootstrap_mean, bootstrap_two_way
from reward.functions import call_reward_function
from reward.fusion.rating_pairs import get_prompts

# The label of each history length bucket, and the largest number of votes in it.
HISTORY_LENGTH_BUCKETS = {"0": 0, "1-4": 4, "5-9": 9, "10-19": 19, "20+": np.inf}
PAIR_BATCH_SIZE = 2048
CHOSEN = 0
REJECTED = 1
TIE = 0.5


class SubsetAccuracy(Estimate):
    """The accuracy on a subset of the test pairs. `pairs` counts those of its pairs that did not fail."""

    pairs: int


class AccuracySummary(TypedDict):
    """One method's entry under `methods` in `results.json`.

    Attributes:
        accuracy: The accuracy over the pairs that did not fail. A tie counts as half.
        interval: The lower and upper bound of its 95% confidence interval.
        accuracy_ties_wrong: The accuracy when a tie counts as an error.
        accuracy_by_seed: The accuracy of each seed, or None unless the method has several.
        tie_rate: The fraction of pairs whose two rewards are equal.
        failure_rate: The fraction of pairs that lack a reward.
        shorter_won: The accuracy on the pairs whose chosen response is the shorter one.
        by_history_length: The accuracy in each non-empty bucket of `HISTORY_LENGTH_BUCKETS`.
    """

    accuracy: float | None
    interval: list[float | None]
    accuracy_ties_wrong: float | None
    accuracy_by_seed: list[float | None] | None
    tie_rate: float
    failure_rate: float
    shorter_won: SubsetAccuracy
    by_history_length: dict[str, SubsetAccuracy]


def score_pairs(
    reward: RewardFunction, pairs: Sequence[Preference], **columns: Sequence[object]
) -> np.ndarray:
    """Score both responses of each pair, calling `reward` as TRL's trainers do.

    Args:
        reward: A reward function with TRL's signature.
        pairs: The preference pairs.
        **columns: Dataset columns for `reward`, with one value per pair. `user_id`, `profile`, `history`
            and `checklist` default to the pairs' own.

    Returns:
        The rewards of the chosen and the rejected response, of shape [pairs, 2]. A failure is NaN.
    """
    columns = {"user_id": [pair.user_id for pair in pairs], **columns}
    for name in PERSONALIZATION_COLUMNS:
        if name not in columns and any(pair.columns.get(name) for pair in pairs):
            columns[name] = [pair.columns.get(name) for pair in pairs]
    rewards = np.full((len(pairs), 2), np.nan)
    for pair_indices in batched(range(len(pairs)), PAIR_BATCH_SIZE):
        positions = _order_responses(pair_indices)
        prompts = []
        completions = []
        for pair_index, side in positions:
            pair = pairs[pair_index]
            response = pair.chosen if side == CHOSEN else pair.rejected
            prompts.append(get_prompts(pair)[side])
            completions.append([{"role": "assistant", "content": response}])
        batch_columns = {}
        for name, column in columns.items():
            batch_columns[name] = [column[pair_index] for pair_index, _ in positions]

        explanations = call_reward_function(reward, prompts, completions, False, **batch_columns)
        for position, explanation in zip(positions, explanations, strict=True):
            if not explanation["failure"]:
                rewards[position] = explanation["reward"]
    return rewards


def _order_responses(pair_indices: Sequence[int]) -> list[tuple[int, int]]:
    """Return (pair index, side) for each response.

    The side that comes first alternates, so a reward with only a position bias is at chance.
    """
    positions = []
    for pair_index in pair_indices:
        sides = (CHOSEN, REJECTED) if pair_index % 2 == 0 else (REJECTED, CHOSEN)
        for side in sides:
            positions.append((pair_index, side))
    return positions


def compute_outcomes(rewards: np.ndarray) -> np.ndarray:
    """Compare the two rewards of each pair.

    Args:
        rewards: The rewards of the chosen and the rejected response, of shape [..., pairs, 2].

    Returns:
        An array of shape [..., pairs]: 1 if the chosen response has the higher reward, 0.5 for a tie, 0 if
        it has the lower reward, and NaN for a failure.
    """
    return (1 + np.sign(rewards[..., CHOSEN] - rewards[..., REJECTED])) / 2


class PairwiseAccuracy:
    """Accuracy statistics over a fixed set of test pairs.

    Confidence intervals resample users, or prompts if the pairs have no user IDs.

    Args:
        pairs: The test pairs.
        history_lengths: For each pair, the number of votes in its user's history.
        resample_prompts: Whether to resample both users and prompts, with the two-way bootstrap.
    """

    def __init__(
        self, pairs: Sequence[Preference], history_lengths: Sequence[int], resample_prompts: bool = False
    ) -> None:
        self._prompt_keys: np.ndarray | None = None
        if resample_prompts:
            self._prompt_keys = np.array([get_prompt_key(pair.prompt) for pair in pairs], dtype=object)
        self._groups = np.array([pair.user_id or get_prompt_key(pair.prompt) for pair in pairs], dtype=object)
        self._is_chosen_shorter = np.array([len(pair.chosen) < len(pair.rejected) for pair in pairs])
        self._bucket_indices = np.searchsorted(list(HISTORY_LENGTH_BUCKETS.values()), history_lengths)

    def estimate_mean(self, values: np.ndarray, mask: np.ndarray | None = None) -> Estimate:
        """Estimate the mean of a per-pair value, ignoring NaN.

        Args:
            values: One value per pair. For a paired comparison, the difference of two methods' outcomes.
            mask: Which pairs to include. By default, all of them.

        Returns:
            The mean and its confidence interval.
        """
        is_included = ~np.isnan(values)
        if mask is not None:
            is_included &= mask
        groups = list(self._groups[is_included])
        if self._prompt_keys is None:
            return bootstrap_mean(values[is_included], groups)
        return bootstrap_two_way(values[is_included], groups, list(self._prompt_keys[is_included]))

    def summarize_outcomes(self, outcomes: np.ndarray) -> AccuracySummary:
        """Compute one method's statistics.

        Args:
            outcomes: From `compute_outcomes`, of shape [pairs], or [seeds, pairs] for a trained method.

        Returns:
            The statistics, averaged over seeds.
        """
        outcomes_by_seed = np.atleast_2d(outcomes)
        mean_outcomes = outcomes_by_seed.mean(0)
        accuracy = self.estimate_mean(mean_outcomes)
        accuracy_ties_wrong = self.estimate_mean(np.floor(outcomes_by_seed).mean(0))

        accuracy_by_seed = None
        if len(outcomes_by_seed) > 1:
            accuracy_by_seed = [self.estimate_mean(row)["value"] for row in outcomes_by_seed]

        by_history_length = {}
        for bucket_index, label in enumerate(HISTORY_LENGTH_BUCKETS):
            is_in_bucket = self._bucket_indices == bucket_index
            if is_in_bucket.any():
                by_history_length[label] = self._estimate_subset(mean_outcomes, is_in_bucket)

        return {
            "accuracy": accuracy["value"],
            "interval": [accuracy["low"], accuracy["high"]],
            "accuracy_ties_wrong": accuracy_ties_wrong["value"],
            "accuracy_by_seed": accuracy_by_seed,
            "tie_rate": float((outcomes_by_seed == TIE).mean()),
            "failure_rate": float(np.isnan(mean_outcomes).mean()),
            "shorter_won": self._estimate_subset(mean_outcomes, self._is_chosen_shorter),
            "by_history_length": by_history_length,
        }

    def _estimate_subset(self, outcomes: np.ndarray, mask: np.ndarray) -> SubsetAccuracy:
        pair_count = int((mask & ~np.isnan(outcomes)).sum())
        return {"pairs": pair_count, **self.estimate_mean(outcomes, mask)}
