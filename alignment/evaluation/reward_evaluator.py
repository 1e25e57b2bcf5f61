"""Runs the methods of `eval-reward` on one train/test split."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from alignment.config.arguments import AutoArguments, ChecklistArguments, FusionArguments
from alignment.data.splits import EvaluationSplit, require_pairs, split_train_test
from alignment.evaluation.fold_rewards import ChecklistRewardFactory, build_compared_rewards
from alignment.evaluation.reward_arguments import EvaluationArguments
from alignment.evaluation.reward_diagnostics import measure_diagnostics, search_weight_grid
from alignment.evaluation.reward_results import FoldResult, RewardDiagnostics, WeightGridResult
from alignment.report.console import print_text
from alignment.run.counters import RunCounter
from alignment.run.resources import RunResources
from alignment.scoring.auto import select_reward
from alignment.scoring.factory import apply_team_criteria
from alignment.scoring.fusion_factory import FusionFactory
from reward import ChecklistReward, FusionReward
from reward.contract import RewardFunction
from reward.data import Feedback, Preference
from reward.evaluation import ablations
from reward.evaluation.accuracy import score_pairs
from reward.evaluation.checklist_methods import CHECKLIST_METHODS, ChecklistBaselines
from reward.evaluation.fusion_methods import FusionMethods, RewardsByMethod
from reward.evaluation.selection import SelectionSummary
from reward.fusion.dataset import FeatureDataset
from reward.fusion.rating_pairs import build_pairs
from reward.hashing import compute_hash
from reward.models.memory import ModelMemoryManager

type ScoringStep = Callable[[], np.ndarray]  # returns rewards of shape [pairs, 2]


class FoldEvaluator:
    """Scores the test pairs of one split with every requested method.

    The constructor validates the models but loads no weights, so every fold can be checked before any runs.

    Args:
        split: The training and test votes.
        history: All votes, from which each test user's history is taken.
        checklist_args: The checklist flags.
        auto_args: The flags of the `auto` method.
        fusion_args: The fusion flags.
        args: The evaluation flags.
        seed: The seed of the `shuffled_labels` ablation.
        resources: The run's cache, counters and model memory.

    Attributes:
        baselines: The configured reward and the test pairs.
        compared_rewards: The additional rewards that the flags name.

    Raises:
        InputError: If a model or a reward that the flags name is invalid.
    """

    def __init__(
        self,
        split: EvaluationSplit,
        history: Sequence[Feedback],
        checklist_args: ChecklistArguments,
        auto_args: AutoArguments,
        fusion_args: FusionArguments,
        args: EvaluationArguments,
        seed: int,
        resources: RunResources,
    ) -> None:
        self._split = split
        self._auto_args = auto_args
        self._fusion_args = fusion_args
        self._args = args
        self._seed = seed
        self._resources = resources
        self._reward_factory = ChecklistRewardFactory(checklist_args, history, split.train, resources.cache)
        self._reward = self._reward_factory.build_reward()
        self.baselines = ChecklistBaselines(self._reward, split.test)
        self._fusion_factory = FusionFactory(fusion_args, resources) if args.fusion_steps else None
        self.compared_rewards = build_compared_rewards(args, self._reward_factory, self._reward)
        self._weight_grid: WeightGridResult | None = None
        self._selection: SelectionSummary | None = None

    def evaluate_methods(self) -> FoldResult:
        """Run the methods, then release the models.

        Returns:
            Each method's rewards for the test pairs, and what was selected on the training votes.
        """
        rewards: RewardsByMethod = {}
        for name, score_test_pairs in self._plan_scoring_steps().items():
            self._start_step(name)
            rewards[name] = score_test_pairs()
        if self._fusion_factory is not None:
            rewards |= self._run_fusion_steps(self._fusion_factory)

        self._resources.memory.release_all()
        self._resources.counters.merge(self._reward.counters)

        history_lengths = []
        for index in self.baselines.side_indices[:, 0]:
            window = self.baselines.user_contexts[index].votes
            history_lengths.append(len(window.items) + len(window.ratings))
        return FoldResult(self._split, rewards, history_lengths, self._weight_grid, self._selection)

    def _start_step(self, name: str) -> None:
        print_text(f"Measuring {name}")
        self._resources.memory.activate(self._reward)

    def _plan_scoring_steps(self) -> dict[str, ScoringStep]:
        """Return every step that does not use `--experts`, by its label in the results."""
        steps: dict[str, ScoringStep] = {}
        for name in self._args.methods:
            if name in CHECKLIST_METHODS:
                steps[name] = partial(CHECKLIST_METHODS[name], self.baselines)
            elif name == "auto":
                steps[name] = self._score_with_auto_reward

        ablation_steps: dict[str, ScoringStep] = {
            "static_checklist": partial(ablations.score_static_checklists, self.baselines),
            "equal_weights": partial(ablations.score_equal_weights, self.baselines),
            "shuffled_labels": partial(ablations.score_shuffled_labels, self.baselines, self._seed),
            "weight_grid": self._score_with_best_weights,
        }
        for name, step in ablation_steps.items():
            if name in self._args.ablations:
                steps[name] = step

        for name, reward in self.compared_rewards.named.items():
            steps[name] = partial(self._score_with_reward, reward)
        for name, reward in self.compared_rewards.by_writer.items():
            steps[f"writer {name}"] = partial(self._score_with_reward, reward)
        for name, reward in self.compared_rewards.by_judge.items():
            steps[f"judge {name}"] = partial(self._rejudge_checklists, reward)
        for name, reward in self.compared_rewards.by_one_call_judge.items():
            steps[f"one call of {name}"] = partial(self._rejudge_checklists, reward)
        return steps

    def _score_with_reward(self, reward: RewardFunction) -> np.ndarray:
        """Score with another reward, which replaces the configured one in memory."""
        self._resources.memory.activate(reward)
        if isinstance(reward, ChecklistReward):
            return ChecklistBaselines(reward, self._split.test).score_pcheck()
        return score_pairs(reward, self._split.test)

    def _score_with_auto_reward(self) -> np.ndarray:
        """Fit and select on the training votes alone, then score with the test users' history."""
        training_reward = replace(self._reward_factory, history=self._split.train).build_reward()
        selection = select_reward(self._auto_args, training_reward, self._resources)
        self._selection = selection.summary
        reward = selection.build_reward(self._auto_args, self._reward)
        if isinstance(reward, FusionReward):  # Stored features make the step resumable.
            resources = self._resources
            FeatureDataset.from_preferences(
                self._split.test, reward.experts, [reward.readout], resources.cache, resources.memory
            )
        return self._score_with_reward(apply_team_criteria(reward, self._reward))

    def _rejudge_checklists(self, reward: ChecklistReward) -> np.ndarray:
        """Score the configured reward's checklists with the judge of `reward`."""
        checklists = self.baselines.checklists  # written while the configured reward is still active
        self._resources.memory.activate(reward)
        return self.baselines.score_checklists(checklists, reward)

    def _score_with_best_weights(self) -> np.ndarray:
        """Select the label weights on validation users, record the search, and score with those weights."""
        validation_split = split_train_test(self._split.train, self._args.validation_users)
        population, _, validation_pairs = EvaluationSplit.from_feedback(validation_split)
        validation_reward = self._reward_factory.build_with_population(population)
        validation = ChecklistBaselines(validation_reward, validation_pairs)
        weight_grid = search_weight_grid(validation, self.baselines, self._resources.memory)
        self._weight_grid = weight_grid
        return ablations.score_with_weights(self.baselines, weight_grid["chosen"])

    def _run_fusion_steps(self, factory: FusionFactory) -> RewardsByMethod:
        rewards: RewardsByMethod = {}
        fusion_methods = None
        for name in self._args.fusion_steps:
            self._start_step(name)
            if fusion_methods is None:  # feature extraction is part of the first step
                fusion_methods = self._build_fusion_methods(factory)
            rewards |= fusion_methods.evaluate(name)
        return rewards

    def _build_fusion_methods(self, factory: FusionFactory) -> FusionMethods:
        """Extract the experts' features for the training votes and for all votes of the test users."""
        uses_checklist = "personal_cspf" in self._args.methods and self._fusion_args.personal == "checklist"
        checklist_reward = self._reward if uses_checklist else None
        train_pairs = build_pairs(self._split.train)
        require_pairs(train_pairs, "training")
        train_dataset = factory.build_dataset(train_pairs, checklist_reward)

        # Every vote of a test user is history, but only the test pairs are scored.
        pair_by_hash: dict[str, Preference] = {}
        for pair in (*build_pairs(self._split.test_history), *self._split.test):
            pair_by_hash.setdefault(compute_hash(pair), pair)
        index_by_hash = {pair_hash: index for index, pair_hash in enumerate(pair_by_hash)}
        target_indices = np.array([index_by_hash[compute_hash(pair)] for pair in self._split.test])
        test_dataset = factory.build_dataset(list(pair_by_hash.values()), checklist_reward)
        test_dataset = replace(test_dataset, target_indices=target_indices)

        resources = self._resources
        for name, features in test_dataset.features.items():
            resources.counters.add(
                RunCounter.TEST_EXPERT_INPUTS_TRUNCATED, features.truncated_count, detail=name
            )
        lora_expert = (
            factory.create_expert(self._args.lora_expert) if self._args.lora_expert else factory.experts[0]
        )
        return FusionMethods(
            train_dataset, test_dataset, factory.search_space, lora_expert, resources.cache, resources.memory
        )


def measure_pooled_diagnostics(
    evaluators: Sequence[FoldEvaluator], args: EvaluationArguments, memory: ModelMemoryManager
) -> RewardDiagnostics:
    """Measure the diagnostics that `args` requests, on the test pairs of all folds together.

    Args:
        evaluators: The folds.
        args: The evaluation flags.
        memory: Keeps one reward in memory at a time.

    Returns:
        The requested measurements.
    """
    one_call_rewards = evaluators[0].compared_rewards.by_one_call_judge
    if not (args.checks_reward_hacking or "query_variation" in args.ablations or one_call_rewards):
        return {}
    for evaluator in evaluators:
        memory.activate(evaluator.baselines.reward)
        _ = evaluator.baselines.checklists  # written while their own reward is active
    baselines = ChecklistBaselines.concatenate([evaluator.baselines for evaluator in evaluators])
    with memory:
        return measure_diagnostics(args, baselines, one_call_rewards, memory)
