"""The operations of each stage of a command, in the order of `alignment/commands/`."""

from collections import defaultdict
from dataclasses import dataclass, replace
from math import ceil
from typing import Any

from transformers import TrainingArguments

from alignment.config.arguments import HeldOutArguments, PairArguments
from alignment.estimate.operations import Operation
from alignment.estimate.policy_work import ADAPTER_COMPUTE_FACTOR, PolicyWork
from alignment.estimate.reward_work import RewardWork, ScoringLoad
from alignment.run.usage import Stage

# The assumed fraction of tasks whose samples differ by `min_margin`, and of drafts that are rewritten again.
PAIR_FRACTION = 0.85
REWRITTEN_FRACTION = 0.8
# The held-out conditions: the initial policy, and the trained one with its own and with a swapped profile.
TRAINED_CONDITION_COUNT = 2


@dataclass(frozen=True)
class QueryCounts:
    """The number of pairs of a user and a prompt.

    Attributes:
        train: Those to train on, or to answer.
        held_out: Those to evaluate on.
        history_fraction: The fraction of the feedback that profiles are written from.
    """

    train: float
    held_out: float = 0
    history_fraction: float = 1


class StagePlanner:
    """Lists the operations of a command.

    Args:
        policy: The policy's work.
        reward: The reward's work.
        queries: The size of the splits.
        device_count: The number of ranks.

    Attributes:
        operations: The operations that the `add_*` methods have added, by stage.
        scoring_count: How often sampling and scoring alternate. Each time, both load their models.
    """

    def __init__(
        self, policy: PolicyWork, reward: RewardWork, queries: QueryCounts, device_count: int
    ) -> None:
        self.operations: dict[Stage, list[Operation]] = defaultdict(list)
        self.scoring_count = 0
        self._policy = policy
        self._reward = reward
        self._queries = queries
        self._device_count = device_count
        self._task_count = queries.train
        self._group_size = 1.0

    def add_command(self, command: str, options: Any) -> None:
        """Add every stage of `command`, whose argument groups are in `options`."""
        if command == "dpo":
            self._add_checklists(options.pairs.contrast_users)
            for _ in range(options.rounds.rounds):
                self._add_dpo_round(options)
            self._add_evaluation(options.held_out, options.model.use_peft)
        elif command == "grpo":
            self._add_checklists(options.online.contrast_users)
            self._add_online_training(options)
            self._add_evaluation(options.held_out, options.model.use_peft)
        elif command == "label":
            self._add_checklists(options.pairs.contrast_users)
            self._add_pairs(options.pairs)
        elif command == "best-of-n":
            self._add_checklists(contrast_users=0)
            self._add_scored_samples(options.sampling.num_samples)
        else:
            self._add_checklists(contrast_users=0)
            self._add_refinement(options.refinement.rewrites, options.refinement.feedback)

    def _add_checklists(self, contrast_users: int) -> None:
        tasks_per_query, self._group_size = self._policy.data.compute_contrast_groups(contrast_users)
        self._task_count = self._queries.train * tasks_per_query
        profile_stage = Stage.REWARD_SELECTION if self._reward.validation_pair_count else Stage.CHECKLISTS
        self.operations[profile_stage] += self._reward.list_profile_operations()
        self.operations[Stage.REWARD_SELECTION] += self._reward.list_selection_operations()
        self.operations[Stage.CHECKLISTS] += self._reward.list_checklist_operations(self._task_count)

    def _add_pairs(self, args: PairArguments) -> list[tuple[float, float]]:
        """Add the work of each source of pairs. Return its number of pairs, and their completions' length."""
        pairs = []
        if "samples" in args.pair_sources:
            guided_count = round(args.num_samples * args.guided_share)
            length = self._add_scored_samples(args.num_samples, guided_count, self._group_size)
            pairs.append((PAIR_FRACTION * self._task_count, length))
        if "refined" in args.pair_sources:
            self._add_refinement(args.rewrites, args.feedback)
            pairs.append((self._task_count / 2, self._policy.completion_tokens))
        if "votes" in args.pair_sources:
            data = self._policy.data
            length = data.compute_response_tokens(args.max_prompt_tokens)
            pairs.append((data.pair_count * self._queries.history_fraction, length))
        return pairs

    def _add_scored_samples(
        self, count: int, guided_count: int = 0, users_per_completion: float = 1
    ) -> float:
        """Add `count` samples for each task, and their scoring. Return their mean length."""
        self.scoring_count += 1
        example_count = self._count_examples()
        guided_count = guided_count if example_count else 0
        self.operations[Stage.SAMPLING] += self._policy.list_sampling_operations(
            self._task_count, count - guided_count, guided_count, example_count
        )
        length = self._policy.compute_mixed_length(guided_count / count)
        load = ScoringLoad(self._task_count, self._task_count * count, length, users_per_completion)
        self.operations[Stage.SCORING] += self._reward.list_scoring_operations(load)
        return length

    def _add_refinement(self, rewrites: int, feedback: str) -> None:
        self._add_scored_samples(1)
        for round_number in range(1, 2 if feedback == "paper" else rewrites + 1):
            self.scoring_count += 1
            draft_count = self._task_count * (1 if feedback == "paper" else REWRITTEN_FRACTION**round_number)
            self.operations[Stage.SAMPLING] += self._policy.list_rewrite_operations(draft_count)
            load = ScoringLoad(draft_count, draft_count, self._policy.completion_tokens)
            self.operations[Stage.SCORING] += self._reward.list_scoring_operations(load)

    def _add_dpo_round(self, options: Any) -> None:
        pairs = self._add_pairs(options.pairs)
        pair_count = sum(count for count, _ in pairs)
        if pair_count:
            length = sum(count * length for count, length in pairs) / pair_count
            row_count = self._count_training_rows(pair_count, options.training)
            self.operations[Stage.TRAINING] += self._policy.list_dpo_operations(
                row_count, length, options.training, options.model
            )

    def _add_online_training(self, options: Any) -> None:
        args = options.training
        guided_count = min(
            round(options.online.guided_share * args.num_generations), args.num_generations - 1
        )
        if guided_count:
            samples_per_task = ceil(guided_count / self._group_size)
            self.operations[Stage.SAMPLING] += self._policy.list_sampling_operations(
                self._task_count, 0, samples_per_task, self._count_examples()
            )
        # A generation is always whole, and an epoch drops an incomplete one.
        generation_size = args.per_device_train_batch_size * args.steps_per_generation * self._device_count
        epoch_size = max(1, self._task_count * args.num_generations // generation_size) * generation_size
        row_count = self._count_training_rows(epoch_size * args.num_iterations, args)
        completion_count = ceil(row_count / args.num_iterations / generation_size) * generation_size

        guided_fraction = guided_count / args.num_generations
        length = self._policy.compute_mixed_length(guided_fraction)
        load = ScoringLoad(completion_count / args.num_generations, completion_count, length)
        self.operations[Stage.TRAINING] += self._reward.list_scoring_operations(load)
        self.operations[Stage.TRAINING] += self._policy.list_online_operations(
            completion_count, guided_fraction, args, options.model
        )

    def _add_evaluation(self, args: HeldOutArguments, use_peft: bool) -> None:
        query_count = self._queries.held_out
        trained_count = TRAINED_CONDITION_COUNT * query_count
        operations = self._reward.list_checklist_operations(trained_count)
        operations += self._policy.list_sampling_operations(query_count, args.eval_samples)
        # Training moves the policy toward the users' responses.
        trained_tokens = round(self._policy.compute_mixed_length(0.5))
        trained_policy = replace(self._policy, assumed_completion_tokens=trained_tokens)
        factor = ADAPTER_COMPUTE_FACTOR if use_peft else 1
        for operation in trained_policy.list_sampling_operations(trained_count, args.eval_samples):
            operations.append(replace(operation, compute_factor=factor))
        length = (self._policy.completion_tokens + TRAINED_CONDITION_COUNT * trained_tokens) / 3
        load = ScoringLoad(query_count, (query_count + trained_count) * args.eval_samples, length)
        self.operations[Stage.EVALUATION] += operations + self._reward.list_scoring_operations(load)

    def _count_examples(self) -> float:
        """Return a user's prompts with a liked response. A user's own prompt excludes its fold."""
        data = self._policy.data
        own_fraction = min(
            1, data.voted_query_count * self._queries.history_fraction / max(1, self._task_count)
        )
        visible_fraction = self._queries.history_fraction * (
            1 - own_fraction / self._reward.args.history_folds
        )
        return data.voted_query_count / data.user_count * visible_fraction

    def _count_training_rows(self, epoch_size: float, args: TrainingArguments) -> float:
        """Return the rows of all optimizer steps."""
        if args.max_steps <= 0:
            return epoch_size * args.num_train_epochs
        step_size = args.per_device_train_batch_size * args.gradient_accumulation_steps * self._device_count
        return args.max_steps * min(step_size, epoch_size)
