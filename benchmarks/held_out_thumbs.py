"""How well the checklist reward predicts the thumbs in a chat log, with and without the follow-up messages.

python -m benchmarks.held_out_thumbs --data simarena_chats.jsonl.gz

Users are cross-validated, so the population never has the tested user. A turn's checklist is written from the
user's other conversations and earlier turns, and never from the turn's own rating or follow-up.
"""

import argparse
from collections.abc import Sequence
from itertools import compress, product
from typing import Any

import numpy as np
from scipy.stats import bootstrap, mannwhitneyu

from alignment.report.tables import format_estimate
from benchmarks.personalization import NLI_JUDGE
from reward import ChecklistReward
from reward.data import Feedback, Rating, Statement, load_feedback
from reward.data.splits import create_folds
from reward.evaluation.accuracy import compute_outcomes
from reward.evaluation.intervals import BOOTSTRAP_SEED, RESAMPLE_COUNT, Estimate, bootstrap_mean
from reward.quality.floor import QualityFloor
from reward.storage.cache import ResultCache

WITH_FOLLOW_UPS = "with follow-ups"
WITHOUT_FOLLOW_UPS = "without follow-ups"


def score_ratings(
    feedback: Sequence[Feedback], flags: argparse.Namespace
) -> tuple[list[Rating], dict[str, np.ndarray]]:
    """Return the thumbs, and each method's reward for their responses."""
    other_feedback = [
        item for item in feedback if not (isinstance(item, Statement) and item.source == "follow_up")
    ]
    histories = {WITH_FOLLOW_UPS: feedback, WITHOUT_FOLLOW_UPS: other_feedback, "population": feedback}
    options: dict[str, Any] = {"max_criteria": 4, "cache": ResultCache(flags.cache), "cache_scores": True}
    floor = False if flags.no_quality_floor else QualityFloor()
    ratings: list[Rating] = []
    rewards: dict[str, list[float | None]] = {name: [] for name in histories}
    for fold in create_folds(feedback, flags.folds, "user"):
        tested = [item for item in compress(feedback, fold.target_mask) if isinstance(item, Rating)]
        population = list(compress(feedback, fold.train_mask))
        ratings += tested
        for name, history in histories.items():
            reward = ChecklistReward(
                flags.judge, history=history, population=population, quality_floor=floor, **options
            )
            rewards[name] += reward(
                prompts=[rating.prompt for rating in tested],
                completions=[rating.response for rating in tested],
                user_id=[None if name == "population" else rating.user_id for rating in tested],
            )
    rewards["length"] = [len(rating.response) for rating in ratings]
    return ratings, {name: np.array(values, dtype=float) for name, values in rewards.items()}


def list_user_pairs(ratings: Sequence[Rating]) -> np.ndarray:
    """Return the indices of every thumbs up and thumbs down of one user, of shape [pairs, 2]."""
    pairs = []
    for (up_index, up), (down_index, down) in product(enumerate(ratings), repeat=2):
        if up.user_id == down.user_id and up.polarity > 0 > down.polarity:
            pairs.append((up_index, down_index))
    return np.array(pairs)


def estimate_pooled_auc(ratings: Sequence[Rating], rewards: np.ndarray) -> Estimate:
    """Estimate the area under the ROC curve over all users' thumbs, by resampling users."""
    user_ids, user_indices = np.unique([rating.user_id or "" for rating in ratings], return_inverse=True)
    is_up = np.array([rating.polarity > 0 for rating in ratings])

    def compute_auc(sampled_users: np.ndarray) -> float:
        rows = np.concatenate([np.flatnonzero(user_indices == index) for index in sampled_users])
        up = rewards[rows[is_up[rows]]]
        down = rewards[rows[~is_up[rows]]]
        return mannwhitneyu(up, down, method="asymptotic").statistic / (len(up) * len(down))

    users = np.arange(len(user_ids))
    result = bootstrap(
        [users], compute_auc, n_resamples=RESAMPLE_COUNT, method="percentile", rng=BOOTSTRAP_SEED
    )
    return Estimate(
        value=compute_auc(users), low=result.confidence_interval.low, high=result.confidence_interval.high
    )


def main() -> None:
    """Print each method's accuracy within users and its pooled AUC, in percent, with 95% intervals."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--folds", type=int, default=5)
    parser.add_argument("--judge", default=NLI_JUDGE)
    parser.add_argument("--no_quality_floor", action="store_true", help="skip the slowest part of the reward")
    parser.add_argument("--cache", help="a directory for model outputs")
    flags = parser.parse_args()

    ratings, rewards = score_ratings(load_feedback(flags.data), flags)

    pairs = list_user_pairs(ratings)
    user_ids = [ratings[index].user_id for index in pairs[:, 0]]
    changed_count = (rewards[WITH_FOLLOW_UPS] != rewards[WITHOUT_FOLLOW_UPS]).sum()
    print(f"{len(ratings)} thumbs; {len(pairs)} pairs of {len(set(user_ids))} users")
    print(f"follow-ups change the reward of {changed_count} thumbs")
    outcomes = {name: compute_outcomes(values[pairs]) for name, values in rewards.items()}
    for name, values in rewards.items():
        accuracy = format_estimate(bootstrap_mean(outcomes[name], user_ids), ".1f", 100)
        auc = format_estimate(estimate_pooled_auc(ratings, values), ".1f", 100)
        print(f"{name}: accuracy within users {accuracy}; pooled AUC {auc}")
    difference = bootstrap_mean(outcomes[WITH_FOLLOW_UPS] - outcomes[WITHOUT_FOLLOW_UPS], user_ids)
    print(f"gain in accuracy from follow-ups: {format_estimate(difference, '+.1f', 100)}")


if __name__ == "__main__":
    main()
