"""The `Workload` that a command's options describe. Only the models' configurations are read."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import parse_flag_from_env
from transformers import TrainingArguments
from trl import DPOConfig, GRPOConfig, ModelConfig, RLOOConfig

from alignment.config.arguments import ChecklistArguments
from alignment.training.memory_plan import HALF_PRECISION_BYTES, ModelUse, TrainingSetup, Workload
from reward.checklist.judges.distilled import NO_TEACHER, read_judge_config, split_teacher_option
from reward.checklist.writers.loading import CATALOG_SUFFIXES
from reward.errors import InputError
from reward.fusion.model import FusionModel
from reward.models.checkpoints import Checkpoint
from reward.models.device import DTYPES
from reward.models.loading import get_model_path, parse_model_options, uses_transformers_backend
from reward.models.shapes import ModelShape, read_model_shape
from reward.network import is_url

# Two moments in the dtype of the weights. DeepSpeed keeps them, and a copy of the weights, in float32.
ADAM_STATE_COUNT = 2
DEEPSPEED_OPTIMIZER_BYTES = 12
# These options leave only a part of a vLLM model's weights, of unknown size, on this GPU.
PARTIAL_WEIGHT_OPTIONS = ("quantization", "cpu_offload_gb", "tensor_parallel_size", "pipeline_parallel_size")


def describe_model(
    role: str, name: str, dtype: str | None = None, revision: str | None = None
) -> list[ModelUse]:
    """Describe a model as it would run on a GPU.

    Args:
        role: The model's role in messages.
        name: A name that `load_model` accepts.
        dtype: The name of its dtype. None and "auto" are bfloat16.
        revision: The branch, tag or commit of a Hub model.

    Returns:
        The model. Empty if it is served or its size is unknown: loading it reports an invalid name.
    """
    if not name or is_url(name):
        return []
    options = parse_model_options(name)
    if any(options.get(option, 1) != 1 for option in PARTIAL_WEIGHT_OPTIONS):
        return []
    weight_dtype = DTYPES.get(options.get("dtype") or dtype or "auto", torch.bfloat16)
    try:
        checkpoint = Checkpoint(
            get_model_path(name), weight_dtype, revision=options.get("revision", revision)
        )
        shape = read_model_shape(checkpoint)
    except InputError, ValueError, AttributeError:
        return []
    return [ModelUse(role, shape, uses_vllm=not uses_transformers_backend(name))]


def describe_judge(name: str, dtype: str | None = None) -> list[ModelUse]:
    """Describe a judge's models as `describe_model` does. A cascade holds its student and its teacher."""
    student_name, teacher_name = split_teacher_option(name)
    models = describe_model("judge", student_name, dtype)
    if teacher_name is None and student_name:
        try:
            config = read_judge_config(student_name)
        except InputError:  # Loading the judge reports it.
            return models
        teacher_name = config["teacher"] if config else None
    if teacher_name is None or teacher_name == NO_TEACHER:
        return models
    return [*models, *(replace(model, role="teacher") for model in describe_judge(teacher_name, dtype))]


def describe_reward(args: ChecklistArguments) -> Workload:
    """Describe the models that write checklists and score responses.

    Args:
        args: The checklist options. If they are `RewardArguments`, each `--reward` is included.

    Returns:
        A workload without a sampler or a trainer. Use `dataclasses.replace` to add them.
    """
    judge = describe_judge(args.judge, args.judge_dtype)
    writer = args.writer or "prompted"
    if writer in ("prompted", "catalog", args.judge) or Path(writer).suffix in CATALOG_SUFFIXES:
        writer_models = judge
    else:
        writer_models = [] if writer == "probe" else describe_model("writer", writer, args.judge_dtype)

    reward_names = getattr(args, "reward", ["checklist"])
    has_checklist = "auto" in reward_names or "checklist" in reward_names
    reward_models = list(judge) if has_checklist or args.team_criteria else []
    fusion_names = [name for name in reward_names if name not in ("auto", "checklist") and ":" not in name]
    # Experts with devices of their own need not be on this GPU.
    if not getattr(args, "expert_devices", None):
        for name in fusion_names:
            reward_models += _describe_fusion(name)
    has_quality_floor = args.quality_floor and (has_checklist or bool(fusion_names))
    return Workload(writer_models, reward_models, has_quality_floor=has_quality_floor)


def describe_training(
    shape: ModelShape,
    args: TrainingArguments,
    model_args: ModelConfig,
    *,
    world_size: int | None = None,
    zero_config: Mapping[str, Any] | None = None,
) -> TrainingSetup:
    """Describe a trainer.

    Args:
        shape: The model that it trains.
        args: The trainer's options.
        model_args: The dtype, quantization and PEFT options.
        world_size: As in `compute_training_bytes`.
        zero_config: As in `compute_training_bytes`.

    Returns:
        The trainer's setup on one rank.
    """
    bytes_per_parameter = 0.0
    if not shape.is_quantized:
        bytes_per_parameter = compute_training_bytes(
            args, model_args, world_size=world_size, zero_config=zero_config
        )
    batch_size = args.per_device_train_batch_size
    if not isinstance(args, GRPOConfig | RLOOConfig):
        sequences_per_row = 2 if isinstance(args, DPOConfig) else 1
        return TrainingSetup(shape, bytes_per_parameter, batch_size * sequences_per_row)
    uses_server = args.use_vllm and args.vllm_mode == "server"
    is_whole_engine = args.use_vllm and not uses_server and args.vllm_tensor_parallel_size == 1
    return TrainingSetup(
        shape,
        bytes_per_parameter,
        batch_size,
        is_online=True,
        sequences_per_generation=0 if args.use_vllm else batch_size * args.steps_per_generation,
        uses_colocated_vllm=is_whole_engine,
    )


def compute_training_bytes(
    args: TrainingArguments,
    model_args: ModelConfig,
    *,
    world_size: int | None = None,
    zero_config: Mapping[str, Any] | None = None,
) -> float:
    """Compute a lower bound on the GPU memory that each rank needs for each parameter of the policy.

    Args:
        args: The trainer's options.
        model_args: The dtype, quantization and PEFT options.
        world_size: The number of ranks. None is that of this launch.
        zero_config: The `zero_optimization` section of a DeepSpeed config. None is that of `args`.

    Returns:
        Bytes per parameter. It is 0 with quantization, offloading, FSDP or `model_init_kwargs`.
    """
    world_size = world_size or args.world_size
    if zero_config is None:
        plugin = args.deepspeed_plugin
        zero_config = plugin.deepspeed_config["zero_optimization"] if plugin else {}
    is_offloaded = any(
        zero_config.get(name, {}).get("device") in ("cpu", "nvme")
        for name in ("offload_param", "offload_optimizer")
    )
    is_quantized = model_args.load_in_4bit or model_args.load_in_8bit
    if is_quantized or is_offloaded or _uses_fsdp(args) or args.model_init_kwargs:
        return 0

    zero_stage = zero_config.get("stage", 0)
    weight_bytes = HALF_PRECISION_BYTES / world_size if zero_stage == 3 else HALF_PRECISION_BYTES
    if model_args.use_peft:
        return weight_bytes
    has_adam_states = args.optim.value in ("adamw_torch", "adamw_torch_fused")
    if zero_stage:
        return weight_bytes + (DEEPSPEED_OPTIMIZER_BYTES / world_size if has_adam_states else 0)
    tensor_count = 2 + (ADAM_STATE_COUNT if has_adam_states else 0)  # Weights and gradients.
    return tensor_count * DTYPES.get(model_args.dtype, torch.float32).itemsize


def _uses_fsdp(args: TrainingArguments) -> bool:
    return bool(args.fsdp) or parse_flag_from_env("ACCELERATE_USE_FSDP")


def _describe_fusion(name: str) -> Sequence[ModelUse]:
    """Describe the experts of a fusion, and the judge of its own checklist reward."""
    try:
        metadata = FusionModel.load(name).metadata
    except InputError:
        return []
    models = []
    for expert in metadata.experts:
        models += describe_model("expert", expert.name)
    if metadata.checklist:
        models += describe_judge(metadata.checklist["judge"], metadata.checklist.get("dtype"))
    return models
