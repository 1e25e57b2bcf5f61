"""The forward and backward passes of the policy: sampling, and TRL's trainers."""

from dataclasses import dataclass, replace
from math import ceil, expm1

from transformers import TrainingArguments
from trl import DPOConfig, GRPOConfig, ModelConfig, RLOOConfig

from alignment.estimate.data_profile import MESSAGE_TOKENS, DataProfile
from alignment.estimate.hardware import Hardware
from alignment.estimate.models import ModelCost
from alignment.estimate.operations import (
    Operation,
    SamplingLoad,
    count_distinct_draws,
    count_shards,
    list_generation_operations,
)
from alignment.inference.sampler import FEW_SHOT_SELECTION_COUNT, MAX_FEW_SHOT_EXAMPLES

# The assumed mean length of a chat model's completion without a limit. Lengths are taken as exponential.
NATURAL_COMPLETION_TOKENS = 400
# The text around a profile in the system message.
PROFILE_FRAME_TOKENS = 22
REWRITE_INSTRUCTION_TOKENS = 80
# An unmerged adapter adds small matrix products, which are slow for their size.
ADAPTER_COMPUTE_FACTOR = 1.2
# The trainer pads the few prompts of one generation to the longest.
TRAINER_PADDING = 1.15


@dataclass(frozen=True)
class PolicyWork:
    """The operations of the policy.

    Attributes:
        model: The policy, on the backend that samples.
        data: The data.
        hardware: The device.
        profile_tokens: The length of a profile.
        max_prompt_tokens: The limit of a prompt with its few-shot examples.
        max_new_tokens: The limit of a completion.
        assumed_completion_tokens: The value of `--completion_tokens`.
    """

    model: ModelCost
    data: DataProfile
    hardware: Hardware
    profile_tokens: float
    max_prompt_tokens: int
    max_new_tokens: int
    assumed_completion_tokens: int | None

    @property
    def prompt_tokens(self) -> float:
        """The length of a prompt with its profile."""
        return PROFILE_FRAME_TOKENS + self.profile_tokens + self.data.prompt_tokens

    @property
    def completion_tokens(self) -> float:
        """The mean length of a completion that is sampled without examples."""
        if self.assumed_completion_tokens:
            return min(self.assumed_completion_tokens, self.max_new_tokens)
        return -NATURAL_COMPLETION_TOKENS * expm1(-self.max_new_tokens / NATURAL_COMPLETION_TOKENS)

    @property
    def guided_tokens(self) -> float:
        """The mean length of a completion that is sampled with few-shot examples, which it imitates."""
        if self.assumed_completion_tokens or not self.data.response_lengths:
            return self.completion_tokens
        return self.data.compute_response_tokens(self.max_new_tokens)

    def compute_mixed_length(self, guided_fraction: float) -> float:
        """Return the mean length of completions of which `guided_fraction` are sampled with examples."""
        return guided_fraction * self.guided_tokens + (1 - guided_fraction) * self.completion_tokens

    def list_sampling_operations(
        self, task_count: float, unguided_count: int, guided_count: int = 0, example_count: float = 0
    ) -> list[Operation]:
        """Return the work of sampling.

        Args:
            task_count: The number of prompts, each with a profile.
            unguided_count: The completions of each without few-shot examples.
            guided_count: The completions of each with them.
            example_count: The mean number of a user's liked responses that are available as examples.
        """
        profile_tokens = self.profile_tokens * self._compute_unshared_fraction(task_count, 1)
        new_tokens = self.data.prompt_tokens + profile_tokens
        unguided = SamplingLoad(
            task_count,
            unguided_count,
            self.prompt_tokens,
            new_tokens,
            self.completion_tokens,
            self.max_new_tokens,
        )
        example_tokens = self._compute_example_tokens(example_count)
        unshared_tokens = example_tokens * self._compute_unshared_fraction(
            task_count, FEW_SHOT_SELECTION_COUNT
        )
        guided = replace(
            unguided,
            samples_per_request=guided_count,
            prompt_tokens=self.prompt_tokens + example_tokens,
            new_prompt_tokens=unshared_tokens + new_tokens,
            completion_tokens=self.guided_tokens,
        )
        loads = [load for load in (unguided, guided) if load.samples_per_request]
        return list_generation_operations(self.model, loads, self.hardware)

    def list_rewrite_operations(self, task_count: float) -> list[Operation]:
        """Return the work of rewriting a draft for each task."""
        length = self.prompt_tokens + self.completion_tokens + REWRITE_INSTRUCTION_TOKENS
        load = SamplingLoad(task_count, 1, length, length, self.completion_tokens, self.max_new_tokens)
        return list_generation_operations(self.model, [load], self.hardware)

    def list_dpo_operations(
        self, pair_count: float, completion_tokens: float, args: DPOConfig, model_args: ModelConfig
    ) -> list[Operation]:
        """Return the work of training on `pair_count` pairs, which is the total over all epochs."""
        prompt_copies = 1 if self.model.shares_prefixes else 2
        logit_tokens = pair_count * 2 * completion_tokens
        tokens = pair_count * prompt_copies * self.prompt_tokens + logit_tokens
        return self._list_training_passes(tokens, logit_tokens, 1, args, model_args)

    def list_online_operations(
        self,
        completion_count: float,
        guided_fraction: float,
        args: GRPOConfig | RLOOConfig,
        model_args: ModelConfig,
    ) -> list[Operation]:
        """Return the work of training on `completion_count` completions, and of sampling the unguided."""
        batch_size = args.per_device_train_batch_size
        generation_size = batch_size * args.steps_per_generation
        if args.use_vllm:
            prefill_tokens = completion_count / args.num_generations * self.prompt_tokens
            decoded_tokens = completion_count * self.completion_tokens
        else:
            # transformers' `generate` repeats each prompt, and decodes every row until the last one ends.
            sampled_count = completion_count * (1 - guided_fraction)
            prefill_tokens = sampled_count * self.prompt_tokens * TRAINER_PADDING
            decoded_tokens = sampled_count * self.max_new_tokens
        steps = ceil(completion_count / generation_size) * self.max_new_tokens
        context_tokens = self.prompt_tokens + self.max_new_tokens / 2
        factor = ADAPTER_COMPUTE_FACTOR if model_args.use_peft and not args.use_vllm else 1
        operations = [
            Operation(self.model, prefill_tokens, self.prompt_tokens / 2, compute_factor=factor),
            Operation(
                self.model, decoded_tokens, context_tokens, decoded_tokens, steps, factor, not args.use_vllm
            ),
        ]

        prompts_per_completion = 1.0
        if self.model.shares_prefixes:
            prompt_count = count_distinct_draws(generation_size / args.num_generations, batch_size)
            prompts_per_completion = prompt_count / batch_size
        logit_tokens = completion_count * self.compute_mixed_length(guided_fraction)
        tokens = logit_tokens + completion_count * prompts_per_completion * self.prompt_tokens
        is_off_policy = args.gradient_accumulation_steps % (args.steps_per_generation * args.num_iterations)
        needs_old_logprobs = bool(is_off_policy) or args.use_vllm or isinstance(args, RLOOConfig)
        frozen_passes = (needs_old_logprobs + bool(args.beta)) / args.num_iterations
        return operations + self._list_training_passes(
            tokens * args.num_iterations, logit_tokens * args.num_iterations, frozen_passes, args, model_args
        )

    def _list_training_passes(
        self,
        tokens: float,
        logit_tokens: float,
        frozen_passes: float,
        args: TrainingArguments,
        model_args: ModelConfig,
    ) -> list[Operation]:
        """A backward pass costs as much as a forward pass, and twice as much if every weight is trained."""
        pass_count = (2 if model_args.use_peft else 3) + bool(args.activation_checkpointing)
        factor = pass_count * (ADAPTER_COMPUTE_FACTOR if model_args.use_peft else 1)
        context_tokens = self.prompt_tokens
        return [
            Operation(self.model, frozen_passes * tokens, context_tokens, frozen_passes * logit_tokens),
            Operation(self.model, tokens, context_tokens, logit_tokens, compute_factor=factor),
        ]

    def _compute_example_tokens(self, example_count: float) -> float:
        """Return the length of a prompt's few-shot examples."""
        response_tokens = self.data.compute_response_tokens(self.max_prompt_tokens)
        example_tokens = self.data.last_message_tokens + MESSAGE_TOKENS + response_tokens
        fitting_count = max(0, self.max_prompt_tokens - self.prompt_tokens) // example_tokens
        return min(example_count, MAX_FEW_SHOT_EXAMPLES, fitting_count) * example_tokens

    def _compute_unshared_fraction(self, task_count: float, variant_count: int) -> float:
        """Return the fraction of tasks that compute a prefix, of which a profile has `variant_count`."""
        task_count = max(1, task_count)
        prefix_count = count_distinct_draws(2 * self.data.user_count * variant_count, task_count)
        # Requests are sorted by their prefix, so a further shard computes only one prefix again.
        return min(1, (prefix_count + count_shards(task_count, self.hardware) - 1) / task_count)
