"""`personal-align grpo`: train one profile-conditioned policy for all users, online with GRPO or RLOO."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Literal

from pydantic import NonNegativeInt
from trl import GRPOConfig, ModelConfig, RLOOConfig

from alignment.commands.pipeline import SamplerFactory, finish_training, prepare_groups
from alignment.commands.training_context import TrainingContext
from alignment.config.arguments import (
    DataArguments,
    Fraction,
    GateArguments,
    HeldOutArguments,
    PromptArguments,
    RewardArguments,
    SamplingArguments,
    UpdateArguments,
    define_option,
)
from alignment.config.generation_backend import selects_vllm
from alignment.config.parser import CommandConfig, parse_command, parse_single_option
from alignment.scoring.factory import read_reward_source
from alignment.scoring.scorer import Scorer, Task
from alignment.training.grpo import build_training_rows, generate_guided_completions, select_trainer_class
from alignment.training.launch import validate_launch, validate_reward
from alignment.training.record import TrainingRecord
from alignment.training.runner import load_initial_policy, run_training
from alignment.training.trainer_vllm import can_colocate_vllm, size_colocated_engine
from alignment.training.trl_compat import GUIDED_IDS_COLUMN
from reward.errors import InputError
from reward.models.transformers_model import TransformersModel


@dataclass
class OnlineArguments(PromptArguments):
    """Online training."""

    algorithm: Literal["grpo", "rloo"] = define_option(
        "grpo", "The TRL trainer. The options of its config class apply."
    )
    contrast_users: NonNegativeInt = define_option(
        0, "Number of other users for whom each prompt is also sampled."
    )
    guided_share: Fraction = define_option(
        0.0, "Fraction of each group that is sampled with few-shot examples that users chose."
    )


@dataclass(frozen=True)
class _SharedOptions:
    data: DataArguments
    update: UpdateArguments
    reward: RewardArguments
    online: OnlineArguments
    held_out: HeldOutArguments
    gates: GateArguments
    model: ModelConfig


@dataclass(frozen=True)
class GRPOOptions(_SharedOptions):
    """The argument groups of `grpo`."""

    training: GRPOConfig


@dataclass(frozen=True)
class RLOOOptions(_SharedOptions):
    """The argument groups of `grpo --algorithm rloo`."""

    training: RLOOConfig


type OnlineOptions = GRPOOptions | RLOOOptions


def run(argv: Sequence[str]) -> dict[str, Any]:
    """Write the checklists, train the policy online, and evaluate it on held-out prompts.

    Args:
        argv: The command-line arguments after the command's name.

    Returns:
        The content of `results.json`.

    Raises:
        InputError: If an option or the data is invalid, or there are too few prompts for one step.
        SystemExit: With status 3 if a gate fails, after all outputs are saved.
    """
    config = _parse_options(argv)
    options = config.options
    guided_count = _get_guided_count(options)
    _configure_trainer_vllm(config, argv, guided_count)
    validate_launch(options.training, options.model, options.reward)
    context = TrainingContext(config, options.online.prompts)
    policy = load_initial_policy(context.model_args)
    create_sampler = SamplerFactory(
        context, context.model_args, _get_sampling_args(options), options.training.seed
    )
    scorer = context.build_scorer()
    validate_reward(scorer.reward, context.inputs.train, policy.template)
    trainer_class = select_trainer_class(options.training)

    groups = prepare_groups(context, scorer, create_sampler(), options.online.contrast_users, context.update)
    tasks = list(chain.from_iterable(groups))
    _validate_prompt_count(tasks, options.training)
    rows = build_training_rows(tasks, scorer, policy.template)
    if guided_count:
        guided = generate_guided_completions(groups, scorer, create_sampler(), policy.template, guided_count)
        rows = [{**row, GUIDED_IDS_COLUMN: token_ids} for row, token_ids in zip(rows, guided, strict=True)]

    record = _train_policy(context, options, trainer_class, rows, policy, scorer)

    records: dict[str, TrainingRecord] = {options.online.algorithm: record}
    return finish_training(context, scorer, create_sampler, options.held_out.eval_samples, records)


def _parse_options(argv: Sequence[str]) -> CommandConfig[OnlineOptions]:
    is_rloo = parse_single_option("algorithm", argv) == "rloo"
    options_class: type[OnlineOptions] = RLOOOptions if is_rloo else GRPOOptions
    return parse_command("grpo", options_class, argv)


def _get_guided_count(options: OnlineOptions) -> int:
    """Return the number of guided completions in a group. At least one completion is always on-policy."""
    group_size = options.training.num_generations
    guided_count = min(round(options.online.guided_share * group_size), group_size - 1)
    if guided_count and options.training.use_vllm:
        raise InputError(
            f"--guided_share {options.online.guided_share} cannot be combined with --use_vllm: TRL's vLLM "
            "modes train only on completions that vLLM sampled. Pass --guided_share 0."
        )
    return guided_count


def _configure_trainer_vllm(
    config: CommandConfig[OnlineOptions], argv: Sequence[str], guided_count: int
) -> None:
    """Enable TRL's vLLM mode for `--generation_backend`, unless `--use_vllm` is given, and size it."""
    options = config.options
    args = options.training
    may_enable = not args.use_vllm and not guided_count and selects_vllm(options.data.generation_backend)
    if not may_enable and not args.use_vllm:
        return
    policy = load_initial_policy(options.model).checkpoint
    if may_enable and parse_single_option("use_vllm", argv) is None:
        args.use_vllm = can_colocate_vllm(policy, args, options.model, options.reward)
    size_colocated_engine(policy, args, options.online.max_prompt_tokens, config.resolved)


def _get_sampling_args(options: OnlineOptions) -> SamplingArguments:
    """Return the trainer's sampling settings, for guided completions and for evaluation."""
    return SamplingArguments(
        max_prompt_tokens=options.online.max_prompt_tokens,
        max_new_tokens=options.training.max_completion_length,
        temperature=options.training.temperature,
        top_k=options.training.top_k,
    )


def _validate_prompt_count(tasks: Sequence[Task], args: GRPOConfig | RLOOConfig) -> None:
    prompts_per_step = args.generation_batch_size // args.num_generations
    if len(tasks) < prompts_per_step:
        raise InputError(
            f"A step takes {prompts_per_step} prompts (generation_batch_size={args.generation_batch_size} / "
            f"num_generations={args.num_generations}), and there are {len(tasks)}. "
            "Add --prompts, or lower the batch size."
        )


def _train_policy(
    context: TrainingContext,
    options: OnlineOptions,
    trainer_class: type,
    rows: Sequence[dict[str, object]],
    initial_policy: TransformersModel,
    scorer: Scorer,
) -> TrainingRecord:
    context.memory.release_all()
    with scorer.disable_score_cache():
        reward_identity = getattr(scorer.reward, "fingerprint", None)
        if not reward_identity:
            reward_identity = [read_reward_source(name) for name in options.reward.reward]
        return run_training(
            partial(trainer_class, reward_funcs=scorer.reward),
            rows,
            initial_policy,
            options.training,
            context.model_args,
            context.output,
            dependencies=(options.online.algorithm, reward_identity),
        )
