"""Combines the data, the models and the hardware into each stage's tokens, time and GPU memory."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, TypedDict

from alignment.config.arguments import HeldOutArguments
from alignment.estimate.data_profile import DataProfile, ObservedData, build_data_profile
from alignment.estimate.gpu_memory import plan_stage_memory
from alignment.estimate.hardware import Hardware
from alignment.estimate.models import ModelReader, SizeSource
from alignment.estimate.operations import Operation, compute_load_seconds
from alignment.estimate.policy_work import PolicyWork
from alignment.estimate.reward_work import RewardWork
from alignment.estimate.stages import QueryCounts, StagePlanner
from alignment.run.usage import TOTAL_KEY, Stage
from alignment.training.memory_plan import BYTES_PER_GB, StagePlan

# Assumed: importing the embedder's library, building and saving a trainer, and writing the report.
EMBEDDER_IMPORT_SECONDS = 1.5
TRAINER_OVERHEAD_SECONDS = 3.0
REPORT_SECONDS = 1.5
# Assumed: the work outside the models, such as fitting a probe, and cross-validating the fusion of `auto`.
SECONDS_PER_PROFILE = 0.01
FUSION_SECONDS_PER_PAIR = 0.02

MODEL_NOTES = {
    SizeSource.NAME: "its config.json is unavailable, so its size is read from its name",
    SizeSource.SERVED: "it is served, so its tokens are counted, and its time and memory are not",
    SizeSource.UNKNOWN: "its config.json is unavailable, so its time and memory are not included",
}


class StageEstimate(TypedDict):
    """The estimate of a stage, or of the whole run.

    Attributes:
        tokens: The token positions of all forward passes, on all GPUs.
        seconds: The elapsed time.
        gpu_gigabytes: The peak memory of one GPU. None without a GPU, or if the stage does not use it.
        tokens_by_model: `tokens`, by the model's name.
    """

    tokens: int
    seconds: float
    gpu_gigabytes: float | None
    tokens_by_model: dict[str, int]


class Estimate(TypedDict):
    """The content of `estimate` in `results.json`.

    Attributes:
        command: The estimated command.
        stages: By the keys that a run's `usage` has, including `total`.
        basis: What the estimate rests on, in sentences.
        warnings: The stages that may not fit the GPU.
    """

    command: str
    stages: dict[str, StageEstimate]
    basis: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class Launch:
    """The launch to estimate.

    Attributes:
        command: The command's name.
        options: Its argument groups.
        values: Its resolved option values.
        hardware: One device.
        device_count: The number of GPUs.
        completion_tokens: The mean length of a completion, if the user knows it.
    """

    command: str
    options: Any
    values: dict[str, Any]
    hardware: Hardware
    device_count: int = 1
    completion_tokens: int | None = None


def estimate_launch(launch: Launch, observed: ObservedData) -> Estimate:
    """Estimate a launch with an empty cache. Only the models' configurations and one tokenizer are loaded.

    Args:
        launch: The command and the hardware.
        observed: The data.

    Returns:
        The estimate.

    Raises:
        InputError: If the catalog, the team criteria or the DeepSpeed config cannot be read.
    """
    values = launch.values
    model_args = launch.options.model if hasattr(launch.options, "model") else launch.options.policy
    reader = ModelReader()
    count_tokens, tokenizer_description = reader.create_token_counter(model_args.model_name_or_path)
    data = build_data_profile(observed, count_tokens, values["max_prompt_tokens"])
    queries = _split_queries(data, getattr(launch.options, "held_out", None), observed.eval_query_count)
    reward = RewardWork(launch.options.reward, data, queries.history_fraction, reader, launch.hardware)
    is_online = launch.command == "grpo"
    policy = PolicyWork(
        reader.read_model(model_args.model_name_or_path),
        data,
        launch.hardware,
        reward.profile_tokens,
        values["max_prompt_tokens"],
        launch.options.training.max_completion_length if is_online else values["max_new_tokens"],
        launch.completion_tokens,
    )
    planner = StagePlanner(policy, reward, queries, launch.device_count)
    planner.add_command(launch.command, launch.options)
    plans = plan_stage_memory(launch.options, policy, reader, values.get("deepspeed"))

    fusion_seconds = FUSION_SECONDS_PER_PAIR * reward.validation_pair_count if reward.fits_fusion else 0
    overheads = {
        Stage.STARTUP: observed.startup_seconds,
        Stage.REWARD_SELECTION: EMBEDDER_IMPORT_SECONDS + fusion_seconds,
        Stage.CHECKLISTS: SECONDS_PER_PROFILE * data.user_count * (1 + reward.args.history_folds),
        Stage.TRAINING: TRAINER_OVERHEAD_SECONDS * values.get("rounds", 1),
        Stage.EVALUATION: REPORT_SECONDS,
    }
    stages = {}
    for stage in Stage:
        if stage in planner.operations or stage is Stage.STARTUP:
            operations = planner.operations[stage]
            load_count = max(1, planner.scoring_count) if stage in (Stage.SAMPLING, Stage.SCORING) else 1
            load_seconds = sum(map(compute_load_seconds, {operation.model for operation in operations}))
            overhead_seconds = overheads.get(stage, 0) + load_count * load_seconds
            stages[stage.value] = _sum_stage(operations, overhead_seconds, plans.get(stage), launch)
    stages[TOTAL_KEY] = _sum_estimates(list(stages.values()))
    basis = _describe_basis(launch, policy, reward, queries, reader, tokenizer_description)
    warnings = _list_memory_warnings([plans[stage] for stage in plans if stage in stages], launch.hardware)
    return Estimate(command=launch.command, stages=stages, basis=basis, warnings=warnings)


def _split_queries(data: DataProfile, args: HeldOutArguments | None, eval_query_count: int) -> QueryCounts:
    if args is None:
        return QueryCounts(data.query_count)
    if eval_query_count:
        return QueryCounts(data.query_count, min(eval_query_count, args.max_eval_prompts))
    group_count = data.query_count
    if args.split == "user":
        group_count = data.user_count
    elif args.split == "prompt":
        group_count /= fmean(data.users_per_prompt or [1])
    held_out_count = args.held_out if args.held_out >= 1 else max(1, round(args.held_out * group_count))
    fraction = min(1, held_out_count / max(1, group_count))
    return QueryCounts(
        train=data.query_count * (1 - fraction),
        held_out=min(data.query_count * fraction, args.max_eval_prompts),
        history_fraction=1 if args.split == "user" else 1 - fraction,
    )


def _sum_stage(
    operations: Sequence[Operation], overhead_seconds: float, plan: StagePlan | None, launch: Launch
) -> StageEstimate:
    """The ranks divide the forward passes, and each has the whole overhead."""
    tokens_by_model: Counter[str] = Counter()
    for operation in operations:
        tokens_by_model[operation.model.shape.name] += round(operation.tokens)
    seconds = (
        sum(operation.compute_seconds(launch.hardware) for operation in operations) / launch.device_count
    )
    return StageEstimate(
        tokens=tokens_by_model.total(),
        seconds=round(seconds + overhead_seconds, 1),
        gpu_gigabytes=round(plan.expected_bytes / BYTES_PER_GB, 1) if plan and operations else None,
        tokens_by_model=dict(tokens_by_model),
    )


def _sum_estimates(stages: Sequence[StageEstimate]) -> StageEstimate:
    tokens_by_model: Counter[str] = Counter()
    for stage in stages:
        tokens_by_model.update(stage["tokens_by_model"])
    return StageEstimate(
        tokens=tokens_by_model.total(),
        seconds=round(sum(stage["seconds"] for stage in stages), 1),
        gpu_gigabytes=max(filter(None, (stage["gpu_gigabytes"] for stage in stages)), default=None),
        tokens_by_model=dict(tokens_by_model.most_common()),
    )


def _list_memory_warnings(plans: Sequence[StagePlan], hardware: Hardware) -> list[str]:
    warnings = []
    for plan in plans:
        if hardware.gpu_bytes and plan.expected_bytes > hardware.gpu_bytes:
            verb = "cannot" if plan.minimum_bytes > hardware.gpu_bytes else "may not"
            size = f"{hardware.gpu_bytes / BYTES_PER_GB:.0f} GB"
            warnings.append(f"{plan.name} {verb} fit in {size}: {plan.format_allocations()}.")
    return list(dict.fromkeys(warnings))


def _describe_basis(
    launch: Launch,
    policy: PolicyWork,
    reward: RewardWork,
    queries: QueryCounts,
    reader: ModelReader,
    tokenizer_description: str,
) -> list[str]:
    completion_source = (
        "--completion_tokens" if launch.completion_tokens else "assumed; see --completion_tokens"
    )
    basis = [
        f"Device: {launch.hardware.description}",
        "Time: 2 operations per parameter and token, plus the weights and KV cache that each decoding step "
        "reads. The cache is empty, and the models are already downloaded.",
        f"Queries: {queries.train:,.0f}, and {queries.held_out:,.0f} held out. A prompt has "
        f"{policy.prompt_tokens:,.0f} tokens with its profile, by {tokenizer_description}, on a sample.",
        f"Completions: {policy.completion_tokens:,.0f} tokens ({completion_source}), and "
        f"{policy.guided_tokens:,.0f} after few-shot examples.",
    ]
    if launch.device_count > 1:
        basis.append(
            f"The {launch.device_count} GPUs divide the work evenly, with no time for communication."
        )
    if launch.hardware.gpu_bytes and not policy.model.uses_vllm:
        basis.append("The policy samples on transformers. With vLLM, pass --generation_backend vllm.")
    if launch.hardware.gpu_bytes:
        basis.append(
            "GPU memory is calculated from the models' shapes. Sampling uses more where more is free."
        )
    if launch.values.get("previous_run"):
        basis.append("Only --data is included, and none of the data of --previous_run.")
    if reward.fits_fusion:
        basis.append("--reward auto is assumed to select its fusion, which is the slower candidate.")
    if not set(reward.args.reward) <= {"auto", "checklist"}:
        basis.append("Of a --reward other than auto and checklist, only a fusion's experts are included.")
    for name, model in reader.models.items():
        if model.source in MODEL_NOTES:
            basis.append(f"{name}: {MODEL_NOTES[model.source]}.")
    return basis
