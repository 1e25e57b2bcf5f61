"""The GPU memory of each stage: the plan that a launch is checked against, for another machine."""

from dataclasses import replace
from typing import Any

import yaml

from alignment.config.parser import DEEPSPEED_CONFIG_DIRECTORY
from alignment.estimate.models import ModelReader, SizeSource
from alignment.estimate.policy_work import PolicyWork
from alignment.run.usage import Stage
from alignment.training import memory_plan
from alignment.training.memory_plan import ModelUse, StagePlan, Workload
from alignment.training.workload import describe_reward, describe_training
from reward.data.documents import read_document

# The memory plan's stages that each stage of a run goes through.
PLANNED_STAGES = {
    Stage.REWARD_SELECTION: (memory_plan.WRITING_STAGE, memory_plan.SCORING_STAGE),
    Stage.CHECKLISTS: (memory_plan.WRITING_STAGE,),
    Stage.SAMPLING: (memory_plan.SAMPLING_STAGE,),
    Stage.SCORING: (memory_plan.SCORING_STAGE,),
    Stage.TRAINING: (memory_plan.TRAINING_STAGE,),
    Stage.EVALUATION: (memory_plan.WRITING_STAGE, memory_plan.SAMPLING_STAGE, memory_plan.SCORING_STAGE),
}


def plan_stage_memory(
    options: Any, policy: PolicyWork, reader: ModelReader, deepspeed: str | dict[str, Any] | None
) -> dict[Stage, StagePlan]:
    """Plan the peak memory of one GPU.

    Args:
        options: The command's argument groups.
        policy: The policy, its lengths and the hardware.
        reader: Has the models' sizes.
        deepspeed: The name of a packaged DeepSpeed config, a path, or the config itself.

    Returns:
        The largest plan within each stage that uses the GPU. Empty if the hardware is not a GPU.

    Raises:
        InputError: If the DeepSpeed config cannot be read.
    """
    if policy.hardware.gpu_bytes is None:
        return {}
    workload = replace(
        _describe_reward(options, reader),
        prompt_tokens=round(policy.prompt_tokens),
        completion_tokens=policy.max_new_tokens,
    )
    shape = policy.model.shape
    if shape.parameter_count:
        workload = replace(workload, sampler=ModelUse("policy", shape, policy.model.uses_vllm))
    if shape.parameter_count and hasattr(options, "training"):
        zero_config = _read_zero_config(deepspeed)
        training = describe_training(shape, options.training, options.model, zero_config=zero_config)
        workload = replace(workload, training=training)

    plans = memory_plan.plan_memory(workload, policy.hardware.gpu_bytes)
    plans_by_stage = {}
    for stage, names in PLANNED_STAGES.items():
        if stage_plans := [plan for plan in plans if plan.name in names]:
            plans_by_stage[stage] = max(stage_plans, key=lambda plan: plan.expected_bytes)
    return plans_by_stage


def _describe_reward(options: Any, reader: ModelReader) -> Workload:
    """Describe the reward's models, including a judge whose size is known only from its name."""
    workload = describe_reward(options.reward)
    judge = reader.models.get(options.reward.judge)
    if judge is None or judge.source is not SizeSource.NAME:
        return workload
    judge_use = ModelUse("judge", judge.shape, judge.uses_vllm)
    writer_models = workload.writer_models or ([] if options.reward.writer == "probe" else [judge_use])
    return replace(workload, writer_models=writer_models, reward_models=[judge_use, *workload.reward_models])


def _read_zero_config(deepspeed: str | dict[str, Any] | None) -> dict[str, Any]:
    if isinstance(deepspeed, str) and deepspeed:
        packaged_path = DEEPSPEED_CONFIG_DIRECTORY / f"{deepspeed}.json"
        path = packaged_path if packaged_path.exists() else deepspeed
        return _read_zero_config(read_document(path, dict[str, Any], yaml.SafeLoader))
    return deepspeed.get("zero_optimization", {}) if isinstance(deepspeed, dict) else {}
