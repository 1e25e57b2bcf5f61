"""Checks, before any work, that each stage of a run fits on this rank's GPU.

A stage is rejected only if its lower bound exceeds the GPU. If only its estimate does, a warning is printed.
"""

from dataclasses import replace

from transformers import TrainingArguments
from trl import ModelConfig, SFTConfig

from alignment.config.arguments import ChecklistArguments
from alignment.report.console import print_text
from alignment.training.memory_plan import (
    SAMPLING_STAGE,
    SCORING_STAGE,
    TRAINING_STAGE,
    WRITING_STAGE,
    StagePlan,
    Workload,
    format_gigabytes,
    plan_memory,
)
from alignment.training.workload import describe_model, describe_reward, describe_training
from reward.errors import InputError
from reward.models.checkpoints import Checkpoint
from reward.models.device import get_default_device, get_gpu_memory
from reward.models.shapes import read_model_shape

REMEDIES = {
    WRITING_STAGE: "Use a smaller or served --writer or --judge.",
    SAMPLING_STAGE: "Use --dtype bfloat16, larger GPUs, or a smaller --model_name_or_path.",
    SCORING_STAGE: "Use a smaller or served --judge, or put a fusion's experts on other GPUs with "
    "--expert_devices.",
    TRAINING_STAGE: "Use --use_peft, --deepspeed zero3 with more GPUs, or a smaller --model_name_or_path.",
}
ONLINE_REMEDY = "Or run `personal-align serve` on another GPU, and pass its URL as --reward."


def describe_training_run(
    policy: Checkpoint,
    args: TrainingArguments,
    model_args: ModelConfig,
    reward_args: ChecklistArguments | None = None,
) -> Workload:
    """Describe the models of a training command.

    Args:
        policy: The initial policy.
        args: The trainer's options.
        model_args: The model and PEFT options.
        reward_args: The reward options. None leaves the reward's models out.

    Returns:
        The workload of one rank.
    """
    workload = Workload() if reward_args is None else describe_reward(reward_args)
    workload = replace(workload, training=describe_training(read_model_shape(policy), args, model_args))
    if isinstance(args, SFTConfig):  # Nothing is sampled from a student.
        return workload
    samplers = describe_model("policy", model_args.model_name_or_path, model_args.dtype, policy.revision)
    completion_tokens = getattr(args, "max_completion_length", None) or workload.completion_tokens
    return replace(workload, sampler=next(iter(samplers), None), completion_tokens=completion_tokens)


def validate_memory(
    policy: Checkpoint,
    args: TrainingArguments,
    model_args: ModelConfig,
    reward_args: ChecklistArguments | None = None,
) -> None:
    """Check that sampling from the policy, and training it, can fit on this rank's GPU.

    Args:
        policy: The initial policy.
        args: The trainer's options.
        model_args: The model and PEFT options.
        reward_args: The options of a reward that scores during training.

    Raises:
        InputError: If a stage needs more memory than the GPU has.
    """
    gpu_bytes = get_gpu_memory(policy.device)
    if gpu_bytes is None:
        return
    workload = describe_training_run(policy, args, model_args, reward_args)
    for stage in plan_memory(workload, gpu_bytes):
        if stage.name == SAMPLING_STAGE:
            _validate_stage(stage, gpu_bytes, REMEDIES[stage.name])
        elif stage.name == TRAINING_STAGE:
            holds_reward = workload.reward_models and workload.training and workload.training.is_online
            online_remedy = f" {ONLINE_REMEDY}" if holds_reward else ""
            _validate_stage(stage, gpu_bytes, REMEDIES[stage.name] + online_remedy)


def validate_reward_memory(args: ChecklistArguments) -> None:
    """Check that writing checklists, and scoring, can fit on this rank's GPU.

    Args:
        args: The checklist or reward options.

    Raises:
        InputError: If a stage needs more memory than the GPU has.
    """
    gpu_bytes = get_gpu_memory(get_default_device())
    if gpu_bytes is None:
        return
    for stage in plan_memory(describe_reward(args), gpu_bytes):
        _validate_stage(stage, gpu_bytes, REMEDIES[stage.name])


def _validate_stage(stage: StagePlan, gpu_bytes: int, remedy: str) -> None:
    details = f"and this one has {format_gigabytes(gpu_bytes)} ({stage.format_allocations()}). {remedy}"
    if stage.minimum_bytes > gpu_bytes:
        minimum = format_gigabytes(stage.minimum_bytes)
        raise InputError(f"{stage.name} needs at least {minimum} on each GPU, {details}")
    if stage.expected_bytes > gpu_bytes:
        expected = format_gigabytes(stage.expected_bytes)
        print_text(f"{stage.name} may run out of memory: it needs about {expected} on each GPU, {details}")
