"""Best-of-N: sample N completions, score them in one batch, and select the highest reward."""

from collections.abc import Sequence
from statistics import mode

import numpy as np
from scipy.stats import hypergeom

from alignment.inference.protocol import CompletionSampler
from alignment.inference.results import (
    BestOfNResult,
    RewardCurvePoint,
    ScoredCompletion,
    Selection,
    build_scored_completion,
    build_task_row,
)
from alignment.run.counters import RunCounter
from alignment.scoring.scorer import Scorer, Task
from reward.chat import get_prompt_key
from reward.evaluation.intervals import bootstrap_mean
from reward.models.protocol import Generation


def run_best_of_n(
    tasks: Sequence[Task], sampler: CompletionSampler, scorer: Scorer, num_samples: int
) -> list[BestOfNResult]:
    """Return the JSON results of `select_best_of_n`, which describes the arguments."""
    return [selection.result for selection in select_best_of_n(tasks, sampler, scorer, num_samples)]


def select_best_of_n(
    tasks: Sequence[Task], sampler: CompletionSampler, scorer: Scorer, num_samples: int
) -> list[Selection[BestOfNResult]]:
    """Sample candidates for each task and select the one with the highest reward.

    Args:
        tasks: Tasks whose prompts are within the sampler's length limit.
        sampler: Samples the candidates.
        scorer: Scores the candidates.
        num_samples: Number of candidates per task.

    Returns:
        One selection per task. A candidate whose judgment failed is never selected, so `response` is None if
        all of a task's judgments failed.
    """
    prompts = [(task.query.prompt, task.profile) for task in tasks]
    generations_by_task = sampler.generate_completions(prompts, num_samples)

    task_completions: list[tuple[Task, Generation]] = []
    for task, generations in zip(tasks, generations_by_task, strict=True):
        task_completions.extend((task, generation) for generation in generations)
    explanations = iter(scorer.explain(task_completions))

    selections = []
    for task, generations in zip(tasks, generations_by_task, strict=True):
        candidates = [build_scored_completion(generation, next(explanations)) for generation in generations]
        ranked_candidates = rank_candidates(candidates)
        best = ranked_candidates[0] if ranked_candidates else None
        scorer.counters.add(RunCounter.PROMPTS_UNSCORED, int(best is None))
        result: BestOfNResult = {
            **build_task_row(task),
            "response": best["response"] if best else None,
            "reward": best["reward"] if best else None,
            "failure": None if best else mode(candidate["failure"] for candidate in candidates),
            "candidates": candidates,
        }
        selections.append(Selection(result, generations[candidates.index(best)] if best else None))
    return selections


def rank_candidates(candidates: Sequence[ScoredCompletion]) -> list[ScoredCompletion]:
    """Sort candidates by descending reward.

    Args:
        candidates: The candidates of one task.

    Returns:
        The candidates whose judgment succeeded. Ties stay in sampling order.
    """
    scored_candidates = [candidate for candidate in candidates if candidate["reward"] is not None]
    return sorted(scored_candidates, key=lambda candidate: candidate["reward"] or 0.0, reverse=True)


def compute_expected_best(rewards: Sequence[float], subset_size: int) -> float:
    """Compute the unbiased estimate of the best-of-N reward from a larger sample.

    Args:
        rewards: The rewards of one task's candidates.
        subset_size: N. It is capped at `len(rewards)`.

    Returns:
        The mean, over all subsets of `subset_size` rewards, of the subset's maximum.
    """
    reward_count = len(rewards)
    subset_size = min(subset_size, reward_count)
    # Element k is the probability that a random subset contains only the k lowest rewards.
    max_rank_cdf = hypergeom.pmf(subset_size, reward_count, np.arange(reward_count + 1), subset_size)
    return float(np.diff(max_rank_cdf) @ np.sort(rewards))


def compute_reward_curve(results: Sequence[BestOfNResult], num_samples: int) -> list[RewardCurvePoint]:
    """Estimate the reward of best-of-1 to best-of-`num_samples` from a single set of candidates.

    Args:
        results: The output of `run_best_of_n`. Failed judgments are excluded.
        num_samples: The largest N.

    Returns:
        One point per N, with a bootstrap confidence interval over prompts.
    """
    rewards_by_task = []
    prompt_keys = []
    for result in results:
        rewards = [item["reward"] for item in result["candidates"] if item["reward"] is not None]
        if rewards:
            rewards_by_task.append(rewards)
            prompt_keys.append(get_prompt_key(result["prompt"]))

    curve: list[RewardCurvePoint] = []
    for subset_size in range(1, num_samples + 1):
        expected_rewards = [compute_expected_best(rewards, subset_size) for rewards in rewards_by_task]
        curve.append({"n": subset_size, **bootstrap_mean(expected_rewards, prompt_keys)})
    return curve
