"""`--generation_backend`: moves sampling and checklist writing to vLLM, through `vllm:` model names."""

from collections.abc import Sequence
from dataclasses import replace

from trl import ModelConfig

from alignment.config.arguments import ChecklistArguments, DataArguments, PolicyArguments, PromptArguments
from alignment.training.memory_plan import plan_memory
from alignment.training.workload import describe_reward
from reward.checklist.writers.loading import CATALOG_SUFFIXES
from reward.errors import InputError
from reward.models.backends.vllm_model import DEFAULT_MAX_MODEL_LEN, VLLM_PREFIX, is_vllm_available
from reward.models.checkpoints import Checkpoint
from reward.models.device import get_default_device, get_gpu_memory
from reward.models.loading import uses_transformers_backend
from reward.models.shapes import can_generate

# `eval-policy` is absent, because it compares its policies on the backends that their names select.
SAMPLING_COMMANDS = ("dpo", "grpo", "label", "best-of-n", "refine")
WRITING_COMMANDS = (*SAMPLING_COMMANDS, "eval-policy", "eval-reward", "checklists", "score", "serve")


def apply_generation_backend(command: str, groups: Sequence[object], keep_writer: bool = False) -> None:
    """Apply `--generation_backend` to a command's parsed options. A name that selects a backend is kept.

    Args:
        command: The command name.
        groups: The command's argument groups, which are modified in place.
        keep_writer: Whether the writer is that of a saved reward, and so must not change.
    """
    backends = [group.generation_backend for group in groups if isinstance(group, DataArguments)]
    if command not in WRITING_COMMANDS or not any(map(selects_vllm, backends)):
        return
    if command in SAMPLING_COMMANDS:
        _move_policy_to_vllm(groups)
    if not keep_writer:
        _move_writer_to_vllm(groups)


def selects_vllm(generation_backend: str) -> bool:
    """Return whether a value of `--generation_backend` selects vLLM on this host."""
    if generation_backend == "auto":
        return get_gpu_memory(get_default_device()) is not None and is_vllm_available()
    return generation_backend == "vllm"


def _move_policy_to_vllm(groups: Sequence[object]) -> None:
    """Make a command sample its policy on vLLM, unless vLLM could not load the adapter that it trains.

    Args:
        groups: The command's argument groups. `model_name_or_path` is modified in place.
    """
    [model_args] = [group for group in groups if isinstance(group, ModelConfig | PolicyArguments)]
    checkpoint = _find_vllm_checkpoint(model_args.model_name_or_path, model_args.model_revision)
    if checkpoint is None or not _trains_plain_weights(model_args):
        return
    name = VLLM_PREFIX + model_args.model_name_or_path
    sequence_length = _get_max_sequence_length(groups)
    if sequence_length > DEFAULT_MAX_MODEL_LEN:
        name += f"?max_model_len={limit_to_context(sequence_length, checkpoint)}"
    model_args.model_name_or_path = name


def _move_writer_to_vllm(groups: Sequence[object]) -> None:
    """Make a command's language-model writer run on vLLM, if its engine fits beside the reward's models.

    The judge stays in this process, where it shares prefixes and is also the expert of `--reward auto`.

    Args:
        groups: The command's argument groups. `writer` is modified in place.
    """
    [args] = [group for group in groups if isinstance(group, ChecklistArguments)]
    model_name = args.writer if args.writer and args.writer != "prompted" else args.judge
    if model_name in ("probe", "catalog") or _find_vllm_checkpoint(model_name) is None:
        return
    writer = VLLM_PREFIX + model_name
    gpu_bytes = get_gpu_memory(get_default_device())
    if gpu_bytes is not None:
        stages = plan_memory(describe_reward(replace(args, writer=writer)), gpu_bytes)
        if any(stage.expected_bytes > gpu_bytes for stage in stages):
            return
    args.writer = writer


def limit_to_context(sequence_length: int, checkpoint: Checkpoint) -> int:
    """Return `sequence_length`, or the model's context length if that is shorter."""
    context_length = getattr(checkpoint.config.get_text_config(), "max_position_embeddings", None)
    return min(sequence_length, context_length or sequence_length)


def _find_vllm_checkpoint(name: str, revision: str | None = None) -> Checkpoint | None:
    """Return the checkpoint of a generative model, or of a plain LoRA adapter, that names no backend."""
    if not name or not uses_transformers_backend(name) or name.endswith(CATALOG_SUFFIXES):
        return None
    try:
        checkpoint = Checkpoint(name, revision=revision)
        is_supported = can_generate(checkpoint) and not checkpoint.adapter_output_sizes
    except InputError:
        return None  # Loading the model reports the error.
    return checkpoint if is_supported else None


def _trains_plain_weights(model_args: ModelConfig | PolicyArguments) -> bool:
    """Return whether the result of training is a full model or a LoRA adapter with nothing else in it."""
    if not isinstance(model_args, ModelConfig) or not model_args.use_peft:
        return True
    return not (model_args.use_dora or model_args.lora_modules_to_save or model_args.lora_target_parameters)


def _get_max_sequence_length(groups: Sequence[object]) -> int:
    [prompt_args] = [group for group in groups if isinstance(group, PromptArguments)]
    completion_limits = [getattr(prompt_args, "max_new_tokens", 0)]
    completion_limits += [getattr(group, "max_completion_length", None) or 0 for group in groups]
    return prompt_args.max_prompt_tokens + max(completion_limits)
