"""Accuracy of the checklist reward on datasets with a personal signal, with the `cpu` preset's defaults.

python -m benchmarks.personalization stated --data prefeval.jsonl.gz
python -m benchmarks.personalization sampled_checklists --data prefeval.jsonl.gz --writer MODEL
python -m benchmarks.personalization earlier_choice --data prefeval.jsonl.gz --history history.jsonl.gz
python -m benchmarks.personalization few_votes --data dsp.jsonl.gz
python -m benchmarks.personalization own_history --data polis.jsonl.gz

The test part is the first users (or prompts) in hash order, and the validation part is the last.
"""

import argparse
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from alignment.report.tables import format_estimate
from reward import ChecklistReward
from reward.chat import get_prompt_key
from reward.data import Preference, Rating, Statement, load_feedback, load_preferences
from reward.evaluation.accuracy import compute_outcomes, score_pairs
from reward.evaluation.intervals import Estimate, bootstrap_mean
from reward.hashing import compute_hash
from reward.quality.floor import QualityFloor
from reward.storage.cache import ResultCache

NLI_JUDGE = "MoritzLaurer/deberta-v3-base-zeroshot-v2.0"
HISTORY_DRAW_COUNT = 8
SAMPLED_CHECKLIST_COUNT = 3


@dataclass(frozen=True)
class Experiment:
    """The parsed flags, the dataset's pairs, and a cache that all rewards share."""

    flags: argparse.Namespace
    pairs: Sequence[Preference]
    cache: ResultCache

    def create_reward(self, **options: Any) -> ChecklistReward:
        """Return a reward with the preset's settings."""
        return ChecklistReward(
            self.flags.judge,
            max_criteria=4,
            cache=self.cache,
            cache_scores=True,
            **options,
        )

    def select_keys[Key](self, keys: Sequence[Key], count: int) -> list[Key]:
        """Return `count` distinct keys from the part that is measured."""
        ordered = sorted(set(keys), key=compute_hash)
        return ordered[:count] if self.flags.part == "test" else ordered[-count:]

    def select_user_pairs(self) -> list[Preference]:
        """Return the pairs of the users who are measured."""
        user_ids = set(self.select_keys([pair.user_id for pair in self.pairs], self.flags.size))
        return [pair for pair in self.pairs if pair.user_id in user_ids]

    def list_profiles(self, pairs: Sequence[Preference]) -> list[str]:
        """Return the stated profile of each pair's user."""
        feedback = load_feedback(self.flags.data)
        profile_by_user = {
            record.user_id: record.text for record in feedback if isinstance(record, Statement)
        }
        return [profile_by_user[pair.user_id] for pair in pairs]


def compute_item_accuracy(pairs: Sequence[Preference], rewards: np.ndarray) -> Estimate:
    """Return the share of users all of whose pairs are ranked correctly. A tie or a failure is wrong."""
    is_correct: dict[str | None, bool] = {}
    for pair, outcome in zip(pairs, compute_outcomes(rewards), strict=True):
        is_correct[pair.user_id] = is_correct.get(pair.user_id, True) and outcome == 1
    return bootstrap_mean(list(is_correct.values()), list(is_correct))


def measure_stated(experiment: Experiment) -> dict[str, Estimate]:
    """4-way accuracy given the `profile` column, and with only that sentence, as the criterion."""
    pairs = experiment.select_user_pairs()
    profiles = experiment.list_profiles(pairs)
    reward = experiment.create_reward()
    from_profile = score_pairs(reward, pairs, profile=profiles)
    from_sentence = score_pairs(reward, pairs, checklist=[[text] for text in profiles])
    return {
        "profile": compute_item_accuracy(pairs, from_profile),
        "the sentence as the criterion": compute_item_accuracy(pairs, from_sentence),
    }


def measure_sampled_checklists(experiment: Experiment) -> dict[str, Estimate]:
    """Pairwise accuracy when `--writer` writes one checklist from the `profile` column, or several."""
    pairs = experiment.select_user_pairs()
    user_ids = [pair.user_id for pair in pairs]
    profiles = experiment.list_profiles(pairs)
    outcomes = {}
    for count in (1, SAMPLED_CHECKLIST_COUNT):
        reward = experiment.create_reward(
            writer=experiment.flags.writer, num_checklists=count, open_criteria=False, quality_floor=False
        )
        outcomes[count] = compute_outcomes(score_pairs(reward, pairs, profile=profiles))
        reward.release()
    estimates = {
        f"num_checklists={count}": bootstrap_mean(values, user_ids) for count, values in outcomes.items()
    }
    estimates["difference"] = bootstrap_mean(outcomes[SAMPLED_CHECKLIST_COUNT] - outcomes[1], user_ids)
    return estimates


def measure_earlier_choice(experiment: Experiment) -> dict[str, Estimate]:
    """4-way accuracy from one earlier choice per user. Its prompt is prefixed, as it often recurs."""
    history = []
    for vote in load_preferences(experiment.flags.history):
        earlier_prompt = [{"role": "user", "content": f"Earlier: {vote.prompt[-1]['content']}"}]
        history.append(replace(vote, prompt=earlier_prompt))
    pairs = experiment.select_user_pairs()
    rewards = score_pairs(experiment.create_reward(history=history), pairs)
    return {"one earlier choice": compute_item_accuracy(pairs, rewards)}


def convert_to_thumbs(votes: Sequence[Preference]) -> list[Rating]:
    """Keep one response of each vote, with a thumb: up for every other prompt, and down for the rest."""
    prompt_keys = list(dict.fromkeys(get_prompt_key(vote.prompt) for vote in votes))
    ratings = []
    for vote in votes:
        is_up = prompt_keys.index(get_prompt_key(vote.prompt)) % 2 == 0
        ratings.append(
            Rating(vote.user_id, vote.prompt, vote.chosen if is_up else vote.rejected, float(is_up))
        )
    return ratings


def measure_few_votes(experiment: Experiment) -> dict[str, Estimate]:
    """Pairwise accuracy on unseen prompts, from `--votes` pairs or thumbs per user, over several draws."""
    vote_count = experiment.flags.votes
    prompt_keys = [get_prompt_key(pair.prompt) for pair in experiment.pairs]
    keys = experiment.select_keys(prompt_keys, experiment.flags.size + 64)
    history_keys, test_keys = keys[:64], keys[64:]
    pairs_by_key: dict[str | None, dict[str | None, list[Preference]]] = {}
    for pair, key in zip(experiment.pairs, prompt_keys, strict=True):
        pairs_by_key.setdefault(key, {}).setdefault(pair.user_id, []).append(pair)
    test_pairs = [pair for key in test_keys for pairs in pairs_by_key[key].values() for pair in pairs]

    generator = random.Random(0)
    floor = QualityFloor()  # one for all draws, which score the same responses
    outcomes: dict[str, list[np.ndarray]] = {"pairs": [], "thumbs": []}
    for _ in range(HISTORY_DRAW_COUNT):
        history: list[Preference] = []
        for key in generator.sample(history_keys, vote_count):
            history += [generator.choice(pairs) for pairs in pairs_by_key[key].values()]
        for kind, feedback in (("pairs", history), ("thumbs", convert_to_thumbs(history))):
            rewards = score_pairs(experiment.create_reward(history=feedback, quality_floor=floor), test_pairs)
            outcomes[kind].append(compute_outcomes(rewards))
    test_prompts = [get_prompt_key(pair.prompt) for pair in test_pairs]
    return {
        f"{vote_count} {kind}": bootstrap_mean(np.mean(draws, 0), test_prompts)
        for kind, draws in outcomes.items()
    }


def measure_own_history(experiment: Experiment) -> dict[str, Estimate]:
    """Pairwise accuracy from a user's votes on other prompts, against that from other users' votes."""
    pairs = experiment.select_user_pairs()
    user_ids = [pair.user_id for pair in pairs]
    measured_users = set(user_ids)
    population = [pair for pair in experiment.pairs if pair.user_id not in measured_users]
    reward = experiment.create_reward(
        history=pairs, population=population, history_folds=16, population_size=256
    )
    personal = compute_outcomes(score_pairs(reward, pairs))
    general = compute_outcomes(score_pairs(reward, pairs, user_id=[None] * len(pairs)))
    return {
        "own history": bootstrap_mean(personal, user_ids),
        "population": bootstrap_mean(general, user_ids),
        "difference": bootstrap_mean(personal - general, user_ids),
    }


MEASURES: dict[str, Callable[[Experiment], dict[str, Estimate]]] = {
    "stated": measure_stated,
    "sampled_checklists": measure_sampled_checklists,
    "earlier_choice": measure_earlier_choice,
    "few_votes": measure_few_votes,
    "own_history": measure_own_history,
}


def main() -> None:
    """Print one measure, in percent, with its 95% interval."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=MEASURES)
    parser.add_argument("--data", required=True)
    parser.add_argument("--history", help="the earlier choices, for earlier_choice")
    parser.add_argument("--part", choices=("test", "validation"), default="test")
    parser.add_argument("--size", type=int, default=100, help="the number of users or prompts to measure on")
    parser.add_argument("--votes", type=int, default=8, help="the votes per user, for few_votes")
    parser.add_argument("--judge", default=NLI_JUDGE)
    parser.add_argument("--writer", help="a language model, for sampled_checklists")
    parser.add_argument("--cache", help="a directory for model outputs")
    flags = parser.parse_args()
    experiment = Experiment(flags, load_preferences(flags.data), ResultCache(flags.cache))
    for name, estimate in MEASURES[flags.measure](experiment).items():
        print(f"{name}: {format_estimate(estimate, '.1f', 100)}")


if __name__ == "__main__":
    main()
